"""What `inspect` says about HDF5 files."""

import itertools
import posixpath
from collections.abc import Iterator
from typing import Any

import h5py

from torchdata_ext.cli.inspect.advice import advise
from torchdata_ext.cli.inspect.arrays import attribute_of, child_of, names_in
from torchdata_ext.cli.inspect.line import FileArrays, SuggestedCall
from torchdata_ext.cli.inspect.sources import Family, family_in
from torchdata_ext.cli.inspect.trial import TrialResult, training_files, working_line
from torchdata_ext.core.display import counted, listing
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.summary import Summary
from torchdata_ext.hdf5.column import Column
from torchdata_ext.hdf5.dataset import ConcatHDF5Dataset, first_field
from torchdata_ext.hdf5.readers import kinds
from torchdata_ext.hdf5.scan.opening import open_file, reading
from torchdata_ext.kernels import extension

_LISTED = 200  # Datasets of a file.
_SHOWN = 8  # Notes on keys, reasons for leaving out, and names for each reason.
_FOLDED = 3  # So many like groups or datasets are listed as one.
_HEADER = ("dataset", "shape", "type", "storage", "read path")


def describe(files: list[str], given: Any) -> tuple[dict[str, Any], Summary]:
    """Return what `--json` prints about some files, and their summary.

    `given` is how the line should name them.
    """
    sources = [given] if isinstance(given, str) else given
    chosen, given, on_files = training_files(files, given)
    path = chosen[0]
    file = open_file(path, None)
    with reading(path, "/"):
        contents = FileArrays(file)
        line, named, outcome = working_line(contents, chosen, given)
        named_files = chosen if named is given else chosen[:1]
        slow, advice = advise(line, named_files, sources)
        source = line.family.paths[0] if line.family else ""
        used = [posixpath.normpath(posixpath.join(source, key.name)) for key in line.keys]
        folded: list[Family] = []
        in_table = dict(itertools.islice(_shapes(file, "", [file.id], folded), _LISTED))
        # Programs get each member of a family too.
        shapes = dict(itertools.islice(_shapes(file, "", [file.id], None), _LISTED))
        is_cut = len(in_table) == _LISTED
        for name in used[:_LISTED]:
            if isinstance(file[name], h5py.Dataset):
                in_table[name] = file[name].shape
    datasets = [
        _dataset(path, name, shape, advice if name in slow else None)
        for name, shape in (shapes | in_table).items()
    ]
    found = {
        "kind": "hdf5",
        "files": files,
        "datasets": datasets,
        "repeated": [
            {"pattern": family.pattern, "first": family.paths[0], "count": len(family.paths)}
            for family in folded
        ],
        "writer": contents.writer,
        "python": line.python(named) if line.keys else None,
        "advice": [advice] if advice else [],
        "samples": len(outcome.dataset or ()),
        "notes": _notes(line, outcome) + on_files,
        "left_out": [{"name": name, "reason": reason} for name, reason in line.left_out],
    }
    title = path
    if len(chosen) > 1:
        title = f"{len(chosen):,} HDF5 files, of which the first is {path}"
    if contents.writer:
        title += f", in the layout of {contents.writer}"
    if is_cut:
        title += f" (its first {_LISTED} datasets)"
    rows = _table_rows([one for one in datasets if one["name"] in in_table], set(used), folded)
    return found, Summary(title, _HEADER, rows, f"Kernels: {extension.describe()}.")


def _table_rows(
    datasets: list[dict[str, Any]], used: set[str], folded: list[Family]
) -> list[tuple[str, ...]]:
    """Return a row for each dataset. The line's own come first, as a summary shows only so many."""

    def is_unused(one: dict[str, Any]) -> bool:
        return one["name"] not in used and posixpath.dirname(one["name"]) not in used

    rows: list[tuple[str, ...]] = []
    for one in sorted(datasets, key=is_unused):
        name = one["name"]
        count = 1
        for family in reversed(folded):  # One inside another comes later.
            first = family.paths[0]
            if name == first or name.startswith(f"{first}/"):
                name = family.pattern + name.removeprefix(first)
                count *= len(family.paths)
        if count > 1:
            name += f" (first of {count:,})"
        shape = str(list(one["shape"] or ()))
        rows.append((name, shape, one["dtype"], one["storage"], one["read_path"]))
    return rows


def explanation(found: dict[str, Any]) -> list[str]:
    """Return the paragraphs that follow the line: what it gives, and what it leaves out."""
    reasons: dict[str, list[str]] = {}
    for one in found["left_out"]:
        reasons.setdefault(one["reason"], []).append(one["name"])
    lines = [
        f"{listing(names, len(names), _SHOWN)}: {reason}." for reason, names in reasons.items()
    ]
    if len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"{len(lines) - _SHOWN} more lines, which --json has."]
    if not found["python"]:
        heading = "No line that loads samples was found" + (":" if lines else ".")
    elif lines:
        heading = "It leaves out:"
    else:
        return found["notes"]
    return [*found["notes"], "\n    ".join([heading, *lines])]


def _shapes(
    group: h5py.Group, prefix: str, above: list[Any], folded: list[Family] | None
) -> Iterator[tuple[str, tuple[int, ...] | None]]:
    """Yield the name and shape of each dataset and broken link, but not PyTables' indexes.

    With `folded`, only a family's first member is listed, and the family is added to that list.
    """
    names = names_in(group)
    repeats = set()
    if folded is not None:
        family = family_in(prefix, group, names)
        if family is not None and len(family.paths) >= _FOLDED:
            folded.append(family)
            repeats = set(family.paths[1:])
    for name in names:
        if prefix + name in repeats:
            continue
        node = child_of(group, name)
        if isinstance(node, h5py.Group):
            if node.id not in above and attribute_of(node, "CLASS") != "TINDEX":
                yield from _shapes(node, f"{prefix}{name}/", [*above, node.id], folded)
        elif not isinstance(node, h5py.Datatype):
            yield prefix + name, None if node is None else node.shape


def _dataset(
    path: str, name: str, shape: tuple[int, ...] | None, advice: str | None
) -> dict[str, Any]:
    """Return how one dataset is stored and read, found by opening it as numbers or as bytes."""
    found = {
        "name": name,
        "shape": shape,
        "dtype": "",
        "storage": "",
        "advice": advice,
        "readable": False,
    }
    has_rows = bool(shape and shape[0])
    errors = []
    for dtype in (None, bytes):
        try:
            column = Column(name, whole=not has_rows, decode=False, dtype=dtype)
            field = first_field(ConcatHDF5Dataset(path, column))
        except DataError as error:
            errors.append(str(error).replace(path, "this file"))
            continue
        found.update(dtype=field.type_name(), storage=kinds.storage(field), readable=True)
        return {**found, "read_path": kinds.read_path(field)}
    return {**found, "read_path": f"none: {errors[0]}"}


def _notes(line: SuggestedCall, outcome: TrialResult) -> list[str]:
    if outcome.dataset is None:
        return []
    parts = [f"{row[0]!r}: {row[1]}" for row in outcome.dataset._summary().rows]
    sample = ", ".join(parts[:_SHOWN])
    if len(parts) > _SHOWN:
        sample += f" and {len(parts) - _SHOWN:,} more"
    notes = [f"That gives {counted(len(outcome.dataset), 'sample')} of {{{sample}}}."]
    noted = [pair for pair in zip(line.names(), line.keys, strict=True) if pair[1].note]
    notes += [f"{name!r} {key.note}." for name, key in noted[:_SHOWN]]
    return notes + line.notes + [f"It warns: {text}" for text in outcome.warned]
