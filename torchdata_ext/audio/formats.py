"""Telling a file's format from its first bytes, and any file from headerless PCM.

We can't ask libsndfile: it takes some PCM for MP3, and what it refuses may be a damaged file.
"""

import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from torchdata_ext.audio import flac, mp3, ogg, tags, truncation, wav
from torchdata_ext.audio.libsndfile import UNKNOWN, Plain, PlainPart, UnknownEncoding
from torchdata_ext.audio.pyav import Foreign
from torchdata_ext.audio.recording import ByteRange, Cut, Damaged, FileView, Joined, ReadBytes, Reader, Unsupported
from torchdata_ext.audio.wav import Pcm
from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels.pcm import MEAN, convert
from torchdata_ext.system.cache import Cache

HEAD = 256

T = TypeVar("T")

_LIBSNDFILE = ("aiff", "caf", "au", "w64", "sphere", "rare")
_LONG = 1 << 20  # Bytes from which a recording is likely to be asked for its size again, by its other segments.
_readers: Cache[Reader] = Cache(64 << 20, lambda reader: reader.weight + 1000)


class AudioFormat(NamedTuple):
    """A format has a `name` for messages, and the `mark` that its files start with, as a regular expression."""

    name: str
    mark: bytes
    demuxer: str | None = None  # FFmpeg's name for it.


# Each of the common formats has a second mark, so that damage to the first doesn't make it noise.
FORMATS = {
    "avi": AudioFormat("an AVI video", rb"RIFF....AVI\x20", "avi"),
    "webp": AudioFormat("an image", rb"RIFF....WEBP"),
    "wav": AudioFormat("wav", rb"RIF[FX] | RF64 | .{8}WAVE | .{12}fmt\x20[\x10\x12\x28]\x00\x00\x00", "wav"),
    "flac": AudioFormat(
        "FLAC", rb"fLaC | .{4}[\x00\x80]\x00\x00\x22(?P<block>[\x01-\x12][\x00\x80])(?P=block)\x00", "flac"
    ),
    "ogg": AudioFormat("Ogg", rb"OggS | .{28}(?:\x01vorbis|OpusHead|\x7fFLAC)", "ogg"),
    "tagged": AudioFormat("an ID3 tag", tags.ID3),
    "mpeg": AudioFormat("MP3", rb".{6}\x00{7,30}(?:Xing|Info)\x00{3}"),
    "aiff": AudioFormat("AIFF", rb"FORM....AIF[FC]", "aiff"),
    "caf": AudioFormat("CAF", rb"caff", "caf"),
    "au": AudioFormat("AU", rb"\.snd | dns\.", "au"),
    "w64": AudioFormat("Wave64", rb"riff\x2e\x91", "w64"),
    "sphere": AudioFormat("SPHERE", rb"NIST_1A", "nistsphere"),
    "rare": AudioFormat(
        "a format of libsndfile's",
        rb"""FORM....(?:8SVX|16SV) | Creative\x20Voice | \x20paf | fap\x20 | PVF1 | 2BIT | Extended\x20Instrument
        | ALawSoundFile | MATLAB\x205 | \x64\xa3[\x01-\x04]\x00.{4}(?:.\x00{3}|\x00{3}.) | .{20}samplerate
        | \xf0\x7e.\x01.{16}\xf7 | \x01\x04[\x20-\x7e]{17}""",
    ),
    "mp4": AudioFormat("MP4 (m4a)", rb".{4}(?:ftyp|styp|moov|moof|mdat|wide)", "mov"),
    "webm": AudioFormat("WebM or Matroska", rb"\x1a\x45\xdf\xa3 | .{4,40}?\x42\x82.(?:webm|matroska)", "matroska"),
    "aac": AudioFormat("AAC", rb"ADIF", "aac"),
    "ac3": AudioFormat("AC-3", rb"(?!)", "ac3"),  # It has no mark: `identify` looks for a chain of frames.
    "ts": AudioFormat(
        "an MPEG transport stream", rb"(?:.{4})?\x47\x40[\x00\x11][\x10-\x3f].{184}(?:.{4})?\x47", "mpegts"
    ),
    "ps": AudioFormat("an MPEG video", rb"\x00\x00\x01\xba.{8,17}\x00\x00\x01", "mpeg"),
    "flv": AudioFormat("a Flash video", rb"FLV\x01", "flv"),
    "wma": AudioFormat("WMA", rb"\x30\x26\xb2\x75\x8e\x66", "asf"),
    "amr": AudioFormat("AMR", rb"\#!AMR", "amr"),
    "wavpack": AudioFormat("WavPack", rb"wvpk", "wv"),
    "ape": AudioFormat("Monkey's Audio", rb"MAC\x20.\x0f", "ape"),
    "tta": AudioFormat("TTA", rb"TTA1", "tta"),
    "shorten": AudioFormat("Shorten", rb"ajkg", "shn"),
    "pointer": AudioFormat("a Git LFS pointer", rb"version\x20https://git-lfs"),
    "page": AudioFormat("a web page or XML", rb"<(?i:!doctype|html|\?xml)"),
    "archive": AudioFormat("a compressed file", rb"PK\x03\x04 | \x1f\x8b\x08[\x00\x08] | \x28\xb5\x2f\xfd | \xfd7zXZ"),
    "array": AudioFormat("a NumPy file", rb"\x93NUMPY"),
    "image": AudioFormat("an image", rb"\x89PNG\r\n | \xff\xd8\xff[\xe0\xe1]..(?:JFIF|Exif)"),
}
NOT_AUDIO = ("webp", "pointer", "page", "archive", "array", "image")
_MARKS = re.compile(
    b"|".join(b"(?:%s)(?P<%s>)" % (form.mark, key.encode()) for key, form in FORMATS.items()), re.VERBOSE | re.DOTALL
)


def _is_adts(read: ReadBytes, size: int) -> bool:
    """Tell whether the bytes are a chain of AAC frames."""
    position, first = 0, read(0, 3)
    for frames in range(5):
        if position >= size:
            return frames > 1
        header = read(position, 6)
        length = int.from_bytes(header[3:], "big") >> 5 & 0x1FFF
        if header[:3] != first or length < 8:
            return False
        position += length
    return True


def _is_ac3(read: ReadBytes) -> bool:
    """Tell whether an AC-3 header comes again twice, a frame apart. Frames differ by two bytes at most."""
    data = read(0, 8200)
    marks = [m.start() for m in re.finditer(rb"\x0b\x77...%s" % re.escape(data[5:7]), data, re.DOTALL)]
    return len(marks) > 2 and marks[1] >= 128 and abs(marks[2] - 2 * marks[1]) <= 2 and data[5] >> 3 in (6, 8, 16)


def identify(head: bytes, read: ReadBytes, size: int) -> str | None:
    """Return a recording's key in `FORMATS`, or None if it has no known mark. `head` is its first `HEAD` bytes."""
    if match := _MARKS.match(head):
        return match.lastgroup
    if head[8:12] == b"\x00\x02\x00\x00" and 2 * int.from_bytes(head[:4], "big") + 12 == size:
        return "rare"  # HTK.
    # The rest have no header but that of each frame. One may occur in PCM by chance. A chain of them doesn't, unless
    # the signal is constant.
    if head[:1] not in (b"\xff", b"\x0b") or head[:32] == head[2:34]:
        return None
    if mp3.frame_length(head) and mp3.is_chain(read, 0, size):
        return "mpeg"
    if head[:2] in (b"\xff\xf0", b"\xff\xf1", b"\xff\xf8", b"\xff\xf9") and _is_adts(read, size):
        return "aac"
    return "ac3" if head[:2] == b"\x0b\x77" and _is_ac3(read) else None


def sniff(head: bytes, read: ReadBytes, size: int) -> str:
    """Sort a recording as "wav", "flac", "ogg", "other" or "raw". `head` is its first `HEAD` bytes."""
    key = identify(head, read, size)
    return "raw" if key is None else key if key in ("wav", "flac", "ogg") else "other"


class Encoded(NamedTuple):
    """This is a recording whose length or samples take more than a look at its header. `kind` is what `sniff` found."""

    span: ByteRange
    kind: str

    def size(self) -> tuple[int, int]:
        """Return the recording's frames and sample rate, with as little decoding as its format allows."""
        if self.kind == "other" and (stated := mp3.stated_size(self.span.reader(), self.span.size)):
            return stated
        return self._with_reader(lambda reader, read: reader.size(read), keep=self.span.size > _LONG)

    def decode(self, cut: Cut | None) -> tuple[Array, int]:
        """Return the recording, or the segment that `cut` picks, as float32 `[frames, channels]`, and its rate."""
        return self._with_reader(lambda reader, read: reader.decode(read, cut), keep=cut is not None)

    def library(self) -> str:
        """Return the name of the library that decodes it."""
        is_foreign = self._with_reader(lambda reader, _: isinstance(reader, Foreign), keep=self.span.size > _LONG)
        return "PyAV" if is_foreign else "libsndfile"

    def _with_reader(self, use: Callable[[Reader, ReadBytes], T], *, keep: bool) -> T:
        """Call `use` with the recording's reader. With `keep`, that serves its later segments too."""
        file, size = self.span.open(), self.span.size
        read = self.span._replace(open=lambda: file).reader()
        if keep:
            reader = _readers.get((file.identity, self.span.start, size), lambda: _open_reader(read, size))
        else:
            reader = _open_reader(read, size)
        try:
            return use(reader, read)
        except UnknownEncoding:
            key = _locate(read, size)[0]
            if not (isinstance(reader, Plain) and key and FORMATS[key].demuxer):
                raise
            return use(_foreign(reader.view, key, " with a codec that libsndfile lacks"), read)


def _locate(read: ReadBytes, size: int) -> tuple[str | None, FileView]:
    """Return a recording's key in `FORMATS`, or None if it is unknown, and where it lies after any tags."""
    view = FileView(0, size)
    key = identify(read(0, HEAD), read, size)
    if key == "tagged":
        view = FileView(tags.skip(read, 0), size)
        if view.size <= 0:
            raise Damaged("it is cut short: no audio follows its ID3 tag")
        inner = view.reader(read)
        key = identify(inner(0, HEAD), inner, view.size)
    if key is None and mp3.starts_soon(read, view.start, size):
        key = "mpeg"
    return key, view


def _foreign(view: FileView, key: str, detail: str = "") -> Foreign:
    form = FORMATS[key]
    assert form.demuxer is not None
    return Foreign(view, form.name + detail, form.demuxer)


def _open_reader(read: ReadBytes, size: int) -> Reader:
    if not size:
        raise Damaged("it is empty")
    key, view = _locate(read, size)
    if key in NOT_AUDIO:
        raise Unsupported(f"it is {FORMATS[key].name}, not audio")
    if key is None and read(view.start, 1) == b"\xff":  # libsndfile would take it for MP3.
        raise Unsupported(UNKNOWN)
    if key == "wav":
        return _open_wav(read, view)
    if key == "mpeg":
        return mp3.open_reader(read, view)
    if key == "flac":
        return flac.open_reader(read, view) or _foreign(view, key, " of more than 24 bits")
    if key == "ogg":
        return ogg.open_reader(read, view) or _foreign(view, key, " without Opus, Vorbis or FLAC")
    view = truncation.checked(view.reader(read), view.size).within(view)
    return Plain(view) if key is None or key in _LIBSNDFILE else _foreign(view, key)


def _open_wav(read: ReadBytes, rest: FileView) -> Reader:
    views: list[FileView] = []
    while True:
        inner = rest.reader(read)
        samples = wav.find_samples(inner(0, HEAD), inner, rest.size)
        views.append(samples.view(inner, rest.size).within(rest))
        is_usual = samples.codec in wav.LIBSNDFILE_CODECS
        if not is_usual and (samples.next_file or len(views) > 1):
            raise Unsupported("it is several compressed wav files joined end to end")
        if samples.codec in wav.MPEG_CODECS:
            return mp3.open_reader(read, FileView(samples.offset, samples.offset + samples.size).within(rest))
        if not is_usual:
            return _foreign(views[0], "wav", f" with the codec {samples.codec:#x}")
        if samples.next_file is None:
            return Plain(views[0]) if len(views) == 1 else Joined([PlainPart(view, read) for view in views])
        rest = FileView(rest.start + samples.next_file, rest.stop)


class Flac(NamedTuple):
    """This is a FLAC recording whose header gives a plausible length, so that dr_flac can decode it into a batch."""

    span: ByteRange
    info: flac.StreamInfo
    frames: int
    channels: int
    rate: int

    def read_into(self, out: Array, channel: int = MEAN, stream: bool = False) -> None:
        """Fill a float32 vector with one channel or the mean of all, or a matrix with `[frames, channels]`."""
        if out.flags.c_contiguous and (out.ndim == 2 or self.channels == 1):
            flac.decode_into(self.span.read_all(), self.info, out)
        else:
            out[...] = read(self) if out.ndim == 2 else one_channel(read(self), channel)


Direct = Pcm | Flac
"""The clips whose length is known beforehand, so that they can be decoded straight into a batch."""


def read(clip: Direct) -> Array:
    """Decode a clip into a new float32 array, `[frames, channels]`."""
    out = np.empty((clip.frames, clip.channels), np.float32)
    clip.read_into(out)
    return out


def one_channel(audio: Array, channel: int) -> Array:
    """Return that channel of `[frames, channels]`, or the `MEAN` of all."""
    if channel != MEAN or audio.shape[1] == 1:
        return audio[:, channel]
    # NumPy's mean over so short an axis takes as long as decoding FLAC does.
    mean = np.empty(len(audio), np.float32)
    convert(np.ascontiguousarray(audio, "<f4").reshape(-1).view(np.uint8).data, "<f4", audio.shape[1], MEAN, mean)
    return mean


def open_clip(span: ByteRange, raw_rate: int) -> Direct | Encoded:
    """Look at a recording's header, and choose its decoder. Audio without one is PCM at `raw_rate`, if allowed."""
    read = span.reader()
    head = read(0, HEAD)
    if (rate := wav.rate_if_plain(head, span.size)) is not None:
        return Pcm(span, wav.PLAIN_HEADER, "<i2", (span.size - wav.PLAIN_HEADER) // 2, 1, rate)
    kind = sniff(head, read, span.size)
    if kind == "wav":
        found = wav.find_samples(head, read, span.size)
        if found.dtype is None:
            return Encoded(span, kind)
        frames = found.size // (found.channels * int(found.dtype[2]))
        return Pcm(span, found.offset, found.dtype, frames, found.channels, found.rate)
    if kind == "flac" and (info := flac.stream_info(head)) and flac.decoder():
        plausible = info.rate and 0 < info.frames * info.channels <= flac.MAX_RATIO * span.size
        if plausible and info.bits in flac.EXACT_BITS and not flac.may_be_stale(head, info, read, span.size):
            return Flac(span, info, *info[:3])
    if kind != "raw" or not span.may_be_raw:
        return Encoded(span, kind)
    if span.size % 2:
        raise Unsupported("it is in no audio format that we know, and its odd length rules out 16-bit PCM")
    return Pcm(span, 0, "<i2", span.size // 2, 1, raw_rate)


def check_rates(rate: float, new_rate: int) -> None:
    if rate * 100 < new_rate:  # One wrong byte in a header must not ask for gigabytes.
        raise Damaged(f"its header gives a rate of {rate:g} Hz")


def resample(audio: Array, rate: float, new_rate: int) -> Array:
    import soxr

    check_rates(rate, new_rate)
    return soxr.resample(audio, rate, new_rate)
