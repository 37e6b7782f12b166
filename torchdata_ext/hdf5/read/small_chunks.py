"""Decoding many small chunks together, since the work around each would cost more than decoding it does."""

import itertools
import operator
from collections.abc import Callable

import numpy as np

from torchdata_ext.core.arrays import Array, distinct
from torchdata_ext.hdf5.index.chunk_index import UNWRITTEN
from torchdata_ext.hdf5.index.files import Files
from torchdata_ext.hdf5.index.layout import Layout
from torchdata_ext.hdf5.read.codecs import Pipeline, Unfamiliar
from torchdata_ext.hdf5.read.slots import Targets
from torchdata_ext.kernels import chunks

SMALL_CHUNK = 2048
_GAP = 4096  # Reading this many unwanted bytes costs less than another system call.
_AT_A_TIME = 2048  # Chunks, to bound the memory for their bytes.


def decode_together(
    files: Files,
    layout: Layout,
    pipeline_for: Callable[[int], Pipeline],
    where: list[Array],
    doubtful_size: int,
    targets: Targets,
) -> Array:
    """Fill each target with a chunk, by its file, offset, size and mask in `where`. Return the positions left out.

    Those are of unusual chunks, and of any that were decoded along with a damaged one, which the caller has to name.
    """
    numbers, offsets, sizes, masks = where
    size, item = layout.chunk_bytes, layout.element.dtype.itemsize
    is_left = (offsets == UNWRITTEN) | ((sizes == doubtful_size) & (masks == 0)) | (sizes > 2 * SMALL_CHUNK)
    order = np.lexsort((offsets, numbers))  # File by file, since there may be more files than descriptors.
    order = order[~is_left[order]]
    for first in range(0, len(order), _AT_A_TIME):
        some = order[first : first + _AT_A_TIME]
        for mask in distinct(masks[some]):
            own, pipeline = some[masks[some] == mask], pipeline_for(mask)
            stored = _stored_bytes(files, numbers[own], offsets[own], sizes[own])
            try:
                plain = pipeline.undo_all(stored, size)
            except (Unfamiliar, RuntimeError, ValueError):
                is_left[own] = True
                continue
            if pipeline.leaves_shuffled:
                planes, plain = plain.reshape(len(own), item, -1).swapaxes(0, 1), np.empty_like(plain)
                chunks.unshuffle(planes, plain.view(f"V{item}"))
            values = np.ndarray((len(own), *targets[0].shape), targets[0].dtype, plain)
            if isinstance(targets, np.ndarray):
                targets[own] = values
            else:
                for position, value in zip(own.tolist(), values, strict=True):
                    targets[position][...] = value
    return np.flatnonzero(is_left)


def _stored_bytes(files: Files, numbers: Array, offsets: Array, sizes: Array) -> list[bytes]:
    """Return the bytes of these ranges, which rise within each file. Those that lie close together share a read."""
    begins = np.append(True, (offsets[1:] - offsets[:-1] - sizes[:-1] > _GAP) | (numbers[1:] != numbers[:-1]))
    firsts = np.flatnonzero(begins)
    starts = offsets[firsts]
    lengths = np.maximum.reduceat(offsets + sizes, firsts) - starts
    reads, pieces = zip(numbers[firsts].tolist(), starts.tolist(), lengths.tolist(), strict=True), []
    for file, own in itertools.groupby(reads, operator.itemgetter(0)):
        read = files.source(file).read
        pieces += [read(start, length) for _, start, length in own]
    data, places = b"".join(pieces), offsets + (np.cumsum(lengths) - lengths - starts)[np.cumsum(begins) - 1]
    return [data[start:stop] for start, stop in zip(places.tolist(), (places + sizes).tolist(), strict=True)]
