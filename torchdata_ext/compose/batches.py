"""The batch reader: how loaders and samplers use our datasets, alone or inside torch's wrappers.

A reader holds nothing but its dataset, and looks at a wrapper's `indices` and `datasets` for every batch, as torch
does. So it can be kept for as long as the dataset is, and stays right if a user changes those in place.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

from torchdata_ext.compat import torch_private
from torchdata_ext.compose.agreement import Meanings, joined_meanings, other_codes, renumbered_keys
from torchdata_ext.compose.batch_dataset import (
    NO_SAMPLE,
    BatchDataset,
    OnSample,
    OuterSum,
    Pending,
    Read,
    for_collate,
    forwarding_wrapper,
    has_own_getitems,
    ignore_position,
    overrides,
    read_alone,
    takes_pending,
)
from torchdata_ext.compose.blocks import Blocks, end_to_end
from torchdata_ext.compose.indices import as_array, by_part, checked_indices, flat
from torchdata_ext.compose.shares import BatchMerger, LeafIndices
from torchdata_ext.core.arrays import Array

__all__ = [
    "NO_SAMPLE",
    "BatchDataset",
    "BatchReader",
    "OnSample",
    "Pending",
    "Wrapper",
    "blocks_of",
    "check_concatenation",
    "meanings_of",
    "prepare_for_workers",
    "reader_for",
]

_WRAPPERS = (Subset, ConcatDataset, StackDataset)
_FEW = 8  # Parts that are quicker to compare, for each batch, than to share the batch among.


class BatchReader(Protocol):
    """A reader fills a whole batch at once, and notes each source that it reads through `compose.fetch.mark`."""

    def read_batch(self, indices: Any, collate_fn: object, on_sample: OnSample) -> Any:
        """Return the samples in a form that `collate_fn` understands, which is a plain list if that is None."""

    def blocks(self) -> Blocks:
        """Return which samples are stored together."""


class Wrapper:
    """A class that derives directly from this and from `Subset` or `ConcatDataset` picks samples just as that does."""

    @property
    def _meanings(self) -> Meanings:
        raise NotImplementedError

    def __getitems__(self, indices: Sequence[int]) -> Any:
        if (wrapper := forwarding_wrapper(self)) is not None:
            return [wrapper[index] for index in indices]
        if (reader := reader_for(self)) is None:
            return [self[index] for index in indices]  # type: ignore[index]
        return reader.read_batch(indices, torch_private.calling_collate_fn(), ignore_position)


def reader_for(dataset: Any) -> BatchReader | None:
    """Return the dataset's batch reader, or None if it has none or if using it would bypass a user's code."""
    reader = _reader(dataset)
    return None if type(reader) is _OneByOne else reader


def blocks_of(dataset: Any) -> Blocks | None:
    """Return which samples are stored together, or None if none of our datasets is in this one.

    Blocks only guide a sampler, so users' subclasses are taken to keep the order of the class that they derive from.
    """
    return _reader(dataset).blocks() if _holds_ours(dataset) else None


def prepare_for_workers(dataset: Any) -> None:
    """Tell our datasets in this one that they are about to be copied into new workers."""
    waiting: list[tuple[Any, OuterSum | None]] = [(dataset, None)]
    while waiting:
        dataset, whole = waiting.pop()
        if not _holds_ours(dataset):
            continue
        reader = _reader(dataset)
        if type(reader) is _OneByOne:
            whole = None  # A user's code reads this, sample by sample.
        elif whole is None and isinstance(reader, _Sum):
            whole = reader.whole()
        if isinstance(dataset, BatchDataset):
            dataset._before_workers(whole)
        waiting += [(inner, whole) for inner in reversed(list(_inside(dataset)))]


def meanings_of(dataset: Any) -> Meanings:
    """Return what the keys of our datasets in this one stand for, or raise `DataError` if they disagree."""
    if isinstance(dataset, BatchDataset | Wrapper):
        return dataset._meanings
    return _agreed_meanings([dataset]) if _holds_ours(dataset) else {}


def check_concatenation(dataset: BatchDataset | Wrapper) -> None:
    """From `__len__`: if torch's `ConcatDataset` is being made of this and others, raise unless they agree.

    That is the only moment at which they can be compared, since torch then asks each for one sample at a time.
    """
    parts = torch_private.concatenated_parts() or ()
    ours = (part for part in parts if isinstance(part, BatchDataset | Wrapper) and part._meanings)
    if next(ours, None) is dataset:  # One part checks for all.
        _agreed_meanings(parts)


def _agreed_meanings(parts: Sequence[Any]) -> Meanings:
    found: list[Meanings] = []
    waiting: list[tuple[tuple[Any, ...], Any]] = [((), part) for part in reversed(parts)]
    while waiting:
        path, dataset = waiting.pop()
        if isinstance(dataset, BatchDataset | Wrapper):
            found.append({(*path, key) if path else key: meaning for key, meaning in dataset._meanings.items()})
        elif isinstance(dataset, StackDataset):
            members = getattr(dataset, "datasets", ())
            named = members.items() if isinstance(members, dict) else enumerate(members)
            waiting += [((*path, name), member) for name, member in named]
        else:
            waiting += [(path, inner) for inner in reversed(list(_inside(dataset)))]
    whole: Meanings = {}
    for own in found:
        whole = joined_meanings(whole, own)
    for own in found:
        if keys := renumbered_keys(own, whole):
            raise other_codes(own[keys[0]].name, "torch's ConcatDataset doesn't renumber them as `a + b` does")
    return whole


def _inside(dataset: Any) -> Iterable[Any]:
    # A user's subclass may not have called torch's constructor.
    if isinstance(dataset, Subset):
        return [getattr(dataset, "dataset", None)]
    inner = (getattr(dataset, "datasets", None) or ()) if isinstance(dataset, _WRAPPERS) else ()
    return inner.values() if isinstance(inner, dict) else inner


def _ours_in(dataset: Any) -> Iterator[BatchDataset]:
    waiting = [dataset]
    while waiting:
        if isinstance(dataset := waiting.pop(), BatchDataset):
            yield dataset
        else:
            waiting += reversed(list(_inside(dataset)))


def _holds_ours(dataset: Any) -> bool:
    waiting = [dataset]  # Not recursion, since torch's `a + b + ...` nests as deep as it has parts.
    while waiting:
        if isinstance(dataset := waiting.pop(), BatchDataset | Wrapper):
            return True
        inner = _inside(dataset)
        kinds = set(map(type, inner))  # By type first, since a sum may have thousands of other people's datasets.
        if any(issubclass(kind, BatchDataset) for kind in kinds):
            return True
        if any(issubclass(kind, _WRAPPERS) for kind in kinds):
            waiting += inner
    return False


def _reader(dataset: Any) -> "_OneByOne":
    if isinstance(dataset, BatchDataset):
        return _OneByOne(dataset) if overrides(dataset, "__getitem__", "__getitems__") else _Ours(dataset)
    kind = type(dataset)
    if Wrapper in kind.__bases__:
        return _Subset(dataset) if isinstance(dataset, Subset) else _Sum(dataset)
    for base, reader in _READERS:
        if (
            isinstance(dataset, base)
            and kind.__getitem__ is base.__getitem__
            and getattr(kind, "__getitems__", None) is getattr(base, "__getitems__", None)
            and (base is not Subset or _is_flat(getattr(dataset, "indices", None)))
            and _holds_ours(dataset)
        ):
            return reader(dataset)
    return _OneByOne(dataset)


def _is_flat(indices: Any) -> bool:
    if isinstance(indices, np.ndarray | torch.Tensor):
        return indices.ndim == 1
    return type(indices) in (list, tuple, range) and not (indices and isinstance(indices[0], list | tuple | slice))


class _OneByOne:
    """This reads any dataset just as torch would, and is the base of the readers that know a quicker way."""

    __slots__ = ("dataset",)

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def shares(self, positions: Array, indices: Array, whole: OuterSum | None) -> list[LeafIndices]:
        """Follow the indices, which are for those positions in the batch, down to the datasets that hold them."""
        return [LeafIndices(self.dataset, positions, indices, whole)]

    def read_batch(self, indices: Any, collate_fn: object, on_sample: OnSample) -> Any:
        indices = flat(as_array(indices))
        if not (count := len(indices)):
            return []
        assembly = BatchMerger(count, collate_fn if takes_pending(collate_fn) else None, on_sample)
        samples = for_collate(assembly.read(self.shares(np.arange(count), indices, None))[1], collate_fn)
        if type(samples) is list:
            assembly.blame_nobody()
        return samples

    def _as_its_base(self) -> "_OneByOne | None":
        readers = ((BatchDataset, _Ours), *_READERS) if _holds_ours(self.dataset) else ()
        return next((reader(self.dataset) for base, reader in readers if isinstance(self.dataset, base)), None)

    def blocks(self) -> Blocks:
        base, length = self._as_its_base(), len(self.dataset)
        return Blocks.none(length) if base is None else base.blocks().fitted(length)


class _Ours(_OneByOne):
    """This reads one of our datasets through its hooks."""

    __slots__ = ()

    def shares(self, positions: Array, indices: Array, whole: OuterSum | None) -> list[LeafIndices]:
        return [LeafIndices(self.dataset, positions, indices, whole, None, True)]

    def read_batch(self, indices: Any, collate_fn: object, on_sample: OnSample) -> Any:
        return read_alone(self.dataset, indices, collate_fn, on_sample)

    def blocks(self) -> Blocks:
        return self.dataset._storage_blocks().fitted(len(self.dataset))


class _Subset(_OneByOne):
    """This reads a `Subset`, by looking up its indices."""

    __slots__ = ()

    def _looked_up(self, indices: Any) -> Array:
        chosen = self.dataset.indices
        if type(chosen) in (list, tuple):
            return as_array([chosen[k] for k in (indices.tolist() if type(indices) is np.ndarray else indices)])
        if type(chosen) is range:
            return chosen.start + chosen.step * checked_indices(indices, len(chosen))
        if type(indices) is not np.ndarray or indices.dtype != np.int64:  # NumPy checks those itself.
            indices = checked_indices(indices, len(chosen))
        return (chosen.numpy(force=True) if isinstance(chosen, torch.Tensor) else chosen)[indices]

    def shares(self, positions: Array, indices: Array, whole: OuterSum | None) -> list[LeafIndices]:
        return _reader(self.dataset.dataset).shares(positions, self._looked_up(indices), whole)

    def read_batch(self, indices: Any, collate_fn: object, on_sample: OnSample) -> Any:
        inner, indices = _reader(self.dataset.dataset), self._looked_up(indices)
        if type(inner) is _OneByOne and has_own_getitems(inner.dataset):
            on_sample(0 if len(indices) == 1 else NO_SAMPLE)
            return inner.dataset.__getitems__(indices.tolist())  # It may return anything, such as a whole batch.
        return inner.read_batch(indices, collate_fn, on_sample)

    def _all(self) -> Array:
        return np.asarray(self.dataset.indices, np.int64) % max(len(self.dataset.dataset), 1)

    def blocks(self) -> Blocks:
        return _reader(self.dataset.dataset).blocks().taken(self._all())


class _Sum(_OneByOne):
    """This reads a `ConcatDataset`, by sharing the batch among its parts."""

    __slots__ = ()

    def _checked(self, indices: Any) -> Array:
        try:
            return checked_indices(indices, len(self.dataset))
        except IndexError as error:
            if min(indices) < -len(self.dataset):
                raise ValueError(*error.args) from None  # As torch's does.
            raise

    def whole(self) -> OuterSum:
        attributes = vars(self.dataset)
        if "_torchdata_ext" not in attributes:
            meanings_of(self.dataset)  # Torch's own wrappers around the parts hid them when this was made.
        return OuterSum(functools.partial(_ours_in, self.dataset), attributes.setdefault("_torchdata_ext", {}))

    def shares(self, positions: Array, indices: Array, whole: OuterSum | None) -> list[LeafIndices]:
        dataset, whole = self.dataset, whole or self.whole()
        shares, is_all = [], positions.item(-1) == len(positions) - 1
        for part, chosen, rows in by_part(self._checked(indices), dataset.cumulative_sizes):
            shares += _reader(dataset.datasets[part]).shares(chosen if is_all else positions[chosen], rows, whole)
        return shares

    def read_batch(self, indices: Any, collate_fn: object, on_sample: OnSample) -> Any:
        if (joined := self._as_one()) is None:
            return super().read_batch(indices, collate_fn, on_sample)
        first, read = joined
        return read_alone(first, self._checked(indices), collate_fn, on_sample, read)

    def _as_one(self) -> tuple[BatchDataset, Read] | None:
        """Return a part, and one call that takes the sum's own indices, if there is one. That saves sharing out."""
        parts, ends = self.dataset.datasets, self.dataset.cumulative_sizes
        if len(parts) > _FEW:
            return None
        for part in parts:
            if not isinstance(part, BatchDataset) or type(_reader(part)) is not _Ours:
                return None
        first, key = parts[0], parts[0]._join_key()
        if key is None or any(part._join_key() != key for part in parts[1:]):
            return None
        read, spans = first._joined(parts, self.whole())
        return (first, read) if spans == list(map(range, [0, *ends], ends)) else None

    def blocks(self) -> Blocks:
        return end_to_end([_reader(part).blocks() for part in self.dataset.datasets]).fitted(len(self.dataset))


class _Stack(_OneByOne):
    """This reads a `StackDataset`, by asking each member for the same samples."""

    __slots__ = ()

    def shares(self, positions: Array, indices: Array, whole: OuterSum | None) -> list[LeafIndices]:
        inner = self.dataset.datasets
        named = inner.items() if isinstance(inner, dict) else enumerate(inner)
        members = {name: _reader(member).shares(positions, indices, whole) for name, member in named}
        return [LeafIndices(self.dataset, positions, indices, whole, members)]

    def blocks(self) -> Blocks:
        members = (_reader(member).blocks() for member in _inside(self.dataset))
        return max(members, key=lambda blocks: blocks.nbytes).fitted(len(self.dataset))


_READERS: tuple[tuple[Any, type[_OneByOne]], ...] = ((Subset, _Subset), (ConcatDataset, _Sum), (StackDataset, _Stack))
