"""Threads that load a batch's samples at once.

They last from batch to batch, so that a dataset's connection for each thread is opened only once.
"""

import contextvars
import os
import queue
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from torchdata_ext.compose import fetch
from torchdata_ext.diagnostics.breadcrumb import BEAT, HEARTBEAT, IDLE_THREAD, MAX_THREADS, Breadcrumb
from torchdata_ext.system.memory import aligned_bytes


class ThreadedBatch:
    """The loading of one batch, which several threads share. No sample is begun after one has failed."""

    def __init__(self, dataset: Any, indices: Sequence[Any], positions: Sequence[int]) -> None:
        self._dataset, self._indices, self._positions = dataset, indices, positions
        self._waiting = queue.SimpleQueue[int]()
        for number in range(len(indices)):
            self._waiting.put(number)
        # A thread has none of its creator's settings.
        self._variables, self._grad_enabled = contextvars.copy_context(), torch.is_grad_enabled()
        self.results: list[Any] = [None] * len(indices)
        self.errors: dict[int, BaseException] = {}
        self.sources: dict[int, tuple[str, str, int]] = {}
        """What one of our datasets last marked for each sample."""
        self.finished = queue.SimpleQueue[None]()
        self.abandoned = False

    def take_part(self, cells: Any, cell: int) -> None:
        try:
            torch.set_grad_enabled(self._grad_enabled)
            self._variables.copy().run(self._load, cells, cell)
        finally:
            cells[cell], fetch.current.context = IDLE_THREAD, fetch.PLAIN
            self.finished.put(None)

    def _load(self, cells: Any, cell: int) -> None:
        number = 0
        fetch.current.context = fetch.Context(aligned_bytes, lambda *place: self.sources.update({number: place}))
        while not (self.errors or self.abandoned):
            try:
                number = self._waiting.get_nowait()
            except queue.Empty:
                return
            cells[cell] = self._positions[number]
            try:
                self.results[number] = self._dataset[self._indices[number]]
            except BaseException as error:
                self.errors[number] = error


_Calls = queue.SimpleQueue[ThreadedBatch | None]


def _serve(calls: _Calls, crumb: Breadcrumb, number: int) -> None:
    cell = crumb.register_thread(number)
    while (loading := calls.get()) is not None:
        loading.take_part(crumb.cells, cell)
        del loading  # An idle thread must not keep samples or the dataset.
    calls.put(None)  # For the next thread.


class SampleThreads:
    """Up to `limit` threads, which start when they are needed and end when this is collected."""

    def __init__(self, limit: int, crumb: Breadcrumb) -> None:
        self._limit, self._crumb = min(limit, MAX_THREADS), crumb
        self._pid = self._started = 0

    def _start(self, count: int) -> None:
        if self._pid != os.getpid():  # A fork copies no threads.
            self._pid, self._started, self._calls = os.getpid(), 0, _Calls()
            weakref.finalize(self, self._calls.put, None).atexit = False
        while self._started < count:
            # Daemons, so that a sample that hangs doesn't keep the process from ending.
            arguments = self._calls, self._crumb, self._started
            threading.Thread(target=_serve, args=arguments, name=f"sample-{self._started}", daemon=True).start()
            self._started += 1

    def run(self, loading: ThreadedBatch) -> None:
        """Return when no thread is working on this batch any more."""
        cells, count = self._crumb.cells, min(self._limit, len(loading.results))
        self._start(count)
        try:
            for _ in range(count):
                self._calls.put(loading)
            while count:
                cells[HEARTBEAT] = time.monotonic_ns()
                try:
                    loading.finished.get(timeout=BEAT)
                    count -= 1
                except queue.Empty:
                    pass
        finally:
            loading.abandoned = True  # Ctrl-C may have come.
