"""Masks, and batches that are a model's arguments."""

import pytest
import torch
from torch import tensor

from tests.helpers import assert_same
from tests.loader.datasets import Numbers, Pair
from tests.speech.corpus import corpus
from torchdata_ext import BucketBatchSampler, DataLoader, PadCollate, SeqbinAudioDataset

SHORT, LONG = tensor([1.0]), tensor([2.0, 3.0])
PADDED, MASK = tensor([[1.0, 0.0], [2.0, 3.0]]), tensor([[1, 0], [1, 1]], dtype=torch.int32)


def test_a_mask_comes_beside_the_lengths_or_in_their_place():
    samples = [{"x": x, "text": "a"} for x in (SHORT, LONG)]
    rest = {"x": PADDED, "text": ["a", "a"]}
    assert_same(
        PadCollate(mask={"x": "m"})(samples), rest | {"x_lengths": tensor([1, 2]), "m": MASK}
    )
    assert_same(PadCollate(mask={"x": "m"}, lengths=False)(samples), rest | {"m": MASK})
    assert_same(
        PadCollate(mask={"x": "m"}, lengths=False)([(one,) for one in samples]),
        [rest | {"m": MASK}],
    )


def test_without_lengths_a_padded_field_is_no_pair():
    collate = PadCollate(lengths=False)
    assert_same(collate([SHORT, LONG]), PADDED)
    assert_same(collate([Pair(SHORT, 5), Pair(LONG, 6)]), Pair(PADDED, tensor([5, 6])))
    assert_same(
        collate([{"x": x, "x_lengths": 7} for x in (SHORT, LONG)]),
        {"x": PADDED, "x_lengths": tensor([7, 7])},
    )
    fixed = PadCollate(
        lengths=False, buckets=BucketBatchSampler([1, 2], batch_size=2, num_buckets=1)
    )
    assert_same(fixed([SHORT, LONG]), (PADDED, 0))


def test_a_mask_follows_the_padded_axis_and_not_the_values():
    samples = [{"audio": torch.zeros(2, n), "mel": torch.zeros(n // 3, 80)} for n in (3, 6)]
    batch = PadCollate(mask={"audio": "a", "mel": "m"}, multiple={"audio": 4})(samples)
    assert batch["a"].tolist() == [[1] * 3 + [0] * 5, [1] * 6 + [0] * 2]
    assert_same(batch["m"], MASK)


@pytest.mark.parametrize(
    ("mask", "samples", "message"),
    [
        ("attention_mask", [], "must map fields to names"),
        ({"x": "m", "y": "m"}, [], "a name of its own"),
        ({"adio": "m"}, [{"audio": LONG}], "'adio', but samples have 'audio'"),
        ({"n": "m"}, [{"x": LONG, "n": 1}], "'n', which is not a padded field"),
        ({0: "m"}, [(LONG, 1)], "0, which is not a padded field of a dict"),
        ({"x": "m"}, [{"x": LONG, "m": LONG}], "'m', which the mask would overwrite"),
        (
            {"x": "y_lengths"},
            [{"x": LONG, "y": LONG}],
            "'y_lengths', which padding would overwrite",
        ),
    ],
)
def test_refusals(mask, samples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PadCollate(mask=mask)(samples)


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    ("loader", "workers"), [(DataLoader, 0), (DataLoader, 2), (torch.utils.data.DataLoader, 1)]
)
def test_masks_of_speech_that_is_decoded_into_reused_memory(tmp_path, loader, workers, fixed):
    manifest, audio = corpus(tmp_path)
    dataset = SeqbinAudioDataset(manifest)
    buckets = BucketBatchSampler(dataset.durations, batch_size=3, num_buckets=3)
    shapes = {"buckets": buckets, "scale": 16_000} if fixed else {}
    collate = PadCollate(mask={"audio": "attention_mask"}, lengths=False, **shapes)
    batches = loader(dataset, batch_sampler=buckets, collate_fn=collate, num_workers=workers)
    seen = []
    for _ in range(2):
        for batch in batches:
            assert set(batch) == {"audio", "attention_mask", "sample_rate", "text"} | (
                {"bucket"} if fixed else set()
            )
            for row, mask, text in zip(
                batch["audio"], batch["attention_mask"], batch["text"], strict=True
            ):
                # A row that only fills the batch is all padding.
                own = audio[int(text)] if mask[0] else torch.zeros(0)
                assert_same(row, torch.nn.functional.pad(own, (0, len(row) - len(own))))
                assert_same(mask, (torch.arange(len(row)) < len(own)).int())
                seen += [int(text)] if text else []
    assert sorted(seen) == sorted([*range(20)] * 2)


def test_only_a_model_s_arguments_lose_the_dataset_s_other_fields():
    sample = {"input_values": LONG, "sample_rate": 16_000, "text": "a", "speaker": 3}
    buckets = BucketBatchSampler([2], batch_size=1)
    assert list(PadCollate(lengths=False, buckets=buckets)([sample])) == ["input_values", "speaker"]
    assert set(PadCollate(buckets=buckets)([sample])) == {*sample, "input_values_lengths", "bucket"}
    assert list(PadCollate(lengths=False)([{"input_ids": LONG, "text": LONG}])) == [
        "input_ids",
        "text",
    ]


def for_wav2vec2(sample):
    return {
        "input_values": sample.pop("audio"),
        "labels": tensor([1, 2, 3][: 1 + int(sample["text"]) % 3]),
        **sample,
    }


@pytest.mark.slow
@pytest.mark.parametrize("fixed", [False, True])
def test_wav2vec2_gives_a_batch_the_loss_of_its_samples_alone(tmp_path, fixed):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.Wav2Vec2Config(
        vocab_size=5, conv_dim=[8] * 7, feat_extract_norm="layer", **sizes
    )
    model = transformers.Wav2Vec2ForCTC(config).eval()
    dataset = SeqbinAudioDataset(corpus(tmp_path, 8)[0], transform=for_wav2vec2)
    # The batches are full, since this model's loss refuses a row of length 0.
    buckets = BucketBatchSampler(dataset.durations, batch_size=4, num_buckets=1)
    shapes = {"buckets": buckets, "scale": {"input_values": 16_000}} if fixed else {}
    collate = PadCollate(
        mask={"input_values": "attention_mask"}, lengths=False, pad_value={"labels": -100}, **shapes
    )
    loader = DataLoader(dataset, batch_sampler=buckets, collate_fn=collate, num_workers=1)
    with torch.no_grad():
        alone = sum(
            model(one["input_values"][None], labels=one["labels"][None]).loss for one in dataset
        )
        torch.testing.assert_close(
            sum(model(**batch).loss for batch in loader), alone, rtol=1e-4, atol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize("fixed", [False, True])
def test_a_batch_goes_straight_into_generate(fixed):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "encoder_layers": 1,
        "decoder_layers": 1,
        "d_model": 16,
        "conv_channels": 8,
        "input_feat_per_channel": 4,
    }
    model = transformers.Speech2TextForConditionalGeneration(
        transformers.Speech2TextConfig(vocab_size=9, **sizes)
    )
    lengths = [9, 30, 17, 22, 12]
    dataset = Numbers(
        5,
        lambda k: {"input_features": torch.ones(lengths[k], 4), "sample_rate": 16_000, "text": "a"},
    )
    buckets = BucketBatchSampler(lengths, batch_size=3, num_buckets=1)
    collate = PadCollate(
        mask={"input_features": "attention_mask"}, lengths=False, buckets=buckets if fixed else None
    )
    batches = DataLoader(dataset, batch_sampler=buckets, collate_fn=collate)
    rows = [len(model.eval().generate(**batch, max_length=4)) for batch in batches]
    assert sorted(rows) == ([3, 3] if fixed else [2, 3])
