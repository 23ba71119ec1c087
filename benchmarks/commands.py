"""Time `couchside --help` and `couchside cases` from a cold start: `python -m benchmarks.commands`."""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.queue import arguments, fill
from couchside.settings import Settings
from db import queue
from db.database import Database

TARGET_SECONDS = 0.5


def median_seconds(arguments: list[str], repeats: int, variables: dict[str, str]) -> float:
    command = [str(Path(sys.executable).with_name("couchside")), *arguments]

    def once() -> float:
        start = time.perf_counter()
        subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(repeats))


def time_commands(cases: int, repeats: int, database_url: str | None = None) -> dict[str, float]:
    """Return each command's median wall time, with this many cases stored."""
    for package in ("cli", "couchside", "db"):  # as an installer leaves them
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    with tempfile.TemporaryDirectory() as data:
        settings = Settings(data=data, database_url=database_url)
        database = Database(settings)
        database.migrate()
        if queue.list_cases(database, 1):
            sys.exit("That database is in use: give an empty one.")
        fill(database, cases)
        database.engine.dispose()
        file = Path(data, "couchside.toml")
        file.write_text(f"data = '.'\ndatabase_url = '{database_url or ''}'")
        from_file = {"COUCHSIDE_CONFIG": str(file)}
        return {
            "couchside --help": median_seconds(["--help"], repeats, {}),
            "couchside cases": median_seconds(["cases"], repeats, from_file),
            "couchside cases, set by variables": median_seconds(
                ["cases"], repeats, settings.to_environment()
            ),
        }


def main() -> None:
    given = arguments(__doc__)
    times = time_commands(given.cases, given.repeats, given.database_url)
    for command, seconds in times.items():
        print(f"{seconds:5.2f} s  {command}")
    print(f"{given.cases:,} cases; the target is {TARGET_SECONDS} s")
    sys.exit(max(times.values()) > TARGET_SECONDS)


if __name__ == "__main__":
    main()
