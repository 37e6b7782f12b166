"""A tour on generated data: HDF5, speech, and a crash."""

import ctypes
import functools
import io
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils import data
from tqdm import tqdm

from torchdata_ext.batching.buckets import BucketBatchSampler
from torchdata_ext.batching.padding import PadCollate
from torchdata_ext.cli import recipes
from torchdata_ext.diagnostics.report import WorkerCrashError
from torchdata_ext.hdf5.dataset import ConcatHDF5Dataset
from torchdata_ext.loader.dataloader import DataLoader
from torchdata_ext.speech.dataset import SeqbinAudioDataset
from torchdata_ext.speech.seqbin import SeqbinWriter

_NOTES = {"do": 262, "mi": 330, "sol": 392, "ti": 494}
_RATE = 16_000
_EPOCHS = 3
_WORKER_COUNTS = (0, 2)

Prepare = Callable[[Any], tuple[torch.Tensor, torch.Tensor]]


def _write_shards(folder: Path, random: np.random.Generator) -> list[str]:
    """Write HDF5 files of noisy pictures, each with one bright quarter, which is its label."""
    paths = [str(folder / f"shard{number}.h5") for number in range(4)]
    for path in paths:
        labels = random.integers(4, size=2000)
        images = random.integers(200, size=(len(labels), 3, 32, 32), dtype=np.uint8)
        for label in range(4):
            images[labels == label, :, 8 * label : 8 * label + 8] += 50
        with h5py.File(path, "w") as file:
            file["images"], file["labels"] = images, labels
    return paths


def _write_speech(folder: Path, random: np.random.Generator) -> tuple[list[str], list[str]]:
    """Write noisy sung notes, both as loose wav files and as a seqbin file with its manifest."""
    import soundfile

    seconds = np.arange(12 * _RATE) / _RATE
    tones = {
        name: (8000 * np.sin(2 * np.pi * pitch * seconds)).astype(np.int16)
        for name, pitch in _NOTES.items()
    }
    paths, texts = [], random.choice(list(_NOTES), 600).tolist()
    with (
        SeqbinWriter(folder / "notes.seqbin") as writer,
        open(folder / "notes.jsonl", "w") as manifest,
    ):
        for text in texts:
            frames = int(random.integers(2 * _RATE, len(seconds)))
            wav = io.BytesIO()
            noise = random.integers(-4000, 4000, frames, np.int16)
            soundfile.write(wav, tones[text][:frames] + noise, _RATE, format="WAV")
            number = writer.add(wav.getbuffer())
            paths.append(str(folder / f"{number}.wav"))
            Path(paths[-1]).write_bytes(wav.getbuffer())
            line = {
                "audio_filepath": f"notes.seqbin_{number}",
                "duration": frames / _RATE,
                "text": text,
            }
            print(json.dumps(line), file=manifest)
    return paths, texts


def _prepare_images(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = batch
    return images[:, 0, ::4, ::4].flatten(1) / 64 - 2, labels


def _prepare_speech(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    spectrum = torch.fft.rfft(batch["audio"][:, :1024]).abs()[:, :64] / 50
    return spectrum, torch.tensor([list(_NOTES).index(text) for text in batch["text"]])


def _train(name: str, loader: Any, prepare: Prepare) -> tuple[float, float]:
    """Fit a linear classifier, and return the samples per second and the share it got right."""
    torch.manual_seed(0)
    weights = torch.zeros(64, 4, requires_grad=True)
    samples = correct = 0
    began = time.perf_counter()
    with tqdm(
        total=_EPOCHS * len(loader), desc=f"  {name}", unit="batch", leave=False, disable=None
    ) as bar:
        for _ in range(_EPOCHS):
            for batch in loader:
                inputs, labels = prepare(batch)
                scores = inputs @ weights
                loss = torch.nn.functional.cross_entropy(scores, labels)
                (gradient,) = torch.autograd.grad(loss, weights)
                weights.data -= 0.1 * gradient
                samples += len(labels)
                correct += int((scores.argmax(1) == labels).sum())
                bar.update()
    return samples / (time.perf_counter() - began), correct / samples


def _at_its_best(name: str, make: Callable[..., Any], prepare: Prepare) -> float:
    """Train at each worker count, print the fastest run, and return its rate."""
    runs = []
    for count in _WORKER_COUNTS:
        rate, right = _train(name, make(num_workers=count, persistent_workers=count > 0), prepare)
        runs.append((rate, right, count))
    rate, right, count = max(runs)
    print(f"  {name:<34}{rate:>10,.0f} samples/s with {count} workers, {right:.0%} right")
    return rate


def _compare(title: str, loaders: dict[str, Callable[..., Any]], prepare: Prepare) -> None:
    print(title)
    usual, expert, ours = (_at_its_best(name, make, prepare) for name, make in loaders.items())
    print(
        f"  With a tiny model's training included, we run at {ours / usual:.1f} times the usual "
        "code's rate,"
    )
    print(f"  and {ours / expert:.1f} times the expert's.\n")


def _compare_on_hdf5(shards: list[str], keys: tuple[str, ...]) -> None:
    shuffled: dict[str, Any] = {"batch_size": 250, "shuffle": True}
    files: data.Dataset[Any] = data.ConcatDataset(
        [recipes.OneHDF5File(path, keys) for path in shards]
    )
    mapped = recipes.MappedHDF5(shards, keys)
    whole: dict[str, Any] = {
        "batch_sampler": recipes.ShuffledBatches(len(mapped), 250),
        "collate_fn": recipes.unchanged,
    }
    loaders: dict[str, Callable[..., Any]] = {
        "The usual code: h5py": functools.partial(data.DataLoader, files, **shuffled),
        "An expert's: np.memmap": functools.partial(data.DataLoader, mapped, **whole),
        "torchdata_ext": functools.partial(DataLoader, ConcatHDF5Dataset(shards, keys), **shuffled),
    }
    _compare("HDF5: 8,000 images in 4 files, shuffled", loaders, _prepare_images)


def _compare_on_speech(folder: Path, paths: list[str], texts: list[str]) -> None:
    speech = SeqbinAudioDataset(folder / "notes.jsonl")
    batches = BucketBatchSampler(speech.durations, max_batch_length=200)
    torchs = functools.partial(data.DataLoader, batch_sampler=batches)
    loose = recipes.LooseAudio(paths, texts)
    in_batches = recipes.WaveBatches(paths, texts)
    loaders: dict[str, Callable[..., Any]] = {
        "The usual code: soundfile": functools.partial(torchs, loose, collate_fn=recipes.pad_audio),
        "An expert's: wave and NumPy": functools.partial(
            torchs, in_batches, collate_fn=recipes.unchanged
        ),
        "torchdata_ext": functools.partial(
            DataLoader, speech, batch_sampler=batches, collate_fn=PadCollate()
        ),
    }
    _compare(
        "Speech: 600 recordings of 2 to 12 s, in padded batches of 200 s", loaders, _prepare_speech
    )


class _Fragile(ConcatHDF5Dataset):
    """This dataset crashes its process at one sample, to show a crash report."""

    def __getitem__(self, index: Any) -> Any:
        sample = super().__getitem__(index)
        if index == 4321:
            # Not a call such as string_at, in which ctypes on Windows turns the fault into an
            # OSError.
            return ctypes.c_char.from_address(1).value
        return sample


def _no_core_file(worker: int) -> None:
    if os.name == "posix":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def run() -> None:
    torch.set_num_threads(1)  # The models are too small for more.
    random, keys = np.random.default_rng(0), ("images", "labels")
    with tempfile.TemporaryDirectory(prefix="torchdata_ext-demo-") as name:
        folder = Path(name)
        shards = _write_shards(folder, random)
        _compare_on_hdf5(shards, keys)
        _compare_on_speech(folder, *_write_speech(folder, random))
        print("A crash, on purpose: sample 4321 reads from a bad address.")
        try:
            fragile = _Fragile(shards, keys)
            for _ in DataLoader(fragile, 64, num_workers=2, worker_init_fn=_no_core_file):
                pass
        except WorkerCrashError as error:
            print(f"WorkerCrashError: {error}")
