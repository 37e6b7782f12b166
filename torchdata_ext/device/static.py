"""One set of device tensors for each batch shape, refilled in place, as CUDA graphs need."""

from collections.abc import Callable
from typing import Any

import torch

from torchdata_ext.compose.tree import map_leaves, named_leaves
from torchdata_ext.device.leaves import is_movable


class StaticTensors:
    """This keeps one set of device tensors for each batch shape, so that their addresses never
    change.
    """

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
            with torch.no_grad():
                copy(target := next(targets), leaf)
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
