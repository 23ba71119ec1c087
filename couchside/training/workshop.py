"""The work folder. All that training makes lies here under a name for what it was made from.

So a rerun goes on where a killed one stopped, and other data or options reuse only what still holds.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import load_file
from torch import Tensor

from couchside.errors import RegistrationError
from couchside.plan_file import SUFFIX
from couchside.training.datasets import Case
from couchside.training.samples import Sample, load_sample, save_atomically, save_sample

log = logging.getLogger(__name__)
T = TypeVar("T")


class Workshop:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device = folder, device
        self.unregistered: set[str] = set()
        """The titles of the cases that turned out to be blank, or to share no anatomy with their plan."""

    def file(self, *parts: str) -> Path:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds patients' scans
        path = self.folder.joinpath(*parts[:-1], f"{parts[-1]}.safetensors")
        path.parent.mkdir(exist_ok=True)
        return path

    def sample(self, case: Case) -> Sample | None:
        """Return the registered case, or None if the service would make no contours of it either."""
        path = self.file(f"samples{SUFFIX}", case.key)
        if not path.exists():
            sample = None
            with suppress(RegistrationError):
                sample = case.make()
            save_sample(sample, path)
        if (sample := load_sample(path, self.device)) is None:
            self.unregistered.add(case.title)
        return sample

    def each(self, title: str, cases: Sequence[Case], work: Callable[[Case], T]) -> Iterator[T]:
        """Work on one case per core, and yield the results in order."""
        cores = torch.get_num_threads()
        pool = ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,))
        try:
            for done, result in enumerate(pool.map(torch.inference_mode()(work), cases), 1):
                if done % 10 == 0 or done == len(cases):
                    log.info("%s: case %d of %d", title, done, len(cases))
                yield result
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(cores)

    def examples(
        self, stage: str, cases: Sequence[Case], make: Callable[[Sample], dict[str, Tensor]]
    ) -> list[dict[str, Tensor]]:
        """Return what `make` finds in each case. `stage` must change with all that `make` depends on."""

        def cached(case: Case) -> Path:
            if not (path := self.file(stage + SUFFIX, case.key)).exists():
                sample = self.sample(case)
                save_atomically(make(sample) if sample else {}, path)
            return path

        paths = list(self.each(f"examples for the {stage.rsplit('-', 1)[0]}", cases, cached))
        return [load_file(path) for path in paths]
