"""The things in a batch that belong on a device, and the plain way to move each."""

import copy
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch

from torchdata_ext.compose.fetch import is_ordinary, with_class
from torchdata_ext.compose.tree import map_leaves, only_scalars
from torchdata_ext.device.backend import narrowed_for


def is_movable(node: Any) -> bool:
    """Whether this is a tensor, or an object with its own `to`, such as a `PackedSequence` or PyG's
    `Batch`.

    Dicts such as transformers' `BatchEncoding` have one too. Walking them is faster, and also
    reaches nested tensors.
    """
    return callable(getattr(type(node), "to", None)) and not isinstance(
        node, dict | UserDict | list
    )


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
        # This `to` takes something else, such as a unit or a time zone. We treat the object as if
        # it had none.
        return map_leaves(
            lambda leaf: move(leaf, device) if leaf is not value and is_movable(leaf) else leaf,
            value,
            lambda node: node is not value and is_movable(node),
        )
    return duplicate if moved is None else moved


def plain_tensor(value: Any) -> torch.Tensor | None:
    """Return the ordinary CPU tensor that holds all of this thing's data, or None if there is no
    such tensor.
    """
    kind = type(value)
    if kind is not torch.Tensor:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
            return None
        if (
            kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            or kind.to is not torch.Tensor.to
        ):
            return None
        if isinstance(value, torch.nn.Parameter) or any(
            isinstance(one, torch.Tensor) for one in vars(value).values()
        ):
            return None
        value = torch.Tensor.as_subclass(value, torch.Tensor)
    return value if is_ordinary(value) and value.numel() else None


def with_class_of(original: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Give `tensor` the class and attributes of `original`, so that the subclass's own rules apply
    when it moves.
    """
    return (
        tensor
        if type(original) is torch.Tensor
        else with_class(tensor, type(original), vars(original))
    )
