"""Pretrained models' front ends, against the extractors that those models were trained with, and
SpecAugment.
"""

import pickle

import kaldi_native_fbank
import numpy as np
import pytest
import soundfile
import torch

from tests.helpers import SHARED, needs_shared
from tests.kernels.test_twins import speech_like
from tests.speech.corpus import corpus
from torchdata_ext import DataLoader, LogMel, PadCollate, SeqbinAudioDataset, SpecAugment

REAL = [
    pytest.param(name, marks=needs_shared)
    for name in ("libri-1088-134315-0000.wav", "2412-153948-0000.flac", "spk1_snt1.wav")
]


def recording(source):
    if isinstance(source, int):
        return (np.round(speech_like(source, source) * 8000) / 32768).astype(np.float32)
    audio, rate = soundfile.read(SHARED / "public/audio/speech" / source, dtype="float32")
    assert rate == 16_000
    return audio


@pytest.mark.slow
@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("source", [400, 16_159, 479_900, 480_000, 482_000, *REAL])
def test_whisper_is_transformers(source, bins):
    from transformers import WhisperFeatureExtractor

    extractor, audio = WhisperFeatureExtractor(bins), recording(source)
    sample = {"audio": torch.from_numpy(audio), "sample_rate": 16_000, "text": "x"}
    whole = LogMel.whisper(bins, layout="model")(sample)
    assert list(whole) == ["input_features", "sample_rate", "text"]
    np.testing.assert_allclose(
        whole["input_features"], extractor(audio, sampling_rate=16_000).input_features[0], atol=1e-4
    )
    unpadded = extractor(
        audio, sampling_rate=16_000, padding=False, truncation=False
    ).input_features[0]
    np.testing.assert_allclose(LogMel.whisper(bins)(sample)["features"], unpadded.T, atol=1e-4)


def test_whisper_names_the_remedy_for_other_rates_and_long_audio():
    with pytest.raises(ValueError, match="sample_rate=16_000"):
        LogMel.whisper()({"audio": torch.zeros(8000), "sample_rate": 8000})
    with pytest.raises(ValueError, match="max_duration=30"):
        LogMel.whisper(layout="model")({"audio": torch.zeros(484_000), "sample_rate": 16_000})
    with pytest.raises(ValueError, match="layout"):
        LogMel.whisper(layout="bins")


@pytest.mark.parametrize(
    ("rate", "bins"), [(16_000, 80), (8000, 23), (22_050, 40), (44_100, 80), (48_000, 80)]
)
@pytest.mark.parametrize("source", [30_001, *REAL])
def test_kaldi_is_kaldi_native_fbanks(source, rate, bins):
    options, audio = kaldi_native_fbank.FbankOptions(), recording(source)
    options.frame_opts.dither, options.frame_opts.samp_freq, options.mel_opts.num_bins = (
        0,
        rate,
        bins,
    )
    bank = kaldi_native_fbank.OnlineFbank(options)
    bank.accept_waveform(rate, (audio * 32768).tolist())
    expected = np.stack([bank.get_frame(k) for k in range(bank.num_frames_ready)])
    got = LogMel.kaldi(bins)({"audio": audio, "sample_rate": rate})["features"].numpy()
    np.testing.assert_allclose(got, expected, atol=1e-2)
    assert np.abs(got - expected).mean() < 5e-5


@pytest.mark.parametrize("frames", [0, 1, 79, 239, 240, 16_000])
def test_lhotse_has_a_frame_for_each_hop_in_a_batch_and_alone(tmp_path, frames):
    soundfile.write(tmp_path / "a.wav", recording(16_000)[:frames], 16_000)
    speech = SeqbinAudioDataset(tmp_path / "a.wav", transform=LogMel.lhotse())
    (batch,) = DataLoader(speech, collate_fn=PadCollate())
    assert batch["features"].shape == (1, max((frames + 80) // 160, 1), 80)
    assert batch["features"].isfinite().all()
    assert torch.equal(batch["features"][0], speech[0]["features"])


@pytest.mark.parametrize(
    "transform", [LogMel.kaldi(), LogMel.lhotse(), LogMel.whisper(), LogMel.whisper(layout="model")]
)
def test_front_ends_can_be_fitted_and_pickled(tmp_path, transform):
    dataset = SeqbinAudioDataset(corpus(tmp_path, 4)[0])
    dataset.transform = pickle.loads(pickle.dumps(transform.fitted(dataset)))
    frames = torch.cat(
        [one["features"] if "features" in one else one["input_features"].T for one in dataset]
    )
    assert frames.mean(0).abs().max() < 1e-3 and (frames.std(0) - 1).abs().max() < 1e-2


@pytest.mark.parametrize("key", ["features", "input_features"])
def test_spec_augment_masks_whole_stretches_and_bands_within_their_limits(key):
    torch.manual_seed(0)
    features, widths = torch.rand(50, 12) + 1, set()
    given = features.clone() if key == "features" else features.T.clone()
    augment = SpecAugment(
        time_masks=1, time_share=0.1, frequency_masks=1, frequency_width=3, value=0
    )
    reached = torch.zeros(50, dtype=torch.bool)
    for _ in range(400):
        got = augment({key: given, "text": "x"})[key]
        masked = (got if key == "features" else got.T) != features
        times, bands = masked.all(1), masked.all(0)
        assert (
            torch.equal(masked, times[:, None] | bands) and got.count_nonzero() == (~masked).sum()
        )
        widths.add((int(times.sum()), int(bands.sum())))
        reached |= times
    assert widths == {(frames, bins) for frames in range(6) for bins in range(4)} and reached.all()


def test_spec_augment_leaves_whispers_padding_alone():
    sample = LogMel.whisper(layout="model")({"audio": recording(32_000), "sample_rate": 16_000})
    torch.manual_seed(0)
    changed = (
        SpecAugment(time_masks=9, frequency_masks=0)(sample)["input_features"]
        != sample["input_features"]
    )
    assert changed[:, :202].all(0).sum() > 40 and not changed[:, 202:].any()


def test_spec_augment_fills_with_the_mean_and_follows_torchs_seed():
    sample, results = {"features": torch.rand(300, 80).double()}, []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(SpecAugment()(sample)["features"])
    assert torch.equal(*results[:2]) and not torch.equal(*results[1:])
    changed = results[0][results[0] != sample["features"]]
    torch.testing.assert_close(changed, sample["features"].mean().expand(len(changed)))


def test_spec_augment_refuses_what_it_cannot_mask():
    with pytest.raises(ValueError, match="after LogMel"):
        SpecAugment()({"audio": torch.zeros(9)})
    with pytest.raises(ValueError, match="one utterance"):
        SpecAugment()({"features": torch.zeros(2, 9, 9)})
    for options in ({"time_masks": -1}, {"time_width": 0.5}, {"time_share": 2}):
        with pytest.raises(ValueError, match="must be"):
            SpecAugment(**options)
