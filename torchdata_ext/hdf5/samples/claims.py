"""What a source claims about a column's units and axes, and when two such claims contradict each other."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from torchdata_ext.compose.regions import Pick, as_places, lengths_of
from torchdata_ext.core.errors import Mismatch
from torchdata_ext.hdf5.column import Column, has_rows
from torchdata_ext.hdf5.index.descriptions import Description, Dimension
from torchdata_ext.hdf5.index.labels import Labels
from torchdata_ext.hdf5.index.opening import open_file, reading
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.samples.dense import View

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


@dataclass(frozen=True)
class Claim:
    """A claim is one thing that a source says of a column. It is compared with others on the same subject."""

    parts: Parts
    source: int
    value: Any

    def check(self, other: Any) -> None:
        """Raise `DataError` if another claim contradicts this one."""
        raise NotImplementedError

    def _refuse(self, other: "Claim", ours: str, theirs: str, remedy: str) -> NoReturn:
        raise Mismatch(
            f"{self.parts.where(self.source)} has {ours}, but {other.parts.where(other.source)} has {theirs}. "
            f'{remedy}, or pass Column(join="position") to join them as they are.'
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


class Position(Claim):
    """This claim gives the axis that a dimension is on, and the names of all the dimensions."""

    def check(self, other: Claim) -> None:
        if self.value[0] != other.value[0]:
            self._refuse(other, f"the dimensions {self.value[1]}", str(other.value[1]), "Transpose one")


@dataclass(frozen=True)
class Coordinates(Claim):
    """This claim gives the labels along one axis of a sample."""

    value: Dimension
    pick: Pick
    """The places that `select` takes."""
    slides: bool
    """Whether patches lie at several places along the axis, so that a place in a sample has no one label."""
    ragged: bool

    def check(self, other: "Coordinates") -> None:
        if self.value.digest == other.value.digest:
            return
        may_differ = self.slides or other.slides
        if self.ragged and other.ragged and not self.value.is_text and self.value.size != other.value.size:
            may_differ = True
        if may_differ and self.value.direction * other.value.direction >= 0:
            return
        ours, theirs = self._labels(), other._labels()
        if may_differ:
            one, two = (f"from {labels.shown(0)} to {labels.shown(-1)}" for labels in (ours, theirs))
            self._refuse(other, f"{self.value.name!r} {one}", f"it {two}", "Reverse one")
        if (place := ours.first_difference(theirs)) is not None:
            stored = as_places(self.pick if place < len(self.pick) else other.pick)[place]
            where = f"at place {stored} of {self.value.name!r}"
            remedy = f"Write them with the same {self.value.name!r} in the same order"
            self._refuse(other, f"{ours.shown(place)} {where}", theirs.shown(place), remedy)

    def _labels(self) -> Labels:
        files, dimension = self.parts.files, self.value
        stamp = files.stamps[self.parts.file[self.source]]
        with reading(dimension.file or stamp.path, dimension.labels):
            labels = Labels.read(open_file(dimension.file or stamp, files.locking), dimension.labels)
        return labels._replace(values=labels.values[as_places(self.pick)])


def claims_of(
    parts: Parts, source: int, description: Description, column: Column, patch: tuple[range, ...]
) -> Iterator[tuple[Hashable, Claim]]:
    """Yield each claim in a source's description after its subject.

    Args:
        patch: The window's places on the axes after the first, unless patches are to cross between sources.
    """
    if description.units:
        yield "units", Units(parts, source, description.units)
    for number, name in description.flags:
        yield ("number", number), Flag(parts, source, (number, name))
        yield ("name", name), Flag(parts, source, (number, name))
    if not (dimensions := description.dimensions):
        return
    # Parts of a sum that select differently have been aligned by the user, and are not compared.
    form = repr(column.select), len(dimensions), has_rows(column)
    names = tuple(dimension.name for dimension in dimensions)
    for axis, name in enumerate(names):
        if name and names.count(name) == 1:
            yield ("position", name, *form), Position(parts, source, (axis, names))
    inner = dimensions[1:] if has_rows(column) else dimensions
    if not any(dimension.labels for dimension in inner):
        return
    sizes = tuple(dimension.size for dimension in inner)
    view = View(None if column.offsets else column.select, sizes, parts.where(source))
    windows = dict(zip(view.along, patch, strict=False))
    for axis, (dimension, pick) in enumerate(zip(inner, view.picks, strict=True)):
        if dimension.labels and len(pick):
            slides = axis in windows and len(windows[axis]) != lengths_of(view.picks)[axis]
            yield ("labels", axis, *form), Coordinates(parts, source, dimension, pick, slides, column.ragged)


def _normal(units: str) -> Hashable:
    """Return a key that is equal for the spellings of one unit, such as "m/s" and "m s**-1"."""
    if (symbol := _symbol(re.sub(r"[\s_]", "", units))) in _SPELLINGS:
        return () if symbol == "1" else ((symbol, 1),)
    factors = [(_symbol(word), int(power or 1) * (-1 if slash else 1)) for slash, word, power in _FACTOR.findall(units)]
    # Whatever else it has, such as a number, counts as it is written.
    rest = re.sub(r"[\s.*]+(?!\d)", "", _FACTOR.sub("", units)).strip()
    return tuple(sorted(factors)) if rest in ("", "1") else (rest, *factors)


def _symbol(word: str) -> str:
    plain = word.lower().replace("degrees", "degree")
    return _SYMBOLS.get(plain) or _SYMBOLS.get(plain.removesuffix("s") if len(plain) > 4 else plain, word)
