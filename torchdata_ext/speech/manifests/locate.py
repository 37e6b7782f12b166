"""From a manifest's paths to files that exist, without a system call for each of millions.

A path may say more than a file's name: a toolkit's mark for its root, a Kaldi command, or fairseq's
two numbers. Those are resolved first.
"""

import contextlib
import errno
import itertools
import operator
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import printable, progress
from torchdata_ext.speech.containers import (
    Archive,
    AudioContainer,
    ContainerFile,
    Folder,
    open_seqbin,
)
from torchdata_ext.speech.manifests.index import NOWHERE, IndexWriter
from torchdata_ext.speech.manifests.kaldi import decoding, is_command
from torchdata_ext.speech.manifests.records import AudioMember, Block, member, stem
from torchdata_ext.speech.manifests.text import bad_line, place_of
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.filenames import PathLike
from torchdata_ext.storage.remote.urls import is_url

# SpeechBrain replaces any such name with what the recipe gives for it.
_NAME = r"\w*(?:root|folder|dir|path|data)\w*"
_ROOT_MARK = re.compile(rf"^(\$?\{{{_NAME}\}}|\$data_root|\${_NAME}(?=/))/?", re.IGNORECASE)
_SLICE = re.compile(r"(.+\.[A-Za-z0-9]+):([0-9]{1,15}):([0-9]{1,15})", re.DOTALL)
_SLICE_END = re.compile(r":[0-9]+:[0-9]+$", re.MULTILINE)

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


def resolved(manifest: str, block: Block, find: Callable[[str, int | str], str]) -> Block:
    """Return a block whose paths only name files or their entries.

    What else they said has moved to its `times`.

    `find` gives the full path of a file that a line names.
    """
    joined = "\n" + "\n".join(block.paths)
    if "|" in joined:
        block = _without_commands(manifest, block)
        joined = "\n" + "\n".join(block.paths)
    # One character is the quicker search.
    if any(mark in joined and f"\n{mark}" in joined for mark in "${~"):
        block = block._replace(paths=list(map(_expanded, block.paths)))
    if ":" in joined and "://" in joined:
        block = block._replace(paths=list(map(_without_secrets, block.paths)))
    return (
        _without_slices(manifest, block, find)
        if ":" in joined and _SLICE_END.search(joined)
        else block
    )


def _without_secrets(path: str) -> str:
    if isinstance(path, AudioMember):
        return path
    if path.startswith("tar:") and is_url(path[4:]):
        archive, mark, name = path[4:].partition("#")
        return f"tar:{paths.name_of(archive)}{mark}{name}"
    return paths.name_of(path) if is_url(path) else path


def _expanded(path: str) -> str:
    return path if isinstance(path, AudioMember) else os.path.expanduser(_ROOT_MARK.sub("", path))


def _with_numbers(block: Block, paths: list[str], numbers: dict[str, dict[int, float]]) -> Block:
    """Return the block with new paths, and with some rows' numbers replaced.

    Those come by role and position.
    """
    times = dict(block.times)
    for role, values in numbers.items():
        if values:
            times[role] = times[role].copy() if role in times else np.full(len(paths), np.nan)
            times[role][list(values)] = list(values.values())
    return block._replace(paths=paths, times=times)


def _without_commands(manifest: str, block: Block) -> Block:
    paths, channels, rates = list(block.paths), dict[int, float](), dict[int, float]()
    for position, path in enumerate(block.paths):
        if is_command(path) and not isinstance(path, AudioMember):
            paths[position], channel, rate = decoding(manifest, block.numbers[position], path)
            if channel is not None:
                if "channel" in block.times and block.times["channel"][position] > 0:
                    problem = "its command gives one channel, and it asks for a later one"
                    raise bad_line(manifest, block.numbers[position], problem)
                channels[position] = channel
            if rate is not None:
                rates[position] = rate
    return _with_numbers(block, paths, {"channel": channels, "rate": rates})


def _without_slices(manifest: str, block: Block, find: Callable[[str, int | str], str]) -> Block:
    """Resolve `path:offset:length`, which counts bytes in a zip archive, and samples in an audio
    file.
    """
    paths, firsts, ends = list(block.paths), dict[int, float](), dict[int, float]()
    zipped: dict[str, list[tuple[int, int, int]]] = {}
    bounds = [block.times[role] for role in ("offset", "first_sample") if role in block.times]
    for position, path in enumerate(block.paths):
        if not isinstance(path, AudioMember) and (match := _SLICE.fullmatch(path)):
            name, first, end = match[1], int(match[2]), int(match[2]) + int(match[3])
            if name.lower().endswith(".zip"):
                zipped.setdefault(name, []).append((position, first, end))
            elif any(not np.isnan(starts[position]) for starts in bounds):
                problem, remedy = (
                    "both its path and a column start a segment",
                    "Pass columns={'offset': None}.",
                )
                raise bad_line(manifest, block.numbers[position], problem, remedy)
            else:
                paths[position], firsts[position], ends[position] = name, first, end
    for name, slices in zipped.items():
        container = _zip_container(manifest, block, find(name, block.numbers[slices[0][0]]), slices)
        for entry, (position, first, _) in enumerate(slices, 1):
            paths[position] = member(str(first), container, entry)
    return _with_numbers(block, paths, {"first_sample": firsts, "end_sample": ends})


def _zip_container(
    manifest: str, block: Block, path: str, slices: list[tuple[int, int, int]]
) -> AudioContainer:
    stamp, (positions, starts, stops) = dependencies.stamp(path), np.array(slices).T
    if (beyond := np.flatnonzero(stops > stamp.size)).size:
        problem = f"its audio ends at byte {stops[beyond[0]]:,} of {path}, which has {stamp.size:,}"
        raise bad_line(
            manifest, block.numbers[positions[beyond[0]]], problem, "Copy the archive again."
        )
    if stamp.open().read_some(starts.item(0), 6) == b"\x93NUMPY":
        problem = f"{path} holds features, not audio"
        raise bad_line(
            manifest,
            block.numbers[positions[0]],
            problem,
            "Prepare the corpus with --use-audio-input.",
        )
    return AudioContainer(ContainerFile(stamp), starts, stops)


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
    """These are the `folders` at which one manifest's relative paths may start, until one is chosen
    for all of them.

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


class Locator:
    """A locator finds the files that one manifest's paths stand for, and adds the utterances to an
    index.
    """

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
        self._unchecked: list[tuple[int, int, Folder, Sequence[int | str], Array]] = []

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
        """Return the place, entry and name under which the index stores the audio at a manifest's
        path.
        """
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
            if (entry := members.get(posixpath.normpath(member))) is None:
                raise bad_line(
                    self._manifest, line, f"{self._path_of(place)} has no file {member!r}"
                )
            return place, entry, member
        if match := _ENTRY.fullmatch(path):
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
        """Return the folder, and the missing extension if any, with which `name` is a file that
        exists.
        """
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
            return f"no such file; {self._remedy}" if self._remedy else "no such file"
        problem = f"no such file in {' or '.join(self._bases.folders)}"
        if "\\" in name and os.sep == "/":
            return f"{problem}; write its folders with '/'"
        return f"{problem}; {self._remedy or 'set root= to its folder'}"

    def _add_loose(self, block: Block) -> None:
        """Add loose files on the assumption that all are in the first one's folder, which `finish`
        checks.
        """
        folder, first = (
            self._find(block.paths[0], block.numbers[0], self._guesses),
            len(self._index),
        )
        common = self._index.add_loose(block, folder)
        parts = map(str.rpartition, block.paths, itertools.repeat("/"))
        for (inner, slash), count in Counter(map(operator.itemgetter(0, 1), parts)).items():
            self._folders[folder, inner + slash] += count
        hashes = np.fromiter(map(hash, block.paths), np.int64, len(block.paths))
        self._unchecked.append((first, common, folder, block.numbers, hashes))

    def _listed(self, wanted: Folder) -> Iterator[Array]:
        """Yield the hashes of the names that a manifest could use for the files in this folder,
        from listings.
        """
        for (folder, inner), count in self._folders.items():
            if folder == wanted and count >= _LISTED_FROM and not is_url(folder.prefix):
                with contextlib.suppress(OSError, ValueError):
                    dependencies.will_read(folder.prefix + inner)
                    names = os.listdir(folder.prefix + inner)
                    if folder.suffix:
                        names = [
                            name.removesuffix(folder.suffix)
                            for name in names
                            if name.endswith(folder.suffix)
                        ]
                    yield np.fromiter(map(hash, map(inner.__add__, names)), np.int64, len(names))

    def finish(self, missing_ok: bool) -> None:
        """Check that the loose files are where we assumed, and look for the others elsewhere."""
        index = self._index
        folders = {folder for folder, _ in self._folders}
        there = {
            folder: np.concatenate([np.empty(0, np.int64), *self._listed(folder)])
            for folder in folders
        }
        for known in there.values():
            known.sort()
        remote = (
            range(one[0], one[0] + len(one[4])) for one in self._unchecked if is_url(one[2].prefix)
        )
        paths.look_up(map(index.path, itertools.chain.from_iterable(remote)))
        for first, common, folder, lines, hashes in progress(
            self._unchecked, "Finding files", "block"
        ):
            known = there[folder]
            missing = (
                known.take(known.searchsorted(hashes), mode="clip") != hashes
                if len(known)
                else hashes != -1
            )
            for position in np.flatnonzero(missing).tolist():
                row = first + position
                if not dependencies.isfile(path := index.path(row)):
                    name = path[len(folder.prefix) : len(path) - len(folder.suffix)]
                    try:
                        found = self._find(name, lines[position], self._guesses)
                    except FileNotFoundError:
                        if missing_ok:
                            continue
                        raise
                    index.place[row] = index.number_of(
                        found._replace(prefix=found.prefix + name[:common])
                    )
