"""The loops over an HDF5 chunk: its checksum, and copying it into rows, unshuffled."""

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels import extension

_SHORT_RUN = 512  # NumPy copies longer runs of bytes as fast as the kernel does.


def fletcher32(data: memoryview) -> int:
    """Return HDF5's checksum of these bytes."""
    if extension.level is not None:
        return extension.compiled.fletcher32(data)
    import imagecodecs

    return imagecodecs.h5checksum_fletcher32(data)  # type: ignore[arg-type]


def place(source: Array, target: Array) -> None:
    """Copy between arrays of one shape and plain dtype, with any strides."""
    run = source.shape[-1] * source.itemsize if source.ndim else 0
    if extension.level is not None and 0 < run < _SHORT_RUN:
        extension.compiled.place(extension.level, source, target)
        return
    if run and source.strides[-1] == target.strides[-1] == source.itemsize:
        # Chunks are often a few values wide, and NumPy is slow on so short an inner loop.
        target, source = target.view(f"V{run}"), source.view(f"V{run}")
    target[...] = source


def unshuffle(planes: Array, target: Array) -> None:
    """Fill `target` from shuffled bytes, of which `planes[k]` has byte k of every value."""
    if extension.level is not None and len(planes) <= extension.compiled.MAX_ITEM:
        extension.compiled.place(extension.level, planes, target)
        return
    whole = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
    pieces = whole[..., None].view(np.uint8)
    for byte, plane in enumerate(planes):  # Five times faster than one transposed copy.
        pieces[..., byte] = plane
    if whole is not target:
        place(whole, target)
