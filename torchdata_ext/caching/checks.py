"""Seeing that a dataset gives the same sample each time, and that a cache's records are its own.

A draw from a generator that we can see is refused at once. Any other shows only when a sample is
computed again. So each process does that for its first samples, for the first records that it reads
of each writer, whenever an attribute of the dataset has been assigned, and then now and again.
"""

import contextlib
import itertools
import linecache
import operator
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torchdata_ext.caching import records
from torchdata_ext.caching.sample_file import CacheHit, SampleFile
from torchdata_ext.compose.nesting import parts_of
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import UnsafeDataset
from torchdata_ext.diagnostics.tracer import TracedLine, Tracer
from torchdata_ext.loader.worker.generators import state_reader

_FIRST_SAMPLES, _FIRST_HITS = 6, 2
# With other threads at work, the streams move beside every sample, and tracing proves nothing.
_MOST_SUSPECTS = 64
_PAUSE_PER_COST, _LEAST_PAUSE = 50, 0.25
_WATCHED_PARTS = 8

_MOVE_IT = "Move the random step into Cached(..., transform=), which runs each time."


def _parts(dataset: Any) -> Iterator[Any]:
    yield dataset
    for part in parts_of(dataset)[:_WATCHED_PARTS]:
        yield from _parts(part)


class CheckedDataset:
    """This computes a dataset's samples as records, and checks them, for one process."""

    def __init__(self, dataset: Any, file: SampleFile) -> None:
        self._dataset, self._file = dataset, file
        self.classes = records.Classes()
        self._random_state = state_reader({"dataset": dataset})
        parts = itertools.islice(_parts(dataset), _WATCHED_PARTS)
        self._namespaces = [getattr(part, "__dict__", {}) for part in parts]
        self._attributes = self._attributes_now()
        self._computed = self._suspects = 0
        self._checked_hits = Counter[tuple[int, bool]]()
        self._older_bytes = file.nbytes
        """The size of the records from before this process, or before the latest assignment."""
        self._due = 0.0
        self._refusal = ""

    def _attributes_now(self) -> list[Any]:
        attributes: list[Any] = []
        for namespace in self._namespaces:
            attributes += namespace.values()
        return attributes

    def _note_assignments(self) -> None:
        known, now = self._attributes, self._attributes_now()
        if len(known) != len(now) or not all(map(operator.is_, known, now)):
            self._attributes, self._computed = now, 0
            self._checked_hits.clear()
            self._older_bytes = self._file.nbytes

    def _group_of(self, hit: CacheHit) -> tuple[int, bool]:
        # A record that was written since can't vouch for the older ones.
        return hit.writer, hit.position < self._older_bytes

    def compute(self, index: int) -> Array:
        """Return a sample's record, or raise if it would be another the next time."""
        self._note_assignments()
        self._computed += 1
        record = self._watched(index)
        if self._computed <= _FIRST_SAMPLES or time.perf_counter() >= self._due:
            with self._pausing_after():
                again = self._watched(index)
            if not records.are_alike(record, again):
                raise self._differs(index)
        return record

    def is_due(self, hit: CacheHit) -> bool:
        """Return whether this record is to be checked."""
        self._note_assignments()
        if self._refusal:
            raise UnsafeDataset(self._refusal)
        is_early = self._checked_hits[self._group_of(hit)] < _FIRST_HITS
        return is_early or time.perf_counter() >= self._due

    def check(self, index: int, hit: CacheHit) -> None:
        """Raise unless the dataset still gives the sample in a record."""
        with self._pausing_after():
            fresh = self._watched(index)
        if records.are_alike(hit.record, fresh):
            self._checked_hits[self._group_of(hit)] += 1
        elif records.are_alike(fresh, self._watched(index)):
            raise self._stale(index)
        else:
            raise self._differs(index)

    @contextlib.contextmanager
    def _pausing_after(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        now = time.perf_counter()
        self._due = now + max(_PAUSE_PER_COST * (now - began), _LEAST_PAUSE)

    def _watched(self, index: int) -> Array:
        """Return a sample's record, or raise if a line draws a random number for it."""
        before = self._random_state()
        record = self._encoded(index, self._dataset[index])
        if self._random_state() != before and self._suspects < _MOST_SUSPECTS:
            self._suspects += 1
            # It may have been another thread, or the dataset setting itself up.
            tracer = Tracer(self._random_state)
            with tracer.tracing():
                again = self._dataset[index]
            for cost in tracer.costs.values():
                if cost.draws:
                    raise self._draws(cost.where)
            if not records.are_alike(record, self._encoded(index, again)):
                raise self._differs(index)
        self._attributes = self._attributes_now()  # It may count its calls, or open a file.
        return record

    def _encoded(self, index: int, sample: Any) -> Array:
        try:
            return records.encode(sample, self.classes)
        except records.Uncacheable as error:
            raise TypeError(
                f"dataset[{index}]{error.path} is {error}, which Cached can't keep. Return "
                "tensors, arrays, images, bytes, text and numbers in lists, tuples, dicts or "
                "dataclasses, and make the rest in Cached(..., transform=)."
            ) from None

    def _refuse(self, message: str) -> UnsafeDataset:
        self._refusal = message
        return UnsafeDataset(message)

    def _draws(self, where: TracedLine) -> UnsafeDataset:
        if not where.file:
            return self._refuse(
                f"{type(self._dataset).__name__} draws random numbers, as for a crop, so caching "
                f"it would freeze them. {_MOVE_IT}"
            )
        place = f"{where.file}:{where.line}"
        if where.step:
            place = f"{where.step}, at {place},"
        source = linecache.getline(where.file, where.line).strip()
        return self._refuse(
            f"{place} draws random numbers, so caching the dataset would freeze them. {_MOVE_IT}"
            f"\n    {source}".rstrip()
        )

    def _differs(self, index: int) -> UnsafeDataset:
        return self._refuse(
            f"The dataset gave another sample {index} when it was asked again, so caching it would "
            f"freeze what should vary. It may draw from a generator of its own. {_MOVE_IT}"
        )

    def _stale(self, index: int) -> UnsafeDataset:
        if self._file.path is None:
            remedy = "If you have changed the dataset, make a new Cached for it."
        else:
            remedy = (
                f"{self._file.path} was filled from other data or code. Give each dataset, and "
                "each version of it, its own key."
            )
        return self._refuse(
            f"Sample {index} in the cache is not what the dataset gives now. {remedy} If the "
            "dataset has a random step, move that into Cached(..., transform=)."
        )
