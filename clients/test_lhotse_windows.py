"""Our windows and their segments, against lhotse's `cut_into_windows`."""

import numpy as np
import pytest
import soundfile

from torchdata_ext import DataError, SeqbinAudioDataset
from torchdata_ext.cli.main import main

lhotse = pytest.importorskip("lhotse")

FIELDS = ["segments", "id", "speaker"]


def meeting(folder, channels=1):
    """Return a recording of low tones, on which resamplers agree, and speakers who overlap."""
    random, times = np.random.default_rng(0), np.arange(203_000)[:, None] / 16_000
    tones = np.sin(2 * np.pi * times * (300 + 77 * np.arange(channels))) * np.sin(3 * times)
    soundfile.write(folder / "meeting.wav", tones / 2, 16_000)
    said = []
    for k in range(30):
        start, seconds = round(random.uniform(0, 10), 3), round(random.uniform(0.1, 2.5), 3)
        said.append(
            lhotse.SupervisionSegment(
                f"s{k}", "meeting", start, seconds, k % channels, f"w{k}", speaker=f"p{k % 3}"
            )
        )
    return lhotse.Recording.from_file(folder / "meeting.wav"), said


def cut_of(recording, said, channel=0):
    own = [one for one in said if one.channel == channel]
    return lhotse.MonoCut("m", 0, recording.duration, channel, own, recording=recording)


def overlap(segment, seconds):
    """lhotse leaves out a supervision of which no more than 1% is in the window."""
    start, end = segment["start"], segment["end"]
    return (min(end, seconds) - max(start, 0)) / min(end - start, seconds)


def assert_same(dataset, cuts, window, stride=None, tolerance=0.0):
    windows = [one for cut in cuts for one in cut.cut_into_windows(window, stride)]
    assert np.allclose(dataset.durations, [one.duration for one in windows], atol=2e-4)
    for sample, theirs in zip(dataset, windows, strict=True):
        audio = theirs.load_audio()[0]
        assert abs(len(sample["audio"]) - len(audio)) <= (tolerance > 0)
        inner = slice(100, len(audio) - 100)
        assert np.abs(sample["audio"].numpy()[inner] - audio[inner]).max() <= tolerance
        said = sorted(theirs.supervisions, key=lambda one: one.start)
        ours = [one for one in sample["segments"] if overlap(one, theirs.duration) > 0.01]
        assert [(one["text"], one["speaker"]) for one in ours] == [
            (one.text, one.speaker) for one in said
        ]
        times = [(one["start"], one["end"]) for one in ours]
        assert np.allclose(times, [(one.start, one.end) for one in said], atol=3e-4)
        whole = [one.text for one in said if -1e-3 <= one.start < one.end <= theirs.duration + 1e-3]
        assert sample["text"] == " ".join(whole)
    return windows


@pytest.mark.parametrize(("window", "stride"), [(4, None), (3, 1), (2, 5), (30, None)])
def test_cuts_with_supervisions(tmp_path, window, stride):
    recording, said = meeting(tmp_path, 2)
    cuts = [cut_of(recording, said, 1), cut_of(recording, said).truncate(offset=2.5, duration=7)]
    dataset = SeqbinAudioDataset(cuts, window=window, stride=stride, fields=FIELDS)
    windows = assert_same(dataset, cuts, window, stride)
    assert list(dataset.column("id")) == [one.id for one in windows]


def test_recordings_with_supervisions_and_trimmed_cuts(tmp_path):
    recording, said = meeting(tmp_path, 2)
    lhotse.RecordingSet.from_recordings([recording]).to_file(tmp_path / "recordings.jsonl.gz")
    lhotse.SupervisionSet.from_segments(said).to_file(tmp_path / "supervisions.jsonl.gz")
    cuts = [cut_of(recording, said, channel) for channel in range(2)]
    sources = [tmp_path / "supervisions.jsonl.gz"]
    for overlapping in (False, True):
        sources.append([cut.trim_to_supervisions(keep_overlapping=overlapping) for cut in cuts])
    for source in sources:
        assert_same(SeqbinAudioDataset(source, window=4, stride=3, fields=FIELDS), cuts, 4, 3)


@pytest.mark.parametrize("speed", [0.9, 1.1])
def test_speeds(tmp_path, speed):
    cut = cut_of(*meeting(tmp_path))
    perturbed = cut.perturb_speed(speed)
    for dataset in (
        SeqbinAudioDataset([cut], window=4, speed=speed, fields=FIELDS),
        SeqbinAudioDataset([perturbed], window=4, fields=FIELDS),
        SeqbinAudioDataset(perturbed.trim_to_supervisions(), window=4, fields=FIELDS),
    ):
        assert_same(dataset, [perturbed], 4, tolerance=0.003)
        assert np.allclose(dataset.column("audio.speed"), speed)


def test_packed_cuts_and_shar(tmp_path):
    cut = cut_of(*meeting(tmp_path))
    cuts = lhotse.CutSet.from_cuts([cut, cut.perturb_speed(0.9)])
    cuts.to_file(tmp_path / "cuts.jsonl")
    assert main(["pack", f"{tmp_path}/cuts.jsonl", f"{tmp_path}/packed", "--workers", "1"]) == 0
    (tmp_path / "shar").mkdir()
    cuts.to_shar(tmp_path / "shar", {"recording": "wav"})
    for name in ("packed", "shar"):
        dataset = SeqbinAudioDataset(tmp_path / name, window=4, fields=FIELDS)
        assert_same(dataset, cuts, 4, tolerance=0.003)


def test_supervisions_that_overshoot_and_have_another_text(tmp_path):
    recording, _ = meeting(tmp_path)
    said = [
        lhotse.SupervisionSegment(text, "meeting", start, 2, 0, text, custom={"loud": text.upper()})
        for text, start in [("a", 1), ("b", 11)]
    ]
    lhotse.RecordingSet.from_recordings([recording]).to_file(tmp_path / "recordings.jsonl")
    lhotse.SupervisionSet.from_segments(said).to_file(source := tmp_path / "supervisions.jsonl")
    assert list(SeqbinAudioDataset(source, window=5).column("text")) == ["a", "", "b"]
    loud = SeqbinAudioDataset(source, window=5, columns={"text": "loud"})
    assert list(loud.column("text")) == ["A", "", "B"]


def test_a_supervision_of_another_channel(tmp_path):
    recording, said = meeting(tmp_path, 2)
    cut = lhotse.MonoCut("m", 0, recording.duration, 0, said, recording=recording)
    with pytest.raises(DataError, match="the cut 'm' has a supervision of another channel"):
        SeqbinAudioDataset([cut], window=4)
