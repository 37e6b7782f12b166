"""Moving a dataset's values to its copy, one slab at a time.

h5py is the general way to read and write a slab. It has one thread, so where we have the codec,
chunks are decoded and encoded on several, and h5py only moves their bytes.
"""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from torchdata_ext.cli.repack.chunking import (
    Shape,
    can_list_chunks,
    grid_of,
    grown,
    is_mostly_unwritten,
    pipeline_of,
    written_share,
)
from torchdata_ext.cli.repack.elements import References, holds_references, memory_form
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan import filters
from torchdata_ext.hdf5.scan.layout import Layout, describe, element_of
from torchdata_ext.hdf5.stores.codecs import FilterPipeline, NeedsPlugin
from torchdata_ext.kernels import chunks as kernels
from torchdata_ext.system.memory import round_up
from torchdata_ext.system.threads import run_all

Box = tuple[slice, ...]

USUAL_SLAB = 16 << 20
MAX_SLAB = 256 << 20
_MAX_CHUNKS = 4096  # In one call of HDF5, which takes some kB of memory for each.
_OBJECTS = 256  # In one slab. Their sizes are unknown until they are read.
_LEAST_RUN = 64 << 10  # Bytes that are written together where nothing is compressed.
_MAX_DECODES = 4  # Of each chunk. Past that, it is quicker to go through a scratch file.
_THREADED_CHUNK = 8 << 10  # For a smaller one, Python takes longer than the codec.


class StoredArray:
    """This is a dataset whose boxes are read or written without converting their values."""

    def __init__(self, dataset: h5py.h5d.DatasetID) -> None:
        self.id = dataset
        self.shape: Shape = dataset.shape
        self.dtype, self._memory_type = memory_form(dataset.get_type())
        plist = dataset.get_create_plist()
        self.chunks: Shape = (1,) * len(self.shape)
        self.is_chunked = plist.get_layout() == h5py.h5d.CHUNKED
        if self.is_chunked:
            self.chunks = plist.get_chunk()
        self.is_filtered = bool(plist.get_nfilters())
        can_grow = dataset.get_space().get_simple_extent_dims(True) != self.shape
        has_fill = plist.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
        # What lies past the edge in a chunk shows once the dataset grows.
        self._edges_need_fill = can_grow and has_fill

    def read(self, box: Box) -> Array:
        # HDF5 leaves the buffer alone where there is neither a chunk nor a fill value.
        values = np.zeros(_shape_of(box), self.dtype)
        if self._layout is None:
            self.id.read(*self._spaces(box), values, self._memory_type)
        else:
            run_all(functools.partial(self._decode, box, values), list(_boxes(box, self.chunks)))
        return values

    def write(self, box: Box, values: Array) -> None:
        """Write a box, which in a compressed dataset must be made of whole chunks."""
        if self._encoder is None:
            self.id.write(*self._spaces(box), values, self._memory_type)
            return
        parts = []
        for part in _boxes(box, self.chunks):
            if self._edges_need_fill and _shape_of(part) != self.chunks:
                edge = np.ascontiguousarray(values[_relative(part, _corner(box))])
                self.id.write(*self._spaces(part), edge, self._memory_type)
            else:
                parts.append(part)
        encoded: list[tuple[Any, int]] = [(b"", 0)] * len(parts)

        def encode(number: int) -> None:
            encoded[number] = self._encode(values[_relative(parts[number], _corner(box))])

        run_all(encode, range(len(parts)))
        for part, (data, mask) in zip(parts, encoded, strict=True):
            self.id.write_direct_chunk(_corner(part), data, mask)

    def _spaces(self, box: Box) -> tuple[h5py.h5s.SpaceID, h5py.h5s.SpaceID]:
        if not box:
            return h5py.h5s.ALL, h5py.h5s.ALL
        in_file = self.id.get_space()
        in_file.select_hyperslab(_corner(box), _shape_of(box))
        return h5py.h5s.create_simple(_shape_of(box)), in_file

    @functools.cached_property
    def _layout(self) -> Layout | None:
        """The layout, if we decode the chunks ourselves."""
        is_large = math.prod(self.chunks) * self.dtype.itemsize >= _THREADED_CHUNK
        if not self.is_filtered or not is_large or self.dtype.hasobject:
            return None
        try:
            element = element_of(self.id)
        except (TypeError, ValueError):  # NumPy has no such type.
            return None
        layout, _ = describe(self.id, self.shape, element, 0, h5py.h5i.get_file_id(self.id))
        if layout.declined or written_share(self.id) < 1:
            return None
        return layout

    def _decode(self, box: Box, values: Array, part: Box) -> None:
        """Put the part of one chunk that lies in a box into the box's values."""
        assert self._layout is not None
        corner = tuple(
            start - start % step for start, step in zip(_corner(part), self.chunks, strict=True)
        )
        mask, data = self.id.read_direct_chunk(corner)
        pipeline = FilterPipeline(self._layout, mask)
        plain = np.empty(self._layout.chunk_bytes, np.uint8)
        target = values[_relative(part, _corner(box))]
        try:
            # A file may store its edge chunks unfiltered, and only HDF5 knows whether it does.
            if len(data) == len(plain) and (np.add(corner, self.chunks) > self.shape).any():
                raise NeedsPlugin
            pipeline.undo(data, plain)
        except NeedsPlugin:
            found = np.empty(target.shape, self.dtype)
            self.id.read(*self._spaces(part), found, self._memory_type)
            target[...] = found
            return
        inside = _relative(part, corner)
        if pipeline.leaves_shuffled:
            kernels.unshuffle(plain.reshape(-1, *self.chunks)[(slice(None), *inside)], target)
        else:
            kernels.place(plain.view(self.dtype).reshape(self.chunks)[inside], target)

    @functools.cached_property
    def _encoder(self) -> tuple[bool, Callable[..., Any]] | None:
        """Whether chunks are shuffled, and their codec, if we encode them ourselves."""
        import imagecodecs

        steps = list(pipeline_of(self.id))
        is_shuffled = bool(steps) and steps[0].code == filters.SHUFFLE
        if is_shuffled:
            del steps[0]
        if len(steps) != 1 or self.dtype.hasobject or not filters.can_decode((steps[0].code,), ()):
            return None
        code, _, settings = steps[0]
        if code == filters.GZIP:
            return is_shuffled, functools.partial(imagecodecs.deflate_encode, level=settings[0])
        if code == filters.LZF:
            return is_shuffled, imagecodecs.lzf_encode
        if code == filters.ZSTD:
            # HDF5 keeps a negative level as an unsigned number.
            level = int(np.uint32(settings[0]).astype(np.int32)) if settings else None
            return is_shuffled, functools.partial(imagecodecs.zstd_encode, level=level)
        return None

    def _encode(self, values: Array) -> tuple[Any, int]:
        """Return a chunk's stored bytes, and HDF5's bit for each filter that it skipped."""
        assert self._encoder is not None
        is_shuffled, compress = self._encoder
        if values.shape != self.chunks:  # A chunk at an edge is stored whole too.
            whole = np.zeros(self.chunks, self.dtype)
            whole[tuple(map(slice, values.shape))] = values
            values = whole
        plain = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if is_shuffled:
            plain = plain.reshape(-1, self.dtype.itemsize).T.ravel()
        data = compress(plain)
        if len(data) >= len(plain):
            return plain, 1 << is_shuffled
        return data, 0


def _shape_of(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def _corner(box: Box) -> Shape:
    return tuple(part.start for part in box)


def _relative(box: Box, corner: Shape) -> Box:
    return tuple(
        slice(part.start - start, part.stop - start)
        for part, start in zip(box, corner, strict=True)
    )


def _boxes(box: Box, block: Shape) -> Iterator[Box]:
    """Cut a box along the grid of a block."""
    axes = []
    for part, step in zip(box, block, strict=True):
        starts = range(part.start - part.start % step, part.stop, step)
        axes.append([slice(max(at, part.start), min(at + step, part.stop)) for at in starts])
    return itertools.product(*axes)


def _slab_for(source: StoredArray, copy: StoredArray) -> Shape | None:
    """Return a shape of slab that suits both datasets, or None if none fits in memory."""
    shape, item = source.shape, source.dtype.itemsize
    unit, other = copy.chunks, source.chunks
    if source.dtype.hasobject:
        return grown(unit, shape, _OBJECTS)
    if not copy.is_filtered:  # Any box can be written, so the source's chunks can stay whole.
        unit, other = source.chunks, grown((1,) * len(shape), shape, _LEAST_RUN // item)
    limit = max(MAX_SLAB // item, math.prod(unit))
    slab = list(map(min, map(math.lcm, unit, other), shape))
    if not copy.is_filtered or math.prod(slab) > limit:
        slab = list(map(min, map(round_up, other, unit), shape))
    ideal = math.prod(slab)
    while math.prod(slab) > limit:
        counts = grid_of(tuple(slab), unit)
        axis = counts.index(max(counts))
        slab[axis] = -(-counts[axis] // 2) * unit[axis]
    if is_mostly_unwritten(source.id):  # A larger slab would store more of what is not there.
        return tuple(slab)
    if ideal > _MAX_DECODES * math.prod(slab):
        return None
    return grown(tuple(slab), shape, _values_in_slab(source, USUAL_SLAB))


def _values_in_slab(array: StoredArray, nbytes: int) -> int:
    values = nbytes // array.dtype.itemsize
    if array.is_chunked:
        return min(values, _MAX_CHUNKS * math.prod(array.chunks))
    return values


def _written_slabs(source: StoredArray, slab: Shape) -> Iterable[Box]:
    """Return the slabs that hold any values. The others read as the fill value in both files."""
    everything = _boxes(tuple(slice(0, length) for length in source.shape), slab)
    if not source.id.get_storage_size() and not source.id.get_create_plist().get_external_count():
        return ()
    if not can_list_chunks(source.id) or not is_mostly_unwritten(source.id):
        return everything
    cells: set[Shape] = set()

    def note(chunk: Any) -> None:
        spans = zip(chunk.chunk_offset, source.chunks, source.shape, slab, strict=True)
        touched = [range(at // step, -(-min(at + n, end) // step)) for at, n, end, step in spans]
        cells.update(itertools.product(*touched))

    source.id.chunk_iter(note)
    return (
        tuple(
            slice(k * step, min((k + 1) * step, length))
            for k, step, length in zip(cell, slab, source.shape, strict=True)
        )
        for cell in sorted(cells)
    )


def copy_values(
    source_id: h5py.h5d.DatasetID, copy_id: h5py.h5d.DatasetID, references: References, scratch: str
) -> Iterator[int]:
    """Copy a dataset's values, and yield the bytes of each step. `scratch` is a free file name."""
    if source_id.shape is None or 0 in source_id.shape:
        return
    source, copy = StoredArray(source_id), StoredArray(copy_id)
    slab = _slab_for(source, copy)
    if slab is None:
        yield from _copy_through_scratch(source, copy, scratch)
        return
    has_references = holds_references(source_id.get_type())
    for box in _written_slabs(source, slab):
        values = source.read(box)
        if has_references:
            references.translate(values)
        copy.write(box, values)
        nbytes = values.nbytes
        del values  # Before the next slab is allocated.
        yield nbytes


def _copy_through_scratch(source: StoredArray, copy: StoredArray, scratch: str) -> Iterator[int]:
    """Copy between chunks that lie across each other, such as time series and time steps.

    Each new chunk needs a little of very many old ones, so they are first decoded to a file, once.
    """
    shape, nbytes = source.shape, MAX_SLAB // 4
    first = grown(source.chunks, shape, _values_in_slab(source, nbytes))
    second = grown(copy.chunks, shape, _values_in_slab(copy, nbytes))
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_chunk(tuple(map(min, first, second)))
    plist.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    file = h5py.File(scratch, "x", locking=False)
    space = h5py.h5s.create_simple(shape)
    between = StoredArray(
        h5py.h5d.create(file.id, b"values", source.id.get_type().copy(), space, plist)
    )
    everything = tuple(slice(0, length) for length in shape)
    for reader, writer, slab in ((source, between, first), (between, copy, second)):
        for box in _boxes(everything, slab):
            writer.write(box, reader.read(box))
            yield math.prod(_shape_of(box)) * source.dtype.itemsize // 2
    file.close()
    os.remove(scratch)
