"""Check a build of the kernels against NumPy, on every instruction set:
`python standalone.py [the .so file]`.

It needs no torch, so that it also runs under AddressSanitizer and on an emulated processor. Every
buffer ends where its allocation does, so that the sanitizer sees a step past it.
"""

import importlib.util
import mmap
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

ALONE = (0, 0, 0)
rng = np.random.default_rng(0)


def load(path):
    spec = importlib.util.spec_from_file_location("_compiled", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def misaligned(array, unit=1):
    """A copy that starts at some multiple of `unit` bytes."""
    skip = unit * int(rng.integers(64 // unit))
    memory = np.empty(skip + array.nbytes, np.uint8)
    copy = memory[skip:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def empty(*shape):
    return misaligned(np.full(shape, 7, np.float32), 4)


def audio(count, format):
    """Stored bytes, and their values."""
    if format == 3:
        values = rng.uniform(-1, 1, count).astype(np.float32)
        return misaligned(values.view(np.uint8)), values
    width = format + 2
    wide = np.zeros((count, 4), np.uint8)
    wide[:, 4 - width :] = rng.integers(256, size=(count, width))
    return misaligned(wide[:, 4 - width :].ravel()), wide.view("<i4")[:, 0].astype(
        np.float32
    ) / np.float32(2**31)


def check_pcm(kernels, level):
    format, channels, frames = (
        int(rng.integers(4)),
        int(rng.choice([1, 1, 2, 3, 7])),
        int(rng.integers(700)),
    )
    (stored, values), channel, out = (
        audio(frames * channels, format),
        int(rng.integers(-1, channels)),
        empty(frames),
    )
    kernels.pcm(level, stored, format, channels, channel, out, rng.random() < 0.5)
    values = values.reshape(frames, channels)
    assert np.array_equal(out, values.mean(1) if channel < 0 else values[:, channel])


def check_features(kernels, level):
    size = int(rng.choice([1, 2, 3, 30, 127, 160, 200, 254, 400, 441, 512, 551, 1102, 1200, 4096]))
    taps, hop = (
        int(rng.choice([size, rng.integers(1, size + 1)])),
        int(rng.integers(1, 2 * size + 1)),
    )
    bins, frames, format = (
        int(rng.choice([1, 3, 16, 17, 80])),
        int(rng.integers(1, 40)),
        int(rng.integers(4)),
    )
    window, emphasis = rng.random(taps, np.float32), float(rng.choice([0, 0.97]))
    filters = rng.random((bins, size // 2 + 1), np.float32)
    stored, values = audio(int(rng.integers(frames * hop + taps)), format)
    mirrored = int(rng.choice([0, taps + 1 + rng.integers(2 * len(values) + 1)]))
    if mirrored:
        frames = min(frames, (mirrored - 1) // hop + 1)
    mean, scale, out = misaligned(rng.random(bins, np.float32), 4), empty(bins), empty(frames, bins)
    plan = kernels.plan(window, size, hop, emphasis, filters, 0.01, 0.02)
    kernels.features(level, plan, stored, format, mirrored, 0.0, mean, scale, out)
    padded = np.concatenate([values.astype(float), np.zeros(frames * hop + taps + mirrored)])
    padded = np.pad(padded[:mirrored], taps // 2, "reflect") if mirrored else padded
    cut = padded[hop * np.arange(frames)[:, None] + np.arange(taps)]
    if emphasis:
        cut = cut - cut.mean(1, keepdims=True)
        cut = cut - emphasis * np.hstack([cut[:, :1], cut[:, :-1]])
    powers = np.abs(np.fft.rfft(cut * window, size)) ** 2 @ filters.T
    np.testing.assert_allclose(out, (np.log(np.maximum(powers + 0.01, 0.02)) - mean) * 7, atol=1e-3)


def check_gathers(kernels, level):
    size, count, stride = (
        int(rng.choice([1, 4, 8, 33, 256, 4099])),
        int(rng.choice([1, 9, 600])),
        int(rng.integers(1, 3)),
    )
    counts = rng.integers(0, 6, int(rng.integers(1, 9)))
    counts[0] += 1
    lengths = counts * stride * size + 3
    memory = misaligned(rng.integers(256, size=lengths.sum(), dtype=np.uint8))
    extents, numbers, ends = (
        np.stack([lengths.cumsum() - lengths, lengths], 1),
        np.arange(len(counts)),
        counts.cumsum(),
    )
    runs, indices = (
        np.stack([ends, (counts - ends) * stride, numbers]),
        rng.integers(ends[-1], size=count),
    )
    out, (sources, rows) = (
        misaligned(np.zeros((count, size), np.uint8)),
        np.empty((2, count), np.int64),
    )
    stream = rng.random() < 0.5
    column = (memory, extents, numbers, np.full(len(counts), 3), size, stream, ALONE)
    threads = int(rng.choice([1, 1, 3]))
    touched = kernels.rows(level, indices, runs, stride, [column], [out], sources, rows, threads)
    assert np.array_equal(sources, ends.searchsorted(indices, "right")) and touched == sorted(
        set(sources.tolist())
    )
    expected = memory[(extents[sources, 0] + 3 + rows * size)[:, None] + np.arange(size)]
    assert np.array_equal(rows, (indices - (ends - counts)[sources]) * stride) and np.array_equal(
        out, expected
    )
    run = int(rng.choice([one for one in range(1, size + 1) if size % one == 0]))
    start, turn = int(rng.integers(3)), run + int(rng.integers(2, 5))
    shared = misaligned(np.zeros((count, size // run, turn), np.uint8))
    member = (*column[:-1], (start, run, turn))
    kernels.rows(level, indices, runs, stride, [member], [shared], sources, rows, threads)
    padding = (0, 0), (0, 0), (start, turn - start - run)
    assert np.array_equal(shared, np.pad(expected.reshape(count, -1, run), padding))
    out[:], offsets = 0, 3 + rows * size
    assert (
        kernels.pieces(level, (memory, extents, sources, offsets, 0, stream, ALONE), out, threads)
        == touched
    )
    assert np.array_equal(out, expected)
    for wrong in (-1, lengths[sources[-1]] - size + 1, 2**63 - 1):
        offsets[-1] = wrong
        assert (
            kernels.pieces(
                level, (memory, extents, sources, offsets, 0, False, ALONE), out, threads
            )
            is None
        )
    for wrong in (-1, ends[-1], 2**63 - 1):
        indices[-1] = wrong
        assert (
            kernels.rows(level, indices, runs, stride, [column], [out], sources, rows, threads)
            is None
        )


def strided(shape, dtype, lead=()):
    """Part of a larger array of random bytes, perhaps transposed or reversed."""
    order = rng.permutation(len(shape)) if rng.random() < 0.3 else np.arange(len(shape))
    whole = [*lead, *(shape[axis] + int(rng.choice([0, 0, 2])) for axis in order)]
    bytes_ = rng.integers(256, size=int(np.prod(whole)) * np.dtype(dtype).itemsize, dtype=np.uint8)
    array = misaligned(bytes_).view(dtype).reshape(whole)
    array = array.transpose([*range(len(lead)), *(np.argsort(order) + len(lead))])
    array = array[(..., *(slice(-size, None) for size in shape))]
    return array[..., ::-1] if rng.random() < 0.1 else array


def check_place(kernels, level):
    shape, item = (
        tuple(rng.choice([1, 2, 3, 4, 5, 9, 16, 17, 70], int(rng.integers(1, 4)))),
        int(rng.choice([1, 2, 4, 8])),
    )
    source, target = strided(shape, f"u{item}"), strided(shape, f"u{item}")
    kernels.place(level, source, target)
    assert np.array_equal(source, target)
    planes = strided(shape, "u1", (item,))
    kernels.place(level, planes, target)
    assert np.array_equal(target, np.moveaxis(planes, 0, -1).copy().view(f"u{item}")[..., 0])


def check_boxes(kernels, level):
    axes, item = int(rng.integers(1, 5)), int(rng.choice([1, 2, 4, 6, 16]))
    data = misaligned(rng.integers(256, size=(*[7] * axes, item), dtype=np.uint8))
    step, records = rng.integers(1, 3, axes), []
    expected = np.zeros((12, *[3] * axes, item), np.uint8)
    for number, slot in enumerate(expected):
        start, count = rng.integers(3, size=axes), rng.choice([1, 2, 3, 3], axes)
        slot[tuple(map(slice, count))] = data[tuple(map(slice, start, start + count * step, step))]
        records.append([start @ data.strides[:-1], number * slot.nbytes, *count])
    records, steps = np.array(records), np.array([step * data.strides[:-1], expected.strides[1:-1]])
    kernels.boxes(level, data, records, steps, item, out := misaligned(np.zeros_like(expected)))
    assert np.array_equal(out, expected)
    records[-1, rng.integers(2 + axes)] = rng.choice([-1, data.nbytes + out.nbytes, 2**63 - 1])
    assert raises(ValueError, kernels.boxes, level, data, records, steps, item, out)


def check_densify(kernels, level):
    counts, width = rng.integers(1, 9, int(rng.integers(1, 12))), int(rng.integers(1, 30))
    values = misaligned(rng.normal(size=counts.sum()).astype(rng.choice(["f4", "f8"])), 8)
    indices = misaligned(rng.integers(width, size=len(values)).astype(rng.choice(["i4", "i8"])), 8)
    expected, kept = (
        np.zeros((len(counts), width), values.dtype),
        rng.random(width) < rng.choice([0.5, 1]),
    )
    np.add.at(expected, (np.repeat(np.arange(len(counts)), counts), indices), values)
    places = None if kept.all() else np.where(kept, kept.cumsum() - 1, -1)
    out = misaligned(np.ones((len(counts), kept.sum()), values.dtype), 8)
    arguments = values, values.itemsize, indices, indices.itemsize, counts, width, places, out
    assert kernels.densify(*arguments) is None and np.array_equal(out, expected[:, kept])
    indices[-1] = rng.choice([-1, width])
    assert kernels.densify(*arguments) == len(counts) - 1


def check_cached_rows(kernels, level):
    slots, band, size, count = (int(rng.integers(1, most)) for most in (9, 6, 70, 40))
    memory = misaligned(rng.integers(256, size=(slots, band, size), dtype=np.uint8))
    slot_of, used_at = (
        misaligned(np.append(rng.permutation(slots), -1), 8),
        misaligned(np.zeros(slots, np.int64), 8),
    )
    sources, rows, out = (
        np.zeros(count, np.int64),
        rng.integers(slots * band, size=count),
        np.empty((count, size), "u1"),
    )
    arguments = level, sources, rows, np.zeros(1, np.int64), band, slot_of, used_at, 5, memory, out
    assert kernels.cached_rows(*arguments) and np.array_equal(
        out, memory[slot_of[rows // band], rows % band]
    )
    assert set(np.flatnonzero(used_at)) == set(slot_of[rows // band])
    rows[-1] = rng.choice([-1, slots * band, (slots + 1) * band, 2**63 - 1])
    assert not kernels.cached_rows(*arguments)


def check_fletcher32(kernels, level):
    size = int(rng.choice([1, 2, 63, 64, 129, 16_384, 40_001]))
    data = misaligned(rng.integers(rng.choice([0, 255]), 256, size, dtype=np.uint8))
    sums = np.append(data, np.zeros(size % 2, np.uint8)).view(">u2").cumsum(dtype=np.int64)
    first, second = (
        (int(total) - 1) % 65535 + 1 if total else 0 for total in (sums[-1], sums.sum())
    )
    assert kernels.fletcher32(data) == second << 16 | first


def raises(error, function, *arguments):
    try:
        function(*arguments)
    except error:
        return True
    return False


def check_refusals(kernels, level):
    floats, bytes_ = np.ones(8, np.float32), np.zeros(16, np.uint8)
    filters = np.ones((2, 5), np.float32)
    plan = kernels.plan(floats, 8, 1, 0, filters, 0, 1)
    assert kernels.plan(np.ones(262, np.float32), 262, 1, 0, np.ones(132, np.float32), 0, 1) is None
    one_piece = bytes_, np.array([0, 16]), np.zeros(1, int), np.zeros(1, int), 0, False
    for function, *arguments in [
        (kernels.pcm, kernels.BEST_LEVEL + 1, bytes_, 0, 1, 0, floats, False),
        (kernels.pcm, level, bytes_, 0, 1, 0, floats[:7], False),
        (kernels.pcm, level, bytes_, 0, 1, 1, floats, False),
        (kernels.pcm, level, bytes_, 1, 1, 0, floats[:5], False),
        (kernels.pcm, level, bytes_, 4, 1, 0, floats[:4], False),
        (kernels.plan, floats, 7, 1, 0, filters, 0, 1),
        (kernels.plan, floats, -8, 1, 0, filters, 0, 1),
        (kernels.plan, floats, 8, 0, 0, filters, 0, 1),
        (kernels.plan, floats, 8, 1, 0, floats, 0, 1),
        (kernels.features, level, plan, bytes_, 0, 0, 0, None, None, floats[:7]),
        (kernels.features, level, plan, bytes_, 0, -1, 0, None, None, floats),
        (kernels.features, level, plan, bytes_, 0, 0, 0, floats[:1], None, floats),
        (
            kernels.pieces,
            level,
            (bytes_, np.array([0, 16]), np.zeros(2, int), np.zeros(1, int), 0, False, ALONE),
            bytes_,
            1,
        ),
        (
            kernels.pieces,
            level,
            (bytes_, np.array([0, 16]), np.zeros(3, int), np.zeros(3, int), 0, False, ALONE),
            bytes_,
            1,
        ),
        *(
            (kernels.pieces, level, (*one_piece, interleave), bytes_, 1)
            for interleave in [(0, 0, 4), (-1, 2, 4), (3, 2, 4), (0, 2, 5), (0, 8, 4), (0, 2, -4)]
        ),
        (kernels.unchanged, {0: SimpleNamespace(record=b"short")}, [0], 0.0),
        (kernels.place, level, floats, floats[:7]),
        (kernels.place, level, bytes_.reshape(2, 8), floats),
    ]:
        assert raises(ValueError, function, *arguments), arguments


def check_truncation(kernels, level):
    with tempfile.TemporaryFile() as file:
        os.truncate(file.fileno(), 1 << 18)
        mapped, out = mmap.mmap(file.fileno(), 0), np.empty(1 << 17, np.float32)
        kernels.pcm(level, mapped, 0, 1, 0, out, False)
        os.truncate(file.fileno(), 10)
        assert raises(EOFError, kernels.pcm, level, mapped, 0, 1, 0, out, False)
        column = (
            mapped,
            np.array([0, 1 << 18]),
            np.zeros(64, int),
            np.zeros(64, int),
            0,
            False,
            ALONE,
        )
        assert raises(EOFError, kernels.pieces, level, column, np.empty((64, 1 << 18), np.uint8), 3)


def check_unchanged(kernels):
    with tempfile.TemporaryFile() as file:
        status = os.fstat(file.fileno())
        times = *divmod(status.st_mtime_ns, 10**9), *divmod(status.st_ctime_ns, 10**9)
        due = np.float64(5).view(np.int64)
        record = np.array([file.fileno(), 0, *times, status.st_nlink, due])
        kept = {"good": SimpleNamespace(record=record.tobytes())}
        assert kernels.unchanged(kept, ["good"] * 2, 5.0) and kernels.unchanged(kept, [], 9.0)
        assert not kernels.unchanged(kept, ["good"], 5.1)
        assert not kernels.unchanged(kept, ["good", "closed"], 0.0)
        for field in range(7):
            wrong = record.copy()
            wrong[field] -= 1000
            kept["wrong"] = SimpleNamespace(record=wrong.tobytes())
            assert not kernels.unchanged(kept, ["good", "wrong"], 0.0)


def main():
    installed = None if sys.argv[1:] else importlib.util.find_spec("torchdata_ext").origin
    kernels = load(
        sys.argv[1] if installed is None else Path(installed).parent / "kernels/_compiled.abi3.so"
    )
    check_unchanged(kernels)
    for level in range(kernels.BEST_LEVEL + 1):
        for _ in range(150):
            for check in (
                check_pcm,
                check_features,
                check_gathers,
                check_place,
                check_boxes,
                check_densify,
            ):
                check(kernels, level)
            for check in (check_cached_rows, check_fletcher32):
                check(kernels, level)
        check_refusals(kernels, level)
        check_truncation(kernels, level)
        print(f"level {level} passed")


if __name__ == "__main__":
    main()
