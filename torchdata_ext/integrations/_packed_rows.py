"""What the Trainer must know of packed rows: their counts, and whether a model can take them.

A model that doesn't keep a row's samples apart would train on a wrong loss, with no error. Its name
doesn't tell, since that depends on its attention and on the release of transformers, so we try it.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers.trainer_pt_utils import find_batch_size

from torchdata_ext.batching.fields import IGNORED_LABEL

_WATCHED_TOKENS = 4  # A sample's first tokens depend most on what comes before it.
_ROUNDINGS = 8
_LEAST_TOLERANCE = 1e-4


def _is_packed_row(batch: Any) -> bool:
    return isinstance(batch, Mapping) and "cu_seqlens" in batch and "position_ids" in batch


def samples_in(batch: Any) -> int | None:
    """Count the samples of any batch, packed or not."""
    if isinstance(batch, Mapping) and "cu_seqlens" in batch:  # One row has them all.
        return len(batch["cu_seqlens"]) - 1
    return find_batch_size(batch)


def labels_in_row(batch: Any) -> int | None:
    """Count the labels that a packed row's loss is the mean over, if each token has one."""
    if not _is_packed_row(batch):
        return None
    labels = batch.get("shift_labels", batch.get("labels"))
    if not isinstance(labels, torch.Tensor) or labels.shape[:2] != batch["position_ids"].shape:
        return None
    return int((labels != IGNORED_LABEL).sum())


class PackedRowCheck:
    """This tries a model on the first row with several samples, which takes two forward passes.

    All ranks must show it their batches in step, since a sharded model gathers its weights in each
    pass.
    """

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._has_passed = False

    def check(self, model: torch.nn.Module, batch: Any) -> None:
        """Raise if the batch is a packed row, whose samples the model can't take as if apart."""
        if self._has_passed or not _is_packed_row(batch) or "input_ids" not in batch:
            return
        bare = self._accelerator.unwrap_model(model)
        if not hasattr(bare, "get_input_embeddings"):  # It isn't one of transformers'.
            return
        if _skips_positions(bare):
            raise _refusal(bare, "it doesn't count positions from 0")
        bounds = batch["cu_seqlens"].unique().tolist()
        if not self._on_any_rank(len(bounds) > 2):
            return
        if self._on_any_rank(self._change(model, batch, bounds) > self._tolerance(model)):
            raise _refusal(bare, "one sample's tokens change the next one's logits")
        self._has_passed = True

    def _on_any_rank(self, holds: bool) -> bool:
        own = torch.tensor([float(holds)], device=self._accelerator.device)
        return bool(self._accelerator.gather(own).any())

    def _change(self, model: torch.nn.Module, batch: Any, bounds: list[int]) -> float:
        """Return by what share the second sample's logits change, or 0 if there are none."""
        tokens = batch["input_ids"]
        others = tokens.clone()
        first, watched = bounds[1], slice(0)
        others[0, :first] = (tokens[0, :first] + 1) % (tokens.max() + 1)
        if len(bounds) > 2:
            watched = slice(first, min(first + _WATCHED_TOKENS, bounds[2]))
        with torch.no_grad(), _evaluating(model):
            before = _logits(model, batch, watched)
            after = _logits(model, {**batch, "input_ids": others}, watched)
        if not before.numel():
            return 0.0
        # The median, since rounding may send a single token to another expert.
        return float(((after - before).norm(dim=-1) / before.norm(dim=-1)).median())

    def _tolerance(self, model: torch.nn.Module) -> float:
        """Return the change that rounding may cause, where tokens share a product or a scale."""
        mixed = {"no": torch.float32, "fp16": torch.float16}
        dtypes = {mixed.get(self._accelerator.mixed_precision, torch.bfloat16)}
        for weight in model.parameters():
            is_quantised = weight.element_size() < 2
            dtypes.add(torch.bfloat16 if is_quantised else weight.dtype)
        if self._accelerator.device.type != "cpu":
            dtypes.add(torch.float16)  # TF32 has as many bits.
        steps = [torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point]
        return max(_ROUNDINGS * max(steps), _LEAST_TOLERANCE)


def _skips_positions(model: torch.nn.Module) -> bool:
    """Tell whether a model keeps its first positions for padding, as RoBERTa does."""
    tables = (part for name, part in model.named_modules() if name.endswith("position_embeddings"))
    return any(getattr(table, "padding_idx", None) is not None for table in tables)


def _refusal(model: torch.nn.Module, reason: str) -> ValueError:
    return ValueError(
        f"{type(model).__name__} would give a wrong loss for packed rows, since {reason}. Use "
        "PadCollate, and leave pack=True out of the sampler."
    )


def _logits(model: torch.nn.Module, batch: Any, watched: slice) -> torch.Tensor:
    """Return some tokens' centred logits, or nothing unless the model gives them for each token."""
    logits = getattr(model(**batch), "logits", None)
    if not isinstance(logits, torch.Tensor) or logits.shape[:-1] != batch["input_ids"].shape:
        return torch.empty(0)
    some = logits[0, watched].float().nan_to_num(neginf=0)
    return some - some.mean(dim=-1, keepdim=True)


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turn off dropout, and then give each part the mode that it had."""
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for part, is_training in modes.items():
            part.training = is_training
