"""Threads for work that releases the GIL: spread over our cores, or in the background."""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

T = TypeVar("T")

_MAX_THREADS = 8


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def threads_to_spare() -> int:
    """Return this process's share of the cores, beside the machine's other workers and ranks."""
    info = get_worker_info()
    sharers = (info.num_workers if info else 1) * int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(1, min(usable_cores() // sharers, _MAX_THREADS))


def run_all(function: Callable[[T], None], items: Sequence[T]) -> None:
    """Call a function on each item, on threads that end with the call and so before any fork."""
    if len(items) == 1:
        return function(items[0])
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

    count = min(len(items), threads_to_spare())
    others = [threading.Thread(target=work, daemon=True) for _ in range(count - 1)]
    for thread in others:
        thread.start()
    work()
    for thread in others:
        thread.join()
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()


class Background:
    """One thread that runs calls in order, and then `at_end`.

    Finalizers close it, on any thread and at any moment. A `ThreadPoolExecutor` would take a global
    lock there, which the interrupted code may hold.
    """

    def __init__(self, name: str, at_end: Callable[[], None] = lambda: None) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = (
            queue.SimpleQueue()
        )
        self._closed = False
        self._thread = threading.Thread(
            target=self._serve, args=(at_end,), name=f"torchdata_ext.{name}", daemon=True
        )
        self._thread.start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        if self._closed:
            raise RuntimeError(f"The thread {self._thread.name} has been closed.")
        future: Future[T] = Future()
        self._calls.put((future, call))
        return future

    def _serve(self, at_end: Callable[[], None]) -> None:
        while self._run_next():
            pass
        at_end()

    def _run_next(self) -> bool:
        """Run one call in its own frame, so that nothing of it is held while we wait."""
        item = self._calls.get()
        if item is None:
            return False
        future, call = item
        try:
            if self._closed:
                future.cancel()
            else:
                future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            # The error's traceback holds this frame, and they would close a cycle.
            del item, future, call
        return True

    def close(self) -> None:
        """Cancel the calls that haven't begun, and wait for the thread to end."""
        self._closed = True
        self._calls.put(None)
        # The collector may run us on this very thread, or on one that it is waiting for.
        if not threading.current_thread().name.startswith("torchdata_ext."):
            self._thread.join()
