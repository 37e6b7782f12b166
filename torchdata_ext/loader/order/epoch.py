"""The one owner of a loader's epoch number."""

import operator
from typing import Any

from torch.utils import data

from torchdata_ext.batching import plans
from torchdata_ext.compat.sampler_epochs import EpochNote, mark_epoch
from torchdata_ext.loader import random_state
from torchdata_ext.loader.transport.messages import EpochCall
from torchdata_ext.loader.user_state import attribute


class EpochCounter:
    """This decides which epoch each `iter()` begins.

    The first of these rules that applies gives the number.

    1. `loader.set_epoch` has fixed it.
    2. A sampler's `set_epoch` has fixed it, since frameworks tell only the sampler. For a
    `DistributedSampler`, whose
       epoch is 0 even if nobody has set it, that holds for one `iter()`.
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
