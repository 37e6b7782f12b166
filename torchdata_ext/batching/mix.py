"""Which group each sample is in, and what share of an epoch each group should have."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from torchdata_ext.batching.limits import check_count
from torchdata_ext.batching.planner import PlanIdentity, fingerprint
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted, listing, short_repr
from torchdata_ext.core.pickles import pickled_by_public_name, upgrade
from torchdata_ext.core.summary import Displayed, Summary

_MAX_EPOCH = 10**9
"""The most samples in an epoch.

Quotas are fixed-point numbers, which overflow a little above this.
"""

_MAX_SAMPLES = 2 * 10**9
"""The most samples to draw from. The product of two places among them must fit in 63 bits."""

_SLOT_BITS = 20  # Of the hash table in which labels are numbered.
_PIECE = 1 << 16  # Labels at a time, to stay in the processor's cache.


@pickled_by_public_name
class Mix(Displayed):
    """A mix gives each group of samples its share of an epoch.

    Pass it to `BucketBatchSampler` as `mix`.

    Groups may be corpora, languages, speakers or classes. A group with a large share is repeated,
    and one with a small share goes on in the next epoch from where it stopped. No sample comes
    again before all the others of its group and bucket have come. Each group is spread evenly
    through the epoch, and an epoch has the same samples on any number of ranks.

    A group's share is within 1% of its weight once it has had about 500 draws, or three times as
    many with `drop_last`. A tiny group with a large share can have a sample twice in a batch. With
    two lengths, shares are measured in the first.

    Args:
        groups: A label for each sample, or a sum of datasets such as `a + b + c`, whose parts count
            from 0 however it is bracketed.
        weights: Each group's share of the epoch's summed length, on any scale: a mapping from label
            to weight, or a list in the order of the parts or of the sorted labels. A weight of 0
            leaves the group out.
        exponent: Without `weights`, a group's weight is its summed length to this power. 1 keeps
            the natural shares, and 0 makes them equal.
        epoch_size: The summed length of an epoch over all ranks, in the unit of the sampler's
            lengths. By default it is that of all the samples.
        together: K, for batches of P different groups with K samples each, one group after the
            other. The sampler needs `batch_size=P * K`, and doesn't bucket by length. Give it
            lengths of 1 if shares should count samples, as for crops. The K are different samples,
            unless the group has fewer. A group gives all its samples before it starts again, and
            some twice if K doesn't divide their number. No group can have more than one place in P:
            larger default shares are cut to that, and larger `weights` are refused. Every batch is
            full, so a few sets of K are repeated to give all ranks as many batches. The ranks have
            different groups in a step, but for groups that come more often than there are steps.
    """

    _dataset: Any = None
    _labels: list[Any]
    _codes: Array
    _counts: Array
    _weights: Array | None
    _exponent: float
    _epoch_size: float | None
    _together: int | None

    def __init__(
        self,
        groups: Any,
        *,
        weights: Any = None,
        exponent: float = 1.0,
        epoch_size: float | None = None,
        together: int | None = None,
    ) -> None:
        check_count("together", together)
        if not (isinstance(exponent, Real) and math.isfinite(exponent)):
            raise ValueError(f"exponent must be a finite number, not {short_repr(exponent)}.")
        if weights is not None and exponent != 1:
            raise ValueError(
                "Give weights or exponent, not both: exponent only decides the default weights."
            )
        is_positive = isinstance(epoch_size, Real) and 0 < float(epoch_size) < math.inf
        if epoch_size is not None and not is_positive:
            raise ValueError(f"epoch_size must be a positive number, not {short_repr(epoch_size)}.")
        if isinstance(groups, Dataset):
            self._dataset = groups
            self._labels, codes = parts_of(groups)
        else:
            self._labels, codes = labels_of(groups)
        if not 0 < len(codes) <= _MAX_SAMPLES:
            raise ValueError(
                f"A Mix needs at least one sample and at most {_MAX_SAMPLES:,}, but has "
                f"{len(codes):,}."
            )
        self._codes = codes
        self._counts = _sums(codes, len(self._labels)).astype(np.int64)
        self._weights = None
        if weights is not None:
            self._weights = _checked_weights(weights, self._labels, self._counts)
        self._exponent = float(exponent)
        self._epoch_size = None if epoch_size is None else float(epoch_size)
        self._together = None if together is None else int(together)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the dataset, which is kept only so that printing can show its hours."""
        return {name: value for name, value in vars(self).items() if name != "_dataset"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade("Mix", state))

    def _shares(self, lengths: Array) -> "Shares":
        """Work out how often each group comes, given one length for each sample."""
        if len(lengths) != len(self._codes):
            raise ValueError(
                f"The mix has {counted(len(self._codes), 'sample')}, but there are "
                f"{len(lengths):,} lengths."
            )
        totals = _sums(self._codes, len(self._labels), lengths)
        used = self._counts > 0 if self._weights is None else self._weights > 0
        lacking = np.flatnonzero(used & (totals == 0))
        if lacking.size:
            raise ValueError(
                f"Every length in group {short_repr(self._labels[lacking[0]])} is 0, so it can't "
                "have a share of the summed length. Correct its lengths, or give it the weight 0."
            )
        if self._weights is None:
            logs = self._exponent * np.log(totals[used])  # A plain power could overflow.
            weights = np.exp(logs - logs.max())
        else:
            weights = self._weights[used]
        passes = np.zeros(len(totals))
        passes[used] = weights / weights.sum() * (self._epoch_size or totals.sum()) / totals[used]
        shares = Shares(self._codes, self._labels, self._counts, totals, passes)
        if not 0.5 < shares.samples <= _MAX_EPOCH:
            raise ValueError(
                f"An epoch of this mix would have {shares.samples:.3g} samples, and must have "
                f"from 1 to {_MAX_EPOCH:,}. Check epoch_size, which is in the unit of the lengths. "
                f"They sum to {_number(totals.sum())}."
            )
        return shares

    def _summary(self) -> Summary:
        samples = counted(len(self._codes), "sample")
        groups = counted(len(self._labels), "group")
        title = f"Mix: {samples} in {groups}"
        if self._together is not None:
            title += f", {self._together} together"
        durations = getattr(self._dataset, "durations", None)
        if durations is not None:
            return self._shares(np.asarray(durations)).table()._replace(title=title)
        weights = np.sign(self._counts) if self._weights is None else self._weights
        shares = [_percent(share) for share in weights / weights.sum()]
        # The shares depend on lengths, which only the sampler has.
        if self._weights is None and self._exponent:
            shares = [f"by length ** {self._exponent:g}".removesuffix(" ** 1")] * len(shares)
        rows = [
            (str(label), f"{count:,}", share)
            for label, count, share in zip(self._labels, self._counts, shares, strict=True)
        ]
        note = "Print the sampler for hours and passes an epoch."
        return Summary(title, ("group", "samples", "share"), rows, note)


class Shares(NamedTuple):
    """This is a mix applied to the samples' lengths.

    All but `codes` have one item for each group.
    """

    codes: Array
    """The number of each sample's group."""
    labels: list[Any]
    counts: Array
    totals: Array
    """The summed length of the group."""
    passes: Array
    """How often each of the group's samples comes in an epoch, on average."""

    @property
    def samples(self) -> float:
        """The number of samples in an epoch, before rounding."""
        return math.fsum(self.passes * self.counts)

    def for_epoch_of(self, samples: float) -> "Shares":
        """Return the same shares for an epoch of that many samples."""
        # Rounding makes a whole number of passes exactly whole, and hides how machines differ in
        # the last digit.
        mantissas, exponents = np.frexp(self.passes * (samples / self.samples))
        return self._replace(passes=np.ldexp(np.rint(mantissas * 2**34), exponents - 34))

    def plain(self) -> tuple[Any, ...]:
        """Return a form for pickles, which must name neither this class nor those of labels."""
        return tuple(self._replace(labels=list(map(str, self.labels))))

    def identity(self) -> PlanIdentity:
        groups, passes = fingerprint(self.codes), fingerprint(self.passes)
        return {"mix": True, "mix's groups": groups, "mix's weights or epoch_size": passes}

    def table(self) -> Summary:
        """Return a table of the groups, without a title."""
        drawn = self.passes * self.totals
        columns = {
            "group": map(str, self.labels),
            "samples": map("{:,}".format, self.counts),
            "hours": map(_number, self.totals / 3600),
            "share": map(_percent, drawn / drawn.sum()),
            "passes an epoch": map(_number, self.passes),
        }
        if np.array_equal(self.totals, self.counts):  # Lengths of 1 only count samples.
            del columns["hours"]
        note = "Hours take the lengths to be seconds." if "hours" in columns else ""
        return Summary("", tuple(columns), list(zip(*columns.values(), strict=True)), note)


def _sums(codes: Array, groups: int, lengths: Array | None = None) -> Array:
    """Return each group's summed length, or else its count.

    Pieces save converting the whole arrays to wider types.
    """
    sums, step = np.zeros(groups), max(1 << 16, groups)
    for start in range(0, len(codes), step):
        piece = slice(start, start + step)
        weights = None if lengths is None else lengths[piece].astype(np.float64)
        sums += np.bincount(codes[piece], weights, groups)
    return sums


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.01 else f"{100 * share:.2g}%"


def _checked_weights(weights: Any, labels: list[Any], counts: Array) -> Array:
    """Return one weight for each label, of which the largest is 1."""
    known = f"The groups are {listing(labels, len(labels))}."
    if hasattr(weights, "items"):  # A pandas Series is no Mapping, but goes by label too.
        given = {_plain(label): weight for label, weight in weights.items()}
        unknown = given.keys() - set(labels)
        if unknown:
            raise ValueError(
                f"weights names {listing(sorted(unknown, key=repr), len(unknown))}, not a group. "
                f"{known}"
            )
        lacking = [label for label in labels if label not in given]
        if lacking:
            raise ValueError(
                f"weights lacks {listing(lacking, len(lacking))}. A weight of 0 leaves a group out."
            )
        weights = [given[label] for label in labels]
    elif isinstance(weights, np.ndarray | torch.Tensor):
        weights = weights.tolist()
    if isinstance(weights, str) or not isinstance(weights, Sequence):
        raise TypeError(
            f"weights must be a list, or a mapping from label to weight, not {short_repr(weights)}."
        )
    if len(weights) != len(labels):
        raise ValueError(
            f"weights has {counted(len(weights), 'item')} for {counted(len(labels), 'group')}. "
            f"{known}"
        )
    weights = list(map(_plain, weights))
    for label, weight, count in zip(labels, weights, counts, strict=True):
        if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise ValueError(
                f"The weight of group {short_repr(label)} is {short_repr(weight)}. It must be a "
                "finite number, and not negative."
            )
        if weight and not count:
            raise ValueError(
                f"Group {short_repr(label)} has the weight {weight} but no samples. Give it the "
                "weight 0."
            )
    if not any(weights):
        raise ValueError(f"All weights are 0. {known}")
    return np.array(weights, np.float64) / float(max(weights))


def parts_of(dataset: Any) -> tuple[list[Any], Array]:
    """Return the numbers of a sum's parts, and each sample's.

    A subset of a sum keeps the sum's numbers.
    """
    if isinstance(dataset, Subset):
        labels, codes = parts_of(dataset.dataset)
        return labels, codes[np.asarray(dataset.indices, np.intp)]
    if not isinstance(dataset, ConcatDataset):
        raise TypeError(
            f"groups must be a label for each sample or a sum of datasets, such as a + b, not one "
            f"{type(dataset).__name__}. For labels that it holds, pass its column(name)."
        )
    # a + b + c is a sum inside a sum, and has three parts.
    sizes: list[int] = []
    waiting = [dataset]
    while waiting:
        part = waiting.pop()
        if isinstance(part, ConcatDataset):
            waiting += reversed(part.datasets)  # type: ignore[arg-type]
        else:
            sizes.append(len(part))
    numbers = np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes)))
    return numbers.tolist(), np.repeat(numbers, sizes)


def labels_of(groups: Any) -> tuple[list[Any], Array]:
    """Return the distinct labels, sorted, and each sample's place among them."""
    if isinstance(groups, list | tuple):
        labels, codes = _numbered(groups)
    else:
        labels, codes = _numbered_array(_as_vector(groups))
    missing = [code for code, label in enumerate(labels) if _is_missing(label)]
    if missing:
        index = np.isin(codes, missing).argmax()
        raise ValueError(f"groups[{index}] is {labels[codes[index]]}. Give every sample a label.")
    return labels, codes


def _is_missing(label: Any) -> bool:
    # NaN is unequal to itself, and pandas' NA is neither equal nor unequal.
    return label is None or (label == label) is not True


def _as_vector(groups: Any) -> Array:
    array = groups.numpy(force=True) if isinstance(groups, torch.Tensor) else np.asarray(groups)
    if array.shape[1:] == (1,):
        return array[:, 0]
    if array.ndim == 1:
        return array
    what = f"an array of shape {array.shape}" if array.ndim else f"a {type(groups).__name__}"
    raise ValueError(f"groups must be one label for each sample, or a sum of datasets, not {what}.")


def _numbered_array(array: Array) -> tuple[list[Any], Array]:
    """Do what `_numbered` does, but in Python only for the few labels that a table holds."""
    if array.dtype.kind not in "biufSU":
        return _numbered(array.tolist())
    few, their_slots, each_slot = _by_value(array) or _by_hash(array)
    labels, codes = _numbered(few.tolist())
    code_of_slot = np.zeros(their_slots.max(initial=0) + 1, codes.dtype)
    code_of_slot[their_slots] = codes
    return labels, code_of_slot[each_slot]


def _by_value(array: Array) -> tuple[Array, Array, Array] | None:
    """Return what `_by_hash` does, if each label is a small integer that can be its own slot."""
    if array.dtype.kind not in "iu" or not len(array):
        return None
    if array.min() < 0 or array.max() >= 1 << _SLOT_BITS:
        return None
    used = np.zeros(1 << _SLOT_BITS, bool)
    used[array] = True
    return np.flatnonzero(used), np.flatnonzero(used), array


def _by_hash(array: Array) -> tuple[Array, Array, Array]:
    """Put the labels in a table.

    Return those that it holds, their slots, and the slot of each of the array's.

    This is a hash table without probing: a label whose slot is taken by another gets a new one at
    the end. On millions of strings it is many times as fast as a dict or `np.unique`.
    """
    array = np.ascontiguousarray(array)
    word = np.dtype(f"u{math.gcd(array.itemsize, 8)}")
    words_each = array.itemsize // word.itemsize
    factors = np.random.RandomState(0).randint(1 << 64, size=words_each, dtype=np.uint64) | 1
    owners = np.full(1 << _SLOT_BITS, -1)  # For each slot, a sample that has its label.
    places = np.empty(len(array), np.int32)
    extras, count = [], len(owners)
    for start in range(0, len(array), _PIECE):
        words = array[start : start + _PIECE].view(word).reshape(-1, len(factors))
        slots = (np.einsum("ij,j", words, factors) >> (64 - _SLOT_BITS)).astype(np.intp)
        new = np.flatnonzero(owners[slots] < 0)
        owners[slots[new]] = start + new
        # Words compare several times as fast as strings do.
        differ = array.take(owners[slots]).view(word).reshape(words.shape) != words
        others = np.flatnonzero(differ.any(axis=1)) if differ.any() else new[:0]
        slots[others] = count + np.arange(len(others))
        places[start : start + _PIECE] = slots
        count += len(others)
        extras.append(start + others)
    kept = np.concatenate([owners, *extras])
    return array[kept[kept >= 0]], np.flatnonzero(kept >= 0), places


def _numbered(groups: Sequence[Any]) -> tuple[list[Any], Array]:
    """Return the distinct labels, sorted, and each sample's place among them."""
    if len(groups) and isinstance(groups[0], Dataset):
        raise TypeError(
            "groups is a list of datasets. Pass their sum, such as a + b, as you do to the loader."
        )
    try:
        names = {label: _plain(label) for label in dict.fromkeys(groups)}
    except TypeError as error:
        raise TypeError(f"groups must hold labels such as strings or integers: {error}.") from None
    try:
        labels = sorted(set(names.values()))
    except TypeError:
        labels = sorted(set(names.values()), key=repr)
    numbers = {label: number for number, label in enumerate(labels)}
    codes = {label: numbers[name] for label, name in names.items()}
    dtype = np.min_scalar_type(len(labels))
    return labels, np.fromiter(map(codes.__getitem__, groups), dtype, len(groups))


def _plain(value: Any) -> Any:
    """Return Python's own form of a value.

    Equal tensors are different keys, and h5py gives text as bytes.
    """
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value
