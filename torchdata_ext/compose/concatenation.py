"""Checking that our datasets inside torch's wrappers mean the same by the same number and place."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import StackDataset

from torchdata_ext.compat import torch_private
from torchdata_ext.compose.agreement import Meanings, joined_meanings, other_codes, renumbered_keys
from torchdata_ext.compose.batch_dataset import BatchDataset
from torchdata_ext.compose.nesting import Wrapper, holds_ours, named_parts, parts_of


def meanings_of(dataset: Any) -> Meanings:
    """Return what the keys of our datasets in this one stand for.

    It is a `DataError` if they disagree.
    """
    if isinstance(dataset, BatchDataset | Wrapper):
        return dataset._meanings
    return _agreed_meanings([dataset]) if holds_ours(dataset) else {}


def check_concatenation(dataset: BatchDataset | Wrapper) -> None:
    """If torch's `ConcatDataset` is being made of this and others, raise unless they agree.

    Only `__len__` itself may call this.

    That is the only moment at which they can be compared, since torch then asks each for one
    sample at a time.
    """
    parts = torch_private.concatenated_parts() or ()
    ours = (part for part in parts if isinstance(part, BatchDataset | Wrapper) and part._meanings)
    if next(ours, None) is dataset:  # One part checks for all.
        _agreed_meanings(parts)


def _agreed_meanings(parts: Sequence[Any]) -> Meanings:
    found = _each_meanings(parts)
    agreed: Meanings = {}
    for own in found:
        agreed = joined_meanings(agreed, own)
    for own in found:
        keys = renumbered_keys(own, agreed)
        if keys:
            reason = "torch's ConcatDataset doesn't renumber them as `a + b` does"
            raise other_codes(own[keys[0]].name, reason)
    return agreed


def _each_meanings(parts: Sequence[Any]) -> list[Meanings]:
    """Return the meanings of each of our datasets.

    A key inside a stack begins with its member's name.
    """
    found: list[Meanings] = []
    waiting: list[tuple[tuple[Any, ...], Any]] = [((), part) for part in reversed(parts)]
    while waiting:
        path, dataset = waiting.pop()
        if isinstance(dataset, StackDataset):
            waiting += [((*path, name), member) for name, member in named_parts(dataset)]
        elif not isinstance(dataset, BatchDataset | Wrapper):
            waiting += [(path, part) for part in reversed(parts_of(dataset))]
        elif path:
            found.append({(*path, key): meaning for key, meaning in dataset._meanings.items()})
        else:
            found.append(dataset._meanings)
    return found
