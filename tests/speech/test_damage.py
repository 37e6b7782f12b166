"""Damaged audio is an error, never noise or a shorter clip."""

import random
import struct

import numpy as np
import pytest
import soundfile
import torch
from torch.utils import data

from tests import internals
from tests.helpers import SHARED, assert_same, needs_shared, run_python
from tests.speech import fuzz
from tests.speech.corpus import decode, encode, noise, write_manifest, write_seqbin
from torchdata_ext import DataError, DataLoader, PadCollate, SeqbinAudioDataset

pytestmark = pytest.mark.filterwarnings("ignore:.*will fail when read")


def read_packed(folder, entry):
    path = write_seqbin(folder / f"{random.getrandbits(64)}.seqbin", [b"", entry])
    return SeqbinAudioDataset(path, mono=False)[1]["audio"]


@needs_shared
@pytest.mark.parametrize(
    "path", sorted((SHARED / "public/audio").glob("*/*.*")), ids=lambda path: path.name
)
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
    ("format", "subtype"),
    [("WAV", "PCM_16"), ("WAV", "ULAW"), ("FLAC", None), ("OGG", None), ("OGG", "OPUS")],
)
@pytest.mark.parametrize("fast_flac", [True, False])
def test_cut_or_corrupted(tmp_path, monkeypatch, format, subtype, fast_flac):
    if not fast_flac:
        internals.replace(monkeypatch, fast_flac_decoder=lambda: None)
    entry, rng = encode(noise(40_000), format=format, subtype=subtype), random.Random(0)
    damaged = [entry[:size] for size in (20, 60, len(entry) // 2, len(entry) - 2)] + [
        b"\0\0\0\0" + entry[4:]
    ]
    if format == "OGG":
        damaged += [entry[: entry.rindex(b"OggS")], entry + entry[:-9]]
    if format != "WAV":
        places = [rng.randrange(200, len(entry) - 20) for _ in range(20)]
        damaged += [entry[:k] + bytes([entry[k] ^ 0x10]) + entry[k + 1 :] for k in places]
        damaged += [entry[:k] + entry[k + 9 :] for k in places]
    elif subtype == "PCM_16":
        damaged += [entry[:40] + struct.pack("<I", 30_000) + entry[44:]]
    for one in damaged:
        with pytest.raises(DataError, match=r"\.seqbin, utterance 2: "):
            read_packed(tmp_path, one)


@pytest.mark.parametrize("format", ["AIFF", "AU", "CAF", "W64", "NIST", "MP3"])
@pytest.mark.parametrize("channels", [1, 2])
def test_other_formats_cut_short(tmp_path, format, channels):
    entry = encode(noise(40_001, channels), format=format)
    tags = [b"", b"ID3\4\0\0\0\0\2\0" + bytes(256)] if format == "MP3" else [b""]
    for tag in tags:
        assert read_packed(tmp_path, tag + entry).shape == (channels, 40_001)
        for size in (len(entry) // 3, len(entry) - 1500):
            with pytest.raises(
                DataError, match=r"utterance 2: .*(cut short|frames decode|malformed)"
            ):
                read_packed(tmp_path, tag + entry[:size])


def test_other_formats_whose_header_gives_no_true_length(tmp_path):
    au, sphere = (encode(noise(9000, 2), format=format) for format in ("AU", "NIST"))
    assert_same(read_packed(tmp_path, au[:8] + b"\xff" * 4 + au[12:]), decode(au))
    both_channels = sphere.replace(b"-i 9000\nend_head\n\0", b"-i 18000\nend_head\n")
    assert both_channels != sphere
    assert_same(read_packed(tmp_path, both_channels), decode(sphere))


@pytest.mark.parametrize(
    ("rate", "channels"), [(8000, 1), (16_000, 1), (22_050, 2), (44_100, 1), (48_000, 2)]
)
def test_an_mp3_of_varying_bitrate_with_no_xing_header_is_read_to_its_end(
    tmp_path, monkeypatch, rate, channels
):
    internals.replace(monkeypatch, mp3_piece=5000)
    tone = np.sin(np.arange(4 * rate) / 9)[:, None].repeat(channels, 1) / 4
    entry = encode(np.concatenate([noise(rate // 4, channels), tone]), rate, format="MP3")
    whole, bare = decode(entry), entry[entry.index(entry[:2], 100) :]  # From the second frame.
    assert decode(bare).shape[1] < 0.9 * whole.shape[1]
    # The header also said how much of the start is delay, which soundfile and ffmpeg keep too where
    # there is none.
    got = read_packed(tmp_path, bare)[:, 1105:]
    torch.testing.assert_close(got[:, : whole.shape[1]], whole, atol=1e-6, rtol=0)
    (tmp_path / "a.mp3").write_bytes(bare)
    manifest = write_manifest(
        tmp_path / "a.jsonl", [{"path": "a.mp3", "offset": 3.5, "duration": 0.5}]
    )
    start, segment = int(3.5 * rate) - 1105, SeqbinAudioDataset(manifest, mono=False)[0]["audio"]
    torch.testing.assert_close(segment, whole[:, start : start + rate // 2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
def test_streamed_wav(tmp_path, size, subtype):
    entry = encode(noise(500), subtype=subtype)
    field = struct.pack("<I", size)
    assert_same(
        read_packed(tmp_path, entry[:4] + field + entry[8:40] + field + entry[44:]), decode(entry)
    )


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
        assert_same(
            read_packed(tmp_path, entry)[0], torch.tensor(np.frombuffer(entry, "<i2")) / 32768
        )


def test_a_damaged_utterance_is_skipped_and_its_mates_are_whole(tmp_path):
    entries = [encode(noise(9000, seed=k), format="FLAC") for k in range(3)]
    path = write_seqbin(tmp_path / "a.seqbin", [entries[0], entries[1][:-99], entries[2]])
    loader = DataLoader(
        SeqbinAudioDataset(path), 3, collate_fn=PadCollate(), on_error="skip", num_workers=1
    )
    with pytest.warns(RuntimeWarning):
        assert_same(
            next(iter(loader))["audio"], torch.cat([decode(entries[0]), decode(entries[2])])
        )
    assert loader.failures[0].source == f"{path}, utterance 2"


def test_sample_rates_never_mix_unnoticed(tmp_path):
    path = write_seqbin(
        tmp_path / "a.seqbin", [encode(noise(800), 8000), encode(noise(800), 16_000)]
    )
    bare = SeqbinAudioDataset(path, transform=lambda sample: sample["audio"])
    for loader, collate in (
        (DataLoader, PadCollate()),
        (data.DataLoader, None),
        (DataLoader, list),
    ):
        with pytest.raises(
            ValueError, match=r"8000 Hz in .*utterance 1 and 16000 Hz in .*sample_rate="
        ):
            list(loader(bare, 2, collate_fn=collate))
    (batch,) = DataLoader(SeqbinAudioDataset(path, sample_rate=16_000), 2, collate_fn=PadCollate())
    assert batch["audio_lengths"].tolist() == [1600, 800]


def test_resampling_keeps_a_tone(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    path = write_seqbin(tmp_path / "a.seqbin", [encode(np.stack([tone(44_100)] * 2, 1), 44_100)])
    audio = SeqbinAudioDataset(path, sample_rate=16_000, mono=False)[0]["audio"]
    np.testing.assert_allclose(audio[:, 200:-200], [tone(16_000)[200:-200]] * 2, atol=1e-3)


def test_the_fuzzer_sees_an_index_error_even_after_a_damaged_sample():
    class Faulty(list):
        def __getitem__(self, index):
            raise (DataError, IndexError)[index]

    with pytest.raises(IndexError):
        fuzz.read_all(Faulty("ab"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(50))
def test_fuzzed_inputs_give_a_result_or_a_data_error(tmp_path, seed):
    run_python(f"from tests.speech.fuzz import fuzz; fuzz(50, {50 * seed})", tmp_path)
