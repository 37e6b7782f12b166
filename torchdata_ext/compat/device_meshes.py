"""Finding a job's device mesh, which neither Accelerate nor Lightning shows to a loader."""

import sys
from typing import Any

import torch.distributed


def accelerates_mesh() -> Any:
    """Return the device mesh of the job's `Accelerator`, or None.

    This neither imports nor starts Accelerate.
    """
    holder = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    state = getattr(holder, "_shared_state", {})
    # DeepSpeed's tensor parallelism has the first.
    return state.get("ds_device_mesh") or state.get("device_mesh")


def mesh_groups() -> list[tuple[str, Any]]:
    """Return the name and process group of each mesh dimension with this rank, oldest first.

    A dimension that spans the whole job uses the default group, and isn't listed.
    """
    groups = getattr(getattr(torch.distributed.distributed_c10d, "_world", None), "pg_map", ())
    named = ((getattr(group, "group_desc", ""), group) for group in groups)
    return [
        (name.removeprefix("mesh_"), group) for name, group in named if name.startswith("mesh_")
    ]
