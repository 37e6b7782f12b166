"""Choosing the line of Python that loads an HDF5 file: its keys, its sources and its windows."""

import itertools
import math
import posixpath
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import h5py

from torchdata_ext.cli.inspect.arrays import MAX_OBJECTS, Candidate, candidates_in, child_of, walk
from torchdata_ext.cli.inspect.sources import MANY, Family, largest_family
from torchdata_ext.cli.inspect.writers import interpret, writer_of
from torchdata_ext.core.display import size

_LARGE_SAMPLE = 32 << 20
_PATCH_VALUES = 64**3
_TIME_STEPS = 5
_MIN_SIDE = 32  # Of a volume.
_MAX_CHANNELS = 8
_VOLUME_NAMES = re.compile(
    r"(?<![a-z])(raw|vol|volumes?|ct|mri|em|tomogram)(?![a-z])", re.IGNORECASE
)
_VOLUME_ATTRIBUTES = ("resolution", "spacing", "voxel_size", "element_size_um")


@dataclass
class SuggestedCall:
    """This is a line: a suggested call of `ConcatHDF5Dataset`, with what it leaves out and why."""

    keys: list[Candidate]
    """The first is the main data."""
    family: Family | None = None
    groups: str = ""
    """The Python for `groups=`."""
    window: tuple[int, ...] = ()
    is_tiled: bool = False
    left_out: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def names(self) -> list[str]:
        """Return each key's name in a sample, which is its path where that tells it apart."""
        counts = Counter(key.name for key in self.keys)
        names = []
        for key in self.keys:
            if key.name == ".":
                names.append("data")
            elif counts[key.name] > 1:  # A table has a key for each type.
                names.append(f"{key.name}/{key.options['fields'][0]}")
            else:
                names.append(key.name)
        return names

    def python(self, files: Any) -> str:
        pairs = zip(self.names(), self.keys, strict=True)
        entries = ", ".join(f"{name!r}: {key_python(key)}" for name, key in pairs)
        parts = [repr(files), f"{{{entries}}}"]
        if self.groups:
            parts.append(f"groups={self.groups}")
        if self.window:
            parts.append(f"window={self.window}")
        if self.is_tiled:
            parts += [f"stride={self.window}", "cover=True"]
        return f"ConcatHDF5Dataset({', '.join(parts)})"


def key_python(key: Candidate) -> str:
    options = "".join(
        f", {name}={'bytes' if value is bytes else repr(value)}"
        for name, value in key.options.items()
    )
    return f"Column({key.name!r}{options})" if options else repr(key.name)


class FileArrays:
    """These are a file's arrays as their writer means them, from which lines are drawn up."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        family = largest_family(file)
        outside = self._look(frozenset(family.paths if family else ()))
        inside = candidates_in(family.inside()) if family else []
        self.writer = writer_of(file, outside + inside)
        if family and not _are_sources(family, self.writer, inside, outside):
            family = None
            outside = self._look(frozenset())
        self._family = family
        self._outside = [one.name for one in outside] if family else []
        self.found = interpret(self.writer, inside if family else outside)

    def _look(self, skipped: frozenset[str]) -> list[Candidate]:
        """Return the file's arrays outside the `skipped` paths, and note if there were too many."""
        nodes = list(itertools.islice(walk(self._file, skipped), MAX_OBJECTS + 1))
        self._is_partial = len(nodes) > MAX_OBJECTS
        return candidates_in(nodes[:MAX_OBJECTS])

    def line(self) -> SuggestedCall:
        """Return the best line of the arrays not yet found unfit.

        It has no keys if none is left.
        """
        usable = [one for one in self.found if not one.unfit]
        unfit = [(one.name, one.unfit) for one in self.found if one.unfit]
        line = SuggestedCall([], self._family, left_out=unfit)
        with_rows = [one for one in usable if one.shape]
        main = max(with_rows, key=lambda one: (one.rank, one.nbytes), default=None)
        if self._family and usable and (main is None or _is_one_sample(main, usable)):
            for one in sorted(usable, key=lambda one: -one.nbytes):
                _add_whole(line, one)
        elif main is None:
            line.left_out += [(one.name, "a single value") for one in usable]
        else:
            _add_rows(line, main, usable)
        if self._family:
            self._add_groups(line, self._family)
        if self._is_partial:
            line.notes.append(f"Only the first {MAX_OBJECTS:,} datasets and groups were looked at.")
        return line

    def _add_groups(self, line: SuggestedCall, family: Family) -> None:
        line.groups = repr(family.pattern)
        parent = posixpath.dirname(family.paths[0])
        line.left_out += [
            (f"/{name}", "outside the groups") for name in self._outside if name != "mask/train"
        ]
        # robomimic lists its training demos here, and the others are for validation.
        listed = child_of(self._file, "mask/train")
        is_vector = isinstance(listed, h5py.Dataset) and listed.ndim == 1
        if is_vector and h5py.check_string_dtype(listed.dtype):
            names = "file['mask/train'].asstr()"
            line.groups = f"lambda file: [{parent + '/'!r} + name for name in {names}]"
            line.notes.append(
                "It takes the groups that 'mask/train' lists. For all, use "
                f"groups={family.pattern!r}."
            )


def _are_sources(
    family: Family, writer: str | None, inside: list[Candidate], outside: list[Candidate]
) -> bool:
    """Tell whether a family's members are the sources, given the arrays in and outside it."""
    # The parts that a writer makes may look alike. Only netCDF's groups are the user's own.
    if writer is not None and not (writer == "netCDF" and isinstance(family.nodes[0], h5py.Group)):
        return False
    rows = max(inside, key=lambda one: one.nbytes).shape[:1] if inside else ()
    # "camera1" and "camera2" beside labels of their length are columns.
    has_labels = rows and any(one.shape[:1] == rows for one in outside if not one.unfit)
    if has_labels and len(family.paths) < MANY:
        return False
    return family.nbytes() >= max((one.nbytes for one in outside), default=0)


def _is_one_sample(main: Candidate, usable: list[Candidate]) -> bool:
    """Return whether each member of a family is one sample, and not a run such as an episode."""
    shape = main.shape
    if len(shape) > 3 or main.nbytes > _LARGE_SAMPLE or not isinstance(main.node, h5py.Dataset):
        return False
    if any(one.options.keys() & {"offsets", "axis"} for one in usable):
        return False
    has_channels = len(shape) == 3 and (shape[0] in (1, 3) or shape[2] in (1, 3, 4))
    is_picture = has_channels and main.node.dtype == "u1"
    together = sum(one.shape[:1] == shape[:1] for one in usable)
    return main.name == "." or is_picture or (together < len(usable) and together < 3)


def _add_whole(line: SuggestedCall, one: Candidate) -> None:
    """Add a key of which each member of the family gives one sample."""
    assert line.family is not None
    others = [node if one.name == "." else child_of(node, one.name) for node in line.family.nodes]
    one.options["whole"] = True
    shapes = {getattr(node, "shape", None) for node in others}
    # Images that are stored apart seldom share a size, and their datasets don't tell.
    if one.options.get("decode") == "image" or len(shapes) > 1:
        one.options["ragged"] = True
    line.keys.append(one)


def _add_rows(line: SuggestedCall, main: Candidate, usable: list[Candidate]) -> None:
    """Add the main key, and those that have a row for each of its rows."""
    _mark_channels(usable)
    beside = []
    for one in usable:
        one.options.pop("whole", None)
        if not one.shape:
            line.left_out.append(
                (one.name, "a single value, which Column(whole=True) gives to every sample")
            )
        elif one.shape[0] != main.shape[0]:
            line.left_out.append((one.name, f"not of length {main.shape[0]:,}"))
        elif one.dimension not in (main.dimension, "") and main.dimension:
            line.left_out.append((one.name, "another set of samples"))
        elif one is not main:
            beside.append(one)
    _add_window(line, main, beside)
    axes = len(line.window)
    line.keys.append(main)
    for one in beside:
        if axes and not (one.is_numbers and one.shape[:axes] == main.shape[:axes]):
            line.left_out.append(
                (one.name, f"without the axes that the window runs over, {list(main.shape[:axes])}")
            )
        elif not axes and one.row_bytes > _LARGE_SAMPLE:
            line.left_out.append((one.name, f"{size(one.row_bytes)} a row"))
        else:
            line.keys.append(one)


def _mark_channels(usable: list[Candidate]) -> None:
    """Make patches of each volume `[channel, z, y, x]` that has labels `[z, y, x]` beside it."""
    arrays = [one for one in usable if one.is_numbers and "axis" not in one.options]
    shapes = {one.stored_shape for one in arrays}
    for one in arrays:
        if len(one.stored_shape) != 4 or not _VOLUME_NAMES.search(one.name):
            continue
        channels, space = one.stored_shape[0], one.stored_shape[1:]
        if channels <= _MAX_CHANNELS and space in shapes and min(space) >= _MIN_SIDE:
            one.options["axis"] = (1, 2, 3)


def _add_window(line: SuggestedCall, main: Candidate, beside: list[Candidate]) -> None:
    """Cut volumes, and rows that are too large to be samples, into patches."""
    shape = main.shape
    if not main.is_numbers or len(shape) < 2:
        return
    if any(len(one.axes) > 1 for one in (main, *beside)):
        line.window = tuple(min(length, 64) for length in shape[:3])
        line.is_tiled = True
    elif _is_volume(main, beside):
        line.window = tuple(min(length, 64) for length in shape)
        line.is_tiled = True
        line.notes.append(
            "It cuts a volume into patches. For a stack of images, leave out window, stride and "
            "cover."
        )
    elif main.row_bytes > _LARGE_SAMPLE:
        steps = min(_TIME_STEPS, _LARGE_SAMPLE * shape[1] // main.row_bytes)
        if len(shape) > 3 and steps:
            line.window = (1, steps)
        else:
            long = sum(length > _MIN_SIDE for length in shape[1:]) or 1
            side = 2 ** int(math.log2(_PATCH_VALUES) / long)
            line.window = (1, *(min(length, side) for length in shape[1:]))
            line.is_tiled = True
        line.notes.append(
            f"A row of {main.name!r} has {size(main.row_bytes)}, so the window takes a part of one."
        )


def _is_volume(main: Candidate, beside: list[Candidate]) -> bool:
    """Return whether an array is one volume.

    A stack of images has the same shape, so this takes some other sign.
    """
    if len(main.shape) != 3 or min(main.shape) < _MIN_SIDE:
        return False
    if any(len(one.shape) < 3 for one in beside):
        return False
    chunks = main.node.chunks or (1,)
    has_cubes = len(set(chunks)) == 1 and chunks[0] >= _MIN_SIDE and chunks[0] < main.shape[1]
    # The labels often have more bytes than the volume that they belong to.
    alike = [one for one in (main, *beside) if one.shape == main.shape]
    is_named = any(_VOLUME_NAMES.search(one.name) for one in alike)
    has_spacing = any(name in one.node.attrs for one in alike for name in _VOLUME_ATTRIBUTES)
    return has_cubes or is_named or has_spacing or main.row_bytes > _LARGE_SAMPLE
