"""The store for chunks that have to be decoded whole."""

import numpy as np

from torchdata_ext.compose.regions import Picks
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan.chunk_index import ChunkIndex
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.stores.base import LayoutStore, origins_at, spanned_bytes
from torchdata_ext.hdf5.stores.boxes import Boxes, split
from torchdata_ext.hdf5.stores.cache import ChunkCache, Targets, leading, serve_once
from torchdata_ext.hdf5.stores.decoders import DirectDecoder, H5pyDecoder, chunk_strides
from torchdata_ext.kernels.boxes import copy_boxes


class ChunkStore(LayoutStore):
    """This store takes boxes out of decoded chunks, which it keeps, and whole rows out of bands.

    A band is the chunks that hold the same rows. Whoever decodes them, they are kept alike.
    """

    def __init__(
        self,
        index: ColumnIndex,
        layout: Layout,
        picks: Picks | None,
        cache: ChunkCache,
    ) -> None:
        super().__init__(index, layout, picks, has_whole_rows=layout.band_rows == 1)
        assert layout.chunks is not None
        self._chunks, self._cache = layout.chunks, cache
        self._chunk_bytes = layout.chunk_bytes
        self._cell_steps = np.array(layout.cell_steps)
        self._strides = chunk_strides(layout)
        self.decoder: DirectDecoder | H5pyDecoder
        if layout.declined:
            self.decoder = H5pyDecoder(index, layout)
        else:
            self.chunk_index = ChunkIndex(index, layout)
            self.decoder = DirectDecoder(index, layout, self.chunk_index)

    def _read_whole_rows(self, sources: Array, rows: Array, out: Array) -> None:
        """Decode rows that are each a band. One that windows repeat is decoded once."""
        places = list(zip(sources.tolist(), rows.tolist(), strict=True))
        first_at = dict(zip(reversed(places), range(len(places) - 1, -1, -1), strict=True))
        if len(first_at) == len(places):
            self.decoder.read_bands(sources, rows, out[:, None])
            return
        firsts = list(first_at.values())
        targets = [out[first : first + 1] for first in firsts]
        self.decoder.read_bands(sources[firsts], rows[firsts], targets)
        for position, place in enumerate(places):
            if first_at[place] != position:
                out[position] = out[first_at[place]]

    def read_run(self, source: int, first: int, out: Array) -> None:
        if self.bands is not None:
            # Runs have no picks, so their bands are just what the decoder gives.
            if not self.bands.read_run(source, first, out, self.decoder):
                self._read_run_as_rows(source, first, out)
        elif self._chunks[0] > 1:
            self._read_run_as_rows(source, first, out)
        elif len(out) == 1:
            self.decoder.read_band(source, first, out)
        else:
            rows = np.arange(first, first + len(out))
            self.decoder.read_bands(np.full(len(out), source), rows, out[:, None])

    def read_bands(self, sources: Array, firsts: Array, targets: Targets) -> None:
        if self._picks is None:
            self.decoder.read_bands(sources, firsts, targets)
            return
        counts = np.minimum(self._chunks[0], self.index.rows[sources] - firsts).tolist()
        origins = origins_at(firsts, 1 + len(self._picks))
        for k, (count, target) in enumerate(zip(counts, targets, strict=True)):
            one, picks = slice(k, k + 1), (range(count), *self._picks)
            self.read_region(sources[one], origins[one], picks, target[None, :count], keep=False)

    def read_boxes(self, boxes: Boxes, out: Array, keep: bool = True) -> None:
        boxes = split(boxes, self._chunks)[0]
        flat = spanned_bytes(out)
        size = self._chunk_bytes
        cells, within = np.divmod(boxes.starts, self._chunks)
        keys = self._cache.first_keys[boxes.sources] + cells @ self._cell_steps
        records, steps = boxes.records(within @ self._strides, self._strides, out)

        def copy(memory: Array, slots: Array, positions: Array) -> None:
            some = records[positions]
            some[:, 0] += slots * memory.shape[1]
            copy_boxes(memory.reshape(-1), some, steps, out.itemsize, flat)

        def decode(positions: Array, targets: Targets) -> None:
            corners = cells[positions] * self._chunks
            self.decoder.read_chunks(boxes.sources[positions], corners, leading(targets, size))

        if keep:
            self._cache.slots.get().serve(keys, copy, decode)
        else:
            serve_once((size,), flat.dtype, keys, np.arange(len(keys)), copy, decode)
