"""Workers that are not forked, and the engine for systems other than Linux."""

import ctypes
import multiprocessing
import os
import pickle
import tempfile
import threading
import types
from multiprocessing.shared_memory import SharedMemory

import pytest
import torch
from torch.utils import data

from tests import internals
from tests.helpers import assert_same, run_python
from tests.loader.datasets import Numbers
from tests.loader.faults import segfault
from tests.loader.test_same_as_torch import random_options, train
from torchdata_ext import DataLoader, WorkerCrashError

pytestmark = pytest.mark.slow

NOTEBOOK = """
    import dataclasses, torch
    from torchdata_ext import DataLoader

    SCALE = 3

    @dataclasses.dataclass
    class Sample:
        value: torch.Tensor

    class Oops(Exception):
        pass

    class Squares(torch.utils.data.Dataset):
        def __getitem__(self, index):
            if index == 3:
                raise Oops
            return Sample(torch.full((9000,), index * SCALE))

    loader = DataLoader(Squares(), 2, sampler=range(4), collate_fn=lambda b: b[-1], num_workers=1,
                        multiprocessing_context="METHOD")
    batches = iter(loader)
    batch = next(batches)
    assert type(batch) is Sample and batch.value[-1] == 3
    try:
        next(batches)
    except Oops:
        print("caught")
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_classes_and_lambdas_from_a_notebook(method):
    done = run_python(NOTEBOOK.replace("METHOD", method))
    assert (done.stdout, done.stderr) == ("caught\n", "")


def test_a_script_whose_globals_do_not_pickle(tmp_path):
    script = """
        import threading
        from torchdata_ext import DataLoader

        LOCK = threading.Lock()

        class Guarded:
            def __getitem__(self, index):
                with LOCK:
                    return index

        if __name__ == "__main__":
            print(
                list(
                    DataLoader(
                        Guarded(),
                        None,
                        sampler=[4, 5],
                        num_workers=1,
                        multiprocessing_context="spawn",
                    )
                )
            )
    """
    assert run_python(script, tmp_path).stdout == "[4, 5]\n"


def test_shared_tensors_and_locks_stay_shared():
    counter, lock = (
        torch.zeros(1_000_000).share_memory_(),
        multiprocessing.get_context("spawn").Lock(),
    )

    def count(index):
        with lock:
            return int(counter[:1].add_(1))

    assert list(
        DataLoader(Numbers(3, count), None, num_workers=1, multiprocessing_context="spawn")
    ) == [1, 2, 3]
    assert counter[0] == 3


def test_what_cannot_be_pickled_is_named():
    dataset = Numbers(3)
    dataset.readers = [None, types.SimpleNamespace(parts={"lock": threading.Lock()})]
    with pytest.raises(
        pickle.PicklingError, match=r"dataset\.readers\[1\]\.parts\['lock'\] can't be pickled"
    ):
        iter(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
    lock = threading.Lock()
    with pytest.raises(TypeError, match="collate_fn -> lock can't be pickled"):
        iter(
            DataLoader(
                range(3), collate_fn=lambda _: lock, num_workers=1, multiprocessing_context="spawn"
            )
        )


@pytest.mark.parametrize("seed", range(200, 215))
def test_portable_engine_gives_torchs_run(portable, seed):
    assert_same(
        train(DataLoader(**random_options(seed))), train(data.DataLoader(**random_options(seed)))
    )


def test_portable_engine_takes_a_notebooks_classes(portable):
    forced = f"\n    import os; os.environ['TORCHDATA_EXT_PORTABLE'] = '1'{NOTEBOOK}"
    assert run_python(forced.replace("METHOD", "spawn")).stdout == "caught\n"


def test_portable_engine_names_the_sample_in_a_crash(portable, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    dataset = Numbers(9, lambda index: len(ctypes.string_at(1)) if index == 5 else index)
    with pytest.raises(WorkerCrashError, match="SIGSEGV while loading sample 5") as caught:
        list(DataLoader(dataset, 2, num_workers=1, multiprocessing_context="spawn"))
    assert "in string_at" in caught.value.report.stack
    assert not list(tmp_path.glob("torchdata_ext*"))


def names_left():
    return [name for name in os.listdir("/dev/shm") if name.startswith(f"tdx_{os.getpid():x}_")]


@pytest.mark.parametrize("windows", [False, True])
def test_portable_engine_reuses_shared_memory_and_leaves_none(portable, monkeypatch, windows):
    internals.replace(monkeypatch, segments_as_on_windows=windows)
    loader, addresses = (
        DataLoader(Numbers(99, lambda n: torch.full((1 << 18,), n)), num_workers=2),
        set(),
    )
    for step, batch in enumerate(loader):
        assert batch.min() == batch.max() == step
        addresses.add(batch.data_ptr())
    assert len(addresses) <= 12
    assert loader.stats.engine == "portable" and "since TORCHDATA_EXT_PORTABLE=1 is set" in str(
        loader.stats
    )
    iter(loader)._shutdown_workers()  # Its batches are never read.
    assert not names_left()


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.filterwarnings("ignore:DataLoader.*loader.failures has the report")
def test_portable_engine_names_the_sample_when_earlier_batches_die_with_the_worker(
    portable, on_error
):
    dataset = Numbers(9, lambda index: segfault() if index == 5 else torch.full((1 << 18,), index))
    loader = DataLoader(dataset, 2, num_workers=1, prefetch_factor=4, on_error=on_error)
    batches = iter(loader)
    batches._workers[0].join()
    for name in names_left():  # As Windows does, since nobody else has opened them.
        SharedMemory(name).unlink()
    if on_error == "skip":
        assert [batch[:, 0].tolist() for batch in batches] == [[0, 1], [2, 3], [4], [6, 7], [8]]
        assert [(report.index, report.action) for report in loader.failures] == [
            (5, "retried")
        ] * 2 + [(5, "skipped")]
    else:
        with pytest.raises(WorkerCrashError, match="SIGSEGV while loading sample 5") as caught:
            list(batches)
        assert caught.value.report.batch == 2
        assert (
            "in __getitem__" in caught.value.report.stack
            and "multiprocessing" not in caught.value.report.stack
        )


def test_a_python_without_memfd_create_gets_the_full_engine(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    loader = DataLoader([torch.ones(1 << 18)], num_workers=1)
    assert [batch.sum() for batch in loader] == [1 << 18]
    assert (loader.stats.engine, loader.stats.engine_reason) == ("full", None)


def test_a_sandbox_that_refuses_memfd_create_is_named():
    script = """
        import ctypes, errno, types
        from torchdata_ext import DataLoader
        from tests import internals
        refusing = types.SimpleNamespace(
            memfd_create=lambda *_: ctypes.set_errno(errno.EPERM) * 0 - 1
        )
        internals.replace(None, memfd_library=lambda: refusing)
        loader = DataLoader(range(4), num_workers=1)
        print(len(list(loader)), loader.stats.engine_reason)
    """
    assert run_python(script).stdout.startswith(
        "4 Workers run on the portable engine, since the kernel or a sandbox"
    )
