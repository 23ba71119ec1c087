"""`couchside train`, `calibrate` and `evaluate`."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cli.options import FOLDER, device_option, examples, models_option, require_writable, rules_option
from cli.output import say, track
from couchside.errors import InputError

if TYPE_CHECKING:
    from couchside.bundle import Models
    from couchside.training.datasets import Dataset
    from couchside.training.workshop import Workshop

_LAYOUT = """\b
DATA holds OpenKBP's pt_N folders, or a folder for each patient:
  PATIENT/plan/   the planning CT and its structure set
  PATIENT/ANY/    a CBCT and its corrected structure set, a folder for each
Each is DICOM, or image.nii.gz with a NIfTI mask for each structure."""


def _epilog(*lines: str) -> str:
    return f"{_LAYOUT}\n\n{examples(*lines)}"


def _data_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path)),
        click.option(
            "--work", type=FOLDER, help="Keeps registered cases and checkpoints, for a rerun to go on from."
        ),
        click.option(
            "--days",
            type=click.IntRange(1),
            default=4,
            show_default=True,
            help="Simulated CBCTs for each OpenKBP patient.",
        ),
        click.option("--skip-bad-cases", is_flag=True, help="Go on without the cases that cannot be used."),
        models_option,
        rules_option,
        device_option,
    )
    for option in reversed(options):
        command = option(command)
    return command


def _dataset(
    data: Path, rules: Path | None, days: int, skip_bad_cases: bool, held_out: bool = False
) -> "Dataset":
    """Find the cases, and say what is wrong with each before any time is spent on them."""
    from couchside.rulebook import load_rulebook
    from couchside.training.clinic import survey
    from couchside.training.datasets import simulated_days

    rulebook = load_rulebook(rules)
    dataset = simulated_days(data, days, held_out) or survey(
        data, rulebook, lambda tops: track(tops, "Checking")
    )
    for finding in dataset.findings:
        say(f"{'Cannot be used' if finding.fatal else 'Note'}: {finding.case}: {finding.text}.", err=True)
    if (bad := sum(finding.fatal for finding in dataset.findings)) and not skip_bad_cases:
        raise InputError(f"{bad} of the cases cannot be used: mend them, or pass --skip-bad-cases")
    if not dataset.patients:
        raise InputError(f"{data} holds no case that can be used; see --help for the layout")
    return dataset


@contextmanager
def _workshop(work: Path | None, device: str | None) -> Iterator["Workshop"]:
    from couchside.tensors import choose_device
    from couchside.training.workshop import Workshop

    with tempfile.TemporaryDirectory(prefix="couchside-") as scratch:
        yield Workshop(work or Path(scratch), choose_device(device))


def _save(out: Path, models: "Models", shop: "Workshop") -> None:
    from couchside.bundle import save_models
    from couchside.report import score_notice

    for title in sorted(shop.unregistered):
        say(f"Left out: {title}: it could not be registered.", err=True)
    click.echo(f"Wrote bundle {save_models(out, models).name} to {out}. {score_notice(models.commissioned)}")


@click.command(epilog=_epilog("couchside train cases/ --check", "couchside train cases/ --out our-models/"))
@_data_options
@click.option("--out", type=FOLDER, help="The folder for the new bundle.  [required, but for --check]")
@click.option("--from-scratch", is_flag=True, help="Start from random weights, not from a bundle.")
@click.option("--check", is_flag=True, help="Only check the cases.")
@click.option(
    "--steps",
    type=click.IntRange(1),
    help="For each stage of our refiner.  [default: 2000, or 12000 from scratch]",
)
@click.option(
    "--network",
    type=click.Choice(["ours", "published"]),
    default="ours",
    show_default=True,
    help="The published refiner starts from scratch.",
)
@click.option(
    "--organ",
    "organs",
    multiple=True,
    help="Published refiner: an organ's TG-263 name, in place of the paper's seven.",
)
@click.option(
    "--width", type=click.IntRange(1), help="Published refiner: channels at full size.  [default: 32]"
)
@click.option(
    "--coarsen", type=click.Choice([1, 2, 4]), help="Published refiner: enlarge its voxels.  [default: 1]"
)
@click.option("--epochs", type=click.IntRange(1), help="Published refiner.  [default: 100]")
@click.option(
    "--baseline-side",
    type=click.Choice([32, 64, 128, 256, 512]),
    help="Also train the published Dice predictor, on slices of this size (the paper's is 512).",
)
def train(
    data: Path,
    out: Path | None,
    work: Path | None,
    days: int,
    skip_bad_cases: bool,
    models: Path | None,
    rules: Path | None,
    device: str | None,
    from_scratch: bool,
    check: bool,
    **recipe: Any,
) -> None:
    """Fine-tune or train the networks, and calibrate their scores.

    Patients are split between the refiner, the Dice predictor and calibration, so that no step sees
    another's. Run the same command again to go on after a kill: its work lies in OUT.work unless --work
    is given.
    """
    from couchside.bundle import load_models
    from couchside.training import commission

    chosen = {key: value for key, value in recipe.items() if value}
    if chosen["network"] == "ours" and (stray := chosen.keys() & {"organs", "width", "coarsen", "epochs"}):
        raise click.UsageError(f"--{min(stray).replace('organs', 'organ')} is for --network published")
    if from_scratch and models:
        raise click.UsageError("--from-scratch and --models exclude each other")
    if check:
        return say(f"Found {_dataset(data, rules, days, skip_bad_cases).description}")
    if not out:
        raise click.UsageError("give --out, or --check")
    require_writable(out)
    with _workshop(work or Path(f"{out.resolve()}.work"), device) as shop:
        base = None if from_scratch else load_models(shop.device, models)
        dataset = _dataset(data, rules, days, skip_bad_cases)
        say(f"Found {dataset.description}", err=True)
        _save(out, commission.train(dataset, commission.Recipe(**chosen), base, shop), shop)


@click.command(epilog=_epilog("couchside calibrate cases/ --out our-models/"))
@_data_options
@click.option("--out", type=FOLDER, required=True, help="The folder for the new bundle.")
def calibrate(
    data: Path, out: Path, work: Path | None, models: Path | None, device: str | None, **reading: Any
) -> None:
    """Fit the predicted Dice and its bound to your own cases."""
    from couchside.bundle import load_models
    from couchside.training import commission

    require_writable(out)
    with _workshop(work, device) as shop:
        base = load_models(shop.device, models)
        _save(out, commission.calibrate(_dataset(data, **reading), base, shop), shop)


@click.command(epilog=_epilog("couchside evaluate cases/ --out evaluation/"))
@_data_options
@click.option("--out", type=FOLDER, required=True, help="The folder for evaluation.html and evaluation.csv.")
def evaluate(
    data: Path, out: Path, work: Path | None, models: Path | None, device: str | None, **reading: Any
) -> None:
    """Measure contours and scores against true contours.

    Patients whom the models were trained or calibrated on are left out.
    """
    from couchside.bundle import load_models
    from couchside.evaluation import report

    require_writable(out)
    with _workshop(work, device) as shop:
        measured = load_models(shop.device, models)
        dataset = _dataset(data, **reading, held_out=True)
        evaluation = report.evaluate(dataset, measured, shop)
    evaluation.save(out)
    for finding in evaluation.findings[len(dataset.findings) :]:
        say(f"Left out: {finding.case}: {finding.text}.", err=True)
    click.echo(f"Wrote {out / 'evaluation.html'} and evaluation.csv.")


COMMANDS = (evaluate, calibrate, train)
