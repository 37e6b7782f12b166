"""A shuffled batch of small rows from 3,000 files, and from 30,000.

Each dataset has a process of its own, since those of one process share its mappings and
descriptors.
"""

import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import opening
from benchmarks.harness import machine
from torchdata_ext import ConcatHDF5Dataset, DataLoader

COUNTS = 3000, 30_000


def endless(loader):
    while True:
        yield from loader


def first_epoch(folder, count):
    global batches
    paths = [f"{folder}/{number}.h5" for number in range(count)]
    dataset = ConcatHDF5Dataset(paths, ("x", "y"), index_cache=False)
    batches = endless(DataLoader(dataset, 256, shuffle=True, drop_last=True))
    return seconds_a_batch(len(dataset) // 256)


def seconds_a_batch(count):
    began = time.perf_counter()
    for _ in range(count):
        next(batches)
    return (time.perf_counter() - began) / count


if __name__ == "__main__":
    print(machine())
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1) as few,
        ProcessPoolExecutor(1) as many,
    ):
        opening.files(Path(scratch), max(COUNTS))
        for count, side in zip(COUNTS, (few, many), strict=True):
            first = side.submit(first_epoch, scratch, count).result()
            print(f"{count:,} files: {first * 1e3:.2f} ms a batch in the first epoch")
        rounds = []
        for _ in range(7):
            rounds.append([side.submit(seconds_a_batch, 100).result() for side in (few, many)])
    for count, seconds in zip(COUNTS, zip(*rounds, strict=True), strict=True):
        print(f"{count:,} files: {statistics.median(seconds) * 1e3:.2f} ms a batch after that")
    print(f"the ratio: {statistics.median(slow / quick for quick, slow in rounds):.1f}")
