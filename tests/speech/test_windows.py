"""Long recordings as windows, whose audio says which second of which channel it is."""

import pickle

import numpy as np
import pytest
import soundfile
import torch

from tests.speech.corpus import write_manifest
from torchdata_ext import (
    AddNoise,
    DataError,
    DataLoader,
    LogMel,
    PackCollate,
    PadCollate,
    Reverb,
    SeqbinAudioDataset,
)
from torchdata_ext.cli.main import main

RATE = 8000


def clock(path, seconds=10, channels=1):
    """Second t of channel c has the value (t + 20 c) / 100."""
    times = np.arange(round(seconds * RATE))[:, None] / RATE
    soundfile.write(path, (times + 20 * np.arange(channels)) / 100, RATE, "FLOAT")
    return str(path)


def line(path, start, end, text, **more):
    return {"audio_filepath": path, "offset": start, "duration": end - start, "text": text, **more}


def spans(sample):
    return [(one["start"], one["end"], one["text"], one["whole"]) for one in sample["segments"]]


@pytest.fixture
def talk(tmp_path):
    path = clock(tmp_path / "talk.wav")
    said = [(3, 5, "c", "bo"), (0.5, 2, "a", "al"), (1, 4, "b", "bo"), (9, 10.2, "d", "al")]
    return [line(path, *one[:3], speaker=one[3], show=7) for one in said]


def test_segments_are_gathered_and_timed(talk):
    names = ["segments", "id", "speaker", "show", "audio.start"]
    dataset = SeqbinAudioDataset(talk, window=4, fields=names)
    assert dataset.durations.tolist() == [4, 4, 2]
    assert [sample["text"] for sample in dataset] == ["a b", "", "d"]
    assert spans(dataset[0]) == [(0.5, 2, "a", True), (1, 4, "b", True), (3, 5, "c", False)]
    assert spans(dataset[1]) == [(-1, 1, "c", False)]
    assert spans(dataset[2]) == [(1, 2, "d", True)]
    assert [one["speaker"] for one in dataset[0]["segments"]] == ["al", "bo", "bo"]
    assert [dataset[1][name] for name in names[1:]] == ["talk-1", None, 7, 4]
    for name in {"text", *names} - {"speaker"}:
        assert list(dataset.column(name)) == [sample[name] for sample in dataset]
    whole = soundfile.read(talk[0]["audio_filepath"], dtype="float32")[0]
    assert np.array_equal(torch.cat([sample["audio"] for sample in dataset]), whole)
    assert "3 windows" in repr(dataset) and "4 s, every 4 s" in repr(dataset)
    assert pickle.loads(pickle.dumps(dataset))[2]["segments"] == dataset[2]["segments"]


@pytest.mark.parametrize("collate", [PadCollate(), PackCollate()])
@pytest.mark.parametrize("batch_size", [1, 2, 20])
def test_a_batch_has_each_samples_segments(talk, collate, batch_size):
    dataset = SeqbinAudioDataset(talk, window=0.5, fields=["segments"])
    batches = list(DataLoader(dataset, batch_size, collate_fn=collate))
    segments = [one for batch in batches for one in batch["segments"]]
    assert segments == [sample["segments"] for sample in dataset]
    audio = torch.cat([batch["audio"].ravel() for batch in batches])
    assert audio.equal(torch.cat([sample["audio"] for sample in dataset]))


@pytest.mark.parametrize("seed", range(12))
def test_every_whole_segment_is_where_its_audio_is(tmp_path, seed):
    random, said = np.random.default_rng(seed), {}
    paths = [clock(tmp_path / f"{name}.wav", 9.3, channels=2) for name in "ab"]
    for number in range(40):
        start = random.uniform(0.2, 8)
        end = start + random.uniform(0.1, 1)
        said[f"w{number}"] = paths[number % 2], start, end, number % 3 % 2
    lines = [line(*one[:3], word, channel=one[3]) for word, one in said.items()]
    options = {"window": random.uniform(1.5, 4), "stride": random.uniform(0.7, 4)}
    options["sample_rate"] = [None, 16_000][seed % 2]
    options["fields"] = ["segments", "text", "audio.file", "audio.start", "audio.speed"]
    changes = {"speed": (0.8, 1, 1.25), "crop": [None, 1.4, None][seed % 3]}
    if seed < 6:
        dataset = SeqbinAudioDataset(lines, **options, **changes)
        assert dataset.durations.max() <= options["window"]
    else:
        dataset = SeqbinAudioDataset(lines, **options).subset(slice(None, None, 2), **changes)
    heard = 0
    for sample, seconds in zip(dataset, dataset.durations, strict=True):
        audio, rate, speed = sample["audio"], sample["sample_rate"], sample["audio.speed"]
        assert abs(len(audio) / rate - seconds) < 1e-3
        channel, first = int(audio[len(audio) // 2] > 0.15), sample["audio.start"]
        inside = [
            word
            for word, (path, start, end, own) in sorted(said.items(), key=lambda pair: pair[1][1])
            if (path, own) == (sample["audio.file"], channel)
            and first - 1e-3 <= start < end <= first + seconds * speed + 1e-3
        ]
        assert sample["text"].split() == inside
        for one in sample["segments"]:
            if one["whole"]:
                _, start, end, own = said[one["text"]]
                middle = audio[round((one["start"] + one["end"]) / 2 * rate)]
                assert middle * 100 == pytest.approx((start + end) / 2 + 20 * own, abs=0.01)
                assert (one["end"] - one["start"]) * speed == pytest.approx(end - start, abs=2e-3)
                heard += 1
    assert heard


def test_other_sources_of_segments(tmp_path, talk):
    path, expected = talk[0]["audio_filepath"], ["a b", "", "d"]
    said = [(one["offset"], one["offset"] + one["duration"], one["text"]) for one in talk]
    (kaldi := tmp_path / "kaldi").mkdir()
    (kaldi / "wav.scp").write_text(f"talk {path}\n")
    (kaldi / "segments").write_text("".join(f"{t} talk {a} {b}\n" for a, b, t in said))
    (kaldi / "text").write_text("".join(f"{t} {t}\n" for _, _, t in said))
    counted = [
        {"wav": path, "start_sample": a * RATE, "end_sample": round(b * RATE), "text": t}
        for a, b, t in said
    ]
    items = [{"start": a, "end": b, "text": f" {t}"} for a, b, t in said]
    listed = write_manifest(tmp_path / "listed.jsonl", [{"audio": path, "segments": items}])
    assert main(["pack", str(listed), str(tmp_path / "packed"), "--workers", "1"]) == 0
    halves = [write_manifest(tmp_path / f"{k}.jsonl", talk[k::2]) for k in range(2)]
    for source in (kaldi, counted, halves, talk + talk):
        assert list(SeqbinAudioDataset(source, window=4).column("text")) == expected
    for source in (listed, tmp_path / "packed"):  # The last segment passes the end of the audio.
        assert list(SeqbinAudioDataset(source, window=4).column("text")) == ["a b", "", ""]
    assert "text" not in SeqbinAudioDataset(listed, window=4, columns={"text": None})[0]


def test_windows_of_several_speakers_are_not_split_by_speaker(tmp_path, talk):
    items = [{"start": k, "end": k + 1, "speaker": who} for k, who in enumerate(["al", "bo"])]
    listed = [{"audio": talk[0]["audio_filepath"], "segments": items, "speaker": None}]
    for source in (talk, listed):
        with pytest.raises(ValueError, match=r"talk\.wav.* differ in 'speaker'"):
            SeqbinAudioDataset(source, window=4, fields=["speaker"]).column("speaker")
    alone = SeqbinAudioDataset(talk[::2], window=4, fields=["speaker"])
    assert list(alone.column("speaker")) == ["bo"] * 3


def test_windows_have_no_audio_of_another_split(tmp_path, talk):
    lines = [one | {"split": "train"} for one in talk]
    other = line(clock(tmp_path / "other.wav"), 1, 2, "e", split="dev")
    write_manifest(tmp_path / "manifest.jsonl", [*lines, other])
    assert len(SeqbinAudioDataset(tmp_path, split="train", window=4)) == 3
    lines[2]["split"] = "dev"
    write_manifest(tmp_path / "manifest.jsonl", lines)
    for split in ("train", "dev"):
        with pytest.raises(DataError, match=r"talk\.wav' has lines of several splits"):
            SeqbinAudioDataset(tmp_path, split=split, window=4)
    assert len(SeqbinAudioDataset(tmp_path, split="train")) == 3
    assert len(SeqbinAudioDataset(tmp_path, split=["train", "dev"], window=4)) == 3


def test_a_packed_line_is_a_recording(tmp_path, talk):
    manifest = write_manifest(tmp_path / "talk.jsonl", talk)
    assert main(["pack", str(manifest), str(tmp_path / "packed"), "--workers", "1"]) == 0
    assert list(SeqbinAudioDataset(tmp_path / "packed", window=4).column("text")) == list("cabd")
    with pytest.raises(DataError, match=r"utterance 3 lasts 3.00 s, and its text has no times"):
        SeqbinAudioDataset(tmp_path / "packed", window=2)


def test_packing_hides_no_doubt_about_a_lists_times(tmp_path):
    segments = [{"start": 2, "end": 3, "text": "a"}]
    lines = [line(clock(tmp_path / "talk.wav"), 1, 9, "a", segments=segments)]
    manifest = write_manifest(tmp_path / "talk.jsonl", lines)
    assert main(["pack", str(manifest), str(tmp_path / "packed"), "--workers", "1"]) == 0
    for source in (manifest, tmp_path / "packed"):
        with pytest.raises(DataError, match="starts at 1 s, so its 'segments' may be timed"):
            SeqbinAudioDataset(source, window=4)


def test_whole_files_and_their_pairs(tmp_path):
    path, other = clock(tmp_path / "a.wav", 6.1), clock(tmp_path / "b.wav", 6.1, 2)
    pair = [{"audio": path, "clean": other, "duration": 6}]
    for window, stride, durations in [(3, 3, [3, 3, 0.1]), (1, 3, [1, 1, 0.1]), (7, 1, [6.1])]:
        dataset = SeqbinAudioDataset(pair, window=window, stride=stride, audio_fields=["clean"])
        assert dataset.durations == pytest.approx(durations)
        for sample in dataset:
            assert torch.allclose(sample["clean"], sample["audio"] + 0.1)
    whisper = LogMel.whisper(layout="model")
    long = clock(tmp_path / "long.wav", 61)
    dataset = SeqbinAudioDataset(long, window=30, speed=0.9, sample_rate=16_000, transform=whisper)
    assert dataset[0]["input_features"].shape == (80, 3000)
    with pytest.raises(ValueError, match="Whisper's input holds 30 s"):
        SeqbinAudioDataset(long, window=30, transform=whisper).subset([0], speed=0.9)


def test_a_pair_of_which_one_is_cut_already(tmp_path):
    clip, source = clock(tmp_path / "clip.wav", 1), clock(tmp_path / "source.wav")
    times, options = {"start_ms": 5000, "end_ms": 6000}, {"window": 1, "audio_fields": ["clean"]}
    for audio, clean in [(clip, source), (source, clip)]:
        with pytest.raises(DataError, match="another moment of each"):
            SeqbinAudioDataset([{"audio": audio, "clean": clean} | times], **options)
    for both in (clip, source):
        sample = SeqbinAudioDataset([{"audio": both, "clean": both} | times], **options)[-1]
        assert sample["clean"].equal(sample["audio"])


def test_lines_without_text(talk):
    talk[0]["text"] = None
    with pytest.raises(DataError, match="missing_text="):
        SeqbinAudioDataset(talk, window=4)
    assert list(SeqbinAudioDataset(talk, window=4, missing_text="drop").column("text")) == ["d"]
    with pytest.raises(ValueError, match="Every window"):
        SeqbinAudioDataset(talk, window=10, missing_text="drop")
    assert len(SeqbinAudioDataset(talk, window=4, missing_text="empty", min_duration=3)) == 2


def test_noise_comes_from_its_window(tmp_path):
    audio = np.concatenate([np.full(RATE, 0.1), np.full(RATE, -0.1)])
    soundfile.write(tmp_path / "noise.wav", audio, RATE)
    windows = SeqbinAudioDataset(tmp_path / "noise.wav", window=1)
    for number, sign in enumerate([1, -1]):
        noisy = AddNoise(windows.subset([number]), p=1)
        for _ in range(5):
            sample = noisy({"audio": torch.ones(400), "sample_rate": RATE})
            assert ((sample["audio"] - 1).sign() == sign).all()


def test_a_window_is_no_room(tmp_path):
    with pytest.raises(ValueError, match="lack the direct sound"):
        Reverb(SeqbinAudioDataset(clock(tmp_path / "room.wav", 2), window=1))


def test_a_damaged_or_changed_recording(tmp_path, talk):
    manifest = write_manifest(tmp_path / "talk.jsonl", talk)
    assert len(SeqbinAudioDataset(manifest, window=4)) == 3
    clock(tmp_path / "talk.wav", 13)
    assert SeqbinAudioDataset(manifest, window=4).durations.tolist() == [4, 4, 4, 1]
    clock(tmp_path / "talk.wav", 6)
    with pytest.raises(DataError, match=r"utterance 4: its segment is from 9 to 10.2 s"):
        SeqbinAudioDataset(manifest, window=4)
    (tmp_path / "talk.wav").write_bytes(b"junk" * 20)
    with pytest.warns(UserWarning, match="will fail when read"):
        dataset = SeqbinAudioDataset(manifest, window=4)
    with pytest.raises(DataError, match=r"talk\.wav"):
        dataset[0]


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ({}, {"window": 0}, "window must be a positive"),
        ({}, {"window": None, "stride": 1}, "Pass window= too"),
        ({}, {"stride": 1e-9}, "at most 50,000,000"),
        ({}, {"fields": ["supervisions"]}, "ask for 'segments'"),
        ({}, {"window": None, "fields": ["segments"]}, "With window="),
        ({}, {"crop": 3, "short": "repeat", "fields": ["segments"]}, "Take short='pad'"),
        ({"text": "a"}, {}, "its text has no times"),
        ({"segments": [{"start": 2, "end": 1}]}, {}, "a later 'end'"),
        ({"segments": [{"start": 0, "end": 900}]}, {}, "until 900, in audio of 10 s"),
        ({"segments": [{"start": 2, "end": 3}], "offset": 1}, {}, "may be timed from there"),
        ({"segments": [{"start": 2, "end": 3}], "text": "a"}, {}, "have no 'text'"),
        ({"x": [1]}, {"array_fields": ["x"]}, r"fields=\['audio.start'\]"),
        ({"x": [1], "offset": 1}, {"array_fields": ["x"], "fields": ["audio.start"]}, "own 'x'"),
    ],
)
def test_refusals(tmp_path, more, options, message):
    with pytest.raises((DataError, ValueError), match=message):
        SeqbinAudioDataset([{"audio": clock(tmp_path / "a.wav")} | more], **{"window": 4} | options)
