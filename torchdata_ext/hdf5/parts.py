"""Where each source keeps its part of one column."""

from array import array
from typing import Any

import h5py
import numpy as np

from torchdata_ext.core.errors import DataError
from torchdata_ext.core.memory import Array
from torchdata_ext.hdf5.layout import Layout
from torchdata_ext.hdf5.storage import Storage


class Parts:
    """Parallel arrays with an entry for each source."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.layouts: dict[Layout, int] = {}
        self.names: list[str] = []
        self._entries = array("q")
        self.layout = self.file = self.offset = self.rows = np.zeros(0, np.int64)

    def append(self, layout: Layout, file: int, name: str, offset: int, rows: int) -> None:
        if layout.chunks is None and not layout.declined:
            stamp = self.storage.stamps[file]
            if offset + rows * layout.row_bytes > stamp.size:
                raise DataError(f"{stamp.path} is truncated: {name!r} runs past its end. Copy it again.")
        self.names.append(self.names[-1] if self.names and self.names[-1] == name else name)
        self._entries.extend((self.layouts.setdefault(layout, len(self.layouts)), file, offset, rows))

    def freeze(self) -> None:
        entries = np.array(self._entries, np.int64).reshape(-1, 4).T.copy()
        self.layout, self.file, self.offset, self.rows = entries
        self._entries = array("q")

    def place(self, source: int) -> tuple[str, str]:
        """The file's path and the dataset's name."""
        return self.storage.stamps[self.file[source]].path, self.names[source]

    def h5_dataset(self, source: int) -> h5py.Dataset:
        return self.storage.h5_dataset(int(self.file[source]), self.names[source])

    def sources_with(self, layout: Layout) -> Array:
        return np.flatnonzero(self.layout == self.layouts[layout])


class Reader:
    """Reads the sources that share one layout."""

    def __init__(self, parts: Parts, layout: Layout) -> None:
        self.parts, self.layout = parts, layout

    def read(self, sources: Array, rows: Array, touched: list[int], out: Array) -> None:
        """Fill `out`, which is contiguous and has the stored dtype. `touched` lists the files involved."""
        raise NotImplementedError

    def fill_value(self) -> Any:
        dtype = self.layout.element.dtype
        return np.frombuffer(self.layout.fill or bytes(dtype.itemsize), dtype)[0]


def as_bytes(rows: Array) -> Array:
    return rows.reshape(len(rows), -1).view(np.uint8)
