"""Between samples and batches, around a user's transforms.

In a batch, dicts and tuples are structure, and a tensor or a list has one item for each sample.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array

Transform = Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None
"""What a dataset takes as `transform`: a function, a list of them to apply in order, or None."""


def steps_of(transform: Transform) -> Sequence[Callable[[Any], Any]]:
    """Return the functions to apply, in order."""
    if transform is None:
        return ()
    return (transform,) if callable(transform) else transform


def identity_of(function: object) -> Hashable:
    """Return a key that is equal only for the same function.

    Each look at a method makes a new object.
    """
    if inspect.ismethod(function):
        return (id(function.__self__), id(function.__func__))
    return id(function)


class Stacked:
    """A batch that was read whole.

    Iterating it gives the samples, for a collate function that needs them.

    Args:
        has_lists: Its lists stay lists where it is merged with another, since their items may not
            stack.
    """

    __slots__ = ("_samples", "batch", "count", "has_lists")

    def __init__(
        self,
        batch: Any,
        count: int,
        samples: Callable[[], Iterable[Any]] | None = None,
        *,
        has_lists: bool = False,
    ) -> None:
        self.batch, self.count, self._samples, self.has_lists = batch, count, samples, has_lists

    def __iter__(self) -> Iterator[Any]:
        return iter(split(self.batch, self.count) if self._samples is None else self._samples())


def _like(original: tuple[Any, ...], items: Sequence[Any]) -> tuple[Any, ...]:
    return getattr(type(original), "_make", tuple)(items)


def stack(samples: Sequence[Any]) -> Any:
    """Make a batch of samples.

    Arrays of unequal shapes, and whatever is no number, stay in a list.
    """
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: stack([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        return _like(first, [stack(column) for column in zip(*samples, strict=True)])
    is_array = isinstance(first, torch.Tensor | np.ndarray)
    is_even = is_array and all(sample.shape == first.shape for sample in samples)
    if is_even or isinstance(first, Number):
        return default_collate(list(samples))
    return list(samples)


def split(batch: Any, count: int) -> list[Any]:
    """Make samples of a batch. A value that has no items goes into each of them."""
    if isinstance(batch, Mapping):
        columns = {key: split(value, count) for key, value in batch.items()}
        return [{key: column[k] for key, column in columns.items()} for k in range(count)]
    if isinstance(batch, tuple):
        parts = [split(value, count) for value in batch]
        return [_like(batch, [column[k] for column in parts]) for k in range(count)]
    if not (isinstance(batch, list) or getattr(batch, "ndim", False)):
        return [batch] * count
    if len(batch) != count:
        raise ValueError(
            f"batch_transform gave {len(batch)} items for {count} samples, so its result can't be "
            "split into samples. Keep the batch's size, and return several fields as a tuple or a "
            "dict."
        )
    return list(batch)


def form_of(batch: Any, count: int, *, lists: bool = False) -> Hashable | None:
    """Return a key that is equal for batches that `merge` can join, or None if it can't.

    Without `lists`, a batch has a form only if it is just what `default_collate` would make of its
    samples.
    """
    kind = type(batch)
    if kind is torch.Tensor:
        shape = batch.shape
        is_dense = batch.layout == torch.strided and not batch.requires_grad
        fits = is_dense and shape and shape[0] == count
        return (batch.dtype, shape[1:], batch.device) if fits else None
    if kind is dict or kind is tuple or (isinstance(batch, tuple) and hasattr(batch, "_fields")):
        names: Any = tuple(batch) if kind is dict else kind
        values = batch.values() if kind is dict else batch
        forms = [form_of(value, count, lists=lists) for value in values]
        return None if None in forms else (names, *forms)
    return list if lists and kind is list and len(batch) == count else None


def merge(batches: Sequence[Any], places: Sequence[Array]) -> Any:
    """Join batches of one form.

    `places` gives the row of the result that each of their rows becomes.
    """
    first, count = batches[0], sum(map(len, places))
    if isinstance(first, dict):
        return {key: merge([batch[key] for batch in batches], places) for key in first}
    if isinstance(first, tuple):
        return _like(first, [merge(column, places) for column in zip(*batches, strict=True)])
    if isinstance(first, list):
        items = [item for batch in batches for item in batch]
        return [items[k] for k in np.concatenate(places).argsort().tolist()]
    if first.is_cpu and first.dtype in fetch.NUMPY_DTYPES:
        out = fetch.empty((count, *first.shape[1:]), fetch.NUMPY_DTYPES[first.dtype])
        for batch, rows in zip(batches, places, strict=True):
            out[rows] = batch.numpy(force=True)
        return torch.from_numpy(out)
    order = torch.from_numpy(np.concatenate(places).argsort())
    order = order.to(first.device, non_blocking=first.is_cuda)
    return torch.cat(list(batches)).index_select(0, order)
