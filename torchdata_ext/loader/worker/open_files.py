"""Files that are open when a worker is forked, or that a worker's threads share.

A fork shares each file's position, so workers that seek and read would get each other's bytes. Each
worker therefore opens every read-only file anew, under the same descriptor and at the same
position. That needs no knowledge of who holds the file. Where it can't be done, and between
threads, no batch is delivered in which a shared position was seen to move.

All of this goes by what positions and locks are seen to do, and never by how the user's code looks.
"""

import contextlib
import functools
import math
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchdata_ext.compat.multiprocessing_private import observe_lock
from torchdata_ext.compose.nesting import leaves
from torchdata_ext.core.errors import UnsafeDataset
from torchdata_ext.diagnostics import hazards
from torchdata_ext.loader.config import Config

if sys.platform != "win32":
    import fcntl

_DESCRIPTORS = "/proc/self/fd"

_SHARED_FILE = (
    "{} is a file whose position the workers share, so they would read each other's bytes. Open "
    "it in worker_init_fn or for each read. On Linux it is enough to open it read-only."
)
_SHARED_PIPE = (
    "{} is an open pipe, whose bytes forked workers would take from one another. Open it in "
    "worker_init_fn or on first use, or use one worker."
)
_PARTLY_LOCKED = (
    "{} is moved both under a multiprocessing lock and outside it, so the workers may either share "
    "its position or each have their own. Hold the lock for every seek and read, or for none."
)
_SHARED_BY_THREADS = (
    "{} is an open file, and samples that load at once would read each other's bytes from it. "
    "Open it for each read, or keep one for each thread in a threading.local()."
)
_MAY_BE_LOCKED = (
    "{} is an open file whose position all samples share. Nothing proves that a lock guards it, so "
    "they now load one at a time. To overlap them, open it for each read, or keep one for each "
    "thread in a threading.local()."
)

FileCheck = Callable[[], None]
"""This raises `UnsafeDataset` if the last batch may have had another worker's bytes."""


def _offset(fd: int) -> int:
    return os.lseek(fd, 0, os.SEEK_CUR)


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
                identity = status.st_dev, status.st_ino
                return cls(fd, identity, _offset(fd), status.st_size)
        return None


class InheritedFiles:
    """The files that a pool's workers inherit.

    Make this just before the fork, since positions move on afterwards.
    """

    def __init__(self, config: Config) -> None:
        self._reopened = list(_reopenable_files())
        # Those that the user's objects hold, by path.
        self._held: dict[str, OpenFile] = {}
        self._pipes: dict[str, int] = {}
        self._is_alone = config.num_workers == 1
        if config.iterable or not self._is_alone:
            self._find_held(config)

    def _find_held(self, config: Config) -> None:
        roots = {"dataset": config.dataset, "collate_fn": config.collate_fn}
        for reached in hazards.open_files(roots):
            fd = _descriptor_of(reached.value)
            if fd is None:
                continue
            file = OpenFile.of(fd)
            if file is not None:
                self._held[reached.path] = file
            elif not self._is_alone and stat.S_ISFIFO(os.fstat(fd).st_mode):
                if hazards.stays_inherited(reached, config.worker_init_fn):
                    raise UnsafeDataset(_SHARED_PIPE.format(reached.path))
                self._pipes[reached.path] = fd

    def take_over(self, config: Config) -> list[FileCheck]:
        """In a new worker, open the files anew, and return the checks to make after each batch."""
        checks: list[FileCheck] = [_stand_in(path, fd) for path, fd in self._pipes.items()]
        locks = []
        if config.iterable and self._held:
            locks = hazards.process_locks({"dataset": config.dataset})

        # A duplicate goes on showing the shared position, whatever becomes of the descriptor.
        paths = {file.fd: path for path, file in self._held.items()}
        shared = {fd: os.dup(fd) for fd, path in paths.items() if _is_still(self._held[path])}
        own = {file.fd for file in self._reopened if _reopen(file)}
        for fd, duplicate in shared.items():
            path = paths[fd]
            file = self._held[path]._replace(fd=duplicate)
            if fd in own and locks:
                checks.append(_LockedPosition(path, os.dup(fd), duplicate, locks).check)
            elif fd in own:
                os.close(duplicate)
            else:
                checks.append(functools.partial(_refuse_if_read, file, _SHARED_FILE.format(path)))
        return [] if self._is_alone else checks  # A lone worker can't get another's bytes.


def _descriptor_of(file: Any) -> int | None:
    # It is in memory, or a C library has its descriptor.
    with contextlib.suppress(OSError, AttributeError):
        return file.fileno()
    return None


def _reopenable_files() -> Iterator[OpenFile]:
    """Yield the readable files that nobody can write at the shared position."""
    for fd in map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()):
        if fd > 2 and (file := OpenFile.of(fd)):
            with contextlib.suppress(OSError):
                flags = fcntl.fcntl(fd, fcntl.F_GETFL)
                mode = flags & os.O_ACCMODE
                if mode == os.O_RDONLY or (mode == os.O_RDWR and flags & os.O_APPEND):
                    yield file


def _is_still(file: OpenFile) -> bool:
    """Tell whether the descriptor is still open on the same file."""
    now = OpenFile.of(file.fd)
    return now is not None and now.identity == file.identity


def _reopen(file: OpenFile) -> bool:
    """Give a descriptor a position of its own, and return whether that worked."""
    if not _is_still(file):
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


def _refuse_if_read(before: OpenFile, refusal: str) -> None:
    now = OpenFile.of(before.fd)
    # A file that grows is a log, whose writers need the shared position.
    if now is not None and now.position != before.position and now.size == before.size:
        raise UnsafeDataset(refusal)


def _stand_in(path: str, pipe: int) -> FileCheck:
    """Put a file of one byte in a pipe's place, since only a file shows that it has been read."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"\n")
        file.seek(0)
        os.dup2(file.fileno(), pipe, inheritable=False)
    before = OpenFile.of(os.dup(pipe))
    assert before is not None
    return functools.partial(_refuse_if_read, before, _SHARED_PIPE.format(path))


class _LockedPosition:
    """This shares a file's position among a stream's workers just while they hold a lock.

    Workers that take turns at a file each go on where another stopped, and would otherwise each
    read everything. A worker that moves the file outside the lock keeps its own position.
    """

    def __init__(self, path: str, own: int, shared: int, locks: list[Any]) -> None:
        self._path, self._own, self._shared = path, own, shared
        self._position = _offset(own)  # When the lock was last taken or given up.
        self._depth = 0
        self._moved_inside = self._moved_outside = False
        for lock in locks:
            observe_lock(lock, self._acquired, self._releasing)

    def _has_moved(self) -> bool:
        before, self._position = self._position, _offset(self._own)
        return self._position != before

    def _acquired(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._moved_outside |= self._has_moved()
            if not self._moved_outside:
                # `_releasing` counts this too as a move under the lock.
                os.lseek(self._own, _offset(self._shared), os.SEEK_SET)

    def _releasing(self) -> None:
        if not self._depth:  # A semaphore may be released by a process that never took it.
            return
        self._depth -= 1
        if self._has_moved():
            self._moved_inside = True
            os.lseek(self._shared, self._position, os.SEEK_SET)

    def check(self) -> None:
        if not self._depth:
            self._moved_outside |= self._has_moved()
        if self._moved_outside and self._moved_inside:
            raise UnsafeDataset(_PARTLY_LOCKED.format(self._path))


class ThreadFileWatch:
    """This notices a batch whose threads have moved the position of a file that they share."""

    def __init__(self, dataset: Any) -> None:
        self._roots = {"dataset": dataset}
        self._files: dict[str, Any] = {}
        self._positions: dict[str, int] = {}
        self._has_checked = False

    def before_batch(self) -> None:
        if not self._has_checked:
            self._files = self._find()
        self._positions = {path: _position(file) for path, file in self._files.items()}

    def why_load_again(self) -> str | None:
        """Return why the batch must be loaded again without threads, or None if it is sound.

        A dataset that holds no lock is refused instead, since it was never meant for threads.
        """
        if not self._has_checked:  # Files are often opened on first use.
            self._has_checked = True
            self._files = self._find() | self._files
        before = self._positions
        moved = [one for one, file in self._files.items() if _position(file) != before.get(one, 0)]
        if not moved:
            return None
        if not hazards.holds_a_lock(self._roots):
            raise UnsafeDataset(_SHARED_BY_THREADS.format(moved[0]))
        for path in moved:
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                self._files[path].seek(before.get(path, 0))
        return _MAY_BE_LOCKED.format(moved[0])

    def _find(self) -> dict[str, Any]:
        samples = math.inf
        with contextlib.suppress(Exception):  # A dataset needs no length.
            samples = max(min(map(len, leaves(self._roots["dataset"], stacks=True))), 2)
        return {path: file for path, file, _ in hazards.open_files(self._roots, samples)}


def _position(file: Any) -> int:
    # It is a pipe, or has been closed.
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        return file.tell()
    return 0
