"""The policy of num_workers="auto" on simulated machines, with no process involved."""

import copy
import itertools
import math
import random
from dataclasses import dataclass, replace

import pytest

from torchdata_ext.loader.tuning.policy import (
    PoolSize,
    Reading,
    TuningLimits,
    decide,
    first_plan,
    within,
)

CORES = [1, 2, 3, 4, 8, 16, 32, 64, 128]


@dataclass(frozen=True)
class Work:
    """The seconds that one batch takes of each resource."""

    cpu: float = 0
    wait: float = 0
    step: float = 0
    step_cpu: float = 0  # The part of the step that needs a core.
    handover: float = 1e-4
    sample_threads: float = math.inf  # The waits that the disk serves at once.
    thrash: float = 0  # What each wait beyond those costs the others.
    bursts: float = 0  # The share of the speed that is lost with a read-ahead of one batch.
    batch_bytes: float = 4e6


WORK = {
    "tiny": Work(cpu=4e-5, batch_bytes=1e4),
    "small": Work(cpu=6e-4, bursts=0.7, batch_bytes=1e4),
    "images": Work(cpu=0.3, step=2e-3, step_cpu=1e-3),
    "images behind a step": Work(cpu=0.3, step=0.05, step_cpu=0.01),
    "long step": Work(cpu=0.02, step=0.3),
    "network": Work(cpu=2e-3, wait=0.64),
    "half waiting": Work(cpu=0.05, wait=0.05, step=1e-3),
    "full disk": Work(cpu=1e-3, wait=0.05, sample_threads=5),
    "thrashing disk": Work(cpu=1e-3, wait=0.05, sample_threads=3, thrash=0.1),
    "one at a time": Work(cpu=1e-3, wait=0.03, sample_threads=1, step=0.01),
    "uneven": Work(cpu=0.01, wait=0.02, step=0.01, bursts=0.5),
}


def reading_of(work, cores, setting):
    workers, depth = setting
    load = work.cpu + work.wait
    disk = (
        work.wait
        / min(workers, work.sample_threads)
        * (1 + work.thrash * max(0, workers - work.sample_threads))
    )
    cpu = (
        (work.cpu + work.step_cpu + 2 * work.handover)
        / cores
        * (1 + 0.01 * max(0, workers * work.cpu / load - cores))
    )
    supply = max((load + work.handover) / workers, disk, cpu)
    period = max(supply, work.step + work.handover) / (1 - work.bursts / depth**1.5)
    # The workers never rest, so whatever holds them up counts as loading.
    if supply > work.step + work.handover:
        load = max(load, supply * workers - work.handover)
    queued = load - work.cpu - work.wait if cpu >= disk else 0
    return Reading(
        0, period, period - work.step, load, (work.cpu + queued) / load, work.batch_bytes
    )


def limits_for(cores):
    return TuningLimits(range(1, max(32, cores) + 1), cores)


def run(work, limits, seconds, *, noise=0.0, seed=0, plan=None, tells_cpu=True):
    """Return the time, the plan and its true period after each reading."""
    rng, plan, now, history = random.Random(seed), plan or first_plan(limits), 0.0, []
    while now < seconds:
        true = reading_of(work, limits.cores, plan.setting)
        batches = 4 if true.wait_share < 0.02 and not plan.trial else plan.setting.workers
        taken = max(0.25 if plan.trial else 1, true.period * batches)
        slow, other = rng.lognormvariate(0, noise), rng.lognormvariate(0, noise)
        seen = Reading(taken, true.period * slow, true.waited * slow, true.load * other, *true[4:])
        history.append((now, plan, true.period))
        plan = decide(plan, seen if tells_cpu else seen._replace(cpu_share=None), limits)
        now += taken
    return history


def best_period(work, limits):
    return min(
        reading_of(work, limits.cores, PoolSize(workers, 2)).period for workers in limits.counts
    )


def speed_after(history, since, best):
    spans = [(b[0] - a[0], a[2]) for a, b in itertools.pairwise(history) if a[0] >= since]
    return (
        best
        * sum(seconds / period for seconds, period in spans)
        / sum(seconds for seconds, _ in spans)
    )


def changes(history, since=0):
    return [
        b[0]
        for a, b in itertools.pairwise(history)
        if a[1].setting != b[1].setting and b[0] >= since
    ]


@pytest.mark.parametrize("name", WORK)
@pytest.mark.parametrize("cores", CORES)
def test_it_soon_nears_the_best_count_and_then_stays_there(name, cores):
    work, limits = WORK[name], limits_for(cores)
    history, best = run(work, limits, 600), best_period(work, limits)
    assert history[0][1].setting == (1, 2)
    assert speed_after([one for one in history if one[0] < 15], 5, best) > 0.85
    assert speed_after(history, 15, best) > 0.9
    assert not changes(history, since=250)
    kept = [plan.setting for _, plan, _ in history if plan.trial is None]
    visited = [setting for setting, _ in itertools.groupby(kept)]
    assert len(visited) == len(set(visited)), (
        "It went back to a setting that it had left for a better one."
    )


@pytest.mark.parametrize("seed", range(100))
def test_noise_cannot_keep_it_moving(seed):
    rng = random.Random(seed)
    work, limits = rng.choice(list(WORK.values())), limits_for(rng.choice(CORES))
    history = run(work, limits, 1000, noise=0.08, seed=seed, tells_cpu=rng.random() < 0.8)
    assert speed_after(history, 30, best_period(work, limits)) > 0.85
    assert len(changes(history, since=500)) <= 25  # Of 500 readings.


@pytest.mark.parametrize("cores", CORES)
def test_workers_that_compute_never_outnumber_the_cores(cores):
    assert (
        max(plan.setting.workers for _, plan, _ in run(Work(cpu=1), limits_for(cores), 300))
        == cores
    )


@pytest.mark.parametrize("cores", [8, 128])
def test_it_gives_workers_back_behind_a_longer_step_and_takes_them_again(cores):
    limits, fast = limits_for(cores), Work(cpu=0.2, step=1e-3)
    plan = run(fast, limits, 200)[-1][1]
    assert plan.setting.workers == cores
    plan = run(replace(fast, step=0.1), limits, 10, plan=plan)[-1][1]
    assert plan.setting.workers == 3
    assert "more than the loop needs" in plan.reason
    assert run(fast, limits, 10, plan=plan)[-1][1].setting.workers == cores


def test_it_keeps_to_the_counts_and_the_depth_that_it_is_given():
    limits = TuningLimits((1, 2, 4, 8), 6, fixed_depth=3)
    for work in WORK.values():
        assert {plan.setting for _, plan, _ in run(work, limits, 100)} <= {
            (n, 3) for n in limits.counts
        }


def test_read_ahead_grows_where_that_helps_and_shrinks_once_it_does_not():
    plan = run(WORK["uneven"], limits_for(8), 100)[-1][1]
    assert plan.setting.depth == 8
    assert run(Work(cpu=0.01, step=0.1), limits_for(8), 20, plan=plan)[-1][1].setting == (1, 2)


def test_it_stays_within_memory_and_yields_to_pressure():
    work, limits = Work(cpu=1, batch_bytes=1e8), limits_for(128)._replace(worker_bytes=7e8)
    plan, free = first_plan(limits), 20e9
    for step in range(200):
        free -= 12e9 * (step == 100)
        spare = free - plan.setting.workers * 1e9
        assert spare >= 0 or 100 <= step < 105
        plan = decide(
            plan,
            reading_of(work, 128, plan.setting)._replace(seconds=1),
            limits._replace(spare_bytes=spare),
        )
        if step == 99:
            assert plan.setting.workers >= 16
    assert 5 <= plan.setting.workers <= 8


def test_new_limits_apply_at_once():
    plan = run(Work(cpu=1), limits_for(16), 50)[-1][1]
    assert within(plan, limits_for(16)) is plan
    assert within(plan, TuningLimits(range(1, 5), 4, fixed_depth=5)).setting == (4, 5)


def test_deciding_changes_nothing_and_repeats():
    limits = limits_for(8)
    for _, plan, _ in run(WORK["thrashing disk"], limits, 30):
        reading, before = (
            reading_of(WORK["images"], 8, plan.setting)._replace(seconds=1),
            copy.deepcopy(plan),
        )
        assert decide(plan, reading, limits) == decide(plan, reading, limits)
        assert plan == before
