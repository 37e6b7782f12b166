"""Reading the audio of an index's rows."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchdata_ext.audio import formats
from torchdata_ext.audio.formats import Direct, Encoded, Flac, Pcm
from torchdata_ext.audio.recording import AudioMismatch, ByteRange, Cut, Damaged
from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted, progress
from torchdata_ext.core.errors import DataError
from torchdata_ext.kernels.pcm import MEAN
from torchdata_ext.speech.containers import Folder
from torchdata_ext.speech.manifests.index import NOWHERE, CorpusIndex
from torchdata_ext.speech.manifests.records import MIX
from torchdata_ext.speech.remote import LooseObjects, RemoteAudio, has_loose_objects
from torchdata_ext.speech.request import OVERSHOOT, SLACK, raw_rate, wrong_length
from torchdata_ext.storage.fileset import FileSet
from torchdata_ext.storage.local import LocalFile
from torchdata_ext.storage.open_files import descriptor_limit

_MOST_KEPT = 512
_BOUNDS = ("offset", "end", "first_sample", "end_sample", "may_be_cut", "implied_start")
_SPOT_CHECKS = 8

UtterancePlace = tuple[str, str, int]
"""An utterance's file, the word "utterance" and its number, as a crash report gives them."""


class OneChannel(NamedTuple):
    """This is one channel of a recording, or the `MEAN` of all, which is read as if it were a mono recording."""

    whole: Direct
    channel: int
    span: ByteRange
    frames: int
    rate: int
    channels: int = 1

    def size(self) -> tuple[int, int]:
        return self.frames, self.rate

    def read_into(self, out: Array, channel: int = MEAN, stream: bool = False) -> None:
        """Fill a float32 vector, or a matrix of `[frames, 1]`."""
        self.whole.read_into(out if out.ndim == 1 else out[:, 0], self.channel, stream)


Sized = Direct | OneChannel
"""The clips that are already as their line wants them, and can be decoded straight into a batch."""


class Corpus:
    """A corpus finds, cuts and decodes the audio of each row of an index.

    Its methods raise `Damaged`, which `error` turns into words for the user. `audio_fields` has a corpus for each
    further field of audio, which is cut like its `parent`.
    """

    def __init__(
        self, index: CorpusIndex, raw_rate: int, use_mmap: bool = False, parent: "Corpus | None" = None
    ) -> None:
        self.index, self._raw_rate, self._parent = index, raw_rate, parent
        self._bounds = {role: index.times[role] for role in _BOUNDS if role in index.times}
        self._changes = not {"channel", "side", "rate"}.isdisjoint(index.times)
        self.audio_fields = {name: Corpus(one, raw_rate, use_mmap, self) for name, one in index.audio_fields.items()}
        self._files = files = FileSet(use_mmap=use_mmap)
        self._file_of = {k: files.add(one.stamp) for k, one in enumerate(index.places) if not isinstance(one, Folder)}
        self._bytes = sum(stamp.size for stamp in files.stamps)
        if loose := LooseObjects(index) if has_loose_objects(index) else None:
            files.add_remote_bytes(loose.nbytes)
        self.is_remote = files.is_remote
        self._remote = RemoteAudio(index, files.remote, loose) if files.is_remote else None
        self._kept_descriptors = min(descriptor_limit() // 4, _MOST_KEPT)

    def check(self, rows: Sequence[int], is_cropped: bool = False) -> None:
        """Begin a batch. Raise `DataError` if the container of any of its rows has changed since it was indexed."""
        if (file_of := self._file_of) or self._remote:
            places = set(map(self.index.place.__getitem__, rows))
            self._files.note_batch()
            self._files.check([file_of[place] for place in places if place in file_of])
        if self._remote:
            rehearse = functools.partial(self._rehearse, is_cropped)
            self._remote.fetch_ahead(filter(self.has, rows), lambda row: is_cropped or bool(self.cut(row)), rehearse)
        for other in self.audio_fields.values():
            other.check(rows, is_cropped)

    def _rehearse(self, is_cropped: bool, row: int) -> None:
        """Make the reads that a row's segment will make. Where a crop lies isn't known yet, but its header is."""
        clip = self.clip(row)
        if isinstance(clip, Encoded):
            clip.size() if is_cropped else clip.decode(self.cut(row))
        elif not is_cropped:
            self.expect(clip)

    def expect(self, clip: Sized | Encoded) -> None:
        """Start fetching a clip's samples if they are remote and uncompressed. They are then read in small blocks."""
        if self._remote and isinstance(pcm := clip.whole if isinstance(clip, OneChannel) else clip, Pcm):
            pcm.span.open().expect(*pcm.extent)

    def has(self, row: int) -> bool:
        """Return whether a row has audio, which a row of an audio field may lack."""
        return self.index.place[row] != NOWHERE

    def place(self, row: int) -> UtterancePlace:
        index = self.index
        path, entry = index.path(row), index.entry[row]
        member = index.names[row] if entry else ""
        return f"{path}#{member}" if member else path, "utterance", row + 1 if member or not entry else entry

    def where(self, row: int) -> str:
        return "{}, {} {}".format(*self.place(row)).replace("\n", "\\n")

    def mark(self, row: int) -> None:
        fetch.mark(*self.place(row))

    def error(self, row: int, problem: Damaged) -> DataError:
        return DataError(f"{self.where(row)}: {problem}. {problem.remedy}")

    def span(self, row: int) -> ByteRange:
        index = self.index
        if self._remote and (span := self._remote.span(row)):
            return span
        place = index.places[index.place[row]]
        if isinstance(place, Folder):
            loose = LocalFile(path := index.path(row))
            # It stays open until its samples are read, unless its number shows that a large batch holds many already.
            is_kept = loose.fd < self._kept_descriptors
            return ByteRange((lambda: loose) if is_kept else functools.partial(LocalFile, path), 0, loose.size, False)
        files, file = self._files, self._file_of[index.place[row]]
        lend = functools.partial(files.lend, self._bytes, file)
        return ByteRange(functools.partial(files.source, file), *place.extent(index.entry[row]), place.is_seqbin, lend)

    def cut(self, row: int) -> Cut | None:
        """Return how to find a row's segment, or None unless its line says where to start or end."""
        if not self._bounds:
            return None
        times = {role: value for role, values in self._bounds.items() if not math.isnan(value := values.item(row))}
        if not times:
            return None
        if not math.isnan(duration := self.index.times["duration"].item(row)):
            times["duration"] = duration
        if self._parent is not None and "implied_start" in times:
            frames, rate = self._parent.stored_size(row)
            if frames / rate <= duration + SLACK:
                return None
        if self._parent is not None and {"first_sample", "end_sample"} & set(times):
            rate = self._parent.stored_size(row)[1]  # The samples are counted at that rate, which may not be ours.
            for samples, seconds in (("first_sample", "offset"), ("end_sample", "end")):
                if samples in times:
                    times[seconds] = times.pop(samples) / rate
            times.pop("duration", None)
        return functools.partial(_segment, times)

    def stored_clip(self, row: int) -> Direct | Encoded:
        """Open the whole recording that a row is in."""
        span = self.span(row)
        return formats.open_clip(span, raw_rate(self.index, row, span.size, self._raw_rate))

    def stored_size(self, row: int) -> tuple[int, int]:
        """Return the frames and the rate of the whole recording that a row is in."""
        clip = self.stored_clip(row)
        return clip.size() if isinstance(clip, Encoded) else (clip.frames, clip.rate)

    def _number(self, role: str, row: int) -> int | None:
        values = self.index.times.get(role)
        return None if values is None or math.isnan(value := values.item(row)) else int(value)

    def rate(self, row: int) -> int | None:
        """Return the rate at which a row's line wants its audio decoded, if it names one."""
        return self._number("rate", row)

    def named_channel(self, row: int) -> int | None:
        """Return the channel that a row's line names, which may be `MIX`."""
        return self._number("side", row) if (sure := self._number("channel", row)) is None else sure

    def _channel(self, row: int, channels: int) -> int | None:
        """Return the one of so many channels that a row picks, or `MEAN`, or None if it takes them as they are."""
        channel = self.named_channel(row)
        if channel is None or (channels == 1 and self._parent is not None):
            return None
        if channels == 1 and self._number("one_of_sides", row):
            raise AudioMismatch(
                "it is mono, and the manifest names it with several channels, whose texts would all get their mix",
                "Give the file that has them apart, or pass columns={'channel': None} if they are no channels.",
            )
        # Calls that were split into a file for each side still have their column.
        if channels == 1 and (channel <= 0 or self._number("channel", row) is None):
            return None
        if channel < channels:
            return MEAN if channel == MIX else channel
        problem = f"its line picks channel {channel}, counted from 0, and it has {counted(channels, 'channel')}"
        raise Damaged(f"{problem} (columns={{'channel': None}} ignores that column)")

    def _check_length(self, row: int, frames: int, rate: int, *, is_raw: bool = False) -> None:
        """Raise unless a recording that is read whole fits its line. An audio field may have a length of its own."""
        if self._parent is None and (error := wrong_length(self.index, row, frames / rate, is_raw=is_raw)):
            raise error

    def _checked_piece(self, row: int, piece: Cut, frames: int, rate: int) -> tuple[int, int]:
        self._check_length(row, frames, rate)
        return piece(frames, rate)

    def clip(self, row: int, piece: Cut | None = None) -> Sized | Encoded:
        """Open a row's audio, which already has its line's segment, channel and rate unless it is `Encoded`.

        Args:
            piece: Picks a part of the segment.
        """
        clip, segment = self.stored_clip(row), self.cut(row)
        if isinstance(clip, Encoded):
            return clip
        if segment is None:
            self._check_length(row, clip.frames, clip.rate, is_raw=isinstance(clip, Pcm) and clip.offset == 0)
        if (cut := _within(segment, piece)) is None and not self._changes:
            return clip
        first, count = (0, clip.frames) if cut is None else cut(clip.frames, clip.rate)
        if self.rate(row) not in (None, clip.rate) or (isinstance(clip, Flac) and count != clip.frames):
            return Encoded(clip.span, "flac" if isinstance(clip, Flac) else "wav")
        if isinstance(clip, Pcm):
            clip = clip.part(first, count)
        channel = self._channel(row, clip.channels) if self._changes else None
        return clip if channel is None else OneChannel(clip, channel, clip.span, count, clip.rate)

    def decode(self, row: int, clip: Sized | Encoded, piece: Cut | None = None) -> tuple[Array, int]:
        """Return the audio as its line wants it, as float32 `[frames, channels]`, and its rate."""
        if isinstance(clip, OneChannel):
            clip.read_into(audio := np.empty((clip.frames, 1), np.float32))
            return audio, clip.rate
        if not isinstance(clip, Encoded):
            return formats.read(clip), clip.rate
        if (segment := self.cut(row)) is not None:
            audio, rate = clip.decode(_within(segment, piece))
        elif piece is not None:
            audio, rate = clip.decode(functools.partial(self._checked_piece, row, piece))
        else:
            audio, rate = clip.decode(None)
            self._check_length(row, len(audio), rate)
        if self._changes:
            if (channel := self._channel(row, audio.shape[1])) is not None:
                audio = np.ascontiguousarray(formats.one_channel(audio, channel)[:, None])
            if (wanted := self.rate(row) or rate) != rate:
                audio, rate = formats.resample(audio, rate, wanted), wanted
        return audio, rate

    def seconds(self, row: int) -> float:
        """Measure a row's duration."""
        (frames, rate), cut = self.stored_size(row), self.cut(row)
        return (frames if cut is None else cut(frames, rate)[1]) / rate

    def spot_check(self) -> None:
        """Try a few of the rows whose lines may mean something else, so that a whole corpus's fault shows at once."""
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
        """Raise if a row's audio doesn't fit its line, with as little decoding as that takes."""
        if isinstance(clip := self.clip(row), Encoded):
            self.decode(row, clip, lambda frames, rate: (0, min(frames, 1)))

    def stated_durations(self) -> Array:
        """Return each row's seconds as the manifest gives them, or NaN, in a new array."""
        times = self.index.times
        durations = times["duration"].copy()
        if "end" in times:
            spans = times["end"] - np.nan_to_num(times.get("offset", 0))
            durations = np.where(np.isnan(spans), durations, np.maximum(spans, 0))
        for role in {"first_sample", "end_sample"} & set(times):
            durations[~np.isnan(times[role])] = np.nan  # SpeechBrain's may be that of the whole file.
        return durations

    def durations(self, measured: tuple[Array, Array] | None = None) -> tuple[Array, list[DataError]]:
        """Return each row's seconds, from the manifest or else the header, and errors for those that count as 0.

        Args:
            measured: Rows whose headers have been read already, and their seconds.
        """
        self.spot_check()
        durations, errors = self.stated_durations(), []
        if measured is not None:
            durations[measured[0]] = measured[1]
        unknown = np.flatnonzero(np.isnan(durations))
        for row in progress(map(int, unknown), "Reading durations", "utterance", len(unknown)):
            try:
                durations[row] = self.seconds(row)
            except Damaged as problem:
                durations[row] = 0
                errors.append(self.error(row, problem))
        return durations, errors


def _within(segment: Cut | None, piece: Cut | None) -> Cut | None:
    if segment is None or piece is None:
        return segment or piece

    def cut(frames: int, rate: int) -> tuple[int, int]:
        start, length = segment(frames, rate)
        first, count = piece(length, rate)
        return start + first, count

    return cut


def _segment(times: dict[str, float], frames: int, rate: int) -> tuple[int, int]:
    if "implied_start" in times:
        if abs(frames / rate - times["duration"]) <= SLACK:  # It is a whole file, whose duration was rounded.
            return 0, frames
        times = times | {"offset": 0}
    first = round(times.get("first_sample", times.get("offset", 0) * rate))
    if "end_sample" in times or "end" in times:
        stop = round(times.get("end_sample", times.get("end", 0) * rate))
    else:
        stop = first + round(times["duration"] * rate) if "duration" in times and "offset" in times else frames
    if "may_be_cut" in times and abs(stop - first - frames) < min(0.1 * rate, first / 4):
        return 0, frames  # The file is as long as the segment, which therefore can't start within it.
    if not first <= min(stop, frames) or stop > frames + OVERSHOOT * rate:
        problem = f"its segment is from {first / rate:g} to {stop / rate:g} s, in audio of {frames / rate:g} s"
        raise Damaged(f"{problem} (columns={{'offset': None}} reads files that are already cut)")
    return first, min(stop, frames) - first
