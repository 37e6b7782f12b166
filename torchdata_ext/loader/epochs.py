"""Which epoch comes next, and whether the workers' copies of the dataset know of it.

`EpochCounter` is the one owner of a loader's epoch number. `EpochWatch` notices a call of the
dataset's own `set_epoch`, which doesn't reach the copies in persistent workers.
"""

import contextlib
import operator
import pickle
from typing import Any

from torch.utils import data

from torchdata_ext.batching import plans
from torchdata_ext.compat.sampler_epochs import EpochNote, mark_epoch
from torchdata_ext.diagnostics.hazards import outline
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.cursors import Cursor, MapCursor, StreamCursor, UserState
from torchdata_ext.loader.transport.messages import EpochCall, EpochStart
from torchdata_ext.loader.user_state import attribute, epoch_takers, is_stateful, to_plain
from torchdata_ext.loader.worker.generators import PrivateGenerators


class EpochCounter:
    """This decides which epoch each `iter()` begins.

    The first of these rules that applies gives the number.

    1. `loader.set_epoch` has fixed it.
    2. A sampler's `set_epoch` has fixed it, since frameworks tell only the sampler. For a
       `DistributedSampler`, whose epoch is 0 even if nobody has set it, that lasts one `iter()`.
    3. It follows the last epoch, or is that of a loaded state.
    """

    def __init__(self) -> None:
        self.next = 0
        """The number by rule 1 or 3."""
        self.is_fixed = False
        self.call: EpochCall | None = None
        """The latest `loader.set_epoch`."""
        self._heard: int | None = None

    def fix(self, epoch: int) -> None:
        self.next, self.is_fixed = operator.index(epoch), True
        self.call = EpochCall(self.next, random_state.capture())

    def told(self, chain: list[Any]) -> int | None:
        """Return the epoch by rule 1 or 2, or None if nobody has named one."""
        if self.is_fixed:
            return self.next
        for link in chain:
            if isinstance(link, plans.PlannedSampler):
                return link._core.fixed_epoch()
            if isinstance(link, data.DistributedSampler):
                epoch = attribute(link, "epoch")
                return None if epoch is self._heard else int(epoch)
            note = attribute(link, "set_epoch")
            if isinstance(note, EpochNote):
                return note.epoch
        return None

    def upcoming(self, chain: list[Any]) -> int:
        told = self.told(chain)
        return self.next if told is None else told

    def begun(self, epoch: int, chain: list[Any]) -> None:
        if not self.is_fixed:
            self.next = epoch + 1
        self._hear(chain)

    def load(self, epoch: int, chain: list[Any]) -> None:
        """Go on from a state's epoch.

        What a `DistributedSampler` was told before counts only if it is later.
        """
        if self.is_fixed or (self.told(chain) or 0) <= epoch:
            self._hear(chain)
        self.next = epoch

    def _hear(self, chain: list[Any]) -> None:
        for link in chain:
            mark = mark_epoch(link) if isinstance(link, data.DistributedSampler) else None
            if mark is not None:
                self._heard = mark
                return


class EpochWatch:
    """This remembers what the datasets that have `set_epoch` were like when the last epoch began.

    Make it after the workers have started, since sending a dataset to them moves its tensors to
    shared memory.
    """

    def __init__(self, config: Config, start: EpochStart) -> None:
        self._takers = []
        if config.num_workers and config.persistent_workers:
            self._takers = epoch_takers(config.dataset)
        self._config, self._start = config, start
        self._state = self._own_state() if self._takers else None
        self._generators = PrivateGenerators(config).capture() if self._takers else None
        self._outline = outline(self._takers)

    def _own_state(self) -> bytes | None:
        with contextlib.suppress(Exception):  # A dataset may have no state until it is iterated.
            if is_stateful(self._config.dataset):
                return pickle.dumps(self._config.dataset.state_dict())
        return None

    def copies_are_stale(self, start: EpochStart) -> bool:
        """Tell whether those datasets have changed in a way that `start` won't repeat."""
        if start.told and (start.epoch != self._start.epoch or not self._start.told):
            return False
        return outline(self._takers) != self._outline

    def for_new_copies(self, cursors: list[Cursor | None]) -> list[Cursor | None]:
        """Return what new workers take over: all that the training process hasn't changed."""
        state = self._own_state()
        generators = PrivateGenerators(self._config).capture()

        def carried(old: Cursor) -> Cursor:
            if old.state is None and old.behind and state == self._state:
                return old  # Its state is reached by loading batches again.
            merged = _merged_pickles(self._state, state, old.state.dataset if old.state else None)
            kept = None if merged is None else UserState(dataset=merged)
            if isinstance(old, StreamCursor):
                return StreamCursor(streams=old.streams, state=kept)
            merged = _merged_pickles(self._generators, generators, old.generators)
            return MapCursor(streams=old.streams, state=kept, generators=merged)

        return [cursor and carried(cursor) for cursor in cursors]


def _merged_pickles(before: bytes | None, now: bytes | None, workers: bytes | None) -> bytes | None:
    if workers is None or before is None or now is None:
        return workers if before == now else None
    return pickle.dumps(_merged(*map(pickle.loads, (before, now, workers))))


def _merged(before: Any, now: Any, workers: Any) -> Any:
    """Return a worker's state with the changes that the training process has made to its own."""
    if repr(to_plain(before)) == repr(to_plain(now)):
        return workers
    # A generator's state is a dict too, whose parts belong together.
    if not all(isinstance(one, dict) for one in (before, now, workers)) or "bit_generator" in now:
        return now
    return {
        key: _merged(before.get(key), value, workers.get(key, value)) for key, value in now.items()
    }
