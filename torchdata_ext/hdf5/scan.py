"""Opening every file once, to learn where its columns are."""

import os
from collections.abc import Sequence

import h5py

from torchdata_ext.core.display import listing, progress
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.elsewhere import other_files
from torchdata_ext.hdf5.layout import describe
from torchdata_ext.hdf5.opening import dataset_names, open_dataset, open_file, reading
from torchdata_ext.hdf5.parts import Parts
from torchdata_ext.hdf5.storage import Storage


def default_keys(path: str, locking: bool | None) -> list[str]:
    """Every dataset that has rows."""
    file = open_file(path, locking)
    with reading(path, "/"):
        shapes = {name: open_dataset(file, name, path).shape for name in dataset_names(file)}
    lengths = {name: shape[0] for name, shape in shapes.items() if shape}
    if not lengths:
        raise DataError(f"{path} has no dataset with rows.")
    if len(set(lengths.values())) > 1:
        described = listing((f"{name}: {rows} rows" for name, rows in lengths.items()), len(lengths), 30)
        raise DataError(f"The datasets of {path} differ in length: {described}. Choose some with keys=.")
    return list(lengths)


def scan(paths: Sequence[str], keys: Sequence[str], storage: Storage) -> list[Parts]:
    columns = [Parts(storage) for _ in keys]
    for path in progress(paths, "Opening", "file"):
        storage.add(path)  # First, so that a change while we look is noticed later.
        file = open_file(path, storage.locking)
        lengths = [_add(parts, file, path, key) for parts, key in zip(columns, keys, strict=True)]
        for key, length in zip(keys, lengths, strict=True):
            if length != lengths[0]:
                raise DataError(f"{path}: {keys[0]!r} has {lengths[0]:,} rows, but {key!r} has {length:,}.")
    return columns


def _add(parts: Parts, file: h5py.File, path: str, name: str) -> int:
    storage = parts.storage
    with reading(path, name):
        dataset = open_dataset(file, name, path)
        shape = dataset.shape
        if not shape:
            raise DataError(f"{path}: {name!r} is a single value, with no rows.")
        holder = file.id
        if dataset.fileno != holder.fileno:
            # Behind an external link, and its offsets belong to that file.
            holder = h5py.h5i.get_file_id(dataset)
            path, name = (os.path.join(os.getcwd(), os.fsdecode(holder.name)), h5py.h5i.get_name(dataset).decode())
        layout, offset = describe(dataset, shape, holder.get_create_plist().get_userblock())
        number = storage.add(path)
        if layout.declined and (others := other_files(dataset, path, name, storage.locking)):
            storage.needs.setdefault(number, set()).update(map(storage.add, others))
    parts.append(layout, number, name, offset, shape[0])
    return shape[0]
