import json
import os
import struct
import subprocess

import pytest

from tests import internals, warm
from tests.helpers import ENVIRONMENT, ROOT, assert_same, python_command
from tests.speech.corpus import decode, encode, noise, write_manifest
from torchdata_ext import DataError, SeqbinAudioDataset, SeqbinReader
from torchdata_ext.cli.main import main

KINDS = [("WAV", "PCM_16"), ("FLAC", "PCM_16"), ("WAV", "PCM_24"), ("AIFF", "PCM_16")]


@pytest.fixture
def manifest(tmp_path):
    rows = []
    for k in range(20):
        (tmp_path / f"{k}.snd").write_bytes(
            encode(noise(4000 + k, 1 + k % 2, k), 8000, *KINDS[k % 4])
        )
        rows.append({"audio_filepath": f"{k}.snd", "duration": 0.25, "text": f"é{k}", "speaker": k})
        rows[-1] |= {"offset": 0.125} if k % 3 == 0 else {}
    return str(write_manifest(tmp_path / "in.jsonl", rows))


def everything(source, **options):
    return list(SeqbinAudioDataset(source, mono=False, fields=["speaker"], **options))


@pytest.mark.parametrize("flags", [[], ["--flac"], ["--offset-bytes", "8"]])
def test_the_packed_corpus_is_the_same(manifest, tmp_path, flags, capsys):
    assert main(["pack", manifest, f"{tmp_path}/out", "--shard-mb", "0.05", "--json", *flags]) == 0
    summary, shards = (
        json.loads(capsys.readouterr().out),
        sorted((tmp_path / "out").glob("*.seqbin")),
    )
    assert (summary["utterances"], summary["shards"]) == (20, len(shards))
    assert len(shards) > 2 and all(shard.stat().st_size <= 50_000 for shard in shards)
    assert_same(everything(tmp_path / "out"), everything(manifest))
    assert SeqbinAudioDataset(tmp_path / "out").durations[:2].tolist() == [0.25, 4001 / 8000]
    assert all(entry[:4] == b"fLaC" for entry in SeqbinReader(shards[0])) == ("--flac" in flags)
    assert struct.unpack("<iii", shards[0].read_bytes()[:12])[2] == (8 if "8" in flags else 4)


def test_resampling(manifest, tmp_path):
    assert main(["pack", manifest, f"{tmp_path}/out", "--sample-rate", "4000"]) == 0
    for got, expected in zip(
        everything(tmp_path / "out"), everything(manifest, sample_rate=4000), strict=True
    ):
        assert (
            got["sample_rate"] == 4000 and (got["audio"] - expected["audio"]).abs().max() <= 2**-16
        )


def test_damage_stops_it_unless_asked(manifest, tmp_path, capsys):
    os.truncate(tmp_path / "5.snd", 3000)
    before = sorted(os.listdir(tmp_path))
    assert main(["pack", manifest, f"{tmp_path}/out"]) == 1
    assert "5.snd, utterance 6" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == before
    assert main(["pack", manifest, f"{tmp_path}/out", "--skip-bad"]) == 0
    assert [sample["speaker"] for sample in everything(tmp_path / "out")] == [
        k for k in range(20) if k != 5
    ]


@pytest.mark.parametrize(
    "error", [DataError("a.seqbin has changed."), FileNotFoundError(2, "No such file", "a.wav")]
)
def test_an_error_in_a_worker_gets_one_line(manifest, tmp_path, capsys, monkeypatch, error):
    def fail(self, row, form):
        raise error

    internals.replace(monkeypatch, open_recording=fail)
    assert main(["pack", manifest, f"{tmp_path}/out", "--workers", "1", "--skip-bad"]) == 1
    assert capsys.readouterr().err == f"torchdata-ext: {error}\n"


def test_nothing_is_overwritten_unasked(manifest, tmp_path, capsys):
    out = f"{tmp_path}/out"
    assert [main(["pack", manifest, out, *flags]) for flags in ([], [], ["--overwrite"])] == [
        0,
        1,
        0,
    ]
    assert main(["pack", out, out, "--overwrite", "--flac"]) == 0
    assert_same(everything(out), everything(manifest))
    (tmp_path / "out/notes.txt").write_text("mine")
    assert main(["pack", manifest, out, "--overwrite"]) == 1
    assert "holds 'notes.txt'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "fault",
    [
        "resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))",
        "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)",
    ],
)
def test_a_full_disk_or_a_kill_leaves_no_output(manifest, tmp_path, fault):
    arguments = ["pack", manifest, f"{tmp_path}/out"]
    script = (
        f"import os, resource, signal; from torchdata_ext.cli.main import main; {fault}; "
        f"exit(main({arguments}))"
    )
    done = subprocess.run(
        python_command(script, python=warm.python()),
        capture_output=True,
        text=True,
        env=ENVIRONMENT,
    )
    assert done.returncode and "Traceback" not in done.stderr
    assert ("setrlimit" in fault) == (f"{tmp_path}/out" in done.stderr)
    assert not (tmp_path / "out").exists()
    assert main(arguments) == 0
    assert not list(tmp_path.glob(".*"))


def pack(folder, lines, *flags):
    assert (
        main(
            [
                "pack",
                str(write_manifest(folder / "in.jsonl", lines)),
                f"{folder}/out",
                "--workers=1",
                *flags,
            ]
        )
        == 0
    )
    return [json.loads(line) for line in (folder / "out/manifest.jsonl").read_text().splitlines()]


def test_audio_fields_are_cut_together_and_the_place_is_kept(tmp_path, capsys):
    for seed, name in enumerate(("noisy", "clean")):
        (tmp_path / f"{name}.wav").write_bytes(encode(noise(8000, 2, seed), 8000))
    pair = {"wav": "noisy.wav", "clean": "clean.wav", "source_file": "clean.wav"}
    lines = [
        {**pair, "utt_id": "u", "begin_time": 0.25, "end_time": 0.5, "channel": "B"},
        {**pair, "channel": None},
    ]
    first, second = pack(tmp_path, lines)
    assert "audio_fields=['clean']" in capsys.readouterr().out
    assert (first["id"], first["origin"]) == (
        "u",
        f"{tmp_path}/noisy.wav, 0.25 to 0.5 s, channel 1",
    )
    assert (second["id"], second["origin"], second["source_file"]) == (
        "noisy",
        f"{tmp_path}/noisy.wav",
        "clean.wav",
    )
    options = {"mono": False, "fields": ["id", "channel"], "audio_fields": ["clean"]}
    expected = list(SeqbinAudioDataset(tmp_path / "in.jsonl", **options))
    assert_same(list(SeqbinAudioDataset(tmp_path / "out", **options)), expected)
    assert main(["pack", f"{tmp_path}/out", f"{tmp_path}/again", "--workers=1"]) == 0
    assert_same(list(SeqbinAudioDataset(tmp_path / "again", **options)), expected)
    assert SeqbinAudioDataset(tmp_path / "again", fields="origin")[0]["origin"] == first["origin"]
    assert pack(tmp_path, lines, "--overwrite", "--audio-field=")[0]["clean"] == "clean.wav"


def test_a_field_whose_files_are_not_all_there_stays_text(tmp_path, capsys):
    (tmp_path / "a.wav").write_bytes(encode(noise(100)))
    lines = [{"wav": "a.wav", "prompt": name, "origin": "radio"} for name in ("a.wav", "gone.wav")]
    assert [line["prompt"] for line in pack(tmp_path, lines)] == ["a.wav", "gone.wav"]
    assert "'prompt' looks like audio, but is kept as text" in capsys.readouterr().err
    assert SeqbinAudioDataset(tmp_path / "out", fields="origin")[0]["origin"] == "radio"


@pytest.mark.parametrize(
    ("kind", "width"),
    [
        (("MP3", None), 2),
        (("OGG", "VORBIS"), 2),
        (("FLAC", "PCM_24"), 3),
        (("WAV", "FLOAT"), 4),
        (("CAF", "FLOAT"), 4),
    ],
)
def test_a_segment_takes_no_more_bits_than_its_source_had(tmp_path, kind, width):
    (tmp_path / "a").write_bytes(data := encode(noise(16_000), 16_000, *kind))
    pack(
        tmp_path,
        [{"wav": "a", "offset": 0.25, "duration": 0.5}, {"wav": "a", "offset": 0, "duration": 1}],
    )
    segment, whole = SeqbinReader(tmp_path / "out/shard-00000.seqbin")
    assert (len(segment) // 8000, whole) == (width, data)
    before, after = (
        SeqbinAudioDataset(tmp_path / name)[0]["audio"] for name in ("in.jsonl", "out")
    )
    assert (before.clamp(-1, 1 - 2**-15) - after).abs().max() <= (2**-16 if width == 2 else 0)


@pytest.mark.parametrize("version", [1, 2])
def test_packed_corpora_of_every_version_open(version):
    """Each was packed from `noise(800, 2)` at 8 kHz: samples 200 to 600, and then channel B of the
    whole.
    """
    audio = decode(encode(noise(800, 2), 8000))
    segment, whole = SeqbinAudioDataset(
        ROOT / f"tests/fixtures/packed-{version}", mono=False, fields=["id", "speaker"]
    )
    assert_same(
        segment,
        {"audio": audio[:, 200:600], "sample_rate": 8000, "text": "día", "id": "u", "speaker": 1},
    )
    assert_same(
        whole, {"audio": audio[1:], "sample_rate": 8000, "text": "two", "id": "v", "speaker": 2}
    )
