"""Other ways to read samples from many HDF5 files."""

import os

import h5py
import numpy as np
import torch
from torch.utils import data


class Handles:
    """Opens what `open` gives once in each process."""

    pid = None

    def handles(self):
        if self.pid != os.getpid():
            self.opened, self.pid = self.open(), os.getpid()
        return self.opened


class Tuned(Handles):
    """Kept dataset handles and a batch at a time, read straight into the batch. Use with `collate_fn=unchanged`.

    `method` is "index", plain indexing; "fancy", a sorted index list for each file; or "direct", low-level reads.
    """

    def __init__(self, paths, keys, method, window=None):
        self.paths, self.keys, self.method, self.window = paths, keys, method, window
        self.each = len(h5py.File(paths[0])[keys[0]]) - (window or 1) + 1

    def open(self):
        return [[h5py.File(path)[key] for path in self.paths] for key in self.keys]

    def __len__(self):
        return self.each * len(self.paths)

    def __getitems__(self, indices):
        files, rows = np.divmod(indices, self.each)
        return [torch.from_numpy(self.read(datasets, files, rows)) for datasets in self.handles()]

    def read(self, datasets, files, rows):
        first = datasets[0]
        out = np.empty((len(rows), *([self.window] if self.window else []), *first.shape[1:]), first.dtype)
        if self.method == "fancy":
            for file in np.unique(files):
                chosen = np.flatnonzero(files == file)
                unique, inverse = np.unique(rows[chosen], return_inverse=True)
                out[chosen] = datasets[file][unique][inverse]
            return out
        if self.method == "index":
            for position, (file, row) in enumerate(zip(files.tolist(), rows.tolist(), strict=True)):
                out[position] = datasets[file][row]
            return out
        stored = first.id.get_type()
        count, zeros = (self.window or 1, *first.shape[1:]), (0,) * (first.ndim - 1)
        memory, spaces = h5py.h5s.create_simple(count), [dataset.id.get_space() for dataset in datasets]
        for position, (file, row) in enumerate(zip(files.tolist(), rows.tolist(), strict=True)):
            spaces[file].select_hyperslab((row, *zeros), count)
            datasets[file].id.read(memory, spaces[file], out[position : position + 1], stored)
        return out


class TunedGroups(Handles):
    """Kept file handles, and h5py's low-level calls."""

    def __init__(self, paths, each):
        self.paths, self.each = paths, each

    def open(self):
        return [h5py.File(path) for path in self.paths]

    def __len__(self):
        return self.each * len(self.paths)

    def __getitems__(self, indices):
        files, everything = self.handles(), h5py.h5s.ALL
        x, y = np.empty((len(indices), 1024), np.float32), np.empty(len(indices), np.int64)
        for position, index in enumerate(indices):
            file, group = divmod(index, self.each)
            h5py.h5d.open(files[file].id, b"%d/x" % group).read(everything, everything, x[position])
            h5py.h5d.open(files[file].id, b"%d/y" % group).read(everything, everything, y[position, ...])
        return [torch.from_numpy(x), torch.from_numpy(y)]


class UsualGroups(TunedGroups):
    __getitems__ = None

    def __getitem__(self, index):
        group = self.handles()[index // self.each][str(index % self.each)]
        return group["x"][()], group["y"][()]


class Windowed(Handles):
    """A sample at a time from arrays that `open` gives, each over all files."""

    def __init__(self, paths, keys, window=None):
        self.paths, self.keys, self.window = paths, keys, window
        self.rows = len(h5py.File(paths[0])[keys[0]])
        self.each = self.rows - (window or 1) + 1

    def __len__(self):
        return self.each * len(self.paths)

    def __getitem__(self, index):
        row = index // self.each * self.rows + index % self.each
        return tuple(
            np.asarray(array[slice(row, row + self.window) if self.window else row]) for array in self.handles()
        )


class Dask(Windowed):
    @staticmethod
    def chunk(dataset):
        """dask reads whole chunks, and slows with their number. About 4 MB does best."""
        return max(1, (4 << 20) // dataset[0].nbytes)

    def open(self):
        import dask
        import dask.array

        dask.config.set(scheduler="synchronous")
        columns = [[h5py.File(path)[key] for path in self.paths] for key in self.keys]
        return [
            dask.array.concatenate([dask.array.from_array(one, {0: self.chunk(one)}, name=False) for one in column])
            for column in columns
        ]


class Virtual(Windowed):
    def __init__(self, paths, keys, window=None):
        super().__init__(paths, keys, window)
        self.path = f"{paths[0]}.virtual"
        with h5py.File(self.path, "w") as file:
            for key in keys:
                sources = [h5py.VirtualSource(h5py.File(path)[key]) for path in paths]
                layout = h5py.VirtualLayout((self.rows * len(paths), *sources[0].shape[1:]), sources[0].dtype)
                for number, source in enumerate(sources):
                    layout[number * self.rows : (number + 1) * self.rows] = source
                file.create_virtual_dataset(key, layout)

    def open(self):
        return [h5py.File(self.path)[key] for key in self.keys]


class H5Torch(Handles):
    """It has a layout of its own, so it reads copies of the files."""

    def __init__(self, paths):
        import h5torch

        self.paths = [f"{path}.h5t" for path in paths]
        for path, copy in zip(paths, self.paths, strict=True):
            with h5py.File(path) as source, h5torch.File(copy, "w") as file:
                x = source["x"]
                file.register(x[:], "central")
                file.register(source["y"][:], 0, name="y")
                if x.chunks:
                    attributes = dict(file["central"].attrs)
                    del file["central"]
                    source.copy(x, file["/"], "central")
                    file["central"].attrs.update(attributes)

    def open(self):
        import h5torch

        return data.ConcatDataset([h5torch.Dataset(path) for path in self.paths])

    def __getitem__(self, index):
        sample = self.handles()[index]
        return sample["central"], sample["0/y"]


def unchanged(batch):
    return batch
