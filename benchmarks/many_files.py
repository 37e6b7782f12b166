"""A shuffled batch of small rows from 3,000 files, and from 30,000."""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import opening
from benchmarks.harness import machine
from torchdata_ext import ConcatHDF5Dataset, DataLoader

COUNTS = 3000, 30_000


def endless(loader):
    while True:
        yield from loader


def seconds_a_batch(batches, count):
    began = time.perf_counter()
    for _ in range(count):
        next(batches)
    return (time.perf_counter() - began) / count


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        opening.files(Path(scratch), max(COUNTS))
        loaders = []
        for count in COUNTS:
            paths = [f"{scratch}/{number}.h5" for number in range(count)]
            dataset = ConcatHDF5Dataset(paths, ("x", "y"), index_cache=False)
            loaders.append(endless(DataLoader(dataset, 256, shuffle=True, drop_last=True)))
            first = seconds_a_batch(loaders[-1], len(dataset) // 256)
            print(f"{count:,} files: {first * 1e3:.2f} ms a batch in the first epoch")
        rounds = [[seconds_a_batch(batches, 100) for batches in loaders] for _ in range(7)]
    for count, seconds in zip(COUNTS, zip(*rounds, strict=True), strict=True):
        print(f"{count:,} files: {statistics.median(seconds) * 1e3:.2f} ms a batch after that")
    print(f"the ratio: {statistics.median(many / few for few, many in rounds):.1f}")
