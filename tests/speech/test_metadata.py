"""Channels, ids, columns and audio fields."""

import pickle
import warnings

import numpy as np
import pytest
import soxr
import torch

from tests.helpers import assert_same
from tests.speech.corpus import decode, encode, noise, write_manifest, write_seqbin
from torchdata_ext import DataError, DataLoader, LogMel, PadCollate, SeqbinAudioDataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def write(path, frames=4000, channels=1, seed=0, rate=8000, format="WAV"):
    path.write_bytes(data := encode(noise(frames, channels, seed), rate, format))
    return decode(data)


def batch_of(dataset):
    return next(iter(torch.utils.data.DataLoader(dataset, len(dataset), collate_fn=PadCollate())))


@pytest.mark.parametrize("format", ["WAV", "FLAC", "AIFF"])
@pytest.mark.parametrize("offset", [None, 0.125])
@pytest.mark.parametrize("options", [{}, {"mono": False}, {"mono": False, "channels_first": False}])
def test_a_channel_is_picked_on_every_path(tmp_path, format, offset, options):
    audio = write(tmp_path / "a", channels=3, format=format)[:, 1000 if offset else 0 :]
    lines = [
        {"wav": "a", "offset": offset, "channel": channel} for channel in ("A", "b", 2, "average")
    ]
    expected = torch.stack([*audio, audio.mean(0)])
    dataset = SeqbinAudioDataset(lines, root=tmp_path, **options)
    shaped = (
        expected.unsqueeze(1 if options.get("channels_first", True) else 2) if options else expected
    )
    torch.testing.assert_close(
        torch.stack([sample["audio"] for sample in dataset]), shaped, atol=1e-7, rtol=0
    )
    torch.testing.assert_close(batch_of(dataset)["audio"], shaped, atol=1e-7, rtol=0)
    if not options:
        dataset.transform = LogMel()
        features = [LogMel()({"audio": one, "sample_rate": 8000})["features"] for one in expected]
        torch.testing.assert_close(
            batch_of(dataset)["features"], torch.stack(features), atol=1e-3, rtol=0
        )


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_channel_that_the_audio_lacks(tmp_path):
    write(tmp_path / "two.wav", channels=2)
    mono = write(tmp_path / "one.wav")[0]
    for line in ({"wav": "two.wav", "channel": 2}, {"wav": "one.wav", "channel_selector": 1}):
        with pytest.raises(
            DataError, match=r"picks channel \d, counted from 0, and it has \d channel"
        ):
            SeqbinAudioDataset([{**line, "duration": 0.5}], root=tmp_path)[0]
    split = SeqbinAudioDataset([{"wav": "one.wav", "channel": "B"}] * 2, root=tmp_path)
    assert_same(split[1]["audio"], mono)
    assert len(SeqbinAudioDataset([{"wav": "two.wav", "channel": "BBC"}], root=tmp_path)) == 1
    with pytest.raises(DataError, match=r"item 0: channel_selector is \[0, 1\]"):
        SeqbinAudioDataset([{"wav": "two.wav", "channel_selector": [0, 1]}], root=tmp_path)


def test_every_source_has_ids(tmp_path):
    write(tmp_path / "a.b.wav")
    seqbin = write_seqbin(tmp_path / "x.seqbin", [b"\0\0"] * 2)
    lines = [{"wav": "a.b.wav", "ID": 7}, {"wav": "a.b.wav", "utt_id": "é"}, {"wav": "a.b.wav"}]
    dataset = SeqbinAudioDataset(
        [tmp_path / "a.b.wav", write_manifest(tmp_path / "m", lines), seqbin], fields="id"
    )
    ids = ["a.b", 7, "é", "a.b", "x.seqbin_1", "x.seqbin_2"]
    assert dataset.column("id")[:].tolist() == ids == [sample["id"] for sample in dataset]
    assert "id" not in SeqbinAudioDataset(seqbin)[0]


def test_columns_read_no_audio_and_follow_filters_subsets_and_sums(tmp_path):
    write(tmp_path / "a.wav")
    lines = [
        {"wav": "a.wav", "duration": k + 1, "text": f"t{k}", "n": k, "tags": [k, k]}
        for k in range(5)
    ]
    dataset = SeqbinAudioDataset(lines, root=tmp_path, fields=["n", "tags"], min_duration=2)
    (tmp_path / "a.wav").unlink()
    assert_same(np.asarray(dataset.column("n")), np.arange(1, 5))
    assert (dataset.column("text")[-1], dataset.column("tags")[1:3].tolist()) == (
        "t4",
        [[2, 2], [3, 3]],
    )
    both = pickle.loads(pickle.dumps(dataset.subset([3, 0]) + dataset))
    assert both.column("text")[:].tolist() == ["t4", "t1", "t1", "t2", "t3", "t4"]
    with pytest.raises(KeyError, match="no column 'duration', only 'text', 'id', 'n', 'tags'"):
        dataset.column("duration")


def test_a_field_that_one_corpus_lacks_is_none(tmp_path):
    write(tmp_path / "a.wav")
    first = write_manifest(tmp_path / "first", [{"wav": "a.wav"}])
    second = write_manifest(tmp_path / "second", [{"wav": "a.wav", "speaker": 3}])
    with pytest.warns(
        UserWarning, match="2 of 3 utterances have no 'speaker', and get None. Some are in .*first"
    ):
        dataset = SeqbinAudioDataset([first, second, tmp_path / "a.wav"], fields=["speaker"])
    assert (
        [sample["speaker"] for sample in dataset]
        == [None, 3, None]
        == dataset.column("speaker")[:].tolist()
    )
    assert batch_of(dataset)["speaker"] == [None, 3, None]
    with pytest.raises(DataError, match="has no 'speakr' among 'wav', 'speaker'"):
        SeqbinAudioDataset([first, second], fields=["speakr"])
    with pytest.raises(ValueError, match="needs a manifest"):
        SeqbinAudioDataset(tmp_path / "a.wav", fields=["speaker"])


@pytest.mark.parametrize("loader", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_field_that_one_part_of_a_sum_lacks_is_none(tmp_path, loader, order):
    audio = write(tmp_path / "a.wav")[0]
    plain = SeqbinAudioDataset(tmp_path / "a.wav")
    both = (
        SeqbinAudioDataset(
            [{"wav": "a.wav", "text": "hi", "speaker": 3}], root=tmp_path, fields="speaker"
        )
        + plain
    )
    with pytest.warns(UserWarning, match="have no 'speaker', 'text', and get None"):
        (batch,) = loader(both, batch_sampler=[order], collate_fn=PadCollate())
    assert [batch[name][order[0]] for name in ("text", "speaker")] == ["hi", 3]
    assert batch["text"][order[1]] is batch["speaker"][order[1]] is None
    assert_same(batch["audio"], torch.stack([audio, audio]))
    with pytest.warns(UserWarning, match="Part 1 of this sum has no 'speaker'"):
        assert both.subset(order).column("speaker")[:].tolist() == batch["speaker"]
    with pytest.raises(KeyError, match="no column 'speakr'"):
        both.column("speakr")
    with pytest.raises(KeyError, match="Only some samples have 'audio'"):
        list(
            loader(
                plain + plain.subset([0], transform=LogMel()),
                batch_sampler=[order],
                collate_fn=PadCollate(),
            )
        )


def test_audio_fields_are_cut_and_resampled_with_the_audio(tmp_path):
    noisy, clean = (
        write(tmp_path / "noisy.wav", channels=2),
        write(tmp_path / "clean.flac", seed=1, format="FLAC")[0],
    )
    pair = {"wav": "noisy.wav", "clean": "clean.flac", "channel": "B"}
    lines = [{**pair, "offset": 0.125, "duration": 0.25}, {**pair, "start": 5, "stop": 505}]
    dataset = SeqbinAudioDataset(lines, root=tmp_path, audio_fields=["clean"])
    assert_same(
        dataset[0], {"audio": noisy[1, 1000:3000], "sample_rate": 8000, "clean": clean[1000:3000]}
    )
    batch = batch_of(dataset)
    assert_same(batch["clean"][1, :500], clean[5:505])
    assert batch["clean_lengths"].tolist() == batch["audio_lengths"].tolist() == [2000, 500]
    halved = SeqbinAudioDataset(lines, root=tmp_path, audio_fields="clean", sample_rate=4000)[0]
    assert_same(halved["clean"].numpy(), soxr.resample(clean[1000:3000].numpy(), 8000, 4000))


def test_an_audio_field_at_another_rate_covers_the_same_time(tmp_path):
    write(tmp_path / "a.wav")
    wide = write(tmp_path / "wide.wav", 8000, rate=16_000)[0]
    lines = [{"wav": "a.wav", "wide": "wide.wav", "start": 100, "stop": 600}]
    sample = SeqbinAudioDataset(lines, root=tmp_path, audio_fields=["wide"])[0]
    assert_same(sample["wide"].numpy(), soxr.resample(wide[200:1200].numpy(), 16_000, 8000))


def test_a_bad_or_absent_audio_field(tmp_path):
    write(tmp_path / "a.wav")
    write(tmp_path / "short.wav", 10)
    lines = [
        {"wav": "a.wav", "offset": 0.25},
        {"wav": "a.wav", "offset": 0.25, "clean": "short.wav"},
    ]
    with pytest.warns(UserWarning, match="1 of 2 utterances have no 'clean'"):
        dataset = SeqbinAudioDataset(lines, root=tmp_path, audio_fields=["clean"])
    assert dataset[0]["clean"] is None and batch_of(dataset.subset([0]))["clean"] == [None]
    with pytest.raises(DataError, match=r"short\.wav, utterance 2: its segment"):
        dataset[1]
    with pytest.raises(FileNotFoundError, match=r"item 0: no such file.*gone\.wav"):
        SeqbinAudioDataset(
            [{"wav": "a.wav", "clean": "gone.wav"}], root=tmp_path, audio_fields=["clean"]
        )


def test_a_batch_longer_than_its_durations_warns_once(tmp_path):
    write(tmp_path / "a.wav", 24_000)
    batch_of(
        SeqbinAudioDataset(
            [{"wav": "a.wav", "duration": seconds} for seconds in (1, 2.9)], root=tmp_path
        )
    )
    dataset = SeqbinAudioDataset([{"wav": "a.wav", "duration": 1}] * 2, root=tmp_path)
    dataset[0]
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert batch_of(dataset)["audio"].shape == batch_of(dataset)["audio"].shape == (2, 24_000)
    (warning,) = said
    assert "lasts 3.00 s, but its duration is given as 1.00 s. Its batch takes 6.0 s" in str(
        warning.message
    )
