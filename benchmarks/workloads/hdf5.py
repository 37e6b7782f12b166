"""Shuffled samples from HDF5 files."""

import dataclasses
import os
import shutil
import subprocess
import sys
import time

import h5py
import numpy as np
from torch.utils import data

from benchmarks.baselines import hdf5 as baselines
from benchmarks.baselines import recipes
from benchmarks.harness import CORES, WORKER_COUNTS, Contender, Endless, first_batches
from benchmarks.workloads.base import Workload, loading
from torchdata_ext import BlockShuffleSampler, Column, ConcatHDF5Dataset, DataLoader

KEYS = ("x", "y")
FRAME = (3, 160, 320)


class Rows(Workload):
    """`x` has few distinct values, so that gzip roughly halves it, as it does photographs.

    `y` is the row's number.
    """

    title = "HDF5: rows of 64 floats"
    count, each, shape, dtype, batch_size = 8, 100_000, (64,), np.float32, 256
    chunk_rows = None
    cache_bytes = 256 << 20

    def __init__(self, folder):
        super().__init__(folder)
        own = self.files(f"{self.count}-{self.each}-{self.shape}-{self.chunk_rows}", self.write)
        self.paths = [str(own / f"{number}.h5") for number in range(self.count)]

    def write(self, folder):
        random = np.random.default_rng(0)
        options = (
            {"chunks": (self.chunk_rows, *self.shape), "compression": "gzip"}
            if self.chunk_rows
            else {}
        )
        with h5py.File(folder / "x", "w") as file:
            x = random.integers(16, size=(self.each, *self.shape), dtype=np.uint8)
            file.create_dataset(
                "x", data=x if self.dtype is np.uint8 else (x / 7).astype(self.dtype), **options
            )
        for number in range(self.count):
            with h5py.File(shutil.copy(folder / "x", folder / f"{number}.h5"), "a") as file:
                file["y"] = np.arange(self.each) + number * self.each
        (folder / "x").unlink()

    def dataset(self):
        return ConcatHDF5Dataset(self.paths, KEYS, cache_bytes=self.cache_bytes)

    def shuffled(self, name, kind, dataset, **options):
        return loading(
            name, kind, dataset, batch_size=self.batch_size, shuffle=True, drop_last=True, **options
        )

    def in_batches(self, name, dataset, **options):
        batches = recipes.ShuffledBatches(len(dataset), self.batch_size)
        return loading(
            name,
            data.DataLoader,
            dataset,
            batch_sampler=batches,
            collate_fn=recipes.unchanged,
            **options,
        )

    def one_by_one(self):
        return data.ConcatDataset([recipes.OneHDF5File(path, KEYS) for path in self.paths])

    def check(self, chosen):
        """An expert may sort each batch, which changes nothing for a model, so all are compared in
        that order.
        """

        def by_label(batch):
            return [column[batch[1].argsort()] for column in batch] if len(batch) > 1 else batch

        super().check(
            [(dataclasses.replace(one, normalise=by_label), setting) for one, setting in chosen]
        )

    def ours(self):
        return self.shuffled("torchdata_ext", DataLoader, self.dataset())

    def usual(self):
        return self.shuffled("h5py, a row at a time", data.DataLoader, self.one_by_one())

    def experts(self):
        return [self.in_batches("`np.memmap`", recipes.MappedHDF5(self.paths, KEYS))]


class Frames(Rows):
    title = "HDF5: frames of 150 kB"
    each, shape, dtype, batch_size = 1000, FRAME, np.uint8, 64


class GzipFrames(Frames):
    title = "HDF5: gzip frames, one a chunk"
    # These frames would fit a cache, and not be decoded again.
    each, chunk_rows, cache_bytes = 100, 1, 0

    def experts(self):
        return [
            self.in_batches("h5py's low-level reads", baselines.LowLevel(self.paths, KEYS, 0)),
            self.in_batches("raw chunks and libdeflate", baselines.InflatedFrames(self.paths)),
        ]


class GzipRows(Rows):
    """Nobody shuffles such rows fully, so every side shuffles within about 16 chunks."""

    title = "HDF5: the same in gzip chunks, shuffled in blocks"
    chunk_rows, cache_bytes = 1024, 8 << 20

    def _blocks(self):
        return Endless(
            BlockShuffleSampler(self.dataset(), self.batch_size, drop_last=True, num_workers=1)
        )

    def ours(self):
        dataset = self.dataset()

        def make(workers):
            batches = BlockShuffleSampler(
                dataset, self.batch_size, drop_last=True, num_workers=workers
            )
            return loading("", DataLoader, dataset, batch_sampler=batches).make(workers)

        return Contender("torchdata_ext", make)

    def usual(self):
        name = "h5py, a row at a time"
        return loading(name, data.DataLoader, self.one_by_one(), batch_sampler=self._blocks())

    def experts(self):
        dataset = baselines.ShuffleBuffer(self.paths, KEYS, self.batch_size, chunks=16)
        return [
            loading("h5py slices and a shuffle buffer", data.DataLoader, dataset, batch_size=None)
        ]

    def check(self, chosen):
        """The orders differ, so each side's rows are compared with those that its labels name."""
        with h5py.File(self.paths[0]) as file:
            stored = file["x"][:]
        for contender, setting in chosen:
            for x, y in first_batches(contender, setting, 2):
                if not np.array_equal(x, stored[y % self.each]):
                    raise SystemExit(f"{self.title}: {contender.name} gives wrong rows")

    def remarks(self, chosen):
        for contender, setting in chosen:
            files_and_rows = [divmod(y, self.each) for _, y in first_batches(contender, setting, 8)]
            chunks = [
                len(np.unique(files * self.each + rows // self.chunk_rows))
                for files, rows in files_and_rows
            ]
            yield f"{contender.name}: a batch has rows of {np.mean(chunks):.0f} chunks"


class Patches(Rows):
    title = "HDF5: 32×64×64 patches of gzip volumes"
    count, each, shape, batch_size, chunk_rows, cache_bytes = 5, 256, (512, 512), 16, 64, 32 << 20
    window, stride = (32, 64, 64), 16

    def write(self, folder):
        values = (
            np.random.default_rng(0)
            .integers(16, size=(256, 512, 128), dtype=np.uint8)
            .repeat(4, -1)
        )
        with h5py.File(folder / "0.h5", "w") as file:
            file.create_dataset("x", data=values, chunks=(64, 64, 64), compression="gzip")
        for number in range(1, self.count):
            shutil.copy(folder / "0.h5", folder / f"{number}.h5")

    def size(self, batch):
        return len(batch[0])

    def dataset(self):
        return ConcatHDF5Dataset(
            self.paths, ("x",), window=self.window, stride=self.stride, cache_bytes=self.cache_bytes
        )

    def usual(self):
        dataset = baselines.SlicedPatches(
            self.paths, ["x"], self.count << 20, self.window, self.stride
        )
        return self.shuffled("h5py, a patch at a time", data.DataLoader, dataset)

    def experts(self):
        dataset = baselines.LowLevel(self.paths, ["x"], self.cache_bytes, self.window, self.stride)
        return [self.in_batches("h5py's low-level reads, with our cache's size", dataset)]


class Groups(Rows):
    title, each, shape = "HDF5: a group for each sample of 4 kB", 2000, (1024,)

    def write(self, folder):
        random = np.random.default_rng(0)
        for number in range(self.count):
            with h5py.File(folder / f"{number}.h5", "w") as file:
                for k in range(self.each):
                    file[f"{k}/x"], file[f"{k}/y"] = (
                        random.random(self.shape, np.float32),
                        number * self.each + k,
                    )

    def dataset(self):
        return ConcatHDF5Dataset(
            self.paths, [Column(key, whole=True) for key in KEYS], groups="*", index_cache=False
        )

    def one_by_one(self):
        return baselines.Groups(self.paths, self.each)

    def experts(self):
        return [
            self.in_batches(
                "noted offsets and `np.memmap`", baselines.MappedGroups(self.paths, self.each)
            )
        ]

    def remarks(self, chosen):
        seconds = []
        for open_all in (self.dataset, self.experts):
            began = time.perf_counter()
            open_all()
            seconds.append(time.perf_counter() - began)
        ours, theirs = seconds
        return [
            f"the rates leave out the first open: {ours:.1f} s for us, "
            f"and {theirs:.1f} s for the expert"
        ]


class RemoteFrames(Frames):
    """The server is on loopback and takes 30 ms a request.

    It has a process of its own, but shares the cores.
    """

    title, count, batch_size, seconds = "HDF5: frames over HTTP, 30 ms away", 2, 32, 3.0

    def __init__(self, folder):
        super().__init__(folder)
        os.environ["no_proxy"] = "127.0.0.1"
        command = [
            sys.executable,
            "-m",
            "tests.remote.server",
            os.path.dirname(self.paths[0]),
            "0.03",
        ]
        self.server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        url = self.server.stdout.readline().strip()
        self.paths = [f"{url}/{os.path.basename(path)}" for path in self.paths]
        self.few = {"settings": (*WORKER_COUNTS, 2 * CORES)}

    def close(self):
        self.server.kill()
        self.server.communicate()

    def ours(self):
        return self.shuffled("torchdata_ext", DataLoader, self.dataset(), **self.few)

    def usual(self):
        return self.shuffled(
            "h5py over fsspec", data.DataLoader, baselines.OverFsspec(self.paths), settings=(16, 32)
        )

    def experts(self):
        return [
            self.in_batches(
                "range requests on threads", baselines.RangesOnThreads(self.paths), **self.few
            )
        ]
