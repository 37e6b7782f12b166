"""Threads that wait for requests.

They end when they are idle or their dataset goes, and never delay an exit.
"""

import concurrent.futures
import contextvars
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from torchdata_ext.storage.remote.connections import CONNECTIONS
from torchdata_ext.system.per_process import PerProcess

T = TypeVar("T")

# Starting the threads for each batch would take half as much processor time again.
IDLE_SECONDS = 1.0

_Call = tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]


class _Workers:
    """These are the threads of a pool and their queue. They don't refer to the pool."""

    def __init__(self) -> None:
        # Not a SimpleQueue, whose `get` can miss its timeout when another thread takes its item.
        self._calls: deque[_Call] = deque()
        self._changed = threading.Condition()  # It is reentrant, as `end` needs.
        self._threads = self._unfinished = 0
        self._has_ended, self._owner = False, os.getpid()

    def add(self, call: _Call) -> None:
        with self._changed:
            if self._threads <= self._unfinished and self._threads < CONNECTIONS:
                threading.Thread(
                    target=self._serve, name="torchdata_ext.remote", daemon=True
                ).start()
                self._threads += 1
            self._unfinished += 1
            self._calls.append(call)
            self._changed.notify()

    def end(self) -> None:
        """Have the threads end once no call is left. The collector may call this on any thread."""
        if os.getpid() == self._owner:  # A forked child has no threads, and the lock may be held.
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """Run one call in its own frame, so that nothing of it is held while we wait."""
        with self._changed:
            self._changed.wait_for(lambda: self._calls or self._has_ended, IDLE_SECONDS)
            if not self._calls:
                self._threads -= 1
                return False
            call = self._calls.popleft()
        future, work, arguments = call
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)
            # The error's traceback holds this frame, and they would close a cycle.
            del call, future
        with self._changed:
            self._unfinished -= 1
        return True


class RequestThreads:
    """This runs calls on up to `CONNECTIONS` threads.

    A `ThreadPoolExecutor` would keep its own while idle.
    """

    def __init__(self) -> None:
        self._workers = _Workers()
        weakref.finalize(self, self._workers.end).atexit = False

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._workers.add((future, work, arguments))
        return future


_shared = PerProcess[weakref.WeakValueDictionary[str, RequestThreads]](weakref.WeakValueDictionary)


def shared_pool() -> RequestThreads:
    """Return the pool of this process for calls that make one request at a time.

    It lasts while anyone holds it.
    """
    shared = _shared.get()
    pool = shared.get("pool")
    if pool is None:
        pool = shared["pool"] = RequestThreads()
    return pool


def results(futures: Sequence[Future[T]]) -> list[T]:
    """Return the results in order.

    After a failure, wait for those still running, which may write to a batch.
    """
    try:
        return [future.result() for future in futures]
    except BaseException as error:
        running = [future for future in futures if not future.cancel()]
        if isinstance(error, Exception):
            concurrent.futures.wait(running)
        raise


def map_in_threads(work: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """Map a function that waits for requests.

    It gets threads of its own, since it may wait for the shared ones.
    """
    if len(items) < 2:
        yield from map(work, items)
        return
    pool = RequestThreads()
    for first in range(0, len(items), 16 * CONNECTIONS):
        some = items[first : first + 16 * CONNECTIONS]
        yield from results(
            [pool.submit(contextvars.copy_context().run, work, item) for item in some]
        )
