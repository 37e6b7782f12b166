import io
import logging
import os
import random
import types
import warnings
import zipfile

import numpy as np
import pytest
import soundfile
import torch
from torch.utils import data

from tests.speech.corpus import encode, noise
from torchdata_ext import DataLoader
from torchdata_ext.diagnostics.hazards import find_hazards


class Uses:
    def __init__(self, thing):
        self.thing, self.seed = thing, 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.seed + (self.thing is None)


class OnlyInInit:
    def __init__(self, thing):
        self.thing = thing

    def __getitem__(self, index):
        return index


class Reopens(Uses):
    def __getitem__(self, index):
        return self.thing, os.getpid()


class Reseeds(Uses):
    def __getitem__(self, index):
        self.thing.seed(index)


def hazards(dataset, worker_init_fn=None):
    return find_hazards({"dataset": dataset}, worker_init_fn, files=True, generators=True)


@pytest.fixture
def wav(tmp_path):
    (tmp_path / "a.wav").write_bytes(encode(noise(10)))
    return tmp_path / "a.wav"


def test_open_files(wav, tmp_path):
    zipfile.ZipFile(tmp_path / "a.zip", "w").close()
    with open(wav, "rb") as file, soundfile.SoundFile(wav) as sound, zipfile.ZipFile(tmp_path / "a.zip") as archive:
        for thing, path in ((file, ""), ([{"a": sound}], "[0]['a']"), (archive, ".fp")):
            (text,) = hazards(data.Subset(Uses(thing), [0]))
            assert text.startswith(f"dataset.dataset.thing{path} is an open file")
        assert not hazards(Reopens(file))
    assert not hazards(Uses([file, sound, archive]))


@pytest.mark.parametrize(
    "generator", [np.random.default_rng(), np.random.RandomState(), random.Random(), torch.Generator()]
)
def test_private_generators(generator):
    def own(worker):
        data.get_worker_info().dataset.thing = np.random.default_rng(worker)

    assert "dataset.thing is a private random generator" in hazards(Uses(generator), lambda _: np.random.seed(0))[0]
    assert not hazards(Uses(generator), own)
    assert not hazards(OnlyInInit(generator))
    assert not hazards(Reseeds(generator))


def test_quiet_on_harmless_things(wav, tmp_path):
    with open(tmp_path / "log", "w") as log:
        things = [log, io.BytesIO(), np.memmap(wav), logging.getLogger(), np.random, random.SystemRandom()]
        assert not hazards(Uses([*things, torch.default_generator]))


def test_the_search_is_bounded():
    looks = []

    class Item(types.SimpleNamespace):
        @property
        def __class__(self):
            looks.append(1)
            return Item

    assert not hazards(Uses([Item() for _ in range(100_000)]))
    assert 0 < len(looks) < 500


def test_a_loader_warns_once_and_only_with_workers():
    dataset = Uses(np.random.default_rng())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for loader in (DataLoader(dataset), DataLoader(dataset, num_workers=1)):
            list(loader), list(loader)
    assert [warning.filename for warning in caught if "generator" in str(warning.message)] == [__file__]
