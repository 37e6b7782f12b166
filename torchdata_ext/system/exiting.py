"""Closing what a script holds when it ends, before Python empties the modules that this needs."""

import atexit
import weakref
from typing import Any

_unclosed: weakref.WeakSet[Any] = weakref.WeakSet()


def close_at_exit(closable: Any) -> None:
    """Call `closable.close()` at exit if it is still alive, even if it has been closed since."""
    _unclosed.add(closable)


@atexit.register
def _close_all() -> None:
    for closable in list(_unclosed):
        closable.close()
