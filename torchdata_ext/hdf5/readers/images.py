"""Columns of JPEG and PNG files. Another reader gives their bytes, which are decoded on threads."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column
from torchdata_ext.hdf5.convert import values
from torchdata_ext.hdf5.convert.images import BadImage, ImageHeader, decode_into, header_of
from torchdata_ext.hdf5.readers.base import ColumnReader, RowOptions, RowReader, RowRequest
from torchdata_ext.hdf5.readers.dense import DenseReader
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.system.threads import run_all

_UINT8 = np.dtype(np.uint8)
_THREADED_IMAGE = 16 * 1024  # Bytes. A smaller one decodes faster than the GIL changes hands.
_SEARCHED = 256  # Rows in which to look for an image, since `where` may be there to drop the first.
_HEADERS = 256  # Rows to read at a time for their headers alone.

ReadBytes = Callable[[Array, Array], values.ColumnValues]
"""Returns the file at each of those rows of those sources."""


class _ImageDecoder:
    """This turns the files of one column into a batch. The first image sets their shape.

    Args:
        counts: The rows of each source, or None if each has one whole image.
    """

    def __init__(
        self, index: ColumnIndex, read: ReadBytes, counts: Array | None, ragged: bool
    ) -> None:
        self._index, self._read, self._counts, self._ragged = index, read, counts, ragged
        first_error: DataError | None = None
        for source, row in self._first_places():
            sources, rows = np.array([source]), np.array([row])
            index.files.note_batch()
            files = self._files(sources, rows)
            try:
                self.shape = self._headers(files, sources, rows)[0].shape
            except DataError as error:
                first_error = first_error or error
            else:
                self._first = self._named(source, row)
                return
        if first_error is not None:
            raise first_error
        raise DataError(f"There are no samples, since {index.where(0)} has no rows.")

    def _first_places(self) -> Iterator[tuple[int, int]]:
        counts = np.ones_like(self._index.rows) if self._counts is None else self._counts
        sources = np.flatnonzero(counts)[:_SEARCHED].tolist()
        # A source's share doesn't depend on those after it, so a sum finds what its first part did.
        for number, source in enumerate(sources, 1):
            for row in range(min(counts[source], _SEARCHED // number)):
                yield source, row

    def _named(self, source: int, row: int) -> str:
        where = self._index.where(source)
        return where if self._counts is None else f"row {row:,} of {where}"

    def _error(self, source: int, row: int, problem: object) -> DataError:
        named = self._named(source, row)
        return DataError(f"{named[0].upper()}{named[1:]} {problem}.")

    def _files(self, sources: Array, rows: Array) -> list[bytes]:
        return np.asarray(self._read(sources, rows)).ravel().tolist()

    def _headers(self, files: list[bytes], sources: Array, rows: Array) -> list[ImageHeader]:
        headers = []
        for position, data in enumerate(files):
            try:
                headers.append(header_of(data))
            except BadImage as error:
                raise self._error(sources[position], rows[position], error) from None
        return headers

    def heights(self, sources: Array, rows: Array) -> Array:
        found = []
        for start in range(0, len(rows), _HEADERS):
            some = sources[start : start + _HEADERS], rows[start : start + _HEADERS]
            found += [header.shape[0] for header in self._headers(self._files(*some), *some)]
        return np.array(found, np.int64)

    def decode(self, sources: Array, rows: Array, out: Array | None) -> values.ColumnValues:
        """Return these images, in `out` if that can take them."""
        files = self._files(sources, rows)
        headers = self._headers(files, sources, rows)
        images: Any = out
        if self._ragged:
            images = [np.empty(header.shape, _UINT8) for header in headers]
        else:
            self._check_shapes(headers, sources, rows)
            if out is None or out.dtype != _UINT8:
                images = values.new_batch((len(rows), *self.shape), _UINT8)

        def decode_one(position: int) -> None:
            try:
                decode_into(files[position], headers[position], images[position])
            except BadImage as error:
                raise self._error(sources[position], rows[position], error) from None

        if any(image.nbytes >= _THREADED_IMAGE for image in images):
            run_all(decode_one, range(len(rows)))
        else:
            for position in range(len(rows)):
                decode_one(position)
        return images

    def _check_shapes(self, headers: list[ImageHeader], sources: Array, rows: Array) -> None:
        for position, header in enumerate(headers):
            if header.shape != self.shape:
                problem = (
                    f"is an image of the shape {header.shape}, but {self._first} has {self.shape}. "
                    "If they differ on purpose, use Column(ragged=True)"
                )
                raise self._error(sources[position], rows[position], problem)


def _check_one_file(shape: tuple[int, ...], is_bytes: bool, where: str, remedy: str) -> None:
    """Raise `DataError` unless a value of this stored shape is one file."""
    of_files = shape[:-1] if is_bytes else shape
    if any(size != 1 for size in of_files):
        raise DataError(
            f'decode="image" takes one JPEG or PNG file at a time, but {where} gives values of the '
            f"shape {shape}. If those are pixels already, leave it out. {remedy}"
        )


class ImageReader(RowReader):
    """This reader gives rows that are each an image.

    Args:
        encoded: The same rows as `bytes`, without a window.
    """

    index: ColumnIndex

    def __init__(
        self, index: ColumnIndex, encoded: RowReader, column: Column, row_options: RowOptions
    ) -> None:
        super().__init__(column, row_options)
        if self.patch or (self.window and column.ragged):
            raise ValueError(
                f"{column.path!r} has images, which are decoded whole, so its window runs over "
                "rows alone, and only if they have one shape. Give it a Column(window=...) of its "
                "own, and crop in a transform."
            )
        if isinstance(encoded, DenseReader):
            layouts = list(index.layouts)
            for number, view in encoded.views.items():
                is_bytes = layouts[number].element.kind == "number"
                remedy = "If they are several files, choose one with select=."
                _check_one_file(view.shape, is_bytes, index.where_with(layouts, number), remedy)
        elif encoded.ragged:
            raise DataError(f"{index.where(0)} has offsets, so its images must be flat uint8.")
        self.index, self.encoded, self.ragged = index, encoded, column.ragged
        self.stores, self.all_stores = encoded.stores, encoded.all_stores
        self._own_lengths = encoded._own_lengths
        self._decoder = _ImageDecoder(index, self._read_bytes, self._own_lengths, self.ragged)
        self._settle(column, _UINT8, self._decoder.shape)

    def _read_bytes(self, sources: Array, rows: Array) -> values.ColumnValues:
        return self.encoded._read(RowRequest(sources, rows))

    def _read(self, request: RowRequest) -> values.ColumnValues:
        return self._decoder.decode(request.sources, request.rows, request.out)

    def lengths(self, sources: Array, rows: Array) -> Array:
        return self._decoder.heights(sources, self.own_rows(sources, rows))


class WholeImageReader(ColumnReader):
    """This reader gives a dataset that is one image.

    Args:
        encoded: The same dataset as `bytes`.
    """

    dtype = _UINT8

    def __init__(self, index: ColumnIndex, encoded: ColumnReader, column: Column) -> None:
        layouts = list(index.layouts)
        for source, shape in enumerate(index.shapes):
            is_bytes = layouts[index.layout[source]].element.kind == "number"
            remedy = "If they are several files, leave out whole=True."
            _check_one_file(shape, is_bytes, index.where(source), remedy)
        self.index, self.layouts, self.ragged = index, encoded.layouts, column.ragged
        self._decoder = _ImageDecoder(index, encoded.read, None, self.ragged)
        self.shape = self._decoder.shape

    def read(self, sources: Array, rows: Array) -> values.ColumnValues:
        return self._decoder.decode(sources, rows, None)

    def lengths(self, sources: Array, rows: Array) -> Array:
        return self._decoder.heights(sources, rows)
