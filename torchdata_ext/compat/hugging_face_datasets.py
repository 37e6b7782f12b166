"""What a `Dataset` of Hugging Face's `datasets` keeps to itself: its rows' order, and its files."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array


def is_instance(value: object, class_name: str) -> bool:
    """Return whether a value is of one of the library's classes, without importing the library."""
    return isinstance(value, getattr(sys.modules.get("datasets"), class_name, ()))


def selected_rows(dataset: Any) -> Array:
    """Return each sample's row in `dataset.data`, after `select`, `filter` and `shuffle`."""
    if dataset._indices is None:
        return np.arange(len(dataset))
    return dataset._indices.column(0).to_numpy().astype(np.int64)


def mapped_tables(table: Any) -> Iterator[tuple[str, Any]]:
    """Yield each file that `dataset.data` has mapped, with the Arrow table that was made of it."""
    for blocks in getattr(table, "blocks", [[table]]):
        for block in blocks:
            if hasattr(block, "path"):
                yield block.path, block.table
