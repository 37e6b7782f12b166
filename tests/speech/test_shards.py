"""lhotse's cuts and Shar, NeMo's tarred sets, WebDataset and parquet.

The fixtures were written by the real tools.
"""

import importlib.util
import json
import os
import shutil
import tarfile

import numpy as np
import pytest
import torch

from tests.helpers import ROOT, assert_same
from tests.speech.corpus import encode, noise, write_manifest
from tests.speech.shard_writers import AUDIO, TEXTS, WAVS, lhotse_cuts, write_tar
from torchdata_ext import DataError, DataLoader, PadCollate, SeqbinAudioDataset
from torchdata_ext.cli.main import main

SHARDS = ROOT / "tests/fixtures/shards"
EXPECTED = [
    {"audio": AUDIO[k], "sample_rate": 8000, "text": TEXTS[k], "id": f"u{k}", "speaker": f"p{k}"}
    for k in range(3)
]
pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests.speech.test_shards")


@pytest.fixture
def lhotse():
    return pytest.importorskip("lhotse")


def check(source, **options):
    dataset = SeqbinAudioDataset(source, fields=["id", "speaker"], **options)
    assert_same([dataset[k] for k in (2, 0, 1)], [EXPECTED[k] for k in (2, 0, 1)])
    assert dataset.durations.tolist() == [0.05, 0.06, 0.07]
    return dataset


def webdataset_files():
    for k in range(3):
        yield from {
            f"u{k}.wav": WAVS[k],
            f"u{k}.txt": TEXTS[k],
            f"u{k}.json": f'{{"speaker": "p{k}"}}',
        }.items()


@pytest.mark.parametrize(
    "source",
    [
        "shar",
        "shar/cuts.*.jsonl.gz",
        "webdataset",
        "webdataset/part-{00..01}.tar",
        "webdataset/part-_OP_00..01_CL_.tar",
    ],
)
def test_shards_are_read_in_place(source):
    dataset = check(SHARDS / source)
    assert "2 tar archives" in repr(dataset)
    (batch,) = DataLoader(dataset, batch_sampler=[[2, 0]], collate_fn=PadCollate(), num_workers=1)
    assert_same(batch["audio"][0], AUDIO[2])


def test_a_shar_shard_that_lacks_its_audio(tmp_path):
    folder = shutil.copytree(SHARDS / "shar", tmp_path / "shar")
    with pytest.warns(UserWarning, match="give that set's folder"):
        SeqbinAudioDataset(folder / "recording.000000.tar")
    (folder / "recording.000001.tar").replace(folder / "recording.000000.tar")
    with pytest.raises(
        DataError, match=r"line 1: the cut 'u0' has no audio in .*recording\.000000\.tar"
    ):
        SeqbinAudioDataset(folder)
    with pytest.raises(DataError, match=r"recording\.000001\.tar, which is missing"):
        SeqbinAudioDataset(folder / "cuts.000001.jsonl.gz")


@pytest.mark.parametrize("format", [None, "wav", "flac", "original"])
def test_cuts_equal_lhotse(lhotse, tmp_path, format):
    for name, channels in (("call", 2), ("clean", 1)):
        (tmp_path / f"{name}.wav").write_bytes(encode(noise(22_050, channels, channels), 22_050))
    call, clean = (
        lhotse.Recording.from_file(tmp_path / f"{name}.wav") for name in ("call", "clean")
    )
    random, cuts = np.random.default_rng(0), []
    for k in range(12):
        start, seconds = np.round(
            random.uniform(0.05, 0.5, 2), 2
        ).tolist()  # At this rate, half of them fall on a half.
        said = [
            lhotse.SupervisionSegment(f"s{n}", "call", seconds * n / 2, seconds / 2, k % 2, f"w{n}")
            for n in (1, 0)
        ]
        custom = {"clean": clean, "score": k}
        cuts.append(
            lhotse.MonoCut(f"a/c.{k}", start, seconds, k % 2, said, recording=call, custom=custom)
        )
    cuts, source = lhotse.CutSet.from_cuts(cuts), tmp_path / "cuts.jsonl.gz"
    if format:
        (source := tmp_path / "shar").mkdir()
        cuts.to_shar(
            source, fields={"recording": format, "clean": "wav", "score": "jsonl"}, shard_size=5
        )
        cuts = lhotse.CutSet.from_shar(in_dir=source)
    else:
        cuts.to_file(source)
    dataset = SeqbinAudioDataset(source, fields=["id", "score"], audio_fields=["clean"])
    for sample, cut in zip(dataset, cuts, strict=True):
        assert_same(sample.pop("audio"), torch.from_numpy(cut.load_audio()[0]))
        assert_same(sample.pop("clean"), torch.from_numpy(cut.load_custom("clean")[0]))
        assert sample == {"sample_rate": 22_050, "text": "w0 w1", "id": cut.id, "score": cut.score}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cut: cut.pad(duration=1), "is a MixedCut"),
        (lambda cut: cut.mix(cut), "is a MixedCut"),
        (lambda cut: cut.perturb_tempo(1.1), "is transformed by Tempo"),
        (lambda cut: cut.perturb_volume(2), "is transformed by Volume"),
        (lambda cut: cut.supervisions[0], "its recordings aren't beside it"),
    ],
)
def test_what_we_cannot_reproduce_is_refused_by_name(lhotse, tmp_path, change, message):
    manifest = write_manifest(tmp_path / "cuts.jsonl", [change(lhotse_cuts(tmp_path)[0]).to_dict()])
    with pytest.raises(DataError, match=f"line 1: .*{message}"):
        SeqbinAudioDataset(manifest)


def test_a_text_that_reaches_outside_its_cut_is_refused(lhotse, tmp_path):
    manifest = write_manifest(
        tmp_path / "cuts.jsonl", [lhotse_cuts(tmp_path)[0].truncate(duration=0.02).to_dict()]
    )
    with pytest.raises(DataError, match="words that its audio lacks"):
        SeqbinAudioDataset(manifest)
    assert list(SeqbinAudioDataset(manifest, columns={"text": None})[0]) == ["audio", "sample_rate"]


def test_nemo_tarred_set(tmp_path):
    """This has the layout of NeMo's convert_to_tarred_audio_dataset.py, which is no part of its
    package.
    """
    write_tar(
        tmp_path / "audio_0.tar",
        {"_data_a.wav": WAVS[0], "_data_b.flac": encode(AUDIO[1], 8000, "FLAC")},
    )
    write_tar(tmp_path / "audio_1.tar", {"_data_a.wav": WAVS[2]})
    lines = [
        {"audio_filepath": "_data_a.wav", "duration": 0.05, "text": "a", "shard_id": 0},
        {"audio_filepath": "_data_b.wav", "duration": 0.06, "text": "b", "shard_id": 0},
        {
            "audio_filepath": "_data_a.wav",
            "offset": 0,
            "duration": 0.01,
            "text": "c",
            "shard_id": 1,
        },
        {
            "audio_filepath": "_data_a-sub1.wav",
            "offset": 0.02,
            "duration": 0.01,
            "text": "d",
            "shard_id": 1,
        },
    ]
    write_manifest(tmp_path / "tarred_audio_manifest.json", lines)
    (tmp_path / "sharded_manifests").mkdir()
    for shard in (0, 1):
        write_manifest(
            tmp_path / f"sharded_manifests/manifest_{shard}.json", lines[2 * shard :][:2]
        )
    for source in (
        "",
        "tarred_audio_manifest.json",
        "sharded_manifests/manifest__OP_0..1_CL_.json",
    ):
        got = [sample["audio"] for sample in SeqbinAudioDataset(tmp_path / source)]
        assert_same(got, [AUDIO[0], AUDIO[1], AUDIO[2][:80], AUDIO[2][160:240]])
    (tmp_path / "audio_1.tar").unlink()
    with pytest.raises(FileNotFoundError, match=r"line 3: .*put audio_1\.tar there"):
        SeqbinAudioDataset(tmp_path)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_a_tar_in_any_order_with_long_names_and_strays(tmp_path, format):
    folder = "./" + "é" * 40 + "/" + "x" * 30
    files = [
        (f"{folder}/{name}", data)
        for name, data in sorted(webdataset_files(), key=lambda pair: pair[0][3:])
    ]
    files += [("._u0.wav", b"x"), ("README.TXT", "x"), ("lost.txt", "x")]
    (tmp_path / "sizes.json").write_text('{"a.tar": 3}')
    write_tar(tmp_path / "a.tar", files, format=format)
    with pytest.warns(UserWarning, match=r"belong to no recording: 1 \.txt\.$"):
        dataset = SeqbinAudioDataset(tmp_path, fields=["id", "speaker"])
    assert_same(list(dataset), [{**one, "id": f"{folder[2:]}/{one['id']}"} for one in EXPECTED])


def test_pairs_in_a_tar(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"k.clean.wav": WAVS[0], "k.noisy.wav": WAVS[1]})
    with pytest.raises(DataError, match=r"columns=\{'audio': 'clean\.wav'\}"):
        SeqbinAudioDataset(path)
    sample = SeqbinAudioDataset(path, columns={"audio": "noisy"}, audio_fields=["clean"])[0]
    assert_same(sample, {"audio": AUDIO[1], "sample_rate": 8000, "clean": AUDIO[0]})


def test_times_in_a_shard_only_tell_where_its_audio_came_from(tmp_path):
    long = encode(noise(24_000), 8000)
    cut = write_tar(
        tmp_path / "cut.tar",
        {"k.wav": long, "k.json": '{"start": 100, "end": 103, "channel": "B"}'},
    )
    assert len(SeqbinAudioDataset(cut)[0]["audio"]) == 24_000
    uncut = write_tar(tmp_path / "uncut.tar", {"k.wav": long, "k.json": '{"start": 1, "end": 2}'})
    with pytest.raises(
        DataError, match=r"lasts 3\.00 s, but its metadata has a segment of 1\.00 s.*columns="
    ):
        SeqbinAudioDataset(uncut)
    assert (
        len(SeqbinAudioDataset(uncut, columns={"offset": "start", "end": "end"})[0]["audio"])
        == 8000
    )
    assert len(SeqbinAudioDataset(uncut, columns={"offset": None})[0]["audio"]) == 24_000
    files = {f"{k}.wav": long for k in range(20)} | {
        f"{k}.json": '{"start": 5, "end": 8}' for k in range(20)
    }
    one_uncut = SeqbinAudioDataset(
        write_tar(tmp_path / "one.tar", files | {"1.json": '{"start": 1, "end": 2}'})
    )
    with pytest.raises(DataError, match=r"#1\.wav.* has a segment of 1\.00"):
        list(DataLoader(one_uncut, 4, collate_fn=PadCollate()))


@pytest.mark.parametrize("size", [100, 700, 1536, 2048, 2560])
def test_a_tar_that_is_cut_short_is_refused(tmp_path, size):
    os.truncate(path := write_tar(tmp_path / "a.tar", webdataset_files()), size)
    with pytest.raises(DataError, match=r"a\.tar is (cut short|not a complete)"):
        SeqbinAudioDataset(path)


@pytest.mark.parametrize("kind", ["gz", "bz2", "xz", "parquet"])
def test_what_allows_no_seeking_goes_through_pack(tmp_path, kind, capsys):
    if kind == "parquet":
        pytest.importorskip("pyarrow")
        source = (
            shutil.copytree(SHARDS / "parquet", tmp_path / "in")
            / "data/train-00000-of-00001.parquet"
        )
    else:
        (tmp_path / "in").mkdir()
        source = write_tar(tmp_path / f"in/a.tar.{kind}", webdataset_files(), f"w:{kind}")
    with pytest.raises(DataError, match="`torchdata-ext pack"):
        SeqbinAudioDataset(tmp_path / "in")
    assert main(["pack", f"{tmp_path}/in", f"{tmp_path}/out", "--workers", "1"]) == 0
    check(tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["manifest.jsonl", "shard-00000.seqbin"]
    assert json.loads((tmp_path / "out/manifest.jsonl").read_text().splitlines()[0])[
        "origin"
    ].startswith(str(source))
    os.truncate(source, source.stat().st_size - 200)
    assert main(["pack", str(source), f"{tmp_path}/cut"]) == 1
    assert "Copy it again" in capsys.readouterr().err


def test_dicts_as_the_source(tmp_path):
    def lines():
        line = {}
        for k in range(3):
            (path := tmp_path / f"u{k}.wav").write_bytes(WAVS[k])
            line.update(
                path=path, sentence=TEXTS[k], speaker=np.str_(f"p{k}"), duration=np.float32("nan")
            )
            yield line

    check(lines())
    with pytest.raises(DataError, match="item 0: its audio is a dict, not the path"):
        SeqbinAudioDataset([{"audio": {"array": np.zeros(5), "sampling_rate": 8000}}])
    with pytest.raises(ValueError, match="empty"):
        SeqbinAudioDataset(iter([]))


def test_a_folder_says_what_it_left_out(tmp_path, monkeypatch):
    for name in ("a.wav", "take.wv1", "README", "notes.txt"):
        (tmp_path / name).write_bytes(WAVS[0])
    for name in ("b.pcm", "c.pcm"):
        (tmp_path / name).write_bytes(WAVS[0][44:])
    with pytest.warns(UserWarning, match=r"Left out files in .*: 2 \.pcm\. "):
        assert list(SeqbinAudioDataset(tmp_path).column("id")) == ["a", "take"]
    (tmp_path / "d.M4A").write_bytes(WAVS[0])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(DataError, match=r"1 file such as .*d\.M4A.*torchdata_ext\[av\].*glob"):
        SeqbinAudioDataset(tmp_path)
    assert len(SeqbinAudioDataset(tmp_path / "*.wav")) == 1
    for name in ("a.wav", "take.wv1", "d.M4A"):
        (tmp_path / name).unlink()
    with pytest.raises(
        FileNotFoundError, match=r"No audio, manifest or shard in this folder, which has 2 \.pcm"
    ):
        SeqbinAudioDataset(tmp_path)
