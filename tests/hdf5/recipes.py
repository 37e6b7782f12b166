"""Small data for the HDF5 examples. Each function returns the arguments of its example."""

import re

import h5py
import numpy as np
import xarray

from tests.hdf5.files import write
from tests.hdf5.images import encoded, zero_padded


def era5_months(folder):
    """Write waves that drift by a cell a day, each month packed with numbers of its own."""
    for number, month in enumerate(np.arange("2020-01", "2020-04", dtype="datetime64[M]")):
        days = np.arange(month, month + 1, dtype="datetime64[D]")
        day, level, y, x = np.ix_(days.astype(int), range(2), range(6), range(8))
        wave = np.sin((x - day) * np.pi / 4 + y + level)
        dims = ("time", "level", "latitude", "longitude")
        fields = {
            "t": (dims, 250 + 20 * wave + 30 * level),
            "z": (dims, 5000 - 100 * wave),
            "t2m": (dims[:1] + dims[2:], 280 + 10 * wave[:, 0]),
        }
        packing = {"dtype": "i2", "scale_factor": 0.2, "add_offset": 100.0 + number}
        encoding = dict.fromkeys(fields, packing | {"_FillValue": -32767, "zlib": True})
        coordinates = {"time": days.astype("datetime64[ns]"), "level": [500, 850]}
        xarray.Dataset(fields, coordinates).to_netcdf(folder / f"{month}.nc", encoding=encoding)
    return [str(folder / "*.nc"), "2020-03-10"]


def aloha_episodes(folder):
    random = np.random.default_rng(0)
    for number, length in enumerate((30, 26, 24)):
        joints = random.normal(size=14) + np.linspace(0, 0.1, length)[:, None]
        columns = {"observations/qpos": joints, "action": joints + 0.01}
        for name in ("high", "left_wrist", "right_wrist"):
            frames = [encoded(seed, size=(24, 32)) for seed in random.integers(1000, size=length)]
            columns[f"observations/images/cam_{name}"] = zero_padded(frames)
        write(folder / f"episode_{number}.hdf5", **columns)
    return [str(folder / "episode_*.hdf5")]


def bright_cubes(folder):
    random = np.random.default_rng(0)
    shapes = {"train0": (40, 48, 56), "train1": (50, 40, 41), "scan": (33, 48, 50)}
    for name, shape in shapes.items():
        label = np.zeros(shape, np.uint8)
        label[6:22, 8:30, 4:28] = 1
        raw = (2.0 * label - 1 + random.normal(0, 0.2, (2, *shape))).astype(np.float16)
        write(folder / f"{name}.h5", {"compression": "lzf"}, raw=raw, label=label)
    return [str(folder / name) for name in ("train*.h5", "scan.h5", "prediction.h5")]


def segmented_share(folder):
    """Return the share of the scan's voxels that the prediction has right."""
    with h5py.File(folder / "scan.h5") as scan, h5py.File(folder / "prediction.h5") as prediction:
        return (scan["label"][:] == prediction["label"][:]).mean()


def the_loss_falls(output):
    losses = list(map(float, re.findall(r"epoch \d: loss ([\d.]+)", output)))
    assert len(losses) == 3 and 0 < losses[-1] < 0.9 * losses[0], output
