"""Noticing a call of the dataset's own `set_epoch`, which doesn't reach the copies in persistent workers."""

from torchdata_ext.diagnostics.changes import outline
from torchdata_ext.loader.transport.records import Job, Start
from torchdata_ext.loader.user_state import epoch_takers


class EpochWatch:
    """This remembers what the datasets that have `set_epoch` were like when the last epoch began.

    Make it after the workers have started, since sending a dataset to them moves its tensors to shared memory.
    """

    def __init__(self, job: Job, start: Start) -> None:
        self._takers = epoch_takers(job.dataset) if job.num_workers and job.persistent else []
        self._start, self._outline = start, outline(self._takers)

    def copies_are_stale(self, start: Start) -> bool:
        """Whether those datasets have changed in a way that the epoch's `start` won't repeat in the workers."""
        if start.told and (start.epoch != self._start.epoch or not self._start.told):
            return False
        return outline(self._takers) != self._outline
