"""Numbering patches by arithmetic alone, so that any number of them takes no memory."""

from collections.abc import Sequence

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.samples.dense import DenseField
from torchdata_ext.hdf5.samples.fields import Field
from torchdata_ext.hdf5.samples.selection import Selection, Steps


class Patches:
    """Patches are numbered in C order: each selected row has one for every combination of steps on the later axes."""

    def __init__(self, rows: Selection, steps: list[Steps]) -> None:
        self.rows, self.steps = rows, steps
        self._totals = [axis.totals for axis in steps]
        self.per_row = np.prod(self._totals, axis=0)
        """How many patches begin in one row of each source."""
        sizes = rows.counts * self.per_row[rows.sources]
        self._ends, self.length = np.cumsum(sizes), int(sizes.sum())
        self._starts = self._ends - sizes
        self._alike = [_if_regular(axis) for axis in steps]

    def locate(self, indices: Array) -> tuple[Array, Array, Array]:
        """Return each patch's source, its first row, and where it begins on the later axes."""
        runs = self._ends.searchsorted(indices, "right")
        sources, rest = self.rows.sources[runs], indices - self._starts[runs]
        corners = np.empty((len(indices), len(self.steps)), np.int64)
        for axis in reversed(range(len(self.steps))):
            steps, count = self.steps[axis], self._alike[axis]
            rest, numbers = np.divmod(rest, count or self._totals[axis][sources])
            corners[:, axis] = numbers * steps.stride + steps.first if count else steps.at(sources, numbers)
        return sources, self.rows.firsts[runs] + rest * self.rows.stride, corners


def _if_regular(steps: Steps) -> int:
    """Return the number of steps if every source has as many, all evenly spaced, and otherwise 0."""
    return int(steps.counts[0]) if (steps.flush < 0).all() and (steps.counts == steps.counts[0]).all() else 0


def later_steps(fields: Sequence[Field], strides: Sequence[int], cover: bool, continuous: bool) -> list[Steps]:
    """Return the steps on each axis after the first, along which the columns that have it must be equally long."""
    patched = [(field, field.extents()) for field in fields if isinstance(field, DenseField) and field.patch]
    steps = []
    for axis, stride in enumerate(strides):
        having = [(field, extents[:, axis]) for field, extents in patched if axis < len(field.patch)]
        main, sizes = having[0]
        used = np.flatnonzero(main.parts.rows)
        for field, own in having[1:]:
            if len(unlike := used[own[used] != sizes[used]]):
                source = unlike[0]
                raise DataError(
                    f"Patches run over axis {axis + 1}, where {main.parts.where(source)} has {sizes[source]:,} values "
                    f"but {field.parts.where(source)} has {own[source]:,}. If they differ on purpose, give one a "
                    "shorter window of its own, such as Column(window=1)."
                )
        if continuous and len(unlike := used[sizes[used] != sizes[used[:1]]]):
            raise DataError(
                f"{main.parts.where(used[0])} and {main.parts.where(unlike[0])} differ in size on axis {axis + 1}, so "
                "patches can't be continuous across them."
            )
        fitting = [field.patch[axis] for field, _ in having if field.pad is None]
        padded = [field.patch[axis] for field, _ in having if field.pad is not None]
        steps.append(Steps.of(sizes, fitting, padded, stride, cover))
    return steps
