"""Patches are padded on every axis as NumPy pads, and no source is left without one."""

import itertools
import random

import numpy as np
import pytest

from tests.hdf5.files import THROUGH_H5PY, write
from tests.helpers import assert_same
from torchdata_ext import BlockShuffleSampler, Column, ConcatHDF5Dataset, DataError

MARGIN = 12


@pytest.mark.filterwarnings("ignore:.*BlockShuffleSampler")
@pytest.mark.parametrize("seed", range(60))
def test_generated_padded_patches(tmp_path, seed):
    rng = random.Random(seed)
    windows = (range(3), range(-2, 4), range(-5, 6, 3), range(6, 8), range(-9, -7), range(1))
    window, stride = tuple(rng.choice(windows) for _ in range(rng.randint(2, 3))), rng.randint(1, 4)
    pad, ragged, axes = rng.choice(["edge", "reflect", -1]), rng.random() < 0.3, len(window)
    select, patches, masks, origins = rng.choice([None, np.s_[1::2]]), [], [], []
    for number in range(2):
        shape = (
            rng.randint(1, 5),
            rng.randint(2, 9),
            rng.randint(1, 6) if axes == 3 or ragged else 4,
            2,
        )
        values = np.random.default_rng(number).integers(99, size=shape)
        write(
            tmp_path / f"{number}.h5",
            rng.choice([None, {"compression": "gzip"}, THROUGH_H5PY]),
            x=values,
        )
        values = values[:, select or slice(None)]
        widths = [(MARGIN, MARGIN)] * axes + [(0, 0)] * (4 - axes)
        padded = (
            np.pad(values, widths, pad)
            if isinstance(pad, str)
            else np.pad(values, widths, constant_values=pad)
        )
        real = np.pad(np.ones(values.shape[:axes], bool), MARGIN)
        for origin in itertools.product(*(range(0, size, stride) for size in values.shape[:axes])):
            region = np.ix_(
                *(np.array(places) + at + MARGIN for places, at in zip(window, origin, strict=True))
            )
            patches.append(padded[region]), masks.append(real[region]), origins.append(origin)
    keys = {
        "x": Column("x", window=window, pad=pad, select=select, ragged=ragged),
        "at": Column.ROW,
    }
    dataset = ConcatHDF5Dataset(tmp_path, keys, stride=stride)
    batch = dataset[:]
    assert_same([one.numpy() for one in batch["x"]], patches)
    assert_same(
        [batch["x_mask"].numpy(), batch["at"].numpy()], [np.array(masks), np.array(origins)]
    )
    assert_same(dataset[-1]["x"].numpy(), patches[-1])
    if not ragged:
        assert_same(dataset.column("x")[::2, :, -1:], np.array(patches)[::2, :, -1:])
        assert_same(dataset.column("x_mask")[:, 0], np.array(masks)[:, 0])
    assert sorted(itertools.chain(*BlockShuffleSampler(dataset, 5))) == list(range(len(patches)))


def test_tiles_with_a_halo_put_a_volume_back_together(tmp_path):
    volume = np.random.default_rng(0).random((9, 10, 7))
    keys = Column("x", window=(range(-1, 5),) * 3, pad="edge"), "x", Column.ROW
    tiles, result = (
        ConcatHDF5Dataset(
            write(tmp_path / "a.h5", x=volume), keys, window=(4, 4, 4), stride=4, cover=True
        ),
        0 * volume,
    )
    for (halo, _), tile, (z, y, x) in tiles:
        assert_same(halo[1:-1, 1:-1, 1:-1], tile)
        result[z : z + 4, y : y + 4, x : x + 4] = tile
    assert_same(result, volume)


@pytest.mark.parametrize("cover", [False, True])
@pytest.mark.parametrize("shape", [(3, 8, 8), (8, 8, 3)])
def test_a_source_that_holds_no_patch_is_refused(tmp_path, shape, cover):
    write(tmp_path / "a.h5", x=np.ones((8, 8, 8))), write(tmp_path / "b.h5", x=np.ones(shape))
    options = {"window": (4, 4, 4), "stride": 4, "cover": cover}
    with pytest.raises(
        DataError, match=rf"b\.h5 has the size \{list(shape)}, and the window needs \[4, 4, 4\]"
    ):
        ConcatHDF5Dataset(tmp_path, "x", **options)
    assert len(ConcatHDF5Dataset(tmp_path, Column("x", pad=0), **options)) == 8 + 4
    assert (
        len(
            ConcatHDF5Dataset(
                tmp_path, ("x", Column.SOURCE), where=lambda rows: rows["source"] == 0, **options
            )
        )
        == 8
    )


def test_windows_pass_over_short_episodes_and_printing_counts_them(tmp_path):
    path = write(tmp_path / "a.h5", **{f"e{rows}/x": np.ones(rows) for rows in (2, 3, 6)})
    dataset = ConcatHDF5Dataset(path, "x", groups="*", window=4)
    assert len(dataset) == 3 and "shorter than the window give no samples: 2 of 3" in repr(dataset)


def test_a_dataset_without_samples_is_refused_with_the_reason(tmp_path):
    path = write(tmp_path / "a.h5", x=np.arange(6), none=np.ones((0, 3)))
    for key, options, message in (
        ("none", {}, r"no source has any rows. The first is .*a\.h5"),
        ("x", {"window": 7}, r"size \[6\], and the window needs \[7\]"),
        ("x", {"window": 2, "where": lambda rows: rows["x"] % 2 == 0}, "where= leaves no window"),
    ):
        with pytest.raises(DataError, match=message):
            ConcatHDF5Dataset(path, key, **options)
    assert len(ConcatHDF5Dataset(path, "x").subset([])) == 0


@pytest.mark.parametrize("window", [range(3, 4), range(0, 7, 3)])
def test_an_edge_that_where_drops_never_pads_a_window(tmp_path, window):
    path = write(tmp_path / "a.h5", x=[*range(9), np.nan])
    column = Column("x", window=window, pad="edge")
    dataset = ConcatHDF5Dataset(path, column, where=lambda rows: ~np.isnan(rows["x"]))
    assert not dataset[:][0].isnan().any()
