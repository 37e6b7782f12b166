"""What our collate functions know of the fields of samples, of speech and of models."""

from collections.abc import Mapping, MutableMapping, Sequence
from numbers import Number
from typing import Any

from torchdata_ext.compose.batch_dataset import Pending
from torchdata_ext.core.display import listing
from torchdata_ext.core.warning import warn

Field = str | int

IGNORED_LABEL = -100
"""The class that torch's losses and those of transformers leave out."""

_MODEL_INPUTS = ("input_features", "input_values", "input_ids")
"""These mark a batch for a model of transformers, whose `generate` refuses unknown arguments."""

_AUDIO_FIELDS = {"audio", "features", "input_features", "input_values"}


def add_field(
    batch: MutableMapping[Any, Any], sample: Mapping[Any, Any], name: str, value: Any, maker: str
) -> None:
    if name in sample or name in batch:
        raise ValueError(f"Samples already have a field {name!r}, which {maker} would overwrite.")
    batch[name] = value


def is_for_a_model(batch: Any) -> bool:
    return isinstance(batch, Mapping) and any(name in batch for name in _MODEL_INPUTS)


def model_arguments(batch: Any) -> Any:
    """Remove the fields that a speech dataset gives every sample, and that no model takes."""
    batch.pop("sample_rate", None)
    if isinstance(batch.get("text"), list):
        del batch["text"]
    return batch


def all_read(values: Sequence[Any]) -> list[Any]:
    return [value.read() if isinstance(value, Pending) else value for value in values]


def holds_segments(name: Field, value: Any) -> bool:
    """Tell whether a field is a speech sample's list of timed segments, which may be empty."""
    if name not in ("segments", "supervisions") or not isinstance(value, list):
        return False
    return not value or isinstance(value[0], Mapping)


def stays_a_list(name: Field, values: Sequence[Any]) -> bool:
    """Tell whether a batch gets each sample's value of a field as it is."""
    if type(None) in set(map(type, values)):  # One of several corpora lacks this field.
        return True
    return all(holds_segments(name, value) for value in values)


def holds_numbers(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, Number | list)


def for_field(option: Any, name: Field | None, default: Any) -> Any:
    if isinstance(option, Mapping):
        return option.get(name, default)
    return option


def checked_utterances(samples: Sequence[Any]) -> Sequence[Any]:
    """Give utterances the same fields, and refuse mixed rates. Other samples stay as they are."""
    first = samples[0]
    if "sample_rate" not in first:
        return samples
    if any(sample.keys() != first.keys() for sample in samples):
        samples = _with_all_fields(samples)
    if not _AUDIO_FIELDS.isdisjoint(samples[0]):
        _check_one_rate(samples)
    return samples


def _with_all_fields(samples: Sequence[Any]) -> Sequence[Any]:
    """Return utterances from several corpora with None for each field that only the others have."""
    names = dict.fromkeys(name for sample in samples for name in sample)
    lacking = [name for name in names if not all(name in sample for sample in samples)]
    needed = {"sample_rate", *_AUDIO_FIELDS, *_MODEL_INPUTS}.intersection(lacking)
    if needed:
        raise KeyError(
            f"Only some samples have {min(needed)!r}. Give the parts of a sum the same kind of "
            "transform."
        )
    warn(
        f"Some samples of a batch have no {listing(sorted(lacking, key=str), len(lacking))}, and "
        "get None."
    )
    return [{**names, **sample} for sample in samples]


def _check_one_rate(samples: Sequence[Any]) -> None:
    rates = sorted({int(sample["sample_rate"]) for sample in samples})
    if len(rates) > 1:
        raise ValueError(
            f"This batch mixes the sample rates {rates}. Give the dataset sample_rate= to resample."
        )
