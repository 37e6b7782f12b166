"""Trying a request again after a passing fault, and the errors for lasting ones."""

import contextlib
import email.utils
import errno
import random
import re
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from torchdata_ext.core.errors import DataError
from torchdata_ext.core.warning import warn
from torchdata_ext.storage import traffic

T = TypeVar("T")

ATTEMPTS = 8
FIRST_PAUSE = 0.2
_LONG_PAUSE = 10.0
_MOST_WAITED = 3600.0  # The seconds that one request waits in all at its server's demand.
_SECONDS = re.compile(r"[0-9]+(\.[0-9]*)?")
_RESET = re.compile(r"\b(?:t|reset)\s*=\s*([0-9]+)")
_NONE_LEFT = re.compile(r"\br\s*=\s*0\b")

_jitter = random.SystemRandom()  # Not the global stream, which belongs to the user's augmentations.
_announced_until = 0.0


class Passing(Exception):
    """This fault may be gone at the next attempt.

    `pause` is how many seconds the server asked us to wait.
    """

    def __init__(self, problem: str, pause: float = 0.0, *, is_short: bool = False) -> None:
        super().__init__(problem)
        self.pause, self.is_short = pause, is_short


class Refused(ConnectionError):
    """A server has answered, and won't do what was asked of it."""


class RateLimited(ConnectionError):
    """A server asks for a longer pause than we make, so no other request should be tried."""


def retried(name: str, attempt: Callable[[], T]) -> T:
    """Call `attempt` until it raises no `Passing`, with pauses that double.

    A long pause on demand is no failure.
    """
    failures, waited, retries = 0, 0.0, 0
    while failures < ATTEMPTS:
        traffic.count(requests=1, retries=retries)
        try:
            return attempt()
        except Passing as fault:
            problem, asked, is_short = str(fault), fault.pause, fault.is_short
        # Errors are raised outside the handler, since the client's own exception may quote a signed
        # URL.
        backoff = FIRST_PAUSE * 2**failures * _jitter.uniform(0.5, 1)
        retries = 1
        if asked < _LONG_PAUSE:
            failures += 1
        elif (waited := waited + asked) > _MOST_WAITED:
            raise RateLimited(
                f"{name} can't be read: {problem}, and asks for {waited:,.0f} s of waiting. Try "
                "again later, or log in for a higher limit."
            )
        else:
            _announce(name, problem, asked)
        if failures < ATTEMPTS:
            time.sleep(max(asked, backoff))
    kind = DataError if is_short else ConnectionError
    raise kind(f"{name} could not be read in {ATTEMPTS} attempts. The last time, {problem}.")


def _announce(name: str, problem: str, pause: float) -> None:
    """Tell of a long pause, once for all the requests that make it together."""
    global _announced_until
    now = time.monotonic()
    if now + pause > _announced_until + _LONG_PAUSE:
        _announced_until = now + pause
        remedy = (
            "Fewer workers or a data_cache make fewer requests, and a login may raise the limit"
        )
        warn(
            f"Waiting {pause:,.0f} s to read {name}, since {problem} and asked for that. {remedy}.",
            RuntimeWarning,
        )


def _asked_pause(status: int, headers: Mapping[str, str]) -> float:
    """Return the seconds of `Retry-After`, or after status 429 those until `RateLimit` renews."""
    pauses = [0.0]
    after = headers.get("Retry-After", "").strip()
    if _SECONDS.fullmatch(after):
        pauses.append(float(after))
    elif (due := seconds_of(after)) is not None:
        pauses.append(due - (seconds_of(headers.get("Date", "")) or time.time()))
    if status == 429:
        policies = headers.get("RateLimit", "").split(",")
        spent = [policy for policy in policies if _NONE_LEFT.search(policy)] or policies
        pauses += map(float, _RESET.findall(",".join(spent)))
    return max(pauses)


def seconds_of(date: str) -> float | None:
    """Return an HTTP date as seconds since 1970, or None if it is no date."""
    with contextlib.suppress(ValueError, OverflowError):
        parsed = email.utils.parsedate_tz(date)
        if parsed is not None:
            return email.utils.mktime_tz(parsed)
    return None


def for_status(name: str, status: int, headers: Mapping[str, str]) -> Exception:
    """Return the error for an HTTP status that brings no content."""
    if status in (408, 429) or (status >= 500 and status != 501):
        return Passing(f"the server answered with status {status}", _asked_pause(status, headers))
    if status in (404, 410):
        return missing(name)
    if status in (401, 403):
        return forbidden(name, f"status {status}")
    if status == 407:
        return proxy_refuses(name)
    return Refused(f"The server of {name} answered with status {status}.")


def missing(name: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such object", name)


def forbidden(name: str, detail: str) -> PermissionError:
    remedy = "Check the credentials and storage_options, and that a signed URL has not expired"
    return PermissionError(errno.EACCES, f"Access is denied ({detail}). {remedy}", name)


def proxy_refuses(name: str) -> ConnectionError:
    remedy = "Give it in http_proxy or https_proxy, as http://USER:PASSWORD@HOST:PORT"
    return ConnectionError(
        f"{name} can't be reached: the proxy wants a valid login (status 407). {remedy}."
    )


def changed(name: str, change: str = "was changed or replaced") -> DataError:
    return DataError(f"{name} {change} after it was opened. Open it again once it is complete.")


def ignores_ranges(name: str) -> DataError:
    return DataError(
        f"The server of {name} ignores requests for a range of bytes. Use one that doesn't, or "
        "download it."
    )
