"""The kernels for regions, cached rows, sparse rows and checksums against their twins, and against
NumPy.
"""

import numpy as np
import pytest

from torchdata_ext.kernels.boxes import copy_boxes
from torchdata_ext.kernels.chunks import fletcher32
from torchdata_ext.kernels.slots import cached_rows
from torchdata_ext.kernels.sparse import densify


@pytest.mark.parametrize("seed", range(24))
def test_boxes_are_identical(both, calls, seed):
    rng = np.random.default_rng(seed)
    axes, item = seed % 4 + 1, int(rng.choice([1, 2, 4, 6, 16]))
    data = rng.integers(256, size=(*[12] * axes, item), dtype=np.uint8).transpose(
        *rng.permutation(axes), axes
    )
    memory, step = data.base.reshape(-1), rng.integers(1, 3, axes)
    expected, records = np.zeros((20, *[4] * axes, item), np.uint8), []
    for number, slot in enumerate(expected):
        start, count = rng.integers(5, size=axes), rng.choice([1, 3, 4, 4], axes)
        slot[tuple(map(slice, count))] = data[tuple(map(slice, start, start + count * step, step))]
        records.append([start @ data.strides[:-1], number * slot.nbytes, *count])
    steps = np.array([step * data.strides[:-1], expected.strides[1:-1]])

    def copy():
        out = np.zeros_like(expected)
        copy_boxes(memory, np.array(records), steps, item, out.reshape(-1))
        return out

    for out in both(copy):
        np.testing.assert_array_equal(out, expected)
    assert "boxes" in calls


@pytest.mark.parametrize(
    "record", [(91, 0, 10), (0, 91, 10), (-1, 0, 1), (0, 0, -1), (0, 0, 101), (2**63 - 1, 0, 2**62)]
)
def test_a_box_outside_its_buffer_is_refused(calls, record):
    with pytest.raises(ValueError, match="outside its buffer"):
        copy_boxes(
            np.zeros(100, np.uint8),
            np.array([record]),
            np.array([[1], [1]]),
            1,
            np.zeros(100, np.uint8),
        )


@pytest.mark.parametrize("seed", range(16))
def test_dense_rows_are_identical(both, calls, seed):
    rng = np.random.default_rng(seed)
    counts, width = rng.integers(9, size=11), 13
    values = rng.normal(size=counts.sum()).astype(("f4", "f8")[seed % 2])
    indices = rng.integers(width, size=len(values)).astype(rng.choice(["i4", "i8"]))
    expected, kept = (
        np.zeros((11, width), values.dtype),
        rng.random(width) < (0.5 if seed % 3 else 1),
    )
    for row, index, value in zip(np.repeat(np.arange(11), counts), indices, values, strict=True):
        expected[row, index] += value
    places = None if kept.all() else np.where(kept, np.cumsum(kept) - 1, -1)

    def dense():
        out = np.ones((11, kept.sum()), values.dtype)
        return densify(values, indices, counts, width, places, out), out

    for wrong, out in both(dense):
        assert wrong is None
        np.testing.assert_array_equal(out, expected[:, kept])
    indices[20] = rng.choice([-1, width])
    assert [wrong for wrong, _ in both(dense)] == [np.repeat(np.arange(11), counts)[20]] * 2
    assert calls == ["densify"] * 2


@pytest.mark.parametrize("seed", range(12))
def test_cached_rows_are_identical(both, seed):
    rng = np.random.default_rng(seed)
    band_rows, firsts, slot_of = int(rng.integers(1, 6)), np.array([0, 4, 6]), rng.permutation(9)
    memory = rng.integers(99, size=(9, 5, rng.choice([1, 2, 70]))).astype(rng.choice(["u1", ">i4"]))
    sources, rows = rng.integers(3, size=40), rng.integers(2 * band_rows, size=80)[::2]
    keys = firsts[sources] + rows // band_rows

    def call():
        used_at, out = np.zeros(9, np.int64), np.zeros((40, memory.shape[2]), memory.dtype)
        found = cached_rows(sources, rows, firsts, band_rows, slot_of, used_at, 7, memory, out)
        return found and (out.tolist(), set(np.flatnonzero(used_at == 7)))

    assert (
        both(call) == [(memory[slot_of[keys], rows % band_rows].tolist(), set(slot_of[keys]))] * 2
    )
    slot_of[keys[-1]] = -2
    assert both(call) == [False, False]


def test_cached_rows_stay_inside_their_buffers(calls):
    one, memory, out = np.zeros(1, np.int64), np.zeros((1, 2, 3), "u1"), np.zeros((1, 3), "u1")
    for sources, rows, slot_of in (
        (one + 1, one, one),
        (one, one + 2, one),
        (one, one - 1, one),
        (one, one, one + 1),
    ):
        assert not cached_rows(sources, rows, one, 2, slot_of, one.copy(), 1, memory, out)
    with pytest.raises(ValueError, match="must hold a band"):
        cached_rows(one, one, one, 3, one, one.copy(), 1, memory, out)


def test_checksums_are_identical(both):
    rng = np.random.default_rng(0)
    for size in (1, 2, 63, 64, 65, 129, 16_384, 16_451, 1_000_001):
        lone = np.zeros(size + 1, "u1")
        lone[1:3] = 255  # Its sums are multiples of 65,535.
        for data in (
            rng.integers(256, size=size + 1, dtype="u1"),
            np.full(size + 1, 255, "u1"),
            lone,
            lone * 0,
        ):
            ours, theirs = both(lambda data=data: fletcher32(data[1:].data))
            assert ours == theirs
