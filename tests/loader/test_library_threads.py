"""Each worker's numeric libraries get one thread, unless the user has set a number."""

import os
import sys
import types

import pytest
import threadpoolctl

from tests.helpers import START_METHODS, run_python
from tests.loader.datasets import Numbers
from torchdata_ext import DataLoader


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in [name for name in os.environ if "THREADS" in name]:
        monkeypatch.delenv(name)


def blas_threads(_=None):
    return {
        one["num_threads"] for one in threadpoolctl.threadpool_info() if one["user_api"] == "blas"
    }


def in_a_worker(load, **options):
    return next(iter(DataLoader(Numbers(1, load), None, num_workers=1, **options)))


def test_only_the_worker_is_limited():
    with threadpoolctl.threadpool_limits(os.cpu_count(), "blas"):
        before = blas_threads()
        assert in_a_worker(blas_threads) == {1} and blas_threads() == before
    assert "OMP_NUM_THREADS" not in os.environ


def test_the_limit_leaves_no_idle_threads():
    with threadpoolctl.threadpool_limits(os.cpu_count(), "blas"):
        assert in_a_worker(lambda _: len(os.listdir("/proc/self/task"))) == 1


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"])
def test_a_variable_wins(monkeypatch, name):
    monkeypatch.setenv(name, "2")
    with threadpoolctl.threadpool_limits(2, "blas"):
        assert in_a_worker(blas_threads) == {2}


def test_a_number_from_threadpoolctl_wins():
    assert in_a_worker(
        blas_threads, worker_init_fn=lambda _: threadpoolctl.threadpool_limits(2)
    ) == {2}
    unusual = 7 if os.cpu_count() < 7 else 3
    with threadpoolctl.threadpool_limits(unusual, "blas"):
        assert in_a_worker(blas_threads) == {unusual}


@pytest.mark.parametrize(("threads", "expected"), [(8, [0]), (3, [])])
def test_opencv_is_told_in_the_one_way_that_survives_a_fork(monkeypatch, threads, expected):
    told = []
    opencv = types.SimpleNamespace(
        setNumThreads=told.append, getNumThreads=lambda: threads, getNumberOfCPUs=lambda: 8
    )
    monkeypatch.setitem(sys.modules, "cv2", opencv)
    assert in_a_worker(lambda _: told) == expected


@pytest.mark.slow
@pytest.mark.parametrize("method", START_METHODS)
def test_a_library_that_the_worker_imports_itself(method):
    pytest.importorskip("scipy")
    script = f"""
        import os, threadpoolctl, torchdata_ext

        def threads(_):
            import scipy.linalg

            return {{one["num_threads"] for one in threadpoolctl.threadpool_info()}}

        for name in [name for name in os.environ if "THREADS" in name]:
            del os.environ[name]
        options = dict(num_workers=1, multiprocessing_context="{method}")
        print(*torchdata_ext.parallel_map(threads, [0], **options))
        """
    assert run_python(script, fresh=True).stdout == "{1}\n"
