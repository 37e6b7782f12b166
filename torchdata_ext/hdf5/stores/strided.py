"""Copying boxes out of uncompressed bytes in files, through a mapping or by as few reads as pay."""

import itertools
import operator
from collections.abc import Sequence

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan.column_index import HDF5Files
from torchdata_ext.hdf5.stores.base import flat_bytes
from torchdata_ext.hdf5.stores.boxes import Boxes, split
from torchdata_ext.kernels.boxes import copy_boxes

_GAP = 8 * 1024  # Reading this many unwanted bytes costs less than another system call.
# The most bytes that are read at a time, so that they are still in the processor's cache when
# copied.
_SPAN = 1 << 20
_UNCUT = 1 << 62


def read_strided(
    files: HDF5Files, boxes: Boxes, offsets: Array, strides: Sequence[int], out: Array, total: int
) -> None:
    """Copy boxes whose `sources` are files, and whose first values lie at `offsets`, out of `total`
    bytes like them.
    """
    records, steps = boxes.records(offsets, strides, out)
    item, flat, largest = out.itemsize, flat_bytes(out), boxes.counts.max(axis=0).tolist()
    run = item
    for count, apart, out_apart in zip(largest[::-1], *steps[:, ::-1].tolist(), strict=True):
        if count > 1 and not run == apart == out_apart:
            break
        run *= count
    else:
        # If each box is one stretch of bytes, and they fill the output in order, they are as good
        # as rows.
        fills_output = run * len(records) == len(flat) and (boxes.counts == largest).all()
        if fills_output and (records[:, 1] == np.arange(0, len(flat), run)).all():
            return files.gather(boxes.sources, offsets, flat.reshape(-1, run), total)
    mapped = files.mapped(boxes.sources, run, total)
    if mapped is not None:
        records[:, 0] += mapped.extents[:, 0][boxes.sources]
        try:
            return copy_boxes(mapped.memory, records, steps, item, flat)
        except EOFError:
            # Otherwise the disk is failing, and gives its own error below.
            files.check(files.distinct(boxes.sources))
    whole = boxes._replace(starts=np.zeros_like(boxes.starts), steps=(1,) * len(strides))
    pieces, parents = split(whole, _span_shape(largest, steps[0].tolist(), item))
    _read_spans(
        files,
        pieces.sources,
        *pieces.records(offsets[parents] + pieces.starts @ steps[0], steps[0], out),
        out,
    )


def _span_shape(counts: list[int], apart: list[int], item: int) -> list[int]:
    """Return the largest part of a box that is worth one read, with the unwanted bytes between its
    values.
    """
    shape, span = [1] * len(counts), item
    for axis in sorted(range(len(counts)), key=apart.__getitem__):
        if counts[axis] > 1 and apart[axis] - span > _GAP:
            break
        if span + (counts[axis] - 1) * apart[axis] > _SPAN:
            shape[axis] = max(1, _SPAN // apart[axis])
            break
        shape[axis], span = _UNCUT, span + (counts[axis] - 1) * apart[axis]
    return shape


def _read_spans(files: HDF5Files, numbers: Array, records: Array, steps: Array, out: Array) -> None:
    """Read the bytes from each record's first value to its last, and copy the values out
    of them.
    """
    # File by file, since there may be more files than descriptors.
    order = np.lexsort((records[:, 0], numbers))
    numbers, records = numbers[order], records[order]
    sizes = (records[:, 2:] - 1) @ steps[0] + out.itemsize
    # Spans that overlap or nearly touch are one read.
    before = (np.cumsum(sizes + _GAP) - sizes) // _SPAN
    begins = np.append(
        True, (records[1:, 0] - records[:-1, 0] - sizes[:-1] > _GAP) | (numbers[1:] != numbers[:-1])
    )
    begins[1:] |= before[1:] != before[:-1]
    firsts, owners = np.flatnonzero(begins), np.cumsum(begins) - 1
    starts = records[firsts, 0]
    sizes = np.maximum.reduceat(records[:, 0] + sizes, firsts) - starts
    ends = np.cumsum(sizes)
    groups = np.flatnonzero(np.diff(ends // _SPAN, prepend=-1))
    places = ends - sizes - np.repeat((ends - sizes)[groups], np.diff(groups, append=len(ends)))
    records[:, 0] += (places - starts)[owners]
    reads = list(
        zip(numbers[firsts].tolist(), starts.tolist(), sizes.tolist(), places.tolist(), strict=True)
    )
    files.prefetch(read[:3] for read in reads)
    scratch, flat = np.empty(int((places + sizes).max()), np.uint8), flat_bytes(out)
    view, edges = scratch.data, [*firsts.tolist(), len(records)]
    for first, stop in itertools.pairwise([*groups.tolist(), len(reads)]):
        for file, some in itertools.groupby(reads[first:stop], operator.itemgetter(0)):
            files.source(file).read_ranges(
                [(start, view[place : place + size]) for _, start, size, place in some]
            )
        copy_boxes(scratch, records[edges[first] : edges[stop]], steps, out.itemsize, flat)
