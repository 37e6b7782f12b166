"""One shape for each bucket, so that a compiled model or a CUDA graph exists once for each."""

import bisect
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.batching.buckets import BucketBatchSampler
from torchdata_ext.core.once import Once
from torchdata_ext.core.pickles import upgrade
from torchdata_ext.core.warning import warn

_GROWTH = 1.25  # From one shape to the next, past the last bucket.
_ODD_KEYS = 10_000  # More than there can be buckets, and shapes past them.


class Shape(NamedTuple):
    """A shape is the fixed size of a batch: its rows, each field's padded length, and the `key`
    that users see.
    """

    key: int
    rows: int
    lengths: dict[Any, int]


class Shapes:
    """This is the set of fixed shapes that a sampler's buckets give, from which `PadCollate` picks
    one for a batch.

    A level is a bucket's number. Levels go on past the last bucket, for samples that are longer
    than they should be.
    """

    def __init__(self, buckets: BucketBatchSampler) -> None:
        if not isinstance(buckets, BucketBatchSampler):
            raise TypeError(
                f"buckets must be the loader's BucketBatchSampler, not {type(buckets).__name__}."
            )
        self._edges, self._sizes, self._once = buckets.boundaries, buckets.batch_sizes, Once()
        self._fullest: list[int] | None = buckets._core.fullest_batches()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade("Shapes", state))

    @property
    def has_two_lengths(self) -> bool:
        return isinstance(self._edges[0], tuple)

    def _length(self, level: int, scale: float) -> int:
        last = len(self._edges) - 1
        # Rounded first, or 1.1 s at 16 kHz would be 17,601 samples.
        length = math.ceil(round(self._edges[min(level, last)] * scale, 1))
        return length if level <= last else math.ceil(max(length, 1) * _GROWTH ** (level - last))

    def _level(self, length: int, scale: float) -> int:
        return bisect.bisect_left(
            range(len(self._edges) + 200), length, key=lambda level: self._length(level, scale)
        )

    def choose(
        self, lengths: Mapping[Any, Sequence[int]], scales: Mapping[Any, Any], count: int
    ) -> Shape:
        """Return the smallest shape that holds the batch, going by its lengths, since nobody tells
        us its bucket.
        """
        if count > max(self._sizes):
            raise ValueError(
                f"This batch has {count} samples, more than any bucket's. Use buckets as "
                "batch_sampler."
            )
        longest = {name: max(lengths[name]) for name in scales}
        shape = (self._on_two_lengths if self.has_two_lengths else self._on_one_length)(
            longest, scales, count
        )
        # Shorter samples only lead to an earlier bucket. So if no bucket from this one on has so
        # many, one is longer.
        if (
            count > max((self._fullest or self._sizes)[shape.key :], default=0)
            and self._once.take()
        ):
            warn(
                f"A sample is longer than its bucket allows (lengths {longest}), so its batch gets "
                "a larger shape, which may exceed the budget. Check the sampler's lengths and "
                "PadCollate's scale."
            )
        return shape

    def _on_one_length(
        self, longest: Mapping[Any, int], scales: Mapping[Any, float], count: int
    ) -> Shape:
        sizes, last = self._sizes, len(self._sizes) - 1
        level = max(self._level(longest[name], scale) for name, scale in scales.items())
        home = max(k for k in range(min(level, last) + 1) if sizes[k] >= count)
        key = level if home == min(level, last) else _ODD_KEYS * (home + 1) + level
        return Shape(
            key, sizes[home], {name: self._length(level, scale) for name, scale in scales.items()}
        )

    def _on_two_lengths(
        self, longest: Mapping[Any, int], scales: Mapping[Any, Sequence[float]], count: int
    ) -> Shape:
        """Take the first bucket that holds the batch.

        Failing that, take the one whose fields need to grow least.
        """
        roomy = np.flatnonzero(np.array(self._sizes) >= count)
        items = (np.array(self._edges)[roomy, None] * np.array(list(scales.values()))).sum(axis=2)
        widths, needed = np.ceil(items.round(1)), np.array(list(longest.values()))
        growths = np.zeros(widths.shape, np.int64)
        while not (fits := (widths >= needed).all(axis=1)).any():
            short = widths < needed
            growths += short
            widths[short] = np.ceil(np.maximum(widths[short], 1) * _GROWTH)
        first = int(fits.argmax())
        bucket = int(roomy[first])
        # Each field's growth is two more digits of the key.
        key = bucket + _ODD_KEYS * sum(
            growth * 100**field for field, growth in enumerate(growths[first].tolist())
        )
        return Shape(
            key, self._sizes[bucket], dict(zip(scales, map(int, widths[first]), strict=True))
        )


def checked_scale(scale: Any, shapes: Shapes | None) -> Any:
    """Return `PadCollate`'s `scale`.

    For buckets on two lengths, each field gets a pair: its scale for each.
    """
    values = list(scale.values()) if isinstance(scale, Mapping) else [scale]
    if shapes is None or not shapes.has_two_lengths:
        if not (
            values
            and all(isinstance(value, Real) and 0 < float(value) < math.inf for value in values)
        ):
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


def _is_pair_of_scales(value: Any) -> bool:
    is_pair = isinstance(value, Sequence) and len(value) == 2
    return (
        is_pair
        and all(isinstance(one, Real) and 0 <= float(one) < math.inf for one in value)
        and any(value)
    )
