import pytest

import torchdata_ext
from tests.cli.running import result
from tests.speech.corpus import corpus, encode, noise, write_manifest, write_seqbin
from torchdata_ext.cli.main import main


def test_speech(tmp_path, capsys):
    manifest, _ = corpus(tmp_path)
    for path in (manifest, tmp_path / "a.seqbin"):
        (found,) = result(capsys, "inspect", path)
        assert (found["read_paths"], len(eval(found["python"], vars(torchdata_ext).copy()))) == (
            {"direct PCM": 20},
            20,
        )
    assert result(capsys, "verify", manifest) == {"samples": 20, "problems": [], "unread": []}


def test_the_advised_rate_is_that_of_most_files(tmp_path, capsys):
    for k, rate in enumerate([8000, 16_000, 16_000, 16_000, 44_100]):
        (tmp_path / f"{k}.wav").write_bytes(encode(noise(800), rate))
    (found,) = result(capsys, "inspect", tmp_path)
    assert found["sample_rates"] == [8000, 16_000, 44_100] and found["python"].endswith(
        "sample_rate=16000)"
    )


def test_segments_of_one_file_count_once(tmp_path, capsys):
    (tmp_path / "a.wav").write_bytes(encode(noise(32_000, 2)))
    (tmp_path / "b.flac").write_bytes(encode(noise(32_000, 2), format="FLAC"))
    lines = [
        {"path": ("a.wav", "b.flac")[k % 2], "offset": k / 1000, "duration": 0.5, "channel": "A"}
        for k in range(1200)
    ]
    manifest = write_manifest(tmp_path / "a.jsonl", lines)
    (found,) = result(capsys, "inspect", manifest)
    assert (found["utterances"], found["recordings"], found["advice"]) == (1200, 2, [])
    assert found["read_paths"] == {"direct PCM": 1, "direct FLAC": 1}
    assert main(["inspect", str(manifest)]) == 0
    assert "2 loose files" in capsys.readouterr().out


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_file_cut_short_gives_exit_code_1(tmp_path, capsys, format):
    entry = encode(noise(40_000), format=format)
    (tmp_path / "good").write_bytes(entry)
    (tmp_path / "cut").write_bytes(entry[:-2000])
    manifest = write_manifest(
        tmp_path / "a.jsonl", [{"path": name, "duration": 2.5} for name in ("good", "cut")]
    )
    (found,) = result(capsys, "inspect", manifest, code=1)
    assert [one["file"] for one in found["problems"]] == [str(tmp_path / "cut")]
    assert main(["inspect", str(manifest)]) == 1
    assert "cut, utterance 2: " in capsys.readouterr().out


def test_a_damaged_header_counts_even_between_the_files_that_are_looked_at(tmp_path, capsys):
    entries = [encode(noise(100))] * 1000
    entries[2] = entries[2][:-50]
    (found,) = result(capsys, "inspect", write_seqbin(tmp_path / "a.seqbin", entries), code=1)
    assert [one["place"] for one in found["problems"]] == ["utterance 3"]


def test_an_unknown_format_is_not_counted_as_damaged(tmp_path, capsys):
    (tmp_path / "a.wav").write_bytes(b"some other format" * 20)
    (found,) = result(capsys, "inspect", tmp_path, code=1)
    assert found["read_paths"] == {"unreadable": 1}
