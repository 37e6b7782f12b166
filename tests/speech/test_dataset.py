import random

import numpy as np
import pytest
import soundfile
import torch
from torch.utils import data

from tests import internals
from tests.helpers import SHARED, assert_same, needs_shared
from tests.speech.corpus import corpus, decode, encode, noise, write_manifest, write_seqbin
from torchdata_ext import BucketBatchSampler, DataError, DataLoader, PadCollate, SeqbinAudioDataset

DIRECT = [
    ("WAV", "PCM_16"),
    ("WAV", "PCM_32"),
    ("WAV", "FLOAT"),
    ("WAVEX", "PCM_16"),
    ("RF64", "PCM_16"),
]
DIRECT += [("FLAC", "PCM_16"), ("FLAC", "PCM_24"), ("FLAC", "PCM_S8"), ("WAV", "PCM_24")]
DECODED = [("WAV", "ULAW"), ("OGG", "VORBIS"), ("OGG", "OPUS"), ("AIFF", "PCM_16")]


@pytest.mark.parametrize("seed", range(60))
def test_equals_soundfile(tmp_path, seed, monkeypatch):
    rng = random.Random(seed)
    kind, channels = rng.choice(DIRECT + DECODED), rng.choice([1, 1, 2, 3])
    endian = rng.choice(["FILE", "BIG"]) if kind[0] == "WAV" else None
    entry = encode(noise(rng.choice([1, 100, 70_001]), channels, seed), 8000, *kind, endian)
    calls = internals.spy(monkeypatch, "read_directly")
    path, expected = write_seqbin(tmp_path / "a.seqbin", [entry]), decode(entry)
    assert_same(SeqbinAudioDataset(path, mono=False)[0], {"audio": expected, "sample_rate": 8000})
    assert bool(calls) == (kind in DIRECT and (kind[1], endian) != ("PCM_24", "BIG"))
    assert_same(SeqbinAudioDataset(path, mono=False, channels_first=False)[0]["audio"], expected.T)
    torch.testing.assert_close(SeqbinAudioDataset(path)[0]["audio"], expected.mean(0))
    assert SeqbinAudioDataset(path).durations.tolist() == [expected.shape[1] / 8000]


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_32", "FLOAT"])
def test_pcm_longer_than_a_block(tmp_path, subtype):
    entry = encode(noise(internals.get("pcm_block") // 2 + 7, 3), 8000, "WAV", subtype)
    assert_same(
        SeqbinAudioDataset(write_seqbin(tmp_path / "a.seqbin", [entry]), mono=False)[0]["audio"],
        decode(entry),
    )


def test_raw_pcm(tmp_path):
    samples = np.array([-1, 0, 32767, -32768], "<i2")
    dataset = SeqbinAudioDataset(write_seqbin(tmp_path / "a.seqbin", [samples]))
    assert_same(
        dataset[0], {"audio": torch.tensor([-1, 0, 32767, -32768]) / 32768, "sample_rate": 8000}
    )


@pytest.mark.parametrize("loader", [data.DataLoader, DataLoader])
@pytest.mark.parametrize(
    ("method", "format"),
    [(None, "WAV"), (None, "FLAC"), ("fork", "WAV"), ("forkserver", "WAV"), ("spawn", "WAV")],
)
def test_padded_batches_under_both_loaders(tmp_path, loader, method, format):
    manifest, audio = corpus(tmp_path, format=format)
    dataset = SeqbinAudioDataset(manifest)
    dataset[0]
    options = {"num_workers": 2, "multiprocessing_context": method} if method else {}
    sampler = BucketBatchSampler(dataset.durations, max_batch_length=3)
    seen = []
    for batch in loader(dataset, batch_sampler=sampler, collate_fn=PadCollate(), **options):
        own = [audio[int(text)] for text in batch["text"]]
        assert_same(batch["audio"], torch.nn.utils.rnn.pad_sequence(own, batch_first=True))
        assert batch["audio_lengths"].tolist() == [len(one) for one in own]
        seen += map(int, batch["text"])
    assert sorted(seen) == list(range(20))


@pytest.mark.parametrize("loader", [data.DataLoader, DataLoader])
def test_pcm_goes_straight_into_the_batch_only_for_pad_collate(tmp_path, loader, monkeypatch):
    class Own(PadCollate):
        def __call__(self, samples):
            return [sample["audio"] for sample in samples]

    manifest, audio = corpus(tmp_path)
    dataset = SeqbinAudioDataset(manifest)
    assert_same(next(iter(loader(dataset, batch_size=2, collate_fn=Own()))), audio[:2])
    internals.replace(monkeypatch, decode_apart_from_batch=None)
    assert_same(next(iter(loader(dataset, collate_fn=PadCollate())))["audio"][0], audio[0])


def test_loose_files_fields_and_transform(tmp_path):
    (tmp_path / "wavs").mkdir()
    (tmp_path / "wavs/a.wav").write_bytes(encode(noise(800)))
    manifest = write_manifest(
        tmp_path / "a.jsonl", [{"audio_filepath": "a.wav", "text": "día", "speaker": 7}]
    )
    dataset = SeqbinAudioDataset(
        manifest,
        root=tmp_path / "wavs",
        fields=["speaker"],
        transform=lambda s: {**s, "audio": len(s["audio"])},
    )
    assert dataset[0] == {"audio": 800, "sample_rate": 16_000, "text": "día", "speaker": 7}
    assert dataset.durations.tolist() == [0.05]


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("{oops", DataError, "not JSON"),
        ("[1]", DataError, "not a JSON object"),
        ('{"speaker": 3}', DataError, "'speaker'"),
        ('{"audio_filepath": "a.seqbin_1", "duration": -1}', DataError, "duration is -1"),
        ('{"audio_filepath": "a.seqbin_0"}', DataError, "no utterance 0.*counted from 1"),
        ('{"audio_filepath": "a.seqbin_21"}', DataError, "no utterance 21"),
        ('{"audio_filepath": "b.seqbin_1"}', FileNotFoundError, r"b\.seqbin"),
        ('{"audio_filepath": "b.wav", "duration": 1}', FileNotFoundError, r"root=.*b\.wav"),
    ],
)
def test_bad_manifest_line(tmp_path, line, error, message):
    manifest, _ = corpus(tmp_path)
    manifest.write_text(manifest.read_text() + f"\n{line}\n")
    with pytest.raises(error, match=rf"a\.jsonl, line 22: .*{message}"):
        SeqbinAudioDataset(manifest)


@needs_shared
def test_real_digits_come_out_once_each_and_exact(tmp_path):
    recordings = {path.stem: path for path in (SHARED / "speech/fsdd/recordings").iterdir()}
    assert len(recordings) == 3000
    write_seqbin(tmp_path / "all.seqbin", [path.read_bytes() for path in recordings.values()])
    lines = [
        {"path": f"all.seqbin_{number}", "text": name} for number, name in enumerate(recordings, 1)
    ]
    dataset = SeqbinAudioDataset(write_manifest(tmp_path / "all.jsonl", lines))
    sampler = BucketBatchSampler(dataset.durations, max_batch_length=20)
    for batch in DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollate(), num_workers=2):
        for row, length, name in zip(
            batch["audio"], batch["audio_lengths"], batch["text"], strict=True
        ):
            assert (
                row[:length].numpy().tobytes()
                == soundfile.read(recordings.pop(name), dtype="float32")[0].tobytes()
            )
            assert not row[length:].any()
    assert not recordings
