"""SpecAugment, which masks stretches of time and bands of frequency.

Where it follows one of our front ends in a dataset's list, the two share one piece of memory.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext.compose import unpadded
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.pickles import pickled_by_public_name
from torchdata_ext.speech.effect import Effect, no_audio
from torchdata_ext.speech.features import Features

SampleTransform = Callable[[Any], Any]


class DrawnMasks(NamedTuple):
    """These are the masks drawn for one utterance.

    Each is a width and a start, as shares of what is possible.
    """

    augment: "SpecAugment"
    draws: list[list[float]]

    @classmethod
    def draw(cls, augment: "SpecAugment") -> "DrawnMasks":
        """Draw the masks for one utterance from torch's stream."""
        count = augment._time_masks + augment._frequency_masks
        return cls(augment, torch.rand(count, 2, dtype=torch.float64, device="cpu").tolist())

    def apply(self, features: Array, key: str) -> None:
        """Mask in place what a sample has under that key."""
        if not features.size:
            return
        if key == "input_features":
            features = _before_padding(features).T
        augment, (frames, bins) = self.augment, features.shape
        value, times = augment._value, augment._time_masks
        if value is None:  # einsum adds in vectors, and so several times as fast as mean() does.
            value = np.einsum("ij->j", features).sum(dtype=np.float64) / features.size
        for stretch in _slices(
            self.draws[:times], min(augment._time_width, int(augment._time_share * frames)), frames
        ):
            features[stretch] = value
        for band in _slices(self.draws[times:], min(augment._frequency_width, bins), bins):
            features[:, band] = value


@pickled_by_public_name
class SpecAugment:
    """This transform masks random times and frequencies in a sample's `features`, `[time, bins]`.

    It takes Whisper's `input_features`, `[bins, time]`, too, and leaves their padding alone. Widths
    and places are uniform, and drawn from torch's random stream. It warps no time. The defaults are
    the masks of the paper's policy LD, with a limit for short audio.

    Args:
        time_masks: The number of stretches of time.
        time_width: The most frames in one stretch.
        time_share: The most that one stretch may take of the utterance's frames, from 0 to 1.
        frequency_masks: The number of bands.
        frequency_width: The most bins in one band.
        value: What masked places get. By default the utterance's mean.
    """

    def __init__(
        self,
        *,
        time_masks: int = 2,
        time_width: int = 100,
        time_share: float = 0.2,
        frequency_masks: int = 2,
        frequency_width: int = 27,
        value: float | None = None,
    ) -> None:
        counts = time_masks, time_width, frequency_masks, frequency_width
        if not all(isinstance(count, Integral) and count >= 0 for count in counts):
            raise ValueError(
                "The numbers and widths of masks must be integers from 0 up, but they are "
                f"{counts}."
            )
        if not 0 <= time_share <= 1:
            raise ValueError(f"time_share must be from 0 to 1, not {time_share!r}.")
        self._time_masks, self._time_width, self._frequency_masks, self._frequency_width = map(
            int, counts
        )
        self._time_share = float(time_share)
        self._value = None if value is None else float(value)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of the sample with masked features. The sample itself stays as it is."""
        key = next((key for key in ("features", "input_features") if key in sample), None)
        if key is None:
            raise ValueError(
                "SpecAugment needs a sample's features. Put it after LogMel or LogSpectrogram."
            )
        given = torch.as_tensor(sample[key])
        if given.ndim != 2 or not given.is_floating_point():
            raise ValueError(
                "SpecAugment needs one utterance's floats, but got "
                f"{given.dtype}{list(given.shape)}."
            )
        features = (
            given.detach()
            .to("cpu", torch.promote_types(given.dtype, torch.float32), copy=True)
            .contiguous()
        )
        DrawnMasks.draw(self).apply(features.numpy(), key)
        return {
            **sample,
            key: unpadded.marked(features.to(given.device, given.dtype), unpadded.length_of(given)),
        }


def _before_padding(features: Array) -> Array:
    """Return `[bins, time]` without the padding at its end, in which every frame is the same."""
    changes = np.flatnonzero((features != features[:, -1:]).any(axis=0))
    if len(changes) and changes[-1] < features.shape[1] - 2:
        return features[:, : changes[-1] + 1]
    return features


def _slices(draws: list[list[float]], widest: int, length: int) -> list[slice]:
    slices = []
    for for_width, for_start in draws:
        width = int(for_width * (widest + 1))
        start = int(for_start * (length - width + 1))
        slices.append(slice(start, start + width))
    return slices


class MaskedFeatures:
    """This is a step that makes features, with any `SpecAugment` after it, which masks in place."""

    def __init__(self, features: Features) -> None:
        self._features, self.key = features, features._key
        self.augments: list[SpecAugment] = []
        self.extractor = functools.cache(
            lambda rate: features._extractor(rate, features.mean, features.std)
        )
        """Gives the extractor for a sample rate."""

    def draw(self) -> list[DrawnMasks]:
        """Draw one sample's masks.

        Drawing when the sample is made keeps the order that separate steps would have.
        """
        return [DrawnMasks.draw(augment) for augment in self.augments]

    def mask(self, features: Array, drawn: list[DrawnMasks]) -> None:
        for masks in drawn:
            masks.apply(features, self.key)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        made = self._features(sample)
        self.mask(made[self.key].numpy(), self.draw())
        return made


def fused(steps: Sequence[SampleTransform]) -> list[SampleTransform]:
    """Return steps that do the same, with ours as `MaskedFeatures`.

    One with a user's `__call__` stays as it is. An effect straight after features is refused.
    """
    result: list[SampleTransform] = []
    for step in steps:
        if isinstance(step, type) and issubclass(step, Features | SpecAugment | Effect):
            name = step.__name__
            raise TypeError(f"transform has the class {name}. Make one, as in {name}(...).")
        follows_features = bool(result) and isinstance(result[-1], MaskedFeatures)
        if follows_features and isinstance(step, Effect):
            raise no_audio(step)
        if isinstance(step, Features) and type(step).__call__ is Features.__call__:
            result.append(MaskedFeatures(step))
        elif follows_features and _only_masks(step):
            result[-1].augments.append(step)  # type: ignore[attr-defined]
        else:
            result.append(step)
    return result


def _only_masks(step: SampleTransform) -> bool:
    return isinstance(step, SpecAugment) and type(step).__call__ is SpecAugment.__call__
