"""What we plant in torch's samplers, to learn of a framework's `set_epoch`.

A wrapper around the method would be simpler, but it is bound to one sampler. A `copy.copy` of that
sampler would then set the original's epoch, and repeat its own order in silence.
"""

from typing import Any

from torch.utils.data import DistributedSampler


class EpochNote:
    """A `set_epoch` for a stock sampler that has none, which only remembers its argument."""

    epoch: int | None = None

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch


class _HeardEpoch(int):
    """An epoch that we have acted on. Any `set_epoch` replaces it, even with an equal one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def mark_epoch(sampler: DistributedSampler[Any]) -> int | None:
    """Return an object that is this sampler's `epoch` until that is next set, if it has one."""
    epoch = vars(sampler).get("epoch")
    if not isinstance(epoch, int):
        return None
    if type(epoch) is not _HeardEpoch:  # A mark that another loader has made serves us too.
        epoch = vars(sampler)["epoch"] = _HeardEpoch(epoch)
    return epoch
