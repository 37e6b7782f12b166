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
    """This is an epoch's last step: `size` samples on each of `ranks`, with `repeats` in all."""

    ranks: int
    size: int
    repeats: int

    def without_repeats(self, gathered: Any) -> Any:
        if getattr(gathered, "ndim", 1) == 0 or len(gathered) != self.ranks * self.size:
            return gathered  # It doesn't have one row for each sample.
        last_ranks = range(self.ranks - self.repeats, self.ranks)
        repeated = {(rank + 1) * self.size - 1 for rank in last_ranks}
        rows = [row for row in range(len(gathered)) if row not in repeated]
        if isinstance(gathered, torch.Tensor):
            return gathered[rows]
        return [gathered[row] for row in rows]


def trim_metrics(accelerator: Any, prepared: Any, loader: data.DataLoader[Any]) -> None:
    """Make `gather_for_metrics` leave out just what the sampler repeats, while `prepared` runs."""
    accelerate_private.keep_last_step_whole(prepared)
    step = _last_step(loader)
    if step is not None:
        vars(prepared)[_ATTRIBUTE] = step
        accelerator.gather_for_metrics = functools.partial(_gather_for_metrics, accelerator)


def _last_step(loader: data.DataLoader[Any]) -> _LastStep | None:
    """Return None unless torch's own samplers put repeats into the last step."""
    batches: Any = loader.batch_sampler
    if type(batches) is not data.BatchSampler:
        return None
    sampler: Any = batches.sampler
    if type(sampler).__iter__ is not data.DistributedSampler.__iter__:
        return None
    repeats = sampler.total_size - len(sampler.dataset)
    partial = sampler.num_samples % batches.batch_size
    if repeats <= 0 or (partial and batches.drop_last):
        return None
    return _LastStep(sampler.num_replicas, partial or batches.batch_size, repeats)


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    from accelerate.utils import recursively_apply

    gathered = type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    state = accelerator.gradient_state
    step = vars(state.active_dataloader).get(_ATTRIBUTE) if state.end_of_dataloader else None
    if step is None:
        return gathered
    if not use_gather_object:
        # With anything but tensors in it, Accelerate has gathered it as a list of objects.
        with contextlib.suppress(TypeError):
            return recursively_apply(step.without_repeats, gathered, error_on_other_type=True)
    return step.without_repeats(gathered)
