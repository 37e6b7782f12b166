"""The short forms of messages give what the general pickle gives."""

import random

import numpy as np
import pytest
import torch

from tests.helpers import assert_same
from torchdata_ext.loader.transport import buffers
from torchdata_ext.loader.transport.buffers import TensorBytes
from torchdata_ext.loader.transport.pickling import MessageCodec


def dressed():
    tensor = torch.ones(2)
    tensor.note = "kept"
    return tensor


PLAIN = [
    *(
        lambda: torch.tensor(1.5),
        lambda: torch.rand(3, 9000),
        lambda: torch.arange(9000)[1:],
        lambda: torch.rand(2) > 0,
    ),
    *(lambda: torch.rand(2, dtype=torch.half), lambda: torch.rand(5000, dtype=torch.cfloat)),
    *(
        lambda: TensorBytes(bytearray(b"abcd"), "h", (2, 1)),
        lambda: TensorBytes(bytearray(), "f", (2, 0)),
    ),
]
OTHERS = [
    *(
        dressed,
        lambda: torch.rand(3, 2).T,
        lambda: torch.ones(0),
        lambda: torch.ones(2, requires_grad=True),
    ),
    *(
        lambda: torch.ones(2).bfloat16(),
        lambda: torch.ones(2).cfloat().conj(),
        lambda: torch.eye(2).to_sparse(),
    ),
    *(
        lambda: torch.nn.Parameter(torch.ones(2)),
        lambda: np.ones(2),
        lambda: "text",
        lambda: [torch.ones(2)],
    ),
]


def test_a_batch_arrives_the_same_either_way():
    codec, choose = MessageCodec(), random.Random(0)
    for _ in range(500):
        makers = choose.choices(PLAIN * 8 + OTHERS, k=choose.randrange(4))
        leaves, large = [make() for make in makers], []
        batch = choose.choice([leaves, dict(zip("abc", leaves, strict=False))])
        sent, size = codec.dumps_batch(batch, large)
        assert size == buffers.estimated_bytes(batch)
        assert (sent[-1] == buffers.BATCH) == all(make in PLAIN for make in makers)
        found = codec.loads(sent, large)
        assert_same(found, codec.loads(codec.dumps(batch)))
        if dressed in makers:
            assert (
                list(found.values() if type(found) is dict else found)[makers.index(dressed)].note
                == "kept"
            )


def test_a_tensor_that_comes_twice_arrives_as_one():
    codec, large = MessageCodec(), []
    first, second = codec.loads(codec.dumps_batch([torch.ones(9000)] * 2, large)[0], large)
    assert first is second


@pytest.mark.parametrize(
    "indices",
    [
        np.arange(9)[::-2],
        np.arange(0),
        np.arange(4).reshape(2, 2),
        np.arange(3, dtype="i4"),
        np.array(3),
    ],
)
def test_indices(indices):
    codec = MessageCodec()
    found = codec.loads(codec.dumps_indices(indices, forked=True))
    assert_same(found, indices)
    assert found.flags.writeable
