"""Time every interface, on usual cases and on smaller and larger ones, beside the open tools.

It ends with the targets, and exits 1 if one is missed. `pip install '.[bench]'` adds rt-utils;
Plastimatch and Chromium are used if they are on the PATH.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks import commands, conversions, interfaces, sizes
from benchmarks.cases import given_or_phantoms, parser
from benchmarks.interfaces import COLD, DELIVERY, OVERHEAD, WORKER_GB, Figures
from benchmarks.peer import time_peer

PEER, USUAL = "SimpleITK rigid + Demons alone", "usual"
_STORED_CASES = (10_000, 100_000)


def measure(cases: dict[Path, str], scratch: Path, device: str | None) -> dict[str, list[Figures]]:
    """Return the figures of each case, by its column. The peer runs in turn with us, on the usual ones."""
    columns: dict[str, list[Figures]] = {column: [] for column in cases.values()}
    interfaces.time_python(next(iter(cases)), device)
    with interfaces.department(scratch / "data", device) as department:
        for number, (case, column) in enumerate(cases.items()):
            print(f"Timing {case.name}...", file=sys.stderr)
            figures = interfaces.time_python(case, device) | interfaces.time_command(case, scratch, device)
            figures |= department.time(case, f"LINAC{number}")
            figures |= {
                f"Reading the CBCT: {k}": v for k, v in conversions.time_reading(case / "cbct").items()
            }
            columns[column].append(figures | ({PEER: time_peer(case)} if column == USUAL else {}))
    return columns


def print_columns(means: dict[str, Figures]) -> None:
    print(f"\n{'Seconds':38}", *(f"{column:>8}" for column in means), sep="  ")
    for row in means[USUAL]:
        cells = (f"{each[row]:{max(len(k), 8)}.3f}" if row in each else "" for k, each in means.items())
        print(f"{row:38}", *cells, sep="  ")


def targets(
    means: dict[str, Figures], structures: Figures, starts: Figures
) -> Iterator[tuple[str, float, float]]:
    """Yield what is measured, its figure, and the most that it may be."""
    usual = means[USUAL]
    yield "Registration, as a share of SimpleITK's", usual["  registration"] / usual[PEER], 1 / 6
    yield "Last slice to delivery, as a share of it", usual[DELIVERY] / usual[PEER], 0.5
    yield "A cold `adapt`, as a share of it", usual[COLD] / usual[PEER], 1
    for column in sorted(means.keys() & {USUAL, "real"}):
        ours, theirs = (means[column][f"Reading the CBCT: {who}"] for who in ("Couchside", "SimpleITK"))
        yield f"Reading a {column} series, as a share of SimpleITK's", ours / theirs, 0.5
    for peer, most in (("rt-utils", 0.2), ("Plastimatch", 1)):
        if peer in structures:
            yield (
                f"To masks and back, as a share of {peer}'s",
                structures["Couchside"] / structures[peer],
                most,
            )
    yield "Queue, database and broker, s", usual[OVERHEAD], 0.2
    yield "The slowest of `--help` and `cases`, s", max(starts.values()), commands.TARGET_SECONDS
    yield WORKER_GB, usual[WORKER_GB], 2


def _run(name: str, *arguments: object) -> int:
    print(f"\npython -m benchmarks.{name}", *arguments, flush=True)
    return subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]).returncode


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--real", nargs="*", type=Path, default=[], help="cases with a real CBCT")
    arguments.add_argument("--device", choices=["cpu", "cuda"])
    given = arguments.parse_args()
    usual = given_or_phantoms(given.cases)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        others = dict(sizes.other_sizes(usual[0], scratch))
        cases = dict.fromkeys(usual, USUAL) | dict.fromkeys(given.real, "real")
        columns = measure(cases | {case: size for size, case in others.items()}, scratch, given.device)
        means = {
            k: {row: fmean(each[row] for each in found) for row in found[0]} for k, found in columns.items()
        }
        print_columns(means)
        print(f"The slowest usual delivery took {max(each[DELIVERY] for each in columns[USUAL]):.2f} s.")
        structures = conversions.time_structures(others[sizes.CROWDED] / "plan", scratch / "masks")
    print("\n60 structures to masks and back:", *(f"{k} {v:.2f} s." for k, v in structures.items()))
    starts = {
        f"{command}, {count:,} stored": seconds
        for count in _STORED_CASES
        for command, seconds in commands.time_commands(count, 11).items()
    }
    print(*(f"{seconds:5.2f} s  {command}" for command, seconds in starts.items()), sep="\n")
    missed = sum(_run("queue", "--cases", count) for count in _STORED_CASES)
    if shutil.which("chromium"):
        missed += _run("viewer", "--rounds", 3)
    print(f"\n{'Target':54}Measured  At most")
    for name, figure, most in targets(means, structures, starts):
        print(f"{name:54}{figure:8.2f} {most:8.2f}{'  MISSED' * (figure > most)}")
        missed += figure > most
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
