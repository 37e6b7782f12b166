"""What each rank runs. It appends what it saw to a file of its own, for the test to judge."""

import inspect
import itertools
import json
import os
import signal
import sys
import textwrap
import warnings

import numpy as np
import torch
import torch.distributed as dist

from torchdata_ext import BucketBatchSampler, DataLoader
from torchdata_ext.loader.worker.fetcher import Fetcher

COUNT = 61
LENGTHS = np.random.default_rng(0).uniform(1, 10, COUNT)
RANK = int(os.environ.get("RANK", 0))
ACCELERATE_ORDERS = ("sharded", "buckets", "shuffle", "shuffle-dispatched", "stream-dispatched", "stream-apart")
TRAINER_ORDERS = ("buckets", "shuffle", "shuffle-dispatched")
QUIET = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)


def log(run, **values):
    with open(f"{run}.{RANK}.jsonl", "a") as file:
        print(json.dumps(values), file=file)


def leave_the_group():
    """gloo's threads may abort a process that exits while they are running."""
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


class Samples(torch.utils.data.Dataset):
    def __init__(self, bad=None):
        self.bad = bad

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if index == self.bad:
            os.kill(os.getpid(), signal.SIGKILL)
        frame = sys._getframe()
        while frame and frame.f_code is not Fetcher.fetch.__code__:
            frame = frame.f_back
        return {"index": index, "x": torch.rand(2), "ours": frame is not None}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(Samples().__getitem__, torch.randperm(COUNT).tolist())


def loader_of(order, dataset=None, **options):
    options = {"num_workers": 1, "seeding": "batch", **options}
    if order == "stream":
        return DataLoader(Stream(), 5, seed=3, **options)
    if order == "shuffle":
        return DataLoader(dataset or Samples(), 5, shuffle=True, seed=3, **options)
    batches = BucketBatchSampler(LENGTHS, max_batch_length=40, distributed=order == "sharded")
    return DataLoader(dataset or Samples(), batch_sampler=batches, seed=3, **options)


def log_batch(run, epoch, batch):
    assert batch["ours"].all()
    log(run, epoch=int(epoch), indices=batch["index"].tolist(), noise=batch["x"][:, 0].tolist())


def ddp(run):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    loader = loader_of("sharded", Samples(bad=7), on_error="skip")
    if run == "resumed":
        loader.load_state_dict(torch.load("state.pt", weights_only=True))
    else:
        with warnings.catch_warnings(record=True, action="always") as caught:
            for unsharded in (loader_of("buckets"), loader_of("shuffle"), DataLoader(range(9), sampler=[0])):
                list(unsharded), list(unsharded)
        log("warnings", count=sum("isn't sharded" in str(warning.message) for warning in caught))
    for epoch in range(run == "resumed", 2):
        for step, batch in enumerate(loader):
            model(batch["x"]).sum().backward()
            log_batch(run, epoch, batch)
            if run == "first" and (epoch, step) == (1, 1):
                if RANK == 0:
                    torch.save(loader.state_dict(), "state.pt")
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


def lightning():
    import lightning as pl

    class Model(pl.LightningModule):
        def __init__(self, run):
            super().__init__()
            self.layer, self.run = torch.nn.Linear(2, 1), run

        def training_step(self, batch):
            log_batch(self.run, self.current_epoch, batch)
            assert self.trainer.train_dataloader.max_restarts == 7
            return self.layer(batch["x"]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Save(pl.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, index):
            if (trainer.current_epoch, index) == (1, 1):
                trainer.save_checkpoint(f"{model.run}-middle.ckpt")

        def on_train_epoch_end(self, trainer, model):
            if trainer.current_epoch == 1:
                trainer.save_checkpoint(f"{model.run}-end.ckpt")

    def fit(run, order, checkpoint=None):
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        strategy = "ddp" if ranks > 1 else "auto"
        trainer = pl.Trainer(
            accelerator="cpu", devices=ranks, strategy=strategy, max_epochs=3, callbacks=[Save()], **QUIET
        )
        trainer.fit(Model(run), loader_of(order, max_restarts=7), ckpt_path=checkpoint)

    for order in ("sharded", "shuffle"):
        fit(order, order)
        for moment in ("middle", "end"):
            fit(f"{order}-{moment}", order, f"{order}-{moment}.ckpt")
    try:
        fit("buckets", "buckets")
    except TypeError as error:
        log("refused", message=str(error))


def accelerate():
    from accelerate import Accelerator, DataLoaderConfiguration

    from torchdata_ext.integrations import prepare_loader

    def fit(run, order, resume):
        kind, _, variant = order.partition("-")
        config = DataLoaderConfiguration(dispatch_batches={"dispatched": True, "apart": False}.get(variant))
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        torch.manual_seed(RANK)
        model, loader = accelerator.prepare(torch.nn.Linear(2, 1)), prepare_loader(accelerator, loader_of(kind))
        accelerator.register_for_checkpointing(loader)
        if resume:
            accelerator.load_state(order)
        for epoch in range(resume, 3):
            for step, batch in enumerate(loader):
                accelerator.backward(model(batch["x"]).sum())
                log_batch(run, epoch, batch)
                if not resume and (epoch, step) == (1, 1):
                    accelerator.save_state(order)
        accelerator.wait_for_everyone()

    for order in ACCELERATE_ORDERS:
        fit(order, order, False)
        fit(f"{order}-middle", order, True)


def metrics():
    from accelerate import Accelerator

    from torchdata_ext.integrations import prepare_loader

    accelerator = Accelerator(cpu=True)
    for count, size in itertools.product((1, 2, 12, 13, 14, 16, 22), (1, 2, 4)):
        sampler = torch.utils.data.DistributedSampler(range(count))
        tensors, objects = [], []
        for batch in prepare_loader(accelerator, DataLoader(range(count), size, sampler=sampler)):
            tensors += accelerator.gather_for_metrics({"x": [batch]})["x"][0].tolist()
            objects += accelerator.gather_for_metrics(list(map(str, batch.tolist())))
        log("metrics", count=count, tensors=tensors, objects=objects)


def remove_the_trainers_hook():
    """Make the Trainer call Accelerate's function by its name in `transformers.trainer`, as 5.17 does."""
    from transformers import Trainer, trainer

    source = textwrap.dedent(inspect.getsource(Trainer._run_epoch))
    exec(source.replace("self.get_resumed_dataloader(", "skip_first_batches("), vars(trainer), found := {})
    Trainer._run_epoch = found["_run_epoch"]
    if hasattr(Trainer, "get_resumed_dataloader"):
        del Trainer.get_resumed_dataloader


def trainer(hook="kept"):
    from transformers import TrainingArguments

    if hook == "removed":
        remove_the_trainers_hook()
    from torchdata_ext.integrations import LoaderTrainer

    class Model(torch.nn.Linear):
        def forward(self, x, index, ours):
            log_batch(self.run, 0, {"x": x, "index": index, "ours": ours})
            return {"loss": super().forward(x).sum()}

    def fit(run, order, resume):
        kind, _, variant = order.partition("-")
        model, loader = Model(2, 1), loader_of(kind)
        model.run = run
        steps = -(-len(loader) // int(os.environ.get("WORLD_SIZE", 1)))
        options = {"use_cpu": True, "num_train_epochs": 3, "report_to": "none", "disable_tqdm": True}
        options["accelerator_config"] = {"dispatch_batches": bool(variant)}
        arguments = TrainingArguments(run, save_steps=steps + 2, ddp_find_unused_parameters=False, **options)
        LoaderTrainer(model, arguments, train_loader=loader).train(
            f"{order}/checkpoint-{steps + 2}" if resume else None
        )

    for order in TRAINER_ORDERS:
        fit(order, order, False)
        fit(f"{order}-middle", order, True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    leave_the_group()
