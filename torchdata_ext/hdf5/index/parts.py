"""Where each source keeps its part of one column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.index.descriptions import Description
from torchdata_ext.hdf5.index.files import Files
from torchdata_ext.hdf5.index.layout import Layout
from torchdata_ext.hdf5.index.sources import Source
from torchdata_ext.storage.sharing import SharesArrays


class Parts(SharesArrays):
    """The parts of a column are parallel arrays that give each source's layout, file, offset and number of rows."""

    _last_place: tuple[int, tuple[str, str]] = (-1, ("", ""))

    def __init__(self, files: Files, sources: Sequence[Source], key: str) -> None:
        self.files, self.sources, self.key = files, sources, key
        self.layouts: dict[Layout, int] = {}
        self.linked: dict[int, str] = {}
        """The dataset's own name, for sources behind an external link, or in a group that the key names."""
        self.shapes: list[tuple[int, ...]] = []
        """The shape in each source, if the dataset is read whole."""
        self.others: dict[str, Parts] = {}
        """The datasets that say where rows lie in this flat one: "offsets", and for a sparse matrix "indices"."""
        self.widths: list[int] = []
        """The length of a dense row in each source, if this holds the values of a sparse matrix."""
        self.codings: dict[int, Any] = {}
        """What the stored numbers stand for, in the sources that say so."""
        self.descriptions: dict[int, Description] = {}
        """The units and axes of the values, in the sources that tell them."""
        self.layout = self.file = self.offset = self.rows = np.zeros(0, np.int64)

    @classmethod
    def joined(cls, files: Files, sources: Sequence[Source], some: Sequence["Parts"]) -> "Parts":
        """Put the same column of several datasets end to end, and add their files to `files`."""
        parts, start, entries = cls(files, sources, some[0].key), 0, []
        for one in some:
            layouts = np.array([parts.layouts.setdefault(kind, len(parts.layouts)) for kind in one.layouts], np.int64)
            entries.append([layouts[one.layout], files.add_all(one.files)[one.file], one.offset, one.rows])
            parts.linked.update({start + source: name for source, name in one.linked.items()})
            parts.codings.update({start + source: coding for source, coding in one.codings.items()})
            parts.shapes += one.shapes
            start += len(one.sources)
        parts.layout, parts.file, parts.offset, parts.rows = np.concatenate(entries, axis=1)
        return parts

    def place(self, source: int) -> tuple[str, str]:
        """Return the file's path and the dataset's name."""
        last, place = self._last_place
        if last != source:
            name = self.linked.get(source) or self.sources[source].name_of(self.key)
            self._last_place = source, (place := (self.files.stamps[self.file[source]].path, name))
        return place

    def where(self, source: int) -> str:
        return "{1!r} in {0}".format(*self.place(source))

    def where_with(self, layouts: Sequence[Layout], number: int) -> str:
        """Name a dataset that has one of these layouts."""
        return self.where(self.sources_with(layouts[number])[0])

    def sources_with(self, layout: Layout) -> Array:
        return np.flatnonzero(self.layout == self.layouts[layout])

    def used_layouts(self) -> list[Layout]:
        """Return the layouts of sources that have rows. Empty files often have placeholder types and shapes."""
        layouts = list(self.layouts)
        return [layouts[number] for number in sorted(set(self.layout[self.rows > 0].tolist()) or {0})]
