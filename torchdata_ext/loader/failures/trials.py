"""Running a loader's work in throw-away processes, to see whether it fails."""

import contextlib
import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchdata_ext.diagnostics.report import FailureReport, WorkerCrashError
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import USUAL_DEPTH, Config
from torchdata_ext.loader.cursors import MapCursor
from torchdata_ext.loader.dataloader import DataLoader
from torchdata_ext.loader.engine import Engine, WorkerPositions
from torchdata_ext.loader.epochs import EpochCounter
from torchdata_ext.loader.history import config_of, history_of
from torchdata_ext.loader.order.samplers import Samplers
from torchdata_ext.loader.pool import TICK, Pool
from torchdata_ext.loader.reporter import Reporter
from torchdata_ext.loader.resume.checkpoint import Checkpointer
from torchdata_ext.loader.scheduler import Task
from torchdata_ext.loader.transport.messages import ERROR, BatchResult, EpochStart
from torchdata_ext.loader.user_state import decode_streams
from torchdata_ext.system.threads import usable_cores

_IMPORT_SECONDS = 60.0  # What a worker that isn't forked may take to start.


@dataclass(frozen=True)
class Conditions:
    """How the worker of a trial is started, and how many threads its libraries get."""

    start_method: str
    threads: str = "as configured"  # Or "one" or "many".

    def __str__(self) -> str:
        threads = {"one": ", one thread", "many": ", many threads"}.get(self.threads, "")
        return self.start_method + threads


@dataclass
class _TrialInit:
    """A `worker_init_fn` that calls the user's, and sets a trial's number of threads."""

    inner: Callable[[int], None] | None
    threads: str

    def __call__(self, worker: int) -> None:
        # If a trial exhausts memory, the kernel should pick it and not the caller.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")
        if self.inner is not None:
            self.inner(worker)
        if self.threads != "as configured":
            import threadpoolctl

            count = 1 if self.threads == "one" else max(2, usable_cores())
            torch.set_num_threads(count)
            threadpoolctl.threadpool_limits(count)


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """Keep a spawned child from running the script, which may lack the `__main__` guard."""
    main = vars(sys.modules["__main__"])
    saved: dict[str, Any] = {
        name: main.pop(name) for name in ("__file__", "__spec__") if name in main
    }
    main["__spec__"] = None
    try:
        yield
    finally:
        main.update(saved)


@contextlib.contextmanager
def _leaving_no_trace(loader: DataLoader[Any]) -> Iterator[None]:
    history_of(loader).checkpointer.lend_seed(config_of(loader))
    samplers = Samplers(config_of(loader).index_sampler, loader.generator)
    before = samplers.now()
    with random_state.preserved():
        try:
            yield
        finally:
            samplers.load(before)


def trial_config(config: Config, base_seed: int, conditions: Conditions, timeout: float) -> Config:
    """Return a loader's configuration, changed so that the first failure ends the trial."""
    return replace(
        config,
        worker_init_fn=_TrialInit(config.worker_init_fn, conditions.threads),
        num_workers=config.num_workers or 1,
        auto=False,
        prefetch_factor=USUAL_DEPTH,
        in_order=True,
        timeout=timeout,
        base_seed=base_seed,
        on_error="raise",
        stall_warning=None,
        worker_memory_limit=None,
        multiprocessing_context=multiprocessing.get_context(conditions.start_method),
    )


def attempt(
    pool: Pool, worker: int, task: Task, reporter: Reporter, timeout: float
) -> BatchResult | FailureReport:
    """Have a worker load one batch, and return that or the report on its failure."""
    handle = pool.workers[worker]
    pool.assign(worker, task)
    since = time.monotonic()
    while True:
        for _, _, result in pool.poll(TICK):
            if result is None:
                return reporter.death(handle, task, None).report
            if result.status is ERROR:
                return reporter.fault(result.faults[-1], task, handle, None)
            return result
        now = time.monotonic()
        if handle.recoverable is None and handle.start_method != "fork":
            since = min(now, handle.started_at + _IMPORT_SECONDS)
        if now - since > timeout:
            return reporter.hang(handle, task, None, timeout).report


class TrialRunner:
    """This runs trials in child processes.

    Of the user's code, only the sampler runs in the calling process.
    """

    def __init__(self, loader: DataLoader[Any], timeout: float) -> None:
        self._loader, self._timeout = loader, timeout
        context = loader.multiprocessing_context or multiprocessing
        self.usual = Conditions(context.get_start_method())

    def some_batches(self, count: int) -> list[list[Any]]:
        """Return the sampler's first batches of indices, as lists."""
        with _leaving_no_trace(self._loader):
            batches = itertools.islice(config_of(self._loader).index_sampler, count)
            return [[one] if self._loader.batch_sampler is None else list(one) for one in batches]

    def replay(
        self,
        report: FailureReport,
        indices: list[Any],
        conditions: Conditions,
        *,
        same_streams: bool = True,
    ) -> FailureReport | None:
        """Load `indices` in a new worker that stands where the report's did.

        None means that it worked.
        """
        recorded = report.replay if same_streams else {}
        config = trial_config(
            config_of(self._loader), recorded.get("base_seed", 1), conditions, self._timeout
        )
        worker = report.worker or 0
        key = tuple(recorded["key"]) if recorded.get("key") else None
        if config.iterable:
            # It has no indices, so the only way to a batch is through those before it.
            asked = report.replay.get("asked", 0)
            tasks = [Task(number, config.batch_size or 1) for number in range(asked + 1)]
            start = EpochStart(epoch=report.epoch or 0, key=key)
        else:
            tasks = [Task(report.batch or 0, indices if config.batched else indices[0])]
            cursor = MapCursor(streams=decode_streams(recorded.get("streams")))
            start = EpochStart(epoch=report.epoch or 0, key=key, cursor=cursor)
        pool = Pool(config)
        try:
            with _main_hidden() if self.usual.start_method == "fork" else contextlib.nullcontext():
                pool.begin(worker, start)
            for task in tasks:
                outcome = attempt(pool, worker, task, Reporter(config, start), self._timeout)
                if isinstance(outcome, FailureReport):
                    return outcome
            return None
        finally:
            pool.close(0)

    def run_epoch(self, number: int, deadline: float | None) -> tuple[FailureReport | None, int]:
        """Return the first failure in an epoch, and the number of batches before it."""
        loader, batches = self._loader, 0
        with _leaving_no_trace(loader):
            if number:
                # Another order, so that a fault can show on other samples.
                random_state.seed_from("diagnose", number)
            history, epochs = history_of(loader), EpochCounter()
            epochs.next = history.epochs.next + number
            epoch = Checkpointer(epochs, history.checkpointer.seed).plan(config_of(loader), None)
            config = trial_config(config_of(loader), epoch.base_seed, self.usual, self._timeout)
            context = loader.multiprocessing_context
            engine = Engine(replace(config, multiprocessing_context=context), [])
            if self.usual.start_method != "fork":
                engine.start_allowance = _IMPORT_SECONDS
            try:
                position = WorkerPositions([None] * config.num_workers)
                engine.begin(config, epoch.feed, epoch.start, position)
                while deadline is None or time.monotonic() < deadline:
                    task = engine.next_task()
                    if task is None:
                        break
                    if task.result and task.result.report is not None:
                        return task.result.report, batches
                    if task.result and task.result.status is ERROR:
                        raise task.result.value  # The sampler's own.
                    batches += 1
            except WorkerCrashError as error:
                return error.report, batches
            finally:
                engine.close(0)
        return None, batches
