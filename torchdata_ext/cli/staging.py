"""Writing a command's output so that it appears whole, or not at all."""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def naming_a_full_disk(output: str, done: str) -> Iterator[None]:
    """Add the output's path to an error about space, since a failed write doesn't know it."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        problem = f"{error.strerror}, so nothing was {done}. Make room, or give another folder than"
        raise OSError(error.errno, problem, os.path.join(os.getcwd(), output)) from None


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a lock on a folder.

    It ends with our process, so whatever a killed run left is known to be stale.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                errno.EEXIST, "Another run is writing this folder", str(folder)
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def staged(target: Path, check_replaceable: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a hidden path for a file or a folder, which becomes `target` if the block succeeds.

    `check_replaceable` raises an error if what is at `target` has to stay.
    """
    target = target.resolve()
    check_replaceable(target)
    if target == Path.cwd() or os.path.ismount(target):
        raise ValueError(
            f"{target} can't be swapped for the finished output. Give a new folder inside it."
        )
    hidden = target.with_name(f".{target.name}.unfinished")
    hidden.mkdir(parents=True, exist_ok=True)
    new, old = hidden / "new", hidden / "old"
    if hidden.is_symlink() or any(path.stem not in ("new", "old") for path in hidden.iterdir()):
        problem = "The output is first written here, but this is something else. Move it away"
        raise FileExistsError(errno.EEXIST, problem, str(hidden))
    with _locked(hidden):
        try:
            if old.exists() and not target.exists():  # A run was killed between its two renames.
                old.rename(target)
                check_replaceable(target)
            for stale in list(hidden.iterdir()):
                if stale.is_dir():
                    shutil.rmtree(stale)
                else:
                    stale.unlink()
            yield new
            check_replaceable(target)
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
            shutil.rmtree(hidden, ignore_errors=True)
