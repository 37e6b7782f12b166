"""Manifests in JSON lines or in one JSON document, and dicts that the user gives in their place.

A document is read entry by entry, since a whole one may take gigabytes.
"""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torchdata_ext.compat.lhotse_private import is_lhotse_object
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests.records import Records, runs
from torchdata_ext.speech.manifests.text import (
    MAX_LINE,
    LineError,
    TextPiece,
    bad_line,
    line_limit,
    split_lines,
    too_long,
)

_NEXT = re.compile(r"\s*(\S?)")
_STEP = 1 << 20
_decode = json.JSONDecoder().raw_decode


def not_json(path: str, number: int, error: Exception) -> LineError:
    """Make the error for text that begins in line `number` and that the JSON parser refused."""
    if isinstance(error, json.JSONDecodeError):
        return bad_line(path, number + error.lineno - 1, f"not JSON ({error.msg})")
    return bad_line(path, number, "this JSON is too deep, or a number in it too long")


class _JsonScanner:
    """A scanner steps through a JSON file's outer lists and objects, and parses their values."""

    def __init__(self, path: str, pieces: Iterator[TextPiece]) -> None:
        self._path, self._limit = path, line_limit(path)
        # Taking text off the front of one long line would copy all the rest of it each time.
        self._pieces = (
            text[k : k + _STEP] for _, text, _ in pieces for k in range(0, len(text), _STEP)
        )
        self._text, self._position = "", 0
        self._number = 1  # Of the line in which `_text` begins.
        self._waiting = ""

    def _read_on(self, least: int = 1 << 18) -> bool:
        """Drop the text that is behind us and add about `least` characters.

        Return False at the end of the file.
        """
        while len(self._waiting) < least and (piece := next(self._pieces, None)):
            self._waiting += piece
        self._number += self._text.count("\n", 0, self._position)
        more, self._waiting = self._waiting[:least], self._waiting[least:]
        self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _line(self) -> int:
        return self._number + self._text.count("\n", 0, self._position)

    def peek(self) -> str:
        """Move to the next character that isn't blank, and return it, or "" at the end."""
        for _ in range(MAX_LINE >> 18):
            match = _NEXT.match(self._text, self._position)
            assert match is not None
            self._position = match.start(1)
            if match[1] or not self._read_on():
                return match[1]
        raise bad_line(
            self._path,
            self._line(),
            f"over {MAX_LINE >> 20} MiB up to here are blank",
            "Remove them.",
        )

    def take(self, *allowed: str) -> str:
        """Pass the next character, which must be one of these, and return it."""
        found = self.peek()
        if found not in allowed:
            expected = " or ".join(repr(one) if one else "the end of the file" for one in allowed)
            raise bad_line(self._path, self._line(), f"not JSON (Expecting {expected})")
        self._position += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            problem = None
            try:
                value, end = _decode(self._text, self._position)
                if end < len(self._text):  # Otherwise a number might go on.
                    break
            except json.JSONDecodeError as error:
                problem = not_json(self._path, self._number, error)
                # Only an error at the end of our text, or in a string that reaches it, can be
                # mended by more text.
                if error.pos < len(self._text) - 16 and not error.msg.startswith("Unterminated"):
                    raise problem from None
            except (ValueError, RecursionError) as error:
                raise not_json(self._path, self._line(), error) from None
            size = len(self._text) - self._position
            if size >= self._limit:
                raise too_long(self._path, f"the entry in line {self._line()}")
            if not self._read_on(min(max(size, 1 << 18), self._limit - size)):
                if problem:
                    raise problem
                end = len(self._text)
                break
        self._position = end
        return value

    def steps(self, opening: str, closing: str) -> Iterator[None]:
        """Stop before each item of the list or object that begins here."""
        self.take(opening)
        if self.peek() == closing:
            self.take(closing)
            return
        yield
        while self.take(",", closing) == ",":
            yield


def entries(path: str, pieces: Iterator[TextPiece]) -> Iterator[tuple[str, Any]]:
    """Yield the place and the value of each entry of a JSON document."""
    scanner = _JsonScanner(path, pieces)
    if scanner.peek() == "[":
        for number, _ in enumerate(scanner.steps("[", "]"), 1):
            yield f"entry {number}", scanner.value()
    else:
        yield from _named_entries(scanner)
    scanner.take("")


def _named_entries(scanner: _JsonScanner) -> Iterator[tuple[str, Any]]:
    """Yield an object's entries: SpeechBrain's values, or the segments in GigaSpeech's "audios"."""
    strays, has_audios = list[tuple[str, Any]](), False
    for _ in scanner.steps("{", "}"):
        key = scanner.value()
        scanner.take(":")
        if key == "audios" and scanner.peek() == "[":
            has_audios = True
            for number, _ in enumerate(scanner.steps("[", "]"), 1):
                yield from _segments(f"audio {number}", scanner.value())
        elif type(value := scanner.value()) is dict:
            yield f"entry {key!r}", {"id": key, **value}
        elif len(strays) < 100:  # Beside "audios" they describe the corpus.
            strays.append((f"entry {key!r}", value))
        else:
            yield from strays
    if not has_audios:
        yield from strays


def _segments(place: str, audio: Any) -> Iterator[tuple[str, Any]]:
    match audio:
        case {"path": path, "segments": list(segments)}:
            for number, segment in enumerate(segments, 1):
                if type(segment) is dict:
                    record = {"id": segment.get("sid"), "path": path, **segment}
                else:
                    record = segment
                yield f"{place}, segment {number}", record
        case _:
            yield place, audio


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
            values = [
                _parse(path, number, text) for number, text in zip(numbers, texts, strict=True)
            ]
        yield _records(path, numbers, values)


def dict_records(label: str, items: Iterable[Any]) -> Iterator[Records]:
    """Turn the user's dicts, or lhotse's cuts, into records.

    Each is copied at once, since a generator may fill the same one again.
    """

    def copied(item: Any) -> Any:
        if not isinstance(item, Mapping):
            is_manifest = is_lhotse_object(item) and hasattr(item, "to_dict")
            return item.to_dict() if is_manifest else item
        return {
            str(key): os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in item.items()
        }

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
    if set(map(type, values)) == {dict}:
        return Records(numbers, values)
    kept, records, unparsed = [], [], []
    for number, value in zip(numbers, values, strict=True):
        if type(value) is dict:
            kept.append(number)
            records.append(value)
        elif isinstance(value, DataError):
            unparsed.append((number, value))
        else:
            unparsed.append((number, bad_line(path, number, "not a JSON object")))
    return Records(kept, records, unparsed=unparsed)
