"""Measuring a running loader and its machine for the policy, and resizing its engine."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace

from torchdata_ext.diagnostics import system
from torchdata_ext.diagnostics.report import FailureReport
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.engine import Engine
from torchdata_ext.loader.stats import Meter, Totals
from torchdata_ext.loader.tuning import policy
from torchdata_ext.loader.tuning.policy import Reading, TuningLimits, TuningPlan
from torchdata_ext.loader.user_state import StateThrottle
from torchdata_ext.system import machine

log = logging.getLogger("torchdata_ext.loader")

_QUICK, _STEADY = 0.25, 1.0  # The least seconds in a reading, after a change and otherwise.
_SHORT_EPOCH = 1.0
# Seconds between looks at the pool and the meter, so that cheap batches don't pay for each.
_LOOK = 0.01
_MOST_WAITING = 32  # Workers for a dataset that mostly waits, on however few cores.
_DESCRIPTORS = 16  # That we allow for each worker. It takes six, and the rest are the user's.
_SUITED_COUNTS = (1, 2, 4, 8)  # The counts that BlockShuffleSampler's batches suit by default.


def most_workers(cores: float) -> int:
    wanted = max(_MOST_WAITING // machine.local_ranks(), _MOST_WAITING // 2, round(cores))
    return max(1, min(wanted, machine.descriptor_limit() // _DESCRIPTORS))


def worker_counts(config: Config, most: int) -> Sequence[int]:
    """Return the numbers of workers to choose from, in rising order.

    Zero is never among them: whatever the user's code changed in place would then stay in the
    training process.
    """
    if config.keeps_to_workers:
        return [count for count in _SUITED_COUNTS if count <= most]
    return range(1, most + 1)


def spare_memory() -> float:
    """Return the bytes that this rank's workers may take, or if negative, should give back."""
    room = machine.memory_room()
    if room is None:
        return math.inf
    reserve = min(room.limit / 20, 1 << 30)
    # Between one reserve and two they do neither, so that they don't take back at once what they
    # gave.
    spare = room.free - reserve if room.free < reserve else max(0, room.free - 2 * reserve)
    return spare / machine.local_ranks()


class _Gauge:
    """This follows what the loading processes need of the cores and of memory.

    A few of them stand for all.
    """

    def __init__(self) -> None:
        self.cpu_share: float | None = 1.0
        self.worker_bytes = 0
        self._last: tuple[list[int], float, float] = [], 0.0, 0.0
        self._throttle = StateThrottle()

    def look(self, pids: list[int], busy: float) -> None:
        """`busy` is the sum of the seconds that the epoch's batches took to load."""
        known, demand_before, busy_before = self._last
        follows = pids == known and busy >= busy_before
        if follows and busy - busy_before < 0.1 * len(pids):
            return
        demands = [demand for pid in pids[:4] if (demand := machine.cpu_demand(pid)) is not None]
        if not demands:
            self.cpu_share = None
            return
        demand = sum(demands) / len(demands) * len(pids)
        if follows:
            self.cpu_share = (demand - demand_before) / (busy - busy_before)
        self._last = pids, demand, busy
        if self._throttle.is_due():
            with self._throttle.timing():
                self.worker_bytes = system.proportional_memory(pids[0])


class Tuner:
    """This runs one pool. It takes over what the tuner of the loader's last pool had learnt.

    A reading is normally a stretch in mid-epoch, after the batches from before a change have gone.
    Where epochs are short, what counts is their whole time with the workers' start and stop, so a
    reading is then whole epochs.
    """

    def __init__(self, config: Config, failures: list[FailureReport], last: "Tuner | None") -> None:
        cores = machine.core_share()
        most = most_workers(cores)
        # Fewer, once the system has refused a worker.
        self._most: int = last._most if last else most
        self.engine = Engine(replace(config, num_workers=most), failures)
        self._limits = TuningLimits(worker_counts(config, self._most), cores)
        self._plan: TuningPlan = last._plan if last else policy.first_plan(self._limits)
        self._gauge: _Gauge = last._gauge if last else _Gauge()
        self._meter: Meter | None = last._meter if last else None
        self._by_epochs: bool = last._by_epochs if last else False
        # Those of the reading that is under way.
        self._epochs: Totals = last._epochs if last else Totals()
        # Whether one setting has held all this epoch.
        self._is_whole: bool = last._is_whole if last else False
        self._ended: Totals | None = last._ended if last else None
        self._is_new, self._seconds = True, _QUICK

    def begin_epoch(self, meter: Meter, fixed_depth: int | None) -> None:
        """Choose the setting that an epoch begins with. Call this before the engine's `begin`."""
        self._limits = self._limits._replace(fixed_depth=fixed_depth)
        if self._meter is not None:
            self._close_epoch(self._meter)
        self._plan = policy.within(self._plan, self._limits)
        setting, engine = self._plan.setting, self.engine
        engine.resize(*setting)
        self._is_whole = self._is_new or setting.workers <= engine.workers
        self._meter, self._ended = meter, None
        self._publish(setting.workers if self._is_whole else engine.workers)
        self._is_new = self._is_settled = False
        self._opened: Totals | None = None
        self._skip, self._next_look, self._pause = 0, 0.0, 0.0

    def end_epoch(self, since: float) -> None:
        """Note that the loop has waited for the epoch's end since then."""
        if self._meter is not None and self._ended is None:
            now = time.perf_counter()
            self._ended = self._meter.totals(now).plus(Totals(waited=now - since))

    def _close_epoch(self, meter: Meter) -> None:
        epoch = self._ended or meter.totals()
        if not epoch.batches:
            return
        if self._is_short(epoch, meter.first, 1) != self._by_epochs:
            self._switch()
        if self._by_epochs and self._is_whole:
            self._epochs = self._epochs.plus(epoch)
            if self._epochs.seconds >= _QUICK:
                self._decide(self._epochs)

    def _is_short(self, epoch: Totals, first: float, slack: float) -> bool:
        too_few = epoch.batches < slack * 4 * self._plan.setting.workers
        return too_few or epoch.seconds < slack * max(_SHORT_EPOCH, 5 * first)

    def _switch(self) -> None:
        """Change to the other kind of reading.

        One can't be compared with the other, so a trial ends undecided.
        """
        self._by_epochs, self._epochs = not self._by_epochs, Totals()
        self._plan = self._plan._replace(trial=None, usual=None, tried={}, too_many=math.inf)

    def before_batch(self, now: float) -> None:
        meter, engine = self._meter, self.engine
        assert meter is not None
        if now - meter.latest > self._pause:
            self._pause = now - meter.latest
        if now < self._next_look:
            return
        totals, workers = meter.totals(now), self._plan.setting.workers
        self._next_look = now + _LOOK
        if not self._is_settled:
            self._settle(totals)
        if not totals.batches or not self._is_settled:
            return
        if self._by_epochs and not self._is_short(totals, meter.first, 2):
            self._switch()
        if self._opened is None and totals.batches >= self._skip:
            self._opened, self._pause = totals, 0.0
        if self._opened is not None or self._by_epochs:
            self._gauge.look(engine.pids(), totals.busy)
        if self._opened is not None and not self._by_epochs:
            self._read(totals, self._opened, workers)

    def _settle(self, totals: Totals) -> None:
        engine = self.engine
        self._is_settled = engine.settle()
        if engine.refusal:
            self._most = engine.workers
            counts = [count for count in self._limits.counts if count <= self._most]
            self._limits = self._limits._replace(counts=counts)
            setting = self._plan.setting._replace(workers=engine.workers)
            self._plan = self._plan._replace(setting=setting, reason=engine.refusal, trial=None)
            engine.refusal = None
        # The batches that were requested before a change, and each new worker's first, say nothing
        # about the new pace.
        self._skip = totals.batches + engine.workers + (engine.backlog() if totals.batches else 0)
        self._publish(engine.workers)

    def _read(self, totals: Totals, opened: Totals, workers: int) -> None:
        stretch = totals.plus(opened, -1)
        # A validation or a checkpoint is no step.
        if stretch.batches > 2 and self._pause > stretch.seconds / 2:
            stretch = stretch.plus(Totals(seconds=self._pause), -1)
        if stretch.seconds < self._seconds or not stretch.batches:
            return
        # Workers that start together finish together, so a stretch that waits for them must have as
        # many of each's.
        hardly_waited = stretch.waited < stretch.seconds / 50
        is_calm = self._plan.trial is None and stretch.batches >= 4 and hardly_waited
        if stretch.batches % workers and stretch.batches < 8 * workers and not is_calm:
            self._next_look = 0.0
            return
        before = self._plan.setting
        self._decide(stretch)
        self._opened, self._pause = totals, 0.0
        if self._plan.setting != before:
            self.engine.resize(*self._plan.setting)
            self._is_whole, self._opened = False, None
            self._settle(totals)
        self._publish(self.engine.workers)

    def _decide(self, stretch: Totals) -> None:
        count, gauge, before = stretch.batches, self._gauge, self._plan
        reading = Reading(
            seconds=stretch.seconds,
            period=stretch.seconds / count,
            waited=min(stretch.waited, stretch.seconds) / count,
            load=stretch.busy / count,
            cpu_share=gauge.cpu_share,
            batch_bytes=stretch.nbytes / count,
        )
        allowed = self._limits._replace(spare_bytes=spare_memory(), worker_bytes=gauge.worker_bytes)
        plan = policy.decide(before, reading, allowed)
        self._plan, self._epochs = plan, Totals()
        self._seconds = _STEADY if plan.setting == before.setting and not plan.idle else _QUICK
        if plan.setting != before.setting:
            log.debug("auto: %d workers, %d batches ahead: %s", *plan.setting, plan.reason)

    def _publish(self, workers: int) -> None:
        assert self._meter is not None
        self._meter.resize(workers)
        self._meter.depth, self._meter.tuning = self._plan.setting.depth, self._plan.reason
