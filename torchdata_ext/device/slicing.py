"""One slice of a batch for each device."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from torchdata_ext.compose.tree import children, map_leaves, named_leaves


def _rows(leaf: Any) -> int | None:
    return len(leaf) if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim else None


def _batch_size(batch: Any) -> int:
    """Return the rows of the batch's outermost tensor, since tensors inside a list may be single
    samples.
    """
    level = [batch]
    while level:
        if sizes := [rows for node in level if (rows := _rows(node)) is not None]:
            return sizes[0]
        if lists := [node for node in level if type(node) in (list, tuple) and node is not batch]:
            # Only default collation makes a list of tensors that are all batches.
            lengths = {_rows(leaf) for _, leaf in named_leaves(lists[0])}
            return len(lists[0]) if len(lengths) != 1 or None in lengths else lengths.pop() or 0
        level = [child for node in level for child in children(node)]
    if isinstance(batch, list | tuple):
        return len(batch)
    raise ValueError(
        f"A batch can't be sliced for several devices: this {type(batch).__name__} has no tensor "
        "or list."
    )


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
        return leaf[part] if _rows(leaf) is not None or type(leaf) in (list, tuple) else leaf

    edges = [k * (size // count) + min(k, size % count) for k in range(count + 1)]
    parts = map(slice, edges, edges[1:])
    return [map_leaves(partial(cut, part=part), batch, is_per_sample) for part in parts]
