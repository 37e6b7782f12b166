"""Noise and reverberation."""

import pickle
import re
import traceback

import numpy as np
import pytest
import soundfile
import torch
from torch.utils import data

from tests.helpers import assert_same, bytes_read
from torchdata_ext import (
    AddNoise,
    Cached,
    DataError,
    DataLoader,
    LogMel,
    PadCollate,
    Reverb,
    SeqbinAudioDataset,
    SpecAugment,
    profile,
)
from torchdata_ext.cli.main import main

RATE = 16_000


def hiss(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-0.3, 0.3, shape).astype(np.float32)


def echo(taps, peak=0, seed=0):
    response = hiss(taps, seed=seed) * np.exp(-5 * np.arange(taps) / taps)
    response[peak] = 0.9
    return response.astype(np.float32)


def written(path, audio, rate=RATE):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, audio, rate, "FLOAT" if path.suffix == ".wav" else None)
    return path


def through(effect, audio, rate=RATE):
    before = audio.copy()
    result = effect({"audio": torch.from_numpy(audio), "sample_rate": rate})["audio"]
    assert np.array_equal(audio, before)
    assert result.shape == audio.shape and result.dtype == torch.float32
    return result.numpy()


def decibels(audio, other):
    return 10 * np.log10(np.square(audio, dtype=float).sum() / np.square(other, dtype=float).sum())


@pytest.fixture
def folders(tmp_path):
    for k in range(8):
        written(tmp_path / f"speech/{k}.wav", hiss(6000 + 500 * k, seed=k))
    for k, (frames, rate) in enumerate([(3000, 8000), (40_000, RATE), (90_000, 44_100)]):
        written(tmp_path / f"noise/{k}.flac", hiss(frames, seed=10 + k), rate)
        written(tmp_path / f"rooms/{k}.flac", echo(frames // 10, 20, k), rate)
    return tmp_path / "speech", tmp_path / "noise", tmp_path / "rooms"


def augmented(folders):
    speech, noise, rooms = folders
    steps = [Reverb(rooms), AddNoise(noise), LogMel.lhotse(), SpecAugment()]
    return SeqbinAudioDataset(speech, transform=steps)


@pytest.mark.parametrize("seed", range(4))
def test_the_ratio_is_exact_at_any_length_rate_and_layout(tmp_path, seed):
    random = np.random.default_rng(seed)
    for number in range(12):
        noise_rate, rate = random.choice([8000, RATE, 22_050, 48_000], 2).tolist()
        noise = hiss(int(10 ** random.uniform(1.5, 5)), random.integers(1, 4))
        path = written(tmp_path / f"{number}.{random.choice(['wav', 'flac'])}", noise, noise_rate)
        frames, snr = int(10 ** random.uniform(1, 5)), random.uniform(-10, 40)
        audio = hiss(*[(frames,), (2, frames), (frames, 3)][number % 3], seed=99)
        added = through(AddNoise(path, snr=snr, p=1), audio, rate) - audio
        assert decibels(audio, added) == pytest.approx(snr, abs=1e-3)


def test_the_share_the_ratios_and_the_noises_are_drawn(tmp_path):
    written(tmp_path / "up.wav", np.full(100, 0.5))
    written(tmp_path / "down.wav", np.full(900, -0.1))
    effect, audio = AddNoise(tmp_path, p=0.25), hiss(200)
    torch.manual_seed(0)
    added = [through(effect, audio) - audio for _ in range(800)]
    added = [one for one in added if one.any()]
    ratios = [decibels(audio, one) for one in added]
    assert 160 < len(added) < 240 and 0.4 < np.mean([one[0] > 0 for one in added]) < 0.6
    assert 10 <= min(ratios) < 10.5 and 19.5 < max(ratios) <= 20


@pytest.mark.parametrize("frames", [70, 199, 200, 260])
def test_a_piece_starts_anywhere_and_a_short_noise_loops(tmp_path, frames):
    noise, audio = hiss(frames, seed=1), hiss(200)
    effect = AddNoise(written(tmp_path / "n.wav", noise), snr=0, p=1)
    possible = range(frames if frames < 200 else frames - 199)
    pieces = np.stack([np.resize(np.roll(noise, -start), 200) for start in possible])
    pieces *= np.linalg.norm(audio) / np.linalg.norm(pieces, axis=1, keepdims=True)
    torch.manual_seed(0)
    starts = []
    for _ in range(100):
        errors = np.abs(through(effect, audio) - audio - pieces).max(axis=1)
        assert errors.min() < 1e-6
        starts.append(errors.argmin())
    assert max(starts) - min(starts) >= 0.9 * possible[-1]


@pytest.mark.parametrize(("speed", "hertz"), [(1, 1000), (1.5, 1500)])
def test_noise_keeps_its_pitch_at_another_rate(tmp_path, speed, hertz):
    tone = np.sin(2 * np.pi * 1000 * np.arange(132_300) / 44_100)
    noise = SeqbinAudioDataset(written(tmp_path / "n.wav", tone, 44_100), speed=speed)
    audio = hiss(RATE)
    added = through(AddNoise(noise, p=1), audio) - audio
    assert np.abs(np.fft.rfft(added)).argmax() == hertz


def test_channels_are_paired_and_repeat(tmp_path):
    noise = hiss(500, 2, seed=1)
    effect = AddNoise(written(tmp_path / "n.wav", noise), p=1)
    for audio, expected in [
        (hiss(500), noise[:, 0]),
        (hiss(500, 2), noise),
        (hiss(3, 500), noise.T[[0, 1, 0]]),
    ]:
        added = through(effect, audio) - audio
        np.testing.assert_allclose(added / added.std(), expected / expected.std(), atol=1e-4)


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_only_the_piece_is_read(tmp_path, suffix):
    path = written(tmp_path / f"n.{suffix}", hiss(120 * RATE))
    effect, audio = AddNoise(path, p=1), hiss(RATE)
    through(effect, audio)
    assert bytes_read(lambda: through(effect, audio))[1] < path.stat().st_size / 10


def test_silence_gives_no_nan(tmp_path):
    silence, sound = np.zeros(300, np.float32), hiss(300)
    loud, quiet = written(tmp_path / "a.wav", echo(100)), written(tmp_path / "b.wav", silence)
    for effect in AddNoise(loud, p=1), AddNoise(quiet, p=1), Reverb(loud, p=1):
        assert not through(effect, silence).any()
        through(effect, silence[:0])
    for noise in quiet, written(tmp_path / "c.wav", silence[:0]):
        assert np.array_equal(through(AddNoise(noise, p=1), sound), sound)


@pytest.mark.parametrize("seed", range(4))
def test_reverberation_is_the_convolution_at_the_same_time_and_level(tmp_path, seed):
    random = np.random.default_rng(seed)
    sizes = [(8192, 4096), (1, 1), *(10 ** random.uniform(0, 4.8, (8, 2))).astype(int)]
    for number, (frames, taps) in enumerate(sizes):
        audio, peak = hiss(frames, seed=50), random.integers(taps)
        response = echo(taps, peak) * random.choice([-1, 1e-6, 1]).astype(np.float32)
        size = 1 << int(frames + taps).bit_length()
        spectra = [np.fft.rfft(one.astype(float), size) for one in (audio, response)]
        expected = np.fft.irfft(spectra[0] * spectra[1])[peak : peak + frames]
        expected *= np.linalg.norm(audio) / np.linalg.norm(expected)
        wet = through(Reverb(written(tmp_path / f"{number}.wav", response), p=1), audio)
        np.testing.assert_allclose(wet, expected, atol=1e-5)


@pytest.mark.parametrize("rate", [8000, RATE, 44_100])
def test_a_click_and_its_echo_keep_their_times_at_any_rate(tmp_path, rate):
    response, click = np.zeros(rate // 2), np.zeros(RATE, np.float32)
    response[rate // 100], response[rate // 100 + rate // 10], click[5000] = 1, 0.5, 1
    wet = through(Reverb(written(tmp_path / "r.wav", response, rate), p=1), click)
    assert wet.argmax() == 5000 and 6000 + wet[6000:].argmax() == 5000 + RATE // 10
    assert decibels(click, wet) == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("frames", [1000, 200_000])
def test_reverberation_is_the_same_on_any_number_of_threads(tmp_path, frames):
    effect = Reverb(written(tmp_path / "r.wav", echo(2 * RATE)), p=1)
    usual, results = torch.get_num_threads(), []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            results.append(through(effect, hiss(frames)))
    finally:
        torch.set_num_threads(usual)
    assert_same(*results)


def test_microphones_keep_their_differences(tmp_path):
    response, audio = np.zeros((100, 2)), hiss(1000)
    response[30, 0], response[33, 1] = 0.4, 0.8
    effect = Reverb(SeqbinAudioDataset(written(tmp_path / "r.wav", response)), p=1)
    np.testing.assert_allclose(through(effect, audio), audio, atol=1e-6)
    both = np.stack([audio, audio])
    wet = through(effect, both)
    np.testing.assert_allclose(wet[1, 3:], 2 * wet[0, :-3], atol=1e-6)
    np.testing.assert_allclose(through(effect, both.T), wet.T, atol=1e-6)
    assert decibels(both, wet) == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("kind", [AddNoise, Reverb])
def test_every_kind_of_corpus_gives_the_same(folders, tmp_path, kind):
    sounds = SeqbinAudioDataset(folders[1])
    main(["pack", str(folders[1]), str(tmp_path / "packed")])

    def results(corpus):
        effect = pickle.loads(pickle.dumps(kind(corpus, p=1)))
        torch.manual_seed(0)
        return [through(effect, hiss(9000)) for _ in range(12)]

    expected = results(folders[1])
    for corpus in [
        tmp_path / "packed",
        SeqbinAudioDataset(folders[1], sample_rate=8000, mono=False, channels_first=False),
        sounds.subset([0]) + sounds.subset([2, 1]).subset([1, 0]),
        data.ConcatDataset([data.Subset(sounds, [-3]), data.Subset(sounds, [1, 2])]),
        sounds.subset(slice(None), transform=dict),  # The sample is decoded whole.
    ]:
        assert_same(results(corpus), expected)


def test_a_noises_own_code_runs(folders):
    class Humming(SeqbinAudioDataset):
        def __getitem__(self, index):
            return hum(super().__getitem__(index))

    def hum(sample):
        return {"audio": torch.ones(50), "sample_rate": RATE}

    humming, audio = SeqbinAudioDataset(folders[1], transform=hum), hiss(500)
    for noise in humming, Cached(humming), Humming(folders[1]):
        added = through(AddNoise(noise, p=1), audio) - audio
        assert added.min() > 0 and np.ptp(added) < 1e-6


def test_speech_may_be_its_own_noise(folders):
    speech = SeqbinAudioDataset(folders[0])
    clean = speech[0]["audio"].numpy()
    speech.transform = AddNoise(speech, snr=13, p=1)
    assert decibels(clean, speech[0]["audio"].numpy() - clean) == pytest.approx(13, abs=1e-3)


@pytest.mark.parametrize(("seeding", "workers"), [("batch", 0), ("batch", 2), ("worker", 2)])
def test_resuming_repeats_them(folders, seeding, workers):
    def make(workers):
        options = {"batch_size": 2, "collate_fn": PadCollate(), "seeding": seeding}
        return DataLoader(augmented(folders), num_workers=workers, **options)

    torch.manual_seed(0)
    loader = make(workers)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    rest = list(batches)
    resumed = make(workers if seeding == "worker" else 1)
    resumed.load_state_dict(state)
    assert_same(list(resumed), rest)
    assert not torch.equal(list(loader)[1]["features"], rest[0]["features"])


def test_torchs_loader_and_a_cache_give_the_same(folders):
    speech = augmented(folders)
    cached = Cached(speech.subset(slice(None), transform=None), transform=speech.transform)
    epochs = []
    for kind, dataset in (DataLoader, speech), (data.DataLoader, speech), (DataLoader, cached):
        torch.manual_seed(0)
        epochs.append(list(kind(dataset, batch_size=4, collate_fn=PadCollate())))
    assert_same(epochs[1], epochs[0])
    assert_same(epochs[2], epochs[0])
    with pytest.raises(Exception, match="transform="):
        Cached(speech)[0]


def test_threads_may_share_them(folders, tmp_path):
    clean = SeqbinAudioDataset(folders[0])
    room, noise = written(tmp_path / "r.wav", echo(900)), written(tmp_path / "n.wav", np.ones(9))
    speech = Cached(clean, transform=[Reverb(room, p=1), AddNoise(noise, snr=5, p=1)])
    options = {"batch_size": 8, "collate_fn": PadCollate()}
    expected = list(DataLoader(speech, **options))
    with pytest.warns(RuntimeWarning, match="random"):
        assert_same(list(DataLoader(speech, concurrency=4, **options)), expected)


@pytest.mark.slow
def test_profile_takes_them(folders):
    loader = DataLoader(augmented(folders), batch_size=4, collate_fn=PadCollate())
    printed = str(profile(loader, seconds=0.5))
    assert re.search("draws .* AddNoise", printed) and re.search("draws .* Reverb", printed)


@pytest.mark.parametrize("kind", [AddNoise, Reverb])
def test_mistakes_are_named(folders, kind):
    speech, _, rooms = folders
    effect = kind(rooms, p=0)
    with pytest.raises(ValueError, match=f"{kind.__name__} needs .* before LogMel"):
        SeqbinAudioDataset(speech, transform=[LogMel(), SpecAugment(), effect])
    for unmade in (kind, LogMel, SpecAugment):
        with pytest.raises(TypeError, match=rf"as in {unmade.__name__}\("):
            SeqbinAudioDataset(speech, transform=[unmade])
    with pytest.raises(ValueError, match="before LogMel"):
        Cached(SeqbinAudioDataset(speech, transform=LogMel()), transform=effect)[0]
    with pytest.raises(ValueError, match="before batching"):
        effect({"audio": torch.zeros(2, 100), "sample_rate": torch.tensor([RATE, RATE])})
    with pytest.raises(ValueError, match="floats"):
        effect({"audio": np.zeros(100, np.int16), "sample_rate": RATE})
    with pytest.raises(TypeError, match="dict"):
        effect(torch.zeros(100))
    with pytest.raises(ValueError, match="transform=None"):
        kind(SeqbinAudioDataset(rooms, transform=LogMel()))
    with pytest.raises(ValueError, match="no samples"):
        kind(SeqbinAudioDataset(rooms).subset([]))
    with pytest.raises(TypeError, match="to a file"):
        kind(echo(100))
    with pytest.raises(ValueError, match="probability"):
        kind(rooms, p=50)


def test_a_later_failure_is_blamed_on_the_speech(folders):
    def failing(sample):
        raise KeyError("speaker")

    speech = SeqbinAudioDataset(folders[0], transform=[AddNoise(folders[1], p=1), failing])
    with pytest.raises(KeyError) as caught:
        next(iter(DataLoader(speech, num_workers=1)))
    assert "speech/0.wav" in "".join(traceback.format_exception(caught.value))


def test_whisper_after_them_still_refuses_long_audio_at_opening(folders, tmp_path):
    steps = [AddNoise(folders[1]), LogMel.whisper(layout="model")]
    with pytest.raises(ValueError, match="max_duration=30"):
        SeqbinAudioDataset(written(tmp_path / "long.flac", np.zeros(31 * RATE)), transform=steps)


@pytest.mark.parametrize("snr", [(20, 10), (5, 10, 15), "10", None, float("nan"), (0, np.inf)])
def test_a_bad_ratio_is_refused(folders, snr):
    with pytest.raises(ValueError, match="snr must be"):
        AddNoise(folders[1], snr=snr)


def test_a_bad_sound_is_named(tmp_path):
    with pytest.raises(DataError, match=r"long\.flac.*may be a noise"):
        Reverb(written(tmp_path / "long.flac", np.zeros(30 * RATE)))
    with pytest.raises(ValueError, match="direct sound"):
        Reverb(SeqbinAudioDataset(tmp_path / "long.flac", crop=1))
    with pytest.raises(DataError, match=r"silent\.wav.*erase"):
        through(Reverb(written(tmp_path / "silent.wav", np.zeros(10)), p=1), hiss(100))
    for kind in AddNoise, Reverb:
        with pytest.raises(DataError, match=r"nan\.wav.*NaN"):
            through(kind(written(tmp_path / "nan.wav", np.full(10, np.nan)), p=1), hiss(100))
        effect = kind(path := written(tmp_path / "cut.wav", echo(1000)), p=1)
        path.write_bytes(path.read_bytes()[:2000])
        with pytest.raises(DataError, match=r"cut\.wav.*cut short"):
            through(effect, hiss(100))
