"""Spreading GIL-free work over the cores that this process may use."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch.utils.data import get_worker_info

T = TypeVar("T")

_MAX_THREADS = 8


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_all(function: Callable[[T], None], items: Sequence[T]) -> None:
    """The threads end with the call, so that none is alive at a later fork."""
    if len(items) == 1:
        return function(items[0])
    info = get_worker_info()
    sharers = (info.num_workers if info else 1) * int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    waiting = iter(items)
    errors: list[BaseException] = []

    def work() -> None:
        try:
            for item in waiting:
                function(item)
                if errors:
                    return
        except BaseException as error:
            errors.append(error)

    count = min(len(items), usable_cores() // sharers, _MAX_THREADS)
    helpers = [threading.Thread(target=work, daemon=True) for _ in range(count - 1)]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()
