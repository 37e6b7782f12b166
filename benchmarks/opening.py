"""The second open of a corpus, from its stored index, against the first. Also a worker's cost."""

import argparse
import gc
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
import soundfile

from torchdata_ext import Column, ConcatHDF5Dataset, DataLoader, SeqbinAudioDataset, SeqbinWriter


def files(folder, count):
    with h5py.File(folder / "0.h5", "w") as file:
        file["x"], file["y"] = np.zeros((10, 16), np.float32), np.arange(10)

    def add(number):
        shutil.copyfile(folder / "0.h5", folder / f"{number}.h5")

    for number in range(1, count):
        add(number)
    return lambda cache: ConcatHDF5Dataset(folder, ("x", "y"), index_cache=cache), lambda: add(
        count
    )


def groups(folder, count):
    with h5py.File(folder / "0.h5", "w", libver="latest") as file:
        file["0/x"], file["0/y"] = np.zeros(16, np.float32), 1
        for number in range(1, count // 8):
            h5py.h5o.copy(file.id, b"0", file.id, b"%d" % number)
    for number in range(1, 8):
        shutil.copyfile(folder / "0.h5", folder / f"{number}.h5")
    keys = [Column(key, whole=True) for key in "xy"]
    return lambda cache: ConcatHDF5Dataset(folder, keys, groups="*", index_cache=cache), None


def utterances(folder, count):
    with SeqbinWriter(folder / "0.seqbin") as writer:
        for _ in range(20_000):
            writer.add(b"\0\0" * 8)
    for number in range(1, count // 20_000 + 1):
        os.link(folder / "0.seqbin", folder / f"{number}.seqbin")
    line = (
        json.dumps({"audio_filepath": "%d.seqbin_%d", "duration": 0.001, "text": "word " * 12})
        + "\n"
    )
    with open(folder / "train.jsonl", "w") as manifest:
        manifest.writelines(line % (k // 20_000, k % 20_000 + 1) for k in range(count))
    return lambda cache: SeqbinAudioDataset(folder / "train.jsonl", index_cache=cache), None


def loose_files(folder, count):
    (folder / "clips").mkdir()
    soundfile.write(folder / f"clips/{count - 1}.wav", np.zeros(8), 8000)
    line = json.dumps({"audio_filepath": "clips/%d.wav", "duration": 0.001, "text": "word " * 12})
    with open(folder / "train.jsonl", "w") as manifest:
        for number in range(count):
            os.close(os.open(f"{folder}/clips/{number}.wav", os.O_CREAT))
            print(line % number, file=manifest)

    def open_it(cache):
        return SeqbinAudioDataset(folder / "train.jsonl", index_cache=cache)

    return open_it, (folder / "clips/new.wav").touch


WORKLOADS = {
    "files": (files, 5000),
    "groups": (groups, 200_000),
    "utterances": (utterances, 2_000_000),
    "loose_files": (loose_files, 500_000),
}


def timed(open_it, cache):
    gc.collect()
    began = time.perf_counter()
    dataset = open_it(cache)
    return time.perf_counter() - began, dataset


def private_bytes(_):
    gc.collect()  # As a long run would, which touches every Python object.
    return sum(
        part.private_dirty
        for part in psutil.Process().memory_maps()
        if not part.path.startswith("/")
    )


def worker_bytes(dataset, method):
    """The memory that a worker has to itself, besides the pages of mapped files."""
    batches = [np.random.randint(len(dataset), size=256).tolist()] * 2
    options = {"num_workers": 1, "multiprocessing_context": method, "collate_fn": private_bytes}
    return list(DataLoader(dataset, batch_sampler=batches, **options))[-1]


def run(name, folder, arguments):
    make, _ = WORKLOADS[name]
    (data := folder / "data").mkdir()
    count, cache = getattr(arguments, name), folder / "cache"
    open_it, add_one = make(data, count)
    pairs = []
    for _ in range(arguments.rounds):
        shutil.rmtree(cache, ignore_errors=True)
        first, expected = timed(open_it, cache)
        if not cache.exists():
            return print(
                f"\n{count:,} {name} open in {first:.2f} s, which is too quick to be stored"
            )
        pairs.append((first, statistics.median(timed(open_it, cache)[0] for _ in range(3))))
    dataset = open_it(cache)
    if repr(dataset) != repr(expected) or repr(dataset[-1]) != repr(expected[-1]):
        raise SystemExit(f"{name}: the second open gives another dataset")
    first, second = map(statistics.median, zip(*pairs, strict=True))
    size = sum(path.stat().st_size for path in cache.rglob("*.index"))
    print(
        f"\n{count:,} {name}: the first open takes {first:.2f} s, the second {second:.3f} s; "
        f"{size / 1e6:.0f} MB stored"
    )
    print(f"  the second open is {statistics.median(a / b for a, b in pairs):.0f}× as quick")
    for method in ("fork", "spawn") if arguments.memory else ():
        extra = worker_bytes(dataset, method) - worker_bytes([0], method)
        print(f"  under {method}, the dataset adds {extra / 1e6:.0f} MB to a worker")
    if add_one is not None:
        add_one()
        print(f"  with one more file, an open takes {timed(open_it, cache)[0]:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"any of {', '.join(WORKLOADS)}; by default all",
    )
    for workload, (_, default) in WORKLOADS.items():
        parser.add_argument(f"--{workload}", type=int, default=default, help="how many of them")
    parser.add_argument("--rounds", type=int, default=1, help="first opens of each workload")
    parser.add_argument(
        "--memory", action="store_true", help="also measure what the dataset adds to a worker"
    )
    parsed = parser.parse_args()
    for workload in parsed.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            run(workload, Path(scratch), parsed)
