"""The sampler that batches by length: in buckets, in packed rows, or a few groups at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from torchdata_ext.batching.bucket_planner import BucketPlanner
from torchdata_ext.batching.group_planner import GroupPlanner
from torchdata_ext.batching.limits import BatchLimits, checked_lengths
from torchdata_ext.batching.mix import Mix
from torchdata_ext.batching.pack_planner import PackPlanner
from torchdata_ext.batching.plans import PlannedSampler
from torchdata_ext.core.pickles import pickled_by_public_name

_PLANNERS = {planner.layout: planner for planner in (BucketPlanner, PackPlanner, GroupPlanner)}


@pickled_by_public_name
class BucketBatchSampler(PlannedSampler):
    """A batch sampler that puts samples of similar length together, so that batches pad little.

    Each sample comes once an epoch, unless a `mix` says otherwise, and `len()` is the same in every
    epoch. It works under torch's loader too. A NaN, negative or over-budget length is refused, and
    our loader refuses a sampler with fewer lengths than the dataset has samples.

    A saved epoch resumes on any number of ranks, but not with other lengths or options. To change
    those between epochs, leave the state out and call `set_epoch`.

    Args:
        lengths: The length of each sample, in any unit, such as `dataset.durations`. With the shape
            `[N, 2]`, such as seconds and tokens, buckets go by both, which takes several times as
            many.
        batch_size: The most samples in a batch.
        max_batch_length: The most that count × longest may be, in the unit of `lengths`. With two
            lengths, one number bounds the first, and a pair bounds each.
        cost: A function from an array of lengths to what they take of `max_batch_length`, such as
            `lambda d: d + d * d / 30` for attention. With two lengths it gives one number for each
            sample, or two. It is called only while the sampler is built. `boundaries`, `padding`
            and a mix's shares stay in the unit of the lengths.
        pack: Make each batch a row for `PackCollate`: `max_batch_length` then bounds the summed
            length, or summed cost. Rows are filled from shuffled windows of samples, so they are
            new in each epoch. They are usually over 97% full if an epoch has a hundred rows and
            a row holds four samples, and 99% with more of both; `padding` gives the rest. Two or
            three similar lengths may not add up to a row, so then try another `max_batch_length`. A
            few rows are split to keep `len()` the same. It takes one length for each sample, and no
            `num_buckets`, `boundaries`, `sortagrad` or `drop_last`.
        mix: A `Mix`, by which each epoch is drawn.
        num_buckets: How many ranges of length to batch within. By default it grows with the root of
            the number of batches, up to 128, and it may be up to 1,000. More buckets pad less, but
            batch-mates meet again more often.
        boundaries: Upper edges of buckets, inclusive, instead of the ones that pad least. With two
            lengths, they are pairs, or edges of the first alone. A sample goes to the first pair,
            in sorted order, that holds it.
        shuffle: If false, batches run from the shortest samples to the longest. With `pack`, or a
            mix with `together`, they are instead the same in every epoch.
        seed: Together with the epoch's number, this decides the order. Give every rank the same. By
            default it is the `seed` of our loader, or else 0.
        drop_last: Leave out each bucket's partial batch. With a mix, its samples wait until they
            fill one.
        sortagrad: Run epoch 0 from the shortest samples to the longest, and shuffle the later ones.
        largest_first: Begin each epoch with the largest batch, so that running out of memory
            happens at once.
        distributed: Take only this rank's share, asking torch.distributed when first needed. False
            says that every rank is meant to get all batches. Under several ranks, one of the two is
            required.
        num_replicas: The number of ranks, to take a share without asking torch.distributed.
        rank: This rank's number among those, from 0.
        even: Split batches until every rank has as many. If false, some may have one more, which
            suits evaluation.
    """

    _core: BucketPlanner

    def __init__(
        self,
        lengths: Any,
        *,
        batch_size: int | None = None,
        max_batch_length: float | Sequence[float | None] | None = None,
        cost: Callable[[Any], Any] | None = None,
        pack: bool = False,
        mix: Mix | None = None,
        num_buckets: int | None = None,
        boundaries: Sequence[float] | Sequence[Sequence[float]] | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        sortagrad: bool = False,
        largest_first: bool = False,
        distributed: bool | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        even: bool = True,
    ) -> None:
        planner_class = _planner_class_for(pack, mix)
        planner = self._core = planner_class(seed, distributed, num_replicas, rank)
        planner.lengths = checked_lengths(lengths)
        planner.shuffle = shuffle
        planner.sortagrad = sortagrad
        planner.largest_first = largest_first
        planner.even = even
        limits = BatchLimits(planner.lengths, batch_size, max_batch_length, cost)
        planner.make_buckets(limits, mix, num_buckets, boundaries, drop_last)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_layout": self._core.layout}

    def _stored_core_class(self, state: dict[str, Any]) -> type[BucketPlanner]:
        return _PLANNERS[state.pop("_layout", BucketPlanner.layout)]

    @property
    def boundaries(self) -> list[Any]:
        """The upper edge of each bucket, in the unit of `lengths`.

        With two lengths, each is a pair.
        """
        edges = self._core.edges
        if edges.ndim == 1:
            return edges.tolist()
        return [tuple(pair) for pair in edges.tolist()]

    @property
    def batch_sizes(self) -> list[int]:
        """The number of samples in a full batch of each bucket."""
        return list(self._core.sizes)

    @property
    def padding(self) -> Any:
        """The share of epoch 1 that is padding, when each batch is padded to its longest.

        Two lengths give a pair. With `pack`, it is the share of `max_batch_length` that the rows
        leave empty.
        """
        shares = self._core.paddings()
        return shares[0] if len(shares) == 1 else tuple(shares)


def _planner_class_for(pack: bool, mix: Mix | None) -> type[BucketPlanner]:
    if mix is not None and not isinstance(mix, Mix):
        raise TypeError(
            f"mix must be a Mix, such as Mix(labels, weights=...), not {type(mix).__name__}."
        )
    if mix is None or mix._together is None:
        return PackPlanner if pack else BucketPlanner
    if pack:
        raise ValueError(
            "A packed row has as many samples as fit, and Mix(together=) needs a fixed number. "
            "Leave out one of the two."
        )
    return GroupPlanner
