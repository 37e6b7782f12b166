"""The interface between the driver and whatever carries out its requests, and the form of it that has no workers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array
from torchdata_ext.diagnostics.breadcrumb import Breadcrumb
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.process import WorkerProcess
from torchdata_ext.loader.transport.messages import BatchRequest, BatchResult, EpochStart, LoadedStates, Snapshot
from torchdata_ext.loader.worker.runner import Runner
from torchdata_ext.system.memory import Recycler


class PoolEvent(NamedTuple):
    """A worker has finished the batch `number`, or with no `result` has died."""

    worker: int
    number: int = -1
    result: BatchResult | None = None


class Pool(Protocol):
    """Numbered workers that carry out requests. A pool decides nothing; it grows by `begin` and shrinks by `stop`."""

    def begin(self, worker: int, start: EpochStart) -> None:
        """Start an epoch on a worker, after starting the worker if need be. One that is running needs no snapshot."""

    def assign(self, worker: int, request: BatchRequest) -> BatchResult | None:
        """Give a worker a request. Return the result if it is there at once, and otherwise leave it to `poll`."""

    def poll(self, timeout: float) -> Iterator[PoolEvent]:
        """Wait up to `timeout` seconds for events. A worker that is stopped between two of them is heard no more."""

    def stop(self, worker: int, grace: float) -> None:
        """End a worker, which gets `grace` seconds to finish its batch."""

    def close(self, grace: float) -> None:
        """End all workers."""

    def process(self, worker: int) -> WorkerProcess | None:
        """Return a worker's process, if it has one, for the evidence in a failure report."""

    def snapshot(self, worker: int) -> Snapshot | None:
        """Return a worker's present snapshot, or None if its results carry them."""


class InlinePool:
    """The pool for `num_workers=0`, whose one worker is the training process."""

    def __init__(self, config: Config, loads: LoadedStates | None) -> None:
        self._runner = Runner(config, 0, Breadcrumb(), in_worker=False, loads=loads)
        self._context = fetch.Context(Recycler().allocate, self._runner.mark, self._runner.gather)

    def allocate_with(self, allocate: Callable[[int], Array]) -> None:
        self._context = self._context._replace(allocate=allocate)

    def begin(self, worker: int, start: EpochStart) -> None:
        # Getting back into an epoch draws again what the loop has long since drawn.
        midway = start.snapshot is not None and start.snapshot.is_midway
        with random_state.preserved() if midway else contextlib.nullcontext():
            self._runner.begin(start)

    def assign(self, worker: int, request: BatchRequest) -> BatchResult:
        # We may ourselves be in a worker, inside a dataset.
        outer = fetch.current.context
        fetch.current.context = self._context
        try:
            return self._runner.run(request)
        finally:
            fetch.current.context = outer

    def poll(self, timeout: float) -> Iterator[PoolEvent]:
        return iter(())

    def stop(self, worker: int, grace: float) -> None:
        pass

    def close(self, grace: float) -> None:
        del self._runner, self._context  # With them go the dataset's iterator and the reused buffers.

    def process(self, worker: int) -> None:
        return None

    def snapshot(self, worker: int) -> Snapshot:
        return self._runner.snapshot()._replace(streams=None)  # Those are the training loop's, which are saved anyway.
