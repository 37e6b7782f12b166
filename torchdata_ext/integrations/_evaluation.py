"""Evaluating on one of our loaders in the Trainer, whose loop takes all batches to be of one size
and in order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchdata_ext.batching import plans
from torchdata_ext.compose.tree import map_leaves
from torchdata_ext.loader.history import config_of


class Evaluation:
    """This gathers what the model gives for a loader's batches, weighing samples alike, in the
    dataset's order.
    """

    def __init__(self, accelerator: Any, loader: Any, prepared: Any) -> None:
        self._accelerator, self.loader, self.prepared = accelerator, loader, prepared
        sampler = config_of(prepared.base_dataloader).index_sampler
        self._planner = sampler._core if isinstance(sampler, plans.PlannedSampler) else None
        self._loss_rows: int | None = None
        self._shares = 1 if self._planner is None else self._planner.rank_and_count()[1]
        if self._planner is not None and self._shares > 1 and not self._planner.even:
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
            return values if self._shares == 1 else map_leaves(self._gather_unlike, values)

        return gather

    def _gather_unlike(self, tensor: Any) -> Any:
        """Gather tensors whose number of rows differs between ranks, from one rank of
        each replica.
        """
        accelerator = self._accelerator
        if not isinstance(tensor, torch.Tensor) or not tensor.ndim:
            return tensor
        assert self._planner is not None
        own = torch.tensor([[self._planner.rank_and_count()[0], len(tensor)]], device=tensor.device)
        padded = accelerator.gather(accelerator.pad_across_processes(tensor)).chunk(
            accelerator.num_processes
        )
        shares = {
            share: part[:rows]
            for (share, rows), part in zip(accelerator.gather(own).tolist(), padded, strict=True)
        }
        return torch.cat([shares[share] for share in sorted(shares)])

    def in_dataset_order(self, output: Any) -> Any:
        """Return the loop's output with its rows in the dataset's order, if our sampler gave each
        sample once.
        """
        if self._planner is None or output.predictions is None:
            return output
        order = self._planner.order_over_ranks(0)
        rows = np.argsort(order)
        if not np.array_equal(order[rows], np.arange(len(order))):
            return output

        def reordered(values: Any) -> Any:
            return (
                values[rows]
                if isinstance(values, np.ndarray) and values.shape[:1] == rows.shape
                else values
            )

        predictions, labels = map_leaves(reordered, (output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels)
