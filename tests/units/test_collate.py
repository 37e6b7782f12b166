"""The short way to collate gives what `default_collate` gives."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from tests.helpers import assert_same
from tests.loader.datasets import Pair
from torchdata_ext.loader.transport.buffers import TensorBytes
from torchdata_ext.loader.transport.pickling import MessageCodec
from torchdata_ext.loader.worker.collate import collate

LEAVES = [
    *(
        3,
        -(2**63),
        2**63,
        0.1,
        float("inf"),
        True,
        "text",
        b"bytes",
        None,
        np.int16(2),
        np.ones(2),
        Pair(1, "a"),
    ),
    *(
        torch.tensor(1.5),
        torch.arange(6).reshape(2, 3).T,
        torch.ones(0, 2),
        torch.ones(9000),
        torch.tensor([True]),
    ),
    *(
        torch.ones(2, dtype=torch.bfloat16),
        torch.ones(2, requires_grad=True),
        torch.ones(2, dtype=torch.cfloat).conj(),
    ),
    torch.arange(24.0).reshape(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
]


def sample(shape, strays, depth=0):
    if depth < 2 and shape.random() < 0.6:
        items = [sample(shape, strays, depth + 1) for _ in range(shape.randrange(4))]
        return shape.choice([tuple, list, lambda values: dict(zip("abc", values, strict=False))])(
            items
        )
    leaf = shape.choice(LEAVES)
    return strays.choice(LEAVES[:6]) if strays.random() < 0.05 else leaf


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("sending", [False, True])
def test_same_batch_or_same_error(sending):
    codec, strays = MessageCodec(), random.Random(0)
    for seed in range(1500):
        batch = [sample(random.Random(seed), strays) for _ in range(1 + seed % 3)]
        try:
            expected = default_collate(batch)
        except Exception as error:
            with pytest.raises(type(error)):
                collate(batch, sending=sending)
        else:
            assert_same(codec.loads(codec.dumps(collate(batch, sending=sending))), expected)


def test_common_samples_take_the_short_way():
    batch = collate([{"x": (torch.ones(2), 1, 0.5)}] * 2, sending=True)
    assert [type(leaf) for leaf in batch["x"]] == [TensorBytes] * 3
