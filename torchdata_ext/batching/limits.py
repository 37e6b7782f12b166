"""What a batch may hold: checks on lengths and budgets, and each bucket's batch size."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from torchdata_ext.batching.planner import PlanIdentity
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import short_repr


def checked_lengths(lengths: Any) -> Array:
    """Return the lengths as an array of shape [N] or [N, 2]."""
    array = np.asarray(lengths)
    if array.shape[1:] not in ((), (2,)) or not array.ndim or array.dtype.kind not in "iuf":
        hint = ""
        if array.ndim == 2:
            hint = " For two lengths, use np.stack([seconds, tokens], axis=1)."
        raise ValueError(
            f"lengths must be one number for each sample, such as dataset.durations, or two.{hint}"
        )
    index = _first_bad(array)
    if index is not None:
        raise ValueError(
            f"lengths[{index}] is {array[index]}. Correct that length, or leave the sample out."
        )
    return array


def check_count(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) > 0):
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")


def columns(array: Array) -> Array:
    """Return a view of one or two numbers for each sample, with a row for each kind of number."""
    return array.T if array.ndim == 2 else array[None]


def _first_bad(array: Array) -> int | None:
    """Return the first sample that has a negative or non-finite number, or None."""
    if not len(array) or (array.min() >= 0 and np.isfinite(array.max())):
        return None
    return int(np.argwhere(~((array >= 0) & np.isfinite(array)))[0, 0])


class BatchLimits:
    """These are the limits on a batch of the given lengths.

    The sampler doesn't keep them, as `cost` may not pickle.
    """

    def __init__(
        self,
        lengths: Array,
        batch_size: int | None,
        max_batch_length: Any,
        cost: Callable[[Any], Any] | None,
    ) -> None:
        check_count("batch_size", batch_size)
        self.batch_size = None if batch_size is None else int(batch_size)
        self._cost = cost
        self.has_cost = cost is not None
        self._has_two_lengths = lengths.ndim == 2
        self._budgets = _checked_budgets(max_batch_length, lengths.ndim)
        self.budget = self._budgets[0]
        """What bounds the first length."""
        self.has_budget = any(self._budgets)
        if not self.has_budget:
            if batch_size is None:
                raise ValueError("Give batch_size, max_batch_length or both.")
            if cost is not None:
                raise ValueError("cost counts against max_batch_length, so give that too.")
        if cost is not None and not callable(cost):
            raise TypeError(
                f"cost must be a function of an array of lengths, not {short_repr(cost)}."
            )
        self.costs = self.cost_of(lengths)
        """What each sample takes of the budget, or of each of two."""
        if len(self._budgets) > self.costs.ndim:
            raise ValueError(
                "cost gives one number for each sample, so max_batch_length must be one number too."
            )
        self._check_each_fits(lengths, max_batch_length)

    def _check_each_fits(self, lengths: Array, max_batch_length: Any) -> None:
        """Refuse a sample that is over a budget all by itself."""
        for costs, budget in zip(columns(self.costs), self._budgets, strict=False):
            if budget is None or not len(costs) or float(costs.max()) <= budget:
                continue
            index = np.flatnonzero(costs.astype(np.float64) > budget)[0]
            costing = f", which costs {self.costs[index]}" if self.has_cost else ""
            which = "that" if len(self._budgets) == 1 else f"{budget:g}"
            raise ValueError(
                f"lengths[{index}] is {lengths[index]}{costing}, over "
                f"max_batch_length={max_batch_length}. Raise {which} to at least {costs.max()}, "
                "or leave long samples out (for speech, with max_duration)."
            )

    def cost_of(self, lengths: Array) -> Array:
        """Return what samples of these lengths take of the budget."""
        if self._cost is None:
            return lengths
        # The function gets a copy, which it may change, in a type in which a square doesn't
        # overflow.
        costs = np.asarray(self._cost(lengths.astype(np.float64)), np.float64)
        if costs.shape not in (lengths.shape, lengths.shape[:1]):
            raise ValueError(
                f"cost must give a number for each sample, but made {costs.shape} of "
                f"{lengths.shape}."
            )
        index = _first_bad(costs)
        if index is not None:
            raise ValueError(
                f"cost gives {costs[index]} for the length {lengths[index]}. It must be 0 or more."
            )
        return costs

    def identity(self) -> PlanIdentity:
        found: PlanIdentity = {"batch_size": self.batch_size, "max_batch_length": self.budget}
        if self._has_two_lengths:
            found["two lengths"] = True
            found["the second max_batch_length"] = [*self._budgets, None][1]
        if self.has_cost:
            found["cost"] = True
        return found

    def batches(self, passes: Array | None) -> float:
        """Return how many batches the samples would fill unpadded, if each came `passes` times."""
        samples = len(self.costs) if passes is None else passes.sum()
        needs = [samples / (self.batch_size or math.inf)]
        for costs, budget in zip(columns(self.costs), self._budgets, strict=False):
            if passes is None:
                total = costs.sum(dtype=np.float64)
            else:
                total = np.einsum("i,i", costs, passes)
            needs.append(total / (budget or math.inf))
        return float(max(needs))

    def batch_sizes(self, edges: Array, members: Array, bounds: Array, samples: int) -> list[int]:
        """Return the most samples in a batch of each bucket, for an epoch of so many `samples`."""
        costs = self.cost_of(edges)
        if self._cost is not None and len(members):
            # The budget must hold even if a shorter sample costs more than its bucket's edge.
            used = np.flatnonzero(np.diff(bounds))
            dearest = np.maximum.reduceat(self.costs[members], bounds[used])
            costs[used] = np.maximum(costs[used], dearest)
            if edges.ndim == 1:
                costs = np.maximum.accumulate(costs)
        sizes = [self.batch_size or max(samples, 1)] * len(edges)
        for column, budget in zip(columns(costs).tolist(), self._budgets, strict=False):
            for bucket, cost in enumerate(column):
                if budget is not None and sizes[bucket] * cost > budget:
                    # A corner of two edges may be over the budget, though each sample in it fits.
                    sizes[bucket] = max(int(budget // cost), 1)
        return sizes


def _checked_budgets(given: Any, lengths_each: int) -> list[float | None]:
    """Return `max_batch_length` as one budget or two, where None is no limit."""
    is_pair = isinstance(given, Sequence) or np.ndim(given) > 0
    budgets = list(given) if is_pair else [given]
    if is_pair and (len(budgets) != 2 or lengths_each != 2):
        raise ValueError(
            "max_batch_length must be one number, or a pair for lengths of shape [N, 2], not "
            f"{given!r}."
        )
    if not all(budget is None or 0 < budget < np.inf for budget in budgets):
        raise ValueError(f"max_batch_length must be a positive number, not {given!r}.")
    return [None if budget is None else float(budget) for budget in budgets]
