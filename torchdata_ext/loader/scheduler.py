"""Who loads which batch, and what follows a failure: a state machine without I/O.

Events are method calls. Decisions gather in `commands`, and the engine carries them out in order.
"""

import sys
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchdata_ext.compose.batch_dataset import NO_SAMPLE
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.cursors import Cursor
from torchdata_ext.loader.transport.messages import (
    BATCH,
    EMPTY,
    ERROR,
    EXHAUSTED,
    BatchRequest,
    BatchResult,
)

ATTEMPTS = 3
"""Deaths at one place before we call the failure repeatable. Two can be chance."""

_STRETCH = 4  # How far the window may grow while the loop waits behind a slow batch.

NO_WORKER = -1
"""The worker of a task that only carries the sampler's error."""


@dataclass(slots=True)
class Task(BatchRequest):
    """One batch, from its submission until it is taken. As a command, it goes to its worker."""

    size: int = 1
    worker: int = NO_WORKER
    result: BatchResult | None = None
    strikes: Counter[int] | None = None  # The deaths at each position.
    replaces: "Task | None" = None  # The wholly bad batch that this one stands in for.

    def left_out(self) -> list[int]:
        """Return the positions of the samples that were skipped, for a death or an exception."""
        positions = list(self.skipped)
        if self.result is not None:
            positions += [one.position for one in self.result.faults if one.action == "skipped"]
        return positions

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
    """The command to start a worker from a cursor."""

    worker: int
    cursor: Cursor | None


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


Command = Task | Spawn | Kill | RecordFailure | Fail


@dataclass
class _Slot:
    """What we know of one worker, whichever process is that worker now."""

    worker: int
    cursor: Cursor | None  # After the last batch received, which may be ahead of delivery.
    queue: deque[Task] = field(default_factory=deque)
    exhausted: bool = False
    failed_starts: int = 0


class Scheduler:
    """The state of one epoch's work.

    Each submitted batch is taken exactly once, unless a `Fail` ends it all.
    """

    def __init__(
        self,
        config: Config,
        cursors: list[Cursor | None],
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
        self.commands: deque[Command] = deque()
        self._tasks: dict[int, Task] = {}  # Submitted and not yet taken, by rising number.
        self._slots = [_Slot(*pair) for pair in enumerate(cursors)]
        self._active = list(self._slots)  # Those that get new batches.
        self._input_open, self._unanswered = True, 0
        self._window = config.depth * len(cursors)
        self._turn = turn
        self._arrived: deque[Task] = deque()
        self.skip_counts, self._restarts = skip_counts or SkipCounts(), 0

    def use(self, workers: int, depth: int) -> None:
        """Give new batches to the first `workers`, `depth` ahead for each. Others finish theirs."""
        self._active = self._slots[:workers]
        self._window, self._turn = depth * workers, self._turn % workers

    def needs(self, worker: int) -> bool:
        """Whether a batch that hasn't been taken is that worker's.

        It may yet have to load a stand-in.
        """
        return any(task.worker == worker for task in self._tasks.values())

    def tasks(self) -> Iterable[Task]:
        """Return the tasks that have not been taken, by rising number."""
        return self._tasks.values()

    def queue(self, worker: int) -> tuple[Sequence[Task], Cursor | None]:
        """Return a worker's unanswered tasks, and its cursor before the first of them."""
        return self._slots[worker].queue, self._slots[worker].cursor

    def is_idle(self) -> bool:
        return not self._tasks and not self.commands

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
        slots = self._active
        slot = slots[0] if len(slots) == 1 else self._choose()
        self._assign(Task(number, indices, size=size, worker=slot.worker))

    def submit_failure(self, number: int, error: Exception) -> None:
        """Note that the sampler raised. That surfaces after the batches before it."""
        task = self._tasks[number] = Task(number, None, size=0, result=BatchResult(ERROR, error))
        if not self._in_order:
            self._arrived.append(task)

    def _choose(self) -> _Slot:
        slots, place = self._active, self._turn
        while slots[place].exhausted:
            place = (place + 1) % len(slots)
        if not self._takes_turns and slots[place].queue:
            for other, slot in enumerate(slots):
                if len(slot.queue) < len(slots[place].queue) and not slot.exhausted:
                    place = other
        self._turn = (place + 1) % len(slots)
        return slots[place]

    def _assign(self, task: Task) -> None:
        self._tasks[task.number] = task
        self._unanswered += 1
        self._slots[task.worker].queue.append(task)
        self.commands.append(task)

    def done(self, worker: int, number: int, result: BatchResult) -> None:
        slot = self._slots[worker]
        if not slot.queue or slot.queue[0].number != number:
            raise AssertionError(f"Worker {worker} answered batch {number} out of turn.")
        task = slot.queue.popleft()
        self._unanswered -= 1
        task.result = result
        slot.cursor = result.cursor
        slot.failed_starts = 0
        if task.replaces is None and not self._in_order:
            self._arrived.append(task)
        if result.status is EXHAUSTED:
            slot.exhausted = True
            self._input_open = self._input_open and not all(slot.exhausted for slot in self._slots)
        if result.retiring:
            self._replace(worker, gently=True)

    def died(
        self,
        worker: int,
        report: Any,
        site: CrashSite | None,
        starting: bool,
        recoverable: bool,
    ) -> None:
        """A worker died or timed out. `site` is None unless it was on one of its queued batches."""
        slot, config = self._slots[worker], self._config
        if config.on_error == "raise":
            return self._fail(report, None)
        if not recoverable:
            return self._fail(
                report,
                "An iterable dataset can be recovered only if it has a state_dict.",
            )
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
            task.careful = NO_SAMPLE in strikes
            if strikes[position] == ATTEMPTS:
                if config.on_error != "skip" or position == NO_SAMPLE:
                    return self._fail(report, f"This failed {ATTEMPTS} times at the same place.")
                task.skipped += (position,)
                action = "skipped"
                self._restarts -= ATTEMPTS  # These count against the budget for skips.
        if self._restarts > config.max_restarts:
            return self._fail(
                report,
                f"Workers failed over max_restarts={config.max_restarts} times this epoch.",
            )
        self.commands.append(RecordFailure(report, action))
        self._replace(worker, gently=False)

    def _replace(self, worker: int, *, gently: bool) -> None:
        slot = self._slots[worker]
        self.commands += [Kill(worker, gently), Spawn(worker, slot.cursor)]
        self.commands += slot.queue

    def _fail(self, report: Any, reason: str | None) -> None:
        self._input_open = False
        self.commands.append(Fail(report, reason))

    def wind_down(self) -> None:
        """Take no more input. What is under way is thrown away, and needs no stand-ins."""
        self._input_open = False
        self._stand_ins, self._max_skipped = False, sys.maxsize

    def abandon(self) -> None:
        self._input_open = False
        for container in (self._tasks, self.commands, self._arrived, self._slots, self._active):
            container.clear()

    def head(self) -> Task | None:
        """Return the task whose turn it is to be delivered, finished or not."""
        if self._in_order:
            for task in self._tasks.values():
                return task
        elif self._arrived:
            return self._tasks[self._arrived[0].number]
        return None

    def take(self) -> Task | None:
        """Return the next batch to deliver, if it is there."""
        task = self.head() if self._tasks else None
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
        empty = task.result.status is EMPTY
        seen = self.skip_counts.seen + (0 if task.replaces else task.size)
        skipped = self.skip_counts.skipped + len(task.left_out())
        if not self._within_budget(seen, skipped):
            return False
        if empty and self._stand_ins and not self._find_stand_in(task):
            return False
        can_substitute = self._stand_ins and task.result.status is BATCH
        self.skip_counts = SkipCounts(
            seen,
            skipped,
            task.as_substitute() if can_substitute else self.skip_counts.substitute,
        )
        return not (empty and self._stand_ins)

    def _within_budget(self, seen: int, skipped: int) -> bool:
        budget = self._max_skipped
        if budget is None:
            budget = max(10, seen // 100)
        if skipped > budget:
            self._fail(
                None,
                f"{skipped} of {seen} samples failed this epoch, over max_skipped={budget}.",
            )
        return skipped <= budget

    def _find_stand_in(self, task: Task) -> bool:
        """Load the previous batch's good samples again, or failing that the next batch's."""
        substitute = self.skip_counts.substitute
        if substitute is None:
            seen, skipped, _ = self.skip_counts
            for other in self._tasks.values():  # In order, so that timing doesn't decide.
                if other.result is None:
                    return False
                if other.result.status is BATCH:
                    substitute = other.as_substitute()
                    break
                seen, skipped = seen + other.size, skipped + len(other.left_out())
                if not self._within_budget(seen, skipped):
                    return False
        if task.replaces is not None or (substitute is None and not self._input_open):
            reason = "Every sample of a batch failed, and no other batch could stand in for it."
            self._fail(None, reason)
            return False
        if substitute is None:
            return False
        indices, gone = substitute.indices, set(substitute.left_out)
        if gone:
            indices = [index for position, index in enumerate(indices) if position not in gone]
        size = substitute.size - len(gone)
        self._assign(
            Task(task.number, indices, stand_in=True, size=size, worker=task.worker, replaces=task),
        )
        return True
