"""States and pickles of packed rows and P × K batches open in later releases, with the same order.

The fixtures hold what the release that introduced them gave. Never write them again.
"""

import base64
import io
import itertools
import pickle
import pickletools

import numpy as np
import pytest
import torch

from tests.batching.test_pack_collate import as_lists
from tests.batching.test_plans import resumed
from tests.batching.test_resuming import stored
from torchdata_ext import BucketBatchSampler, Mix, PackCollate, PadCollate

LENGTHS = [k * 7 % 23 + 1 for k in range(300)]
GROUPS = [k % 11 // 2 for k in range(300)]
OPTIONS = {
    "pack": {"pack": True, "max_batch_length": 90},
    "pack, mix": {"pack": True, "max_batch_length": 90, "mix": Mix(GROUPS, epoch_size=900)},
    "pack, decreasing": {
        "pack": True,
        "max_batch_length": 40,
        "cost": lambda d: np.where(d < 5, 2.5 * d, 11 + d / 4),
        "mix": Mix(GROUPS, epoch_size=9600),
    },
    "together": {"batch_size": 6, "mix": Mix(GROUPS, together=2, epoch_size=900)},
}
COLLATES = {
    "PackCollate": PackCollate(["x"], length=9, pad_value={"x": -1}),
    "PadCollate, left": PadCollate(side="left", mask={"x": "mask"}),
}
SAMPLES = [{"x": np.arange(length), "y": length} for length in (3, 5)]


def sampler_of(kind, **options):
    return BucketBatchSampler(LENGTHS, **OPTIONS[kind], **options)


def unpickled(name):
    entry = stored("pickles-packing.json")[name]
    return pickle.loads(base64.b64decode(entry["pickle"])), entry["behaviour"]


@pytest.mark.parametrize("kind", OPTIONS)
def test_sampler_state_version_4(kind):
    """The fixture is from two ranks, with seed 9, after one step of epoch 5."""
    saved, sampler = stored("sampler-4.json")[kind], sampler_of(kind)
    assert list(itertools.chain(resumed(sampler, saved), sampler)) == saved["rest"]


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_stored_sampler_gives_the_batches_that_it_gave(kind):
    (sampler, expected), new = unpickled(kind), sampler_of(kind)
    assert list(sampler) == list(new) == expected
    assert (repr(sampler), sampler.state_dict()) == (repr(new), new.state_dict())


@pytest.mark.parametrize("name", COLLATES)
def test_a_stored_collate_function_behaves_as_it_did(name):
    (collate, expected), file = unpickled(name), io.BytesIO()
    torch.save(collate, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for one in (collate, loaded, COLLATES[name]):
        assert as_lists(one(SAMPLES)) == expected


def test_new_pickles_name_only_the_place_that_stays():
    things = [*map(sampler_of, OPTIONS), *COLLATES.values(), OPTIONS["together"]["mix"]]
    operations = pickletools.genops(pickle.dumps(things, 2))
    named = {argument for code, argument, _ in operations if code.name == "GLOBAL"}
    ours = {one for one in named if one.startswith("torchdata_ext")}
    assert ours == {"torchdata_ext.core.pickles rebuild"}
