"""The pool whose workers are processes."""

import contextlib
import multiprocessing
import os
import selectors
import time
from collections.abc import Callable, Iterator
from typing import Any

from torchdata_ext.diagnostics.causes import limit_advice
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.pool import PoolEvent
from torchdata_ext.loader.process import WorkerProcess, why_portable
from torchdata_ext.loader.transport.messages import BatchRequest, BatchResult, EpochStart
from torchdata_ext.loader.transport.shipping import Shipment
from torchdata_ext.loader.worker.open_files import InheritedFiles

TICK = 0.1
"""Seconds between looks at the workers' health."""

GRACE = 5.0
"""Seconds that workers get to finish their batch at shutdown, as in torch."""

# Not epoll, whose descriptor a forked child would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


@contextlib.contextmanager
def _advice_on_limits() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        if advice := limit_advice(error):
            error.add_note(f"A DataLoader worker could not be started. {advice}")
        raise


class ProcessPool:
    """Worker processes, each on its own socket. `Pool` describes the methods.

    All of them get the dataset as it is when the pool is made. That holds even for those that start
    after the user's code has run again.
    """

    def __init__(self, config: Config) -> None:
        self._config: Config | Shipment = config
        self._context = config.multiprocessing_context or multiprocessing.get_context()
        self._files: InheritedFiles | None = None
        self._drop_copy: Callable[[], None] = lambda: None
        with _advice_on_limits():
            self._take_copy(config)
        self._leaving: dict[WorkerProcess, float] = {}  # With the time at which each is killed.
        self._workers: dict[int, WorkerProcess] = {}
        self.processes: list[Any] = []
        self.next_tick = time.monotonic() + TICK
        self._selector, self._unheard = _Selector(), list[WorkerProcess]()
        self._owner = os.getpid()
        self.gathers = False
        """Whether batches are so cheap that requests should be written several at a time."""

    def _take_copy(self, config: Config) -> None:
        if self._context.get_start_method() != "fork":
            self._config = Shipment(config.for_workers(), portable=why_portable() is not None)
            self._drop_copy = self._config.close
            return
        self._files = InheritedFiles(config)
        if config.auto or config.on_error != "raise" or config.worker_memory_limit is not None:  # Some may start late.
            from torchdata_ext.loader.template import Template  # Windows lacks what this imports.

            self._context = Template(config)
            self._drop_copy = self._context.close

    def running(self) -> list[int]:
        return list(self._workers)

    def begin(self, worker: int, start: EpochStart) -> None:
        if worker in self._workers:
            start = start._replace(snapshot=None, missed_epochs=())
        else:
            with _advice_on_limits():
                handle = self._workers[worker] = WorkerProcess(worker, self._config, self._context, self._files)
            self.processes[:] = [self._workers[number].process for number in sorted(self._workers)]
            self._selector.register(handle.channel.socket, _READ, handle)
            self._unheard.append(handle)
        self._workers[worker].begin(start)
        self._watch_outbox(self._workers[worker])

    def listen(self) -> None:
        """Begin to pass on new workers' stderr. It takes threads, which come after the forks and the first requests."""
        with _advice_on_limits():
            while self._unheard:
                self._unheard.pop().stderr.start()

    def assign(self, worker: int, request: BatchRequest) -> BatchResult | None:
        handle = self._workers[worker]
        handle.assign(request, gather=self.gathers)
        if handle.channel.outbox and not handle.gathered:
            self._watch_outbox(handle)
        return None

    def process(self, worker: int) -> WorkerProcess:
        return self._workers[worker]

    def snapshot(self, worker: int) -> None:
        return None

    def _watch_outbox(self, handle: WorkerProcess) -> None:
        self._selector.modify(handle.channel.socket, _READ | (_WRITE if handle.channel.outbox else 0), handle)

    def stop(self, worker: int, grace: float) -> None:
        self._remove(worker).finish(time.monotonic() + grace)

    def dismiss(self, worker: int) -> None:
        """Ask a worker to leave. The loop shouldn't wait while it does, so `reap` collects it later."""
        handle = self._remove(worker)
        self.processes.remove(handle.process)
        self._leaving[handle] = time.monotonic() + GRACE

    def reap(self) -> bool:
        """Collect the workers that have left, and return whether all have."""
        for handle, deadline in list(self._leaving.items()):
            if handle.exit_code is not None or time.monotonic() > deadline:
                del self._leaving[handle]
                handle.finish(0)
        return not self._leaving

    def _remove(self, worker: int) -> WorkerProcess:
        handle = self._workers.pop(worker)
        self._selector.unregister(handle.channel.socket)
        handle.ask_to_stop()
        return handle

    def poll(self, timeout: float) -> Iterator[PoolEvent]:
        if self._unheard:
            self.listen()
        # Windows refuses to wait on no sockets.
        for key, ready in self._selector.select(timeout) if self._workers else ():
            handle = key.data
            if ready & _WRITE:
                handle.send_gathered()
                self._watch_outbox(handle)
            if ready & _READ:
                yield from self._read(handle, dead=False)
        now = time.monotonic()
        if now >= self.next_tick:
            self.next_tick = now + TICK
            for handle in list(self._workers.values()):
                if handle.exit_code is None:
                    handle.evidence.observe(handle.pid)
                else:
                    # Its own children can keep its socket open.
                    yield from self._read(handle, dead=True)

    def _read(self, handle: WorkerProcess, *, dead: bool) -> Iterator[PoolEvent]:
        while self._workers.get(handle.number) is handle:
            try:
                replies = handle.receive()
            except BlockingIOError:
                if dead:
                    yield PoolEvent(handle.number)
                return
            except EOFError:
                yield PoolEvent(handle.number)
                return
            if handle.gathered and handle.is_running_low():
                handle.send_gathered()
                if handle.channel.outbox:
                    self._watch_outbox(handle)
            for number, result in replies:
                yield PoolEvent(handle.number, number, result)
            if not dead:
                return

    def close(self, grace: float) -> None:
        workers = [*self._workers.values(), *self._leaving]
        self._workers, self._leaving, self.processes = {}, {}, []
        if os.getpid() != self._owner:
            return
        self._selector.close()
        for handle in workers:
            handle.ask_to_stop()
        deadline = time.monotonic() + grace
        try:
            while workers:
                workers[-1].finish(deadline)
                workers.pop()
        finally:
            for handle in workers:  # Ctrl-C ended the wait.
                handle.finish(0)
            self._drop_copy()
