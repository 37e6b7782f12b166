"""Where the chunks of each source lie in its file."""

import math
import time
from array import array
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.index.chunk_lists import ChunkLister, Chunks, Listed
from torchdata_ext.hdf5.index.layout import Layout, front_first
from torchdata_ext.hdf5.index.opening import open_dataset, open_file, reading
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.storage import indexing
from torchdata_ext.storage.sharing import SharesArrays

UNWRITTEN = 0


class ChunkIndex(SharesArrays):
    """A chunk index has the offset of every chunk of the sources that share one layout.

    A band is the chunks that hold the same rows. Bands are numbered through all sources.
    A source is listed when first read, so that opening a dataset stays quick. Once that has taken long, and before
    workers start, all the rest are listed, and the list is stored.
    """

    def __init__(self, parts: Parts, layout: Layout) -> None:
        assert layout.chunks is not None
        self._parts, self._layout, self._chunks = parts, layout, layout.chunks
        self.band_rows = layout.chunks[0]
        self._sources = parts.sources_with(layout)
        self._bands = bands = -(-parts.rows[self._sources] // self.band_rows)
        self._first_band = np.cumsum(bands) - bands
        tables = Chunks.unwritten(int(bands.sum()), math.prod(layout.grid), layout.is_decoded)
        self.offsets, self.sizes, self.masks = tables
        self._seconds = 0.0 if parts.files.store else -math.inf
        """How long listing single sources has taken."""
        self.has_gaps = False
        self._unlisted = set(self._sources.tolist())
        self._is_everything = len(self._sources) == len(parts.rows)

    def _first(self, sources: Any) -> Any:
        return self._first_band[sources if self._is_everything else np.searchsorted(self._sources, sources)]

    def first_band(self, source: int) -> int:
        """Return the number of a source's first band."""
        if source in self._unlisted:
            self._list(source)
        return int(self._first(source))

    def locate(self, sources: Array, rows: Array) -> tuple[Array, Array]:
        """Each row's band, and its place in it."""
        if self._unlisted:
            for source in self._unlisted.intersection(distinct(sources)):
                self._list(source)
        bands, within = np.divmod(rows, self.band_rows)
        return bands + self._first(sources), within

    def chunks_at(self, sources: Array, places: Array) -> Array:
        """Return the number of the chunk that holds each place, as an index into the flattened `offsets`."""
        cells = places // self._chunks
        cells[:, 0] = self.locate(sources, places[:, 0])[0]
        return cells @ self._layout.cell_steps

    def list_all(self) -> None:
        """List every source now, rather than in each worker in each epoch. A bad file fails when it is read."""
        if self._unlisted:
            began, self._seconds = time.perf_counter() - max(self._seconds, 0), -math.inf
            self._adopt(lister := self._lister(), lister.run(began))

    def _lister(self) -> ChunkLister:
        return ChunkLister(self._parts, self._layout, self._sources, self._bands, self._fill)

    def _adopt(self, lister: ChunkLister, listed: Listed) -> None:
        unlisted = {source for number in listed.failed for source in lister.runs[number].tolist()}
        self.offsets, self.sizes, self.masks = map(np.copy, listed.chunks) if unlisted else listed.chunks
        self.has_gaps, self._unlisted = not self.offsets.all(), unlisted

    def _list(self, source: int) -> None:
        if self._seconds == 0 and (listed := (lister := self._lister()).stored()) is not None:
            self._adopt(lister, listed)
        elif self._seconds > indexing.WORTH_SECONDS:
            self.list_all()
        # These are taken first, since another thread may put a stored list, which is read-only, in their place.
        unlisted, tables = self._unlisted, Chunks(self.offsets, self.sizes, self.masks)
        if source in unlisted and all(table.flags.writeable for table in tables):
            began, first = time.perf_counter(), int(self._first(source))
            self._fill(source, own := tables.part(first, first - (-int(self._parts.rows[source]) // self.band_rows)))
            self.has_gaps |= not own.offsets.all()
            unlisted.discard(source)
            self._seconds += time.perf_counter() - began

    def _fill(self, source: int, out: Chunks) -> None:
        parts, layout = self._parts, self._layout
        path, name = parts.place(source)
        stamp = parts.files.stamps[parts.file[source]]
        stamp.check()
        found = array("q")

        def note(chunk: Any) -> None:
            found.extend(chunk.chunk_offset)
            found.extend(chunk[1:])

        with reading(path, name):
            # Not a kept handle, which would lock the file and hold its whole B-tree in memory.
            open_dataset(open_file(stamp, parts.files.locking), name, path).chunk_iter(note)
        table = np.array(found, np.int64).reshape(-1, len(self._chunks) + 3)
        grid = (-(-int(parts.rows[source]) // self.band_rows), *layout.grid)
        cells = table[:, front_first(tuple(range(len(self._chunks))), layout.axis)] // self._chunks
        inside = (cells < grid).all(axis=1)
        masks, offsets, sizes = table[inside, -3:].T
        full = math.prod(self._chunks) * layout.element.dtype.itemsize
        if ((offsets <= 0) | (sizes <= 0) | (offsets + (sizes if layout.filters else full) > stamp.size)).any():
            raise DataError(f"{path}: {name!r} has a chunk beyond the end of the file. Copy it again.")
        flat = np.ravel_multi_index(tuple(cells[inside].T), grid)
        out.offsets.flat[flat] = offsets
        if layout.is_decoded:
            out.sizes.flat[flat], out.masks.flat[flat] = sizes, masks
