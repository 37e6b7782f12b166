"""The base of our datasets, and how they hand a whole batch to a collate function.

The shortcuts here go only to collate functions known to understand them. Everyone else gets a
plain list of plain samples. A dataset also says what its keys mean, which the parts of a sum must
agree on, and refuses assignments to the options that it reads only when it is made.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import Dataset, StackDataset, Subset

from torchdata_ext.compat import torch_private
from torchdata_ext.compose import fetch
from torchdata_ext.compose.blocks import Blocks
from torchdata_ext.compose.stacking import Stacked, stack
from torchdata_ext.compose.tree import as_collated
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import Mismatch

OnSample = Callable[[int], None]
"""Told the position in the batch of the sample being worked on, or `NO_SAMPLE`."""

NO_SAMPLE = -1
_ASSIGNABLE = ("transform", "batch_transform")


def ignore_position(position: int) -> None:
    """Stand in for `OnSample` where nobody asks."""


class Collated:
    """A finished batch, which `default_collate` unwraps. It dispatches on the type of item 0."""

    __slots__ = ("batch",)

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def __getitem__(self, position: int) -> "Collated":
        return self


def _unwrap(collated: Collated, *, collate_fn_map: object = None) -> Any:
    return collated.batch


torch_private.collate_fn_map[Collated] = _unwrap


class Pending(NamedTuple):
    """An array that has not been read yet: `fill(out)` writes all of it into `out`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: Callable[[Array], None]

    def read(self) -> torch.Tensor:
        out = np.empty(self.shape, self.dtype)
        self.fill(out)
        return torch.from_numpy(out)


def takes_pending(collate_fn: object) -> bool:
    """Return whether this collate function fills `Pending` arrays itself."""
    # The flag is on the method, so a subclass that overrides __call__ doesn't inherit it.
    return getattr(type(collate_fn).__call__, "takes_pending", False)


def for_collate(samples: Iterable[Any], collate_fn: object) -> Any:
    """Return the samples in the quickest form that `collate_fn` understands."""
    if isinstance(samples, Stacked):
        if torch_private.is_stock_collate(collate_fn):
            return Collated(as_collated(samples.batch))
        return list(samples)
    return fetch.current.context.gather(samples)


def as_batch(samples: Iterable[Any]) -> Any:
    """Return the samples in the form that a `batch_transform` takes."""
    if isinstance(samples, Stacked):
        return samples.batch
    return stack(fetch.current.context.gather(samples))


class Meaning(Protocol):
    """A meaning is what a dataset knows of one key, such as its units, axes and categories."""

    @property
    def name(self) -> str:
        """The key's name, for messages."""

    @property
    def categories(self) -> list[Any] | None:
        """What each code stands for, if the values are codes."""

    def joined(self, other: Any) -> "Meaning":
        """Return the meaning of both end to end, or raise `DataError` if they disagree."""


Meanings = Mapping[Hashable, Meaning]
"""By each key's place in a sample. Keys of which nothing is known are left out."""


def joined_meanings(first: Meanings, second: Meanings) -> Meanings:
    """Return the meanings of two datasets end to end, whose categories may get other codes."""
    both = dict(first)
    for key, meaning in second.items():
        known = both.get(key, meaning)
        both[key] = meaning if known is meaning else known.joined(meaning)
    return both


def renumbered_keys(own: Meanings, whole: Meanings) -> list[Hashable]:
    """Return the keys whose categories have other codes in the whole than in this part of it."""
    return [
        key
        for key, meaning in own.items()
        if meaning.categories not in (None, whole[key].categories)
    ]


def other_codes(name: str, reason: str) -> Mismatch:
    """Return the error for parts whose categories differ, with why they can't be renumbered."""
    return Mismatch(
        f"The parts of this sum have different categories for {name!r}, so their codes disagree, "
        f"and {reason}. Give each part the same list in Column(categories=[...]), or open all the "
        "files as one dataset."
    )


class BatchDataset(Dataset[Any]):
    """A map-style dataset that reads a batch at a time.

    A subclass defines `_samples`, and any other of the hooks below. They begin with an underscore
    to keep them out of the datasets' public names, and only the readers in `compose.batches` call
    them.
    """

    _meanings: Meanings = MappingProxyType({})
    """What its keys' values stand for. The other parts of a sum must agree with this."""

    def _samples(self, indices: Any, collate_fn: object, on_sample: OnSample) -> Iterable[Any]:
        """Return the samples before any batch transform, as `Stacked` if they were read whole.

        Work on all of them is done before this returns. A user's `transform` waits until its sample
        is asked for, so that the parts of a sum draw random numbers in the order of the batch, as
        they do in torch.
        """
        raise NotImplementedError

    def _samples_beside(self, notes: dict[Any, Any]) -> "Read":
        """Return `_samples` for one part of a batch.

        All its parts get the same `notes`, to see that they agree.
        """
        return self._samples

    def _batch_step(self) -> Callable[[Any], Any] | None:
        """Return the user's function for whole batches, if there is one."""
        return None

    def _join_key(self) -> Hashable:
        """Return a key shared by the parts of a sum that one call can read, or else None."""
        return None

    def _joined(self, datasets: Sequence[Any], whole: "OuterSum") -> tuple["Read", list[range]]:
        """Return that call for `datasets`, which all have our key, and its indices for each."""
        raise NotImplementedError

    def _renumbered(self, whole: Meanings) -> "BatchDataset":
        """Return a copy whose categories have the codes of a sum.

        Only a dataset that has categories is asked.
        """
        raise NotImplementedError

    def _before_workers(self, whole: "OuterSum | None") -> None:
        """Do once what each new worker would do again.

        `whole` is the sum that this is a part of, if any.
        """

    def _close_files(self) -> None:
        """Let go of any files that would stay locked."""

    def _storage_blocks(self) -> Blocks:
        """Return which samples are stored together."""
        return Blocks.none(len(self))  # type: ignore[arg-type]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        wrapper = forwarding_wrapper(self)
        if wrapper is not None:
            return [wrapper[index] for index in indices]
        if overrides(self, "__getitem__"):
            return [self[index] for index in indices]
        return read_alone(self, indices, torch_private.calling_collate_fn(), ignore_position)


Read = Callable[[Any, object, OnSample], Iterable[Any]]
"""A function like `BatchDataset._samples`."""


class OuterSum(NamedTuple):
    """The outermost sum that a dataset is being read through."""

    datasets: Callable[[], Iterable[BatchDataset]]
    """Lists all our datasets in it, at any depth."""
    memo: dict[Hashable, Any]
    """Keeps what they work out together. It lives and is pickled with the sum."""


def read_alone(dataset: BatchDataset, indices: Any, collate_fn: object, on_sample: OnSample) -> Any:
    """Return the finished samples of one dataset, in a form for `collate_fn`."""
    samples = dataset._samples(indices, collate_fn, on_sample)
    step = dataset._batch_step()
    if step is not None:
        samples = Stacked(step(as_batch(samples)), len(indices))
    return for_collate(samples, collate_fn)


def overrides(dataset: BatchDataset, *methods: str) -> bool:
    """Tell whether a user's subclass replaced any of these methods, which we must then call."""
    kind = type(dataset)
    if "_samples" in kind.__dict__:
        return False
    ours = next(base for base in kind.__mro__ if "_samples" in vars(base))
    return any(getattr(kind, method) is not getattr(ours, method) for method in methods)


def forwarding_wrapper(dataset: Any) -> Any:
    """Return the wrapper whose `__getattr__` led torch here, past its own `__getitem__`.

    Only `__getitems__` itself may call this.
    """
    asked = torch_private.asked_dataset()
    if asked is not dataset and _only_forwards_getitems(asked):
        return asked
    return None


def _only_forwards_getitems(dataset: Any) -> bool:
    kind = type(dataset)
    forwards = hasattr(kind, "__getattr__") and hasattr(kind, "__getitem__")
    if not forwards or hasattr(kind, "__getitems__"):
        return False
    return inspect.getattr_static(dataset, "__getitems__", None) is None


def has_own_getitems(dataset: Any) -> bool:
    """Return whether a batch's indices should go to a `__getitems__` that isn't ours.

    Ours would only loop over a subclass's `__getitem__`. One that a wrapper's `__getattr__`
    forwards would bypass the wrapper's `__getitem__`, and so would those of torch's wrappers around
    it.
    """
    getitems = getattr(dataset, "__getitems__", None)
    if not callable(getitems) or getattr(getitems, "__func__", None) is BatchDataset.__getitems__:
        return False
    return not _is_bypassed(dataset)


def _is_bypassed(dataset: Any) -> bool:
    getitems = getattr(type(dataset), "__getitems__", None)
    if getitems is Subset.__getitems__:
        return _is_bypassed(dataset.dataset)
    if getitems is StackDataset.__getitems__:
        members = dataset.datasets
        return any(map(_is_bypassed, members.values() if isinstance(members, dict) else members))
    return _only_forwards_getitems(dataset)


@functools.cache
def _options_of(kind: type) -> frozenset[str]:
    names: set[str] = set()
    for base in kind.__mro__:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            names.update(one.name for one in parameters if one.kind is one.KEYWORD_ONLY)
    return frozenset(names)


def refuse_option(name: str, datasets: Iterable[Any]) -> None:
    """Raise `AttributeError` if one of these datasets reads this option only when it is made."""
    if name.startswith("_") or name in _ASSIGNABLE:
        return
    for dataset in datasets:
        kind: type = type(dataset)
        if isinstance(dataset, BatchDataset) and name in _options_of(kind):
            raise AttributeError(
                f"Assigning {name} would have no effect. Pass {name}= when you make the "
                f"{kind.__name__}."
            )
