"""What the machine and a loader's options allow an automatic pool."""

import math
from collections.abc import Sequence

from torchdata_ext.loader.config import Config
from torchdata_ext.system import machine

_MOST_WAITING = 32  # Workers for a dataset that mostly waits, on however few cores.
_DESCRIPTORS = 16  # That we allow for each worker. It takes six, and the rest are the user's.
_BY_LANES = (1, 2, 4, 8)  # The counts that BlockShuffleSampler's batches suit by default.


def most_workers(cores: float) -> int:
    wanted = max(_MOST_WAITING // machine.local_ranks(), _MOST_WAITING // 2, round(cores))
    return max(1, min(wanted, machine.descriptor_limit() // _DESCRIPTORS))


def worker_counts(config: Config, most: int) -> Sequence[int]:
    """Return the numbers of workers to choose from, in rising order.

    Zero is never among them: whatever the user's code changed in place would then stay in the training process.
    """
    if config.keeps_to_workers:
        return [count for count in _BY_LANES if count <= most]
    return range(1, most + 1)


def spare_memory() -> float:
    """Return the bytes that this rank's workers may still take, which is negative if they should give some back."""
    if (room := machine.memory_room()) is None:
        return math.inf
    reserve = min(room.limit / 20, 1 << 30)
    # Between one reserve and two they do neither, so that they don't take back at once what they gave.
    spare = room.free - reserve if room.free < reserve else max(0, room.free - 2 * reserve)
    return spare / machine.local_ranks()
