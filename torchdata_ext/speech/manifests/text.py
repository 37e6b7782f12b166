"""A text file as blocks of lines, however it is encoded, and what becomes of bad lines."""

import gzip
import io
import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torchdata_ext.core.errors import DataError
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.remote.urls import scrubbed

_BLOCK = 1 << 18
MAX_LINE = 8 << 20
_LONGEST_LINE, _LINE_RATIO = 64 << 20, 20
MAX_BLANK = 2_000_000  # Excel may save all the 1,048,576 rows of a sheet.
# Real manifests shrink to between a third and a fortieth. One that shrinks far more may only be so
# large.
MAX_RATIO, MAX_EXPANDED, MAX_EXPANDED_LINES = 100, 128 << 20, 4_000_000

_MAX_LINES = 1000  # Past this, it is the manifest as a whole or its root that is wrong.


class TextPiece(NamedTuple):
    """This is a piece of a text file, with the number of its first line, counted from 1."""

    number: int
    text: str
    whole: bool
    """Whether the piece ends where a line does. Only a line longer than `line_limit` is divided."""


class Lines(NamedTuple):
    """This is a block of a text file's lines with their numbers, counted from 1.

    Blank lines are left out.
    """

    numbers: Sequence[int]
    texts: list[str]

    def after(self, count: int) -> "Lines":
        """Return the block without its first lines."""
        return Lines(self.numbers[count:], self.texts[count:])


def place_of(number: int | str) -> str:
    """Name a place in a manifest.

    A number is a line's, and a string, such as "entry 3", is returned as it is.
    """
    return f"line {number}" if isinstance(number, int) else number


class LineError(DataError):
    """This error is about one line of a text file. Its message is `where` and then `reason`."""

    where: tuple[str, str]
    reason: str


def bad_line(
    path: str, number: int | str, problem: object, remedy: str = "Correct or remove it."
) -> LineError:
    """Make the error for a line of a file, or for another place in it."""
    place, reason = place_of(number), scrubbed(f"{problem}. {remedy}")
    error = LineError(f"{path}, {place}: {reason}".replace("\n", "\\n"))
    error.where, error.reason = (path, place), reason
    return error


def line_limit(path: str) -> int:
    """Return how long a file's lines may be.

    That is less only where a small file would expand to a long line.
    """
    if not paths.is_file(path):
        return _LONGEST_LINE
    return min(max(_LINE_RATIO * paths.size_of(path), MAX_LINE), _LONGEST_LINE)


def too_long(path: str, number: int | str, limit: int | None = None) -> LineError:
    limit = limit or line_limit(path)
    return bad_line(
        path, number, f"it is over {limit >> 20} MiB long", "Give each utterance a line of its own."
    )


def check_blanks(path: str, number: int, blank: int) -> None:
    """Raise if too many of the `number` lines so far were blank."""
    if blank > MAX_BLANK + 10 * (number - blank):
        raise bad_line(
            path, number, f"over {MAX_BLANK:,} lines up to here are blank", "Remove them."
        )


def _check_expansion(path: str) -> None:
    """Measure a gzip file without parsing it, and raise if it expands past the limits."""
    allowed = MAX_RATIO * paths.size_of(path)
    size = 0
    lines = 0
    objects = 0
    with paths.open_binary(path) as raw, gzip.open(raw) as file:
        while data := file.read(1 << 20):
            size = size + len(data)
            lines = lines + data.count(b"\n")
            objects = objects + data.count(b"{")
            if size > allowed and (size > MAX_EXPANDED or max(lines, objects) > MAX_EXPANDED_LINES):
                raise DataError(
                    f"{path} expands over {MAX_RATIO} times, to more than {MAX_EXPANDED >> 20} MiB "
                    f"or {MAX_EXPANDED_LINES:,} lines or entries. If it really is a manifest, "
                    "decompress it first."
                )


def read_text(path: str) -> Iterator[TextPiece]:
    """Yield a text file in pieces. Raise if it isn't text, is damaged or expands too far."""
    dependencies.will_read(path)
    number, limit = 1, line_limit(path)
    with paths.open_binary(path) as raw:
        try:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            unmeasured = stream is not raw and raw.seekable()
            with io.TextIOWrapper(
                stream, json.detect_encoding(stream.peek(4)[:4]), "surrogateescape"
            ) as file:
                while text := file.read(_BLOCK):
                    rest = file.readline(limit)
                    if unmeasured and stream.tell() > MAX_RATIO * raw.tell():
                        unmeasured = False
                        _check_expansion(path)
                    text = _checked(path, number, text + rest)
                    yield TextPiece(number, text, len(rest) < limit)
                    number += text.count("\n")
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            raise bad_line(
                path, number, f"the file is damaged here or later ({error})", "Copy it again."
            ) from None


def split_lines(path: str, pieces: Iterable[TextPiece]) -> Iterator[Lines]:
    """Yield the lines of a file's pieces, a block for each."""
    blank = 0
    for number, text, whole in pieces:
        if not whole:
            raise too_long(path, number + text.count("\n"))
        texts = text.removesuffix("\n").split("\n")
        numbers: Sequence[int] = range(number, number + len(texts))
        if not all(map(str.strip, texts)):
            last, count = numbers[-1], len(texts)
            numbers = [n for n, line in zip(numbers, texts, strict=True) if line.strip()]
            texts = list(filter(str.strip, texts))
            blank += count - len(texts)
            check_blanks(path, last, blank)
        if texts:
            yield Lines(numbers, texts)


def read_lines(path: str) -> Iterator[Lines]:
    """Yield a text file's lines in blocks."""
    return split_lines(path, read_text(path))


def pairs(path: str) -> Iterator[tuple[int, str, str]]:
    """Yield the number, the first word and the remainder of each line of a file."""
    for block in read_lines(path):
        for number, text in zip(*block, strict=True):
            key, *rest = text.split(None, 1)
            yield number, key, "".join(rest).strip()


def _checked(path: str, first: int, text: str) -> str:
    place = text.find("\0")
    if place >= 0:
        remedy = "Give a manifest, a .seqbin file, a tar archive or audio files."
        raise bad_line(path, first + text.count("\n", 0, place), "this is not text", remedy)
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError as error:
        number = first + text.count("\n", 0, error.start)
        raise bad_line(path, number, "this is not UTF-8", "Save the file as UTF-8.") from None
    # Files that were joined have a mark at each start.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")


class Reject(NamedTuple):
    """A reject is a line or file that was left out of the index, with the reason."""

    path: str
    place: str
    reason: str


class Rejects:
    """This collects a corpus's bad lines and files if it is `tolerant`, and otherwise raises."""

    def __init__(self, *, tolerant: bool) -> None:
        self.tolerant = tolerant
        self.found: dict[str, Reject] = {}
        """The rejects by their message, so that all the lines of one bad container count once."""
        self._counts = Counter[str]()

    def add(self, path: str, number: int | str, error: Exception) -> None:
        """Note the error for a line of a file, or raise it."""
        if not self.tolerant:
            raise error
        if str(error) not in self.found:
            where = path, place_of(number)
            if isinstance(error, LineError) and error.where == where:
                reason = error.reason
            else:
                reason = str(error)
            self.found[str(error)] = Reject(*where, reason)
            self._counts[path] += 1
            if self._counts[path] == _MAX_LINES:
                raise DataError(
                    f"{path} has {_MAX_LINES:,} bad lines so far, so the rest were not read."
                )
