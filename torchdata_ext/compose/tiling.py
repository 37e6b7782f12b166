"""Grouping samples into tiles by arithmetic alone, for patches that are too many to list."""

from collections.abc import Sequence

import numpy as np

from torchdata_ext.core.arrays import Array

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
        every = [
            edges for grid in self.grids for edges in (*grid, *[_NO_AXIS] * (axes - len(grid)))
        ]
        sizes = np.array(list(map(len, every)), np.int64)
        self.edges = np.concatenate([np.zeros(0, np.int64), *every])
        """The edges on every axis of every grid, end to end."""
        # These have a row for each grid and a column for each axis.
        self._firsts, self._counts = (
            (np.cumsum(sizes) - sizes).reshape(-1, axes),
            sizes.reshape(-1, axes) - 1,
        )
        self._lengths = self.edges[self._firsts + self._counts]
        self._samples_before = np.append(0, np.cumsum(self._lengths.prod(axis=1)))
        self._tiles_before = np.append(0, np.cumsum(self._counts.prod(axis=1)))
        self.length, self.count = int(self._samples_before[-1]), int(self._tiles_before[-1])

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
        rest, found, step = (
            samples - self._samples_before[grids],
            self._tiles_before[grids],
            np.ones_like(samples),
        )
        # Each axis's edges are shifted past those before them, so that one search serves all grids.
        shifts = np.cumsum(self._lengths + 1).reshape(self._lengths.shape) - self._lengths - 1
        rising = self.edges + np.repeat(shifts.ravel(), self._counts.ravel() + 1)
        for axis in reversed(range(self._counts.shape[1])):
            rest, places = np.divmod(rest, self._lengths[grids, axis])
            numbers = (
                rising.searchsorted(places + shifts[grids, axis], "right")
                - 1
                - self._firsts[grids, axis]
            )
            found, step = found + numbers * step, step * self._counts[grids, axis]
        return found
