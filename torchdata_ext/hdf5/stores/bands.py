"""Reading rows out of a cache of decoded bands. A band is the chunks that hold the same rows."""

import numpy as np

from torchdata_ext.compose.regions import Picks
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.warning import warn
from torchdata_ext.hdf5.stores.base import Rows, origins_at
from torchdata_ext.hdf5.stores.cache import SlotCache, Targets, leading
from torchdata_ext.hdf5.stores.remote_blocks import RemoteBlocks
from torchdata_ext.hdf5.stores.whole_chunks import WholeChunkReader

_IN_BLOCKS = "is fetched in blocks of {:,} rows, each"
_IN_CHUNKS = "is in chunks of {:,} rows, each decoded whole"


class CachedRows(Rows):
    """These are rows that come out of a cache of bands, which holds only the picked part of each row.

    Args:
        first_bands: The cache's number for the first band of each source.
        uncached: How to read rows without the cache, if each is a band of its own.
    """

    def __init__(
        self,
        reader: WholeChunkReader | RemoteBlocks,
        picks: Picks | None,
        cache: SlotCache,
        first_bands: Array,
        uncached: Rows,
    ) -> None:
        self._reader, self._picks, self._cache, self._first_bands = reader, picks, cache, first_bands
        self._band_rows, self._uncached = reader.layout.band_rows, uncached

    def read(self, sources: Array, rows: Array, out: Array) -> None:
        if self._cache.read_kept(sources, rows, self._first_bands, self._band_rows, out):
            return
        bands, within = np.divmod(rows, self._band_rows)
        bands += self._first_bands[sources]
        # A worker that lives for one epoch meets each row once, and would gain nothing by keeping it.
        if self._band_rows == 1 and self._cache.is_first_sight(bands):
            return self._uncached.read(sources, rows, out)

        def decode(positions: Array, targets: Targets) -> None:
            firsts = rows[positions] - within[positions]
            self._read_bands(sources[positions], firsts, leading(targets, self._band_rows))

        self._cache.read_rows(bands, within, out, decode)
        self._warn_if_thrashing(sources.item(0))

    def read_run(self, source: int, first: int, out: Array) -> None:
        size, base, cache = self._band_rows, self._first_bands.item(source), self._cache
        if size == 1 and (len(out) > 1 or not cache.has(base + first)):
            return super().read_run(source, first, out)
        if len(out) <= size - first % size:
            return self._read_within_band(source, first, out)
        is_long = len(out) > size
        if is_long and cache.holds_all:
            return super().read_run(source, first, out)
        # The whole bands of a long run go straight into the batch, since keeping them would push others out.
        starts, targets = [], []
        for start in range(first - first % size, first + len(out), size):
            part = out[max(start - first, 0) : start + size - first]
            if len(part) < size or cache.has(base + start // size):
                self._read_within_band(source, max(start, first), part)
            else:
                starts.append(start)
                targets.append(part)
        if starts:
            self._read_bands(np.full(len(starts), source), np.array(starts), targets)

    def _read_within_band(self, source: int, first: int, out: Array) -> None:
        band, within = divmod(first, self._band_rows)

        def decode(_: Array, targets: Targets) -> None:
            self._read_bands(np.array([source]), np.array([first - within]), leading(targets, self._band_rows))

        if self._cache.read_run(self._first_bands.item(source) + band, within, out, decode):
            self._warn_if_thrashing(source)

    def _warn_if_thrashing(self, source: int) -> None:
        if self._cache.is_thrashing and self._reader.index.files.warned.take():
            how = _IN_BLOCKS if isinstance(self._reader, RemoteBlocks) else _IN_CHUNKS
            text = (
                f"{self._reader.index.where(source)} {how.format(self._band_rows)} for a few of them, which is slow. "
                "Pass batch_sampler=BlockShuffleSampler(dataset, batch_size), or give the dataset a cache_bytes that "
                "holds the column."
            )
            warn(text, RuntimeWarning)

    def _read_bands(self, sources: Array, firsts: Array, targets: Targets) -> None:
        if self._picks is None or isinstance(self._reader, RemoteBlocks):
            return self._reader.read_bands(sources, firsts, targets)
        counts = np.minimum(self._band_rows, self._reader.index.rows[sources] - firsts).tolist()
        origins = origins_at(firsts, 1 + len(self._picks))
        for k, (count, target) in enumerate(zip(counts, targets, strict=True)):
            picks = (range(count), *self._picks)
            self._reader.read_region(sources[k : k + 1], origins[k : k + 1], picks, target[None, :count], once=True)
