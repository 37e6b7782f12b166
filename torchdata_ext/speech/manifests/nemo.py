"""What NeMo adds to JSON lines: lines to skip, texts in files of their own, and audio in tar archives."""

import os
import re
from collections.abc import Callable, Sequence

from torchdata_ext.speech.containers import Archive
from torchdata_ext.speech.manifests.records import ManifestRecord, Records, member, stem
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.text import bad_line
from torchdata_ext.speech.manifests.transcripts import TextFile
from torchdata_ext.storage import dependencies, paths

TARRED_MANIFEST = "tarred_audio_manifest.json"
SHARDED_MANIFESTS = "sharded_manifests"
KEYS = {"shard_id", "_skipme", "text_filepath"}
"""The columns for which a manifest needs this module."""

_LATER_SEGMENT = re.compile(r"-sub[0-9]+$")


def latest_manifest(folder: str) -> str:
    """Return the manifest of a whole tarred set. NeMo writes a new version of it each time that it adds shards."""
    pattern = re.compile(rf"{stem(TARRED_MANIFEST)}(?:_version_([0-9]+))?\.json")
    found = (pattern.fullmatch(os.path.basename(path)) for path in paths.matching(folder, "tarred_*"))
    return paths.join(folder, max(filter(None, found), key=lambda match: int(match[1] or 0))[0])


class Nemo:
    """This rewrites the lines of one NeMo manifest as plain records. Its archives may be in the first of `bases`."""

    def __init__(self, path: str, bases: Sequence[str], open_tar: Callable[[str], Archive], roles: Roles) -> None:
        self._roles = roles
        self._path, self._open_tar = path, open_tar
        folder = os.path.dirname(path)
        above = [os.path.dirname(folder)] * (os.path.basename(folder) == SHARDED_MANIFESTS)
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
        return some._replace(numbers=numbers, records=records, unparsed=unparsed, remedy=self._remedy)

    def _needs_text(self, record: ManifestRecord) -> bool:
        """Return whether a record names a text file, and neither it nor the user gives the text in another way."""
        if not record.get("text_filepath") or self._roles.chosen.get("text", "text") != "text":
            return False
        return not self._roles.keys_for("text", record)

    def _shard(self, number: str) -> tuple[Archive, dict[str, int]] | None:
        if number not in self._shards:
            places = (paths.join(folder, f"audio_{number}.tar") for folder in self._tar_folders)
            path = next(filter(dependencies.isfile, places), None)
            archive = None if path is None else self._open_tar(path)
            # NeMo goes by the stem, since it may have stored the audio in another format.
            self._shards[number] = archive and (archive, {stem(name): k for k, name in enumerate(archive.names, 1)})
            if archive is None:
                self._remedy = f"if this is a tarred set, put audio_{number}.tar there or set root= to its folder"
        return self._shards[number]

    def _find_member(self, record: ManifestRecord) -> str | None:
        """Put a record's member of its archive in place of its path, or return what is wrong.

        Without that archive, the path is a file's, since the set may have been extracted.
        """
        name = record.get("audio_filepath")
        if not isinstance(name, str) or "/" in name or ".seqbin_" in name or name.startswith("tar:"):
            return None
        if (shard := self._shard(str(record["shard_id"]))) is None:
            return None
        (archive, by_stem), own = shard, stem(name)
        # Further segments of one recording are listed as NAME-sub1.wav and so on.
        entry = archive.entries.get(name) or by_stem.get(own) or by_stem.get(_LATER_SEGMENT.sub("", own))
        if entry is None:
            return f"{archive.container.path} has no file {name!r}"
        record["audio_filepath"] = member(name, archive.container, entry)
        return None
