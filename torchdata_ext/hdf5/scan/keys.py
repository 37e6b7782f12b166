"""What to read when the user names no keys, and what to say when nothing matches."""

from collections.abc import Sequence

import h5py

from torchdata_ext.core.display import listing
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.scan import netcdf
from torchdata_ext.hdf5.scan.opening import (
    dataset_names,
    open_dataset,
    open_file,
    reading,
)
from torchdata_ext.hdf5.scan.sources import Groups, Source, matching_groups


def default_keys(
    paths: Sequence[str], groups: Groups | None, locking: bool | None
) -> str | dict[str, str]:
    """Return every dataset with rows in the first source, or "." if that is itself a dataset."""
    for path in paths:
        file = open_file(path, locking)
        names = [""] if groups is None else matching_groups(file, path, groups)[0]
        if names:
            with reading(path, "/"):
                keys = _keys_of(file, Source(path, names[0]))
            if keys:
                return keys
    if groups:
        raise no_match(paths, groups, locking)
    raise DataError(f"{paths[0]} has no dataset with rows.")


def _keys_of(file: h5py.File, source: Source) -> str | dict[str, str]:
    node = file[source.group or "/"]
    if isinstance(node, h5py.Dataset):
        return "."
    lengths = {}
    for key in dataset_names(node):
        dataset = h5py.Dataset(open_dataset(file, source.name_of(key), source.file))
        if dataset.shape and not netcdf.is_bare(dataset):
            lengths[netcdf.own_name(key)] = dataset.shape[0]
    if len(set(lengths.values())) <= 1:
        return {key: key for key in lengths}
    if {"obs", "var"} <= node.keys():
        raise DataError(_anndata_advice(source, node))
    described = listing((f"{key}: {rows} rows" for key, rows in lengths.items()), len(lengths), 30)
    raise DataError(
        f"The datasets of {source} differ in length: {described}. Choose some with keys=."
    )


def _anndata_advice(source: Source, root: h5py.Group) -> str:
    obs, keys = root["obs"], []
    if "X" in root:
        keys.append("'X'")
    for name, node in obs.items() if isinstance(obs, h5py.Group) else ():
        if isinstance(node, h5py.Group) and not name.startswith("_"):
            keys.append(repr(f"obs/{name}"))
            break
    example = f", such as keys=[{', '.join(keys)}]" if keys else ""
    return (
        f"{source} is an anndata file, and only some of its parts have a row for each cell. Name "
        f"those that you want{example}. `torchdata-ext inspect` prints a line with all of them."
    )


def no_match(paths: Sequence[str], groups: Groups, locking: bool | None) -> DataError:
    names = dataset_names(open_file(paths[0], locking), 13)
    there = listing(names, len(names)).replace(" and 1 more", " and more") or "no datasets"
    wanted = "the names that groups= gave" if callable(groups) else listing(groups, len(groups))
    return DataError(f"No group with rows matches {wanted}. {paths[0]} has {there}.")
