"""Making HDF5 files for tests."""

import contextlib

import h5py
import numpy as np
import pytest
import torch

from torchdata_ext import DataError

try:
    import hdf5plugin

    THROUGH_H5PY = dict(hdf5plugin.BZip2())
except ImportError:  # `make gpu` runs without it.
    THROUGH_H5PY = {"compression": "lzf"}

STORAGES = [
    lambda shape: {},
    lambda shape: {"chunks": tuple(-(-size // 2) for size in shape)},
    lambda shape: {"chunks": tuple(-(-size // 2) for size in shape), "compression": "gzip"},
    lambda shape: {"chunks": (1, *shape[1:]), "compression": "gzip"},
    lambda shape: THROUGH_H5PY,
]
"""Each gives h5py's options for a dataset of that shape."""


def padded(values, axes, width, pad):
    """Pad these axes with NumPy, as a column with that `pad` is."""
    widths = [(width, width) if axis in axes else (0, 0) for axis in range(values.ndim)]
    if isinstance(pad, str):
        return np.pad(values, widths, pad)
    return np.pad(values, widths, constant_values=pad)


def write(path, options=None, **columns):
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            file.create_dataset(name, data=values, **(options or {}))
    return path


def shards(folder, row_shape=(4,), mixed=False):
    """Three files of ten rows. If `mixed`, each takes another read path."""
    x, y = np.random.default_rng(0).random((30, *row_shape), np.float32), np.arange(30)
    options = [None, {"compression": "gzip"}, THROUGH_H5PY] if mixed else [None] * 3
    paths = [
        write(folder / f"{k}.h5", options[k], x=x[10 * k :][:10], y=y[10 * k :][:10])
        for k in range(3)
    ]
    return paths, torch.from_numpy(x), torch.from_numpy(y)


def refused_unless(has_samples):
    """Expect the refusal of a dataset, or of a source, that would give no samples."""
    return contextlib.nullcontext() if has_samples else pytest.raises(DataError, match="no sample")


def dataset_names(group, above=()):
    """Yield the path of each dataset in a group, through links too, and of each broken link."""
    for name in group:
        if isinstance(child := group.get(name), h5py.Group):
            if child not in (*above, group):
                yield from (f"{name}/{inner}" for inner in dataset_names(child, (*above, group)))
        elif not isinstance(child, h5py.Datatype):
            yield name
