"""Crops, speeds, and lists of transforms on the direct path."""

import os
import random
import re
import signal

import numpy as np
import pytest
import soundfile
import soxr
import torch

from tests import internals
from tests.helpers import SHARED, assert_same, bytes_read, needs_shared, run_python, seed_everything
from tests.speech.corpus import corpus, decode, encode, noise, write_seqbin
from torchdata_ext import (
    BucketBatchSampler,
    DataError,
    DataLoader,
    LogMel,
    LogSpectrogram,
    Mix,
    PadCollate,
    SeqbinAudioDataset,
    SpecAugment,
)

SPEEDS = (0.9, 1, 1.1)


def ramp(folder, name, frames, rate=16_000):
    """Each sample tells its own time."""
    soundfile.write(folder / name, np.arange(frames) / rate / 8, rate, "PCM_24")
    return str(folder / name)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.aiff"])
@pytest.mark.parametrize("bounds", [{}, {"offset": 10 / 16_000, "duration": 25 / 16_000}])
def test_a_crop_is_any_stretch_of_its_segment_alike(tmp_path, name, bounds):
    path = ramp(tmp_path, name, 45)
    whole = SeqbinAudioDataset([{"audio": path, **bounds}])[0]["audio"]
    dataset = SeqbinAudioDataset([{"audio": path, **bounds}], crop=20 / 16_000)
    torch.manual_seed(0)
    starts = []
    for _ in range(30 * (len(whole) - 19)):
        piece = dataset[0]["audio"]
        starts.append(int((whole == piece[0]).nonzero()))
        assert len(piece) == 20 and torch.equal(piece, whole[starts[-1] :][:20])
    counts = np.bincount(starts)
    assert (
        len(counts) == len(whole) - 19
        and counts.min() > 12
        and dataset.durations.tolist() == [20 / 16_000]
    )


@pytest.mark.parametrize("format", ["MP3", "OGG"])
def test_a_crop_of_lossy_audio_is_a_stretch_of_the_whole(tmp_path, format):
    path = write_seqbin(tmp_path / "a.seqbin", [encode(noise(48_000), format=format)])
    whole, dataset = SeqbinAudioDataset(path)[0]["audio"], SeqbinAudioDataset(path, crop=0.25)
    for seed in range(5):
        torch.manual_seed(seed)
        start = int(torch.rand((), dtype=torch.float64).item() * (len(whole) - 3999))
        torch.manual_seed(seed)
        torch.testing.assert_close(dataset[0]["audio"], whole[start:][:4000], atol=1e-5, rtol=0)


def test_shorter_audio_comes_whole_and_filters_see_the_length_before_the_crop(tmp_path):
    manifest, audio = corpus(tmp_path)
    lengths = np.array([len(one) for one in audio])
    dataset = SeqbinAudioDataset(manifest, crop=0.5)
    assert (dataset.durations * 16_000).round().tolist() == np.minimum(lengths, 8000).tolist()
    assert [len(sample["audio"]) for sample in dataset] == np.minimum(lengths, 8000).tolist()
    assert torch.equal(dataset[0]["audio"], audio[0])
    assert (
        len(SeqbinAudioDataset(manifest, crop=0.5, min_duration=0.7)) == (lengths >= 11_200).sum()
    )


@pytest.mark.parametrize("format", ["wav", "flac"])
def test_a_crop_reads_only_its_piece(tmp_path, format):
    soundfile.write(path := tmp_path / f"a.{format}", noise(120 * 16_000), 16_000)
    dataset = SeqbinAudioDataset(path, crop=1, mmap=False)
    dataset[0]
    sample, size = bytes_read(lambda: dataset[0])
    assert len(sample["audio"]) == 16_000 and 30_000 < size < path.stat().st_size / 10


@pytest.mark.parametrize("speed", [1, 0.9])
def test_audio_fields_are_cropped_at_the_same_moment(tmp_path, speed):
    line = {
        "audio": ramp(tmp_path, "a.wav", 48_000),
        "clean": ramp(tmp_path, "b.flac", 160_000, 48_000),
    }
    dataset = SeqbinAudioDataset(
        [{**line, "offset": 0.5}], audio_fields=["clean"], crop=0.25, speed=speed
    )
    samples = [dataset[0] for _ in range(8)]
    for sample in samples:
        assert len(sample["audio"]) == len(sample["clean"]) == 4000
        torch.testing.assert_close(
            sample["audio"][500:-500], sample["clean"][500:-500], atol=4e-6, rtol=0
        )
    assert len({sample["audio"][999].item() for sample in samples}) > 1


@pytest.mark.parametrize(("stored", "rate"), [(16_000, None), (44_100, 16_000), (8000, 22_050)])
@pytest.mark.parametrize("crop", [0.29, 0.123456])
def test_crops_at_any_speed_and_rate_have_one_length(tmp_path, stored, rate, crop):
    path = write_seqbin(tmp_path / "a.seqbin", [encode(noise(stored), stored)])
    dataset = SeqbinAudioDataset(path, crop=crop, speed=(0.87, 1, 1.13), sample_rate=rate)
    assert next(iter(DataLoader(dataset, 3)))["audio"].shape == (
        3,
        int(round(crop * (rate or stored), 5)),
    )


def test_speed_changes_pitch_and_length_together(tmp_path):
    soundfile.write(
        tmp_path / "a.wav", np.sin(2 * np.pi * 1000 * np.arange(44_100) / 44_100) / 2, 44_100
    )
    dataset = SeqbinAudioDataset(tmp_path / "a.wav", speed=SPEEDS, sample_rate=16_000)
    for sample, speed in zip(dataset, SPEEDS, strict=True):
        expected = np.sin(2 * np.pi * 1000 * speed * np.arange(int(16_000 / speed)) / 16_000) / 2
        np.testing.assert_allclose(sample["audio"][200:-200], expected[200:-200], atol=1e-3)


def test_each_utterance_comes_once_at_each_speed(tmp_path):
    manifest, audio = corpus(tmp_path, 5)
    dataset = SeqbinAudioDataset(manifest, speed=SPEEDS)
    assert (
        list(dataset.column("text")[:])
        == [sample["text"] for sample in dataset]
        == list("01234") * 3
    )
    assert_same([dataset[k]["audio"] for k in range(5, 10)], audio)
    assert re.search(r"speeds +0.9, 1, 1.1", str(dataset))
    short = SeqbinAudioDataset(manifest, speed=SPEEDS, max_duration=0.39)
    assert_same(list(short), list(dataset.subset(dataset.durations <= 0.39)))
    assert list(short.column("text")[:]) == [sample["text"] for sample in short]


def test_speed_keeps_durations_the_budget_and_fixed_shapes(tmp_path):
    dataset = SeqbinAudioDataset(corpus(tmp_path, 40)[0], speed=SPEEDS)
    missing = dataset.durations * 16_000 - [len(sample["audio"]) for sample in dataset]
    assert missing.min() > -1e-6 and missing.max() < 1
    batches = BucketBatchSampler(dataset.durations, max_batch_length=9, num_buckets=4)
    for batch in DataLoader(dataset, batch_sampler=batches, collate_fn=PadCollate()):
        assert batch["audio"].numel() <= 9 * 16_000
    fixed = DataLoader(
        dataset, batch_sampler=batches, collate_fn=PadCollate(buckets=batches, scale=16_000)
    )
    assert len({batch["audio"].shape for batch in fixed}) <= 4


@pytest.mark.parametrize("seed", range(12))
def test_resampling_alone_gives_what_soxr_gives(tmp_path, seed):
    rng = random.Random(seed)
    stored, rate = rng.sample([8000, 11_025, 16_000, 22_050, 44_100, 48_000], 2)
    entries = [encode(noise(frames), stored) for frames in (0, 1, *rng.sample(range(3000), 8))]
    dataset = SeqbinAudioDataset(write_seqbin(tmp_path / "a.seqbin", entries), sample_rate=rate)
    expected = [
        torch.from_numpy(soxr.resample(decode(entry)[0].numpy(), stored, rate)) for entry in entries
    ]
    assert_same([sample["audio"] for sample in dataset], expected)


def test_an_absurd_rate_is_refused_before_the_batch_is_allocated(tmp_path):
    dataset = SeqbinAudioDataset(
        write_seqbin(tmp_path / "a.seqbin", [encode(noise(99), 1)]), sample_rate=48_000
    )
    with pytest.raises(DataError, match="rate of 1 Hz"):
        list(DataLoader(dataset, collate_fn=PadCollate()))


@pytest.mark.parametrize(
    "options", [{"speed": ()}, {"speed": (90, 100)}, {"speed": "1"}, {"speed": float("nan")}]
)
def test_bad_speeds(tmp_path, options):
    with pytest.raises(ValueError, match="speed must be"):
        SeqbinAudioDataset(tmp_path, **options)


@pytest.mark.parametrize("crop", [0, -1, True, "2", float("inf"), float("nan")])
def test_bad_crops(tmp_path, crop):
    with pytest.raises(ValueError, match="crop must be"):
        SeqbinAudioDataset(tmp_path, crop=crop)


def louder(sample):
    return {**sample, "audio": sample["audio"] * torch.rand(())}


@pytest.mark.filterwarnings("ignore:Whisper's input holds")
@pytest.mark.parametrize("seed", range(36))
def test_the_direct_path_is_the_steps_one_by_one(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    entries = [
        encode(
            noise(rng.randrange(9000), 2, k),
            rng.choice([8000, 16_000]),
            rng.choice(["WAV", "FLAC", "AIFF"]),
        )
        for k in range(4)
    ]
    features = rng.choice(
        [LogMel.kaldi(), LogMel.whisper(layout="model"), LogMel.whisper(), LogSpectrogram()]
    )
    masks = SpecAugment(time_width=5)
    steps = [
        [],
        [],
        [features],
        [features, masks],
        [features, masks, masks],
        [louder, features, masks, dict],
    ][seed % 6]
    options = {
        "crop": rng.choice([None, 0.2]),
        "speed": rng.choice([None, SPEEDS]),
        "mono": seed % 6 > 0,
    }
    plain = SeqbinAudioDataset(
        write_seqbin(tmp_path / "a.seqbin", entries), sample_rate=16_000, **options
    )
    dataset, collate = plain.subset(slice(None), transform=steps), PadCollate()

    def by_hand(index):
        sample = plain[index]
        for step in steps:
            sample = step(sample)
        return sample

    indices = [rng.randrange(len(plain)) for _ in range(6)]
    torch.manual_seed(seed)
    expected, after = collate([by_hand(index) for index in indices]), torch.rand(())
    torch.manual_seed(seed)
    direct = internals.spy(monkeypatch, "decode_into_batch")
    (batch,) = DataLoader(
        dataset, batch_sampler=[indices], collate_fn=collate, generator=torch.Generator()
    )
    assert bool(direct) == (louder not in steps)
    assert_same((batch, torch.rand(())), (expected, after))


def test_a_subclass_of_spec_augment_is_called(tmp_path):
    class Marking(SpecAugment):
        def __call__(self, sample):
            return {**super().__call__(sample), "marked": 1}

    dataset = SeqbinAudioDataset(corpus(tmp_path, 2)[0], transform=[LogMel(), Marking()])
    assert next(iter(DataLoader(dataset, 2, collate_fn=PadCollate())))["marked"].tolist() == [1, 1]


def recipe(folder, steps=(), **options):
    parts = []
    for format, own in (("FLAC", {"speed": SPEEDS}), ("WAV", {"crop": 0.4, "fields": ["text"]})):
        (folder / format).mkdir(exist_ok=True)
        manifest = folder / format / "a.jsonl"
        manifest = manifest if manifest.exists() else corpus(folder / format, 10, format)[0]
        parts.append(
            SeqbinAudioDataset(manifest, transform=[*steps, LogMel.kaldi(), SpecAugment()], **own)
        )
    train = parts[0] + parts[1]
    batches = BucketBatchSampler(
        train.durations, max_batch_length=2, mix=Mix(train, weights=[1, 1])
    )
    seed_everything(0)
    return DataLoader(train, batch_sampler=batches, collate_fn=PadCollate(), **options)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "seeding": "batch"}]
)
def test_a_whole_recipe_resumes_exactly(tmp_path, options):
    expected, loader = list(recipe(tmp_path, **options)), recipe(tmp_path, **options)
    batches = iter(loader)
    first, state = [next(batches) for _ in range(3)], loader.state_dict()
    loader.close()
    resumed = recipe(tmp_path, **options)
    resumed.load_state_dict(state)
    assert_same(first + list(resumed), expected)


def test_a_whole_recipe_is_retried_exactly(tmp_path):
    def die_once(sample):
        if sample["text"] == "7" and (tmp_path / "armed").exists():
            (tmp_path / "armed").unlink(missing_ok=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return sample

    expected = list(recipe(tmp_path, num_workers=2))
    (tmp_path / "armed").touch()
    loader = recipe(tmp_path, [die_once], num_workers=2, on_error="retry")
    with pytest.warns(RuntimeWarning, match="SIGKILL"):
        assert_same(list(loader), expected)
    assert loader.failures


@needs_shared
@pytest.mark.soak
def test_whisper_hears_the_words(whisper_tiny):
    from transformers import WhisperForConditionalGeneration, WhisperTokenizer

    path = SHARED / "public/audio/speech/transcripts.jsonl"
    speech = SeqbinAudioDataset(path, sample_rate=16_000, transform=LogMel.whisper(layout="model"))
    batch = next(iter(DataLoader(speech.subset([2, 3]), 2, collate_fn=PadCollate(lengths=False))))
    tokens = WhisperForConditionalGeneration.from_pretrained(whisper_tiny).generate(
        **batch, language="en"
    )
    heard = WhisperTokenizer.from_pretrained(whisper_tiny).batch_decode(
        tokens, skip_special_tokens=True
    )
    assert (
        "system is established for the frequent formal review" in heard[0]
        and "small dog" in heard[1]
    )


def test_a_batch_may_have_more_loose_files_than_descriptors(tmp_path):
    for k in range(300):
        (tmp_path / f"{k}.wav").write_bytes(encode(np.full(9, k / 512)))
    script = """
        import resource
        from torchdata_ext import DataLoader, PadCollate, SeqbinAudioDataset
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        (batch,) = DataLoader(SeqbinAudioDataset("*.wav"), 300, collate_fn=PadCollate())
        assert (batch["audio"][:, 0] * 512).round().tolist() == list(range(300))
    """
    run_python(script, tmp_path)
