"""A worker's stderr: passed on as it is written, with its last lines kept for a crash report."""

import contextlib
import os
import select
import sys
import threading
import time
from multiprocessing import reduction
from typing import Any

THREAD_NAME = "torchdata_ext.stderr"
_TAIL_BYTES, _TAIL_LINES = 4096, 20
_LAST_WORDS = 1.0  # The most seconds to wait for a dead worker's last lines to be passed on.


def fill_standard_descriptors() -> None:
    """Open the null device on closed descriptors 0 to 2, lest a socket get their output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _has_stderr() -> bool:
    """Whether descriptor 2 is still stderr.

    Once that has been closed, any file may get its number.
    """
    try:
        os.write(2, b"")
    except OSError:
        return False
    return sys.__stderr__ is not None and os.get_inheritable(2)


class WriteEnd:
    """The worker's end of the pipe."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __reduce__(self) -> tuple[Any, ...]:
        if sys.platform == "win32":
            import msvcrt

            # GENERIC_WRITE
            return _reopen, (reduction.DupHandle(msvcrt.get_osfhandle(self._fd), 0x40000000),)
        return _reopen, (reduction.DupFd(self._fd),)

    def become_stderr(self) -> None:
        if _has_stderr():
            os.dup2(self._fd, 2)
        self.close()

    def close(self) -> None:
        os.close(self._fd)


def _reopen(handle: Any) -> WriteEnd:
    if sys.platform == "win32":
        import msvcrt

        return WriteEnd(msvcrt.open_osfhandle(handle.detach(), os.O_WRONLY))
    return WriteEnd(handle.detach())


class StderrRelay:
    """The training process's end.

    A thread reads it, so nothing waits for the training loop or piles up in memory.

    The thread takes no lock, which makes it harmless to a later fork.
    """

    def __init__(self) -> None:
        self._fd, write_end = os.pipe()
        self.write_end = WriteEnd(write_end)
        self._tail, self._unsent = b"", False
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Begin to pass text on, unless we have begun."""
        if self._thread is None and self._fd >= 0:
            thread = threading.Thread(target=self._pass_on, name=THREAD_NAME, daemon=True)
            thread.start()
            self._thread = thread

    def _pass_on(self) -> None:
        with contextlib.suppress(OSError):
            while data := os.read(self._fd, 1 << 16):
                self._tail, self._unsent = (self._tail + data)[-_TAIL_BYTES:], True
                with contextlib.suppress(OSError):
                    while data and _has_stderr():
                        data = data[os.write(2, data) :]
                self._unsent = False
        self.close()

    def finish(self) -> None:
        """Pass on the last of what a dead worker wrote."""
        try:
            self.start()
        # No thread can start at the limit on processes, or while Python exits.
        except RuntimeError:
            self.close()
        if self._thread is not None and self._thread is not threading.current_thread():
            deadline = time.monotonic() + _LAST_WORDS
            self._thread.join(0.02)
            while self._thread.is_alive() and self._has_work() and time.monotonic() < deadline:
                self._thread.join(0.005)

    def _has_work(self) -> bool:
        """Whether the thread has more to do.

        If not, one of the worker's own children is holding the pipe open.
        """
        if sys.platform == "win32":
            return True
        waiting, fd = select.poll(), self._fd
        if fd >= 0:
            waiting.register(fd, select.POLLIN)
        return fd < 0 or bool(waiting.poll(0)) or self._unsent

    def tail(self) -> str:
        lines = [line for line in self._tail.decode(errors="replace").splitlines() if line.strip()]
        return "\n".join(lines[-_TAIL_LINES:])

    def close(self) -> None:
        """Close the pipe.

        While the thread runs, only it may call this; a forked child has no such thread.
        """
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)
