"""Other ways to read samples from many HDF5 files. Those with `__getitems__` give whole batches."""

from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import torch
from torch.utils import data

from benchmarks.baselines import recipes


class LowLevel(recipes.OpensLazily):
    """Kept handles with a chunk cache, and h5py's low-level reads of boxes straight into the batch.

    A sample is a row, or with a `window` the patch of `x` at each step of `stride`.
    """

    def __init__(self, paths, keys, cache_bytes, window=None, stride=1):
        self.paths, self.keys, self.cache_bytes, self.window, self.stride = (
            paths,
            keys,
            cache_bytes,
            window,
            stride,
        )
        with h5py.File(paths[0]) as file:
            shape = file[keys[0]].shape
        self.grid = (
            len(paths),
            *(
                (size - count) // stride + 1
                for size, count in zip(shape, window or [1], strict=False)
            ),
        )

    def open(self):
        cache = {
            "rdcc_nbytes": self.cache_bytes // len(self.paths),
            "rdcc_nslots": 100_003,
            "rdcc_w0": 0,
        }
        return [[h5py.File(path, **cache)[key] for path in self.paths] for key in self.keys]

    def __len__(self):
        return int(np.prod(self.grid))

    def __getitems__(self, indices):
        files, *steps = np.unravel_index(indices, self.grid)
        origins = (np.stack(steps, 1) * self.stride).tolist()
        return [
            torch.from_numpy(self._read(datasets, files.tolist(), origins))
            for datasets in self.handles()
        ]

    def _read(self, datasets, files, origins):
        first = datasets[0]
        count = self.window or (1, *first.shape[1:])
        zeros, out = (
            (0,) * (first.ndim - len(origins[0])),
            np.empty((len(files), *count), first.dtype),
        )
        memory, stored = h5py.h5s.create_simple(count), first.id.get_type()
        spaces = [dataset.id.get_space() for dataset in datasets]
        for position, (file, origin) in enumerate(zip(files, origins, strict=True)):
            spaces[file].select_hyperslab((*origin, *zeros), count)
            datasets[file].id.read(memory, spaces[file], out[position], stored)
        return out if self.window else out[:, 0]


class SlicedPatches(LowLevel):
    """A patch at a time, by slicing."""

    __getitems__ = None

    def __getitem__(self, index):
        file, *steps = np.unravel_index(index, self.grid)
        box = tuple(
            slice(step * self.stride, step * self.stride + n)
            for step, n in zip(steps, self.window, strict=True)
        )
        return (self.handles()[0][file][box],)


class InflatedFrames(recipes.OpensLazily):
    """Frames that are one gzip chunk each, read raw and inflated by libdeflate into the batch."""

    def __init__(self, paths):
        self.paths = paths
        with h5py.File(paths[0]) as file:
            self.each, *self.shape = file["x"].shape

    def open(self):
        files = list(map(h5py.File, self.paths))
        return [file["x"] for file in files], np.concatenate([file["y"][:] for file in files])

    def __len__(self):
        return self.each * len(self.paths)

    def __getitems__(self, indices):
        import imagecodecs

        frames, labels = self.handles()
        out = np.empty((len(indices), *self.shape), np.uint8)
        for row, index in zip(out.reshape(len(out), -1), indices, strict=True):
            chunk = frames[index // self.each].id.read_direct_chunk((index % self.each, 0, 0, 0))[1]
            imagecodecs.deflate_decode(chunk, out=row)
        return [torch.from_numpy(out), torch.from_numpy(labels[indices])]


class ShuffleBuffer(data.IterableDataset):
    """Slices of one chunk each, in random order, shuffled within a buffer of so many chunks."""

    def __init__(self, paths, keys, batch_size, chunks):
        self.paths, self.keys, self.batch_size, self.chunks = paths, keys, batch_size, chunks

    def __iter__(self):
        files = [[h5py.File(path)[key] for key in self.keys] for path in self.paths]
        step = files[0][0].chunks[0]
        places = [
            (columns, start) for columns in files for start in range(0, len(columns[0]), step)
        ]
        if worker := data.get_worker_info():
            places = places[worker.id :: worker.num_workers]
        for some in torch.randperm(len(places)).split(self.chunks):
            pieces = [
                [one[start : start + step] for one in columns]
                for columns, start in (places[k] for k in some)
            ]
            buffers = [np.concatenate(column) for column in zip(*pieces, strict=True)]
            order = np.random.permutation(len(buffers[0]))
            for first in range(0, len(order), self.batch_size):
                rows = order[first : first + self.batch_size]
                yield [torch.from_numpy(buffer.take(rows, 0)) for buffer in buffers]


class Groups(recipes.OpensLazily):
    """A group for each sample, by indexing."""

    def __init__(self, paths, each):
        self.paths, self.each = paths, each

    def open(self):
        return list(map(h5py.File, self.paths))

    def __len__(self):
        return self.each * len(self.paths)

    def __getitem__(self, index):
        group = self.handles()[index // self.each][str(index % self.each)]
        return group["x"][()], group["y"][()]


class MappedGroups:
    """A pass over the groups notes where each one's values lie, and batches are then taken from
    mapped files.
    """

    def __init__(self, paths, each):
        self.each, self.maps = (
            each,
            [np.memmap(path, np.uint8, "r").view(np.ndarray) for path in paths],
        )
        files = list(map(h5py.File, paths))
        self.offsets = [file[f"{k}/x"].id.get_offset() for file in files for k in range(each)]
        self.labels = np.array([file[f"{k}/y"][()] for file in files for k in range(each)])

    def __len__(self):
        return len(self.labels)

    def __getitems__(self, indices):
        rows = [
            self.maps[k // self.each][self.offsets[k] : self.offsets[k] + 4096]
            for k in indices.tolist()
        ]
        x = np.concatenate(rows).view(np.float32).reshape(len(rows), -1)
        return [torch.from_numpy(x), torch.from_numpy(self.labels[indices])]


class OverFsspec(recipes.OpensLazily):
    """h5py over fsspec, with no read-ahead, which would fetch megabytes for each frame.

    Labels are read once.
    """

    def __init__(self, urls):
        self.urls = urls
        self.labels = np.concatenate([file["y"][:] for file in self._files()])
        self.each = len(self.labels) // len(urls)

    def _files(self):
        import fsspec

        return [
            h5py.File(fsspec.filesystem("http").open(url, cache_type="none")) for url in self.urls
        ]

    def open(self):
        return [file["x"] for file in self._files()]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.handles()[index // self.each][index % self.each], self.labels[index]


class RangesOnThreads(OverFsspec):
    """Each frame is one range request, and a batch's requests run at once."""

    def __init__(self, urls):
        super().__init__(urls)
        frames = super().open()
        self.offsets, self.shape = [one.id.get_offset() for one in frames], frames[0].shape[1:]

    def open(self):
        import urllib3

        return ThreadPoolExecutor(64), urllib3.PoolManager(maxsize=64)

    def __getitems__(self, indices):
        threads, http = self.handles()
        out = np.empty((len(indices), *self.shape), np.uint8)

        def fetch(row, index):
            first = self.offsets[index // self.each] + index % self.each * row.size
            wanted = {"Range": f"bytes={first}-{first + row.size - 1}"}
            row[:] = np.frombuffer(
                http.request("GET", self.urls[index // self.each], headers=wanted).data, np.uint8
            )

        list(threads.map(fetch, out.reshape(len(out), -1), indices))
        return [torch.from_numpy(out), torch.from_numpy(self.labels[indices])]
