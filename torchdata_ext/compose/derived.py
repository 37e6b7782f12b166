"""The datasets that `a + b` and `subset()` give."""

import copy
import enum
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from torchdata_ext.compat import torch_private
from torchdata_ext.compose.batch_dataset import (
    BatchDataset,
    Meanings,
    forwarding_wrapper,
    ignore_position,
    joined_meanings,
    other_codes,
    refuse_option,
    renumbered_keys,
)
from torchdata_ext.compose.batches import reader_for
from torchdata_ext.compose.columns import (
    LazyColumn,
    MissingField,
    column_at,
    column_of_none,
    joined_column,
)
from torchdata_ext.compose.indices import by_part, flat, row_numbers
from torchdata_ext.compose.nesting import Wrapper, check_concatenation, meanings_of, parts_of
from torchdata_ext.compose.stacking import Transform
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted
from torchdata_ext.core.summary import Displayed, Summary
from torchdata_ext.core.warning import warn


class _Default(enum.Enum):
    """This stands for an argument that was left out, where None has a meaning of its own."""

    PARENTS = "<the parent's>"

    def __repr__(self) -> str:
        return self.value


class _IfPossible:
    """This gives a method that only some instances have.

    Unlike a property, it lets users assign to the name.
    """

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make, self.__doc__ = make, make.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._make(instance)


class Summable:
    """A dataset with this base gives a `DatasetSum` when another is added to it."""

    def __add__(self, other: Dataset[Any]) -> "DatasetSum":
        meanings = joined_meanings(meanings_of(self), meanings_of(other))
        left = _renumbered(self, meanings)
        right = _renumbered(other, meanings)
        # Flat, or a long chain of additions would nest deeper than Python can recurse.
        return DatasetSum([*_summands(left), *_summands(right)], meanings)


def _summands(dataset: Any) -> list[Any]:
    return dataset.datasets if type(dataset) is DatasetSum else [dataset]


def _renumbered(dataset: Any, whole: Meanings) -> Any:
    """Return the dataset, or a copy of it, with the codes that its categories have in the whole."""
    own = meanings_of(dataset)
    keys = renumbered_keys(own, whole)
    if not keys:
        return dataset
    if isinstance(dataset, BatchDataset):
        return dataset._renumbered(whole)
    if type(dataset) is DatasetSum:
        parts = [_renumbered(part, whole) for part in dataset.datasets]
        return DatasetSum(parts, {key: whole[key] for key in own})
    if type(dataset) not in (DatasetSubset, Subset):
        reason = f"those inside a {type(dataset).__name__} can't be renumbered"
        raise other_codes(own[keys[0]].name, reason)
    duplicate = copy.copy(dataset)
    duplicate.dataset = _renumbered(dataset.dataset, whole)
    return duplicate


class _Transforms:
    """This is a sum's or a subset's attribute for a transform that its datasets apply."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        self.__doc__ = (
            f"The `{name}` of all the datasets in this one. Setting it leaves the originals alone."
        )

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        first, *others = (getattr(dataset, self._name) for dataset in _transformed(instance))
        if any(other is not first for other in others):
            raise AttributeError(
                f"The parts of this dataset have a different {self._name} each. Set one for them "
                "all."
            )
        return first

    def __set__(self, instance: Any, transform: Transform) -> None:
        for dataset in _transformed(instance):
            if not (isinstance(dataset, Divisible) and hasattr(dataset, self._name)):
                raise AttributeError(
                    f"This dataset can't take a {self._name}, since its part "
                    f"{type(dataset).__name__} wouldn't apply it. Give it to each part that can."
                )
        vars(instance).update(vars(_detached(instance)))
        for dataset in _transformed(instance):
            setattr(dataset, self._name, transform)


class _Derived:
    """This base of sums and subsets reads their batches, and checks assignments to them."""

    transform: Any = _Transforms()
    batch_transform = _Transforms()

    def __getitems__(self, indices: Sequence[int]) -> Any:
        wrapper = forwarding_wrapper(self)
        if wrapper is not None:
            return [wrapper[index] for index in indices]
        reader = reader_for(self)
        if reader is None:
            return [self[index] for index in indices]  # type: ignore[index]
        return reader.read_batch(indices, torch_private.calling_collate_fn(), ignore_position)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("dataset", "datasets", "indices", "cumulative_sizes"):
            refuse_option(name, _below(self))
        super().__setattr__(name, value)


class Divisible(Summable):
    """A dataset with this base has a `transform`, and can give subsets that have their own."""

    transform: Transform

    def subset(
        self,
        indices_or_mask: Any,
        *,
        transform: Transform | _Default = _Default.PARENTS,
        speed: float | Sequence[float] | _Default | None = _Default.PARENTS,
        crop: float | _Default | None = _Default.PARENTS,
        short: Literal["repeat", "pad"] | _Default | None = _Default.PARENTS,
    ) -> "DatasetSubset":
        """Return some of the samples as a dataset, without opening or indexing any file again.

        It has `durations`, `column()`, `lengths()` and `subset()` if this dataset has them.

        Args:
            indices_or_mask: The indices of the samples, in the order wanted, or a bool for each
                sample, or a slice.
            transform: The subset's own transform, in place of this dataset's. None means that it
                has none.
            speed: For speech that has no speeds yet, factors such as `(0.9, 1, 1.1)`. The subset
                has the chosen samples at the first, then at the next, as far as `min_duration` and
                `max_duration` allow. A window keeps its audio, and so lasts longer when slower.
            crop: For speech, the seconds of the subset's own random pieces. None gives all of each.
            short: For speech, the subset's own way to bring shorter audio to the length of `crop`.
        """
        subset = DatasetSubset(self, indices_or_mask, transform)
        options = {"speed": speed, "crop": crop, "short": short}
        given = {name: value for name, value in options.items() if value is not _Default.PARENTS}
        if not given:
            return subset
        whole: Any = subset.dataset
        dataset, places = whole._varied(subset._rows, given)
        return DatasetSubset(dataset, places[places >= 0], _Default.PARENTS)

    def _varied(self, indices: Array, given: dict[str, Any]) -> tuple[Any, Array]:
        """Return a dataset that has these samples under the `given` options of `subset`.

        Also return their indices in it as `[speeds, samples]`, with -1 for one that is left out.
        """
        raise TypeError(
            f"subset({next(iter(given))}=) is for speech, and a {type(self).__name__} has none. "
            "Change its samples in a transform."
        )


class DatasetSubset(_Derived, Divisible, Wrapper, Subset[Any], Displayed):
    """Some samples of one of our datasets, or of a sum of them, as `subset()` gives them.

    `dataset` is a shallow copy of the parent, so that each has its own `transform`.
    """

    def __init__(self, parent: Any, indices_or_mask: Any, transform: Transform | _Default) -> None:
        rows = flat(row_numbers(indices_or_mask, len(parent))).copy()
        super().__init__(_detached(parent), rows)  # type: ignore[arg-type]
        if transform is not _Default.PARENTS:
            self.transform = transform

    def __len__(self) -> int:
        check_concatenation(self)
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[self._rows[row_numbers(index, len(self))].tolist()]

    @property
    def _rows(self) -> Array:
        return np.asarray(self.indices)

    @property
    def _meanings(self) -> Meanings:
        return meanings_of(self.dataset)

    def _varied(self, indices: Array, given: dict[str, Any]) -> tuple[Any, Array]:
        whole: Any = self.dataset
        dataset, places = whole._varied(self._rows[indices], given)
        # It stays a subset, which `Mix` counts as one part of a sum even if it is of a sum.
        return DatasetSubset(dataset, slice(None), _Default.PARENTS), places

    @functools.cached_property
    def durations(self) -> Array:
        """The seconds of each sample, if the parent has them."""
        return self.dataset.durations[self._rows]  # type: ignore[attr-defined]

    @_IfPossible
    def column(self) -> Callable[[str | int], LazyColumn]:
        """`column(name)` gives one key as a lazy array, if the parent has that method."""
        whole = self.dataset.column  # type: ignore[attr-defined]
        return lambda name: column_at(whole(name), self._rows)

    @_IfPossible
    def lengths(self) -> Callable[..., Array]:
        """`lengths(name=0)` gives each sample's length in one key, if the parent has it."""
        whole = self.dataset.lengths  # type: ignore[attr-defined]
        return lambda name=0: whole(name)[self._rows]

    def _summary(self) -> Summary:
        return Summary(f"Subset: {counted(len(self), 'sample')} of {_title(self.dataset)}")


class DatasetSum(_Derived, Summable, Wrapper, ConcatDataset[Any], Displayed):
    """Datasets end to end, as `a + b` gives them.

    It reads a batch at a time, under torch's loader too.

    Its parts agree in units and coordinates, and have one numbering of their categories.
    """

    def __init__(self, datasets: Iterable[Dataset[Any]], meanings: Meanings) -> None:
        super().__init__(datasets)
        self._agreed = meanings

    @staticmethod
    def cumsum(sequence: Any) -> list[int]:
        # Under torch's method, the parts would compare themselves all over again at each addition.
        return list(itertools.accumulate(map(len, sequence)))

    def __len__(self) -> int:
        check_concatenation(self)
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int and (isinstance(index, slice) or np.ndim(index)):
            raise TypeError(
                "A sum gives one sample at a time, since its parts may differ in form. For "
                "several, use subset(indices), column(name)[indices] or a loader."
            )
        return super().__getitem__(index)

    @property
    def _meanings(self) -> Meanings:
        return self._agreed

    def _varied(self, indices: Array, given: dict[str, Any]) -> tuple[Any, Array]:
        chosen = {part: pair for part, *pair in by_part(indices, np.array(self.cumulative_sizes))}
        parts, orders, places, start = [], [], [], 0
        # Even a part that gives no sample stays, since `Mix` numbers them.
        for number, vary in enumerate(self._of_each("_varied")):
            positions, own = chosen.get(number, (indices[:0], indices[:0]))
            part, found = vary(own, given)
            parts.append(part)
            orders.append(np.arange(len(indices))[positions])
            places.append(np.where(found >= 0, found + start, -1))
            start += len(part)
        in_order = np.concatenate(places, axis=1)[:, np.argsort(np.concatenate(orders))]
        return DatasetSum(parts, self._agreed), in_order

    def _of_each(self, name: str) -> list[Any]:
        """Return this member of each part. If one lacks it, `hasattr` says that we do too."""
        return [getattr(part, name) for part in self.datasets]

    @functools.cached_property
    def durations(self) -> Array:
        """The seconds of each sample, if every part has them."""
        return np.concatenate(self._of_each("durations"))

    @_IfPossible
    def column(self) -> Callable[[str | int], LazyColumn]:
        """`column(name)` gives one key as a lazy array, if every part has that method."""
        return functools.partial(_joined, self.datasets, self._of_each("column"))

    @_IfPossible
    def lengths(self) -> Callable[..., Array]:
        """`lengths(name=0)` gives each sample's length in one key, if every part has it."""
        each = self._of_each("lengths")
        return lambda name=0: np.concatenate([lengths(name) for lengths in each])

    @_IfPossible
    def subset(self) -> Callable[..., DatasetSubset]:
        """`subset(indices_or_mask, ...)` gives some samples, if every part has it."""
        for part in _transformed(self):
            if not isinstance(part, Divisible):
                raise AttributeError(
                    f"This sum has no subset(), since its part {type(part).__name__} has none."
                )
        return Divisible.subset.__get__(self)

    def _summary(self) -> Summary:
        rows = [(str(number), _title(part)) for number, part in enumerate(self.datasets)]
        title = f"Sum: {counted(len(self), 'sample')} in {counted(len(rows), 'part')}"
        return Summary(title, (), rows)


def _joined(
    parts: list[Any], columns: list[Callable[..., LazyColumn]], name: str | int
) -> LazyColumn:
    """Return the parts' columns end to end, with None where a corpus lacks the field."""
    found, lacking = [], {}
    for number, (part, column) in enumerate(zip(parts, columns, strict=True)):
        try:
            found.append(column(name))
        except MissingField as error:
            lacking[number] = error
            found.append(column_of_none(str(name), len(part)))
    if len(lacking) == len(parts):
        raise lacking[0]
    if lacking:
        warn(
            f"Part {min(lacking)} of this sum has no {name!r} among its fields=, so its samples "
            "get None."
        )
    return joined_column(found)


def _title(dataset: Any) -> str:
    if isinstance(dataset, Displayed):
        return repr(dataset).partition("\n")[0]
    return type(dataset).__name__


def _transformed(dataset: Any) -> Iterator[Any]:
    """Yield the datasets below our sums and subsets, which are those that apply a transform."""
    if isinstance(dataset, DatasetSum | DatasetSubset):
        for inner in parts_of(dataset):
            yield from _transformed(inner)
    else:
        yield dataset


def _below(dataset: Any) -> Iterator[Any]:
    """Yield the datasets below our sums and subsets, and below those of `random_split`."""
    for inner in _transformed(dataset):
        if isinstance(inner, Subset):
            yield from _below(inner.dataset)
        else:
            yield inner


def _detached(dataset: Any) -> Any:
    """Return a copy that shares the index and the files, and has its own transforms."""
    duplicate = copy.copy(dataset)
    if isinstance(duplicate, DatasetSum):
        duplicate.datasets = [_detached(part) for part in duplicate.datasets]
    elif isinstance(duplicate, DatasetSubset):
        duplicate.dataset = _detached(duplicate.dataset)
    return duplicate
