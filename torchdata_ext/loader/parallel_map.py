"""A lazy map on the loader's workers."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Literal, Self, TypeVar

import torch.multiprocessing

from torchdata_ext.diagnostics.report import FailureReport
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import OPTION_DEFAULTS, Config, check_count, check_options
from torchdata_ext.loader.engine import Engine, WorkerPositions
from torchdata_ext.loader.iterator import decoded
from torchdata_ext.loader.order.feed import Feed
from torchdata_ext.loader.transport.messages import BATCH, ERROR, EpochStart
from torchdata_ext.system.exiting import close_at_exit

T = TypeVar("T")
R = TypeVar("R")


class _Apply:
    """A dataset whose indices are the items."""

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.fn = fn

    def __getitem__(self, item: Any) -> Any:
        return self.fn(item)


def _unchanged(result: R) -> R:
    return result


class MapIterator(Iterator[R]):
    """An iterator over the results of `parallel_map`. Closing or dropping it stops the workers.

    Attributes:
        failures: A `FailureReport` for everything retried or skipped.
    """

    def __init__(self, results: Generator[R, None, None], failures: list[FailureReport]) -> None:
        self._results = results
        self.failures = failures

    def __next__(self) -> R:
        return next(self._results)

    def close(self) -> None:
        """Stop the workers."""
        self._results.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def parallel_map(
    fn: Callable[[T], R],
    iterable: Iterable[T],
    *,
    num_workers: int,
    ordered: bool = True,
    prefetch_factor: int = 2,
    timeout: float = 0,
    on_error: Literal["raise", "retry", "skip"] = "raise",
    seed: int | None = None,
    multiprocessing_context: Any = None,
    stall_warning: float | None = 60.0,
    max_restarts: int = 100,
    max_skipped: int | None = None,
) -> MapIterator[R]:
    """Return `map(fn, iterable)`, computed in worker processes that start with the first `next()`.

    Args:
        fn: The function to apply.
        iterable: The items. At most `4 * prefetch_factor * num_workers` are read ahead, so they may
            be endless.
        num_workers: The number of processes, or 0 to work in this one.
        ordered: False gives each result as soon as it is ready.
        prefetch_factor: How many items each worker is usually given ahead.
        timeout: Seconds without a result after which a worker counts as hung, or 0 for never.
        on_error: `"raise"` ends the map at an error. `"retry"` does the item again, and `"skip"`
            also leaves out one that keeps failing, which is then the `index` of a report in the
            result's `failures`.
        seed: Each item gets a random state of its own, from this and its position.
        multiprocessing_context: The start method, by name or as a context.
        stall_warning: Seconds without a result before a warning shows where the workers are.
        max_restarts: How many worker deaths and timeouts the map may survive.
        max_skipped: How many items it may skip. By default 10, or 1% of those seen if that is more.
    """
    check_count("num_workers", num_workers)
    check_count("prefetch_factor", prefetch_factor, least=1)
    options: dict[str, Any] = {
        "on_error": on_error,
        "stall_warning": stall_warning,
        "max_restarts": max_restarts,
        "max_skipped": max_skipped,
        "seeding": "batch",
    }
    check_options(OPTION_DEFAULTS | options)
    if timeout < 0 or (timeout and not num_workers):
        raise ValueError("timeout must not be negative, and needs num_workers > 0.")
    if isinstance(multiprocessing_context, str):
        multiprocessing_context = torch.multiprocessing.get_context(multiprocessing_context)
    if seed is None:
        seed = int.from_bytes(os.urandom(7))
    key = seed, 0, 0
    config = Config(
        dataset=_Apply(fn),
        collate_fn=_unchanged,
        num_workers=num_workers,
        prefetch_factor=prefetch_factor,
        in_order=ordered,
        timeout=timeout,
        base_seed=random_state.derive_seed(*key),
        multiprocessing_context=multiprocessing_context,
        **options,
    )
    failures: list[FailureReport] = []
    feed = Feed.of_items(iterable)

    def results() -> Generator[R, None, None]:
        engine = Engine(config, failures)
        close_at_exit(engine)
        try:
            position = WorkerPositions([None] * max(num_workers, 1))
            engine.begin(config, feed, EpochStart(epoch=0, key=key), position)
            while task := engine.next_task():
                assert task.result is not None
                if task.result.status is ERROR:
                    raise task.result.value
                if task.result.status is BATCH:
                    yield decoded(task)
            engine.close()
        finally:
            engine.close(0)

    return MapIterator(results(), failures)
