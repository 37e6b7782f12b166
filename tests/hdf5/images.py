"""Making JPEG and PNG files for tests."""

import io

import numpy as np
from PIL import Image


def encoded(seed, kind="JPEG", mode="RGB", size=(72, 80), **options):
    pixels = np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(buffer, kind, **options)
    return buffer.getvalue()


def zero_padded(files):
    width = max(map(len, files)) + 7
    return np.stack([np.frombuffer(data.ljust(width, b"\0"), np.uint8) for data in files])
