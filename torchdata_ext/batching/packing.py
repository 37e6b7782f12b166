"""Collating samples end to end, in one row."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from torchdata_ext.batching.arrays import Ragged, as_arrays
from torchdata_ext.batching.fields import (
    IGNORED_LABEL,
    Field,
    add_field,
    all_read,
    checked_utterances,
    for_field,
    holds_numbers,
    holds_segments,
    model_arguments,
    stays_a_list,
)
from torchdata_ext.batching.limits import check_count
from torchdata_ext.compose import fetch
from torchdata_ext.compose.batch_dataset import Pending
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import listing
from torchdata_ext.core.pickles import pickled_by_public_name

_TOKENS = ("input_ids", "inputs_embeds")
"""These mark a batch for a language model of transformers."""

_LABELS = ("labels", "shift_labels")


@pickled_by_public_name
class PackCollate:
    """A collate function that joins samples end to end in one row, with no padding between them.

    Use it with `BucketBatchSampler(pack=True)`. Samples are dicts. Each array field is joined along
    its first axis, as `[1, total, ...]`, and other fields collate as in torch, with an item for
    each sample. The model has to keep the samples apart, by two new fields that describe the first
    joined one:

    - `position_ids`, `[1, total]`, counts from 0 in each sample, and is 0 in any padding.
    - `cu_seqlens`, int32, has each sample's start and then the last one's end, before any padding.

    Each further joined field gains `<name>_lengths`.

    A batch with `input_ids` or `inputs_embeds` is instead taken to be the arguments of a language
    model of transformers, so that `model(**batch)` gives the loss of the samples apart. It has no
    lengths, `sample_rate` or `text` of strings. The first of each sample's `labels` becomes -100,
    or the sample before would be trained to predict it. Labels that are shifted already go in
    `shift_labels`, which those models use only if `labels` is there too. An `attention_mask` is
    left out and `use_cache=False` is added, since with a mask or a cache those models attend across
    samples.

    Not every model finds the samples from `position_ids`, and **one that doesn't gives a wrong
    loss**. `LoaderTrainer` tries the model and refuses such a one, but a loop of your own gets no
    error. In transformers 5.27, Llama, Mistral, Mixtral, Qwen 2 and 3, Gemma, Phi, OLMo, Falcon,
    GPT-2, GPT-NeoX and OPT take packed rows. BLOOM, MPT, BART, recurrent and hybrid models such as
    Mamba, RWKV and Jamba, and most encoders, such as RoBERTa, DeBERTa and ModernBERT, don't; give
    those `PadCollate`. For any other model or release, check in `eval()` mode that a row's last
    sample gets the logits that it gets alone. A head that gives one result for each row, as for
    classification, can't take packed rows.

    Args:
        fields: The keys to join. By default, every array with at least one axis and every list of
            numbers, in the samples' order. `input_ids` or `inputs_embeds` always comes first.
        length: Pad each joined field to this length, for one fixed shape, or a mapping from field
            to length. A longer row is an error, and is never cut.
        pad_value: One value, or a mapping from field to value, with 0 for the rest. Signed integer
            `labels` and `shift_labels` are padded with -100, unless the mapping names them.
    """

    def __init__(
        self,
        fields: Field | Iterable[Field] | None = None,
        *,
        length: int | Mapping[Field, int] | None = None,
        pad_value: float | Mapping[Field, float] = 0,
    ) -> None:
        for one in length.values() if isinstance(length, Mapping) else [length]:
            check_count("length", one)
        if isinstance(fields, Field):
            fields = [fields]
        self._fields = None if fields is None else list(fields)
        self._length, self._pad_value = length, pad_value

    def __call__(self, samples: Sequence[Any]) -> dict[Any, Any]:
        """Collate a list of samples into one row."""
        if not isinstance(samples[0], Mapping):
            raise TypeError(
                "PackCollate needs samples that are dicts, such as {'input_ids': tokens}, since it "
                f"adds fields. These are of type {type(samples[0]).__name__}."
            )
        samples = checked_utterances(samples)
        is_for_a_model = _has_tokens(samples[0])
        if is_for_a_model and "attention_mask" in samples[0]:
            _check_unpadded(samples)
        joined = {name: _measured(samples, name) for name in self._names(samples[0])}
        batch = {}
        for name in samples[0]:
            if is_for_a_model and name == "attention_mask":
                continue
            if name in joined:
                batch[name] = self._join(name, joined[name])
            else:
                batch[name] = _stacked(samples, name)
        first, *others = joined
        bounds = np.append(0, np.cumsum(joined[first].lengths)).astype(np.int32)
        added: dict[str, Any] = {
            "position_ids": _positions(bounds, batch[first].shape[1]),
            "cu_seqlens": torch.from_numpy(bounds),
        }
        if is_for_a_model:
            _check_labels(joined, joined[first])
            if "labels" in joined:
                _ignore_first_labels(batch["labels"], bounds)
            added["use_cache"] = False
        else:
            added |= {f"{name}_lengths": torch.tensor(joined[name].lengths) for name in others}
        for name, value in added.items():
            add_field(batch, samples[0], name, value, "packing")
        return model_arguments(batch) if is_for_a_model else batch

    __call__.takes_pending = True  # type: ignore[attr-defined]

    def _names(self, sample: Mapping[Any, Any]) -> list[Any]:
        """Return the fields to join, and refuse options that name fields which samples lack."""
        there = listing(list(sample), len(sample))
        for option in (self._fields, self._length, self._pad_value):
            named = option if isinstance(option, list | Mapping) else ()
            for name in named:
                if name not in sample:
                    raise ValueError(
                        f"PackCollate was given the field {name!r}, but samples have {there}."
                    )
        names = self._fields
        if names is None:
            names = [name for name, value in sample.items() if _is_sequence(value)]
            names = [name for name in names if not holds_segments(name, sample[name])]
        if _has_tokens(sample):
            # The model reads `position_ids` as those of its tokens.
            tokens = [name for name in _TOKENS if name in sample]
            others = [name for name in names if name not in (*_TOKENS, "attention_mask")]
            names = tokens + others
        if not names:
            raise ValueError(f"PackCollate has no array to join. Samples have {there}.")
        return names

    def _join(self, name: Field, ragged: Ragged) -> torch.Tensor:
        total = sum(ragged.lengths)
        width = for_field(self._length, name, None) or total
        if total > width:
            raise ValueError(
                f"This batch's {name!r} is {total:,} long, over PackCollate's length={width}. Give "
                "the sampler pack=True, this field's exact lengths, and a max_batch_length of no "
                "more than that."
            )
        value = for_field(self._pad_value, name, 0)
        is_named = isinstance(self._pad_value, Mapping) and name in self._pad_value
        if name in _LABELS and not is_named and _holds_classes(ragged):
            value = IGNORED_LABEL
        return ragged.joined(width, value, f"field {name!r}")


def _has_tokens(sample: Mapping[Any, Any]) -> bool:
    return any(name in sample for name in _TOKENS)


def _is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biufc"
    if isinstance(value, torch.Tensor):
        return value.ndim > 0
    return isinstance(value, Pending) or (isinstance(value, list) and holds_numbers(value))


def _measured(samples: Sequence[Any], name: Field) -> Ragged:
    """Return a field's arrays, after checking that only their first axis varies."""
    values = [sample[name] for sample in samples]
    if any(value is None for value in values):
        raise ValueError(f"Some samples have no {name!r} to join. Name the others in fields=.")
    items = as_arrays(values)
    shapes = [tuple(item.shape) for item in items]
    for shape in shapes:
        if not shape:
            raise ValueError(
                f"Can't join field {name!r}, which has no axis. Leave it out of fields."
            )
        if shape[1:] != shapes[0][1:]:
            raise RuntimeError(
                f"Can't join field {name!r} along its first axis: shapes {shapes[0]} and {shape} "
                "differ elsewhere. Transpose it, so that time comes first, or squeeze out a "
                "batch axis of 1."
            )
    return Ragged(items, 0, [shape[0] for shape in shapes])


def _stacked(samples: Sequence[Any], name: Field) -> Any:
    values = all_read([sample[name] for sample in samples])
    if stays_a_list(name, values):
        return values
    if _is_sequence(values[0]) and len(set(map(len, values))) > 1:
        raise RuntimeError(f"Field {name!r} varies in length. To join it, add it to fields=.")
    return default_collate(values)


def _positions(bounds: Array, width: int) -> torch.Tensor:
    positions, total = fetch.empty((1, width), np.dtype(np.int64)), bounds[-1]
    positions[0, :total] = np.arange(total) - np.repeat(bounds[:-1], np.diff(bounds))
    positions[0, total:] = 0  # Counting on could pass the last position that the model has.
    return torch.as_tensor(positions)


def _holds_classes(ragged: Ragged) -> bool:
    """Whether the items are signed integers, and so can hold the label that losses leave out."""
    dtype = ragged.items[0].dtype
    return isinstance(dtype, np.dtype) and dtype.kind == "i"


def _check_unpadded(samples: Sequence[Any]) -> None:
    if not all(np.all(np.asarray(sample["attention_mask"])) for sample in samples):
        raise ValueError(
            "A sample's attention_mask has zeros, so its padding would be packed as data. Tokenize "
            "without padding."
        )


def _check_labels(joined: Mapping[Any, Ragged], tokens: Ragged) -> None:
    """Refuse labels that would slip against their tokens from the second sample on."""
    for name in _LABELS:
        labels = joined.get(name)
        if labels is not None and (labels.lengths != tokens.lengths or not _holds_classes(labels)):
            raise ValueError(
                f"In a packed row, {name!r} must be signed integers, with one for each token. "
                "Convert them to int64, and give -100 to tokens that have no label."
            )


def _ignore_first_labels(labels: torch.Tensor, bounds: Array) -> None:
    """Keep a causal model's loss from predicting each sample's first token from its neighbour."""
    starts = bounds[:-1][np.diff(bounds) > 0]
    labels[0, torch.from_numpy(starts)] = IGNORED_LABEL
