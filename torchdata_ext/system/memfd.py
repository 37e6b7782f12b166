"""Linux's nameless files in memory, on every Python.

conda's and some of uv's Pythons are built against an old C library, and so lack `os.memfd_create`
on any kernel.
"""

import ctypes
import errno
import functools
import os
import platform
import sys

from torchdata_ext.system.memory import libc

_CLOSE_ON_EXEC = 1
# For a glibc before 2.27, which has no wrapper.
_SYSTEM_CALLS = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}


def create(name: str) -> int:
    """Return the descriptor of a new, empty file."""
    if hasattr(libc(), "memfd_create"):
        fd = libc().memfd_create(name.encode(), _CLOSE_ON_EXEC)
    else:
        fd = libc().syscall(
            ctypes.c_long(_SYSTEM_CALLS.get(platform.machine(), -1)), name.encode(), _CLOSE_ON_EXEC
        )
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return fd


@functools.cache
def why_unavailable() -> str | None:
    """Return the reason that this system has no such files, or None if it has."""
    if sys.platform != "linux":
        return f"this system is {sys.platform}, not Linux"
    try:
        os.close(create("torchdata_ext.probe"))
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM, errno.EACCES):  # Any other error may pass.
            return f"the kernel or a sandbox refuses memfd_create ({error.strerror})"
    return None
