"""A folder of output that appears whole, or not at all."""

import contextlib
import errno
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path


def _check(target: Path, ours: re.Pattern[str], overwrite: bool) -> None:
    if not os.path.lexists(target):
        return
    names = os.listdir(target)
    if foreign := [name for name in names if not ours.fullmatch(name)]:
        raise FileExistsError(
            errno.EEXIST, f"Give a new or empty folder; this one holds {foreign[0]!r}", str(target)
        )
    if names and not overwrite:
        raise FileExistsError(
            errno.EEXIST, "This folder was packed before; --overwrite replaces it", str(target)
        )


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
def staged_folder(target: Path, ours: re.Pattern[str], *, overwrite: bool) -> Iterator[Path]:
    """Yield a hidden folder to write in, which becomes `target` if the block ends without an error.

    An existing folder is replaced only with `overwrite`, and only if all the names in it match
    `ours`.
    """
    target = target.resolve()
    _check(target, ours, overwrite)
    if target == Path.cwd() or os.path.ismount(target):
        raise ValueError(
            f"{target} can't be swapped for the finished output. Give a new folder inside it."
        )
    hidden = target.with_name(f".{target.name}.unfinished")
    hidden.mkdir(parents=True, exist_ok=True)
    new, old = hidden / "new", hidden / "old"
    with _locked(hidden):
        try:
            if old.exists() and not target.exists():  # A run was killed between its two renames.
                old.rename(target)
                _check(target, ours, overwrite)
            for stale in (new, old):
                shutil.rmtree(stale, ignore_errors=True)
            new.mkdir()
            yield new
            _check(target, ours, overwrite)
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
            shutil.rmtree(hidden, ignore_errors=True)
