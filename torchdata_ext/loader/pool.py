"""The workers of one engine: any number of processes, or the training process itself.

A pool decides nothing. It grows by `begin`, and shrinks by `stop` or `dismiss`.
"""

import contextlib
import os
import selectors
import time
from collections.abc import Callable, Iterator
from typing import Any

from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array
from torchdata_ext.diagnostics.breadcrumb import Breadcrumb
from torchdata_ext.diagnostics.causes import limit_advice
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.cursors import Cursor, StreamCursor
from torchdata_ext.loader.process import Launcher, WorkerProcess
from torchdata_ext.loader.transport.buffers import estimated_bytes
from torchdata_ext.loader.transport.messages import (
    BatchRequest,
    BatchResult,
    EpochStart,
    LoadedStates,
)
from torchdata_ext.loader.worker.runner import Runner
from torchdata_ext.system.memory import Recycler

TICK = 0.1
"""Seconds between looks at the workers' health."""

GRACE = 5.0
"""Seconds that workers get to finish their batch at shutdown, as in torch."""

# Not epoll, whose descriptor a forked child would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE

PoolEvent = tuple[int, int, BatchResult | None]
"""A worker, the number of a batch that it has finished, and the result. None means that it died."""


class InlineWorker:
    """The one worker of `num_workers=0`, which makes each batch as soon as it is asked."""

    def __init__(self, config: Config, loads: LoadedStates | None) -> None:
        self._runner = Runner(config, 0, Breadcrumb(), in_worker=False, loads=loads)
        self._context = fetch.Context(Recycler().allocate, self._runner.mark, self._runner.gather)

    def allocate_with(self, allocate: Callable[[int], Array]) -> None:
        self._context = self._context._replace(allocate=allocate)

    def begin(self, start: EpochStart) -> None:
        with contextlib.ExitStack() as stack:
            if isinstance(start.cursor, StreamCursor) and start.cursor.is_midway:
                # Getting back into an epoch draws again what the loop has long since drawn.
                stack.enter_context(random_state.preserved())
            self._runner.begin(start)

    def run(self, request: BatchRequest) -> BatchResult:
        current = fetch.current
        outer = current.context  # We may ourselves be in a worker, inside a dataset.
        current.context = self._context
        try:
            result = self._runner.run(request)
        finally:
            current.context = outer
        result.nbytes = estimated_bytes(result.value)
        return result

    def cursor(self) -> Cursor:
        """Return where it stands, without the loop's random state, which is saved anyway."""
        return self._runner.cursor()._replace(streams=None)


@contextlib.contextmanager
def _advice_on_limits() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        advice = limit_advice(error)
        if advice:
            error.add_note(f"A DataLoader worker could not be started. {advice}")
        raise


class Pool:
    """Numbered workers that carry out requests, each process on its own socket.

    Attributes:
        inline: The only worker, if the configuration has no processes.
        workers: The running processes, by number.
        processes: Their process objects, in a list that follows them, as torch's `_workers` does.
        next_tick: The time at which `poll` next looks at their health.
    """

    def __init__(self, config: Config, loads: LoadedStates | None = None) -> None:
        """`loads` is what has been loaded into this process's own copy of the dataset."""
        self.inline: InlineWorker | None = None
        self._launcher: Launcher | None = None
        if config.num_workers:
            with _advice_on_limits():
                self._launcher = Launcher(config)
        else:
            self.inline = InlineWorker(config, loads)
        self.workers: dict[int, WorkerProcess] = {}
        self.processes: list[Any] = []
        self.next_tick = time.monotonic() + TICK
        self._leaving: dict[WorkerProcess, float] = {}  # With the time at which each is killed.
        self._unheard: list[WorkerProcess] = []
        self._selector = _Selector()
        self._owner = os.getpid()

    def begin(self, worker: int, start: EpochStart) -> None:
        """Start an epoch on a worker, after starting the worker if need be."""
        if self.inline is not None:
            self.inline.begin(start._replace(missed_epochs=()))
            return
        if worker in self.workers:  # It already stands where a new one would be brought.
            start = start._replace(cursor=None, missed_epochs=())
        else:
            self._add(worker)
        self.workers[worker].begin(start)
        self._watch_outbox(self.workers[worker])

    def _add(self, worker: int) -> None:
        assert self._launcher is not None
        with _advice_on_limits():
            handle = self.workers[worker] = WorkerProcess(worker, self._launcher)
        self.processes[:] = [self.workers[number].process for number in sorted(self.workers)]
        self._selector.register(handle.channel.socket, _READ, handle)
        self._unheard.append(handle)

    def listen(self) -> None:
        """Begin to pass on new workers' stderr.

        That takes threads, which must come after the forks, and should after the first requests.
        """
        with _advice_on_limits():
            while self._unheard:
                self._unheard.pop().stderr.start()

    def assign(self, worker: int, request: BatchRequest) -> BatchResult | None:
        """Give a worker a request.

        Return the result if it is there at once, or leave it to `poll`.
        """
        if self.inline is not None:
            return self.inline.run(request)
        handle = self.workers[worker]
        handle.assign(request)
        if handle.channel.outbox:
            self._watch_outbox(handle)
        return None

    def _watch_outbox(self, handle: WorkerProcess) -> None:
        events = _READ | _WRITE if handle.channel.outbox else _READ
        self._selector.modify(handle.channel.socket, events, handle)

    def poll(self, timeout: float) -> Iterator[PoolEvent]:
        """Wait up to `timeout` seconds for events.

        A worker stopped between two is heard no more.
        """
        if self._unheard:
            self.listen()
        if self.workers:  # Windows refuses to wait on no sockets.
            for key, ready in self._selector.select(timeout):
                handle = key.data
                if ready & _WRITE:
                    handle.channel.flush()
                    self._watch_outbox(handle)
                if ready & _READ:
                    yield from self._read(handle, dead=False)
        now = time.monotonic()
        if now >= self.next_tick:
            self.next_tick = now + TICK
            yield from self._check_health()

    def _check_health(self) -> Iterator[PoolEvent]:
        for handle in list(self.workers.values()):
            if handle.exit_code is None:
                handle.evidence.observe(handle.pid)
            else:
                yield from self._read(handle, dead=True)  # Its children can keep its socket open.

    def _read(self, handle: WorkerProcess, *, dead: bool) -> Iterator[PoolEvent]:
        """Yield what one read brings from a living worker, or all that a dead one left."""
        while self.workers.get(handle.number) is handle:
            try:
                replies = handle.receive()
            except BlockingIOError:
                if dead:
                    yield handle.number, -1, None
                return
            except EOFError:
                yield handle.number, -1, None
                return
            for number, result in replies:
                yield handle.number, number, result
            if not dead:
                return

    def stop(self, worker: int, grace: float) -> None:
        """End a worker, which gets `grace` seconds to finish its batch."""
        self._remove(worker).finish(time.monotonic() + grace)

    def dismiss(self, worker: int) -> None:
        """Ask a worker to leave. The loop shouldn't wait for that, so `reap` collects it later."""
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
        handle = self.workers.pop(worker)
        self._selector.unregister(handle.channel.socket)
        handle.ask_to_stop()
        return handle

    def close(self, grace: float) -> None:
        """End all workers, which get `grace` seconds to finish their batches."""
        workers = [*self.workers.values(), *self._leaving]
        self.workers, self._leaving, self.processes = {}, {}, []
        self.inline = None  # With it go the dataset's iterator and the reused buffers.
        if self._launcher is None or os.getpid() != self._owner:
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
            self._launcher.close()
