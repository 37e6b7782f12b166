"""`statistics()` beside xarray with dask, and JPEG rows beside bare decoding on all cores."""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import torch

from benchmarks import harness
from benchmarks.harness import CORES, Contender
from benchmarks.workloads.base import loading
from torchdata_ext import Column, ConcatHDF5Dataset, DataLoader

MONTHS, SHAPE = 4, (16, 4, 181, 360)
AXES = ["time", "latitude", "longitude"]
FRAMES, FRAME, BATCH = 256, (480, 640, 3), 32


def write_era5(folder):
    """Write smooth fields as the Climate Data Store does: float32, shuffled and deflated."""
    import xarray

    random = np.random.default_rng(0)
    for month in range(MONTHS):
        field = 250 + np.cumsum(random.normal(0, 0.3, SHAPE), axis=-1)
        field = (np.round(field * 512) / 512).astype(np.float32)  # GRIB's precision.
        times = np.arange(SHAPE[0]) + month * SHAPE[0]
        data = xarray.Dataset({"t": (("time", "level", *AXES[1:]), field)}, {"time": times})
        storage = {"zlib": True, "complevel": 1, "shuffle": True, "chunksizes": (4, 1, *SHAPE[2:])}
        data.to_netcdf(folder / f"{month}.nc", encoding={"t": storage})


def statistics(folder, arguments):
    """Both sides open the files each time, since a job asks once and HDF5 would keep chunks."""
    if not (harness.installed("xarray") and harness.installed("dask")):
        return
    import dask
    import xarray

    write_era5(folder)

    def ours(_):
        while True:
            with ConcatHDF5Dataset(folder, "t", index_cache=False) as dataset:
                found = dataset.column("t").statistics(keep=0)
            yield found.mean, found.std, found.min, found.max, found.count

    def with_dask(setting):
        chunks = {"stored": {}, "by level": {"time": -1, "level": 1}, "by file": -1}[setting]
        while True:
            with xarray.open_mfdataset(str(folder / "*.nc"), chunks=chunks) as data:
                field = data["t"]
                moments = field.mean(AXES, dtype="f8"), field.std(AXES, dtype="f8")
                found = dask.compute(*moments, field.min(AXES), field.max(AXES), field.count(AXES))
            yield [one.values for one in found]

    def rounded(figures):
        return [np.round(np.asarray(one, np.float64), 6) for one in figures]

    contenders = [
        Contender("statistics()", ours, ["threads"], normalise=rounded),
        Contender("xarray with dask", with_dask, ["stored", "by level", "by file"], True, rounded),
    ]
    megabytes = MONTHS * np.prod(SHAPE) * 4 / 1e6
    harness.compare("statistics", contenders, arguments, unit="MB/s", size=lambda _: megabytes)


def jpeg(folder, arguments):
    random, (y, x) = np.random.default_rng(0), np.indices(FRAME[:2])
    scene = 128 + 90 * np.sin(x / 23 + y / 41)[..., None] + random.normal(0, 12, FRAME)
    scene = scene.clip(0, 255).astype(np.uint8)
    files = [imagecodecs.jpeg8_encode(np.roll(scene, k, 1), level=50) for k in range(FRAMES)]
    width = max(map(len, files))
    with h5py.File(folder / "episode.hdf5", "w") as file:  # Padded and chunked as ALOHA's are.
        rows = [np.frombuffer(data.ljust(width, b"\0"), np.uint8) for data in files]
        file.create_dataset("camera", data=rows, chunks=(1, width))
    batches = random.permutation(FRAMES).reshape(-1, BATCH).tolist()

    def bare(_):
        """Decode bytes that are in memory into one batch, on threads that stay."""
        out = np.empty((BATCH, *FRAME), np.uint8)

        def decode(row, target):
            imagecodecs.jpeg8_decode(files[row], out=target)

        with ThreadPoolExecutor(CORES) as pool:
            for batch in itertools.cycle(batches):
                list(pool.map(decode, batch, out))
                yield torch.from_numpy(out)

    dataset = ConcatHDF5Dataset(folder, Column("camera", decode="image"))
    contenders = [
        loading('decode="image"', DataLoader, dataset, batch_sampler=harness.Endless(batches)),
        Contender("bare decoding", bare, ["threads"]),
    ]
    harness.compare("jpeg", contenders, arguments, unit="images/s", size=len)


WORKLOADS = {"statistics": statistics, "jpeg": jpeg}

if __name__ == "__main__":
    arguments = harness.parse_arguments(__doc__, WORKLOADS)
    for workload in arguments.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            WORKLOADS[workload](Path(scratch), arguments)
