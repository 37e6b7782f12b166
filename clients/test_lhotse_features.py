"""Our filter bank, reverberation and noise, against lhotse's."""

import numpy as np
import pytest
import soundfile
import torch

from tests.helpers import SHARED, needs_shared
from torchdata_ext import AddNoise, DataLoader, LogMel, PadCollate, Reverb, SeqbinAudioDataset

lhotse = pytest.importorskip("lhotse")


def coloured(frames, seed=0):
    white = np.random.default_rng(seed).normal(0, 0.05, frames + 1)
    return (white[1:] + 0.9 * white[:-1]).astype(np.float32)


def assert_is_fbank(features, audio, rate=16_000, bins=80):
    fbank = lhotse.Fbank(lhotse.FbankConfig(sampling_rate=rate, num_filters=bins))
    expected = fbank.extract(audio, rate)
    assert features.shape == expected.shape
    np.testing.assert_allclose(features, expected, atol=1e-2)
    assert np.abs(features.numpy() - expected).mean() < 5e-5


@pytest.mark.parametrize(
    ("rate", "bins"), [(16_000, 80), (8000, 23), (22_050, 40), (44_100, 80), (48_000, 128)]
)
@pytest.mark.parametrize("frames", [1000, 15_919, 15_920, 16_000, 16_079, 16_080])
def test_the_filter_bank_is_fbank(frames, rate, bins):
    audio = coloured(frames)
    features = LogMel.lhotse(bins)({"audio": audio, "sample_rate": rate})["features"]
    assert_is_fbank(features, audio, rate, bins)


@needs_shared
@pytest.mark.parametrize(
    "name", ["libri-1088-134315-0000.wav", "2412-153948-0000.flac", "spk1_snt1.wav"]
)
def test_a_batch_of_real_speech_is_fbank(name):
    path = SHARED / "public/audio/speech" / name
    speech = SeqbinAudioDataset([path], transform=LogMel.lhotse())
    (batch,) = DataLoader(speech, collate_fn=PadCollate())
    assert_is_fbank(batch["features"][0], soundfile.read(path, dtype="float32")[0])


def test_silence_has_fbanks_floor():
    audio = np.zeros(4000, np.float32)
    assert_is_fbank(LogMel.lhotse()({"audio": audio, "sample_rate": 16_000})["features"], audio)


def test_reverberation_and_noise_are_lhotses(tmp_path):
    room = coloured(9000, 1) * np.exp(-np.arange(9000) / 1500)
    room[70] = 0.9
    sounds = {"speech": coloured(40_000), "room": room, "noise": coloured(40_000, 2)}
    recordings = {}
    for name, audio in sounds.items():
        soundfile.write(tmp_path / f"{name}.wav", audio, 16_000)
        recordings[name] = lhotse.Recording.from_file(tmp_path / f"{name}.wav")
    cut = recordings["speech"].to_cut().reverb_rir(recordings["room"])
    expected = cut.mix(recordings["noise"].to_cut(), snr=7).load_audio()[0]
    steps = [Reverb(tmp_path / "room.wav", p=1), AddNoise(tmp_path / "noise.wav", snr=7, p=1)]
    speech = SeqbinAudioDataset(tmp_path / "speech.wav", transform=steps)
    torch.testing.assert_close(speech[0]["audio"], torch.from_numpy(expected), atol=1e-6, rtol=0)
