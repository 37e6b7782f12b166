"""The rules for storing a dataset so that a sample decodes little besides itself."""

import math
from typing import NamedTuple

import h5py

from torchdata_ext.hdf5.scan import filters

Shape = tuple[int, ...]

_LARGE_SAMPLE = 16 * 1024  # A smaller one is too little to compress on its own.
_MAX_CHUNK = 32 << 20
_PLAIN_CHUNK = 1 << 20
_GZIP_LEVEL = 4
# A dataset of over so many bytes stays compressed if it would grow over so many times.
_SMALL_DATASET = 16 << 20
_MAX_GROWTH = 10


class FilterStep(NamedTuple):
    """This is one filter of a dataset, as `set_filter` takes it."""

    code: int
    flags: int
    settings: tuple[int, ...]


class NewStorage(NamedTuple):
    """This is how a dataset's copy is stored. Without chunks it is contiguous."""

    chunks: Shape | None
    pipeline: tuple[FilterStep, ...] = ()

    @property
    def is_compressed(self) -> bool:
        return any(step.code != filters.FLETCHER32 for step in self.pipeline)


def pipeline_of(dataset: h5py.h5d.DatasetID) -> tuple[FilterStep, ...]:
    plist = dataset.get_create_plist()
    return tuple(FilterStep(*plist.get_filter(k)[:3]) for k in range(plist.get_nfilters()))


def needs_h5py(pipeline: tuple[FilterStep, ...]) -> bool:
    """Return whether our datasets can't undo these filters themselves."""
    codes = tuple(step.code for step in pipeline if step.code != filters.BITSHUFFLE)
    return not filters.can_decode(codes, ())


def sample_box(shape: Shape, axes: Shape, window: Shape) -> Shape:
    """Return the shape of what one sample reads, which without a window is a row.

    As in `Column`, a single axis is the window's first, and the others follow in their order.
    """
    order = [axis % len(shape) for axis in axes]
    if len(order) == 1:
        order += [axis for axis in range(len(shape)) if axis != order[0]]
    box = list(shape)
    for axis, length in zip(order, window or (1,), strict=False):
        box[axis] = min(length, shape[axis])
    return tuple(box)


def written_share(dataset: h5py.h5d.DatasetID) -> float:
    """Return the share of a dataset's chunks that were ever written. The rest take no room."""
    plist = dataset.get_create_plist()
    if plist.get_layout() != h5py.h5d.CHUNKED:
        return 1.0
    return dataset.get_num_chunks() / math.prod(grid_of(dataset.shape, plist.get_chunk()))


def written_bytes(dataset: h5py.h5d.DatasetID) -> int:
    """Return about how many bytes a dataset's written values take without compression."""
    return round(written_share(dataset) * math.prod(dataset.shape) * dataset.get_type().get_size())


def can_list_chunks(dataset: h5py.h5d.DatasetID) -> bool:
    """Return whether HDF5 lists the chunks rightly. It doesn't when only a later axis can grow."""
    limits = dataset.get_space().get_simple_extent_dims(True)
    unlimited = [limit == h5py.h5s.UNLIMITED for limit in limits]
    return hasattr(dataset, "chunk_iter") and (sum(unlimited) != 1 or unlimited[0])


def is_mostly_unwritten(dataset: h5py.h5d.DatasetID) -> bool:
    """Return whether a dataset's copy must leave out what was never written, too."""
    return written_share(dataset) < 0.5


def grid_of(shape: Shape, block: Shape) -> Shape:
    """Return how many blocks cover a shape along each axis."""
    return tuple(-(-length // step) for length, step in zip(shape, block, strict=True))


def grown(block: Shape, shape: Shape, values: int) -> Shape:
    """Return the multiple of a block that has up to so many values, last axes first."""
    result = list(map(min, block, shape))
    for axis in reversed(range(len(shape))):
        times = max(values // math.prod(result), 1)
        result[axis] = min(result[axis] * times, shape[axis])
    return tuple(result)


def better_storage(node: h5py.Dataset, box: Shape) -> NewStorage | None:
    """Return a better way to store a dataset whose samples are such boxes, if there is one."""
    pipeline = pipeline_of(node.id)
    # What is not compressed is read in parts, whatever its chunks.
    if not pipeline:
        return None
    if _is_quick_for(node, box):
        return None
    is_sparse = is_mostly_unwritten(node.id)
    if is_sparse and not can_list_chunks(node.id):  # Its copy would store all that is not there.
        return None
    item = node.id.get_type().get_size()
    if math.prod(box) * item >= _LARGE_SAMPLE:
        return NewStorage(_chunks_for(box, node.shape, item), lossless(pipeline))
    needed = _needed_filters(node.id)
    if needed:
        chunks = grown(box, node.shape, _LARGE_SAMPLE // item)
        return None if _is_quick_for(node, chunks) else NewStorage(chunks, needed)
    if is_sparse:
        return NewStorage(grown(box, tuple(map(max, box, node.chunks)), _PLAIN_CHUNK // item))
    # Only chunks let a dataset grow, and PyTables expects them of the arrays that it marks.
    if node.maxshape != node.shape or "CLASS" in node.attrs:
        return NewStorage(grown(box, node.shape, _PLAIN_CHUNK // item))
    return NewStorage(None)


def _is_quick_for(node: h5py.Dataset, box: Shape) -> bool:
    """Return whether a dataset's chunks are no larger than a box, and we can decode them."""
    used = map(min, node.chunks, node.shape)
    fits = all(length <= limit for length, limit in zip(used, box, strict=True))
    return fits and not needs_h5py(pipeline_of(node.id))


def _needed_filters(dataset: h5py.h5d.DatasetID) -> tuple[FilterStep, ...]:
    """Return the filters that even small samples keep: a checksum, or all if they save much."""
    pipeline = pipeline_of(dataset)
    if written_bytes(dataset) > max(_SMALL_DATASET, _MAX_GROWTH * dataset.get_storage_size()):
        return lossless(pipeline)
    return tuple(step for step in pipeline if step.code == filters.FLETCHER32)


def _chunks_for(box: Shape, shape: Shape, item: int) -> Shape:
    chunks = list(box)
    partial = [axis for axis, length in enumerate(box) if 1 < length < shape[axis]]
    if len(partial) == 1:
        # Windows along one axis overlap, so a chunk has as few of its steps as compress well.
        (axis,) = partial
        step_bytes = math.prod(box) // box[axis] * item
        chunks[axis] = -(-_LARGE_SAMPLE // step_bytes)
    return grown((1,) * len(shape), tuple(chunks), _MAX_CHUNK // item)


def lossless(pipeline: tuple[FilterStep, ...]) -> tuple[FilterStep, ...]:
    """Return the same filters, or gzip for those that are slow or might change values again."""
    if needs_h5py(pipeline):
        return (
            FilterStep(filters.SHUFFLE, h5py.h5z.FLAG_OPTIONAL, ()),
            FilterStep(filters.GZIP, h5py.h5z.FLAG_OPTIONAL, (_GZIP_LEVEL,)),
            *(step for step in pipeline if step.code == filters.FLETCHER32),
        )
    return tuple(map(_as_given, pipeline))


def _as_given(step: FilterStep) -> FilterStep:
    """Return a filter without the settings that it adds itself to each new dataset."""
    if step.code == filters.BITSHUFFLE:
        return step._replace(settings=step.settings[3:])
    if step.code == filters.BLOSC2:
        return step._replace(settings=step.settings[:7])
    if step.code == filters.LZF:
        return step._replace(settings=())
    return step
