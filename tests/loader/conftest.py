import gc
import multiprocessing
import sys

import pytest

from tests import internals

if sys.platform != "win32":
    import resource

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


@pytest.fixture
def costly_states(monkeypatch):
    """Every state_dict() counts as so costly that it is taken only where it must be."""
    internals.replace(monkeypatch, cheap_state_seconds=-1, wait_per_state_cost=1e9)
