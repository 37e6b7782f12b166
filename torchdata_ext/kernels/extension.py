"""Loading the compiled extension, and saying whether it is in use."""

import contextlib
import os
import platform
import sysconfig

level: int | None = None
"""The instruction set that the kernels use, or None if their twins run.

1 is AVX2, 2 is AVX-512, and 0 the rest.
"""

_SWITCH = "TORCHDATA_EXT_KERNELS"
_switched_off = os.environ.get(_SWITCH) == "0"

if not _switched_off:
    with contextlib.suppress(ImportError):
        from torchdata_ext.kernels import _compiled as compiled

        level = compiled.BEST_LEVEL

STREAM_FROM = 4 << 20
"""A batch of this many bytes would only sweep the cache, so the kernels write it past the cache."""


def describe() -> str:
    """Return which loops are in use, and why, in words."""
    if level is not None:
        return f"compiled, for {(platform.machine(), 'AVX2', 'AVX-512')[level]}"
    if _switched_off:
        return f"NumPy and torch, because {_SWITCH}=0"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "NumPy and torch, because free-threaded Python has no kernels"
    return "NumPy and torch, because the package was installed without a C compiler"
