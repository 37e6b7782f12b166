"""Numbering the groups of a mix, from a label for each sample or from the parts of a sum of
datasets.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from torchdata_ext.core.arrays import Array

_SLOT_BITS = 20
_PIECE = 1 << 16  # Labels at a time, to stay in the processor's cache.


def parts_of(dataset: Any) -> tuple[list[Any], Array]:
    """Return the numbers of a sum's parts, and each sample's.

    A subset of a sum keeps the sum's numbers.
    """
    if isinstance(dataset, Subset):
        labels, codes = parts_of(dataset.dataset)
        return labels, codes[np.asarray(dataset.indices, np.intp)]
    if not isinstance(dataset, ConcatDataset):
        raise TypeError(
            f"groups must be a label for each sample or a sum of datasets, such as a + b, not one "
            f"{type(dataset).__name__}. For labels that it holds, pass its column(name)."
        )
    # a + b + c is a sum inside a sum, and has three parts.
    sizes: list[int] = []
    waiting = [dataset]
    while waiting:
        if isinstance(part := waiting.pop(), ConcatDataset):
            waiting += reversed(part.datasets)  # type: ignore[arg-type]
        else:
            sizes.append(len(part))
    numbers = np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes)))
    return numbers.tolist(), np.repeat(numbers, sizes)


def labels_of(groups: Any) -> tuple[list[Any], Array]:
    """Return the distinct labels, sorted, and each sample's place among them."""
    if isinstance(groups, list | tuple):
        labels, codes = _numbered(groups)
    else:
        array = groups.numpy(force=True) if isinstance(groups, torch.Tensor) else np.asarray(groups)
        array = array[:, 0] if array.shape[1:] == (1,) else array
        if array.ndim != 1:
            what = (
                f"an array of shape {array.shape}" if array.ndim else f"a {type(groups).__name__}"
            )
            raise ValueError(
                f"groups must be one label for each sample, or a sum of datasets, not {what}."
            )
        if array.dtype.kind in "biufSU":
            few, slots, places = _by_value(array) or _by_hash(array)
            labels, codes = _numbered(few.tolist())
            table = np.zeros(slots.max(initial=0) + 1, codes.dtype)
            table[slots] = codes
            codes = table[places]
        else:
            labels, codes = _numbered(array.tolist())
    # pandas' NA is neither equal nor unequal to itself.
    if missing := [
        code for code, label in enumerate(labels) if label is None or (label == label) is not True
    ]:
        index = np.isin(codes, missing).argmax()
        raise ValueError(f"groups[{index}] is {labels[codes[index]]}. Give every sample a label.")
    return labels, codes


def _by_value(array: Array) -> tuple[Array, Array, Array] | None:
    """Return what `_by_hash` does, if the labels are small whole numbers, each of which can be its
    own slot.
    """
    if (
        array.dtype.kind not in "iu"
        or not len(array)
        or not 0 <= array.min() <= array.max() < 1 << _SLOT_BITS
    ):
        return None
    used = np.zeros(1 << _SLOT_BITS, bool)
    used[array] = True
    return np.flatnonzero(used), np.flatnonzero(used), array


def _by_hash(array: Array) -> tuple[Array, Array, Array]:
    """Put the labels in a table.

    Return those that it holds, their slots, and the slot of each of the array's.

    This is a hash table without probing: a label whose slot is taken by another gets a new one at
    the end. On millions of strings it is many times as fast as a dict or `np.unique`.
    """
    array, word = np.ascontiguousarray(array), np.dtype(f"u{math.gcd(array.itemsize, 8)}")
    factors = (
        np.random.RandomState(0).randint(
            1 << 64, size=array.itemsize // word.itemsize, dtype=np.uint64
        )
        | 1
    )
    owners, places = np.full(1 << _SLOT_BITS, -1), np.empty(len(array), np.int32)
    extras, count = [], len(owners)
    for start in range(0, len(array), _PIECE):
        words = array[start : start + _PIECE].view(word).reshape(-1, len(factors))
        slots = (np.einsum("ij,j", words, factors) >> (64 - _SLOT_BITS)).astype(np.intp)
        new = np.flatnonzero(owners[slots] < 0)
        owners[slots[new]] = start + new
        # Words compare several times as fast as strings do.
        differ = array.take(owners[slots]).view(word).reshape(words.shape) != words
        others = np.flatnonzero(differ.any(axis=1)) if differ.any() else new[:0]
        slots[others] = count + np.arange(len(others))
        places[start : start + _PIECE], count = slots, count + len(others)
        extras.append(start + others)
    kept = np.concatenate([owners, *extras])
    return array[kept[kept >= 0]], np.flatnonzero(kept >= 0), places


def _numbered(groups: Sequence[Any]) -> tuple[list[Any], Array]:
    if len(groups) and isinstance(groups[0], Dataset):
        raise TypeError(
            "groups is a list of datasets. Pass their sum, such as a + b, as you do to the loader."
        )
    try:
        names = {label: plain(label) for label in dict.fromkeys(groups)}
    except TypeError as error:
        raise TypeError(f"groups must hold labels such as strings or integers: {error}.") from None
    try:
        labels = sorted(set(names.values()))
    except TypeError:
        labels = sorted(set(names.values()), key=repr)
    numbers = {label: number for number, label in enumerate(labels)}
    codes = {label: numbers[name] for label, name in names.items()}
    return labels, np.fromiter(
        map(codes.__getitem__, groups), np.min_scalar_type(len(labels)), len(groups)
    )


def plain(value: Any) -> Any:
    """Return Python's own form of a value.

    Equal tensors are different keys, and h5py gives text as bytes.
    """
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and math.prod(value.shape) == 1:
        value = value.item()
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
