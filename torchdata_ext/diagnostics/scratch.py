"""A nameless file that the training process and one worker both hold."""

import contextlib
import os
import tempfile
from multiprocessing import reduction
from typing import Any

from torchdata_ext.system import memfd

_FLAGS = os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0)


class ScratchFile:
    """Writes append. It is a `memfd` on Linux, and otherwise a temporary file."""

    def __init__(self, fd: int, path: str | None = None) -> None:
        self.fd, self.path = fd, path

    @classmethod
    def create(cls, *, portable: bool) -> "ScratchFile":
        if portable:
            fd, path = tempfile.mkstemp(prefix="torchdata_ext-")
            os.close(fd)
            return cls(os.open(path, _FLAGS), path)
        import fcntl

        fd = memfd.create("torchdata_ext.scratch")
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
        return cls(fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path or reduction.DupFd(self.fd),)

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self, start: int, stop: int | None = None) -> bytes:
        pieces = []
        stop = self.size() if stop is None else stop
        while start < stop:
            if hasattr(os, "pread"):
                piece = os.pread(self.fd, stop - start, start)
            else:
                os.lseek(self.fd, start, os.SEEK_SET)
                piece = os.read(self.fd, stop - start)
            if not piece:
                break
            pieces.append(piece)
            start += len(piece)
        return b"".join(pieces)

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self.fd, rest) :]

    def close(self, *, delete: bool = True) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1
        if self.path and delete:
            with contextlib.suppress(OSError):
                os.unlink(self.path)


def _reopen(handle: Any) -> ScratchFile:
    if isinstance(handle, str):
        return ScratchFile(os.open(handle, _FLAGS), handle)
    fd = handle.detach()
    os.set_inheritable(fd, False)
    return ScratchFile(fd)
