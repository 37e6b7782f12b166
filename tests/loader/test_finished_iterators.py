import errno
import gc
import multiprocessing
import selectors

import pytest

from tests import internals
from torchdata_ext import DataLoader


class WindowsSelector(selectors.SelectSelector):
    """Winsock refuses to wait on no sockets."""

    def select(self, timeout=None):
        if not self.get_map():
            raise OSError(errno.EINVAL, "An invalid argument was supplied")
        return super().select(timeout)


@pytest.mark.parametrize("closed_early", [False, True])
def test_a_finished_iterator_goes_on_raising_stop_iteration_on_windows(
    monkeypatch, portable, closed_early
):
    internals.replace(monkeypatch, selector=WindowsSelector)
    # Every next() looks at the workers' health.
    internals.replace(monkeypatch, health_check_seconds=0)
    loader = DataLoader(range(4), num_workers=1)
    batches = iter(loader)
    if closed_early:
        loader.close()
    assert len(list(batches)) == (0 if closed_early else 4)
    assert next(batches, "over") == "over"


class CollatesItself(DataLoader):
    def __init__(self, workers):
        super().__init__(
            range(8), 4, num_workers=workers, persistent_workers=True, collate_fn=self.collate
        )

    def collate(self, samples):
        return samples


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("workers", [1, "auto"])
def test_workers_go_with_a_loader_that_its_collate_function_refers_to(workers):
    assert len(list(CollatesItself(workers))) == 2
    gc.collect()
    assert not multiprocessing.active_children()
