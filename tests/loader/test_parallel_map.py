import itertools
import multiprocessing
import os
import random

import pytest

from tests.helpers import draw, seed_everything
from torchdata_ext import WorkerCrashError, parallel_map


@pytest.mark.parametrize("workers", [0, 2])
def test_equals_map(workers):
    items = [None, "text", [1, 2], (3,), {"a": 1}] * 10
    assert list(parallel_map(lambda item: (item,), items, num_workers=workers)) == [
        (item,) for item in items
    ]
    assert list(parallel_map(abs, [], num_workers=workers)) == []


def test_unordered_passes_a_slow_item():
    release = multiprocessing.Event()
    results = parallel_map(
        lambda n: n or int(not release.wait(60)), range(9), num_workers=2, ordered=False
    )
    first = next(results)
    release.set()
    assert first != 0
    assert sorted([first, *results]) == list(range(9))


def test_lazy_and_bounded_over_an_endless_input():
    source = itertools.count()
    with parallel_map(abs, source, num_workers=2) as results:
        assert not multiprocessing.active_children()
        assert list(itertools.islice(results, 500)) == list(range(500))
    assert next(source) <= 500 + 16


def test_errors_name_the_item_and_stop_the_workers():
    results = parallel_map(int, ["1", "two", "3"], num_workers=2)
    assert next(results) == 1
    with pytest.raises(ValueError, match="sample 'two'"):
        next(results)
    assert not multiprocessing.active_children()
    with pytest.raises(WorkerCrashError, match="status 3 while loading sample 3"):
        list(parallel_map(os._exit, [3], num_workers=1))


@pytest.mark.parametrize("ordered", [True, False])
def test_skipped_items_have_no_result(ordered):
    results = parallel_map(
        lambda n: os._exit(1) if n == 5 else 6 // n,
        [1, 0, 5, 2],
        num_workers=2,
        on_error="skip",
        ordered=ordered,
    )
    with pytest.warns(RuntimeWarning):
        assert sorted(results) == [3, 6]
    assert sorted(report.index for report in results.failures if report.action == "skipped") == [
        0,
        5,
    ]


def test_a_seed_fixes_the_results_and_the_callers_streams_are_untouched():
    seed_everything(0)
    expected = draw()
    seed_everything(0)
    runs = [
        list(parallel_map(lambda _: random.random(), range(9), num_workers=n, seed=1))
        for n in (0, 2)
    ]
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 9
    assert draw() == expected
