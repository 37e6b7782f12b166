"""Refusing assignments to the options that our datasets read only when they are made."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

from torchdata_ext.compose.batch_dataset import BatchDataset

_ASSIGNABLE = ("transform", "batch_transform")


@functools.cache
def _options_of(kind: type) -> frozenset[str]:
    constructors = [vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base)]
    parameters = [
        one
        for constructor in constructors
        for one in inspect.signature(constructor).parameters.values()
    ]
    return frozenset(one.name for one in parameters if one.kind is one.KEYWORD_ONLY)


def refuse_option(name: str, datasets: Iterable[Any]) -> None:
    """Raise `AttributeError` if this names such an option of one of these datasets."""
    if name.startswith("_") or name in _ASSIGNABLE:
        return
    for dataset in datasets:
        kind: type = type(dataset)
        if isinstance(dataset, BatchDataset) and name in _options_of(kind):
            raise AttributeError(
                f"Assigning {name} would have no effect. Pass {name}= when you make the "
                f"{kind.__name__}."
            )
