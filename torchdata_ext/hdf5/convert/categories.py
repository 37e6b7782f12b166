"""One numbering for the categories of many sources."""

import contextlib
import graphlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import listing, short_repr
from torchdata_ext.core.errors import DataError, Mismatch
from torchdata_ext.hdf5.convert import values
from torchdata_ext.hdf5.convert.casting import Namer, Unrepresentable, cast
from torchdata_ext.hdf5.convert.conversion import Conversion, ConversionRequest
from torchdata_ext.hdf5.scan.codings import Categories, Missing
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.layout import Element

MISSING, _UNLISTED = -1, -2
_CODE = Element.of(np.dtype(np.int64))


def listings_of(index: ColumnIndex) -> dict[Categories, str]:
    """Return each distinct list of categories in a column, with a dataset that has it."""
    firsts: dict[Categories, int] = {}
    for source, coding in index.codings.items():
        if isinstance(coding, Categories):
            firsts.setdefault(coding, source)
    return {coding: index.where(source) for coding, source in firsts.items()}


def united(listings: Mapping[Categories, str]) -> list[Any]:
    """Return all these categories in one list: in their own order if any, and else sorted."""
    names = dict.fromkeys(name for one in listings for name in one.names)
    ordered = [one for one in listings if one.is_ordered]
    if not ordered:
        try:
            return sorted(names)
        except TypeError:
            firsts: dict[bool, str] = {}
            for one, where in listings.items():
                for name in one.names:
                    firsts.setdefault(isinstance(name, str), where)
            text, numbers = firsts[True], firsts[False]
            raise Mismatch(
                f"The categories of {text} are text, but those of {numbers} numbers. Convert one."
            ) from None
    earlier: dict[Any, set[Any]] = {name: set() for name in names}
    for one in ordered:
        for before, name in itertools.pairwise(one.names):
            earlier[name].add(before)
    sorter, order = graphlib.TopologicalSorter(earlier), list[Any]()
    with contextlib.suppress(graphlib.CycleError):
        sorter.prepare()
        ready = sorter.get_ready()
        while len(ready) == 1:
            order += ready
            sorter.done(*ready)
            ready = sorter.get_ready()
    if len(order) < len(names):
        first = ordered[0]
        other = next(one for one in reversed(list(listings)) if one != first)
        raise Mismatch(
            f"{listings[first]} has the ordered categories "
            f"{listing(first.names, len(first.names))}, and {listings[other]} has "
            f"{listing(other.names, len(other.names))}. No one order follows from the files, so "
            "give it with Column(categories=[...])."
        )
    return order


class Codebook:
    """A codebook gives each value its position in a list of categories."""

    def __init__(self, categories: Sequence[Any], where: Namer) -> None:
        self.categories, self._where = list(categories), where
        self._codes = {None: MISSING} | {name: code for code, name in enumerate(categories)}

    def code(self, name: Any) -> int:
        return MISSING if name != name else self._codes.get(name, _UNLISTED)

    def codes(self, found: Array, sources: Array) -> Array:
        """Return the code of each value, where `found[k]` comes from `sources[k]`."""
        names = values.to_numpy(found).ravel().tolist()
        codes = np.fromiter(map(self.code, names), np.int64, len(names))
        unlisted = np.flatnonzero(codes == _UNLISTED)
        if len(unlisted):
            position = unlisted[0]
            raise self.unlisted(names[position], sources[position // (found.size // len(found))])
        return codes.reshape(found.shape)

    def unlisted(self, name: Any, source: int) -> DataError:
        return Unrepresentable(
            f"{self._where(source)} has the value {short_repr(name)}, which Column(categories=...) "
            "lacks. Add it to the list, or leave such rows out with where=."
        )


class Lookup(Conversion):
    """This conversion gives codes for the strings or numbers that another conversion gives."""

    def __init__(
        self, request: ConversionRequest, inner: Conversion, categories: Sequence[Any]
    ) -> None:
        if any(element.kind not in ("number", "text") for element in request.elements):
            raise DataError(
                f"{request.where(0)} holds neither strings nor numbers, so it can't have "
                "categories=."
            )
        super().__init__(request._replace(elements=[_CODE]))
        self._inner = inner
        self._codebook = Codebook(categories, request.where_source)
        self.categories, self.keeps_shape = self._codebook.categories, inner.keeps_shape

    def joins(self, element: Element) -> bool:
        return self._inner.joins(element)

    def shape(self, stored: tuple[int, ...], element: Element) -> tuple[int, ...]:
        return self._inner.shape(stored, element)

    def is_copy(self, element: Element) -> bool:
        return False

    def apply(self, raw: Array, sources: Array, out: Array) -> None:
        found = np.empty(out.shape, self._inner.dtype)
        self._inner.apply(raw, sources, found)
        cast(self._codebook.codes(found, sources), out, sources, self._where)


class Recoding(Conversion):
    """This conversion turns each source's own codes into positions in one list.

    A missing value stays -1.

    If the list is given, some sources may store the names themselves, as anndata does where none
    repeats.
    """

    def __init__(
        self, request: ConversionRequest, index: ColumnIndex, given: Sequence[Any] | None
    ) -> None:
        super().__init__(request._replace(elements=[_CODE]))
        layouts, lists = list(index.layouts), list[tuple[Any, ...]]()
        self._is_coded = np.zeros(len(index.rows), bool)
        for source, rows in enumerate(index.rows.tolist()):
            coding = index.codings.get(source)
            element = layouts[index.layout[source]].element
            self._is_coded[source] = is_coded = isinstance(coding, Categories)
            lists.append(coding.names if isinstance(coding, Categories) else ())
            if rows and is_coded and element.dtype.kind not in "iu":
                raise DataError(
                    f"{index.where(source)} has categories, but holds {element.dtype} instead of "
                    "codes."
                )
            may_have_names = given is not None and coding in (None, Missing(b""))
            if rows and not (is_coded or may_have_names):
                raise Mismatch(
                    f"{index.where(source)} has no categories, as other sources have. List all the "
                    "names in Column(categories=[...]), or make the column categorical with "
                    'astype("category") before writing.'
                )
        categories = united(listings_of(index)) if given is None else given
        self._codebook = Codebook(categories, index.where)
        self.categories = self._codebook.categories
        # One table has the new codes of each distinct list, after an entry for its missing value.
        starts = dict.fromkeys(lists, 0)
        self._names: list[Any] = []
        for names in starts:
            starts[names] = len(self._names) + 1
            self._names += [None, *names]
        self._table = np.array(list(map(self._codebook.code, self._names)), np.int64)
        self._starts = np.array([starts[names] for names in lists], np.int64)
        self._counts = np.array(list(map(len, lists)), np.int64)
        self._is_complete = _UNLISTED not in self._table
        self._is_all_coded = self._is_coded[index.rows > 0].all()

    def is_copy(self, element: Element) -> bool:
        return False

    def apply(self, raw: Array, sources: Array, out: Array) -> None:
        if self._is_all_coded:
            return cast(self._recoded(raw, sources), out, sources, self._where)
        coded, codes = self._is_coded[sources], np.empty(raw.shape, np.int64)
        codes[coded] = self._recoded(raw[coded], sources[coded])
        codes[~coded] = self._codebook.codes(raw[~coded], sources[~coded])
        cast(codes, out, sources, self._where)

    def _recoded(self, raw: Array, sources: Array) -> Array:
        each, own = (-1, *[1] * (raw.ndim - 1)), raw.astype(np.int64)
        wrong = (own < MISSING) | (own >= self._counts[sources].reshape(each))
        if wrong.any():
            where = self._where(sources[np.nonzero(wrong)[0][0]])
            raise DataError(
                f"{where} has the code {raw[wrong][0]}, for which it lists no category. Write it "
                "again."
            )
        places = own + self._starts[sources].reshape(each)
        codes = self._table[places]
        if not self._is_complete and _UNLISTED in codes:
            unlisted = codes == _UNLISTED
            name, source = self._names[places[unlisted][0]], sources[np.nonzero(unlisted)[0][0]]
            raise self._codebook.unlisted(name, source)
        return codes
