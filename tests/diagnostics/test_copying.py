"""The warning for a container of Python objects that workers copy as they read it."""

import multiprocessing
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

from torchdata_ext import DataLoader

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        "fork" not in multiprocessing.get_all_start_methods(), reason="only a fork shares"
    ),
]

COUNT = 200_000


def names(count=COUNT):
    return [f"{number:0>200}" for number in range(count)]


class Reading:
    """Each sample reads a few items of what `pick` finds."""

    def __init__(self, pick, **attributes):
        vars(self).update(attributes, pick=pick)

    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        return sum(len(self.pick(self, random.randrange(COUNT))) for _ in range(8))


def warnings_of(dataset, epochs=1, **options):
    loader = DataLoader(
        dataset, 64, **{"num_workers": 2, "multiprocessing_context": "fork", **options}
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(epochs):
            assert sum(map(len, loader)) == len(dataset)
    return [str(one.message) for one in caught if one.category is RuntimeWarning]


def test_it_warns_once_with_the_attribute_its_size_and_the_remedy():
    dataset = Reading(lambda self, k: self.paths[k], unused=names(2 * COUNT), paths=names())
    (text,) = warnings_of(data.Subset(dataset, range(len(dataset))), epochs=2)
    assert "copying dataset.dataset.paths. It holds about 49.8 MB" in text
    assert "NumPy arrays" in text


def frame():
    return pytest.importorskip("pandas").DataFrame(
        {"number": range(COUNT), "path": names()}, dtype=object
    )


@pytest.mark.parametrize(
    ("make", "pick", "path"),
    [
        (
            lambda: [{"path": name, "label": "cat"} for name in names()],
            lambda it, k: it[k]["path"],
            "",
        ),
        (lambda: [(name, 3) for name in names()], lambda it, k: it[k][0], ""),
        (
            lambda: [types.SimpleNamespace(path=name) for name in names()],
            lambda it, k: it[k].path,
            "",
        ),
        (lambda: dict(enumerate(names())), lambda it, k: it[k], ""),
        (lambda: np.array(names(), object), lambda it, k: it[k], ""),
        (lambda: {"train": tuple(names())}, lambda it, k: it["train"][k], "['train']"),
        (
            frame,
            lambda it, k: vars(it).setdefault("paths", it["path"].to_numpy())[k] if k % 2 else "",
            "['path']",
        ),
    ],
    ids=["dicts", "tuples", "objects", "dict", "object array", "nested", "pandas"],
)
def test_other_containers(make, pick, path):
    (text,) = warnings_of(Reading(lambda self, k: pick(self.table, k), table=make()))
    assert f"copying dataset.table{path}." in text


def leaking(self, k):
    vars(self).setdefault("cache", []).append(torch.ones(64).tolist()[:1] * 30)
    return ""


def own_list(self, k):
    if "paths" not in vars(self):
        self.paths = names()
    return self.paths[k]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Reading(lambda self, k: self.paths[k], paths=np.array(names(), "S")),
        lambda: Reading(lambda self, k: self.paths[k], paths=[str(k) for k in range(COUNT)]),
        lambda: Reading(lambda self, k: self.paths[k], paths=names(1000) * 2000),
        lambda: Reading(lambda self, k: self.paths[k % 1000], paths=names()),
        lambda: Reading(leaking, paths=names(), table=dict(enumerate(names()))),
        lambda: Reading(own_list),
    ],
    ids=[
        "the remedy",
        "small",
        "shared items",
        "little read",
        "growth elsewhere",
        "made in the worker",
    ],
)
def test_no_false_alarm(make):
    assert warnings_of(make()) == []


@pytest.mark.parametrize(
    "options",
    [
        {"multiprocessing_context": "forkserver"},
        {"multiprocessing_context": None, "num_workers": 0},
    ],
)
def test_without_a_fork_nothing_grows(options):
    assert warnings_of(Reading(lambda self, k: self.paths[k], paths=names()), **options) == []
