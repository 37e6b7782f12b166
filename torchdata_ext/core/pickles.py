"""Pickles that name a class by its public name, so that they still load after its file has moved.

Stored pickles call `rebuild` in this module: neither may ever be moved or renamed. They also hold
the objects' attributes, which `upgrade` brings up to date.
"""

import copy
import copyreg
from typing import Any, TypeVar

import torch.serialization

_Class = TypeVar("_Class", bound=type)
_classes: dict[str, type] = {}

_SAMPLER = {"_even": True, "_has_seed": True, "_reads_all": False}
_ADDED: dict[str, dict[str, Any]] = {
    "BucketBatchSampler": {**_SAMPLER, "_limits": None, "_quotas": None, "_costs": None},
    "BlockShuffleSampler": {**_SAMPLER, "_given": None, "_tiling": None},
    "Mix": {"_together": None},
    "PadCollate": {"_masks": {}, "_gives_lengths": True, "_side": "right"},
    "Column": {"stack": None, "concat": None},
    "Shapes": {"_fullest": None},
}
"""The attributes that some stored pickles lack, with the values that keep their behaviour."""


def upgrade(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of a pickled object of that class, as this release has them."""
    return copy.deepcopy(_ADDED[name]) | state


def rebuild(name: str) -> Any:
    """Make an empty instance of the public class of that name, for pickle to fill in."""
    if name not in _classes:
        raise ValueError(f"This release of torchdata_ext can't unpickle a {name}. Upgrade it.")
    return object.__new__(_classes[name])


def pickled_by_public_name(cls: _Class) -> _Class:
    """Decorate a public class whose pickles users may store.

    A subclass is pickled under its own name, as usual.
    """
    name = cls.__name__
    _classes[name] = cls
    copyreg.pickle(cls, lambda instance: (rebuild, (name,), instance.__getstate__()))
    # torch.load knows a class only by the path of its file, so a user's add_safe_globals([cls])
    # would admit neither of the names that pickles hold. These classes run no code when they are
    # unpickled.
    torch.serialization.add_safe_globals([rebuild, (cls, f"torchdata_ext.{name}")])
    return cls
