"""Reading and collating one batch as torch does, leaving a breadcrumb at each step.

Our datasets read their share of a batch whole. Any other map-style dataset is read by one loop,
which `MapFetcher` chooses when it first meets that dataset.
"""

import functools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from types import CoroutineType
from typing import Any

import numpy as np
import torch
from torch.utils.data import StackDataset

from torchdata_ext.compat import torch_private
from torchdata_ext.compat.tensor_memory import some_bytes
from torchdata_ext.compose.batch_dataset import NO_SAMPLE, has_own_getitems
from torchdata_ext.compose.batches import BatchReader, reader_for
from torchdata_ext.compose.nesting import (
    below_subsets,
    holder,
    is_stock,
    leaves,
    named_parts,
    reads_whole_batches,
)
from torchdata_ext.compose.reused_buffers import BufferWatch
from torchdata_ext.diagnostics.breadcrumb import PHASE, POSITION, Breadcrumb, Phase
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.transport.messages import Notice, count_of
from torchdata_ext.loader.worker.collate import EarlyCopy, collate
from torchdata_ext.loader.worker.concurrency import ConcurrentFetch

_LOAD, _COLLATE = Phase.LOAD.value, Phase.COLLATE.value

# A digest reads so many items of a container, bytes or values of a leaf, and parts of a sample.
_ITEMS = 16
_VALUES = 256
_LEAVES = 48

Positions = Sequence[int] | None
"""Each index's place in the sampler's batch, or None if no index was left out."""


class Exhausted(Exception):
    """The iterable dataset has no more batches."""


def stopped_early() -> RuntimeError:
    """Return the error that stands for a user's stray `StopIteration`."""
    return RuntimeError(
        "A map-style dataset or its collate function raised StopIteration, which would have ended "
        "the epoch early. Look for a next() on an exhausted iterator."
    )


class Fetcher:
    """This collates the samples of one batch, which a subclass reads.

    Attributes:
        buffers: The watch on buffers that the dataset writes every sample into.
        notices: Warnings that the training process has yet to hear.
        count: The number of samples in the last batch.
        uncollated: The samples, while they are being collated.
    """

    def __init__(self, config: Config, crumb: Breadcrumb, *, in_worker: bool) -> None:
        self._config = config
        self._crumb, self._cells = crumb, crumb.cells
        self._collate = config.collate_fn
        self._early: EarlyCopy | None = None
        if torch_private.is_stock_collate(config.collate_fn):
            self._collate = functools.partial(collate, sending=in_worker)
            if in_worker and config.batched:
                self._early = EarlyCopy()

        classes = set(map(type, leaves(config.dataset, stacks=False)))
        self.buffers = BufferWatch(len(classes))
        self.notices: list[Notice] = []
        self.count = 0
        self.uncollated: Any = None

    def fetch(self, indices: Any, positions: Positions = None) -> Any:
        """Return a batch. For a stream, `indices` is only its size."""
        cells = self._cells
        cells[PHASE], cells[POSITION] = _LOAD, NO_SAMPLE
        self.uncollated = None
        samples = self._samples(indices, positions)

        cells[PHASE] = _COLLATE
        if self._config.batched:
            cells[POSITION] = NO_SAMPLE
        self.uncollated = samples
        batch = self._collate(samples)
        self.uncollated = None
        return batch

    def _samples(self, indices: Any, positions: Positions) -> Any:
        """Return what the collate function is to get."""
        raise NotImplementedError

    def mark(self, path: str, unit: str, number: int) -> None:
        """Note the source of the sample that is being read."""
        self._crumb.mark(path, unit, number)


def digest(sample: Any, so_far: int = 0) -> int:
    """Return a quick hash of a sample, to tell whether a restored stream gives the same one again.

    It is equal in every process for equal samples. It reads only a little, since every batch pays
    for it. Stored states hold these hashes, so a change here needs a new version of that format.
    """
    waiting = [sample]
    for node in islice(waiting, _LEAVES):  # The list grows as we go.
        try:
            so_far = zlib.crc32(_own_bytes(node, waiting), so_far)
        except Exception:  # A user's object may refuse any question, and then simply doesn't count.
            continue
    return so_far


def _own_bytes(node: Any, waiting: list[Any]) -> bytes:
    """Return some bytes of a leaf, or append some of a container's parts to `waiting`."""
    if isinstance(node, torch.Tensor):
        return some_bytes(node, _VALUES)
    if isinstance(node, (str, bytes)):
        return ascii((len(node), node[:: len(node) // _VALUES + 1])).encode()
    if isinstance(node, (int, float, np.generic)):
        return str(node).encode()
    if isinstance(node, (list, tuple)):
        waiting += node[:: len(node) // _ITEMS + 1]
    elif isinstance(node, np.ndarray):
        if node.dtype.hasobject:
            return b""
        return node.flat[:: node.size // _VALUES + 1].tobytes()
    elif isinstance(node, Mapping):
        waiting += islice(node.values(), _ITEMS)
    else:
        waiting += islice(vars(node).values(), _ITEMS)
    return b""


class StreamFetcher(Fetcher):
    """This takes a batch's samples from an iterable dataset.

    Attributes:
        iterator: What `iter(dataset)` gave.
        ended: Whether that has run out.
        digest: A hash of the last batch's first and last samples, or None after an error.
    """

    def __init__(self, config: Config, crumb: Breadcrumb, *, in_worker: bool) -> None:
        super().__init__(config, crumb, in_worker=in_worker)
        self.iterator: Iterator[Any] = iter(())
        self.ended = False
        self.digest: int | None = None

    def _samples(self, size: int, positions: Positions) -> Any:
        self.digest = 0
        if self.ended:
            raise Exhausted
        try:
            if self._early and self._early.is_worth_trying():
                samples = self.buffers.gather(self._early.place(self._take(size), size))
            elif self.buffers.is_copying and size > 1:
                samples = self.buffers.gather(self._take(size))
            else:
                samples = self.buffers.check(self._take_all(size))
        except BaseException:
            self.digest = None
            raise

        self.count = len(samples)
        self.ended = len(samples) < size
        if not samples or (self.ended and self._config.drop_last):
            raise Exhausted
        return samples if self._config.batched else samples[0]

    def _take(self, count: int) -> Iterator[Any]:
        """Yield up to `count` samples.

        `islice` would call `iter()` on the iterator, which may rewind it.
        """
        iterator, hashed = self.iterator, (0, count - 1)
        for position in range(count):
            try:
                sample = next(iterator)
            except StopIteration:
                return
            if position in hashed:
                self.digest = digest(sample, self.digest or 0)
            yield sample
            del sample  # So that the next can reuse its memory.

    def _take_all(self, count: int) -> list[Any]:
        """Return what `_take` would yield, in less time."""
        samples, iterator = [], self.iterator
        try:
            for _ in range(count):
                samples.append(next(iterator))
        except StopIteration:
            pass
        if samples:
            self.digest = digest(samples[0])
            if len(samples) == count > 1:
                self.digest = digest(samples[-1], self.digest)
        return samples


# An unbound method, since a bound one would tie its fetcher, and so the dataset, in a cycle.
_Loop = Callable[["MapFetcher", Any, Any, Positions], Any]


class MapFetcher(Fetcher):
    """This reads a batch's samples from a map-style dataset."""

    def __init__(self, config: Config, crumb: Breadcrumb, *, in_worker: bool) -> None:
        super().__init__(config, crumb, in_worker=in_worker)
        self._in_worker = in_worker
        self._concurrent = ConcurrentFetch(config, crumb, self.notices)
        self._reader = reader_for(config.dataset)
        # Looking at each sample of these would cost more than reading it.
        self._may_await = type(config.dataset) not in (list, tuple, range)
        self._looped: Any = None  # The dataset that `_loop` was chosen for.
        self._loop: _Loop = MapFetcher._in_turn
        self._member_buffers: dict[tuple[Any, ...], BufferWatch] = {}
        self._unread: Iterator[Any] | None = None

    def _samples(self, indices: Any, positions: Positions) -> Any:
        if not self._config.batched:
            return self._one_sample(indices)
        if self._reader is not None:
            samples = self._through_reader(self._reader, indices, positions)
        else:
            # A subset's own loop would leave no breadcrumbs. It may be given another dataset.
            dataset, indices = below_subsets(self._config.dataset, indices)
            if dataset is not self._looped:
                self._looped, self._loop = dataset, self._loop_for(dataset)
            samples = self._loop(self, dataset, indices, positions)

        concurrent = self._concurrent
        if type(samples) is CoroutineType:  # From an async __getitems__.
            return concurrent.awaited([samples], [self._cells[POSITION]])[0]
        if not self._may_await or type(samples) is not list:
            return samples
        if concurrent.has_async_parts or CoroutineType in map(type, samples):
            return concurrent.awaited(samples, positions)
        return samples

    def _one_sample(self, index: Any) -> Any:
        self._cells[POSITION], self.count = 0, 1
        sample = self._config.dataset[index]
        if self._concurrent.has_async_parts or type(sample) is CoroutineType:
            return self._concurrent.awaited([sample], None)[0]
        return sample

    def _on_sample(self, positions: Positions, position: int) -> None:
        if positions is not None and position != NO_SAMPLE:
            position = positions[position]
        self._cells[POSITION] = position

    # Our datasets, alone or among others.

    def _through_reader(self, reader: BatchReader, indices: Any, positions: Positions) -> Any:
        if not hasattr(indices, "__len__"):
            indices = list(indices)
        self.count = count_of(indices)
        if self._concurrent.has_threads:
            return self._beside_threads(reader, list(indices), positions or range(self.count))
        on_sample = functools.partial(self._on_sample, positions)
        return reader.read_batch(indices, self._config.collate_fn, on_sample)

    def _beside_threads(
        self, reader: BatchReader, indices: list[Any], positions: Sequence[int]
    ) -> list[Any]:
        """Read a sum of our datasets and others, of which only the others load on threads."""
        dataset = self._config.dataset
        ours: list[int] = []
        others: list[int] = []
        for place, index in enumerate(indices):
            is_ours = reader_for(holder(dataset, index)) is not None
            (ours if is_ours else others).append(place)

        def picked(values: Sequence[Any], places: list[int]) -> list[Any]:
            return [values[place] for place in places]

        samples = []
        if ours:
            on_sample = functools.partial(self._on_sample, picked(positions, ours))
            samples += reader.read_batch(picked(indices, ours), None, on_sample)
        samples += self._concurrent.on_threads(
            dataset, picked(indices, others), picked(positions, others)
        )
        by_place = dict(zip(ours + others, samples, strict=True))
        return [by_place[place] for place in range(len(indices))]

    # The loops for any other dataset.

    def _loop_for(self, dataset: Any) -> _Loop:
        if self._concurrent.has_threads:
            return MapFetcher._on_threads
        if is_stock(dataset, StackDataset) and not reads_whole_batches(dataset):
            return MapFetcher._by_member
        if has_own_getitems(dataset):
            return MapFetcher._by_getitems
        return MapFetcher._in_turn

    def _on_threads(self, dataset: Any, indices: Any, positions: Positions) -> list[Any]:
        indices = list(iter(indices))
        self.count = len(indices)
        return self._concurrent.on_threads(dataset, indices, positions or range(self.count))

    def _by_getitems(self, dataset: Any, indices: Any, positions: Positions) -> Any:
        self.count = count_of(indices)
        if self.count == 1:
            self._on_sample(positions, 0)
        return dataset.__getitems__(indices)

    def _by_member(self, stack: Any, indices: Any, positions: Positions) -> list[Any]:
        """Read in the order of torch's `StackDataset`, whose own loop sees no reused buffer."""
        indices = list(indices)
        self.count = len(indices)
        return self._member(stack, indices, positions or range(self.count), ())

    def _member(
        self, dataset: Any, indices: list[Any], positions: Sequence[int], path: tuple[Any, ...]
    ) -> list[Any]:
        dataset, indices = below_subsets(dataset, indices)
        if not is_stock(dataset, StackDataset):
            samples = self._each(dataset, zip(positions, indices, strict=True))
            return self._member_buffers.setdefault(path, BufferWatch()).gather(samples, indices)

        columns = {
            name: self._member(member, indices, positions, (*path, name))
            for name, member in named_parts(dataset)
        }
        rows = zip(*columns.values(), strict=True)
        if isinstance(dataset.datasets, dict):
            return [dict(zip(columns, row, strict=True)) for row in rows]
        return list(rows)

    def _in_turn(self, dataset: Any, indices: Any, positions: Positions) -> list[Any]:
        """Read one sample after another, lazily only if each must be copied as it comes."""
        if type(indices) is not list:
            indices = list(iter(indices))  # Without `iter`, it would be asked for its length.
        count = self.count = len(indices)
        pairs = enumerate(indices) if positions is None else zip(positions, indices, strict=True)

        if self._early and self._early.is_worth_trying():
            samples = self._early.place(self._each(dataset, pairs), count)
        elif self.buffers.is_copying and count > 1:
            samples = self._each(dataset, pairs)
        elif self._in_worker or positions is not None:
            cells = self._cells
            return self.buffers.check([dataset[index] for cells[POSITION], index in pairs], indices)
        else:
            return self.buffers.check(self._unmarked(dataset, indices), indices)

        if count == 1:
            return list(samples)
        return self.buffers.gather(samples, indices, lambda index: type(holder(dataset, index)))

    def _each(self, dataset: Any, pairs: Iterable[tuple[int, Any]]) -> Iterator[Any]:
        cells = self._cells
        try:
            for cells[POSITION], index in pairs:
                yield dataset[index]
        except StopIteration as error:
            raise stopped_early() from error

    def _unmarked(self, dataset: Any, indices: list[Any]) -> list[Any]:
        """Read at torch's own speed.

        No breadcrumb need outlive the training process, so we find the place only when asked.
        """
        self._unread = unread = iter(indices)
        try:
            return [dataset[index] for index in unread]
        except Exception:
            self._find_position(unread)
            raise
        finally:
            self._unread = None

    def _find_position(self, unread: Iterator[Any]) -> None:
        self._cells[POSITION] = self.count - 1 - operator.length_hint(unread)

    def mark(self, path: str, unit: str, number: int) -> None:
        if self._unread is not None:
            self._find_position(self._unread)
        self._crumb.mark(path, unit, number)
