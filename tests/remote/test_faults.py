"""What a server can do wrong, and what must never be told."""

import base64
import os
import signal
import traceback
import warnings

import numpy as np
import pytest
import torch

from tests import internals
from tests.hdf5.files import write
from tests.helpers import assert_same
from tests.remote.services import Mock
from tests.remote.test_hdf5 import frames
from tests.speech.corpus import corpus, encode, noise, write_manifest
from torchdata_ext import (
    ConcatHDF5Dataset,
    DataError,
    DataLoader,
    PadCollate,
    SeqbinAudioDataset,
    WorkerCrashError,
)
from torchdata_ext.cli.main import main

# An option that only fsspec knows sends requests through it.
FSSPEC = {"storage_options": {"block_size": 0}}


@pytest.fixture
def dataset(server):
    return ConcatHDF5Dataset(frames(server, 1), "x")


@pytest.mark.parametrize("fault", [408, 429, 500, 503, "reset", "stall", "cut", "short"])
def test_passing_faults_are_retried_and_lasting_ones_named(server, dataset, monkeypatch, fault):
    internals.replace(monkeypatch, stall_seconds=0.2 if fault == "stall" else 30)
    internals.replace(monkeypatch, attempts=4)
    server.faults = [fault] * 2
    assert_same(dataset[7], ConcatHDF5Dataset(server.folder, "x")[7])
    server.faults = [fault] * 99
    named = {
        "reset": "connection failed",
        "stall": "stalled",
        "cut": "too few",
        "short": "too few",
    }.get(fault, fault)
    with pytest.raises(
        DataError if fault in ("cut", "short") else ConnectionError,
        match=f"0.h5.* 4 attempts.*{named}",
    ):
        dataset[7]


def test_pauses_double_and_follow_retry_after(start, monkeypatch, pauses):
    asked = iter([{}] * 3 + [{"Retry-After": 9}] + [{}] * 4)
    internals.replace(monkeypatch, first_pause=0.2)
    busy = start(Mock(lambda call: call.reply(503, headers=next(asked))))
    with pytest.raises(ConnectionError):
        ConcatHDF5Dataset(f"{busy.url}/a.h5", "x")
    assert all(0.1 * 2**k <= pauses[k] <= 0.2 * 2**k for k in (0, 1, 2, 4, 5, 6)) and pauses[3] == 9


@pytest.mark.parametrize("options", [{}, FSSPEC], ids=["direct", "fsspec"])
@pytest.mark.parametrize("ignores", [set(), {"if-match"}, {"etag"}])
def test_a_replaced_object_is_never_read(server, options, ignores):
    server.ignores = ignores
    dataset = ConcatHDF5Dataset(frames(server, 1), "x", **options)
    dataset[0]
    write(server.folder / "0.h5", x=np.zeros((40, 20_000), "u1"), y=range(40))
    os.utime(server.folder / "0.h5", (1e9, 1e9))
    with pytest.raises(DataError, match=r"0\.h5 was changed or replaced"):
        dataset[[3, 9]]


@pytest.mark.parametrize("options", [{}, FSSPEC], ids=["direct", "fsspec"])
def test_a_server_that_ignores_ranges(server, options):
    dataset = ConcatHDF5Dataset(frames(server, 1), "x", **options)
    server.ignores = {"range"}
    for read in (
        lambda: dataset[3],
        lambda: ConcatHDF5Dataset(f"{server.url}/0.h5", "x", **options),
    ):
        with pytest.raises(DataError, match="ignores requests for a range"):
            read()


def test_another_range_than_was_asked_for(server, dataset):
    server.faults = ["shifted"]
    with pytest.raises(DataError, match="range"):
        dataset[3]


def test_missing_and_forbidden_objects_are_named(server, dataset):
    with pytest.raises(FileNotFoundError, match=r"absent\.h5"):
        ConcatHDF5Dataset(f"{server.url}/absent.h5")
    (server.folder / "0.h5").unlink()
    with pytest.raises(DataError, match=r"0\.h5 was deleted"):
        dataset[3]
    server.secret = "never"
    for read in (lambda: dataset[3], lambda: ConcatHDF5Dataset(f"{server.url}/0.h5")):
        with pytest.raises(PermissionError, match=r"403.*0\.h5"):
            read()


def test_a_fault_while_opening_is_not_called_damage(server):
    url = frames(server, 1)[0]
    server.faults = [None] + [500] * 99
    with pytest.raises(ConnectionError, match="status 500"):
        ConcatHDF5Dataset(url, "x")


def test_a_missing_client_names_its_extra(monkeypatch):
    import fsspec

    def refuse(*_, **__):
        raise ImportError("Please install gcsfs to access Google Storage")

    monkeypatch.setattr(fsspec.core, "url_to_fs", refuse)
    with pytest.raises(ImportError, match=r"gcsfs.*torchdata_ext\[gcs\]"):
        ConcatHDF5Dataset("gs://bucket/a.h5")


def test_urls_that_differ_only_in_their_query_stay_apart(server):
    write(server.folder / "get", x=[1, 2])
    dataset = ConcatHDF5Dataset([f"{server.url}/get?id={k}" for k in (1, 2, 1)], "x")
    assert len({source.file for source in dataset.sources}) == 2
    server.secret = "id=2"
    assert dataset[2:4].tolist() == [1, 2]
    with pytest.raises(PermissionError):
        ConcatHDF5Dataset([f"{server.url}/get?id={k}" for k in (2, 1)], "x")


@pytest.mark.parametrize("how", ["query", "login", "entries"])
def test_secrets_are_told_nowhere(server, tmp_path, monkeypatch, capsys, how):
    internals.replace(monkeypatch, store_index_after=0)
    monkeypatch.setenv("TORCHDATA_EXT_CACHE", str(tmp_path / "kept"))
    (server.folder / "a.wav").write_bytes(encode(noise(9000)))
    server.secret = base64.b64encode(b"me:hush").decode() if how == "login" else "hush"
    url = (
        f"{server.url}/a.wav".replace("//", "//me:hush@")
        if how == "login"
        else f"{server.url}/a.wav?Signature=hush"
    )
    source = (
        str(write_manifest(tmp_path / "a.jsonl", [{"audio": url}] * 2)) if how == "entries" else url
    )
    for _ in range(2):
        dataset = SeqbinAudioDataset(
            source, fields=["id"], data_cache=tmp_path / "kept", data_cache_bytes=0
        )
    assert len(dataset[0]["audio"]) == 9000
    (
        main(["inspect", source]),
        main(["verify", source]),
        main(["pack", source, str(tmp_path / "kept/packed")]),
    )
    loader = DataLoader(dataset, num_workers=1, on_error="skip")
    server.faults = ["reset"] * 999
    told = [str(dataset), str(dataset.column("id")[:]), *capsys.readouterr()]
    with warnings.catch_warnings(record=True) as caught, pytest.raises(WorkerCrashError) as raised:
        list(loader)
    told += [str(one.message) for one in caught] + traceback.format_exception(raised.value)
    with pytest.raises(ConnectionError) as raised:
        dataset[0]
    told += traceback.format_exception(raised.value)
    told += [str(loader.state_dict()), *(str(vars(report)) for report in loader.failures)]
    told += [
        path.read_bytes().decode("latin-1")
        for path in (tmp_path / "kept").rglob("*")
        if path.is_file()
    ]
    assert "a.wav" in told[0] and not [
        text for text in told if "hush" in text or server.secret in text
    ]


def test_resuming_and_retrying_are_as_on_disk(server, tmp_path):
    def die_once(sample):
        if sample["text"] == "7" and (tmp_path / "armed").exists():
            (tmp_path / "armed").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return {**sample, "draw": torch.rand(())}

    def loader_of(source):
        torch.manual_seed(0)
        dataset = SeqbinAudioDataset(source, crop=0.3, fields=["text"], transform=die_once)
        return DataLoader(
            dataset, 4, shuffle=True, num_workers=2, collate_fn=PadCollate(), on_error="retry"
        )

    expected = list(loader_of(corpus(server.folder)[0]))
    (tmp_path / "armed").touch()
    first, second = loader_of(f"{server.url}/a.jsonl"), loader_of(f"{server.url}/a.jsonl")
    server.faults = [None, 500, "cut", None, 429]
    with pytest.warns(RuntimeWarning, match="SIGKILL"):
        batches = iter(first)
        got = [next(batches), next(batches)]
        second.load_state_dict(first.state_dict())
        list(batches)
    assert_same(got + list(second), expected)
