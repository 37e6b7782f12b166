"""Counting this process's requests to remote storage, for the loader's statistics."""

import threading
from typing import NamedTuple

from torchdata_ext.system.per_process import PerProcess


class Traffic(NamedTuple):
    """This counts requests, the bytes that they brought, and how many of them were repeats."""

    requests: int = 0
    nbytes: int = 0
    retries: int = 0

    def plus(self, other: "Traffic", sign: int = 1) -> "Traffic":
        return Traffic(*(own + sign * more for own, more in zip(self, other, strict=True)))


total = Traffic()
"""All that was counted so far.

It is replaced and never changed, so `is` tells whether there has been more.
"""

_lock = PerProcess(threading.Lock)


def count(*, requests: int = 0, nbytes: int = 0, retries: int = 0) -> None:
    global total
    with _lock.get():
        total = total.plus(Traffic(requests, nbytes, retries))
