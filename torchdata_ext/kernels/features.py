"""Samples to log features: windows, their power spectra, a bank of filters and a logarithm."""

import math
from typing import NamedTuple

import numpy as np
import torch

from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels import extension
from torchdata_ext.kernels.pcm import FORMATS

_BLOCK = 1024  # Frames that the twin takes at a time, so that they stay in cache.
_MOST_GAIN = 1e15


class Analysis:
    """An analysis turns audio of one sample rate into features, alike for every utterance.

    Args:
        window: What each frame is multiplied by. Its length is the frame's.
        hop: The samples from one frame's start to the next.
        filters: A matrix from powers to bins, or a number of bins to keep of the one-sided power
            spectrum.
        least: The floor under each filter's power, or what is added to each bin of a spectrum.
        size: The length that zeros fill a frame up to, for the FFT.
        emphasis: If not 0, each frame loses its mean, and then each sample this much of the one
            before.
    """

    def __init__(
        self,
        window: torch.Tensor,
        hop: int,
        filters: torch.Tensor | int,
        least: float,
        size: int | None = None,
        emphasis: float = 0.0,
    ) -> None:
        self.window, self.hop, self.filters = window, hop, filters
        self.least, self.emphasis = least, emphasis
        self.taps, self.size = len(window), size or len(window)
        self.bins = filters if isinstance(filters, int) else filters.shape[1]
        self.plan = self._plan()
        """The kernel's tables, or None if there is no kernel for this window."""

    def _plan(self) -> object | None:
        if not hasattr(extension, "compiled") or self.size > extension.compiled.MAX_WINDOW:
            return None
        if isinstance(self.filters, int):
            matrix = np.eye(self.bins, self.size // 2 + 1, dtype=np.float32)
            offset = self.least
            matrix[:: (self.size + 1) // 2] *= 0.5
        else:
            matrix, offset = self.filters.T.contiguous().numpy(), 0.0
        window = self.window.numpy()
        return extension.compiled.plan(
            window, self.size, self.hop, self.emphasis, matrix, offset, self.least
        )

    def powers(self, frames: torch.Tensor, window: torch.Tensor, out: torch.Tensor) -> None:
        """Write the power in each bin of these frames."""
        if self.emphasis:
            frames = frames - frames.mean(1, keepdim=True)
            frames = frames - self.emphasis * torch.cat([frames[:, :1], frames[:, :-1]], 1)
        spectrum = torch.view_as_real(torch.fft.rfft(frames * window, self.size))
        squares = spectrum.mul_(spectrum)
        if isinstance(self.filters, int):
            torch.add(squares[:, : self.bins, 0], squares[:, : self.bins, 1], out=out)
            # The window counts each bin twice, but the first, and an even window's last, have no
            # negative twin.
            out[:, :: (self.size + 1) // 2] *= 0.5
            out += self.least
        else:
            # Not straight into `out`: BLAS would round by its address, which differs from run to
            # run.
            torch.clamp((squares[..., 0] + squares[..., 1]) @ self.filters, min=self.least, out=out)


class Scaling(NamedTuple):
    """This holds the mean square to scale the audio to, and the features' mean and scale."""

    power: float | None
    mean: torch.Tensor | None
    scale: torch.Tensor | None


class Extractor:
    """An extractor applies one analysis and scaling to any number of utterances."""

    def __init__(self, analysis: Analysis, scaling: Scaling) -> None:
        self.analysis, self._scaling = analysis, scaling
        fits_kernel = analysis.plan is not None and scaling.power != 0
        for values in (scaling.mean, scaling.scale):
            if values is not None:
                is_per_bin = values.dtype == torch.float32 and values.shape == (analysis.bins,)
                fits_kernel = fits_kernel and values.is_cpu and is_per_bin
        self._level = extension.level if fits_kernel else None
        if self._level is not None:
            self._mean = _as_array(scaling.mean)
            self._scale = _as_array(scaling.scale)

    def unpadded_length(self, samples: int) -> int | None:
        """Return how many of the frames for so many samples hold audio, or None if all do."""
        return None

    def shape(self, samples: int) -> tuple[int, int]:
        """Return the frames and bins for audio of that length.

        Audio shorter than a window is padded to one.
        """
        analysis = self.analysis
        return max(samples - analysis.taps, 0) // analysis.hop + 1, analysis.bins

    def is_compiled(self, dtype: str) -> bool:
        """Tell whether the kernel takes samples of this type.

        It alone may read from a mapped file.
        """
        return self._level is not None and dtype in FORMATS

    def from_floats(self, audio: Array, out: Array) -> None:
        """Fill `out`, which is contiguous float32 and has our `shape`, from a float32 vector."""
        samples = np.ascontiguousarray(audio).data.cast("B") if len(audio) else memoryview(b"")
        self.from_stored(samples, "<f4", out)

    def from_stored(self, samples: memoryview, dtype: str, out: Array) -> None:
        """Do the same from the bytes of mono samples: float32, or a type that `is_compiled`."""
        self._frames(samples, dtype, 0, out)

    def _frames(self, samples: memoryview, dtype: str, mirrored: int, out: Array) -> None:
        """Write `len(out)` frames.

        With `mirrored`, they are centred, in audio of that length with mirrored ends.
        """
        if self._level is None:
            audio = np.frombuffer(samples, dtype)
            if not audio.flags.writeable:  # torch would warn.
                audio = audio.copy()
            self._twin(torch.from_numpy(audio), mirrored, out)
            return
        plan, power, format = self.analysis.plan, self._scaling.power or 0.0, FORMATS[dtype]
        extension.compiled.features(
            self._level, plan, samples, format, mirrored, power, self._mean, self._scale, out
        )

    def _twin(self, audio: torch.Tensor, mirrored: int, features: Array) -> None:
        analysis, (wanted, mean, scale), pad = self.analysis, self._scaling, torch.nn.functional.pad
        window = analysis.window
        if wanted is not None:
            power = float(audio.dot(audio)) / max(len(audio), 1)
            if power:
                window = window * min(math.sqrt(wanted / power), _MOST_GAIN)
        if mirrored:
            audio = pad(audio, (0, mirrored - len(audio)))
            half = analysis.taps // 2
            audio = pad(audio[None], (half, half), "reflect")[0]
        elif len(audio) < analysis.taps:
            audio = pad(audio, (0, analysis.taps - len(audio)))
        frames = audio.unfold(0, analysis.taps, analysis.hop)[: len(features)]
        outs = torch.from_numpy(features).split(_BLOCK)
        for some, out in zip(frames.split(_BLOCK), outs, strict=True):
            analysis.powers(some, window, out)
            out.log_()
            if mean is not None:
                out -= mean.detach()
            if scale is not None:
                out *= scale.detach()


def _as_array(values: torch.Tensor | None) -> Array | None:
    if values is None:
        return None
    return np.ascontiguousarray(values.numpy(force=True))
