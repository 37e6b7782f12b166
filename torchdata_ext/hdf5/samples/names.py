"""A column of categories as `where` sees it: by their names."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array

_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)


def names_of(codes: Array, categories: Sequence[Any], is_ordered: bool) -> Array:
    """Return the category of each code. A missing one is None among strings, and NaN among numbers."""
    codes = codes.astype(np.int64, copy=False)
    if not categories or isinstance(categories[0], str):
        names = np.array([*categories, None], object)[codes].view(Names)
        names.ranks = {name: rank for rank, name in enumerate(categories)} if is_ordered else None
        return names
    return np.array([*categories, np.nan] if (codes < 0).any() else categories)[codes]


class Names(np.ndarray[Any, Any]):
    """This array of strings compares as pandas' categories do, and refuses numbers, which would never be equal."""

    ranks: dict[str, int] | None = None

    def __array_finalize__(self, parent: Any) -> None:
        self.ranks = getattr(parent, "ranks", None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        operands = list(map(_plain, inputs))
        if ufunc in _ORDERINGS:
            operands = list(map(self._ranked, operands))
        return getattr(ufunc, method)(*operands, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.isin:
            return np.isin(*map(_plain, arguments[:2]), *arguments[2:], **options)
        return super().__array_function__(function, types, arguments, options)

    def _ranked(self, names: Array) -> Array:
        if self.ranks is None:
            raise TypeError("These categories have no order. Compare them with ==, != or np.isin.")
        ranks: dict[Any, float] = {None: np.nan, **self.ranks}
        try:
            return np.array([ranks[name] for name in names.ravel().tolist()]).reshape(names.shape)
        except KeyError as error:
            raise ValueError(f"{error} is none of the ordered categories {list(self.ranks)}.") from None


def _plain(operand: Any) -> Array:
    if isinstance(operand, Names):
        return operand.view(np.ndarray)
    # NumPy would take a set as one object, to which no name is equal.
    array = np.array(list(operand) if isinstance(operand, set | frozenset) else operand, object)
    if any(isinstance(value, Number | bytes) for value in array.flat):
        raise TypeError(
            f"In where=, categories are their names, as strings, so they can't be compared with {operand!r}. "
            "A missing one is None."
        )
    return array
