"""Evaluating on one of our loaders in the Trainer.

Its loop takes all batches to be of one size, and in order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchdata_ext.batching.planner import Planner
from torchdata_ext.batching.plans import PlannedSampler
from torchdata_ext.compose.tree import map_leaves
from torchdata_ext.loader.history import config_of


class Evaluation:
    """This gathers a model's results on a loader, weighing samples alike, in dataset order."""

    def __init__(self, accelerator: Any, loader: Any, prepared: Any) -> None:
        self._accelerator = accelerator
        self.loader = loader
        self.prepared = prepared
        self._loss_rows: int | None = None
        self._planner: Planner | None = None
        self._share, self._shares = 0, 1
        sampler = config_of(prepared.base_dataloader).index_sampler
        if isinstance(sampler, PlannedSampler):
            self._planner = sampler._core
            self._share, self._shares = self._planner.rank_and_count()
            if self._shares > 1 and not self._planner.even:
                raise ValueError(
                    "The Trainer gathers after each step, so every rank needs as many. Leave out "
                    "even=False."
                )

    def restarted(self) -> Any:
        """Return the prepared loader at epoch 0, so that every evaluation has the same batches."""
        self.prepared.set_epoch(0)
        return self.prepared

    def expect_loss(self, rows: int | None) -> None:
        """Note that the next thing to be gathered is the loss of a batch with so many samples."""
        self._loss_rows = rows

    def gathering_by(self, usual: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return the function to gather with, in place of the Trainer's `usual` one."""

        def gather(values: Any) -> Any:
            if self._loss_rows is not None:  # The Trainer has repeated it for its own batch size.
                values, self._loss_rows = values[:1].repeat(self._loss_rows), None
            if self._planner is None:
                return usual(values)
            if self._shares == 1:
                return values
            return map_leaves(self._gather_unlike, values)

        return gather

    def _gather_unlike(self, tensor: Any) -> Any:
        """Gather tensors whose rows differ in number, from one rank of each replica."""
        accelerator = self._accelerator
        if not isinstance(tensor, torch.Tensor) or not tensor.ndim:
            return tensor
        own = torch.tensor([[self._share, len(tensor)]], device=tensor.device)
        padded = accelerator.gather(accelerator.pad_across_processes(tensor))
        parts = padded.chunk(accelerator.num_processes)
        shares = {}
        for (share, rows), part in zip(accelerator.gather(own).tolist(), parts, strict=True):
            shares[share] = part[:rows]
        return torch.cat([shares[share] for share in sorted(shares)])

    def in_dataset_order(self, output: Any) -> Any:
        """Return the loop's output in the dataset's order, if our sampler gave each sample once."""
        if self._planner is None or output.predictions is None:
            return output
        order = self._planner.order_over_ranks(0)
        rows = np.argsort(order)
        if not np.array_equal(order[rows], np.arange(len(order))):
            return output

        def reordered(values: Any) -> Any:
            has_rows = isinstance(values, np.ndarray) and values.shape[:1] == rows.shape
            return values[rows] if has_rows else values

        predictions, labels = map_leaves(reordered, (output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels)
