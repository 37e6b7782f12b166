"""Real jobs: torchrun, gloo and the loopback interface."""

import json
import socket
import subprocess
import sys

import pytest

from tests.helpers import ENVIRONMENT
from tests.integrations.jobs import ACCELERATE_ORDERS, COUNT, TRAINER_ORDERS

both = pytest.mark.parametrize("ranks", [1, 2])


def launch(folder, ranks, *arguments, succeeds=True, module="jobs"):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, *torchrun.split() * (ranks > 1), "-m", f"tests.integrations.{module}", *arguments]
    environment = {**ENVIRONMENT, "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=170)
    assert (done.returncode == 0) == succeeds, done.stderr[-6000:]


def logs(folder, run):
    """For each rank, its batches."""
    return [list(map(json.loads, path.read_text().splitlines())) for path in sorted(folder.glob(f"{run}.*.jsonl"))]


def indices(shares, epoch):
    return [index for share in shares for batch in share if batch["epoch"] == epoch for index in batch["indices"]]


def test_ddp_skips_a_bad_sample_is_killed_and_resumes_on_three_ranks(tmp_path):
    launch(tmp_path, 2, "ddp", "first", succeeds=False)
    launch(tmp_path, 3, "ddp", "resumed")
    first, resumed = logs(tmp_path, "first"), logs(tmp_path, "resumed")
    assert (len(first), len(resumed)) == (2, 3)
    assert len(set(map(len, first))) == len(set(map(len, resumed))) == 1
    for epoch in range(2):
        assert sorted(indices(first + resumed, epoch)) == [index for index in range(COUNT) if index != 7]
    assert logs(tmp_path, "warnings") == [[{"count": 2}]] * 2


def check_run(folder, order, ranks, moments=("middle",)):
    shares = logs(folder, order)
    assert len(shares) == ranks and len(set(map(len, shares))) == 1
    steps = len(shares[0]) // 3
    epochs = [[k for share in shares for b in share[e * steps :][:steps] for k in b["indices"]] for e in range(3)]
    assert epochs[0] != epochs[1] != epochs[2] != epochs[0]
    for seen in epochs:
        # The frameworks' own sharding repeats a few samples, to even out the ranks.
        assert sorted(seen if order in ("sharded", "buckets") else set(seen)) == list(range(COUNT))
        assert len(seen) < COUNT + 10
    noise = [batch["noise"][0] for share in shares for k, batch in enumerate(share, 1) if k % steps or "-" not in order]
    assert len(set(noise)) == len(noise)
    for moment in moments:
        done = steps + 2 if moment == "middle" else 2 * steps
        resumed, expected = logs(folder, f"{order}-{moment}"), [share[done:] for share in shares]
        if "-" in order and ranks > 1:
            # Accelerate fills up the last step from the first batch that it has seen, which is now another.
            for share in resumed[1:] + expected[1:]:
                del share[steps - 3]
        assert resumed == expected, (order, moment)


@both
def test_lightning(tmp_path, ranks):
    launch(tmp_path, ranks, "lightning")
    for order in ("sharded", "shuffle"):
        check_run(tmp_path, order, ranks, ("middle", "end"))
    if ranks == 1:
        check_run(tmp_path, "buckets", 1, ())
    else:
        assert not logs(tmp_path, "buckets") and len(logs(tmp_path, "refused")) == 2


@both
def test_accelerate(tmp_path, ranks):
    launch(tmp_path, ranks, "accelerate")
    for order in ACCELERATE_ORDERS:
        check_run(tmp_path, order, ranks)


@pytest.mark.parametrize("ranks", [2, 3])
def test_gather_for_metrics_gives_each_sample_of_a_distributed_sampler_once(tmp_path, ranks):
    launch(tmp_path, ranks, "metrics")
    shares = logs(tmp_path, "metrics")
    assert list(map(len, shares)) == [21] * ranks
    for run in (run for share in shares for run in share):
        assert sorted(run["tensors"]) == sorted(map(int, run["objects"])) == list(range(run["count"]))


@pytest.mark.parametrize(("ranks", "hook"), [(1, "kept"), (2, "kept"), (1, "removed")])
def test_hugging_face_trainer(tmp_path, ranks, hook):
    launch(tmp_path, ranks, "trainer", hook)
    for order in TRAINER_ORDERS:
        check_run(tmp_path, order, ranks)
