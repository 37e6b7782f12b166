"""The FLAC decoder that miniaudio builds in. Its functions are no part of miniaudio's interface.

miniaudio's own calls copy the audio twice, and can't decode into a batch.
"""

import functools
from typing import Any, NamedTuple

from torchdata_ext.core.arrays import Array

NAMES = ("ma_dr_flac_open_memory", "ma_dr_flac_read_pcm_frames_f32", "ma_dr_flac_close")


class FlacOutcome(NamedTuple):
    """This says how many frames were decoded, and whether the stream has more."""

    frames: int
    has_more: bool


@functools.cache
def library() -> Any:
    """Return the miniaudio module, or None if it is missing or doesn't expose dr_flac."""
    try:
        import miniaudio
    except ImportError:
        return None
    functions = getattr(miniaudio, "lib", None)
    if all(hasattr(functions, name) for name in NAMES):
        return miniaudio
    return None


def decode(data: bytes, frames: int, out: Array) -> FlacOutcome | None:
    """Decode up to so many frames, or return None if the stream's header is refused.

    `out` must be contiguous float32, with room for all the channels that the header gives.
    """
    functions, ffi = library().lib, library().ffi
    stream = functions.ma_dr_flac_open_memory(data, len(data), ffi.NULL)
    if not stream:
        return None
    try:
        read = functions.ma_dr_flac_read_pcm_frames_f32
        count = read(stream, frames, ffi.from_buffer("float[]", out))
        return FlacOutcome(count, has_more=bool(read(stream, 1, ffi.new("float[8]"))))
    finally:
        functions.ma_dr_flac_close(stream)
