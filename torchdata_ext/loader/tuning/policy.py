"""How many workers to run and how far to read ahead: a pure function of what was measured.

A simple model proposes each move, and the move is then a trial: the next reading keeps it or takes
it back. A move from one setting is tried again only after eight times as long as before, so the
pool comes to rest while the work stays the same, however noisy the readings are.
"""

import bisect
import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torchdata_ext.core.display import counted
from torchdata_ext.loader.config import CHEAP_DEPTH, USUAL_DEPTH, is_cheap

_WAITING = 0.05  # The share of its time that the loop may wait before loading counts as too slow.
_HEADROOM = 1.3  # Workers kept for each that is busy.
# The most by which one move multiplies workers that compute, and those that wait.
_LEAP, _LEAP_IF_WAITING = 4, 16
_FIRST_PAUSE, _PAUSE_GROWTH = 2.0, 8
_SURE = 2  # Readings in a row that it takes to believe in idle workers or in new work.
_UNMEASURED = "it starts small, and has measured nothing yet"


class PoolSize(NamedTuple):
    """The number of workers, and the batches that each is given ahead."""

    workers: int
    depth: int


class TuningLimits(NamedTuple):
    """What the machine and the loader's options allow."""

    counts: Sequence[int]
    """The numbers of workers to choose from, in rising order."""
    cores: float
    fixed_depth: int | None = None
    spare_bytes: float = math.inf
    """The memory that may still be taken, which is negative if some must be given back."""
    worker_bytes: float = 0


class Reading(NamedTuple):
    """What was measured under one setting. All but `seconds` are means for one batch."""

    seconds: float
    period: float
    waited: float
    """The part of the period that the loop spent in the loader."""
    load: float
    cpu_share: float | None = 1.0
    """The share of the load that needs a core, or None if the system doesn't say."""
    batch_bytes: float = 0

    @property
    def step(self) -> float:
        return self.period - self.waited

    @property
    def wait_share(self) -> float:
        return self.waited / self.period

    @property
    def busy_workers(self) -> float:
        return self.load / self.period


class Move(enum.Enum):
    """A kind of change. Its value is what `stats` calls it."""

    MORE = "more workers"
    FEWER = "fewer workers"
    DEEPER = "more read-ahead"
    SHALLOWER = "less read-ahead"


class Trial(NamedTuple):
    """A move that awaits its verdict, with the setting and the reading that came before it."""

    move: Move
    setting: PoolSize
    reading: Reading


class Tried(NamedTuple):
    """How often a move has been tried from one setting, and when it may be tried again."""

    times: int = 0
    until: float = 0.0


class TuningPlan(NamedTuple):
    """The setting to run, the reason for it, and all that the policy remembers."""

    setting: PoolSize
    reason: str = _UNMEASURED
    trial: Trial | None = None
    clock: float = 0.0
    tried: Mapping[tuple[PoolSize, Move], Tried] = {}
    too_many: float = math.inf
    """A number of workers that did little good. The next leap goes only halfway there."""
    usual: Reading | None = None
    """The first reading under this setting, from which we tell that the work has changed."""
    unusual: int = 0
    idle: int = 0
    """Readings in a row in which workers were to spare."""
    crowded: bool = False
    """Whether more workers have just been clearly slower, so that fewer may be faster."""


def first_plan(limits: TuningLimits) -> TuningPlan:
    return TuningPlan(PoolSize(1, limits.fixed_depth or USUAL_DEPTH))


def decide(plan: TuningPlan, reading: Reading, limits: TuningLimits) -> TuningPlan:
    """Return the plan that follows from a reading, which was taken under `plan.setting`."""
    plan = plan._replace(clock=plan.clock + reading.seconds)
    forced = _forced(plan, limits)
    if forced is not None:
        return forced
    trial, enough = plan.trial, None
    if trial is not None:
        if not _succeeded(trial, reading) and trial.setting.workers in limits.counts:
            return _taken_back(plan, trial, reading)
        plan = plan._replace(trial=None, reason=_why_kept(trial, reading))
        if trial.move is Move.MORE and reading.wait_share > _WAITING:
            # Behind a full disk or network, workers look busy while they only wait for one another.
            enough = _HEADROOM * trial.setting.workers * trial.reading.period / reading.period
            too_many = plan.setting.workers if enough < plan.setting.workers else math.inf
            plan = plan._replace(too_many=too_many)
    plan = _with_workload(plan, reading)
    for move, setting, reason in _proposals(plan, reading, limits, enough):
        if plan.clock >= plan.tried.get((plan.setting, move), Tried()).until:
            trial = Trial(move, plan.setting, reading)
            text = f"it is trying {move.value}, since {reason}"
            return TuningPlan(
                setting,
                text,
                trial=trial,
                clock=plan.clock,
                tried=_paused(plan, trial),
                too_many=plan.too_many,
            )
    if plan.reason == _UNMEASURED:
        return plan._replace(reason=_why_unchanged(plan.setting, reading, limits))
    return plan


def within(plan: TuningPlan, limits: TuningLimits) -> TuningPlan:
    """Return the plan, or a new one if the limits no longer allow its setting."""
    return _forced(plan, limits._replace(spare_bytes=math.inf)) or plan


def _forced(plan: TuningPlan, limits: TuningLimits) -> TuningPlan | None:
    """Return the plan that the limits demand, or None if they allow this one."""
    workers, depth = plan.setting
    allowed = PoolSize(_at_most(workers, limits), limits.fixed_depth or depth)
    reason = "the loader's options or the machine's limits have changed"
    if allowed == plan.setting and limits.spare_bytes < 0:
        fewer = _at_most(max(1, workers * 3 // 4), limits)
        allowed = PoolSize(fewer, limits.fixed_depth or USUAL_DEPTH)
        reason = "memory is nearly full"
    if allowed == plan.setting:
        return None
    return TuningPlan(allowed, reason, clock=plan.clock, tried=plan.tried)


def _at_most(workers: float, limits: TuningLimits) -> int:
    return limits.counts[max(bisect.bisect_right(limits.counts, workers) - 1, 0)]


def _at_least(workers: float, limits: TuningLimits) -> int:
    return limits.counts[min(bisect.bisect_left(limits.counts, workers), len(limits.counts) - 1)]


def _succeeded(trial: Trial, now: Reading) -> bool:
    before = trial.reading
    gain = before.period / now.period
    if trial.move in (Move.MORE, Move.DEEPER):
        return gain > 1 + min(0.06, before.wait_share / 2)
    return gain > 0.97 or now.wait_share < _WAITING / 2


def _paused(plan: TuningPlan, trial: Trial) -> dict[tuple[PoolSize, Move], Tried]:
    count = plan.tried.get((trial.setting, trial.move), Tried()).times
    until = plan.clock + _FIRST_PAUSE * _PAUSE_GROWTH**count
    return {**plan.tried, (trial.setting, trial.move): Tried(count + 1, until)}


def _taken_back(plan: TuningPlan, trial: Trial, reading: Reading) -> TuningPlan:
    gain = trial.reading.period / reading.period
    # A clear loss needs no early second look, unless it would leave the loop short of workers.
    tried = _paused(plan, trial) if gain < 0.85 and trial.move is not Move.MORE else plan.tried
    what = trial.move.value
    if trial.move in (Move.MORE, Move.FEWER):
        what = counted(plan.setting.workers, "worker")
    too_many = plan.setting.workers if trial.move is Move.MORE else plan.too_many
    reason = f"{what} ran at {gain:.2f} times this speed"
    crowded = trial.move is Move.MORE and gain < 0.9
    return TuningPlan(
        trial.setting, reason, clock=plan.clock, tried=tried, too_many=too_many, crowded=crowded
    )


def _with_workload(plan: TuningPlan, reading: Reading) -> TuningPlan:
    """Forget what was tried once the work has clearly changed, and count idle readings."""
    usual = plan.usual or reading
    pairs = (
        (usual.load, reading.load),
        (usual.step + usual.period / 10, reading.step + usual.period / 10),
    )
    unusual = plan.unusual + 1 if any(max(pair) > 2 * min(pair) for pair in pairs) else 0
    idle = plan.idle + 1 if _HEADROOM * reading.busy_workers <= 0.8 * plan.setting.workers else 0
    if unusual >= _SURE:
        return plan._replace(
            reason=_UNMEASURED, tried={}, too_many=math.inf, usual=reading, unusual=0, idle=idle
        )
    return plan._replace(usual=usual, unusual=unusual, idle=idle)


def _proposals(
    plan: TuningPlan, reading: Reading, limits: TuningLimits, enough: float | None
) -> Iterator[tuple[Move, PoolSize, str]]:
    """Yield the moves that the reading speaks for, the most promising first."""
    workers, depth = plan.setting
    waiting = reading.wait_share > _WAITING
    waited = f"the loop waited {reading.wait_share:.0%} of the time"
    cheap = is_cheap(reading.load, reading.batch_bytes)

    # A cheap batch's hand-over keeps a worker busier than its load shows.
    are_busy = reading.busy_workers > workers / (4 if cheap else 2)
    if enough is not None and _at_least(enough, limits) <= 0.8 * workers:
        yield Move.FEWER, PoolSize(_at_least(enough, limits), depth), "the last ones added little"
    elif waiting and are_busy:
        more = _more(plan, reading, limits)
        new_depth = limits.fixed_depth or (CHEAP_DEPTH if cheap else depth)
        if more > workers:
            yield Move.MORE, PoolSize(more, new_depth), waited

    fewer = _at_least(0.6 * workers, limits)
    if plan.crowded and fewer < workers:
        yield Move.FEWER, PoolSize(fewer, depth), "more of them were slower"

    depth_is_free = limits.fixed_depth is None
    can_get_ahead = cheap or reading.busy_workers < 0.8 * workers
    has_room = 2 * workers * (CHEAP_DEPTH - depth) * reading.batch_bytes < limits.spare_bytes
    if depth_is_free and waiting and depth < CHEAP_DEPTH and can_get_ahead and has_room:
        yield Move.DEEPER, PoolSize(workers, CHEAP_DEPTH), waited

    needed = _at_least(max(1, _HEADROOM * reading.busy_workers), limits)
    if plan.idle >= _SURE and needed < workers:
        reason = f"the workers were busy {reading.busy_workers / workers:.0%} of the time"
        yield Move.FEWER, PoolSize(needed, depth), reason

    hardly_waits = reading.wait_share < _WAITING / 2
    if depth_is_free and depth > USUAL_DEPTH and not cheap and hardly_waits:
        yield Move.SHALLOWER, PoolSize(workers, USUAL_DEPTH), "the loop hardly waited"


def _by_cores(workers: int, reading: Reading, limits: TuningLimits) -> float:
    """Return how many workers the cores can serve.

    Those that wait for a disk or a network can share one.
    """
    if reading.cpu_share is None:
        return max(round(limits.cores), 2 * workers)
    cores_each = 1 if reading.cpu_share > 0.75 else max(reading.cpu_share, 1e-3)
    return max(1, round(limits.cores / cores_each))


def _by_memory(setting: PoolSize, reading: Reading, limits: TuningLimits) -> float:
    each = limits.worker_bytes + (setting.depth + 1) * reading.batch_bytes
    # Half, since workers grow as they run.
    return setting.workers + limits.spare_bytes / 2 / max(each, 1)


def _more(plan: TuningPlan, reading: Reading, limits: TuningLimits) -> int:
    workers = plan.setting.workers
    to_keep_up = _HEADROOM * reading.load / max(reading.step, 1e-9)
    waits = reading.cpu_share is not None and reading.cpu_share < 0.25
    wanted = min(to_keep_up, (_LEAP_IF_WAITING if waits else _LEAP) * workers)
    most = min(_by_cores(workers, reading, limits), _by_memory(plan.setting, reading, limits))
    halfway = math.sqrt(workers * plan.too_many)
    # The gain from a smaller step would be lost in the noise.
    least = max(workers + 1, 1.25 * workers)
    return min(_at_least(max(min(wanted, halfway), least), limits), _at_most(most, limits))


def _why_kept(trial: Trial, reading: Reading) -> str:
    gain = trial.reading.period / reading.period
    before = counted(trial.setting.workers, "worker")
    if trial.move is Move.FEWER:
        return f"{before} were more than the loop needs"
    if trial.move is Move.SHALLOWER:
        return "the loop doesn't wait, so it needs no more"
    if trial.move is Move.DEEPER:
        before = "less read-ahead"
    return f"that is {gain:.2f} times as fast as {before}"


def _why_unchanged(setting: PoolSize, reading: Reading, limits: TuningLimits) -> str:
    if reading.wait_share <= _WAITING:
        return "the loop hardly waits"
    if _by_memory(setting, reading, limits) < setting.workers + 1:
        return "there is no memory for another worker"
    if _by_cores(setting.workers, reading, limits) <= setting.workers:
        return f"this process has {limits.cores:.3g} of the machine's cores"
    return "more workers would have nothing to do"
