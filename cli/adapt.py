"""`couchside adapt`: one plan, and one CBCT or a course of them, from files to files."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cli.failures import PartlyDone
from cli.options import (
    FOLDER,
    device_option,
    examples,
    json_option,
    models_option,
    require_writable,
    rules_option,
)
from cli.output import say, track, working
from cli.startup import loading

if TYPE_CHECKING:
    from couchside.course.study import Study
    from couchside.result import Outputs

_FOLDER_OR_ZIP = click.Path(path_type=Path)


@click.command(
    epilog=examples(
        "couchside adapt plan/ cbct.zip --out today/ --reg",
        "couchside adapt plan/ week1/ week2.zip --out course/",
    )
)
@click.argument("plan_dir", type=_FOLDER_OR_ZIP)
@click.argument("cbct_dirs", metavar="CBCT_DIR...", type=_FOLDER_OR_ZIP, nargs=-1, required=True)
@click.option("--out", type=FOLDER, required=True, help="The folder for the results.")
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
@click.option("--course", is_flag=True, help="Write a course's files even if there is only one CBCT.")
@json_option
def adapt(
    plan_dir: Path, cbct_dirs: tuple[Path, ...], out: Path, course: bool, as_json: bool, **given: Any
) -> None:
    """Adapt a plan to one CBCT, or to a whole course of them.

    Each argument is a folder or a zip. One CBCT gives RS.dcm and report.json, and exit code 0 whenever
    there are contours, flagged ones too.

    Several, in one CBCT_DIR or in many, each give a folder of those files, beside trend.csv and
    trend.png. The exit code is 3 if a scan failed or may be another patient's.
    """
    require_writable(out)
    seconds: dict[str, float] = {}
    with working("Reading"):
        with loading():
            from couchside.adaptation import Adapter
            from couchside.course.study import Study
            from couchside.report import Options, timed

        options = Options(*map(given.pop, ("registration", "refine", "method")))
        adapter = Adapter(plan_dir, options, *map(given.pop, ("device", "models", "rules")))
        with timed(seconds, "read"):
            study = Study(adapter, plan_dir, cbct_dirs)
    outputs: Any = given
    if course or len(cbct_dirs) > 1 or sum(scan.is_cbct for scan in study.scans) > 1:
        _adapt_course(study, out, outputs, as_json)
    else:
        _adapt_one(study, out, outputs, as_json, seconds)


def _adapt_one(
    study: "Study", out: Path, outputs: "Outputs", as_json: bool, seconds: dict[str, float]
) -> None:
    from cli.tables import print_report

    (folder,) = study.folders
    if folder.damage:
        raise folder.damage[0]
    with working("Adapting"):
        result = study.adapter(folder.objects, seconds)
        result.save(out, **outputs)
    if as_json:
        click.echo(result.report.to_json())
    else:
        print_report(json.loads(result.report.to_json()))
    for remark in study.remarks_on_other_cts():
        say(f"Note: {remark}", err=True)


def _adapt_course(study: "Study", out: Path, outputs: "Outputs", as_json: bool) -> None:
    from cli.tables import print_table

    trend = study.run(out, outputs, lambda scans: track(scans, "Adapting"))
    if as_json:
        click.echo(trend.to_json())
    else:
        rows = ([s.fraction, s.scanned, s.status, s.folder or s.source, s.reasons] for s in trend.scans)
        print_table(["Fraction", "Scanned", "Status", "Folder", "Reasons"], rows)
        say(f"The trend is in {out / 'trend.csv'} and {out / 'trend.png'}.")
    if trend.problems:
        failed = sum(scan.status == "failed" for scan in trend.problems)
        counts = {"failed": failed, "may be another patient's": len(trend.problems) - failed}
        summary = ", and ".join(f"{count} {fate}" for fate, count in counts.items() if count)
        raise PartlyDone(f"of {len(trend.scans)} scans, {summary}")


COMMANDS = (adapt,)
