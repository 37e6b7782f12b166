"""Reading uncompressed samples straight into a batch."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchdata_ext.audio.span import Span
from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels import pcm
from torchdata_ext.system.memory import aligned_bytes

BLOCK = 1 << 17  # Bytes read and converted at a time, so that they never leave the cache.
_KEPT = 8 << 20  # The most scratch memory that a thread keeps between utterances.


class _Scratch(threading.local):
    """This holds a thread's memory for samples on their way into a batch."""

    memory: Array = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> Array:
        """Return bytes that stay the caller's until the next call."""
        if nbytes > _KEPT:
            return aligned_bytes(nbytes)
        if nbytes > len(self.memory):
            self.memory = aligned_bytes(min(2 * nbytes, _KEPT))
        return self.memory[:nbytes]


_stored, decoded = _Scratch(), _Scratch()
"""The first is for samples as they are in the file, and the second for a caller that needs floats only briefly."""


class Pcm(NamedTuple):
    """This is a recording of uncompressed samples, still in their file, which we read and convert ourselves."""

    span: Span
    offset: int
    dtype: str
    frames: int
    channels: int
    rate: int

    @property
    def extent(self) -> tuple[int, int]:
        """The offset of the samples in their file, and their size."""
        return self.span.start + self.offset, self.frames * self.channels * int(self.dtype[2])

    def part(self, first: int, frames: int) -> "Pcm":
        """Return the segment of so many frames that starts at frame `first`."""
        span, offset, dtype, _, channels, rate = self
        return Pcm(span, offset + first * channels * int(dtype[2]), dtype, frames, channels, rate)

    def read_into(self, out: Array, channel: int = pcm.MEAN, stream: bool = False) -> None:
        """Fill a float32 vector with one channel or the mean of all, or a matrix with `[frames, channels]`.

        Args:
            stream: `out` is part of a large batch, which nothing will read soon.
        """
        channels, dtype = self.channels, self.dtype
        if not out.size:  # Its strides mean nothing.
            return
        if out.ndim == 2 and out.flags.c_contiguous:  # As if it were one long channel.
            self._convert(1, [(0, out.reshape(-1))], stream)
        elif out.strides[0] != 4:
            dense = np.empty(out.shape, np.float32)
            self.read_into(dense, channel)
            out[...] = dense
        elif out.ndim == 2:
            self._convert(channels, list(enumerate(out.T)), stream)
        elif not (
            self.span.lend
            and pcm.is_compiled(dtype, channels, channel)
            and self._lend(lambda samples: pcm.convert(samples, dtype, channels, channel, out, stream))
        ):
            self._convert(channels, [(channel, out)], stream)

    def _convert(self, channels: int, targets: list[tuple[int, Array]], stream: bool) -> None:
        """Read block by block, and fill each vector with the channel beside it."""
        file, start, width = self.span.open(), self.span.start + self.offset, channels * int(self.dtype[2])
        step, frames = BLOCK // width, len(targets[0][1])
        memory = _stored.take(BLOCK).data
        for first in range(0, frames, step):
            samples = memory[: min(step, frames - first) * width]
            file.read_ranges([(start + first * width, samples)])
            for channel, out in targets:
                pcm.convert(samples, self.dtype, channels, channel, out[first : first + step], stream)

    def _lend(self, kernel: Callable[[memoryview], None]) -> bool:
        return self.span.lend is not None and self.span.lend(*self.extent, kernel)

    def run(self, kernel: Callable[[memoryview], None]) -> None:
        """Run a compiled loop on all the samples, as they are stored."""
        if not self._lend(kernel):
            start, size = self.extent
            self.span.open().read_ranges([(start, samples := _stored.take(size).data)])
            kernel(samples)
