"""Numbering a dataset's samples: rows, windows, which may cross sources, and patches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.index.scan import Index
from torchdata_ext.hdf5.samples.dense import DenseField
from torchdata_ext.hdf5.samples.fields import Field
from torchdata_ext.hdf5.samples.patches import Patches, later_steps
from torchdata_ext.hdf5.samples.rows import Series
from torchdata_ext.hdf5.samples.selection import Selection, by_source, row_steps, select


class Numbering(NamedTuple):
    """A numbering says which rows begin samples, and how each of them is divided into patches."""

    rows: Selection
    patches: Patches | None = None
    lost: int = 0
    """How many more windows there would be, before any filter, if they could cross from one source into the next."""
    short: int = 0
    """How many sources have rows, but too few for a window."""


def number_samples(
    index: Index,
    fields: Sequence[Field],
    stride: int | tuple[int, ...],
    cover: bool,
    series: Series | None,
    kept_rows: Callable[[int], Array] | None,
) -> Numbering:
    """Number the samples of these fields. With a `series`, windows cross from one source into the next."""
    axes, lengths = 1 + max(len(field.patch) for field in fields), index.lengths
    strides = stride if isinstance(stride, tuple) else (stride,) * axes
    if len(strides) != axes:
        raise ValueError(f"stride has {len(strides)} axes, but the window has {axes}.")
    later = later_steps(fields, strides[1:], cover, series is not None)
    apart, joined = (row_steps(sizes, fields, strides[0], cover) for sizes in (lengths, lengths.sum(keepdims=True)))
    used, per_row = lengths > 0, np.prod([np.ones_like(lengths), *(axis.totals for axis in later)], axis=0)
    is_short = used & (per_row * (apart if series is None else joined).totals == 0)
    if not used.any():
        raise DataError(f"There are no samples, since no source has any rows. The first is {index.sources[0]}.")
    if later or cover or is_short[used].all():
        lost_sources = [one for one in np.flatnonzero(is_short).tolist() if kept_rows is None or kept_rows(one).any()]
        if lost_sources:
            raise _too_small(index, fields, lost_sources, series)
    lost = 0
    if series is None:
        rows = select(apart, fields, kept_rows)
        if any(field.window for field in fields) and len(np.unique(per_row[used])) == 1:
            lost = max(0, int(joined.totals[0] - apart.totals.sum())) * int(per_row[used][0])
    else:

        def all_kept(_: int) -> Array:
            assert kept_rows is not None
            return np.concatenate([kept_rows(source) for source in np.flatnonzero(used).tolist()])

        rows = by_source(select(joined, fields, kept_rows and all_kept), series)
    if not rows.length:
        what = "no row" if all(field.window is None for field in fields) else "no window all of whose rows it keeps"
        raise DataError(
            f"There are no samples, since where= leaves {what} in {index.sources[0]} or any other source. Check the "
            "condition against the decoded values, which dataset.column() shows."
        )
    return Numbering(rows, Patches(rows, later) if later else None, lost, int(is_short.sum()))


def _too_small(index: Index, fields: Sequence[Field], sources: list[int], series: Series | None) -> DataError:
    source = sources[0]
    size = [index.lengths.item(source) if series is None else series.length]
    needed = []
    patched = [field for field in fields if isinstance(field, DenseField) and field.patch]
    if patched:
        size += max(patched, key=lambda field: len(field.patch)).extents()[source].tolist()
    windows = [(field.window, *field.patch) for field in fields if field.window and field.pad is None]
    for axis in range(len(size)):
        ends = [0, *(end for window in windows if axis < len(window) for end in (window[axis][0], window[axis][-1]))]
        needed.append(max(ends) - min(ends) + 1)
    return DataError(
        f"{len(sources):,} of {len(index.sources):,} sources would give no sample: {index.sources[source]} has the "
        f"size {size}, and the window needs {needed}. Choose a smaller window, give the keys Column(pad=...), or leave "
        "such sources out."
    )
