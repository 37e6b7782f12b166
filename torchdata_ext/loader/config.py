"""A loader's configuration: torch's arguments and our options, their defaults and their checks.

A new option is a field of `Config`, a name in `OPTION_DEFAULTS`, a line in `check_options`, and an
argument of `DataLoader`. The scheduler and the workers then read it from their `Config`.
"""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import torch
from torch.utils import data

from torchdata_ext.batching import plans
from torchdata_ext.compat import torch_private
from torchdata_ext.device.backend import check_device_name
from torchdata_ext.loader.user_state import is_stateful
from torchdata_ext.system.machine import core_share

USUAL_DEPTH = 2
"""The batches that each worker is given ahead, as in torch."""

CHEAP_DEPTH = 8
"""The same for cheap batches.

With fewer, a worker sleeps between them, and waking it costs as much.
"""


def is_cheap(seconds: float, nbytes: float) -> bool:
    """Tell whether batches that take this long, and are this large, are worth a deeper queue."""
    return seconds < 2e-3 and nbytes < 1 << 17


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Config:
    """A loader's attributes at one moment. Most can be reassigned, so each `iter()` reads anew.

    The workers get it too. `DataLoader` describes the fields that have its arguments' names.
    """

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None = None
    iterable: bool = False
    batched: bool = False
    batch_size: int | None = None
    drop_last: bool = False

    num_workers: int = 0
    auto: bool = False
    """Whether the pool is resized as it runs. `num_workers` is then the most that it may have."""
    prefetch_factor: int | None = None
    default_depth: bool = False
    """Whether the user left `prefetch_factor` to us."""
    persistent_workers: bool = False
    in_order: bool = True
    timeout: float = 0
    base_seed: int = 0
    """The number from which workers seed themselves, which is drawn for each pool."""

    on_error: str = "raise"
    seeding: str = "worker"
    seed: int | None = None
    device: Any = None
    stall_warning: float | None = 60.0
    max_restarts: int = 100
    max_skipped: int | None = None
    worker_memory_limit: int | None = None
    concurrency: int | None = None
    observer: Callable[["Config", Callable[[], Any]], Any] | None = None
    """If there is one, a worker process has it make the call that loads each batch."""

    # These stay in the training process.
    index_sampler: Any = None
    """What gives each batch's indices. For an iterable dataset, that is only the batch's size."""
    generator: torch.Generator | None = None
    multiprocessing_context: Any = None

    @classmethod
    def of(
        cls,
        loader: data.DataLoader[Any],
        options: dict[str, Any],
        *,
        default_depth: bool,
    ) -> "Config":
        """Read torch's attributes from a loader, and add our `options` to them."""
        iterable = isinstance(loader.dataset, data.IterableDataset)
        index_sampler: Any = itertools.repeat(loader.batch_size or 1)
        if not iterable:
            index_sampler = torch_private.index_sampler(loader)
        return cls(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            iterable=iterable,
            batched=loader.batch_sampler is not None,
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            num_workers=int(loader.num_workers),
            auto=isinstance(loader.num_workers, AutoWorkers),
            prefetch_factor=loader.prefetch_factor,
            default_depth=default_depth,
            persistent_workers=loader.persistent_workers,
            in_order=loader.in_order,
            timeout=loader.timeout,
            index_sampler=index_sampler,
            generator=loader.generator,
            multiprocessing_context=loader.multiprocessing_context,
            **options,
        )

    def for_workers(self) -> "Config":
        """Return a copy without what workers don't need, and what might not pickle."""
        return replace(self, index_sampler=None, generator=None, multiprocessing_context=None)

    @property
    def depth(self) -> int:
        """The batches that each worker begins by having ahead. At 0, they load only on demand."""
        if not self.num_workers:
            return 0
        return self.prefetch_factor or 0

    @property
    def fixed_depth(self) -> int | None:
        """The `prefetch_factor` that the user chose, or None if we may choose."""
        if self.default_depth and self.prefetch_factor == USUAL_DEPTH:
            return None
        return self.prefetch_factor

    @property
    def keeps_to_workers(self) -> bool:
        """Whether the sampler has planned its batches for workers that take turns."""
        sampler = self.index_sampler
        is_ours = self.batched and isinstance(sampler, plans.PlannedSampler)
        return is_ours and sampler._core.keeps_to_workers

    @property
    def any_worker(self) -> bool:
        """Whether a batch may go to any free worker, since it is the same whoever loads it."""
        if self.seeding != "batch":
            return False
        return not (self.iterable or is_stateful(self.dataset) or self.keeps_to_workers)


OPTION_DEFAULTS: dict[str, Any] = {
    "on_error": Config.on_error,
    "seeding": Config.seeding,
    "seed": Config.seed,
    "device": Config.device,
    "stall_warning": Config.stall_warning,
    "max_restarts": Config.max_restarts,
    "max_skipped": Config.max_skipped,
    "worker_memory_limit": Config.worker_memory_limit,
    "concurrency": Config.concurrency,
}
"""The options that we add to torch's."""


class AutoWorkers(int):
    """What `num_workers` reads after it was given as "auto".

    Frameworks compare it with numbers, and pass it to the loaders that they build. Ours then stay
    automatic, and torch's get a fair fixed count for this machine.
    """

    def __new__(cls) -> "AutoWorkers":
        return super().__new__(cls, max(1, min(int(core_share()), 8)))

    def __reduce__(self) -> tuple[Any, ...]:
        return AutoWorkers, ()


def worker_count(value: Any) -> Any:
    """Return the value to keep for a `num_workers` that the user gave."""
    if not isinstance(value, str):
        return value
    if value != "auto":
        raise ValueError(f'num_workers must be an integer or "auto", not {value!r}.')
    return AutoWorkers()


def why_not_auto(dataset: Any) -> str | None:
    """Return the reason that this dataset's batches depend on the number of workers, if they do."""
    if isinstance(dataset, data.IterableDataset):
        return "each worker iterates its own copy of an iterable dataset"
    if is_stateful(dataset):
        return "each worker's copy of a dataset with state_dict() has its own state"
    return None


def options_in_force(
    attributes: dict[str, Any],
    given: dict[str, Any],
    *,
    subclass: bool,
) -> dict[str, Any]:
    """Return our options, from those `given` to the constructor and the loader's `attributes` now.

    Assigning to an option changes it. But code written for torch's class may use the same names for
    its own purposes, so a name that wasn't given counts only where it can't be that.
    """
    options = OPTION_DEFAULTS | given
    for name in OPTION_DEFAULTS:
        if name not in attributes:
            continue
        assigned = options | {name: attributes[name]}
        if name in given or (not subclass and name not in ("seed", "concurrency")):
            options = assigned
        elif name not in ("device", "concurrency"):
            with contextlib.suppress(ValueError):
                check_options(assigned)
                options = assigned
    return options


def check_options(options: dict[str, Any]) -> None:
    """Raise a `ValueError` unless these are good values for all our options."""
    _check_choice("on_error", options["on_error"], ("raise", "retry", "skip"))
    check_count("max_restarts", options["max_restarts"])
    check_count("max_skipped", options["max_skipped"], optional=True)
    stall = options["stall_warning"]
    if stall is not None and not (isinstance(stall, Real) and float(stall) > 0):
        raise ValueError(
            f"stall_warning must be a positive number of seconds or None, not {stall!r}.",
        )
    _check_choice("seeding", options["seeding"], ("worker", "batch"))
    check_count("worker_memory_limit", options["worker_memory_limit"], optional=True, least=1)
    check_count("concurrency", options["concurrency"], optional=True, least=1)
    check_device_name(options["device"])
    seed = options["seed"]
    if seed is not None and options["seeding"] != "batch":
        raise ValueError(
            'seed needs seeding="batch". For torch\'s streams, use torch.manual_seed or generator.',
        )
    if seed is not None and not isinstance(seed, Integral):
        raise ValueError(f"seed must be an integer, not {seed!r}.")


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_count(name: str, value: Any, *, optional: bool = False, least: int = 0) -> None:
    if value is None and optional:
        return
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
