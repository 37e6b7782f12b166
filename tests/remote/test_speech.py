"""Speech by URL, against the same files on disk."""

import io
import json
import shutil
import tarfile
import threading

import pytest
import torch

from tests import internals
from tests.hdf5.files import write
from tests.helpers import assert_same
from tests.speech.corpus import corpus, encode, noise, write_manifest, write_seqbin
from tests.speech.test_shards import SHARDS
from torchdata_ext import (
    ConcatHDF5Dataset,
    DataError,
    DataLoader,
    LogMel,
    PadCollate,
    SeqbinAudioDataset,
    SeqbinReader,
)
from torchdata_ext.cli.main import main


def tar(path, files, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))


def lay_out(folder):
    """Corpora of each kind, and the source that names each."""
    corpus(folder)
    sounds = {
        f"u{k}": encode(noise(4000 + 99 * k, seed=k), format=["WAV", "FLAC"][k % 2])
        for k in range(20)
    }
    for inner in ("loose", "kaldi", "libri/7/8", "lists"):
        (folder / inner).mkdir(parents=True)
    for name, data in sounds.items():
        (
            (folder / f"loose/{name} é.wav").write_bytes(data),
            (folder / f"libri/7/8/{name}.flac").write_bytes(data),
        )
    (folder / "libri/7/8/7-8.trans.txt").write_text(
        "".join(f"{name} SAID {name}\n" for name in sounds)
    )
    (folder / "lists/a.csv").write_text(
        "path,text\n" + "".join(f"../loose/{name} é.wav,{name}\n" for name in sounds)
    )
    (folder / "kaldi/wav.scp").write_text("r ../libri/7/8/u9.flac\n")
    (
        (folder / "kaldi/segments").write_text("a r 0.1 0.2\nb r 0 0.3\n"),
        (folder / "kaldi/text").write_text("a x\nb y\n"),
    )
    for number in range(2):
        columns = (
            ((f"{name}.wav", data), (f"{name}.txt", name.encode())) for name, data in sounds.items()
        )
        tar(folder / f"shard-{number}.tar", {name: data for pair in columns for name, data in pair})
    write_manifest(
        folder / "tar.jsonl", [{"audio": f"tar:shard-1.tar#u{k}.wav", "text": "x"} for k in (3, 1)]
    )
    return [
        "a.jsonl",
        "a.seqbin",
        "lists/a.csv",
        "kaldi/",
        "libri/",
        "shard-{0..1}.tar",
        "shard-*.tar",
        "tar.jsonl",
    ]


def batches(dataset, **options):
    torch.manual_seed(0)
    return list(DataLoader(dataset, 7, shuffle=True, collate_fn=PadCollate(), **options))


@pytest.mark.parametrize("number", range(8))
def test_each_kind_of_source_over_http(server, number):
    source = lay_out(server.folder)[number]
    for options in ({"fields": ["id"]}, {"transform": LogMel(), "speed": (0.9, 1)}):
        remote, local = (
            SeqbinAudioDataset(f"{top}/{source}", **options) for top in (server.url, server.folder)
        )
        assert_same(
            (remote.durations, batches(remote), remote[1]),
            (local.durations, batches(local), local[1]),
        )


def test_a_local_manifest_may_name_urls_or_have_a_remote_root(server, tmp_path):
    lay_out(server.folder)
    names = ["a.seqbin_3", "loose/u1 é.wav", "libri/7/8/u2.flac"]
    expected = list(SeqbinAudioDataset([{"audio": name} for name in names], root=server.folder))
    assert_same(
        list(SeqbinAudioDataset([{"audio": name} for name in names], root=server.url)), expected
    )
    for tops in ([server.url] * 3, [server.url, server.folder, server.url]):
        lines = [{"audio": f"{top}/{name}"} for top, name in zip(tops, names, strict=True)]
        for first in range(3):
            dataset = SeqbinAudioDataset(write_manifest(tmp_path / "a.jsonl", lines[first:]))
            assert_same(list(dataset), expected[first:])
    with pytest.raises(FileNotFoundError, match=r"line 2.*absent\.wav"):
        SeqbinAudioDataset(
            write_manifest(tmp_path / "b.jsonl", [lines[2], {"audio": f"{server.url}/absent.wav"}])
        )
    assert SeqbinReader(f"{server.url}/a.seqbin")[2] == SeqbinReader(server.folder / "a.seqbin")[2]


@pytest.mark.parametrize("status", [403, 404])
def test_a_folder_that_cant_be_listed_loses_nothing_in_silence(server, status):
    (chapter := server.folder / "7/8").mkdir(parents=True)
    (chapter / "7-8-0001.flac").write_bytes(encode(noise(400), format="FLAC"))
    (chapter / "7-8.trans.txt").write_text("7-8-0001 SAID\n")
    shutil.copytree(SHARDS / "shar", server.folder / "shar")
    server.refusals["/"] = status
    assert SeqbinAudioDataset(f"{server.url}/7/8/7-8-0001.flac")[0]["text"] == "SAID"
    with pytest.warns(UserWarning, match="can't be listed, so any fields"):
        SeqbinAudioDataset(f"{server.url}/shar/cuts.000000.jsonl.gz")
    server.refusals[".txt"] = 403
    with pytest.warns(UserWarning, match="access to .*7-8.trans.txt is denied"):
        assert "text" not in SeqbinAudioDataset(f"{server.url}/7/8/7-8-0001.flac")[0]


@pytest.mark.parametrize("source", ["a.jsonl", "lists/a.csv", "shard-0.tar"])
def test_a_batch_is_one_request_an_utterance_and_all_at_once(server, source):
    lay_out(server.folder)
    dataset = SeqbinAudioDataset(f"{server.url}/{source}")
    server.log.clear()
    server.gate = threading.Barrier(7)
    list(DataLoader(dataset, batch_sampler=[range(0, 20, 3)], collate_fn=PadCollate()))
    assert len(server.log) == 7


@pytest.mark.parametrize("crop", [None, 0.5])
@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_segments_of_a_long_recording_fetch_little(server, format, crop):
    path = write_seqbin(server.folder / "a.seqbin", [encode(noise(300 * 16_000), format=format)])
    lines = [{"audio": "a.seqbin_1", "offset": 40 * k + 5, "duration": 2} for k in range(7)]
    remote, local = (
        SeqbinAudioDataset(lines, root=top, crop=crop) for top in (server.url, server.folder)
    )
    server.log.clear()
    assert_same(batches(remote), batches(local))
    assert sum(server.fetched()) < path.stat().st_size / 4


@pytest.mark.parametrize(
    ("source", "name"), [("a.jsonl", "a.seqbin"), ("lists/a.csv", "loose/u0 é.wav")]
)
def test_a_replaced_object_is_named(server, source, name):
    lay_out(server.folder)
    dataset = SeqbinAudioDataset(f"{server.url}/{source}")
    shutil.move(shutil.copy(server.folder / name, server.folder / "new"), server.folder / name)
    with pytest.raises(DataError, match=f"{name} was changed or replaced"):
        batches(dataset)


@pytest.mark.parametrize("kind", ["hdf5", "speech"])
def test_a_stored_index_saves_the_reads_and_is_never_stale(server, tmp_path, monkeypatch, kind):
    def opened():
        server.log.clear()
        if kind == "speech":
            return SeqbinAudioDataset(f"{server.url}/a.tar", index_cache=tmp_path / "indexes")
        return ConcatHDF5Dataset(f"{server.url}/a.h5", "x", index_cache=tmp_path / "indexes")

    internals.replace(monkeypatch, store_index_after=0)
    for count in (3, 4):
        tar(server.folder / "a.tar", {f"{k}.wav": encode(noise(99, seed=k)) for k in range(count)})
        write(server.folder / "a.h5", {"chunks": (1,), "compression": 1}, x=range(count))
        expected, again = list(opened()), opened()
        assert server.fetched() == [1] and len(expected) == count
        assert_same(list(again), expected)


def test_the_commands(server, tmp_path, capsys):
    lay_out(server.folder), write(server.folder / "a.h5", x=range(5))
    tar(server.folder / "b.tgz", {"a.wav": encode(noise(900)), "a.txt": b"words"}, "w:gz")
    for name in ("a.jsonl", "a.h5", "libri/"):
        assert main(["verify", f"{server.url}/{name}"]) == 0 and capsys.readouterr()
        assert main(["inspect", "--json", f"{server.url}/{name}"]) == 0
        assert f"{server.url}/{name}" in json.loads(capsys.readouterr().out)[0]["python"]
    assert (
        main(["pack", f"{server.url}/lists/a.csv", f"{server.url}/b.tgz", str(tmp_path / "packed")])
        == 0
    )
    packed, local = (
        SeqbinAudioDataset(tmp_path / "packed"),
        SeqbinAudioDataset(server.folder / "lists/a.csv"),
    )
    assert len(packed) == 21
    assert_same(list(packed)[:20], list(local))
    with pytest.raises(SystemExit):
        main(["pack", f"{server.url}/a.jsonl", f"{server.url}/out"])
    assert "must be a local folder" in capsys.readouterr().err
