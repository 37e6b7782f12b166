"""The public DataLoader: torch's arguments, our options, and what outlives an epoch."""

import contextlib
import copy
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils import data

from torchdata_ext.batching import plans
from torchdata_ext.compat import torch_private
from torchdata_ext.compat.sampler_epochs import EpochNote
from torchdata_ext.compose.batches import prepare_for_workers
from torchdata_ext.core.warning import warn
from torchdata_ext.diagnostics.hazards import repeated_numbers_advice
from torchdata_ext.diagnostics.report import FailureReport
from torchdata_ext.loader.config import (
    OPTION_DEFAULTS,
    USUAL_DEPTH,
    AutoWorkers,
    Config,
    why_not_auto,
    worker_count,
)
from torchdata_ext.loader.history import (
    ATTRIBUTE,
    CountedIterator,
    EpochCount,
    History,
    config_of,
    history_of,
)
from torchdata_ext.loader.iterator import LoaderIterator
from torchdata_ext.loader.order.samplers import sampler_chain
from torchdata_ext.loader.resume.stored import LoaderState
from torchdata_ext.loader.stats import LoaderStats, Meter
from torchdata_ext.loader.user_state import inexact_resume, tell_epoch
from torchdata_ext.loader.worker.concurrency import why_no_concurrency

T_co = TypeVar("T_co", covariant=True)

_NEED_OUR_ENGINE = ("on_error", "seeding", "device", "worker_memory_limit", "concurrency")


class DataLoader(data.DataLoader[T_co]):
    """torch's `DataLoader` on our own workers, with the same arguments and the same batches.

    The arguments that aren't listed below are torch's. Assigning to an option, as in
    `loader.on_error = "skip"`, applies to the next `iter()`.

    A batch is yours for as long as you keep it. Its memory is reused only after its last view has
    gone, and kept batches use neither descriptors nor `/dev/shm`. An array that is kept from among
    many large ones may hold its neighbours, for up to a dozen batches of each worker.

    `vars(loader)` has torch's attributes, and those of our options that differ from their defaults,
    so frameworks can rebuild a loader from it. A subclass may have its own `stats`, `failures`,
    `device` or `seed`. Its `device` moves batches only if it was also passed to our constructor.

    Args:
        num_workers: As in torch, or `"auto"` for a pool that grows and shrinks as the loop needs.
            That implies `seeding="batch"`, and needs a map-style dataset without `state_dict()`
            whose samples don't depend on the worker's id. It always keeps one worker.

            Workers that compute never outnumber this rank's share of the cores. Those that wait
            may, up to 32, or 16 beside other ranks. New ones take at most half of the free memory,
            and the pool shrinks when under 5% or 1 GiB is left, whichever is less. Only Linux tells
            the memory and the use of the cores. Under `"auto"`, `loader.num_workers` reads as this
            rank's cores, up to 8, and our loader stays automatic when it is built from that value.
            `get_worker_info().num_workers` is the most that the pool may have.
        prefetch_factor: As in torch. For batches that take under 2 ms and 128 KiB, 8 is faster than
            the default of 2. Under `seeding="batch"` the loader goes to 8 by itself, unless the
            dataset has state or the sampler is your own.
        seeding: `"worker"` for torch's random streams. `"batch"` derives them, and the order, from
            `seed`, epoch, rank and batch number, and leaves the training loop's own streams alone.
            A map-style dataset then gives the same results for any `num_workers`, and resumes on
            another count. Unless it has `state_dict()`, any free worker takes the next batch.

            A dataset's own NumPy, Python or torch generator repeats its numbers in every worker and
            epoch under `"worker"`, as in torch, with one warning. `"batch"` reseeds those of a
            map-style dataset and of the collate function for each batch, so draw what must hold for
            a whole epoch in `__init__` or `set_epoch`. Generators that you seeded alike go on
            drawing alike. They are looked for among a dataset's nearest 2,000 objects and the
            globals that its code names, and in every part of a sum if the first eight of any class
            have one.
        seed: For `seeding="batch"`. By default a sharded sampler's own, which every rank has, or
            else one drawn from torch's generator. One of our samplers that has no seed takes this
            one.
        device: Where batches arrive. `"auto"` is the current accelerator, or else the CPU.
            `DevicePrefetcher` has further options.
        on_error: `"raise"`, `"retry"` or `"skip"`. Each fault that is survived gets a warning, and
            a report in `failures`.

            `"retry"` replaces a dead or timed-out worker, and restores its random streams and its
            dataset's `state_dict()`, so the epoch is that of a run with no fault. Three deaths at
            one place raise, as does an exception that comes twice.

            `"skip"` leaves such a sample out instead, but never for a cause that points at the
            environment, or for samples that merely don't collate. A wholly bad batch is left out.
            Under several ranks, which must stay in step, the good samples of a neighbouring batch
            take its place. An iterable dataset recovers only if it or its iterator has
            `state_dict()`, and is never skipped in.
        max_restarts: Worker deaths and timeouts that an epoch may survive.
        max_skipped: Samples that an epoch may skip. By default 10, or 1% of those seen if that is
            more. An epoch in which every sample fails raises in any case.
        stall_warning: Seconds without a batch before a warning shows where each worker is, and on
            which sample. With `py-spy` installed and allowed to attach, it has native frames.
        worker_memory_limit: Bytes by which a worker may grow before it is replaced, between batches
            and losing nothing. It needs Linux.
        concurrency: Samples of a batch that each worker loads at once, for a map-style dataset that
            waits on a network or a slow disk. They run on up to 512 threads, or as tasks if
            `__getitem__` is `async`. By default 1, or 64 for tasks. It does nothing, with a
            warning, for `batch_size=None` or a dataset with `__getitems__`, as ours have.

            Threads share the dataset. A batch that moves a shared file's position is a
            `RuntimeError`. If the dataset holds a lock, as a `ZipFile` does, the loader warns and
            goes on one sample at a time. Samples also share the global random streams, so their
            draws depend on timing, and `torch.manual_seed` inside one is an error.

            Tasks run on an event loop that lasts as long as the process, so a session that is
            opened inside `__getitem__` serves every later batch. They can't use a session or a lock
            of another loop, such as a notebook's.

            A failure names the first sample that raised, the one that crashed, or the one that has
            waited longest. After SIGKILL, or a crash among over 99 threads, only `diagnose` and
            `"skip"` can tell which it was.
    """

    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        on_error: Literal["raise", "retry", "skip"] = "raise",
        seeding: Literal["worker", "batch"] = "worker",
        seed: int | None = None,
        device: torch.device | str | int | None = None,
        stall_warning: float | None = 60.0,
        max_restarts: int = 100,
        max_skipped: int | None = None,
        worker_memory_limit: int | None = None,
        concurrency: int | None = None,
    ) -> None:
        # A framework that rebuilds an automatic loader passes on the depth that torch filled in.
        is_rebuilt = isinstance(num_workers, AutoWorkers) and prefetch_factor == USUAL_DEPTH
        default_depth = prefetch_factor is None or is_rebuilt
        workers = worker_count(num_workers)
        if isinstance(workers, AutoWorkers) and seeding == "worker":
            seeding = "batch"
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if isinstance(batch_sampler, plans.PlannedSampler) and batch_sampler._core.is_sharded:
            # torch's is unused, and Lightning looks here.
            vars(self)["sampler"] = batch_sampler.sampler
        is_torchs = type(self.sampler) in (data.RandomSampler, data.SequentialSampler)
        if seeding == "batch" and is_torchs and sampler is None:
            vars(self.sampler)["set_epoch"] = EpochNote()
        options = {
            "on_error": on_error,
            "seeding": seeding,
            "seed": None if seed is None else operator.index(seed),
            "device": device,
            "stall_warning": stall_warning,
            "max_restarts": max_restarts,
            "max_skipped": max_skipped,
            "worker_memory_limit": worker_memory_limit,
            "concurrency": concurrency,
        }
        given = {name: value for name, value in options.items() if value != OPTION_DEFAULTS[name]}
        # Lightning and Ignite rebuild a loader from its public attributes. Defaults come from
        # __getattr__, so that a loader without our options has torch's attributes and no others.
        vars(self).update(given)
        _begin_history(self, given, default_depth)
        _check_config(self, config_of(self))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "num_workers":
            value = worker_count(value)
            if isinstance(value, AutoWorkers) and ATTRIBUTE in vars(self):
                vars(self)["seeding"] = "batch"
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        """Give the default of an option that wasn't set.

        Anything of a subclass's or a mixin's comes first.
        """
        if name not in OPTION_DEFAULTS:
            return getattr(super(), "__getattr__", super().__getattribute__)(name)
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)  # type: ignore[misc]
        return OPTION_DEFAULTS[name]

    def __iter__(self) -> Any:
        history, running = history_of(self), getattr(self, "_iterator", None)
        if isinstance(running, LoaderIterator) and not running.can_go_on(self):
            running._shutdown_workers()
            self._iterator = None
        batches = super().__iter__()
        if not history.iterators:
            reason = why_left_to_torch(self) or torch_private.why_bypassed(self, DataLoader)
            history.meter = Meter(self.num_workers, "torch", reason)
            is_expected = why_left_to_torch(self) or type(self) is not DataLoader
            if torch_private.missing or not is_expected:
                warn(reason)
            history.torch_epoch = EpochCount()
            return CountedIterator(batches, history.torch_epoch)
        return batches

    def _get_iterator(self) -> Any:
        history = history_of(self)
        config = config_of(self)
        _check_config(self, config)  # Attributes may have been reassigned.
        if why_left_to_torch(self):
            return super()._get_iterator()
        self.check_worker_number_rationality()
        if self.num_workers and not history.has_advised:
            history.has_advised = True
            _advise_on_generators(config)
        if self.num_workers:
            prepare_for_workers(self.dataset)
        iterator = LoaderIterator(self, config)
        history.iterators.add(iterator)
        return iterator

    @property
    def stats(self) -> LoaderStats:
        """Rates and waiting in the current or last epoch. Print it for a verdict."""
        if "stats" in vars(self):
            return vars(self)["stats"]
        return getattr(super(), "stats", history_of(self).meter.read())

    @stats.setter
    def stats(self, value: Any) -> None:
        # Code written for torch's class may have its own use for the name.
        vars(self)["stats"] = value

    @property
    def failures(self) -> list[FailureReport]:
        """A report for everything retried or skipped."""
        return vars(self).get("failures", history_of(self).failures)

    @failures.setter
    def failures(self, value: Any) -> None:
        if type(self) is DataLoader and isinstance(value, list):
            history_of(self).failures = value
        else:
            vars(self)["failures"] = value

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of later iterations, here, in the samplers and in the dataset.

        It stays until set again. Without it, each `iter()` is the next epoch. It reaches inside
        torch's wrappers, and into persistent workers without restarting them.

        You may also call the dataset's own `set_epoch`. Persistent workers are then replaced by
        ones with a new copy of it, which loses their caches. The loader notices that by the
        dataset's attributes, and a sample of each long list or array.
        """
        history_of(self).epochs.fix(epoch)
        tell_epoch(self.dataset, epoch)
        links = sampler_chain(self.batch_sampler) + sampler_chain(self.sampler)
        for link in {id(link): link for link in links}.values():
            if hasattr(link, "set_epoch"):
                link.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return where the latest iterator stands, counting the batches that it has delivered.

        The state holds the global random state of this process and of each worker, the `generator`,
        the counts of `on_error="skip"`, and the state of any sampler, dataset or iterator that has
        `state_dict()` and `load_state_dict()`. It also holds a map-style dataset's private
        generators, except in a sum of over 32 parts. Anything else inside a worker, such as a
        counter or a cache, is lost.

        A `state_dict()` of yours that takes under 0.2 ms is called after every batch. A costlier
        one is called so rarely that it takes about 2% of the time, and resuming makes the batches
        since then again.
        """
        history, config = history_of(self), config_of(self)
        checkpointer, current = history.checkpointer, history.checkpointer.current
        if current is not None and current.noted is not None and not current.finished:
            state = checkpointer.complete(config, current.noted)
        else:
            state = checkpointer.save(config)
        if history.torch_epoch is not None:
            state = replace(state, is_unplaced=history.torch_epoch.is_midway(self))
        return checkpointer.encode(config, state)

    def load_state_dict(self, state_dict: dict[str, Any], *, exact: bool = True) -> None:
        """Make the next `iter()` carry on from a state. That also sets the global random streams.

        If samples could be lost or repeated, this call or the epoch's first batches raise a
        `ValueError` that says why. So does a state for another length, batch size, sampler or
        worker count. Persistent workers are stopped, and `worker_init_fn` runs again. If
        `set_epoch` names another epoch than the state's, that epoch starts from its top.

        Your own states are loaded in torchdata's order: the dataset's, then `iter(dataset)`, then
        the iterator's. A stream's state may lack something, as a Hugging Face stream's lacks its
        shuffle buffer. So each worker makes its last delivered batch again and compares hashes. If
        they differ, or the stream has no state, it reads the epoch again from its start.

        With no workers and `seeding="worker"`, the dataset shares its random streams with your
        training step. Augmentations then resume exactly only if you save after the step.

        Args:
            state_dict: What `state_dict()` gave, or an empty dict to start afresh.
            exact: If false, go on from as near as the state allows. A stream with state is then
                read again for at most 100,000 samples.
        """
        history, config = history_of(self), config_of(self)
        state = None
        if state_dict != {}:
            state = LoaderState.decode(state_dict, history.checkpointer.process_number(config))
        reason = why_left_to_torch(self)
        if exact and state is not None and (state.is_unplaced or (reason and state.feed_position)):
            reason = reason or "The epoch ran on another iterator than ours."
            raise inexact_resume(
                f"{reason} That can only begin an epoch again, and the state is from its middle.",
            )
        history.checkpointer.load(config, None if reason else state, exact=exact)
        history.torch_epoch = None
        running = getattr(self, "_iterator", None)
        if isinstance(running, LoaderIterator):
            running.invalidate(
                "load_state_dict() stopped this iterator, whose workers had another state.",
            )

    def close(self) -> None:
        """Stop all workers. The loader can be iterated again."""
        for iterator in list(history_of(self).iterators):
            iterator._shutdown_workers()
        self._iterator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Return what a copy gets: the options, and none of the workers or the history."""
        return {**vars(self), "_iterator": None, ATTRIBUTE: copy.copy(history_of(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _iterator=None)
        _begin_history(self, state[ATTRIBUTE].given, state[ATTRIBUTE].default_depth)


def _begin_history(loader: DataLoader[Any], given: dict[str, Any], default_depth: bool) -> None:
    vars(loader)[ATTRIBUTE] = History(
        given=given,
        subclass=type(loader) is not DataLoader,
        meter=Meter(int(loader.num_workers)),
        default_depth=default_depth,
    )


def why_left_to_torch(loader: DataLoader[Any]) -> str | None:
    """Return the reason that this loader runs on torch's iterator, or None if it runs on ours."""
    if torch_private.missing:
        problem = f"torchdata_ext doesn't know torch {torch.__version__} ({torch_private.missing})"
        return f"{problem}, so until you upgrade it, loaders run on torch's own iterator."
    is_datapipe = isinstance(loader.dataset, data.IterDataPipe | data.MapDataPipe)
    return "DataPipes run on torch's own iterator." if is_datapipe else None


def _check_config(loader: DataLoader[Any], config: Config) -> None:
    """Refuse options that are good by themselves, and don't suit this dataset or sampler."""
    if config.auto and (reason := why_not_auto(config.dataset)):
        raise ValueError(
            'num_workers="auto" would change this dataset\'s batches as the pool grows and '
            f"shrinks, since {reason}. Give a fixed number of workers.",
        )
    if config.auto and config.seeding != "batch":
        raise ValueError(
            'num_workers="auto" needs seeding="batch", under which batches don\'t depend on '
            "the workers.",
        )
    if (config.concurrency or 1) > 1 and (reason := why_no_concurrency(config.dataset)):
        raise ValueError(reason)
    sampler = sampler_chain(config.index_sampler)[-1]
    if isinstance(sampler, plans.PlannedSampler):
        sampler._core.check_covers(config.dataset)
    reason = why_left_to_torch(loader)
    if reason and any(getattr(config, name) != OPTION_DEFAULTS[name] for name in _NEED_OUR_ENGINE):
        raise ValueError(
            f"{reason} That has no on_error, seeding, device, worker_memory_limit or concurrency.",
        )


def _advise_on_generators(config: Config) -> None:
    """Warn of private generators that repeat their numbers, where we keep to torch's."""
    are_reseeded = config.seeding == "batch" and not config.iterable
    has_one_copy = config.num_workers == 1 and config.persistent_workers
    if are_reseeded or has_one_copy:
        return
    roots = {"dataset": config.dataset, "collate_fn": config.collate_fn}
    advice = repeated_numbers_advice(roots, config.worker_init_fn)
    if advice:
        warn(advice, RuntimeWarning)
