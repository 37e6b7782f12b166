"""A loader's settings at one moment. Most of its attributes can be reassigned, so each `iter()` reads them afresh."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from torchdata_ext.compat import torch_private
from torchdata_ext.loader.options import AutoWorkers, LoaderOptions
from torchdata_ext.loader.transport.records import LoadedStates, WorkerJob


@dataclass(frozen=True)
class Settings:
    """torch's arguments and our options, as the layers below the `DataLoader` class see them."""

    loader: data.DataLoader[Any]
    options: LoaderOptions

    @property
    def iterable(self) -> bool:
        return isinstance(self.loader.dataset, data.IterableDataset)

    @property
    def auto(self) -> bool:
        return isinstance(self.loader.num_workers, AutoWorkers)

    @property
    def batched(self) -> bool:
        return self.loader.batch_sampler is not None

    @property
    def generator(self) -> torch.Generator | None:
        return self.loader.generator

    def index_sampler(self) -> Any:
        """Return what gives each batch's indices. For an iterable dataset, that is only the batch's size."""
        return (
            itertools.repeat(self.loader.batch_size or 1) if self.iterable else torch_private.index_sampler(self.loader)
        )

    def job(self, base_seed: int, loads: LoadedStates) -> WorkerJob:
        loader = self.loader
        return WorkerJob(
            loader.dataset,
            loader.collate_fn,
            loader.worker_init_fn,
            batched=self.batched,
            batch_size=loader.batch_size or 1,
            iterable=self.iterable,
            drop_last=loader.drop_last,
            num_workers=int(loader.num_workers),
            base_seed=base_seed,
            on_error=self.options.on_error,
            memory_limit=self.options.worker_memory_limit,
            concurrency=self.options.concurrency,
            persistent=loader.persistent_workers,
            loads=loads,
        )
