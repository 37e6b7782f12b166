"""Telling a dataset, a batch and a sample apart, and taking the samples to draw from each."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchdata_ext.compose.tree import map_leaves, named_leaves

FEW = 8
"""The most channels, or steps of a window. A longer axis is one of space or time."""
_MAX_SAMPLES = 16
_MAX_FIELDS = 64  # Of a list, only so many are looked at.
_ARRAYS = (torch.Tensor, np.ndarray)

Numbered = tuple[int | None, Any]
"""A sample after its index, which one that came alone lacks."""


def samples_of(subject: Any, indices: Sequence[int] | None) -> list[Numbered]:
    """Return the samples to draw of a dataset, of a batch, or of one sample."""
    if isinstance(subject, str | os.PathLike):
        raise TypeError("plot takes no path. Open it as a dataset, and give it that.")
    if isinstance(subject, torch.utils.data.DataLoader):
        raise TypeError(
            "torch's loader keeps no timeline. Plot its dataset, or one of its batches."
        )
    if not _is_sample_or_batch(subject):
        if not (hasattr(subject, "__getitem__") and hasattr(subject, "__len__")):
            raise TypeError(
                "plot takes a sample, a batch, a dataset, a BucketBatchSampler or our DataLoader, "
                f"not {type(subject).__name__}."
            )
        return [(index, subject[index]) for index in _chosen(len(subject), indices)]
    leaves = dict(named_leaves(subject, stop=_is_texts))
    lengths = {name: _length(leaf) for name, leaf in leaves.items()}
    counts = {length for length in lengths.values() if length is not None}
    if indices is None and (len(counts) != 1 or not _looks_like_a_batch(subject, leaves)):
        return [(None, subject)]
    if len(counts) != 1:
        raise ValueError(
            "indices picks samples from a batch, whose arrays have one length. These have "
            f"{sorted(counts) or 'none'}. Leave it out for one sample."
        )
    return [(index, _row(subject, index)) for index in _chosen(counts.pop(), indices)]


def _chosen(count: int, indices: Sequence[int] | None) -> Sequence[int]:
    if indices is None:
        indices = np.linspace(0, count - 1, min(count, 4)).astype(int).tolist()
    if not 1 <= len(indices) <= _MAX_SAMPLES:
        raise ValueError(f"plot shows from 1 to {_MAX_SAMPLES} samples, not {len(indices)}.")
    return indices


def _is_sample_or_batch(subject: Any) -> bool:
    if isinstance(subject, np.ndarray):
        return subject.dtype != object
    if isinstance(subject, Mapping):
        # Under the keys 0, 1 and so on, it is a dataset to torch's loader too.
        return not all(isinstance(key, int) and 0 <= key < len(subject) for key in subject)
    if isinstance(subject, bytes | torch.Tensor) or _is_image(subject):
        return True
    if isinstance(subject, tuple):
        are_samples = all(isinstance(one, Mapping | tuple) for one in subject)
        return hasattr(subject, "_fields") or not (are_samples and _are_alike(subject))
    if isinstance(subject, list):
        return _are_fields(subject)
    return dataclasses.is_dataclass(subject) and not hasattr(subject, "__getitem__")


def _are_fields(fields: list[Any]) -> bool:
    """Tell whether a list has the fields of one sample or batch, rather than samples.

    torch collates a tuple into a list of tensors. Samples are alike, and fields seldom.
    """
    if all(isinstance(one, np.ndarray) for one in fields[:_MAX_FIELDS]):
        return False
    if len(fields) > FEW:  # Among so many, another dtype is too weak a sign.
        return len({getattr(one, "ndim", None) for one in fields[:_MAX_FIELDS]}) > 1
    if len({_form(field) for field in fields}) > 1:
        return True
    are_batches = all(isinstance(field, torch.Tensor) and field.ndim > 3 for field in fields)
    return are_batches and len(fields) == 2 and len(fields[0]) == len(fields[1])


def _are_alike(nodes: tuple[Any, ...]) -> bool:
    """Tell whether all have the same keys, or the same number of fields."""
    return len({frozenset(one) if isinstance(one, Mapping) else len(one) for one in nodes}) < 2


def _is_image(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.")


def _form(value: Any) -> Any:
    if isinstance(value, _ARRAYS):
        return value.ndim, value.dtype
    if _is_image(value):  # Each format has a class of its own.
        return "image"
    return type(value)


def _is_texts(node: Any) -> bool:
    """Tell whether this is a batch's field of strings or of encoded images."""
    is_sequence = isinstance(node, list | tuple) and len(node) > 0
    return is_sequence and all(isinstance(one, str | bytes | None) for one in node)


def _length(leaf: Any) -> int | None:
    if _is_texts(leaf) or (isinstance(leaf, _ARRAYS) and leaf.ndim):
        return len(leaf)
    return None


def _looks_like_a_batch(subject: Any, leaves: dict[str, Any]) -> bool:
    """Tell whether the first axis, which all arrays share, counts samples."""
    if isinstance(subject, Mapping) and any(str(key).endswith("_lengths") for key in subject):
        return True
    if any(_length(leaf) is None for leaf in leaves.values()):
        return False
    shapes = [tuple(getattr(leaf, "shape", (len(leaf),))) for leaf in leaves.values()]
    largest = max(shapes, key=len)
    if len(largest) == 1:
        return any(map(_is_texts, leaves.values()))
    if len(largest) > 3 or any(len(shape) == 1 for shape in shapes):
        return True
    if len(largest) == 2:
        return False
    is_image = largest[0] in (1, 3) or largest[2] <= 4
    is_volume = len(shapes) > 1 and set(shapes) == {largest} and min(largest) > FEW
    return not (is_image or is_volume)


def _row(batch: Any, index: int) -> Any:
    def take(leaf: Any) -> Any:
        return leaf if _length(leaf) is None else leaf[index]

    # A mapping of another class may check what it is given, or not take it at all.
    return map_leaves(take, dict(batch) if isinstance(batch, Mapping) else batch, _is_texts)
