"""Where the chunks of each source lie in its file, listed file by file and through the store."""

import json
import math
import time
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout, front_first
from torchdata_ext.hdf5.scan.opening import open_dataset, open_file, reading
from torchdata_ext.storage import dependencies, indexing
from torchdata_ext.storage.indexing import Indexer, JoinedIndex, UnitIndex
from torchdata_ext.storage.remote.urls import is_url
from torchdata_ext.storage.sharing import SharesArrays
from torchdata_ext.storage.store import digest
from torchdata_ext.storage.table import IndexTable

UNWRITTEN = 0


class ChunkTables(NamedTuple):
    """These tables have a row for each band, and a cell for each chunk of it.

    Only decoding needs the last two.
    """

    offsets: Array
    sizes: Array
    masks: Array

    @classmethod
    def unwritten(cls, bands: int, cells: int, is_decoded: bool) -> "ChunkTables":
        shape = bands * is_decoded, cells
        return cls(
            np.zeros((bands, cells), np.int64), np.zeros(shape, np.int64), np.zeros(shape, np.uint8)
        )

    def part(self, first: int, stop: int) -> "ChunkTables":
        return ChunkTables(*(table[first:stop] for table in self))


class ChunkLister(Indexer):
    """This indexer's units are the runs of `sources` that lie in one file.

    Its table has a row for each band. A unit's summary says whether its file could be listed. One
    that couldn't will report that when it is read.

    Args:
        bands: How many bands each source has.
        fill: Lists a source's chunks into the tables for its own bands.
    """

    packages, activity = ("hdf5",), "Indexing chunks"

    def __init__(
        self,
        index: ColumnIndex,
        layout: Layout,
        sources: Array,
        bands: Array,
        fill: Callable[[int, ChunkTables], None],
    ) -> None:
        self._index, self._layout, self._fill = index, layout, fill
        breaks = np.flatnonzero(np.diff(index.file[sources])) + 1
        self.runs = np.split(sources, breaks)
        self._bands = np.split(bands, breaks)
        stamps = [index.files.stamps[index.file[run[0]]] for run in self.runs]
        variants = []
        for stamp, run in zip(stamps, self.runs, strict=True):
            names = [index.place(source)[1] for source in run.tolist()]
            variants.append(digest(json.dumps([stamp, names, index.rows[run].tolist()])))
        options = index.key, repr(layout)
        super().__init__(index.files.store, options, [stamp.path for stamp in stamps], variants)

    def scan(self, number: int) -> UnitIndex:
        # The version in a remote stamp says all, and is part of the variant.
        if not is_url(self.names[number]):
            dependencies.will_read(self.names[number])
        layout, first = self._layout, 0
        sources = self.runs[number].tolist()
        bands = self._bands[number].tolist()
        chunks = ChunkTables.unwritten(sum(bands), layout.cell_steps[0], layout.is_decoded)
        columns = chunks._asdict() if layout.is_decoded else {"offsets": chunks.offsets}
        table = IndexTable(sum(bands), columns)
        try:
            for source, count in zip(sources, bands, strict=True):
                self._fill(source, chunks.part(first, first + count))
                first += count
        except (DataError, OSError):
            dependencies.never_holds()
            return UnitIndex(table, summary=False)
        return UnitIndex(table, summary=True)


class ChunkIndex(SharesArrays):
    """A chunk index has the offset of every chunk of the sources that share one layout.

    A band is the chunks that hold the same rows. Bands are numbered through all sources.
    A source is listed when first read, so that opening a dataset stays quick. Once that has taken
    long, and before workers start, all the rest are listed, and the list is stored.
    """

    def __init__(self, index: ColumnIndex, layout: Layout) -> None:
        assert layout.chunks is not None
        self._index, self._layout, self._chunks = index, layout, layout.chunks
        self.band_rows = layout.chunks[0]
        self._sources = index.sources_with(layout)
        self._bands = bands = -(-index.rows[self._sources] // self.band_rows)
        self._first_band = np.cumsum(bands) - bands
        tables = ChunkTables.unwritten(int(bands.sum()), math.prod(layout.grid), layout.is_decoded)
        self.offsets, self.sizes, self.masks = tables
        self._seconds = 0.0 if index.files.store else -math.inf
        """How long listing single sources has taken."""
        self.has_gaps = False
        self._unlisted = set(self._sources.tolist())
        self._is_everything = len(self._sources) == len(index.rows)

    def _first(self, sources: Any) -> Any:
        return self._first_band[
            sources if self._is_everything else np.searchsorted(self._sources, sources)
        ]

    def first_band(self, source: int) -> int:
        """Return the number of a source's first band."""
        if source in self._unlisted:
            self._list(source)
        if self._is_everything:
            return self._first_band.item(source)
        return int(self._first(source))

    def locate(self, sources: Array, rows: Array) -> tuple[Array, Array]:
        """Each row's band, and its place in it."""
        if self._unlisted:
            for source in self._unlisted.intersection(distinct(sources)):
                self._list(source)
        bands, within = np.divmod(rows, self.band_rows)
        return bands + self._first(sources), within

    def chunks_at(self, sources: Array, places: Array) -> Array:
        """Return the chunk that holds each place, as an index into the flattened `offsets`."""
        cells = places // self._chunks
        cells[:, 0] = self.locate(sources, places[:, 0])[0]
        return cells @ self._layout.cell_steps

    def list_all(self) -> None:
        """List every source now, rather than in each worker in each epoch.

        A bad file fails when it is read.
        """
        if self._unlisted:
            began = time.perf_counter() - max(self._seconds, 0)
            self._seconds = -math.inf
            lister = self._lister()
            self._adopt(lister, lister.run(began))

    def _lister(self) -> ChunkLister:
        return ChunkLister(self._index, self._layout, self._sources, self._bands, self._fill)

    def _adopt(self, lister: ChunkLister, listed: JoinedIndex) -> None:
        unlisted: set[int] = set()
        for run, is_listed in zip(lister.runs, listed.summaries, strict=True):
            if not is_listed:
                unlisted.update(run.tolist())
        tables = ChunkTables(self.offsets, self.sizes, self.masks)._replace(**listed.table.columns)
        if unlisted:  # A stored list is read-only.
            tables = ChunkTables(*map(np.copy, tables))
        self.offsets, self.sizes, self.masks = tables
        self.has_gaps, self._unlisted = not self.offsets.all(), unlisted

    def _list(self, source: int) -> None:
        if self._seconds == 0:
            lister = self._lister()
            listed = lister.stored()
            if listed is not None:
                self._adopt(lister, listed)
        elif self._seconds > indexing.WORTH_SECONDS:
            self.list_all()
        # These are taken first, since another thread may put a stored list, which is read-only, in
        # their place.
        unlisted = self._unlisted
        tables = ChunkTables(self.offsets, self.sizes, self.masks)
        if source in unlisted and all(table.flags.writeable for table in tables):
            began, first = time.perf_counter(), int(self._first(source))
            bands = -(-self._index.rows.item(source) // self.band_rows)
            own = tables.part(first, first + bands)
            self._fill(source, own)
            self.has_gaps |= not own.offsets.all()
            unlisted.discard(source)
            self._seconds += time.perf_counter() - began

    def _fill(self, source: int, out: ChunkTables) -> None:
        index, layout = self._index, self._layout
        path, name = index.place(source)
        stamp = index.files.stamps[index.file[source]]
        stamp.check()
        found = array("q")

        def note(chunk: Any) -> None:
            found.extend(chunk.chunk_offset)
            found.extend(chunk[1:])

        with reading(path, name):
            # Not a kept handle, which would lock the file and hold its whole B-tree in memory.
            open_dataset(open_file(stamp, index.files.locking), name, path).chunk_iter(note)
        table = np.array(found, np.int64).reshape(-1, len(self._chunks) + 3)
        grid = (-(-int(index.rows[source]) // self.band_rows), *layout.grid)
        cells = table[:, front_first(tuple(range(len(self._chunks))), layout.axis)] // self._chunks
        inside = (cells < grid).all(axis=1)
        masks, offsets, sizes = table[inside, -3:].T
        full = math.prod(self._chunks) * layout.element.dtype.itemsize
        if (
            (offsets <= 0)
            | (sizes <= 0)
            | (offsets + (sizes if layout.filters else full) > stamp.size)
        ).any():
            raise DataError(
                f"{path}: {name!r} has a chunk beyond the end of the file. Copy it again."
            )
        flat = np.ravel_multi_index(tuple(cells[inside].T), grid)
        out.offsets.flat[flat] = offsets
        if layout.is_decoded:
            out.sizes.flat[flat], out.masks.flat[flat] = sizes, masks
