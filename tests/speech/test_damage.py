"""Damaged audio is an error, never noise or a shorter clip."""

import random
import struct

import numpy as np
import pytest
import soundfile
import torch
from torch.utils import data

from tests.helpers import SHARED, assert_same, needs_shared, run_python
from tests.speech.corpus import decode, encode, noise, write_seqbin
from torchdata_ext import DataError, DataLoader, PadCollate, SeqbinAudioDataset
from torchdata_ext.speech import flac

pytestmark = pytest.mark.filterwarnings("ignore:.*will fail when read")


def read_packed(folder, entry):
    path = write_seqbin(folder / f"{random.getrandbits(64)}.seqbin", [b"", entry])
    return SeqbinAudioDataset(path, mono=False)[1]["audio"]


@needs_shared
@pytest.mark.parametrize("path", sorted((SHARED / "public/audio").glob("*/*.*")), ids=lambda path: path.name)
def test_public_audio_loose_and_packed(tmp_path, path):
    if path.suffix == ".jsonl":
        assert all(sample["text"] for sample in SeqbinAudioDataset(path))
        return
    for read in (
        lambda: SeqbinAudioDataset(path, mono=False)[0]["audio"],
        lambda: read_packed(tmp_path, path.read_bytes()),
    ):
        if "early-eof" in path.name:
            with pytest.raises(DataError, match="cut short"):
                read()
        else:
            assert_same(read().T.numpy(), soundfile.read(path, dtype="float32", always_2d=True)[0])


@pytest.mark.parametrize(
    ("format", "subtype"), [("WAV", "PCM_16"), ("WAV", "ULAW"), ("FLAC", None), ("OGG", None), ("OGG", "OPUS")]
)
@pytest.mark.parametrize("fast_flac", [True, False])
def test_cut_or_corrupted(tmp_path, monkeypatch, format, subtype, fast_flac):
    if not fast_flac:
        monkeypatch.setattr(flac, "decoder", lambda: None)
    entry, rng = encode(noise(40_000), format=format, subtype=subtype), random.Random(0)
    damaged = [entry[:size] for size in (20, 60, len(entry) // 2, len(entry) - 2)] + [b"\0\0\0\0" + entry[4:]]
    if format == "OGG":
        damaged += [entry[: entry.rindex(b"OggS")], entry + entry]
    if format != "WAV":
        places = [rng.randrange(200, len(entry) - 20) for _ in range(20)]
        damaged += [entry[:k] + bytes([entry[k] ^ 0x10]) + entry[k + 1 :] for k in places]
        damaged += [entry[:k] + entry[k + 9 :] for k in places]
    elif subtype == "PCM_16":
        damaged += [entry[:40] + struct.pack("<I", 30_000) + entry[44:]]
    for one in damaged:
        with pytest.raises(DataError, match=r"\.seqbin, utterance 2: "):
            read_packed(tmp_path, one)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
def test_streamed_wav(tmp_path, size, subtype):
    entry = encode(noise(500), subtype=subtype)
    field = struct.pack("<I", size)
    assert_same(read_packed(tmp_path, entry[:4] + field + entry[8:40] + field + entry[44:]), decode(entry))


def test_flac_whose_header_gives_another_length(tmp_path):
    entry = encode(noise(10_000), format="FLAC")

    def claiming(frames):
        return entry[:22] + frames.to_bytes(4, "big") + entry[26:]

    assert_same(read_packed(tmp_path, claiming(0)), decode(entry))
    for frames in (5000, 20_000, 2**32 - 1):
        with pytest.raises(DataError, match="utterance 2"):
            read_packed(tmp_path, claiming(frames))


def test_raw_pcm_that_begins_like_an_mp3_frame(tmp_path):
    rng = np.random.default_rng(0)
    for start in (b"\xff\xff", b"\xff\xfb\x90\x00", b"\xff\xe3\x18\xc4"):
        entry = start + rng.integers(-300, 300, 4000, "i2").tobytes()
        assert_same(read_packed(tmp_path, entry)[0], torch.tensor(np.frombuffer(entry, "<i2")) / 32768)


def test_a_damaged_utterance_is_skipped_and_its_mates_are_whole(tmp_path):
    entries = [encode(noise(9000, seed=k), format="FLAC") for k in range(3)]
    path = write_seqbin(tmp_path / "a.seqbin", [entries[0], entries[1][:-99], entries[2]])
    loader = DataLoader(SeqbinAudioDataset(path), 3, collate_fn=PadCollate(), on_error="skip", num_workers=1)
    with pytest.warns(RuntimeWarning):
        assert_same(next(iter(loader))["audio"], torch.cat([decode(entries[0]), decode(entries[2])]))
    assert loader.failures[0].source == f"{path}, utterance 2"


def test_sample_rates_never_mix_unnoticed(tmp_path):
    path = write_seqbin(tmp_path / "a.seqbin", [encode(noise(800), 8000), encode(noise(800), 16_000)])
    bare = SeqbinAudioDataset(path, transform=lambda sample: sample["audio"])
    for loader, collate in ((DataLoader, PadCollate()), (data.DataLoader, None)):
        with pytest.raises(ValueError, match=r"8000 Hz in .*utterance 1 and 16000 Hz in .*sample_rate="):
            list(loader(bare, 2, collate_fn=collate))
    with pytest.warns(UserWarning, match="mixes sample rates"):
        list(DataLoader(bare, 2, collate_fn=list))
    (batch,) = DataLoader(SeqbinAudioDataset(path, sample_rate=16_000), 2, collate_fn=PadCollate())
    assert batch["audio_lengths"].tolist() == [1600, 800]


def test_resampling_keeps_a_tone(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    path = write_seqbin(tmp_path / "a.seqbin", [encode(np.stack([tone(44_100)] * 2, 1), 44_100)])
    audio = SeqbinAudioDataset(path, sample_rate=16_000, mono=False)[0]["audio"]
    np.testing.assert_allclose(audio[:, 200:-200], [tone(16_000)[200:-200]] * 2, atol=1e-3)


def test_fuzzed_inputs_give_a_result_or_a_data_error(tmp_path):
    run_python("from tests.speech.fuzz import fuzz; fuzz(2500)", tmp_path)
