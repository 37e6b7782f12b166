"""Turning stored samples into float32 from -1 to 1."""

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels import extension

MEAN = -1
"""Stands in a channel's place for the mean of all channels."""

FORMATS = {"<i2": 0, "<i3": 1, "<i4": 2, "<f4": 3}
"""The kernels' number for each type of sample that they know.

A type is spelled as in NumPy, with "i3" for 24 bits.
"""

_SCALES = {"i2": np.float32(2**-15), "i3": np.float32(2**-31), "i4": np.float32(2**-31)}
# From this many channels on, NumPy adds in another order than the kernel, and so rounds
# differently.
_PAIRWISE = 8


def is_compiled(dtype: str, channels: int, channel: int) -> bool:
    """Tell whether `convert` uses the kernel, which alone may read from a mapped file."""
    adds_alike = channel != MEAN or channels < _PAIRWISE
    return extension.level is not None and dtype in FORMATS and adds_alike


def convert(
    samples: memoryview, dtype: str, channels: int, channel: int, out: Array, stream: bool = False
) -> None:
    """Fill `out`, contiguous float32, with one channel of interleaved samples or their `MEAN`."""
    level = extension.level
    if level is not None and is_compiled(dtype, channels, channel):
        extension.compiled.pcm(level, samples, FORMATS[dtype], channels, channel, out, stream)
        return
    values = _widened(samples) if dtype == "<i3" else np.frombuffer(samples, dtype)
    values = values.reshape(-1, channels)
    averaged = channel == MEAN and channels > 1
    floats = np.empty(values.shape, np.float32) if averaged else out
    floats[...] = values if averaged else values[:, channel]
    if dtype[1:] in _SCALES:
        floats *= _SCALES[dtype[1:]]
    if averaged:
        floats.mean(axis=1, out=out)


def _widened(samples: memoryview) -> Array:
    """Return 24-bit samples as the top three bytes of int32."""
    wide = np.zeros((len(samples) // 3, 4), np.uint8)
    wide[:, 1:] = np.frombuffer(samples, np.uint8).reshape(-1, 3)
    return wide.view("<i4")
