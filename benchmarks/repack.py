"""`torchdata-ext repack` beside an h5py loop over slabs that writes the same storage.

Both run in this process, so neither pays for starting Python, and both wait for the disk.
"""

import contextlib
import functools
import io
import os
import tempfile
import time

import h5py
import numpy as np

from benchmarks.harness import Result, interleave, parse_arguments, report
from torchdata_ext.cli.main import main

GZIP = {"compression": "gzip", "shuffle": True}
SLAB_BYTES = 32 << 20
WORKLOADS = {
    "frames": ((320, 3, 160, 320), "u1", {**GZIP, "chunks": (64, 1, 40, 80)}, []),
    "rows": ((300_000, 64), "f4", {**GZIP, "chunks": (8192, 4)}, []),
    "patches": ((128, 384, 384), "u2", {**GZIP, "chunks": (1, 384, 384)}, ["--window=64,64,64"]),
    "lzf": ((320, 3, 160, 320), "u1", {"compression": "lzf", "chunks": (64, 1, 40, 80)}, []),
}


def generate(path, shape, dtype, storage):
    """Write smooth values with a little noise, which compress to about a half."""
    random = np.random.default_rng(0)
    steps = random.integers(-1, 2, shape, np.int8)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=(128 + steps.cumsum(-1, np.int16)).astype(dtype), **storage)
        return file["x"].nbytes


def ours(source, output, flags):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["repack", source, output, *flags]) == 0


def slab_loop(source, output, storage):
    """Each slab is made of whole chunks of both files, so no chunk is decoded or encoded twice."""
    with h5py.File(source) as old, h5py.File(output, "w") as new:
        x = old["x"]
        copy = new.create_dataset("x", x.shape, x.dtype, **storage)
        rows = int(np.lcm(x.chunks[0], (copy.chunks or (1,))[0]))
        rows *= max(1, SLAB_BYTES * len(x) // (rows * x.nbytes))
        for start in range(0, len(x), rows):
            copy[start : start + rows] = x[start : start + rows]
    with open(output, "rb") as file:
        os.fsync(file.fileno())


def rate(write, output, nbytes):
    os.remove(output)
    began = time.perf_counter()
    write()
    return nbytes / 1e6 / (time.perf_counter() - began)


def measure(name, folder, rounds):
    shape, dtype, stored, flags = WORKLOADS[name]
    source, first, second = (f"{folder}/{part}.h5" for part in ("source", "ours", "loop"))
    nbytes = generate(source, shape, dtype, stored)
    ours(source, first, flags)
    with h5py.File(first) as file:
        options = ("chunks", "compression", "compression_opts", "shuffle")
        storage = {option: getattr(file["x"], option) for option in options}
    slab_loop(source, second, storage)
    with h5py.File(first) as one, h5py.File(second) as other:
        if not np.array_equal(one["x"], other["x"]):
            raise SystemExit(f"{name}: the copies differ")
    runs = {
        "repack": functools.partial(rate, lambda: ours(source, first, flags), first, nbytes),
        "h5py loop over slabs": functools.partial(
            rate, lambda: slab_loop(source, second, storage), second, nbytes
        ),
    }
    results = {contender: Result("") for contender in runs}
    interleave(runs, results, rounds)
    sizes = f"{os.path.getsize(first) / 1e6:.1f} MB against {os.path.getsize(second) / 1e6:.1f} MB"
    report(f"{name}: chunks {stored['chunks']} to {storage['chunks']}, {sizes}", "MB/s", results)


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, WORKLOADS)
    for workload in arguments.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            measure(workload, scratch, arguments.rounds)
