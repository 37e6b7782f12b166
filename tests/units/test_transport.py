"""What crosses between processes."""

import itertools
import os
import types

import pytest
import torch

from tests.helpers import assert_same
from torchdata_ext.loader.transport.buffers import estimated_bytes
from torchdata_ext.loader.transport.pickling import MessageCodec
from torchdata_ext.system import memfd


@pytest.mark.parametrize("forked", [True, False])
def test_indices_that_are_views_leave_their_tensor_behind(forked):
    order, codec = torch.randperm(100_000), MessageCodec()
    for indices in (list(order[:64]), order[64:128], order.numpy()[::2000]):
        sent = codec.dumps_indices(indices, forked=forked)
        assert_same(codec.loads(sent), indices)
        assert len(sent) < 5000 and not order.is_shared()


def test_measuring_a_batch_looks_at_few_of_its_leaves():
    looks = itertools.count()

    class Token(str):
        def __len__(self):
            next(looks)
            return 3

    assert estimated_bytes([[Token()] * 2048] * 32) == 3 * 2048 * 32
    assert estimated_bytes({str(k): [Token()] * 999 for k in range(999)}) == 3 * 999 * 999
    assert next(looks) <= 128
    assert estimated_bytes({"x": (torch.ones(5), torch.ones(2)), "y": [b"abc"]}) == 31


def test_a_c_library_without_memfd_create_still_has_the_system_call(monkeypatch):
    old = types.SimpleNamespace(syscall=memfd.libc().syscall)
    monkeypatch.setattr(memfd, "libc", lambda: old)
    with open(memfd.create("old"), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:old")
