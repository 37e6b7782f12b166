"""Fixed shapes, and what a sampler says about itself."""

import warnings

import numpy as np
import pytest
import torch

from tests.helpers import SHARED, assert_same, needs_shared
from tests.loader.datasets import Numbers
from tests.speech.corpus import corpus
from torchdata_ext import BucketBatchSampler, DataLoader, PadCollate, SeqbinAudioDataset

LENGTHS = np.random.default_rng(0).integers(1, 60, 103)


def test_a_model_is_compiled_once_for_each_bucket():
    graphs = []
    step = torch.compile(
        lambda x, n, y: (x.sum(1) / n.clamp(min=1) * y).sum(),
        backend=lambda g, _: graphs.append(g) or g,
        dynamic=False,
    )
    dataset = Numbers(103, lambda k: {"x": torch.ones(LENGTHS[k]), "y": k})
    buckets = BucketBatchSampler(LENGTHS, max_batch_length=300, num_buckets=4)
    loader = DataLoader(
        dataset, batch_sampler=buckets, collate_fn=PadCollate(buckets=buckets), num_workers=2
    )
    with warnings.catch_warnings(action="error", category=UserWarning):
        for _ in range(2):
            batches = list(loader)
            assert sum(
                step(batch["x"], batch["x_lengths"], batch["y"]) for batch in batches
            ) == sum(range(103))
    assert len(graphs) == 4
    assert any(0 in batch["x_lengths"] for batch in batches)
    for batch in batches:
        assert batch["x"].shape == (
            buckets.batch_sizes[batch["bucket"]],
            buckets.boundaries[batch["bucket"]],
        )


def test_seconds_become_samples(tmp_path):
    manifest, audio = corpus(tmp_path)
    dataset = SeqbinAudioDataset(manifest)
    buckets = BucketBatchSampler(dataset.durations, batch_size=6, boundaries=[0.5, 1.1])
    collate = PadCollate(buckets=buckets, scale=16_000)
    with warnings.catch_warnings(action="error"):
        batches = list(DataLoader(dataset, batch_sampler=buckets, collate_fn=collate))
    assert {batch["audio"].shape for batch in batches} == {
        (6, 8000),
        (6, 17_600),
        (6, max(map(len, audio))),
    }
    for batch in batches:
        for row, length, text in zip(
            batch["audio"], batch["audio_lengths"], batch["text"], strict=True
        ):
            assert_same(
                row, torch.nn.functional.pad(audio[int(text or 0)][:length], (0, len(row) - length))
            )


def test_a_longer_sample_moves_its_batch_and_is_not_cut():
    buckets = BucketBatchSampler([2, 2, 2, 4, 8], max_batch_length=8, boundaries=[2, 4])
    for lengths, shape, key in (
        ([2, 2, 3], (4, 4), 10_001),
        ([2, 3], (2, 4), 1),
        ([9], (1, 10), 3),
    ):
        with pytest.warns(UserWarning, match="longer than its bucket"):
            padded, found, bucket = PadCollate(buckets=buckets)([torch.ones(n) for n in lengths])
        assert (padded.shape, bucket, padded.sum(), found.sum()) == (
            shape,
            key,
            sum(lengths),
            sum(lengths),
        )


def test_several_fields_and_filler_rows():
    buckets = BucketBatchSampler([1.0, 2.0], batch_size=2, boundaries=[1])
    collate = PadCollate(
        buckets=buckets, scale={0: 3, 1: 2}, pad_value={1: -1, 2: -100}, multiple={0: 4}
    )
    audio, tokens, label, name, bucket = collate([(torch.ones(3), torch.tensor([7]), 5, "a")])
    assert (audio[0].tolist(), audio[1].tolist()) == ([[1, 1, 1, 0], [0, 0, 0, 0]], [3, 0])
    assert (tokens[0].tolist(), label.tolist(), name, bucket) == (
        [[7, -1], [-1, -1]],
        [5, -100],
        ["a", ""],
        0,
    )


def test_filler_rows_carry_no_real_label():
    buckets = BucketBatchSampler([1, 1], batch_size=2)
    sample = {"x": torch.ones(1), "label": 5, "text": "a", "speaker": None, "sample_rate": 8000}
    batch = PadCollate(buckets=buckets)([sample])
    assert (batch["label"].tolist(), batch["text"], batch["speaker"]) == (
        [5, -100],
        ["a", ""],
        [None, None],
    )
    assert batch["sample_rate"].tolist() == [8000, 8000]
    for value in (0.5, True, np.uint8(3)):
        assert len(PadCollate(buckets=buckets)([sample | {"y": value}] * 2)["y"]) == 2
        assert PadCollate(buckets=buckets, pad_value={"y": 0})([sample | {"y": value}])[
            "y"
        ].tolist() == [value, 0]
        with pytest.raises(
            ValueError, match=r"field 'y' in them could pass for a real one.*pad_value=\{'y'"
        ):
            PadCollate(buckets=buckets)([sample | {"y": value}])


def test_padding_to_a_multiple():
    assert PadCollate(multiple=8)([torch.ones(9), torch.ones(2)])[0].shape == (2, 16)


@pytest.mark.parametrize("sortagrad", [False, True])
def test_largest_first(sortagrad):
    batches = list(
        BucketBatchSampler(LENGTHS, batch_size=8, largest_first=True, sortagrad=sortagrad)
    )
    sizes = [len(batch) * LENGTHS[batch].max() for batch in batches]
    assert sizes[0] == max(sizes) and sum(map(len, batches)) == 103


def test_it_reports_before_training_and_keeps_its_epoch():
    sampler = BucketBatchSampler(LENGTHS, max_batch_length=300, drop_last=True)
    padding, text = sampler.padding, repr(sampler)
    _, second = list(sampler), list(sampler)
    assert padding == pytest.approx(
        1 - sum(LENGTHS[b].sum() for b in second) / sum(len(b) * LENGTHS[b].max() for b in second)
    )
    assert f"in {len(sampler)} batches, {padding:.1%} padding" in text


@needs_shared
def test_librispeech_is_padded_little():
    durations = np.concatenate(
        [np.loadtxt(path) for path in (SHARED / "speech/durations").iterdir()]
    )
    assert BucketBatchSampler(np.tile(durations, 10), max_batch_length=200).padding <= 0.027


@pytest.mark.parametrize("options", [{"max_batch_length": 300}, {"batch_size": 8}])
@pytest.mark.parametrize("seed", range(5))
def test_samples_shorter_than_their_lengths_get_no_warning(options, seed):
    found = np.ceil(LENGTHS * np.random.default_rng(seed).uniform(0.1, 1, 103)).astype(int)
    for lengths, scale in (
        (LENGTHS, 1),
        (np.stack([LENGTHS, LENGTHS[::-1]], axis=1), {"x": (1, 0)}),
    ):
        buckets = BucketBatchSampler(lengths, num_buckets=6, seed=seed, **options)
        collate = PadCollate(buckets=buckets, scale=scale)
        with warnings.catch_warnings(action="error"):
            assert (
                sum(collate([{"x": torch.ones(found[k])} for k in b])["x"].sum() for b in buckets)
                == found.sum()
            )
