"""A corpus's folder opens as it was downloaded: with its texts, and one split at a time."""

import io
import json

import numpy as np
import pytest

from tests import internals
from tests.cli.running import result
from tests.speech.corpus import encode, noise
from tests.speech.shard_writers import write_tar
from torchdata_ext import DataError, SeqbinAudioDataset
from torchdata_ext.cli.main import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WAV = encode(noise(800), 8000)
SPLITS = ("train", "dev", "test")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def lay(folder):
    def lay(files):
        for name, content in files.items():
            (path := folder / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".tar"):
                write_tar(path, content)
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())

    return lay


def texts(source="corpus", **options):
    return [sample.get("text") for sample in SeqbinAudioDataset(source, **options)]


def line(path, text, **more):
    return json.dumps({"audio_filepath": path, "text": text, **more}) + "\n"


def parquet(audio, text):
    arrow, files = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    files.write_table(arrow.table({"audio": [audio], "text": [text]}), file := io.BytesIO())
    return file.getvalue()


def common_voice(split, inner=""):
    rows = "".join(f"x\t{name}.wav\t{name} words\n" for name in SPLITS)
    return {
        f"{inner}clips/{split}.wav": WAV,
        f"{inner}{split}.tsv": f"client_id\tpath\tsentence\nx\t{split}.wav\t{split} words\n",
        f"{inner}validated.tsv": "client_id\tpath\tsentence\n" + rows,
        f"{inner}clip_durations.tsv": "clip\tduration[ms]\ntrain.wav\t100\n",
        f"{inner}reported.tsv": "sentence\tsentence_id\tlocale\treason\n"
        "some words\t1\ten\tspelling\n",
    }


LAYOUTS = {
    "common voice": common_voice,
    "common voice, from above": lambda split: common_voice(split, "cv-corpus-17.0/en/"),
    "audiofolder": lambda s: {
        f"data/{s}/a.wav": WAV,
        f"data/{s}/metadata.csv": f"file_name,text\na.wav,{s} words",
    },
    "audiofolder with one table": lambda s: {
        f"data/{s}/a.wav": WAV,
        "metadata.csv": "file_name,text\n"
        + "".join(f"data/{name}/a.wav,{name} words\n" for name in SPLITS),
    },
    "a column": lambda s: {
        f"{s}.wav": WAV,
        "metadata.jsonl": "".join(
            line(f"{name}.wav", f"{name} words", split=name) for name in SPLITS
        ),
    },
    "manifests beside the audio": lambda s: {
        f"{s}.wav": WAV,
        f"{s}.jsonl": line(f"{s}.wav", f"{s} words"),
        "all.jsonl": "".join(line(f"{name}.wav", f"{name} words") for name in SPLITS),
    },
    "manifests apart": lambda s: {
        f"audio/{s}.wav": WAV,
        f"manifests/an4_{s}_manifest.json": line(f"audio/{s}.wav", f"{s} words"),
    },
    "deepspeech2": lambda s: {f"{s}.wav": WAV, f"manifest.{s}": line(f"{s}.wav", f"{s} words")},
    "lists for synthesis": lambda s: {
        f"wavs/{s}.wav": WAV,
        f"{s}_filelist.txt": f"wavs/{s}.wav|{s} words\n",
        "metadata.csv": "".join(f"{name}|{name} words\n" for name in SPLITS),
    },
    "kaldi": lambda s: {
        f"{s}/a.wav": WAV,
        f"{s}/wav.scp": "u a.wav\n",
        f"{s}/text": f"u {s} words\n",
    },
    "librispeech": lambda s: {
        f"{s}-clean/1/2/1-2-0.flac": WAV,
        f"{s}-clean/1/2/1-2.trans.txt": f"1-2-0 {s} words",
    },
    "tables apart from audio": lambda s: {
        f"audio/{s}.wav": WAV,
        f"meta/{s}.csv": f"filename,text\n{s}.wav,{s} words",
    },
    "timit": lambda s: {
        f"{s.upper()}/DR1/SA1.WAV": WAV,
        f"{s.upper()}/DR1/SA1.TXT": f"0 46797 {s} words\n",
    },
    "webdataset": lambda s: {f"{s}-000000.tar": {"a.wav": WAV, "a.txt": f"{s} words"}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_never_mix_unasked(lay, layout):
    for split in SPLITS:
        lay(LAYOUTS[layout](split))
    with pytest.raises(DataError, match=r"has the splits .*'dev.*'test.*'train.*Pass split='train"):
        SeqbinAudioDataset("corpus")
    for split in SPLITS:
        assert texts(split=split) == [f"{split} words"]
    assert texts(split="validation") == ["dev words"]
    assert sorted(texts(split=["train", "dev"])) == ["dev words", "train words"]
    with pytest.raises(DataError, match=r"no split 'extra'\. Its splits are .*'train"):
        SeqbinAudioDataset("corpus", split="extra")


def test_a_split_is_any_manifests_name_and_a_glob_means_bare_audio(lay):
    for split in SPLITS:
        lay(common_voice(split))
    assert len(texts(split="validated")) == 3
    assert texts("corpus/**/*.wav") == [None] * 3
    assert (
        texts("corpus/*.tsv", split="test")
        == texts("corpus/test.tsv", split="test")
        == ["test words"]
    )
    with pytest.raises(DataError, match="no split 'train'"):
        texts("corpus/test.tsv", split="train")


def test_a_word_that_fits_several_splits_is_not_guessed(lay):
    lay({f"{name}/a.wav": WAV for name in ("train-clean-100", "train-other-500")})
    assert len(texts()) == 2 and len(texts(split="train-clean-100")) == 1
    with pytest.raises(DataError, match="may be 'train-clean-100', 'train-other-500'"):
        texts(split="train")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"car/a.wav": WAV, "train/a.wav": WAV, "test.wav": WAV}, [None] * 3),
        ({"a.wav": WAV, "train.jsonl": line("a.wav", "one")}, ["one"]),
        ({"a.wav": WAV, "transcripts.csv": "path,text\na.wav,one"}, ["one"]),
        ({"a.wav": WAV, "a.json": '{"snr": 3}', "test_scores.csv": "model,wer\nsmall,3"}, [None]),
        (
            {f"{k}.wav": WAV for k in "ab"} | {f"{k}.jsonl": line(f"{k}.wav", k) for k in "ab"},
            ["a", "b"],
        ),
        (
            {f"{k}.wav": WAV for k in "01"}
            | {f"train_{k}.jsonl": line(f"{k}.wav", k) for k in "01"},
            ["0", "1"],
        ),
        (
            {f"{k}/a.wav": WAV for k in "ab"}
            | {f"{k}/metadata.jsonl": line("a.wav", k) for k in "ab"},
            ["a", "b"],
        ),
    ],
)
def test_a_folder_without_rival_splits_opens_whole(lay, files, expected):
    lay(files)
    assert texts() == expected


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (
            {"bad_files.csv": "file,why\na.wav,noisy"},
            {},
            r"2 recordings, of which .*bad_files\.csv lists only 1",
        ),
        (
            {name: line("a.wav", "x") + line("b.wav", "y") for name in ("new.jsonl", "old.jsonl")},
            {},
            "both list",
        ),
        (
            {"train.csv": "clip,words\na.wav,x", "test.csv": "clip,words\nb.wav,x"},
            {},
            "has the splits",
        ),
        ({"train.csv": "clip,words\na.wav,x"}, {"split": "train"}, "known audio column"),
        ({}, {"split": "train"}, "It has none, so leave out split="),
    ],
)
def test_a_doubtful_folder_is_refused(lay, files, options, message):
    lay({"a.wav": WAV, "b.wav": WAV} | files)
    with pytest.raises(DataError, match=message):
        SeqbinAudioDataset("corpus", **options)


def test_unlabelled_test_clips_are_a_split_too(lay):
    lay({"train/a.wav": WAV, "train/metadata.csv": "file_name,text\na.wav,one", "test/a.wav": WAV})
    assert (texts(split="train"), texts(split="test")) == (["one"], [None])


def test_a_kept_column_of_splits_needs_no_choice(lay):
    for split in SPLITS:
        lay(LAYOUTS["a column"](split))
    assert tuple(SeqbinAudioDataset("corpus", fields=["split"]).column("split")) == SPLITS


def test_a_stored_index_is_not_another_splits(lay, folder, monkeypatch):
    internals.replace(monkeypatch, store_index_after=0)
    for split in SPLITS:
        lay(LAYOUTS["audiofolder with one table"](split))
    for split in SPLITS * 2:
        assert texts(split=split, index_cache=folder / "cache") == [f"{split} words"]
    assert list((folder / "cache").rglob("*"))


def test_the_commands_follow_the_same_rules(lay, capsys):
    for split in SPLITS:
        lay(common_voice(split))
    for command in (["inspect", "corpus"], ["verify", "corpus"], ["pack", "corpus", "packed"]):
        assert main(command) == 1 and "split= is --split NAME" in capsys.readouterr().err
    (found,) = result(capsys, "inspect", "corpus", "--split", "test")
    assert [sample["text"] for sample in eval(found["python"])] == ["test words"]
    assert (
        result(capsys, "verify", "corpus", "--split=train", "--split=dev", "--workers=1")["samples"]
        == 2
    )
    result(capsys, "pack", "corpus", "packed", "--split", "dev", "--workers=1")
    assert texts("packed") == ["dev words"]


def test_parquet_is_packed_one_split_at_a_time(lay, capsys):
    for split in SPLITS:
        data = parquet({"bytes": WAV, "path": "a.wav"}, f"{split} words")
        lay({f"{name}/{split}-00000-of-00001-0a1b2c.parquet": data for name in ("all", "en")})
    assert (
        main(["pack", "corpus/en", "packed"]) == 1
        and "splits 'dev', 'test', 'train'" in capsys.readouterr().err
    )
    assert (
        main(["pack", "corpus", "packed", "--split=test"]) == 1
        and "'all' beside" in capsys.readouterr().err
    )
    result(capsys, "pack", "corpus/en", "packed", "--split=test", "--workers=1")
    assert texts("packed") == ["test words"]


@pytest.mark.parametrize("samples", [[0.25, -0.5] * 9, [0.1, 1.5] * 9, [[0.25] * 9, [0.5] * 9]])
def test_parquet_with_decoded_audio(lay, capsys, samples):
    lay({"a.parquet": parquet({"array": samples, "sampling_rate": 8000, "path": None}, "one")})
    result(capsys, "pack", "corpus", "packed", "--workers=1")
    sample = SeqbinAudioDataset("packed", mono=False)[0]
    assert (
        np.array_equal(sample["audio"], np.atleast_2d(np.float32(samples)))
        and sample["sample_rate"] == 8000
    )


def test_nemo_buckets_that_were_extended(lay):
    for bucket in ("bucket1", "bucket2"):
        lines = [line(f"{k}.wav", f"{bucket} {k}", shard_id=k) for k in range(11)]
        lay({f"{bucket}/audio_{k}.tar": {f"{k}.wav": WAV} for k in range(11)})
        lay({f"{bucket}/tarred_audio_manifest.json": lines[0]})
        lay(
            {
                f"{bucket}/tarred_audio_manifest_version_{k}.json": "".join(lines[: k + 1])
                for k in range(1, 11)
            }
        )
    expected = [f"bucket{bucket} {k}" for bucket in (1, 2) for k in range(11)]
    assert texts("corpus/bucket*") == texts("c*/bucket?/") == texts() == expected


@pytest.mark.parametrize("suffix", [".txt", ".lab", ".normalized.txt", ".TXT"])
def test_a_transcript_beside_each_recording(lay, suffix):
    files = {
        "a.wav": WAV,
        "b.1.wav": WAV,
        f"a{suffix}": "\ufeff1 2 three\r\nfour\n",
        f"b.1{suffix}": "",
    }
    lay(files | {"a.original.txt": "One, two"})
    assert texts() == texts("corpus/*.wav") == ["1 2 three four", ""]
    assert texts(columns={"text": None}) == [None, None]
    lay({"c.wav": WAV})
    with pytest.raises(DataError, match=r"1 of 3 utterances have no text\. The first is .*c\.wav"):
        texts()


@pytest.mark.parametrize(
    "labels", ["0.50\t1.25\tdog\n2.00\t2.50\tcat\n", "0 3600000 sil\n3600000 4200000 a\n"]
)
def test_timed_labels_are_no_transcript(lay, labels):
    lay({"a.wav": WAV, "a.lab": labels})
    assert texts() == [None]


@pytest.mark.parametrize(
    "content", ["a.wav,t/a.txt", "a.wav|t/a.txt", "path,transcript\na.wav,t/a.txt"]
)
def test_a_manifest_that_names_its_transcripts(lay, folder, content):
    lay(
        {
            "a.wav": WAV,
            "t/a.txt": "the words\n",
            "list.csv": content,
            "said.csv": "a.wav,open notes.txt",
        }
    )
    assert (texts("corpus/list.csv"), texts("corpus/said.csv")) == (
        ["the words"],
        ["open notes.txt"],
    )
    (folder / "corpus/t/a.txt").unlink()
    with pytest.raises(DataError, match=r"its text file 't/a\.txt' is not in"):
        texts("corpus/list.csv")


@pytest.mark.parametrize(
    "names", [("Mr", "Mr. Ash", "Mr. Birch"), ("Dr.Ash", "Dr.Birch", "x"), ("u.1", "u.2", "v.1")]
)
@pytest.mark.parametrize("suffix", [".txt", ".lab", ".normalized.txt"])
def test_dots_in_the_names_within_a_tar(lay, names, suffix):
    lay(
        {
            "a.tar": {
                name + end: WAV if end == ".wav" else f"{name} says"
                for name in names
                for end in (".wav", suffix)
            }
        }
    )
    assert texts() == [f"{name} says" for name in names]
    assert tuple(SeqbinAudioDataset("corpus").column("id")) == names
