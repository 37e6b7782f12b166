"""The public DataLoader: torch's arguments, our options, and what outlives an epoch."""

import multiprocessing
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils import data

from torchdata_ext.core import torch_private
from torchdata_ext.core.batches import prepare_for_workers
from torchdata_ext.core.plans import PlannedSampler
from torchdata_ext.core.warning import warn
from torchdata_ext.device.backend import check_device_name
from torchdata_ext.diagnostics.hazards import find_hazards
from torchdata_ext.diagnostics.report import FailureReport
from torchdata_ext.loader.history import History
from torchdata_ext.loader.iterator import LoaderIterator
from torchdata_ext.loader.options import check_choice, check_count, check_recovery
from torchdata_ext.loader.samplers import EpochNote, chain_of, gives_every_rank_all, sampler_chain
from torchdata_ext.loader.state import State
from torchdata_ext.loader.stats import LoaderStats, Meter

T_co = TypeVar("T_co", covariant=True)


class DataLoader(data.DataLoader[T_co]):
    """torch's `DataLoader` on our own workers. It takes the same arguments and gives the same batches.

    Args:
        on_error: `"raise"`; `"retry"`, which replaces a dead or timed-out worker and redoes its work;
            or `"skip"`, which also leaves out a sample that keeps failing.
        seeding: `"worker"` for torch's random streams. `"batch"` derives them from `seed`, epoch,
            rank and batch number, so that results don't depend on `num_workers`.
        seed: For `seeding="batch"`. By default a sharded sampler's own, which every rank has, or else one
            drawn from torch's generator.
        device: Where batches arrive. `"auto"` is the current accelerator, or else the CPU.
        stall_warning: Seconds without a batch before a warning shows where the workers are.
        max_restarts: Worker deaths and timeouts that an epoch may survive.
        max_skipped: Samples that an epoch may skip. By default 10, or 1% of those seen if that is more.
        worker_memory_limit: Bytes by which a worker may grow before it is replaced, between batches.
    """

    __module__ = "torchdata_ext"

    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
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
    ) -> None:
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory),
            *(drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if isinstance(batch_sampler, PlannedSampler) and batch_sampler._is_sharded:
            vars(self)["sampler"] = batch_sampler.sampler  # torch's is unused, and Lightning looks here.
        if (
            seeding == "batch"
            and type(self.sampler) in (data.RandomSampler, data.SequentialSampler)
            and sampler is None
        ):
            vars(self.sampler)["set_epoch"] = EpochNote()
        # Plain attributes under their parameters' names: Lightning rebuilds a loader from them.
        self.on_error = on_error
        self.seeding = seeding
        self.seed = seed if seed is None else operator.index(seed)
        self.device = device
        self.stall_warning = stall_warning
        self.max_restarts = max_restarts
        self.max_skipped = max_skipped
        self.worker_memory_limit = worker_memory_limit
        self._check_options()
        self._warned = self._warned_of_ranks = False
        self._forget()

    def _forget(self) -> None:
        self.failures: list[FailureReport] = []
        """A report for everything retried or skipped."""
        self._history = History()
        self._meter = Meter(self.num_workers)
        self._iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self._iterator = None

    def _check_options(self) -> None:
        check_recovery(self.on_error, self.stall_warning, self.max_restarts, self.max_skipped)
        check_choice("seeding", self.seeding, ("worker", "batch"))
        check_count("worker_memory_limit", self.worker_memory_limit, optional=True, least=1)
        check_device_name(self.device)
        if self.seed is not None and self.seeding != "batch":
            raise ValueError('seed needs seeding="batch". For torch\'s streams, use torch.manual_seed or generator.')
        ours = (self.on_error, self.seeding, self.device, self.worker_memory_limit)
        if self._left_to_torch and ours != ("raise", "worker", None, None):
            raise ValueError(f"{self._left_to_torch} That has no on_error, seeding, device or worker_memory_limit.")

    @property
    def _left_to_torch(self) -> str | None:
        """Why, if so."""
        if torch_private.missing:
            problem = f"torchdata_ext doesn't know torch {torch.__version__} ({torch_private.missing})"
            return f"{problem}, so until you upgrade it, loaders run on torch's own iterator."
        is_datapipe = isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe)
        return "DataPipes run on torch's own iterator." if is_datapipe else None

    def __iter__(self) -> Any:
        if isinstance(self._iterator, LoaderIterator) and self._iterator._closed:
            self._iterator._shutdown_workers()
            self._iterator = None
        return super().__iter__()

    def _get_iterator(self) -> Any:
        self._check_options()  # They may have been reassigned.
        if reason := self._left_to_torch:
            if torch_private.missing:
                warn(reason)
            return super()._get_iterator()
        self.check_worker_number_rationality()
        if self.num_workers and not self._warned:  # Each epoch, since a look at a sample may have opened a file.
            self._warn_of_hazards()
        if not self._warned_of_ranks and gives_every_rank_all(chain_of(self)):
            self._warned_of_ranks = True
            text = "This loader's sampler isn't sharded, so each rank gets all of its dataset. Use DistributedSampler."
            warn(text)
        if self.num_workers:
            prepare_for_workers(self.dataset)
        iterator = LoaderIterator(self)
        self._iterators.add(iterator)
        return iterator

    def _warn_of_hazards(self) -> None:
        forks = (self.multiprocessing_context or multiprocessing).get_start_method() == "fork"
        one_copy = self.num_workers == 1 and self.persistent_workers
        roots = {"dataset": self.dataset, "collate_fn": self.collate_fn}
        for text in find_hazards(roots, self.worker_init_fn, files=forks, generators=not one_copy):
            self._warned = True
            warn(text, RuntimeWarning)

    @property
    def stats(self) -> LoaderStats:
        """Rates and waiting in the current or last epoch. Print it for a verdict."""
        return self._meter.read()

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of later iterations, here and in the samplers. It then stays until set again."""
        self._history.next_epoch, self._history.pinned = operator.index(epoch), True
        links = {id(link): link for link in sampler_chain(self.batch_sampler) + sampler_chain(self.sampler)}
        for link in links.values():
            if hasattr(link, "set_epoch"):
                link.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, counting the batches that it has delivered."""
        if reason := self._left_to_torch:
            warn(f"{reason} That has no state, and will start afresh.")
            return {}
        return self._history.save(self).encode()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next `iter()` carry on from a state. That also sets the global random streams."""
        self._history.load(self, None if state_dict == {} else State.decode(state_dict))
        if isinstance(self._iterator, LoaderIterator):
            self._iterator._shutdown_workers()

    def close(self) -> None:
        """Stop all workers. The loader can be iterated again."""
        for iterator in list(self._iterators):
            iterator._shutdown_workers()
        self._iterator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options, and none of the workers or the history."""
        runtime = ("failures", "_history", "_meter", "_iterators", "_iterator")
        return {name: value for name, value in vars(self).items() if name not in runtime}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()
