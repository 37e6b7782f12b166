"""The size of a batch, for statistics. It is an estimate wherever an exact count would cost real time."""

from itertools import islice
from typing import Any

import numpy as np
import torch

from torchdata_ext.loader.transport.reducers import TensorBytes

_LOOKS = 64
_FEW = 4
_DEEPEST = 6  # Which also ends the walk through a batch that contains itself.


def batch_bytes(batch: Any) -> int:
    try:
        if (type(batch) is list or type(batch) is dict) and len(batch) <= _LOOKS // _FEW:
            total = 0
            for leaf in batch.values() if type(batch) is dict else batch:  # Most batches are a few tensors.
                if type(leaf) is TensorBytes:
                    total += len(leaf.fields[0])
                elif type(leaf) is torch.Tensor:
                    total += leaf.numel() * leaf.element_size()
                else:
                    total += _bytes(leaf, _LOOKS // len(batch), _DEEPEST - 1)
            return total
        return _bytes(batch, _LOOKS, _DEEPEST)
    except Exception:  # A user's class may refuse any question, and statistics must never fail a load.
        return 0


def _bytes(node: Any, looks: int, depth: int) -> int:
    """Measure about `looks` of the leaves, and take them to stand for the rest."""
    if type(node) is TensorBytes:
        return len(node.fields[0])
    if isinstance(node, (list, tuple, dict)):
        count = len(node)
        if not count or not depth:
            return 0
        if isinstance(node, dict):
            some = list(islice(dict.values(node), looks))
        else:
            step = 1 if count <= looks // _FEW else -(-count // min(looks, _FEW))
            some = list(node[::step])
        each, total = looks // len(some) or 1, 0
        for child in some:
            total += _bytes(child, each, depth - 1)
        return total * count // len(some)
    if isinstance(node, torch.Tensor):
        return node.numel() * node.element_size()
    if isinstance(node, (str, bytes)):
        return len(node)
    return node.nbytes if isinstance(node, np.ndarray) else 0
