"""How people load HDF5 and audio with torch alone: the usual way, and an expert's.

The demo and the benchmarks compare with these. The benchmarks load this file by itself, so it
imports nothing of ours.
"""

import os
import wave
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset


class OpensLazily:
    """A dataset with this base opens its files once in each process."""

    _pid = 0

    def open(self) -> Any:
        raise NotImplementedError

    def handles(self) -> Any:
        if self._pid != os.getpid():
            self._opened, self._pid = self.open(), os.getpid()
        return self._opened

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None, "_pid": 0}


class OneHDF5File(OpensLazily, Dataset[Any]):
    """This is the usual dataset over one HDF5 file, for a `ConcatDataset`."""

    def __init__(self, path: str, keys: Sequence[str]) -> None:
        self.path, self.keys = path, keys
        with h5py.File(path) as file:
            self.length = len(file[keys[0]])

    def open(self) -> Any:
        return h5py.File(self.path)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return tuple(self.handles()[key][index] for key in self.keys)


class MappedHDF5(OpensLazily, Dataset[Any]):
    """This is an expert's dataset over equally long, contiguous arrays.

    It maps them, and takes a batch at a time.
    """

    def __init__(self, paths: Sequence[str], keys: Sequence[str]) -> None:
        # The arguments of `np.memmap`, for each key and each file.
        self.layouts: list[list[Any]] = [[] for _ in keys]
        for path in paths:
            with h5py.File(path) as file:
                for layouts, key in zip(self.layouts, keys, strict=True):
                    stored = file[key]
                    layouts.append((path, stored.dtype, "r", stored.id.get_offset(), stored.shape))
                self.each = len(file[keys[0]])

    def open(self) -> Any:
        return [
            [np.memmap(*layout).view(np.ndarray) for layout in layouts] for layouts in self.layouts
        ]

    def __len__(self) -> int:
        return self.each * len(self.layouts[0])

    def __getitems__(self, indices: Any) -> list[torch.Tensor]:
        # In the order of the files, each file's rows are taken straight into the batch, and none is
        # copied twice.
        indices = np.sort(indices)
        bounds = indices.searchsorted(np.arange(len(self.layouts[0]) + 1) * self.each).tolist()
        rows, batch = indices % self.each, []
        for arrays in self.handles():
            out = np.empty((len(rows), *arrays[0].shape[1:]), arrays[0].dtype)
            for array, first, stop in zip(arrays, bounds, bounds[1:], strict=False):
                array.take(rows[first:stop], 0, out[first:stop], "clip")
            batch.append(torch.from_numpy(out))
        return batch


class ShuffledBatches:
    """These are the full batches of torch's `shuffle=True`, as arrays, which are quicker."""

    def __init__(self, length: int, size: int) -> None:
        self.length, self.size = length, size

    def __len__(self) -> int:
        return self.length // self.size

    def __iter__(self) -> Iterator[Any]:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        order = torch.randperm(self.length, generator=generator).numpy()
        yield from order[: len(self) * self.size].reshape(-1, self.size)


def unchanged(batch: Any) -> Any:
    """Collate what a dataset has already made into a batch."""
    return batch


class LooseAudio(Dataset[Any]):
    """This is the usual dataset over audio files, which reads each with soundfile."""

    def __init__(self, paths: Sequence[str], texts: Sequence[str]) -> None:
        self.paths, self.texts = paths, texts

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        import soundfile

        audio, _ = soundfile.read(self.paths[index], dtype="float32")
        return torch.from_numpy(audio), self.texts[index]


def pad_audio(samples: Sequence[tuple[torch.Tensor, str]]) -> dict[str, Any]:
    audio, texts = zip(*samples, strict=True)
    lengths = torch.tensor([len(one) for one in audio])
    return {
        "audio": pad_sequence(list(audio), batch_first=True),
        "audio_lengths": lengths,
        "text": list(texts),
    }


def read_wave(path: str) -> Any:
    with wave.open(path) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2")


class WaveBatches(LooseAudio):
    """This is an expert's dataset over mono 16-bit wav files.

    It converts each straight into the padded batch.
    """

    read = staticmethod(read_wave)

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Any]:
        recordings = [self.read(self.paths[index]) for index in indices]
        lengths = [len(samples) for samples in recordings]
        audio = np.empty((len(indices), max(lengths)), np.float32)
        for row, samples in zip(audio, recordings, strict=True):
            np.multiply(samples, np.float32(2**-15), out=row[: len(samples)])
            row[len(samples) :] = 0
        texts = [self.texts[index] for index in indices]
        return {
            "audio": torch.from_numpy(audio),
            "audio_lengths": torch.tensor(lengths),
            "text": texts,
        }
