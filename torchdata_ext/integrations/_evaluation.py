"""Evaluating on one of our loaders in the Trainer.

Its loop takes all batches to be of one size and in order, and every rank to have as many. So we
list the batches that one process would get, and the ranks take turns at them. A rank that has none
for the last step repeats the first, and what it finds there is left out.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object
from torch.utils import data
from transformers import EvalPrediction

from torchdata_ext.batching.padding import without_fixed_shapes
from torchdata_ext.batching.plans import PlannedSampler, sharded_copy
from torchdata_ext.compose.tree import map_leaves
from torchdata_ext.integrations._accelerate import prepare_loader, wrap_unsharded
from torchdata_ext.loader.dataloader import DataLoader
from torchdata_ext.loader.history import config_of
from torchdata_ext.loader.order.samplers import is_sharded_by_rank, sampler_chain
from torchdata_ext.system.ranks import replica_and_count


def check_eval_loader(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        kind = type(loader)
        raise TypeError(
            "eval_loader must be one torchdata_ext DataLoader, not a "
            f"{kind.__module__}.{kind.__name__}."
        )
    if config_of(loader).on_error == "skip":
        raise ValueError(
            "A loader with on_error='skip' can't be evaluated on, since its predictions would no "
            "longer line up with the dataset. Give it on_error='retry', and leave bad samples out "
            "of its dataset."
        )


class Evaluation:
    """This shares out a loader's batches and gathers the results, with each sample once."""

    def __init__(self, accelerator: Any, loader: DataLoader[Any], gathers_objects: bool) -> None:
        check_eval_loader(loader)
        self._accelerator = accelerator
        self._gathers_objects = gathers_objects
        self.loader = loader
        self._sampler = _unsharded_sampler(accelerator, loader, gathers_objects)
        """What gives the batches of all ranks, or None if Accelerate shares them out."""
        self._share, self._shares = _share_for(config_of(loader).index_sampler)
        self._batches: list[Any] = []
        self._own_batches: list[Any] = []
        self._steps = 0
        self._loss_samples: int | None = None
        self._row_losses: list[tuple[float, int]] = []
        """The mean loss and the number of labels of each packed row that this rank has had."""
        plain = copy.copy(loader)
        plain.collate_fn = without_fixed_shapes(loader.collate_fn)
        if self._sampler is None:
            self.prepared = prepare_loader(accelerator, plain)
        else:
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            vars(plain).update({name: self._own_batches, "in_order": True})
            self.prepared = wrap_unsharded(accelerator, plain)

    @property
    def has_a_share_for_each_rank(self) -> bool:
        return bool(self._shares == self._accelerator.num_processes)

    def restarted(self) -> Any:
        """Return the prepared loader at epoch 0, so that every evaluation has the same batches."""
        self._steps, self._row_losses = 0, []
        self.prepared.set_epoch(0)
        if self._sampler is not None:
            self.prepared.base_dataloader.set_epoch(0)
            with torch.random.fork_rng(devices=[]):  # Torch's samplers shuffle by this stream.
                torch.default_generator.manual_seed((self.loader.seed or 0) % 2**64)
                self._share_out(list(self._sampler))
        return self.prepared

    def _share_out(self, batches: list[Any]) -> None:
        if self._shares > 1:  # Each rank may have shuffled in its own way.
            (batches,) = broadcast_object_list([batches])
        self._batches = batches
        fillers = batches[:1] * (-len(batches) % self._shares)
        self._own_batches[:] = (batches + fillers)[self._share :: self._shares]

    def note_step(self, samples: int | None) -> None:
        """Count a step. If `samples` is given, the next thing to be gathered is their loss."""
        self._steps += 1
        self._loss_samples = samples

    def note_row(self, loss: float, labels: int) -> None:
        """Note the mean loss of the latest step's packed row, which has so many labels."""
        self._row_losses.append((loss, 0 if self._is_at_filler() else labels))

    def loss_for_each_label(self) -> float | None:
        """Return the mean loss over the labels of all ranks' packed rows, if there were any."""
        if not self._row_losses:
            return None
        # A row without labels has a loss of NaN.
        rows = [(loss, labels) for loss, labels in gather_object(self._row_losses) if labels]
        if not rows:
            return None
        return sum(loss * labels for loss, labels in rows) / sum(labels for _, labels in rows)

    def _is_at_filler(self) -> bool:
        """Whether the latest step's batch was a repeat, since this rank had none left."""
        if self._sampler is None:
            return False
        return (self._steps - 1) * self._shares + self._share >= len(self._batches)

    def gather(self, values: Any) -> Any:
        """Return the latest step's values from all ranks."""
        if self._loss_samples is not None:  # The Trainer has repeated it for its own batch size.
            values, self._loss_samples = values[:1].repeat(self._loss_samples), None
        if self._sampler is None:
            return self._accelerator.gather_for_metrics(values, self._gathers_objects)
        if self._shares == 1:
            return values
        return map_leaves(self._gather_unlike, values)

    def _gather_unlike(self, tensor: Any) -> Any:
        """Gather tensors whose rows differ in number, from one rank of each replica."""
        accelerator = self._accelerator
        if not isinstance(tensor, torch.Tensor) or not tensor.ndim:
            return tensor
        own_rows = 0 if self._is_at_filler() else len(tensor)
        own = torch.tensor([[self._share, own_rows]], device=tensor.device)
        padded = accelerator.gather(accelerator.pad_across_processes(tensor))
        parts = padded.chunk(accelerator.num_processes)
        shares = {}
        for (share, rows), part in zip(accelerator.gather(own).tolist(), parts, strict=True):
            shares[share] = part[:rows]
        return torch.cat([shares[share] for share in sorted(shares)])

    def scoring_by(self, compute_metrics: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return a function that hands `compute_metrics` the results in the dataset's order."""

        def score(found: Any) -> Any:
            parts = (found.predictions, found.label_ids, found.inputs, found.losses)
            return compute_metrics(EvalPrediction(*self.in_dataset_order(parts)))

        return score

    def in_dataset_order(self, results: Any) -> Any:
        """Return the results in the dataset's order, if the loader has one of our samplers."""
        if not isinstance(self._sampler, PlannedSampler):
            return results
        order = np.fromiter(itertools.chain.from_iterable(self._batches), np.int64)
        rows = np.argsort(order, kind="stable")

        def reordered(values: Any) -> Any:
            has_rows = isinstance(values, np.ndarray) and values.shape[:1] == rows.shape
            return values[rows] if has_rows else values

        return map_leaves(reordered, results)


def _unsharded_sampler(accelerator: Any, loader: DataLoader[Any], gathers_objects: bool) -> Any:
    """Return what gives the loader's batches as one process would get them, or else None."""
    if isinstance(loader.dataset, data.IterableDataset):
        return None
    sampler: Any = config_of(loader).index_sampler
    if isinstance(sampler, PlannedSampler):
        sampler._core.check_covers(loader.dataset)
        whole = sharded_copy(sampler, 0, 1)
        whole._core.lend_seed(loader.seed or 0)
        whole.set_epoch(0)
        return whole
    if gathers_objects:
        return None
    shared: Any = getattr(sampler, "sampler", None)
    if type(sampler) is data.BatchSampler and type(shared) is data.DistributedSampler:
        samples = data.DistributedSampler[int](shared.dataset, 1, 0, shared.shuffle, shared.seed)
        return data.BatchSampler(samples, sampler.batch_size, sampler.drop_last)
    if is_sharded_by_rank(sampler_chain(sampler)):
        return None
    if accelerator.split_batches or accelerator.dispatch_batches:
        return None
    return sampler


def _share_for(sampler: Any) -> tuple[int, int]:
    """Return which share of the batches is this rank's, and how many shares there are."""
    if isinstance(sampler, PlannedSampler) and not sampler._core.needs_sharding:
        return sampler._core.rank_and_count()
    return replica_and_count()
