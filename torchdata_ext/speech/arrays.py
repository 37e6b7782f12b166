"""Reading the arrays of one field, such as tokens or features. Nothing is ever unpickled."""

import functools
import importlib.util
import io
import itertools
import math
import tokenize
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.audio.recording import ByteRange, Damaged, Unsupported
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.locations import RowLocations
from torchdata_ext.speech.manifests.array_cells import ArrayLayout, layout_in
from torchdata_ext.speech.manifests.index import CorpusIndex

_MAGIC = b"\x93NUMPY"
_HEAD, _LONGEST_HEADER = 128, 10_000


class _NpyHeader(NamedTuple):
    """This describes the numbers that begin at `start` in some bytes."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool = False
    start: int = 0


@functools.lru_cache(4096)  # Parsing takes longer than reading a small array.
def _parsed(header: bytes) -> _NpyHeader:
    file = io.BytesIO(header[len(_MAGIC) + 2 :])
    try:
        if header[len(_MAGIC)] == 1:
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(file)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError):
        raise Damaged("its header is damaged") from None
    if dtype.hasobject:
        raise Unsupported("it holds pickled objects, which are never loaded, and not just numbers")
    if dtype.kind not in "biufc" or dtype.char in "gG" or not shape or min(shape) < 0:
        raise Unsupported(f"it holds {dtype} in the shape {shape}, which is no array of numbers")
    return _NpyHeader(dtype, shape, is_fortran, len(header))


def _npy_header(source: ByteRange) -> _NpyHeader:
    read = source.reader()
    head = read(0, _HEAD)
    if not head.startswith(_MAGIC) or len(head) < 12:
        raise Unsupported("it is no .npy file")
    width = 2 if head[len(_MAGIC)] == 1 else 4
    size = min(8 + width + int.from_bytes(head[8 : 8 + width], "little"), _LONGEST_HEADER)
    header = _parsed(head[:size] if size <= _HEAD else read(0, size))
    needed = header.start + math.prod(header.shape) * header.dtype.itemsize
    if needed != source.size:
        raise Damaged(f"its header gives {needed:,} bytes, and it has {source.size:,}")
    return header


def _numbers(source: ByteRange, header: _NpyHeader, rows: range) -> Array:
    """Read some rows of an array in C's order."""
    out = np.empty((len(rows), *header.shape[1:]), header.dtype)
    if out.size:
        start = source.start + header.start + rows.start * out.strides[0]
        source.open().read_ranges([(start, out.reshape(-1).view(np.uint8).data)])
    return out


def _window(layout: ArrayLayout) -> slice:
    return slice(layout.first, None if layout.frames is None else layout.first + layout.frames)


def _cut(whole: Array, layout: ArrayLayout) -> Array:
    if layout.axis >= whole.ndim:
        raise Damaged(f"it has the shape {whole.shape}, and its manifest gives more axes")
    return whole[(slice(None),) * layout.axis + (_window(layout),)]


def _from_npy(source: ByteRange, layout: ArrayLayout) -> Array:
    header = _npy_header(source)
    if header.is_fortran:
        turned = header._replace(shape=header.shape[::-1])
        return _cut(_numbers(source, turned, range(turned.shape[0])).T, layout)
    if layout.axis:
        return _cut(_numbers(source, header, range(header.shape[0])), layout)
    return _numbers(source, header, range(header.shape[0])[_window(layout)])


def _from_lilcom(source: ByteRange, layout: ArrayLayout) -> Array:
    import lilcom

    read, edges = source.reader(), layout.chunks or (0, source.size)
    if edges[-1] > source.size:
        raise Damaged(f"it ends at byte {edges[-1]:,} of a file that has {source.size:,}")
    try:
        pieces = [lilcom.decompress(read(a, b - a)) for a, b in itertools.pairwise(edges)]
        return _cut(np.concatenate(pieces), layout)
    except (ValueError, RuntimeError) as error:
        raise Damaged(f"lilcom can't decompress it ({error})") from None


class ArrayField(RowLocations):
    """This reads each row's array in one field. Its methods raise `Damaged`.

    Integers come as int64, which embeddings take and any padding value fits. Lists give float32 in
    every row if one of them has a float, since JSON writes 1.0 as 1 at will.
    """

    def __init__(self, name: str, index: CorpusIndex) -> None:
        super().__init__(index, use_mmap=False)
        self.name = name
        self._lists_are_floats = "is_float" in index.times
        if index.fields.contains(b"lilcom") and importlib.util.find_spec("lilcom") is None:
            raise DataError(
                f"The arrays in {name!r} are compressed with lilcom. Install it with: pip install "
                "lilcom. Or leave them out with array_fields=."
            )

    def has(self, row: int) -> bool:
        """Return whether a row has an array, in a file or in the index itself."""
        return self.is_in_a_file(row) or bool(self.index.fields[row])

    def error(self, row: int, problem: Damaged) -> DataError:
        return DataError(f"{self.where(row)}, in {self.name!r}: {problem}. {problem.remedy}")

    def read(self, row: int) -> Array:
        """Return a row's array, in memory of its own."""
        layout = layout_in(self.index.fields[row])
        if layout.encoding == "list":
            return self._from_list(row, layout)
        decode = _from_npy if layout.encoding == "npy" else _from_lilcom
        values = decode(self.source(row), layout)
        if layout.repeats_last and 0 < len(values) + 1 == layout.frames:
            values = np.concatenate([values, values[-1:]])
        stated = self.index.times["length"].item(row) if "length" in self.index.times else math.nan
        if not math.isnan(stated) and len(values) != stated:
            raise Damaged(f"it has {len(values):,} frames, but its manifest gives {stated:,.0f}")
        return _widened(values)

    def _from_list(self, row: int, layout: ArrayLayout) -> Array:
        header = _NpyHeader(np.dtype(layout.dtype), tuple(layout.shape))
        if self.is_in_a_file(row):
            values = _numbers(self.source(row), header, range(header.shape[0]))
        else:
            data = bytearray(self.index.inline.bytes_of(row))
            values = np.frombuffer(data, header.dtype).reshape(header.shape)
        if values.shape == (0,):
            values = self._empty.copy()
        if self._lists_are_floats:
            return values.astype(np.float32, copy=False)
        return _widened(values)

    @functools.cached_property
    def _empty(self) -> Array:
        """An empty list doesn't show its further axes or its type, so it gets the longest's."""
        longest = layout_in(self.index.fields[int(np.nanargmax(self.index.times["length"]))])
        return np.empty((0, *longest.shape[1:]), longest.dtype or np.int8)

    def stated_lengths(self) -> Array:
        """Return each row's length as far as the index knows it, or NaN, in a new array."""
        lengths = np.array(self.index.times.get("length", np.full(len(self.index), np.nan)))
        lengths[np.isnan(lengths) & ~self.index.is_in_a_file()] = 0
        return lengths

    def length(self, row: int) -> int:
        """Measure the first axis of a row's array."""
        layout = layout_in(self.index.fields[row])
        if layout.encoding == "npy":
            return layout.length_from(_npy_header(self.source(row)).shape[0])
        return len(self.read(row))

    def lengths(self) -> tuple[Array, list[DataError]]:
        """Return each row's length, and the errors of those that count as 0."""
        lengths, errors = self._completed(self.stated_lengths(), self.length, "Reading lengths")
        return lengths.astype(np.int64), errors


def _widened(values: Array) -> Array:
    if values.dtype.kind not in "iu":
        return np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    if values.dtype.kind == "u" and values.itemsize == 8 and int(values.max(initial=0)) >> 63:
        raise Unsupported("it has integers that pass 63 bits")
    return np.ascontiguousarray(values, np.int64)
