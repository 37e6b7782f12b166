"""One utterance's bytes, and the audio in them."""

import io
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchdata_ext.core.files import OpenFile
from torchdata_ext.core.memory import Array, aligned_bytes
from torchdata_ext.speech import sniff, wav
from torchdata_ext.speech.wav import Damaged

_BLOCK = 1 << 17  # Bytes of PCM converted at a time, so that they stay in cache.
_SCALES = {"i2": np.float32(2**-15), "i4": np.float32(2**-31)}
_scratch = threading.local()


class Span(NamedTuple):
    """The file is opened on demand, since a batch may have more files than we may hold open."""

    open: Callable[[], OpenFile]
    start: int
    size: int
    may_be_raw: bool


class Pcm(NamedTuple):
    """Samples that we convert ourselves. They are still in the file."""

    span: Span
    offset: int
    dtype: str
    frames: int
    channels: int
    rate: int

    def part(self, first: int, frames: int) -> "Pcm":
        return self._replace(offset=self.offset + first * self.channels * int(self.dtype[2]), frames=frames)

    def read_into(self, out: Array) -> None:
        """`out` is contiguous float32, with `frames * channels` values."""
        if not hasattr(_scratch, "bytes"):
            _scratch.bytes = aligned_bytes(_BLOCK)
        file, width, scale = self.span.open(), int(self.dtype[2]), _SCALES.get(self.dtype[1:])
        flat, step = out.reshape(-1), _BLOCK // width
        for first in range(0, len(flat), step):
            piece = flat[first : first + step]
            raw = _scratch.bytes[: len(piece) * width]
            file.read_into(raw, self.span.start + self.offset + first * width)
            if scale is None:
                piece[:] = raw.view(self.dtype)
            else:
                np.multiply(raw.view(self.dtype), scale, out=piece, dtype=np.float32)

    def read(self) -> Array:
        out = np.empty((self.frames, self.channels), np.float32)
        self.read_into(out)
        return out


class Compressed(NamedTuple):
    """Anything that libsndfile decodes."""

    span: Span
    kind: str
    streamed: wav.Samples | None = None

    def _bytes(self) -> bytes:
        data = self.span.open().read(self.span.start, self.span.size)
        if self.streamed is not None and (field := self.streamed.size_field) is not None:
            # libsndfile takes a size of 0 at its word.
            size = min(self.streamed.size, 0xFFFFFFFF).to_bytes(4, "big" if data[:4] == b"RIFX" else "little")
            data = data[:field] + size + data[field + 4 :]
        return data

    def seconds(self) -> float:
        import soundfile

        try:
            return soundfile.info(io.BytesIO(self._bytes())).duration
        except soundfile.LibsndfileError as error:
            raise Damaged(f"libsndfile can't read it: {error.error_string}") from None

    def decode(self) -> tuple[Array, int]:
        """Float32 `[frames, channels]`, and the rate."""
        import soundfile

        try:
            with soundfile.SoundFile(io.BytesIO(self._bytes())) as file:
                audio = file.read(file.frames, "float32", always_2d=True)
                if len(audio) != file.frames and file.format != "MP3":
                    raise Damaged(f"only {len(audio):,} of its {file.frames:,} frames decode")
                return audio, file.samplerate
        except soundfile.LibsndfileError as error:
            raise Damaged(f"libsndfile can't read it: {error.error_string}") from None


def open_clip(span: Span, raw_rate: int) -> Pcm | Compressed:
    file = span.open()

    def read(offset: int, size: int) -> bytes:
        size = min(size, span.size - offset)
        return file.read(span.start + offset, size) if size > 0 else b""

    head = read(0, sniff.HEAD)
    kind = sniff.sniff(head, read, span.size)
    if kind == "wav":
        found = wav.find_samples(head, read, span.size)
        if found.dtype is None:
            return Compressed(span, kind, found)
        frames = found.size // (found.channels * int(found.dtype[2]))
        return Pcm(span, found.offset, found.dtype, frames, found.channels, found.rate)
    if kind != "raw" or not span.may_be_raw:
        return Compressed(span, kind)
    if span.size % 2:
        raise Damaged("it is no known audio format, and its odd length rules out 16-bit PCM")
    return Pcm(span, 0, "<i2", span.size // 2, 1, raw_rate)
