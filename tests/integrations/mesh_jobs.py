"""Jobs in which several ranks hold one copy of the model.

Each rank is seeded apart, so nothing agrees by luck.
"""

import os
import sys
from unittest import mock

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.utils import data

from tests.integrations.jobs import (
    LENGTHS,
    QUIET,
    RANK,
    Samples,
    Stream,
    leave_the_group,
    log,
    log_batch,
)
from torchdata_ext import BucketBatchSampler, DataLoader

RANKS = int(os.environ.get("WORLD_SIZE", 1))
ORDERS = ("sharded", "buckets", "shuffle", "stream")
MESHES = {
    "tensor": {"tp": 4},
    "fsdp": {"dp_replicate": 2, "dp_shard": 2},
    "fsdp-tensor": {"dp_shard": 2, "tp": 2},
    "context": {"dp_shard": 2, "cp": 2},
    "pipeline": {"pp": 2, "dp_shard": 2},
}


def loader_of(order, seed=None):
    """Without a seed, the ranks of a replica have to find one to share."""
    torch.manual_seed(RANK)
    if order == "stream":
        return DataLoader(Stream(), 5, seeding="batch")
    if order == "shuffle":
        return DataLoader(Samples(), 5, shuffle=True, seeding="batch", seed=seed)
    if order == "torch's one":
        return DataLoader(
            Samples(), 5, sampler=data.DistributedSampler(Samples(), 1, 0), seeding="batch"
        )
    place = (
        {"num_replicas": 1, "rank": 0}
        if order == "one"
        else {"distributed": order == "sharded" or None}
    )
    batches = BucketBatchSampler(LENGTHS, max_batch_length=40, **place)
    return DataLoader(Samples(), batch_sampler=batches, seeding="batch")


def accelerator_with(sizes):
    from accelerate import Accelerator, ParallelismConfig
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()
    if "pp" in sizes:  # ParallelismConfig has no such dimension.
        accelerator = Accelerator(cpu=True)
        accelerator.state.device_mesh = init_device_mesh(
            "cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes)
        )
        return accelerator
    config = ParallelismConfig(**{f"{name}_size": size for name, size in sizes.items()})
    with mock.patch.object(ParallelismConfig, "_validate_accelerator"):  # It refuses CPUs.
        return Accelerator(cpu=True, parallelism_config=config)


def accelerate():
    from accelerate.utils import broadcast_object_list

    from torchdata_ext.integrations import prepare_loader

    for name, sizes in MESHES.items():
        accelerator = accelerator_with(sizes)
        # Where each rank is a replica, each would draw its own.
        seed = 3 if name == "fsdp" else None
        for order in ORDERS:
            loader = prepare_loader(accelerator, loader_of(order, seed))
            for step, batch in enumerate(loader):
                log_batch(f"{name}-{order}", 0, batch)
                if step == 1:
                    state = broadcast_object_list([loader.state_dict()])[0]
            loader = prepare_loader(accelerator, loader_of(order, seed))
            loader.load_state_dict(state)
            for batch in loader:
                log_batch(f"{name}-{order}-middle", 0, batch)
    try:
        prepare_loader(
            accelerator, DataLoader(Samples(), 5, sampler=data.DistributedSampler(Samples()))
        )
    except ValueError as error:
        log("refused", message=str(error))


def lightning():
    import lightning as pl

    class Model(pl.LightningModule):
        def __init__(self, run):
            super().__init__()
            self.layer, self.run = torch.nn.Linear(2, 1), run

        def configure_model(self):
            pass

        def training_step(self, batch):
            log_batch(self.run, 0, batch)
            return self.layer(batch["x"]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    for replicas in (2, 4, 1):
        for order in ("sharded", "shuffle"):
            strategy = pl.pytorch.strategies.ModelParallelStrategy(replicas, RANKS // replicas)
            trainer = pl.Trainer(
                accelerator="cpu", devices=RANKS, strategy=strategy, max_epochs=1, **QUIET
            )
            trainer.fit(Model(f"{replicas}-{order}"), loader_of(order))


def own_mesh():
    torch.distributed.init_process_group("gloo")
    init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for order in ("one", "torch's one", "sharded"):
        try:
            for batch in loader_of(order):
                log_batch(order, 0, batch)
        except ValueError as error:
            log("refused", message=str(error))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    leave_the_group()
