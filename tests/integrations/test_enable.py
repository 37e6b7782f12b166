"""Frameworks run identically with and without `torchdata-ext run`."""

import json
import socket
import subprocess
import sys

import pytest

from tests.helpers import ENVIRONMENT

pytestmark = pytest.mark.timeout(600)

RUN = ["-m", "torchdata_ext", "run"]


def launch(folder, launcher, *arguments):
    """Return what each rank wrote down, and the job's stderr."""
    folder.mkdir()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, *torchrun.split() * (launcher == "torchrun"), *arguments]
    environment = {**ENVIRONMENT, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))], done.stderr


@pytest.mark.parametrize(
    ("job", "launcher", "ranks"),
    [("trainer", None, 1), ("accelerate", "torchrun", 2), ("lightning auto", None, 1), ("lightning ddp", None, 2)],
)
def test_the_run_is_identical(tmp_path, job, launcher, ranks):
    script = ["-m", "tests.integrations.unchanged", *job.split()]
    expected, _ = launch(tmp_path / "torch", launcher, *script)
    found, stderr = launch(tmp_path / "ours", launcher, *RUN, *script)
    assert len(found) == ranks and len(found[0]["seen"]) > 10
    assert found == expected
    for who in ["torchdata-ext"] if ranks == 1 else [f"torchdata-ext, rank {rank}" for rank in range(ranks)]:
        assert f"{who}: loader 2, a DataLoader of Noisy" in stderr
    assert "no statistics" not in stderr


def test_with_auto_the_ranks_of_accelerate_still_share_each_epoch(tmp_path):
    script = ["-m", "tests.integrations.unchanged", "accelerate"]
    (first, second), _ = launch(tmp_path / "ours", "torchrun", *RUN, "--num-workers", "auto", *script)
    gathered = [index for step in first["seen"] if len(step) == 1 for index in step[0]]
    assert sorted(gathered[:22]) == sorted(gathered[22:44]) == list(range(22))
    assert gathered[:22] != gathered[22:44]
    assert first["seen"][0][1] != second["seen"][0][1]
