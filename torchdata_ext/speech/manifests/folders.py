"""From the folders, globs and patterns that users give, to the files with the wanted utterances.

A folder stands for its manifests if it has any, and otherwise for its recordings or shards.
"""

import errno
import functools
import glob
import importlib.util
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from torchdata_ext.core.display import counted
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.containers import TAR_NAMES
from torchdata_ext.speech.manifests import hugging_face, splits, toolkits
from torchdata_ext.speech.manifests.formats import Formats, is_recording
from torchdata_ext.speech.manifests.lhotse import SHAR_CUTS, without_paired_recordings
from torchdata_ext.speech.manifests.records import AUDIO, THROUGH_PYAV, stem
from torchdata_ext.storage import paths
from torchdata_ext.storage.filenames import PathLike, natural_key

_RECORDINGS = (".seqbin", *AUDIO)
_SHARDS = (*TAR_NAMES, ".parquet", ".arrow")
_TABLES = (".jsonl", ".json", ".csv", ".tsv")
_LISTS = (".txt", ".lst", ".list", ".scp")
_FIXED_NAMES = ("wav.scp", "manifest.jsonl", "metadata.csv", "metadata.jsonl")
# Corpora come with such files, and nobody expects them to be read as recordings.
_NO_RECORDINGS = (
    *_TABLES, *_LISTS, ".md", ".pdf", ".html", ".xml", ".yaml", ".yml", ".lab", ".textgrid", ".phn",
    ".wrd", ".jpg", ".jpeg", ".png", ".py", ".sh", ".log", ".lock",
)  # fmt: skip
# Tables in one folder that turn out to be no manifests. There may be one for each recording.
_MOST_TRIED = 32

_TOGETHER = 1000  # Names of a range that are looked up at once. A mistyped range may be endless.
# WebDataset's spelling, and NeMo's.
_RANGE = re.compile(r"(?:\{|_OP_)([0-9]{1,9})\.\.([0-9]{1,9})(?:\}|_CL_)")


class FolderContents(NamedTuple):
    """These are the files that a folder stands for, whatever their split."""

    manifests: list[str]
    audio: list[str]
    """The recordings or shards that no manifest describes."""


def has_fixed_name(manifest: str) -> bool:
    """Return whether a manifest has its toolkit's fixed name, which tells nothing of its split."""
    name = os.path.basename(manifest)
    return (
        name in _FIXED_NAMES
        or name.startswith(stem(toolkits.TARRED_MANIFEST))
        or SHAR_CUTS.fullmatch(name) is not None
    )


def folder_contents(
    folder: str, formats: Formats, note: Callable[[str, str], object]
) -> FolderContents:
    """Find a folder's manifests and audio, at any depth.

    `note` is told of files that are neither.
    """
    top = paths.absolute(folder)
    beside = paths.matching(top, "*")
    # Such manifests settle it, which saves a walk over millions of clips.
    manifests = _named_manifests(top, beside, formats, paths.is_file)
    if manifests:
        return FolderContents(manifests, [])
    try:
        files = paths.find_files(folder, bool, "audio", deep=True)
    except FileNotFoundError:
        files = []
    manifests, rest = _manifests_below(files, formats)
    audio = _recordings(rest)
    if not audio:
        audio = [path for path in rest if path.lower().endswith(_SHARDS)]
    left_out = _kinds(set(rest).difference(audio))
    audio = hugging_face.without_caches(audio)
    if not (manifests or audio):
        problem = "No audio, manifest or shard in this folder"
        if left_out:
            problem += f", which has {left_out}"
        if ".npy" in left_out:
            problem += ". For a manifest of arrays, pass array_fields="
        raise FileNotFoundError(errno.ENOENT, problem, folder)
    if not all(
        has_fixed_name(path) or splits.purpose(os.path.basename(path)) for path in manifests
    ):
        _check_all_listed(folder, manifests, files, formats)
        return FolderContents(manifests, [])
    if manifests and not _folders_with_audio(files).issuperset(map(os.path.dirname, manifests)):
        # Then the audio elsewhere is theirs.
        return FolderContents(manifests, [])
    if left_out:
        remedy = (
            "If they are audio, list them in a manifest. If they are shards, give them by name."
        )
        note(f"left out of {folder}", f"Left out files in {folder}: {left_out}. {remedy}")
    return FolderContents(manifests, audio)


def _may_be_manifest(path: str) -> bool:
    name = os.path.basename(path).lower().removesuffix(".gz")
    if name in hugging_face.DESCRIPTIONS:
        return False
    if name.endswith(_TABLES) or name in _FIXED_NAMES:
        return True
    return (name.endswith(_LISTS) or name.startswith("manifest.")) and splits.purpose(
        name
    ) is not None


def _above(path: str) -> Iterable[str]:
    """Yield the folders that hold a path, from its own upwards."""
    while os.path.dirname(path) != path:
        path = os.path.dirname(path)
        yield path


def _folders_with_audio(files: Sequence[str]) -> set[str]:
    """Return the folders that have recordings or shards, at any depth."""
    own = {os.path.dirname(path) for path in files if path.lower().endswith(_RECORDINGS + _SHARDS)}
    return own.union(*map(_above, own))


def _candidates(files: Sequence[str]) -> list[str]:
    """Return the files of one folder that may be manifests, and aren't a recording's own text."""
    found = without_paired_recordings(sorted(filter(_may_be_manifest, files), key=natural_key))
    if not any(path.endswith((".json", ".txt")) for path in found):
        return found
    stems = {stem(path) for path in files if path.lower().endswith(AUDIO)}
    return [
        path for path in found if not (path.endswith((".json", ".txt")) and stem(path) in stems)
    ]


def _manifests_among(candidates: Iterable[str], is_manifest: Callable[[str], bool]) -> list[str]:
    found: list[str] = []
    for tried, path in enumerate(candidates):
        if tried >= _MOST_TRIED and not found:
            break
        if is_manifest(path):
            found.append(path)
    return found


def _named_manifests(
    folder: str, files: Sequence[str], formats: Formats, exists: Callable[[str], bool]
) -> list[str]:
    """Return the manifests of a folder that has one under a toolkit's fixed name or a split's."""
    names = list(map(os.path.basename, files))
    tars = [name for name in names if name.endswith(".tar")]
    if any(name.startswith("recording.") for name in tars) and any(map(SHAR_CUTS.fullmatch, names)):
        return [
            paths.join(folder, name)
            for name in sorted(filter(SHAR_CUTS.fullmatch, names), key=natural_key)
        ]
    if tars and toolkits.TARRED_MANIFEST in names:
        return [toolkits.latest_manifest(folder)]
    candidates = _candidates(files)
    named = [path for path in candidates if splits.purpose(os.path.basename(path))]
    # One that doesn't parse counts too. Its error is better than its test clips among the training
    # clips.
    named = _manifests_among(
        named, lambda path: formats.is_manifest(path) or formats.names_recordings(path)
    )
    if named:
        return named + _manifests_among(
            (path for path in candidates if path not in named), formats.is_manifest
        )
    fixed = [paths.join(folder, name) for name in _FIXED_NAMES]
    return list(filter(exists, fixed))[:1]


def _manifests_below(files: Sequence[str], formats: Formats) -> tuple[list[str], list[str]]:
    """Return a tree's manifests, and its files that aren't in or below a manifest's folder."""
    by_folder: dict[str, list[str]] = {}
    for path in files:
        by_folder.setdefault(os.path.dirname(path), []).append(path)
    manifests: dict[str, list[str]] = {}
    described = set()
    for folder in sorted(by_folder, key=len):
        own = by_folder[folder]
        if not manifests.keys().isdisjoint(_above(folder)):
            described.add(folder)
        elif any(map(_may_be_manifest, own)):
            found = _named_manifests(folder, own, formats, own.__contains__)
            found = found or _manifests_among(_candidates(own), formats.is_manifest)
            if found:
                manifests[folder] = found
                described.add(folder)
    in_order = [path for folder in by_folder for path in manifests.get(folder, ())]
    if not described:
        return in_order, list(files)
    return in_order, [path for path in files if os.path.dirname(path) not in described]


def _recordings(files: Sequence[str]) -> list[str]:
    """Return the files whose extension is audio's, or is that of a file that begins as audio."""
    unknown = [
        path for path in files if not path.lower().endswith(_RECORDINGS + _SHARDS + _NO_RECORDINGS)
    ]
    first = {
        _extension(path): path for path in reversed(unknown) if not os.path.basename(path).isupper()
    }
    kinds = {
        extension for extension, path in list(first.items())[:_MOST_TRIED] if is_recording(path)
    }
    others = {
        path
        for path in unknown
        if _extension(path) in kinds and (_extension(path) or is_recording(path))
    }
    return [path for path in files if path.lower().endswith(_RECORDINGS) or path in others]


def _check_all_listed(
    folder: str, manifests: Sequence[str], files: Sequence[str], formats: Formats
) -> None:
    """Raise if manifests of no telling name list only some recordings, as lists of rejects do."""
    there = sum(path.lower().endswith(AUDIO) for path in files)
    if not there:
        return
    listed = len({(path, audio) for path in manifests for audio in formats.listed_audio(path)})
    if listed < there:
        raise DataError(
            f"{folder} has {counted(there, 'recording')}, of which {manifests[0]}"
            f"{' and the other manifests list' if len(manifests) > 1 else ' lists'} only "
            f"{listed:,}. Give the manifest if those are meant, or a glob such as '**/*.wav' for "
            "all the recordings."
        )


def _extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _kinds(paths: set[str]) -> str:
    """Count by extension the files that might be recordings, in words."""
    names = (
        os.path.basename(path)
        for path in paths
        if not path.lower().removesuffix(".gz").endswith(_NO_RECORDINGS)
    )
    extensions = Counter(_extension(name) for name in names if "." in name or not name.isupper())
    kinds = sorted(extensions.items(), key=lambda pair: (-pair[1], pair[0]))
    words = [f"{count:,} {kind or 'without an extension'}" for kind, count in kinds]
    if len(words) > 12:
        words = [*words[:12], "and others"]
    return ", ".join(words)


class FoundManifest(str):
    """This is a manifest's path, with what the scan that found it knows about its lines."""

    folder: str | None = None
    """The folder that the user gave, at which its relative paths may start too."""
    line_splits: tuple[str, ...] | None = None
    """The splits to pick among its lines, which is none for all.

    It is None if the manifest is one split as a whole.
    """


def _found(path: str, folder: str | None, line_splits: tuple[str, ...] | None) -> FoundManifest:
    manifest = FoundManifest(path)
    manifest.folder, manifest.line_splits = folder, line_splits
    return manifest


class FolderScanner:
    """A scanner finds the files of the `wanted` splits, or with none all files.

    `note` is told what it left out.
    """

    def __init__(
        self, formats: Formats, wanted: tuple[str, ...], note: Callable[[str, str], object]
    ) -> None:
        self._formats, self._wanted, self._note = formats, wanted, note

    def files_of(self, entry: PathLike) -> Iterator[str]:
        """Yield the files that one source stands for."""
        path = paths.name_of(entry)
        match = _RANGE.search(path)
        if paths.is_folder(path):
            yield from self._of_folder(path)
        elif match and int(match[1]) <= int(match[2]) and not paths.exists(path):
            for first in range(int(match[1]), int(match[2]) + 1, _TOGETHER):
                numbers = range(first, min(first + _TOGETHER, int(match[2]) + 1))
                names = [
                    path[: match.start()] + str(k).zfill(len(match[1])) + path[match.end() :]
                    for k in numbers
                ]
                paths.look_up(name for name in names if not _RANGE.search(name))
                for name in names:
                    yield from self.files_of(name)
        else:
            yield from self._of_pattern(path)

    def _of_pattern(self, pattern: str) -> list[str]:
        """Return this file, or the files that match, or else those of the folders that match."""
        try:
            files = hugging_face.without_caches(paths.find_files(pattern, bool, "audio"))
        except FileNotFoundError:
            if not (glob.has_magic(pattern) and (matching := _matching_folders(pattern))):
                raise
            return [path for folder in matching for path in self._of_folder(folder)]
        if not self._wanted:
            return files
        top = os.path.dirname(paths.absolute(re.split(r"[*?\[]", pattern)[0]))
        names = _split_names(top, files)
        is_one_manifest = len(files) == 1 and not files[0].lower().endswith(AUDIO)
        if is_one_manifest and not splits.purpose(names[0]):
            return [_found(files[0], None, self._wanted)]
        chosen = splits.chosen(pattern, self._wanted, set(names))
        return [path for path, name in zip(files, names, strict=True) if name in chosen]

    def _of_folder(self, folder: str) -> list[str]:
        top = paths.absolute(folder).rstrip("/")
        saved = hugging_face.saved_files(top or "/", self._wanted)
        if saved is not None:
            return saved
        manifests, audio = folder_contents(folder, self._formats, self._note)
        manifest_names = _split_names(top, manifests)
        audio_names = _split_names(top, audio)
        names = {*manifest_names, *audio_names}
        by_line = not any(map(splits.purpose, names)) and not names.issuperset(
            self._wanted or [None]
        )
        if self._wanted and not (by_line and len(manifests) == 1):
            names, by_line = splits.chosen(folder, self._wanted, names), False
        elif splits.mixes_purposes(names) or (len(set(manifest_names)) > 1 and not by_line):
            raise splits.undecided(folder, names)
        for name in names:
            self._check_apart(
                folder,
                [path for path, own in zip(manifests, manifest_names, strict=True) if own == name],
            )
        manifests = [
            path for path, name in zip(manifests, manifest_names, strict=True) if name in names
        ]
        audio = [path for path, name in zip(audio, audio_names, strict=True) if name in names]
        if not self._wanted:
            self._check_apart(folder, manifests)
        _check_one_configuration(top, manifests + audio)
        _check_pyav(folder, audio)
        line_splits = self._wanted if by_line else None
        return [*(_found(path, top, line_splits) for path in manifests), *audio]

    def _check_apart(self, folder: str, manifests: Sequence[str]) -> None:
        """Raise if two manifests begin with the same utterances, as versions of one list do."""
        manifests = [path for path in manifests if not has_fixed_name(path)]
        # They are the shards of one.
        if len({re.sub("[0-9]+", "", path) for path in manifests}) < 2:
            return
        listed_in: dict[object, str] = {}
        for path in manifests:
            for utterance in self._formats.first_utterances(path):
                other = listed_in.setdefault((os.path.dirname(path), utterance), path)
                if (other) != path:
                    problem = f"{folder} has {other} and {path}, which both list {utterance[0]!r}"
                    raise DataError(f"{problem}. Give the one that is meant.")


def _split_names(top: str, files: Sequence[str]) -> list[str]:
    """Return the split of each file below `top`.

    It comes from a folder that is named for one, or else the file's own name or first folder.
    """
    of_folder = functools.cache(splits.of_folder)
    names = []
    for path in files:
        inner, name = os.path.split(path[len(top) + 1 :])
        # train.wav is the sound of a train.
        if path.lower().endswith(AUDIO) or has_fixed_name(path):
            own = re.split(r"[/\\]", inner)[0].lower()
        else:
            own = splits.of_file(name)
        names.append(of_folder(inner) or own)
    return names


def _check_one_configuration(top: str, files: Sequence[str]) -> None:
    """Raise for a Hugging Face repository whose folder `all` repeats the other folders' shards."""
    first_folders = {
        path[len(top) + 1 :].partition("/")[0] for path in files if path.endswith(".parquet")
    }
    if "all" in first_folders and len(first_folders) > 1:
        raise DataError(
            f"{top} has a folder 'all' beside others, which it repeats. Give one of those folders."
        )


def _check_pyav(folder: str, audio: Sequence[str]) -> None:
    if importlib.util.find_spec("av") is not None:
        return
    foreign = [path for path in audio if path.lower().endswith(THROUGH_PYAV)]
    if foreign:
        raise DataError(
            f"{folder} has {counted(len(foreign), 'file')} such as {foreign[0]}, for which PyAV is "
            "needed: pip install 'torchdata_ext[av]'. To read only the others, give a glob such as "
            "'**/*.wav'."
        )


def _matching_folders(pattern: str) -> list[str]:
    above, name = os.path.split(paths.absolute(pattern).rstrip("/"))
    if glob.has_magic(above) and not paths.is_folder(above):
        parents = _matching_folders(above)
    else:
        parents = [above]
    found = [path for parent in parents for path in paths.matching(parent, name)]
    return sorted(filter(paths.is_folder, found), key=natural_key)
