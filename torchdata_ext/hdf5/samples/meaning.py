"""What a key's values stand for, and whether sources, or the parts of a sum, agree on it.

Each source makes claims about units and axes. Sources that are to be one series must also follow
each other in time.
"""

import itertools
import re
import statistics
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from torchdata_ext.compose.regions import Pick, as_places, lengths_of
from torchdata_ext.core.errors import Mismatch
from torchdata_ext.hdf5.column import Column, has_rows, patch_axes, sample_axis
from torchdata_ext.hdf5.convert.categories import united
from torchdata_ext.hdf5.readers.views import RowView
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
_FOR_ORDER = "Give the files as a list in the order of their times, without overlaps"
_FOR_GAP = "Add what is missing, or open each unbroken stretch as a dataset and add those together"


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
            ours, theirs = f"the dimensions {self.value[1]}", str(other.value[1])
            self._refuse(other, ours, theirs, "Transpose one")


@dataclass(frozen=True)
class Coordinates(Claim):
    """This claim gives the labels along one axis of a sample."""

    value: Dimension
    pick: Pick
    """The places that `select` takes."""
    slides: bool
    """Whether patches lie at several places on the axis, so that no place has one label."""
    ragged: bool

    def check(self, other: "Coordinates") -> None:
        if self.value.digest == other.value.digest:
            return
        are_ragged = self.ragged and other.ragged and self.value.size != other.value.size
        may_differ = self.slides or other.slides or (are_ragged and not self.value.is_text)
        if may_differ and self.value.direction * other.value.direction >= 0:
            return
        ours, theirs = self._labels(), other._labels()
        if may_differ:
            one = f"from {ours.shown(0)} to {ours.shown(-1)}"
            two = f"from {theirs.shown(0)} to {theirs.shown(-1)}"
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
            file = open_file(dimension.file or stamp, files.locking)
            labels = Labels.read(file, dimension.labels)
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
    if isinstance(column.axis, tuple):  # The first keeps its place in a sample.
        first = sample_axis(column) % len(names)
        names = (*names[1 : first + 1], names[0], *names[first + 1 :])
    for axis, name in enumerate(names):
        if name and names.count(name) == 1:
            yield ("position", name, *form), AxisPosition(index, source, (axis, names))
    inner = dimensions[1:] if has_rows(column) else dimensions
    if not any(dimension.labels for dimension in inner):
        return
    sizes = tuple(dimension.size for dimension in inner)
    view = RowView(None if column.offsets else column.select, sizes, index.where(source))
    axes = patch_axes(column, len(dimensions)) or view.along
    windows = dict(zip(axes, patch, strict=False))
    for axis, (dimension, pick) in enumerate(zip(inner, view.picks, strict=True)):
        if dimension.labels and len(pick):
            slides = axis in windows and len(windows[axis]) != lengths_of(view.picks)[axis]
            claim = Coordinates(index, source, dimension, pick, slides, column.ragged)
            yield ("labels", axis, *form), claim


def _normal(units: str) -> Hashable:
    """Return a key that is equal for the spellings of one unit, such as "m/s" and "m s**-1"."""
    symbol = _symbol(re.sub(r"[\s_]", "", units))
    if symbol in _SPELLINGS:
        return () if symbol == "1" else ((symbol, 1),)
    factors = []
    for slash, word, power in _FACTOR.findall(units):
        sign = -1 if slash else 1
        factors.append((_symbol(word), sign * int(power or 1)))
    # Whatever else it has, such as a number, counts as it is written.
    rest = re.sub(r"[\s.*]+(?!\d)", "", _FACTOR.sub("", units)).strip()
    return tuple(sorted(factors)) if rest in ("", "1") else (rest, *factors)


def _symbol(word: str) -> str:
    plain = word.lower().replace("degrees", "degree")
    singular = plain.removesuffix("s") if len(plain) > 4 else plain
    return _SYMBOLS.get(plain) or _SYMBOLS.get(singular, word)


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
        claims = _agreed(self.claims, other.claims.items())
        listings = self.listings | other.listings
        if (self.categories is None) != (other.categories is None):
            raise Mismatch(
                f"{self.name!r} gives the codes of categories in one part of this sum, and other "
                "values in another. Give each part the same list in Column(categories=[...])."
            )
        if self.categories is None:
            categories = None
        elif self.is_given:
            categories = _given(self, other)
        elif other.is_given:
            categories = _given(other, self)
        elif len(listings) == len(self.listings):
            categories = self.categories
        else:
            categories = united(listings)
        return KeyMeaning(self.name, claims, listings, categories, self.is_given or other.is_given)


def _given(chosen: KeyMeaning, other: KeyMeaning) -> list[Any] | None:
    if other.is_given and other.categories != chosen.categories:
        raise Mismatch(
            f"The parts of this sum were given different categories for {chosen.name!r}, so their "
            "codes disagree. Give each the same list in Column(categories=[...])."
        )
    return chosen.categories


def agreed_claims(index: ColumnIndex, column: Column, patch: tuple[range, ...]) -> Claims:
    """Return what the sources of a column claim, or raise `DataError` if two disagree."""
    firsts: dict[Hashable, int] = {}
    for source, description in index.descriptions.items():
        if index.rows[source]:
            said = description.units, description.flags, description.dimensions
            firsts.setdefault(said, source)
    claims: Claims = {}
    for source in firsts.values():
        more = claims_of(index, source, index.descriptions[source], column, patch)
        claims = _agreed(claims, more)
    return claims


def claims_of_key(columns: Sequence[Claims]) -> Claims:
    """Return the claims of a key's columns, each of which has subjects of its own."""
    if len(columns) == 1:
        return columns[0]
    return {
        (position, subject): claim
        for position, claims in enumerate(columns)
        for subject, claim in claims.items()
    }


def _agreed(known: Claims, more: Iterable[tuple[Hashable, Claim]]) -> Claims:
    claims = dict(known)
    for subject, claim in more:
        if subject in known:
            known[subject].check(claim)
        claims.setdefault(subject, claim)
    return claims


def check_continuity(index: ColumnIndex) -> None:
    """Raise `DataError` if the step in time from one source to the next is unlike the others."""
    periods: dict[int, Period] = {}
    steps = []
    for source, description in sorted(index.descriptions.items()):
        if description.period is not None:
            periods[source] = period = description.period
            steps += [one for one in (period.least_step, period.greatest_step) if one is not None]
    joins = []
    for (source, period), (following, later) in itertools.pairwise(periods.items()):
        is_adjacent = not index.rows[source + 1 : following].any()
        step = later.first - period.last
        if is_adjacent and period.time_units == later.time_units and np.isfinite(step):
            joins.append((step, source, following))
    if not joins:
        return
    # Sources of one row have no steps of their own, and say nothing against time running forwards.
    direction = -1 if steps and statistics.median(steps) < 0 else 1
    usual = [step * direction for step in steps]
    if not steps:
        usual = [statistics.median_low(abs(step) for step, _, _ in joins)]
    least, greatest = max(min(usual), 0) / _SLACK, max(usual) * _SLACK
    too_short = [one for one in joins if one[0] * direction < least or not (steps or one[0])]
    too_long = [one for one in joins if one[0] * direction > greatest]
    if too_short or too_long:
        # A wrong order also leaves gaps, so it is reported first.
        _, source, following = (too_short or too_long)[0]
        end, start = periods[source], periods[following]
        remedy = _FOR_ORDER if too_short else _FOR_GAP
        raise Mismatch(
            f"With continuous=True, windows would run from {_shown(end, end.last)}, the last time "
            f"of {index.where(source)}, on to {_shown(start, start.first)}, the first of "
            f"{index.where(following)}. {remedy}."
        )


def _shown(period: Period, time: float) -> str:
    return Labels(np.array([time]), period.time_units).shown(0)
