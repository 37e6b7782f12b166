"""Copying a batch's rows out of the slots of a cache."""

from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels import extension


def cached_rows(
    sources: Array,
    rows: Array,
    firsts: Array,
    band_rows: int,
    slot_of: Any,
    used_at: Array,
    clock: int,
    memory: Array,
    out: Array,
) -> bool:
    """Fill `out[k]` with row `rows[k]` of `sources[k]`.

    Return False instead if one of them is in no slot.

    Args:
        firsts: The key of each source's first band of `band_rows` rows. The later bands have the
            next keys.
        slot_of: Each key's position in `memory`, or a negative number.
        used_at: For each slot, a number that is set to `clock` if it is used.
    """
    level = extension.level
    if level is not None and type(slot_of) is np.ndarray:
        sources = np.ascontiguousarray(sources, np.int64)
        rows = np.ascontiguousarray(rows, np.int64)
        kernel = extension.compiled.cached_rows
        return kernel(level, sources, rows, firsts, band_rows, slot_of, used_at, clock, memory, out)
    bands, within = np.divmod(rows, band_rows)
    slots = slot_of[bands + firsts[sources]]
    if slots.item(slots.argmin()) < 0:
        return False
    used_at[slots] = clock
    memory.reshape(-1, *memory.shape[2:]).take(slots * memory.shape[1] + within, 0, out, "clip")
    return True
