"""Each file of examples/ runs, as a user would run it, on a little generated data.

A new example gets a row in `EXAMPLES`.
"""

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
from tests.speech.corpus import write_manifest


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


EXAMPLES = [
    Example("ctc.py", spoken_tones, both_losses_fall, ranks=2, mark=pytest.mark.soak),
    Example("era5.py", recipes.era5_months, recipes.the_loss_falls),
    Example("aloha.py", recipes.aloha_episodes, recipes.the_loss_falls),
    Example("segmentation.py", recipes.bright_cubes, recipes.the_loss_falls),
]


@pytest.mark.parametrize(
    "example", [pytest.param(one, marks=one.mark, id=one.script) for one in EXAMPLES]
)
def test_an_example_runs(tmp_path, example):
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
