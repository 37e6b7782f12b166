"""Splitting a NumPy index into the places to read on each axis, and the rest to do in memory."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.compose.indices import checked_indices
from torchdata_ext.core.arrays import Array

Pick = range | Array
"""The places wanted on one axis, in rising order and each once."""

Picks = tuple[Pick, ...]

_ALL = slice(None)
_NOTHING = np.dtype([])  # An array of this type has a shape and takes no memory.


class Cut(NamedTuple):
    """A cut is an index in two stages: read all combinations of `picks`, then apply `rest`."""

    picks: Picks
    rest: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return np.empty(lengths_of(self.picks), _NOTHING)[self.rest].shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def leading(self, axes: int) -> "Cut":
        """Return what this cut does to so many of the first axes."""
        spanned = len(self.picks) - sum(map(axes_in, self.rest))
        steps: list[Any] = []
        for step in self.rest:
            steps += [_ALL] * spanned if step is Ellipsis else [step]
        count = 0
        while sum(map(axes_in, steps[:count])) < axes:
            count += 1
        return Cut(self.picks[:axes], tuple(steps[:count]))

    @property
    def only_reshapes(self) -> bool:
        """Whether `rest` leaves every value where it is."""
        for step in self.rest:
            if not (step is None or step is Ellipsis or step is _ALL or type(step) is int):
                return False
        return True

    def axes(self) -> tuple[int, tuple[int | None, ...]]:
        """Return where a leading axis would end up, and the original of each other axis.

        The latter is None unless a rising slice made the axis. NumPy may move axes, so we watch
        what it does.
        """
        # Each axis is told by its size: 2 for the leading one, and 3 + its number for a slice's.
        sizes, steps = [2], list[Any]([_ALL])
        for step in self.rest:
            if step is Ellipsis:
                spanned = len(self.picks) - sum(map(axes_in, self.rest))
                sizes += range(len(sizes) + 2, len(sizes) + 2 + spanned)
            elif axes_in(step):
                sizes.append(len(sizes) + 2 if step is _ALL else 1)
            if isinstance(step, np.ndarray):
                if step.dtype == bool:
                    step = np.ones((), bool)
                else:
                    step = np.zeros((1,) * step.ndim, np.intp)
            steps.append(step)
        found = np.empty(sizes, _NOTHING)[tuple(steps)].shape
        return found.index(2), tuple(size - 3 if size > 2 else None for size in found if size != 2)

    def finish_each(self, picked: Array, lead: int) -> Array:
        """Apply `rest` to each item of `picked`. `lead` is the first result of `axes`."""
        found = picked[(_ALL, *self.rest)]
        return np.moveaxis(found, lead, 0) if lead else found


def cut_of(index: Any, shape: Sequence[int]) -> Cut:
    """Return the cut that does to an array of this shape what the index does.

    A wrong one raises as in NumPy.
    """
    steps = [_normal(step) for step in (index if isinstance(index, tuple) else (index,))]
    left = len(shape) - sum(map(axes_in, steps))
    if left < 0:
        raise IndexError(f"Too many indices for the shape {tuple(shape)}.")
    if sum(step is Ellipsis for step in steps) > 1:
        raise IndexError("An index can have only one ellipsis.")
    picks: list[Pick] = []
    rest: list[Any] = []
    for step in steps:
        spanned = left if step is Ellipsis else axes_in(step)
        sizes = tuple(shape[len(picks) : len(picks) + spanned])
        if step is Ellipsis or not sizes:
            picks += map(range, sizes)
            rest.append(step)
            continue
        is_mask = isinstance(step, np.ndarray) and step.dtype == bool
        if is_mask and step.shape != sizes:
            raise IndexError(f"A mask of shape {step.shape} doesn't fit the shape {tuple(shape)}.")
        for one, size in zip(np.nonzero(step) if is_mask else [step], sizes, strict=True):
            pick, after = _split(one, size)
            picks.append(pick)
            rest.append(after)
    rest += [_ALL] * (len(shape) - len(picks))
    return Cut((*picks, *map(range, shape[len(picks) :])), tuple(rest))


def _normal(step: Any) -> Any:
    """Return a step of an index as None, an ellipsis, a slice, an integer or an array."""
    if step is None or step is Ellipsis or isinstance(step, slice) or type(step) is int:
        return step
    array = np.asarray(step, np.intp if isinstance(step, list) and not step else None)
    if array.dtype.kind not in "biu":
        raise IndexError(
            f"An index is made of integers, slices, masks, None and an ellipsis, not {step!r}."
        )
    if array.ndim == 0 and array.dtype != bool:
        return operator.index(array)
    return array


def _split(step: Any, size: int) -> tuple[Pick, Any]:
    """Return the places that a step needs on its axis, and the step to take among them."""
    if isinstance(step, slice):
        places = range(size)[step]
        if places.step > 0:
            return places, _ALL
        return places[::-1], slice(None, None, -1)
    if type(step) is int:
        if not -size <= step < size:
            raise IndexError(f"Index {step} is out of range for an axis of {size}.")
        return range(step % size, step % size + 1), 0
    if step.size and not -size <= step.min() <= step.max() < size:
        bad = step.max() if step.max() >= size else step.min()
        raise IndexError(f"Index {bad} is out of range for {size} items.")
    unique, inverse = np.unique(checked_indices(step, size), return_inverse=True)
    return unique, inverse.reshape(step.shape)


def axes_in(step: Any) -> int:
    """Return how many axes a step of an index is for."""
    if step is None or step is Ellipsis:
        return 0
    if isinstance(step, np.ndarray) and step.dtype == bool:
        return step.ndim
    return 1


def lengths_of(picks: Sequence[Pick]) -> tuple[int, ...]:
    """Return the shape of what these picks give."""
    return tuple(map(len, picks))


def as_places(pick: Pick) -> Array:
    """Return a pick as an array."""
    if isinstance(pick, range):
        return np.arange(pick.start, pick.stop, pick.step)
    return pick


def narrowed(pick: Pick, inner: Pick) -> Pick:
    """Return the places of `pick` that stand at the positions `inner`."""
    if not isinstance(pick, range):
        return pick[as_places(inner)]
    if not isinstance(inner, range):
        return pick.start + inner * pick.step
    first = pick.start + inner.start * pick.step
    step = inner.step * pick.step
    return range(first, first + len(inner) * step, step)


def taken(array: Array, picks: Sequence[Pick | None], first_axis: int = 1) -> Array:
    """Return every combination of `picks`, which are for the axes from `first_axis` on.

    None keeps a whole axis.
    """
    for axis, pick in enumerate(picks, first_axis):
        if pick is not None and len(pick) != array.shape[axis]:
            array = array.take(as_places(pick), axis)
    return array
