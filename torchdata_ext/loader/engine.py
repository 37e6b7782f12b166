"""The engine, which gives the scheduler events and carries out its commands on a pool."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.warning import warn
from torchdata_ext.diagnostics.breadcrumb import NUMBER
from torchdata_ext.diagnostics.exceptions import add_note
from torchdata_ext.diagnostics.report import FailureReport, WorkerCrashError
from torchdata_ext.loader.config import USUAL_DEPTH, Config
from torchdata_ext.loader.cursors import Cursor, StreamCursor, batches_asked
from torchdata_ext.loader.order.feed import Feed
from torchdata_ext.loader.pool import GRACE, TICK, Pool
from torchdata_ext.loader.process import WorkerProcess
from torchdata_ext.loader.reporter import Finding, Reporter, exception_context
from torchdata_ext.loader.scheduler import (
    NO_WORKER,
    Command,
    Fail,
    Kill,
    RecordFailure,
    Scheduler,
    SkipCounts,
    Spawn,
    Task,
)
from torchdata_ext.loader.transport.messages import EXHAUSTED, EpochCall, EpochStart, LoadedStates

_START_SECONDS = 60.0  # Replacing a worker for being slow to start would never end.


class WorkerPositions(NamedTuple):
    """Where the workers stand after the batches that have been delivered."""

    cursors: list[Cursor | None]
    turn: int = 0
    """The worker whose batch is next."""
    skip_counts: SkipCounts = SkipCounts()

    def between_epochs(self) -> "WorkerPositions":
        return WorkerPositions([one and one.between_epochs() for one in self.cursors])


class Engine:
    """A pool at work, for one epoch or, with persistent workers, for several.

    Attributes:
        workers: How many take requests now, which is 0 only before the first epoch.
        refusal: Why it gave up growing, if starting a worker failed.
        start_allowance: Seconds in which a worker that is still starting doesn't time out.
        said: The kinds of the workers' notices that the user has had.
    """

    def __init__(
        self,
        config: Config,
        failures: list[FailureReport],
        loads: LoadedStates | None = None,
    ) -> None:
        """`loads` is what has been loaded into this process's own copy of the dataset."""
        self.config, self._failures = config, failures
        self._pool = Pool(config, loads)
        self.processes = self._pool.processes
        self.workers, self._wanted, self._depth = 0, 1, USUAL_DEPTH
        self.refusal: str | None = None
        self.start_allowance = 0.0 if config.on_error == "raise" else _START_SECONDS
        self.said: set[str] = set()
        self.closed = self._stuck = False
        self._scheduler = Scheduler(config, [])
        self._cursors: list[Cursor | None] = []
        self._turn = 0
        self._last_skipped: FailureReport | None = None
        # The user's calls since the first epoch, which the pool's copy of the dataset has missed.
        self._missed_epochs: tuple[EpochCall, ...] = ()

    def begin(
        self,
        config: Config,
        feed: Feed,
        start: EpochStart,
        position: WorkerPositions,
        *,
        in_step: bool = False,
    ) -> None:
        """Start an epoch from `position`, with `in_step` if other ranks count on its every batch.

        `config` says how the batches are shared out. The workers keep the one that they began with.
        """
        if self.workers and start.told:
            self._missed_epochs += (start.told,)
        self._start = start._replace(missed_epochs=self._missed_epochs)
        self._feed = feed
        self._reporter = Reporter(self.config, start)
        self._cursors, self._turn = list(position.cursors), position.turn
        if self.config.auto:
            self._cursors = [None] * self.config.num_workers
        else:
            self.resize(len(self._cursors), config.depth)
        # A resumed epoch that began with stand-ins goes on with them.
        stand_ins = in_step or position.skip_counts.substitute is not None
        self._scheduler = Scheduler(
            config,
            self._cursors,
            position.turn,
            position.skip_counts,
            stand_ins=stand_ins,
        )
        for worker in sorted(self._pool.workers) or range(self._wanted):
            self._pool.begin(worker, self._start._replace(cursor=self._cursors[worker]))
        # Workers that are wanted beyond those of the last epoch wait for `settle`.
        self._use(min(self.workers or self._wanted, self._wanted))
        self._fill(waiting=False)
        self._pool.listen()

    def next_task(self) -> Task | None:
        """Return the next finished task, or None at the end of the epoch."""
        scheduler = self._scheduler
        quiet_since = time.monotonic()
        warned = False
        if quiet_since >= self._pool.next_tick:
            self.poll(0)
        while not self.closed:
            task = scheduler.take()
            if task is not None:
                self._taken(task)
                if self._depth:
                    self._fill(waiting=False)
                if task.result is not None and task.result.status is not EXHAUSTED:
                    return task
            elif self._fill(waiting=True):
                continue
            elif scheduler.is_idle():
                break
            elif self.poll(min(TICK, self.config.timeout or TICK)):
                quiet_since, warned = time.monotonic(), False
            else:
                quiet = time.monotonic() - quiet_since
                stall = self.config.stall_warning
                if 0 < self.config.timeout <= quiet:
                    self._time_out()
                    quiet_since = time.monotonic()
                elif stall is not None and quiet >= stall and not warned:
                    warned = True
                    self._warn_of_stall(stall)
        return None

    def _fill(self, *, waiting: bool) -> bool:
        """Submit what the scheduler wants. Return whether anything changed."""
        scheduler, changed = self._scheduler, False
        if scheduler.commands:
            self._carry_out()
            if waiting:
                return True  # That may have been what we were waiting for.
            changed = True
        while scheduler.wants(waiting):
            try:
                scheduler.submit(*self._feed.pull())
            except StopIteration:
                scheduler.end_input()
                return True
            except Exception as error:
                scheduler.submit_failure(self._feed.failed(), error)
                return True
            self._carry_out()  # Before the next pull, which may change the object that this gave.
            if self._pool.inline is not None:
                return True  # The batch has been made.
            changed = True
        return changed

    def _carry_out(self) -> None:
        scheduler = self._scheduler
        while scheduler.commands:
            command = scheduler.commands.popleft()
            if type(command) is Task:
                result = self._pool.assign(command.worker, command)
                if result is not None:
                    scheduler.done(command.worker, command.number, result)
            else:
                self._recover(command)

    def _recover(self, command: Command) -> None:
        match command:
            case Kill(worker, gently):
                self._pool.stop(worker, GRACE if gently else 0)
            case Spawn(worker, cursor):
                self._pool.begin(worker, self._start._replace(cursor=cursor, replacing=True))
            case RecordFailure(report, action):
                self._record(replace(report, action=action))
            case Fail(report, reason):
                if report is None:
                    report = self._record_undelivered()
                self.close(0)
                raise WorkerCrashError(replace(report, action="raised"), reason)

    def poll(self, timeout: float) -> bool:
        """Handle what the workers have sent. Return whether there was anything."""
        heard = False
        for worker, number, result in self._pool.poll(timeout):
            heard, self._stuck = True, False
            if result is None:
                self._lost(worker, self._reporter.death(*self._situation(worker)))
                continue
            self._scheduler.done(worker, number, result)
            if result.retiring:  # No other result leads to a command.
                self._carry_out()
        return heard

    def _taken(self, task: Task) -> None:
        """Note that a task is being delivered, and tell the user what went wrong in it."""
        original = task.replaces or task
        worker, result = original.worker, original.result
        assert result is not None
        if worker != NO_WORKER:
            if result.faults:
                self._record_faults(original)
            if task is not original:
                self._record_faults(task)
                warn(
                    f"Every sample of DataLoader's batch {task.number} was left out. Another "
                    "batch's samples are repeated in its place, so that all ranks take the same "
                    "number of steps.",
                    RuntimeWarning,
                )
            for kind, text in result.notices:
                if kind not in self.said:
                    self.said.add(kind)
                    warn(text, RuntimeWarning)
            self._cursors[worker] = result.cursor
            self._turn = (worker + 1) % len(self._cursors)
        self._feed.delivered(task.number)

    def upcoming(self) -> Iterable[Task]:
        """Return the tasks after those that have been taken, finished or not."""
        return self._scheduler.tasks()

    def allocate_with(self, allocate: Callable[[int], Array]) -> None:
        """Have datasets fill this memory, if they run in this process."""
        if self._pool.inline is not None:
            self._pool.inline.allocate_with(allocate)

    def position(self) -> WorkerPositions:
        skip_counts = self._scheduler.skip_counts
        if self.config.auto:  # Its workers keep nothing that a resumed run needs.
            return WorkerPositions([None], 0, skip_counts)
        if self._pool.inline is not None and self._cursors:  # Its results carry no cursors.
            return WorkerPositions([self._pool.inline.cursor()], self._turn, skip_counts)
        return WorkerPositions(list(self._cursors), self._turn, skip_counts)

    def drain(self) -> None:
        """Let the workers finish what they were given, as torch's do: it moves their streams."""
        self._scheduler.wind_down()
        self._feed = Feed(())  # The epoch's own must go on saying what was delivered.
        while self.next_task() is not None:
            pass

    def close(self, grace: float = GRACE) -> None:
        if not self.closed:
            # The dataset may be iterated again before its state is asked for.
            self._cursors, self.closed = self.position().cursors, True
            self.processes = []  # Each holds two descriptors, and we may be kept for a checkpoint.
            self._scheduler.abandon()
            self._pool.close(0 if self._stuck else grace)

    # Resizing. The number of workers changes only where any of them can load any batch.

    def resize(self, workers: int, depth: int) -> None:
        """Ask for so many workers, each `depth` batches ahead. Then `settle` until it says so."""
        self._wanted, self._depth = workers, depth

    def settle(self) -> bool:
        """Take the next step towards the size that was asked for, and tell whether it is reached.

        A new worker gets requests only once it is ready, and a spare one first finishes its own.
        """
        if self._wanted > self.workers:
            self._grow()
        pool, wanted = self._pool, self._wanted
        if all(self._is_ready(worker) for worker in range(self.workers, wanted)):
            self._use(wanted)
        for worker in list(pool.workers):
            if worker >= max(wanted, self.workers) and not self._scheduler.needs(worker):
                pool.dismiss(worker)
        return pool.reap() and len(pool.workers) == self.workers == wanted

    def _use(self, workers: int) -> None:
        self.workers = workers
        self._scheduler.use(workers, self._depth)

    def _is_ready(self, worker: int) -> bool:
        handle = self._pool.workers.get(worker)
        return handle is not None and handle.recoverable is not None

    def _grow(self) -> None:
        try:
            for worker in range(self._wanted):
                if worker not in self._pool.workers:
                    self._pool.begin(worker, self._start)
            self._pool.listen()
        except (OSError, RuntimeError) as error:  # A limit of the system's, or a killed template.
            self.refusal = f"the system refused another worker ({error})"
            self._wanted = self.workers
        self.poll(0)

    def backlog(self) -> int:
        """Return the number of batches that have been requested and not yet delivered."""
        return sum(1 for _ in self.upcoming())

    def pids(self) -> list[int]:
        """Return the ids of the processes that load batches now."""
        return [self._pool.workers[worker].pid for worker in range(self.workers)]

    # Failures.

    def _situation(self, worker: int) -> tuple[WorkerProcess, Task | None, Cursor | None]:
        """Return a worker's process, the task that it is on, and its cursor before that task."""
        handle = self._pool.workers[worker]
        queue, before = self._scheduler.queue(worker)
        if handle.portable:
            # Windows frees a dead worker's new slabs, so it may be past batches that we never got.
            number = handle.blackbox.breadcrumb().cells[NUMBER]
            for unsent, task in enumerate(queue):
                if unsent and task.number == number:
                    cursor = StreamCursor(asked=batches_asked(before) + unsent)
                    return handle, task, cursor if self.config.iterable else None
        return handle, queue[0] if queue else None, before

    def _lost(self, worker: int, finding: Finding) -> None:
        """Tell the scheduler of a dead or hung worker, and do as it says."""
        recoverable = self._pool.workers[worker].recoverable is not False
        self._scheduler.died(worker, finding.report, finding.site, finding.starting, recoverable)
        self._carry_out()

    def _busy_workers(self) -> list[int]:
        """Return the workers that owe a batch. The one that holds up the loop comes first."""
        waiting = [task.worker for task in self._scheduler.tasks() if task.result is None]
        return list(dict.fromkeys(waiting))

    def _time_out(self) -> None:
        timeout, worker = self.config.timeout, self._busy_workers()[0]
        handle, task, before = self._situation(worker)
        is_starting = handle.recoverable is None
        if is_starting and time.monotonic() < handle.started_at + self.start_allowance:
            return
        finding = self._reporter.hang(handle, task, before, timeout)
        if self.config.on_error == "raise":
            self._stuck = True
            raise WorkerCrashError(finding.report, f"DataLoader timed out after {timeout} seconds.")
        self._lost(worker, finding)

    def _warn_of_stall(self, seconds: float) -> None:
        lines, stacks = ["DataLoader is still waiting."], set[str]()
        for worker in self._busy_workers():
            report = self._reporter.hang(*self._situation(worker), seconds).report
            lines.append(
                f"{report._headline} Same stack." if report.stack in stacks else str(report),
            )
            stacks.add(report.stack)
        warn("\n".join(lines), RuntimeWarning)

    def _record_faults(self, task: Task) -> None:
        """Report the exceptions that a task survived, and make ready one that it must raise."""
        assert task.result is not None
        result, handle = task.result, self._pool.workers.get(task.worker)
        for fault in result.faults:
            report = self._reporter.fault(fault, task, handle, self._cursors[task.worker])
            if fault.action != "raised":
                self._record(report)
                continue
            result.report, context = report, exception_context(report, fault)
            if handle is None:
                add_note(result.value, context)
                continue
            message = (
                f"Caught {fault.type_name} in DataLoader worker process {task.worker}. {context}\n"
                f"Original {fault.stack}"
            )
            result.value = result.value.decode().unpack(message, handle.codec.loads)
        result.faults = tuple(one for one in result.faults if one.action == "skipped")

    def _record_undelivered(self) -> FailureReport:
        """Record the skips of the batch that passed the budget, and return the last of them."""
        task = self._scheduler.head()
        if task is not None and task.result is not None:
            self._record_faults(task)
        assert self._last_skipped is not None
        return self._last_skipped

    def _record(self, report: FailureReport) -> None:
        self._failures.append(report)
        consequence = "The work is done again"
        if report.action == "skipped":
            self._last_skipped, consequence = report, "The sample is left out"
        text = f"{report._headline} {report.cause} {consequence}; loader.failures has the report."
        warn(text, RuntimeWarning)

    def refuse_empty_epoch(self) -> None:
        """At an epoch's end, raise if every sample was skipped, as a small one's budget allows."""
        counts = self._scheduler.skip_counts
        if 0 < counts.seen == counts.skipped and self._last_skipped is not None:
            self.close(0)
            report = replace(self._last_skipped, action="raised")
            raise WorkerCrashError(report, "Every sample of the epoch failed.")
