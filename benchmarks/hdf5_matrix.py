"""Every layout, filter and dtype by every way of reading, against h5py with kept handles and the
same chunk cache.

Both sides run in this process and are timed by its CPU time, so our threads gain nothing.
"""

import functools
import itertools
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

from benchmarks.harness import parse_arguments
from torchdata_ext import Column, ConcatHDF5Dataset

WAYS = ("single rows", "batches", "slices", "patches")
SHARES = (0.1, 4)
"""The sizes of both sides' caches, as a share of the data."""
LEAST = 0.8
SHAPES = {
    "rows": ((16_384, 8, 8), (256, 8, 8), (16, 4, 4), 256),
    "frames": ((256, 64, 128), (8, 32, 64), (4, 32, 32), 64),
}
"""The shape of the data, of a chunk with many rows and of a patch, and the size of a batch."""
FILTERS = {
    "none": {},
    "gzip": {"compression": "gzip"},
    "gzip, shuffle": {"compression": "gzip", "shuffle": True},
    "gzip, fletcher32": {"compression": "gzip", "fletcher32": True},
    "fletcher32": {"fletcher32": True},
    "lzf": {"compression": "lzf"},
    **{
        name.lower(): dict(getattr(hdf5plugin, name)())
        for name in ("Zstd", "Blosc", "Blosc2", "LZ4", "Bitshuffle")
    },
    "szip": {"compression": "szip"},
    "scaleoffset": {"scaleoffset": 2},
}
COMPOUND = np.dtype([("a", "f4"), ("b", "i2")])
TYPES = {
    **{name: lambda x, name=name: x.astype(name) for name in ("u1", "?", "f2", ">f4", "c8")},
    "compound": lambda x: x.astype(COMPOUND),
    "fixed text": lambda x: x[:, 0, 0].astype("S8"),
    "variable text": lambda x: x[:, 0, 0].astype("S8").astype(h5py.string_dtype()),
}


def write(path, values, storage, chunks, options):
    with h5py.File(path, "w") as file:
        if storage == "virtual":
            layout = h5py.VirtualLayout(values.shape, values.dtype)
            layout[:] = h5py.VirtualSource(file.create_dataset("source", data=values))
            file.create_virtual_dataset("x", layout)
        elif storage == "external":
            file.create_dataset("x", data=values, external=[(f"{path}.raw", 0, values.nbytes)])
        elif storage == "compact":
            plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            plist.set_layout(h5py.h5d.COMPACT)
            file.create_dataset("x", data=values[:250], dcpl=plist)
        elif storage == "last axis":
            file["x"] = np.moveaxis(values, 0, -1)
        else:
            chunks = {
                "a row a chunk": (1, *values.shape[1:]),
                "many rows": chunks[: values.ndim],
            }.get(storage)
            file.create_dataset("x", data=values, chunks=chunks, **options)


def by_h5py(x, axis, patch):
    """Return the functions that hand-written code could use for each way of reading.

    The fastest counts.
    """
    view = x.asstr() if h5py.check_string_dtype(x.dtype) else x
    get = view.__getitem__ if not axis else lambda rows: np.moveaxis(x[..., rows], -1, 0).copy()
    one = view.__getitem__ if not axis else lambda row: x[..., row]

    def fancy(rows):
        unique, inverse = np.unique(rows, return_inverse=True)
        return get(unique)[inverse]

    def patches(origins):
        regions = (tuple(map(slice, origin, origin + patch)) for origin in origins)
        return np.stack(
            [np.moveaxis(x[(*r[1:], r[0])], -1, 0) if axis else view[r] for r in regions]
        )

    return [[one], [lambda rows: np.array([one(row) for row in rows]), fancy], [get], [patches]]


def comparable(found):
    if isinstance(found, dict):
        return np.rec.fromarrays([value.numpy() for value in found.values()], COMPOUND)
    return np.asarray(found)


def rate(read, requests, seconds):
    began, count = time.process_time(), 0
    while (spent := time.process_time() - began) < seconds or not count:
        read(next(requests))
        count += 1
    return count / spent


def ratios(path, axis, patch, size, cache_bytes, arguments):
    """Return our rate over h5py's for each way of reading."""
    # h5py reads a copy, since HDF5 gives all handles of one dataset the cache of the first.
    x = h5py.File(f"{path}.twin", rdcc_nbytes=cache_bytes, rdcc_nslots=100_003, rdcc_w0=0)["x"]
    shape, patch = np.roll(x.shape, -axis), np.array(patch[: x.ndim])
    open_ours = functools.partial(
        ConcatHDF5Dataset, path, Column("x", axis=axis), cache_bytes=cache_bytes
    )
    rows, patches, random, grid = (
        open_ours(),
        open_ours(window=patch.tolist()),
        np.random.default_rng(0),
        shape - patch + 1,
    )
    draws = [
        lambda: int(random.integers(len(rows))),
        lambda: random.integers(len(rows), size=size).tolist(),
        lambda: slice(first := int(random.integers(max(1, len(rows) - size))), first + size),
        lambda: random.integers(grid, size=(size, len(grid))),
    ]
    ours = [rows.__getitem__] * 3 + [lambda origins: patches[np.ravel_multi_index(origins.T, grid)]]
    if cache_bytes > x.nbytes:
        (
            rows[:],
            rows[:],
            patches.column(0)[np.linspace(0, len(patches) - 1, 4000).astype(int)],
            x[...],
        )
    found = []
    for way, draw, mine, theirs in zip(WAYS, draws, ours, by_h5py(x, axis, patch), strict=True):
        requests = [draw() for _ in range(500 if way == "single rows" else 60)]
        if not np.array_equal(comparable(mine(requests[0])), theirs[0](requests[0])):
            raise SystemExit(f"{path.name}: we and h5py give different {way}")
        sides = [(read, itertools.cycle(requests)) for read in (mine, *theirs)]
        rounds = [
            [rate(*side, 0.012 * arguments.stretch) for side in sides]
            for _ in range(arguments.rounds)
        ]
        found.append(statistics.median(one[0] / max(one[1:]) for one in rounds))
    x.file.close()  # Or the next handle would get this one's cache.
    return found


def layouts():
    for storage in ("contiguous", "last axis", "compact", "external", "virtual"):
        yield storage, "none", "f4"
    yield from itertools.product(("a row a chunk", "many rows"), FILTERS, ["f4"])


def dtypes():
    for dtype in TYPES:
        yield from (
            ("contiguous", "none", dtype),
            ("many rows", "none", dtype),
            ("many rows", "gzip", dtype),
        )


def matrix(cases, kind, folder, arguments):
    """Print a table, and return each cell as its ratio, its way of reading and its name."""
    shape, chunks, patch, size = SHAPES[kind]
    numbers = (
        np.random.default_rng(0)
        .integers(16, size=(*shape[:-1], shape[-1] // 4))
        .repeat(4, -1)
        .astype("f4")
    )
    print(f"\n{kind} of shape {shape[1:]}: our rate over h5py's")
    print(f"  {'':<40}" + "".join(f"{f'cache {share:g} times the data':>48}" for share in SHARES))
    print(f"  {'':<40}" + "".join(f"{way:>12}" for way in WAYS) * len(SHARES))
    cells = []
    for number, (storage, codec, dtype) in enumerate(cases()):
        if storage == "compact" and kind != "rows":
            continue
        values, path = TYPES.get(dtype, np.asarray)(numbers), folder / f"{number}.h5"
        write(path, values, storage, chunks, FILTERS[codec])
        shutil.copy(path, f"{path}.twin")
        name, line = f"{storage}; {codec}; {dtype}", ""
        for share in SHARES:
            found = ratios(
                path, -(storage == "last axis"), patch, size, int(values.nbytes * share), arguments
            )
            line += "".join(f"{ratio:>11.2f}×" for ratio in found)
            cells += [
                (one, way, f"{kind}; {name}; cache {share:g}")
                for one, way in zip(found, WAYS, strict=True)
            ]
        print(f"  {name:<40}{line}", flush=True)
    return cells


def summarise(cells):
    single = sorted(ratio for ratio, way, _ in cells if way == WAYS[0])
    judged = sorted(cell for cell in cells if cell[1] != WAYS[0])
    under = [cell for cell in judged if cell[0] < LEAST]
    print(
        f"\n{len(under)} of {len(judged)} cells for batches, slices and patches are under "
        f"{LEAST:g}×"
    )
    for ratio, way, name in under:
        print(f"  {ratio:.2f}×  {name}; {way}")
    for way in WAYS:
        own = [ratio for ratio, its_way, _ in cells if its_way == way]
        print(
            f"  {way}: least {min(own):.2f}×, median {statistics.median(own):.2f}×, most "
            f"{max(own):.2f}×"
        )
    print(
        f"  for single rows, {sum(ratio < LEAST for ratio in single)} of {len(single)} are under it"
    )
    print(f"  the median of the others: {statistics.median(cell[0] for cell in judged):.2f}×")


TABLES = {"rows": (layouts, "rows"), "frames": (layouts, "frames"), "dtypes": (dtypes, "rows")}

if __name__ == "__main__":
    parsed, measured = parse_arguments(__doc__, TABLES), []
    for table in parsed.workloads:
        with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
            measured += matrix(*TABLES[table], Path(directory), parsed)
    summarise(measured)
