"""`concurrency=N`: loading a batch's samples at once, on threads or as tasks, with one sample's error and place."""

import inspect
from collections.abc import Sequence
from types import CoroutineType
from typing import Any

import torch
from torch.utils.data import IterableDataset

from torchdata_ext.compose.batches import NO_SAMPLE, reader_for
from torchdata_ext.core.errors import UnsafeDataset
from torchdata_ext.diagnostics.breadcrumb import POSITION, Breadcrumb
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.transport.messages import Notice
from torchdata_ext.loader.worker.lanes import SampleThreads, ThreadedBatch
from torchdata_ext.loader.worker.open_files import ThreadFileWatch
from torchdata_ext.loader.worker.wrappers import leaves, reads_whole_batches

_TASKS = 64  # Async samples at once, unless the user says otherwise.

_SHARED_STREAMS = Notice(
    "shared random streams",
    "Samples that load at once drew from the global random streams of Python, NumPy or torch. Which sample gets which "
    "numbers depends on timing, so a seed no longer repeats the augmentations. Draw in collate_fn instead, give each "
    "sample a generator of its own, or pass concurrency=1.",
)
_RESEEDED = (
    "A sample called torch.manual_seed() while others were drawing from the same generator, so transforms that should "
    "match, such as those of an image and its mask, would differ. Give each sample a torch.Generator of its own, or "
    "pass concurrency=1."
)


def why_no_concurrency(dataset: Any) -> str | None:
    """Return the reason that this dataset can't take `concurrency`, or None if it can."""
    if isinstance(dataset, IterableDataset):
        return (
            "concurrency needs a map-style dataset, since an iterable one gives its samples one after another. "
            "Read ahead inside its __iter__, or use more workers."
        )
    return None


def _why_no_effect(config: Config) -> str | None:
    if not config.batched:
        return "samples overlap only within a batch, and batch_size is None"
    if reader_for(config.dataset) is not None:
        if all(reader_for(leaf) is not None for leaf in leaves(config.dataset, stacks=False)):
            return "torchdata_ext's datasets read a whole batch at once, and overlap their own remote requests"
    elif reads_whole_batches(config.dataset):
        return "the dataset's __getitems__ reads whole batches. To use __getitem__ instead, set `__getitems__ = None`"
    return None


def _is_async(kind: type) -> bool:
    return inspect.iscoroutinefunction(getattr(kind, "__getitem__", None))


def _holds_coroutine(sample: Any) -> bool:
    if type(sample) is tuple or type(sample) is dict:
        return any(map(_holds_coroutine, sample.values() if type(sample) is dict else sample))
    return type(sample) is CoroutineType


async def _completed(sample: Any) -> Any:
    """Await the members of a `StackDataset`'s sample in turn, so that it counts as one against the limit."""
    if type(sample) is dict:
        return {name: await _completed(member) for name, member in sample.items()}
    if type(sample) is tuple:
        return tuple([await _completed(member) for member in sample])
    return await sample if type(sample) is CoroutineType else sample


class ConcurrentFetch:
    """This loads the samples of one copy of a dataset at once, and leaves the breadcrumb at the one that failed."""

    def __init__(self, config: Config, crumb: Breadcrumb, notices: list[Notice]) -> None:
        self._limit, self._crumb, self._notices = config.concurrency or _TASKS, crumb, notices
        kinds = {_is_async(kind) for kind in set(map(type, leaves(config.dataset, stacks=True)))}
        self.has_async_parts = True in kinds
        """Whether coroutines may stand inside a sample, as they do in a `StackDataset`'s."""
        self.has_threads = (config.concurrency or 1) > 1 and False in kinds and not config.iterable
        if self.has_threads and (reason := _why_no_effect(config)):
            self.has_threads = False
            if not self.has_async_parts:
                notices.append(Notice("idle concurrency", f"concurrency={config.concurrency} has no effect: {reason}."))
        self._threads = SampleThreads(self._limit, crumb)
        self._files, self._watching = ThreadFileWatch(config.dataset), True

    def on_threads(self, dataset: Any, indices: Sequence[Any], positions: Sequence[int]) -> list[Any]:
        """Return `dataset[index]` for each index."""
        self._crumb.cells[POSITION] = NO_SAMPLE
        loading, before = ThreadedBatch(dataset, indices, positions), self._streams(len(indices))
        seed = torch.initial_seed()
        self._files.before_batch()
        self._threads.run(loading)
        self._look_for_draws(before)
        if len(indices) > 1:
            self._files.check()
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
        from torchdata_ext.loader.worker.awaiting import await_all  # Most loaders never need asyncio.

        if positions is None or len(positions) != len(samples):
            positions = range(len(samples)) if positions is None else [NO_SAMPLE] * len(samples)
        places = [place for place, sample in enumerate(samples) if _holds_coroutine(sample)]
        if not places:
            return samples
        waiting = [samples[k] if type(samples[k]) is CoroutineType else _completed(samples[k]) for k in places]
        before = self._streams(len(places))
        self._crumb.mark("", "", 0)
        results, errors = await_all(waiting, [positions[place] for place in places], self._limit, self._crumb)
        self._look_for_draws(before)
        if errors:
            self._crumb.cells[POSITION] = positions[places[min(errors)]]
            _raise_first(errors)
        samples = list(samples)
        for place, result in zip(places, results, strict=True):
            samples[place] = result
        return samples

    def _streams(self, count: int) -> random_state.RandomState | None:
        return random_state.capture() if self._watching and min(count, self._limit) > 1 else None

    def _look_for_draws(self, before: random_state.RandomState | None) -> None:
        if before is not None and before != random_state.capture():
            self._watching = False
            self._notices.append(_SHARED_STREAMS)


def _raise_first(errors: dict[int, BaseException]) -> None:
    """Raise the error that loading one by one would have met. Samples begin in order, so that one has been tried."""
    try:
        raise errors[min(errors)]
    finally:
        errors.clear()  # Their tracebacks hold the frames that hold them.
