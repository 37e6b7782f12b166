"""Noticing that a dataset has changed in the training process since its workers got their copies."""

import contextlib
import zlib
from typing import Any

import numpy as np
import torch

from torchdata_ext.diagnostics.walk import walk
from torchdata_ext.system.generators import GENERATORS, state_of

_VALUES = 64


def outline(datasets: list[Any]) -> dict[str, Any]:
    """Describe each part of these datasets briefly, by its path, in a time that doesn't depend on their sizes."""
    found = {}
    roots = {f"datasets[{number}]": dataset for number, dataset in enumerate(datasets)}
    for path, value, _ in walk(roots, into_globals=False):
        with contextlib.suppress(Exception):  # A proxy may refuse any question.
            found[path] = _describe(value)
    return found


def _describe(value: Any) -> Any:
    if isinstance(value, int | float | str | np.generic | range):
        return str(value)[:200]
    if isinstance(value, torch.Tensor) and value.is_cpu and not value.is_shared():  # Workers see a shared one change.
        value = value.detach().reshape(-1)[:: value.numel() // _VALUES + 1]
        return str(value.tolist())
    if isinstance(value, np.ndarray) and not isinstance(value, np.memmap) and not value.dtype.hasobject:
        return value.shape, zlib.crc32(value.flat[:: value.size // _VALUES + 1].tobytes())
    if isinstance(value, GENERATORS):
        return str(state_of(value))
    return len(value) if type(value) in (list, tuple, dict, set) else type(value).__name__
