"""Telling which of the paths on a command line are HDF5, and which speech."""

import argparse
import glob
import itertools
from collections.abc import Sequence

import h5py

from torchdata_ext.hdf5.dataset import SUFFIXES
from torchdata_ext.speech.manifests.sources import CorpusSources
from torchdata_ext.speech.manifests.splits import checked_splits
from torchdata_ext.storage import paths
from torchdata_ext.storage.remote.urls import is_url


def sort_paths(given: Sequence[str]) -> tuple[list[str], list[str]]:
    """Divide the paths into HDF5 files and sources of speech, and return the two lists."""
    hdf5, speech = [], []
    for path in given:
        if paths.is_folder(path):
            try:
                hdf5 += paths.find_files(path, lambda name: name.endswith(SUFFIXES), "HDF5 files")
            except FileNotFoundError:
                speech.append(path)
            continue
        try:
            is_plain = paths.exists(path) and not glob.has_magic(path)
            files = [path] if is_plain else paths.find_files(path, bool, "files")
        except FileNotFoundError:  # It may be a range of shards, or a glob of folders.
            speech.append(path)
            continue
        own = [file for file in files if file.lower().endswith(SUFFIXES) or _has_signature(file)]
        if own:
            hdf5 += own
            speech += itertools.filterfalse(set(own).__contains__, files)
        else:
            speech.append(path)
    return hdf5, speech


def speech_sources(given: Sequence[str], arguments: argparse.Namespace) -> CorpusSources:
    return CorpusSources(given, arguments.root, checked_splits(arguments.split))


def field_names(given: list[str] | None) -> list[str] | None:
    """Return the fields that a repeated flag names, or None if they are to be found."""
    return None if given is None else list(filter(None, given))


def _has_signature(path: str) -> bool:
    if is_url(path):
        return paths.stamp_of(path).open().read_some(0, 4) == b"\x89HDF"
    return h5py.is_hdf5(path)
