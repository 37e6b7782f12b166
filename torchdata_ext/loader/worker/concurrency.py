"""`concurrency=N`: loading a batch's samples at once, with one sample's error and place.

They load on threads, or as tasks by way of `awaiting`. The threads last from batch to batch, so
that a dataset's connection for each thread is opened only once.
"""

import contextvars
import inspect
import queue
import threading
import time
import weakref
from collections.abc import Sequence
from types import CoroutineType
from typing import Any

import torch
from torch.utils.data import IterableDataset

from torchdata_ext.compose import fetch
from torchdata_ext.compose.batch_dataset import NO_SAMPLE
from torchdata_ext.compose.batches import reader_for
from torchdata_ext.compose.nesting import leaves, reads_whole_batches
from torchdata_ext.core.errors import UnsafeDataset
from torchdata_ext.diagnostics.breadcrumb import (
    BEAT,
    HEARTBEAT,
    IDLE_THREAD,
    MAX_THREADS,
    POSITION,
    Breadcrumb,
)
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.transport.messages import Notice
from torchdata_ext.loader.worker.open_files import ThreadFileWatch
from torchdata_ext.system.memory import aligned_bytes
from torchdata_ext.system.per_process import PerProcess

_TASKS = 64  # Async samples at once, unless the user says otherwise.

_SHARED_STREAMS = Notice(
    "shared random streams",
    "Samples that load at once drew from the global random streams of Python, NumPy or torch. "
    "Which sample gets which numbers depends on timing, so a seed no longer repeats the "
    "augmentations. Draw in collate_fn instead, give each sample a generator of its own, or pass "
    "concurrency=1.",
)
_RESEEDED = (
    "A sample called torch.manual_seed() while others were drawing from the same generator, so "
    "transforms that should match, such as those of an image and its mask, would differ. Give each "
    "sample a torch.Generator of its own, or pass concurrency=1."
)


class ThreadedBatch:
    """The loading of one batch, which several threads share.

    No sample is begun after one has failed.
    """

    def __init__(self, dataset: Any, indices: Sequence[Any], positions: Sequence[int]) -> None:
        self._dataset, self._indices, self._positions = dataset, indices, positions
        self._waiting = queue.SimpleQueue[int]()
        for number in range(len(indices)):
            self._waiting.put(number)
        # A thread has none of its creator's settings.
        self._variables = contextvars.copy_context()
        self._grad_enabled = torch.is_grad_enabled()
        self.results: list[Any] = [None] * len(indices)
        self.errors: dict[int, BaseException] = {}
        self.sources: dict[int, tuple[str, str, int]] = {}
        """What one of our datasets last marked for each sample."""
        self.finished = queue.SimpleQueue[None]()
        self.abandoned = False

    def take_part(self, cells: Any, cell: int) -> None:
        try:
            torch.set_grad_enabled(self._grad_enabled)
            self._variables.copy().run(self._load, cells, cell)
        finally:
            cells[cell], fetch.current.context = IDLE_THREAD, fetch.PLAIN
            self.finished.put(None)

    def _load(self, cells: Any, cell: int) -> None:
        number = 0
        fetch.current.context = fetch.Context(
            aligned_bytes, lambda *place: self.sources.update({number: place})
        )
        while not (self.errors or self.abandoned):
            try:
                number = self._waiting.get_nowait()
            except queue.Empty:
                return
            cells[cell] = self._positions[number]
            try:
                self.results[number] = self._dataset[self._indices[number]]
            except BaseException as error:
                self.errors[number] = error


_Calls = queue.SimpleQueue[ThreadedBatch | None]


def _serve(calls: _Calls, crumb: Breadcrumb, number: int) -> None:
    cell = crumb.register_thread(number)
    while (loading := calls.get()) is not None:
        loading.take_part(crumb.cells, cell)
        del loading  # An idle thread must not keep samples or the dataset.
    calls.put(None)  # For the next thread.


class _RunningThreads:
    """The threads that one process has started, which end when this is collected."""

    def __init__(self) -> None:
        self.calls = _Calls()
        self._count = 0
        weakref.finalize(self, self.calls.put, None).atexit = False

    def grow_to(self, count: int, crumb: Breadcrumb) -> None:
        while self._count < count:
            thread = threading.Thread(
                target=_serve,
                args=(self.calls, crumb, self._count),
                name=f"sample-{self._count}",
                daemon=True,  # So that a sample that hangs doesn't keep the process from ending.
            )
            thread.start()
            self._count += 1


class SampleThreads:
    """Up to `limit` threads, which start when they are needed."""

    def __init__(self, limit: int, crumb: Breadcrumb) -> None:
        self.limit, self._crumb = min(limit, MAX_THREADS), crumb
        self._running = PerProcess(_RunningThreads)

    def run(self, loading: ThreadedBatch) -> None:
        """Return when no thread is working on this batch any more."""
        cells = self._crumb.cells
        count = min(self.limit, len(loading.results))
        running = self._running.get()
        running.grow_to(count, self._crumb)
        try:
            for _ in range(count):
                running.calls.put(loading)
            while count:
                cells[HEARTBEAT] = time.monotonic_ns()
                try:
                    loading.finished.get(timeout=BEAT)
                    count -= 1
                except queue.Empty:
                    pass
        finally:
            loading.abandoned = True  # Ctrl-C may have come.


def why_no_concurrency(dataset: Any) -> str | None:
    """Return the reason that this dataset can't take `concurrency`, or None if it can."""
    if isinstance(dataset, IterableDataset):
        return (
            "concurrency needs a map-style dataset, since an iterable one gives its samples one "
            "after another. Read ahead inside its __iter__, or use more workers."
        )
    return None


def _why_no_effect(config: Config) -> str | None:
    if not config.batched:
        return "samples overlap only within a batch, and batch_size is None"
    if reader_for(config.dataset) is not None:
        if all(reader_for(leaf) is not None for leaf in leaves(config.dataset, stacks=False)):
            return (
                "torchdata_ext's datasets read a whole batch at once, and overlap their own remote "
                "requests"
            )
    elif reads_whole_batches(config.dataset):
        return (
            "the dataset's __getitems__ reads whole batches. To use __getitem__ instead, set "
            "`__getitems__ = None`"
        )
    return None


def _is_async(kind: type) -> bool:
    return inspect.iscoroutinefunction(getattr(kind, "__getitem__", None))


def _holds_coroutine(sample: Any) -> bool:
    if type(sample) is tuple or type(sample) is dict:
        return any(map(_holds_coroutine, sample.values() if type(sample) is dict else sample))
    return type(sample) is CoroutineType


async def _completed(sample: Any) -> Any:
    """Await a `StackDataset`'s members in turn, so that they count as one against the limit."""
    if type(sample) is dict:
        return {name: await _completed(member) for name, member in sample.items()}
    if type(sample) is tuple:
        return tuple([await _completed(member) for member in sample])
    return await sample if type(sample) is CoroutineType else sample


class ConcurrentFetch:
    """This loads several samples at once, and leaves the breadcrumb at one that failed."""

    def __init__(self, config: Config, crumb: Breadcrumb, notices: list[Notice]) -> None:
        self._limit, self._crumb, self._notices = config.concurrency or _TASKS, crumb, notices
        classes = set(map(type, leaves(config.dataset, stacks=True)))
        self.has_async_parts = any(map(_is_async, classes))
        """Whether coroutines may stand inside a sample, as they do in a `StackDataset`'s."""
        self.has_threads = (config.concurrency or 1) > 1 and not all(map(_is_async, classes))
        reason = _why_no_effect(config) if self.has_threads else None
        if reason is not None:
            self.has_threads = False
            if not self.has_async_parts:
                text = f"concurrency={config.concurrency} has no effect: {reason}."
                notices.append(Notice("idle concurrency", text))
        self._threads = SampleThreads(self._limit, crumb)
        self._files, self._watching = ThreadFileWatch(config.dataset), True

    def on_threads(
        self, dataset: Any, indices: Sequence[Any], positions: Sequence[int]
    ) -> list[Any]:
        """Return `dataset[index]` for each index."""
        self._crumb.cells[POSITION] = NO_SAMPLE
        loading = ThreadedBatch(dataset, indices, positions)
        at_once = min(len(indices), self._threads.limit)
        before = self._streams(at_once)
        seed = torch.initial_seed()
        self._files.before_batch()
        self._threads.run(loading)
        self._look_for_draws(before)
        if at_once > 1:
            reason = self._files.why_load_again()
            if reason is not None:
                self._notices.append(Notice("shared file", reason))
                self._threads.limit = 1
                return self.on_threads(dataset, indices, positions)
            if torch.initial_seed() != seed:
                raise UnsafeDataset(_RESEEDED)
        if loading.errors:
            first = min(loading.errors)
            self._crumb.cells[POSITION] = positions[first]
            self._crumb.mark(*loading.sources.get(first, ("", "", 0)))
            _raise_first(loading.errors)
        # A thread that is slow to let go of `loading` must not hold the samples' memory.
        samples, loading.results = loading.results, []
        return samples

    def awaited(self, samples: list[Any], positions: Sequence[int] | None) -> list[Any]:
        """Return the samples, with each coroutine replaced by its result."""
        # Most loaders never need asyncio.
        from torchdata_ext.loader.worker.awaiting import await_all

        if positions is None:
            positions = range(len(samples))
        elif len(positions) != len(samples):
            positions = [NO_SAMPLE] * len(samples)
        places = [place for place, sample in enumerate(samples) if _holds_coroutine(sample)]
        if not places:
            return samples
        waiting = []
        for place in places:
            sample = samples[place]
            waiting.append(sample if type(sample) is CoroutineType else _completed(sample))
        before = self._streams(len(places))
        self._crumb.mark("", "", 0)
        own_positions = [positions[place] for place in places]
        results, errors = await_all(waiting, own_positions, self._limit, self._crumb)
        self._look_for_draws(before)
        if errors:
            self._crumb.cells[POSITION] = positions[places[min(errors)]]
            _raise_first(errors)
        samples = list(samples)
        for place, result in zip(places, results, strict=True):
            samples[place] = result
        return samples

    def _streams(self, count: int) -> random_state.RandomState | None:
        if self._watching and min(count, self._limit) > 1:
            return random_state.capture()
        return None

    def _look_for_draws(self, before: random_state.RandomState | None) -> None:
        if before is not None and before != random_state.capture():
            self._watching = False
            self._notices.append(_SHARED_STREAMS)


def _raise_first(errors: dict[int, BaseException]) -> None:
    """Raise the error that loading one by one would have met.

    Samples begin in order, so that one has been tried.
    """
    try:
        raise errors[min(errors)]
    finally:
        errors.clear()  # Their tracebacks hold the frames that hold them.
