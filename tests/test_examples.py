"""Each file of examples/ runs, as a user would run it, on a little generated data.

A new example gets a row in `EXAMPLES`.
"""

import json
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile

from tests import warm
from tests.hdf5 import recipes
from tests.helpers import ENVIRONMENT, ROOT
from tests.integrations.launching import OFFLINE, torchrun
from tests.speech.corpus import encode, noise, write_manifest


class Example(NamedTuple):
    script: str
    write: Callable[[Path], list[str]]
    """Writes the data into the folder where the script runs, and returns its arguments."""
    check: Callable[[str], None]
    """Asserts on what the script has printed."""
    ranks: int = 1
    """With more than one, torchrun starts it."""
    mark: pytest.MarkDecorator = pytest.mark.slow
    """`soak` if it takes over 15 s."""
    fixtures: tuple[str, ...] = ()
    """Those that fetch what the script needs, which itself runs offline."""


def spoken_tones(folder):
    """Write speech in which each letter is a tone, a noise and a room."""
    random, time = np.random.default_rng(0), np.arange(1200) / 16_000
    tones = {letter: np.sin(3000 * k * time) / 4 for k, letter in enumerate("abcd", 1)}
    lines = []
    for number in range(300):
        text = "".join(random.permutation(list(tones)))
        audio = np.concatenate([tones[letter] for letter in text])
        soundfile.write(folder / f"{number}.wav", audio, 16_000)
        lines.append({"audio_filepath": f"{number}.wav", "text": text})
    write_manifest(folder / "train.jsonl", lines)
    soundfile.write(folder / "noise.flac", random.uniform(-0.1, 0.1, 48_000), 48_000)
    soundfile.write(folder / "room.wav", random.uniform(-1, 1, 1200) * np.exp(-200 * time), 16_000)
    return ["train.jsonl", "noise.flac", "room.wav"]


def both_losses_fall(output):
    for rank in range(2):
        losses = list(map(float, re.findall(rf"rank {rank}, epoch \d: loss ([\d.]+)", output)))
        assert len(losses) == 5 and 0 < losses[-1] < 0.9 * losses[0], output


def saved_splits(folder):
    """Write what `DatasetDict.save_to_disk` does, without that library."""
    import pyarrow
    from transformers import WhisperTokenizer

    WhisperTokenizer.from_pretrained("openai/whisper-tiny")  # The fixture fetches only the model.
    audio = {"bytes": encode(noise(8000), 8000), "path": "a.wav"}
    table = pyarrow.table({"audio": [audio], "sentence": ["Hello there."]})
    for split in ("train", "test"):
        own = folder / "saved" / split
        own.mkdir(parents=True)
        with pyarrow.ipc.new_stream(str(own / "data.arrow"), table.schema) as writer:
            writer.write_table(table)
        (own / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data.arrow"}]}))
    (folder / "saved/dataset_dict.json").write_text(json.dumps({"splits": ["train", "test"]}))
    return ["saved"]


def whisper_is_scored(output):
    scores = re.findall(r"'eval_loss': '?([\d.]+)'?, 'eval_wer': '?[\d.]+", output)
    assert len(scores) == 3 and float(scores[-1]) < float(scores[0]), output


def counting_tokens(folder):
    """Write utterances in which each token follows from the one before, as files and as lists."""
    random, lines = np.random.default_rng(0), []
    for number in range(200):
        codes = (random.integers(16) + np.arange(random.integers(20, 120))) % 16
        np.save(folder / f"{number}.npy", codes.astype(np.uint16))
        lines.append({"codes": f"{number}.npy" if number % 2 else codes.tolist()})
    write_manifest(folder / "train.jsonl", lines)
    return ["train.jsonl"]


def rows_are_full_and_the_loss_falls(output):
    losses = list(map(float, re.findall(r"epoch \d: loss ([\d.]+)", output)))
    assert len(losses) == 3 and 0 < losses[-1] < 0.7 * losses[0], output
    assert float(re.search(r"([\d.]+)% full", output)[1]) > 90, output


def voices(folder):
    """Write speakers who each have a smooth spectrum, in clips whose levels differ far more."""
    random = np.random.default_rng(0)
    for speaker in range(16):
        (video := folder / f"wav/id{speaker:02}/video").mkdir(parents=True)
        gains = random.normal(0, 0.4, 6)
        for clip in range(8):
            spectrum = np.fft.rfft(random.normal(0, 0.002, 1000 * random.integers(16, 48)))
            shape = np.interp(np.linspace(0, 5, len(spectrum)), range(6), gains)
            audio = np.fft.irfft(spectrum * np.exp(shape + random.uniform(0, 3)))
            soundfile.write(video / f"{clip}.wav", audio, 16_000)
    return ["wav"]


def speakers_are_told_apart(output):
    losses = list(map(float, re.findall(r"loss ([\d.]+)", output)))
    rate = re.search(r"equal error rate ([\d.]+)% in 496 trials", output)
    assert len(losses) == 5 and losses[-1] < losses[0] and rate and float(rate[1]) < 20, output


EXAMPLES = [
    Example("ctc.py", spoken_tones, both_losses_fall, ranks=2, mark=pytest.mark.soak),
    Example(
        "finetune_whisper.py",
        saved_splits,
        whisper_is_scored,
        mark=pytest.mark.soak,
        fixtures=("whisper_tiny",),
    ),
    Example(
        "packed_tokens.py", counting_tokens, rows_are_full_and_the_loss_falls, mark=pytest.mark.soak
    ),
    Example("speakers.py", voices, speakers_are_told_apart),
    Example("era5.py", recipes.era5_months, recipes.the_loss_falls),
    Example("aloha.py", recipes.aloha_episodes, recipes.the_loss_falls),
    Example("segmentation.py", recipes.bright_cubes, recipes.the_loss_falls),
]


@pytest.mark.parametrize(
    "example", [pytest.param(one, marks=one.mark, id=one.script) for one in EXAMPLES]
)
def test_an_example_runs(tmp_path, request, example):
    for name in example.fixtures:
        request.getfixturevalue(name)
    arguments = [str(ROOT / "examples" / example.script), *example.write(tmp_path)]
    if example.ranks > 1:
        done = torchrun(tmp_path, example.ranks, *arguments)
    else:
        done = subprocess.run(
            [*warm.python(), *arguments],
            cwd=tmp_path,
            env=ENVIRONMENT | OFFLINE,
            capture_output=True,
            text=True,
            timeout=170,
        )
    assert done.returncode == 0, done.stderr
    example.check(done.stdout)


def test_every_example_has_a_row():
    scripts = sorted(path.name for path in (ROOT / "examples").glob("*.py"))
    assert scripts == sorted({one.script for one in EXAMPLES})
