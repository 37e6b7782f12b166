"""Each kernel against its twin."""

import random

import numpy as np
import pytest
import torch

from torchdata_ext import LogMel, LogSpectrogram
from torchdata_ext.kernels import chunks, gather, pcm


@pytest.mark.parametrize("seed", range(12))
def test_pcm_is_identical(both, calls, seed):
    rng = np.random.default_rng(seed)
    dtype, channels = list(pcm.FORMATS)[seed % 4], int(rng.choice([1, 2, 3, 7]))
    frames, skip = int(rng.integers(1, 3000)), int(rng.integers(16))
    size = frames * channels * int(dtype[2])
    stored = rng.integers(256, size=size + 1, dtype=np.uint8)[1:]
    if dtype == "<f4":
        stored[:] = (
            rng.choice([0.3, -1e-40, 7e30, np.inf, np.nan, -0.71], size // 4)
            .astype("<f4")
            .view(np.uint8)
        )
    for channel in (pcm.MEAN, channels - 1):

        def convert(channel=channel):
            out = np.empty(frames + skip, np.float32)[skip:]
            pcm.convert(stored.data, dtype, channels, channel, out, seed % 3 == 0)
            return out

        np.testing.assert_array_equal(*both(convert))
    assert calls == ["pcm"] * 2


@pytest.mark.parametrize("seed", range(12))
def test_chunks_are_identical(both, calls, seed):
    rng = np.random.default_rng(seed)
    dtype, shape = (
        np.dtype(rng.choice(["u1", ">i2", "f4", "c16"])),
        tuple(rng.integers(1, 20, seed % 3 + 1)),
    )
    stored = rng.integers(256, size=(dtype.itemsize, *shape), dtype=np.uint8)
    plain = np.moveaxis(stored, 0, -1).copy().view(dtype)[..., 0]
    for copy, source in ((chunks.place, plain), (chunks.unshuffle, stored)):

        def placed(copy=copy, source=source):
            whole = np.zeros([size + seed % 2 for size in shape], dtype)
            copy(source, target := whole[tuple(map(slice, shape))])
            assert target.tobytes() == plain.tobytes()
            return whole.tobytes()

        got, expected = both(placed)
        assert got == expected
    assert calls == ["place"] * 2


@pytest.mark.parametrize(("size", "count"), [(1, 5), (8, 700), (257, 33), (70_001, 64)])
def test_pieces_are_identical(both, calls, size, count):
    rng = np.random.default_rng(size)
    mapped = gather.Mapped(
        rng.integers(256, size=300_000, dtype=np.uint8), np.array([[0, 99_000], [100_001, 199_999]])
    )
    files, offsets = rng.integers(2, size=count), rng.integers(99_000 - size, size=count)

    def gathered():
        gather.pieces(mapped, files, offsets, out := np.empty((count, size), np.uint8))
        return out

    np.testing.assert_array_equal(*both(gathered))
    assert set(calls) == {"pieces"}


def speech_like(count, seed):
    """Noise that falls by 50 dB from low frequencies to high, and swells and fades."""
    noise = np.random.default_rng(seed).normal(size=count + 1)
    spectrum = np.fft.rfft(noise) / (1 + 300 * np.linspace(0, 1, len(noise) // 2 + 1))
    return (np.fft.irfft(spectrum, len(noise))[1:] * np.sin(np.arange(count) / 900) ** 2).astype(
        np.float32
    )


def in_float64(transform, audio, rate):
    """The twin's own steps, on the same window and filters."""
    analysis = transform._extractor(rate, None, None).analysis
    frames = torch.from_numpy(audio).double().unfold(0, analysis.taps, analysis.hop)
    if transform._level is not None:
        frames = frames * (10 ** (transform._level / 10) / np.mean(audio.astype(float) ** 2)) ** 0.5
    if analysis.emphasis:
        frames = frames - frames.mean(1, keepdim=True)
        frames = frames - analysis.emphasis * torch.cat([frames[:, :1], frames[:, :-1]], 1)
    powers = torch.fft.rfft(frames * analysis.window, analysis.size).abs() ** 2
    if not isinstance(analysis.filters, int):
        return (powers @ analysis.filters.double()).clamp(min=analysis.least).log()
    powers[:, :: (analysis.size + 1) // 2] *= 0.5
    return (powers[:, : analysis.bins] + analysis.least).log()


@pytest.mark.parametrize("rate", [8000, 11_025, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000])
@pytest.mark.parametrize(
    "transform", [LogMel(), LogSpectrogram(), LogMel.kaldi()], ids=["mel", "density", "kaldi"]
)
def test_features_are_as_close_to_float64_as_twice_the_twins_error(both, calls, transform, rate):
    audio = speech_like(2 * rate + 17, rate)
    exact = in_float64(transform, audio, rate)
    got, twin = both(lambda: transform({"audio": audio, "sample_rate": rate})["features"] - exact)
    assert calls == ["features"]
    # The single largest error is luck: it falls on whichever bin happens to be nearly empty.
    assert got.abs().mean() <= 2 * twin.abs().mean() and got.abs().quantile(
        0.999
    ) <= 2 * twin.abs().quantile(0.999)
    assert (got - twin).abs().quantile(0.999) < 1e-3


@pytest.mark.parametrize("seed", range(24))
def test_features_with_any_options_on_any_audio(both, calls, seed):
    rng = random.Random(seed)
    options = {"window": rng.choice([0.004, 0.025, 0.064]), "hop": rng.choice([0.001, 0.01, 0.07])}
    options["level"] = rng.choice([None, -20])
    transform = [
        LogMel(bins=rng.choice([1, 13, 128]), **options),
        LogSpectrogram(max_frequency=rng.choice([None, 1234]), **options),
        LogMel.kaldi(23),
        LogMel.whisper(layout=rng.choice(["time", "model"])),
    ][seed % 4]
    bins = transform._extractor(16_000, None, None).analysis.bins
    transform.mean, transform.std = rng.choice(
        [(None, None), (torch.rand(bins), torch.rand(bins) + 1)]
    )
    noise = np.random.default_rng(seed).uniform(-1, 1, 9001).astype(np.float32)
    spoilt = [
        np.where(np.arange(9001) == 4000, np.float32(value), noise)
        for value in (np.nan, np.inf, -np.inf)
    ]
    for audio in (noise, noise[1:][::2], noise[:0], noise[:30], noise[:401], noise * 0, *spoilt):
        got, twin = both(
            lambda audio=audio: next(
                iter(transform({"audio": audio, "sample_rate": 16_000}).values())
            )
        )
        # Which of NaN and infinity a spoilt frame holds depends on the order of the sums.
        assert torch.equal(got.isfinite(), twin.isfinite())
        torch.testing.assert_close(got[got.isfinite()], twin[twin.isfinite()], atol=5e-3, rtol=0)
    assert calls == ["features"] * 9


@pytest.mark.parametrize("options", [{"window": 0.5}, {"window": 262 / 16_000}, {"mean": 3.0}])
def test_what_the_kernel_declines_goes_to_the_twin(both, calls, options):
    sample = {"audio": speech_like(20_000, 0), "sample_rate": 16_000}
    assert torch.equal(*both(lambda: LogMel(**options)(sample)["features"])) and not calls
