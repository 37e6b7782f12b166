import gc
import multiprocessing
import resource

import pytest

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Many of these tests crash workers.


@pytest.fixture(autouse=True)
def no_worker_left():
    yield
    if multiprocessing.active_children():
        gc.collect()  # A caught exception's traceback may hold an iterator.
    assert not multiprocessing.active_children()


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setenv("TORCHDATA_EXT_PORTABLE", "1")
