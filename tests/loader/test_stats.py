import logging

import pytest
import torch

from tests.loader.datasets import Numbers
from torchdata_ext import DataLoader


@pytest.mark.parametrize("workers", [0, 2])
def test_counts_and_log(workers, caplog):
    loader = DataLoader(
        Numbers(10, lambda index: {"x": torch.zeros(25), "y": index}), 5, num_workers=workers
    )
    assert str(loader.stats) == "No batch has been loaded yet."
    list(loader)
    with caplog.at_level(logging.DEBUG, "torchdata_ext"):
        list(loader)
    stats = loader.stats
    assert (stats.batches, stats.samples, stats.batch_bytes) == (2, 10, 540)
    assert stats.bytes_per_second == pytest.approx(108 * stats.samples_per_second)
    assert 0 < stats.latency <= stats.latency_p95 <= stats.seconds
    assert 0 < stats.wait_share <= 1
    assert (stats.worker_use > 0) == (workers > 0)
    assert [message[:29] for message in caplog.messages] == [
        f"batch {n}: 5 samples, 540 bytes" for n in (0, 1)
    ]
