"""Deciding, before anything is written, which datasets of a file get new chunks."""

import fnmatch
import os
import posixpath
from dataclasses import dataclass, field
from typing import NamedTuple

import h5py

from torchdata_ext.cli.inspect.arrays import child_of
from torchdata_ext.cli.inspect.line import FileArrays
from torchdata_ext.cli.repack import chunking
from torchdata_ext.cli.repack.chunking import NewStorage, Shape
from torchdata_ext.cli.repack.elements import address_of, holds_objects
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.warning import warn
from torchdata_ext.hdf5.scan import filters
from torchdata_ext.hdf5.scan.elsewhere import other_files
from torchdata_ext.hdf5.scan.opening import open_file, reading


class ReadPattern(NamedTuple):
    """This is how the user says that the files will be read."""

    window: Shape
    axes: list[tuple[str, Shape]]
    """Pairs of a pattern of datasets' names, or "" for all, and the axes of their samples."""
    only: list[str]
    """Patterns of the datasets that may change. With none, all may."""


@dataclass
class FilePlan:
    """A plan says what becomes of one file."""

    source: str
    changes: dict[int, NewStorage] = field(default_factory=dict)
    """The new storage of datasets, by their addresses in the source."""
    changed: list[tuple[str, Shape, NewStorage]] = field(default_factory=list)
    """The name, old chunks and new storage of each."""
    work: int = 0
    """The bytes to move."""
    room: int = 0
    """About how many bytes the copy takes."""
    matched: set[str] = field(default_factory=set)
    """Those of the user's patterns that name a dataset here, and "" if one has the axes for all."""


def plan_file(path: str, wanted: ReadPattern) -> FilePlan:
    plan = FilePlan(path)
    with open_file(path, None) as file:
        names: list[bytes] = []
        with reading(path, "/"):
            h5py.h5o.visit(file.id, names.append)
            usual_axes = _usual_axes(file)
        for name in names:
            with reading(path, os.fsdecode(name)):
                found = h5py.h5o.open(file.id, name)
                if isinstance(found, h5py.h5d.DatasetID):
                    _add(plan, h5py.Dataset(found), os.fsdecode(name), wanted, usual_axes)
    return plan


def _usual_axes(file: h5py.File) -> dict[str, Shape]:
    """Return the axes that count samples, as `inspect` finds them. A whole dataset has none."""
    contents = FileArrays(file)
    line = contents.line()
    axes: dict[str, Shape] = {}
    for source in line.family.paths if line.family else [""]:
        for one in contents.found:
            name = posixpath.normpath(posixpath.join(source, one.name))
            if one.options.get("whole"):
                axes[name] = ()
            elif "axis" in one.options:
                axes[name] = one.axes
    return axes


def _add(
    plan: FilePlan, node: h5py.Dataset, name: str, wanted: ReadPattern, usual_axes: dict[str, Shape]
) -> None:
    plist = node.id.get_create_plist()
    if plist.get_layout() == h5py.h5d.VIRTUAL or plist.get_external_count():
        # HDF5 would give zeros for a file that is missing.
        other_files(node.id, plan.source, name, None)
    patterns = [*wanted.only, *(pattern for pattern, _ in wanted.axes)]
    matched = {pattern for pattern in patterns if pattern and _matches(node, name, pattern)}
    plan.matched |= matched
    if any(not pattern and _are_axes_of(given, node.ndim) for pattern, given in wanted.axes):
        plan.matched.add("")
    storage = None
    may_change = not wanted.only or not matched.isdisjoint(wanted.only)
    if may_change and node.chunks and node.size and _can_rewrite(node, name, plan.source):
        axes = _given_axes(node, f"{plan.source}: {name!r}", wanted, matched)
        axes = axes or usual_axes.get(name, (0,))
        if wanted.window and not axes:
            axes = (0,)
        box = chunking.sample_box(node.shape, axes, wanted.window)
        storage = chunking.better_storage(node, box)
    stored = node.id.get_storage_size()
    if storage is None:
        plan.work += stored
        plan.room += stored
        return
    plan.changes[address_of(node.id)] = storage
    plan.changed.append((name, node.chunks, storage))
    nbytes = node.size * node.id.get_type().get_size()
    if chunking.is_mostly_unwritten(node.id):
        nbytes = chunking.written_bytes(node.id)
    plan.work += nbytes
    plan.room += stored if storage.is_compressed else nbytes


def _given_axes(node: h5py.Dataset, what: str, wanted: ReadPattern, matched: set[str]) -> Shape:
    """Return the axes that the user gave for a dataset's name, or else for all, or else none."""
    axes: Shape = ()
    for pattern, given in sorted(wanted.axes, key=lambda pair: bool(pair[0])):
        fits = _are_axes_of(given, node.ndim)
        if pattern in matched and not fits:
            raise DataError(
                f"{what} has the shape {node.shape}, which lacks the axes {given} of --axis."
            )
        if fits and (not pattern or pattern in matched):
            axes = given
    return axes


def _matches(node: h5py.Dataset, name: str, pattern: str) -> bool:
    """Return whether a pattern names a dataset or a group above it, perhaps through a link."""
    pattern = pattern.strip("/")
    if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}/*"):
        return True
    return name.startswith(f"{pattern}/") or child_of(node.file, pattern) == node


def _are_axes_of(axes: Shape, rank: int) -> bool:
    return len({axis % rank for axis in axes if -rank <= axis < rank}) == len(axes)


def _can_rewrite(node: h5py.Dataset, name: str, path: str) -> bool:
    for step in chunking.pipeline_of(node.id):
        if not filters.load_plugin(step.code):
            warn(
                f"{path}: {name!r} keeps its chunks, since it is compressed with "
                f"{filters.missing_filter(step.code)}."
            )
            return False
    # The chunks of such values hold only where they are.
    return not holds_objects(node.id.get_type())
