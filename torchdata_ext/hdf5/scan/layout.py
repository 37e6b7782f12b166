"""How one dataset is stored, and whether we can read its bytes ourselves."""

import math
from typing import Any, NamedTuple, TypeVar

import h5py
import numpy as np

from torchdata_ext.compose.fetch import TORCH_DTYPES
from torchdata_ext.hdf5.scan import filters as hdf5_filters

T = TypeVar("T")

# An index has a cell even for each chunk never written.
_FEW_CHUNKS, _MAX_CHUNKS = 1 << 20, 1 << 26
_LARGE_CHUNK = 16 * 1024
BYTES = np.dtype(object, metadata={"bytes": True})
"""The type of values that samples hold as `bytes`."""
READ_WHOLE = "it is chunked and read whole"
"""A reason for h5py that holds only for a small dataset. We decode a large one ourselves."""
_STORAGE = {
    h5py.h5d.COMPACT: "compact",
    h5py.h5d.CONTIGUOUS: "contiguous",
    h5py.h5d.CHUNKED: "chunked",
}


class Element(NamedTuple):
    """An element is the stored type of one value.

    `dtype` alone won't do, since NumPy ignores h5py's notes when it compares.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # Of an array type.
    kind: str  # "number", "text", "compound", "ragged", "bytes" or "other"
    ragged: np.dtype[Any] | None
    is_plain: bool  # Its bytes are just those of `dtype`.

    @classmethod
    def of(cls, whole: np.dtype[Any], is_plain: bool = False) -> "Element":
        dtype, kind = whole.base, kind_of(whole.base)
        ragged = np.dtype(h5py.check_vlen_dtype(dtype)) if kind == "ragged" else None
        return cls(dtype, whole.shape, kind, ragged, is_plain)


class Layout(NamedTuple):
    """A layout says how an HDF5 dataset is stored.

    Its shapes have the sample axis moved to the front.
    """

    element: Element
    row_shape: tuple[int, ...]
    storage: str
    chunks: tuple[int, ...] | None
    filters: tuple[int, ...]
    fill: bytes  # Of chunks never written.
    declined: str | None  # Why h5py has to read it.
    axis: int = 0
    settings: tuple[int, ...] = ()  # Of a codec that needs them for decoding.

    @property
    def is_decoded(self) -> bool:
        """Whether we read whole chunks, rather than picking a row's bytes out of them."""
        return self.chunks is not None and not self.declined and bool(self.filters or self.axis)

    @property
    def is_cached(self) -> bool:
        """Whether whole chunks are decoded, by us or by h5py, into arrays that we can keep."""
        element = self.element
        by_h5py = (
            self.chunks is not None
            and bool(self.filters)
            and not (element.dtype.hasobject or element.shape)
        )
        # For small chunks of one row, HDF5's own cache is quicker than a call for each.
        return self.is_decoded or (
            by_h5py and (self.band_rows > 1 or self.chunk_bytes >= _LARGE_CHUNK)
        )

    @property
    def fill_value(self) -> Any:
        """The value of data that was never written."""
        dtype = self.element.dtype
        return np.frombuffer(self.fill or bytes(dtype.itemsize), dtype)[0]

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks or ()) * self.element.dtype.itemsize

    @property
    def band_rows(self) -> int:
        return self.chunks[0] if self.chunks else 1

    def stored_order(self, items: tuple[T, ...]) -> tuple[T, ...]:
        return (*items[1 : self.axis + 1], items[0], *items[self.axis + 1 :])

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.element.dtype.itemsize

    @property
    def grid(self) -> tuple[int, ...]:
        """Chunks along each axis of a row."""
        assert self.chunks is not None
        return tuple(
            -(-size // step) for size, step in zip(self.row_shape, self.chunks[1:], strict=True)
        )

    @property
    def cell_steps(self) -> tuple[int, ...]:
        """What one chunk further on each axis adds to a chunk's number."""
        grid = self.grid
        return tuple(math.prod(grid[axis:]) for axis in range(len(grid) + 1))


_elements: dict[bytes, Element] = {}


def kind_of(dtype: np.dtype[Any]) -> str:
    if dtype.metadata and "bytes" in dtype.metadata:
        return "bytes"
    if h5py.check_string_dtype(dtype) is not None:
        return "text"
    if h5py.check_vlen_dtype(dtype) is not None:
        return "ragged"
    if dtype.kind in "biufc":
        return "number"
    return "compound" if dtype.names else "other"


def element_of(dataset: h5py.h5d.DatasetID, as_bytes: bool = False) -> Element:
    """Return a dataset's element.

    `as_bytes` takes strings as they are stored, without ending them at a zero byte.
    """
    stored = dataset.get_type()
    key = stored.encode()
    if key not in _elements:
        if len(_elements) > 1000:
            _elements.clear()
        _elements[key] = Element.of(stored.dtype, _is_plain(stored))
    element = _elements[key]
    if as_bytes and element.dtype.kind == "S" and not element.shape:
        return element._replace(is_plain=True)
    return element


def _is_plain(stored: h5py.h5t.TypeID) -> bool:
    """Return whether a type's bytes are those of its NumPy dtype.

    N-bit integers, custom floats and strings with other padding have a dtype, but other bytes.
    """
    dtype = stored.dtype
    if dtype.hasobject or dtype.shape or dtype.kind not in "biufcSV":
        return False
    if dtype.kind in "biufc" and dtype.newbyteorder("=") not in TORCH_DTYPES:
        return False
    return stored.equal(h5py.h5t.py_create(dtype, logical=True))


def front_first(items: tuple[T, ...], axis: int) -> tuple[T, ...]:
    return (items[axis], *items[:axis], *items[axis + 1 :])


def direct_offset(
    dataset: h5py.h5d.DatasetID, element: Element, shape: tuple[int, ...]
) -> int | None:
    """Return where a dataset begins in its file, if it is in one piece and needs no converting."""
    nbytes = math.prod(shape) * element.dtype.itemsize
    offset = dataset.get_offset() if element.is_plain and nbytes else None
    # With a user block, even data never written reports an offset.
    if offset is not None and dataset.get_storage_size() == nbytes:
        return offset
    return None


def _storage(plist: h5py.h5p.PropDCID) -> str:
    if plist.get_external_count():
        return "external"
    return _STORAGE.get(plist.get_layout(), "virtual")


def _decline(element: Element, shape: tuple[int, ...], storage: str) -> str | None:
    if not element.is_plain:
        if element.dtype.hasobject:
            return f"it holds {element.kind} data"
        return "its type needs converting"
    if not math.prod(shape):
        return "it is empty"
    if storage == "chunked":
        return None
    if storage == "contiguous":
        return "it was never written"
    return f"its storage is {storage}"


def describe_whole(
    dataset: h5py.h5d.DatasetID, shape: tuple[int, ...], element: Element
) -> tuple[Layout, int]:
    """Describe a dataset that is read whole.

    The layout has no shapes, so that datasets of many sizes share it.
    """
    offset = direct_offset(dataset, element, shape)
    if offset is not None:
        return Layout(element, (), "contiguous", None, (), b"", None), offset
    plist = dataset.get_create_plist()
    storage = _storage(plist)
    codes = tuple(plist.get_filter(k)[0] for k in range(plist.get_nfilters()))
    declined = _decline(element, shape, storage) or READ_WHOLE
    return Layout(element, (), storage, None, codes, b"", declined), 0


def describe(
    dataset: h5py.h5d.DatasetID,
    shape: tuple[int, ...],
    element: Element,
    axis: int,
    file: h5py.h5f.FileID,
) -> tuple[Layout, int]:
    """Return a dataset's layout, and the offset in the file of contiguous data."""
    shape = front_first(shape, axis)
    row_shape = (*shape[1:], *element.shape)
    offset = direct_offset(dataset, element, shape)
    if offset is not None:
        return Layout(element, row_shape, "contiguous", None, (), b"", None, axis), offset
    plist = dataset.get_create_plist()
    storage = _storage(plist)
    chunks = front_first(plist.get_chunk(), axis) if storage == "chunked" else None
    pipeline = [plist.get_filter(k) for k in range(plist.get_nfilters())]
    codes = tuple(step[0] for step in pipeline)
    settings = next(
        (tuple(step[2][2:]) for step in pipeline if step[0] == hdf5_filters.BITSHUFFLE), ()
    )
    layout = Layout(element, row_shape, storage, chunks, codes, b"", None, axis, settings)
    declined = _decline(element, shape, storage) or _decline_chunks(
        dataset, layout, shape, pipeline, file
    )
    if declined is None and plist.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        # h5py gives the fill value of other types wrongly, or not at all.
        if element.kind != "number":
            return layout._replace(declined="it has a fill value that is no number"), 0
        fill = np.zeros(1, element.dtype)
        if plist.get_fill_time() != h5py.h5d.FILL_TIME_NEVER:
            plist.get_fill_value(fill)
        layout = layout._replace(fill=fill.tobytes())
    return layout._replace(declined=declined), 0


def _decline_chunks(
    dataset: h5py.h5d.DatasetID,
    layout: Layout,
    shape: tuple[int, ...],
    pipeline: list[Any],
    file: h5py.h5f.FileID,
) -> str | None:
    assert layout.chunks is not None
    old = h5py.version.hdf5_version_tuple < (2, 0)
    if not hasattr(dataset, "chunk_iter") or (old and file.get_create_plist().get_userblock()):
        return "this version of HDF5 can't list its chunks"
    if not hdf5_filters.can_decode(layout.filters, layout.settings):
        return f"it is filtered by {' and '.join(map(hdf5_filters.filter_name, layout.filters))}"
    shuffles = [step[2] for step in pipeline if step[0] == hdf5_filters.SHUFFLE]
    if any(sizes != (layout.element.dtype.itemsize,) for sizes in shuffles):
        return "it is shuffled in an unusual way"
    unlimited = [
        size == h5py.h5s.UNLIMITED for size in dataset.get_space().get_simple_extent_dims(True)
    ]
    if sum(unlimited) == 1 and not unlimited[0]:
        return "HDF5 lists chunks wrongly when only a later axis can grow"
    cells = -(-shape[0] // layout.chunks[0]) * math.prod(layout.grid)
    # The index of a sparse volume must not outgrow its file.
    if cells > _MAX_CHUNKS or (cells > _FEW_CHUNKS and 8 * cells > file.get_filesize()):
        return "it has too many chunks to index"
    return None


class OpenDataset(NamedTuple):
    """This holds an open dataset, with what would be slow to ask it again."""

    dataset: h5py.h5d.DatasetID
    shape: tuple[int, ...]
    element: Element
    attributes: set[str]
    """The names of its attributes."""

    @classmethod
    def of(cls, dataset: h5py.h5d.DatasetID, as_bytes: bool = False) -> "OpenDataset":
        attributes: set[str] = set()
        if h5py.h5a.get_num_attrs(dataset):
            names: list[bytes] = []
            h5py.h5a.iterate(dataset, names.append, order=h5py.h5.ITER_NATIVE)
            attributes = {name.decode(errors="surrogateescape") for name in names}
        return cls(dataset, dataset.shape, element_of(dataset, as_bytes), attributes)
