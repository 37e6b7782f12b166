"""Copying many strided boxes, such as the parts of patches, from one buffer into a batch."""

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels import chunks, extension


def copy_boxes(memory: Array, records: Array, steps: Array, item: int, out: Array) -> None:
    """Copy boxes of items between two flat arrays of bytes.

    A box that leaves either is a ValueError.

    The kernel raises `EOFError` if `memory` maps a file that has shrunk. Its twin relies on the
    caller to check.

    Args:
        records: A contiguous row of int64 for each box: its offset in `memory`, that in `out`, and
            its shape.
        steps: Two contiguous rows of int64, with the bytes between neighbours on each axis in
            `memory` and in `out`.
        item: The bytes in an item.
    """
    if extension.level is not None:
        return extension.compiled.boxes(extension.level, memory, records, steps, item, out)
    dtype = np.dtype(f"u{item}" if item in (1, 2, 4, 8) else f"V{item}")
    apart, out_apart = steps.tolist()
    for offset, target, *shape in records.tolist():
        box = np.ndarray(shape, dtype, memory, offset, apart)
        chunks.place(box, np.ndarray(shape, dtype, out, target, out_apart))
