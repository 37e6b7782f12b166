"""Listing the arrays of an HDF5 file, each with the options that `Column` needs to read it."""

import contextlib
import math
import posixpath
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.column import Column
from torchdata_ext.hdf5.convert.images import BadImage, header_of
from torchdata_ext.hdf5.scan.codings import is_nullable
from torchdata_ext.hdf5.scan.forms import group_form, is_by_cells
from torchdata_ext.hdf5.scan.layout import kind_of
from torchdata_ext.hdf5.scan.opening import H5PY_ERRORS, text_of
from torchdata_ext.storage.filenames import natural_key

MAX_OBJECTS = 5000
"""How many datasets and groups of a file are looked at."""
_ENCODED = re.compile(
    rb"\xff\xd8\xff[\xc0-\xfe]|\x89PNG\r\n|GIF8[79]a|RIFF....(WEBP|WAVE)", re.DOTALL
)
_PEEKED_BYTES = 16 << 20
_PEEKED_IMAGES = 16
_AXES = re.compile(
    r"(^|/)(dimensions|grid|coords|coordinates)/[^/]+$|[-_]coord(inate)?s?$", re.IGNORECASE
)
_OFFSETS = re.compile(r"offset|start|ptr|split|idx|index|bound|cum", re.IGNORECASE)
_SPLIT = re.compile(
    r"(?<![a-z])(train|val|dev|test)(?:ing|id|idation|set)?(?![a-z])", re.IGNORECASE
)


@dataclass
class Candidate:
    """A candidate is a dataset, or a group that is one array, which might become a key."""

    name: str
    node: Any
    stored_shape: tuple[int, ...] = ()
    nbytes: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    dimension: str = ""
    """What its rows count, where the file tells.

    Arrays of one length belong together only if this agrees too.
    """
    rank: int = 0
    """The array of the highest rank leads the line, and among equals that with the most bytes."""
    unfit: str = ""
    """Why it is no data for samples, or empty if it is."""
    note: str = ""
    """What a user needs to know about its values."""
    is_local: bool = False
    """Whether its numbers mean something else in each file, which none of our code decodes."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape with the axes that samples run over first."""
        stored = self.stored_shape
        if not stored:
            return ()
        first = [axis % len(stored) for axis in self.axes]
        others = [axis for axis in range(len(stored)) if axis not in first]
        return tuple(stored[axis] for axis in first + others)

    @property
    def axes(self) -> tuple[int, ...]:
        """The axis that counts samples, or those of a patch."""
        axis = self.options.get("axis", 0)
        return axis if isinstance(axis, tuple) else (axis,)

    @property
    def row_bytes(self) -> int:
        if self.shape:
            return self.nbytes // max(self.shape[0], 1)
        return self.nbytes

    @property
    def is_numbers(self) -> bool:
        """Whether it is one rectangular dataset of numbers, and is read as such."""
        is_encoded = self.options.get("dtype") is bytes or self.options.get("decode") == "image"
        is_cut = is_encoded or "offsets" in self.options
        if is_cut or not isinstance(self.node, h5py.Dataset):
            return False
        return self.node.dtype.kind in "biufc"

    def attribute(self, name: str) -> str:
        return attribute_of(self.node, name)


def attribute_of(node: Any, name: str) -> str:
    """Return an attribute as text, which is empty if it is absent or unreadable."""
    with contextlib.suppress(*H5PY_ERRORS):
        return "" if node is None else text_of(node.attrs.get(name, ""))
    return ""


def child_of(group: h5py.Group, name: str) -> Any:
    """Return a group's member, or None if it can't be opened."""
    with contextlib.suppress(*H5PY_ERRORS):
        return group[name]
    return None


def names_in(group: h5py.Group) -> list[str]:
    # h5py gives bytes for a name that isn't UTF-8, and no key can spell that.
    return sorted((name for name in group if isinstance(name, str)), key=natural_key)


def _members_of_array(group: h5py.Group) -> tuple[str, ...]:
    """Return any members that together are a sparse matrix, or a categorical or nullable column."""
    if is_nullable(group):
        return "values", "mask"
    for names in (("data", "indices", "indptr"), ("codes", "categories")):
        if all(name in group for name in names):
            return names
    return ()


def walk(top: Any, skipped: frozenset[str] = frozenset()) -> Iterator[tuple[str, Any]]:
    """Yield the name and node of what lies below `top`, shallowest first.

    A node that can't be opened is None.
    """
    waiting, seen = deque([("", top)]), {top.id}
    while waiting:
        prefix, group = waiting.popleft()
        own = _members_of_array(group) if prefix else ()
        for name in names_in(group):
            if name in own or prefix + name in skipped:
                continue
            node = child_of(group, name)
            if isinstance(node, h5py.Group):
                # PyTables keeps a dozen arrays for each search index.
                if node.id in seen or attribute_of(node, "CLASS") == "TINDEX":
                    continue
                seen.add(node.id)
                waiting.append((f"{prefix}{name}/", node))
            yield prefix + name, node


def split_named(name: str) -> str:
    """Return the split that a name mentions: "train", "val", "dev", "test", or else ""."""
    split = _SPLIT.search(name)
    return split[1].lower() if split else ""


def candidates_in(nodes: list[tuple[str, Any]]) -> list[Candidate]:
    """Return a candidate for each array among these named nodes."""
    found = []
    for name, node in sorted(nodes, key=lambda pair: natural_key(pair[0])):
        is_plain_group = isinstance(node, h5py.Group) and not _members_of_array(node)
        if is_plain_group or isinstance(node, h5py.Datatype):
            continue
        one = Candidate(name, node, dimension=split_named(name))
        try:
            if node is None:
                one.unfit = "a link to something that is missing"
            elif isinstance(node, h5py.Group):
                _describe_group(one)
            else:
                _describe_dataset(one)
        except H5PY_ERRORS as error:
            one.unfit = f"can't be read: {error}"
        found.append(one)
    _cut_by_offsets(found)
    return found


def _describe_dataset(one: Candidate) -> None:
    node = one.node
    one.stored_shape = node.shape or ()
    one.nbytes = (node.size or 0) * node.dtype.itemsize
    if not node.size:
        one.unfit = "empty"
        return
    # A particle's coordinates have more axes than a grid's, and are data.
    if node.ndim == 1 and (_AXES.search(one.name) or one.attribute("CLASS") == "DIMENSION_SCALE"):
        one.unfit = "the coordinates of an axis"
        return
    kind = kind_of(node.dtype.base)
    first = _first_value(node, kind)
    if node.dtype.hasobject:
        one.nbytes = node.size * max(len(first), 1)
    if _ENCODED.match(first) or (kind == "other" and node.dtype.kind == "V"):
        one.options.update(_image_options(node) or {"dtype": bytes})


def _image_options(node: h5py.Dataset) -> dict[str, Any]:
    """Return the options that decode a dataset, if rows from all over it are each an image."""
    is_uint8 = node.dtype == "u1"
    if node.ndim > 1 + is_uint8 or node.nbytes // (node.shape or (1,))[0] > _PEEKED_BYTES:
        return {}
    rows: Any = [()]
    if node.ndim:
        rows = set(np.linspace(0, len(node) - 1, _PEEKED_IMAGES).astype(int).tolist())
    try:
        shapes = {header_of(np.asarray(node[row]).tobytes()).shape for row in rows}
    except (BadImage, *H5PY_ERRORS):
        return {}
    if len(shapes) > 1:
        return {"decode": "image", "ragged": True}
    return {"decode": "image"}


def _first_value(node: h5py.Dataset, kind: str) -> bytes:
    """Return the first value's bytes, if the dataset is of a kind that can hold encoded files."""
    if kind == "number" and node.dtype == "u1" and node.ndim == 2 and node.shape[1] > 64:
        index: Any = (0, slice(16))
    elif kind in ("text", "ragged") and node.dtype.itemsize <= _PEEKED_BYTES:
        index = (0,) * node.ndim
    else:
        return b""
    with contextlib.suppress(*H5PY_ERRORS):  # Trying the line will say what is wrong.
        value = node[index]
        return value if isinstance(value, bytes) else value.tobytes()
    return b""


def _describe_group(one: Candidate) -> None:
    group = one.node
    first = _members_of_array(group)[0]
    if first in ("codes", "values"):
        one.stored_shape, one.nbytes = group[first].shape, group[first].nbytes
        return
    try:
        form = group_form(Column(one.name), group, one.name, group.file.filename)
    except DataError:
        one.options["axis"] = 1
        form = group_form(Column(one.name, axis=1), group, one.name, group.file.filename)
        if not is_by_cells(group):
            one.unfit = (
                "stored by columns (CSC). To read its rows, convert it with tocsr() and write the "
                "file again"
            )
    assert form is not None and form.width is not None
    shape = (len(group["indptr"]) - 1, form.width)
    one.stored_shape = shape[::-1] if one.options else shape
    one.nbytes = math.prod(shape) * group["data"].dtype.itemsize


def _cut_by_offsets(found: list[Candidate]) -> None:
    """Make ragged rows of the flat arrays for which the file has n + 1 offsets."""
    plain = [one for one in found if one.is_numbers and one.stored_shape and not one.unfit]
    lengths = Counter(
        one.stored_shape[0] for one in plain if not _OFFSETS.search(posixpath.basename(one.name))
    )
    for offsets in plain:
        node = offsets.node
        # An array that is as long as its neighbours, such as "split" or "index", is only a column
        # beside them.
        if node.dtype.kind not in "iu" or node.ndim != 1 or len(node) < 2 or lengths[len(node)]:
            continue
        with contextlib.suppress(*H5PY_ERRORS):
            total = int(node[-1])
            if node[0] != 0 or not lengths[total]:
                continue
            for flat in plain:
                is_free = flat is not offsets and "offsets" not in flat.options
                if is_free and flat.stored_shape[0] == total:
                    flat.options["offsets"] = offsets.name
                    flat.stored_shape = (len(node) - 1,)
                    offsets.unfit = "offsets into other arrays"
