"""`couchside adapt`: one plan and one CBCT, from files to files."""

import json
from pathlib import Path
from typing import Any

import click

from cli.options import FOLDER, device_option, models_option, rules_option

_FOLDER_OR_ZIP = click.Path(path_type=Path)


@click.command(epilog="Example: couchside adapt plan/ cbct.zip --out today/ --reg")
@click.argument("plan_dir", type=_FOLDER_OR_ZIP)
@click.argument("cbct_dir", type=_FOLDER_OR_ZIP)
@click.option("--out", type=FOLDER, required=True, help="The folder for RS.dcm and report.json.")
@click.option(
    "--registration", type=click.Choice(["rigid", "deformable"]), default="deformable", show_default=True
)
@click.option("--refine/--no-refine", default=True, help="Refine the organs with the U-Net.")
@click.option(
    "--method",
    type=click.Choice(["default", "published"]),
    default="default",
    help="The published registration is Mattes, then classic Demons.",
)
@models_option
@rules_option
@device_option
@click.option(
    "--holes",
    type=click.Choice(["nested", "keyhole"]),
    default="nested",
    show_default=True,
    help="How RS.dcm draws a hole.",
)
@click.option("--reg", is_flag=True, help="Also write the rigid and the deformable DICOM registration.")
@click.option("--masks", is_flag=True, help="Also write a NIfTI mask of each structure.")
@click.option("--field", is_flag=True, help="Also write the displacement field as NIfTI.")
@click.option("--explain", is_flag=True, help="Also draw where each flagged structure is in doubt.")
def adapt(plan_dir: Path, cbct_dir: Path, out: Path, **options: Any) -> None:
    """Adapt one plan to one CBCT, each a folder or a zip. Exits 0 whenever it made contours."""
    import couchside
    from cli.tables import print_report

    outputs = {name: options.pop(name) for name in ("holes", "reg", "masks", "field", "explain")}
    result = couchside.adapt(plan_dir, cbct_dir, **options)
    result.save(out, **outputs)
    print_report(json.loads(result.report.to_json()))


COMMANDS = (adapt,)
