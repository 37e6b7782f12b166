"""Datasets on the paths that map their files."""

import os
import pickle
import random
import signal
import sys

import numpy as np
import pytest
import torch

from tests import internals
from tests.hdf5.files import write
from tests.helpers import assert_same, run_python
from tests.speech.corpus import corpus, encode, noise, write_seqbin
from torchdata_ext import (
    AddNoise,
    Column,
    ConcatHDF5Dataset,
    DataError,
    DataLoader,
    LogMel,
    PadCollate,
    SeqbinAudioDataset,
    SpecAugment,
)
from torchdata_ext.kernels import extension

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps files")


@pytest.fixture(autouse=True)
def warm_cache(monkeypatch):
    """Otherwise the first batches, and any after a look at the disk, would be read rather than
    mapped.
    """
    internals.replace(monkeypatch, cold_batches=0)


def is_mapped(folder):
    with open("/proc/self/maps") as maps:
        return str(folder) in maps.read()


def batch_of(dataset, collate=None):
    return next(iter(DataLoader(dataset, len(dataset), collate_fn=collate or PadCollate())))


@pytest.mark.parametrize("seed", range(12))
def test_one_call_reads_all_plain_columns(tmp_path, both, calls, seed):
    rng, width = random.Random(seed), [3, 5000, 30_000][seed % 3]
    for k, rows in enumerate([12, 0, 20, 9]):
        x = np.random.default_rng(k).random((rows, width), np.float32)
        write(
            tmp_path / f"{k}.h5",
            x=x,
            y=np.arange(rows),
            z=np.arange(rows).astype(">i2"),
            w=np.arange(3) + k,
        )
    keys = [
        "x",
        Column("y", window=range(-1, 2)),
        "z",
        Column("w", whole=True),
        Column.ROW,
        Column.SOURCE,
    ]
    where = rng.choice([None, lambda columns: columns["y"] != 5])
    options = {"window": rng.choice([None, 2]), "stride": rng.choice([1, 2]), "where": where}

    def read():
        dataset = ConcatHDF5Dataset(tmp_path, keys, **options)
        dataset[:]
        calls.clear()
        indices = random.Random(seed).choices(range(len(dataset)), k=50)
        batches = [dataset[indices], dataset[indices[0]], dataset[np.array(indices)[::3]]]
        # The big-endian column needs converting, so it is gathered apart.
        assert set(calls) == (set() if extension.level is None else {"rows", "pieces"})
        assert calls.count("pieces") in (0, 3)
        return batches, pickle.loads(pickle.dumps(dataset))[indices], dataset.__getitems__([-1, 0])

    assert_same(*both(read))


@pytest.mark.parametrize("first_dtype", ["f4", "f2", "f8"])
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize(
    ("shapes", "axis"),
    [([(3,), (), (14,)], 0), ([(2, 5), (2, 1)], 1), ([(2, 1100, 9), (2, 1500, 9)], 1)],
)
def test_stacked_columns_are_gathered_straight_into_their_places(
    tmp_path, both, calls, shapes, axis, window, first_dtype
):
    rng = np.random.default_rng(0)
    stored = {f"m{k}": rng.random((9, *shape), np.float32) for k, shape in enumerate(shapes)}
    stored["m0"] = stored["m0"].astype(first_dtype)
    path = write(tmp_path / "a.h5", **stored, y=np.arange(9))
    joined = np.concatenate(
        [one.reshape(9, *one.shape[1:] or [1]) for one in stored.values()], 1 + axis
    )
    indices = rng.integers(8, size=70)

    def read():
        dataset = ConcatHDF5Dataset(path, [Column(list(stored), concat=axis, window=window), "y"])
        dataset[:]
        calls.clear()
        x, y = dataset[indices]
        assert extension.level is None or calls == ["rows"]
        return x.numpy(), y.numpy()

    assert_same(both(read), [(joined[indices[:, None] + np.arange(window)], indices)] * 2)


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "PCM_32", "FLOAT"])
@pytest.mark.parametrize(
    "form", [{}, {"mono": False}, {"mono": False, "channels_first": False}, {"sample_rate": 8000}]
)
@pytest.mark.parametrize("channels", [1, 2, 9])
def test_audio_straight_into_the_batch(tmp_path, both, subtype, form, channels):
    entries = [
        encode(noise(frames, channels, frames), subtype=subtype) for frames in (9000, 40_001, 8300)
    ]
    dataset = SeqbinAudioDataset(write_seqbin(tmp_path / "a.seqbin", entries), **form)
    expected = PadCollate()(list(dataset))
    assert_same(both(lambda: batch_of(dataset)), [expected] * 2)


@pytest.mark.parametrize(
    "kind", [("WAV", "PCM_16", "LITTLE"), ("WAV", "PCM_16", "BIG"), ("FLAC",), ("AIFF",)]
)
@pytest.mark.parametrize(("channels", "rate"), [(1, 16_000), (2, 16_000), (1, 8000)])
def test_features_straight_into_the_batch(tmp_path, both, calls, kind, channels, rate):
    entries = [
        encode(noise(frames, channels, frames), rate, *kind) for frames in (9000, 100, 20_001)
    ]
    path = write_seqbin(tmp_path / "a.seqbin", entries)
    for transform in (LogMel(level=-20), LogMel.whisper(layout="model")):
        dataset = SeqbinAudioDataset(path, sample_rate=16_000, transform=transform)
        for got, expected in both(lambda d=dataset: (batch_of(d), PadCollate()(list(d)))):
            assert_same(got, expected)
    assert calls.count("features") == 12


@pytest.mark.parametrize("seed", range(12))
def test_plain_wavs_in_a_batch_equal_those_read_alone(tmp_path, calls, seed):
    rng = random.Random(seed)
    odd = [
        encode(noise(900), format="FLAC"),
        encode(noise(900, 2)),
        encode(noise(900)) + b"LIST\0\0\0\0",
        b"\1\0",
    ]
    for name in "ab":
        entries = [encode(noise(rng.choice([1, 399, 5000, 70_001]), seed=k)) for k in range(11)]
        write_seqbin(tmp_path / f"{name}.seqbin", [*entries, odd[seed % 4]])
    transform = [None, [LogMel(), SpecAugment()], LogMel.whisper(layout="model")][seed % 3]
    part = SeqbinAudioDataset(tmp_path, raw_sample_rate=16_000, transform=transform, fields="id")
    dataset = part + SeqbinAudioDataset(
        tmp_path, raw_sample_rate=16_000, transform=transform, fields="id", speed=1
    )
    plain = [k for k in range(48) if k % 12 != 11]
    batches = [rng.choices(plain, k=9) for _ in range(3)] + [[0, 11, 1]]
    torch.manual_seed(seed)
    got = list(
        DataLoader(
            dataset, batch_sampler=batches, collate_fn=PadCollate(), generator=torch.Generator()
        )
    )
    torch.manual_seed(seed)
    assert_same(got, [PadCollate()([dataset[k] for k in batch]) for batch in batches])


def readers(folder, **options):
    """For small rows, large rows, audio and features: a file, and a call that reads up to
    its end.
    """
    for name, shape in (("small", (9000, 4)), ("large", (9, 9000))):
        path = write(folder / f"{name}.h5", x=np.ones(shape, "f4"))
        dataset = ConcatHDF5Dataset(path, "x", **options)
        yield path, lambda dataset=dataset: dataset[:]
    for name, transform in (
        ("audio", None),
        ("features", LogMel()),
        ("plain", None),
        ("plain features", LogMel()),
    ):
        (folder / name).mkdir()
        entries = [encode(noise(9000, seed=k)) for k in range(5)]
        source = (
            write_seqbin(folder / name / "a.seqbin", entries)
            if "plain" in name
            else corpus(folder / name)[0]
        )
        dataset = SeqbinAudioDataset(source, transform=transform, **options)
        yield folder / name / "a.seqbin", lambda dataset=dataset: batch_of(dataset)


@pytest.mark.parametrize("lost", [6, 50_000], ids=["within the last page", "whole pages"])
@pytest.mark.parametrize("number", range(6))
def test_a_file_truncated_in_mid_read_is_named(tmp_path, calls, monkeypatch, number, lost):
    path, read = list(readers(tmp_path))[number]
    read()
    assert is_mapped(path)
    size, handler = path.stat().st_size, signal.getsignal(signal.SIGBUS)
    for name in ("rows", "pcm", "features"):

        def truncating(*arguments, function=getattr(extension.compiled, name)):  # noqa: B008
            os.truncate(path, size - lost)
            return function(*arguments)

        monkeypatch.setattr(extension.compiled, name, truncating)
    with pytest.raises(DataError, match=f"{path.name} was truncated"):
        read()
    assert signal.getsignal(signal.SIGBUS) is handler


@pytest.mark.parametrize("way", ["sample", "transform", "sum", "noise", "unpadded"])
def test_audio_that_loses_its_end_while_it_is_read_never_comes_with_zeros(
    tmp_path, calls, monkeypatch, way
):
    path = write_seqbin(tmp_path / "a.seqbin", [encode(noise(9000, seed=k)) for k in range(3)])
    dataset = SeqbinAudioDataset(path)
    transformed = dataset.subset(slice(None), transform=lambda sample: sample)
    add_noise, sample = AddNoise(dataset, p=1), dataset[0]
    read = {
        "sample": lambda: dataset[2],
        "transform": lambda: batch_of(transformed),
        "sum": lambda: batch_of(transformed + dataset),
        "noise": lambda: add_noise(sample),
        "unpadded": lambda: next(iter(DataLoader(dataset, 3, collate_fn=PadCollate(fields=[])))),
    }[way]
    read()
    size = path.stat().st_size

    def truncating(*arguments, function=extension.compiled.pcm):
        os.truncate(path, size - 6)
        return function(*arguments)

    monkeypatch.setattr(extension.compiled, "pcm", truncating)
    with pytest.raises(DataError, match=r"a\.seqbin was truncated"):
        read()


def test_a_bus_error_elsewhere_still_reaches_its_handler(tmp_path, calls):
    script = """
        import faulthandler, mmap, os, numpy as np
        from torchdata_ext.kernels import pcm
        faulthandler.enable()
        file = open("a", "w+b")
        file.truncate(8192)
        mapped = mmap.mmap(file.fileno(), 0)
        file.truncate(0)
        try:
            pcm.convert(memoryview(mapped), "<i2", 1, 0, np.empty(4096, np.float32))
        except EOFError:
            print("survived", flush=True)
        mapped[0]
    """
    result = run_python(script, tmp_path, check=False)
    assert (result.stdout, result.returncode) == (
        "survived\n",
        -signal.SIGBUS,
    ) and "Bus error" in result.stderr


@pytest.mark.parametrize("why", ["mmap=False", "too large for memory"])
def test_files_that_are_never_mapped(tmp_path, monkeypatch, why):
    if why != "mmap=False":
        internals.replace(monkeypatch, memory_for_maps=lambda: 100_000)
    for _, read in list(readers(tmp_path, mmap=why != "mmap=False")):
        first = read()
        assert_same(read(), first)
        assert not is_mapped(tmp_path)


def test_large_pieces_are_read_while_the_cache_is_cold(tmp_path, calls, monkeypatch):
    internals.replace(monkeypatch, cold_batches=4)
    for path, read in list(readers(tmp_path))[1:]:
        first = read()
        assert not is_mapped(path)
        for _ in range(1000):  # Any look at the disk, such as an import's, starts the count again.
            assert_same(read(), first)
            if is_mapped(path):
                break
        assert is_mapped(path)


def test_small_labels_beside_data_that_is_too_large_are_mapped(tmp_path, calls, monkeypatch):
    internals.replace(monkeypatch, memory_for_maps=lambda: 100_000)
    dataset = ConcatHDF5Dataset(
        write(tmp_path / "a.h5", x=np.ones((99, 999), "f4"), y=np.arange(99)), ("x", "y")
    )
    for _ in range(2):
        assert_same(dataset[[7, 3]], (torch.ones(2, 999), torch.tensor([7, 3])))
    assert calls == ["rows", "pieces", "rows"]
