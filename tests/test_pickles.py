"""Pickles of transforms, collate functions, columns and samplers load in every later release, and
behave as they did.

Each fixture holds what `record` gave in the release that wrote it. Never write one again.
"""

import base64
import copy
import dataclasses
import io
import json
import pickle
import pickletools
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from torchdata_ext import (
    BlockShuffleSampler,
    BucketBatchSampler,
    Column,
    ConcatHDF5Dataset,
    LogMel,
    LogSpectrogram,
    PadCollate,
)

FIXTURES = Path(__file__).parent / "fixtures"
LENGTHS = [k * 7 % 23 + 1 for k in range(40)]
SPEECH = {"audio": np.random.RandomState(0).uniform(-1, 1, 60).astype("f4"), "sample_rate": 1000}


def write_rows(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(40), chunks=(4,), compression=1).attrs["unit"] = 7
    return folder / "a.h5"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("pickles"))


def buckets(**options):
    return BucketBatchSampler(LENGTHS, max_batch_length=90, seed=1, **options)


def blocks(path, rows=None, **options):
    dataset = ConcatHDF5Dataset(path, "x", cache_bytes=128)
    return BlockShuffleSampler(
        dataset if rows is None else Subset(dataset, rows), 6, seed=1, **options
    )


def after_an_epoch(sampler):
    list(sampler)
    return sampler


def at_epoch_5(sampler):
    sampler.set_epoch(5)
    return sampler


MAKERS = {
    "LogMel": lambda path: LogMel(bins=4, min_frequency=20, level=-25),
    "LogMel, fitted": lambda path: LogMel(bins=4).fitted([SPEECH]),
    "LogSpectrogram": lambda path: LogSpectrogram(max_frequency=200),
    "PadCollate": lambda path: PadCollate(fields=["x"], pad_value={"x": -1}, multiple=4),
    "PadCollate, buckets": lambda path: PadCollate(
        buckets=buckets(boundaries=[12]), pad_value={"y": -100}
    ),
    "Column": lambda path: Column("x", dtype=torch.float32, window=range(-1, 1), pad="edge"),
    "Column, attribute": lambda path: Column("x", attribute="unit"),
    "Column.ROW": lambda path: Column.ROW,
    "Column.SOURCE": lambda path: Column.SOURCE,
    "BucketBatchSampler": lambda path: buckets(sortagrad=True, drop_last=True),
    "BucketBatchSampler, after an epoch": lambda path: after_an_epoch(buckets(largest_first=True)),
    "BucketBatchSampler, set_epoch": lambda path: at_epoch_5(buckets(num_replicas=2, rank=1)),
    "BlockShuffleSampler": lambda path: blocks(path, num_workers=2),
    "BlockShuffleSampler, after an epoch": lambda path: after_an_epoch(
        blocks(path, range(35, 4, -1), drop_last=True)
    ),
    "BlockShuffleSampler, set_epoch": lambda path: at_epoch_5(blocks(path, num_replicas=2, rank=1)),
}
SAMPLERS = [name for name in MAKERS if "Sampler" in name]


def behaviour(thing, path):
    if isinstance(thing, LogMel | LogSpectrogram):
        found = thing(SPEECH)["features"]
    elif isinstance(thing, PadCollate):
        found = thing([{"x": np.arange(length), "y": length} for length in (3, 5)])
    elif isinstance(thing, Column):
        dataset = ConcatHDF5Dataset([path, path], {"main": "x", "ours": thing})
        found = [dataset[0], dataset[43]]
    else:
        found = [len(thing), list(thing), list(thing)]
    return json.loads(json.dumps(found, default=lambda array: array.tolist()))


def record(path):
    things = {name: make(path) for name, make in MAKERS.items()}
    return {
        name: {
            "pickle": base64.b64encode(pickle.dumps(thing, 2)).decode(),
            "behaviour": behaviour(thing, path),
        }
        for name, thing in things.items()
    }


def stored(release, name):
    entry = json.loads((FIXTURES / f"pickles-{release}.json").read_text())[name]
    return pickle.loads(base64.b64decode(entry["pickle"])), entry["behaviour"]


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("release", ["0.1", "by-name"])
def test_a_stored_pickle_behaves_as_it_did(path, release, name):
    thing, expected = stored(release, name)
    new = MAKERS[name](path)
    assert type(thing) is type(new)
    for one in (
        pickle.loads(pickle.dumps(thing)),
        copy.deepcopy(thing),
        copy.copy(thing),
        thing,
        new,
    ):
        if name.startswith("Log"):  # The last digits of an FFT depend on the processor.
            np.testing.assert_allclose(behaviour(one, path), expected, atol=1e-3)
        else:
            assert behaviour(one, path) == expected
    if isinstance(thing, Column):
        # Both releases gave the stored numbers by default.
        new = dataclasses.replace(new, decode=False)
        assert (thing, hash(thing), repr(thing)) == (new, hash(new), repr(new))


@pytest.mark.parametrize("release", ["0.1", "by-name"])
def test_a_stored_column_still_gives_the_stored_numbers(tmp_path, release):
    with h5py.File(write_rows(tmp_path), "a") as file:
        file["x"].attrs["scale_factor"] = 0.5
    old, new = stored(release, "Column")[0], pickle.loads(pickle.dumps(MAKERS["Column"](None)))
    assert [ConcatHDF5Dataset(tmp_path, one)[4][0].tolist() for one in (old, new)] == [
        [3, 4],
        [1.5, 2],
    ]


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_of_release_0_1_exchanges_states_with_a_new_one(path, name):
    old, new = stored("0.1", name)[0], MAKERS[name](path)
    assert repr(old) == repr(new)
    for giver, taker in ((old, new), (new, old)):
        given, taken = iter(giver), iter(taker)
        next(given)
        taker.load_state_dict(giver.state_dict())
        taken.load_state_dict(given.state_dict())
        assert list(taken) + list(taker) == list(given) + list(giver)


def test_a_sampler_of_release_0_1_refuses_a_state_with_other_batches():
    old = stored("0.1", "BucketBatchSampler, after an epoch")[0]
    other = BucketBatchSampler(
        LENGTHS, max_batch_length=80, boundaries=old.boundaries, largest_first=True
    )
    with pytest.raises(ValueError, match="batch sizes differ"):
        old.load_state_dict(other.state_dict())


PINNED = {
    "torchdata_ext.core.pickles rebuild",
    # Release 0.1 names these too, so they have to stay importable whatever moves.
    "torchdata_ext.batching.shapes Shapes",
    "torchdata_ext.core.once Once",
    "torchdata_ext.hdf5.column Column",
    "torchdata_ext.hdf5.column Identity",
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_new_pickle_names_only_places_that_stay(path, name):
    operations = pickletools.genops(pickle.dumps(MAKERS[name](path), 2))
    named = {argument for code, argument, _ in operations if code.name == "GLOBAL"}
    assert set() < {one for one in named if one.startswith("torchdata_ext")} <= PINNED


class Louder(LogMel):
    def __call__(self, sample):
        return {"features": super().__call__(sample)["features"] + 1}


def test_a_subclass_stays_itself():
    thing = Louder(bins=4)
    assert torch.equal(
        pickle.loads(pickle.dumps(thing))(SPEECH)["features"], thing(SPEECH)["features"]
    )


def test_a_pickle_of_a_class_that_this_release_lacks():
    with pytest.raises(ValueError, match="can't unpickle a LogMeX"):
        pickle.loads(pickle.dumps(LogMel()).replace(b"LogMel", b"LogMeX"))


def test_a_fitted_transform_in_a_checkpoint_loads_with_weights_only(path):
    new, file = MAKERS["LogMel, fitted"](path), io.BytesIO()
    torch.save(new, file)
    for source in (io.BytesIO(file.getvalue()), FIXTURES / "logmel-0.1.pt"):
        with torch.serialization.safe_globals([LogMel]):
            loaded = torch.load(source, weights_only=True)
        np.testing.assert_allclose(behaviour(loaded, path), behaviour(new, path), atol=1e-3)
