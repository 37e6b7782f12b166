"""Our datasets inside torch's wrappers give just what torch's own path gives, a batch at a time."""

import copy
import pickle
import random

import h5py
import numpy as np
import pytest
import torch
from torch.utils import data

from tests import internals
from tests.hdf5.files import write
from tests.helpers import assert_same
from tests.speech.corpus import corpus
from torchdata_ext import (
    BlockShuffleSampler,
    Column,
    ConcatHDF5Dataset,
    DataError,
    DataLoader,
    DeviceDataset,
    PadCollate,
    SeqbinAudioDataset,
)

LOADERS = pytest.mark.parametrize("loader", [data.DataLoader, DataLoader], ids=["torch", "ours"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nesting")
    for k, options in enumerate([None, None, {"compression": "gzip"}, {"fletcher32": True}]):
        y = np.arange(9 + k) + 100 * k
        x = (y[:, None] + np.arange(3) / 4).astype("f4")
        path = write(
            folder / f"{k}.h5",
            options,
            x=x,
            y=y,
            wide=x.repeat(2, 1),
            name=y.astype("S4"),
            own=x[:, : k + 1],
        )
        with h5py.File(path, "a") as file:
            file.attrs["number"], file["link"] = k, h5py.ExternalLink(str(folder / "0.h5"), "x")
    corpus(folder, 6)
    return folder


def rows(folder, keys, numbers=(0, 1), kind=ConcatHDF5Dataset, **options):
    return kind([folder / f"{k}.h5" for k in numbers], keys, **options)


def noisy(sample):
    return sample, torch.rand(())


class Marked(ConcatHDF5Dataset):
    def __getitem__(self, index):
        return super().__getitem__(index), int(index)


class Reversed(ConcatHDF5Dataset):
    def __getitems__(self, indices):
        return super().__getitems__(indices)[::-1]


class Turned(data.ConcatDataset):
    def __getitem__(self, index):
        return super().__getitem__(len(self) - 1 - index)


KEYS = [
    "x",
    "wide",
    Column("x", dtype="f8"),
    ("x", "y"),
    {"x": "x", "y": "y"},
    {"y": "y", "x": "x"},
    ("name", "y"),
    Column("own", ragged=True),
    (Column("x", window=range(-1, 2), pad=0), Column.SOURCE, Column.ROW),
    ("y", Column(".", attribute="number"), Column("link", whole=True)),
]


def leaf(rng, folder, usual):
    """Most leaves of one nesting are alike, so that the quick paths are taken too."""
    family, keys, transform, stride = usual if rng.random() < 0.8 else draw_kind(rng)
    if family == "speech":
        return SeqbinAudioDataset(folder / "a.jsonl", transform=transform)
    if family in ("device", "foreign"):
        tensors = torch.rand(7, 3), torch.arange(7)
        return DeviceDataset(tensors, "cpu") if family == "device" else data.TensorDataset(*tensors)
    where = rng.choice([None, lambda source: source["y"] % 5 > 0])
    kind = rng.choices([ConcatHDF5Dataset, Marked, Reversed], [20, 1, 1])[0]
    numbers = rng.choice([(0,), (1, 0), (0, 1), (2, 3), (1, 2)])
    return rows(folder, keys, numbers, kind, transform=transform, where=where, stride=stride)


def draw_kind(rng):
    family = rng.choices(["hdf5", "speech", "device", "foreign"], [7, 2, 2, 1])[0]
    return (
        family,
        rng.choice(KEYS),
        rng.choice([None, None, noisy, [noisy, list]]),
        rng.choice([1, 1, 2]),
    )


def nesting(rng, make, depth):
    if not depth:
        return make()
    parts = [nesting(rng, make, rng.randrange(depth)) for _ in range(rng.randint(1, 3))]
    first, kind = (
        parts[0],
        rng.choice(["concat", "concat", "sum", "sum", "subset", "stack", "stacks", "turned"]),
    )
    if kind == "subset":
        chosen = [rng.randrange(-len(first), len(first)) for _ in range(8)]
        if hasattr(first, "subset") and rng.random() < 0.5:
            return first.subset(chosen)
        return data.Subset(
            first, rng.choice([chosen, np.array(chosen), range(len(first) - 1, -1, -2)])
        )
    if kind == "stack":
        parts = [data.Subset(part, range(min(map(len, parts)))) for part in parts]
        return (
            data.StackDataset(*parts)
            if rng.random() < 0.5
            else data.StackDataset(a=parts[0], b=parts[-1])
        )
    if kind == "stacks":
        return data.ConcatDataset([data.StackDataset(part, part) for part in parts])
    return (
        first + parts[-1]
        if kind == "sum"
        else (Turned if kind == "turned" else data.ConcatDataset)(parts)
    )


class OneByOne(data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def in_torch(dataset):
    """The same nesting, made of torch's classes, over leaves that can only be read a sample at a
    time.
    """
    if isinstance(dataset, data.Subset):
        return data.Subset(in_torch(dataset.dataset), [int(index) for index in dataset.indices])
    if isinstance(dataset, data.ConcatDataset):
        return (Turned if isinstance(dataset, Turned) else data.ConcatDataset)(
            map(in_torch, dataset.datasets)
        )
    if isinstance(dataset, data.StackDataset):
        if isinstance(dataset.datasets, dict):
            return data.StackDataset(
                **{name: in_torch(one) for name, one in dataset.datasets.items()}
            )
        return data.StackDataset(*map(in_torch, dataset.datasets))
    return dataset if isinstance(dataset, Reversed) else OneByOne(dataset)


def outcome(loader, dataset, indices, collate_fn):
    torch.manual_seed(0)
    try:
        return next(iter(loader(dataset, batch_sampler=[indices], collate_fn=collate_fn)))
    except (IndexError, ValueError, RuntimeError, TypeError, KeyError, AttributeError) as error:
        return error


# torch indexes a tensor by a key when samples are unlike.
@pytest.mark.filterwarnings("ignore:Using a non-tuple")
@pytest.mark.parametrize("seed", range(150))
def test_generated_nestings_equal_torch(folder, seed):
    rng = random.Random(seed)
    usual = draw_kind(rng)
    dataset = nesting(rng, lambda: leaf(rng, folder, usual), rng.randint(1, 3))
    reference, length = in_torch(dataset), len(dataset)
    # Under the default collate function a ragged column is a list, where torch would try to stack
    # it.
    default = list if getattr(usual[1], "ragged", False) else None
    for collate_fn in (default, default, PadCollate(), list):
        indices = [rng.randrange(-length, length) for _ in range(rng.choice([1, 2, 12]))]
        if collate_fn is list and rng.random() < 0.3:
            indices[-1] = rng.choice([length + 50, -length - 1])
        expected = outcome(data.DataLoader, reference, indices, collate_fn)
        for loader in (data.DataLoader, DataLoader):
            got = outcome(loader, dataset, indices, collate_fn)
            if isinstance(expected, Exception):
                assert isinstance(got, type(expected)), (got, expected)
            else:
                assert_same(got, expected)


def two_parts(folder, keys=("x", "y"), **options):
    return rows(folder, keys, [0], **options), rows(folder, keys, [1], **options)


NESTINGS = {
    "sum": lambda a, b: a + b,
    "concat": lambda a, b: data.ConcatDataset([a, b]),
    "three": lambda a, b: a + b + a,
    "subsets": lambda a, b: data.Subset(
        a.subset([0, 1, 2, 3]) + data.Subset(b, torch.arange(9)), range(13)
    ),
    "stacks": lambda a, b: data.ConcatDataset([data.StackDataset(one=a), data.StackDataset(one=b)]),
}


@pytest.mark.parametrize("name", NESTINGS)
def test_like_parts_are_read_in_one_gather(folder, name, monkeypatch):
    dataset = NESTINGS[name](*two_parts(folder))
    expected = data.default_collate([dataset[k] for k in (12, 0, 10, 1)])
    reads = internals.spy(monkeypatch, "gather_rows")
    monkeypatch.setattr(torch, "stack", None)
    loaders = [DataLoader, data.DataLoader] if name in ("sum", "three", "subsets") else [DataLoader]
    for loader in loaders:
        assert_same(next(iter(loader(dataset, batch_sampler=[[12, 0, 10, 1]]))), expected)
    assert [len(read.arguments[1]) for read in reads] == [4] * len(loaders)


@LOADERS
def test_unlike_parts_are_merged_without_splitting(folder, loader, monkeypatch):
    dataset = rows(folder, ("x", "y")) + DeviceDataset((torch.rand(4, 3), torch.arange(4)), "cpu")
    expected = data.default_collate([dataset[k] for k in (20, 0, 19, 1)])
    monkeypatch.setattr(torch, "stack", None)
    assert_same(next(iter(loader(dataset, batch_sampler=[[20, 0, 19, 1]]))), expected)


def test_wrappers_that_are_changed_in_place(folder):
    a, b = two_parts(folder, "y")
    dataset = data.ConcatDataset([data.Subset(a, [0, 1]), b])
    loader = DataLoader(dataset, 3)
    assert next(iter(loader)).tolist() == [0, 1, 100]
    dataset.datasets[0].indices.reverse()
    dataset.datasets[1] = rows(folder, "y", [1, 0], where=lambda source: source["y"] != 100)
    assert next(iter(loader)).tolist() == [1, 0, 101]
    a.transform = torch.neg
    assert next(iter(loader)).tolist() == [-1, 0, 101]


def test_an_index_past_one_part_never_reads_the_next(folder):
    a, b = two_parts(folder, "y")
    with pytest.raises(IndexError):
        list(DataLoader(data.ConcatDataset([data.Subset(a, [0, len(a)]), b]), 3))


def test_an_empty_part(folder):
    a, b = two_parts(folder, "y")
    dataset = a.subset([]) + a + b.subset([])
    assert next(iter(DataLoader(dataset, 20, num_workers=1))).tolist() == list(range(9))


def centred(batch):
    return batch - batch.float().mean()


@LOADERS
@pytest.mark.parametrize("collate_fn", [None, torch.stack])
def test_batch_transform_sees_one_batch_from_the_parts_that_share_it(folder, loader, collate_fn):
    def first(dataset):
        return next(
            iter(loader(dataset, batch_sampler=[[0, 9, 2, 11]], collate_fn=collate_fn))
        ).tolist()

    a, b = two_parts(folder, "y", batch_transform=centred)
    assert first(a + b) == [-51, 49, -49, 51]
    assert first(a + b.subset(range(3), transform=torch.neg)) == [50, -50, 52, -52]
    b.batch_transform = lambda batch: centred(batch) * 10
    assert first(a + b) == [-1, -10, 1, 10]
    b.batch_transform = None
    assert first(a + b) == [-1, 100, 1, 102]


def test_batch_transform_through_stacks_and_over_shapes_that_differ(folder):
    a, b = two_parts(folder, "y", batch_transform=centred)
    (batch,) = next(iter(DataLoader(NESTINGS["stacks"](a, b), batch_sampler=[[0, 9]]))).values()
    assert batch.tolist() == [-50, 50]
    seen = []
    a, b = (
        rows(folder, key, [0], batch_transform=lambda batch: seen.append(batch.shape) or batch)
        for key in KEYS[:2]
    )
    b.batch_transform = a.batch_transform
    _, lengths = next(iter(DataLoader(a + b, batch_sampler=[[0, 9, 1]], collate_fn=PadCollate())))
    assert (lengths.tolist(), seen) == ([3, 6, 3], [(2, 3), (1, 6)])


def refuse_102(sample):
    if sample[1] == 102:
        raise OSError("No.")
    return sample


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["sum", "subsets", "stacks"])
def test_a_failure_names_its_sample_and_source(folder, name, workers):
    a, b = two_parts(folder)
    b.transform = refuse_102
    dataset, bad = NESTINGS[name](a, b), 6 if name == "subsets" else 11
    loader = DataLoader(
        dataset, batch_sampler=[[12, 0, bad, 1]], num_workers=workers, on_error="skip"
    )
    assert len(list(loader)) == 1
    assert {report.index for report in loader.failures} == {bad}
    assert "1.h5, row 2" in str(loader.failures[0])


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_in_workers(folder, method):
    keys = ("x", Column("y", file=lambda path: path))
    dataset = (rows(folder, keys, [2]) + rows(folder, keys, [2, 0])).subset(
        slice(3, None), transform=[list]
    )
    expected = list(data.DataLoader(in_torch(dataset), 8))
    assert_same(
        list(DataLoader(dataset, 8, num_workers=1, multiprocessing_context=method)), expected
    )
    for twin in (pickle.loads(pickle.dumps(dataset)), copy.deepcopy(dataset)):
        assert_same(list(data.DataLoader(twin, 8)), expected)


def banded(folder, number, cache_chunks=32):
    values = np.arange(5000) + 5000 * number
    path = folder / f"banded{number}.h5"
    if not path.exists():
        write(path, {"compression": "gzip", "chunks": (25,)}, y=values)
    return ConcatHDF5Dataset(path, "y", cache_bytes=cache_chunks * 25 * 8)


@pytest.mark.parametrize("name", ["sum", "subsets", "stack", "subclass"])
def test_block_shuffling_decodes_each_chunk_about_once(folder, name, monkeypatch):
    decoded = internals.spy(monkeypatch, "decode_chunk")
    a, b = banded(folder, 0), banded(folder, 1)
    dataset = {
        "sum": a + b,
        "subsets": data.Subset(a.subset(torch.randperm(5000)) + b, torch.randperm(10_000)),
        "stack": data.StackDataset(
            DeviceDataset(torch.arange(10_000), "cpu"), data.ConcatDataset([a, b])
        ),
        "subclass": type("Mine", (data.ConcatDataset,), {})([a, b]),
    }[name]
    batches = [
        batch[1] if name == "stack" else batch
        for batch in DataLoader(dataset, batch_sampler=blocks(dataset))
    ]
    assert torch.cat(batches).sort().values.tolist() == list(range(10_000))
    assert len(decoded) < 1.1 * 400


def blocks(dataset):
    return BlockShuffleSampler(dataset, 50, num_workers=0)


def test_block_shuffling_spreads_a_part_that_has_no_blocks(folder):
    batches = list(blocks(banded(folder, 0) + DeviceDataset(torch.arange(5003), "cpu")))
    assert sorted(index for batch in batches for index in batch) == list(range(10_003))
    assert sum(min(batch) < 5000 <= max(batch) for batch in batches) > 190
    with pytest.raises(TypeError, match="ConcatDataset"):
        blocks(data.ConcatDataset([range(4)]))


def test_the_blocks_of_a_sum_do_not_depend_on_its_cache(folder):
    small, large = (blocks(banded(folder, 0, chunks) + rows(folder, "y")) for chunks in (32, 999))
    assert small.state_dict()["plan"] == large.state_dict()["plan"]
    assert "fully" in repr(large) and "fully" not in repr(small)


def test_speech_is_still_decoded_into_the_padded_batch(folder, monkeypatch):
    a, b = (SeqbinAudioDataset(folder / "a.jsonl") for _ in range(2))
    expected = PadCollate()([b[2], a[0]])
    internals.replace(monkeypatch, decode_apart_from_batch=None)
    assert_same(
        list(DataLoader(a + b.subset([1, 2]), batch_sampler=[[7, 0]], collate_fn=PadCollate())),
        [expected],
    )


def test_other_peoples_datasets_are_read_as_torch_reads_them():
    numbers = data.TensorDataset(torch.arange(4))
    dataset = data.StackDataset(data.Subset(numbers + numbers, [7, 0]))
    assert_same(list(DataLoader(dataset, 2)), list(data.DataLoader(dataset, 2)))


def test_a_changed_file_is_noticed_and_blamed_on_its_own_samples(tmp_path):
    a, b = (ConcatHDF5Dataset(write(tmp_path / f"{k}.h5", x=np.arange(4)), "x") for k in range(2))
    write(tmp_path / "1.h5", x=np.arange(9) + 50)
    dataset = a + b + ConcatHDF5Dataset(tmp_path / "1.h5", "x")
    batches = iter(DataLoader(dataset, batch_sampler=[[8, 1], [0, 8, 5, 1]]))
    assert next(batches).tolist() == [50, 1]
    with pytest.raises(DataError, match=r"1\.h5 was changed") as caught:
        next(batches)
    assert "while loading sample 5" in caught.value.__notes__[0]


def test_the_members_of_a_stack_notice_a_changed_file_in_every_batch(tmp_path):
    path = write(tmp_path / "a.h5", x=np.arange(4))
    old = ConcatHDF5Dataset(path, "x")
    begun = iter(DataLoader(data.StackDataset(old, old)))
    assert list(map(int, next(begun))) == [0, 0]
    new = ConcatHDF5Dataset(write(path, x=np.arange(4), y=np.arange(4)), "x")
    for stale in (begun, DataLoader(data.StackDataset(new, old)), DataLoader(old)):
        with pytest.raises(DataError, match="was changed"):
            next(iter(stale))


def test_work_on_a_whole_part_is_blamed_on_no_sample(folder):
    def fail(batch):
        raise OSError("No.")

    dataset = rows(folder, "y", [0], transform=torch.neg, batch_transform=fail) + rows(folder, "y")
    with pytest.raises(OSError, match="No") as caught:
        list(DataLoader(dataset, batch_sampler=[[9, 0]]))
    assert (
        "while loading" in caught.value.__notes__[0]
        and "loading sample " not in caught.value.__notes__[0]
    )


@LOADERS
def test_a_sum_refuses_an_index_as_torchs_does(folder, loader):
    dataset = rows(folder, "y", [0]) + rows(folder, "y", [1])
    for index, error in ((len(dataset), IndexError), (-len(dataset) - 1, ValueError)):
        with pytest.raises(error):
            list(loader(dataset, batch_sampler=[[0, index]]))


def test_a_member_of_a_stack_gets_its_own_getitems_called(folder):
    dataset = data.StackDataset(rows(folder, "y"), rows(folder, "y", kind=Reversed))
    ((ours, theirs),) = DataLoader(dataset, batch_sampler=[[0, 1, 2]])
    assert (ours.tolist(), theirs.tolist()) == ([0, 1, 2], [2, 1, 0])
