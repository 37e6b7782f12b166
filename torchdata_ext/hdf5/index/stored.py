"""An open dataset, with the facts about it that every part of a scan asks for."""

from typing import NamedTuple

import h5py

from torchdata_ext.hdf5.index.layout import Element, element_of


class Stored(NamedTuple):
    """This holds an open dataset, with what would be slow to ask it again."""

    dataset: h5py.h5d.DatasetID
    shape: tuple[int, ...]
    element: Element
    attributes: set[str]
    """The names of its attributes."""

    @classmethod
    def of(cls, dataset: h5py.h5d.DatasetID, as_bytes: bool = False) -> "Stored":
        attributes: set[str] = set()
        if h5py.h5a.get_num_attrs(dataset):
            names: list[bytes] = []
            h5py.h5a.iterate(dataset, names.append, order=h5py.h5.ITER_NATIVE)
            attributes = {name.decode(errors="surrogateescape") for name in names}
        return cls(dataset, dataset.shape, element_of(dataset, as_bytes), attributes)
