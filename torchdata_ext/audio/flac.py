"""Decoding FLAC with dr_flac, which is exact and nearly twice as fast as libsndfile."""

import functools
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.audio import sndfile
from torchdata_ext.audio.flac_frames import JOINED
from torchdata_ext.audio.readers import too_few
from torchdata_ext.audio.span import Damaged, Unsupported
from torchdata_ext.core.arrays import Array

EXACT_BITS = (8, 16, 24)
"""The widths at which dr_flac is known to equal libsndfile."""
MAX_RATIO = 64
"""Samples to a byte, beyond which we don't allocate on a header's word."""
_MOST_SAMPLES = (1 << 36) - 1


class Info(NamedTuple):
    """This is what a FLAC stream's header says about its audio."""

    frames: int  # 0 if the encoder didn't know.
    channels: int
    rate: int
    bits: int


def stream_info(head: bytes) -> Info | None:
    """Parse the header at the start of a FLAC stream, or return None if it isn't there."""
    if len(head) < 42 or head[:4] != b"fLaC" or head[4] & 0x7F or head[5:8] != b"\0\0\x22":
        return None
    word = int.from_bytes(head[18:26], "big")
    return Info(word & _MOST_SAMPLES, (word >> 41 & 7) + 1, word >> 44, (word >> 36 & 31) + 1)


@functools.cache
def decoder() -> Any:
    """Return the miniaudio module, or None if it is missing or doesn't expose dr_flac."""
    try:
        import miniaudio
    except ImportError:
        return None
    return miniaudio if hasattr(miniaudio.lib, "ma_dr_flac_open_memory") else None


def decode_into(data: bytes, info: Info, out: Array) -> None:
    """Decode a FLAC stream into `out`, which is contiguous float32 with `frames * channels` values."""
    library, ffi = decoder().lib, decoder().ffi
    assert out.size == info.frames * info.channels and out.flags.c_contiguous
    # The file was read a second time, and the decoder sizes its writes by this header.
    stream = library.ma_dr_flac_open_memory(data, len(data), ffi.NULL) if stream_info(data) == info else None
    if not stream:
        raise Damaged("its FLAC header is damaged")
    try:
        count = library.ma_dr_flac_read_pcm_frames_f32(stream, info.frames, ffi.from_buffer("float[]", out))
        more = library.ma_dr_flac_read_pcm_frames_f32(stream, 1, ffi.new("float[8]"))
    finally:
        library.ma_dr_flac_close(stream)
    # It passes over a frame whose checksum fails.
    if count != info.frames:
        raise too_few(count, info.frames)
    if more and data.find(b"fLaC", 4) > 0:
        raise Unsupported(JOINED)
    if more:
        raise Damaged(f"it holds more than the {info.frames:,} frames that its header gives")


def _as_stream(head: bytes, data: bytes, claimed: int) -> bytes:
    """Put a header before some frames. It is the one in `head`, but gives `claimed` as the number of samples."""
    word = int.from_bytes(head[18:26], "big") & ~_MOST_SAMPLES | claimed & _MOST_SAMPLES
    return b"".join([b"fLaC\x80", head[5:18], word.to_bytes(8, "big"), bytes(16), data])


def decode_frames(head: bytes, data: bytes, count: int) -> Array:
    """Decode a run of whole frames with `count` samples in all, from the stream that starts with `head`."""
    stream = _as_stream(head, data, count)
    info = stream_info(stream)
    assert info is not None
    if not decoder() or info.bits not in EXACT_BITS or count * info.channels > max(MAX_RATIO * len(data), 1 << 22):
        # Older libFLAC stops once a frame's place in the whole stream is past the header's count.
        return sndfile.decode(_as_stream(head, data, _MOST_SAMPLES), count, info.channels)
    out = np.empty((count, info.channels), np.float32)
    decode_into(stream, info, out)
    return out
