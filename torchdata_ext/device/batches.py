"""Finding the things in a batch that belong on a device, and moving, slicing or refilling them.

Nothing here knows of streams or pinned memory.
"""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from torchdata_ext.compose.fetch import is_ordinary, with_class
from torchdata_ext.compose.tree import children, map_leaves, named_leaves, only_scalars
from torchdata_ext.device.backend import narrowed_for


def is_movable(node: Any) -> bool:
    """Whether this is a tensor, or an object with its own `to`, such as a `PackedSequence`.

    Dicts such as transformers' `BatchEncoding` have one too. Walking them is faster, and also
    reaches nested tensors.
    """
    has_to = callable(getattr(type(node), "to", None))
    return has_to and not isinstance(node, dict | UserDict | list)


def map_movables(function: Callable[[Any], Any], batch: Any) -> Any:
    """Return a copy of the batch with `function` applied to each movable thing in it."""

    def visit(leaf: Any) -> Any:
        if is_movable(leaf):
            return function(leaf)
        return leaf.copy() if type(leaf) is list else leaf

    return map_leaves(visit, batch, lambda node: is_movable(node) or only_scalars(node))


def move(value: Any, device: torch.device) -> Any:
    """Move a movable thing as its user would, on the current stream."""
    if isinstance(value, torch.Tensor):
        return narrowed_for(value, device).to(device)
    # Many a `to` works in place, and the dataset may keep the original.
    duplicate = copy.copy(value)
    try:
        moved = duplicate.to(device)
    except Exception as error:
        # That is what torch raises, for instance when it is out of memory.
        if isinstance(error, RuntimeError):
            raise
        # This `to` takes something else, such as a unit or a time zone.
        return _move_contents(value, device)
    return duplicate if moved is None else moved


def _move_contents(holder: Any, device: torch.device) -> Any:
    """Move what an object holds, as if it had no `to` of its own."""

    def is_inner_movable(node: Any) -> bool:
        return node is not holder and is_movable(node)

    def visit(leaf: Any) -> Any:
        return move(leaf, device) if is_inner_movable(leaf) else leaf

    return map_leaves(visit, holder, is_inner_movable)


def plain_tensor(value: Any) -> torch.Tensor | None:
    """Return the ordinary CPU tensor that holds all of this thing's data, if there is one."""
    if type(value) is not torch.Tensor:
        if not _is_plain_subclass(value):
            return None
        value = torch.Tensor.as_subclass(value, torch.Tensor)
    return value if is_ordinary(value) and value.numel() else None


def _is_plain_subclass(value: Any) -> bool:
    """Whether this is a tensor that moves as any other does, and holds no further tensors."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    kind = type(value)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    if kind.to is not torch.Tensor.to or isinstance(value, torch.nn.Parameter):
        return False
    return not any(isinstance(one, torch.Tensor) for one in vars(value).values())


def with_class_of(original: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Give `tensor` the class and attributes of `original`, whose rules then apply as it moves."""
    if type(original) is torch.Tensor:
        return tensor
    return with_class(tensor, type(original), vars(original))


def _rows(leaf: Any) -> int | None:
    if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim:
        return len(leaf)
    return None


def _batch_size(batch: Any) -> int:
    """Return the rows of the outermost tensor, since tensors in a list may be single samples."""
    level = [batch]
    while level:
        for node in level:
            rows = _rows(node)
            if rows is not None:
                return rows
        for node in level:
            if type(node) in (list, tuple) and node is not batch:
                return _samples_in_list(node)
        level = [child for node in level for child in children(node)]
    if isinstance(batch, list | tuple):
        return len(batch)
    raise ValueError(
        f"A batch can't be sliced for several devices: this {type(batch).__name__} has no tensor "
        "or list."
    )


def _samples_in_list(items: Any) -> int:
    # Only default collation makes a list of tensors that are all batches.
    lengths = {_rows(leaf) for _, leaf in named_leaves(items)}
    if len(lengths) == 1 and None not in lengths:
        return lengths.pop() or 0
    return len(items)


def slices(batch: Any, count: int) -> list[Any]:
    """Cut a batch into `count` whose sizes differ by at most one.

    Values that aren't for each sample go into all.
    """
    size = _batch_size(batch)

    def is_per_sample(node: Any) -> bool:
        if isinstance(node, Mapping) or type(node) not in (list, tuple) or len(node) != size:
            return False
        arrays = [
            leaf for _, leaf in named_leaves(node) if isinstance(leaf, torch.Tensor | np.ndarray)
        ]
        return not arrays or (node is not batch and any(_rows(array) != size for array in arrays))

    def cut(leaf: Any, part: slice) -> Any:
        if _rows(leaf) not in (None, size):
            raise ValueError(
                f"A batch of {size} can't be sliced for several devices: it has a "
                f"{list(leaf.shape)} array."
            )
        if _rows(leaf) is not None or type(leaf) in (list, tuple):
            return leaf[part]
        return leaf

    edges = [k * (size // count) + min(k, size % count) for k in range(count + 1)]
    parts = map(slice, edges, edges[1:])
    return [map_leaves(partial(cut, part=part), batch, is_per_sample) for part in parts]


class StaticTensors:
    """This refills one set of device tensors for each batch shape, as CUDA graphs need."""

    def __init__(self, max_shapes: int) -> None:
        self._max_shapes = max_shapes
        self._sets: dict[int, dict[Any, list[torch.Tensor]]] = {}

    def refill(
        self, lane: int, batch: Any, copy: Callable[[torch.Tensor, torch.Tensor], Any]
    ) -> Any:
        """Copy a batch into the tensors kept for its shape, and return those.

        `lane` numbers the device.
        """
        named = [
            (path, leaf) for path, leaf in named_leaves(batch) if isinstance(leaf, torch.Tensor)
        ]
        key = tuple((path, leaf.shape, leaf.dtype, leaf.device) for path, leaf in named)
        sets = self._sets.setdefault(lane, {})
        if key not in sets:
            if len(sets) == self._max_shapes:
                raise RuntimeError(
                    f"static=True has met more than max_shapes={self._max_shapes} batch shapes, "
                    "each of which keeps its own memory. Give batches fixed shapes, as "
                    "PadCollate(buckets=...) does, or raise max_shapes."
                )
            _refuse_objects(batch)
            with torch.inference_mode(False):  # They may outlive it.
                sets[key] = [torch.empty_like(leaf) for _, leaf in named]
        targets = iter(sets[key])

        def refilled(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            target = next(targets)
            with torch.no_grad():
                copy(target, leaf)
            return target

        return map_leaves(refilled, batch)


def _refuse_objects(batch: Any) -> None:
    for path, leaf in named_leaves(batch):
        if is_movable(leaf) and not isinstance(leaf, torch.Tensor):
            raise TypeError(
                f"static=True can't see the tensors in batch{path}, a {type(leaf).__name__}, so a "
                "captured graph would go on reading the first batch's. Take them out of it with "
                "`transform`."
            )
