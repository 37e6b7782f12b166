"""Recordings that can't be decoded straight into a batch, and the choice of a reader for each."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torchdata_ext.audio import flac_stream, mp3, ogg, sniff, tags, truncation, wav
from torchdata_ext.audio.pyav import Foreign
from torchdata_ext.audio.readers import Cut, Joined, Reader, View
from torchdata_ext.audio.sndfile import UNKNOWN, Plain, PlainPart, UnknownEncoding
from torchdata_ext.audio.span import Damaged, Read, Span, Unsupported
from torchdata_ext.core.arrays import Array
from torchdata_ext.system.cache import Cache

T = TypeVar("T")

_LIBSNDFILE = ("aiff", "caf", "au", "w64", "sphere", "rare")
_LONG = 1 << 20  # Bytes from which a recording is likely to be asked for its size again, by its other segments.
_readers: Cache[Reader] = Cache(64 << 20, lambda reader: reader.weight + 1000)


class Encoded(NamedTuple):
    """This is a recording whose length or samples take more than a look at its header. `kind` is what `sniff` found."""

    span: Span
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

    def _with_reader(self, use: Callable[[Reader, Read], T], *, keep: bool) -> T:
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
            key = identify(read, size)[0]
            if not (isinstance(reader, Plain) and key and sniff.FORMATS[key].demuxer):
                raise
            return use(_foreign(reader.view, key, " with a codec that libsndfile lacks"), read)


def identify(read: Read, size: int) -> tuple[str | None, View]:
    """Return a recording's key in `sniff.FORMATS`, or None if it is unknown, and where it lies after any tags."""
    view = View(0, size)
    key = sniff.identify(read(0, sniff.HEAD), read, size)
    if key == "tagged":
        view = View(tags.skip(read, 0), size)
        if view.size <= 0:
            raise Damaged("it is cut short: no audio follows its ID3 tag")
        inner = view.reader(read)
        key = sniff.identify(inner(0, sniff.HEAD), inner, view.size)
    if key is None and mp3.starts_soon(read, view.start, size):
        key = "mpeg"
    return key, view


def _foreign(view: View, key: str, detail: str = "") -> Foreign:
    form = sniff.FORMATS[key]
    assert form.demuxer is not None
    return Foreign(view, form.name + detail, form.demuxer)


def _open_reader(read: Read, size: int) -> Reader:
    if not size:
        raise Damaged("it is empty")
    key, view = identify(read, size)
    if key in sniff.NOT_AUDIO:
        raise Unsupported(f"it is {sniff.FORMATS[key].name}, not audio")
    if key is None and read(view.start, 1) == b"\xff":  # libsndfile would take it for MP3.
        raise Unsupported(UNKNOWN)
    if key == "wav":
        return _open_wav(read, view)
    if key == "mpeg":
        return mp3.open_reader(read, view)
    if key == "flac":
        return flac_stream.open_reader(read, view) or _foreign(view, key, " of more than 24 bits")
    if key == "ogg":
        return ogg.open_reader(read, view) or _foreign(view, key, " without Opus, Vorbis or FLAC")
    view = truncation.checked(view.reader(read), view.size).within(view)
    return Plain(view) if key is None or key in _LIBSNDFILE else _foreign(view, key)


def _open_wav(read: Read, rest: View) -> Reader:
    views: list[View] = []
    while True:
        inner = rest.reader(read)
        samples = wav.find_samples(inner(0, sniff.HEAD), inner, rest.size)
        views.append(samples.view(inner, rest.size).within(rest))
        is_usual = samples.codec in wav.LIBSNDFILE_CODECS
        if not is_usual and (samples.next_file or len(views) > 1):
            raise Unsupported("it is several compressed wav files joined end to end")
        if samples.codec in wav.MPEG_CODECS:
            return mp3.open_reader(read, View(samples.offset, samples.offset + samples.size).within(rest))
        if not is_usual:
            return _foreign(views[0], "wav", f" with the codec {samples.codec:#x}")
        if samples.next_file is None:
            return Plain(views[0]) if len(views) == 1 else Joined([PlainPart(view, read) for view in views])
        rest = View(rest.start + samples.next_file, rest.stop)
