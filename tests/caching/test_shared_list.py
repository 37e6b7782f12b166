"""`SharedList` reads as a list does, and its workers copy nothing."""

import copy
import pickle
import random
import threading

import numpy as np
import pytest
import torch

from tests.caching.test_cached import values
from tests.helpers import START_METHODS, assert_same, run_python
from torchdata_ext import SharedList


def test_it_reads_as_a_list_does():
    items = [(f"{k}.jpg", k) for k in range(9)]
    shared = SharedList(iter(items))
    assert (list(shared), shared[-1], shared[7:1:-2]) == (items, items[-1], items[7:1:-2])
    assert shared[np.int64(2)] == shared[torch.tensor(2)] and shared.index(items[4]) == 4
    assert random.Random(0).sample(shared, 3) == random.Random(0).sample(items, 3)
    assert list(pickle.loads(pickle.dumps(shared))) == list(copy.deepcopy(shared)) == items
    assert not SharedList([]) and repr(shared).startswith("<SharedList: 9 items in ")
    with pytest.raises(IndexError, match="out of range for 9 items"):
        shared[9]
    with pytest.raises(TypeError, match="does not support item assignment"):
        shared[0] = None


def test_items_are_copies_and_may_be_anything_that_pickles():
    class Local(dict):
        pass

    items = [*values(), Local(a=[1])]
    shared = SharedList(items)
    shared[-1]["a"].append(2)
    assert_same(list(shared), items)
    with pytest.raises(TypeError, match="Item 1 can't be pickled"):
        SharedList([0, threading.Lock()])


def test_a_row_is_stored_without_the_rest_of_its_tensor():
    rows = SharedList(torch.ones(1000, 1000))
    rows[0].zero_()
    assert rows[0].all() and "in 4.1 MB" in repr(rows)


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("module", ["torchdata_ext", "torch.utils.data"])
def test_a_worker_that_reads_it_all_does_not_grow(tmp_path, method, module):
    script = f"""
        import psutil
        from {module} import DataLoader
        from torchdata_ext import SharedList

        class Growth:
            def __init__(self, items):
                self.items = items

            def __getitem__(self, _):
                before = psutil.Process().memory_full_info().uss
                assert sum(label for _, label in self.items) == sum(range(100_000))
                return psutil.Process().memory_full_info().uss - before

        if __name__ == "__main__":
            items = SharedList((f"{{k:0200}}.jpg", k) for k in range(100_000))
            options = dict(sampler=[0], num_workers=1, multiprocessing_context="{method}")
            print(*DataLoader(Growth(items), None, **options))
        """
    assert int(run_python(script, tmp_path).stdout) < 4e6  # The list has over 20 MB.
