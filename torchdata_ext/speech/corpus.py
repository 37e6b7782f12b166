"""From a row of an index to a request for its audio."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from torchdata_ext.audio import formats
from torchdata_ext.audio.recording import AudioMismatch, ByteRange, Damaged, Recording
from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted, progress
from torchdata_ext.core.errors import DataError
from torchdata_ext.kernels.pcm import MEAN
from torchdata_ext.speech.containers import Folder
from torchdata_ext.speech.manifests.index import NOWHERE, CorpusIndex
from torchdata_ext.speech.manifests.records import MIX
from torchdata_ext.speech.remote import LooseObjects, RemoteAudio, has_loose_objects
from torchdata_ext.speech.request import (
    SLACK,
    AudioForm,
    AudioRequest,
    Crop,
    SegmentBounds,
    raw_rate,
    wrong_length,
)
from torchdata_ext.storage.fileset import FileSet
from torchdata_ext.storage.local import LocalFile
from torchdata_ext.system.machine import descriptor_limit

_MOST_KEPT = 512
_BOUNDS = ("offset", "end", "first_sample", "end_sample", "may_be_cut", "implied_start")
_SPOT_CHECKS = 8
_AS_STORED = AudioForm()

UtterancePlace = tuple[str, str, int]
"""An utterance's file, the word "utterance" and its number, as a crash report gives them."""


class Corpus:
    """A corpus finds the audio of each row of an index, and what the row's line says of it.

    Its methods raise `Damaged`, which `error` turns into words for the user. `audio_fields` has a
    corpus for each further field of audio, which is cut like its `parent`.
    """

    def __init__(
        self,
        index: CorpusIndex,
        raw_rate: int,
        use_mmap: bool = False,
        parent: "Corpus | None" = None,
    ) -> None:
        self.index, self._raw_rate, self._parent = index, raw_rate, parent
        self._bounds = {role: index.times[role] for role in _BOUNDS if role in index.times}
        self._picks_or_resamples = not {"channel", "side", "rate"}.isdisjoint(index.times)
        self.audio_fields: dict[str, Corpus] = {}
        for name, field in index.audio_fields.items():
            self.audio_fields[name] = Corpus(field, raw_rate, use_mmap, self)
        self._files = files = FileSet(use_mmap=use_mmap)
        self._file_of: dict[int, int] = {}
        for number, place in enumerate(index.places):
            if not isinstance(place, Folder):
                self._file_of[number] = files.add(place.stamp)
        total = sum(stamp.size for stamp in files.stamps)
        self._access = {
            number: (
                functools.partial(files.source, file),
                functools.partial(files.lend, total, file),
            )
            for number, file in self._file_of.items()
        }
        """For each container, the `open` and the `lend` of a `ByteRange` in it."""
        loose = LooseObjects(index) if has_loose_objects(index) else None
        if loose is not None:
            files.add_remote_bytes(loose.nbytes)
        self.is_remote = files.is_remote
        self._remote = RemoteAudio(index, files.remote, loose) if files.is_remote else None
        self._kept_descriptors = min(descriptor_limit() // 4, _MOST_KEPT)

    def begin_batch(self, rows: Sequence[int], is_cropped: bool = False) -> None:
        """Start fetching remote rows, and raise `DataError` if a row's container has changed."""
        if self._file_of or self._remote:
            places = set(map(self.index.place.__getitem__, rows))
            self._files.note_batch()
            self._files.check([self._file_of[place] for place in places if place in self._file_of])
        if self._remote:
            self._remote.fetch_ahead(
                filter(self.has, rows),
                lambda row: is_cropped or self.segment(row) is not None,
                functools.partial(self._rehearse, is_cropped),
            )
        for other in self.audio_fields.values():
            other.begin_batch(rows, is_cropped)

    def _rehearse(self, is_cropped: bool, row: int) -> None:
        """Make the reads that a row will make. Where a crop lies isn't known, but its header is."""
        if is_cropped:
            self.stored_size(row)
        else:
            self.request(row).prepare()

    def has(self, row: int) -> bool:
        """Return whether a row has audio, which a row of an audio field may lack."""
        return self.index.place[row] != NOWHERE

    def place(self, row: int) -> UtterancePlace:
        index = self.index
        path, entry = index.path(row), index.entry[row]
        if not entry:
            return path, "utterance", row + 1
        member = index.names[row]
        if member:
            return f"{path}#{member}", "utterance", row + 1
        return path, "utterance", entry

    def where(self, row: int) -> str:
        return "{}, {} {}".format(*self.place(row)).replace("\n", "\\n")

    def mark(self, row: int) -> None:
        fetch.mark(*self.place(row))

    def error(self, row: int, problem: Damaged) -> DataError:
        return DataError(f"{self.where(row)}: {problem}. {problem.remedy}")

    def request(
        self,
        row: int,
        form: AudioForm = _AS_STORED,
        speed: float = 1.0,
        crop: Crop | None = None,
    ) -> AudioRequest:
        """Open a row's recording, check it against its line, and work out what to decode."""
        source, segment = self.source(row), self.segment(row)
        recording = self.open(row, source, whole=segment is None and crop is None)
        if segment is None:
            self._check_length(row, recording)
        channel = line_rate = None
        if self._picks_or_resamples:
            channel = self._channel(row, recording.channels)
            line_rate = self.rate(row)
        return AudioRequest(
            source,
            recording,
            form,
            segment=segment,
            channel=channel,
            line_rate=line_rate,
            speed=speed,
            crop=crop,
        )

    def source(self, row: int) -> ByteRange:
        """Return the bytes of the recording that a row is in."""
        index = self.index
        remote = self._remote.source(row) if self._remote else None
        if remote is not None:
            return remote
        number = index.place[row]
        place = index.places[number]
        if isinstance(place, Folder):
            return self._loose_source(index.path(row))
        open_file, lend = self._access[number]
        start, size = index.extent(row)
        return ByteRange(open_file, start, size, place.is_seqbin, lend)

    def _loose_source(self, path: str) -> ByteRange:
        file = LocalFile(path)
        # It stays open until it is read, unless its number shows that a batch holds many already.
        if file.fd < self._kept_descriptors:
            return ByteRange(lambda: file, 0, file.size, may_be_raw=False)
        return ByteRange(functools.partial(LocalFile, path), 0, file.size, may_be_raw=False)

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

    def _check_length(self, row: int, recording: Recording) -> None:
        """Raise unless a whole recording fits its line. An audio field may have any length."""
        if self._parent is None:
            seconds = recording.frames / recording.rate
            error = wrong_length(self.index, row, seconds, is_raw=recording.is_raw)
            if error is not None:
                raise error

    def seconds(self, row: int) -> float:
        """Measure a row's duration."""
        frames, rate = self.stored_size(row)
        segment = self.segment(row)
        if segment is not None:
            _, frames = segment.locate(frames, rate)
        return frames / rate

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
        return durations

    def durations(self, measured: Array | None) -> tuple[Array, list[DataError]]:
        """Return each row's seconds, and the errors of those that count as 0.

        Args:
            measured: The seconds of the rows whose headers have been read already, and else NaN.
        """
        self.spot_check()
        durations, errors = self.stated_durations(), []
        if measured is not None:
            np.copyto(durations, measured, where=np.isnan(durations))
        unknown = np.flatnonzero(np.isnan(durations))
        for row in progress(map(int, unknown), "Reading durations", "utterance", len(unknown)):
            try:
                durations[row] = self.seconds(row)
            except Damaged as problem:
                durations[row] = 0
                errors.append(self.error(row, problem))
        return durations, errors
