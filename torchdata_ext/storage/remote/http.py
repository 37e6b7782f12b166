"""Ranges of an object over HTTP. Every answer is checked before its bytes are believed."""

import re
import time
from typing import Any

from torchdata_ext.core.errors import DataError
from torchdata_ext.storage import traffic
from torchdata_ext.storage.remote import connections, retrying
from torchdata_ext.storage.remote.connections import HttpRequest
from torchdata_ext.storage.remote.retrying import Passing

_RANGE = re.compile(r"bytes ([0-9]+)-([0-9]+)/([0-9]+)")


def _version(answer: Any) -> str:
    return answer.headers.get("ETag") or answer.headers.get("Last-Modified") or ""


def _is_unsettled(answer: Any) -> bool:
    """Return whether a version is the current second, so that another change wouldn't show."""
    modified = answer.headers.get("Last-Modified")
    tag = answer.headers.get("ETag")
    if modified is None or modified != answer.headers.get("Date"):
        return False
    # nginx makes its tags so.
    return tag is None or f'"{int(retrying.seconds_of(modified) or 0):x}-' in tag


def describe(request: HttpRequest) -> tuple[int, str]:
    """Return an object's size and version.

    It asks for one byte, since a URL that was signed for GET refuses HEAD.
    """

    def attempt() -> tuple[int, str, bool]:
        with connections.get(request, {"Range": "bytes=0-0"}) as (answer, url):
            if answer.status == 416:
                return 0, _version(answer), False
            if answer.status not in (200, 206):
                raise retrying.for_status(request.name, answer.status, answer.headers)
            name = "Content-Range" if answer.status == 206 else "Content-Length"
            header = answer.headers.get(name, "")
            size = header.rpartition("/")[2]
            if not size.isdecimal():
                raise DataError(f"The server of {request.name} doesn't tell its size. Download it.")
            connections.keep_redirect(request, _version(answer), url)
            return int(size), _version(answer), _is_unsettled(answer)

    size, version, is_unsettled = retrying.retried(request.name, attempt)
    if is_unsettled:
        time.sleep(1)  # All reads then come after the last change that can have this version.
    return size, version


def _check(
    request: HttpRequest, answer: Any, size: int, version: str, first: int, last: int
) -> None:
    """Raise unless an answer brings this range of this version of the object."""
    name, headers = request.name, answer.headers
    if answer.status in (412, 416):
        raise retrying.changed(name)
    if answer.status not in (200, 206):
        raise retrying.for_status(name, answer.status, headers)
    if request.pin is None and _version(answer) != version:
        raise retrying.changed(name)
    if answer.status == 206 and (given := _RANGE.fullmatch(headers.get("Content-Range", ""))):
        found = tuple(map(int, given.groups()))
    elif answer.status == 200 and (length := headers.get("Content-Length", "")).isdecimal():
        found = 0, int(length) - 1, int(length)
    else:
        raise retrying.ignores_ranges(name)
    if found[2] != size:
        raise retrying.changed(name)
    if found[0] == first and found[1] < last:
        raise Passing("the server sent too few bytes", is_short=True)
    if found[:2] != (first, last) or (answer.length_remaining or 0) > last + 1 - first:
        raise retrying.ignores_ranges(name)


def read_into(
    request: HttpRequest, size: int, version: str, offset: int, buffer: memoryview
) -> None:
    """Fill a buffer from that offset in the object, which must still have this size and version."""
    last = offset + len(buffer) - 1
    headers = {"Range": f"bytes={offset}-{last}"}
    if request.pin is None and version.startswith('"'):
        headers["If-Match"] = version

    def attempt() -> None:
        with connections.get(request, headers, version) as (answer, _):
            _check(request, answer, size, version, offset, last)
            rest = buffer
            while rest and (count := answer.readinto(rest)):
                rest = rest[count:]
            traffic.count(nbytes=len(buffer) - len(rest))
            if rest:
                raise Passing("the server sent too few bytes", is_short=True)

    retrying.retried(request.name, attempt)
