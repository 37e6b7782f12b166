"""Copying boxes out of uncompressed bytes in files, through a mapping or by as few reads as pay."""

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.stores.base import spanned_bytes
from torchdata_ext.hdf5.stores.boxes import Boxes, split
from torchdata_ext.kernels.boxes import copy_boxes
from torchdata_ext.storage.fileset import FileSet

_GAP = 8 * 1024  # Reading this many unwanted bytes costs less than another system call.
_SPAN = 1 << 20  # Read at a time, so that they are still in the processor's cache when copied.
_UNCUT = 1 << 62


def read_strided(
    files: FileSet, boxes: Boxes, offsets: Array, strides: Sequence[int], out: Array, total: int
) -> None:
    """Copy boxes whose `sources` are files, and whose first values lie at `offsets`."""
    records, steps = boxes.records(offsets, strides, out)
    item = out.itemsize
    flat = spanned_bytes(out)
    largest = boxes.counts.max(axis=0).tolist()
    run = _run_bytes(largest, steps, item)
    # If each box is one stretch of bytes, and they fill the output in order, they are like rows.
    are_alike = run == math.prod(largest) * item and (boxes.counts == largest).all()
    fills_output = are_alike and run * len(records) == len(flat)
    if fills_output and (records[:, 1] == np.arange(0, len(flat), run)).all():
        files.gather(boxes.sources, offsets, flat.reshape(-1, run), total)
        return
    mapped = files.mapped(boxes.sources, run, total)
    if mapped is not None:
        records[:, 0] += mapped.extents[:, 0][boxes.sources]
        try:
            copy_boxes(mapped.memory, records, steps, item, flat)
            return
        except EOFError:
            # Otherwise the disk is failing, and gives its own error below.
            files.check(files.distinct(boxes.sources))
    whole = boxes._replace(starts=np.zeros_like(boxes.starts), steps=(1,) * len(strides))
    pieces, parents = split(whole, _span_shape(largest, steps[0].tolist(), item))
    records, steps = pieces.records(offsets[parents] + pieces.starts @ steps[0], steps[0], out)
    _read_spans(files, pieces.sources, records, steps, out)


def _run_bytes(counts: list[int], steps: Array, item: int) -> int:
    """Return how many bytes of a box lie end to end, in both the file and the output."""
    run = item
    for count, apart, out_apart in zip(counts[::-1], *steps[:, ::-1].tolist(), strict=True):
        if count > 1 and not run == apart == out_apart:
            break
        run *= count
    return run


def _span_shape(counts: list[int], apart: list[int], item: int) -> list[int]:
    """Return the largest part of a box that is worth one read, unwanted bytes and all."""
    shape, span = [1] * len(counts), item
    for axis in sorted(range(len(counts)), key=apart.__getitem__):
        if counts[axis] > 1 and apart[axis] - span > _GAP:
            break
        if span + (counts[axis] - 1) * apart[axis] > _SPAN:
            shape[axis] = max(1, _SPAN // apart[axis])
            break
        shape[axis], span = _UNCUT, span + (counts[axis] - 1) * apart[axis]
    return shape


def _read_spans(files: FileSet, numbers: Array, records: Array, steps: Array, out: Array) -> None:
    """Read the bytes from each record's first value to its last, and copy the values out."""
    # File by file, since there may be more files than descriptors.
    order = np.lexsort((records[:, 0], numbers))
    numbers, records = numbers[order], records[order]
    sizes = (records[:, 2:] - 1) @ steps[0] + out.itemsize
    # Spans that overlap or nearly touch are one read, unless that grows too long.
    gaps = records[1:, 0] - records[:-1, 0] - sizes[:-1]
    before = (np.cumsum(sizes + _GAP) - sizes) // _SPAN
    is_apart = (gaps > _GAP) | (numbers[1:] != numbers[:-1]) | (before[1:] != before[:-1])
    begins = np.append(True, is_apart)
    firsts, owners = np.flatnonzero(begins), np.cumsum(begins) - 1
    starts = records[firsts, 0]
    sizes = np.maximum.reduceat(records[:, 0] + sizes, firsts) - starts
    # The reads of a group lie side by side in the scratch memory, which all groups reuse.
    ends = np.cumsum(sizes)
    groups = np.flatnonzero(np.diff(ends // _SPAN, prepend=-1))
    places = ends - sizes - np.repeat((ends - sizes)[groups], np.diff(groups, append=len(ends)))
    records[:, 0] += (places - starts)[owners]
    columns = numbers[firsts].tolist(), starts.tolist(), sizes.tolist(), places.tolist()
    reads = list(zip(*columns, strict=True))
    files.prefetch(read[:3] for read in reads)
    scratch = np.empty(int((places + sizes).max()), np.uint8)
    flat = spanned_bytes(out)
    view, edges = scratch.data, [*firsts.tolist(), len(records)]
    for first, stop in itertools.pairwise([*groups.tolist(), len(reads)]):
        for file, some in itertools.groupby(reads[first:stop], operator.itemgetter(0)):
            ranges = [(start, view[place : place + size]) for _, start, size, place in some]
            files.source(file).read_ranges(ranges)
        copy_boxes(scratch, records[edges[first] : edges[stop]], steps, out.itemsize, flat)
