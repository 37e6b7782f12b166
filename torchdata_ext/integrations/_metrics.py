"""Making Accelerate's `gather_for_metrics` give each sample of a `DistributedSampler` once.

That sampler evens out the ranks by repeating a sample at the end of the last few ranks' shares.
Accelerate can only cut off the end of what it has gathered, which isn't where those are, so we take
them out after it.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch.utils import data

from torchdata_ext.compat import accelerate_private

_ATTRIBUTE = "_torchdata_ext_last_step"


class _LastStep(NamedTuple):
    """An epoch's last step has `size` samples on each of `ranks` ranks, and `repeats` of all these
    came before.
    """

    ranks: int
    size: int
    repeats: int

    def without_repeats(self, gathered: Any) -> Any:
        if getattr(gathered, "ndim", 1) == 0 or len(gathered) != self.ranks * self.size:
            return gathered  # It doesn't have one row for each sample.
        repeated = {
            (rank + 1) * self.size - 1 for rank in range(self.ranks - self.repeats, self.ranks)
        }
        rows = [row for row in range(len(gathered)) if row not in repeated]
        return (
            gathered[rows]
            if isinstance(gathered, torch.Tensor)
            else [gathered[row] for row in rows]
        )


def trim_metrics(accelerator: Any, prepared: Any, loader: data.DataLoader[Any]) -> None:
    """Make `gather_for_metrics` leave out what `loader`'s sampler repeats while `prepared` runs,
    and nothing else.
    """
    accelerate_private.keep_last_step_whole(prepared)
    if (step := _last_step(loader)) is not None:
        vars(prepared)[_ATTRIBUTE] = step
        accelerator.gather_for_metrics = functools.partial(_gather_for_metrics, accelerator)


def _last_step(loader: data.DataLoader[Any]) -> _LastStep | None:
    """Return None unless torch's own samplers put repeats into the last step."""
    batches: Any = loader.batch_sampler
    if (
        type(batches) is not data.BatchSampler
        or type(batches.sampler).__iter__ is not data.DistributedSampler.__iter__
    ):
        return None
    sampler: Any = batches.sampler
    repeats, partial = (
        sampler.total_size - len(sampler.dataset),
        sampler.num_samples % batches.batch_size,
    )
    if repeats <= 0 or (partial and batches.drop_last):
        return None
    return _LastStep(sampler.num_replicas, partial or batches.batch_size, repeats)


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    from accelerate.utils import recursively_apply

    gathered = type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    state = accelerator.gradient_state
    if (
        not state.end_of_dataloader
        or (step := vars(state.active_dataloader).get(_ATTRIBUTE)) is None
    ):
        return gathered
    if not use_gather_object:
        # Accelerate has then gathered it as a list of objects.
        with contextlib.suppress(TypeError):
            return recursively_apply(step.without_repeats, gathered, error_on_other_type=True)
    return step.without_repeats(gathered)
