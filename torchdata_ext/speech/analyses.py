"""The windows and filters of each front end."""

import functools
import math

import numpy as np
import torch

from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels.features import Analysis


def _hann(size: int, periodic: bool) -> torch.Tensor:
    return torch.hann_window(size, periodic, dtype=torch.float64, device="cpu")


def _triangles(places: Array, edges: Array) -> Array:
    """Return each place's weight in each filter, which rises from one edge to the next and falls to the third."""
    rising, falling = places[:, None] - edges[:-2], edges[2:] - places[:, None]
    return np.minimum(rising / np.diff(edges)[:-1], falling / np.diff(edges)[1:]).clip(0)


@functools.lru_cache(16)
def density(size: int, hop: int, rate: int, high: float) -> Analysis:
    """Return SciPy's power spectral density, in symmetric Hann windows, up to `high` Hz."""
    window = _hann(size, False).float()
    return Analysis(window * (2 / (window.square().sum() * rate)).sqrt(), hop, int(high * size / rate) + 1, 1e-14)


@functools.lru_cache(16)
def mel(size: int, hop: int, rate: int, bins: int, low: float, high: float) -> Analysis:
    """Return librosa's mel filters, which are Slaney's, in periodic Hann windows."""
    step = math.log(6.4) / 27  # Slaney's scale is linear up to 1 kHz, which is 15 mel.
    ends = [hertz * 0.015 if hertz < 1000 else 15 + math.log(hertz / 1000) / step for hertz in (low, high)]
    mels = np.linspace(ends[0], ends[1], bins + 2)
    edges = np.where(mels < 15, mels / 0.015, 1000 * np.exp(step * (mels - 15)))
    filters = _triangles(np.fft.rfftfreq(size, 1 / rate), edges) * 2 / (edges[2:] - edges[:-2])
    return Analysis(_hann(size, True).float(), hop, torch.from_numpy(filters).float(), 1e-10)


@functools.lru_cache(16)
def kaldi(taps: int, hop: int, rate: int, bins: int, low: float, high: float) -> Analysis:
    """Return Kaldi's filters, which are triangles on HTK's mel scale, in Povey's window padded to a power of two."""
    size = 1 << (taps - 1).bit_length()
    edges = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bins + 2)
    filters = torch.from_numpy(_triangles(np.log1p(np.fft.rfftfreq(size, 1 / rate) / 700), edges)).float()
    window = _hann(taps, False) ** 0.85 * 32768  # Kaldi takes 16-bit samples as they are.
    return Analysis(window.float(), hop, filters, torch.finfo(torch.float32).eps, size, 0.97)
