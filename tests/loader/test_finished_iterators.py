import errno
import selectors

import pytest

from torchdata_ext import DataLoader
from torchdata_ext.loader.engine import processes


class WindowsSelector(selectors.SelectSelector):
    """Winsock refuses to wait on no sockets."""

    def select(self, timeout=None):
        if not self.get_map():
            raise OSError(errno.EINVAL, "An invalid argument was supplied")
        return super().select(timeout)


@pytest.mark.parametrize("closed_early", [False, True])
def test_a_finished_iterator_goes_on_raising_stop_iteration_on_windows(monkeypatch, portable, closed_early):
    monkeypatch.setattr(processes, "_Selector", WindowsSelector)
    monkeypatch.setattr(processes, "TICK", 0)  # Every next() looks at the workers' health.
    loader = DataLoader(range(4), num_workers=1)
    batches = iter(loader)
    if closed_early:
        loader.close()
    assert len(list(batches)) == (0 if closed_early else 4)
    assert next(batches, "over") == "over"
