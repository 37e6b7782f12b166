"""What the machine and a loader's options allow an automatic pool."""

import math
import multiprocessing
from collections.abc import Sequence

from torchdata_ext.core import machine, plans
from torchdata_ext.loader.settings import Settings
from torchdata_ext.loader.survey import Survey

_MOST_WAITING = 32  # Workers for a dataset that mostly waits, on however few cores.
_DESCRIPTORS = 16  # That we allow for each worker. It takes six, and the rest are the user's.
_BY_LANES = (0, 1, 2, 4, 8)  # The counts that BlockShuffleSampler's batches suit by default.


def most_workers(cores: float) -> int:
    wanted = max(_MOST_WAITING // machine.local_ranks(), _MOST_WAITING // 2, round(cores))
    return max(1, min(wanted, machine.descriptor_limit() // _DESCRIPTORS))


def worker_counts(settings: Settings, most: int) -> Sequence[int]:
    """Return the numbers of workers to choose from, in rising order."""
    counts = _BY_LANES if plans.keeps_to_workers(settings.loader.batch_sampler) else range(most + 1)
    least = int(_needs_a_worker(settings))
    return [count for count in counts if least <= count <= most]


def _needs_a_worker(settings: Settings) -> bool:
    loader, options = settings.loader, settings.options
    if loader.worker_init_fn or loader.timeout or options.on_error != "raise" or options.worker_memory_limit:
        return True
    if (options.concurrency or 1) > 1:  # Its threads would be in the way of a later fork.
        return True
    # A file that the dataset opened on first use here would be shared by all the workers that are forked later.
    forks = (loader.multiprocessing_context or multiprocessing).get_start_method() == "fork"
    return forks and Survey(loader.dataset, loader.collate_fn).remembers


def spare_memory() -> float:
    """Return the bytes that this rank's workers may still take, which is negative if they should give some back."""
    if (room := machine.memory_room()) is None:
        return math.inf
    reserve = min(room.limit / 20, 1 << 30)
    # Between one reserve and two they do neither, so that they don't take back at once what they gave.
    spare = room.free - reserve if room.free < reserve else max(0, room.free - 2 * reserve)
    return spare / machine.local_ranks()
