"""Reading from chunks that have to be decoded whole, whoever decodes them."""

from typing import NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout, front_first
from torchdata_ext.hdf5.stores.base import Reader, flat_bytes
from torchdata_ext.hdf5.stores.boxes import Boxes, split, strides_of
from torchdata_ext.hdf5.stores.cache import SlotCache, Targets, leading, serve_once
from torchdata_ext.kernels.boxes import copy_boxes


class ChunkCache(NamedTuple):
    """A shelf is a cache that several layouts share, with its key for the first chunk or band of each source."""

    cache: SlotCache
    firsts: Array


class WholeChunkReader(Reader):
    """This reader takes regions out of decoded chunks, which it keeps, and whole rows out of bands.

    A band is the chunks that hold the same rows. `CachedRows` keeps those.
    """

    def __init__(self, index: ColumnIndex, layout: Layout, shelf: ChunkCache) -> None:
        super().__init__(index, layout)
        assert layout.chunks is not None
        self._chunks, self._shelf, item = layout.chunks, shelf, layout.element.dtype.itemsize
        self._chunk_bytes, self._cell_steps = layout.chunk_bytes, np.array(layout.cell_steps)
        self._strides = front_first(strides_of(layout.stored_order(layout.chunks), item), layout.axis)

    def read_bands(self, sources: Array, firsts: Array, targets: Targets) -> None:
        """Fill each target with the band that begins at that row. Rows beyond the source's end get any values."""
        raise NotImplementedError

    def _load(self, sources: Array, corners: Array, targets: Targets) -> None:
        """Fill each target with the bytes, in stored order, of the chunk that begins at that corner."""
        raise NotImplementedError

    def read(self, sources: Array, rows: Array, out: Array) -> None:
        """Read rows that are each a band of their own. One that comes twice, as in windows, is decoded once."""
        places = list(zip(sources.tolist(), rows.tolist(), strict=True))
        first_at = dict(zip(reversed(places), range(len(places) - 1, -1, -1), strict=True))
        if len(first_at) == len(places):
            return self.read_bands(sources, rows, out[:, None])
        firsts = np.array(list(first_at.values()))
        self.read_bands(sources[firsts], rows[firsts], [out[first : first + 1] for first in firsts.tolist()])
        for position, place in enumerate(places):
            if first_at[place] != position:
                out[position] = out[first_at[place]]

    def read_run(self, source: int, first: int, out: Array) -> None:
        self.read_bands(np.full(len(out), source), np.arange(first, first + len(out)), out[:, None])

    def read_boxes(self, boxes: Boxes, out: Array) -> None:
        self._read_boxes(boxes, out, keep=True)

    def read_once(self, boxes: Boxes, out: Array) -> None:
        self._read_boxes(boxes, out, keep=False)

    def _read_boxes(self, boxes: Boxes, out: Array, keep: bool) -> None:
        boxes, flat, size = split(boxes, self._chunks)[0], flat_bytes(out), self._chunk_bytes
        cells, within = np.divmod(boxes.starts, self._chunks)
        keys = self._shelf.firsts[boxes.sources] + cells @ self._cell_steps
        records, steps = boxes.records(within @ self._strides, self._strides, out)

        def copy(memory: Array, slots: Array, positions: Array) -> None:
            some = records[positions]
            some[:, 0] += slots * memory.shape[1]
            copy_boxes(memory.reshape(-1), some, steps, out.itemsize, flat)

        def decode(positions: Array, targets: Targets) -> None:
            self._load(boxes.sources[positions], cells[positions] * self._chunks, leading(targets, size))

        if keep:
            self._shelf.cache.serve(keys, copy, decode)
        else:
            serve_once((size,), flat.dtype, keys, np.arange(len(keys)), copy, decode)
