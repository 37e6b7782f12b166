"""The base of the transforms that change how a sample's audio sounds, and keep its shape."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from torchdata_ext.core.arrays import Array


class Effect:
    """An effect changes the `audio` of a share `p` of the samples, as drawn from torch's stream."""

    def __init__(self, p: float) -> None:
        if not isinstance(p, Real) or not 0 <= p <= 1:
            raise ValueError(f"p must be a probability, from 0 to 1, not {p!r}.")
        self._p: float = float(p)

    def _applied(self, audio: Array, rate: int) -> Array:
        """Return float32 `[channels, time]` with the effect. `audio` must stay as it is."""
        raise NotImplementedError

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of the sample, perhaps with new audio. The sample itself stays as it is."""
        audio, rate = self._audio_of(sample)
        (chance,) = uniform(1)
        if chance >= self._p or not audio.size:
            return dict(sample)
        changed = self._applied(by_channel(audio), rate)
        if _has_channels_last(audio):
            changed = changed.T
        changed = np.ascontiguousarray(changed).reshape(audio.shape)
        return {**sample, "audio": torch.from_numpy(changed)}

    def _audio_of(self, sample: Any) -> tuple[Array, int]:
        name = type(self).__name__
        if not isinstance(sample, Mapping):
            raise TypeError(
                f"{name} takes a dict with audio and sample_rate, not a {type(sample).__name__}."
            )
        if "audio" not in sample:
            raise no_audio(self)
        if "sample_rate" not in sample:
            raise ValueError(f"{name} needs the sample's sample_rate beside its audio.")
        audio, rate = torch.as_tensor(sample["audio"]), sample["sample_rate"]
        if audio.ndim not in (1, 2) or np.ndim(rate):
            raise ValueError(
                f"{name} takes one utterance at one rate, but got audio of the shape "
                f"{list(audio.shape)}. Make it the dataset's transform, to run before batching."
            )
        if not audio.is_floating_point():
            raise ValueError(
                f"{name} needs audio as floats, not {audio.dtype}. Divide 16-bit samples by 32768."
            )
        return audio.float().numpy(force=True), int(rate)


def no_audio(effect: Effect) -> ValueError:
    return ValueError(
        f"{type(effect).__name__} needs a sample's audio. Put it before LogMel or LogSpectrogram, "
        "which replace that with features."
    )


def uniform(count: int) -> list[float]:
    """Draw numbers from 0 to below 1. The loader seeds, saves and restores torch's stream."""
    return torch.rand(count, dtype=torch.float64, device="cpu").tolist()


def by_channel(audio: Array) -> Array:
    """Return a view of a sample's audio as `[channels, time]`."""
    if _has_channels_last(audio):
        return audio.T
    return np.atleast_2d(audio)


def _has_channels_last(audio: Array) -> bool:
    # A sample doesn't say which layout its dataset has, but time is the longer axis.
    return audio.ndim == 2 and audio.shape[0] > audio.shape[1]
