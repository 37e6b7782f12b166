"""Files that are open when a worker is forked, or that a worker's threads share.

A fork shares each file's position, so workers that seek and read would get each other's bytes. Each
worker therefore opens every read-only file anew, under the same descriptor and at the same
position. That needs no knowledge of who holds the file. Where it can't be done, and between
threads, we refuse once a shared position is seen to move.
"""

import contextlib
import math
import os
import stat
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchdata_ext.compose.nesting import leaves
from torchdata_ext.core.errors import UnsafeDataset
from torchdata_ext.diagnostics.hazards import (
    files_under_a_process_lock,
    stays_inherited,
    unguarded_files,
)
from torchdata_ext.loader.config import Config

if sys.platform != "win32":
    import fcntl

_DESCRIPTORS = "/proc/self/fd"


class OpenFile(NamedTuple):
    """A descriptor of a regular file, as it was in the training process before the fork."""

    fd: int
    identity: tuple[int, int]
    position: int
    size: int

    @classmethod
    def of(cls, fd: int) -> "OpenFile | None":
        with contextlib.suppress(OSError):  # Another thread may have closed it.
            status = os.fstat(fd)
            if stat.S_ISREG(status.st_mode):
                return cls(
                    fd, (status.st_dev, status.st_ino), os.lseek(fd, 0, os.SEEK_CUR), status.st_size
                )
        return None


class InheritedFiles:
    """The files that a pool's workers inherit.

    Make this just before the fork, since positions move on afterwards.
    """

    def __init__(self, config: Config) -> None:
        # A stream's workers may share a position on purpose, and would otherwise each read
        # everything.
        locked = files_under_a_process_lock({"dataset": config.dataset}) if config.iterable else []
        shared = set(map(_descriptor_of, locked))
        self._reopened = [file for file in _reopenable_files() if file.fd not in shared]
        # Those that the dataset holds, by path, if several workers get them.
        self._held: dict[str, OpenFile] = {}
        if config.num_workers > 1:
            self._find_held(config)

    def _find_held(self, config: Config) -> None:
        for reached in unguarded_files(
            {"dataset": config.dataset, "collate_fn": config.collate_fn}
        ):
            if (fd := _descriptor_of(reached.value)) is None:
                continue
            if file := OpenFile.of(fd):
                self._held[reached.path] = file
            elif stat.S_ISFIFO(os.fstat(fd).st_mode) and stays_inherited(
                reached, config.worker_init_fn
            ):
                raise UnsafeDataset(
                    f"{reached.path} is an open pipe, whose bytes forked workers would take from "
                    "one another. Open it in worker_init_fn or on first use, or use one worker."
                )

    def take_over(self) -> "PositionWatch | None":
        """In a new worker: open the files anew, and return a watch on those of the dataset that
        stay shared.
        """
        own = {file.fd for file in self._reopened if _reopen(file)}
        shared = {path: file for path, file in self._held.items() if file.fd not in own}
        if not shared:
            return None
        # A duplicate goes on showing the shared position after the dataset has closed its
        # descriptor.
        return PositionWatch(
            {path: file._replace(fd=os.dup(file.fd)) for path, file in shared.items()}
        )


def _descriptor_of(file: Any) -> int | None:
    # It is in memory, or a C library has its descriptor.
    with contextlib.suppress(OSError, AttributeError):
        return file.fileno()
    return None


def _reopenable_files() -> Iterator[OpenFile]:
    """Yield the files that are open for reading, and that nobody can write at the
    shared position.
    """
    for fd in map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()):
        if fd > 2 and (file := OpenFile.of(fd)):
            with contextlib.suppress(OSError):
                flags = fcntl.fcntl(fd, fcntl.F_GETFL)
                mode = flags & os.O_ACCMODE
                if mode == os.O_RDONLY or (mode == os.O_RDWR and flags & os.O_APPEND):
                    yield file


def _reopen(file: OpenFile) -> bool:
    """Give a descriptor a position of its own, and return whether that worked."""
    now = OpenFile.of(file.fd)
    if now is None or now.identity != file.identity:
        return False
    try:
        # Unlike its path, this reaches the same file even after it was renamed or deleted.
        flags = fcntl.fcntl(file.fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT)
        own = os.open(f"{_DESCRIPTORS}/{file.fd}", flags)
    except OSError:
        return False
    os.lseek(own, file.position, os.SEEK_SET)
    os.dup2(own, file.fd, os.get_inheritable(file.fd))
    os.close(own)
    return True


class PositionWatch:
    """This refuses a dataset that reads from a file whose position all workers share."""

    def __init__(self, files: dict[str, OpenFile]) -> None:
        self._files = files

    def check(self) -> None:
        for path, before in self._files.items():
            now = OpenFile.of(before.fd)
            # A file that grows is a log, whose writers need the shared position.
            if now is not None and now.position != before.position and now.size == before.size:
                raise UnsafeDataset(
                    f"{path} is a file whose position the workers share, so they would read each "
                    "other's bytes. Open it in worker_init_fn or for each read. On Linux it is "
                    "enough to open it read-only."
                )


class ThreadFileWatch:
    """This refuses a dataset whose threads move the position of one file, with no sign of
    a lock.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._files: dict[str, tuple[Any, int]] = {}
        self._has_checked = False

    def before_batch(self) -> None:
        files = (
            {path: file for path, (file, _) in self._files.items()}
            if self._has_checked
            else dict(self._find())
        )
        self._files = {path: (file, _position(file)) for path, file in files.items()}

    def check(self) -> None:
        if not self._has_checked:  # Files are often opened on first use.
            self._has_checked = True
            self._files = {path: (file, 0) for path, file in self._find()} | self._files
        for path, (file, before) in self._files.items():
            if _position(file) != before:
                raise UnsafeDataset(
                    f"{path} is an open file, and samples that load at once would read each "
                    "other's bytes from it. Open it for each read, keep one for each thread in a "
                    "threading.local(), or hold a lock."
                )

    def _find(self) -> Iterator[tuple[str, Any]]:
        samples = math.inf
        with contextlib.suppress(Exception):  # A dataset needs no length.
            samples = max(min(map(len, leaves(self._dataset, stacks=True))), 2)
        return (
            (path, file) for path, file, _ in unguarded_files({"dataset": self._dataset}, samples)
        )


def _position(file: Any) -> int:
    # It is a pipe, or has been closed.
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        return file.tell()
    return 0
