"""Threads that wait for requests. They exist only while there is work, so none outlives a dataset or delays an exit."""

import collections
import concurrent.futures
import contextvars
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from torchdata_ext.storage.remote.connections import CONNECTIONS

T = TypeVar("T")


class _Pool:
    """A pool runs calls on up to `CONNECTIONS` threads, each of which ends when it finds no call waiting."""

    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = collections.deque()
        self._lock = threading.Lock()
        self._threads = 0

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._waiting.append((future, work, arguments))
            if self._threads < CONNECTIONS:
                threading.Thread(target=self._serve, name="torchdata_ext.remote", daemon=True).start()
                self._threads += 1
        return future

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            if not self._waiting:
                self._threads -= 1
                return False
            future, work, arguments = self._waiting.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work(*arguments))
            except BaseException as error:
                future.set_exception(error)
                del future  # The error's traceback holds this frame, and they would close a cycle.
        return True


_pools: dict[int, _Pool] = {}  # By process, since a forked child has none of the threads.


def submit(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Run a call that makes one request at a time, on the threads that the whole process shares."""
    if (pid := os.getpid()) not in _pools:
        _pools.setdefault(pid, _Pool())
    return _pools[pid].submit(work, *arguments)


def results(futures: Sequence[Future[T]]) -> list[T]:
    """Return the results in order. After a failure, wait for those still running, which may write to a batch."""
    try:
        return [future.result() for future in futures]
    except BaseException as error:
        running = [future for future in futures if not future.cancel()]
        if isinstance(error, Exception):
            concurrent.futures.wait(running)
        raise


def map_in_threads(work: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """Map a function that waits for requests. It gets threads of its own, since it may wait for the shared ones."""
    if len(items) < 2:
        yield from map(work, items)
        return
    pool = _Pool()
    for first in range(0, len(items), 16 * CONNECTIONS):
        some = items[first : first + 16 * CONNECTIONS]
        yield from results([pool.submit(contextvars.copy_context().run, work, item) for item in some])
