"""An engine whose number of workers changes during an epoch, down to none.

Its batches depend only on their numbers, so any worker, or the training process, can load any of them. A new worker
gets orders only once it is ready, and one that is no longer needed first finishes those that it has.
"""

import multiprocessing
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torchdata_ext.core.memory import Array
from torchdata_ext.diagnostics.report import FailureReport
from torchdata_ext.loader.engine.driver import Engine, Position
from torchdata_ext.loader.engine.handle import WorkerProcess
from torchdata_ext.loader.engine.head_start import HeadStartPool
from torchdata_ext.loader.engine.pool import InlinePool
from torchdata_ext.loader.engine.processes import GRACE
from torchdata_ext.loader.transport.records import Job, Order, Outcome, Snapshot, Start

if TYPE_CHECKING:
    from torchdata_ext.loader.engine.template import Template


class _MixedPool(HeadStartPool):
    """Worker processes, and the training process as one more worker, whose number follows the last of theirs."""

    def __init__(self, job: Job, context: Any) -> None:
        self.template: Template | None = None
        if (context or multiprocessing).get_start_method() == "fork":
            from torchdata_ext.loader.engine import template  # Windows lacks what this imports.

            context = self.template = template.Template(job)
        super().__init__(job, context)
        self.allocate: Callable[[int], Array] | None = None
        self._inline: InlinePool | None = None
        self._leaving: dict[WorkerProcess, float] = {}  # With the time at which each is killed.
        self._first_epoch: int | None = None

    def running(self) -> list[int]:
        return list(self._workers)

    def can_start(self) -> bool:
        return self.template is None or self.template.prepare()

    def begin(self, worker: int, start: Start) -> None:
        self._first_epoch = start.epoch if self._first_epoch is None else self._first_epoch
        if worker == self._job.num_workers:
            self.end_inline()
            self._inline = InlinePool(replace(self._job, num_workers=0))
            return self._inline.begin(0, start._replace(snapshot=None))
        if worker not in self._workers and not self.can_start():
            raise ChildProcessError(
                "The process that starts this loader's workers has been killed. The training process has since "
                "started CUDA or threads, so forking another isn't safe. Iterate the loader again."
            )
        # A copy from an earlier epoch has missed the user's set_epoch, as a persistent worker has.
        missed = Snapshot(over=True) if start.epoch != self._first_epoch else None
        super().begin(worker, start._replace(snapshot=missed))

    def assign(self, worker: int, order: Order) -> Outcome | None:
        if worker != self._job.num_workers:
            return super().assign(worker, order)
        assert self._inline is not None
        if self.allocate:
            self._inline.allocate_with(self.allocate)
        return self._inline.assign(0, order)

    def process(self, worker: int) -> Any:
        return None if worker == self._job.num_workers else super().process(worker)

    def end_inline(self) -> None:
        inline, self._inline = self._inline, None
        if inline is not None:
            inline.close(0)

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

    def close(self, grace: float) -> None:
        self.end_inline()
        self._workers |= {-1 - place: handle for place, handle in enumerate(self._leaving)}
        self._leaving = {}
        try:
            super().close(grace)
        finally:
            if self.template is not None and os.getpid() == self._owner:
                self.template.close()


class ResizingEngine(Engine):
    """An engine with up to `job.num_workers` workers. Call `resize`, and then `settle` until it says so."""

    _pool_kind = _MixedPool
    _processes: _MixedPool

    def __init__(self, job: Job, context: Any, failures: list[FailureReport]) -> None:
        super().__init__(job, context, failures, resizes=True)
        self.workers = 0
        """How many take orders now."""
        self.obstacle: str | None = None
        """Why it has fewer than were asked for, if it can't get them in this epoch."""
        self.refusal: str | None = None
        """Why it gave up growing, if starting a worker failed."""
        self._wanted, self._depth = 1, 2
        self._has_begun = False

    def resize(self, workers: int, depth: int) -> None:
        self._wanted, self._depth = workers, depth

    def keep_able_to_grow(self) -> None:
        """Make sure, before the first epoch, that workers can be forked later whatever the loop starts."""
        if self._processes.template is not None:
            self._processes.template.start()

    def _begin_workers(self, position: Position) -> None:
        pool, self.obstacle = self._processes, None
        self._supervisor.add_slots(self.job.num_workers + 1)
        self._snapshots = [None] * (self.job.num_workers + 1)
        for worker in pool.running() if self._has_begun else range(self._wanted):
            pool.begin(worker, self._start)
        self._use(min(self.workers, self._wanted) if self._has_begun else self._wanted, anew=True)
        self._has_begun = True

    def _use(self, workers: int, *, anew: bool = False) -> None:
        own = self.job.num_workers
        if not workers and (anew or not self._inline):
            self._processes.begin(own, self._start)
        self.workers, self._inline = workers, not workers
        self._supervisor.use(range(workers) or [own], self._depth if workers else 0)

    def settle(self) -> bool:
        """Take the next step towards the size that was asked for, and return whether the pool has it."""
        if self._wanted > self.workers and self.obstacle is None:
            self._grow()
        pool, wanted = self._processes, self._wanted
        if all(worker in pool.running() and self._is_ready(worker) for worker in range(self.workers, wanted)):
            self._use(wanted)
        for worker in pool.running():
            if worker >= max(wanted, self.workers) and not self._supervisor.needs(worker):
                pool.dismiss(worker)
        if self.workers and not self._supervisor.needs(self.job.num_workers):
            pool.end_inline()
        return pool.reap() and len(pool.running()) == self.workers == wanted

    def _is_ready(self, worker: int) -> bool:
        return self._processes.process(worker).recoverable is not None

    def _grow(self) -> None:
        pool = self._processes
        try:
            if missing := sorted(set(range(self._wanted)) - set(pool.running())):
                if not pool.can_start():
                    self.obstacle = "the training process has started CUDA or threads, so it can't safely fork"
                    return
                for worker in missing:
                    pool.begin(worker, self._start)
                pool.listen()
                self._copies.workers_started(anew=not self.keeps_first_copy)
        except (OSError, RuntimeError) as error:  # The system's limits on processes, threads or descriptors.
            self.refusal = f"the system refused another worker ({error})"
            self._wanted = self.workers
        self.poll(0)

    def drift(self) -> str | None:
        """Return a part of the dataset that has changed in the training process since the pool began, if any has."""
        return self._copies.drift()

    @property
    def keeps_first_copy(self) -> bool:
        """Whether a new worker gets the dataset as it was when the pool began."""
        return self._processes.template is not None

    def _before_replacing(self) -> None:
        if not self.keeps_first_copy:
            super()._before_replacing()

    def backlog(self) -> int:
        """Return the number of batches that have been ordered and not yet delivered."""
        return sum(1 for _ in self.upcoming())

    def pids(self) -> list[int]:
        """Return the ids of the processes that load batches now."""
        return [self._processes.process(worker).pid for worker in range(self.workers)] or [os.getpid()]

    def allocate_with(self, allocate: Callable[[int], Array]) -> None:
        self._processes.allocate = allocate

    def position(self) -> Position:
        return Position([None], 0, self._supervisor.tally)  # Its workers keep nothing that a resumed run needs.
