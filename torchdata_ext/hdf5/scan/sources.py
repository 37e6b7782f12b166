"""Sources: the files, or the groups in them, that a dataset joins end to end."""

import bisect
import fnmatch
import glob
import itertools
import posixpath
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan.opening import note_links, reading
from torchdata_ext.storage.filenames import natural_key
from torchdata_ext.storage.sharing import SharesArrays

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
        return (self.group or "/") if key == "." else posixpath.join(self.group, key)


class PackedSources(SharesArrays, Sequence[Source]):
    """This is a list of sources in packed arrays. Python objects would be copied into every worker.

    File k has the sources from `firsts[k]` up to `firsts[k + 1]`, and `bounds` cuts their groups
    out of `text`.
    """

    def __init__(self, paths: list[str], firsts: list[int], text: Array, bounds: Array) -> None:
        self.paths, self.firsts, self.text, self.bounds = paths, firsts, text, bounds

    @classmethod
    def of(cls, path: str, groups: Sequence[str]) -> "PackedSources":
        names = [group.encode(errors="surrogatepass") for group in groups]
        bounds = np.array([0, *itertools.accumulate(map(len, names))], np.int64)
        return cls([path], [0, len(names)], np.frombuffer(b"".join(names), np.uint8), bounds)

    @classmethod
    def joined(cls, some: Sequence["PackedSources"]) -> "PackedSources":
        counts, sizes = list(map(len, some)), np.array([len(one.text) for one in some])
        before = itertools.accumulate(counts, initial=0)
        firsts = [
            0,
            *(
                first + start
                for one, start in zip(some, before, strict=False)
                for first in one.firsts[1:]
            ),
        ]
        ends = np.concatenate([one.bounds[1:] for one in some]) + np.repeat(
            np.cumsum(sizes) - sizes, counts
        )
        paths = [path for one in some for path in one.paths]
        return cls(paths, firsts, np.concatenate([one.text for one in some]), np.append(0, ends))

    def span(self, file: int) -> slice:
        return slice(*self.firsts[file : file + 2])

    def of_file(self, file: int) -> "PackedSources":
        bounds = self.bounds[self.firsts[file] : self.firsts[file + 1] + 1]
        return PackedSources(
            [self.paths[file]],
            [0, len(bounds) - 1],
            self.text[bounds[0] : bounds[-1]],
            bounds - bounds[0],
        )

    def __len__(self) -> int:
        return self.firsts[-1]

    def __getitem__(self, index: Any) -> Any:
        number = range(self.firsts[-1])[index]
        if isinstance(number, range):
            return [self[one] for one in number]
        group = str(
            self.text.data[self.bounds.item(number) : self.bounds.item(number + 1)],
            "utf-8",
            "surrogatepass",
        )
        return Source(self.paths[bisect.bisect(self.firsts, number) - 1], group)

    def __eq__(self, other: object) -> bool:
        return self[:] == other[:] if isinstance(other, list | PackedSources) else NotImplemented

    def __add__(self, other: Iterable[Source]) -> list[Source]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Source]) -> list[Source]:
        return [*other, *self]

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
    """Return the groups and datasets that match, each pattern's in natural order, and the patterns
    that match none.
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
            unmatched += [pattern] * (not names)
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
