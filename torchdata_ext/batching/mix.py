"""Which group each sample is in, and what share of an epoch each group should have."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted, listing, short_repr
from torchdata_ext.core.pickles import pickled_by_public_name
from torchdata_ext.core.summary import Displayed, Summary

_MAX_EPOCH = 10**9
"""The most samples in an epoch.

Quotas are fixed-point numbers, which overflow a little above this.
"""

_MAX_SAMPLES = 2 * 10**9
"""The most samples to draw from. The product of two places among them must fit in 63 bits."""

_SLOT_BITS = 20
_PIECE = 1 << 16  # Labels at a time, to stay in the processor's cache.


@pickled_by_public_name
class Mix(Displayed):
    """A mix gives each group of samples its share of an epoch.

    Pass it to `BucketBatchSampler` as `mix`.

    Groups may be corpora, languages, speakers or classes. A group with a large share is repeated,
    and one with a small share goes on in the next epoch from where it stopped.

    Args:
        groups: A label for each sample, or a sum of datasets such as `a + b + c`, whose parts count
            from 0.
        weights: Each group's share of the epoch's summed length, on any scale: a mapping from label
            to weight, or a list in the order of the parts or of the sorted labels. A weight of 0
            leaves the group out.
        exponent: Without `weights`, a group's weight is its summed length to this power. 1 keeps
            the natural shares, and 0 makes them equal.
        epoch_size: The summed length of an epoch over all ranks, in the unit of the sampler's
            lengths. By default it is that of all the samples.
    """

    _dataset: Any = None
    _labels: list[Any]
    _codes: Array
    _counts: Array
    _weights: Array | None
    _exponent: float
    _epoch_size: float | None

    def __init__(
        self,
        groups: Any,
        *,
        weights: Any = None,
        exponent: float = 1.0,
        epoch_size: float | None = None,
    ) -> None:
        if not (isinstance(exponent, Real) and math.isfinite(exponent)):
            raise ValueError(f"exponent must be a finite number, not {short_repr(exponent)}.")
        if weights is not None and exponent != 1:
            raise ValueError(
                "Give weights or exponent, not both: exponent only decides the default weights."
            )
        if epoch_size is not None and not (
            isinstance(epoch_size, Real) and 0 < float(epoch_size) < math.inf
        ):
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
        self._codes, self._counts = codes, _sums(codes, len(self._labels)).astype(np.int64)
        self._weights = (
            None if weights is None else _checked_weights(weights, self._labels, self._counts)
        )
        self._exponent, self._epoch_size = float(exponent), epoch_size and float(epoch_size)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the dataset, which is kept only so that printing can show its hours."""
        return {name: value for name, value in vars(self).items() if name != "_dataset"}

    def _summary(self) -> Summary:
        title = (
            f"Mix: {counted(len(self._codes), 'sample')} in {counted(len(self._labels), 'group')}"
        )
        if (durations := getattr(self._dataset, "durations", None)) is not None:
            return shares_of(self, np.asarray(durations)).sheet()._replace(title=title)
        weights = np.sign(self._counts) if self._weights is None else self._weights
        shares = [_percent(share) for share in weights / weights.sum()]
        # The shares depend on lengths, which only the sampler has.
        if self._weights is None and self._exponent:
            shares = [f"by length ** {self._exponent:g}".removesuffix(" ** 1")] * len(shares)
        rows = list(
            zip(map(str, self._labels), map("{:,}".format, self._counts), shares, strict=True)
        )
        return Summary(
            title,
            ("group", "samples", "share"),
            rows,
            "Print the sampler for hours and passes an epoch.",
        )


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

    def sheet(self) -> Summary:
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


def shares_of(mix: Mix, lengths: Array) -> Shares:
    """Work out how often each group comes, given one length for each sample.

    A method would be a public name.
    """
    if not isinstance(mix, Mix):
        raise TypeError(
            f"mix must be a Mix, such as Mix(labels, weights=...), not {type(mix).__name__}."
        )
    if len(lengths) != len(mix._codes):
        raise ValueError(
            f"The mix has {counted(len(mix._codes), 'sample')}, but there are {len(lengths):,} "
            "lengths."
        )
    totals = _sums(mix._codes, len(mix._labels), lengths)
    used = mix._counts > 0 if mix._weights is None else mix._weights > 0
    if (lacking := np.flatnonzero(used & (totals == 0))).size:
        raise ValueError(
            f"Every length in group {short_repr(mix._labels[lacking[0]])} is 0, so it can't have a "
            "share of the summed length. Correct its lengths, or give it the weight 0."
        )
    if mix._weights is None:
        logs = mix._exponent * np.log(totals[used])  # A plain power could overflow.
        weights = np.exp(logs - logs.max())
    else:
        weights = mix._weights[used]
    passes = np.zeros(len(totals))
    passes[used] = weights / weights.sum() * (mix._epoch_size or totals.sum()) / totals[used]
    shares = Shares(mix._codes, mix._labels, mix._counts, totals, passes)
    if not 0.5 < shares.samples <= _MAX_EPOCH:
        raise ValueError(
            f"An epoch of this mix would have {shares.samples:.3g} samples, and must have from 1 "
            f"to {_MAX_EPOCH:,}. Check epoch_size, which is in the unit of the lengths. They sum "
            f"to {_number(totals.sum())}."
        )
    return shares


def _sums(codes: Array, groups: int, lengths: Array | None = None) -> Array:
    """Return each group's summed length, or else its count.

    Pieces save converting the whole arrays to wider types.
    """
    sums, step = np.zeros(groups), max(1 << 16, groups)
    for piece in (slice(start, start + step) for start in range(0, len(codes), step)):
        sums += np.bincount(
            codes[piece], None if lengths is None else lengths[piece].astype(np.float64), groups
        )
    return sums


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.01 else f"{100 * share:.2g}%"


def _checked_weights(weights: Any, labels: list[Any], counts: Array) -> Array:
    """Return one weight for each label, of which the largest is 1."""
    known = f"The groups are {listing(labels, len(labels))}."
    if hasattr(weights, "items"):  # A pandas Series is no Mapping, but goes by label too.
        given = {plain(label): weight for label, weight in weights.items()}
        if unknown := given.keys() - set(labels):
            raise ValueError(
                f"weights names {listing(sorted(unknown, key=repr), len(unknown))}, not a group. "
                f"{known}"
            )
        if lacking := [label for label in labels if label not in given]:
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
    weights = list(map(plain, weights))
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
        if isinstance(part := waiting.pop(), ConcatDataset):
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
        array = groups.numpy(force=True) if isinstance(groups, torch.Tensor) else np.asarray(groups)
        array = array[:, 0] if array.shape[1:] == (1,) else array
        if array.ndim != 1:
            what = (
                f"an array of shape {array.shape}" if array.ndim else f"a {type(groups).__name__}"
            )
            raise ValueError(
                f"groups must be one label for each sample, or a sum of datasets, not {what}."
            )
        if array.dtype.kind in "biufSU":
            few, slots, places = _by_value(array) or _by_hash(array)
            labels, codes = _numbered(few.tolist())
            table = np.zeros(slots.max(initial=0) + 1, codes.dtype)
            table[slots] = codes
            codes = table[places]
        else:
            labels, codes = _numbered(array.tolist())
    # pandas' NA is neither equal nor unequal to itself.
    if missing := [
        code for code, label in enumerate(labels) if label is None or (label == label) is not True
    ]:
        index = np.isin(codes, missing).argmax()
        raise ValueError(f"groups[{index}] is {labels[codes[index]]}. Give every sample a label.")
    return labels, codes


def _by_value(array: Array) -> tuple[Array, Array, Array] | None:
    """Return what `_by_hash` does, if the labels are small whole numbers, each of which can be its
    own slot.
    """
    if (
        array.dtype.kind not in "iu"
        or not len(array)
        or not 0 <= array.min() <= array.max() < 1 << _SLOT_BITS
    ):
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
    array, word = np.ascontiguousarray(array), np.dtype(f"u{math.gcd(array.itemsize, 8)}")
    factors = (
        np.random.RandomState(0).randint(
            1 << 64, size=array.itemsize // word.itemsize, dtype=np.uint64
        )
        | 1
    )
    owners, places = np.full(1 << _SLOT_BITS, -1), np.empty(len(array), np.int32)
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
        places[start : start + _PIECE], count = slots, count + len(others)
        extras.append(start + others)
    kept = np.concatenate([owners, *extras])
    return array[kept[kept >= 0]], np.flatnonzero(kept >= 0), places


def _numbered(groups: Sequence[Any]) -> tuple[list[Any], Array]:
    if len(groups) and isinstance(groups[0], Dataset):
        raise TypeError(
            "groups is a list of datasets. Pass their sum, such as a + b, as you do to the loader."
        )
    try:
        names = {label: plain(label) for label in dict.fromkeys(groups)}
    except TypeError as error:
        raise TypeError(f"groups must hold labels such as strings or integers: {error}.") from None
    try:
        labels = sorted(set(names.values()))
    except TypeError:
        labels = sorted(set(names.values()), key=repr)
    numbers = {label: number for number, label in enumerate(labels)}
    codes = {label: numbers[name] for label, name in names.items()}
    return labels, np.fromiter(
        map(codes.__getitem__, groups), np.min_scalar_type(len(labels)), len(groups)
    )


def plain(value: Any) -> Any:
    """Return Python's own form of a value.

    Equal tensors are different keys, and h5py gives text as bytes.
    """
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and math.prod(value.shape) == 1:
        value = value.item()
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
