"""Keeping decoded chunks and bands in the equal slots of one array.

A single call can then make a batch from many of them.
"""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.warning import warn
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.kernels.slots import cached_rows
from torchdata_ext.system.per_process import PerProcess

Targets = Sequence[Array] | Array
"""Contiguous arrays to decode into, which may be the items of one array."""
DecodeIntoSlots = Callable[[Array, Targets], None]
"""Fills each array with the data of the key at that position in the batch."""
CopyFromSlots = Callable[[Array, Array, Array], None]
"""Takes the array of all slots, some of their numbers, and the positions to serve from those."""

_SCRATCH_BYTES = 2 << 20
_SMALL_SLOT = 4096  # Up to this many bytes, copying a slot costs less than making a view of it.
_GROWTH = 4
_MANY_KEYS = 1 << 22  # Beyond this, an array with a place for each key would take too much memory.
_LARGE_ROW = 8192  # Such rows are copied one by one, with no array in between.
_ENOUGH = 32  # Keys decoded a second time, before we judge.
_WASTE = 6  # Rows decoded for each one used. Workers that share a pool stay below it.
# In place of its slot, a key was never asked for, was given up, or is being decoded.
_NEVER, _EVICTED, _COMING = -1, -2, -3
_CLAIMED = np.iinfo(np.int64).max  # The time of use of a slot that is being filled.


class BandReader(Protocol):
    """This is what fills a cache of bands: a store, or its decoder.

    Rows beyond a source's end get any values.
    """

    def read_bands(self, sources: Array, firsts: Array, targets: Targets) -> None:
        """Fill each target with the band that begins at that row."""

    def read_band(self, source: int, first: int, target: Array) -> None:
        """Do the same for one band, without the cost of index arrays."""


class _SparseSlots:
    """This stands in for the array of each key's slot, and holds only the keys that have one."""

    def __init__(self) -> None:
        self._slots: dict[int, int] = {}

    def item(self, key: int) -> int:
        return self._slots.get(key, _NEVER)

    def __getitem__(self, keys: Array) -> Array:
        return np.fromiter(map(self.item, keys.tolist()), np.int64, len(keys))

    def __setitem__(self, keys: Any, slots: Any) -> None:
        pairs = np.broadcast(keys, slots) if isinstance(keys, np.ndarray) else [(keys, slots)]
        for key, slot in pairs:
            if slot == _EVICTED:
                self._slots.pop(key, None)
            else:
                self._slots[int(key)] = int(slot)


class SlotCache:
    """This cache keeps the most recently used chunks, or bands of them, decoded.

    A thread claims slots under the lock and decodes into them outside it, so that others can read
    meanwhile. The array grows as it fills.

    Args:
        shape: The shape of a slot.
        keys: The keys are the numbers below this.
        limit: The most bytes to keep, though there is one slot in any case.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], keys: int, limit: int) -> None:
        self._shape, self._dtype, self._keys = shape, dtype, keys
        self._slot_bytes = max(1, math.prod(shape) * dtype.itemsize)
        self._count = max(1, min(keys, limit // self._slot_bytes))
        self.holds_all = self._count >= keys
        self._slots = np.empty((0, *shape), dtype)
        self._slot_of: Any = np.full(keys + 1, _NEVER) if keys <= _MANY_KEYS else _SparseSlots()
        self._key_in = np.empty(0, np.int64)
        """Each slot's key. An empty slot has the key after the last."""
        self._used_at = np.empty(0, np.int64)
        self._clock = 0
        self._fresh = 0
        """The first slot that was never used."""
        self._decoded_again = self._rows_used = 0
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting_threads = 0

    def _grow(self, needed: int) -> None:
        """Make room. Sizes are fractions of the limit, so the copy never takes memory past it."""
        size, used = self._count, len(self._slots)
        while size // _GROWTH >= needed:
            size //= _GROWTH
        slots = np.empty((size, *self._shape), self._dtype)
        key_in, used_at = np.full(size, self._keys), np.zeros(size, np.int64)
        slots[:used], key_in[:used], used_at[:used] = self._slots, self._key_in, self._used_at
        self._slots, self._key_in, self._used_at = slots, key_in, used_at

    def is_first_sight(self, keys: Array) -> bool:
        """Return whether most of these keys were never asked for, and note that they now are."""
        with self._lock:
            new = keys[self._slot_of[keys] == _NEVER]
            if len(new):
                self._slot_of[new] = _EVICTED
        return 2 * len(new) > len(keys)

    def read_kept(
        self,
        sources: Array,
        rows: Array,
        firsts: Array,
        band_rows: int,
        out: Array,
    ) -> bool:
        """Fill `out` as `cached_rows` does if all its rows are in slots, and return whether so."""
        with self._lock:
            self._clock += 1
            tables = self._slot_of, self._used_at, self._clock, self._slots
            found = cached_rows(sources, rows, firsts, band_rows, *tables, out)
            if found:
                self._rows_used += len(rows)
        return found

    def read_rows(self, keys: Array, within: Array, out: Array, decode: DecodeIntoSlots) -> None:
        """Fill `out[k]` with row `within[k]` of the slot of `keys[k]`."""
        with self._lock:
            self._clock += 1
            self._rows_used += len(keys)

            def copy(memory: Array, slots: Array, positions: Array) -> None:
                if out[0].nbytes < _LARGE_ROW:
                    out[positions] = memory[slots, within[positions]]
                    return
                for position, slot in zip(positions.tolist(), slots.tolist(), strict=True):
                    out[position] = memory[slot, within[position]]

            self._serve(keys, copy, decode)

    def read_run(
        self, key: int, first: int, rows: int, out: Array, decode: Callable[[int, Array], None]
    ) -> bool:
        """Fill `out` from row `first` of a key on, and go on with the next keys.

        Return whether any of them was missing.

        Args:
            rows: How many rows each of these keys has.
            decode: Fills a slot with the data of a key.
        """
        done, total, missed = 0, len(out), False
        with self._lock:
            self._rows_used += total
            while done < total:
                slot = self._slot_of.item(key)
                if slot < 0:
                    self._bring(key, slot, decode)
                    missed = True
                    continue
                self._used_at[slot] = self._clock = self._clock + 1
                count = min(rows - first, total - done)
                out[done : done + count] = self._slots[slot, first : first + count]
                key, first, done = key + 1, 0, done + count
        return missed

    def _bring(self, key: int, state: int, decode: Callable[[int, Array], None]) -> None:
        """Decode a missing key, or wait if other threads have claimed it or every slot."""
        if state != _COMING:
            is_full = self._fresh == self._count
            slot = int(self._used_at.argmin()) if is_full else self._free_slots(1).item()
            if self._used_at.item(slot) != _CLAIMED:
                self._decoded_again += state == _EVICTED
                self._fill(slot, key, decode, key, self._slots[slot])
                return
        self._wait()

    def has(self, key: int) -> bool:
        """Return whether a key is in a slot at this moment."""
        return self._slot_of.item(key) >= 0

    def serve(self, keys: Array, copy: CopyFromSlots, decode: DecodeIntoSlots) -> None:
        """Have `copy` serve each position in `keys` once, from a slot that holds its key."""
        with self._lock:
            self._clock += 1
            self._serve(keys, copy, decode)

    def _serve(self, keys: Array, copy: CopyFromSlots, decode: DecodeIntoSlots) -> None:
        """Decode and copy in waves, since a batch may need more keys than there are slots."""
        waiting = np.arange(len(keys))
        while True:
            slots = self._slot_of[keys[waiting]]
            ready = slots >= 0
            if ready.any():
                self._used_at[slots[ready]] = self._clock
                copy(self._slots, slots[ready], waiting[ready])
                waiting = waiting[~ready]
                if not len(waiting):
                    return
                slots = slots[~ready]
            absent = waiting[slots != _COMING]
            wanted, firsts = np.unique(keys[absent], return_index=True)
            if len(wanted) > self._count and self._slots.nbytes < _SCRATCH_BYTES:
                # The waves would be too small.
                self._note_repeats(wanted)
                self._slot_of[wanted] = _EVICTED
                self._unlocked(serve_once, self._shape, self._dtype, keys, waiting, copy, decode)
                return
            free = self._free_slots(len(wanted))
            if not len(free):  # Other threads are decoding these keys, or into every slot.
                self._wait()
                continue
            wanted, positions = wanted[: len(free)], absent[firsts[: len(free)]]
            self._note_repeats(wanted)
            self._fill(free, wanted, decode, positions, self._targets(free))

    def _note_repeats(self, keys: Array) -> None:
        self._decoded_again += int(np.count_nonzero(self._slot_of[keys] == _EVICTED))

    def _targets(self, slots: Array) -> Targets:
        """Return views of these slots, or one copy of them all if they are small."""
        if self._slot_bytes <= _SMALL_SLOT:
            return self._slots[slots]
        return [self._slots[slot] for slot in slots.tolist()]

    def _free_slots(self, count: int) -> Array:
        """Return up to so many slots that no thread has claimed, of those used longest ago."""
        first = self._fresh
        self._fresh = min(self._fresh + count, self._count)
        if self._fresh > len(self._slots):
            self._grow(self._fresh)
        if first + count <= self._count:
            return np.arange(first, first + count)
        slots = self._used_at.argpartition(min(count, self._count) - 1)[:count]
        return slots[self._used_at[slots] != _CLAIMED]

    def _fill(
        self, slots: Any, keys: Any, decode: Callable[..., None], which: Any, targets: Targets
    ) -> None:
        """Claim slots for keys, and fill them by `decode(which, targets)` or leave them empty.

        The slots and keys are two arrays, or two numbers. `targets` are views or a copy of them.
        """
        slot_of, memory = self._slot_of, self._slots
        is_copy = isinstance(targets, np.ndarray) and targets.base is not memory
        try:
            slot_of[self._key_in[slots]] = _EVICTED
            slot_of[keys], self._used_at[slots] = _COMING, _CLAIMED
            self._unlocked(decode, which, targets)
            # Another thread may have grown the array meanwhile.
            if is_copy or memory is not self._slots:
                self._slots[slots] = targets
            slot_of[keys], self._key_in[slots] = slots, keys
        except BaseException:
            slot_of[keys], self._key_in[slots] = _EVICTED, self._keys
            raise
        finally:
            self._used_at[slots] = 0
            if self._waiting_threads:
                self._changed.notify_all()

    def _wait(self) -> None:
        self._waiting_threads += 1
        try:
            self._changed.wait()
        finally:
            self._waiting_threads -= 1

    def _unlocked(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            self._lock.release()
            work(*arguments)
        finally:
            self._lock.acquire()

    @property
    def is_thrashing(self) -> bool:
        """Whether slots are decoded again and again for a few rows each, as in a shuffle."""
        again = self._decoded_again
        return again >= _ENOUGH and again * self._shape[0] > _WASTE * self._rows_used


def leading(targets: Targets, count: int) -> Targets:
    """Return the first `count` items of each target, since a slot may be larger than its data."""
    if isinstance(targets, np.ndarray):
        return targets[:, :count]
    return [target[:count] for target in targets]


def serve_once(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    keys: Array,
    positions: Array,
    copy: CopyFromSlots,
    decode: DecodeIntoSlots,
) -> None:
    """Serve these positions in `keys` as a cache would, from slots that are not kept."""
    positions = positions[keys[positions].argsort(kind="stable")]
    ordered = keys[positions]
    begins = np.append(True, ordered[1:] != ordered[:-1])
    edges = [*np.flatnonzero(begins).tolist(), len(positions)]
    slots = np.cumsum(begins) - 1
    step = min(len(edges) - 1, max(2, _SCRATCH_BYTES // max(1, math.prod(shape) * dtype.itemsize)))
    memory, firsts = np.empty((step, *shape), dtype), positions[begins]
    for first in range(0, len(firsts), step):
        count = min(step, len(firsts) - first)
        some = slice(edges[first], edges[first + count])
        decode(firsts[first : first + count], memory[:count])
        copy(memory, slots[some] - first, positions[some])


class ChunkCache(NamedTuple):
    """This holds slots that several layouts share, with the first key of each source in them."""

    slots: PerProcess[SlotCache]
    first_keys: Array


class BandCache:
    """This cache gives rows out of bands, which hold only the picked part of each row.

    A band is the chunks that hold the same rows, or a block of rows of a remote file.

    Args:
        is_block: Whether bands are such blocks, which changes only the wording of a warning.
    """

    def __init__(self, index: ColumnIndex, cache: ChunkCache, rows: int, is_block: bool) -> None:
        self._index, self.rows, self._is_block = index, rows, is_block
        self._slots, self._first_keys = cache

    def read_rows(self, sources: Array, rows: Array, out: Array, store: BandReader) -> bool:
        """Fill `out` with these rows, or return False if they are better read past the cache."""
        slots = self._slots.get()
        is_dense = out.flags.c_contiguous
        if is_dense and slots.read_kept(sources, rows, self._first_keys, self.rows, out):
            return True
        keys, within = np.divmod(rows, self.rows)
        keys += self._first_keys[sources]
        # A worker that lives for one epoch meets each row once, and gains nothing by keeping it.
        if self.rows == 1 and slots.is_first_sight(keys):
            return False

        def decode(positions: Array, targets: Targets) -> None:
            firsts = rows[positions] - within[positions]
            store.read_bands(sources[positions], firsts, leading(targets, self.rows))

        slots.read_rows(keys, within, out, decode)
        if slots.is_thrashing:
            self._warn_of_thrashing(sources.item(0))
        return True

    def read_run(self, source: int, first: int, out: Array, store: BandReader) -> bool:
        """Fill `out` with consecutive rows, or return False if `read_rows` suits them better."""
        size, slots = self.rows, self._slots.get()
        if len(out) > size:
            if size == 1 or slots.holds_all:
                return False
            self._read_long_run(source, first, out, store)
            return True
        first_key = self._first_keys.item(source)
        if size == 1 and not slots.has(first_key + first):
            return False

        def decode(key: int, slot: Array) -> None:
            store.read_band(source, (key - first_key) * size, slot[:size])

        missed = slots.read_run(first_key + first // size, first % size, size, out, decode)
        if missed and slots.is_thrashing:
            self._warn_of_thrashing(source)
        return True

    def _read_long_run(self, source: int, first: int, out: Array, store: BandReader) -> None:
        """Decode whole bands straight into `out`, since keeping them would push others out."""
        size = self.rows
        slots = self._slots.get()
        first_key = self._first_keys.item(source)
        starts, targets = [], []
        for start in range(first - first % size, first + len(out), size):
            part = out[max(start - first, 0) : start + size - first]
            if len(part) < size or slots.has(first_key + start // size):
                self.read_run(source, max(start, first), part, store)
            else:
                starts.append(start)
                targets.append(part)
        if starts:
            store.read_bands(np.full(len(starts), source), np.array(starts), targets)

    def _warn_of_thrashing(self, source: int) -> None:
        if not self._index.files.warned.take():
            return
        if self._is_block:
            how = f"is fetched in blocks of {self.rows:,} rows, each"
        else:
            how = f"is in chunks of {self.rows:,} rows, each decoded whole"
        warn(
            f"{self._index.where(source)} {how} for a few of them, which is slow. "
            "Pass batch_sampler=BlockShuffleSampler(dataset, batch_size), or give the dataset a "
            "cache_bytes that holds the column.",
            RuntimeWarning,
        )
