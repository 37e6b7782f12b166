"""What Whisper's front end does around an ordinary log-mel: centred frames, 30 s of them, and a limited range."""

import math

import numpy as np
import torch

from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels.features import Extractor, Scaling
from torchdata_ext.speech import analyses
from torchdata_ext.speech.stated_lengths import SLACK

_RATE, _TAPS, _HOP, _FRAMES = 16_000, 400, 160, 3000
_UNIT = 4 * math.log(10)  # A value is (log10(power) + 4) / 4, which is log(power) / _UNIT + 1.
_SILENCE, _RANGE = np.float32(-1.5), np.float32(2)


def check_fits(seconds: float, what: str) -> None:
    """Raise if Whisper's input can't hold some audio. What is cut off would still be in the text."""
    if seconds > _FRAMES * _HOP / _RATE + SLACK:
        raise ValueError(
            f"Whisper's input holds 30 s, and {what} lasts {seconds:.2f} s. Give the dataset max_duration=30, or cut "
            "long recordings into segments."
        )


class WhisperExtractor(Extractor):
    """This extractor gives `[time, bins]`, or if `whole`, the `[bins, 3000]` of audio padded to 30 s."""

    def __init__(self, rate: int, bins: int, whole: bool, mean: torch.Tensor | None, std: torch.Tensor | None) -> None:
        if rate != _RATE:
            raise ValueError(f"Whisper takes audio at 16 kHz, not {rate} Hz. Give the dataset sample_rate=16_000.")
        shift, scale = (torch.full((bins,), value, dtype=torch.float32, device="cpu") for value in (-_UNIT, 1 / _UNIT))
        super().__init__(analyses.mel(_TAPS, _HOP, _RATE, bins, 0.0, _RATE / 2), Scaling(None, shift, scale))
        self._whole, self._statistics = whole, (mean, std)

    def shape(self, samples: int) -> tuple[int, int]:
        if not self._whole:
            return max(samples // _HOP, 1), self.analysis.bins
        check_fits(samples / _RATE, "this audio")
        return self.analysis.bins, _FRAMES

    def unpadded_length(self, samples: int) -> int | None:
        return min(-(-samples // _HOP), _FRAMES) if self._whole else None  # As transformers' mask counts them.

    def from_stored(self, samples: memoryview, dtype: str, out: Array) -> None:
        count = len(samples) // int(dtype[2])
        if not self._whole:
            self._frames(samples, dtype, max(count, _TAPS), out)
            np.maximum(out, out.max() - _RANGE, out=out)
        else:
            # The frames after these hold only padding, so their value is known.
            heard = np.empty((min((count + _TAPS // 2) // _HOP + 1, _FRAMES), self.analysis.bins), np.float32)
            self._frames(samples, dtype, _FRAMES * _HOP, heard)
            floor = heard.max() - _RANGE
            out[:, : len(heard)] = np.maximum(heard, floor, out=heard).T
            out[:, len(heard) :] = np.maximum(floor, _SILENCE)
        (mean, std), frames = self._statistics, out.T if self._whole else out
        if mean is not None:
            frames -= mean.numpy(force=True)
        if std is not None:
            frames /= std.numpy(force=True)
