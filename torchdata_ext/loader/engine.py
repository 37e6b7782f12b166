"""The driver: it feeds the scheduler events, and carries out its commands on a pool."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.warning import warn
from torchdata_ext.diagnostics.breadcrumb import NUMBER
from torchdata_ext.diagnostics.exceptions import add_note
from torchdata_ext.diagnostics.report import FailureReport, WorkerCrashError
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.order.feed import Feed
from torchdata_ext.loader.pool import InlinePool, Pool
from torchdata_ext.loader.process import WorkerProcess
from torchdata_ext.loader.processes import GRACE, TICK, ProcessPool
from torchdata_ext.loader.reporter import Finding, Reporter, exception_context
from torchdata_ext.loader.scheduler import Assign, Fail, Kill, RecordFailure, Scheduler, SkipCounts, Spawn, Task
from torchdata_ext.loader.transport.messages import BatchRequest, EpochCall, EpochStart, LoadedStates, Snapshot, Status

_START_SECONDS = 60.0  # Replacing a worker for being slow to start would never end.


class WorkerPositions(NamedTuple):
    """Where the workers stand after the batches that have been delivered."""

    snapshots: list[Snapshot | None]
    turn: int = 0
    """The worker whose batch is next."""
    skip_counts: SkipCounts = SkipCounts()

    def between_epochs(self) -> "WorkerPositions":
        return WorkerPositions([snapshot and snapshot.between_epochs() for snapshot in self.snapshots])


class Engine:
    """A pool at work, for one epoch or, with persistent workers, for several."""

    def __init__(self, config: Config, failures: list[FailureReport], loads: LoadedStates | None = None) -> None:
        """`loads` is what has been loaded into this process's own copy of the dataset."""
        self.config, self._failures = config, failures
        self.start_allowance = 0.0 if config.on_error == "raise" else _START_SECONDS
        """Seconds in which a worker that is still starting doesn't time out."""
        self._processes = ProcessPool(config) if config.num_workers else None
        self._inline = not config.num_workers
        self._pool: Pool = self._processes or InlinePool(config, loads)
        self.processes = self._processes.processes if self._processes else []
        self._named_epochs: list[EpochCall] | None = None  # Those after the first, which the pool's copy has missed.
        self._scheduler = Scheduler(config, [])
        self._snapshots: list[Snapshot | None] = []
        self._turn = 0
        self.closed = self._stuck = False
        self._last_skipped: FailureReport | None = None
        self.said: set[str] = set()
        """The kinds of the workers' notices that the user has had."""

    def begin(
        self, config: Config, feed: Feed, start: EpochStart, position: WorkerPositions, *, in_step: bool = False
    ) -> None:
        """Start an epoch from `position`, with `in_step` if other ranks count on its every batch.

        `config` says how the batches are shared out. The workers keep the one that they began with.
        """
        if self._named_epochs is None:
            self._named_epochs = []
        elif start.told:
            self._named_epochs.append(start.told)
        self._start = start._replace(missed_epochs=tuple(self._named_epochs) if self._processes else ())
        self._feed = feed
        # A resumed epoch that began with stand-ins goes on with them.
        stand_ins = in_step or position.skip_counts.substitute is not None
        self._scheduler = Scheduler(
            config, position.snapshots, position.turn, position.skip_counts, stand_ins=stand_ins
        )
        self._snapshots, self._turn = list(position.snapshots), position.turn
        self._reporter = Reporter(self.config, start)
        self._is_plain = config.on_error == "raise" and not self.config.iterable
        self.gather_requests(False)
        self._begin_workers(position)
        self._fill(waiting=False)
        if self._processes:
            self._processes.listen()

    def _begin_workers(self, position: WorkerPositions) -> None:
        for worker, snapshot in enumerate(position.snapshots):
            self._pool.begin(worker, self._start._replace(snapshot=snapshot))

    def read_ahead(self, depth: int) -> None:
        """Keep this many cheap batches ahead for each worker, for the rest of the epoch."""
        self._scheduler.use(self._scheduler.active(), depth)

    def gather_requests(self, wanted: bool) -> None:
        if self._processes:
            self._processes.gathers = wanted

    def allocate_with(self, allocate: Callable[[int], Array]) -> None:
        """Have datasets fill this memory, if they run in this process."""
        if isinstance(self._pool, InlinePool) and not self.closed:
            self._pool.allocate_with(allocate)

    def upcoming(self) -> Iterable[Task]:
        """Return the tasks after those that have been taken, finished or not."""
        return self._scheduler.tasks()

    def next_task(self) -> Task | None:
        """Return the next finished task, or None at the end of the epoch."""
        scheduler = self._scheduler
        quiet_since = time.monotonic()
        warned = False
        if self._processes and quiet_since >= self._processes.next_tick:
            self.poll(0)
        if self._inline and self._is_plain and scheduler.awaits_input() and (task := self._load_here()):
            return task
        while not self.closed:
            task = scheduler.take()
            if task is not None:
                self._taken(task)
                self._fill(waiting=False)
                if task.result and task.result.status is not Status.EXHAUSTED:
                    return task
            elif self._fill(waiting=True):
                continue
            elif scheduler.is_idle():
                break
            elif self.poll(min(TICK, self.config.timeout or TICK)):
                quiet_since, warned = time.monotonic(), False
            else:
                quiet, stall = time.monotonic() - quiet_since, self.config.stall_warning
                if 0 < self.config.timeout <= quiet and self._time_out():
                    quiet_since = time.monotonic()
                elif stall is not None and quiet >= stall and not warned:
                    warned = True
                    self._warn_of_stall(stall)
        return None

    def _load_here(self) -> Task | None:
        """Make the next batch in this process. With no worker to choose and no retry, the scheduler has no say."""
        try:
            number, indices, size = self._feed.pull()
        except Exception as error:
            self._input_ended(error)
            return None
        task = Task(number, indices, size, 0, self._pool.assign(0, BatchRequest(number, indices)))
        self._taken(task)
        return task

    def _input_ended(self, error: Exception) -> None:
        if isinstance(error, StopIteration):
            self._scheduler.end_input()
        else:
            self._scheduler.submit_failure(self._feed.failed(), error)

    def _fill(self, *, waiting: bool) -> bool:
        """Submit what the scheduler wants. Return whether anything changed."""
        scheduler, feed = self._scheduler, self._feed
        changed = self._carry_out()
        if changed and waiting:
            return True  # That may have been what we were waiting for.
        while scheduler.wants(waiting):
            changed = True
            try:
                scheduler.submit(*feed.pull())
            except Exception as error:
                self._input_ended(error)
                break
            self._carry_out()  # Before the next pull, which may change the object that this one gave.
            if self._inline:
                break  # The batch has been made.
        return changed

    def _carry_out(self) -> bool:
        """Carry out the scheduler's commands. Return whether there were any."""
        scheduler, pool, acted = self._scheduler, self._pool, False
        while command := scheduler.next_command():
            acted = True
            if type(command) is Assign:  # Once a batch, and `match` is slow.
                worker, request = command
                if result := pool.assign(worker, request):
                    scheduler.done(worker, request.number, result)
                continue
            match command:
                case Kill(worker, gently):
                    pool.stop(worker, GRACE if gently else 0)
                case Spawn(worker, snapshot):
                    pool.begin(worker, self._start._replace(snapshot=snapshot, replacing=True))
                case RecordFailure(report, action):
                    self._record(replace(report, action=action))
                case Fail(report, reason):
                    if report is None:
                        report = self._record_undelivered()
                    self.close(0)
                    raise WorkerCrashError(replace(report, action="raised"), reason)
        return acted

    def poll(self, timeout: float) -> bool:
        """Handle what the workers have sent. Return whether there was anything."""
        heard = False
        for worker, number, result in self._pool.poll(timeout):
            heard, self._stuck = True, False
            if result is None:
                self._lost(worker, self._reporter.death(*self._situation(worker)))
            else:
                self._scheduler.done(worker, number, result)
            if result is None or result.retiring:  # No other event leads to a command.
                self._carry_out()
        return heard

    def _situation(self, worker: int) -> tuple[WorkerProcess, Task | None, Snapshot | None]:
        """Return a worker's process, the task that it is on, and its snapshot before that task."""
        handle, (queue, before) = self._pool.process(worker), self._scheduler.queue(worker)
        assert handle is not None
        if handle.portable:
            # Windows frees a dead worker's new slabs, so it may be past batches that never reached us.
            number = handle.blackbox.breadcrumb().cells[NUMBER]
            for unsent, task in enumerate(queue):
                if unsent and task.number == number:
                    return handle, task, Snapshot(asked=(max(before.asked, 0) if before else 0) + unsent)
        return handle, queue[0] if queue else None, before

    def _lost(self, worker: int, finding: Finding) -> None:
        recoverable = self._situation(worker)[0].recoverable is not False
        self._scheduler.died(worker, finding.report, finding.site, finding.starting, recoverable)

    def _busy_workers(self) -> list[int]:
        """Return the workers that owe a batch. The one that holds up the loop comes first."""
        waiting = [task.worker for task in self._scheduler.tasks() if task.result is None]
        return [worker for worker in dict.fromkeys(waiting) if worker is not None]

    def _time_out(self) -> bool:
        timeout, worker = self.config.timeout, self._busy_workers()[0]
        handle, task, before = self._situation(worker)
        if handle.recoverable is None and time.monotonic() < handle.started_at + self.start_allowance:
            return True
        finding = self._reporter.hang(handle, task, before, timeout)
        if self.config.on_error == "raise":
            self._stuck = True
            raise WorkerCrashError(finding.report, f"DataLoader timed out after {timeout} seconds.")
        self._lost(worker, finding)
        self._carry_out()
        return True

    def _warn_of_stall(self, seconds: float) -> None:
        reports = [self._reporter.hang(*self._situation(worker), seconds).report for worker in self._busy_workers()]
        # Workers stuck at the same line get one line each.
        first_at = {report.stack: report for report in reversed(reports)}
        texts = [str(r) if first_at[r.stack] is r else f"{r._headline} Same stack." for r in reports]
        warn("\n".join(["DataLoader is still waiting.", *texts]), RuntimeWarning)

    def _taken(self, task: Task) -> None:
        original = task.replaces or task
        worker, result = original.worker, original.result
        assert result is not None
        if worker is not None:
            if result.faults:
                self._record_faults(original)
            if task is not original:
                self._record_faults(task)
                warn(
                    f"Every sample of DataLoader's batch {task.number} was left out. Another batch's samples are "
                    "repeated in its place, so that all ranks take the same number of steps.",
                    RuntimeWarning,
                )
            for kind, text in result.notices:
                if kind not in self.said:
                    self.said.add(kind)
                    warn(text, RuntimeWarning)
            self._snapshots[worker] = result.snapshot
            self._turn = (worker + 1) % len(self._snapshots)
        self._feed.delivered(task.number)

    def _record_faults(self, task: Task) -> None:
        assert task.worker is not None and task.result is not None
        result, handle = task.result, self._pool.process(task.worker)
        for fault in result.faults:
            report = self._reporter.fault(fault, task, handle, self._snapshots[task.worker])
            if fault.action != "raised":
                self._record(report)
                continue
            result.report, context = report, exception_context(report, fault)
            if handle is None:
                add_note(result.value, context)
            else:
                message = f"Caught {fault.type_name} in DataLoader worker process {task.worker}. {context}\n"
                result.value = result.value.decode().unpack(f"{message}Original {fault.stack}", handle.codec.loads)
        result.faults = [fault for fault in result.faults if fault.action == "skipped"]

    def _record_undelivered(self) -> FailureReport:
        """Record the skips of the batch that passed the budget, which was never taken, and return the last."""
        task = self._scheduler.head()
        if task is not None and task.result is not None:
            self._record_faults(task)
        assert self._last_skipped is not None
        return self._last_skipped

    def _record(self, report: FailureReport) -> None:
        self._failures.append(report)
        if report.action == "skipped":
            self._last_skipped = report
        verb = "The sample is left out" if report.action == "skipped" else "The work is done again"
        text = f"{report._headline} {report.cause} {verb}; loader.failures has the report."
        warn(text, RuntimeWarning)

    def refuse_empty_epoch(self) -> None:
        """At an epoch's end, raise if every sample was skipped, which the budget allows in a small dataset."""
        seen, skipped, _ = self._scheduler.skip_counts
        if 0 < seen == skipped and self._last_skipped is not None:
            self.close(0)
            raise WorkerCrashError(replace(self._last_skipped, action="raised"), "Every sample of the epoch failed.")

    def drain(self) -> None:
        """Let the workers finish what they were given, as torch's do: it moves their random streams."""
        self._scheduler.wind_down()
        self._feed = Feed(())  # The epoch's own must go on saying what was delivered.
        while self.next_task() is not None:
            pass

    def position(self) -> WorkerPositions:
        snapshots = list(self._snapshots)
        if not self.closed:
            snapshots = [self._pool.snapshot(worker) or known for worker, known in enumerate(snapshots)]
        return WorkerPositions(snapshots, self._turn, self._scheduler.skip_counts)

    def close(self, grace: float = GRACE) -> None:
        if not self.closed:
            # The dataset may be iterated again before its state is asked for.
            self._snapshots, self.closed = self.position().snapshots, True
            self.processes = []  # Each holds two descriptors, and we may be kept for a checkpoint.
            self._scheduler.abandon()
            self._pool.close(0 if self._stuck else grace)
