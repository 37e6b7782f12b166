"""Windows over named axes give what NumPy's slices do, with every axis in its place."""

import itertools
import pickle
import random

import numpy as np
import pytest
import xarray

from tests.hdf5.files import STORAGES, padded, write
from tests.helpers import assert_same
from tests.internals.hdf5 import chunks_of
from torchdata_ext import BlockShuffleSampler, Column, ConcatHDF5Dataset, DataError

MARGIN = 12
WINDOWS = (range(2), range(3), range(-1, 2), range(0, 3, 2), range(1))
FAR_WINDOWS = (range(-5, 6, 3), range(6, 8), range(-9, -7))


def origins_of(sizes, window, stride, pad):
    places = []
    for size, span in zip(sizes, window, strict=True):
        low, high = (max(0, -span[0]), span[-1]) if pad is None else (0, 0)
        places.append(range(low, size - high, stride))
    return list(itertools.product(*places))


def patch_of(values, axes, window, origin, pad):
    values = padded(values, axes, MARGIN, pad or 0)
    for axis, span, at in zip(axes, window, origin, strict=True):
        values = values.take(np.array(span) + at + MARGIN, axis)
    return values


@pytest.mark.filterwarnings("ignore:.*BlockShuffleSampler")
@pytest.mark.parametrize("seed", range(300))
def test_generated_patches_over_named_axes(tmp_path, seed):
    rng = random.Random(seed)
    ndim = rng.randint(2, 4)
    axes = rng.sample(range(ndim), rng.randint(1, min(3, ndim)))
    pad, ragged = rng.choice([None, None, "edge", "reflect", -1]), rng.random() < 0.2
    window = tuple(rng.choice(WINDOWS + FAR_WINDOWS * (pad is not None)) for _ in axes)
    stride, dtype, whole = rng.randint(1, 3), rng.choice([None, "f8"]), rng.randint(2, 3)
    steps = [rng.choice([slice(None), slice(None), slice(1, None)]) for _ in range(ndim)]
    others = [axis for axis in range(ndim) if axis not in axes]
    if others:
        steps[rng.choice(others)] = rng.choice([slice(None), 1, [1, 0], slice(None, None, -1)])
    steps[axes[0]] = slice(None)
    select = None if rng.random() < 0.4 else tuple(steps[: axes[0]] + steps[axes[0] + 1 :])
    patches, masks, origins = [], [], []
    for number in range(2):
        least = 4 if pad is None else 2
        shape = [rng.randint(least, 5) if axis in axes else whole for axis in range(ndim)]
        values = np.random.default_rng(number).integers(999, size=shape, dtype="i4")
        write(tmp_path / f"{number}.h5", rng.choice(STORAGES)(shape), x=values)
        kept = list(range(ndim))
        if select is not None:
            values = values[tuple(steps)]
            kept = [axis for axis in kept if steps[axis] != 1]
        own = [kept.index(axis) for axis in axes]
        sizes = [values.shape[axis] for axis in own]
        real = np.ones([values.shape[axis] for axis in sorted(own)], bool)
        for origin in origins_of(sizes, window, stride, pad):
            patches.append(patch_of(values, own, window, origin, pad).astype(dtype or "i4"))
            masks.append(patch_of(real, np.argsort(np.argsort(own)), window, origin, None))
            origins.append(origin)
    given = tuple(axis - ndim * rng.randint(0, 1) for axis in axes)
    column = Column(
        "x", axis=given, window=window, pad=pad, select=select, dtype=dtype, ragged=ragged
    )
    dataset = ConcatHDF5Dataset(tmp_path, {"x": column}, stride=stride, mmap=rng.random() < 0.7)
    order = [rng.randrange(len(patches)) for _ in range(9)]
    assert_same([one.numpy() for one in dataset[:]["x"]], patches)
    assert_same([one.numpy() for one in dataset[order]["x"]], [patches[k] for k in order])
    assert_same(pickle.loads(pickle.dumps(dataset))[-1]["x"].numpy(), patches[-1])
    assert_same(dataset.column(Column.ROW)[:], np.array(origins))
    assert dataset.lengths("x").tolist() == list(map(len, patches))
    if pad is not None:
        assert_same(dataset[:]["x_mask"].numpy(), np.array(masks))
    if not ragged:
        assert dataset[[]]["x"].shape == (0, *patches[0].shape)
        part = (order, *(rng.choice([slice(None), slice(-1, None)]) for _ in patches[0].shape))
        assert_same(dataset.column("x")[part], np.array(patches)[part])
    assert sorted(itertools.chain(*BlockShuffleSampler(dataset, 5))) == list(range(len(patches)))


@pytest.mark.parametrize("storage", STORAGES)
def test_an_image_with_channels_and_a_halo_beside_its_label(tmp_path, storage):
    image = np.random.default_rng(0).random((2, 9, 10, 7), np.float32)
    label = (image.sum(0) > 1).astype("u1")
    path = write(tmp_path / "image.h5", storage(image.shape), image=image)
    labels = write(tmp_path / "label.h5", storage(label.shape), label=label)
    keys = {
        "halo": Column("image", axis=(1, 2, 3), window=(range(-2, 6),) * 3, pad="reflect"),
        "image": Column("image", axis=(1, 2, 3)),
        "label": Column("label", file=lambda _: labels),
    }
    tiles = ConcatHDF5Dataset(path, keys, window=(4, 4, 4), stride=4, cover=True)
    wide, batch = padded(image, (1, 2, 3), 2, "reflect"), tiles[:]
    assert batch["halo_mask"].shape == (18, 8, 8, 8)
    for k, (z, y, x) in enumerate(tiles.column(Column.ROW)[:]):
        assert_same(batch["halo"][k].numpy(), wide[:, z : z + 8, y : y + 8, x : x + 8])
        assert_same(batch["image"][k].numpy(), image[:, z : z + 4, y : y + 4, x : x + 4])
        assert_same(batch["label"][k].numpy(), label[z : z + 4, y : y + 4, x : x + 4])


def test_block_shuffling_tiles_the_named_axes(tmp_path):
    options = {"chunks": (1, 4, 8, 16), "compression": "gzip"}
    path = write(tmp_path / "a.h5", options, x=np.zeros((3, 16, 16, 32), "u1"))
    dataset = ConcatHDF5Dataset(path, Column("x", axis=(1, 2, 3)), window=(2, 2, 2), stride=2)
    chunks = dataset.column(Column.ROW)[:] // (4, 8, 16)
    assert_same(chunks_of(dataset, np.arange(len(dataset))), chunks @ (4, 2, 1))


def test_where_sees_rows_first_and_a_sum_is_read_as_one(tmp_path):
    values = np.arange(24).reshape(2, 6, 2)
    path = write(tmp_path / "a.h5", x=values)
    dataset = ConcatHDF5Dataset(
        path, Column("x", axis=(1,)), window=2, where=lambda rows: rows["x"][:, 0, 0] != 4
    )
    expected = np.stack([values[:, at : at + 2] for at in (0, 3, 4)])
    assert_same((dataset + dataset).column(0)[:], np.concatenate([expected, expected]))
    assert_same(ConcatHDF5Dataset(path, Column("x", axis=(1,)))[2].numpy(), values[:, 2])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis": (1, 2, 4)}, DataError, r"'x' in .*a\.h5 has 4 axes"),
        ({"axis": (4, 2, 3)}, DataError, r"a\.h5: 'x' .* no axis 4"),
        ({"axis": (1, 3, -1)}, DataError, r"'x' in .*a\.h5 has 4 axes"),
        ({"axis": (1, 2, 2)}, ValueError, "only once"),
        ({"axis": ("z", "y", "x")}, TypeError, "tuple of numbers"),
        ({"axis": (1, 2)}, ValueError, "window of 3 axes"),
        ({"axis": (1, 2, 3), "select": np.s_[:, 0]}, ValueError, "rising slices"),
    ],
)
def test_axes_that_do_not_fit_are_refused(tmp_path, options, error, message):
    path = write(tmp_path / "a.h5", x=np.zeros((2, 4, 4, 4)))
    with pytest.raises(error, match=message):
        ConcatHDF5Dataset(path, Column("x", **options), window=(2, 2, 2))


def test_a_crop_across_other_dimensions_is_refused_although_the_sizes_agree(tmp_path):
    fields = {
        "t": (("time", "level", "lat", "lon"), np.zeros((3, 4, 4, 4))),
        "t2m": (("time", "lat", "lon"), np.zeros((3, 4, 4))),
    }
    xarray.Dataset(fields).to_netcdf(tmp_path / "a.nc")
    with pytest.raises(DataError, match=r"along 'lat' in 't2m' in .*a\.nc.*axis="):
        ConcatHDF5Dataset(tmp_path, ["t", "t2m"], window=(1, 2, 2))
    keys = [Column("t", axis=(0, 2, 3)), "t2m"]
    assert ConcatHDF5Dataset(tmp_path, keys, window=(1, 2, 2))[0][0].shape == (1, 4, 2, 2)


def test_files_may_differ_in_the_coordinates_that_patches_slide_along_only(tmp_path):
    for name, level, lat in (("a", 500, 0), ("b", 500, 40), ("c", 850, 0)):
        field = (("time", "level", "lat"), np.zeros((3, 2, 4)))
        coordinates = {"level": [level, 1000], "lat": lat + np.arange(4)}
        xarray.Dataset({"t": field}, coordinates).to_netcdf(tmp_path / f"{name}.nc")
    column = Column("t", axis=(0, 2), window=(1, 2))
    assert len(ConcatHDF5Dataset(tmp_path / "[ab].nc", column)) == 18
    with pytest.raises(DataError, match="'level'"):
        ConcatHDF5Dataset(tmp_path / "[ac].nc", column)


def test_channels_first_beside_a_label_get_the_axes_that_they_need(tmp_path):
    path = write(tmp_path / "a.h5", raw=np.zeros((2, 4, 5, 6)), label=np.zeros((4, 5, 6)))
    with pytest.raises(DataError, match=r"'raw' has its channels first.*axis=\(1, 2, 3\)"):
        ConcatHDF5Dataset(path, ("label", "raw"), window=(2, 2, 2))


@pytest.mark.parametrize("has_names", [False, True])
def test_a_static_field_beside_a_crop_is_told_how_to_share_it(tmp_path, has_names):
    path, land = tmp_path / "a.nc", np.arange(30.0).reshape(5, 6)
    field = np.broadcast_to(land, (4, 2, 5, 6))
    if has_names:
        dims = ("time", "level", "y", "x")
        xarray.Dataset({"t": (dims, field), "lsm": (dims[2:], land)}).to_netcdf(path)
    else:
        write(path, t=field, lsm=land)
    crop = Column("t", axis=(0, 2, 3))
    with pytest.raises(DataError, match=r"'lsm' is the same for every row.*whole=True.*Column.ROW"):
        ConcatHDF5Dataset(path, (crop, "lsm"), window=(2, 3, 3))
    keys = crop, Column("lsm", whole=True), Column.ROW
    patch, mask, (_, y, x) = ConcatHDF5Dataset(path, keys, window=(2, 3, 3))[-2]
    assert_same(mask[y : y + 3, x : x + 3], patch[0, 0])
