"""What every workload has."""

import os
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import WORKER_COUNTS, Contender


class Workload:
    """A workload is one job, done in three ways: by us, by the code that people usually write, and
    by an expert.
    """

    title: str
    unit = "samples/s"
    seconds = 1.0
    """The length of one timed run."""
    tolerance = 0.0

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def ours(self) -> Contender:
        raise NotImplementedError

    def usual(self) -> Contender:
        raise NotImplementedError

    def experts(self) -> list[Contender]:
        """Return what an expert might write or install.

        Only the one that does best in short trials is timed.
        """
        raise NotImplementedError

    def size(self, batch) -> float:
        return len(batch[1])

    def best(self, contenders, stretch):
        return harness.best_choice(contenders, self.seconds * stretch / 4, self.size)

    def check(self, chosen) -> None:
        settings = {contender.name: setting for contender, setting in chosen}
        harness.check_equal(
            self.title, [contender for contender, _ in chosen], settings, self.tolerance
        )

    def rate(self, contender, setting, stretch) -> float:
        return harness.measure(contender, setting, self.seconds * stretch, self.size)

    def remarks(self, chosen) -> list[str]:
        """Return any further figures that a reader needs, to judge the rates."""
        return []

    def close(self) -> None:
        """End whatever the workload has started."""

    def files(self, name, write) -> Path:
        """Return a folder that `write` has filled. Workloads that give one name share it."""
        if not (folder := self.folder / name).exists():
            folder.mkdir()
            write(folder)
            os.sync()  # Or the kernel would write them out during a run.
        return folder


def loading(
    name,
    kind,
    dataset,
    settings=WORKER_COUNTS,
    checked=True,
    normalise=lambda batch: batch,
    **options,
):
    """Return a contender that goes through epoch after epoch of a loader of this `kind`."""

    def make(workers):
        loader = kind(dataset, num_workers=workers, persistent_workers=workers > 0, **options)
        while True:
            yield from loader

    return Contender(name, make, settings, checked, normalise)
