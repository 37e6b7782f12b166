"""From a row of an index to a request for its audio."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from torchdata_ext.audio import formats
from torchdata_ext.audio.recording import AudioMismatch, ByteRange, Damaged, Recording
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted
from torchdata_ext.core.errors import DataError
from torchdata_ext.kernels.pcm import MEAN
from torchdata_ext.speech.arrays import ArrayField
from torchdata_ext.speech.locations import RowLocations, UtterancePlace
from torchdata_ext.speech.manifests.index import CorpusIndex
from torchdata_ext.speech.manifests.records import MIX
from torchdata_ext.speech.request import (
    AS_RECORDED,
    SLACK,
    AudioForm,
    AudioRequest,
    Crop,
    LineReading,
    SegmentBounds,
    raw_rate,
    wrong_length,
)

_BOUNDS = ("offset", "end", "first_sample", "end_sample", "may_be_cut", "implied_start")
_SPOT_CHECKS = 8
_AS_STORED = AudioForm()


class Corpus(RowLocations):
    """A corpus finds the audio of each row of an index, and what the row's line says of it.

    Its methods raise `Damaged`, which `error` turns into words for the user. `audio_fields` has a
    corpus for each further field of audio, which is cut like its `parent`, and `array_fields` has a
    reader for each field of arrays. With those, there may be no audio.
    """

    def __init__(
        self,
        index: CorpusIndex,
        raw_rate: int,
        use_mmap: bool = False,
        parent: "Corpus | None" = None,
    ) -> None:
        super().__init__(index, use_mmap=use_mmap)
        self._raw_rate, self._parent = raw_rate, parent
        self._bounds = {role: index.times[role] for role in _BOUNDS if role in index.times}
        self._picks_or_resamples = not {"channel", "side", "rate"}.isdisjoint(index.times)
        self.audio_fields: dict[str, Corpus] = {}
        for name, field in index.audio_fields.items():
            self.audio_fields[name] = Corpus(field, raw_rate, use_mmap, self)
        self.array_fields = {
            name: ArrayField(name, one) for name, one in index.array_fields.items()
        }
        self.has_audio = not self.array_fields or bool(index.is_in_a_file().any())

    def begin_batch(self, rows: Sequence[int], is_cropped: bool = False) -> None:
        """Start fetching remote rows, and raise `DataError` if a row's container has changed."""
        self.fetch_ahead(
            rows,
            lambda row: is_cropped or self.segment(row) is not None,
            functools.partial(self._rehearse, is_cropped),
        )
        for field in self.array_fields.values():
            field.fetch_ahead(rows)
        for other in self.audio_fields.values():
            other.begin_batch(rows, is_cropped)

    def end_batch(self, rows: Sequence[int]) -> None:
        """Raise `DataError` if a row's container has changed while it was read."""
        for locations in (self, *self.array_fields.values(), *self.audio_fields.values()):
            locations.check_containers(rows)

    def _rehearse(self, is_cropped: bool, row: int) -> None:
        """Make the reads that a row will make. Where a crop lies isn't known, but its header is."""
        if is_cropped:
            self.stored_size(row)
        else:
            self.request(row).prepare()

    def has(self, row: int) -> bool:
        """Return whether a row has audio, which a row of an audio field may lack."""
        return self.is_in_a_file(row)

    def place(self, row: int) -> UtterancePlace:
        if not self.has_audio:
            for field in self.array_fields.values():
                if field.is_in_a_file(row):
                    return field.place(row)
        return super().place(row)

    def request(
        self,
        row: int,
        form: AudioForm = _AS_STORED,
        speed: float = 1.0,
        crop: Crop | None = None,
        window: SegmentBounds | None = None,
    ) -> AudioRequest:
        """Open a row's recording, check it against its line, and work out what to decode.

        A `window` is read in place of the line's own segment.
        """
        source, segment = self.source(row), self.segment(row)
        is_whole = segment is None and crop is None and window is None
        recording = self.open(row, source, whole=is_whole)
        if segment is None and self._parent is None:  # An audio field may have any length.
            seconds = recording.frames / recording.rate
            error = wrong_length(self.index, row, seconds, is_raw=recording.is_raw)
            if error is not None:
                raise error
        line = AS_RECORDED
        if self._picks_or_resamples:
            line = self._line_reading(row, recording, window)
        return AudioRequest(source, recording, form, window or segment, line, speed, crop)

    def _line_reading(
        self, row: int, recording: Recording, window: SegmentBounds | None
    ) -> LineReading:
        rate, speed, frames = self.rate(row), self.speed(row), self._number("frames", row)
        if window is not None and rate and frames is not None:
            assert window.duration is not None
            frames = round(window.duration / speed * rate)
        channel = self._channel(row, recording.channels)
        return LineReading(channel=channel, rate=rate, speed=speed, frames=frames)

    def open(self, row: int, source: ByteRange, *, whole: bool) -> Recording:
        """Open the recording that a row is in. With `whole`, it may be decoded at once."""
        rate = raw_rate(self.index, row, source.size, self._raw_rate)
        return formats.open_recording(source, rate, whole=whole)

    def stored_size(self, row: int) -> tuple[int, int]:
        """Return the frames and the rate of the whole recording that a row is in."""
        source = self.source(row)
        return formats.measure(source, raw_rate(self.index, row, source.size, self._raw_rate))

    def segment(self, row: int) -> SegmentBounds | None:
        """Return a row's segment, or None unless its line says where to start or end."""
        if not self._bounds:
            return None
        times = {role: values.item(row) for role, values in self._bounds.items()}
        times = {role: value for role, value in times.items() if not math.isnan(value)}
        if not times:
            return None
        duration = self.index.times["duration"].item(row)
        if not math.isnan(duration):
            times["duration"] = duration
        if self._parent is not None and "implied_start" in times:
            frames, rate = self._parent.stored_size(row)
            if frames / rate <= duration + SLACK:
                return None
        if self._parent is not None and {"first_sample", "end_sample"} & set(times):
            # The samples are counted at the rate of the sample's own audio, which may not be ours.
            _, rate = self._parent.stored_size(row)
            for samples, seconds in (("first_sample", "offset"), ("end_sample", "end")):
                if samples in times:
                    times[seconds] = times.pop(samples) / rate
            times.pop("duration", None)
        return SegmentBounds(**times)

    def _number(self, role: str, row: int) -> int | None:
        values = self.index.times.get(role)
        if values is None or math.isnan(values.item(row)):
            return None
        return int(values.item(row))

    def rate(self, row: int) -> int | None:
        """Return the rate at which a row's line wants its audio decoded, if it names one."""
        return self._number("rate", row)

    def speed(self, row: int) -> float:
        """Return the factor by which a row's line wants its audio played faster."""
        speeds = self.index.times.get("speed")
        return 1.0 if speeds is None or math.isnan(speeds.item(row)) else speeds.item(row)

    def named_channel(self, row: int) -> int | None:
        """Return the channel that a row's line names, which may be `MIX`."""
        channel = self._number("channel", row)
        return self._number("side", row) if channel is None else channel

    def _channel(self, row: int, channels: int) -> int | None:
        """Return the one of so many channels that a row picks, or `MEAN`, or None for all."""
        channel = self.named_channel(row)
        if channel is None or (channels == 1 and self._parent is not None):
            return None
        if channels == 1 and self._number("one_of_sides", row):
            raise AudioMismatch(
                "it is mono, and the manifest names it with several channels, whose texts would "
                "all get their mix",
                "Give the file that has them apart, or pass columns={'channel': None} if they are "
                "no channels.",
            )
        # Calls that were split into a file for each side still have their column.
        if channels == 1 and (channel <= 0 or self._number("channel", row) is None):
            return None
        if channel < channels:
            return MEAN if channel == MIX else channel
        raise Damaged(
            f"its line picks channel {channel}, counted from 0, and it has "
            f"{counted(channels, 'channel')} (columns={{'channel': None}} ignores that column)"
        )

    def seconds(self, row: int) -> float:
        """Measure a row's duration."""
        frames, rate = self.stored_size(row)
        segment = self.segment(row)
        if segment is not None:
            _, frames = segment.locate(frames, rate)
        return frames / rate / self.speed(row)

    def recording_seconds(self, row: int) -> float:
        """Measure the whole recording that a row is in."""
        frames, rate = self.stored_size(row)
        return frames / rate

    def start(self, row: int) -> float:
        """Return the second of its recording at which a row starts. Few need the header for it."""
        segment = self.segment(row)
        if segment is None:
            return 0.0
        if segment.first_sample is None and segment.may_be_cut is None:
            return segment.offset or 0.0
        frames, rate = self.stored_size(row)
        return segment.locate(frames, rate)[0] / rate

    def spot_check(self) -> None:
        """Try a few rows whose lines may mean something else, so that a wide fault shows now."""
        for role in ("described", "one_of_sides"):
            rows = np.flatnonzero(self.index.times.get(role, np.empty(0)) > 0)
            for row in rows[:: len(rows) // _SPOT_CHECKS + 1].tolist():
                try:
                    self.try_row(row)
                except AudioMismatch as problem:
                    raise self.error(row, problem) from None
                except Damaged:  # Reading it reports that, where it can be skipped.
                    continue

    def try_row(self, row: int) -> None:
        """Raise if a row's audio doesn't fit its line, and decode no more than its first frame."""
        self.request(row, crop=Crop(0, 0)).prepare()

    def stated_durations(self) -> Array:
        """Return each row's seconds as the manifest gives them, or NaN, in a new array."""
        times = self.index.times
        durations = times["duration"].copy()
        if "end" in times:
            spans = times["end"] - np.nan_to_num(times.get("offset", 0))
            durations = np.where(np.isnan(spans), durations, np.maximum(spans, 0))
        for role in {"first_sample", "end_sample"} & set(times):
            # SpeechBrain's may be that of the whole file.
            durations[~np.isnan(times[role])] = np.nan
        if "frames" in times:
            durations = np.where(times["frames"] >= 0, times["frames"] / times["rate"], durations)
        return durations

    def durations(self) -> tuple[Array, list[DataError]]:
        """Return each row's seconds, and the errors of those that count as 0.

        Without audio, they are NaN where the manifest has none.
        """
        if not self.has_audio:
            return self.stated_durations(), []
        self.spot_check()
        return self._completed(self.stated_durations(), self.seconds, "Reading durations")
