import multiprocessing
import pickle
import weakref

import pytest

from torchdata_ext.system.per_process import PerProcess


@pytest.mark.parametrize("keep", [False, True])
def test_a_forked_child_makes_its_own_and_lets_go_of_its_parents_unless_told(keep, forked):
    holder = PerProcess(set, keep_inherited=keep)
    holder.get().add("the parent's")
    parents = weakref.ref(holder.get())

    def check():
        assert holder.get() == set() and holder.get() is holder.get()
        assert (parents() is not None) == keep

    child = multiprocessing.Process(target=check)
    child.start(), child.join()
    assert child.exitcode == 0 and holder.get() == {"the parent's"}
    assert pickle.loads(pickle.dumps(holder)).get() == set()
