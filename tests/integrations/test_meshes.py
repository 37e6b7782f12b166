"""Tensor, context and pipeline parallelism, on four ranks."""

import pytest

from tests.integrations.jobs import COUNT
from tests.integrations.mesh_jobs import ORDERS
from tests.integrations.test_frameworks import indices, launch, logs

pytestmark = pytest.mark.soak


def check_replicas(folder, run, replicas):
    """`replicas` gives each rank's replica."""
    shares = logs(folder, run)
    leaders = [shares[replicas.index(replica)] for replica in range(max(replicas) + 1)]
    assert shares == [leaders[replica] for replica in replicas], run
    seen = indices(leaders, 0)
    assert sorted(set(seen)) == list(range(COUNT)) and len(seen) < COUNT + 5 * len(leaders), run
    # Only the frameworks repeat samples.
    assert len(seen) == COUNT or run.endswith(("shuffle", "stream")), run
    assert len({share[0]["noise"][0] for share in leaders}) == len(leaders), run
    return shares


def test_accelerate(tmp_path):
    launch(tmp_path, 4, "accelerate", module="mesh_jobs")
    meshes = {
        "tensor": [0, 0, 0, 0],
        "fsdp": [0, 1, 2, 3],
        "fsdp-tensor": [0, 0, 1, 1],
        "context": [0, 0, 1, 1],
        "pipeline": [0, 1, 0, 1],
    }
    for name, replicas in meshes.items():
        for order in ORDERS:
            shares = check_replicas(tmp_path, f"{name}-{order}", replicas)
            resumed = logs(tmp_path, f"{name}-{order}-middle")
            # Accelerate fills up the last step from the first batch that it has seen.
            if order == "stream":
                shares, resumed = ([share[:-1] for share in run] for run in (shares, resumed))
            assert resumed == [share[2:] for share in shares], (name, order)
    assert "num_replicas=2 and rank=1" in logs(tmp_path, "refused")[3][0]["message"]


def test_lightning(tmp_path):
    launch(tmp_path, 4, "lightning", module="mesh_jobs")
    for order in ("sharded", "shuffle"):
        for replicas in ([0, 0, 1, 1], [0, 1, 2, 3], [0, 0, 0, 0]):
            check_replicas(tmp_path, f"{max(replicas) + 1}-{order}", replicas)


def test_an_explicit_single_replica_is_honoured_and_a_mesh_of_the_users_own_is_refused(tmp_path):
    launch(tmp_path, 4, "own_mesh", module="mesh_jobs")
    for order in ("one", "torch's one"):
        check_replicas(tmp_path, order, [0, 0, 0, 0])
    assert not logs(tmp_path, "sharded")
    assert [
        "num_replicas and rank" in refusal["message"] for (refusal,) in logs(tmp_path, "refused")
    ] == [True] * 4
