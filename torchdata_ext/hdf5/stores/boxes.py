"""The index arithmetic of regions: from the places wanted to boxes that can be copied."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.compose.regions import Pick, Picks
from torchdata_ext.core.arrays import Array

_NEAR = 1024  # Reading this many unwanted bytes costs less than another box.


class Boxes(NamedTuple):
    """Boxes are parts of datasets, each with its place in one output array. None is empty.

    On axis a, box k takes `counts[k, a]` values that are `steps[a]` apart, from `starts[k, a]` on
    in the dataset of `sources[k]`, and puts them from `targets[k, a]` on. The sample axis comes
    first.
    """

    sources: Array
    starts: Array
    counts: Array
    targets: Array
    steps: tuple[int, ...]

    def at(self, chosen: Any) -> "Boxes":
        """Return only these of the boxes."""
        starts, counts, targets = self.starts[chosen], self.counts[chosen], self.targets[chosen]
        return Boxes(self.sources[chosen], starts, counts, targets, self.steps)

    def slices(self) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """Yield each box as slices of its dataset and of the output."""
        stops = self.starts + (self.counts - 1) * self.steps + 1
        ends = self.targets + self.counts
        columns = self.starts.tolist(), stops.tolist(), self.targets.tolist(), ends.tolist()
        for start, stop, target, end in zip(*columns, strict=True):
            yield tuple(map(slice, start, stop, self.steps)), tuple(map(slice, target, end))

    def records(self, offsets: Array, strides: Sequence[int], out: Array) -> tuple[Array, Array]:
        """Return the records and steps of `copy_boxes`, for boxes that begin at `offsets`."""
        records = np.empty((len(offsets), 2 + len(self.steps)), np.int64)
        records[:, 0], records[:, 1] = offsets, self.targets @ out.strides
        records[:, 2:] = self.counts
        return records, np.array([np.multiply(strides, self.steps), out.strides], np.int64)


def strides_of(shape: Sequence[int], item: int) -> tuple[int, ...]:
    """Return the strides of a contiguous array."""
    return tuple(math.prod(shape[axis + 1 :]) * item for axis in range(len(shape)))


def split(boxes: Boxes, cell: Sequence[int]) -> tuple[Boxes, Array]:
    """Cut boxes at the edges of a grid of cells, such as chunks.

    Return the pieces, and the box that each is from.
    """
    _, starts, counts, targets, steps = boxes
    parents = np.arange(len(starts))
    crosses = (starts // cell != (starts + (counts - 1) * steps) // cell).any(axis=0)
    for axis in np.flatnonzero(crosses).tolist():
        size, step, start, count = cell[axis], steps[axis], starts[:, axis], counts[:, axis]
        # With a step as long as a cell, each value has a cell of its own, and others have none.
        pieces = count if step >= size else (start + (count - 1) * step) // size - start // size + 1
        owners = np.repeat(np.arange(len(pieces)), pieces)
        numbers = np.arange(len(owners)) - (np.cumsum(pieces) - pieces)[owners]
        start, count = start[owners], count[owners]
        if step >= size:
            first, stop = numbers, numbers + 1
        else:
            edge = (start // size + numbers) * size
            first = np.maximum(-((start - edge) // step), 0)
            stop = np.minimum(-((start - edge - size) // step), count)
        parents, starts = parents[owners], starts[owners]
        counts, targets = counts[owners], targets[owners]
        starts[:, axis], counts[:, axis] = start + first * step, stop - first
        targets[:, axis] += first
    return Boxes(boxes.sources[parents], starts, counts, targets, steps), parents


class BoxPattern:
    """A pattern is the boxes that hold every combination of some picks, from any origin.

    Places that lie close together share a box, which may then hold a few that nobody asked for.

    Args:
        shape: The shape of the data, of which the first axis doesn't matter.
        item: The bytes in a value.
        chunks: The shape of a chunk, if there are any. A box never takes in a chunk that holds no
            wanted place.
    """

    def __init__(
        self, picks: Picks, shape: Sequence[int], item: int, chunks: Sequence[int] | None
    ) -> None:
        strides = strides_of(shape, item)
        self._picks = picks
        self.stretch_start = _stretch_start(picks, strides, item)
        """How far from the origin the picks begin, if they are one stretch of contiguous data."""
        self.wanted: list[Array | None] = []
        """On each axis, where the picks lie among the values of the boxes, or None for all."""
        runs, steps = [], []
        for axis, (pick, stride) in enumerate(zip(picks, strides, strict=True)):
            longest_gap = _NEAR // max(stride, 1)
            if chunks and axis < len(chunks):
                longest_gap = min(longest_gap, chunks[axis] - 1)
            found, wanted = _runs(pick, longest_gap)
            runs.append(found)
            self.wanted.append(wanted)
            steps.append(pick.step if isinstance(pick, range) and len(pick) > 1 else 1)
        self.shape = tuple(found[-1][1] + found[-1][2] for found in runs)
        """The shape that the boxes of one origin fill."""
        table = np.array(list(itertools.product(*runs)), np.int64)
        self._starts, self._counts, self._targets = table.transpose(2, 0, 1)
        self._steps, self.count = tuple(steps), len(table)

    def is_for(self, picks: Picks) -> bool:
        """Return whether these are the ranges that the pattern was made of. Arrays never are."""
        for own, other in zip(self._picks, picks, strict=True):
            if type(own) is not range or type(other) is not range or own != other:
                return False
        return True

    def boxes(self, sources: Array, origins: Array, pitch: int) -> Boxes:
        """Return the boxes at each origin. They fill a `shape` every `pitch` rows of the output."""
        axes = len(self.shape)
        rows = np.arange(len(sources)) * pitch
        spans = None
        if self.shape[0] == 1 and len(sources) > 1:
            follows = origins[1:, 0] - origins[:-1, 0] == 1
            if follows.any():  # Consecutive rows make one box.
                follows &= sources[1:] == sources[:-1]
                follows &= (origins[1:, 1:] == origins[:-1, 1:]).all(axis=1)
                rows = np.flatnonzero(np.append(True, ~follows))
                spans = np.diff(rows, append=len(sources))
                sources, origins = sources[rows], origins[rows]
        counts, targets = np.empty((2, len(rows), self.count, axes), np.int64)
        counts[:], targets[:] = self._counts, self._targets
        targets[:, :, 0] += rows[:, None]
        if spans is not None:
            counts[:, :, 0] = spans[:, None]
        return Boxes(
            sources=np.repeat(sources, self.count),
            starts=(origins[:, None] + self._starts).reshape(-1, axes),
            counts=counts.reshape(-1, axes),
            targets=targets.reshape(-1, axes),
            steps=self._steps,
        )


def _stretch_start(picks: Picks, strides: Sequence[int], item: int) -> int | None:
    start, run = 0, item
    for pick, stride in zip(picks[::-1], strides[::-1], strict=True):
        if not isinstance(pick, range) or (len(pick) > 1 and pick.step * stride != run):
            return None
        start += pick.start * stride
        run *= len(pick)
    return start


def _runs(pick: Pick, longest_gap: int) -> tuple[list[tuple[int, int, int]], Array | None]:
    """Return the start, count and target of runs that cover the pick.

    Also return its places in those runs, unless it fills them.
    """
    if isinstance(pick, range):
        return [(pick.start, len(pick), 0)], None
    begins = np.append(True, np.diff(pick) - 1 > longest_gap)
    starts = pick[begins]
    counts = pick[np.append(begins[1:], True)] - starts + 1
    targets = np.cumsum(counts) - counts
    wanted = None if counts.sum() == len(pick) else pick + (targets - starts)[np.cumsum(begins) - 1]
    return list(zip(starts.tolist(), counts.tolist(), targets.tolist(), strict=True)), wanted
