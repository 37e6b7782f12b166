import pickle

import pytest
from torch.utils import data

from torchdata_ext import DataLoader
from torchdata_ext.core.once import Once


class Rare:
    """Only the second worker meets the cause."""

    def __init__(self):
        self.once = Once()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index % 2 == 1 and self.once.take()


@pytest.mark.parametrize(
    ("kind", "method"),
    [(DataLoader, "fork"), (DataLoader, "forkserver"), (data.DataLoader, "forkserver")],
)
def test_any_worker_may_be_the_one(kind, method):
    dataset = Rare()
    assert list(kind(dataset, None, num_workers=2, multiprocessing_context=method)) == [
        False,
        True,
        False,
        False,
    ]
    assert not dataset.once.take() and not pickle.loads(pickle.dumps(dataset)).once.take()
