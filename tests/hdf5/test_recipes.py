"""Each HDF5 example gives the batches of the same job done by hand, and is shorter than that."""

import runpy
import sys

import pytest
import torch

from tests.hdf5 import recipes
from tests.helpers import ROOT

WRITERS = {
    "era5": recipes.era5_months,
    "aloha": recipes.aloha_episodes,
    "segmentation": recipes.bright_cubes,
}


def scripts(name):
    return ROOT / "examples" / f"{name}.py", ROOT / "tests" / "hdf5" / "by_hand" / f"{name}.py"


def results(script, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(script), *arguments])
    names = runpy.run_path(str(script))
    torch.manual_seed(1)
    batches = [batch for name in ("loader", "valid_loader") for batch in names.get(name, ())]
    return batches, {name: names[name] for name in ("mean", "std", "votes") if name in names}


@pytest.mark.soak
@pytest.mark.parametrize("name", WRITERS)
def test_an_example_gives_what_the_job_by_hand_does(tmp_path, monkeypatch, name):
    arguments = WRITERS[name](tmp_path)
    batches, figures = results(scripts(name)[0], arguments, monkeypatch)
    if name == "segmentation":
        assert recipes.segmented_share(tmp_path) > 0.97
    if name == "era5":
        with pytest.importorskip("dask").config.set(scheduler="synchronous"):
            expected = results(scripts(name)[1], arguments, monkeypatch)
    else:
        expected = results(scripts(name)[1], arguments, monkeypatch)
    assert batches and figures
    torch.testing.assert_close(batches, expected[0], rtol=0, atol=0)
    torch.testing.assert_close(figures, expected[1])


def lines_of_code(script):
    code = script.read_text().split('"""', 2)[2]
    return sum(line.strip()[:1] not in ("", "#") for line in code.splitlines())


@pytest.mark.parametrize("name", WRITERS)
def test_an_example_is_shorter_than_the_job_by_hand(name):
    ours, by_hand = map(lines_of_code, scripts(name))
    assert ours < by_hand
