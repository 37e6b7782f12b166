"""Which samples are stored together, so that a sampler can keep to a few blocks at a time.

Patches may be too many to list, so a `Tiling` groups them by arithmetic alone.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array

_MOST_DEALT = 1 << 20  # Blocks into which a part that has none is dealt out.


Grid = Sequence[Array]
"""For each axis of a grid of samples: where its tiles begin, and then the axis's length."""

_NO_AXIS = np.array([0, 1])


class Tiling:
    """A tiling cuts grids of samples into boxes.

    Samples and tiles are each numbered in C order, grid after grid.
    """

    def __init__(self, grids: Sequence[Grid]) -> None:
        self.grids = [grid for grid in grids if all(edges[-1] for edges in grid)]
        axes = max(map(len, self.grids), default=1)
        every: list[Array] = []
        for grid in self.grids:
            every += grid
            every += [_NO_AXIS] * (axes - len(grid))
        sizes = np.array(list(map(len, every)), np.int64)
        self.edges = np.concatenate([np.zeros(0, np.int64), *every])
        """The edges on every axis of every grid, end to end."""
        # These have a row for each grid and a column for each axis.
        self._firsts = (np.cumsum(sizes) - sizes).reshape(-1, axes)
        self._counts = sizes.reshape(-1, axes) - 1
        self._lengths = self.edges[self._firsts + self._counts]
        self._samples_before = np.append(0, np.cumsum(self._lengths.prod(axis=1)))
        self._tiles_before = np.append(0, np.cumsum(self._counts.prod(axis=1)))
        self.length = int(self._samples_before[-1])
        self.count = int(self._tiles_before[-1])

    def _boxes(self, tiles: Array) -> tuple[Array, list[tuple[Array, Array, Array]]]:
        """Return each tile's grid, and its start, width and grid's length on each axis.

        The axes run from the last to the first.
        """
        grids = self._tiles_before.searchsorted(tiles, "right") - 1
        rest, axes = tiles - self._tiles_before[grids], []
        for axis in reversed(range(self._counts.shape[1])):
            rest, places = np.divmod(rest, self._counts[grids, axis])
            places += self._firsts[grids, axis]
            starts = self.edges[places]
            axes.append((starts, self.edges[places + 1] - starts, self._lengths[grids, axis]))
        return grids, axes

    def sizes(self, tiles: Array) -> Array:
        """Return how many samples each of these tiles has."""
        return np.prod([widths for _, widths, _ in self._boxes(tiles)[1]], axis=0)

    def samples_before(self, tiles: Array) -> Array:
        """Return how many samples the tiles of lower numbers have together."""
        grids, axes = self._boxes(tiles)
        before, whole = np.zeros_like(tiles), np.ones_like(tiles)
        for starts, widths, lengths in axes:
            before, whole = starts * whole + widths * before, whole * lengths
        return before + self._samples_before[grids]

    def samples(self, tiles: Array, ranks: Array) -> Array:
        """Return the sample that comes at each rank within each tile."""
        grids, axes = self._boxes(tiles)
        found, step = self._samples_before[grids], np.ones_like(tiles)
        for starts, widths, lengths in axes:
            ranks, within = np.divmod(ranks, widths)
            found, step = found + (starts + within) * step, step * lengths
        return found

    def tiles_of(self, samples: Array) -> Array:
        """Return the tile of each of these samples."""
        grids = self._samples_before.searchsorted(samples, "right") - 1
        rest = samples - self._samples_before[grids]
        found = self._tiles_before[grids]
        step = np.ones_like(samples)
        # Each axis's edges are shifted past those before them, so that one search serves all grids.
        shifts = np.cumsum(self._lengths + 1).reshape(self._lengths.shape) - self._lengths - 1
        rising = self.edges + np.repeat(shifts.ravel(), self._counts.ravel() + 1)
        for axis in reversed(range(self._counts.shape[1])):
            rest, places = np.divmod(rest, self._lengths[grids, axis])
            edge = rising.searchsorted(places + shifts[grids, axis], "right") - 1
            numbers = edge - self._firsts[grids, axis]
            found, step = found + numbers * step, step * self._counts[grids, axis]
        return found


class Blocks(NamedTuple):
    """Blocks are runs of samples that are decoded together, such as one compressed chunk's."""

    edges: Array
    """The rising places in storage at which blocks begin, and then the end of the last."""
    capacity: int = 1
    """How many blocks the cache holds.

    Nothing else here depends on the cache, so a plan resumes with another.
    """
    nbytes: int = 0
    """How much data lies in blocks, which is 0 if samples are as cheap to read in any order."""
    places: Array | None = None
    """Each sample's place in storage, or None if that is its index."""
    tiling: Tiling | None = None
    """The blocks of patches, which may be too many to list.

    It stands in for `edges` and `places`.
    """

    @classmethod
    def none(cls, length: int) -> "Blocks":
        """Describe samples that are as cheap to read in any order."""
        return cls(np.array([0, length]))

    @classmethod
    def tiled(cls, grids: Sequence[Grid], capacity: int = 1, nbytes: int = 0) -> "Blocks":
        """Describe samples whose blocks are the tiles of these grids."""
        tiling = Tiling(grids)
        return cls(np.array([0, tiling.length]), capacity, nbytes, tiling=tiling)

    def listed(self) -> "Blocks":
        """Describe the same without a tiling, which takes memory for each sample."""
        if self.tiling is None or not self.nbytes:
            return self._replace(tiling=None)
        return self.taken(np.arange(self.tiling.length))

    def fitted(self, length: int) -> "Blocks":
        """Describe just that many samples, since a subclass's `__len__` may give any number."""
        if self.tiling is not None:
            return self if self.tiling.length == length else Blocks.none(length)
        if self.places is not None:
            return self if len(self.places) == length else Blocks.none(length)
        return self._replace(edges=np.append(np.minimum(self.edges[:-1], length), length))

    def taken(self, indices: Array) -> "Blocks":
        """Describe a subset."""
        if self.tiling is not None and self.nbytes:
            tile_of_each = self.tiling.tiles_of(indices % self.tiling.length)
            tiles, places = np.unique(tile_of_each, return_inverse=True)
            return Blocks(np.arange(len(tiles) + 1), self.capacity, self.nbytes, places)
        places = indices if self.places is None else self.places[indices]
        return self._replace(places=places, tiling=None)

    def members(self) -> tuple[Array | None, Array]:
        """Return the samples in storage order, and the edges of the blocks among them.

        The first is None if they are in that order already.
        """
        if self.places is None:
            return None, np.unique(self.edges)
        members = np.argsort(self.places, kind="stable")
        return members, np.unique(np.searchsorted(self.places[members], self.edges))


def end_to_end(parts: Sequence[Blocks]) -> Blocks:
    """Describe a sum of datasets."""
    if any(part.tiling for part in parts) and all(part.places is None for part in parts):
        return _tiled_sum(parts)
    parts = [part.listed() for part in parts]
    lengths = [int(part.edges[-1]) if part.places is None else len(part.places) for part in parts]
    counts = [len(part.members()[1]) - 1 if part.nbytes else 0 for part in parts]
    if not any(counts):
        return Blocks.none(sum(lengths))
    size = _mean_block(lengths, counts)
    edges, places, start = [], [], 0
    for part, length in zip(parts, lengths, strict=True):
        if not part.nbytes:
            # As one block it would fill one stretch of the epoch. So deal it out, as cards, into
            # blocks like the rest.
            count, rows = max(1, length // size), np.arange(length)
            depth = -(-length // count)
            part = Blocks(np.arange(count + 1) * depth, places=rows % count * depth + rows // count)
        edges.append(part.edges + start)
        places.append((np.arange(length) if part.places is None else part.places) + start)
        start += int(part.edges[-1])
    capacity = _capacity(parts, counts, sum(map(len, edges)))
    joined = Blocks(np.concatenate(edges), capacity, sum(one.nbytes for one in parts))
    in_order = all(part.nbytes and part.places is None for part in parts)
    if in_order:
        return joined
    return joined._replace(places=np.concatenate(places))


def _mean_block(lengths: Sequence[int], counts: Sequence[int]) -> int:
    """Return the mean number of samples in a block, over the parts that have blocks."""
    in_blocks = sum(length for length, count in zip(lengths, counts, strict=True) if count)
    return in_blocks // sum(counts)


def _capacity(parts: Sequence[Blocks], counts: Sequence[int], everything: int) -> int:
    """Return how many blocks a sum's caches surely hold.

    A pool may fall wholly in any one part. If each fits its own cache, every block does.
    """
    short = [
        part.capacity
        for part, count in zip(parts, counts, strict=True)
        if count > max(part.capacity, 1)
    ]
    return min(short, default=everything)


def _tiled_sum(parts: Sequence[Blocks]) -> Blocks:
    """Describe a sum that has patches in it, without listing any."""
    tilings = [part.tiling or Tiling([[np.unique(part.edges)]]) for part in parts]
    counts = [
        tiling.count if part.nbytes else 0 for part, tiling in zip(parts, tilings, strict=True)
    ]
    if not any(counts):
        return Blocks.tiled([[np.array([0, sum(tiling.length for tiling in tilings)])]])
    size = _mean_block([tiling.length for tiling in tilings], counts)
    grids: list[Grid] = []
    for part, tiling in zip(parts, tilings, strict=True):
        if part.nbytes:
            grids += tiling.grids
        else:  # It is dealt out as cards, and what is left over is one more block.
            count = min(max(1, tiling.length // size), _MOST_DEALT)
            depth, rest = divmod(tiling.length, count)
            grids += [[np.array([0, depth]), np.arange(count + 1)], [np.array([0, rest])]]
    everything = sum(math.prod(len(edges) - 1 for edges in grid) for grid in grids)
    nbytes = sum(part.nbytes for part in parts)
    return Blocks.tiled(grids, _capacity(parts, counts, everything), nbytes)
