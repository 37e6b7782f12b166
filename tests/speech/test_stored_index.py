"""Every open here is compared with one that uses no store, in its samples, durations
and warnings.
"""

import io
import os
import shutil
import tarfile

import numpy as np
import pytest

from tests import internals
from tests.helpers import ROOT
from tests.speech.corpus import corpus, encode, noise, write_manifest, write_seqbin
from tests.storage.caching import fork_at_once, opener, rewrite_unnoticeably  # noqa: F401
from torchdata_ext import DataError
from torchdata_ext import SeqbinAudioDataset as Speech

# ruff: noqa: F811


def wav(path, frames=800):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode(noise(frames, seed=frames)))
    return path


def tar(path, text, count=3):
    with tarfile.open(path, "w") as archive:
        for k in range(count):
            for name, data in (
                (f"{k}.wav", encode(noise(500 + k))),
                (f"{k}.txt", f"{text}{k}".encode()),
            ):
                (member := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(member, io.BytesIO(data))


def test_a_changed_manifest_or_container(tmp_path, opener):
    manifest = corpus(tmp_path, 3)[0]
    opener.twice(Speech, manifest)
    rewrite_unnoticeably(manifest, b'"text": "1"', b'"text": "x"')
    assert opener.twice(Speech, manifest)[1]["text"] == "x"
    (tmp_path / "a.seqbin").unlink()
    write_seqbin(tmp_path / "a.seqbin", [encode(noise(4999))] * 3)
    assert len(opener.twice(Speech, manifest)[2]["audio"]) == 4999


def test_options(tmp_path, opener):
    write_seqbin(tmp_path / "a.seqbin", [b"\1\0" * 800] * 2)
    line = {"path": "a.seqbin_1", "text": "a", "other": "é", "n": 1, "noisy": "a.seqbin_2", "id": 7}
    manifest = write_manifest(
        tmp_path / "a.jsonl", [line, line | {"n": 2.5, "noisy": None, "offset": 0.05}]
    )
    choices = [
        {},
        {"raw_sample_rate": 4000},
        {"columns": {"text": "other"}},
        {"columns": {"offset": None}},
    ]
    for options in [
        *choices,
        {"fields": ["n", "id"]},
        {"fields": ["other"]},
        {"audio_fields": ["noisy"]},
    ]:
        opener.twice(Speech, [manifest, manifest], **options)
    assert opener(Speech, [manifest, manifest], fields=["n"]).column("n").dtype == float
    opener(
        Speech, [manifest, manifest], speed=(1, 2), sample_rate=4000, min_duration=0.03
    ).durations[0] = 1
    assert opener.scanned == []


def test_root_working_folder_and_home(tmp_path, opener, monkeypatch):
    manifest = write_manifest(tmp_path / "a.jsonl", [{"path": "x.wav", "duration": 0.01}])
    home = write_manifest(tmp_path / "home.jsonl", [{"path": "~/x.wav", "duration": 0.01}])
    for frames in (100, 200):
        folder = wav(tmp_path / str(frames) / "x.wav", frames).parent
        assert len(opener.twice(Speech, manifest, root=folder)[0]["audio"]) == frames
    for frames in (100, 200):
        monkeypatch.chdir(tmp_path / str(frames))
        for options in ({}, {"root": "."}):
            assert len(opener.twice(Speech, manifest, **options)[0]["audio"]) == frames
    for frames in (100, 200):
        monkeypatch.setenv("HOME", str(tmp_path / str(frames)))
        assert len(opener.twice(Speech, home)[0]["audio"]) == frames
    opener.twice(Speech, manifest)
    wav(tmp_path / "x.wav", 300)  # The manifest's own folder comes first.
    assert len(opener.twice(Speech, manifest)[0]["audio"]) == 300


@pytest.mark.parametrize("count", [3, 50])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_loose_file_that_has_gone(tmp_path, opener, count, mixed):
    paths = [wav(tmp_path / f"audio/{k}.wav", 9) for k in range(count)]
    names = [str(path) if mixed and k % 2 else f"audio/{path.name}" for k, path in enumerate(paths)]
    manifest = write_manifest(
        tmp_path / "a.jsonl", [{"path": name, "duration": 1} for name in names]
    )
    opener.twice(Speech, manifest)
    (tmp_path / "checkpoint.pt").touch()
    opener(Speech, manifest)
    assert opener.scanned == []
    paths[-1].unlink()
    with pytest.raises(FileNotFoundError, match=f"line {count}"):
        Speech(manifest, index_cache=opener.folder)


@pytest.mark.parametrize("form", ["folder", "manifest", "dicts"])
def test_only_new_and_changed_files_are_measured(tmp_path, opener, monkeypatch, form):
    def source():
        lines = [{"path": str(path)} for path in sorted((tmp_path / "audio").iterdir())]
        if form == "manifest" and len(lines) != len(listed):
            write_manifest(tmp_path / "a.jsonl", lines)
            listed[:] = lines
        return {
            "folder": tmp_path / "audio",
            "manifest": tmp_path / "a.jsonl",
            "dicts": iter(lines),
        }[form]

    def opened():
        measured.clear()
        durations = Speech(source(), index_cache=opener.folder).durations
        return (durations * 16_000).round().tolist(), [call.arguments[1] for call in measured]

    measured, listed = internals.spy(monkeypatch, "measure_recording"), []
    for k in (1, 2, 3):
        wav(tmp_path / f"audio/{k}.wav", 100 * k)
    assert opened() == ([100, 200, 300], [0, 1, 2])
    assert opened() == ([100, 200, 300], [])
    rewrite_unnoticeably(
        tmp_path / "audio/2.wav", (16_000).to_bytes(4, "little"), (8000).to_bytes(4, "little")
    )
    assert opened() == ([100, 400, 300], [1])
    wav(tmp_path / "audio/0.wav", 50)
    assert opened() == ([50, 100, 400, 300], [0])


def test_a_measured_segment_follows_its_line(tmp_path, opener):
    wav(tmp_path / "x.wav", 16_000)
    for offset in (0.25, 0.5):
        manifest = write_manifest(tmp_path / "a.jsonl", [{"path": "x.wav", "offset": offset}])
        assert opener.twice(Speech, manifest).durations[0] == 1 - offset


def test_kaldi_tables_that_come_change_and_go(tmp_path, opener):
    (tmp_path / "wav.scp").write_text(f"a {wav(tmp_path / 'x.wav', 16_000)}\n")
    opener.twice(Speech, tmp_path)
    for name, text in [
        ("text", "a one"),
        ("text", "a two"),
        ("utt2dur", "a 0.9"),
        ("segments", "a a 0 0.5"),
    ]:
        (tmp_path / name).write_text(text)
        opener.twice(Speech, tmp_path)
    (tmp_path / "segments").unlink()
    dataset = opener.twice(Speech, tmp_path)
    assert (dataset[0]["text"], dataset.durations[0]) == ("two", 0.9)


@pytest.mark.parametrize(
    ("source", "content", "side", "prefix"),
    [
        ("audio", None, "audio/1/2/1-2.trans.txt", "1_2_3 "),
        ("audio", None, "transcripts.txt", "1_2_3\t"),
        ("train.tsv", "{}\naudio/1/2/1_2_3.wav\t800\n", "train.wrd", ""),
        (
            "a.json",
            '{{"audio_filepath": "audio/1/2/1_2_3.wav", "text_filepath": "t.txt"}}\n',
            "t.txt",
            "",
        ),
    ],
)
def test_texts_in_side_files(tmp_path, opener, source, content, side, prefix):
    wav(tmp_path / "audio/1/2/1_2_3.wav")
    if content:
        (tmp_path / source).write_text(content.format(tmp_path))
    if side != "t.txt":
        assert "text" not in opener.twice(Speech, tmp_path / source)[0]
    for text in ("one", "two"):
        (tmp_path / side).write_text(f"{prefix}{text}\n")
        assert opener.twice(Speech, tmp_path / source)[0]["text"] == text


def test_only_new_and_changed_shards_are_scanned(tmp_path, opener):
    for name in "bcd":
        tar(tmp_path / f"{name}.tar", name)
    opener.twice(Speech, tmp_path, fields=["id"])
    tar(tmp_path / "a.tar", "a")
    tar(tmp_path / "c.tar", "new", 5)
    assert len(opener(Speech, tmp_path, fields=["id"])) == 14 and opener.scanned == [
        "a.tar",
        "c.tar",
    ]
    opener(Speech, [tmp_path / "d.tar", tmp_path / "b.tar"], fields=["id"])
    assert opener.scanned == []


def test_the_archives_and_side_fields_of_a_shar_folder(tmp_path, opener):
    folder = shutil.copytree(ROOT / "tests/fixtures/shards/shar", tmp_path / "shar")
    first = opener.twice(Speech, folder, fields=["id"])[0]["id"]
    os.utime(folder / "recording.000001.tar")
    opener(Speech, folder, fields=["id"])
    assert opener.scanned == ["cuts.000001.jsonl.gz"]
    write_manifest(folder / "text.000000.jsonl", [{"cut_id": first, "text": "other"}])
    opener(Speech, folder, fields=["id"])
    assert opener.scanned == ["cuts.000000.jsonl.gz"]


def test_warnings_come_again(tmp_path, opener):
    wav(tmp_path / "x.wav")
    (tmp_path / "bad.wav").write_bytes(b"RIFF")
    a = write_manifest(
        tmp_path / "a.jsonl",
        [{"path": "x.wav", "text": "a", "n": 1}, {"path": "x.wav", "_skipme": 1}],
    )
    b = write_manifest(tmp_path / "b.jsonl", [{"path": "bad.wav"}])
    opener.twice(Speech, [a, b], fields=["n"], missing_text="empty")
    assert len(opener.warnings) == 2 and "bad.wav, utterance 2" in opener.warnings[-1]
    with pytest.raises(DataError, match=r"The first is .*b\.jsonl, line 1"):
        opener(Speech, [a, b], fields=["n"])
    assert opener.twice(Speech, [b, a], missing_text="drop").column("text")[:].tolist() == ["a"]


def test_parallel_scans_give_the_same(tmp_path, opener, monkeypatch):
    for k in range(7):
        tar(tmp_path / f"{k}.tar", str(k))
        wav(tmp_path / f"audio/{k}.wav", 100 + k).with_suffix(".txt").write_text("words")
    source = [
        tmp_path / "audio",
        tmp_path / "*.tar",
        {"path": str(tmp_path / "audio/1.wav"), "text": "x"},
    ]
    expected = opener(Speech, source)
    fork_at_once(monkeypatch)
    opener.folder /= "other"
    found = opener(Speech, source)
    assert opener.scanned == ["audio"] and found.durations.tolist() == expected.durations.tolist()
    assert found.column("text")[:].tolist() == expected.column("text")[:].tolist()
    tar(tmp_path / "5.tar", "new")
    assert opener(Speech, source)[22]["text"] == "new0"


@pytest.mark.parametrize("names", ["clips/{}.wav", "clips/é{}.wav", "{}.wav"])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_new_file_that_no_line_names_needs_no_scan(tmp_path, opener, names, mixed):
    files = [wav(tmp_path / "clips" / os.path.basename(names.format(k))) for k in range(80)]
    lines = [{"path": names.format(k), "duration": 0.1} for k in range(80)]
    if mixed:  # Then each file is looked for by itself.
        lines.append({"path": str(files[0]), "duration": 0.1})
    manifest = write_manifest(tmp_path / "a.jsonl", lines)
    opener.twice(Speech, manifest)
    wav(tmp_path / "clips/new.wav")
    opener(Speech, manifest)
    assert opener.scanned == [] and len(opener.entries()) == 2
    opener(Speech, manifest)
    assert len(opener.entries()) == 2  # The renewed one serves as it is.
    files[70].rename(tmp_path / "clips/moved.wav")
    with pytest.raises(FileNotFoundError, match="line 71"):
        Speech(manifest, index_cache=opener.folder)


def test_a_changed_array(tmp_path, opener):
    wav(tmp_path / "a.wav")
    np.save(tmp_path / "a.npy", np.arange(3))
    lines = [{"path": "a.wav", "x": "a.npy", "y": [1]}, {"path": "a.wav", "x": [[1.5]], "y": [2]}]
    manifest = write_manifest(tmp_path / "a.jsonl", lines)
    assert opener.twice(Speech, manifest, array_fields=["y"]).lengths().tolist() == [1, 1]
    assert opener.twice(Speech, manifest, array_fields=["x"]).lengths().tolist() == [3, 1]
    np.save(tmp_path / "a.npy", np.arange(5))
    assert opener.twice(Speech, manifest, array_fields=["x"]).lengths().tolist() == [5, 1]


def test_a_changed_arrow_file(tmp_path, opener):
    from tests.speech.test_arrow import FILES, write_arrow

    for audio in (FILES, FILES[::-1]):
        write_arrow(tmp_path / "a.arrow", {"audio": audio, "x": [[1], [2, 3], [4]]})
        dataset = opener.twice(Speech, tmp_path, array_fields=["x"])
        assert dataset.column("id")[0] == audio[0]["path"][:2]
