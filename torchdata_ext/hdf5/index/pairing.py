"""Checking that the columns of one source belong together, row for row."""

from torchdata_ext.core.errors import DataError, Mismatch
from torchdata_ext.hdf5.index.axes import AxisFinder
from torchdata_ext.hdf5.index.labels import Labels
from torchdata_ext.hdf5.index.members import Member
from torchdata_ext.hdf5.index.opening import reading


def check_members(members: list[Member], finder: AxisFinder) -> None:
    """Raise `DataError` unless row i of each of these columns is of the same sample."""
    main, *others = members
    for one in others:
        if main.axes and one.axes:
            _check_sample_axis(main, one)
            _check_sample_axis(one, main)
        if one.rows != main.rows and not (one.column.align and one.rows):
            other = repr(one.name) if one.path == main.path else str(one)
            raise DataError(
                f"{main.path}: {main.name!r} has {main.rows:,} rows, but {other} has {one.rows:,}. Each key needs a "
                "row for every sample: leave out one that is of something else, and write an incomplete one again."
            )
        if one.path != main.path and one.rows and not (one.column.join or main.column.join):
            with reading(one.path, one.name):
                _check_companion(main, one, finder)


def _check_sample_axis(main: Member, other: Member) -> None:
    dimensions = [axis.dimension for axis in other.axes]
    along = main.dimension
    if along and along in dimensions[1:] and dimensions[0] != along:
        raise Mismatch(
            f"The rows of {main} run along {along!r}, but those of {other} along {dimensions[0]!r}. Leave one out, or "
            "give each the Column(axis=...) that has the same dimension."
        )


def _check_companion(main: Member, other: Member, finder: AxisFinder) -> None:
    remedy = 'Check the function given as file=. To pair them regardless, pass Column(join="position").'
    ours, theirs = main.times(finder), other.times(finder)
    if other.column.align:
        if ours is not None and theirs is not None and _are_apart(ours, theirs):
            raise Mismatch(
                f"{main} runs from {ours.shown(0)} to {ours.shown(-1)}, but {other} from {theirs.shown(0)} to "
                f"{theirs.shown(-1)}. {remedy}"
            )
    else:
        if (ours is None or theirs is None) and main.dimension and main.dimension == other.dimension:
            ours, theirs = finder.labels(main.axes[0]), finder.labels(other.axes[0])
        if ours is not None and theirs is not None and (row := ours.first_difference(theirs)) is not None:
            raise Mismatch(
                f"Row {row} of {main} is of {ours.shown(row)}, but in {other} of {theirs.shown(row)}. {remedy}"
            )
    # A target may well lie on a finer grid than its input, but hardly on one that is upside down.
    later = {axis.dimension: finder.labels(axis) for axis in main.axes[1:]}
    for axis in other.axes[1:]:
        ours, theirs = later.get(axis.dimension), finder.labels(axis)
        if ours is not None and theirs is not None and _are_reordered(ours, theirs):
            raise Mismatch(f"{main} and {other} have their {axis.dimension!r} in different orders. {remedy}")


def _are_apart(ours: Labels, theirs: Labels) -> bool:
    if not (ours.is_dates and ours.time_units == theirs.time_units and len(ours.values)):
        return False
    return ours.values.max() < theirs.values.min() or theirs.values.max() < ours.values.min()


def _are_reordered(ours: Labels, theirs: Labels) -> bool:
    if ours.is_text and theirs.is_text:
        return set(ours.values) == set(theirs.values) and ours.first_difference(theirs) is not None
    return ours.direction() * theirs.direction() < 0
