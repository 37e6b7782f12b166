"""Reading and collating one batch as torch does, leaving a breadcrumb at each step."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from types import CoroutineType
from typing import Any

from torch.utils.data import StackDataset, Subset

from torchdata_ext.compat import torch_private
from torchdata_ext.compose.batch_dataset import NO_SAMPLE, has_own_getitems
from torchdata_ext.compose.batches import BatchReader, reader_for
from torchdata_ext.compose.nesting import holder, is_stock, leaves, reads_whole_batches
from torchdata_ext.compose.reused_buffers import BufferWatch
from torchdata_ext.diagnostics.breadcrumb import PHASE, POSITION, Breadcrumb, Phase
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.transport.messages import Notice, count_of
from torchdata_ext.loader.worker.collate import EarlyCopy, collate
from torchdata_ext.loader.worker.concurrency import ConcurrentFetch
from torchdata_ext.loader.worker.digest import digest

_LOAD, _COLLATE = Phase.LOAD.value, Phase.COLLATE.value


class Exhausted(Exception):
    """The iterable dataset has no more batches."""


class Fetcher:
    """This reads one batch's samples from the dataset and collates them."""

    def __init__(self, config: Config, crumb: Breadcrumb, *, in_worker: bool) -> None:
        self._config, self._reader = (
            config,
            reader_for(config.dataset) if config.batched and not config.iterable else None,
        )
        self._crumb, self._cells, self._inline = crumb, crumb.cells, not in_worker
        self._unread: Iterator[Any] | None = None
        stock = torch_private.is_stock_collate(config.collate_fn)
        self._early = EarlyCopy() if stock and in_worker and config.batched else None
        self.buffers = BufferWatch(len(set(map(type, leaves(config.dataset, stacks=False)))))
        self._member_buffers: dict[tuple[Any, ...], BufferWatch] = {}
        self._collate = (
            functools.partial(collate, sending=in_worker) if stock else config.collate_fn
        )
        self.notices: list[Notice] = []
        """Warnings that the training process has yet to hear."""
        self._concurrent = ConcurrentFetch(config, crumb, self.notices)
        self.iterator: Iterator[Any] = iter(())
        self.ended = False
        self.digest: int | None = None
        """A hash of an iterable dataset's first and last samples in a batch.

        None after an error.
        """
        self.count = 0
        """Samples in the last batch."""
        self.uncollated: Any = None
        """The samples, while they are being collated."""

    def fetch(self, indices: Any, positions: Sequence[int] | None = None) -> Any:
        """`positions` gives each index's place in the sampler's batch, if some were left out."""
        config, cells = self._config, self._cells
        cells[PHASE], cells[POSITION], self.uncollated = _LOAD, NO_SAMPLE, None
        if config.iterable:
            samples = self._next_samples(indices)
        elif config.batched:
            samples = self._read_samples(indices, positions)
            if type(samples) is CoroutineType:  # From an async __getitems__.
                (samples,) = self._concurrent.awaited([samples], [cells[POSITION]])
            elif type(samples) is list and self._needs_awaiting(samples):
                samples = self._concurrent.awaited(samples, positions)
        else:
            cells[POSITION] = 0
            self.count = 1
            samples = config.dataset[indices]
            if self._concurrent.has_async_parts or type(samples) is CoroutineType:
                (samples,) = self._concurrent.awaited([samples], None)
        cells[PHASE] = _COLLATE
        if config.batched:
            cells[POSITION] = NO_SAMPLE
        self.uncollated = samples
        batch = self._collate(samples)
        self.uncollated = None
        return batch

    def _needs_awaiting(self, samples: list[Any]) -> bool:
        # Looking at each sample would cost more than reading it.
        if type(self._config.dataset) in (list, tuple, range):
            return False
        return self._concurrent.has_async_parts or CoroutineType in map(type, samples)

    def _next_samples(self, size: int) -> Any:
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

    def _read_samples(self, indices: Any, positions: Sequence[int] | None) -> Any:
        if self._reader is not None:
            indices = indices if hasattr(indices, "__len__") else list(indices)
            self.count = count_of(indices)
            if self._concurrent.has_threads:
                return self._read_mixed(self._reader, list(indices), positions or range(self.count))
            return self._reader.read_batch(
                indices, self._config.collate_fn, functools.partial(self._on_sample, positions)
            )
        dataset = self._config.dataset
        # We look through Subset, whose own loop would leave no breadcrumbs.
        while is_stock(dataset, Subset):
            dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
        self.count = count_of(indices)
        if is_stock(dataset, StackDataset) and not (
            self._concurrent.has_threads or reads_whole_batches(dataset)
        ):
            return self._read_stack(dataset, list(indices), positions or range(self.count), ())
        if has_own_getitems(dataset) and not self._concurrent.has_threads:
            if self.count == 1:
                self._on_sample(positions, 0)
            return dataset.__getitems__(indices)
        indices = indices if type(indices) is list else list(iter(indices))
        self.count = len(indices)
        if self._concurrent.has_threads:
            return self._concurrent.on_threads(dataset, indices, positions or range(self.count))
        return self._read_in_turn(dataset, indices, positions)

    def _read_stack(
        self, dataset: Any, indices: list[Any], positions: Sequence[int], path: tuple[Any, ...]
    ) -> list[Any]:
        """Read member by member, as torch's `StackDataset` does, whose own loop would overwrite a
        reused buffer.
        """
        while is_stock(dataset, Subset):
            dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
        if not is_stock(dataset, StackDataset):
            buffers = self._member_buffers.setdefault(path, BufferWatch())
            return buffers.gather(
                self._each(dataset, zip(positions, indices, strict=True)), indices
            )
        is_named = isinstance(dataset.datasets, dict)
        members = dataset.datasets if is_named else dict(enumerate(dataset.datasets))
        columns = [
            self._read_stack(member, indices, positions, (*path, name))
            for name, member in members.items()
        ]
        rows = zip(*columns, strict=True)
        return [dict(zip(members, row, strict=True)) for row in rows] if is_named else list(rows)

    def _read_in_turn(
        self, dataset: Any, indices: list[Any], positions: Sequence[int] | None
    ) -> list[Any]:
        pairs = enumerate(indices) if positions is None else zip(positions, indices, strict=True)
        if self._early and self._early.is_worth_trying():
            samples = self._early.place(self._each(dataset, pairs), self.count)
        elif self.buffers.is_copying and self.count > 1:
            samples = self._each(dataset, pairs)
        elif self._inline and positions is None:
            return self.buffers.check(self._read_inline(dataset, indices), indices)
        else:
            cells = self._cells
            return self.buffers.check([dataset[index] for cells[POSITION], index in pairs], indices)
        if self.count == 1:
            return list(samples)
        return self.buffers.gather(samples, indices, lambda index: type(holder(dataset, index)))

    def _read_mixed(
        self, reader: BatchReader, indices: list[Any], positions: Sequence[int]
    ) -> list[Any]:
        """Read a sum of our datasets and others.

        Ours still get their share whole, which a `batch_transform` needs.
        """
        dataset, found = self._config.dataset, dict[int, Any]()
        ours = [
            k for k, index in enumerate(indices) if reader_for(holder(dataset, index)) is not None
        ]
        if ours:
            on_sample = functools.partial(self._on_sample, [positions[k] for k in ours])
            found.update(
                zip(
                    ours,
                    reader.read_batch([indices[k] for k in ours], None, on_sample),
                    strict=True,
                )
            )
        rest = [k for k in range(len(indices)) if k not in found]
        samples = self._concurrent.on_threads(
            dataset, [indices[k] for k in rest], [positions[k] for k in rest]
        )
        found.update(zip(rest, samples, strict=True))
        return [found[k] for k in range(len(indices))]

    def _read_inline(self, dataset: Any, indices: list[Any]) -> list[Any]:
        """Read at torch's own speed.

        No breadcrumb need outlive this process, so we find the place only when asked.
        """
        self._unread = unread = iter(indices)
        try:
            return [dataset[index] for index in unread]
        except Exception:
            self._find_position()
            raise
        finally:
            self._unread = None

    def _find_position(self) -> None:
        if self._unread is not None:
            self._cells[POSITION] = self.count - 1 - operator.length_hint(self._unread)

    def mark(self, path: str, unit: str, number: int) -> None:
        """Note the source of the sample that is being read."""
        self._find_position()
        self._crumb.mark(path, unit, number)

    def _each(self, dataset: Any, pairs: Iterable[tuple[int, Any]]) -> Iterator[Any]:
        cells = self._cells
        try:
            for cells[POSITION], index in pairs:
                yield dataset[index]
        except StopIteration as error:
            raise stopped_early() from error

    def _on_sample(self, positions: Sequence[int] | None, position: int) -> None:
        self._cells[POSITION] = (
            position if positions is None or position == NO_SAMPLE else positions[position]
        )


def stopped_early() -> RuntimeError:
    return RuntimeError(
        "A map-style dataset or its collate function raised StopIteration, which would have ended "
        "the epoch early. Look for a next() on an exhausted iterator."
    )
