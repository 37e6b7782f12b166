"""Reading a JSON-lines manifest."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torchdata_ext.core.display import listing
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.index import Row


def read_manifest(path: str, fields: Sequence[str]) -> Iterator[Row]:
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    yield _row(number, json.loads(line), fields)
                except (ValueError, RecursionError) as error:
                    problem = f"not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
                    raise DataError(f"{path}, line {number}: {problem}. Correct or remove the line.") from None


def _row(number: int, record: Any, fields: Sequence[str]) -> Row:
    if not isinstance(record, dict):
        raise ValueError("not a JSON object")
    for name in ("audio_filepath", *fields):
        if name not in record:
            raise ValueError(f"no {name!r} among {listing(record, len(record))}")
    path, text = record["audio_filepath"], record.get("text")
    if not isinstance(path, str) or not isinstance(text, str | None):
        raise ValueError("audio_filepath and text must be strings")
    duration, offset = _seconds(record, "duration"), _seconds(record, "offset")
    return Row(number, path, duration, offset, text, tuple(record[name] for name in fields))


def _seconds(record: dict[str, Any], name: str) -> float | None:
    value = record.get(name)
    if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise ValueError(f"{name} is {value!r}, not a number of seconds")
    return value
