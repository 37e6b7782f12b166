"""Seeded random schedules against the state machine, with no process involved."""

import random
from collections import Counter, deque

import pytest

from torchdata_ext.loader.config import Config
from torchdata_ext.loader.scheduler import ATTEMPTS, CrashSite, Fail, Kill, Scheduler, Spawn, Task
from torchdata_ext.loader.transport.messages import BatchResult, Status

BATCHES = 40


def config_with(workers, depth, **options):
    return Config(
        dataset=None, collate_fn=list, num_workers=workers, prefetch_factor=depth, **options
    )


def simulate(rng, config, deadly, kill_rate):
    """Returns what was delivered, and the failure that ended it, if any."""
    scheduler = Scheduler(config, [None] * config.num_workers, stand_ins=True)
    queues = [deque() for _ in range(config.num_workers)]
    finished = [None] * config.num_workers  # Stands for each worker's state.
    submitted, delivered, requests = 0, [], Counter()
    for _ in range(100_000):
        task = scheduler.take() if (asked := rng.random() < 0.5) else None
        if task:
            delivered.append((task.number, task.result.value))
        while scheduler.wants(waiting=asked and not task):
            if submitted == BATCHES:
                scheduler.end_input()
            else:
                scheduler.submit(submitted, [2 * submitted, 2 * submitted + 1], 2)
                submitted += 1
        assert len(scheduler.tasks()) <= 4 * max(1, config.depth) * config.num_workers + len(deadly)
        while scheduler.commands:
            match scheduler.commands.popleft():
                case Task(worker=worker) as request:
                    assert all(
                        other.number != request.number for queue in queues for other in queue
                    )
                    queues[worker].append(request)
                case Kill(worker):
                    queues[worker].clear()
                case Spawn(worker, cursor):
                    assert cursor == finished[worker]
                case Fail() as failure:
                    return delivered, failure
        if scheduler.is_idle() and submitted == BATCHES:
            return delivered, None
        worker = rng.randrange(config.num_workers)
        if rng.random() < kill_rate:
            scheduler.died(worker, "killed", None, False, True)
        elif queues[worker]:
            request = queues[worker].popleft()
            kept = [
                (k, index) for k, index in enumerate(request.indices) if k not in request.skipped
            ]
            if fatal := [k for k, index in kept if index in deadly]:
                requests[request.number] += 1
                assert requests[request.number] <= 2 * ATTEMPTS
                scheduler.died(worker, "crashed", CrashSite(request.number, fatal[0]), False, True)
            else:
                finished[worker] = request.number
                status = Status.BATCH if kept else Status.EMPTY
                result = BatchResult(status, [index for _, index in kept], cursor=request.number)
                result.retiring = rng.random() < 0.05
                scheduler.done(worker, request.number, result)
    raise AssertionError("The schedule never ended.")


@pytest.mark.parametrize("seed", range(300))
def test_each_batch_is_delivered_once_or_the_epoch_fails(seed):
    rng = random.Random(seed)
    turns, on_error = rng.random() < 0.5, rng.choice(["raise", "retry", "skip", "skip"])
    workers, depth, in_order = rng.randint(1, 4), rng.randint(0, 3), rng.random() < 0.7
    config = config_with(
        workers, depth, in_order=in_order, seeding="worker" if turns else "batch", on_error=on_error
    )
    deadly = rng.choice([set(), set(), {7}, {0, 1, 2, 3, 20, 21, 78}, set(range(30, 60))])
    kill_rate = 0 if on_error == "raise" else 0.02
    delivered, failure = simulate(rng, config, deadly, kill_rate)
    assert (failure is not None) == (len(deadly) > (10 if on_error == "skip" else 0))
    numbers = [number for number, _ in delivered]
    assert len(set(numbers)) == len(numbers)
    assert numbers == sorted(numbers) or not config.in_order
    assert len(numbers) == BATCHES or failure
    for number, indices in delivered:
        good = [index for index in (2 * number, 2 * number + 1) if index not in deadly]
        assert indices == good if good else indices and not deadly.intersection(indices)


def test_restarts_have_a_budget():
    _, failure = simulate(
        random.Random(0), config_with(2, 2, on_error="retry", max_restarts=5), set(), 0.5
    )
    assert "max_restarts=5" in failure.reason


def test_an_answer_out_of_turn_is_illegal():
    scheduler = Scheduler(config_with(1, 2), [None])
    scheduler.submit(0, [0], 1)
    with pytest.raises(AssertionError, match="out of turn"):
        scheduler.done(0, 1, BatchResult(Status.BATCH))
