"""What each rank runs. It appends what it saw to a file of its own, for the test to judge."""

import inspect
import itertools
import json
import os
import signal
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from tests import internals
from torchdata_ext import BucketBatchSampler, DataLoader, DevicePrefetcher

COUNT = 61
LENGTHS = np.random.default_rng(0).uniform(1, 10, COUNT)
RANK = int(os.environ.get("RANK", 0))
ACCELERATE_ORDERS = (
    "sharded",
    "buckets",
    "shuffle",
    "shuffle-dispatched",
    "stream-dispatched",
    "stream-apart",
)
TRAINER_ORDERS = ("buckets", "shuffle", "shuffle-dispatched")
QUIET = dict.fromkeys(
    ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
)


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
        return {"index": index, "x": torch.rand(2), "ours": internals.in_our_engine()}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(Samples().__getitem__, torch.randperm(COUNT).tolist())


def loader_of(order, dataset=None, budget=40, **options):
    options = {"num_workers": 1, "seeding": "batch", "seed": 3, **options}
    if order == "stream":
        return DataLoader(Stream(), 5, **options)
    if order == "shuffle":
        return DataLoader(dataset or Samples(), 5, shuffle=True, **options)
    batches = BucketBatchSampler(
        LENGTHS, max_batch_length=budget, distributed=order == "sharded" or None
    )
    return DataLoader(dataset or Samples(), batch_sampler=batches, **options)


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
        for refused in (
            loader_of("buckets"),
            *(loader_of("sharded", seed=seed, budget=41) for seed in (0, RANK)),
        ):
            try:
                next(iter(refused))
            except ValueError as error:
                log("refusals", message=str(error))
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


class OwnShare(torch.utils.data.IterableDataset):
    """A stream whose state is its place in this rank's own samples."""

    def __init__(self):
        self.start = self.place = 20 * RANK

    def __iter__(self):
        while self.place < self.start + 20:
            self.place += 1
            yield Samples()[self.place - 1]
        self.place = self.start

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


CHECKPOINTED = {
    "sharded": lambda: loader_of("sharded"),
    "torch's seeding": lambda: loader_of("sharded", seeding="worker", seed=None),
    "shuffle": lambda: loader_of("shuffle", seeding="worker", seed=None, num_workers=0),
    "own share": lambda: DataLoader(OwnShare(), 4, num_workers=1, persistent_workers=True),
    "prefetcher": lambda: DevicePrefetcher(loader_of("sharded"), "cpu"),
}


def distributed_checkpoint():
    from torch.distributed import checkpoint

    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    for name, make in CHECKPOINTED.items():
        torch.manual_seed(RANK)
        next(batches := iter(loader := make()))
        checkpoint.save({"loader": loader, "weight": torch.ones(2)}, checkpoint_id=name)
        for batch in [*batches, *loader]:
            log_batch(name, 0, batch)
        torch.manual_seed(99)
        checkpoint.load({"loader": (loader := make()), "weight": torch.ones(2)}, checkpoint_id=name)
        for batch in [*loader, *loader]:
            log_batch(f"{name}-middle", 0, batch)


def distributed_checkpoint_on_other_ranks():
    from torch.distributed import checkpoint

    dist.init_process_group("gloo")
    checkpoint.load({"loader": (loader := loader_of("sharded"))}, checkpoint_id="sharded")
    for batch in loader:
        log_batch("regrown", 0, batch)


class Strided(torch.utils.data.IterableDataset):
    """This rank's share of a stream that has no length, which Lightning therefore reads one batch
    ahead.
    """

    def __iter__(self):
        return map(Samples().__getitem__, range(RANK, 60, int(os.environ.get("WORLD_SIZE", 1))))


def lightning():
    import lightning as pl

    class Model(pl.LightningModule):
        def __init__(self, run):
            super().__init__()
            self.layer, self.run = torch.nn.Linear(2, 1), run

        def training_step(self, batch):
            log_batch(self.run, self.current_epoch, batch)
            loader = self.trainer.train_dataloader
            assert getattr(loader, "iterable", loader).max_restarts == 7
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
            accelerator="cpu",
            devices=ranks,
            strategy=strategy,
            max_epochs=3,
            callbacks=[Save()],
            **QUIET,
        )
        kind, _, prefetched = order.partition("+")
        loader = loader_of(kind, max_restarts=7)
        if kind == "strided":
            loader = DataLoader(Strided(), 5, max_restarts=7, seeding="batch", seed=3)
        trainer.fit(
            Model(run),
            DevicePrefetcher(loader, "cpu") if prefetched else loader,
            ckpt_path=checkpoint,
        )

    for order in ("sharded", "shuffle", "sharded+prefetcher", "strided"):
        fit(order, order)
        for moment in ("middle", "end"):
            fit(f"{order}-{moment}", order, f"{order}-{moment}.ckpt")
    for order in ("buckets", "shuffle+prefetcher"):
        try:
            fit(order, order)
        except (TypeError, ValueError) as error:
            log("refused", message=str(error))


def accelerate():
    from accelerate import Accelerator, DataLoaderConfiguration

    from torchdata_ext.integrations import prepare_loader

    def fit(run, order, resume):
        kind, _, variant = order.partition("-")
        config = DataLoaderConfiguration(
            dispatch_batches={"dispatched": True, "apart": False}.get(variant)
        )
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        torch.manual_seed(RANK)
        model, loader = (
            accelerator.prepare(torch.nn.Linear(2, 1)),
            prepare_loader(accelerator, loader_of(kind)),
        )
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


def evaluation():
    from transformers import TrainingArguments

    from torchdata_ext import PadCollate
    from torchdata_ext.integrations import LoaderTrainer

    class Model(torch.nn.Linear):
        def forward(self, input_ids, labels):
            return {
                "loss": labels.float().mean() + 0 * self.bias,
                "logits": input_ids[:, :1].float(),
            }

    samples = [
        {"input_ids": torch.full((int(length),), k), "labels": k}
        for k, length in enumerate(LENGTHS)
    ]
    buckets = BucketBatchSampler(LENGTHS, max_batch_length=40)
    place = int(os.environ.get("WORLD_SIZE", 1)), RANK
    orders = [
        {"batch_sampler": buckets, "collate_fn": PadCollate(lengths=False, buckets=buckets)},
        {"batch_size": 3},
        {"batch_size": 100},
        {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(RANK)},
        {"batch_size": 4, "sampler": torch.utils.data.DistributedSampler(samples, *place)},
        {"batch_sampler": BucketBatchSampler(LENGTHS, batch_size=9, distributed=True, even=False)},
    ]
    for order in orders:
        order.setdefault("collate_fn", PadCollate(lengths=False))
        loader = DataLoader(samples, **order, num_workers=1, persistent_workers=True)
        arguments = TrainingArguments("out", use_cpu=True, report_to="none", disable_tqdm=True)
        trainer = LoaderTrainer(Model(1, 1), arguments, train_loader=loader, eval_loader=loader)
        loss, output = trainer.evaluate()["eval_loss"], trainer.predict()
        log(
            "evaluation",
            loss=loss,
            predictions=output.predictions[:, 0].tolist(),
            labels=output.label_ids.tolist(),
            is_shuffled="shuffle" in order or "sampler" in order,
        )


def generation():
    """Evaluate a small Whisper by generating, and a small language model on packed rows."""
    import transformers

    from tests.batching.test_pack_collate import language_model
    from torchdata_ext import PackCollate, PadCollate
    from torchdata_ext.integrations import LoaderTrainer

    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "d_model": 8, "num_mel_bins": 4, "max_source_positions": 5}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 1, f"{part}_ffn_dim": 8}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    config = transformers.WhisperConfig(
        **sizes, **tokens, decoder_start_token_id=1, begin_suppress_tokens=None, init_std=1.0
    )
    whisper, llama = transformers.WhisperForConditionalGeneration(config), language_model()
    lengths = [1 + k % 5 for k in range(13)]
    speech = [
        {"input_features": torch.randn(4, 10), "labels": torch.full((length,), 2 + k)}
        for k, length in enumerate(lengths)
    ]
    texts = [dict.fromkeys(["input_ids", "labels"], torch.randint(40, (1 + n,))) for n in lengths]
    options = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}

    class Both(LoaderTrainer, transformers.Seq2SeqTrainer):
        pass

    def score(found):
        log("generation", labels=found.label_ids[:, 0].tolist(), tokens=found.predictions.tolist())
        return {}

    collate = PadCollate(lengths=False, pad_value={"labels": -100})
    for kind, order in (
        (LoaderTrainer, {"batch_sampler": BucketBatchSampler(lengths, batch_size=3)}),
        (Both, {"batch_size": 3}),
    ):
        loader = DataLoader(speech, **order, collate_fn=collate)
        arguments = transformers.Seq2SeqTrainingArguments(
            "out", predict_with_generate=True, generation_max_length=6, **options
        )
        trainer = kind(
            whisper, arguments, train_loader=loader, eval_loader=loader, compute_metrics=score
        )
        log("losses", loss=trainer.evaluate()["eval_loss"])
        trainer.predict(max_length=6)

    class Speech(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({**one, "labels": one["labels"][:1]} for one in speech)

    trainer.evaluate(DataLoader(Speech(), 3, collate_fn=collate))
    if RANK == 0:
        apart = [whisper.generate(one["input_features"][None], max_length=6) for one in speech]
        log("apart", tokens=[one[0].tolist() for one in apart])
    rows = BucketBatchSampler([1 + n for n in lengths], max_batch_length=12, pack=True)
    loader = DataLoader(texts, batch_sampler=rows, collate_fn=PackCollate(length=12))
    arguments = transformers.TrainingArguments("out", max_steps=2, save_strategy="no", **options)
    trainer = LoaderTrainer(llama, arguments, train_loader=loader, eval_loader=loader)
    log("losses", loss=trainer.evaluate()["eval_loss"])
    assert trainer.train().global_step == 2


def rows(*runs):
    """Train on packed rows. A run is its name, its batches for an update, and any checkpoint.

    From a run named "older" on, the Trainer has no `_run_epoch`.
    """
    from transformers import TrainingArguments

    from torchdata_ext import PackCollate
    from torchdata_ext.integrations import LoaderTrainer

    class Model(torch.nn.Linear):
        def forward(self, input_ids, cu_seqlens, position_ids, use_cache):
            log(name, indices=input_ids[0, cu_seqlens[:-1]].tolist())
            return {"loss": super().forward(torch.ones(1)).sum()}

    samples = [{"input_ids": [k, k]} for k in range(42)]  # 21 rows, of which two ranks split one.
    options = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    for run in runs:
        name, accumulated, checkpoint = run.split(":")
        if name == "older":
            remove_the_trainers_epoch_method()
        batches = BucketBatchSampler([2] * 42, max_batch_length=4, pack=True)
        loader = DataLoader(samples, batch_sampler=batches, collate_fn=PackCollate())
        arguments = TrainingArguments(
            name,
            num_train_epochs=2,
            save_steps=1,
            gradient_accumulation_steps=int(accumulated),
            **options,
        )
        try:
            LoaderTrainer(Model(1, 1), arguments, train_loader=loader).train(checkpoint or None)
        except ValueError as error:
            log(name, error=str(error))


def remove_the_trainers_epoch_method():
    """Leave a subclass no way into the Trainer's epoch, as in 4.57."""
    from transformers import Trainer, trainer

    source = textwrap.dedent(inspect.getsource(Trainer._inner_training_loop))
    exec(source.replace("self._run_epoch(", "self._inlined("), vars(trainer), found := {})
    Trainer._inner_training_loop = found["_inner_training_loop"]
    Trainer._inlined = Trainer._run_epoch
    del Trainer._run_epoch


def remove_the_trainers_hook():
    """Make the Trainer call Accelerate's function by its name in `transformers.trainer`, as 5.17
    does.
    """
    from transformers import Trainer, trainer

    source = textwrap.dedent(inspect.getsource(Trainer._run_epoch))
    exec(
        source.replace("self.get_resumed_dataloader(", "skip_first_batches("),
        vars(trainer),
        found := {},
    )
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
        options = {
            "use_cpu": True,
            "num_train_epochs": 3,
            "report_to": "none",
            "disable_tqdm": True,
        }
        options["accelerator_config"] = {"dispatch_batches": bool(variant)}
        arguments = TrainingArguments(
            run, save_steps=steps + 2, ddp_find_unused_parameters=False, **options
        )
        LoaderTrainer(model, arguments, train_loader=loader).train(
            f"{order}/checkpoint-{steps + 2}" if resume else None
        )

    for order in TRAINER_ORDERS:
        fit(order, order, False)
        fit(f"{order}-middle", order, True)
        # As in a checkpoint that has no state of the loader.
        for path in Path(order).glob(f"checkpoint-*/loader_state_{RANK}.pth"):
            path.unlink()
        if dist.is_initialized():
            dist.barrier()
        fit(f"{order}-stateless", order, True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    leave_the_group()
