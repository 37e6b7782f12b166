"""This process's place in a torch.distributed job.

A replica is one copy of the model. Under tensor, context or pipeline parallelism it spans several
ranks, which must all be given the same batches. Data is therefore shared out between replicas
rather than ranks.
"""

import math
import os
from collections import Counter
from typing import Any

import torch.distributed

from torchdata_ext.compat import torch_private
from torchdata_ext.compat.device_meshes import accelerates_mesh, mesh_groups

_WITHIN_A_REPLICA = ("tp", "cp", "pp")
"""What meshes call the dimensions of tensor, context and pipeline parallelism."""

_asked = Counter[str]()


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def replica_and_count() -> tuple[int, int]:
    """Return this process's replica and their number, by Accelerate's or Lightning's device mesh.

    Any other mesh is left alone, since it may serve something else, such as a second model that
    only generates.
    """
    rank, ranks = rank_and_world_size()
    if ranks == 1:
        return rank, ranks
    mesh = accelerates_mesh()
    if mesh is not None:
        return _place_in(mesh, rank, ranks)
    return _place_in_lightnings_mesh() or (rank, ranks)


def value_of_first_rank(name: str, value: str) -> str | None:
    """Return the value that the first rank to get here gave, or None if we can't ask.

    Unlike a collective, this never waits.
    """
    if rank_and_world_size()[1] == 1 or (store := torch_private.default_store()) is None:
        return None
    _asked[name] += 1
    # torchrun's store outlives a restart.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    try:
        return store.compare_set(
            f"torchdata_ext/{attempt}/{name}/{_asked[name]}", "", value
        ).decode()
    except (RuntimeError, NotImplementedError):  # Not every kind of store has this operation.
        return None


def has_unused_mesh() -> bool:
    """Whether a mesh that `replica_and_count` doesn't see seems to spread replicas over ranks."""
    ranks = rank_and_world_size()[1]
    if ranks == 1 or replica_and_count()[1] < ranks:
        return False
    return any(name in _WITHIN_A_REPLICA and group.size() > 1 for name, group in mesh_groups())


def _place_in(mesh: Any, rank: int, ranks: int) -> tuple[int, int]:
    sizes = mesh.shape
    # It describes one replica, and each has a run of that many ranks.
    size = math.prod(sizes)
    if size < ranks:
        return rank // size, ranks // size
    replica, replicas = 0, 1
    for name, coordinate, size in zip(
        mesh.mesh_dim_names, mesh.get_coordinate(), sizes, strict=True
    ):
        if name not in _WITHIN_A_REPLICA:
            replica, replicas = replica * size + coordinate, replicas * size
    return replica, replicas


def _place_in_lightnings_mesh() -> tuple[int, int] | None:
    """Go by the process groups of the latest mesh, since Lightning shows its own to no loader."""
    for name, group in reversed(mesh_groups()):
        if name == "data_parallel":
            return group.rank(), group.size()
        if name == "tensor_parallel" and group.size() == 1:
            # The data-parallel dimension may then be the whole job, which gets no group of its own.
            break
    return None
