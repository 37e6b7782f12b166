"""Collating samples of different lengths."""

import copy
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from torchdata_ext.batching.arrays import Ragged, as_arrays, mask_of
from torchdata_ext.batching.buckets import BucketBatchSampler
from torchdata_ext.batching.fields import (
    IGNORED_LABEL,
    Field,
    add_field,
    all_read,
    checked_utterances,
    for_field,
    holds_numbers,
    is_for_a_model,
    model_arguments,
    stays_a_list,
)
from torchdata_ext.batching.packing import PackCollate
from torchdata_ext.batching.shapes import Shape, Shapes, checked_scale
from torchdata_ext.compose import unpadded
from torchdata_ext.compose.batch_dataset import Pending
from torchdata_ext.core.display import listing
from torchdata_ext.core.pickles import pickled_by_public_name, upgrade
from torchdata_ext.system.memory import round_up

_CHANNELS_AND_SAMPLES = ((2, 2), (8, 1280), (64, 8192))
"""Up to this many rows beside more than that many columns are audio channels, not features."""

_WHISPER_SHAPES = ((80, 3000), (128, 3000))

_BESIDE_TOKENS = ("attention_mask", "token_type_ids", "position_ids", "labels")
"""These fields often have an item for each of the `input_ids`."""


class _Collation(NamedTuple):
    """This is one pass over a batch's samples.

    It notes the fields that it has `seen` and `masked`, and pads to `shape` if given. Fixed shapes
    take two passes, of which the first only measures.
    """

    seen: set[Field | None]
    masked: set[Field]
    shape: Shape | None = None
    lengths: dict[Field | None, list[int]] | None = None
    """If given, the pass pads nothing, and only notes each padded field's lengths here."""

    def rows(self, samples: int) -> int:
        """Return the rows in a batch of so many samples, with any that fill a fixed shape."""
        return samples if self.shape is None else self.shape.rows


@pickled_by_public_name
class PadCollate:
    """A collate function that pads arrays to the longest in the batch, and gives their lengths.

    A dict gains `<name>_lengths`. In a tuple or a bare sample, a padded field becomes a
    `(padded, lengths)` pair. Other fields collate as in torch, except that one which is None
    anywhere in the batch becomes a list. So do `segments` and `supervisions` that are lists of
    dicts.

    Args:
        fields: The keys or tuple positions to pad. By default, every array with at least one axis,
            and every list of numbers that another option names.
        pad_value: One value, or a mapping from field to value, with 0 for the rest.
        axis: The sample's axis to pad, or a mapping from field to axis. By default the first, and
            for 2-D `audio` its time axis. If a batch doesn't show which that is, you are asked for
            it. Give it whenever `audio` holds features.
        multiple: Round the padded length up to a multiple of this, or a mapping from field to that.
        buckets: The loader's sampler, for fixed shapes. Each batch is then padded to its bucket's
            edge, filled up to the bucket's size with rows of length 0, and gains `bucket`, a number
            that stands for its shape. In those rows a signed integer is -100 and a string is empty.
            Other numbers need a `pad_value` by name. Their mask is all 0, which some models refuse;
            `drop_last=True` avoids such rows, except in batches that are split to even out the
            ranks. A sample that is longer than its bucket allows is never cut: its batch moves to
            the smallest shape that holds it.
        scale: For fixed shapes, a field's items for each unit of the sampler's lengths, such as the
            sample rate, or a mapping from field to that. The edge times this is rounded up. For
            buckets on two lengths, it names two fields in the order of the lengths, or gives each
            field a pair. With a mapping, only those fields are fixed.
        mask: A mapping from a padded field of a dict to the name of a new one,
            `[batch, padded length]`, that is int32, with 1 for data and 0 for padding.
        lengths: If false, no lengths are given. A batch with `input_features`, `input_values` or
            `input_ids` is then taken to be a model's arguments, and also leaves out `sample_rate`,
            `bucket` and a `text` of strings.
        side: Where the padding goes, "right" or "left", or a mapping from field to that. Masks
            follow it. A decoder-only model generates from prompts that are padded on the left. A
            mapping that puts `input_ids` on the left must also name the samples' own
            `attention_mask`, `token_type_ids`, `position_ids` and `labels`, if they are padded.
    """

    _varying_axis: int | None = None

    def __init__(
        self,
        *,
        fields: Field | Iterable[Field] | None = None,
        pad_value: float | Mapping[Field, float] = 0,
        axis: int | Mapping[Field, int] | None = None,
        multiple: int | Mapping[Field, int] = 1,
        buckets: BucketBatchSampler | None = None,
        scale: float | Mapping[Field, float | Sequence[float]] = 1,
        mask: Mapping[Field, str] | None = None,
        lengths: bool = True,
        side: str | Mapping[Field, str] = "right",
    ) -> None:
        self._side = _checked_side(side)
        self._multiple = _checked_multiple(multiple)
        self._shapes = None if buckets is None else Shapes(buckets)
        self._scale = checked_scale(scale, self._shapes)
        self._masks = _checked_masks(mask)
        self._gives_lengths = bool(lengths)
        if isinstance(fields, Field):
            fields = [fields]
        self._fields = None if fields is None else set(fields)
        self._pad_value, self._axis = pad_value, axis
        self._named: set[Field] = set()
        """The fields that any option names, all of which samples must have."""
        for option in (self._fields, pad_value, axis, multiple, scale, self._masks, side):
            if isinstance(option, set | Mapping):
                self._named.update(option)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade("PadCollate", state))

    def __call__(self, samples: Sequence[Any]) -> Any:
        """Collate a list of samples into one batch, padding the fields that vary in length."""
        shape = None if self._shapes is None else self._shape_for(samples, self._shapes)
        batch = self._run_pass(samples, _Collation(set(), set(), shape))
        if not self._gives_lengths and is_for_a_model(batch):
            return model_arguments(batch)
        return batch if shape is None else _with_bucket(batch, shape.key)

    __call__.takes_pending = True  # type: ignore[attr-defined]

    def _shape_for(self, samples: Sequence[Any], shapes: Shapes) -> Shape:
        """Measure the padded fields, and choose the fixed shape that holds them."""
        lengths: dict[Field | None, list[int]] = {}
        self._run_pass(samples, _Collation(set(), set(), None, lengths))
        scales = self._scale
        if not isinstance(scales, Mapping):
            scales = dict.fromkeys(lengths, scales)
        if not scales or set(scales) - set(lengths):
            raise ValueError(
                "Fixed shapes need scale's fields to be padded, but those padded are "
                f"{list(lengths)}."
            )
        return shapes.choose(lengths, scales, len(samples))

    def _run_pass(self, samples: Sequence[Any], job: _Collation) -> Any:
        """Go over the samples once, and refuse options that name fields which they lack."""
        batch = self._collate(samples, None, job)
        missing = self._named - job.seen
        if missing:
            there = [name for name in job.seen if name is not None]
            raise ValueError(
                f"PadCollate was given the field {missing.pop()!r}, but samples have "
                f"{listing(sorted(there, key=str), len(there)) or 'no fields'}."
            )
        unmasked = self._masks.keys() - job.masked
        if unmasked and job.lengths is None:
            raise ValueError(
                f"mask names {unmasked.pop()!r}, which is not a padded field of a dict."
            )
        return batch

    def _pads(self, value: Any, name: Field | None) -> bool:
        """Tell whether a field is one to pad, given its value in the first sample."""
        if self._fields is not None:
            return name in self._fields
        if isinstance(value, np.ndarray):
            return value.ndim > 0 and value.dtype.kind in "biufc"
        if isinstance(value, list):
            return name in self._named and holds_numbers(value)
        return isinstance(value, Pending) or (isinstance(value, torch.Tensor) and value.ndim > 0)

    def _collate(self, values: Sequence[Any], name: Field | None, job: _Collation) -> Any:
        """Collate one field's value from each sample. Whole samples have no `name`."""
        job.seen.add(name)
        first = values[0]
        if self._pads(first, name):
            if job.lengths is None:
                padded, counts, _ = self._pad(values, name, job)
                return (padded, counts) if self._gives_lengths else padded
            lengths = self._measure(values, name).lengths
            # Fields at several depths may have one name.
            job.lengths[name] = list(map(max, lengths, job.lengths.get(name, lengths)))
            return None
        if isinstance(first, Mapping):
            return self._collate_mapping(values, job)
        if isinstance(first, tuple | list) and not isinstance(first, Pending):
            return self._collate_sequence(values, name, job)
        return self._stack(values, name, job) if job.lengths is None else None

    def _collate_sequence(self, values: Sequence[Any], name: Field | None, job: _Collation) -> Any:
        first = values[0]
        if any(len(value) != len(first) for value in values):
            hint = "" if name is None else f" To pad them, pass fields=[{name!r}, ...]."
            raise RuntimeError(f"Samples hold lists of different lengths.{hint}")
        members = getattr(first, "_fields", None)
        parts = []
        for position, column in enumerate(zip(*values, strict=True)):
            label: Field = position
            if members:
                if members[position] in self._named:
                    label = members[position]
            elif name is not None:  # Positions name only the top level.
                label = f"{name}[{position}]"
            parts.append(self._collate(column, label, job))
        return type(first)(*parts) if members else parts

    def _collate_mapping(self, values: Sequence[Any], job: _Collation) -> Any:
        values = checked_utterances(values)
        first = values[0]
        self._check_sides(first)
        batch = copy.copy(first) if isinstance(first, MutableMapping) else {}
        for key in first:
            column = [value[key] for value in values]
            if stays_a_list(key, column):
                job.seen.add(key)
                batch[key] = all_read(column) + [None] * (job.rows(len(column)) - len(column))
                continue
            if job.lengths is not None or not self._pads(first[key], key):
                batch[key] = self._collate(column, key, job)
                continue
            job.seen.add(key)
            batch[key], lengths, width = self._pad(column, key, job)
            if self._gives_lengths:
                add_field(batch, first, f"{key}_lengths", lengths, "padding")
            if key in self._masks:
                mask = mask_of(lengths, width, for_field(self._side, key, "right"))
                add_field(batch, first, self._masks[key], mask, "the mask")
                job.masked.add(key)
        return batch

    def _check_sides(self, sample: Mapping[Any, Any]) -> None:
        """Refuse to move tokens to the right while fields that go with them stay by default."""
        if not isinstance(self._side, Mapping) or self._side.get("input_ids") != "left":
            return
        for name in _BESIDE_TOKENS:
            if name in sample and name not in self._side and self._pads(sample[name], name):
                raise ValueError(
                    f"side pads 'input_ids' on the left, but doesn't name {name!r}. Give that "
                    "'left' too if it has an item for each token, or else 'right'."
                )

    def _measure(self, values: Sequence[Any], name: Field | None) -> Ragged:
        """Find the axis on which to pad a field, and check that no other varies."""
        items = as_arrays(values)
        shapes = [tuple(item.shape) for item in items]
        axis = for_field(self._axis, name, None)
        if axis is None:
            is_2d_audio = name == "audio" and all(len(shape) == 2 for shape in shapes)
            axis = self._time_axis(shapes) if is_2d_audio else 0
        if not -len(shapes[0]) <= axis < len(shapes[0]):
            raise ValueError(f"Can't pad {_what(name)} on axis {axis}: the shape is {shapes[0]}.")
        axis %= len(shapes[0])
        others = shapes[0][:axis], shapes[0][axis + 1 :]
        for shape in shapes:
            if len(shape) != len(shapes[0]) or (shape[:axis], shape[axis + 1 :]) != others:
                raise RuntimeError(
                    f"Can't pad {_what(name)} on axis {axis} alone: shapes {shapes[0]} and {shape} "
                    "differ elsewhere. Pass axis= if another one varies."
                )
        return Ragged(items, axis, [shape[axis] for shape in shapes])

    def _time_axis(self, shapes: list[tuple[int, ...]]) -> int:
        """Return 2-D audio's time axis: that beside the channels, or else the one seen to vary."""
        if self._varying_axis is not None:
            return self._varying_axis
        evident = set(map(_axis_beside_channels, shapes))
        if evident in ({0}, {1}):
            return evident.pop() or 0
        for axis in (0, 1):
            if any(shape[axis] != shapes[0][axis] for shape in shapes):
                self._varying_axis = axis
                return axis
        if max(shapes[0]) > 2:
            raise ValueError(
                "PadCollate can't tell which axis of 'audio' is time, since every sample in this "
                f"batch has the shape {shapes[0]}. Pass axis={{'audio': 0}} if it is the first, or "
                "axis={'audio': 1}."
            )
        return 1

    def _pad(
        self, values: Sequence[Any], name: Field | None, job: _Collation
    ) -> tuple[torch.Tensor, torch.Tensor, int]:
        """Return the padded field, its lengths, and the length that it was padded to."""
        ragged = self._measure(values, name)
        rows, width = job.rows(len(values)), max(ragged.lengths)
        if job.shape is not None:
            width = job.shape.lengths.get(name, width)
        width = round_up(width, for_field(self._multiple, name, 1))
        value, side = for_field(self._pad_value, name, 0), for_field(self._side, name, "right")
        padded = ragged.padded(rows, width, value, _what(name), side)
        lengths = self._unpadded_lengths(values, name)
        if lengths is None:
            lengths = ragged.lengths
        elif side == "left":
            raise ValueError(
                f"Whisper's features in {_what(name)} are padded on the right already. Name the "
                "fields to pad on the left, as in side={'input_ids': 'left'}."
            )
        else:
            width = padded.shape[-1]
        counts = np.array(lengths + [0] * (rows - len(values)), np.int64)
        return padded, torch.from_numpy(counts), width

    def _unpadded_lengths(self, values: Sequence[Any], name: Field | None) -> list[int] | None:
        """Return the frames of audio in Whisper's input, which comes padded, or else None."""
        may_be_whispers = getattr(values[0], "shape", None) in _WHISPER_SHAPES
        if not may_be_whispers and unpadded.length_of(values[0]) is None:
            return None
        lengths = [length for length in map(unpadded.length_of, values) if length is not None]
        if len(lengths) == len(values):
            return lengths
        if name != "input_features":
            return None
        if name in self._masks:
            raise ValueError(
                "These 'input_features' are padded already, and only those straight from "
                "LogMel.whisper or SpecAugment tell where their audio ends. Make the mask in your "
                "transform, or leave out mask=."
            )
        return [value.shape[-1] for value in values]

    def _stack(self, values: Sequence[Any], name: Field | None, job: _Collation) -> Any:
        """Collate a field that isn't padded, with any rows that fill a fixed shape."""
        values = all_read(values)
        fillers = job.rows(len(values)) - len(values)
        if isinstance(values[0], str | bytes):
            return default_collate(values + [values[0][:0]] * fillers)
        batch = default_collate(values + values[:1] * fillers)
        if fillers and isinstance(batch, torch.Tensor) and name != "sample_rate":
            batch[len(values) :] = self._filler(name, batch.dtype)
        return batch

    def _filler(self, name: Field | None, dtype: torch.dtype) -> float:
        """Return what an unpadded field has in the rows that fill a fixed shape.

        It must not pass for a real label.
        """
        if isinstance(self._pad_value, Mapping) and name in self._pad_value:
            return for_field(self._pad_value, name, 0)
        if dtype in (torch.int8, torch.int16, torch.int32, torch.int64):
            return IGNORED_LABEL
        raise ValueError(
            f"This batch needs rows to fill its fixed shape, and any value of {_what(name)} in "
            "them could pass for a real one. Name one that your loss leaves out, as in "
            f"pad_value={{{name!r}: 0}} with a mask by length."
        )


def without_fixed_shapes(collate_fn: Any) -> Any:
    """Return a collate function that adds no rows to a batch, and takes one of any size.

    Any other than ours comes back as it is.
    """
    if isinstance(collate_fn, PackCollate):
        unbounded = copy.copy(collate_fn)
        unbounded._length = None
        return unbounded
    if not isinstance(collate_fn, PadCollate) or collate_fn._shapes is None:
        return collate_fn
    plain = copy.copy(collate_fn)
    plain._shapes = None
    return plain


def _checked_multiple(multiple: Any) -> Any:
    values = list(multiple.values()) if isinstance(multiple, Mapping) else [multiple]
    if not values or not all(isinstance(value, Integral) and int(value) > 0 for value in values):
        raise ValueError(f"multiple must be positive, and an integer, not {multiple!r}.")
    return multiple


def _checked_side(side: Any) -> Any:
    sides = side.values() if isinstance(side, Mapping) else [side]
    if not all(one in ("left", "right") for one in sides):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}.")
    return side


def _checked_masks(mask: Any) -> dict[Field, str]:
    masks = {} if mask is None else mask
    if not (isinstance(masks, Mapping) and all(isinstance(name, str) for name in masks.values())):
        raise TypeError(
            f"mask must map fields to names, as in {{'audio': 'attention_mask'}}, not {mask!r}."
        )
    if len(set(masks.values())) < len(masks):
        raise ValueError(f"Each mask needs a name of its own, but mask is {mask!r}.")
    return dict(masks)


def _with_bucket(batch: Any, key: int) -> Any:
    if isinstance(batch, MutableMapping):
        if "bucket" in batch:
            raise ValueError(
                "Samples already have a field 'bucket', which fixed shapes would overwrite."
            )
        batch["bucket"] = key
        return batch
    if isinstance(batch, torch.Tensor) or hasattr(batch, "_fields"):
        return batch, key
    return type(batch)([*batch, key])


def _what(name: Field | None) -> str:
    return "samples" if name is None else f"field {name!r}"


def _axis_beside_channels(shape: tuple[int, ...]) -> int | None:
    """Return the time axis of 2-D audio if the other can only be channels.

    60 frames of 80 mel bins get no answer.
    """
    short, long = sorted(shape)
    fits = any(short <= channels and long > samples for channels, samples in _CHANNELS_AND_SAMPLES)
    return int(shape[1] == long) if fits else None
