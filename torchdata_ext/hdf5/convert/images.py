"""JPEG and PNG files as pixels. Their headers are read first, so that nothing is allocated blindly.

The errors here say what is wrong with the bytes, as the end of a sentence that names the row.
"""

import struct
from typing import NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array

MAX_PIXELS = 100_000_000

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_WITHOUT_LENGTH = frozenset([0x00, 0x01, *range(0xD0, 0xD9)])
_SCAN, _FILL, _END = 0xDA, 0xFF, b"\xff\xd9"
_PNG_CHANNELS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}  # By colour type. A palette gives its colours.
_AS_BYTES = "Read it with Column(dtype=bytes), and decode it in a transform"
_CUT_SHORT = "is an image that was cut short. Write it again, or leave it out with where="


class BadImage(ValueError):
    """These bytes are no image that we decode."""


class ImageHeader(NamedTuple):
    """A header says how an image is encoded, and the height, width and channels that it gives."""

    shape: tuple[int, int, int]
    is_png: bool
    is_cmyk: bool = False


def header_of(data: bytes) -> ImageHeader:
    """Return the header of a file that may be followed by padding."""
    try:
        if data.startswith(_JPEG):
            header = _jpeg_header(data)
        elif data.startswith(_PNG):
            header = _png_header(data)
        elif any(data[:64]):
            raise BadImage(f"is neither JPEG nor PNG: it begins with {data[:8]!r}. {_AS_BYTES}")
        else:
            raise BadImage("is empty, and no image. Leave it out with where=")
    except (IndexError, struct.error):
        raise BadImage(_CUT_SHORT) from None
    height, width, _ = header.shape
    if not 0 < height * width <= MAX_PIXELS:
        raise BadImage(
            f"claims {height:,} × {width:,} pixels, and an image may have from 1 to "
            f"{MAX_PIXELS:,}. {_AS_BYTES}"
        )
    return header


def _jpeg_header(data: bytes) -> ImageHeader:
    place, frame = 2, None
    while True:
        place = data.find(b"\xff", place)
        if place < 0:
            raise BadImage(_CUT_SHORT)
        marker = data[place + 1]
        if marker == _SCAN:
            break
        if marker in _FRAMES and frame is None:
            frame = struct.unpack_from(">BHHB", data, place + 4)
        if marker == _FILL or marker in _WITHOUT_LENGTH:
            place += 1
        else:
            place += 2 + struct.unpack_from(">H", data, place + 2)[0]
    # libjpeg would fill in the missing part with grey, and give no error.
    if frame is None or data.rfind(_END, place) < 0:
        raise BadImage(_CUT_SHORT)
    bits, height, width, components = frame
    if bits != 8 or components not in (1, 3, 4):
        raise BadImage(f"is a JPEG of {components} channels with {bits} bits. {_AS_BYTES}")
    return ImageHeader((height, width, min(components, 3)), is_png=False, is_cmyk=components == 4)


def _png_header(data: bytes) -> ImageHeader:
    name, width, height, bits, colours = struct.unpack_from(">4sIIBB", data, 12)
    if name != b"IHDR" or colours not in _PNG_CHANNELS:
        raise BadImage("is a PNG with a damaged header. Write it again")
    if bits > 8:
        raise BadImage(f"is a PNG of {bits} bits, which uint8 can't hold. {_AS_BYTES}")
    place, channels = len(_PNG), _PNG_CHANNELS[colours]
    while name not in (b"IDAT", b"tRNS"):
        length, name = struct.unpack_from(">I4s", data, place)
        if name == bytes(4):
            raise BadImage(_CUT_SHORT)
        place += length + 12
    if name == b"tRNS" and channels in (1, 3):  # A transparent colour becomes alpha.
        channels += 1
    return ImageHeader((height, width, channels), is_png=True)


def decode_into(data: bytes, header: ImageHeader, out: Array) -> None:
    """Fill an array of the header's shape. The codecs release the GIL."""
    import imagecodecs

    is_direct = out.flags.c_contiguous and not header.is_cmyk
    shape = (*header.shape[:2], 4) if header.is_cmyk else header.shape
    pixels = out if is_direct else np.empty(shape, np.uint8)
    decode = imagecodecs.png_decode if header.is_png else imagecodecs.jpeg8_decode
    try:
        decode(data, out=pixels)
    except (RuntimeError, ValueError) as error:
        raise BadImage(
            f"is a damaged image ({error}). Write it again, or leave it out with where="
        ) from None
    if header.is_cmyk:  # Such files hold the share of light that each ink leaves.
        out[...] = (pixels[..., :3] * pixels[..., 3:].astype(np.uint16) + 127) // 255
    elif not is_direct:
        out[...] = pixels
