"""What sets each toolkit's manifests apart. A new toolkit is an entry in `TOOLKITS`."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.containers import Archive
from torchdata_ext.speech.manifests.bounds import BoundMeanings
from torchdata_ext.speech.manifests.kaldi import kaldi_records
from torchdata_ext.speech.manifests.lhotse import Cuts, is_lhotse
from torchdata_ext.speech.manifests.records import (
    ALREADY_CUT,
    ManifestRecord,
    Records,
    member,
    normalised,
    stem,
)
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.tables import DelimitedTable
from torchdata_ext.speech.manifests.text import Lines, bad_line, read_lines
from torchdata_ext.speech.manifests.transcripts import TextFile
from torchdata_ext.speech.manifests.values import cells
from torchdata_ext.storage import dependencies, paths

TARRED_MANIFEST = "tarred_audio_manifest.json"
SHARDED_MANIFESTS = "sharded_manifests"
_NEMO_KEYS = {"shard_id", "_skipme", "text_filepath"}
_LATER_SEGMENT = re.compile(r"-sub[0-9]+$")

_MLS = re.compile(r"([0-9]+)_([0-9]+)_[0-9]+\t[^\t]*")
_FLEURS = re.compile(r"[0-9]+\t[0-9]+\.wav(\t[^\t]*){3}\t[0-9]+\t[A-Z]+\s*")
_FLEURS_COLUMNS = [
    "id",
    "file_name",
    "raw_transcription",
    "transcription",
    "characters",
    "num_samples",
    "gender",
]
_FLEURS_RATE = 16_000
_GIGASPEECH = {"sid", "aid", "text_tn"}


RecordRuns = Iterator[Records]


class JsonManifest(NamedTuple):
    """This is a manifest of JSON objects, whose relative paths may start at `bases`."""

    path: str
    bases: list[str]
    roles: Roles
    open_tar: Callable[[str], Archive]


class HeaderlessTable(NamedTuple):
    """This is a table that has no header. Its first lines are `sample`, and `lines` has all."""

    path: str
    sample: list[str]
    lines: Iterator[Lines]


class Toolkit(NamedTuple):
    """A toolkit has a function for each step at which its manifests differ from the usual.

    Each function first looks whether the manifest is this toolkit's. If it isn't, the function
    returns None, or the records as they came.
    """

    name: str
    read_file: Callable[[str], tuple[str, RecordRuns] | None] | None = None
    """This reads a file that is known by its name, and also returns the file with the lines."""
    read_headerless: Callable[[HeaderlessTable], RecordRuns | None] | None = None
    amend_table: Callable[[list[str], Roles, RecordRuns], RecordRuns] | None = None
    """This is given a table's header, the user's choices and the table's records."""
    rewrite_json: Callable[[JsonManifest, RecordRuns], RecordRuns] | None = None
    """This turns JSON objects into plain records."""
    name_bounds: Callable[[set[str]], BoundMeanings | None] | None = None
    """This says what names such as `start` mean, given the normalised names of all columns."""


def _kaldi(path: str) -> tuple[str, RecordRuns] | None:
    folder, name = os.path.split(path)
    if name.endswith(".scp"):
        return kaldi_records(path)
    scp = paths.join(folder, "wav.scp")
    if name == "segments" and dependencies.isfile(scp):
        return kaldi_records(scp)
    return None


def _flattened(
    key: str,
    flatten: Callable[[ManifestRecord], ManifestRecord],
    manifest: JsonManifest,
    runs: RecordRuns,
) -> RecordRuns:
    """Lift the path and the text out of records that nest them under a key."""
    for some in runs:
        if key in some.columns() and {list, dict} & set(map(type, cells(some.records, [key]))):
            some = some._replace(records=list(map(flatten, some.records)), keys=None)
        yield some


def _paddlespeech_record(record: ManifestRecord) -> ManifestRecord:
    match record:
        case {"input": [{"feat": feat} as audio, *_], **rest}:
            output = rest.pop("output", None)
            if isinstance(output, list) and output and isinstance(output[0], dict):
                rest |= {k: value for k, value in output[0].items() if k not in ("name", "shape")}
            return {**rest, "feat": feat, "feat_shape": audio.get("shape")}
    return record


def _speechbrain_record(record: ManifestRecord) -> ManifestRecord:
    match record:
        case {"wav": {"file": file} | {"files": file}}:
            inner = record["wav"]
            flat = record | {k: value for k, value in inner.items() if k not in ("file", "files")}
            if "start" in inner or "stop" in inner:
                # It reads to the end unless "stop" is past the start.
                flat.setdefault("stop", flat.setdefault("start", 0))
            flat["wav"] = file[0] if type(file) is list and len(file) == 1 else file
            return flat
    return record


def _hugging_face_record(record: ManifestRecord) -> ManifestRecord:
    match record:
        case {"audio": {"path": str(file)} as audio} if not isinstance(audio.get("bytes"), bytes):
            return {**record, "audio": file}
    return record


def _lhotse(manifest: JsonManifest, runs: RecordRuns) -> RecordRuns:
    cuts = None
    for some in runs:
        if cuts is None and some.records and is_lhotse(some.records[0]):
            cuts = Cuts(manifest.path, manifest.open_tar, manifest.roles)
        yield some if cuts is None else cuts.records(some)


def _nemo(manifest: JsonManifest, runs: RecordRuns) -> RecordRuns:
    """Leave out NeMo's lines to skip, and find its texts in files and its audio in archives."""
    lines = _NemoLines(manifest.path, manifest.bases, manifest.open_tar, manifest.roles)
    for some in runs:
        # Records with roles are another toolkit's, whose own fields may have these names.
        if some.roles or _NEMO_KEYS.isdisjoint(some.columns()):
            yield some
        else:
            yield lines.records(some)._replace(keys=None)


def latest_manifest(folder: str) -> str:
    """Return the manifest of a whole tarred set.

    NeMo writes a new version of it each time that it adds shards.
    """
    pattern = re.compile(rf"{stem(TARRED_MANIFEST)}(?:_version_([0-9]+))?\.json")
    found = (
        pattern.fullmatch(os.path.basename(path)) for path in paths.matching(folder, "tarred_*")
    )
    return paths.join(folder, max(filter(None, found), key=lambda match: int(match[1] or 0))[0])


class _NemoLines:
    """This rewrites the lines of one NeMo manifest as plain records.

    Its archives may be in the first of `bases`.
    """

    def __init__(
        self, path: str, bases: Sequence[str], open_tar: Callable[[str], Archive], roles: Roles
    ) -> None:
        self._roles = roles
        self._path, self._open_tar = path, open_tar
        folder = os.path.dirname(path)
        above = [os.path.dirname(folder)] if os.path.basename(folder) == SHARDED_MANIFESTS else []
        self._tar_folders = list(dict.fromkeys([bases[0], folder, *above]))
        self._shards: dict[str, tuple[Archive, dict[str, int]] | None] = {}
        self._remedy = ""

    def records(self, some: Records) -> Records:
        numbers, records, unparsed = [], [], list(some.unparsed)
        for number, record in zip(some.numbers, some.records, strict=True):
            if record.get("_skipme"):
                continue
            if self._needs_text(record):
                record["text"] = TextFile(record["text_filepath"])
            if "shard_id" in record and (problem := self._find_member(record)):
                unparsed.append((number, bad_line(self._path, number, problem)))
            else:
                numbers.append(number)
                records.append(record)
        return some._replace(
            numbers=numbers, records=records, unparsed=unparsed, remedy=self._remedy
        )

    def _needs_text(self, record: ManifestRecord) -> bool:
        """Return whether a record names a text file, and the text isn't given in another way."""
        if not record.get("text_filepath") or self._roles.chosen.get("text", "text") != "text":
            return False
        return not self._roles.keys_for("text", record)

    def _shard(self, number: str) -> tuple[Archive, dict[str, int]] | None:
        if number not in self._shards:
            places = (paths.join(folder, f"audio_{number}.tar") for folder in self._tar_folders)
            path = next(filter(dependencies.isfile, places), None)
            archive = None if path is None else self._open_tar(path)
            # NeMo goes by the stem, since it may have stored the audio in another format.
            self._shards[number] = archive and (
                archive,
                {stem(name): k for k, name in enumerate(archive.names, 1)},
            )
            if archive is None:
                self._remedy = (
                    f"if this is a tarred set, put audio_{number}.tar there or set root= to its "
                    "folder"
                )
        return self._shards[number]

    def _find_member(self, record: ManifestRecord) -> str | None:
        """Put a record's member of its archive in place of its path, or return what is wrong.

        Without that archive, the path is a file's, since the set may have been extracted.
        """
        name = record.get("audio_filepath")
        if not isinstance(name, str):
            return None
        if "/" in name or ".seqbin_" in name or name.startswith("tar:"):
            return None
        shard = self._shard(str(record["shard_id"]))
        if shard is None:
            return None
        (archive, by_stem), own = shard, stem(name)
        # Further segments of one recording are listed as NAME-sub1.wav and so on.
        entry = (
            archive.entries.get(name)
            or by_stem.get(own)
            or by_stem.get(_LATER_SEGMENT.sub("", own))
        )
        if entry is None:
            return f"{archive.container.path} has no file {name!r}"
        record["audio_filepath"] = member(name, archive.container, entry)
        return None


def _gigaspeech(header: list[str], roles: Roles, runs: RecordRuns) -> RecordRuns:
    """Mark Hugging Face's table. Its `path` is the whole recording, and archives hold `sid`.wav."""
    if not _GIGASPEECH.issubset(header):
        return runs
    if roles.chosen.get("audio") == "sid":
        return (some._replace(roles={"id": "sid", **ALREADY_CUT}) for some in runs)
    remedy = (
        "that is the whole recording. For Hugging Face's segments, extract their archive, and pass "
        "its folder as root= with columns={'audio': 'sid'}"
    )
    return (some._replace(roles={"id": "sid"}, remedy=remedy) for some in runs)


def _mls(table: HeaderlessTable) -> RecordRuns | None:
    is_named_so = os.path.basename(table.path).startswith("transcripts")
    if is_named_so and _MLS.fullmatch(table.sample[0]):
        return _mls_records(table.path, table.lines)
    return None


def _mls_records(path: str, lines: Iterator[Lines]) -> Iterator[Records]:
    """Parse Multilingual LibriSpeech, whose ids give the speaker, the book and thus the path."""
    for some in DelimitedTable(path, ["id", "text"], "\t", 0, ()).records(lines):
        for record in some.records:
            parts = record["id"].split("_")
            record.update(path="/".join(["audio", *parts[:2], record["id"]]), speaker=parts[0])
        yield some._replace(keys=None)


def _fleurs(table: HeaderlessTable) -> RecordRuns | None:
    if _FLEURS.fullmatch(table.sample[0]):
        return _fleurs_records(table.path, table.lines)
    return None


def _fleurs_records(path: str, lines: Iterator[Lines]) -> Iterator[Records]:
    remedy = "extract its archive of audio there, or set root= to the folder that has the files"
    for some in DelimitedTable(path, list(_FLEURS_COLUMNS), "\t", 1, ()).records(lines):
        for record in some.records:
            count = record["num_samples"]
            record["duration"] = int(count) / _FLEURS_RATE if count.isdecimal() else None
        yield some._replace(keys=None, remedy=remedy)


def is_fairseq(texts: list[str]) -> bool:
    """Return whether a folder is followed by paths and their lengths."""
    if len(texts) < 2 or "\t" in texts[0].strip():
        return False
    return all(re.fullmatch(r"[^\t]+\t[0-9]+\s*", text) for text in texts[1:3])


def _fairseq(table: HeaderlessTable) -> RecordRuns | None:
    if not is_fairseq(table.sample):
        return None
    rest = itertools.chain([next(table.lines).after(1)], table.lines)
    return _fairseq_records(table.path, table.sample[0].strip(), rest)


def _fairseq_records(path: str, root: str, lines: Iterator[Lines]) -> Iterator[Records]:
    """Parse fairseq's lines: paths under `root` with their lengths in samples.

    A `.wrd` file may have the texts.
    """
    words = os.path.splitext(path)[0] + ".wrd"
    texts = None
    if dependencies.isfile(words):
        texts = {
            number: text.strip()
            for block in read_lines(words)
            for number, text in zip(*block, strict=True)
        }
    folder = root if dependencies.isdir(root) else ""  # The corpus may have moved.
    count = 0
    for some in DelimitedTable(path, ["path", "samples"], "\t", 0, ()).records(lines):
        records = [
            {**record, "path": paths.join(folder, record["path"])} for record in some.records
        ]
        if texts is not None:
            records = [
                {**record, "text": texts.get(count + k, "")} for k, record in enumerate(records, 1)
            ]
        count += len(records) + len(some.unparsed)
        yield some._replace(records=records, keys=None)
    if texts is not None and max(texts, default=0) != count:
        raise DataError(
            f"{words} has {max(texts, default=0):,} lines, but {path} has {count:,} paths. Make it "
            "again."
        )


def _dcase_bounds(names: set[str]) -> BoundMeanings | None:
    """Lists of sound events call their end `offset`, which elsewhere is the start."""
    if {"onset", "offset"} <= names and "duration" not in names:
        return {"onset": ("start", "s"), "offset": ("end", "s")}
    return None


def _speechbrain_bounds(names: set[str]) -> BoundMeanings | None:
    if {"wav", "start", "stop"} <= names:
        return {"start": ("start", "samples"), "stop": ("end", "samples")}
    return None


def _wenet_bounds(names: set[str]) -> BoundMeanings | None:
    if {"key", "wav", "start", "end"} <= names:
        return {"start": ("start", "s"), "end": ("end", "s")}
    return None


TOOLKITS = (
    Toolkit("Kaldi", read_file=_kaldi),
    Toolkit("DCASE", name_bounds=_dcase_bounds),
    Toolkit(
        "PaddleSpeech",
        rewrite_json=functools.partial(_flattened, "input", _paddlespeech_record),
    ),
    Toolkit(
        "SpeechBrain",
        rewrite_json=functools.partial(_flattened, "wav", _speechbrain_record),
        name_bounds=_speechbrain_bounds,
    ),
    Toolkit(
        "Hugging Face",
        rewrite_json=functools.partial(_flattened, "audio", _hugging_face_record),
    ),
    Toolkit("WeNet", name_bounds=_wenet_bounds),
    Toolkit("lhotse", rewrite_json=_lhotse),
    Toolkit("NeMo", rewrite_json=_nemo),
    Toolkit("GigaSpeech", amend_table=_gigaspeech),
    Toolkit("fairseq", read_headerless=_fairseq),
    Toolkit("FLEURS", read_headerless=_fleurs),
    Toolkit("Multilingual LibriSpeech", read_headerless=_mls),
)
"""Every toolkit that needs more than the usual names of `roles.NAMES`. They are asked in order."""


def bound_meanings(keys: Sequence[str]) -> BoundMeanings:
    """Return what bare names of bounds mean in the toolkit that these columns point to."""
    names = set(map(normalised, keys))
    for toolkit in TOOLKITS:
        meanings = toolkit.name_bounds(names) if toolkit.name_bounds else None
        if meanings is not None:
            return meanings
    return {}
