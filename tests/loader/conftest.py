import gc
import multiprocessing
import sys

import pytest

from torchdata_ext.loader import user_state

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
    monkeypatch.setattr(user_state, "_CHEAP_SECONDS", -1)
    monkeypatch.setattr(user_state, "_WAIT_PER_COST", 1e9)
