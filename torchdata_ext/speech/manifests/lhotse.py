"""lhotse's cuts, whose audio is in files or in the tar archives of a Shar folder.

A recording is read as a cut of all of it, and a supervision as a cut of just its span.
"""

import functools
import math
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchdata_ext.speech.containers import Archive
from torchdata_ext.speech.manifests.json_files import json_records
from torchdata_ext.speech.manifests.lhotse_arrays import (
    RefusedCut,
    array_cell,
    is_stored_array,
    rounded,
)
from torchdata_ext.speech.manifests.records import ALREADY_CUT, ManifestRecord, Records, member
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.text import bad_line, read_text
from torchdata_ext.storage import dependencies, paths

SHAR_CUTS = re.compile(r"cuts(\.[0-9]+)?\.jsonl(\.gz)?")
_ROLES = ALREADY_CUT | {
    "audio": "audio_filepath",
    "offset": "offset",
    "channel": "channel",
    "rate": "decoded_rate",
    "speed": "decoded_speed",
    "frames": "decoded_frames",
}
_PAIRED = re.compile(r"(.*)(recording|supervision)(.*\.jsonl?(?:\.gz)?)")
_SUPERVISED = ("speaker", "language", "gender")
_SLACK = 0.01  # Seconds by which a supervision may pass its cut through rounding.
_SAVE = "Write its audio with CutSet.save_audios() or to_shar(), and give the cuts that result."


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


def _partner(path: str, kind: str) -> str | None:
    """Return the path at which lhotse's recipes put the other manifest of a pair.

    `kind` is that of this one: "recording" or "supervision".
    """
    name = os.path.basename(path)
    match = _PAIRED.fullmatch(name)
    if not match or match[2] != kind:
        return None
    other = "recording" if kind == "supervision" else "supervision"
    return path.removesuffix(name) + match[1] + other + match[3]


def without_paired_recordings(files: Sequence[str]) -> list[str]:
    """Leave out each manifest of recordings whose supervisions are here, and will refer to it."""
    paired = {_partner(path, "supervision") for path in files if "supervision" in path}
    return [path for path in files if path not in paired]


def _lines(path: str) -> Iterator[Records]:
    pieces = read_text(path)
    first = next(pieces, None)
    return iter(()) if first is None else json_records(path, first, pieces)


def _stored_span(cut: ManifestRecord) -> tuple[float, float, float]:
    """Return a cut's start and length in seconds of the stored audio, and its speed.

    This undoes its recording's transforms from the last to the first, with lhotse's rounding.
    """
    recording = cut["recording"]
    rate = stored_rate = recording["sampling_rate"]
    span, speed = [cut["start"], cut["duration"]], 1.0
    for transform in reversed(recording.get("transforms") or ()):
        options = transform.get("kwargs", {})
        if transform["name"] == "Speed":
            factor = options["factor"]
            if not 0.1 <= factor <= 10:
                raise RefusedCut(f"has a speed of {factor}", "Give one from 0.1 to 10.")
            speed *= round(rate * factor) / rate
            span = [_unperturbed(rounded(one * rate), factor) / rate for one in span]
        elif transform["name"] == "Resample":
            stored_rate = options["source_sampling_rate"]
            span = [rounded(one * stored_rate) / stored_rate for one in span]
        else:
            raise RefusedCut(f"is transformed by {transform['name']}", _SAVE)
    start, seconds = (rounded(one * stored_rate) / stored_rate for one in span)
    return start, seconds, speed


def _unperturbed(samples: int, factor: float) -> int:
    if factor > 1:  # Then lhotse rounds a half down.
        return math.ceil(round(samples * factor, 8) - 0.5)
    return rounded(samples * factor)


def _timed(supervision: ManifestRecord) -> ManifestRecord:
    start = supervision["start"]
    timed: ManifestRecord = {"start": start, "end": round(start + supervision["duration"], 8)}
    timed.update((name, supervision[name]) for name in ("text", "speaker") if name in supervision)
    return timed


def _channels_of(line: ManifestRecord) -> list[int]:
    channel = line.get("channel", 0)
    return channel if isinstance(channel, list) else [channel]


class Cuts:
    """This turns the cuts, recordings or supervisions of one manifest into plain records."""

    def __init__(self, path: str, open_tar: Callable[[str], Archive], roles: Roles) -> None:
        self._path, self._open_tar, self._roles = path, open_tar, roles
        self._reads_text = roles.chosen.get("text", "text") == "text"
        self._reads_audio = roles.chosen.get("audio", "audio") is not None
        self._folder, name = os.path.split(path)
        match = SHAR_CUTS.fullmatch(name)
        self._shard = match[1] or "" if match else None
        self._members: dict[str, tuple[Archive, dict[str, deque[int]]]] = {}
        self._notes: dict[str, str] = {}
        self._by_id: dict[str, ManifestRecord] | None = None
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
            if name != "cuts":
                for some in _lines(path):
                    for line in some.records:
                        if name in line:
                            fields.setdefault(str(line.get("cut_id")), {})[name] = line[name]
        return fields

    def records(self, some: Records) -> Records:
        numbers, records, unparsed = [], [], list(some.unparsed)
        for number, cut in zip(some.numbers, some.records, strict=True):
            kind = "cut"
            if "type" not in cut:
                kind = "recording" if "sources" in cut else "supervision"
            recordings = self._recordings(number) if kind == "supervision" else {}
            try:
                records.append(self._record(self._as_cut(cut, kind, recordings)))
                numbers.append(number)
            except RefusedCut as refused:
                problem, remedy = refused.args
                unparsed.append(
                    (
                        number,
                        bad_line(
                            self._path, number, f"the {kind} {cut.get('id')!r} {problem}", remedy
                        ),
                    )
                )
            except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
                problem = f"the {kind} {cut.get('id')!r} isn't as lhotse writes them ({error!r})"
                unparsed.append((number, bad_line(self._path, number, problem)))
        return Records(numbers, records, unparsed=unparsed, roles=_ROLES, notes=self._notes)

    def _recordings(self, number: int | str) -> dict[str, ManifestRecord]:
        """Return the recordings to which this manifest's supervisions refer."""
        if self._by_id is None:
            path = _partner(self._path, "supervision")
            if path is None or not dependencies.isfile(path):
                raise bad_line(
                    self._path,
                    number,
                    "this is one of lhotse's supervisions, and its recordings aren't beside it",
                    "Name the two alike, as in supervisions_train.jsonl.gz and "
                    "recordings_train.jsonl.gz, or give the cuts of CutSet.from_manifests().",
                )
            self._by_id = {}
            for some in _lines(path):
                for _, error in some.unparsed:
                    raise error
                for line, recording in zip(some.numbers, some.records, strict=True):
                    name = str(recording.get("id"))
                    if self._by_id.setdefault(name, recording) != recording:
                        raise bad_line(path, line, f"the recording {name!r} is there twice")
        return self._by_id

    def _as_cut(
        self, line: ManifestRecord, kind: str, recordings: dict[str, ManifestRecord]
    ) -> ManifestRecord:
        if kind == "cut":
            return line
        cut = {"type": "Cut", "id": line["id"], "duration": line["duration"]}
        if kind == "recording":
            self._note_supervisions()
            channels = [channel for source in line["sources"] for channel in source["channels"]]
            return cut | {"start": 0, "channel": channels, "recording": line}
        recording = recordings.get(str(line["recording_id"]))
        if recording is None:
            raise RefusedCut(
                f"is of the recording {line['recording_id']!r}, which "
                f"{_partner(self._path, 'supervision')} lacks",
                "Run `lhotse fix` on the two.",
            )
        if line["start"] < -_SLACK or line["duration"] <= 0:
            raise RefusedCut("starts before its recording, or is empty", "Correct or remove it.")
        return cut | {
            "start": max(line["start"], 0),
            "channel": line.get("channel", 0),
            "recording": recording,
            "supervisions": [line | {"start": 0}],
        }

    def _note_supervisions(self) -> None:
        path = self._supervisions_beside
        if self._reads_text and path:
            self._notes["recordings"] = (
                f"{self._path} has whole recordings, without texts. Give {path} for their "
                "utterances, or pass columns={'text': None}."
            )

    @functools.cached_property
    def _supervisions_beside(self) -> str | None:
        path = _partner(self._path, "recording")
        return path if path and dependencies.isfile(path) else None

    def _record(self, cut: ManifestRecord) -> ManifestRecord:
        if cut["type"] not in ("MonoCut", "Cut", "MultiCut"):
            kinds = {"MixedCut": ", which mixes or pads audio", "PaddingCut": ", which is silence"}
            raise RefusedCut(f"is a {cut['type']}{kinds.get(cut['type'], '')}", _SAVE)
        record = self._described(cut)
        has_audio = self._reads_audio and cut.get("recording") is not None
        arrays = self._arrays(cut, record, has_audio=has_audio)
        if has_audio:
            return record | arrays | self._audio_columns(cut, record) | {"id": cut["id"]}
        if not self._roles.takes_arrays:
            names = [name for name, value in (cut | record).items() if is_stored_array(value)]
            remedy = "Give cuts that have their recordings"
            if names:
                remedy += f", or pass array_fields={names!r}"
            raise RefusedCut("has no recording", f"{remedy}.")
        return record | arrays | {"id": cut["id"], "duration": cut["duration"]}

    def _arrays(
        self, cut: ManifestRecord, record: ManifestRecord, *, has_audio: bool
    ) -> ManifestRecord:
        """Return the wanted ones of a cut's stored arrays.

        Unless they are named, features are left out where the audio is there to compute them from.
        """
        named, found = self._roles.array_fields, dict[str, Any]()
        if not self._roles.takes_arrays:
            return found
        stored = dict(record)
        if "features" in cut and (named or not has_audio):
            stored["features"] = cut["features"]
        for name in stored if named is None else self._roles.array_keys(list(stored)):
            if is_stored_array(stored[name]):
                in_shar = functools.partial(self._in_shar, cut["id"], name)
                try:
                    found[name] = array_cell(cut, name, stored[name], in_shar)
                except RefusedCut:
                    if named or not has_audio:
                        raise
        return found

    def _audio_columns(self, cut: ManifestRecord, record: ManifestRecord) -> ManifestRecord:
        """Return where a cut's audio lies and how to decode it, and its further recordings."""
        recording = cut["recording"]
        channels = _channels_of(cut)
        start, seconds, speed = _stored_span(cut)
        path, channel = self._audio(cut, "recording", recording, channels)
        rate = recording["sampling_rate"]
        frames = rounded(cut["duration"] * rate)
        is_whole = start == 0 and frames == recording["num_samples"]
        columns = {"audio_filepath": path, "duration": seconds, "channel": channel}
        for name, value in record.items():
            # lhotse changes the speed of the cut's own recording alone.
            if isinstance(value, dict) and "sources" in value and speed == 1:
                columns[name] = self._further_audio(cut, name, value, channel)
                is_whole = is_whole and value["duration"] <= cut["duration"] + _SLACK
        columns["offset"] = None if is_whole else start
        if recording.get("transforms"):
            columns |= {"decoded_rate": rate, "decoded_speed": speed, "decoded_frames": frames}
        elif path.endswith(".opus"):  # It has no rate of its own, so lhotse takes the recording's.
            columns["decoded_rate"] = rate
        return columns

    def _described(self, cut: ManifestRecord) -> ManifestRecord:
        """Return a cut's text and its other fields.

        The texts of several supervisions are joined in order of time. The field "supervisions" has
        each one's times, in seconds from the start of the cut.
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
        if self._roles.keeps_all or "supervisions" in self._roles.fields.names:
            record["supervisions"] = list(map(_timed, self._audible(cut, supervisions)))
        record |= (cut.get("custom") or {}) | self._side_fields.get(cut["id"], {})
        spoken = [one for one in supervisions if one.get("text") is not None]
        if spoken:
            record["text"] = " ".join(one["text"] for one in spoken)
        outside = (
            one["start"] < -_SLACK or one["start"] + one["duration"] > cut["duration"] + _SLACK
            for one in spoken
        )
        # A window tells which of its segments are whole.
        if self._reads_text and not self._roles.is_windowed and any(outside):
            raise RefusedCut(
                "has a supervision that reaches outside it, so its text has words that its audio "
                "lacks",
                "Use trim_to_supervisions(keep_overlapping=False), or pass columns={'text': None} "
                "for the audio alone.",
            )
        return record

    def _audible(
        self, cut: ManifestRecord, supervisions: list[ManifestRecord]
    ) -> list[ManifestRecord]:
        """Return the supervisions that are on one of a cut's channels."""
        channels = set(_channels_of(cut))
        audible = [one for one in supervisions if channels.intersection(_channels_of(one))]
        if self._roles.is_windowed and len(audible) < len(supervisions):
            raise RefusedCut(
                "has a supervision of another channel, whose words its audio may lack",
                "Correct its channel, or leave it out with filter_supervisions().",
            )
        return audible

    def _further_audio(
        self, cut: ManifestRecord, name: str, recording: ManifestRecord, channel: int | None
    ) -> Any:
        """Return a custom recording's path if lhotse cuts it as we do, and else the recording."""
        custom = cut.get("custom") or {}
        channels = recording.get("channel_ids") or recording["sources"][0]["channels"]
        picks_channel = custom.get(f"{name}_channel_selector") is not None
        if picks_channel or custom.get(f"{name}_unaligned") or recording.get("transforms"):
            return recording
        try:
            path = self._audio(cut, name, recording, channels)[0]
        except RefusedCut:
            return recording
        return path if channel is None or len(channels) == 1 else recording

    def _audio(
        self, cut: ManifestRecord, field: str, recording: ManifestRecord, channels: list[int]
    ) -> tuple[str, int | None]:
        """Return the path of the source with these channels, and the one to take, if not all."""
        source = next(
            (one for one in recording["sources"] if set(channels) <= set(one["channels"])), None
        )
        if source is None or (len(channels) > 1 and channels != source["channels"]):
            raise RefusedCut(
                f"has the channels {channels}, which are not one channel or all those of one file",
                _SAVE,
            )
        channel = None if channels == source["channels"] else source["channels"].index(channels[0])
        if source["type"] == "shar":
            return self._in_shar(cut["id"], field), channel
        if source["type"] == "memory":
            remedy = f"For cuts that from_shar() gave, give their folder. {_SAVE}"
            raise RefusedCut("has its audio in memory", remedy)
        if source["type"] not in ("file", "url", "command"):
            raise RefusedCut(f"has its audio in a source of type {source['type']!r}", _SAVE)
        if source["type"] == "command":
            return source["source"] + " |", channel
        return source["source"], channel

    def _in_shar(self, cut_id: str, field: str) -> str:
        what = "audio" if field == "recording" else repr(field)
        if field not in self._members:
            path = paths.join(self._folder, f"{field}{self._shard}.tar")
            if self._shard is None or not dependencies.isfile(path):
                remedy = "Keep each cuts.N.jsonl.gz under that name, beside its recording.N.tar."
                if self._shard is None:
                    where = "an archive of a Shar folder"
                else:
                    where = f"{path}, which is missing"
                raise RefusedCut(f"has its {what} in {where}", remedy)
            archive, entries = self._open_tar(path), dict[str, deque[int]]()
            for entry, name in enumerate(archive.names, 1):
                key, _, extension = name.rpartition(".")
                if extension not in ("json", "nodata", "nometa"):
                    entries.setdefault(key, deque()).append(entry)
            self._members[field] = archive, entries
        archive, entries = self._members[field]
        own = entries.get(os.path.normpath(cut_id))
        if not own:
            raise RefusedCut(
                f"has no {what} in {archive.container.path}", "Copy both files of this shard again."
            )
        # Cuts may share an id, and then their audio comes in their order.
        entry = own.popleft() if len(own) > 1 else own[0]
        return member(archive.names[entry - 1], archive.container, entry)
