"""Which frames of a recording a sample needs, and what becomes of them.

All arithmetic on frames is here: a line's segment, a crop, a speed and the sample rates. So is the
comparison of a recording's length with its line's. Where they differ much, the text isn't its own.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from torchdata_ext.audio.recording import (
    AudioMismatch,
    ByteRange,
    Damaged,
    Recording,
    too_few,
    with_channel,
)
from torchdata_ext.audio.wav import PcmRecording, brief_floats
from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels.features import Extractor
from torchdata_ext.kernels.pcm import MEAN
from torchdata_ext.speech.manifests.index import CorpusIndex

SLACK = 0.15
"""The seconds by which rounding and a lossy format's padding may change a length."""

OVERSHOOT = 0.5
"""The seconds by which a segment may pass the end of its recording, as in Kaldi."""

Short = Literal["repeat", "pad"] | None

_ROUNDING = 1e-6  # Keeps a product such as 0.29 * 100 from falling short of its integer.
_MOST_MISSING = 8  # Frames that a crop can lack by rounding, if it is resampled twice.


def margin(stated: float) -> float:
    """Return the seconds by which a recording may differ from its stated duration."""
    return 0.05 * stated + SLACK


def wrong_length(
    index: CorpusIndex, row: int, seconds: float, *, is_raw: bool = False
) -> AudioMismatch | None:
    """Return the error for a whole recording that lasts this long, unless that fits its line."""
    stated = index.times["duration"].item(row)
    if is_raw and abs(seconds - stated) > margin(stated):
        return AudioMismatch(
            f"it has no header, and lasts {seconds:,.2f} s at the rate assumed, but its manifest "
            f"gives {stated:,.2f} s",
            "Pass its true rate as raw_sample_rate=, or columns={'duration': None} if the "
            "durations are wrong.",
        )
    if seconds < stated - margin(stated):
        return AudioMismatch(
            f"it lasts {seconds:,.2f} s, but its manifest gives {stated:,.2f} s",
            "If it is cut short, copy it again. If the durations are wrong, pass "
            "columns={'duration': None}.",
        )
    described = index.times["described"].item(row) if "described" in index.times else 0
    if 0 < described < seconds - OVERSHOOT:
        return AudioMismatch(
            f"it lasts {seconds:,.2f} s, but its metadata has a segment of {described:,.2f} s",
            "To cut it, pass columns={'offset': ..., 'end': ...}. To read it whole, pass "
            "columns={'offset': None}.",
        )
    return None


def raw_rate(index: CorpusIndex, row: int, nbytes: int, default: int) -> int:
    """Return the rate of headerless audio: its line's, unless only `default` fits its duration."""
    if "raw_rate" not in index.times or math.isnan(own := index.times["raw_rate"].item(row)):
        return default
    stated = index.times["duration"].item(row)
    samples = nbytes / 2
    if abs(samples / default - stated) < abs(samples / own - stated):
        return default
    return int(own)


class AudioForm(NamedTuple):
    """This is the form in which audio is wanted. By default it is `[time, channels]`, as stored."""

    rate: int | None = None
    mono: bool = False
    channels_first: bool = False


class SegmentBounds(NamedTuple):
    """These are the bounds that a line gives, in seconds unless they are named for samples.

    The last two are marks, which count if they have any number. `Block.times` describes them.
    """

    offset: float | None = None
    end: float | None = None
    duration: float | None = None
    first_sample: float | None = None
    end_sample: float | None = None
    may_be_cut: float | None = None
    implied_start: float | None = None

    def locate(self, frames: int, rate: int) -> tuple[int, int]:
        """Return the segment's first frame and its number of frames, in a recording of so many."""
        offset = self.offset
        if self.implied_start is not None:
            assert self.duration is not None
            if abs(frames / rate - self.duration) <= SLACK:
                return 0, frames  # It is a whole file, whose duration was rounded.
            offset = 0
        first = round((offset or 0) * rate if self.first_sample is None else self.first_sample)
        if self.end_sample is not None:
            stop = round(self.end_sample)
        elif self.end is not None:
            stop = round(self.end * rate)
        elif self.duration is not None and offset is not None:
            stop = first + round(self.duration * rate)
        else:
            stop = frames
        if self.may_be_cut is not None and abs(stop - first - frames) < min(0.1 * rate, first / 4):
            return 0, frames  # The file is as long as the segment, which can't start within it.
        if first > min(stop, frames) or stop > frames + OVERSHOOT * rate:
            raise Damaged(
                f"its segment is from {first / rate:g} to {stop / rate:g} s, in audio of "
                f"{frames / rate:g} s (columns={{'offset': None}} reads files that are already cut)"
            )
        return first, min(stop, frames) - first


class LineReading(NamedTuple):
    """This is how a line wants its recording read, before the dataset's own options apply."""

    channel: int | None = None
    """One channel, or `MEAN`, or None for all."""
    rate: int | None = None
    speed: float = 1.0
    frames: int | None = None
    """How many it says that this gives, which may be rounded another way than ours."""


AS_RECORDED = LineReading()


class Crop:
    """A crop is one sample's random piece. All its recordings are cut at the moment of the first.

    Args:
        seconds: The length of the piece.
        draw: Where the piece lies among all that are possible, from 0 to below 1.
        short: How shorter audio is brought to that length, if it is.
    """

    def __init__(self, seconds: float, draw: float, short: Short = None) -> None:
        self.seconds, self._draw, self.short = seconds, draw, short
        self._start: float | None = None
        self._needed = 0.0  # The seconds that another recording needs to hold any piece.
        self._period: int | None = None

    def first_frame(self, frames: int, rate: int, wanted: int) -> int:
        """Return where a piece of `wanted` frames starts, in audio of so many."""
        if self._start is None:
            self._start = int(self._draw * (max(frames - wanted, 0) + 1)) / rate
            self._needed = frames / rate if frames > wanted else 0
        elif frames / rate < self._needed - SLACK:
            raise AudioMismatch(
                f"it lasts {frames / rate:.2f} s, and crop= would cut it at the same moment as "
                f"audio of {self._needed:.2f} s",
                "For a clip of its own, such as an enrolment, leave out crop= and cut the audio "
                "in a transform.",
            )
        return min(round(self._start * rate), frames)

    def period(self, frames: int, rate: int) -> int:
        """Return after how many frames audio of so many repeats.

        One that is about as long as the first repeats with it, or they would drift apart.
        """
        if self._period is None:
            self._period = frames
        return self._period if abs(frames - self._period) <= SLACK * rate else frames


class AudioRequest:
    """A request is one reading of a recording. Its result's `shape` is known before it is decoded.

    It decodes `count` frames from `first` on, and gives `frames` of them at `rate`.

    Args:
        segment: The part of the recording that its line means, or None for all.
    """

    _audio: Array | None = None
    """What `prepare` has decoded."""
    _short: Short = None
    """How the audio is lengthened, if it is shorter than its crop."""

    def __init__(
        self,
        source: ByteRange,
        recording: Recording,
        form: AudioForm,
        segment: SegmentBounds | None = None,
        line: LineReading = AS_RECORDED,
        speed: float = 1.0,
        crop: Crop | None = None,
    ) -> None:
        self.source, self.recording = source, recording
        self._form, self._line, self._speed = form, line, speed
        self._channel = MEAN if line.channel is None and form.mono else line.channel
        self._line_rate = line.rate or recording.rate
        self.rate = form.rate or self._line_rate
        keeps_rate = recording.rate == self._line_rate == self.rate
        self._resamples = not (keeps_rate and speed == line.speed == 1)
        self.first, self.count = 0, recording.frames
        if segment is not None:
            self.first, self.count = segment.locate(recording.frames, recording.rate)
        self.frames = self._frames_out() if crop is None else self._narrow_to(crop)
        self._own_frames = self._period = self.frames
        if crop is not None and crop.short:
            if crop.short == "repeat":
                self._period = crop.period(self.frames, self.rate)
            if min(self.frames, self._period) < self._frames_in(crop):
                self._short, self.frames = crop.short, self._frames_in(crop)
        self._is_as_stored = not self._resamples and self._short is None

    def _frames_in(self, crop: Crop) -> int:
        return max(1, int(crop.seconds * self.rate + _ROUNDING))

    def _narrow_to(self, crop: Crop) -> int:
        """Decode no more than a crop needs, and return the frames that come out."""
        stored_rate = self.recording.rate
        cropped = self._frames_in(crop)
        speed = self._line.speed * self._speed
        wanted = math.ceil(cropped * stored_rate * speed / self.rate - _ROUNDING)
        skipped = crop.first_frame(self.count, stored_rate, wanted)
        self.first += skipped
        self.count = min(wanted, self.count - skipped)
        frames = self._frames_out()
        if self.count == wanted and frames >= cropped - _MOST_MISSING:
            return cropped
        return min(frames, cropped)

    def _frames_out(self) -> int:
        if not self._resamples:
            return self.count
        frames = _resampled_length(
            self.count, self.recording.rate, self._line_rate, self._line.speed
        )
        stated = self._line.frames
        if stated is not None and abs(frames - stated) <= _MOST_MISSING:
            frames = stated
        return _resampled_length(frames, self._line_rate, self.rate, self._speed)

    @property
    def shape(self) -> tuple[int, ...]:
        if self._form.mono:
            return (self.frames,)
        channels = self.recording.channels if self._channel is None else 1
        if self._form.channels_first:
            return channels, self.frames
        return self.frames, channels

    def prepare(self) -> None:
        """Do what can't wait for the batch: ask for remote bytes, or decode what isn't direct."""
        if not self.recording.is_direct(self.count):
            self._audio = self._decoded(_new_floats)
        elif self.source.is_remote:
            self.recording.expect(self.source, self.first, self.count)

    def read(self) -> Array:
        """Return the audio in an array of its own."""
        self.prepare()
        audio = self._decoded(_new_floats)
        if not self._form.mono:
            audio = audio if self._channel is None else audio[:, None]
            audio = audio.T if self._form.channels_first else audio
        return np.ascontiguousarray(audio)

    def read_into(self, out: Array, stream: bool) -> None:
        """Write the audio to `out`. With `stream`, that is part of a large batch."""
        if not self._form.mono:
            out = out.T if self._form.channels_first else out
            out = out if self._channel is None else out[:, 0]
        if self._audio is None and self._is_as_stored:
            channel = self._channel
            self.recording.read_into(self.source, self.first, self.count, channel, out, stream)
        else:
            out[...] = self._decoded(brief_floats)

    def features_into(self, out: Array, extractor: Extractor) -> None:
        """Write the features of mono audio to `out`, from the stored samples if a kernel can."""
        recording = self.recording
        is_as_stored = recording.channels == 1 and self._is_as_stored
        if is_as_stored and isinstance(recording, PcmRecording):
            dtype = recording.dtype
            if extractor.is_compiled(dtype):

                def kernel(samples: memoryview) -> None:
                    extractor.from_stored(samples, dtype, out)

                return recording.run(self.source, self.first, self.count, kernel)
        extractor.from_floats(self._decoded(brief_floats), out)

    def _decoded(self, allocate: Callable[[int], Array]) -> Array:
        """Return `[frames]` of one channel or `[frames, channels]`. `allocate` gives a vector."""
        if self._audio is not None:
            return self._audio
        recording, source, channel = self.recording, self.source, self._channel
        if channel is not None and recording.is_direct(self.count):
            audio = allocate(self.count)
            recording.read_into(source, self.first, self.count, channel, audio)
        else:
            audio = with_channel(recording.read(source, self.first, self.count), channel)
        if len(audio) != self.count:
            raise too_few(len(audio), self.count)
        if self._resamples:
            audio = self._resampled(audio)
        if self._short == "repeat" and self._period:
            return np.resize(_fitted(audio, self._period), (self.frames, *audio.shape[1:]))
        return audio if self._short is None else _fitted(audio, self.frames)

    def _resampled(self, audio: Array) -> Array:
        import soxr

        # Playing faster is resampling from a rate that is higher than the true one.
        if self._line.speed != 1 or self._line_rate != self.recording.rate:
            audio = soxr.resample(audio, self.recording.rate * self._line.speed, self._line_rate)
        if self._speed != 1 or self.rate != self._line_rate:
            audio = soxr.resample(audio, self._line_rate * self._speed, self.rate)
        return _fitted(audio, self._own_frames)


def _fitted(audio: Array, frames: int) -> Array:
    """Return audio that is cut to so many frames, or followed by silence up to them."""
    missing = frames - len(audio)
    if missing > 0:
        return np.concatenate([audio, np.zeros((missing, *audio.shape[1:]), np.float32)])
    return audio[:frames]


def _new_floats(count: int) -> Array:
    return np.empty(count, np.float32)


def _resampled_length(frames: int, rate: int, new_rate: int, speed: float) -> int:
    if rate * min(speed, 1) * 100 < new_rate:  # One wrong byte must not ask for gigabytes.
        raise Damaged(f"its header gives a rate of {rate:g} Hz")
    if speed == 1:
        return (2 * frames * new_rate + rate) // (2 * rate)  # The nearest, as soxr gives it.
    # Rounded down, so that it never passes what `durations` promised.
    return int(frames * new_rate / (rate * speed) + _ROUNDING)
