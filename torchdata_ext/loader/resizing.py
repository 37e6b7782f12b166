"""An engine whose number of workers changes during an epoch.

Its batches depend only on their numbers, so any worker can load any of them. A new worker gets requests only once it is
ready, and one that is no longer needed first finishes those that it has.
"""

from torchdata_ext.diagnostics.report import FailureReport
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.engine import Engine, WorkerPositions
from torchdata_ext.loader.processes import ProcessPool


class ResizingEngine(Engine):
    """An engine with 1 to `config.num_workers` workers. Call `resize`, and then `settle` until it says so."""

    _processes: ProcessPool

    def __init__(self, config: Config, failures: list[FailureReport]) -> None:
        super().__init__(config, failures)
        self.workers = 0
        """How many take requests now, which is 0 only before the first epoch."""
        self.refusal: str | None = None
        """Why it gave up growing, if starting a worker failed."""
        self._wanted, self._depth = 1, 2

    def resize(self, workers: int, depth: int) -> None:
        self._wanted, self._depth = workers, depth

    def _begin_workers(self, position: WorkerPositions) -> None:
        self._scheduler.add_slots(self.config.num_workers)
        self._snapshots = [None] * self.config.num_workers
        for worker in self._processes.running() or range(self._wanted):
            self._processes.begin(worker, self._start)
        self._use(min(self.workers or self._wanted, self._wanted))

    def _use(self, workers: int) -> None:
        self.workers = workers
        self._scheduler.use(range(workers), self._depth)

    def settle(self) -> bool:
        """Take the next step towards the size that was asked for, and return whether the pool has it."""
        if self._wanted > self.workers:
            self._grow()
        pool, wanted = self._processes, self._wanted
        if all(self._is_ready(worker) for worker in range(self.workers, wanted)):
            self._use(wanted)
        for worker in pool.running():
            if worker >= max(wanted, self.workers) and not self._scheduler.needs(worker):
                pool.dismiss(worker)
        return pool.reap() and len(pool.running()) == self.workers == wanted

    def _is_ready(self, worker: int) -> bool:
        return worker in self._processes.running() and self._processes.process(worker).recoverable is not None

    def _grow(self) -> None:
        pool = self._processes
        try:
            for worker in sorted(set(range(self._wanted)) - set(pool.running())):
                pool.begin(worker, self._start)
            pool.listen()
        except (OSError, RuntimeError) as error:  # A limit on processes or descriptors, or a killed template.
            self.refusal = f"the system refused another worker ({error})"
            self._wanted = self.workers
        self.poll(0)

    def backlog(self) -> int:
        """Return the number of batches that have been requested and not yet delivered."""
        return sum(1 for _ in self.upcoming())

    def pids(self) -> list[int]:
        """Return the ids of the processes that load batches now."""
        return [self._processes.process(worker).pid for worker in range(self.workers)]

    def position(self) -> WorkerPositions:
        return WorkerPositions(
            [None], 0, self._scheduler.skip_counts
        )  # Its workers keep nothing that a resumed run needs.
