"""HDF5's filters: their names, their plugins, and which of them we can undo without h5py."""

import contextlib
import functools
import importlib

import h5py

GZIP, SHUFFLE, FLETCHER32, LZF, ZSTD = 1, 2, 3, 32000, 32015
BLOSC, LZ4, BITSHUFFLE, BLOSC2 = 32001, 32004, 32008, 32026
_FAMILIES = {
    GZIP: "DEFLATE",
    FLETCHER32: "H5CHECKSUM",
    LZF: "LZF",
    ZSTD: "ZSTD",
    BLOSC: "BLOSC",
    BLOSC2: "BLOSC2",
}
_FAMILIES |= {LZ4: "LZ4H5", BITSHUFFLE: "BITSHUFFLE"}
AFTER_BITSHUFFLE = {0: None, 2: "LZ4", 3: "ZSTD"}
"""The codec that each number in bitshuffle's settings stands for."""
_NAMES = {
    GZIP: "gzip",
    SHUFFLE: "shuffle",
    3: "fletcher32",
    4: "szip",
    5: "nbit",
    6: "scaleoffset",
    LZF: "lzf",
}
_NAMES |= {
    305: "lzo",
    307: "bzip2",
    32001: "blosc",
    32004: "lz4",
    32008: "bitshuffle",
    32013: "zfp",
    ZSTD: "zstd",
}
_NAMES |= {32017: "sz", 32018: "fcidecomp", 32024: "sz3", 32026: "blosc2", 32028: "sperr"}


def filter_name(code: int) -> str:
    return _NAMES.get(code, f"filter {code}")


def load_plugin(code: int) -> bool:
    """Return whether h5py can undo this filter, after importing the package that has it."""
    if not h5py.h5z.filter_avail(code):
        with contextlib.suppress(ImportError):
            importlib.import_module("tables" if code == 305 else "hdf5plugin")
    return h5py.h5z.filter_avail(code)


def missing_filter(code: int) -> str:
    if code == 305:
        return "lzo, which only PyTables has. Convert the file with `ptrepack --complib zlib`"
    if code in _NAMES:
        return f"{filter_name(code)}, which h5py lacks. Run `pip install hdf5plugin`"
    return (
        f"{filter_name(code)}, which h5py lacks. Try `pip install hdf5plugin`, or set "
        "HDF5_PLUGIN_PATH"
    )


@functools.cache
def _has(family: str) -> bool:
    try:
        import imagecodecs
    except ImportError:
        return False
    return hasattr(imagecodecs, family) and getattr(imagecodecs, family).available


def can_decode(filters: tuple[int, ...], settings: tuple[int, ...]) -> bool:
    """Return whether we can undo this pipeline.

    It may have a shuffle, at most one codec, and a checksum anywhere.
    """
    steps = [code for code in filters if code != FLETCHER32]
    codecs = steps[1:] if steps[:1] == [SHUFFLE] else steps
    if len(codecs) > 1 or len(filters) - len(steps) > 1 or SHUFFLE in codecs:
        return False
    if BITSHUFFLE in codecs:
        item, _, after = (*settings, 0, 0, 0)[:3]
        if not item or filters[0] == FLETCHER32 or after not in AFTER_BITSHUFFLE:
            return False
        family = AFTER_BITSHUFFLE[after]
        if family is not None and not (_has(family) and _has("BLOSC")):
            return False
    return all(code == SHUFFLE or (code in _FAMILIES and _has(_FAMILIES[code])) for code in filters)
