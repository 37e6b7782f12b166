"""The files in a folder, or of a glob, on disk or remote.

`glob.glob` and fsspec both take a folder that can't be listed for an empty one, which makes a
dataset smaller in silence. Here that is an error, and only folders that could hold a match are
listed.
"""

import errno
import fnmatch
import functools
import glob
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# File systems keep these for themselves, and let no user list them.
_SYSTEM_FOLDERS = ("lost+found", "System Volume Information", "$RECYCLE.BIN")


def _is_hidden(name: str) -> bool:
    # These include the `._name` twins that macOS leaves.
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def fits(name: str, part: str) -> bool:
    """Return whether a name matches one part of a glob.

    As in a shell, no wildcard matches a hidden name.
    """
    if not glob.has_magic(part):
        return name == part
    return (part.startswith(".") or not _is_hidden(name)) and fnmatch.fnmatch(name, part)


def _all_fit(names: Sequence[str], parts: Sequence[str]) -> bool:
    if not names or not parts:
        return not names and not parts
    if parts[0] != "**":
        return fits(names[0], parts[0]) and _all_fit(names[1:], parts[1:])
    if len(parts) == 1:
        return not any(map(_is_hidden, names))
    return _all_fit(names, parts[1:]) or (not _is_hidden(names[0]) and _all_fit(names[1:], parts))


class Tree:
    """A tree finds files among folders.

    This one is the local disk, and a subclass reaches others.
    """

    lists_cheaply = False
    """Whether one listing of all that is below a folder costs less than one for each subfolder."""

    def split(self, pattern: str) -> tuple[str, list[str]]:
        """Return the folder at which a glob starts, and its parts from there."""
        drive, rest = os.path.splitdrive(pattern)
        parts = rest.replace(os.sep, "/").split("/")
        if len(parts) > 1 and not parts[0]:
            return drive + os.sep, parts[1:]
        return drive, parts

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)

    def map(self, function: Callable[[str], T], paths: Sequence[str]) -> Iterable[T]:
        return map(function, paths)

    def children(self, folder: str, wanted: Callable[[str], bool], prefix: str) -> dict[str, bool]:
        """Return whether each wanted name in a folder is a folder.

        All wanted names begin with `prefix`.
        """
        with os.scandir(folder or ".") as entries:
            return {entry.name: entry.is_dir() for entry in entries if wanted(entry.name)}

    def is_loop(self, folder: str, depth: int) -> bool:
        """Return whether a folder is a link to one of so many that it is in."""
        if not os.path.islink(folder):
            return False
        return any(os.path.samefile(folder, above) for above in Path(folder).parents[:depth])

    def files_below(self, folder: str) -> Iterable[str] | None:
        """Return the relative paths of all files below a folder, or None if it must be walked."""
        return None

    def is_file(self, path: str) -> bool:
        try:
            return not stat.S_ISDIR(os.stat(path).st_mode)
        except (FileNotFoundError, NotADirectoryError):
            return os.path.islink(path)  # Opening a broken link reports it.

    def _entries(
        self, folders: list[str], wanted: Callable[[str], bool], prefix: str, were_listed: bool
    ) -> Iterator[tuple[int, str, bool]]:
        """Yield each folder's position, each wanted name in it, and whether that is a folder.

        Args:
            were_listed: The folders come from a listing, so one that is missing is a fault and not
                a mismatch.
        """

        def children(folder: str) -> dict[str, bool]:
            try:
                return self.children(folder, wanted, prefix)
            except (FileNotFoundError, NotADirectoryError):
                if not were_listed:
                    return {}
                problem = (
                    "This folder is in its parent's listing, but can't be found. Try again, or "
                    "name the files"
                )
                raise OSError(errno.EIO, problem, folder) from None
            except PermissionError as error:
                problem = (
                    f"{error.strerror}. Files in this folder would be left out: allow listing it, "
                    "or name the files"
                )
                raise PermissionError(errno.EACCES, problem, error.filename or folder) from None

        for number, found in enumerate(self.map(children, folders)):
            for name, is_folder in found.items():
                yield number, name, is_folder

    def find(self, root: str, parts: Sequence[str]) -> list[str]:
        """Return the files whose paths from `root` match the parts of a glob."""
        folders, were_listed = [root], False
        for depth, part in enumerate(parts):
            rest = parts[depth:]
            if not glob.has_magic(part):
                paths = [self.join(folder, part) for folder in folders]
                were_listed = False
                if len(rest) == 1:
                    return list(itertools.compress(paths, self.map(self.is_file, paths)))
            elif part == "**" or (len(rest) > 1 and self.lists_cheaply):
                return self._find_deep(folders, rest, were_listed)
            else:
                prefix = re.split(r"[*?\[]", part)[0]
                entries = self._entries(
                    folders, functools.partial(fits, part=part), prefix, were_listed
                )
                wants_folders, were_listed = len(rest) > 1, True
                paths = [
                    self.join(folders[number], name)
                    for number, name, is_folder in entries
                    if is_folder == wants_folders
                ]
            folders = paths
        return folders

    def _find_deep(self, tops: list[str], parts: Sequence[str], were_listed: bool) -> list[str]:
        def wanted(name: str) -> bool:
            return not _is_hidden(name) or any(fits(name, part) for part in parts)

        found: list[str] = []
        folders: list[str] = []
        trails: list[tuple[str, ...]] = []  # The names that lead from its top to each folder.
        for top, below in zip(tops, self.map(self.files_below, tops), strict=True):
            if below is None:
                folders.append(top)
                trails.append(())
            else:
                found += [
                    self.join(top, path) for path in below if _all_fit(path.split("/"), parts)
                ]
        while folders:
            inner, inner_trails = [], []
            for number, name, is_folder in self._entries(folders, wanted, "", were_listed):
                path = self.join(folders[number], name)
                trail = *trails[number], name
                if not is_folder and _all_fit(trail, parts):
                    found.append(path)
                elif is_folder:
                    if self.is_loop(path, len(trail)):
                        raise OSError(
                            errno.ELOOP,
                            "This link leads back up, so files would repeat. Remove it",
                            path,
                        )
                    inner.append(path)
                    inner_trails.append(trail)
            folders, trails, were_listed = inner, inner_trails, True
        return found
