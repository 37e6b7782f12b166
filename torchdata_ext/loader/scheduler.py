"""Who loads which batch, and what follows a failure: a state machine without I/O.

Events are method calls. Decisions come out of `next_command`, and the driver carries them out in order.
"""

import sys
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchdata_ext.compose.batches import NO_SAMPLE
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.transport.messages import BatchRequest, BatchResult, Snapshot, Status

ATTEMPTS = 3
"""Deaths at one place before we call the failure repeatable. Two can be chance."""

_STRETCH = 4  # How far the window may grow while the loop waits behind a slow batch.


@dataclass(slots=True)
class Task:
    """One batch, from its submission until it is taken."""

    number: int
    indices: Any
    size: int
    worker: int | None = None
    result: BatchResult | None = None
    skipped: tuple[int, ...] = ()  # Positions that kill workers.
    strikes: Counter[int] | None = None
    replaces: "Task | None" = None  # The wholly bad batch that this one stands in for.

    def request(self) -> BatchRequest:
        careful = self.strikes is not None and NO_SAMPLE in self.strikes
        return BatchRequest(self.number, self.indices, self.skipped, careful, self.replaces is not None)

    def left_out(self) -> list[int]:
        faults = self.result.faults if self.result else []
        return [*self.skipped, *(fault.position for fault in faults if fault.action == "skipped")]

    def as_substitute(self) -> "SubstituteBatch":
        return SubstituteBatch(self.indices, self.size, tuple(self.left_out()))


class SubstituteBatch(NamedTuple):
    """A batch with good samples, which can be loaded again in place of one that has none."""

    indices: Any
    size: int
    left_out: tuple[int, ...]


class SkipCounts(NamedTuple):
    """What `on_error="skip"` remembers of the batches that have been taken."""

    seen: int = 0
    skipped: int = 0
    substitute: SubstituteBatch | None = None


class CrashSite(NamedTuple):
    """Where a worker was when it died."""

    number: int  # Of a batch.
    position: int  # Of a sample in it, or NO_SAMPLE.


class Spawn(NamedTuple):
    """The command to start a worker from a snapshot."""

    worker: int
    snapshot: Snapshot | None


class Assign(NamedTuple):
    """The command to give a worker a request."""

    worker: int
    request: BatchRequest


class Kill(NamedTuple):
    """The command to end a worker."""

    worker: int
    gently: bool


class RecordFailure(NamedTuple):
    """The command to tell the user of a failure that the epoch survives."""

    report: Any
    action: str


class Fail(NamedTuple):
    """The command to end the epoch with an error."""

    report: Any  # None means the last skipped sample's.
    reason: str | None


Command = Spawn | Assign | Kill | RecordFailure | Fail


@dataclass
class _Slot:
    """What we know of one worker, whichever process is that worker now."""

    worker: int
    snapshot: Snapshot | None  # After the last batch received, which may be ahead of delivery.
    queue: deque[Task] = field(default_factory=deque)
    exhausted: bool = False
    failed_starts: int = 0


class Scheduler:
    """The state of one epoch's work. Each submitted batch is taken exactly once, unless a `Fail` ends it all."""

    def __init__(
        self,
        config: Config,
        snapshots: list[Snapshot | None],
        turn: int = 0,
        skip_counts: SkipCounts | None = None,
        *,
        stand_ins: bool = False,
    ) -> None:
        """With `stand_ins`, good samples are loaded again in place of a wholly bad batch."""
        self._config, self._stand_ins, self._max_skipped = config, stand_ins, config.max_skipped
        self._in_order = config.in_order
        # Workers take turns, as in torch, wherever that shows. Otherwise the least busy is next.
        self._takes_turns = config.in_order and not config.any_worker
        self._is_elastic = config.any_worker and config.num_workers > 0
        self._commands: deque[Command] = deque()
        self._tasks: dict[int, Task] = {}  # Submitted and not yet taken, by rising number.
        self._slots = [_Slot(*pair) for pair in enumerate(snapshots)]
        self._active = list(self._slots)  # Those that get new batches.
        self._input_open, self._unanswered = True, 0
        self._window = config.depth * len(snapshots)
        self._turn = turn
        self._arrived: deque[Task] = deque()
        self._skip_counts, self._restarts = skip_counts or SkipCounts(), 0

    @property
    def skip_counts(self) -> SkipCounts:
        return self._skip_counts

    def add_slots(self, count: int) -> None:
        """Make room for workers with numbers below `count`, which get batches once `use` names them."""
        self._slots += [_Slot(worker, None) for worker in range(len(self._slots), count)]

    def use(self, workers: Iterable[int], depth: int) -> None:
        """Give new batches to these workers, `depth` ahead for each. The others finish what they have."""
        self._active = [self._slots[worker] for worker in workers]
        self._window, self._turn = depth * len(self._active), self._turn % len(self._active)

    def active(self) -> list[int]:
        return [slot.worker for slot in self._active]

    def needs(self, worker: int) -> bool:
        """Whether a batch that hasn't been taken is that worker's. It may yet have to load a stand-in."""
        return any(task.worker == worker for task in self._tasks.values())

    def tasks(self) -> Iterable[Task]:
        """Return the tasks that have not been taken, by rising number."""
        return self._tasks.values()

    def queue(self, worker: int) -> tuple[Sequence[Task], Snapshot | None]:
        """Return a worker's unanswered tasks, and its snapshot before the first of them."""
        return self._slots[worker].queue, self._slots[worker].snapshot

    def next_command(self) -> Command | None:
        return self._commands.popleft() if self._commands else None

    def is_idle(self) -> bool:
        return not self._tasks and not self._commands

    def awaits_input(self) -> bool:
        """Whether all that was submitted has been taken, and more may come."""
        return self._input_open and not self._tasks and not self._commands

    def end_input(self) -> None:
        self._input_open = False

    def wants(self, waiting: bool) -> bool:
        """Whether to submit another batch. `waiting` means that `take` has just come up empty."""
        if not self._input_open:
            return False
        if len(self._tasks) < self._window:
            return True
        if not waiting:
            return False
        if not self._unanswered:
            return True
        if not self._is_elastic or len(self._tasks) >= self._window * _STRETCH:
            return False
        return any(not slot.queue for slot in self._active)

    def submit(self, number: int, indices: Any, size: int) -> None:
        task = self._tasks[number] = Task(number, indices, size)
        self._assign(task, self._choose())

    def submit_failure(self, number: int, error: Exception) -> None:
        """The sampler raised. That surfaces after the batches before it."""
        task = self._tasks[number] = Task(number, None, 0, result=BatchResult(Status.ERROR, error))
        if not self._in_order:
            self._arrived.append(task)

    def _choose(self) -> int:
        slots, count = self._active, len(self._active)
        place = self._turn
        while slots[place].exhausted:
            place = (place + 1) % count
        if not self._takes_turns and (least := len(slots[place].queue)):
            for other, slot in enumerate(slots):
                if len(slot.queue) < least and not slot.exhausted:
                    place, least = other, len(slot.queue)
        self._turn = (place + 1) % count
        return slots[place].worker

    def _assign(self, task: Task, worker: int) -> None:
        task.worker = worker
        self._unanswered += 1
        self._slots[worker].queue.append(task)
        self._commands.append(Assign(worker, task.request()))

    def done(self, worker: int, number: int, result: BatchResult) -> None:
        slot = self._slots[worker]
        if not slot.queue or slot.queue[0].number != number:
            raise AssertionError(f"Worker {worker} answered batch {number} out of turn.")
        task = slot.queue.popleft()
        self._unanswered -= 1
        task.result = result
        slot.snapshot = result.snapshot
        slot.failed_starts = 0
        if task.replaces is None and not self._in_order:
            self._arrived.append(task)
        if result.status is Status.EXHAUSTED:
            slot.exhausted = True
            self._input_open = self._input_open and not all(slot.exhausted for slot in self._slots)
        if result.retiring:
            self._replace(worker, gently=True)

    def died(self, worker: int, report: Any, site: CrashSite | None, starting: bool, recoverable: bool) -> None:
        """A worker died or timed out. `site` is None unless it was on one of its queued batches."""
        slot, config = self._slots[worker], self._config
        if config.on_error == "raise":
            return self._fail(report, None)
        if not recoverable:
            return self._fail(report, "An iterable dataset can be recovered only if it has a state_dict.")
        action = "retried"
        self._restarts += 1
        if starting:
            slot.failed_starts += 1
            if slot.failed_starts == ATTEMPTS:
                return self._fail(report, f"The worker failed to start {ATTEMPTS} times in a row.")
        elif site is not None:
            task, position = self._tasks[site.number], site.position
            task.strikes = strikes = task.strikes or Counter()
            strikes[position] += 1
            if strikes[position] == ATTEMPTS:
                if config.on_error != "skip" or position == NO_SAMPLE:
                    return self._fail(report, f"This failed {ATTEMPTS} times at the same place.")
                task.skipped += (position,)
                action = "skipped"
                self._restarts -= ATTEMPTS  # These count against the budget for skips.
        if self._restarts > config.max_restarts:
            return self._fail(report, f"Workers failed over max_restarts={config.max_restarts} times this epoch.")
        self._commands.append(RecordFailure(report, action))
        self._replace(worker, gently=False)

    def _replace(self, worker: int, *, gently: bool) -> None:
        slot = self._slots[worker]
        self._commands += [Kill(worker, gently), Spawn(worker, slot.snapshot)]
        self._commands += [Assign(worker, task.request()) for task in slot.queue]

    def _fail(self, report: Any, reason: str | None) -> None:
        self._input_open = False
        self._commands.append(Fail(report, reason))

    def wind_down(self) -> None:
        """What is under way will be taken and thrown away, so it needs no stand-ins and no budget."""
        self._input_open = False
        self._stand_ins, self._max_skipped = False, sys.maxsize

    def abandon(self) -> None:
        self._input_open = False
        self._tasks, self._commands, self._arrived, self._slots, self._active = {}, deque(), deque(), [], []

    def head(self) -> Task | None:
        if self._in_order:
            return next(iter(self._tasks.values()), None)
        return self._tasks[self._arrived[0].number] if self._arrived else None

    def take(self) -> Task | None:
        """Return the next batch to deliver, if it is there."""
        task = self.head()
        if task is None or task.result is None:
            return None
        if self._config.on_error == "skip" and not self._settle(task):
            return None
        del self._tasks[task.number]
        if not self._in_order:
            self._arrived.popleft()
        return task

    def _settle(self, task: Task) -> bool:
        """Whether a task that may have lost samples can be delivered as it is."""
        assert task.result is not None
        empty = task.result.status is Status.EMPTY
        seen = self._skip_counts.seen + (0 if task.replaces else task.size)
        skipped = self._skip_counts.skipped + len(task.left_out())
        if not self._within_budget(seen, skipped):
            return False
        if empty and self._stand_ins and not self._find_stand_in(task):
            return False
        can_substitute = self._stand_ins and task.result.status is Status.BATCH
        self._skip_counts = SkipCounts(
            seen, skipped, task.as_substitute() if can_substitute else self._skip_counts.substitute
        )
        return not (empty and self._stand_ins)

    def _within_budget(self, seen: int, skipped: int) -> bool:
        budget = max(10, seen // 100) if self._max_skipped is None else self._max_skipped
        if skipped > budget:
            self._fail(None, f"{skipped} of {seen} samples failed this epoch, over max_skipped={budget}.")
        return skipped <= budget

    def _find_stand_in(self, task: Task) -> bool:
        """Load the previous batch's good samples again, or failing that the next batch's."""
        substitute = self._skip_counts.substitute
        if substitute is None:
            # In number order, so that the choice doesn't depend on timing.
            seen, skipped, _ = self._skip_counts
            for other in self._tasks.values():
                if other.result is None:
                    return False
                if other.result.status is Status.BATCH:
                    substitute = other.as_substitute()
                    break
                seen, skipped = seen + other.size, skipped + len(other.left_out())
                if not self._within_budget(seen, skipped):
                    return False
        if task.replaces is not None or (substitute is None and not self._input_open):
            self._fail(None, "Every sample of a batch failed, and no other batch could stand in for it.")
        elif substitute is not None:
            gone = set(substitute.left_out)
            indices = substitute.indices
            if gone:
                indices = [index for position, index in enumerate(indices) if position not in gone]
            stand_in = self._tasks[task.number] = Task(task.number, indices, substitute.size - len(gone))
            stand_in.replaces = task
            assert task.worker is not None
            self._assign(stand_in, task.worker)
            return True
        return False
