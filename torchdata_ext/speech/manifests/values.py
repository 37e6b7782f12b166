"""From the cells of one column to its texts, numbers or channels."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import short_repr
from torchdata_ext.speech.manifests.lines import bad_line
from torchdata_ext.speech.manifests.records import MIX, ManifestRecord, Records

_AMBIGUOUS_NUMBER = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_CLOCK = re.compile(r"(?:([0-9]{1,3}):(?=.*:))?([0-9]{1,4}):([0-5][0-9](?:[.,][0-9]+)?)")
_UNKNOWN = {"", "nan", "n/a", "#n/a", "na", "<na>", "none", "null", "-", "?", "unknown"}
_CHANNELS = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1, "average": MIX}
_MAX_CHANNELS = 1024  # libsndfile's limit.


def cells(records: Sequence[ManifestRecord], keys: Sequence[str]) -> list[Any]:
    """Return each record's value under the first of these keys for which it has one, or else None."""
    values = list(map(dict.get, records, itertools.repeat(keys[0]))) if keys else [None] * len(records)
    for key in keys[1:]:
        if None in values:
            values = [
                record.get(key) if value is None else value for value, record in zip(values, records, strict=True)
            ]
    return values


def is_unknown(value: Any) -> bool:
    """Return whether a cell is empty, or says that its value isn't known."""
    if isinstance(value, str):
        return value.strip().lower() in _UNKNOWN
    return value is None or (isinstance(value, float) and math.isnan(value))


def texts(path: str, some: Records, keys: Sequence[str]) -> list[str | None]:
    values = cells(some.records, keys)
    if set(map(type, values)) <= {str, type(None)}:
        return values
    return [_text(path, *pair) for pair in zip(some.numbers, values, strict=True)]


def _text(path: str, number: int | str, value: Any) -> str | None:
    if isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    if is_unknown(value):  # pandas has NaN for an empty cell.
        return None
    raise bad_line(path, number, f"the text is {short_repr(value)}, not a string")


def number_in(given: Any, *, decimal_comma: bool = True) -> float | None:
    """Return the number or the time of the form 1:02:03.5 in a cell, NaN if it is unknown, and None for the rest."""
    value = given[0] if isinstance(given, list) and given else given  # PaddleSpeech gives a shape.
    if is_unknown(value):
        return math.nan
    if isinstance(value, str):
        if clock := _CLOCK.fullmatch(value):
            return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
        if decimal_comma or not _AMBIGUOUS_NUMBER.fullmatch(value):
            value = value.replace(",", ".")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def numbers(path: str, some: Records, keys: Sequence[str], remedy: str, *, open_end: bool = False) -> Array:
    """Return a column's numbers, with NaN for unknown ones. None is negative, except -1 if `open_end` allows it."""
    values = cells(some.records, keys)
    try:
        found = np.array(values, np.float64) if None in values else np.fromiter(map(float, values), np.float64)
        if found.ndim == 1 and not ((found < 0) | (found >= 1e15)).any():
            return found
    except (TypeError, ValueError, OverflowError):
        pass
    parsed = [number_in(value, decimal_comma=some.decimal_comma) for value in values]
    for number, value, one in zip(some.numbers, values, parsed, strict=True):
        if one is None or one >= 1e15 or (one < 0 and not (open_end and one == -1)):
            raise bad_line(path, number, f"{keys[0]} is {short_repr(value)}, not a plain number such as 1.25", remedy)
    return np.array(parsed, np.float64)


def channel_in(value: Any) -> float | None:
    """Return the channel that a cell names, counted from 0, NaN if it is empty, and None if it is something else."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, str) and (named := _CHANNELS.get(value.strip().lower())) is not None:
        return named
    number = None if isinstance(value, list) else number_in(value)
    if number is None or math.isnan(number):
        return number
    return number if 0 <= number < _MAX_CHANNELS and number % 1 == 0 else None
