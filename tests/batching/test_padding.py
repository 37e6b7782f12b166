import numpy as np
import pytest
import torch
from torch import tensor

from tests.helpers import assert_same
from tests.loader.datasets import Pair
from torchdata_ext import PadCollate

SHORT, LONG = tensor([1.0]), tensor([2.0, 3.0])
PADDED = tensor([[1.0, 0.0], [2.0, 3.0]]), tensor([1, 2])


def test_structures():
    collate = PadCollate()
    assert_same(collate([SHORT, LONG]), PADDED)
    assert_same(collate([(SHORT, 5), (LONG, 6)]), [PADDED, tensor([5, 6])])
    assert_same(
        collate([Pair(SHORT.numpy(), 5), Pair(LONG.numpy(), 6)]), Pair(PADDED, tensor([5, 6]))
    )
    batch = collate([{"in": {"x": x}, "text": "a", "n": tensor(1)} for x in (SHORT, LONG)])
    assert_same(
        batch,
        {"in": {"x": PADDED[0], "x_lengths": PADDED[1]}, "text": ["a", "a"], "n": tensor([1, 1])},
    )


def test_equal_lengths_give_the_same_structure():
    assert_same(PadCollate()([LONG, LONG]), (torch.stack([LONG, LONG]), tensor([2, 2])))


def test_fields_and_their_own_values():
    samples = [{"x": SHORT, "tokens": [], "fixed": LONG}, {"x": LONG, "tokens": [7], "fixed": LONG}]
    batch = PadCollate(fields=["x", "tokens"], pad_value={"tokens": -100})(samples)
    assert sorted(batch) == ["fixed", "tokens", "tokens_lengths", "x", "x_lengths"]
    assert_same([batch["x"], batch["tokens"]], [PADDED[0], tensor([[-100], [7]])])
    assert_same(
        PadCollate(fields=[1])([(LONG, SHORT), (LONG, LONG)]), [torch.stack([LONG, LONG]), PADDED]
    )


def test_axes():
    wide = [torch.ones(2, 30), torch.ones(2, 50)]
    assert PadCollate(axis=-1)(wide)[0].sum((1, 2)).tolist() == [60, 100]
    for audio in (wide, [one.T for one in wide]):
        assert PadCollate()([{"audio": one} for one in audio])["audio_lengths"].tolist() == [30, 50]
    with pytest.raises(RuntimeError, match=r"\(2, 30\) and \(2, 50\).*axis="):
        PadCollate()(wide)


def test_dtypes_are_kept_or_promoted():
    assert_same(PadCollate()([SHORT.bfloat16(), LONG.bfloat16()])[0], PADDED[0].bfloat16())
    assert_same(
        PadCollate()([np.array([1], "u1"), np.array([2.5], ">f4")])[0], tensor([[1.0], [2.5]])
    )


@pytest.mark.parametrize(
    ("options", "samples", "message"),
    [
        ({"fields": ["adio"]}, [{"audio": LONG}], "'adio', but samples have 'audio'"),
        ({"pad_value": -1}, [np.zeros(2, "u1")], "doesn't fit"),
        ({}, [{"x": LONG, "x_lengths": 2}], "would overwrite"),
        (
            {},
            [{"audio": LONG, "sample_rate": rate} for rate in (8000, 16_000)],
            "mixes the sample rates",
        ),
    ],
)
def test_refusals(options, samples, message):
    with pytest.raises(ValueError, match=message):
        PadCollate(**options)(samples)


@pytest.mark.parametrize("frames", [(60, 70), (60, 100), (100, 3)])
def test_the_axis_that_varies_is_time_whichever_is_longer(frames):
    for shape in (lambda n: (n, 80), lambda n: (80, n)):
        assert PadCollate()([{"audio": torch.ones(shape(n))} for n in frames])[
            "audio_lengths"
        ].tolist() == list(frames)


def test_where_no_axis_varies_only_channels_tell():
    for shape in [(2, 50), (50, 1), (16, 9000), (1600, 4)]:
        assert (
            PadCollate()([{"audio": torch.ones(shape)}] * 2)["audio_lengths"].tolist()
            == [max(shape)] * 2
        )
    for shape in [(60, 80), (100, 80), (5, 768), (40, 4096)]:
        with pytest.raises(ValueError, match=r"axis=\{'audio': 0\}"):
            PadCollate()([{"audio": torch.ones(shape)}])
        assert (
            PadCollate(axis={"audio": 0})([{"audio": torch.ones(shape)}])["audio_lengths"]
            == shape[0]
        )


def test_channels_are_never_padded_and_a_last_batch_of_one_follows_the_others():
    with pytest.raises(RuntimeError, match="differ elsewhere"):
        PadCollate()([{"audio": torch.ones(channels, 16_000)} for channels in (1, 2)])
    collate = PadCollate()
    for frames in ([300, 200], [300], [60], [2]):
        assert (
            collate([{"audio": torch.ones(n, 80)} for n in frames])["audio_lengths"].tolist()
            == frames
        )
