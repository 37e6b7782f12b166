"""One shape for each bucket, so that a compiled model or a CUDA graph exists once for each."""

import bisect
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.batching.buckets import BucketBatchSampler
from torchdata_ext.batching.pack_planner import PackPlanner
from torchdata_ext.core.once import Once
from torchdata_ext.core.pickles import upgrade
from torchdata_ext.core.warning import warn

_GROWTH = 1.25  # From one shape to the next, past the last bucket.
_MORE_LEVELS = 200  # Past the last bucket. No length needs so many.
_ODD_KEYS = 10_000  # More than there can be buckets, and shapes past them.


class Shape(NamedTuple):
    """A shape is a batch's rows, each field's padded length, and the `key` that users see."""

    key: int
    rows: int
    lengths: dict[Any, int]


class Shapes:
    """These are the fixed shapes of a sampler's buckets, of which `PadCollate` picks one.

    A level is a bucket's number. Levels go on past the last bucket, for samples that are longer
    than they should be.
    """

    def __init__(self, buckets: BucketBatchSampler) -> None:
        if not isinstance(buckets, BucketBatchSampler):
            raise TypeError(
                f"buckets must be the loader's BucketBatchSampler, not {type(buckets).__name__}."
            )
        if isinstance(buckets._core, PackPlanner):
            raise ValueError(
                "This sampler packs rows, so it has no buckets to pad to. For one fixed shape, use "
                "PackCollate(length=...)."
            )
        self._edges = buckets.boundaries
        self._sizes = buckets.batch_sizes
        self._once = Once()
        self._fullest: list[int] | None = buckets._core.fullest_batches()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade("Shapes", state))

    @property
    def has_two_lengths(self) -> bool:
        return isinstance(self._edges[0], tuple)

    def _length(self, level: int, scale: float) -> int:
        """Return a field's padded length at a level."""
        last = len(self._edges) - 1
        # Rounded first, or 1.1 s at 16 kHz would be 17,601 samples.
        length = math.ceil(round(self._edges[min(level, last)] * scale, 1))
        if level <= last:
            return length
        return math.ceil(max(length, 1) * _GROWTH ** (level - last))

    def _level(self, length: int, scale: float) -> int:
        """Return the first level that holds a field of this length."""
        levels = range(len(self._edges) + _MORE_LEVELS)
        return bisect.bisect_left(levels, length, key=lambda level: self._length(level, scale))

    def choose(
        self, lengths: Mapping[Any, Sequence[int]], scales: Mapping[Any, Any], count: int
    ) -> Shape:
        """Return the smallest shape that holds the batch. Nobody tells us its bucket."""
        if count > max(self._sizes):
            raise ValueError(
                f"This batch has {count} samples, more than any bucket's. Use buckets as "
                "batch_sampler."
            )
        longest = {name: max(lengths[name]) for name in scales}
        if self.has_two_lengths:
            shape = self._on_two_lengths(longest, scales, count)
        else:
            shape = self._on_one_length(longest, scales, count)
        # Shorter samples only lead to an earlier bucket. So if no bucket from this one on has so
        # many, one is longer.
        fullest = max((self._fullest or self._sizes)[shape.key :], default=0)
        if count > fullest and self._once.take():
            warn(
                f"A sample is longer than its bucket allows (lengths {longest}), so its batch gets "
                "a larger shape, which may exceed the budget. Check the sampler's lengths and "
                "PadCollate's scale."
            )
        return shape

    def _on_one_length(
        self, longest: Mapping[Any, int], scales: Mapping[Any, float], count: int
    ) -> Shape:
        """Take the lengths from the first level that holds the batch, and its rows if they do."""
        level = max(self._level(longest[name], scale) for name, scale in scales.items())
        own_bucket = min(level, len(self._sizes) - 1)
        bucket = max(k for k in range(own_bucket + 1) if self._sizes[k] >= count)
        key = level
        if bucket != own_bucket:  # It needs the rows of an earlier bucket, so the shape is new.
            key += _ODD_KEYS * (bucket + 1)
        lengths = {name: self._length(level, scale) for name, scale in scales.items()}
        return Shape(key, self._sizes[bucket], lengths)

    def _on_two_lengths(
        self, longest: Mapping[Any, int], scales: Mapping[Any, Sequence[float]], count: int
    ) -> Shape:
        """Take the first bucket that holds the batch.

        Failing that, take the one whose fields need to grow least.
        """
        roomy = np.flatnonzero(np.array(self._sizes) >= count)
        items = (np.array(self._edges)[roomy, None] * np.array(list(scales.values()))).sum(axis=2)
        widths = np.ceil(items.round(1))  # For each of those buckets and each field.
        needed = np.array(list(longest.values()))
        growths = np.zeros(widths.shape, np.int64)
        short = widths < needed
        while short.any(axis=1).all():
            growths += short
            widths[short] = np.ceil(np.maximum(widths[short], 1) * _GROWTH)
            short = widths < needed
        first = int(short.any(axis=1).argmin())
        key = bucket = int(roomy[first])
        for field, growth in enumerate(growths[first].tolist()):
            key += _ODD_KEYS * growth * 100**field  # Each field has two more digits of the key.
        lengths = dict(zip(scales, map(int, widths[first]), strict=True))
        return Shape(key, self._sizes[bucket], lengths)


def checked_scale(scale: Any, shapes: Shapes | None) -> Any:
    """Return `PadCollate`'s `scale`.

    For buckets on two lengths, each field gets a pair: its scale for each.
    """
    values = list(scale.values()) if isinstance(scale, Mapping) else [scale]
    if shapes is None or not shapes.has_two_lengths:
        if not values or not all(_is_scale(value) and value for value in values):
            raise ValueError(f"scale must be positive, not {scale!r}.")
        if shapes is None and scale != 1:
            raise ValueError("scale is for fixed shapes, which need buckets=.")
        return scale
    if len(values) == 2 and all(isinstance(value, Real) for value in values):
        values = [(values[0], 0), (0, values[1])]
    if not (isinstance(scale, Mapping) and values and all(map(_is_pair_of_scales, values))):
        raise ValueError(
            "These buckets are on two lengths, so scale must say which field follows which. Name "
            "two fields in the order of the lengths, as in {'audio': 16_000, 'tokens': 1}, or give "
            f"each field a pair, as in {{'audio': (16_000, 0), 'tokens': (0, 1)}}. It is {scale!r}."
        )
    return dict(zip(scale, values, strict=True))


def _is_scale(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _is_pair_of_scales(value: Any) -> bool:
    is_pair = isinstance(value, Sequence) and len(value) == 2
    return is_pair and all(map(_is_scale, value)) and any(value)
