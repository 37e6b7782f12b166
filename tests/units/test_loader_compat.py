"""What the loader and its integrations assume about other libraries' internals."""

import contextlib
import copy
import inspect
import multiprocessing
import os
import pickle
import signal
import sys
import time
from multiprocessing import reduction
from multiprocessing.shared_memory import SharedMemory

import pytest
import torch
from torch.utils import data

from torchdata_ext.compat import (
    accelerate_private,
    multiprocessing_private,
    sampler_epochs,
    tensor_memory,
    transformers_private,
)

posix = pytest.mark.skipif(
    sys.platform == "win32", reason="Windows has handles in place of descriptors"
)


@posix
def test_a_descriptor_goes_to_the_sender_while_it_stands_for_a_child():
    class Sender:
        def duplicate_for_child(self, fd):
            return fd + 100

        def DupFd(self, position):
            return "sent", position

    with multiprocessing_private.pickling_for(Sender()):
        assert reduction.DupFd(1) == ("sent", 101)
    with pytest.raises(RuntimeError, match="inheritance"):
        pickle.dumps(multiprocessing.get_context("fork").Lock())


@posix
def test_terminate_becomes_a_kill():
    process = multiprocessing.get_context("fork").Process(
        target=time.sleep, args=(30,), daemon=True
    )
    process.start()
    multiprocessing_private.make_terminate_final(process)
    process.terminate()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_a_handle_becomes_an_active_child_until_it_has_ended():
    class Handle:
        pid, sentinel, code = 12345, -1, None

        def poll(self, timeout=None):
            return self.code

        def kill(self):
            self.code = -9

        wait, terminate = poll, kill

    process = multiprocessing_private.as_process(Handle())
    assert (
        process.pid == 12345 and process.is_alive() and process in multiprocessing.active_children()
    )
    process.terminate()
    process.join()
    assert process.exitcode == -9 and process not in multiprocessing.active_children()


@posix
def test_shared_memory_shows_its_descriptor():
    with contextlib.closing(SharedMemory(create=True, size=4096)) as memory:
        memory.unlink()
        assert os.fstat(multiprocessing_private.descriptor_of(memory)).st_size >= 4096


def test_a_lock_tells_when_it_is_taken_and_given_up():
    lock, events = multiprocessing.Lock(), []
    assert multiprocessing_private.is_process_lock(lock)
    multiprocessing_private.observe_lock(lock, lambda: events.append(1), lambda: events.append(0))
    with lock:
        assert not lock.acquire(False)
    assert lock.acquire(timeout=1)
    lock.release()
    assert events == [1, 0, 1, 0]


def test_any_set_epoch_replaces_a_mark_and_copies_stay_apart():
    sampler = data.DistributedSampler(range(8), num_replicas=2, rank=0)
    order, mark = list(sampler), sampler_epochs.mark_epoch(sampler)
    assert sampler.epoch is mark is sampler_epochs.mark_epoch(sampler)
    assert list(sampler) == order and b"torchdata_ext" not in pickle.dumps(sampler)
    copy.copy(sampler).set_epoch(3)
    assert sampler.epoch is mark
    sampler.set_epoch(0)
    assert sampler.epoch is not mark


@pytest.mark.parametrize(
    "tensor", [torch.arange(3), torch.arange(600.0).reshape(20, 30).T, torch.ones(0)]
)
def test_a_tensors_bytes_are_those_of_its_copy(tensor):
    whole = expected = tensor.clone().numpy().tobytes()
    if len(whole) > 3 * 16:
        expected = whole[:16] + whole[len(whole) // 2 :][:16] + whole[-16:]
    assert tensor_memory.some_bytes(tensor, 16) == expected
    assert tensor_memory.all_bytes(tensor) == whole
    assert tensor.untyped_storage().resizable()


@pytest.mark.slow
def test_accelerate_uses_the_names_that_we_set():
    accelerate = pytest.importorskip("accelerate")
    wrappers, notes = accelerate.data_loader, []
    shard = wrappers.DataLoaderShard(range(5), batch_size=2)
    assert shard._drop_last is False and "_drop_last" in inspect.getsource(
        wrappers.DataLoaderStateMixin
    )
    accelerate_private.call_to_note_state(shard, lambda: notes.append("state"))
    assert len(list(shard)) == 3 and len(notes) >= 3
    assert "_is_accelerate_prepared" in inspect.getsource(
        accelerate.Accelerator.prepare_data_loader
    )
    assert "self._fetch_batches(" in inspect.getsource(wrappers.DataLoaderDispatcher.__iter__)


@pytest.mark.slow
def test_the_trainer_has_the_private_names_that_our_subclass_uses():
    trainer = pytest.importorskip("transformers").Trainer
    assert callable(trainer._save_rng_state) and callable(trainer._inner_training_loop)
    assert "self._train_batch_size" in inspect.getsource(trainer.get_total_train_batch_size)
    assert transformers_private.can_resize_an_epoch()
    assert "steps_in_epoch=steps_in_epoch" in inspect.getsource(trainer._inner_training_loop)
