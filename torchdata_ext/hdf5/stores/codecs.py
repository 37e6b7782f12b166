"""Undoing HDF5's filters on the bytes of one chunk, through imagecodecs."""

import functools
import importlib
import math
import operator
import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan import filters
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.kernels import chunks

ChunkCodec = Callable[..., Any]
"""Decodes a buffer into `out`, a flat array of bytes, and returns the part that it filled."""
SMALL_CHUNK = 2048
"""Up to this many bytes, a codec takes less time than the Python around it."""
_BIG, _LITTLE = struct.Struct(">I"), struct.Struct("<I")
_NAMES = {filters.GZIP: "deflate", filters.LZF: "lzf", filters.ZSTD: "zstd", filters.LZ4: "lz4h5"}


@functools.cache
def _library() -> Any:
    return importlib.import_module("imagecodecs")


class NeedsPlugin(Exception):
    """This chunk uses a feature of its codec that only HDF5's own plugin has."""


class FilterPipeline:
    """A pipeline undoes the filters that a chunk went through.

    `undo` leaves out a shuffle at the very start, since its caller can undo that while copying the
    values. `leaves_shuffled` says whether there is one.

    Args:
        mask: HDF5's bit for each filter that was skipped for this chunk.
    """

    def __init__(self, layout: Layout, mask: int) -> None:
        self._item = layout.element.dtype.itemsize
        applied = []
        for position, code in enumerate(layout.filters):
            is_skipped = mask >> position & 1 or (code == filters.SHUFFLE and self._item == 1)
            if not is_skipped:
                applied.append(code)
        self.leaves_shuffled = applied[:1] == [filters.SHUFFLE]
        if self.leaves_shuffled:
            del applied[0]
        self._checks_stored = applied[-1:] == [filters.FLETCHER32]
        if self._checks_stored:
            del applied[-1]
        # netCDF takes the checksum first, so it is shuffled and compressed along with the values.
        self._checks_decoded = filters.FLETCHER32 in applied
        self._unshuffles = filters.SHUFFLE in applied
        codecs = [code for code in applied if code not in (filters.FLETCHER32, filters.SHUFFLE)]
        self._code = codecs[0] if codecs else None
        self._settings = layout.settings
        self._codec = _codec(codecs[0], layout) if codecs else _copy

    def undo(self, data: Any, out: Array) -> None:
        """Fill `out`, the bytes of a whole chunk. Damage raises RuntimeError or ValueError."""
        if self._checks_stored:
            data = _checked(data)
        plain = np.empty(len(out) + 4, np.uint8) if self._checks_decoded else out
        # Codecs are content with output that is too short.
        size = len(self._codec(data, out=plain))
        if size != len(plain):
            raise ValueError(f"a chunk gives {size:,} bytes instead of {len(plain):,}")
        if self._checks_decoded:
            if self._unshuffles:
                # HDF5 leaves the odd bytes at the end as they are.
                whole = size // self._item * self._item
                planes = plain[:whole].copy().reshape(self._item, -1)
                chunks.unshuffle(planes, plain[:whole].view(f"V{self._item}"))
            out[:] = _checked(plain)

    def undo_all(self, stored: list[Any], size: int) -> Array:
        """Return a row of `size` bytes for each of many small chunks, with every filter undone."""
        decode = None if self._checks_decoded else _small_codec(self._code, self._settings, size)
        if decode is None:
            rows = np.empty((len(stored), size), np.uint8)
            for data, row in zip(stored, rows, strict=True):
                self.undo(data, row)
        else:
            rows = self._join(stored, size, decode)
        if not self.leaves_shuffled:
            return rows
        values = np.empty_like(rows)
        planes = rows.reshape(len(rows), self._item, -1).swapaxes(0, 1)
        chunks.unshuffle(planes, values.view(f"V{self._item}"))
        return values

    def _join(self, stored: list[Any], size: int, decode: Callable[[Any], Any]) -> Array:
        """Decode each chunk to new bytes, which is quicker than making an array for it."""
        plain = bytearray()
        for data in map(_checked, stored) if self._checks_stored else stored:
            one = decode(data)
            if len(one) != size:
                raise ValueError(f"a chunk gives {len(one):,} bytes instead of {size:,}")
            plain += one
        if self._code == filters.BITSHUFFLE:
            # Each chunk was one block, so together they are like one large chunk.
            item = self._settings[0]
            plain = _library().bitshuffle_decode(plain, itemsize=item, blocksize=size // item)
        return np.frombuffer(plain, np.uint8).reshape(-1, size)


def _checked(data: Any) -> memoryview:
    """Return the bytes before the checksum at their end, which must be right."""
    view = memoryview(data)
    body, stored = view[:-4], bytes(view[-4:])
    found = chunks.fletcher32(body).to_bytes(4, "little") if len(body) else b""
    # HDF5 before 1.6.3 swapped the bytes of each half.
    if stored != found and (len(stored) < 4 or bytes(stored[k] for k in (1, 0, 3, 2)) != found):
        raise ValueError("its checksum is wrong")
    return body


def _copy(data: Any, out: Array) -> Any:
    if len(data) == len(out):
        out.data[:] = data
    return data


def _inflate_small(data: Any, out: Array) -> Any:
    """Decode a small gzip chunk, for which zlib is done before imagecodecs has started."""
    # It is damaged, and zlib would take any amount of memory for it.
    if len(data) > 2 * SMALL_CHUNK:
        return _library().deflate_decode(data, out=out)
    return _copy(_inflate(data), out)


def _inflate(data: Any) -> bytes:
    try:
        return zlib.decompress(data)
    except zlib.error as error:
        raise ValueError(str(error)) from None


def _small_codec(
    code: int | None, settings: tuple[int, ...], size: int
) -> Callable[[Any], Any] | None:
    """Return a function from a small chunk to `size` new bytes, if its codec has one.

    That for bitshuffle only decompresses.
    """
    if code is None:
        return memoryview
    if code == filters.GZIP:
        return _inflate
    if code in _NAMES:
        return functools.partial(getattr(_library(), f"{_NAMES[code]}_decode"), out=size)
    if code != filters.BITSHUFFLE:
        return None
    item, _, after = (*settings, 0, 0)[:3]
    family = filters.AFTER_BITSHUFFLE[after]
    if family is None or size % (8 * item):
        return None
    decode = getattr(_library(), f"{family.lower()}_decode")

    def only_block(data: Any) -> Any:
        whole, block, stored = _unpack(">QII", data)
        if whole != size or block < size or block % (8 * item) or stored != len(data) - 16:
            raise ValueError("a chunk is not one block")
        return decode(data[16:], out=size)

    return only_block


def _codec(code: int, layout: Layout) -> ChunkCodec:
    if code == filters.GZIP and layout.chunk_bytes <= SMALL_CHUNK:
        return _inflate_small
    if code == filters.BITSHUFFLE:
        item, block, after = (*layout.settings, 0, 0)[:3]
        return functools.partial(_bitshuffle, item, block, after)
    if code == filters.BLOSC:
        return _blosc
    if code == filters.BLOSC2:
        return _blosc2
    return getattr(_library(), f"{_NAMES[code]}_decode")


def _unpack(form: str, data: Any, offset: int = 0) -> tuple[Any, ...]:
    try:
        return struct.unpack_from(form, data, offset)
    except struct.error:
        raise ValueError("a chunk ends too soon") from None


def _blosc(data: Any, out: Array) -> Any:
    # Blosc trusts the sizes in its header.
    size, _, stored = _unpack("<3I", data, 4)
    if size != len(out) or not 16 <= stored <= len(data):
        raise ValueError("a chunk's header gives the wrong size")
    try:
        return _library().blosc_decode(data, numthreads=1, out=out)
    except RuntimeError:
        if data[2] >> 5 == 2:  # Snappy, which some builds lack.
            raise NeedsPlugin from None
        raise


def _blosc2(data: Any, out: Array) -> Any:
    """Decode a frame of Blosc2.

    HDF5's plugin puts one chunk in it, which has its blocks as tiles if it has axes.
    """
    magic, header, size, stored = _unpack(">2x8sxi15xqxq", data)
    if magic != b"b2frame\0" or not 0 < header <= len(data) - stored:
        raise ValueError("a chunk is no frame of Blosc2")
    # A chunk of zeros is only noted in the frame's index.
    if stored < 32 or _unpack("<3I", data, header + 4)[::2] != (size, stored):
        raise NeedsPlugin
    tiling = _tiling(bytes(data[:header]), len(out), size)
    tiled = out if tiling is None else np.empty(size, np.uint8)
    try:
        body = memoryview(data)[header : header + stored]
        found = _library().blosc2_decode(body, numthreads=1, out=tiled)
    except RuntimeError:
        raise NeedsPlugin from None  # Blosc2 has plugins of its own.
    if tiling is None or len(found) != size:
        return found
    shape, block, grid = tiling
    axes = len(shape)
    order = [axis for k in range(axes) for axis in (k, k + axes)]
    tiles = tiled.reshape(*grid, *block).transpose(order)
    padded = out if size == len(out) else np.empty(size, np.uint8)
    chunks.place(tiles, padded.reshape(tiles.shape))
    if padded is not out:
        inside = padded.reshape(np.multiply(grid, block))[tuple(map(slice, shape))]
        chunks.place(inside, out.reshape(shape))
    return out


@functools.lru_cache(1024)
def _tiling(header: bytes, wanted: int, size: int) -> tuple[list[int], list[int], list[int]] | None:
    """Return the shapes of a chunk, a tile and the grid of tiles, or None if the chunk is flat.

    The first two count their last axes in bytes.
    """
    name = header.find(b"\xa4b2nd\xd2")
    if name < 0:
        if size != wanted or b"caterva" in header:
            raise NeedsPlugin
        return None
    start = _unpack(">i", header, name + 6)[0] + 5
    version, axes = _unpack(">xBB", header, start)
    if version or not 0 < axes < 16:
        raise NeedsPlugin
    sizes = _unpack(">x" + "xq" * axes + ("x" + "xi" * axes) * 2, header, start + 3)
    shape, chunk, block = (list(sizes[k * axes : (k + 1) * axes]) for k in range(3))
    if shape != chunk or min(sizes) < 1 or wanted % math.prod(shape):
        raise NeedsPlugin
    item = wanted // math.prod(shape)
    grid = [-(-whole // part) for whole, part in zip(shape, block, strict=True)]
    shape[-1], block[-1] = shape[-1] * item, block[-1] * item
    if math.prod(grid) * math.prod(block) != size:
        raise NeedsPlugin
    if size == wanted and shape[1:] == block[1:]:
        return None
    return shape, block, grid


def _bitshuffle(item: int, block: int, after: int, data: Any, out: Array) -> Any:
    """Decode bitshuffle's blocks, each of which may be compressed.

    The last values of fewer than 8 are left as is.
    """
    family = filters.AFTER_BITSHUFFLE[after]
    if family is None:
        if len(data) != len(out):
            return data
        return _library().bitshuffle_decode(data, itemsize=item, blocksize=block, out=out.data)
    size, step = _unpack(">QI", data)
    if size != len(out) or not step or step % (8 * item):
        raise ValueError("a chunk's header gives the wrong size")
    whole = size - size % (8 * item)
    sizes = [min(step, whole - start) for start in range(0, whole, step)]
    # Blosc has the same shuffle, and undoes it three times as fast. It needs a header, and
    # little-endian lengths.
    frame, starts, lengths = bytearray(4 + 4 * len(sizes)) + data, [], []
    place = 16 + 4 * len(sizes)
    try:
        for _ in sizes:
            (length,) = _BIG.unpack_from(frame, place)
            _LITTLE.pack_into(frame, place, length)
            starts.append(place)
            lengths.append(length)
            place += 4 + length
    except struct.error:
        raise ValueError("a chunk ends too soon") from None
    if place + size - whole > len(frame):
        raise ValueError("a chunk ends too soon")
    if whole < size:
        out.data[whole:] = frame[place : place + size - whole]
    # Blosc would take a block that kept its size for one that is not compressed.
    if sizes and item < 256 and not any(map(operator.eq, lengths, sizes)):
        # Bits are shuffled, blocks not split, and the codec.
        flags = 0x04 | 0x10 | (1 if family == "LZ4" else 4) << 5
        form = f"<4B{3 + len(sizes)}I"
        struct.pack_into(form, frame, 0, 2, 1, flags, item, whole, sizes[0], place, *starts)
        _library().blosc_decode(frame, numthreads=1, out=out[:whole])
    elif sizes:
        decode = getattr(_library(), f"{family.lower()}_decode")
        shuffled = bytearray()
        for start, length, wanted in zip(starts, lengths, sizes, strict=True):
            shuffled += decode(frame[start + 4 : start + 4 + length], out=wanted)
        if len(shuffled) != whole:
            raise ValueError("a block is too short")
        _library().bitshuffle_decode(
            shuffled, itemsize=item, blocksize=step // item, out=out.data[:whole]
        )
    return out
