"""Listing all the chunks of a column, file by file and through the store."""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.index.layout import Layout
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.storage import dependencies
from torchdata_ext.storage.indexing import Indexer
from torchdata_ext.storage.remote.urls import is_url
from torchdata_ext.storage.store import digest


class Chunks(NamedTuple):
    """These tables have a row for each band, and a cell for each chunk of it. Only decoding needs the last two."""

    offsets: Array
    sizes: Array
    masks: Array

    @classmethod
    def unwritten(cls, bands: int, cells: int, is_decoded: bool) -> "Chunks":
        shape = bands * is_decoded, cells
        return cls(np.zeros((bands, cells), np.int64), np.zeros(shape, np.int64), np.zeros(shape, np.uint8))

    def part(self, first: int, stop: int) -> "Chunks":
        return Chunks(*(table[first:stop] for table in self))


class Listed(NamedTuple):
    """These are the chunks of one or more files."""

    chunks: Chunks
    bounds: list[int]
    """The first band of each file, and the end of the last."""
    failed: list[int]
    """The files that couldn't be listed, and which will report that when they are read."""


class ChunkLister(Indexer[Listed]):
    """This indexer's units are the runs of `sources` that lie in one file.

    Args:
        bands: How many bands each source has.
        fill: Lists a source's chunks into the tables for its own bands.
    """

    packages, activity = ("hdf5",), "Indexing chunks"

    def __init__(
        self, parts: Parts, layout: Layout, sources: Array, bands: Array, fill: Callable[[int, Chunks], None]
    ) -> None:
        self._parts, self._layout, self._fill = parts, layout, fill
        breaks = np.flatnonzero(np.diff(parts.file[sources])) + 1
        self.runs, self._bands = np.split(sources, breaks), np.split(bands, breaks)
        stamps = [parts.files.stamps[parts.file[run[0]]] for run in self.runs]
        variants = [
            digest(json.dumps([stamp, [parts.place(source)[1] for source in run.tolist()], parts.rows[run].tolist()]))
            for stamp, run in zip(stamps, self.runs, strict=True)
        ]
        options = parts.key, repr(layout)
        super().__init__(parts.files.store, options, [stamp.path for stamp in stamps], variants)

    def _tables(self, bands: int) -> Chunks:
        return Chunks.unwritten(bands, self._layout.cell_steps[0], self._layout.is_decoded)

    def scan(self, number: int) -> Listed:
        if not is_url(self.names[number]):  # The version in a remote stamp says all, and is part of the variant.
            dependencies.will_read(self.names[number])
        bounds = [0, *np.cumsum(self._bands[number]).tolist()]
        chunks = self._tables(bounds[-1])
        with contextlib.suppress(DataError, OSError):
            for source, first, stop in zip(self.runs[number].tolist(), bounds, bounds[1:], strict=False):
                self._fill(source, chunks.part(first, stop))
            return Listed(chunks, [0, bounds[-1]], [])
        dependencies.never_holds()
        return Listed(chunks, [0, bounds[-1]], [0])

    def join(self, pieces: Sequence[Listed]) -> Listed:
        if len(pieces) == 1:
            return pieces[0]
        bounds = [0, *np.cumsum([len(piece.chunks.offsets) for piece in pieces]).tolist()]
        chunks = self._tables(bounds[-1])
        for piece, first, stop in zip(pieces, bounds, bounds[1:], strict=False):
            for ours, theirs in zip(chunks.part(first, stop), piece.chunks, strict=True):
                np.copyto(ours, theirs, where=theirs != 0)  # A sparse volume's untouched pages take no memory.
        return Listed(chunks, bounds, [number for number, piece in enumerate(pieces) if piece.failed])

    def split(self, whole: Listed, number: int) -> Listed:
        first, stop = whole.bounds[number : number + 2]
        return Listed(whole.chunks.part(first, stop), [0, stop - first], [])

    def encode(self, whole: Listed) -> tuple[Any, dict[str, Array]]:
        return whole[1:], whole.chunks._asdict()

    def decode(self, meta: Any, arrays: dict[str, Array]) -> Listed:
        return Listed(Chunks(**arrays), *meta)
