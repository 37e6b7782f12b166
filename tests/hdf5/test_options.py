"""Windows, filters, alignment and the other options, against a plain loop over h5py."""

import pickle
import random

import h5py
import numpy as np
import pytest
import torch
from torch.utils import data

from tests import internals
from tests.hdf5.files import refused_unless, shards, write
from tests.helpers import assert_same
from torchdata_ext import (
    BucketBatchSampler,
    Column,
    ConcatHDF5Dataset,
    DataError,
    DataLoader,
    PadCollate,
)

STORAGE = [
    {},
    {},
    {"chunks": True},
    {"compression": "gzip"},
    {"fletcher32": True},
    {"scaleoffset": 0},
]


def random_column(rng, name, window):
    own = rng.choice([None, None, 1, 3, range(-2, 2), range(-4, 5, 3), range(2, 4)])
    pad = rng.choice([None, "edge", -1]) if own or window else None
    return Column(
        name,
        window=own,
        pad=pad,
        align=rng.choice([None, "linspace"]),
        axis=rng.choice([0, 0, 1, -1]),
    )


def by_hand(sources, columns, window, stride, filtered):
    """`sources` hold arrays with the sample axis first, already aligned."""
    ranges = {
        n: range(w) if isinstance(w := c.window or window, int) else w for n, c in columns.items()
    }
    fitting = [0, *(row for n, c in columns.items() if c.pad is None for row in ranges[n] or ())]
    for number, source in enumerate(sources):
        length = len(source["keep"])
        for start in range(-min(fitting), length - max(fitting), stride):
            used = [start + row for rows in ranges.values() for row in rows or ()]
            edged = [row for n, c in columns.items() if c.pad == "edge" for row in ranges[n]]
            used += np.clip(start + np.array(edged, int), 0, length - 1).tolist()
            if filtered and not all(
                source["keep"][row] for row in [start, *used] if 0 <= row < length
            ):
                continue
            sample = {}
            for name, column in columns.items():
                rows = start + np.array(ranges[name] or 0)
                sample[name] = torch.tensor(source[name][rows.clip(0, length - 1)])
                if column.pad is not None:
                    sample[f"{name}_mask"] = inside = torch.tensor((rows >= 0) & (rows < length))
                    if column.pad != "edge":
                        sample[name][~inside] = column.pad
            yield {**sample, "source": torch.tensor(number), "row": torch.tensor(start)}


@pytest.mark.parametrize("seed", range(250))
def test_generated_options(tmp_path, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    window, stride, filtered = (
        rng.choice([None, None, 1, 4]),
        rng.choice([1, 1, 3]),
        rng.random() < 0.5,
    )
    columns = {name: random_column(rng, name, window) for name in "ab"}
    sources = []
    for file_number in range(2):
        with h5py.File(tmp_path / f"{file_number}.h5", "w") as file:
            for group_number in (2, 10):
                length, group = (
                    rng.choice([1, 3, 25, 40]),
                    file.create_group(f"data/demo_{group_number}"),
                )
                source = {"keep": numbers.random(length) < 0.85}
                group["keep"] = source["keep"]
                for name, column in columns.items():
                    rows = (
                        rng.choice([1, 7, 5 * length]) if column.align and name != "a" else length
                    )
                    values = numbers.integers(1000, size=(rows, 3, 2))
                    options = dict(rng.choice(STORAGE))
                    stored = np.moveaxis(values, 0, column.axis)
                    if options:
                        options["chunks"] = tuple(rng.randint(1, size) for size in stored.shape)
                    group.create_dataset(name, data=stored, **options)
                    source[name] = values[np.linspace(0, rows - 1, length).astype(int)]
                sources.append(source)
    keys = {**columns, "source": Column.SOURCE, "row": Column.ROW}
    where = (lambda source: source["keep"]) if filtered else None
    expected = list(by_hand(sources, columns, window, stride, filtered))
    with refused_unless(expected):
        dataset = ConcatHDF5Dataset(
            tmp_path,
            keys,
            groups="data/demo_*",
            window=window,
            stride=stride,
            where=where,
            mmap=seed % 3 > 0,
        )
    if expected:
        assert len(dataset) == len(expected)
        order = [rng.randrange(len(expected)) for _ in range(40)]
        assert_same(dataset[order[0]], expected[order[0]])
        assert_same(dataset[:], data.default_collate(expected))
        assert_same(
            next(iter(DataLoader(dataset, 40, sampler=order))),
            data.default_collate([expected[k] for k in order]),
        )
        assert_same(dataset.column("b")[order], np.stack([expected[k]["b"] for k in order]))


def test_linspace_is_numpys_to_the_last_bit(tmp_path):
    for rows, main in [(50, 50), (11, 51), (1002, 78), (263583, 52722), (3, 99)]:
        path = write(tmp_path / f"{rows}.h5", main=np.zeros(main, "u1"), log=np.arange(rows))
        got = ConcatHDF5Dataset(path, ("main", Column("log", align="linspace"))).column("log")[:]
        assert_same(got, np.linspace(0, rows - 1, main).astype(int))


def test_where_reads_only_what_it_touches_and_is_not_kept(tmp_path):
    path = write(
        tmp_path / "a.h5",
        x=np.arange(4),
        split=["train", "test", "train", "test"],
        other=[1, 1, 0, 0],
    )
    seen = []

    def where(source):
        seen.append(list(source))
        return (source["split"] == "train") & (source["other"] == 1)

    dataset = ConcatHDF5Dataset(path, ("x", "split"), where=where)
    assert_same(pickle.loads(pickle.dumps(dataset))[:], (torch.tensor([0]), ["train"]))
    assert seen == [["x", "split"]]
    with pytest.raises(DataError, match=r"no samples, since where= leaves no row in .*a\.h5"):
        ConcatHDF5Dataset(path, "x", where=lambda source: False)
    with pytest.raises(
        ValueError, match=r"one bool for each of the 4 rows of .*a\.h5, but it gave int64\[2\]"
    ):
        ConcatHDF5Dataset(path, "x", where=lambda source: [0, 1])


def test_a_mask_pairs_with_its_value_outside_a_dict(tmp_path):
    path = write(tmp_path / "a.h5", x=[1, 2], s=["a", "b"])
    padded = Column("x", window=2, pad=0)
    pair = (torch.tensor([2, 0]), torch.tensor([True, False]))
    assert_same(ConcatHDF5Dataset(path, padded)[1], pair)
    dataset = ConcatHDF5Dataset(path, (padded, "x"))
    assert_same(dataset[1], (pair, torch.tensor(2)))
    assert_same(next(iter(DataLoader(dataset, 2))), data.default_collate([dataset[0], dataset[1]]))
    assert ConcatHDF5Dataset(path, Column("s", window=2, pad="edge"))[1][0] == ["b", "b"]


def test_values_per_source(tmp_path):
    for number, width in enumerate((3, 5)):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["slices"], file["mask"] = (
                np.full((2, 4, width), number, "c8"),
                np.ones(width, "f4"),
            )
            file["header"], file["scale"] = (
                f"<xml>{number}",
                np.array(number + 1, (">i2", "f4")[number]),
            )
            file.attrs.update(
                max=number / 2, patient=("é", np.bytes_(b"b"))[number], box=[number, 9]
            )
            file["slices"].attrs["unit"] = "T"
    keys = {
        "slice": Column("slices", ragged=True),
        "mask": Column("mask", whole=True, ragged=True),
        **{name: Column(name, whole=True) for name in ("header", "scale")},
        **{name: Column(".", attribute=name) for name in ("max", "patient", "box")},
        "unit": Column("slices", attribute="unit"),
    }
    dataset = ConcatHDF5Dataset(tmp_path, keys)
    expected = {
        "slice": torch.ones(4, 5, dtype=torch.cfloat),
        "mask": torch.ones(5),
        "header": "<xml>1",
    }
    expected |= {"scale": torch.tensor(2.0), "max": torch.tensor(0.5).double(), "patient": "b"}
    assert_same(dataset[3], expected | {"box": torch.tensor([1, 9]), "unit": "T"})
    batch = dataset[[3, 0]]
    assert ([one.shape for one in batch["slice"]], batch["patient"]) == (
        [(4, 5), (4, 3)],
        ["b", "é"],
    )
    assert dataset.lengths("mask").tolist() == [3, 3, 5, 5]
    assert str(dataset.sources[1]) == str(tmp_path / "1.h5")
    with pytest.raises(DataError, match=r"'mask' in .*0\.h5 has the shape \(3,\).*ragged=True"):
        ConcatHDF5Dataset(tmp_path, Column("mask", whole=True))
    with pytest.raises(DataError, match=r"no attribute 'min'\. It has 'box', 'max', 'patient'"):
        ConcatHDF5Dataset(tmp_path, Column(".", attribute="min"))


@pytest.mark.parametrize("form", ["dataset", "group", "vlen"])
def test_variable_lengths_bucket_and_pad(tmp_path, form):
    lengths = [5, 1, 0, 9, 2, 8]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, length in enumerate(lengths):
            options = {"compression": "gzip"} if number % 2 else {}
            if form == "vlen":
                file.require_dataset("x", (6,), h5py.vlen_dtype("f4"))[number] = np.full(
                    length, number
                )
            else:
                name = f"u{number}" + "/x" * (form == "group")
                file.create_dataset(name, data=np.full(length, number, "f4"), **options)
    key = (
        "x"
        if form == "vlen"
        else Column("." if form == "dataset" else "x", whole=True, ragged=True)
    )
    dataset = ConcatHDF5Dataset(tmp_path, {"x": key}, groups=None if form == "vlen" else "u*")
    assert dataset.lengths("x").tolist() == lengths
    batches = BucketBatchSampler(dataset.lengths("x"), batch_size=3, num_buckets=1, shuffle=False)
    short, _ = DataLoader(dataset, batch_sampler=batches, collate_fn=PadCollate(), num_workers=1)
    assert_same(
        short, {"x": torch.tensor([[0.0, 0], [1, 0], [4, 4]]), "x_lengths": torch.tensor([0, 1, 2])}
    )


def test_groups(tmp_path):
    write(
        tmp_path / "a.h5", **{"d/e10/x": [3], "d/e2/x": [1, 2], "d/[a]/x": [7], "mask/train": [0]}
    )
    write(tmp_path / "b.h5")
    assert ConcatHDF5Dataset(tmp_path, groups="/d/e*")[:]["x"].tolist() == [1, 2, 3]
    assert ConcatHDF5Dataset(tmp_path, groups=["d/e10/x", "d/[a]/x"])[:].tolist() == [3, 7]
    with pytest.raises(DataError, match=r"matches 'demo_\*'\. .*a\.h5 has 'd/\[a\]/x', 'd/e10/x'"):
        ConcatHDF5Dataset(tmp_path, "x", groups="demo_*")
    write(tmp_path / "c.h5", **{"other/x": [1]})
    with pytest.raises(
        DataError, match=r"Nothing matches groups= in 1 of 3 files, such as .*c\.h5"
    ):
        ConcatHDF5Dataset(tmp_path, "x", groups="d/e*")


def test_companions_and_dtypes(tmp_path):
    first = write(tmp_path / "a_x.h5", x=np.array([2**40, 1]))
    second = write(tmp_path / "b_x.h5", x=np.array([0.5], "f4"))
    write(tmp_path / "a_y.h5", y=[1, 0])
    labels = Column(
        "y", file=lambda path: path.with_name(path.name.replace("_x", "_y")), dtype=torch.bool
    )
    assert_same(ConcatHDF5Dataset(first, ("x", labels))[:][1], torch.tensor([True, False]))
    with pytest.raises(FileNotFoundError, match=r"b_y\.h5 is missing.*for .*b_x\.h5"):
        ConcatHDF5Dataset(second, ("x", labels))
    with pytest.raises(DataError, match=r"Column\(dtype=\.\.\.\)"):
        ConcatHDF5Dataset([first, second], "x")
    assert ConcatHDF5Dataset([first, second], Column("x", dtype="f8"))[:].tolist() == [
        2**40,
        1,
        0.5,
    ]


def test_compound_fields_are_promoted(tmp_path):
    write(tmp_path / "a.h5", t=np.array([(1, b"a")], [("n", "u1"), ("s", "S1")]))
    write(tmp_path / "b.h5", t=np.array([(-300, b"long")], [("n", ">i2"), ("s", "S4")]))
    assert_same(
        ConcatHDF5Dataset(tmp_path, "t")[:],
        {"n": torch.tensor([1, -300]).short(), "s": ["a", "long"]},
    )


@pytest.mark.parametrize("loader", [data.DataLoader, DataLoader])
@pytest.mark.parametrize("collate", [None, lambda samples: data.default_collate(samples)])
def test_transforms(tmp_path, loader, collate):
    paths, x, y = shards(tmp_path)
    each, whole = (
        (lambda sample: (sample[0] + 1, int(sample[1]))),
        (lambda batch: (batch[0] * 2, batch[1])),
    )
    for options, expected in (
        ({"transform": each}, x + 1),
        ({"batch_transform": whole}, x * 2),
        ({"transform": each, "batch_transform": whole}, (x + 1) * 2),
    ):
        dataset = ConcatHDF5Dataset(paths, ("x", "y"), **options)
        assert_same(dataset[7][0], expected[7])
        assert_same(dataset[5:15], (expected[5:15], y[5:15]))
        assert_same(next(iter(loader(dataset, 12, collate_fn=collate))), [expected[:12], y[:12]])
        assert_same(dataset.column("x")[7], x[7].numpy())


def test_a_failing_transform_names_its_file_and_row(tmp_path):
    dataset = ConcatHDF5Dataset(shards(tmp_path)[0], "y", transform=lambda y: 1 // (int(y) - 13))
    with pytest.raises(ZeroDivisionError, match=r"sample 13 \(.*1\.h5, row 3\)"):
        list(DataLoader(dataset, 8, num_workers=1))


def test_a_dataset_says_how_it_reads(tmp_path):
    paths, _, _ = shards(tmp_path, mixed=True)
    dataset = ConcatHDF5Dataset(paths, {"<b>": "x"})
    assert len(internals.read_paths(dataset)) == 3
    assert (
        dataset.column("<b>").read_path
        == "direct; direct, decoded and cached; h5py, because it is filtered by bzip2"
    )
    assert "30 samples from 3 files" in repr(dataset) and "float32[4]" in repr(dataset)
    assert "&lt;b&gt;" in dataset._repr_html_() and "<b>" not in dataset._repr_html_()


@pytest.mark.parametrize(
    "make",
    [
        lambda path: ConcatHDF5Dataset(path, "x", window=0),
        lambda path: ConcatHDF5Dataset(path, "x", stride=0),
        lambda path: ConcatHDF5Dataset(path, []),
        lambda path: ConcatHDF5Dataset(path, Column("x", pad=0)),
        lambda path: ConcatHDF5Dataset(path, Column("x", window=2, pad=-1)),
        lambda path: ConcatHDF5Dataset(path, Column("x", whole=True), window=2),
        lambda path: ConcatHDF5Dataset(path, Column("x", axis=1)),
        lambda path: ConcatHDF5Dataset(path, {"x": Column("x", window=2, pad=0), "x_mask": "x"}),
        lambda _: Column("x", whole=True, window=2),
        lambda _: Column("x", align="nearest"),
        lambda _: Column("x", dtype=torch.bfloat16),
    ],
)
def test_wrong_options(tmp_path, make):
    with pytest.raises(ValueError, match=r"window|stride|keys|pad|axis|_mask|align|dtype"):
        make(write(tmp_path / "a.h5", x=np.arange(4, dtype="u1")))
