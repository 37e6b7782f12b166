"""The arithmetic of segments, crops, speeds and sample rates."""

import math

import numpy as np

from torchdata_ext.audio.formats import check_rates, resample
from torchdata_ext.audio.recording import AudioMismatch
from torchdata_ext.core.arrays import Array
from torchdata_ext.speech.manifests.index import CorpusIndex

SLACK = 0.15
"""The seconds by which rounding and a lossy format's padding may change a length."""

OVERSHOOT = 0.5
"""The seconds by which a segment may pass the end of its recording, as in Kaldi."""

_ROUNDING = 1e-6  # Keeps a product such as 0.29 * 100 from falling short of the integer that it stands for.
_MOST_MISSING = 8  # Frames that a crop can lack by rounding, if its line resamples it before the dataset does.


def margin(stated: float) -> float:
    """Return the seconds by which a recording may differ from its stated duration."""
    return 0.05 * stated + SLACK


def wrong_length(index: CorpusIndex, row: int, seconds: float, *, is_raw: bool = False) -> AudioMismatch | None:
    """Return the error for a row that is read whole and lasts this long, unless that fits its line."""
    stated = index.times["duration"].item(row)
    if is_raw and abs(seconds - stated) > margin(stated):
        return AudioMismatch(
            f"it has no header, and lasts {seconds:,.2f} s at the rate assumed, but its manifest gives {stated:,.2f} s",
            "Pass its true rate as raw_sample_rate=, or columns={'duration': None} if the durations are wrong.",
        )
    if seconds < stated - margin(stated):
        return AudioMismatch(
            f"it lasts {seconds:,.2f} s, but its manifest gives {stated:,.2f} s",
            "If it is cut short, copy it again. If the durations are wrong, pass columns={'duration': None}.",
        )
    if "described" in index.times and 0 < (described := index.times["described"].item(row)) < seconds - OVERSHOOT:
        return AudioMismatch(
            f"it lasts {seconds:,.2f} s, but its metadata has a segment of {described:,.2f} s",
            "To cut it, pass columns={'offset': ..., 'end': ...}. To read it whole, pass columns={'offset': None}.",
        )
    return None


def raw_rate(index: CorpusIndex, row: int, nbytes: int, default: int) -> int:
    """Return the rate of 16-bit audio without a header: its line's, unless its duration only fits the `default`."""
    if "raw_rate" not in index.times or math.isnan(own := index.times["raw_rate"].item(row)):
        return default
    stated = index.times["duration"].item(row)
    return default if abs(nbytes / 2 / default - stated) < abs(nbytes / 2 / own - stated) else int(own)


class Take:
    """A take is one reading of a recording: at some rate and speed, and perhaps only a piece of it.

    Args:
        rate: The rate to give, or None for the stored one.
        crop: The seconds to give, or None for all.
        place: Where the piece lies among all that are possible, from 0 to below 1.
    """

    __slots__ = ("_filled", "_needed", "_place", "_start", "crop", "rate", "speed")

    def __init__(self, rate: int | None, speed: float = 1.0, crop: float | None = None, place: float = 0.0) -> None:
        self.rate, self.speed, self.crop, self._place = rate, speed, crop, place
        self._start: float | None = None
        self._filled = False
        self._needed = 0.0  # The seconds that another recording must have for every piece of this one to be in it.

    def alongside(self, rate: int) -> "Take":
        """Return the take for another recording of the same sample. It starts at the same moment as this one did."""
        other = Take(rate, self.speed, self.crop)
        other._start, other._needed = self._start, self._needed
        return other

    def _cropped(self, rate: int) -> int:
        assert self.crop is not None
        return max(1, int(self.crop * (self.rate or rate) + _ROUNDING))

    def piece(self, frames: int, rate: int) -> tuple[int, int]:
        """Return the first frame and the number of frames that the crop needs, out of so many at the stored rate."""
        wanted = math.ceil(self._cropped(rate) * rate * self.speed / (self.rate or rate) - _ROUNDING)
        if self._start is None:
            self._start = int(self._place * (max(frames - wanted, 0) + 1)) / rate
            self._needed = frames / rate if frames > wanted else 0
        elif frames / rate < self._needed - SLACK:
            raise AudioMismatch(
                f"it lasts {frames / rate:.2f} s, and crop= would cut it at the same moment as audio of "
                f"{self._needed:.2f} s",
                "For a clip of its own, such as an enrolment, leave out crop= and cut the audio in a transform.",
            )
        first = min(round(self._start * rate), frames)
        self._filled = frames - first >= wanted
        return first, min(wanted, frames - first)

    def resamples(self, rate: int) -> bool:
        return self.speed != 1 or self.rate not in (None, rate)

    def frames(self, decoded: int, rate: int) -> int:
        """Return the frames that come out of so many decoded ones."""
        new_rate = self.rate or rate
        check_rates(rate, new_rate)
        if self.speed == 1:
            frames = (2 * decoded * new_rate + rate) // (2 * rate)  # The nearest number, as soxr gives it.
        else:  # Rounded down, so that it never passes what `durations` promised.
            frames = int(decoded * new_rate / (rate * self.speed) + _ROUNDING)
        if self.crop is None:
            return frames
        cropped = self._cropped(rate)
        return cropped if self._filled and frames >= cropped - _MOST_MISSING else min(frames, cropped)

    def finish(self, audio: Array, rate: int) -> Array:
        """Bring decoded audio, with time on its first axis, to the rate, the speed and the length of this take."""
        frames = self.frames(len(audio), rate)
        if self.resamples(rate):  # Playing faster is resampling from a rate that is higher than the true one.
            audio = resample(audio, rate if self.speed == 1 else rate * self.speed, self.rate or rate)
        if len(audio) < frames:
            return np.pad(audio, [(0, frames - len(audio))] + [(0, 0)] * (audio.ndim - 1))
        return audio[:frames]
