"""What a folder stands for: its manifests if it has any, and otherwise its recordings or shards."""

import errno
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torchdata_ext.core.display import counted
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.containers import TAR_NAMES
from torchdata_ext.speech.manifests import nemo, splits
from torchdata_ext.speech.manifests.formats import Formats, is_recording
from torchdata_ext.speech.manifests.lhotse_cuts import SHAR_CUTS
from torchdata_ext.speech.manifests.records import AUDIO, stem
from torchdata_ext.storage import paths
from torchdata_ext.storage.filenames import natural_key

_RECORDINGS = (".seqbin", *AUDIO)
_SHARDS = (*TAR_NAMES, ".parquet")
_TABLES = (".jsonl", ".json", ".csv", ".tsv")
_LISTS = (".txt", ".lst", ".list", ".scp")
_FIXED_NAMES = ("wav.scp", "manifest.jsonl", "metadata.csv", "metadata.jsonl")
# Corpora come with such files, and nobody expects them to be read as recordings.
_NO_RECORDINGS = (
    *(*_TABLES, *_LISTS, ".md", ".pdf", ".html", ".xml", ".yaml", ".yml", ".lab", ".textgrid", ".phn", ".wrd"),
    *(".jpg", ".jpeg", ".png", ".py", ".sh", ".log"),
)
_MOST_TRIED = 32  # Tables in one folder that turn out to be no manifests. There may be one for each recording.


class FolderContents(NamedTuple):
    """These are the files that a folder stands for, whatever their split."""

    manifests: list[str]
    audio: list[str]
    """The recordings or shards that no manifest describes."""


def has_fixed_name(manifest: str) -> bool:
    """Return whether a manifest has the name that its toolkit always gives it, which tells nothing of its split."""
    name = os.path.basename(manifest)
    return name in _FIXED_NAMES or name.startswith(stem(nemo.TARRED_MANIFEST)) or SHAR_CUTS.fullmatch(name) is not None


def contents(folder: str, formats: Formats, note: Callable[[str, str], None]) -> FolderContents:
    """Find a folder's manifests and audio, at any depth. `note` is told of files that are neither."""
    top = paths.absolute(folder)
    beside = paths.matching(top, "*")
    # Such manifests settle it, which saves a walk over millions of clips.
    if manifests := _named_manifests(top, beside, formats, paths.is_file):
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
    if not (manifests or audio):
        problem = "No audio, manifest or shard in this folder" + f", which has {left_out}" * bool(left_out)
        raise FileNotFoundError(errno.ENOENT, problem, folder)
    if not all(has_fixed_name(path) or splits.purpose(os.path.basename(path)) for path in manifests):
        _check_all_listed(folder, manifests, files, formats)
        return FolderContents(manifests, [])
    if manifests and not _folders_with_audio(files).issuperset(map(os.path.dirname, manifests)):
        # Then the audio elsewhere is theirs.
        return FolderContents(manifests, [])
    if left_out:
        remedy = "If they are audio, list them in a manifest. If they are shards, give them by name."
        note(f"left out of {folder}", f"Left out files in {folder}: {left_out}. {remedy}")
    return FolderContents(manifests, audio)


def _may_be_manifest(path: str) -> bool:
    name = os.path.basename(path).lower().removesuffix(".gz")
    if name.endswith(_TABLES) or name in _FIXED_NAMES:
        return True
    return (name.endswith(_LISTS) or name.startswith("manifest.")) and splits.purpose(name) is not None


def _above(path: str) -> Iterable[str]:
    """Yield the folders that hold a path, from its own upwards."""
    while (folder := os.path.dirname(path)) != path:
        yield (path := folder)


def _folders_with_audio(files: Sequence[str]) -> set[str]:
    """Return the folders that have recordings or shards, at any depth."""
    own = {os.path.dirname(path) for path in files if path.lower().endswith(_RECORDINGS + _SHARDS)}
    return own.union(*map(_above, own))


def _candidates(files: Sequence[str]) -> list[str]:
    """Return those of one folder's files that may be manifests, and aren't just some recording's own text."""
    found = sorted(filter(_may_be_manifest, files), key=natural_key)
    if not any(path.endswith((".json", ".txt")) for path in found):
        return found
    stems = {stem(path) for path in files if path.lower().endswith(AUDIO)}
    return [path for path in found if not (path.endswith((".json", ".txt")) and stem(path) in stems)]


def _manifests_among(candidates: Iterable[str], is_manifest: Callable[[str], bool]) -> list[str]:
    found: list[str] = []
    for tried, path in enumerate(candidates):
        if tried >= _MOST_TRIED and not found:
            break
        if is_manifest(path):
            found.append(path)
    return found


def _named_manifests(folder: str, files: Sequence[str], formats: Formats, exists: Callable[[str], bool]) -> list[str]:
    """Return the manifests of a folder that has one under a toolkit's fixed name or a split's."""
    names = list(map(os.path.basename, files))
    tars = [name for name in names if name.endswith(".tar")]
    if any(name.startswith("recording.") for name in tars) and any(map(SHAR_CUTS.fullmatch, names)):
        return [paths.join(folder, name) for name in sorted(filter(SHAR_CUTS.fullmatch, names), key=natural_key)]
    if tars and nemo.TARRED_MANIFEST in names:
        return [nemo.latest_manifest(folder)]
    candidates = _candidates(files)
    named = [path for path in candidates if splits.purpose(os.path.basename(path))]
    # One that doesn't parse counts too. Its error is better than its test clips among the training clips.
    named = _manifests_among(named, lambda path: formats.is_manifest(path) or formats.names_recordings(path))
    if named:
        return named + _manifests_among((path for path in candidates if path not in named), formats.is_manifest)
    return [path for name in _FIXED_NAMES if exists(path := paths.join(folder, name))][:1]


def _manifests_below(files: Sequence[str], formats: Formats) -> tuple[list[str], list[str]]:
    """Return the manifests among a tree's files, and the files that aren't in or below a manifest's folder."""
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
            if found := found or _manifests_among(_candidates(own), formats.is_manifest):
                manifests[folder] = found
                described.add(folder)
    in_order = [path for folder in by_folder for path in manifests.get(folder, ())]
    return in_order, [path for path in files if os.path.dirname(path) not in described] if described else list(files)


def _recordings(files: Sequence[str]) -> list[str]:
    """Return the files with an extension of audio, or with one whose first file begins as audio does."""
    unknown = [path for path in files if not path.lower().endswith(_RECORDINGS + _SHARDS + _NO_RECORDINGS)]
    first = {_extension(path): path for path in reversed(unknown) if not os.path.basename(path).isupper()}
    kinds = {extension for extension, path in list(first.items())[:_MOST_TRIED] if is_recording(path)}
    others = {path for path in unknown if _extension(path) in kinds and (_extension(path) or is_recording(path))}
    return [path for path in files if path.lower().endswith(_RECORDINGS) or path in others]


def _check_all_listed(folder: str, manifests: Sequence[str], files: Sequence[str], formats: Formats) -> None:
    """Raise if manifests of no telling name list only some of the recordings, as a list of bad files would."""
    there = sum(path.lower().endswith(AUDIO) for path in files)
    if not there:
        return
    listed = len({(path, audio) for path in manifests for audio in formats.listed_audio(path)})
    if listed < there:
        raise DataError(
            f"{folder} has {counted(there, 'recording')}, of which {manifests[0]}"
            f"{' and the other manifests list' if len(manifests) > 1 else ' lists'} only {listed:,}. "
            "Give the manifest if those are meant, or a glob such as '**/*.wav' for all the recordings."
        )


def _extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _kinds(paths: set[str]) -> str:
    """Count by extension the files that might be recordings, in words."""
    names = (os.path.basename(path) for path in paths if not path.lower().removesuffix(".gz").endswith(_NO_RECORDINGS))
    extensions = Counter(_extension(name) for name in names if "." in name or not name.isupper())
    kinds = sorted(extensions.items(), key=lambda pair: (-pair[1], pair[0]))
    words = [f"{count:,} {kind or 'without an extension'}" for kind, count in kinds]
    return ", ".join(words[:12] + ["and others"] * (len(words) > 12))
