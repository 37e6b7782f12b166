"""lhotse's cuts, whose audio is in files or in the tar archives of a Shar folder."""

import math
import os
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from torchdata_ext.speech.containers import Archive
from torchdata_ext.speech.manifests.json_files import json_records
from torchdata_ext.speech.manifests.records import ALREADY_CUT, ManifestRecord, Records, member
from torchdata_ext.speech.manifests.text import bad_line, read_text
from torchdata_ext.storage import dependencies, paths

SHAR_CUTS = re.compile(r"cuts(\.[0-9]+)?\.jsonl(\.gz)?")
_ROLES = ALREADY_CUT | {
    "audio": "audio_filepath",
    "offset": "offset",
    "channel": "channel",
    "rate": "decoded_rate",
}
_SUPERVISED = ("speaker", "language", "gender")
_SLACK = 0.01  # Seconds by which a supervision may pass its cut through rounding.
_SAVE = "Write its audio with CutSet.save_audios() or to_shar(), and give the cuts that result."


class _RefusedCut(Exception):
    """This error says why we can't reproduce a cut, and what to do about it."""


def is_lhotse(record: ManifestRecord) -> bool:
    """Return whether a line is one of lhotse's cuts, recordings or supervisions."""
    kind = record.get("type")
    if isinstance(kind, str) and kind.endswith("Cut") and "id" in record:
        return True
    keys = record.keys()
    return {"sources", "sampling_rate", "num_samples"} <= keys or (
        {"id", "recording_id", "start", "duration"} <= keys
        and keys
        <= {
            "id",
            "recording_id",
            "start",
            "duration",
            "channel",
            "text",
            "custom",
            "alignment",
            *_SUPERVISED,
        }
    )


def _samples(seconds: float, rate: int) -> int:
    """Count samples as lhotse does, which rounds a half up."""
    return math.floor(round(seconds * rate, 8) + 0.5)


class Cuts:
    """This turns the cuts of one manifest into plain records."""

    def __init__(self, path: str, open_tar: Callable[[str], Archive], *, reads_text: bool) -> None:
        self._path, self._open_tar, self._reads_text = path, open_tar, reads_text
        self._folder, name = os.path.split(path)
        match = SHAR_CUTS.fullmatch(name)
        self._shard = match[1] or "" if match else None
        self._members: dict[str, tuple[Archive, dict[str, deque[int]]]] = {}
        self._notes: dict[str, str] = {}
        self._side_fields = self._read_side_fields() if self._shard else {}

    def _read_side_fields(self) -> dict[str, ManifestRecord]:
        """Return, by cut, the fields that a Shar folder keeps in JSON files of their own."""
        fields: dict[str, ManifestRecord] = {}
        paths = dependencies.matches(self._folder, f"*{self._shard}.jsonl*")
        if not paths:  # A listing would have the cuts themselves.
            self._notes["unlisted"] = (
                f"The folder of {self._path} can't be listed, so any fields that Shar keeps in "
                "JSON files of their own are left out. Allow listing, or download the folder."
            )
        for path in paths:
            name = os.path.basename(path).partition(".")[0]
            pieces = read_text(path)
            if name != "cuts" and (first := next(pieces, None)):
                for some in json_records(path, first, pieces):
                    for line in some.records:
                        if name in line:
                            fields.setdefault(str(line.get("cut_id")), {})[name] = line[name]
        return fields

    def records(self, some: Records) -> Records:
        numbers, records, unparsed = [], [], list(some.unparsed)
        for number, cut in zip(some.numbers, some.records, strict=True):
            if "type" not in cut:
                kind = "recordings" if "sources" in cut else "supervisions"
                problem = f"this is one of lhotse's {kind}, not a cut"
                raise bad_line(
                    self._path,
                    number,
                    problem,
                    "Make cuts with CutSet.from_manifests(), and give those.",
                )
            try:
                records.append(self._record(cut))
                numbers.append(number)
            except _RefusedCut as refused:
                problem, remedy = refused.args
                unparsed.append(
                    (
                        number,
                        bad_line(
                            self._path, number, f"the cut {cut.get('id')!r} {problem}", remedy
                        ),
                    )
                )
            except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
                problem = f"the cut {cut.get('id')!r} isn't as lhotse writes them ({error!r})"
                unparsed.append((number, bad_line(self._path, number, problem)))
        return Records(numbers, records, unparsed=unparsed, roles=_ROLES, notes=self._notes)

    def _record(self, cut: ManifestRecord) -> ManifestRecord:
        if cut["type"] not in ("MonoCut", "Cut", "MultiCut"):
            kinds = {"MixedCut": ", which mixes or pads audio", "PaddingCut": ", which is silence"}
            raise _RefusedCut(f"is a {cut['type']}{kinds.get(cut['type'], '')}", _SAVE)
        recording = cut.get("recording")
        if recording is None:
            raise _RefusedCut(
                "has no recording, only features", "Give cuts that have their recordings."
            )
        channels = cut["channel"] if isinstance(cut["channel"], list) else [cut["channel"]]
        path, channel = self._audio(cut, "recording", recording, channels)
        rate = recording["sampling_rate"]
        first = _samples(cut["start"], rate)
        count = _samples(cut["duration"], rate)
        record = self._described(cut)
        is_whole = first == 0 and count == recording["num_samples"]
        for name, value in record.items():
            if isinstance(value, dict) and "sources" in value:
                record[name] = self._further_audio(cut, name, value, channel)
                is_whole = is_whole and value["duration"] <= cut["duration"] + _SLACK
        return record | {
            "id": cut["id"],
            "audio_filepath": path,
            "duration": count / rate,
            "offset": None if is_whole else first / rate,
            "channel": channel,
            # Opus has no rate of its own, and lhotse decodes it at the recording's.
            "decoded_rate": rate if path.endswith(".opus") else None,
        }

    def _described(self, cut: ManifestRecord) -> ManifestRecord:
        """Return a cut's text and its other fields.

        The texts of several supervisions are joined in order of time.
        """
        supervisions = sorted(cut.get("supervisions") or (), key=lambda one: one["start"])
        record: ManifestRecord = {}
        for one in supervisions:
            own = {name: one[name] for name in _SUPERVISED if name in one} | (
                one.get("custom") or {}
            )
            record |= {
                name: value if record.get(name, value) == value else None
                for name, value in own.items()
            }
        record |= (cut.get("custom") or {}) | self._side_fields.get(cut["id"], {})
        spoken = [one for one in supervisions if one.get("text") is not None]
        if spoken:
            record["text"] = " ".join(one["text"] for one in spoken)
        outside = (
            one["start"] < -_SLACK or one["start"] + one["duration"] > cut["duration"] + _SLACK
            for one in spoken
        )
        if self._reads_text and any(outside):
            raise _RefusedCut(
                "has a supervision that reaches outside it, so its text has words that its audio "
                "lacks",
                "Use trim_to_supervisions(keep_overlapping=False), or pass columns={'text': None} "
                "for the audio alone.",
            )
        return record

    def _further_audio(
        self, cut: ManifestRecord, name: str, recording: ManifestRecord, channel: int | None
    ) -> Any:
        """Return a custom recording's path if lhotse cuts it as we do, and else the recording."""
        custom = cut.get("custom") or {}
        channels = recording.get("channel_ids") or recording["sources"][0]["channels"]
        if custom.get(f"{name}_unaligned") or custom.get(f"{name}_channel_selector") is not None:
            return recording
        try:
            path = self._audio(cut, name, recording, channels)[0]
        except _RefusedCut:
            return recording
        return path if channel is None or len(channels) == 1 else recording

    def _audio(
        self, cut: ManifestRecord, field: str, recording: ManifestRecord, channels: list[int]
    ) -> tuple[str, int | None]:
        """Return the path of the source with these channels, and the one to take, if not all."""
        transforms = recording.get("transforms")
        if transforms:
            raise _RefusedCut(
                f"is transformed by {', '.join(one['name'] for one in transforms)}", _SAVE
            )
        source = next(
            (one for one in recording["sources"] if set(channels) <= set(one["channels"])), None
        )
        if source is None or (len(channels) > 1 and channels != source["channels"]):
            raise _RefusedCut(
                f"has the channels {channels}, which are not one channel or all those of one file",
                _SAVE,
            )
        channel = None if channels == source["channels"] else source["channels"].index(channels[0])
        if source["type"] == "shar":
            return self._in_shar(cut["id"], field), channel
        if source["type"] not in ("file", "url", "command"):
            raise _RefusedCut(f"has its audio in a source of type {source['type']!r}", _SAVE)
        if source["type"] == "command":
            return source["source"] + " |", channel
        return source["source"], channel

    def _in_shar(self, cut_id: str, field: str) -> str:
        if field not in self._members:
            path = paths.join(self._folder, f"{field}{self._shard}.tar")
            if self._shard is None or not dependencies.isfile(path):
                remedy = "Keep each cuts.N.jsonl.gz under that name, beside its recording.N.tar."
                if self._shard is None:
                    where = "an archive of a Shar folder"
                else:
                    where = f"{path}, which is missing"
                raise _RefusedCut(f"has its audio in {where}", remedy)
            archive, entries = self._open_tar(path), dict[str, deque[int]]()
            for entry, name in enumerate(archive.names, 1):
                key, _, extension = name.rpartition(".")
                if extension not in ("json", "nodata", "nometa"):
                    entries.setdefault(key, deque()).append(entry)
            self._members[field] = archive, entries
        archive, entries = self._members[field]
        own = entries.get(os.path.normpath(cut_id))
        if not own:
            raise _RefusedCut(
                f"has no audio in {archive.container.path}", "Copy both files of this shard again."
            )
        # Cuts may share an id, and then their audio comes in their order.
        entry = own.popleft() if len(own) > 1 else own[0]
        return member(archive.names[entry - 1], archive.container, entry)
