"""The arrays that `where` gets for categories and times, which compare as in pandas and xarray.

A comparison that would hold for every row or for none, because it is with a category's code or
with a time in another unit, is refused.
"""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.scan.codings import seconds_since_1970

_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)
_FAR_FUTURE = 1e11  # The year 5138 in seconds, but only 1973 in milliseconds.


class _Comparable(np.ndarray[Any, Any]):
    """This array converts what it is compared with. Whatever is computed from it is a plain one."""

    __array_priority__ = 1000  # Or pandas' Timestamp would try to do the comparing.

    def _operands(self, values: Sequence[Any], function: Any) -> list[Any]:
        """Return the arguments of a NumPy function in the form that it is to get."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        return getattr(ufunc, method)(*self._operands(inputs, ufunc), **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is not np.isin:
            return super().__array_function__(function, types, arguments, options)
        # NumPy would take a set as one object, to which no value is equal.
        both = [list(one) if isinstance(one, set | frozenset) else one for one in arguments[:2]]
        return np.isin(*self._operands(both, np.isin), *arguments[2:], **options)


class CategoryNames(_Comparable):
    """This array of strings has `ranks` if its categories are ordered."""

    ranks: dict[str, int] | None = None

    def __array_finalize__(self, parent: Any) -> None:
        self.ranks = getattr(parent, "ranks", None)

    def _operands(self, values: Sequence[Any], function: Any) -> list[Any]:
        names = [np.asarray(value, object) for value in values]
        for value, own in zip(values, names, strict=True):
            is_given = not isinstance(value, CategoryNames)
            if is_given and any(isinstance(name, Number | bytes) for name in own.flat):
                raise TypeError(
                    "In where=, categories are their names, as strings, so they can't be compared "
                    f"with {value!r}. A missing one is None."
                )
        return list(map(self._ranked, names)) if function in _ORDERINGS else names

    def _ranked(self, names: Array) -> Array:
        if self.ranks is None:
            raise TypeError("These categories have no order. Compare them with ==, != or np.isin.")
        ranks: dict[Any, float] = {None: np.nan, **self.ranks}
        try:
            return np.array([ranks[name] for name in names.ravel().tolist()]).reshape(names.shape)
        except KeyError as error:
            raise ValueError(
                f"{error} is none of the ordered categories {list(self.ranks)}."
            ) from None


def names_of(codes: Array, categories: Sequence[Any], is_ordered: bool) -> Array:
    """Return the category of each code.

    A missing one is None among strings, and NaN among numbers.
    """
    codes = codes.astype(np.int64, copy=False)
    if not categories or isinstance(categories[0], str):
        names = np.array([*categories, None], object)[codes].view(CategoryNames)
        names.ranks = {name: rank for rank, name in enumerate(categories)} if is_ordered else None
        return names
    return np.array([*categories, np.nan] if (codes < 0).any() else categories)[codes]


class Times(_Comparable):
    """This array has seconds since 1970, and takes a date to be one of its own `calendar`."""

    calendar: str | None = None

    def __array_finalize__(self, parent: Any) -> None:
        self.calendar = getattr(parent, "calendar", None)

    def _operands(self, values: Sequence[Any], function: Any) -> list[Any]:
        return [self._operand(value, function) for value in values]

    def _operand(self, value: Any, function: Any) -> Any:
        array = np.asarray(value)
        if isinstance(value, Times):
            return array
        if self.calendar is None or self.dtype.kind not in "iuf":
            return value  # It was stacked with other arrays, or cast to NumPy's own dates.
        if array.dtype.kind in "MUO":
            return np.reshape([self._seconds(date) for date in array.flat], array.shape)
        if function in _ORDERINGS and array.dtype.kind in "iuf":
            self._check_unit(array[np.isfinite(array)])
        return value

    def _seconds(self, date: Any) -> float:
        assert self.calendar is not None
        try:
            return seconds_since_1970(str(date), self.calendar)
        except ValueError as error:
            raise ValueError(
                f"Times in the {self.calendar} calendar can't be compared with {date!r} ({error}). "
                'Give a date such as "2020-01-31" or "2020-01-31 18:00".'
            ) from None

    def _check_unit(self, bounds: Array) -> None:
        farthest = np.abs(bounds).max(initial=0)
        if farthest > _FAR_FUTURE and not (np.abs(self) > _FAR_FUTURE).any():
            raise ValueError(
                f"Times are seconds since 1970, and {farthest:.3g} is thousands of years from all "
                "of these, so it seems to count another unit. Compare them with the date itself, "
                'as in rows["time"] < "2020-01-31".'
            )


def times_of(seconds: Array, calendar: str) -> Array:
    """Return decoded times as an array that can be compared with dates."""
    times = seconds.view(Times)
    times.calendar = calendar
    return times
