"""Decoding through PyAV: m4a, AAC, WebM, the audio in video, and what else libsndfile lacks."""

import contextlib
import itertools
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.audio import truncation
from torchdata_ext.audio.recording import (
    ByteRange,
    Damaged,
    DecodedRecording,
    FileView,
    ReadBytes,
    Recording,
    Unsupported,
    ViewFile,
    concatenated,
    too_few,
)
from torchdata_ext.core.arrays import Array

# These can seek by timestamps. In the others, we count samples from the start.
_TIMED = ("mov", "matroska")
_COUNTED = ("wv", "ape", "tta")  # Their headers give the number of samples.
_LEAD = 1.0  # Seconds decoded ahead of a segment, for the decoder to settle.
_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


class _NotInstalled(Unsupported):
    """This error says that a file needs PyAV, which is missing."""

    remedy = "Install that, or convert the file."


def _samples(frame: Any) -> Array:
    """Return a decoded frame as float32 `[frames, channels]`."""
    dtype = np.dtype(_DTYPES[frame.format.name.removesuffix("p")])
    channels = frame.layout.nb_channels
    if frame.format.is_planar:
        planes = [np.frombuffer(plane, dtype, frame.samples) for plane in frame.planes[:channels]]
        audio = np.stack(planes, axis=1)
    else:
        interleaved = np.frombuffer(frame.planes[0], dtype, frame.samples * channels)
        audio = interleaved.reshape(-1, channels)
    audio = audio.astype(np.float32, copy=not frame.format.is_planar)
    if dtype.kind != "f":
        audio *= 2.0 ** (1 - 8 * dtype.itemsize)
    if dtype.kind == "u":
        audio -= 1
    return audio


class _Track:
    """A track is a container's default audio stream, or else its first.

    With `timed`, it seeks by timestamps.
    """

    def __init__(self, container: Any, name: str, *, timed: bool) -> None:
        if not container.streams.audio:
            raise Unsupported(f"it is {name} with no audio stream")
        audio = container.streams.audio
        defaults = [one for one in audio if one.disposition & type(one.disposition).default]
        self._container = container
        self._stream = (defaults or audio)[0]
        for stream in container.streams:  # So that the bytes of a video are passed over.
            if stream.index != self._stream.index:
                stream.discard = type(stream.discard).all
        if self._stream.codec_context is None:
            raise Unsupported(f"it is {name} with a codec that PyAV lacks")
        self._stream.codec_context.thread_count = 1
        self._stream.codec_context.options = {"err_detect": "crccheck+explode"}
        self._decoded = self._decode()
        self._opening = list(itertools.islice(self._decoded, 3))
        # Only decoding shows the true rate and channels of some AAC streams.
        first = self._opening[0] if self._opening else self._stream.codec_context
        self.rate, self.channels = first.sample_rate, first.layout.nb_channels
        if not (self.rate and self.channels):
            raise Damaged(f"it is {name} with no audio that decodes")
        self._timed = timed
        self._late = self._undropped()

    def _undropped(self) -> int:
        """Return the samples of an Opus encoder's delay that are still there.

        FFmpeg 8 counts the delay in Matroska at the original's rate, but drops that many samples at
        48 kHz.
        """
        head = self._stream.codec_context.extradata or b""
        if head[:8] != b"OpusHead" or len(head) < 16 or len(self._opening) < 2:
            return 0
        delay, original = struct.unpack_from("<HI", head, 10)
        dropped = self._opening[1].samples - self._opening[0].samples
        if 0 < dropped < delay and dropped == round(delay * original / 48_000):
            return delay - dropped
        return 0

    def _decode(self) -> Iterator[Any]:
        for packet in self._container.demux(self._stream):
            if packet.is_corrupt:
                raise Damaged("a packet of its audio is damaged or cut short")
            yield from packet.decode()

    def has_even_times(self) -> bool:
        """Tell whether each packet's time is what counting frames of one size gives.

        This uses the track up.

        Joining and pausing leave gaps and overlaps, after which a time is no guide to the place in
        the decoded audio.
        """
        if len(self._opening) < 3:
            return False
        rest = (packet.pts for packet in self._container.demux(self._stream) if packet.size)
        first, second, third = self._opening
        times = np.array([second.pts, third.pts, *rest], np.float64)  # A missing one is NaN.
        tick = float(self._stream.time_base * self.rate)
        errors = (times - times[0]) * tick - np.arange(len(times)) * second.samples
        allowed = min(2 * tick, second.samples / 3)  # Matroska rounds times to milliseconds.
        return first.pts is not None and bool(abs(errors).max() <= allowed)

    def _position(self, frame: Any) -> int:
        """Return the number of a frame's first sample, from its timestamp."""
        # The first frame may have lost the encoder's delay, so we count from the second.
        first, second, _ = self._opening
        seconds = (frame.pts - second.pts) * self._stream.time_base
        frames = round(seconds * self.rate / second.samples)
        return first.samples - self._late + frames * second.samples

    def _seek(self, sample: int) -> Iterator[Any]:
        time = self._opening[0].pts + int(sample / self.rate / self._stream.time_base)
        self._container.seek(time, stream=self._stream)
        return self._decode()

    def frames(self, first: int = 0) -> Iterator[tuple[int, Any]]:
        """Yield each decoded frame with its first sample's number, from somewhat before `first`."""
        position = -self._late
        frames = itertools.chain(self._opening, self._decoded)
        if self._timed and first > 2 * _LEAD * self.rate:
            rest = self._seek(first - int(_LEAD * self.rate))
            # A decoder may drop the start of the first frame after a seek, so its time is no guide.
            ahead = list(itertools.islice(rest, 1, 2))
            if not ahead:
                return
            position = self._position(ahead[0])
            frames = itertools.chain(ahead, rest)
        for frame in frames:
            if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channels):
                raise Unsupported("its sample rate or its number of channels changes on the way")
            yield position, frame
            position += frame.samples

    def stated(self) -> int:
        """Return the samples by the container's word, which is mostly an estimate, or else 0."""
        seconds = self._stream.duration and self._stream.duration * self._stream.time_base
        return int((seconds or (self._container.duration or 0) / 1e6) * self.rate)

    def length(self) -> int:
        """Return the number of samples, from the end alone if the timestamps are true.

        It is 0 if that fails.
        """
        end = 0
        for position, frame in self.frames(self.stated()):
            end = position + frame.samples
        return max(end, 0)

    def segment(self, first: int, count: int) -> Array:
        pieces: list[Array] = []
        stop = first + count
        for position, frame in self.frames(first):
            if position >= stop or (position > first and not pieces):
                break
            if position + frame.samples > first:
                pieces.append(_samples(frame)[max(first - position, 0) : stop - position])
        audio = concatenated(pieces, self.channels)
        if len(audio) < count:
            raise too_few(len(audio), count)
        return audio


class PyavFile(NamedTuple):
    """This is a file for PyAV, with its format's `name` for messages and FFmpeg's `demuxer` for it.

    We never let FFmpeg guess the format, since it would follow a playlist to other files and hosts.
    """

    view: FileView
    name: str
    demuxer: str

    @contextlib.contextmanager
    def track(self, read: ReadBytes, *, timed: bool = False) -> Iterator[_Track]:
        """Open the file's audio, and turn FFmpeg's errors into ours."""
        try:
            import av
        except ImportError:
            needs = "needs PyAV (pip install 'torchdata_ext[av]')"
            raise _NotInstalled(f"it is {self.name}, which {needs}") from None
        # Before release 19, PyAV refuses a file whose tags aren't UTF-8 unless it is told not to.
        options = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
        try:
            with av.open(ViewFile(self.view, read), "r", self.demuxer, **options) as container:
                yield _Track(container, self.name, timed=timed)
        except (av.error.PatchWelcomeError, av.error.DecoderNotFoundError):
            raise Unsupported(f"it is {self.name} of a kind that PyAV can't decode") from None
        except av.FFmpegError as error:
            raise Damaged(f"PyAV can't read it as {self.name}: {error.strerror}") from None

    def check(self, read: ReadBytes) -> None:
        """Raise if decoding from the start would pass over damage."""
        if self.demuxer == "matroska":
            truncation.check_matroska(self.view.reader(read), self.view.size)


def decode_whole(read: ReadBytes, file: PyavFile) -> DecodedRecording:
    """Decode all of a file. Finding its length first might take as long again."""
    file.check(read)
    with file.track(read) as track:
        pieces = [_samples(frame)[max(-position, 0) :] for position, frame in track.frames()]
        audio = concatenated(pieces, track.channels)
        if file.demuxer in _COUNTED and len(audio) < track.stated():
            raise too_few(len(audio), track.stated())
        return DecodedRecording(audio, track.rate)


class PyavRecording(Recording):
    """This reads segments through PyAV: by timestamps if they are true, and else from the start."""

    decoder = "PyAV"

    def __init__(self, read: ReadBytes, file: PyavFile) -> None:
        self._file, self._timed = file, False
        if file.demuxer in _TIMED:
            with file.track(read) as track:
                self._timed = track.has_even_times()
        if self._timed:
            self._measure(read)
            self._timed = self.frames > 0
        if not self._timed:
            file.check(read)
            self._measure(read)

    def _measure(self, read: ReadBytes) -> None:
        with self._file.track(read, timed=self._timed) as track:
            self.frames = track.length()
            self.rate = track.rate
            self.channels = track.channels

    def read(self, source: ByteRange, first: int, count: int) -> Array:
        with self._file.track(source.reader(), timed=self._timed) as track:
            return track.segment(first, count)
