"""Turning values into text for people."""

import re
import sys
import threading
from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that a name or a log line can't drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shorten(text: str, limit: int = 80) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def short_repr(value: object) -> str:
    """Return a user's object as text, even if its `__repr__` fails."""
    try:
        return shorten(repr(value))
    except Exception:
        return f"<{type(value).__name__}>"


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 file" or "2,000 batches"."""
    if number != 1:
        noun += "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}"


def listing(items: Iterable[object], total: int, limit: int = 12) -> str:
    """Return the first few of `total` items as text, and how many more there are."""
    shown = ", ".join(map(short_repr, islice(items, limit)))
    if total <= limit:
        return shown
    return f"{shown} and {total - limit:,} more"


def size(nbytes: float) -> str:
    """Return a number of bytes as text, such as "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} {unit}" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def progress(items: Iterable[T], what: str, unit: str, total: int | None = None) -> Iterable[T]:
    """Wrap items in a progress bar, which shows after a second on a terminal or in a notebook."""
    try:
        from tqdm import tqdm
    except ImportError:
        return items
    # With None, tqdm hides itself wherever there is no terminal.
    hide = False if "ipykernel" in sys.modules else None
    # The monitor is a thread that would live on, into every later fork.
    quiet_tqdm = type("tqdm", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
    return quiet_tqdm(items, what, total, unit=unit, delay=1, leave=False, disable=hide)
