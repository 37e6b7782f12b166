"""Dividing a dataset into boxes of whole chunks, so that one pass decodes each chunk once."""

import itertools
import math

import numpy as np

from torchdata_ext.compose.regions import as_places
from torchdata_ext.hdf5.readers.views import RowView
from torchdata_ext.hdf5.scan.layout import Layout


def tiling(
    layout: Layout, view: RowView, shape: tuple[int, ...], values: int, most_rows: int
) -> tuple[int, list[list[range]]]:
    """Return the rows of a box, and its ranges on each axis of a row's value of this shape.

    A box has about so many values, or else one chunk.
    """
    if not math.prod(shape):
        return most_rows, [[] for _ in shape]
    chunks = layout.chunks if layout.chunks and (layout.filters or layout.is_decoded) else ()
    chunks = (*chunks, *[1] * (1 + len(layout.row_shape)))
    edges = []  # On each axis, where another chunk begins.
    for axis, size in enumerate(shape):
        stored = view.along[axis] if axis < len(view.along) else None
        if stored is None:
            edges.append(np.array([0, size]))
        elif chunks[1 + stored] == 1:
            edges.append(np.arange(size + 1))
        else:
            cells = as_places(view.picks[stored]) // chunks[1 + stored]
            edges.append(np.append(np.flatnonzero(np.diff(cells, prepend=-1)), size))
    extents = [int(np.diff(own).max()) for own in edges]
    tiles = []
    # Later axes grow first, since their values lie together.
    for axis in reversed(range(len(shape))):
        together = max(1, values // (chunks[0] * math.prod(extents)))
        cuts = [*edges[axis][:-1:together].tolist(), shape[axis]]
        tiles.append(list(itertools.starmap(range, itertools.pairwise(cuts))))
        extents[axis] = max(map(len, tiles[-1]))
    rows = min(values // math.prod(extents), most_rows)
    return chunks[0] * max(1, rows // chunks[0]), tiles[::-1]
