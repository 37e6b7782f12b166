"""Making dense rows of the entries of a sparse matrix."""

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels import extension

_FLOATS, _INDICES = (np.dtype("f4"), np.dtype("f8")), (np.dtype("i4"), np.dtype("i8"))


def densify(
    values: Array, indices: Array, counts: Array, width: int, places: Array | None, out: Array
) -> int | None:
    """Fill row k of `out` from the next `counts[k]` entries.

    Entries with the same index add up, as in SciPy.

    Return None, or the first row that has an index outside `range(width)`.

    Args:
        places: The column of `out` for each index, or -1 to leave it out. None keeps every index as
            it is.
        out: It has the dtype of `values`. All arrays are contiguous, and `counts` and `places` are
            int64.
    """
    if extension.level is not None and values.dtype in _FLOATS and indices.dtype in _INDICES:
        return extension.compiled.densify(
            values, values.itemsize, indices, indices.itemsize, counts, width, places, out
        )
    if len(indices) and not 0 <= indices.min() <= indices.max() < width:
        is_outside = (indices < 0) | (indices >= width)
        return int(np.cumsum(counts).searchsorted(is_outside.argmax(), "right"))
    spots = np.repeat(np.arange(len(out)) * out.shape[1], counts)
    if places is None:
        np.add(spots, indices, out=spots, casting="unsafe")
    else:
        columns = places[indices]
        spots, values = (spots + columns)[columns >= 0], values[columns >= 0]
    out[...] = 0
    np.add.at(out.reshape(-1), spots, values)
    return None
