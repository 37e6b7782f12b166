"""Advice for HDF5 data whose storage is slow for its line, with the command that repacks it."""

import math
import os
import posixpath
import shlex
from typing import NamedTuple

import h5py

from torchdata_ext.cli.inspect.arrays import Candidate
from torchdata_ext.cli.inspect.line import SuggestedCall
from torchdata_ext.cli.repack import chunking
from torchdata_ext.core.display import listing, size
from torchdata_ext.hdf5.scan import filters
from torchdata_ext.storage.remote.urls import is_url
from torchdata_ext.system.memory import round_up

_WORTH_REPACKING = 1 << 20
# Of values decoded to those used. A patch that is off the chunks' grid always wastes some.
_MAX_WASTE = 4
_NAMED = 4  # Keys in the command. With more, it repacks all that is slow.


class _Slow(NamedTuple):
    """This is a dataset that would be quicker if it were stored in another way."""

    node: h5py.Dataset
    key: str
    problem: str
    storage: chunking.NewStorage
    blocks_help: bool
    """Whether `BlockShuffleSampler` would make it quick as it is."""


def _slow_parts(key: Candidate, line: SuggestedCall, copies: int) -> list[_Slow]:
    """Return those of a key's datasets that are slow to read, and large enough to matter."""
    nodes = [key.node]
    if isinstance(key.node, h5py.Group):
        nodes = [key.node[name] for name in ("data", "indices", "codes") if name in key.node]
    found = []
    for node in nodes:
        if node.chunks and not node.dtype.hasobject and node.nbytes * copies >= _WORTH_REPACKING:
            found.append(_why_slow(node, key, line))
    return [one for one in found if one is not None]


def _why_slow(node: h5py.Dataset, key: Candidate, line: SuggestedCall) -> _Slow | None:
    axes = () if key.options.get("whole") else key.axes
    box = chunking.sample_box(node.shape, axes, line.window)
    storage = chunking.better_storage(node, box)
    if storage is None:
        return None
    used = math.prod(box)
    decoded = math.prod(map(round_up, box, node.chunks))
    if line.window and decoded > _MAX_WASTE * used:
        problem = f"each window decodes {decoded // used:,} times its size"
        return _Slow(node, key.name, problem, storage, blocks_help=True)
    if not line.window and axes and node.chunks[axes[0]] > 1:
        is_flat = isinstance(key.node, h5py.Group) or "offsets" in key.options
        problem = f"a chunk has {node.chunks[axes[0]]:,} {'values' if is_flat else 'rows'}"
        return _Slow(node, key.name, problem, storage, blocks_help=True)
    pipeline = chunking.pipeline_of(node.id)
    if chunking.needs_h5py(pipeline):
        names = " and ".join(filters.filter_name(step.code) for step in pipeline)
        return _Slow(node, key.name, f"h5py has to undo {names}", storage, blocks_help=False)
    return None


def advise(line: SuggestedCall, files: list[str], given: list[str]) -> tuple[list[str], str | None]:
    """Return the names of the line's slow datasets, and the advice for them all.

    `files` are the line's, and `given` the paths that the command should name.
    """
    members = len(line.family.paths) if line.family else 1
    by_name = {}
    for key in line.keys:
        for one in _slow_parts(key, line, len(files) * members):
            # An external link's dataset is in a file that the command would not touch.
            if is_url(files[0]) or one.node.file.filename == files[0]:
                by_name[one.node.name] = one
    slow = list(by_name.values())
    if not slow:
        return [], None
    names = [name.lstrip("/") for name in by_name]
    text = f"Shuffled reading is slow: in {names[0]!r}, {slow[0].problem}."
    if len(names) > 1:
        text += f" It is slow for {listing(names[1:], len(names) - 1, 4)} too."
    blocks_help = any(one.blocks_help for one in slow)
    text += " Use BlockShuffleSampler, or repack" if blocks_help else " Repack"
    if is_url(files[0]):
        return names, f"{text} a local copy with `torchdata-ext repack`."
    grown = members * sum(one.node.nbytes for one in slow if not one.storage.is_compressed)
    if grown:
        text += f", with {size(grown)} of a file uncompressed"
    return names, f"{text}:\n    {_command(line, slow, given)}"


def _command(line: SuggestedCall, slow: list[_Slow], given: list[str]) -> str:
    words = ["torchdata-ext", "repack"]
    if line.window:
        words.append(f"--window={','.join(map(str, line.window))}")
    keys = list(dict.fromkeys(one.key for one in slow))
    groups = line.family.pattern if line.family else ""
    patterns = [posixpath.normpath(posixpath.join(groups, key)) for key in keys]
    # A name that is printed with escapes would be another name to the shell.
    if len(patterns) <= _NAMED and all(map(str.isprintable, patterns)):
        words += [f"--only={pattern}" for pattern in patterns]
    # The copies get a folder of their own, or one folder would give each sample twice.
    output = "repacked"
    if len(given) == 1 and os.path.exists(given[0]):
        path = given[0].rstrip(os.sep)
        if os.path.basename(path) not in ("", ".", ".."):
            output = f"{path}-repacked"
    if any(path.startswith("-") for path in given):
        words.append("--")
    return shlex.join([*words, *given, output])
