"""Transforms that replace a sample's `audio` with `features`, `[time, bins]`.

Each front end has its windows and filters. Whisper's adds centred frames, 30 s of them, and a
limited range to an ordinary log-mel. lhotse's adds mirrored ends to Kaldi's.
"""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import torch

from torchdata_ext.compose import unpadded
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import progress
from torchdata_ext.core.pickles import pickled_by_public_name
from torchdata_ext.kernels.features import Analysis, Extractor, Scaling
from torchdata_ext.speech.request import SLACK

_RATE, _TAPS, _HOP, _FRAMES = 16_000, 400, 160, 3000
_UNIT = 4 * math.log(10)  # A value is (log10(power) + 4) / 4, which is log(power) / _UNIT + 1.
_SILENCE, _RANGE = np.float32(-1.5), np.float32(2)
_FULL_SCALE = 32768  # Kaldi takes 16-bit samples as they are.
_LHOTSE_MARGIN = 400  # lhotse's filters end this many Hz below half the sample rate.


def _hann(size: int, periodic: bool) -> torch.Tensor:
    return torch.hann_window(size, periodic, dtype=torch.float64, device="cpu")


def _triangles(places: Array, edges: Array) -> Array:
    """Return each place's weight in each filter, which is a triangle over three edges."""
    rising = places[:, None] - edges[:-2]
    falling = edges[2:] - places[:, None]
    return np.minimum(rising / np.diff(edges)[:-1], falling / np.diff(edges)[1:]).clip(0)


@functools.lru_cache(16)
def _density_analysis(size: int, hop: int, rate: int, high: float) -> Analysis:
    """Return SciPy's power spectral density, in symmetric Hann windows, up to `high` Hz."""
    window = _hann(size, False).float()
    return Analysis(
        window * (2 / (window.square().sum() * rate)).sqrt(),
        hop,
        int(high * size / rate) + 1,
        1e-14,
    )


@functools.lru_cache(16)
def _mel_analysis(size: int, hop: int, rate: int, bins: int, low: float, high: float) -> Analysis:
    """Return librosa's mel filters, which are Slaney's, in periodic Hann windows."""
    step = math.log(6.4) / 27  # Slaney's scale is linear up to 1 kHz, which is 15 mel.
    ends = [
        hertz * 0.015 if hertz < 1000 else 15 + math.log(hertz / 1000) / step
        for hertz in (low, high)
    ]
    mels = np.linspace(ends[0], ends[1], bins + 2)
    edges = np.where(mels < 15, mels / 0.015, 1000 * np.exp(step * (mels - 15)))
    filters = _triangles(np.fft.rfftfreq(size, 1 / rate), edges) * 2 / (edges[2:] - edges[:-2])
    return Analysis(_hann(size, True).float(), hop, torch.from_numpy(filters).float(), 1e-10)


@functools.lru_cache(16)
def _kaldi_analysis(
    taps: int, hop: int, rate: int, bins: int, low: float, high: float, gain: float
) -> Analysis:
    """Return Kaldi's filters: triangles on HTK's mel scale.

    Its window is Povey's, padded to a power of two, and multiplies the samples by `gain`.
    """
    size = 1 << (taps - 1).bit_length()
    edges = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bins + 2)
    filters = torch.from_numpy(
        _triangles(np.log1p(np.fft.rfftfreq(size, 1 / rate) / 700), edges)
    ).float()
    window = _hann(taps, False) ** 0.85 * gain
    return Analysis(window.float(), hop, filters, torch.finfo(torch.float32).eps, size, 0.97)


def check_fits(seconds: float, what: str) -> None:
    """Raise if Whisper's input can't hold some audio.

    What is cut off would still be in the text.
    """
    if seconds > _FRAMES * _HOP / _RATE + SLACK:
        raise ValueError(
            f"Whisper's input holds 30 s, and {what} lasts {seconds:.2f} s. Give the dataset "
            "max_duration=30, or cut long recordings into segments."
        )


class WhisperExtractor(Extractor):
    """This extractor gives `[time, bins]`, or if `whole`, the `[bins, 3000]` of a padded 30 s."""

    def __init__(
        self, rate: int, bins: int, whole: bool, mean: torch.Tensor | None, std: torch.Tensor | None
    ) -> None:
        if rate != _RATE:
            raise ValueError(
                f"Whisper takes audio at 16 kHz, not {rate} Hz. Give the dataset "
                "sample_rate=16_000."
            )
        shift, scale = (
            torch.full((bins,), value, dtype=torch.float32, device="cpu")
            for value in (-_UNIT, 1 / _UNIT)
        )
        super().__init__(
            _mel_analysis(_TAPS, _HOP, _RATE, bins, 0.0, _RATE / 2), Scaling(None, shift, scale)
        )
        self._whole, self._statistics = whole, (mean, std)

    def shape(self, samples: int) -> tuple[int, int]:
        if not self._whole:
            return max(samples // _HOP, 1), self.analysis.bins
        check_fits(samples / _RATE, "this audio")
        return self.analysis.bins, _FRAMES

    def unpadded_length(self, samples: int) -> int | None:
        # As transformers' mask counts them.
        return min(-(-samples // _HOP), _FRAMES) if self._whole else None

    def from_stored(self, samples: memoryview, dtype: str, out: Array) -> None:
        count = len(samples) // int(dtype[2])
        if not self._whole:
            self._frames(samples, dtype, max(count, _TAPS), out)
            np.maximum(out, out.max() - _RANGE, out=out)
        else:
            # The frames after these hold only padding, so their value is known.
            heard = np.empty(
                (min((count + _TAPS // 2) // _HOP + 1, _FRAMES), self.analysis.bins), np.float32
            )
            self._frames(samples, dtype, _FRAMES * _HOP, heard)
            floor = heard.max() - _RANGE
            out[:, : len(heard)] = np.maximum(heard, floor, out=heard).T
            out[:, len(heard) :] = np.maximum(floor, _SILENCE)
        (mean, std), frames = self._statistics, out.T if self._whole else out
        if mean is not None:
            frames -= mean.numpy(force=True)
        if std is not None:
            frames /= std.numpy(force=True)


class LhotseExtractor(Extractor):
    """This extractor centres a frame on each hop, as Kaldi does with `snip_edges=false`.

    Past each end the audio is mirrored, with the end's own sample twice.
    """

    def shape(self, samples: int) -> tuple[int, int]:
        hop = self.analysis.hop
        return max((samples + hop // 2) // hop, 1), self.analysis.bins

    def is_compiled(self, dtype: str) -> bool:
        return False  # The ends are added outside the kernel, where no mapped file may be read.

    def from_floats(self, audio: Array, out: Array) -> None:
        if len(audio):
            taps, hop = self.analysis.taps, self.analysis.hop
            before = (taps - hop) // 2
            after = (len(out) - 1) * hop + taps - before - len(audio)
            audio = np.pad(audio, (before, after), "symmetric")
        super().from_floats(audio, out)


class Features:
    """This base class turns the power spectra of windows of audio into normalised log features."""

    _key = "features"

    def __init__(self, window: float, hop: float, level: float | None, mean: Any, std: Any) -> None:
        if not (0 < window <= 1 and 0 < hop <= 1):
            raise ValueError(
                f"window and hop are in seconds, up to 1, but they are {window!r} and {hop!r}."
            )
        self._window, self._hop, self._level = window, hop, level
        self.mean = None if mean is None else torch.as_tensor(mean, dtype=torch.float32)
        self.std = None if std is None else torch.as_tensor(std, dtype=torch.float32)

    def _analysis(self, size: int, hop: int, rate: int) -> Analysis:
        """Return the window and filters for frames of `size` samples."""
        raise NotImplementedError

    def _extractor(
        self, rate: int, mean: torch.Tensor | None, std: torch.Tensor | None
    ) -> Extractor:
        return Extractor(*self._analysis_and_scaling(rate, mean, std))

    def _analysis_and_scaling(
        self, rate: int, mean: torch.Tensor | None, std: torch.Tensor | None
    ) -> tuple[Analysis, Scaling]:
        size = max(1, int(self._window * rate + 1e-6))
        hop = max(1, int(self._hop * rate + 1e-6))
        power = None if self._level is None else 10 ** (self._level / 10)
        factor = None if std is None else 1 / std
        return self._analysis(size, hop, rate), Scaling(power, mean, factor)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of the sample with `features`, `[time, bins]`, in place of `audio`."""
        features = self._features(sample, self.mean, self.std)
        made = {}
        for key in sample:  # The features take the place of the audio in the order of the keys too.
            if key == "audio":
                made[self._key] = features
            else:
                made[key] = sample[key]
        return made

    def _features(
        self, sample: Mapping[str, Any], mean: torch.Tensor | None, std: torch.Tensor | None
    ) -> torch.Tensor:
        audio = torch.as_tensor(sample["audio"], dtype=torch.float32).numpy(force=True)
        if audio.ndim != 1:
            raise ValueError(
                f"{type(self).__name__} needs mono audio, [time], but got the shape "
                f"{list(audio.shape)}."
            )
        extractor = self._extractor(int(sample["sample_rate"]), mean, std)
        features = np.empty(extractor.shape(len(audio)), np.float32)
        extractor.from_floats(audio, features)
        return unpadded.marked(torch.from_numpy(features), extractor.unpadded_length(len(audio)))

    def fitted(self, dataset: Any, *, max_samples: int | None = 2000) -> Self:
        """Return a copy that normalises each bin by its `mean` and `std` over a dataset.

        Args:
            dataset: Samples that still have `audio` and `sample_rate`.
            max_samples: Measure only this many, which are the same in every run. None measures all.
        """
        count = 0
        sums = torch.zeros(()).double()
        squares = torch.zeros(()).double()
        chosen = np.sort(np.random.RandomState(0).permutation(len(dataset))[:max_samples]).tolist()
        for index in progress(chosen, "Measuring features", "utterance"):
            sample = dataset[index]
            if "audio" not in sample:
                raise ValueError(
                    "fitted() needs a dataset whose samples still have audio. Set its transform "
                    "after."
                )
            features = self._features(sample, None, None).double()
            features = features if self._key == "features" else features.T
            count = count + len(features)
            sums = sums + features.sum(0)
            squares = squares + features.square().sum(0)
        if not count:
            raise ValueError("fitted() needs at least one utterance.")
        fitted, mean = copy.copy(self), sums / count
        fitted.mean = mean.float()
        fitted.std = (squares / count - mean.square()).clamp(min=1e-10).sqrt().float()
        return fitted


@pickled_by_public_name
class LogSpectrogram(Features):
    """This transform replaces a sample's `audio` with DeepSpeech2's `features`, `[time, bins]`.

    They are the log of the power spectral density, in symmetric Hann windows. Frames start at the
    first sample, and a partial one at the end is left out.

    Args:
        window: The length of a frame, in seconds.
        hop: The seconds from one frame's start to the next.
        max_frequency: Leave out the bins above this many Hz.
        level: First scale the audio to this RMS level, in dB. None leaves it.
        mean: A value for each bin to subtract from the features, as `fitted` measures it.
        std: A value for each bin to divide them by after that.
    """

    def __init__(
        self,
        *,
        window: float = 0.02,
        hop: float = 0.01,
        max_frequency: float | None = None,
        level: float | None = -20.0,
        mean: Any = None,
        std: Any = None,
    ) -> None:
        super().__init__(window, hop, level, mean, std)
        self._max_frequency = max_frequency

    def _analysis(self, size: int, hop: int, rate: int) -> Analysis:
        return _density_analysis(size, hop, rate, _highest(self._max_frequency, rate))


@pickled_by_public_name
class LogMel(Features):
    """This transform replaces a sample's `audio` with log-mel `features`, `[time, bins]`.

    They are the natural log of mel power, with librosa's filters (Slaney's) in periodic Hann
    windows. Frames start at the first sample, and a partial one at the end is left out.
    `whisper()`, `kaldi()` and `lhotse()` give those front ends.

    Args:
        bins: The number of mel filters.
        window: The length of a frame, in seconds.
        hop: The seconds from one frame's start to the next.
        min_frequency: Where the lowest filter begins, in Hz.
        max_frequency: Where the highest ends, by default at half the sample rate.
        level: First scale the audio to this RMS level, in dB. None leaves it.
        mean: A value for each bin to subtract from the features, as `fitted` measures it.
        std: A value for each bin to divide them by after that.
    """

    _style = "librosa"

    def __init__(
        self,
        *,
        bins: int = 80,
        window: float = 0.025,
        hop: float = 0.01,
        min_frequency: float = 0.0,
        max_frequency: float | None = None,
        level: float | None = None,
        mean: Any = None,
        std: Any = None,
    ) -> None:
        super().__init__(window, hop, level, mean, std)
        if bins < 1 or not 0 <= min_frequency < (max_frequency or math.inf):
            raise ValueError(
                "bins must be at least 1, and min_frequency from 0 to below max_frequency."
            )
        self._bins, self._low, self._high = bins, min_frequency, max_frequency

    @classmethod
    def whisper(cls, bins: int = 80, *, layout: Literal["time", "model"] = "time") -> Self:
        """Return the front end of Whisper, which takes audio at 16 kHz.

        Args:
            bins: The number of mel filters: 128 for large-v3 and its turbo, and 80 for the other
                models.
            layout: "time" gives `features`, `[time, bins]`. "model" gives `input_features`,
                `[bins, 3000]`, of the audio padded to 30 s, which is what the model takes. Longer
                audio is refused. `PadCollate`'s lengths and mask count the frames that hold audio.
        """
        if layout not in ("time", "model"):
            raise ValueError(f'layout must be "time" or "model", not {layout!r}.')
        made = cls(bins=bins)
        made._style = "whisper"
        made._key = "input_features" if layout == "model" else "features"
        return made

    @classmethod
    def kaldi(cls, bins: int = 80) -> Self:
        """Return Kaldi's default filter bank, without dither, on samples at 16-bit scale.

        Args:
            bins: The number of mel filters.
        """
        made = cls(bins=bins, min_frequency=20.0)
        made._style = "kaldi"
        return made

    @classmethod
    def lhotse(cls, bins: int = 80) -> Self:
        """Return lhotse's default `Fbank`, on which icefall's models are trained.

        Unlike `kaldi()`, it takes samples from -1 to 1, ends its filters 400 Hz below half the
        sample rate, and mirrors the audio's ends, so that there is a frame for each 10 ms.

        Args:
            bins: The number of mel filters.
        """
        made = cls(bins=bins, min_frequency=20.0)
        made._style = "lhotse"
        return made

    def _analysis(self, size: int, hop: int, rate: int) -> Analysis:
        bins, low, high = self._bins, self._low, _highest(self._high, rate)
        if self._style == "kaldi":
            return _kaldi_analysis(size, hop, rate, bins, low, high, _FULL_SCALE)
        if self._style == "lhotse":
            if high - _LHOTSE_MARGIN <= low:
                raise ValueError(
                    f"lhotse's filters don't fit audio at {rate} Hz. Give the dataset "
                    "sample_rate=16_000."
                )
            return _kaldi_analysis(size, hop, rate, bins, low, high - _LHOTSE_MARGIN, 1)
        return _mel_analysis(size, hop, rate, bins, low, high)

    def _extractor(
        self, rate: int, mean: torch.Tensor | None, std: torch.Tensor | None
    ) -> Extractor:
        if self._style == "whisper":
            return WhisperExtractor(rate, self._bins, self._key != "features", mean, std)
        if self._style == "lhotse":
            return LhotseExtractor(*self._analysis_and_scaling(rate, mean, std))
        return super()._extractor(rate, mean, std)


def _highest(frequency: float | None, rate: int) -> float:
    if frequency is not None and frequency > rate / 2:
        raise ValueError(
            f"max_frequency={frequency} is over half of this audio's sample rate, {rate} Hz."
        )
    return rate / 2 if frequency is None else frequency
