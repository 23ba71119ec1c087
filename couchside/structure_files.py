"""A folder with a file for each structure. No structure's name becomes a path."""

import json
import re
from collections.abc import Iterable
from itertools import chain, count
from pathlib import Path

_INDEX = "names.json"


def make_folder(folder: Path, names: Iterable[str], ending: str) -> dict[str, Path]:
    """Return a distinct path for each structure, and write an index from file names to their own."""
    index: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^A-Za-z0-9+~-]+", "_", name).strip("_").lstrip("-~")[:64] or "structure"
        taken = {file.lower() for file in index}
        files = (f"{stem}{number}{ending}" for number in chain([""], (f"_{n}" for n in count(2))))
        index[next(file for file in files if file.lower() not in taken)] = name
    folder.mkdir(exist_ok=True)
    (folder / _INDEX).write_text(json.dumps(index, indent=1, ensure_ascii=False), "utf-8")
    return {name: folder / file for file, name in index.items()}


def clear_folder(folder: Path) -> None:
    """Remove the files that `make_folder` listed here, and nothing else."""
    if (index := folder / _INDEX).is_file():
        listed = index.read_text("utf-8")
        for path in folder.iterdir():
            if f'"{path.name}":' in listed:
                path.unlink()
        index.unlink()
