"""Crops of one length, subsets with their own speeds and crops, and where a sample came from."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from tests.speech.corpus import corpus, noise
from tests.speech.test_windows import RATE, clock, line
from torchdata_ext import (
    AddNoise,
    BucketBatchSampler,
    Cached,
    DataError,
    DataLoader,
    LogMel,
    Mix,
    PadCollate,
    SeqbinAudioDataset,
)

ORIGIN = ["audio.file", "audio.start", "audio.speed"]


@pytest.mark.parametrize("short", ["repeat", "pad"])
@pytest.mark.parametrize(
    "options", [{}, {"mono": False}, {"speed": 0.9, "sample_rate": 8000}, {"transform": LogMel()}]
)
def test_short_audio_gets_the_full_length(tmp_path, short, options):
    for name, frames in [("a.wav", 3000), ("b.wav", 15_999), ("c.flac", 700), ("d.wav", 0)]:
        soundfile.write(tmp_path / name, noise(frames, 2 if "mono" in options else 1), 16_000)
    dataset = SeqbinAudioDataset(tmp_path, crop=1.2, short=short, **options)
    assert dataset.durations.tolist() == [1.2] * 4
    (batch,) = DataLoader(dataset, 4, collate_fn=PadCollate())
    key = "features" if "transform" in options else "audio"
    assert torch.allclose(batch[key], torch.stack([one[key] for one in dataset]), atol=1e-3)
    plain = dataset.subset(slice(None), transform=None)
    for full, own in zip(plain, plain.subset(slice(None), crop=None), strict=True):
        frames, length = round(1.2 * full["sample_rate"]), own["audio"].shape[-1]
        expected = torch.nn.functional.pad(own["audio"], (0, frames - length))
        if short == "repeat" and length:
            expected = own["audio"][..., torch.arange(frames) % length]
        assert full["audio"].equal(expected)


def test_a_subset_is_perturbed_as_a_dataset_of_its_lines_is(tmp_path):
    manifest, _ = corpus(tmp_path)
    options = {"fields": ["id", *ORIGIN], "max_duration": 1.15}
    changes = {"speed": (0.8, 1, 1.1), "crop": 0.5, "short": "pad"}
    speech = SeqbinAudioDataset(manifest, **options)
    theirs = SeqbinAudioDataset(manifest, **options, **changes)
    is_train = np.arange(len(speech)) % 3 > 0
    ours, ids = speech.subset(is_train, **changes), speech.column("id")[is_train]
    theirs = theirs.subset(np.isin(theirs.column("id"), ids))
    assert len(speech) == len(is_train) and "text" in speech[0] and "text" not in ours[0]
    assert np.array_equal(ours.durations, theirs.durations) and len(ours) < 3 * len(ids)
    batches = []
    for dataset in (ours, theirs):
        torch.manual_seed(0)
        batches += DataLoader(dataset, len(ours), collate_fn=PadCollate())
    for name in ("audio", "audio.start", "audio.speed"):
        assert batches[0][name].equal(batches[1][name])
    assert batches[0]["id"] == batches[1]["id"] == list(ours.column("id"))


def test_subsets_of_subsets_and_sums(tmp_path):
    speech = SeqbinAudioDataset(corpus(tmp_path)[0], fields=["text"])
    inner = speech.subset([5, 4]) + speech.subset([9], transform=LogMel())
    nested = speech.subset([1, 2]) + inner.subset([2, 0]) + speech
    chosen = nested.subset([3, 0, -1, 2, 3]).subset([0, 1, 3, 4], speed=(1, 2))
    assert list(chosen.column("text")) == list("5195") * 2 == [one["text"] for one in chosen]
    assert list(chosen.column("audio.speed")) == [1] * 4 + [2] * 4
    assert np.allclose(chosen.durations[4:], speech.durations[[5, 1, 9, 5]] / 2)
    assert ["features" in one for one in chosen] == [False, False, True, False] * 2
    mix = Mix(chosen, weights=[1, 0, 0])  # The parts are still three.
    batches = BucketBatchSampler(chosen.durations, batch_size=1, mix=mix)
    assert {index for (index,) in batches} == {1, 5}
    cropped = chosen.subset([7, 1], crop=0.05, transform=None)
    assert [len(one["audio"]) for one in cropped] == [800, 800]
    assert list(cropped.column("audio.speed")) == [2, 1]
    assert len(nested.subset([], speed=(1, 2))) == 0
    assert Cached(chosen.subset([7]))[0]["audio"].equal(chosen[7]["audio"])


def test_batches_of_speakers_from_folders(tmp_path):
    for speaker in "abcde":
        (tmp_path / speaker).mkdir()
        for clip in range(3):
            clock(tmp_path / speaker / f"{clip}.wav", 0.1 + 0.2 * clip)
    speech = SeqbinAudioDataset(tmp_path, fields=["audio.file"])
    train = speech.subset(slice(3, None), speed=(0.9, 1), crop=0.4, short="repeat")
    mix = Mix([Path(file).parent.name for file in train.column("audio.file")], together=2)
    batches = BucketBatchSampler(train.durations, batch_size=6, mix=mix)
    for batch in DataLoader(train, batch_sampler=batches, collate_fn=PadCollate(), num_workers=1):
        names = [Path(file).parent.name for file in batch["audio.file"]]
        assert names[::2] == names[1::2] and len(set(names) - {"a"}) == 3
        assert batch["audio_lengths"].tolist() == [3200] * 6


def test_subsets_that_cannot_be_perturbed(tmp_path):
    manifest, _ = corpus(tmp_path)
    speech = SeqbinAudioDataset(manifest)

    class Labelled(SeqbinAudioDataset):
        def __getitem__(self, index):
            return super().__getitem__(index), index

    for dataset, options, message in [
        (SeqbinAudioDataset(manifest, speed=(0.9, 1)), {"speed": None}, "without speed=, split"),
        (speech.subset([0], speed=1.1), {"speed": 0.9}, "have their speeds already"),
        (speech, {"short": "pad"}, "Give them together"),
        (speech, {"crop": 1, "short": "wrap"}, "'repeat' or 'pad'"),
        (speech, {"crop": -1}, "positive number"),
        (speech + Cached(speech), {"crop": 1}, "Cached keeps what is decoded"),
        (Labelled(manifest), {"speed": 1.1}, "Labelled finds its samples"),
        (SeqbinAudioDataset([{"x": [1]}], array_fields=["x"]), {"crop": 1}, "has none"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            dataset.subset([0], **options)


def test_where_a_sample_came_from(tmp_path):
    path = clock(tmp_path / "a.wav")
    with tarfile.open(tmp_path / "b.tar", "w") as archive:
        archive.add(path, "anna/b.wav")
    counted = [{"audio": path, "start_sample": 4000, "end_sample": 20_000}]
    for source, file, start in [
        (path, path, 0),
        (tmp_path / "b.tar", f"{tmp_path}/b.tar#anna/b.wav", 0),
        ([line(path, 2.25, 6, "a")], path, 2.25),
        (counted, path, 0.5),
    ]:
        dataset = SeqbinAudioDataset(source, fields=ORIGIN, speed=(1, 1.25))
        assert [dataset[1][name] for name in ORIGIN] == [file, start, 1.25]
        assert [dataset.column(name)[1] for name in ORIGIN] == [file, start, 1.25]
        cropped = dataset.subset([0, 1] * 4, crop=1)
        assert len({sample["audio.start"] for sample in cropped}) > 4
        for sample in cropped:
            second = sample["audio.start"] + 0.5 * sample["audio.speed"]
            assert sample["audio"][RATE // 2] * 100 == pytest.approx(second, abs=1e-3)
        with pytest.raises(ValueError, match="drawn anew"):
            cropped.column("audio.start")
    entries = SeqbinAudioDataset(corpus(tmp_path)[0]).column("audio.file")
    assert entries[1] == f"{tmp_path}/a.seqbin_2"


def test_frame_labels_follow_a_crop(tmp_path):
    def follow(sample):
        seconds = sample["audio.start"] + torch.arange(100) / 100 * sample["audio.speed"]
        return sample | {"labels": sample["labels"][(seconds * 100).long()]}

    lines = [{"audio": clock(tmp_path / "a.wav"), "labels": list(range(1000))}]
    dataset = SeqbinAudioDataset(lines, array_fields=["labels"], fields=ORIGIN)
    for sample in dataset.subset([0] * 3, crop=1, speed=(0.9, 1.1), transform=follow):
        heard = sample["audio"][:: RATE // 100] * 10_000
        assert (heard - sample["labels"])[5:-5].abs().max() < 1.1
    with pytest.raises(ValueError, match=r"fields=\['audio.speed'\]"):
        SeqbinAudioDataset(lines, array_fields=["labels"]).subset([0], speed=1.1)


def test_a_corpus_without_audio():
    with pytest.raises(ValueError, match="noise has arrays and no audio"):
        AddNoise(SeqbinAudioDataset([{"x": [1]}], array_fields=["x"]))
    with pytest.raises(DataError, match="has none"):
        SeqbinAudioDataset([{"x": [1]}], array_fields=["x"], fields=["audio.file"])


@pytest.mark.parametrize(("seconds", "other"), [(1, 0.95), (0.95, 1), (2.95, 3), (3, 2.95)])
def test_a_pair_repeats_in_step(tmp_path, seconds, other):
    pair = {"audio": clock(tmp_path / "a.wav", seconds), "clean": clock(tmp_path / "b.wav", other)}
    pair["enrolment"] = clock(tmp_path / "c.wav", 0.5)
    sample = SeqbinAudioDataset([pair], audio_fields=list(pair)[1:], crop=3, short="repeat")[0]
    audio = sample["audio"]
    assert sample["clean"].equal(audio * (audio < (other - 0.5 / RATE) / 100))
    assert sample["enrolment"].equal(audio[: RATE // 2].repeat(6))


@pytest.mark.parametrize("name", ["supervisions", "segments"])
@pytest.mark.parametrize("change", [{"speed": 0.9}, {"crop": 1}])
def test_listed_times_are_refused_where_they_would_slip(tmp_path, name, change):
    lines = [{"audio": clock(tmp_path / "a.wav"), name: [{"start": 1, "end": 2}]}]
    with pytest.raises(ValueError, match=f"the times in '{name}'"):
        SeqbinAudioDataset(lines, fields=[name], **change)
    with pytest.raises(ValueError, match=f"the times in '{name}'"):
        SeqbinAudioDataset(lines, fields=[name]).subset([0], **change)
    assert SeqbinAudioDataset(lines, fields=[name, *ORIGIN], **change)[0][name] == lines[0][name]


def test_a_mask_from_an_unread_column(tmp_path):
    dataset = SeqbinAudioDataset(clock(tmp_path / "a.wav"))
    with pytest.raises(TypeError, match=r"column\('id'\)\[:\] == 'a'"):
        dataset.subset(dataset.column("id") == "a")
