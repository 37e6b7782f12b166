"""`select`, patches and `column()[...]` against NumPy, on every read path, and what they leave
unread.
"""

import contextlib
import functools
import itertools
import os
import pickle
import random
import tracemalloc

import h5py
import hdf5plugin
import numpy as np
import pytest
import torch
from torch.utils import data

from tests import internals
from tests.hdf5.files import THROUGH_H5PY, refused_unless, write
from tests.helpers import assert_same, bytes_read
from torchdata_ext import BlockShuffleSampler, Column, ConcatHDF5Dataset, DataError, DataLoader

STORAGE = {
    "contiguous": None,
    "external": None,
    "plain": {},
    "gzip": {"compression": "gzip", "shuffle": True},
    "blosc": dict(hdf5plugin.Blosc()),
    "bzip2": THROUGH_H5PY,
}


def store(rng, file, name, values, axis=0):
    """Write the values in a random layout, and return them as they then read, since some chunks
    stay unwritten.
    """
    stored, kind = np.moveaxis(values, 0, axis), rng.choice(list(STORAGE))
    options = STORAGE[kind]
    if options is None or not values.size:
        external = (
            [(f"{file.filename}.{name}", 0, values.nbytes)]
            if kind == "external" and values.size
            else None
        )
        file.create_dataset(name, data=stored, external=external)
        return values
    chunks = tuple(
        rng.choice([1, size, rng.randint(1, size), rng.randint(1, size)]) for size in stored.shape
    )
    dataset = file.create_dataset(
        name, stored.shape, stored.dtype, chunks=chunks, fillvalue=3, **options
    )
    written = np.s_[..., : stored.shape[-1] // 2 if rng.random() < 0.2 else None]
    dataset[written] = stored[written]
    return np.moveaxis(dataset[...], axis, 0)


def random_step(rng, size):
    start, stop = (rng.choice([None, rng.randint(-size, size)]) for _ in range(2))
    places = [rng.randrange(-size, size) for _ in range(2)]
    mask = np.array([rng.random() < 0.4 for _ in range(size)])
    sliced = [slice(None), slice(start, stop), slice(start, None, rng.choice([2, 3, 7, -1, -2]))]
    return rng.choice([*sliced, *sliced, places[0], places, mask, np.array([places, places[::-1]])])


def random_index(rng, shape):
    """Return an index that NumPy takes."""
    while True:
        steps = [random_step(rng, size) if size else slice(None) for size in shape]
        cut = rng.randint(0, len(steps))
        steps = rng.choice(
            [steps, steps[:cut], [..., *steps[cut:]], [*steps[:cut], ..., *steps[cut:]]]
        )
        if rng.random() < 0.2:
            steps.insert(rng.randint(0, len(steps)), None)
        try:
            np.empty(shape)[tuple(steps)]
        except IndexError:
            continue
        return tuple(steps)


@pytest.fixture
def rng(seed, monkeypatch):
    """A seeded generator, with limits so small that tiny files take every branch."""
    rng = random.Random(seed)
    internals.replace(monkeypatch, note_batch=internals.misread_as_cold(rng))
    for name in [
        "near_boxes",
        "strided_gap",
        "strided_span",
        "boxes_at_once",
        "many_cache_keys",
        "cache_scratch_bytes",
    ]:
        if rng.random() < 0.5:
            internals.replace(monkeypatch, **{name: rng.choice([1, 10, 100])})
    return rng


def limits(rng):
    return {"mmap": rng.random() < 0.6, "cache_bytes": rng.choice([0, 3000, 1 << 20])}


def check(rng, dataset, name, expected):
    assert len(dataset) == len(expected)
    column = dataset.column(name)
    assert column.shape == expected.shape
    assert_same(column[:], expected)
    for _ in range(6 * bool(len(expected))):
        order = [rng.randrange(len(expected)) for _ in range(rng.choice([1, 9]))]
        assert_same(dataset[order][name], torch.from_numpy(expected[order]))
        some = slice(order[0], order[0] + rng.randint(1, 9))
        assert_same(dataset[some][name], torch.from_numpy(expected[some]))
        index = random_index(rng, expected.shape)
        assert_same(column[index], expected[index], repr(index))


@pytest.mark.filterwarnings("ignore:.*BlockShuffleSampler")
@pytest.mark.parametrize("seed", range(120))
def test_generated_selects(tmp_path, rng):
    row_shape, dtype = (
        rng.choice([(9,), (5, 11), (4, 3, 8), (2, 1, 3, 5)]),
        rng.choice(["u1", ">i2", "f4", "f8"]),
    )
    axis, sources = rng.choice([0, 0, 1, -1]), []
    for number in range(rng.randint(1, 3)):
        values = (
            np.random.default_rng(number)
            .integers(250, size=(rng.choice([1, 6, 17]), *row_shape))
            .astype(dtype)
        )
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            sources.append(
                store(rng, file, "x", values, axis).astype(values.dtype.newbyteorder("="))
            )
    select, window = (
        rng.choice([None, *[random_index(rng, row_shape)] * 3]),
        rng.choice([None, 2, range(0, 4, 3)]),
    )
    column = Column("x", select=select, axis=axis, window=window)
    rows, expected = np.array(range(window) if window == 2 else window or 0), []
    with refused_unless(has_samples := max(map(len, sources)) > rows.max()):
        dataset = ConcatHDF5Dataset(str(tmp_path / "*.h5"), {"x": column}, **limits(rng))
    if not has_samples:
        return
    for source in sources:
        picked = np.stack([row[select or ()] for row in source])
        expected.append(picked[np.add.outer(np.arange(len(source) - rows.max()), rows)])
    check(rng, dataset, "x", np.concatenate(expected))
    twice = pickle.loads(pickle.dumps(dataset)) + dataset.subset(slice(None, None, -1))
    whole = np.concatenate([*expected, np.concatenate(expected)[::-1]])
    index = random_index(rng, whole.shape)
    assert_same(twice.column("x")[index], whole[index], repr(index))
    assert_same(next(iter(DataLoader(twice, len(whole))))["x"], torch.from_numpy(whole))


def starts(size, window, stride, cover):
    found = list(range(0, size - window + 1, stride))
    return found + [size - window] * bool(cover and found and found[-1] != size - window)


@pytest.mark.filterwarnings("ignore:.*BlockShuffleSampler")
@pytest.mark.parametrize("seed", range(120))
def test_generated_patches(tmp_path, rng):
    window = tuple(rng.randint(1, 4) for _ in range(rng.randint(1, 3)))
    stride = rng.choice([rng.randint(1, 3), tuple(rng.randint(1, 5) for _ in window)])
    cover, continuous, filtered = (rng.random() < share for share in (0.5, 0.3, 0.3))
    select, axis, sources = (
        rng.choice([None, np.s_[1::2], np.s_[..., [2, 0]]]),
        rng.choice([0, 0, 2]),
        [],
    )
    for number in range(rng.randint(1, 3)):
        least = 3 if rng.random() < 0.2 else 4  # Some sources are too small for the window.
        sides = (6, 7) if continuous else (rng.randint(least, 9), rng.randint(least, 9))
        shape = (rng.choice([0, 2 if least == 3 else 4, 7, 9]), *sides)
        numbers = np.random.default_rng(number)
        raw = numbers.integers(
            250, size=(shape[0], shape[1] * (1 + (select == np.s_[1::2])), shape[2], 3), dtype="u1"
        )
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            raw = store(rng, file, "raw", raw, axis)[(slice(None), *np.index_exp[select or ()])]
            labels = store(rng, file, "labels", numbers.integers(9, size=shape))
            file["keep"] = keep = numbers.random(shape[0]) < (0.9 if filtered else 1)
        sources.append((raw, labels, keep, np.full(shape[0], number), np.arange(shape[0])))
    if continuous:
        sources = [tuple(map(np.concatenate, zip(*sources, strict=True)))]
    expected = []
    for raw, labels, keep, numbers, rows in sources:
        strides = stride if isinstance(stride, tuple) else [stride] * len(window)
        for origin in itertools.product(*map(starts, labels.shape, window, strides, [cover] * 3)):
            region = tuple(
                slice(first, first + size) for first, size in zip(origin, window, strict=True)
            )
            if keep[region[0]].all():
                place = np.array([rows[origin[0]], *origin[1:]])
                expected.append(
                    (raw[region], labels[region], keep[region[0]], place, numbers[origin[0]])
                )
    ragged = len(window) < 3 and not continuous
    keys = {
        "raw": Column("raw", select=select, axis=axis, ragged=ragged),
        "labels": Column("labels", ragged=ragged),
    }
    keys |= {"keep": "keep", "origin": Column.ROW, "source": Column.SOURCE}
    options = {
        "window": window,
        "stride": stride,
        "cover": cover,
        "continuous": continuous,
        **limits(rng),
    }
    where = (lambda source: source["keep"]) if filtered else None
    has_small = any(
        keep.any() and np.less(labels.shape[: len(window)], window).any()
        for _, labels, keep, *_ in sources
    )
    with refused_unless(is_sound := expected and not (has_small and (cover or len(window) > 1))):
        dataset = ConcatHDF5Dataset(str(tmp_path / "*.h5"), keys, where=where, **options)
    if not is_sound:
        return
    assert len(dataset) == len(expected)
    for name, values in zip(keys, zip(*expected, strict=True), strict=False):
        if ragged and name in ("raw", "labels"):
            assert_same(dataset[:][name], [torch.tensor(value) for value in values])
        else:
            check(rng, dataset, name, np.stack(values))
    batches = BlockShuffleSampler(dataset, 7)
    assert sorted(index for batch in batches for index in batch) == list(range(len(expected)))


@pytest.mark.parametrize("seed", range(60))
def test_generated_series(tmp_path, rng):
    """Continuous windows over several files are those of one file that has all the rows."""
    x, lengths = np.arange(120).reshape(60, 2), sorted(rng.randint(0, 60) for _ in range(4))
    keep = np.random.default_rng(rng.getrandbits(8)).random(60) < 0.9
    for number, (some, kept) in enumerate(
        zip(np.split(x, lengths), np.split(keep, lengths), strict=True)
    ):
        write(
            tmp_path / f"part{number}.h5",
            rng.choice([None, {"compression": "gzip"}]),
            x=some,
            keep=kept,
        )
    own = Column(
        "x",
        window=rng.choice([1, 25, range(-3, 2), range(1, 9, 4)]),
        pad=rng.choice([None, "edge", -1]),
    )
    where, window = rng.choice([None, lambda source: source["keep"]]), rng.choice([None, 4])
    options = {
        "window": window,
        "stride": rng.randint(1, 5),
        "cover": rng.random() < 0.5,
        "where": where,
    }
    one = None
    with contextlib.suppress(DataError):
        one = ConcatHDF5Dataset(
            write(tmp_path / "all.h5", x=x, keep=keep), {"x": "x", "own": own}, **options
        )
    with refused_unless(one):
        series = ConcatHDF5Dataset(
            str(tmp_path / "part*"), {"x": "x", "own": own}, continuous=True, **options
        )
    if one is None:
        assert where is not None  # Nothing else can leave 60 rows without a window.
        return
    assert_same(series[:], one[:])
    check(rng, series, "own", one.column("own")[:])
    assert_same(
        next(iter(DataLoader(series + series, 999))), next(iter(DataLoader(one + one, 999)))
    )


def test_cover_with_rows_and_with_padding(tmp_path):
    path = write(tmp_path / "a.h5", x=np.arange(10))
    assert ConcatHDF5Dataset(path, "x", window=4, stride=4, cover=True)[:][:, 0].tolist() == [
        0,
        4,
        6,
    ]
    assert ConcatHDF5Dataset(path, "x", window=4, stride=3, cover=True)[:][:, 0].tolist() == [
        0,
        3,
        6,
    ]
    assert ConcatHDF5Dataset(path, Column("x", pad=0), window=4, stride=4, cover=True)[:][0][
        :, 0
    ].tolist() == [0, 4, 8]
    with pytest.raises(
        DataError, match=r"1 of 2 sources would give no sample: .*b\.h5 has the size \[3\].*pad="
    ):
        ConcatHDF5Dataset(
            [path, write(tmp_path / "b.h5", x=np.arange(3))], "x", window=4, cover=True
        )


def test_printing_says_what_the_boundaries_cost(tmp_path):
    paths = [write(tmp_path / f"{k}.h5", x=np.zeros((10, 6))) for k in range(3)]
    assert "cost 6 windows" in repr(ConcatHDF5Dataset(paths, "x", window=4))
    assert "cost 30 windows" in repr(ConcatHDF5Dataset(paths, "x", window=(4, 2)))
    for options in (
        {},
        {"window": 4, "continuous": True},
        {"window": (1, 5)},
        {"window": 5, "stride": 5},
    ):
        assert "cost" not in repr(ConcatHDF5Dataset(paths, "x", **options)).replace(
            str(tmp_path), ""
        )


def test_a_window_that_crosses_into_a_truncated_file(tmp_path):
    paths = [write(tmp_path / f"{k}.h5", x=np.ones(10)) for k in range(2)]
    dataset = ConcatHDF5Dataset(paths, "x", window=4, continuous=True)
    dataset[8]
    with open(paths[1], "r+b") as file:
        file.truncate(paths[1].stat().st_size - 75)
    with pytest.raises(DataError, match=r"1\.h5 (was|is) truncated"):
        dataset[8]


@pytest.mark.parametrize("kind", ["contiguous", "plain", "gzip", "bzip2"])
@pytest.mark.parametrize("left", [0, 0.9])
def test_regions_of_a_truncated_file(tmp_path, kind, left):
    options = STORAGE[kind] is not None and {"chunks": (4, 16, 16), **STORAGE[kind]}
    path = write(tmp_path / "a.h5", options, x=np.ones((8, 64, 64)))
    patches = ConcatHDF5Dataset(path, "x", window=np.array([2, 8, 8]), cache_bytes=0)
    rows = ConcatHDF5Dataset(path, "x", cache_bytes=0)
    reads = [
        lambda: patches[[-1, 0]],
        lambda: rows.column(0)[6:, -3:, ::2],
        lambda: rows[6:],
        lambda: rows[7],
    ]
    assert all(read().all() for read in reads * 5)  # By now the file is mapped.
    os.truncate(path, int(left * path.stat().st_size))
    for read in reads:
        with pytest.raises(DataError, match="truncated"):
            read()


def test_each_column_may_have_its_own_patch(tmp_path):
    u, nu = np.arange(2 * 8 * 3).reshape(2, 8, 3), np.array([[0.1, 1], [0.2, 2]])
    path = write(tmp_path / "a.h5", u=u, nu=nu)
    keys = ("u", Column("u", window=(1, range(5, 6))), Column("nu", window=1), Column.ROW)
    dataset = ConcatHDF5Dataset(path, keys, window=(1, 5))
    assert len(dataset) == 6
    assert_same(dataset[4], tuple(map(torch.tensor, (u[1:, 1:6], u[1:, 6:7], nu[1:], [1, 1]))))
    with pytest.raises(
        DataError, match=r"axis 1, where 'u' in .* has 8 values but 'nu' in .* has 2.*window=1"
    ):
        ConcatHDF5Dataset(path, ("u", "nu"), window=(1, 2))


def test_parts_of_text_array_types_and_whole_datasets(tmp_path):
    numbers, text = (
        np.arange(6 * 4 * 5).reshape(6, 4, 5),
        np.array([["a", "b", "c"], ["d", "é", "f"]], object),
    )
    volume = np.arange(40**3).reshape(40, 40, 40)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("arrays", (6, 4), np.dtype((np.int64, (5,))), compression="gzip")[
            ...
        ] = numbers
        file.create_dataset("text", data=text, dtype=h5py.string_dtype())
        file["volume"] = volume
    assert_same(
        ConcatHDF5Dataset(tmp_path, "arrays").column(0)[1:, ::2, [4, 0]], numbers[1:, ::2, [4, 0]]
    )
    assert ConcatHDF5Dataset(tmp_path, Column("text", select=np.s_[:0:-1]))[1] == ["f", "é"]
    whole = ConcatHDF5Dataset(tmp_path, Column("volume", whole=True)).column(0)
    assert_same(whole[0, 3:9:2, [30, 7], 5], volume[None][0, 3:9:2, [30, 7], 5])


@pytest.mark.parametrize("kind", ["contiguous", "plain", "gzip", "bzip2"])
def test_only_what_is_touched_is_read(tmp_path, kind):
    volume = np.random.default_rng(0).integers(250, size=(16, 256, 256), dtype="u1")
    path = write(
        tmp_path / "a.h5",
        STORAGE[kind] is not None and {"chunks": (8, 16, 16), **STORAGE[kind]},
        x=volume,
    )

    def opened(key="x", **options):
        dataset = ConcatHDF5Dataset(path, key, mmap=False, **options)
        dataset[-1]  # The first read also finds the chunks. This one shares none with those below.
        return dataset

    for source, index, expected in (
        (opened().column(0), np.s_[:4, 20:30, 40:50], volume[:4, 20:30, 40:50]),
        (
            (opened() + opened()).subset([19, 3]).column(0),
            np.s_[:, [0, 255], :9],
            volume[[3, 3]][:, [0, 255], :9],
        ),
        (opened(Column("x", select=np.s_[[200, 1], 7])), 5, volume[5, [200, 1], 7]),
        (opened(window=(4, 8, 8), stride=4), 0, volume[:4, :8, :8]),
    ):
        values, size = bytes_read(functools.partial(source.__getitem__, index))
        assert_same(np.asarray(values), expected)
        assert expected.size < size < 11_000  # A row has 65,536.


def test_patches_of_a_volume_of_ten_trillion_voxels(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        raw = file.create_dataset(
            "raw", (10_000, 31_630, 31_630), "u1", chunks=(64, 64, 64), compression="gzip"
        )
        raw[-1, -1, -1] = 7
    tracemalloc.start()
    dataset = ConcatHDF5Dataset(
        tmp_path, ("raw", Column.ROW), window=(32, 64, 64), cache_bytes=4 << 20
    )
    patch, origin = dataset[-1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(dataset) == 9969 * 31_567**2 and peak < 8 << 20
    assert (patch.sum(), patch[-1, -1, -1], origin.tolist()) == (7, 7, [9968, 31_566, 31_566])
    assert internals.read_paths(ConcatHDF5Dataset(tmp_path, "raw")) == {"H5pyChunk"}


def test_block_shuffling_shares_chunks_among_patches(tmp_path, monkeypatch):
    path = write(
        tmp_path / "a.h5", {"chunks": (8, 8, 8), "compression": 1}, x=np.zeros((64, 64, 64), "f4")
    )
    decoded = internals.spy(monkeypatch, "decode_patch_chunks")
    dataset = ConcatHDF5Dataset(
        path, "x", window=(4, 8, 8), stride=(2, 4, 4), cache_bytes=50 * 2048
    )
    assert (
        sum(
            map(
                len,
                DataLoader(dataset, batch_sampler=BlockShuffleSampler(dataset, 16, num_workers=0)),
            )
        )
        == 6975
    )
    # Plain shuffling: about 17,000.
    assert 512 <= sum(len(call.arguments[1]) for call in decoded) < 8 * 512
    roomy = ConcatHDF5Dataset(path, "x", window=(4, 8, 8), stride=2)
    assert "shuffles fully" in repr(BlockShuffleSampler(roomy, 16))


@pytest.mark.parametrize("loader", [data.DataLoader, DataLoader])
def test_patches_in_workers_put_a_volume_together_again(tmp_path, loader):
    volume = torch.rand(9, 21, 18)
    path = write(tmp_path / "a.h5", {"chunks": (4, 8, 8), "compression": 1}, x=volume.numpy())
    dataset, out = (
        ConcatHDF5Dataset(path, ("x", Column.ROW), window=(4, 8, 8), stride=(4, 8, 8), cover=True),
        volume * 0,
    )
    for patches, origins in loader(dataset, 5, num_workers=2):
        for patch, (z, y, x) in zip(patches, origins.tolist(), strict=True):
            out[z : z + 4, y : y + 8, x : x + 8] = patch
    assert_same(out, volume)


@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        (
            Column("x", select=np.s_[0, 0, 0]),
            {},
            r"select doesn't fit 'x' in .*\(5, 6\)\. Too many",
        ),
        (Column("x", select=np.s_[[0, 5]]), {}, "Index 5 is out of range"),
        (Column("x", select=np.s_[[0, 1], [0, 1, 2]]), {}, "select doesn't fit"),
        (Column("x", select=np.s_[[0, 1]]), {"window": (1, 2)}, "must be rising slices"),
        (Column("x", window=(1, 1, 1, 1)), {}, "has 4 axes, and its data 3"),
        ("x", {"window": (1, 1, 1, 1)}, "4 axes, but no key has more than 3"),
        ("x", {"window": (1, 2), "stride": (1, 1, 1)}, "stride has 3 axes, but the window has 2"),
        ("x", {"window": (1, 0)}, "window must be"),
        ("x", {"window": ()}, "window must be"),
        ("x", {"window": (1, 2), "stride": (1, 0)}, "stride must be"),
        (Column("x", ragged=True), {"window": 2, "continuous": True}, "ragged"),
    ],
)
def test_wrong_regions(tmp_path, key, options, message):
    with pytest.raises(ValueError, match=message):
        ConcatHDF5Dataset(write(tmp_path / "a.h5", x=np.zeros((4, 5, 6))), key, **options)


def test_columns_with_arrays_compare_and_hash():
    a, b = (Column("x", select=np.s_[:, np.arange(2000) == k], window=[1, 2]) for k in (1000, 1001))
    assert a != b and repr(a) != repr(b) and len({a, b, pickle.loads(pickle.dumps(a))}) == 2
    with pytest.raises(TypeError, match="NumPy index"):
        Column("x", select="name")
