"""What every later release must keep: names, signatures, stored formats, and the order that a seed
gives.

The fixtures were written by the release that introduced their version. Never write them again.
"""

import inspect
import json
import random

import numpy as np
import pytest
import torch

import torchdata_ext
from tests.hdf5.files import write
from tests.helpers import ROOT, run_python, seed_everything, tensors_in
from tests.loader.datasets import Counting, Numbers, StatefulStream
from tests.loader.faults import failing_at, raising
from torchdata_ext import (
    BlockShuffleSampler,
    BucketBatchSampler,
    ConcatHDF5Dataset,
    DataLoader,
    FailureReport,
    SeqbinReader,
    integrations,
)

FIXTURES = ROOT / "tests/fixtures"
LENGTHS = [k * 7 % 23 + 1 for k in range(40)]


def recorded(name):
    return json.loads((FIXTURES / name).read_text())


def signature(function):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def surface():
    found = {}
    for module in (torchdata_ext, integrations):
        for name in module.__all__:
            value = getattr(module, name)
            found[name] = signature(value.__init__ if isinstance(value, type) else value)
            for base in getattr(value, "__mro__", ()):
                for member, item in (
                    vars(base).items() if base.__module__.startswith("torchdata_ext") else ()
                ):
                    if member[0] != "_" and (inspect.isroutine(item) or isinstance(item, property)):
                        is_property = isinstance(item, property)
                        found[f"{name}.{member}"] = (
                            "property" if is_property else signature(getattr(value, member))
                        )
    return found


def test_public_names_and_signatures():
    """Adding one is fine: add it to the fixture."""
    pytest.importorskip("transformers")  # LoaderTrainer's base class is there.
    assert surface() == recorded("api.json")


def loader_of(kind):
    dataset = Numbers(
        40, lambda index: (index, random.random(), np.random.randint(99), torch.randint(99, ()))
    )
    if kind == "worker":
        return DataLoader(dataset, 8, shuffle=True, num_workers=2)
    return DataLoader(
        dataset,
        batch_sampler=BucketBatchSampler(LENGTHS, max_batch_length=90, seed=0),
        seeding="batch",
        seed=5,
    )


def values(batches):
    return [[column.tolist() for column in batch] for batch in batches]


def orders(folder):
    rows = ConcatHDF5Dataset(
        write(folder / "a.h5", {"chunks": (4,), "compression": 1}, x=range(40)), cache_bytes=128
    )
    samplers = {
        "buckets": BucketBatchSampler(LENGTHS, max_batch_length=90, seed=1),
        "buckets, rank 1 of 3": BucketBatchSampler(LENGTHS, batch_size=4, num_replicas=3, rank=1),
        "blocks": BlockShuffleSampler(rows, 5, seed=1, num_workers=2),
    }
    return {name: [list(one), list(one)] for name, one in samplers.items()} | {
        "batch": values(loader_of("batch"))
    }


def test_the_order_that_a_seed_gives(tmp_path):
    assert orders(tmp_path) == recorded("orders.json")


@pytest.mark.parametrize("kind", ["worker", "batch"])
def test_loader_state_version_1(kind):
    stored, loader = (
        torch.load(FIXTURES / f"loader-1-{kind}.pt", weights_only=True),
        loader_of(kind),
    )
    loader.load_state_dict(stored["state"])
    assert values(loader) + values(loader) == stored["rest"]


def loader_2(kind):
    seed_everything(0)
    if kind == "skipping":
        return DataLoader(failing_at({6, 7}, raising(ValueError()), 12), 2, on_error="skip")
    return DataLoader({"stream": StatefulStream, "costly": Counting}[kind](16), 2, num_workers=1)


def numbers(batches):
    return [leaf.tolist() for leaf in tensors_in(list(batches))]


@pytest.mark.filterwarnings("ignore:.*private random", "ignore:.*is left out")
@pytest.mark.parametrize("kind", ["stream", "costly", "skipping"])
def test_loader_state_version_2(kind):
    stored, loader = torch.load(FIXTURES / "loader-2.pt", weights_only=True)[kind], loader_2(kind)
    loader.load_state_dict(stored["state"])
    assert stored["state"]["version"] == 2 and numbers(loader) == stored["rest"]


def loader_3(kind):
    seed_everything(0)
    if kind == "generators":
        private = np.random.default_rng(0)
        return DataLoader(Numbers(16, lambda _, rng=private: rng.random()), 2, num_workers=2)
    if kind == "keyed":
        generator = torch.Generator().manual_seed(1)
        return DataLoader(range(16), 2, shuffle=True, generator=generator, seeding="batch", seed=5)
    batches = BucketBatchSampler(LENGTHS, batch_size=4, num_replicas=2, rank=1)
    return DataLoader(range(40), batch_sampler=batches, seeding="batch", seed=5)


@pytest.mark.filterwarnings("ignore:.*private random")
@pytest.mark.parametrize("kind", ["generators", "keyed", "sharded"])
def test_loader_state_version_3(kind):
    stored, loader = torch.load(FIXTURES / "loader-3.pt", weights_only=True)[kind], loader_3(kind)
    loader.load_state_dict(stored["state"])
    assert stored["state"]["version"] == 3 and numbers(loader) + numbers(loader) == stored["rest"]


def test_loader_state_version_2_with_a_generator_under_batch_seeding():
    """Its epoch goes on in the order that the generator itself gave."""
    stored, loader = (
        torch.load(FIXTURES / "loader-2-generator.pt", weights_only=True),
        loader_3("keyed"),
    )
    loader.load_state_dict(stored["state"])
    assert stored["state"]["version"] == 2 and numbers(loader) == stored["rest"]


def test_sampler_state_version_1():
    stored, sampler = recorded("sampler-1.json"), BucketBatchSampler(LENGTHS, batch_size=4)
    sampler.load_state_dict(stored["sampler"])
    batches = iter(sampler)
    batches.load_state_dict(stored["iterator"])
    assert list(batches) + list(sampler) == stored["rest"]


def test_failure_report_version_1():
    report = FailureReport.from_json((FIXTURES / "report-1.json").read_text())
    assert (report.index, report.indices, report.kind) == ((1, "a"), [0, (1, "a")], "native_crash")
    assert json.loads(report.to_json()).items() >= recorded("report-1.json").items()


@pytest.mark.parametrize("width", [4, 8])
def test_seqbin_version_1(width):
    assert list(SeqbinReader(FIXTURES / f"offsets-{width}.seqbin")) == [b"ab", b"", b"cdef"]


def test_a_torch_whose_private_names_have_moved(tmp_path):
    script = """
        import h5py, pytest, torch
        del torch.utils.data._utils.collate.collate_numpy_array_fn
        from torchdata_ext import ConcatHDF5Dataset, DataLoader
        if __name__ == "__main__":
            with h5py.File("a.h5", "w") as file:
                file["x"] = range(4)
            with pytest.warns(UserWarning, match="collate_numpy_array_fn.*torch's own iterator"):
                print(
                    [
                        batch.tolist()
                        for batch in DataLoader(ConcatHDF5Dataset("a.h5", "x"), 2, num_workers=1)
                    ]
                )
    """
    assert run_python(script, tmp_path).stdout == "[[0, 1], [2, 3]]\n"
