"""What real encoders write loads whole: not refused, shortened, shifted or empty, and with its true
duration.
"""

import importlib.util
import random
import shutil

import numpy as np
import pytest
import soxr

from tests.speech import encoders
from tests.speech.corpus import write_manifest, write_seqbin
from tests.speech.encoders import FIXTURES, RECIPES, THROUGH_PYAV
from torchdata_ext import SeqbinAudioDataset

needs_av = pytest.mark.skipif(not importlib.util.find_spec("av"), reason="PyAV is not installed")


def kinds(names):
    marked = [
        pytest.param(name, marks=[needs_av] * (name in THROUGH_PYAV)) for name in sorted(names)
    ]
    return pytest.mark.parametrize("name", marked)


# Of the fixtures that hold a part of the signal: the first sample and the number of samples, as
# ffmpeg decodes them.
PARTS = {
    "first_segment.flac": (0, 960),
    "segment.flac": (960, 640),
    "encoded_segment.flac": (960, 640),
    # Its frames borrow bytes from those of the part before, so they are silent.
    "segment.mp3": (None, 2927),
    "segment.ogg": (1792, 1280),
    "first_segment.opus": (0, 7368),
    "segment.opus": (7680, 6408),
    "segment_from_zero.opus": (7680, 6408),
    "aac_trimmed.m4a": (3200, 3968),
    "ffmpeg.wma": (512, 6144),
}
# FFmpeg 9 drops the encoder's padding at the end, and earlier ones keep it.
UNPADDED = {"aac_trimmed.m4a": 3200}


def load(folder, lines):
    return SeqbinAudioDataset(
        write_manifest(folder / "lines.jsonl", lines), mono=False, channels_first=False
    )


def whole(folder, path):
    """Return a file's audio and rate, once its duration and its copy in a seqbin file have been
    found to agree.
    """
    write_seqbin(folder / "packed.seqbin", [b"\1\2", path.read_bytes(), b"\3\4"])
    dataset = load(folder, [{"path": str(path)}, {"path": "packed.seqbin_2"}])
    audio, rate = dataset[0]["audio"].numpy(), dataset[0]["sample_rate"]
    np.testing.assert_array_equal(dataset[1]["audio"], audio)
    assert np.rint(dataset.durations * rate).tolist() == [len(audio)] * 2
    return audio, rate


def assert_tone(audio, tone):
    """Lossy audio follows the tone, which it would not after a shift of a few samples."""
    # Encoders filter a fourth channel, as the bass.
    for got, expected in zip(audio.T[:3], tone.T, strict=False):
        assert np.corrcoef(got, expected)[0, 1] > 0.9


def assert_whole(audio, rate, recipe, form):
    tone = encoders.signal(*form)
    tone = tone if rate == form[0] else soxr.resample(tone, form[0], rate)
    assert audio.shape[1] == form[1]
    assert (
        0 <= len(audio) - recipe.copies * len(tone) <= recipe.copies * (recipe.late + recipe.padded)
    )
    if recipe.lossless:
        np.testing.assert_array_equal(
            audio[: recipe.copies * len(tone)], np.tile(tone, (recipe.copies, 1))
        )
    else:
        first = audio[recipe.late :][: len(tone)]
        assert_tone(first, tone[: len(first)])
    if recipe.copies > 1 and not recipe.padded:
        assert_tone(audio[-len(tone) :], tone)


def assert_segments(folder, path, audio, rate, lossless):
    """Any segment equals that slice of the whole."""
    rng, size = random.Random(0), len(audio)
    bounds = [
        (0, 1),
        (size - 1, size),
        (0, size),
        *(sorted(rng.sample(range(size), 2)) for _ in range(5)),
    ]
    dataset = load(
        folder, [{"path": str(path), "offset": a / rate, "end_time": b / rate} for a, b in bounds]
    )
    for row, (first, stop) in enumerate(bounds):
        # Opus and AAC have state that outlasts any run-up, such as the seed of their noise.
        tolerance = (
            0 if lossless else 1e-5 if path.suffix in (".mp3", ".mp2", ".ogg", ".wav") else 0.02
        )
        np.testing.assert_allclose(dataset[row]["audio"], audio[first:stop], atol=tolerance, rtol=0)


@kinds(RECIPES)
def test_fixture(tmp_path, name):
    recipe, path = RECIPES[name], FIXTURES / name
    audio, rate = whole(tmp_path, path)
    if recipe.copies:
        assert_whole(audio, rate, recipe, recipe.tiny)
    else:
        first, frames = PARTS[name]
        assert len(audio) in (frames, UNPADDED.get(name))
        if first is not None:
            tone = encoders.signal(*recipe.tiny)[first : first + frames]
            assert_tone(audio[: len(tone)], tone)
    assert_segments(tmp_path, path, audio, rate, recipe.lossless)


@needs_av
def test_every_fixture_can_be_named_as_a_source():
    assert SeqbinAudioDataset([FIXTURES / name for name in RECIPES]).durations.nonzero()[
        0
    ].size == len(RECIPES)


def check_encoder(folder, name, form):
    recipe, path = RECIPES[name], folder / name
    path.write_bytes(encoders.make(name, *form))
    audio, rate = whole(folder, path)
    if recipe.copies:
        assert_whole(audio, rate, recipe, form)
    else:
        expected = encoders.by_ffmpeg(path, rate)
        assert abs(len(audio) - len(expected)) <= 1024 * (not recipe.lossless)
        assert_tone(audio[: len(expected)], expected[: len(audio)])
    assert_segments(folder, path, audio, rate, recipe.lossless)


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(shutil.which, encoders.PROGRAMS)), reason="an encoder is not installed"
)
@kinds(RECIPES)
def test_the_installed_encoders_on_longer_audio(tmp_path, name):
    rng, recipe = random.Random(name), RECIPES[name]
    check_encoder(tmp_path, name, (rng.choice(recipe.rates), rng.choice(recipe.channels), 5.3))
