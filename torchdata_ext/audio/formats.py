"""Telling a recording's format from its first bytes, and opening it as that format says.

We can't ask libsndfile: it takes some headerless PCM for MP3, and what it refuses may be a damaged
file. A new format is a line in `FORMATS`.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from torchdata_ext.audio import flac, libsndfile, mp3, ogg, pyav, tags, truncation, wav
from torchdata_ext.audio.recording import (
    ByteRange,
    Damaged,
    FileView,
    JoinedRecording,
    ReadBytes,
    Recording,
    Unsupported,
)
from torchdata_ext.system.cache import Cache

HEAD = 256
_LONG = 1 << 20  # Bytes from which a recording is likely to have several segments.
_kept: Cache[Recording] = Cache(64 << 20, lambda recording: recording.weight + 1000)


class _Opening(NamedTuple):
    """This is a recording whose format is known. It lies in `view`, and begins with `head`."""

    format: "AudioFormat"
    read: ReadBytes
    view: FileView
    head: bytes
    whole: bool
    """Whether all of it is wanted, so that it may be decoded at once."""


class AudioFormat(NamedTuple):
    """A format has a `name` for messages, and the regular expression that its files start with."""

    name: str
    open: Callable[[_Opening], Recording]
    mark: bytes
    demuxer: str | None = None
    """FFmpeg's name for it."""


def _through_pyav(opening: _Opening, view: FileView, detail: str = "") -> Recording:
    assert opening.format.demuxer is not None
    file = pyav.PyavFile(view, opening.format.name + detail, opening.format.demuxer)
    if opening.whole:
        return pyav.decode_whole(opening.read, file)
    return pyav.PyavRecording(opening.read, file)


def _through_libsndfile(opening: _Opening, view: FileView) -> Recording:
    try:
        if opening.whole:
            return libsndfile.decode_whole(opening.read, view)
        return libsndfile.SndfileRecording(opening.read, view)
    except libsndfile.UnknownEncoding:
        if opening.format.demuxer is None:
            raise
        return _through_pyav(opening, view, " with a codec that libsndfile lacks")


def _checked_view(opening: _Opening) -> FileView:
    """Return the view to decode, after checking that the file isn't cut short."""
    view = opening.view
    return truncation.checked(view.reader(opening.read), view.size).within(view)


def _pyav(opening: _Opening) -> Recording:
    return _through_pyav(opening, _checked_view(opening))


def _sndfile(opening: _Opening) -> Recording:
    return _through_libsndfile(opening, _checked_view(opening))


def _wav(opening: _Opening) -> Recording:
    """Open a wav file that isn't plain, by its codec. It may be several files joined."""
    read, rest, head = opening.read, opening.view, opening.head
    views: list[FileView] = []  # One for each of the files that were joined.
    while True:
        inner = rest.reader(read)
        samples = wav.find_samples(head, inner, rest.size)
        start = rest.start + samples.offset
        if samples.dtype is not None and not views:
            dtype, channels, rate = samples.dtype, samples.channels, samples.rate
            return wav.PcmRecording(start, samples.size, dtype, channels, rate)
        views.append(samples.view(inner, rest.size).within(rest))
        is_usual = samples.codec in wav.LIBSNDFILE_CODECS
        if not is_usual and (samples.next_file or len(views) > 1):
            raise Unsupported("it is several compressed wav files joined end to end")
        if samples.codec in wav.MPEG_CODECS:
            return mp3.open_recording(read, FileView(start, start + samples.size))
        if not is_usual:
            return _through_pyav(opening, views[0], f" with the codec {samples.codec:#x}")
        if samples.next_file is None:
            break
        rest = FileView(rest.start + samples.next_file, rest.stop)
        head = read(rest.start, HEAD)
    if len(views) == 1:
        return _through_libsndfile(opening, views[0])
    return JoinedRecording([libsndfile.SndfileRecording(read, view) for view in views])


def _flac(opening: _Opening) -> Recording:
    info = flac.stream_info(opening.head)
    if info is None or not info.rate:
        raise Damaged("its FLAC header is damaged")
    if info.bits > 24:
        return _through_pyav(opening, opening.view, " of more than 24 bits")
    return flac.FlacRecording(opening.read, opening.view, opening.head, info)


def _ogg(opening: _Opening) -> Recording:
    recording = ogg.open_recording(opening.read, opening.view)
    return recording or _through_pyav(opening, opening.view, " without Opus, Vorbis or FLAC")


def _mpeg(opening: _Opening) -> Recording:
    return mp3.open_recording(opening.read, opening.view)


def _unknown(opening: _Opening) -> Recording:
    if not opening.head:
        raise Damaged("it is empty")
    if opening.head[0] == 0xFF:  # libsndfile would take it for MP3.
        raise Unsupported(libsndfile.UNKNOWN)
    return _sndfile(opening)


def _refuse(opening: _Opening) -> Recording:
    raise Unsupported(f"it is {opening.format.name}, not audio")


# Each of the common formats has a second mark, so that damage to the first doesn't make it noise.
_WAV_MARK = rb"RIF[FX] | RF64 | .{8}WAVE | .{12}fmt\x20[\x10\x12\x28]\x00\x00\x00"
_FLAC_MARK = rb"fLaC | .{4}[\x00\x80]\x00\x00\x22(?P<block>[\x01-\x12][\x00\x80])(?P=block)\x00"
_WEBM_MARK = rb"\x1a\x45\xdf\xa3 | .{4,40}?\x42\x82.(?:webm|matroska)"
_TS_MARK = rb"(?:.{4})?\x47\x40[\x00\x11][\x10-\x3f].{184}(?:.{4})?\x47"
_ARCHIVE_MARK = rb"PK\x03\x04 | \x1f\x8b\x08[\x00\x08] | \x28\xb5\x2f\xfd | \xfd7zXZ"
_RARE_MARK = rb"""FORM....(?:8SVX|16SV) | Creative\x20Voice | \x20paf | fap\x20 | PVF1 | 2BIT
    | Extended\x20Instrument | ALawSoundFile | MATLAB\x205
    | \x64\xa3[\x01-\x04]\x00.{4}(?:.\x00{3}|\x00{3}.) | .{20}samplerate
    | \xf0\x7e.\x01.{16}\xf7 | \x01\x04[\x20-\x7e]{17}"""
_IMAGE_MARK = rb"\x89PNG\r\n | \xff\xd8\xff[\xe0\xe1]..(?:JFIF|Exif)"
_NO_MARK = rb"(?!)"

FORMATS = {
    "avi": AudioFormat("an AVI video", _pyav, rb"RIFF....AVI\x20", "avi"),
    "webp": AudioFormat("an image", _refuse, rb"RIFF....WEBP"),
    "wav": AudioFormat("wav", _wav, _WAV_MARK, "wav"),
    "flac": AudioFormat("FLAC", _flac, _FLAC_MARK, "flac"),
    "ogg": AudioFormat("Ogg", _ogg, rb"OggS | .{28}(?:\x01vorbis|OpusHead|\x7fFLAC)", "ogg"),
    "tagged": AudioFormat("an ID3 tag", _unknown, tags.ID3),  # `_sniff` looks behind it.
    "mpeg": AudioFormat("MP3", _mpeg, rb".{6}\x00{7,30}(?:Xing|Info)\x00{3}"),
    "aiff": AudioFormat("AIFF", _sndfile, rb"FORM....AIF[FC]", "aiff"),
    "caf": AudioFormat("CAF", _sndfile, rb"caff", "caf"),
    "au": AudioFormat("AU", _sndfile, rb"\.snd | dns\.", "au"),
    "w64": AudioFormat("Wave64", _sndfile, rb"riff\x2e\x91", "w64"),
    "sphere": AudioFormat("SPHERE", _sndfile, rb"NIST_1A", "nistsphere"),
    "rare": AudioFormat("a format of libsndfile's", _sndfile, _RARE_MARK),
    "mp4": AudioFormat("MP4 (m4a)", _pyav, rb".{4}(?:ftyp|styp|moov|moof|mdat|wide)", "mov"),
    "webm": AudioFormat("WebM or Matroska", _pyav, _WEBM_MARK, "matroska"),
    "aac": AudioFormat("AAC", _pyav, rb"ADIF", "aac"),
    "ac3": AudioFormat("AC-3", _pyav, _NO_MARK, "ac3"),  # `identify` looks for a chain of frames.
    "ts": AudioFormat("an MPEG transport stream", _pyav, _TS_MARK, "mpegts"),
    "ps": AudioFormat("an MPEG video", _pyav, rb"\x00\x00\x01\xba.{8,17}\x00\x00\x01", "mpeg"),
    "flv": AudioFormat("a Flash video", _pyav, rb"FLV\x01", "flv"),
    "wma": AudioFormat("WMA", _pyav, rb"\x30\x26\xb2\x75\x8e\x66", "asf"),
    "amr": AudioFormat("AMR", _pyav, rb"\#!AMR", "amr"),
    "wavpack": AudioFormat("WavPack", _pyav, rb"wvpk", "wv"),
    "ape": AudioFormat("Monkey's Audio", _pyav, rb"MAC\x20.\x0f", "ape"),
    "tta": AudioFormat("TTA", _pyav, rb"TTA1", "tta"),
    "shorten": AudioFormat("Shorten", _pyav, rb"ajkg", "shn"),
    "pointer": AudioFormat("a Git LFS pointer", _refuse, rb"version\x20https://git-lfs"),
    "page": AudioFormat("a web page or XML", _refuse, rb"<(?i:!doctype|html|\?xml)"),
    "archive": AudioFormat("a compressed file", _refuse, _ARCHIVE_MARK),
    "array": AudioFormat("a NumPy file", _refuse, rb"\x93NUMPY"),
    "image": AudioFormat("an image", _refuse, _IMAGE_MARK),
    "unknown": AudioFormat("an unknown format", _unknown, _NO_MARK),
}
"""Every format. The first whose mark matches is taken."""

_MARKS = re.compile(
    b"|".join(b"(?:%s)(?P<%s>)" % (one.mark, key.encode()) for key, one in FORMATS.items()),
    re.VERBOSE | re.DOTALL,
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
    """Tell whether an AC-3 header comes again twice, a frame apart.

    Frames differ by two bytes at most.
    """
    data = read(0, 8200)
    header = rb"\x0b\x77...%s" % re.escape(data[5:7])
    marks = [match.start() for match in re.finditer(header, data, re.DOTALL)]
    if len(marks) < 3 or data[5] >> 3 not in (6, 8, 16):
        return False
    return marks[1] >= 128 and abs(marks[2] - 2 * marks[1]) <= 2


def identify(head: bytes, read: ReadBytes, size: int) -> str:
    """Return a recording's key in `FORMATS`, given its first `HEAD` bytes."""
    match = _MARKS.match(head)
    if match and match.lastgroup:
        return match.lastgroup
    if head[8:12] == b"\x00\x02\x00\x00" and 2 * int.from_bytes(head[:4], "big") + 12 == size:
        return "rare"  # HTK.
    # The rest have no header but that of each frame. One may occur in PCM by chance. A chain of
    # them doesn't, unless the signal is constant.
    if head[:1] not in (b"\xff", b"\x0b") or head[:32] == head[2:34]:
        return "unknown"
    if mp3.frame_length(head) and mp3.is_chain(read, 0, size):
        return "mpeg"
    if head[:2] in (b"\xff\xf0", b"\xff\xf1", b"\xff\xf8", b"\xff\xf9") and _is_adts(read, size):
        return "aac"
    if head[:2] == b"\x0b\x77" and _is_ac3(read):
        return "ac3"
    return "unknown"


def _sniff(source: ByteRange, raw_rate: int, *, whole: bool) -> wav.PcmRecording | _Opening:
    """Find a recording's format. Plain wav and raw PCM need no more than that to be read."""
    size = source.size
    head = source.open().read(source.start, min(HEAD, size)) if size else b""
    rate = wav.rate_if_plain(head, size)
    if rate is not None:
        return wav.PcmRecording(wav.PLAIN_HEADER, size - wav.PLAIN_HEADER, "<i2", 1, rate)
    read, view = source.reader(), FileView(0, size)
    key = identify(head, read, size)
    if key == "unknown" and source.may_be_raw:
        if size % 2:
            raise Unsupported(f"{libsndfile.UNKNOWN}, and its odd length rules out 16-bit PCM")
        return wav.PcmRecording(0, size, "<i2", 1, raw_rate)
    if key == "tagged":
        view = FileView(tags.skip(read, 0), size)
        if view.size <= 0:
            raise Damaged("it is cut short: no audio follows its ID3 tag")
        head = read(view.start, HEAD)
        key = identify(head, view.reader(read), view.size)
    if key == "unknown" and mp3.starts_soon(read, view.start, size):
        key = "mpeg"
    return _Opening(FORMATS[key], read, view, head, whole)


def _open(source: ByteRange, opening: _Opening, *, keep: bool) -> Recording:
    """Open a recording. With `keep`, what that finds out serves its later segments too."""
    if not keep:
        return opening.format.open(opening)
    key = source.open().identity, source.start, source.size
    return _kept.get(key, lambda: opening.format.open(opening))


def open_recording(source: ByteRange, raw_rate: int, *, whole: bool) -> Recording:
    """Open the recording in some bytes. One without a header is PCM at `raw_rate`, if it may be.

    With `whole`, the caller wants all of it, and it may be decoded at once.
    """
    found = _sniff(source, raw_rate, whole=whole)
    if isinstance(found, Recording):
        return found
    return _open(source, found, keep=not whole)


def measure(source: ByteRange, raw_rate: int) -> tuple[int, int]:
    """Return a recording's frames and rate, with as little decoding as its format allows."""
    found = _sniff(source, raw_rate, whole=False)
    if isinstance(found, Recording):
        return found.frames, found.rate
    if found.format is FORMATS["mpeg"]:
        stated = mp3.stated_size(found.read, source.size)
        if stated is not None:
            return stated
    recording = _open(source, found, keep=source.size > _LONG)
    return recording.frames, recording.rate
