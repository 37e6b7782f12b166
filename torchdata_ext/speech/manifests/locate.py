"""From a manifest's paths to files that exist, without a system call for each of millions."""

import contextlib
import errno
import itertools
import operator
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import printable, progress
from torchdata_ext.speech.containers import (
    Archive,
    ContainerFile,
    Folder,
    open_seqbin,
)
from torchdata_ext.speech.manifests.index import NOWHERE, IndexWriter
from torchdata_ext.speech.manifests.path_syntax import resolved
from torchdata_ext.speech.manifests.records import AudioMember, Block, stem
from torchdata_ext.speech.manifests.text import bad_line, place_of
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.filenames import PathLike
from torchdata_ext.storage.remote.urls import is_url

_ENTRY = re.compile(r"(.*\.seqbin)_([0-9]{1,9})", re.DOTALL | re.IGNORECASE)
# Common Voice and LJSpeech leave out the folder, and some corpora the extension.
_GUESSES = (
    ("", ""),
    ("clips/", ""),
    ("clips/", ".mp3"),
    ("wavs/", ".wav"),
    ("", ".wav"),
    ("", ".flac"),
    ("", ".mp3"),
)
# MLS, FLEURS with a folder for each manifest, and ESC-50.
_GUESSES_TOO = (("", ".opus"), ("audio/{}/", ""), ("{}/", ""), ("audio/", ""))
_NO_FILES = {
    r"\.ark:[0-9]+(\[.*\])?$": (
        "this is a place in a Kaldi archive, which we don't read. Write the audio to files"
    ),
}
_LISTED_FROM = 16  # Files wanted from a folder, for a listing to cost less than asking for each.
_WITNESSES = 32  # Paths of a manifest that are looked for, to choose its base.


def bases_of(manifest: str, root: PathLike | None, corpus: str | None = None) -> list[str]:
    """Return the folders at which a manifest's relative paths may start, best first.

    It may lie within a `corpus`.
    """
    if root is not None:
        return [paths.absolute(paths.name_of(root))]
    if is_url(manifest):
        bases = [posixpath.dirname(manifest), corpus]
    else:
        bases = [os.path.dirname(manifest), corpus, os.getcwd()]
    return list(dict.fromkeys(filter(None, bases)))


class Bases:
    """These are the `folders` at which a manifest's relative paths may start, until one is chosen.

    Choosing line by line would take a file that is missing from whichever other corpus has one of
    that name.
    """

    def __init__(self, folders: list[str]) -> None:
        self.folders = folders

    def choose(self, names: Sequence[str], is_in: Callable[[str, str], bool]) -> None:
        """Keep only the first folder that has any of these files."""
        if len(self.folders) > 1:
            witnesses = names[:: len(names) // _WITNESSES + 1]
            having = (
                folder for folder in self.folders if any(is_in(folder, name) for name in witnesses)
            )
            self.folders = list(itertools.islice(having, 1)) or self.folders


class _Unchecked(NamedTuple):
    """This is a block of loose files that was added before they were looked for."""

    rows: range
    lines: Sequence[int | str]
    folder: Folder
    common: int
    """The length of the prefix that its paths share."""
    hashes: Array
    """Of its paths, as the manifest has them."""


class Locator:
    """A locator finds the files that one manifest's paths stand for, and indexes them."""

    def __init__(
        self, index: IndexWriter, manifest: str, bases: Bases, open_tar: Callable[[str], Archive]
    ) -> None:
        self._index, self._manifest, self._bases, self._open_tar = index, manifest, bases, open_tar
        self._guesses = (
            *_GUESSES,
            *((inner.format(stem(manifest)), suffix) for inner, suffix in _GUESSES_TOO),
        )
        self._remedy = ""
        self._seqbins: dict[str, int] = {}
        self._tars: dict[str, tuple[int, dict[str, int]]] = {}
        self._folders: Counter[tuple[Folder, str]] = Counter()
        self._unchecked: list[_Unchecked] = []

    def add(self, block: Block) -> None:
        """Add a block to the index, in bulk if its paths are all of one kind.

        An empty path stands for no audio.
        """
        self._remedy = block.remedy
        block = resolved(
            self._manifest, block, lambda name, line: self._find(name, line).prefix + name
        )
        if len(self._bases.folders) > 1:
            self._bases.choose(block.paths, self._is_in)
        joined = "\n" + "\n".join(block.paths)
        if AudioMember in set(map(type, block.paths)) or not all(block.paths):
            self._add_each(block)
        elif ("_" in joined and ".seqbin_" in joined.lower()) or (
            ":" in joined and "\ntar:" in joined
        ):
            self._add_entries(block)
        elif ":" in joined and "://" in joined:
            paths.look_up(block.paths)
            self._add_each(block)
        elif joined.count("\n/") in (0, len(block.paths)):
            self._add_loose(block)
        else:
            self._add_each(block)

    def _is_in(self, base: str, path: str) -> bool:
        """Return whether a manifest's path is a relative one whose file is in this folder."""
        if isinstance(path, AudioMember) or not path:
            return False
        if path.startswith("tar:") and "#" in path:
            path = path[4:].partition("#")[0]
        elif match := _ENTRY.fullmatch(path):
            path = match[1]
        if paths.is_absolute(path):
            return False
        return any(
            dependencies.isfile(paths.join(base, inner) + path + suffix)
            for inner, suffix in self._guesses
        )

    def _add_entries(self, block: Block) -> None:
        # Not a list of tuples, which would keep the garbage collector busy.
        parts = list(
            itertools.chain.from_iterable(map(str.rpartition, block.paths, itertools.repeat("_")))
        )
        heads, tails = parts[::3], parts[2::3]
        digits = "".join(tails)
        if not (all(tails) and digits.isascii() and digits.isdigit() and max(map(len, tails)) <= 9):
            return self._add_each(block)
        new = [head for head in dict.fromkeys(heads) if head not in self._seqbins]
        if not all(head.lower().endswith(".seqbin") for head in new):
            return self._add_each(block)
        paths.look_up(paths.join(self._bases.folders[0], head) for head in new)
        for head in new:
            self._seqbin(head, block.numbers[heads.index(head)])
        places = np.fromiter(map(self._seqbins.__getitem__, heads), np.int64, len(heads))
        entries = np.fromiter(map(int, tails), np.int64, len(tails))
        if ((entries < 1) | (entries > self._index.entry_counts(places))).any():
            return self._add_each(block)  # For its message.
        self._index.add(block, places, entries, None)

    def _path_of(self, place: int) -> str:
        container = self._index.places[place]
        assert isinstance(container, ContainerFile)
        return container.path

    def _add_each(self, block: Block) -> None:
        places, entries, names = zip(*map(self._locate, block.paths, block.numbers), strict=True)
        self._index.add(block, np.array(places), np.array(entries), names)

    def _locate(self, path: str, line: int | str) -> tuple[int, int, str]:
        """Return the place, entry and name of the audio at a manifest's path."""
        if isinstance(path, AudioMember):
            return self._index.number_of(path.container), path.entry, path
        if not path:
            return NOWHERE, 0, ""
        if path.startswith("tar:") and "#" in path:
            archive, _, member = path[4:].partition("#")
            if archive not in self._tars:
                opened = self._open_tar(self._find(archive, line).prefix + archive)
                self._tars[archive] = self._index.number_of(opened.container), opened.entries
            place, members = self._tars[archive]
            entry = members.get(posixpath.normpath(member))
            if entry is None:
                raise bad_line(
                    self._manifest, line, f"{self._path_of(place)} has no file {member!r}"
                )
            return place, entry, member
        match = _ENTRY.fullmatch(path)
        if match:
            place, entry = self._seqbin(match[1], line), int(match[2])
            count = self._index.entry_counts(np.array(place))
            if not 1 <= entry <= count:
                seqbin = self._path_of(place)
                problem = f"{seqbin} has no utterance {entry}. It has {count:,}, counted from 1"
                raise bad_line(self._manifest, line, problem)
            return place, entry, ""
        return self._index.number_of(self._find(path, line, self._guesses)), 0, path

    def _seqbin(self, name: str, line: int | str) -> int:
        if name not in self._seqbins:
            self._seqbins[name] = self._index.number_of(
                open_seqbin(self._find(name, line).prefix + name)
            )
        return self._seqbins[name]

    def _find(
        self, name: str, line: int | str, guesses: Sequence[tuple[str, str]] = _GUESSES[:1]
    ) -> Folder:
        """Return the folder, and any missing extension, with which `name` is an existing file."""
        absolute = paths.is_absolute(name)
        for inner, suffix in guesses:
            for base in self._bases.folders:
                folder = Folder("" if absolute else paths.join(base, inner), suffix)
                if dependencies.isfile(folder.prefix + name + suffix):
                    if not absolute:
                        self._bases.folders = [base]
                    return folder
        problem = self._why_missing(name)
        raise FileNotFoundError(
            errno.ENOENT, printable(f"{self._manifest}, {place_of(line)}: {problem}"), name
        )

    def _why_missing(self, name: str) -> str:
        for pattern, problem in _NO_FILES.items():
            if re.search(pattern, name):
                return problem
        if paths.is_absolute(name):
            if self._remedy:
                return f"no such file; {self._remedy}"
            return "no such file"
        problem = f"no such file in {' or '.join(self._bases.folders)}"
        if "\\" in name and os.sep == "/":
            return f"{problem}; write its folders with '/'"
        return f"{problem}; {self._remedy or 'set root= to its folder'}"

    def _add_loose(self, block: Block) -> None:
        """Add loose files as if all were in the first one's folder, which `finish` checks."""
        folder = self._find(block.paths[0], block.numbers[0], self._guesses)
        first = len(self._index)
        common = self._index.add_loose(block, folder)
        parts = map(str.rpartition, block.paths, itertools.repeat("/"))
        for (inner, slash), count in Counter(map(operator.itemgetter(0, 1), parts)).items():
            self._folders[folder, inner + slash] += count
        hashes = np.fromiter(map(hash, block.paths), np.int64, len(block.paths))
        rows = range(first, len(self._index))
        self._unchecked.append(_Unchecked(rows, block.numbers, folder, common, hashes))

    def _listed(self, wanted: Folder) -> Array:
        """Return the sorted hashes of the names that a manifest could use for a folder's files."""
        hashes = [np.empty(0, np.int64)]
        for (folder, inner), count in self._folders.items():
            if folder != wanted or count < _LISTED_FROM or is_url(folder.prefix):
                continue
            with contextlib.suppress(OSError, ValueError):
                dependencies.will_find_files_in(folder.prefix + inner)
                names = os.listdir(folder.prefix + inner)
                suffix = folder.suffix
                if suffix:
                    names = [name.removesuffix(suffix) for name in names if name.endswith(suffix)]
                hashes.append(np.fromiter(map(hash, map(inner.__add__, names)), np.int64))
        return np.sort(np.concatenate(hashes))

    def finish(self, missing_ok: bool) -> None:
        """Check that the loose files are where we assumed, and look for the others elsewhere."""
        listed = {
            folder: self._listed(folder) for folder in {one.folder for one in self._unchecked}
        }
        remote = (block.rows for block in self._unchecked if is_url(block.folder.prefix))
        paths.look_up(map(self._index.path, itertools.chain.from_iterable(remote)))
        for block in progress(self._unchecked, "Finding files", "block"):
            known = listed[block.folder]
            is_missing = np.ones(len(block.rows), bool)
            if len(known):
                nearest = known.take(known.searchsorted(block.hashes), mode="clip")
                is_missing = nearest != block.hashes
            for position in np.flatnonzero(is_missing).tolist():
                try:
                    self._look_again(block, position)
                except FileNotFoundError:
                    if not missing_ok:
                        raise

    def _look_again(self, block: _Unchecked, position: int) -> None:
        """Find a file that no listing had, and correct its row if it lies in another folder."""
        row, folder = block.rows[position], block.folder
        path = self._index.path(row)
        if dependencies.isfile(path):
            return
        name = path[len(folder.prefix) : len(path) - len(folder.suffix)]
        found = self._find(name, block.lines[position], self._guesses)
        found = found._replace(prefix=found.prefix + name[: block.common])
        self._index.place[row] = self._index.number_of(found)
