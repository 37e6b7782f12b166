"""Warnings for when the workers' copies of a dataset and the training process's own have drifted apart."""

import re

from torchdata_ext.core.warning import warn
from torchdata_ext.diagnostics.changes import Outline, changed_paths, outline
from torchdata_ext.loader.transport.records import Job
from torchdata_ext.loader.user_state import epoch_takers


class DatasetCopies:
    """This remembers what the dataset was like when the workers started, if anything could come to depend on that."""

    def __init__(self, job: Job, *, resizes: bool = False) -> None:
        takers = epoch_takers(job.dataset) if job.num_workers else []
        codes = [getattr(type(taker).set_epoch, "__code__", None) for taker in takers]
        self._epoch_names = {name for code in codes if code for name in code.co_names}
        may_replace = job.num_workers and (job.on_error != "raise" or job.memory_limit is not None)
        self._dataset = job.dataset
        self._matters = bool(resizes or may_replace or (job.persistent and takers))
        self._before: Outline | None = None
        self._told = False

    def workers_started(self, *, anew: bool = False) -> None:
        """Look at the dataset, if we haven't. Not before now, since sending it to a worker shares its tensors."""
        if self._matters and (anew or self._before is None):
            self._before = outline(self._dataset)

    def _changes(self) -> tuple[list[str], list[str]]:
        """Return the changed parts that the dataset's `set_epoch` may have set, and then the other changed parts."""
        changed, filled = changed_paths(self._before, self._dataset) if self._before else ([], [])
        by_set_epoch = [path for path in changed + filled if self._epoch_names & set(re.findall(r"\w+", path)[1:])]
        return by_set_epoch, [path for path in changed if path not in by_set_epoch]

    def begin_epoch(self, *, told: bool) -> None:
        """`told` means that `loader.set_epoch` was used, which reaches the workers."""
        self._told = told
        if self._epoch_names and not told and (paths := self._changes()[0]):
            warn(
                f"{paths[0]} has changed, but persistent workers keep their own copies of the dataset, which its "
                "set_epoch() doesn't reach. Call loader.set_epoch(), which does.",
                RuntimeWarning,
            )

    def drift(self) -> str | None:
        """Return a part of the dataset that differs from the workers' copies, if any does."""
        by_set_epoch, others = self._changes()
        return next(iter(others + ([] if self._told else by_set_epoch)), None)

    def before_replacing(self) -> None:
        if path := self.drift():
            warn(
                f"{path} has changed since the workers started. The worker that replaces a lost one gets the "
                "dataset as it is now, so its batches may differ from those that the lost one would have made.",
                RuntimeWarning,
            )
