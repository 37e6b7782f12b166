import ctypes
import os

import h5py
import numpy as np
import pytest

from tests import internals
from tests.cli.running import result
from tests.hdf5.files import shards, write
from tests.speech.corpus import corpus, encode, noise, write_manifest
from torchdata_ext.cli.main import main


def test_verify_lists_each_bad_utterance_even_one_that_crashes(tmp_path, capsys, monkeypatch):
    for k in range(6):
        (tmp_path / f"{k}.flac").write_bytes(
            encode(noise(9000), format="FLAC")[: -99 if k == 1 else None]
        )
    (tmp_path / "list.csv").write_text("path\n" + "\n".join(f"{k}.flac" for k in range(7)))
    clip = internals.get("open_recording")
    internals.replace(
        monkeypatch,
        open_recording=lambda one, row: ctypes.string_at(1) if row == 3 else clip(one, row),
    )
    problems = {
        os.path.basename(p["file"]): p["reason"]
        for p in result(capsys, "verify", tmp_path / "list.csv", code=1)["problems"]
    }
    assert sorted(problems) == ["1.flac", "3.flac", "6.flac"]
    assert (
        "frames decode" in problems["1.flac"]
        and "SIGSEGV" in problems["3.flac"]
        and "No such" in problems["6.flac"]
    )


def test_verify_goes_on_past_bad_lines_and_files(tmp_path, capsys):
    manifest, _ = corpus(tmp_path)
    (tmp_path / "cut.seqbin").write_bytes((tmp_path / "a.seqbin").read_bytes()[:-9])
    lines = manifest.read_text().splitlines()
    lines[0], lines[3], lines[7] = '{"path": "absent.wav"}', '{"path": ', '{"path": "a.seqbin_99"}'
    lines[11:14] = (
        '{"path": "cut.seqbin_1"}',
        '{"path": "cut.seqbin_2"}',
        '{"path": "a.seqbin_1", "duration": "x"}',
    )
    manifest.write_text("\n".join(lines))
    (tmp_path / "b.csv").write_text("path,text\na.seqbin_1,one,two\na.seqbin_2,three\n")
    found = result(capsys, "verify", manifest, tmp_path / "cut.seqbin", tmp_path / "b.csv", code=1)
    assert found["samples"] == 14 + 1
    assert sorted((os.path.basename(p["file"]), p["place"]) for p in found["problems"]) == [
        *(("a.jsonl", f"line {number}") for number in (1, 12, 14, 4, 8)),
        ("b.csv", "line 2"),
    ]
    assert found["problems"][-1]["reason"].startswith("it has 3 columns")


def test_verify_lists_durations_far_from_the_decoded_length(tmp_path, capsys):
    (tmp_path / "a.wav").write_bytes(encode(noise(64_000)))
    times = [{"duration": seconds} for seconds in (4, 4.1, 3.9, 1, 4000, 5)]
    times += [
        {},
        {"path": "b.wav", "offset": 1, "duration": 1},
        {"path": "b.wav", "offset": 3, "duration": 1.4},
    ]
    (tmp_path / "b.wav").write_bytes(encode(noise(64_000)))
    manifest = write_manifest(tmp_path / "a.jsonl", [{"path": "a.wav", **one} for one in times])
    assert [
        (p["place"], p["reason"]) for p in result(capsys, "verify", manifest, code=1)["problems"]
    ] == [
        (f"utterance {number}", f"it lasts 4.00 s, but its manifest gives {stated} s")
        for number, stated in ((4, "1.00"), (5, "4,000.00"), (6, "5.00"))
    ]


def test_verify_lists_a_header_whose_length_is_far_off(tmp_path, capsys):
    entry = encode(noise(64_000), format="MP3")
    place = entry.index(b"Xing") + 8
    (tmp_path / "a.mp3").write_bytes(entry[:place] + (30).to_bytes(4, "big") + entry[place + 4 :])
    (problem,) = result(capsys, "verify", tmp_path / "a.mp3", code=1)["problems"]
    assert (
        "its header gives 0.9" in problem["reason"] or "its header gives 1.0" in problem["reason"]
    )


def test_verify_gives_up_on_a_manifest_that_is_all_wrong(tmp_path, capsys):
    manifest = write_manifest(tmp_path / "a.jsonl", [{"path": f"{k}.wav"} for k in range(5000)])
    problems = result(capsys, "verify", manifest, code=1)["problems"]
    assert len(problems) == 1001 and "the rest were not read" in problems[-1]["reason"]


def test_verify_hdf5(tmp_path, capsys):
    shards(tmp_path)
    path = write(tmp_path / "3.h5", {"chunks": (10,), "fletcher32": True}, x=np.arange(95))
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(4).byte_offset
    with open(path, "r+b") as file:
        file.seek(offset), file.write(b"\x55")
    (tmp_path / "4.h5").write_text("not HDF5")
    found = result(capsys, "verify", tmp_path, code=1)
    assert (found["samples"], [p["place"] for p in found["problems"]]) == (
        155,
        ["the file", "'x', rows 40 to 49"],
    )


def test_verify_passes_over_datasets_that_have_no_tensor_form(tmp_path, capsys):
    path = write(
        tmp_path / "a.h5", x=np.arange(5), empty=h5py.Empty("f4"), opaque=np.zeros(3, "V4")
    )
    with h5py.File(path, "a") as file:
        file.create_dataset("links", (2,), h5py.ref_dtype)
    unread = [f"{path}:{name}" for name in ("empty", "links", "opaque")]
    assert result(capsys, "verify", path) == {"samples": 5, "problems": [], "unread": unread}


def test_verify_reports_a_crash_only_as_a_problem(tmp_path, capsys, monkeypatch):
    manifest, _ = corpus(tmp_path, 1)
    internals.replace(monkeypatch, open_recording=lambda self, row: ctypes.string_at(1))
    assert main(["verify", str(manifest), "--workers", "1"]) == 1
    printed = capsys.readouterr()
    assert "SIGSEGV" in printed.out and "torchdata-ext:" not in printed.err


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_mistake_gets_one_line(tmp_path, capsys, command):
    (tmp_path / "\x1b[2Jnotes.txt").write_text("hello")
    for path in ("absent", "\x1b[2Jnotes.txt", ""):
        assert main([command, str(tmp_path / path)]) == 1
        error = capsys.readouterr().err
        assert error.count("\n") == 1 and "\x1b" not in error
