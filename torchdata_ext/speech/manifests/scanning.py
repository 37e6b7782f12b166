"""From the folders, globs and patterns that users point at, to the files that hold or list the wanted utterances."""

import functools
import glob
import importlib.util
import os
import re
from collections.abc import Callable, Iterator, Sequence

from torchdata_ext.core.display import counted
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests import folders, splits
from torchdata_ext.speech.manifests.formats import Formats
from torchdata_ext.speech.manifests.records import AUDIO, THROUGH_PYAV
from torchdata_ext.storage import paths
from torchdata_ext.storage.filenames import PathLike, natural_key

_TOGETHER = 1000  # Names of a range that are looked up at once. A mistyped range may be endless.
_RANGE = re.compile(r"(?:\{|_OP_)([0-9]{1,9})\.\.([0-9]{1,9})(?:\}|_CL_)")  # WebDataset's spelling, and NeMo's.


class FoundManifest(str):
    """This is a manifest's path, with what the scan that found it knows about its lines."""

    folder: str | None = None
    """The folder that the user gave, at which its relative paths may start too."""
    line_splits: tuple[str, ...] | None = None
    """The splits to pick among its lines, which is none for all. It is None if the manifest is one split as a whole."""


def _found(path: str, folder: str | None, line_splits: tuple[str, ...] | None) -> FoundManifest:
    manifest = FoundManifest(path)
    manifest.folder, manifest.line_splits = folder, line_splits
    return manifest


class FolderScanner:
    """A scanner finds the files of the `wanted` splits, or with none all files. `note` is told what it left out."""

    def __init__(self, formats: Formats, wanted: tuple[str, ...], note: Callable[[str, str], None]) -> None:
        self._formats, self._wanted, self._note = formats, wanted, note

    def files_of(self, entry: PathLike) -> Iterator[str]:
        """Yield the files that one source stands for."""
        path = paths.name_of(entry)
        if paths.is_folder(path):
            yield from self._of_folder(path)
        elif (match := _RANGE.search(path)) and int(match[1]) <= int(match[2]) and not paths.exists(path):
            for first in range(int(match[1]), int(match[2]) + 1, _TOGETHER):
                numbers = range(first, min(first + _TOGETHER, int(match[2]) + 1))
                names = [path[: match.start()] + str(k).zfill(len(match[1])) + path[match.end() :] for k in numbers]
                paths.look_up(name for name in names if not _RANGE.search(name))
                for name in names:
                    yield from self.files_of(name)
        else:
            yield from self._of_pattern(path)

    def _of_pattern(self, pattern: str) -> list[str]:
        """Return the file of this path, or the files that match, or else those of the folders that match."""
        try:
            files = paths.find_files(pattern, bool, "audio")
        except FileNotFoundError:
            if not (glob.has_magic(pattern) and (matching := _matching_folders(pattern))):
                raise
            return [path for folder in matching for path in self._of_folder(folder)]
        if not self._wanted:
            return files
        top = os.path.dirname(paths.absolute(re.split(r"[*?\[]", pattern)[0]))
        names = _split_names(top, files)
        if len(files) == 1 and not splits.purpose(names[0]) and not files[0].lower().endswith(AUDIO):
            return [_found(files[0], None, self._wanted)]
        chosen = splits.chosen(pattern, self._wanted, set(names))
        return [path for path, name in zip(files, names, strict=True) if name in chosen]

    def _of_folder(self, folder: str) -> list[str]:
        top = paths.absolute(folder).rstrip("/")
        manifests, audio = folders.contents(folder, self._formats, self._note)
        manifest_names, audio_names = _split_names(top, manifests), _split_names(top, audio)
        names = {*manifest_names, *audio_names}
        by_line = not any(map(splits.purpose, names)) and not names.issuperset(self._wanted or [None])
        if self._wanted and not (by_line and len(manifests) == 1):
            names, by_line = splits.chosen(folder, self._wanted, names), False
        elif splits.mixes_purposes(names) or (len(set(manifest_names)) > 1 and not by_line):
            raise splits.undecided(folder, names)
        for name in names:
            self._check_apart(
                folder, [path for path, own in zip(manifests, manifest_names, strict=True) if own == name]
            )
        manifests = [path for path, name in zip(manifests, manifest_names, strict=True) if name in names]
        audio = [path for path, name in zip(audio, audio_names, strict=True) if name in names]
        if not self._wanted:
            self._check_apart(folder, manifests)
        _check_one_configuration(top, manifests + audio)
        _check_pyav(folder, audio)
        return [*(_found(path, top, self._wanted if by_line else None) for path in manifests), *audio]

    def _check_apart(self, folder: str, manifests: Sequence[str]) -> None:
        """Raise if two manifests begin with some of the same utterances, as two versions of one list do."""
        manifests = [path for path in manifests if not folders.has_fixed_name(path)]
        if len({re.sub("[0-9]+", "", path) for path in manifests}) < 2:  # They are the shards of one.
            return
        listed_in: dict[object, str] = {}
        for path in manifests:
            for utterance in self._formats.first_utterances(path):
                if (other := listed_in.setdefault((os.path.dirname(path), utterance), path)) != path:
                    problem = f"{folder} has {other} and {path}, which both list {utterance[0]!r}"
                    raise DataError(f"{problem}. Give the one that is meant.")


def _split_names(top: str, files: Sequence[str]) -> list[str]:
    """Return the split of each file below `top`: by a folder's name, or else by its own, or else its first folder's."""
    of_folder = functools.cache(splits.of_folder)
    names = []
    for path in files:
        inner, name = os.path.split(path[len(top) + 1 :])
        if path.lower().endswith(AUDIO) or folders.has_fixed_name(path):  # train.wav is the sound of a train.
            own = re.split(r"[/\\]", inner)[0].lower()
        else:
            own = splits.of_file(name)
        names.append(of_folder(inner) or own)
    return names


def _check_one_configuration(top: str, files: Sequence[str]) -> None:
    """Raise for a Hugging Face repository whose folder `all` has the shards of the other folders again."""
    first_folders = {path[len(top) + 1 :].partition("/")[0] for path in files if path.endswith(".parquet")}
    if "all" in first_folders and len(first_folders) > 1:
        raise DataError(f"{top} has a folder 'all' beside others, which it repeats. Give one of those folders.")


def _check_pyav(folder: str, audio: Sequence[str]) -> None:
    if importlib.util.find_spec("av") is None and (foreign := [p for p in audio if p.lower().endswith(THROUGH_PYAV)]):
        raise DataError(
            f"{folder} has {counted(len(foreign), 'file')} such as {foreign[0]}, for which PyAV is needed: "
            "pip install 'torchdata_ext[av]'. To read only the others, give a glob such as '**/*.wav'."
        )


def _matching_folders(pattern: str) -> list[str]:
    above, name = os.path.split(paths.absolute(pattern).rstrip("/"))
    parents = _matching_folders(above) if glob.has_magic(above) and not paths.is_folder(above) else [above]
    found = [path for parent in parents for path in paths.matching(parent, name)]
    return sorted(filter(paths.is_folder, found), key=natural_key)
