"""One recording, and the fastest way to decode it."""

from typing import NamedTuple

import numpy as np

from torchdata_ext.audio import flac, flac_stream, sniff, wav
from torchdata_ext.audio.encoded import Encoded
from torchdata_ext.audio.pcm import Pcm
from torchdata_ext.audio.span import Damaged, Span, Unsupported
from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels.pcm import MEAN, convert


class Flac(NamedTuple):
    """This is a FLAC recording whose header gives a plausible length, so that dr_flac can decode it into a batch."""

    span: Span
    info: flac.Info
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


def open_clip(span: Span, raw_rate: int) -> Direct | Encoded:
    """Look at a recording's header, and choose its decoder. Audio without one is PCM at `raw_rate`, if allowed."""
    read = span.reader()
    head = read(0, sniff.HEAD)
    if (rate := wav.rate_if_plain(head, span.size)) is not None:
        return Pcm(span, wav.PLAIN_HEADER, "<i2", (span.size - wav.PLAIN_HEADER) // 2, 1, rate)
    kind = sniff.sniff(head, read, span.size)
    if kind == "wav":
        found = wav.find_samples(head, read, span.size)
        if found.dtype is None:
            return Encoded(span, kind)
        frames = found.size // (found.channels * int(found.dtype[2]))
        return Pcm(span, found.offset, found.dtype, frames, found.channels, found.rate)
    if kind == "flac" and (info := flac.stream_info(head)) and flac.decoder():
        plausible = info.rate and 0 < info.frames * info.channels <= flac.MAX_RATIO * span.size
        if plausible and info.bits in flac.EXACT_BITS and not flac_stream.may_be_stale(head, info, read, span.size):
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
