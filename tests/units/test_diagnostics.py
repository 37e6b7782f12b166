"""What the loader concludes from its measurements."""

import pytest
import torch
from torch.utils import data

from tests.diagnostics.test_copying import COUNT
from torchdata_ext.diagnostics import copying
from torchdata_ext.loader.stats import LoaderStats


def test_an_ordinary_dataset_is_looked_at_once():
    watch = copying.CopyWatch(data.TensorDataset(torch.zeros(COUNT)), 8)
    assert (watch.look(32), watch.due) == (None, float("inf"))


@pytest.mark.parametrize(
    ("figures", "advice"),
    [
        ({"wait_share": 0.02}, "Loading is not the bottleneck"),
        ({"num_workers": 0}, "set num_workers"),
        ({"first_batch": 4}, "persistent_workers"),
        ({"worker_use": 0.95, "num_workers": 9999}, "make samples cheaper"),
        ({"latency_p95": 1}, 'seeding="batch"'),
        ({}, "larger batches"),
    ],
)
def test_verdicts(figures, advice):
    usual = {
        "batches": 9,
        "seconds": 10,
        "wait_share": 0.5,
        "num_workers": 2,
        "latency": 0.1,
        "latency_p95": 0.1,
    }
    assert advice in str(LoaderStats(**usual | figures))
