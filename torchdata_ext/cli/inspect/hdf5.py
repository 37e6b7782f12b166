"""What `inspect` says about HDF5 files."""

import itertools
import posixpath
from collections.abc import Iterator
from typing import Any

import h5py

from torchdata_ext.cli.inspect import repack
from torchdata_ext.cli.inspect.arrays import attribute_of, child_of, names_in
from torchdata_ext.cli.inspect.line import FileArrays, SuggestedCall, key_python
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
_HEADER = ("dataset", "shape", "type", "storage", "read path")


def describe(files: list[str], given: Any) -> tuple[dict[str, Any], Summary]:
    """Return what `--json` prints about some files, and their summary.

    `given` is how the line should name them.
    """
    chosen, given, on_files = training_files(files, given)
    path = chosen[0]
    file = open_file(path, None)
    with reading(path, "/"):
        contents = FileArrays(file)
        line, named, outcome = working_line(contents, chosen, given)
        named_files = chosen if named is given else chosen[:1]
        slow, advice = repack.advise(line, contents.datasets(), named_files)
        source = line.family.paths[0] if line.family else ""
        used = [posixpath.normpath(posixpath.join(source, key.name)) for key in line.keys]
        shapes = dict(itertools.islice(_shapes(file, "", [file.id]), _LISTED))
        is_cut = len(shapes) == _LISTED
        for name in used[:_LISTED]:
            if isinstance(file[name], h5py.Dataset):
                shapes[name] = file[name].shape
    datasets = [
        _dataset(path, name, shape, advice if name in slow else None)
        for name, shape in shapes.items()
    ]
    found = {
        "kind": "hdf5",
        "files": files,
        "datasets": datasets,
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
    rows = _table_rows(datasets, set(used))
    return found, Summary(title, _HEADER, rows, f"Kernels: {extension.describe()}.")


def _table_rows(datasets: list[dict[str, Any]], used: set[str]) -> list[tuple[str, ...]]:
    """Return a row for each dataset. The line's own come first, as a summary shows only so many."""

    def is_unused(one: dict[str, Any]) -> bool:
        return one["name"] not in used and posixpath.dirname(one["name"]) not in used

    rows: list[tuple[str, ...]] = []
    for one in sorted(datasets, key=is_unused):
        shape = str(list(one["shape"] or ()))
        rows.append((one["name"], shape, one["dtype"], one["storage"], one["read_path"]))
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
    group: h5py.Group, prefix: str, above: list[Any]
) -> Iterator[tuple[str, tuple[int, ...] | None]]:
    """Yield the name and shape of each dataset and broken link, but not PyTables' indexes."""
    for name in names_in(group):
        node = child_of(group, name)
        if isinstance(node, h5py.Group):
            if node.id not in above and attribute_of(node, "CLASS") != "TINDEX":
                yield from _shapes(node, f"{prefix}{name}/", [*above, node.id])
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
    parts = [row[1] for row in outcome.dataset._summary().rows]
    sample = ", ".join(parts[:_SHOWN])
    if len(parts) > _SHOWN:
        sample += f" and {len(parts) - _SHOWN:,} more"
    notes = [f"That gives {counted(len(outcome.dataset), 'sample')} of ({sample})."]
    noted = [key for key in line.keys if key.note]
    for key in noted[:_SHOWN]:
        name = key_python(key) if "fields" in key.options else repr(key.name)
        notes.append(f"{name} {key.note}.")
    return notes + line.notes + [f"It warns: {text}" for text in outcome.warned]
