"""What an index depends on, noted while it is built, so that a stored one can be checked.

Code that builds an index asks the file system through this module. A fact is a question with the
answer that it had.
"""

import contextlib
import contextvars
import os
import stat
import time
from collections import Counter
from collections.abc import Callable, Iterator

from torchdata_ext.storage import paths
from torchdata_ext.storage.local import Stamp
from torchdata_ext.storage.remote.urls import is_url

Fact = tuple[str, str, str]
"""The kind of question, what it is about, and the answer."""

UNSETTLED = "?"
"""The signature of a file that could change without showing it.

It counts as equal to none, not even itself.
"""

_HAS_FILES = "has files"
"""This kind of fact has a folder's signature, for work that only found files there.

A new file changes the signature and not the work, so whoever knows the files looks again.
"""

_SECOND = 10**9
_TICK = 12 * 10**6  # A file's times come from a clock that may advance only every 10 ms.
# After so many questions about the files of one folder, its own signature answers for the rest.
_SINGLY = 32


def signature(path: str, since: int | None = None) -> str:
    """Return a text that changes whenever a file does, or a folder's list of names.

    It is empty if nothing is there.

    Args:
        since: For a signature that will be stored, the `time.time_ns()` at which the work on this
            file began.
    """
    if is_url(path):
        if not paths.is_file(path):
            return ""
        found = paths.stamp_of(path)
        return repr(found[1:]) if found.version else UNSETTLED
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return UNSETTLED
    # Unlike the time of modification, the time of change can't be set back, as `cp -p` and `tar`
    # do.
    changed = status.st_ctime_ns
    if since is not None:
        age = time.time_ns() - changed
        if (changed > since and age > -_TICK) or (
            changed % _SECOND == 0 and abs(age) < 2 * _SECOND
        ):
            return UNSETTLED
        if 0 <= age < _TICK:  # A second write in the same tick would leave the times as they are.
            time.sleep((_TICK - age) / _SECOND)
    return f"{status.st_size} {status.st_mtime_ns} {changed} {status.st_ino}"


QUESTIONS: dict[str, Callable[[str], object]] = {
    "signature": lambda path: signature(path),
    "is file": paths.is_file,
    "is folder": paths.is_folder,
    "matches": lambda about: paths.matching(*about.split("\0")),
    "working folder": lambda _: os.getcwd(),
}
"""How to answer each kind of question. A package adds the kinds that only it can answer."""


class DependencyLog:
    """This collects what one piece of work depends on."""

    def __init__(self) -> None:
        self.began = time.time_ns()
        self.answers: dict[tuple[str, str], str] = {}
        self.asked = Counter[str]()
        """How many files were looked for in each folder."""

    def facts(self) -> list[Fact]:
        return sorted((kind, about, answer) for (kind, about), answer in self.answers.items())


_current = contextvars.ContextVar[DependencyLog | None]("watch", default=None)
current = _current.get


@contextlib.contextmanager
def watching(watch: DependencyLog | None) -> Iterator[None]:
    """Collect the facts of this block in `watch`, or with None nowhere."""
    token = _current.set(watch)
    try:
        yield
    finally:
        _current.reset(token)


class Checker:
    """A checker tells whether facts still hold, and asks each question only once."""

    def __init__(self) -> None:
        self._answers: dict[tuple[str, str], str] = {}

    def holds(self, facts: list[Fact]) -> bool:
        # First, since its URLs may need secrets to be asked.
        if any(answer == UNSETTLED and kind != _HAS_FILES for kind, _, answer in facts):
            return False
        try:
            return self._agree(facts)
        except PermissionError:  # Doing the work again shows whether that matters.
            return False

    def _agree(self, facts: list[Fact]) -> bool:
        paths.look_up(about for kind, about, _ in facts if kind in ("signature", "is file"))
        for kind, about, answer in facts:
            if kind == _HAS_FILES:
                continue
            now = self._answers.get((kind, about))
            if now is None:
                now = self._answers[kind, about] = str(QUESTIONS[kind](about))
            if now != answer:
                return False
        return True


def changed_folders(facts: list[Fact]) -> tuple[list[str], list[Fact]]:
    """Return the folders in which the work found files, and whose names have changed since.

    Also return the facts as they will be, once those files have been found again.
    """
    began, changed, renewed = time.time_ns(), [], []
    for kind, about, answer in facts:
        if kind == _HAS_FILES and (answer == UNSETTLED or signature(about) != answer):
            changed.append(about)
            answer = signature(about, began)
        renewed.append((kind, about, answer))
    return changed, renewed


def note(kind: str, about: str, answer: object) -> None:
    """Note the answer that the work got to a question."""
    watch = current()
    if watch is not None and watch.answers.setdefault((kind, about), str(answer)) != str(answer):
        never_holds()


def depends_on(kind: str, about: str = "") -> None:
    """Note the answer that a question has now."""
    watch = current()
    if watch is not None and (kind, about) not in watch.answers:
        note(kind, about, QUESTIONS[kind](about))


def never_holds() -> None:
    """Note that the work depends on what can't be checked, so that every open does it again."""
    watch = current()
    if watch is not None:
        watch.answers["signature", ""] = UNSETTLED


def will_read(path: str) -> None:
    """Note that the work is about to read a file's content or a folder's names."""
    watch = current()
    if watch is not None and ("signature", path) not in watch.answers:
        watch.answers["signature", path] = signature(path, watch.began)


def folder_of(path: str) -> str:
    """Return a path up to and with its last slash, as facts spell a folder that has files."""
    return path[: path.rfind("/") + 1]


def will_find_files_in(folder: str) -> None:
    """Note that the work is about to count on some of a folder's files being there."""
    watch = current()
    if os.sep != "/" or not folder.endswith("/"):
        will_read(folder or ".")
    elif watch is not None and (_HAS_FILES, folder) not in watch.answers:
        watch.answers[_HAS_FILES, folder] = signature(folder, watch.began)


def isfile(path: str) -> bool:
    """Return whether this is a file, and note it."""
    watch = current()
    if watch is not None and not is_url(path):
        folder = folder_of(path) if os.sep == "/" else os.path.dirname(path)
        watch.asked[folder] += 1
        is_new = ("is file", path) not in watch.answers
        # A link's target can come and go without a trace in the link's folder.
        if watch.asked[folder] > _SINGLY and is_new and not os.path.islink(path):
            will_find_files_in(folder)
            found = os.path.isfile(path)
            if not found:  # Here a new file may matter.
                will_read(folder or ".")
            return found
    found = paths.is_file(path)
    note("is file", path, found)
    return found


def isdir(path: str) -> bool:
    """Return whether this is a folder, and note it."""
    found = paths.is_folder(path)
    note("is folder", path, found)
    return found


def matches(folder: str, pattern: str) -> list[str]:
    """Return the paths of a folder's files whose names match, and note them."""
    found = paths.matching(folder, pattern)
    note("matches", f"{folder}\0{pattern}", found)
    return found


def stamp(path: str) -> Stamp:
    """Return the stamp of a file that is about to be read, and note that."""
    will_read(path)
    return paths.stamp_of(path)
