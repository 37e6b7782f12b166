"""An exception keeps its type and traceback, and gains the sample."""

import errno
import threading
import traceback

import pytest
import torch

from tests.loader.datasets import Batched, Numbers
from tests.loader.faults import failing_at, raising
from torchdata_ext import DataLoader

both = pytest.mark.parametrize("workers", [0, 2])


class DecodeError(Exception):
    def __init__(self, path, *, offset):
        super().__init__(f"{path} at {offset}")
        self.path, self.offset, self.lock = path, offset, threading.Lock()


def caught(dataset, kind, **options):
    with pytest.raises(kind) as info:
        list(DataLoader(dataset, 3, **options))
    assert info.type is kind
    return info.value, "".join(traceback.format_exception(info.value))


@both
@pytest.mark.parametrize(
    "error",
    [
        KeyError("label"),
        DecodeError("a.flac", offset=5),
        FileNotFoundError(errno.ENOENT, "No such file", "a.wav"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        ExceptionGroup("several", [ValueError(1)]),
    ],
)
def test_type_attributes_traceback_and_index(workers, error, forked):
    got, text = caught(failing_at({7}, raising(error)), type(error), num_workers=workers)
    assert "while loading sample 7, in batch 2" in text
    assert ", in fault\n" in text
    for name in ("path", "offset", "errno", "filename", "reason"):
        assert getattr(got, name, None) == getattr(error, name, None)


@both
def test_a_local_class(workers):
    class Local(ValueError):
        pass

    assert (
        "sample 7"
        in caught(failing_at({7}, raising(Local(lambda: 0))), Local, num_workers=workers)[1]
    )


def test_a_class_that_exists_only_in_the_worker():
    def fault():
        raise type("Made", (LookupError,), {})("there")

    with pytest.raises(LookupError, match="Caught Made in DataLoader worker process 0") as info:
        list(DataLoader(failing_at({0}, fault), num_workers=1))
    assert info.type.__name__ == "Made"


def test_an_unpicklable_result_is_named():
    dataset = Numbers(6, lambda index: {"lock": threading.Lock() if index == 4 else None})
    _, text = caught(dataset, TypeError, num_workers=2, collate_fn=list)
    assert "batch[1]['lock'] can't be pickled" in text
    assert "samples 3, 4, 5" in text


@both
@pytest.mark.parametrize("place", ["getitem", "getitems", "collate"])
def test_stop_iteration_never_shortens_the_epoch(workers, place):
    class Stopping(Batched):
        def __getitems__(self, indices):
            raise StopIteration

    dataset = {
        "getitem": failing_at({7}, raising(StopIteration())),
        "getitems": Stopping(),
        "collate": range(9),
    }[place]
    collate = (lambda _: next(iter(()))) if place == "collate" else None
    assert (
        "raised StopIteration"
        in caught(dataset, RuntimeError, num_workers=workers, collate_fn=collate)[1]
    )


@both
@pytest.mark.parametrize("size", [2, 9000])
@pytest.mark.parametrize("odd", [13, 14])
def test_a_mismatch_names_the_samples(workers, size, odd):
    dataset = Numbers(99, lambda index: {"x": torch.zeros(size + (index == odd))})
    _, text = caught(dataset, RuntimeError, num_workers=workers, sampler=range(10, 20))
    assert (
        f"at ['x']: sample {odd} has shape ({size + 1},), but sample {27 - odd} has shape ({size},)"
        in text
    )
