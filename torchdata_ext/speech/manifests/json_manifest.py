"""Manifests in JSON lines or in one JSON document, and dicts that the user gives in their place."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests.json_document import entries, not_json
from torchdata_ext.speech.manifests.lines import TextPiece, bad_line, split_lines
from torchdata_ext.speech.manifests.records import ManifestRecord, Records, runs
from torchdata_ext.speech.manifests.values import cells


def json_records(path: str, first: TextPiece, rest: Iterator[TextPiece]) -> Iterator[Records]:
    """Parse a JSON manifest into records, given its first piece that isn't blank and the rest."""
    pieces = itertools.chain([first], rest)
    if _is_one_document(first):
        padded = itertools.chain([first._replace(text="\n" * (first.number - 1))], pieces)
        for some in runs(entries(path, padded)):
            yield _records(path, *zip(*some, strict=True))
        return
    for numbers, texts in split_lines(path, pieces):
        try:
            values = json.loads(f"[{','.join(texts)}]")  # Three times as fast as line by line.
        except (ValueError, RecursionError):
            values = []
        if len(values) != len(texts):
            values = [_parse(path, number, text) for number, text in zip(numbers, texts, strict=True)]
        yield _records(path, numbers, values)


def dict_records(label: str, items: Iterable[Any]) -> Iterator[Records]:
    """Turn the user's dicts into records. Each is copied at once, since a generator may fill the same one again."""

    def copied(item: Any) -> Any:
        if not isinstance(item, Mapping):
            return item
        return {str(key): os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in item.items()}

    for some in runs((f"item {number}", copied(item)) for number, item in enumerate(items)):
        yield _records(label, *zip(*some, strict=True))


def _is_one_document(first: TextPiece) -> bool:
    line, _, rest = first.text.lstrip().partition("\n")
    if line.startswith("[") or not (first.whole or rest):
        return True
    rest = rest.lstrip()
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return bool(rest) and not rest.startswith("{")
    is_named = bool(value) and all(type(entry) is dict for entry in value.values())
    return not rest and (is_named or type(value.get("audios")) is list)


def _parse(path: str, number: int, text: str) -> Any:
    """Parse one line, and return its value, or the `DataError` that says why it has none."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return not_json(path, number, error)


def _records(path: str, numbers: Sequence[Any], values: Sequence[Any]) -> Records:
    unparsed = []
    if set(map(type, values)) != {dict}:
        pairs = list(zip(numbers, values, strict=True))
        for number, value in pairs:
            if type(value) is not dict:
                unparsed.append(
                    (number, value if isinstance(value, DataError) else bad_line(path, number, "not a JSON object"))
                )
        numbers, values = ([pair[k] for pair in pairs if type(pair[1]) is dict] for k in (0, 1))
    if values and _are_nested(values):
        values = list(map(_flattened, values))
    return Records(numbers, values, unparsed=unparsed)


def _are_nested(records: Sequence[ManifestRecord]) -> bool:
    keys = [key for key in ("input", "wav", "audio") if key in records[0]]
    return any({list, dict} & set(map(type, cells(records, [key]))) for key in keys)


def _flattened(record: ManifestRecord) -> ManifestRecord:
    """Lift the path and text out of the nested records that some toolkits write."""
    match record:
        case {"input": [{"feat": feat} as audio, *_], **rest}:  # PaddleSpeech
            output = rest.pop("output", None)
            target = output[0] if isinstance(output, list) and output and isinstance(output[0], dict) else {}
            extra = {key: value for key, value in target.items() if key not in ("name", "shape")}
            return {**rest, **extra, "feat": feat, "feat_shape": audio.get("shape")}
        case {"wav": {"file": file} | {"files": file}}:  # SpeechBrain, which reads to the end unless "stop" says more.
            inner = record["wav"]
            start = inner.get("start", record.get("start", 0))
            stop = inner.get("stop", record.get("stop", start))
            bounds = {"start": start, "stop": stop} if {"start", "stop"} & set(inner) else {}
            others = {key: value for key, value in inner.items() if key not in ("file", "files")}
            return {**record, **others, **bounds, "wav": file[0] if type(file) is list and len(file) == 1 else file}
        case {"audio": {"path": str(file)} as audio} if not isinstance(audio.get("bytes"), bytes):  # Hugging Face
            return {**record, "audio": file}
    return record
