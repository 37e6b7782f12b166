"""The cache of decoded chunks, under threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from torchdata_ext import DataError
from torchdata_ext.hdf5.stores.cache import SlotCache


@pytest.mark.parametrize("by_run", [False, True])
def test_a_slot_that_is_decoded_while_the_cache_grows_is_kept(by_run):
    cache, out = SlotCache((1, 9000), np.dtype("u1"), 64, 1 << 20), np.empty((1, 9000), "u1")

    def read(key):
        def decode(_, targets):
            if key == 1:  # As another thread would.
                assert [read(other) for other in range(2, 9)] == list(range(2, 9))
            targets[0][:] = key

        if by_run:
            cache.read_run(key, 0, 1, out, lambda _, slot: decode(_, [slot]))
        else:
            cache.read_rows(np.array([key]), np.array([0]), out, decode)
        return out[0, -1]

    assert read(1) == 1


def test_other_threads_read_while_one_decodes():
    cache, begun, finish, decoded = (
        SlotCache((2,), np.dtype(int), 9, 32),
        threading.Event(),
        threading.Event(),
        [],
    )

    def read(band):
        def decode(positions, targets):
            decoded.append(band)
            if band == 1:
                begun.set()
                assert finish.wait(60)
            if band == 5:
                raise DataError("damaged")
            targets[0][:] = band

        out = np.empty(1, int)
        cache.read_rows(np.array([band]), np.array([1]), out, decode)
        return out[0]

    with ThreadPoolExecutor(2) as pool:
        slow = [pool.submit(read, 1), pool.submit(read, 1)]
        assert begun.wait(60)
        assert [read(band) for band in (0, 0, 2, 3)] == [0, 0, 2, 3]
        for _ in range(2):
            with pytest.raises(DataError):
                read(5)
        finish.set()
        assert [one.result() for one in slow] == [1, 1]
    assert decoded == [1, 0, 2, 3, 5, 5]
