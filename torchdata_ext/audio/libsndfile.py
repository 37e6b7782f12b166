"""The names that the rest of the package imports from here. They live in `encoded` and `readers`."""

from torchdata_ext.audio.encoded import Encoded
from torchdata_ext.audio.readers import Cut

__all__ = ["Cut", "Encoded"]
