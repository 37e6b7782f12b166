"""Advice for HDF5 data whose storage is slow for its line, with the command that repacks it."""

import glob
import math
import os
import shlex
from typing import NamedTuple

import h5py

from torchdata_ext.cli.inspect.arrays import Candidate
from torchdata_ext.cli.inspect.line import SuggestedCall
from torchdata_ext.core.display import listing, size
from torchdata_ext.hdf5.scan import filters
from torchdata_ext.storage.remote.urls import is_url
from torchdata_ext.system.memory import round_up

_LARGE_SAMPLE = 16 * 1024  # A smaller one is too little to compress on its own.
_WORTH_REPACKING = 1 << 20
# Of values decoded to those used. A patch that is off the chunks' grid always wastes some.
_MAX_WASTE = 4
_BUILT_IN = range(1, 7)  # The filters that HDF5 itself has.
_LZO = 305  # Only PyTables has this filter.
_NEWEST_SUPERBLOCK = 3


class _Slow(NamedTuple):
    """This is a dataset that would be quicker in other `chunks`, or with None contiguous."""

    node: h5py.Dataset
    problem: str
    chunks: tuple[int, ...] | None
    blocks_help: bool
    """Whether `BlockShuffleSampler` would make it quick as it is."""


def _filters(node: h5py.Dataset) -> tuple[int, ...]:
    plist = node.id.get_create_plist()
    return tuple(plist.get_filter(k)[0] for k in range(plist.get_nfilters()))


def _slow_parts(key: Candidate, line: SuggestedCall, copies: int) -> list[_Slow]:
    """Return those of a key's datasets that are slow to read, and large enough to matter."""
    nodes = [key.node]
    if isinstance(key.node, h5py.Group):
        nodes = [key.node[name] for name in ("data", "indices", "codes") if name in key.node]
    found = []
    for node in nodes:
        if _filters(node) and not node.dtype.hasobject and node.nbytes * copies >= _WORTH_REPACKING:
            found.append(_why_slow(node, key, line))
    return [one for one in found if one is not None]


def _why_slow(node: h5py.Dataset, key: Candidate, line: SuggestedCall) -> _Slow | None:
    is_flat = isinstance(key.node, h5py.Group) or "offsets" in key.options
    is_whole = key.options.get("whole")
    axis = key.options.get("axis", 0) % node.ndim
    box = list(node.shape)  # What one sample reads.
    if not is_whole:
        order = [axis, *(other for other in range(node.ndim) if other != axis)]
        for place, length in zip(order, line.window or (1,), strict=False):
            box[place] = length
    used = math.prod(box)
    decoded = math.prod(map(round_up, box, node.chunks))
    shapes_may_vary = is_flat or line.family or key.options.get("ragged")
    is_large = used * node.dtype.itemsize >= _LARGE_SAMPLE
    chunks = tuple(box) if is_large and not shapes_may_vary else None
    if line.window and decoded > _MAX_WASTE * used:
        problem = f"each window decodes {decoded // used:,} times its size"
        return _Slow(node, problem, _steps_apart(chunks, line, axis), blocks_help=True)
    if not line.window and not is_whole and node.chunks[axis] > box[axis]:
        problem = f"a chunk has {node.chunks[axis]:,} {'values' if is_flat else 'rows'}"
        return _Slow(node, problem, chunks, blocks_help=True)
    codes = _filters(node)
    if not filters.can_decode(tuple(code for code in codes if code != filters.BITSHUFFLE), ()):
        names = " and ".join(map(filters.filter_name, codes))
        return _Slow(node, f"h5py has to undo {names}", chunks, blocks_help=False)
    return None


def _steps_apart(
    chunks: tuple[int, ...] | None, line: SuggestedCall, axis: int
) -> tuple[int, ...] | None:
    """Windows over time overlap, so each step gets a chunk of its own."""
    if chunks is None or line.is_tiled:
        return chunks
    time = 0 if axis else 1
    return (*chunks[:time], 1, *chunks[time + 1 :])


def advise(
    line: SuggestedCall, datasets: list[h5py.Dataset], files: list[str]
) -> tuple[list[str], str | None]:
    """Return the names of the line's slow datasets, and the advice for them all.

    `datasets` are those of the first file.
    """
    copies = len(files) * (len(line.family.paths) if line.family else 1)
    by_name = {}
    for key in line.keys:
        for one in _slow_parts(key, line, copies):
            # An external link's dataset is in a file that the command would not touch.
            if one.node.file.filename == files[0]:
                by_name[one.node.name] = one
    slow = list(by_name.values())
    if not slow:
        return [], None
    names = [name.lstrip("/") for name in by_name]
    text = f"Shuffled reading is slow: in {names[0]!r}, {slow[0].problem}."
    if len(names) > 1:
        text += f" It is slow for {listing(names[1:], len(names) - 1, 4)} too."
    blocks_help = any(one.blocks_help for one in slow)
    codes = {code for node in datasets for code in _filters(node) if code not in _BUILT_IN}
    obstacle = _why_no_command(codes, files[0])
    if obstacle is not None:
        if blocks_help:
            text += " Use BlockShuffleSampler."
        return names, f"{text} {obstacle}"
    text += " Use BlockShuffleSampler, or repack" if blocks_help else " Repack"
    # h5repack's options can't spell a name with a comma or a colon, and a family has too many
    # names.
    if line.family or any(set(name) & set(",:") for name in names):
        text, options = f"{text} with nothing compressed", ["-f", "NONE", "-l", "CONTI"]
    else:
        options = [word for one in slow for word in _options(one)]
        grown = sum(one.node.nbytes for one in slow if one.chunks is None)
        if grown:
            text += f", with {size(grown)} of a file uncompressed"
    if slow[0].node.file.id.get_create_plist().get_version()[0] >= _NEWEST_SUPERBLOCK:
        text += " (h5repack must be as new as the HDF5 that wrote the file)"
    return names, f"{text}:\n    {_command(options, files, needs_plugins=bool(codes))}"


def _why_no_command(codes: set[int], path: str) -> str | None:
    """Say what to do instead, if h5repack can't repack a file that has these further filters."""
    # h5repack leaves out a dataset whose filter it lacks, and still reports success.
    for code in sorted(codes):
        if code in (filters.LZF, _LZO) or not filters.load_plugin(code):
            return (
                f"Write the file again to change that: h5repack lacks {filters.filter_name(code)}, "
                "and would leave those datasets out."
            )
    if is_url(path):
        return "To repack, inspect a local copy: h5repack takes no URL."
    return None


def _options(one: _Slow) -> list[str]:
    name = one.node.name
    if one.chunks is None:
        return ["-f", f"{name}:NONE", "-l", f"{name}:CONTI"]
    shuffle = ["-f", f"{name}:SHUF"] if one.node.dtype.itemsize > 1 else []
    chunks = "x".join(map(str, one.chunks))
    return [*shuffle, "-f", f"{name}:GZIP=4", "-l", f"{name}:CHUNK={chunks}"]


def _command(options: list[str], files: list[str], *, needs_plugins: bool) -> str:
    """Return one shell command.

    Its outputs end in `.repacked`, so that a folder doesn't give each sample twice.
    """
    command = shlex.join(["h5repack", *options])
    if needs_plugins:
        import hdf5plugin

        command = f"HDF5_PLUGIN_PATH={shlex.quote(hdf5plugin.PLUGIN_PATH)} {command}"
    files = [os.path.join(os.getcwd(), path) for path in files]
    if len(files) == 1:
        return f"{command} {shlex.join([files[0], f'{files[0]}.repacked'])}"
    folder = os.path.dirname(files[0])
    suffix = os.path.splitext(files[0])[1]
    pattern = f"{glob.escape(folder)}/*{glob.escape(suffix)}"
    is_folder = suffix and set(glob.glob(pattern)) == set(files)
    words = f"{shlex.quote(folder)}/*{shlex.quote(suffix)}" if is_folder else shlex.join(files)
    return f'(for f in {words}; do {command} "$f" "$f.repacked" || exit; done)'
