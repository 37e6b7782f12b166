"""Sources: the files, or the groups in them, that a dataset joins end to end."""

import fnmatch
import glob
import posixpath
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import h5py

from torchdata_ext.hdf5.scan.opening import note_links, reading
from torchdata_ext.storage.filenames import natural_key
from torchdata_ext.storage.table import IndexTable, Interned

Groups = Sequence[str] | Callable[[h5py.File], Iterable[Any]]
"""Patterns for the groups that are sources, or a function that gives them for an open file."""


class Source(NamedTuple):
    """A source is a file, or a group in one, that gives a dataset some of its rows."""

    file: str
    group: str
    """Empty for the whole file."""

    def __str__(self) -> str:
        return f"{self.file}:{self.group}" if self.group else self.file

    def name_of(self, key: str) -> str:
        """The path in the file of a key."""
        if key == ".":
            return self.group or "/"
        return posixpath.join(self.group, key)


class PackedSources(Sequence[Source]):
    """This is the list of sources in an index's table."""

    def __init__(self, table: IndexTable) -> None:
        self._files: Interned = table["file"]
        self._groups = table.strings("group")

    def __len__(self) -> int:
        return len(self._files.codes)

    def __getitem__(self, index: Any) -> Any:
        number = range(len(self))[index]
        if isinstance(number, range):
            return [self[one] for one in number]
        return Source(self._files.values[self._files.codes.item(number)], self._groups[number])

    def __repr__(self) -> str:
        return repr(self[:])


def as_patterns(names: Any) -> list[str]:
    """Return one name or several as a list of text. Names that were read from a file are bytes."""
    if not isinstance(names, Iterable):
        raise TypeError(
            f"groups must be names or patterns, or a function that returns them, not {names!r}."
        )
    found = [names] if isinstance(names, str | bytes) else list(names)
    for name in found:
        if not isinstance(name, str | bytes):
            raise TypeError(f"groups must be names or patterns, not {name!r}.")
    return [
        name.decode(errors="surrogateescape") if isinstance(name, bytes) else str(name)
        for name in found
    ]


def patterns_for(file: h5py.File, path: str, groups: Groups) -> Sequence[str]:
    """Return the patterns for one file."""
    try:
        return as_patterns(groups(file)) if callable(groups) else groups
    except Exception as error:
        error.add_note(f"This happened in groups=, on {path}.")
        raise


def matching_groups(file: h5py.File, path: str, groups: Groups) -> tuple[list[str], list[str]]:
    """Return the groups and datasets that match, and the patterns that match none.

    Each pattern's matches are in natural order.
    """
    patterns = patterns_for(file, path, groups)
    found: dict[str, None] = {}
    unmatched = []
    with reading(path, "/"):
        for pattern in patterns:
            names = [""]
            for part in filter(None, pattern.split("/")):
                names = [
                    posixpath.join(name, child)
                    for name in names
                    for child in _children(file, name, part)
                ]
            found.update(dict.fromkeys(names))
            if not names:
                unmatched.append(pattern)
    return list(found), unmatched


def _children(file: h5py.File, name: str, pattern: str) -> list[str]:
    note_links(file, name)
    group = h5py.h5o.open(file.id, name.encode() or b"/")
    if not isinstance(group, h5py.h5g.GroupID):
        return []
    if group.links.exists(pattern.encode()):
        return [pattern]
    names: list[bytes] = []
    if glob.has_magic(pattern):
        group.links.iterate(names.append, order=h5py.h5.ITER_NATIVE)
    texts = (name.decode(errors="surrogateescape") for name in names)
    return sorted((text for text in texts if fnmatch.fnmatchcase(text, pattern)), key=natural_key)
