"""What scans found in files, as plain data that can be sent between processes, divided by file and
joined again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.scan.layout import Layout
from torchdata_ext.hdf5.scan.sources import PackedSources
from torchdata_ext.storage.local import Stamp


class ScanNotes(NamedTuple):
    """These notes hold what the scan of one file found besides its sources."""

    stamps: list[int]
    """The number of each file that it looked at."""
    needs: list[tuple[int, int]]
    """Pairs of positions in `stamps`, of which the first file's data draws on the second."""
    is_unmatched: bool
    missing: list[str]
    """The patterns of `groups` that match nothing."""


class ScannedColumn(NamedTuple):
    """This says where one column lies in each source. `ColumnIndex` explains its fields."""

    key: str
    layouts: list[Layout]
    entries: Array
    """Four rows, with each source's layout, file, offset and number of rows."""
    linked: dict[int, str]
    shapes: list[tuple[int, ...]]
    widths: list[int]
    codings: dict[int, Any]
    descriptions: dict[int, Any]
    others: dict[str, "ScannedColumn"]


class ScannedFiles(NamedTuple):
    """These are the contents of one file, or of several end to end."""

    stamps: list[Stamp]
    sources: PackedSources
    lengths: Array
    columns: list[ScannedColumn]
    attributes: list[list[Any]]
    notes: list[ScanNotes]
    """One for each file."""


def joined(files: Sequence[ScannedFiles]) -> ScannedFiles:
    """Put the contents of single files end to end."""
    if len(files) == 1:
        return files[0]
    known: dict[Stamp, int] = {}
    numbers = [[known.setdefault(stamp, len(known)) for stamp in file.stamps] for file in files]
    notes = [ScanNotes(own, *file.notes[0][1:]) for file, own in zip(files, numbers, strict=True)]
    sources = PackedSources.joined([file.sources for file in files])
    used = [number for number, file in enumerate(files) if len(file.lengths)] or [0]
    columns = []
    for some in zip(*(files[number].columns for number in used), strict=True):
        for number, one in zip(used, some, strict=True):
            if bool(one.widths) != bool(some[0].widths):
                first, other = sources[0], files[number].sources[0]
                name = other.name_of(one.key)
                raise DataError(
                    f"{name!r} is a sparse matrix in only one of {first} and {other}. Convert one."
                )
        columns.append(_joined_column(some, [numbers[number] for number in used]))
    by_column = zip(*(file.attributes for file in files), strict=True)
    attributes = [[value for values in column for value in values] for column in by_column]
    lengths = np.concatenate([file.lengths for file in files])
    return ScannedFiles(list(known), sources, lengths, columns, attributes, notes)


def _joined_column(some: Sequence[ScannedColumn], files: list[list[int]]) -> ScannedColumn:
    known: dict[Layout, int] = {}
    layouts = [[known.setdefault(layout, len(known)) for layout in one.layouts] for one in some]
    entries, counts = (
        np.concatenate([one.entries for one in some], axis=1),
        [one.entries.shape[1] for one in some],
    )
    for row, numbers in enumerate((layouts, files)):
        sizes = np.array(list(map(len, numbers)))
        table = np.array([number for own in numbers for number in own], np.int64)
        entries[row] = table[entries[row] + np.repeat(np.cumsum(sizes) - sizes, counts)]
    firsts = list(zip((np.cumsum(counts) - counts).tolist(), some, strict=True))
    return ScannedColumn(
        some[0].key,
        list(known),
        entries,
        {first + source: name for first, one in firsts for source, name in one.linked.items()},
        [shape for one in some for shape in one.shapes],
        [width for one in some for width in one.widths],
        {first + source: coding for first, one in firsts for source, coding in one.codings.items()},
        {
            first + source: described
            for first, one in firsts
            for source, described in one.descriptions.items()
        },
        {
            role: _joined_column([one.others[role] for one in some], files)
            for role in some[0].others
        },
    )


def of_file(whole: ScannedFiles, number: int) -> ScannedFiles:
    """Return the contents of one of the files."""
    own, notes = whole.sources.span(number), whole.notes[number]
    positions = {file: position for position, file in enumerate(notes.stamps)}
    return ScannedFiles(
        [whole.stamps[file] for file in notes.stamps],
        whole.sources.of_file(number),
        whole.lengths[own],
        [_column_of(column, own, positions) for column in whole.columns],
        [values[own] for values in whole.attributes],
        [ScanNotes(list(range(len(notes.stamps))), *notes[1:])],
    )


def _column_of(column: ScannedColumn, own: slice, files: dict[int, int]) -> ScannedColumn:
    layouts, numbers, *rest = column.entries[:, own].tolist()
    known: dict[int, int] = {}
    entries = [
        [known.setdefault(one, len(known)) for one in layouts],
        [files[one] for one in numbers],
        *rest,
    ]

    def among(values: dict[int, Any]) -> dict[int, Any]:
        sources = range(own.start, own.stop) if values else ()
        return {source - own.start: values[source] for source in sources if source in values}

    return ScannedColumn(
        column.key,
        [column.layouts[number] for number in known],
        np.array(entries, np.int64),
        among(column.linked),
        column.shapes[own],
        column.widths[own],
        among(column.codings),
        among(column.descriptions),
        {role: _column_of(other, own, files) for role, other in column.others.items()},
    )
