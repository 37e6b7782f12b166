"""Packed rows and left padding, on their own and in a real language model."""

import numpy as np
import pytest
import torch

from tests.speech.corpus import corpus
from torchdata_ext import (
    BucketBatchSampler,
    DataLoader,
    LogMel,
    PackCollate,
    PadCollate,
    SeqbinAudioDataset,
)


def language_model(kind="Llama", attention="sdpa", **options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=40,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=24,
        initializer_range=0.5,
        bos_token_id=None,
        eos_token_id=None,
        **options,
    )
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


def as_lists(batch):
    return {name: np.asarray(value).tolist() for name, value in batch.items()}


def test_fields_are_joined_and_the_first_gives_the_positions():
    samples = [
        {"speaker": k, "codes": np.full((n, 2), k, np.int16), "text": "ab"[k], "ids": [7] * (3 - n)}
        for k, n in enumerate([1, 3])
    ]
    batch = PackCollate(length={"codes": 5}, pad_value=-1)(samples)
    assert as_lists(batch) == {
        "speaker": [0, 1],
        "codes": [[[0, 0], [1, 1], [1, 1], [1, 1], [-1, -1]]],
        "text": ["a", "b"],
        "ids": [[7, 7]],
        "position_ids": [[0, 0, 1, 2, 0]],
        "cu_seqlens": [0, 1, 4],
        "ids_lengths": [2, 0],
    }
    dtypes = [batch[name].dtype for name in ("codes", "ids", "position_ids", "cu_seqlens")]
    assert dtypes == [torch.int16, torch.int64, torch.int64, torch.int32]
    assert PackCollate(["ids", "codes"])(samples)["cu_seqlens"].tolist() == [0, 2, 2]


def test_a_language_model_s_batch():
    tokens = [torch.tensor([4, 5]), torch.tensor([6, 7, 8])]
    samples = [
        {"attention_mask": [1] * len(one), "labels": one, "input_ids": one, "text": "a"}
        for one in tokens
    ]
    assert as_lists(PackCollate(length=6, pad_value=9)(samples)) == {
        "labels": [[-100, 5, -100, 7, 8, -100]],
        "input_ids": [[4, 5, 6, 7, 8, 9]],
        "position_ids": [[0, 1, 0, 1, 2, 0]],
        "cu_seqlens": [0, 2, 5],
        "use_cache": False,
    }
    assert tokens[0].tolist() == [4, 5]
    batch = PackCollate()([{"inputs_embeds": torch.ones(2, 3), "labels": tokens[0]}] * 2)
    assert (batch["labels"].tolist(), batch["use_cache"]) == ([[-100, 5, -100, 5]], False)


@pytest.mark.parametrize("fields", [None, "codes", ["codes", "input_ids"]])
def test_a_language_model_s_positions_are_those_of_its_tokens(fields):
    batch = PackCollate(fields, length=6)([{"codes": [1, 2, 3], "input_ids": [1, 2]}] * 2)
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1, 0, 0]]


@pytest.mark.parametrize(
    ("options", "samples", "message"),
    [
        ({}, [np.ones(2)], "needs samples that are dicts"),
        ({}, [{"a": 1}], "no array to join"),
        ({"fields": "b"}, [{"a": [1]}], "given the field 'b', but samples have 'a'"),
        ({"fields": "a"}, [{"a": 1}], "has no axis"),
        ({"length": 0}, [], "length must be a positive integer"),
        ({"length": 3}, [{"a": [1, 2]}] * 2, "'a' is 4 long, over PackCollate's length=3"),
        ({}, [{"a": np.ones((2, n))} for n in (3, 4)], "time comes first"),
        ({"fields": "a"}, [{"a": [1], "b": [1] * n} for n in (3, 4)], "add it to fields"),
        ({}, [{"a": [1], "position_ids": [0]}], "already have a field 'position_ids'"),
        ({}, [{"input_ids": [1, 0], "attention_mask": [1, 0]}], "without padding"),
        ({}, [{"input_ids": [1, 0], "labels": [1]}], "one for each token"),
        ({"length": 4}, [{"input_ids": [1, 0], "shift_labels": [0]}] * 2, "one for each token"),
        ({}, [{"input_ids": np.ones((1, n))} for n in (3, 4)], "batch axis of 1"),
        ({"pad_value": -1}, [{"a": np.ones(2, np.uint8)}], "doesn't fit"),
        ({}, [{"audio": np.ones(2), "sample_rate": n} for n in (8, 16)], "mixes the sample rates"),
    ],
)
def test_refusals(options, samples, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        PackCollate(**options)(samples)


@pytest.mark.parametrize("transform", [None, LogMel(bins=8)])
@pytest.mark.parametrize("workers", [0, 1])
def test_speech_is_decoded_into_the_row_or_to_the_right_of_its_padding(
    tmp_path, transform, workers
):
    speech = SeqbinAudioDataset(corpus(tmp_path)[0], transform=transform)
    name = "audio" if transform is None else "features"
    rows = BucketBatchSampler(
        speech.durations, max_batch_length=3 * max(speech.durations), pack=True
    )
    rows.set_epoch(0)
    packed, padded = (
        list(DataLoader(speech, batch_sampler=rows, collate_fn=collate, num_workers=workers))
        for collate in (PackCollate(), PadCollate(side="left"))
    )
    for indices, row, batch in zip(rows, packed, padded, strict=True):
        pieces = row[name][0].split(row["cu_seqlens"].diff().tolist())
        for index, piece, line in zip(indices, pieces, batch[name], strict=True):
            torch.testing.assert_close(piece, speech[index][name])
            torch.testing.assert_close(line[-len(piece) :], piece)
            assert not line[: -len(piece)].any()


def test_left_padding_and_its_mask():
    samples = [{"a": np.arange(1, n + 1), "b": np.ones((2, n), int)} for n in (1, 3, 0)]
    options = {"mask": {"a": "mask"}, "axis": {"b": 1}, "pad_value": -1}
    batch = as_lists(PadCollate(side="left", multiple=2, **options)(samples))
    assert batch["a"] == [[-1, -1, -1, 1], [-1, 1, 2, 3], [-1] * 4]
    assert batch["mask"] == [[0, 0, 0, 1], [0, 1, 1, 1], [0] * 4]
    assert batch["b"][0] == [[-1, -1, -1, 1]] * 2 and batch["a_lengths"] == [1, 3, 0]
    batch = as_lists(PadCollate(side={"b": "left"}, **options)(samples))
    assert (batch["mask"][0], batch["b"][0][0]) == ([1, 0, 0], [-1, -1, 1])
    with pytest.raises(ValueError, match="side must be 'left' or 'right'"):
        PadCollate(side="front")
    whisper = LogMel.whisper(layout="model")({"audio": torch.ones(800), "sample_rate": 16_000})
    with pytest.raises(ValueError, match="padded on the right already"):
        PadCollate(side="left")([whisper])


@pytest.mark.parametrize("name", ["attention_mask", "labels"])
def test_tokens_are_not_padded_on_the_left_without_their_other_fields(name):
    samples = [dict.fromkeys(["input_ids", name], np.ones(n, int)) for n in (1, 2)]
    with pytest.raises(ValueError, match=f"doesn't name '{name}'"):
        PadCollate(side={"input_ids": "left"})(samples)
    for side, row in (("left", [0, 1]), ("right", [1, 0])):
        assert PadCollate(side={"input_ids": "left", name: side})(samples)[name][0].tolist() == row


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "attention"), [("Llama", "sdpa"), ("Llama", "eager"), ("GPT2", "sdpa")]
)
@pytest.mark.parametrize("length", [None, 64])
def test_a_packed_row_has_the_loss_and_gradients_of_its_samples_apart(kind, attention, length):
    model = language_model(kind, attention)
    tokens = [torch.randint(40, (n,)) for n in (5, 1, 9, 2, 7)]
    samples = [{"input_ids": one, "labels": one} for one in tokens]
    loss = model(**PackCollate(length=length)(samples)).loss
    apart = sum(
        model(one[None], labels=one[None]).loss * (len(one) - 1) for one in tokens if len(one) > 1
    )
    apart /= sum(len(one) - 1 for one in tokens)
    torch.testing.assert_close(loss, apart)
    found, expected = (torch.autograd.grad(one, list(model.parameters())) for one in (loss, apart))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


KEEP_APART = [
    "Mistral",
    "Mixtral",
    "Qwen2",
    "Qwen3",
    "Gemma",
    "Phi",
    "Olmo",
    "Falcon",
    "GPTNeoX",
    "OPT",
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KEEP_APART, "Bloom", "Mpt", "Mamba", "Roberta"])
def test_which_models_keep_packed_samples_apart_is_as_documented(kind):
    model = language_model(kind, None, num_key_value_heads=2)
    tokens = [torch.randint(2, 40, (n,)) for n in (5, 9)]
    packed = model(**PackCollate()([{"input_ids": one} for one in tokens])).logits[:, 5:]
    alone = model(tokens[1][None]).logits
    assert torch.allclose(packed, alone, atol=1e-3) == (kind in KEEP_APART)


@pytest.mark.slow
def test_prompts_padded_on_the_left_generate_what_they_do_apart():
    model, options = language_model(), {"max_new_tokens": 4, "pad_token_id": 0}
    samples = [{"input_ids": torch.randint(1, 40, (n,))} for n in (5, 1, 9)]
    collate = PadCollate(side="left", mask={"input_ids": "attention_mask"}, lengths=False)
    together = model.generate(**collate(samples), **options)[:, -4:]
    apart = [model.generate(one["input_ids"][None], **options)[0, -4:] for one in samples]
    assert torch.equal(together, torch.stack(apart))
