"""`column()` indexes as NumPy does."""

import random

import numpy as np
import pytest

from tests import internals
from tests.hdf5.files import shards, write
from tests.helpers import assert_same
from torchdata_ext import ConcatHDF5Dataset

STEPS = [
    0,
    -1,
    2,
    40,
    np.int64(1),
    slice(None),
    slice(1, None, 2),
    slice(None, None, -7),
    slice(2, 2),
    None,
    ...,
]
STEPS += [
    [2, 0, 2],
    [],
    np.array([[0, 1], [-1, 0]]),
    [True, False, True],
    np.arange(30) % 4 == 0,
    True,
]
STEPS += [np.arange(90).reshape(30, 3) % 7 == 0, np.eye(3, dtype=bool)]


@pytest.mark.parametrize("row_shape", [(), (3, 3)])
def test_generated_indices(tmp_path, monkeypatch, row_shape):
    internals.replace(monkeypatch, column_piece_rows=7)
    paths, x, _ = shards(tmp_path, row_shape)
    column, x, rng = ConcatHDF5Dataset(paths, "x").column("x"), x.numpy(), random.Random(0)
    assert (column.shape, column.dtype, len(column), column.ndim) == (x.shape, x.dtype, 30, x.ndim)
    assert_same(np.asarray(column), x)
    for _ in range(4000):
        index = tuple(rng.choice(STEPS) for _ in range(rng.randrange(4)))
        try:
            expected = x[index]
        except IndexError:
            with pytest.raises(IndexError):
                column[index]
        else:
            assert_same(column[index], expected, repr(index))


def test_text_and_fields(tmp_path):
    records = np.array([(1, 0.5), (2, 1.5)], [("n", "i2"), ("v", "f4")])
    dataset = ConcatHDF5Dataset(
        write(tmp_path / "a.h5", name=np.array([b"Y1.wav", b"Y2.wav"]), table=records)
    )
    assert (dataset.column("name")[1], dataset.column("name").dtype) == ("Y2.wav", object)
    assert_same(dataset.column("table")["v"], records["v"])
    with pytest.raises(KeyError, match="'name', 'table'"):
        dataset.column("label")
