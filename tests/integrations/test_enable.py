"""Frameworks run identically with and without `torchdata-ext run`."""

import json
import subprocess
import sys

import pytest

from tests.helpers import ENVIRONMENT
from tests.integrations.launching import OFFLINE, run_ranks, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

RUN = ["-m", "torchdata_ext", "run"]


def launch(folder, ranks, *arguments, launcher=run_ranks):
    """Return what each rank wrote down, and the job's stderr."""
    folder.mkdir()
    done = launcher(folder, ranks, *arguments)
    assert done.returncode == 0, done.stderr[-6000:]
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))], done.stderr


def alone(folder, ranks, *arguments):
    """Start one new interpreter, as a user does. Lightning starts any other ranks itself."""
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, env=ENVIRONMENT | OFFLINE, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("job", "launcher", "ranks"),
    [
        ("trainer", run_ranks, 1),
        ("accelerate", run_ranks, 2),
        ("lightning auto", run_ranks, 1),
        # In these, as in real use, the frameworks are imported only after our loader is in place.
        pytest.param("trainer", alone, 1, marks=pytest.mark.soak),
        pytest.param("accelerate", torchrun, 2, marks=pytest.mark.soak),
        pytest.param("lightning ddp", alone, 2, marks=pytest.mark.soak),
    ],
)
def test_the_run_is_identical(tmp_path, job, launcher, ranks):
    script = ["-m", "tests.integrations.unchanged", *job.split()]
    expected, _ = launch(tmp_path / "torch", ranks, *script, launcher=launcher)
    found, stderr = launch(tmp_path / "ours", ranks, *RUN, *script, launcher=launcher)
    assert len(found) == ranks and len(found[0]["seen"]) > 10
    assert found == expected
    for who in (
        ["torchdata-ext"]
        if ranks == 1
        else [f"torchdata-ext, rank {rank}" for rank in range(ranks)]
    ):
        assert f"{who}: loader 2, a DataLoader of Noisy" in stderr
    assert "no statistics" not in stderr


def test_with_auto_the_ranks_of_accelerate_still_share_each_epoch(tmp_path):
    script = ["-m", "tests.integrations.unchanged", "accelerate"]
    (first, second), _ = launch(tmp_path / "ours", 2, *RUN, "--num-workers", "auto", *script)
    gathered = [index for step in first["seen"] if len(step) == 1 for index in step[0]]
    assert sorted(gathered[:22]) == sorted(gathered[22:44]) == list(range(22))
    assert gathered[:22] != gathered[22:44]
    assert first["seen"][0][1] != second["seen"][0][1]
