"""What `iter(loader)` gives: torch's iterator protocol over our engine."""

import itertools
import logging
import os
import statistics
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch.utils import data

from torchdata_ext.compat import callers, torch_private
from torchdata_ext.core.warning import warn
from torchdata_ext.device.transfer import Carrier, Pinning, Transfer, plan_transfer
from torchdata_ext.diagnostics.report import WorkerCrashError
from torchdata_ext.loader.config import CHEAP_DEPTH, Config, is_cheap
from torchdata_ext.loader.engine import Engine, WorkerPositions
from torchdata_ext.loader.epochs import EpochWatch
from torchdata_ext.loader.history import History, config_of, history_of
from torchdata_ext.loader.order.samplers import runs_users_code
from torchdata_ext.loader.process import why_portable
from torchdata_ext.loader.resume.checkpoint import Epoch
from torchdata_ext.loader.scheduler import Task
from torchdata_ext.loader.stats import Meter
from torchdata_ext.loader.transport.messages import BATCH, EMPTY, ERROR
from torchdata_ext.loader.transport.pickling import EncodedBatch
from torchdata_ext.loader.tuning.tuner import Tuner
from torchdata_ext.system.exiting import close_at_exit

log = logging.getLogger("torchdata_ext.loader")

_BATCHES_TO_JUDGE = 16  # Before we decide whether they are cheap.


def _meter_for(config: Config) -> Meter:
    reason = why_portable() if config.num_workers else None
    if reason is None:
        return Meter(config.num_workers)
    return Meter(
        config.num_workers,
        "portable",
        f"Workers run on the portable engine, since {reason}.",
    )


def decoded(task: Task) -> Any:
    assert task.result is not None
    value = task.result.value
    return value.decode() if type(value) is EncodedBatch else value


def _start_transfer(transfer: Transfer | Pinning, task: Task) -> Future[Any]:
    return transfer.start(lambda: decoded(task))


@dataclass(eq=False)
class _Running:
    """What must be stopped when an iterator goes, or else when Python exits."""

    engine: Engine
    current: Epoch
    transfer: Transfer | Pinning | None = None
    started: dict[int, Future[Any]] = field(default_factory=dict)
    """The transfers that have begun ahead of their batches' delivery, by batch number."""
    pid: int = field(default_factory=os.getpid)

    def end_transfer(self) -> None:
        transfer, self.transfer, self.started = self.transfer, None, {}
        if transfer is not None and os.getpid() == self.pid:
            transfer.close()

    def close(self) -> None:
        self.end_transfer()
        self.engine.close()
        self.current.feed.close()


class LoaderIterator(Carrier):
    """What `iter(loader)` returns.

    It holds its loader only weakly, so that dropping either one stops the workers.

    `_reset`, `_shutdown_workers`, `_workers` and `_num_yielded` have torch's names because others
    use them.
    """

    def __init__(self, loader: data.DataLoader[Any], config: Config) -> None:
        if not config.num_workers and config.timeout:
            raise AssertionError("A DataLoader without workers requires timeout == 0")
        is_tuned = config.auto and config.prefetch_factor is None
        if config.num_workers and not config.prefetch_factor and not is_tuned:
            raise AssertionError(
                "prefetch_factor must be greater than 0 for a DataLoader with workers",
            )
        self._loader = weakref.ref(loader)
        self._start(loader, config)

    def _start(self, loader: data.DataLoader[Any], config: Config) -> None:
        history, meter = history_of(loader), _meter_for(config)
        began = time.perf_counter()
        planned = history.checkpointer.plan(config, None)
        self._persistent = config.persistent_workers
        self._sized = torch_private.index_sampler(loader)
        self._dataset = config.dataset
        self._make_engine(config, history, planned)
        self._running, self._borrowed = _Running(self._engine, planned), False
        close_at_exit(self._running)
        kind = "_MultiProcessing" if config.num_workers else "_SingleProcess"
        self._profile_name = f"enumerate(DataLoader)#{kind}DataLoaderIter.__next__"
        try:
            self._begin(loader, config, planned, meter)
            # After the fork, since looking for an accelerator can spoil it for the children.
            self._running.transfer = plan_transfer(
                config.device,
                loader.pin_memory,
                loader.pin_memory_device,
            )
        except BaseException:
            self._engine.close(0)
            raise
        meter.add_wait(began)

    def _make_engine(self, config: Config, history: History, planned: Epoch) -> None:
        config = replace(config, base_seed=planned.base_seed)
        self._tuner: Tuner | None = None
        if config.auto:
            self._tuner = history.tuner = Tuner(config, history.failures, history.tuner)
            self._engine: Engine = self._tuner.engine
        else:
            self._engine = Engine(config, history.failures, history.checkpointer.loads)
        self._workers, self._engine.said = self._engine.processes, history.said

    def _begin(
        self,
        loader: data.DataLoader[Any],
        config: Config,
        planned: Epoch,
        meter: Meter,
    ) -> None:
        self._running.current, planned.engine = planned, self._engine
        self._meter = history_of(loader).meter = meter
        self._num_yielded, self._untouched, self._is_read_ahead = 0, True, False
        self._reported_length = torch_private.reported_length(loader)
        self._fatal: BaseException | None = None
        meter.depth = config.depth
        # The depth decides how soon a change in the loop reaches the batches, so with torch's
        # seeding it is torch's. Where any free worker takes the next batch, it varies with timing.
        is_free = config.fixed_depth is None and config.any_worker and config.in_order
        may_deepen = is_free and not runs_users_code(planned.feed.samplers.chain)
        self._judge_at = -1
        if may_deepen and config.num_workers and not config.auto:
            self._judge_at = _BATCHES_TO_JUDGE
        if self._tuner:
            self._tuner.begin_epoch(meter, config.fixed_depth)
        self._engine.begin(
            config,
            planned.feed,
            planned.start,
            planned.position,
            in_step=planned.ranks > 1,
        )
        self._epoch_watch = EpochWatch(self._engine.config, planned.start)

    def _deepen_if_cheap(self) -> None:
        """Read further ahead for the rest of the epoch, if the batches have turned out cheap."""
        recent = list(self._meter.timeline)[-_BATCHES_TO_JUDGE:]
        seconds = statistics.median(ended - began for _, began, ended, _, _ in recent)
        if not is_cheap(seconds, self._meter.totals().nbytes / self._num_yielded):
            self._judge_at *= 4  # A cold cache may have slowed the first ones.
            return
        self._meter.depth = CHEAP_DEPTH
        self._engine.resize(self._engine.workers, CHEAP_DEPTH)
        self._engine.settle()

    def _follow_set_epoch(self) -> None:
        """Start again if the epoch has changed.

        Lightning calls `iter()` first, and `set_epoch` after it.
        """
        loader = self._loader()
        current = self._running.current
        self._untouched = False
        if loader is None or self._engine.closed:
            return
        history, feed = history_of(loader), current.feed
        if history.checkpointer.current is not current:
            return
        epochs = history.epochs
        told = epochs.told(feed.samplers.chain)
        is_planned = epochs.is_fixed or feed.planned_epoch in (None, told)
        is_ours = told == current.start.epoch and is_planned
        is_resumed = told in feed.resumed_epochs and not epochs.is_fixed
        if told is None or is_ours or is_resumed or not history.follows_set_epoch:
            epochs.begun(current.start.epoch, feed.samplers.chain)
            return
        borrowed = self._running.transfer if self._borrowed else None
        if borrowed:
            self._running.transfer = None
        self._engine.close(0)
        self._running.close()
        self._start(loader, config_of(loader))
        self._untouched = False
        if isinstance(borrowed, Transfer):
            self.deliver_through(borrowed)

    def _reset(self, loader: data.DataLoader[Any], first_iter: bool = False) -> None:
        """Begin the next epoch on the same workers."""
        config = config_of(loader)
        meter = _meter_for(config)
        began = time.perf_counter()
        try:
            self.give_back()
            self._running.started.clear()
            self._engine.drain()
            planned = history_of(loader).checkpointer.plan(config, self._running.current)
            planned.position = self._engine.position().between_epochs()
            if self._epoch_watch.copies_are_stale(planned.start):
                self._restart_workers(config, history_of(loader), planned)
            self._begin(loader, config, planned, meter)
        except BaseException:
            self._engine.close(0)
            raise
        meter.add_wait(began)

    def _restart_workers(self, config: Config, history: History, planned: Epoch) -> None:
        """Give the epoch workers with new copies of the dataset.

        Their streams and states go on, as torch's would.
        """
        self._engine.close()
        self._make_engine(config, history, planned)
        self._running.engine = self._engine
        planned.position = WorkerPositions(
            self._epoch_watch.for_new_copies(planned.position.cursors),
        )

    def deliver_through(self, transfer: Transfer) -> bool:
        """Use a `DevicePrefetcher`'s transfer until the epoch ends.

        Return False if we transfer already.
        """
        if self._running.transfer or self._num_yielded:
            return False
        self._running.transfer, self._borrowed = transfer, True
        allocate = transfer.pinned_allocator()
        if allocate:
            self._engine.allocate_with(allocate)
        return True

    def give_back(self, transfer: Transfer | None = None) -> None:
        """Stop using that transfer, if we still have it, or else any that we borrowed."""
        if self._borrowed and transfer in (None, self._running.transfer):
            self._borrowed = False
            self._running.end_transfer()

    def can_go_on(self, loader: data.DataLoader[Any]) -> bool:
        """Whether its workers can serve the loader's next epoch."""
        return not self._engine.closed and config_of(loader).auto == (self._tuner is not None)

    def invalidate(self, reason: str) -> None:
        """Stop the workers.

        If the epoch isn't over, going on with it raises, so that it doesn't look finished.
        """
        if not self._running.current.finished:
            self._fatal = self._fatal or RuntimeError(f"{reason} Start a new one.")
        self._running.close()

    def _shutdown_workers(self) -> None:
        self._running.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A `weakref.finalize` would hold the dataset, and so for ever a loader that it refers to.
        # At exit we are closed already, and the modules that closing needs may have been emptied.
        if not is_finalizing() and "_running" in vars(self):
            self._running.close()

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return len(self._sized)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError(
            "A DataLoader's iterator can't be pickled. Save loader.state_dict().",
        )

    def __next__(self) -> Any:
        try:
            if torch_private.profiler_enabled():
                with torch.autograd.profiler.record_function(self._profile_name):
                    return self._next()
            return self._next()
        except KeyboardInterrupt as error:
            self._abandon(error)  # It may have cost a batch that was taken and not yet returned.
            raise

    def _abandon(self, error: BaseException) -> None:
        """Stop the workers now.

        A traceback keeps us alive in a notebook, so we can't leave them to the collector.
        """
        if self._fatal is None:
            self._fatal = RuntimeError(
                f"This iterator was stopped by {type(error).__name__}. Start a new one.",
            )
            self._engine.close(0)

    def _next(self) -> Any:
        if self._untouched:
            self._follow_set_epoch()
            self._is_read_ahead = callers.is_lightning_prefetching()
        if self._is_read_ahead:
            self._note_position()
        began = time.perf_counter()
        task = self._next_task(began)
        result = task.result
        assert result is not None
        if result.status is ERROR:
            self._meter.add_wait(began)
            try:
                raise result.value
            finally:
                result.value = None  # A cycle through this frame would keep the workers alive.
        batch = self._transferred(task) if self._running.transfer else decoded(task)
        self._meter.add_batch(result, task.worker, began)
        self._num_yielded += 1
        if self._num_yielded == self._judge_at:
            self._deepen_if_cheap()
        if log.isEnabledFor(logging.DEBUG):
            log.debug(
                "batch %d: %d samples, %d bytes, loaded in %.2f ms, waited for %.2f ms",
                task.number,
                result.samples,
                result.nbytes,
                result.seconds * 1e3,
                (time.perf_counter() - began) * 1e3,
            )
        if self._reported_length is not None and self._num_yielded > self._reported_length:
            warn(
                f"Length of IterableDataset {self._dataset} was reported to be "
                f"{self._reported_length}(when accessing len(dataloader)), but "
                f"{self._num_yielded} samples have been fetched. For multiprocessing data-loading, "
                "this usually means that each worker yields the whole dataset.",
            )
        return batch

    def _note_position(self) -> None:
        """Keep the state from before this batch, on which the caller has yet to train."""
        loader = self._loader()
        if loader is not None:
            self._running.current.noted = history_of(loader).checkpointer.note(config_of(loader))

    def _next_task(self, now: float) -> Task:
        engine = self._engine
        if self._fatal is not None:
            # Carrying on must not look like the end of the epoch.
            raise self._fatal.__class__(*self._fatal.__reduce__()[1])
        try:
            if self._tuner and not engine.closed:
                self._tuner.before_batch(now)
            if self._running.transfer:
                engine.poll(0)  # So that finished batches can start for the device early.
            task = engine.next_task()
            while task is not None and task.result is not None and task.result.status is EMPTY:
                task = engine.next_task()
            if task is None and not engine.closed:
                engine.refuse_empty_epoch()
        except WorkerCrashError as error:
            if engine.closed:
                self._fatal = WorkerCrashError(*error.__reduce__()[1])
            raise
        except BaseException as error:
            self._abandon(error)
            raise
        if task is None:
            if not engine.closed:
                self._running.current.finished = True
                self.give_back()
                if not self._persistent:
                    self._running.close()
                if self._tuner:
                    self._tuner.end_epoch(now)
            raise StopIteration
        return task

    def _transferred(self, task: Task) -> Any:
        transfer, started = self._running.transfer, self._running.started
        assert transfer is not None
        mine = started.pop(task.number, None) or _start_transfer(transfer, task)
        for ahead in itertools.islice(self._engine.upcoming(), transfer.depth):
            if ahead.number not in started and ahead.result and ahead.result.status is BATCH:
                started[ahead.number] = _start_transfer(transfer, ahead)
        return transfer.finish(mine)
