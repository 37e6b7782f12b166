import numpy as np
import pytest
import torch

from tests.helpers import Library
from tests.speech.corpus import corpus, noise
from torchdata_ext import DataLoader, LogMel, LogSpectrogram, PadCollate, SeqbinAudioDataset

librosa, signal = Library("librosa"), Library("scipy.signal")


def sample(frames, rate):
    return {
        "audio": torch.from_numpy(noise(frames)[:, 0]).float(),
        "sample_rate": rate,
        "text": "x",
    }


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050])
def test_log_spectrogram_is_scipys(rate):
    one, size, hop = sample(250_000, rate), int(rate * 0.02), int(rate * 0.01)
    audio = one["audio"].double().numpy()
    audio *= 0.1 / np.sqrt(np.mean(audio**2))
    hertz, _, power = signal.spectrogram(
        audio, rate, np.hanning(size), size, size - hop, detrend=False
    )
    got = LogSpectrogram()(one)
    assert list(got) == ["features", "sample_rate", "text"]
    np.testing.assert_allclose(got["features"].exp(), power.T + 1e-14, rtol=1e-3, atol=1e-11)
    assert LogSpectrogram(max_frequency=3000)(one)["features"].shape[1] == (hertz <= 3000).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "bins", "low", "high"), [(16_000, 80, 0, None), (22_050, 40, 1200, 7600)]
)
def test_log_mel_is_librosas(rate, bins, low, high):
    one, size = sample(250_000, rate), int(rate * 0.025)
    spectrum = (
        np.abs(librosa.stft(one["audio"].numpy(), n_fft=size, hop_length=rate // 100, center=False))
        ** 2
    )
    expected = librosa.filters.mel(sr=rate, n_fft=size, n_mels=bins, fmin=low, fmax=high) @ spectrum
    got = LogMel(bins=bins, min_frequency=low, max_frequency=high)(one)["features"]
    np.testing.assert_allclose(got, np.log(expected.T), atol=2e-3)


@pytest.mark.parametrize("kind", [LogMel, LogSpectrogram])
def test_statistics_over_a_dataset(tmp_path, kind):
    dataset = SeqbinAudioDataset(corpus(tmp_path)[0])
    dataset.transform = fitted = kind().fitted(dataset)
    frames = torch.cat([one["features"] for one in dataset])
    assert frames.mean(0).abs().max() < 1e-3 and (frames.std(0) - 1).abs().max() < 1e-2
    dataset.transform = kind(mean=fitted.mean.tolist(), std=fitted.std.tolist())
    batch = next(iter(DataLoader(dataset, 4, collate_fn=PadCollate(), num_workers=1)))
    torch.testing.assert_close(
        batch["features"][0, : batch["features_lengths"][0]], frames[: len(dataset[0]["features"])]
    )


@pytest.mark.parametrize("kind", [LogMel, LogSpectrogram])
def test_silence_and_short_audio_give_one_finite_frame(kind):
    for frames in (0, 5):
        features = kind(level=-20)({"audio": torch.zeros(frames), "sample_rate": 8000})["features"]
        assert len(features) == 1 and features.isfinite().all()
    with pytest.raises(ValueError, match="mono"):
        kind()({"audio": torch.zeros(2, 999), "sample_rate": 8000})
