"""What a key's values stand for, and whether the sources of a dataset or the parts of a sum agree
on it.

Each source makes claims about units and axes. Sources that are to be one series must also follow
each other in time.
"""

import itertools
import re
import statistics
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from torchdata_ext.compose.regions import Pick, as_places, lengths_of
from torchdata_ext.core.errors import Mismatch
from torchdata_ext.hdf5.column import Column, has_rows
from torchdata_ext.hdf5.convert.categories import united
from torchdata_ext.hdf5.readers.dense import RowView
from torchdata_ext.hdf5.scan.axes import Labels
from torchdata_ext.hdf5.scan.codings import Categories
from torchdata_ext.hdf5.scan.column_index import ColumnIndex
from torchdata_ext.hdf5.scan.descriptions import Description, Dimension, Period
from torchdata_ext.hdf5.scan.opening import open_file, reading

_SPELLINGS = {
    "K": "kelvin degk degreek degreekelvin",
    "degC": "c °c celsius degreec degreecelsius degcelsius degc",
    "degree": "deg degree degreenorth degreen degreeeast degreee",
    "hPa": "hpa mb mbar millibar hectopascal",
    "Pa": "pa pascal",
    "m": "meter metre",
    "s": "sec second",
    "%": "percent",
    "1": "dimensionless unitless none fraction (0-1) 0-1 - ~",
}
_SYMBOLS = {word: symbol for symbol, words in _SPELLINGS.items() for word in words.split()}
_FACTOR = re.compile(r"(/?)\s*([^\W\d]+|%|°\w*)(?:\*\*|\^)?\(?([-+]?\d+)?\)?")


_SLACK = 1.5  # Months differ by less than this factor, and one missing time doubles a step.


@dataclass(frozen=True)
class Claim:
    """A claim is one thing that a source says of a column.

    It is compared with others on the same subject.
    """

    index: ColumnIndex
    source: int
    value: Any

    def check(self, other: Any) -> None:
        """Raise `DataError` if another claim contradicts this one."""
        raise NotImplementedError

    def _refuse(self, other: "Claim", ours: str, theirs: str, remedy: str) -> NoReturn:
        raise Mismatch(
            f"{self.index.where(self.source)} has {ours}, but {other.index.where(other.source)} "
            f'has {theirs}. {remedy}, or pass Column(join="position") to join them as they are.'
        )


class Units(Claim):
    """This claim gives the units of the values."""

    def check(self, other: Claim) -> None:
        if _normal(self.value) != _normal(other.value):
            self._refuse(other, f"the units {self.value!r}", repr(other.value), "Convert one")


class Flag(Claim):
    """This claim gives a number and its name."""

    def check(self, other: Claim) -> None:
        if self.value != other.value:
            ours, theirs = ("{} for {!r}".format(*one.value) for one in (self, other))
            self._refuse(other, ours, theirs, "Write them with one numbering")


class AxisPosition(Claim):
    """This claim gives the axis that a dimension is on, and the names of all the dimensions."""

    def check(self, other: Claim) -> None:
        if self.value[0] != other.value[0]:
            self._refuse(
                other, f"the dimensions {self.value[1]}", str(other.value[1]), "Transpose one"
            )


@dataclass(frozen=True)
class Coordinates(Claim):
    """This claim gives the labels along one axis of a sample."""

    value: Dimension
    pick: Pick
    """The places that `select` takes."""
    slides: bool
    """Whether patches lie at several places along the axis, so that a place in a sample has no one
    label.
    """
    ragged: bool

    def check(self, other: "Coordinates") -> None:
        if self.value.digest == other.value.digest:
            return
        may_differ = self.slides or other.slides
        if (
            self.ragged
            and other.ragged
            and not self.value.is_text
            and self.value.size != other.value.size
        ):
            may_differ = True
        if may_differ and self.value.direction * other.value.direction >= 0:
            return
        ours, theirs = self._labels(), other._labels()
        if may_differ:
            one, two = (
                f"from {labels.shown(0)} to {labels.shown(-1)}" for labels in (ours, theirs)
            )
            self._refuse(other, f"{self.value.name!r} {one}", f"it {two}", "Reverse one")
        place = ours.first_difference(theirs)
        if place is not None:
            stored = as_places(self.pick if place < len(self.pick) else other.pick)[place]
            where = f"at place {stored} of {self.value.name!r}"
            remedy = f"Write them with the same {self.value.name!r} in the same order"
            self._refuse(other, f"{ours.shown(place)} {where}", theirs.shown(place), remedy)

    def _labels(self) -> Labels:
        files, dimension = self.index.files, self.value
        stamp = files.stamps[self.index.file[self.source]]
        with reading(dimension.file or stamp.path, dimension.labels):
            labels = Labels.read(
                open_file(dimension.file or stamp, files.locking), dimension.labels
            )
        return labels._replace(values=labels.values[as_places(self.pick)])


def claims_of(
    index: ColumnIndex,
    source: int,
    description: Description,
    column: Column,
    patch: tuple[range, ...],
) -> Iterator[tuple[Hashable, Claim]]:
    """Yield each claim in a source's description after its subject.

    Args:
        patch: The window's places on the axes after the first, unless patches are to cross between
            sources.
    """
    if description.units:
        yield "units", Units(index, source, description.units)
    for number, name in description.flags:
        yield ("number", number), Flag(index, source, (number, name))
        yield ("name", name), Flag(index, source, (number, name))
    dimensions = description.dimensions
    if not dimensions:
        return
    # Parts of a sum that select differently have been aligned by the user, and are not compared.
    form = repr(column.select), len(dimensions), has_rows(column)
    names = tuple(dimension.name for dimension in dimensions)
    for axis, name in enumerate(names):
        if name and names.count(name) == 1:
            yield ("position", name, *form), AxisPosition(index, source, (axis, names))
    inner = dimensions[1:] if has_rows(column) else dimensions
    if not any(dimension.labels for dimension in inner):
        return
    sizes = tuple(dimension.size for dimension in inner)
    view = RowView(None if column.offsets else column.select, sizes, index.where(source))
    windows = dict(zip(view.along, patch, strict=False))
    for axis, (dimension, pick) in enumerate(zip(inner, view.picks, strict=True)):
        if dimension.labels and len(pick):
            slides = axis in windows and len(windows[axis]) != lengths_of(view.picks)[axis]
            yield (
                ("labels", axis, *form),
                Coordinates(index, source, dimension, pick, slides, column.ragged),
            )


def _normal(units: str) -> Hashable:
    """Return a key that is equal for the spellings of one unit, such as "m/s" and "m s**-1"."""
    symbol = _symbol(re.sub(r"[\s_]", "", units))
    if symbol in _SPELLINGS:
        return () if symbol == "1" else ((symbol, 1),)
    factors = [
        (_symbol(word), int(power or 1) * (-1 if slash else 1))
        for slash, word, power in _FACTOR.findall(units)
    ]
    # Whatever else it has, such as a number, counts as it is written.
    rest = re.sub(r"[\s.*]+(?!\d)", "", _FACTOR.sub("", units)).strip()
    return tuple(sorted(factors)) if rest in ("", "1") else (rest, *factors)


def _symbol(word: str) -> str:
    plain = word.lower().replace("degrees", "degree")
    return _SYMBOLS.get(plain) or _SYMBOLS.get(
        plain.removesuffix("s") if len(plain) > 4 else plain, word
    )


Claims = dict[Hashable, Claim]
"""The first claim on each subject, with which all others agree."""


class KeyMeaning(NamedTuple):
    """This is the `compose.agreement.Meaning` of a key of HDF5 files."""

    name: str
    claims: Claims
    listings: dict[Categories, str]
    """Each list of categories in the files, with a dataset that has it."""
    categories: list[Any] | None
    is_given: bool
    """Whether the user chose `categories`."""

    def joined(self, other: "KeyMeaning") -> "KeyMeaning":
        claims, listings = (
            _agreed(self.claims, other.claims.items()),
            self.listings | other.listings,
        )
        if (self.categories is None) != (other.categories is None):
            raise Mismatch(
                f"{self.name!r} gives the codes of categories in one part of this sum, and other "
                "values in another. Give each part the same list in Column(categories=[...])."
            )
        if self.categories is None:
            categories = None
        elif self.is_given or other.is_given:
            categories = _given(self, other) if self.is_given else _given(other, self)
        else:
            categories = (
                self.categories if len(listings) == len(self.listings) else united(listings)
            )
        return KeyMeaning(self.name, claims, listings, categories, self.is_given or other.is_given)


def _given(chosen: KeyMeaning, other: KeyMeaning) -> list[Any] | None:
    if other.is_given and other.categories != chosen.categories:
        raise Mismatch(
            f"The parts of this sum were given different categories for {chosen.name!r}, so their "
            "codes disagree. Give each the same list in Column(categories=[...])."
        )
    return chosen.categories


def agreed_claims(index: ColumnIndex, column: Column, patch: tuple[range, ...]) -> Claims:
    """Return what the sources of a column claim, or raise `DataError` if two contradict
    each other.
    """
    firsts: dict[Hashable, int] = {}
    for source, description in index.descriptions.items():
        if index.rows[source]:
            firsts.setdefault(
                (description.units, description.flags, description.dimensions), source
            )
    claims: Claims = {}
    for source in firsts.values():
        claims = _agreed(
            claims, claims_of(index, source, index.descriptions[source], column, patch)
        )
    return claims


def _agreed(known: Claims, more: Iterable[tuple[Hashable, Claim]]) -> Claims:
    claims = dict(known)
    for subject, claim in more:
        if subject in known:
            known[subject].check(claim)
        claims.setdefault(subject, claim)
    return claims


def check_continuity(index: ColumnIndex) -> None:
    """Raise `DataError` if the step from one source's last time to the next one's first is unlike
    the other steps.
    """
    periods = [
        (source, one.period)
        for source, one in sorted(index.descriptions.items())
        if one.period is not None
    ]
    joins = []
    for (source, period), (following, later) in itertools.pairwise(periods):
        is_adjacent = not index.rows[source + 1 : following].any()
        if (
            is_adjacent
            and period.time_units == later.time_units
            and np.isfinite(later.first - period.last)
        ):
            joins.append((later.first - period.last, source, following))
    if not joins:
        return
    steps = [
        step
        for _, one in periods
        for step in (one.least_step, one.greatest_step)
        if step is not None
    ]
    # Sources of one row have no steps of their own, and say nothing against time running forwards.
    direction = -1 if steps and statistics.median(steps) < 0 else 1
    usual = [step * direction for step in steps] or [
        statistics.median_low(abs(step) for step, _, _ in joins)
    ]
    least, greatest = max(min(usual), 0) / _SLACK, max(usual) * _SLACK
    order = "Give the files as a list in the order of their times, without overlaps"
    gap = "Add what is missing, or open each unbroken stretch as a dataset and add those together"
    # A wrong order also leaves gaps, so it is reported first.
    wrong = [
        (join, order)
        for join in joins
        if join[0] * direction < least or (not steps and not join[0])
    ]
    wrong += [(join, gap) for join in joins if join[0] * direction > greatest]
    if wrong:
        (_, source, following), remedy = wrong[0]
        end, start = dict(periods)[source], dict(periods)[following]
        raise Mismatch(
            f"With continuous=True, windows would run from {_shown(end, end.last)}, the last time "
            f"of {index.where(source)}, on to {_shown(start, start.first)}, the first of "
            f"{index.where(following)}. {remedy}."
        )


def _shown(period: Period, time: float) -> str:
    return Labels(np.array([time]), period.time_units).shown(0)
