"""`profile`: loading batches in a throw-away worker for some seconds, under a probe."""

import copy
import itertools
import math
import multiprocessing
import random
import time
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import Any

from torch.utils import data

from torchdata_ext.compose.batches import prepare_for_workers
from torchdata_ext.compose.nesting import parts_of
from torchdata_ext.diagnostics.report import FailureReport
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import OPTION_DEFAULTS, Config
from torchdata_ext.loader.dataloader import DataLoader
from torchdata_ext.loader.failures.trials import Conditions, attempt, trial_config
from torchdata_ext.loader.history import config_of
from torchdata_ext.loader.pool import Pool
from torchdata_ext.loader.reporter import Reporter
from torchdata_ext.loader.scheduler import Task
from torchdata_ext.loader.transport.messages import BATCH, EpochStart
from torchdata_ext.profiling.advice import advice_for
from torchdata_ext.profiling.findings import Findings
from torchdata_ext.profiling.probe import Probe
from torchdata_ext.profiling.report import Profile, profile_of

_MOST_FAILURES = 3
_HUNG_AFTER = 60.0
_DATASET_BATCH = 16
_LEAST_BATCHES = 20  # Slow batches are cut short, so that the time has room for so many.


def profile(loader_or_dataset: Any, *, seconds: float = 5) -> Profile:
    """Find the slow lines of a dataset, its transforms and its collate function.

    Print the result, or let a notebook show it. The samples are loaded in a worker of their own, so
    neither the dataset nor any random state changes, and a crash there is only reported.

    A line's time includes the libraries that it calls. Shares are least exact for loops in pure
    Python, which tracing slows and we then correct. `async` datasets and a dataset's own threads
    show only as the line that waits for them.

    Args:
        loader_or_dataset: Our `DataLoader` or torch's, or a dataset, which is read in random order.
        seconds: How long to load for. At least two samples are loaded, however long they take.
    """
    if not isinstance(seconds, Real) or not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be a positive number, not {seconds!r}.")
    config = _config_for(loader_or_dataset)
    with random_state.preserved():
        findings = _Session(config).run(seconds)
    is_loader = isinstance(loader_or_dataset, data.DataLoader)
    return profile_of(findings, advice_for(findings, config, is_loader=is_loader))


def _config_for(subject: Any) -> Config:
    if isinstance(subject, DataLoader):
        return config_of(subject)
    if isinstance(subject, data.DataLoader):
        return Config.of(subject, OPTION_DEFAULTS, default_depth=True)
    is_stream = isinstance(subject, data.IterableDataset)
    is_indexed = hasattr(type(subject), "__getitem__") and hasattr(type(subject), "__len__")
    if isinstance(subject, str | bytes) or not (is_stream or is_indexed):
        raise TypeError(
            f"profile takes a DataLoader or a dataset, not a {type(subject).__name__}. For a "
            "wrapper around a loader, give the loader itself."
        )
    return Config(
        dataset=subject,
        collate_fn=list,
        iterable=is_stream,
        batched=True,
        batch_size=_DATASET_BATCH,
    )


def _copied_sampler(config: Config) -> Any:
    """Return a sampler that can be iterated without a trace in the user's, or None."""
    memo, waiting = {}, [config.dataset]
    while waiting:  # A sampler may hold the dataset, which must not be copied.
        dataset = waiting.pop()
        memo[id(dataset)] = dataset
        waiting += parts_of(dataset)
    try:
        return copy.deepcopy(config.index_sampler, memo)
    except Exception:  # It holds a generator, say.
        return None


def _batches(config: Config) -> Iterator[Any]:
    """Yield each batch's indices without end, or for a stream its size."""
    if config.iterable:
        yield from itertools.repeat(config.batch_size or 1)
    sampler = _copied_sampler(config)
    while sampler is not None:
        is_empty = True
        for indices in sampler:
            is_empty = False
            yield indices
        if is_empty:
            break
    length, rng = len(config.dataset), random.Random(0)
    if not length:
        raise ValueError("The dataset has no samples to profile.")
    while True:
        indices = [rng.randrange(length) for _ in range(config.batch_size or _DATASET_BATCH)]
        yield indices if config.batched else indices[0]


class _Session:
    """A session keeps one traced worker loading, and starts another after a failure."""

    def __init__(self, config: Config) -> None:
        method = (config.multiprocessing_context or multiprocessing).get_start_method()
        self._timeout = config.timeout or _HUNG_AFTER
        trial = trial_config(config, 1, Conditions(method), self._timeout)
        # A line's time on a thread would include its wait for the GIL.
        self._config = replace(trial, concurrency=None, observer=Probe())
        self._batches = enumerate(_batches(config))
        self._findings = Findings()
        self._deadline = math.inf

    def run(self, seconds: float) -> Findings:
        findings = self._findings
        prepare_for_workers(self._config.dataset)
        while len(findings.failures) < _MOST_FAILURES and not self._is_over():
            pool = Pool(self._config)
            try:
                failure = self._load(pool, seconds)
            finally:
                pool.close(0)
            if failure is None:
                break
            findings.failures.append(failure)
            if failure.event.startswith("gave no"):  # Another hang would take as long again.
                break
        findings.remove_tracing()
        return findings

    def _is_over(self) -> bool:
        return time.monotonic() >= self._deadline and self._findings.samples > 0

    def _load(self, pool: Pool, seconds: float) -> FailureReport | None:
        """Load until the time is over, or return the failure that came first."""
        start = EpochStart(epoch=0)
        pool.begin(0, start)
        # A collate function may need two samples. These pay for lazy imports, so they don't count.
        size, is_warm, in_epoch = 2, False, 0
        while not self._is_over():
            number, indices = next(self._batches)
            task = Task(number, self._cut(indices, size))
            result = attempt(pool, 0, task, Reporter(self._config, start), self._timeout)
            if isinstance(result, FailureReport):
                return result
            if result.status is not BATCH:  # The stream has ended.
                if not in_epoch:
                    return None
                start, in_epoch = EpochStart(epoch=start.epoch + 1), 0
                pool.begin(0, start)
                continue
            in_epoch += 1
            self._findings.add(result, counts=is_warm)
            self._deadline, is_warm = min(self._deadline, time.monotonic() + seconds), True
            rate = max(result.samples, 1) / max(result.seconds, 1e-6)
            fitting = max(2, int(rate * seconds / _LEAST_BATCHES))
            # Each new size would take new shared memory, which is slow at first.
            if size == 2 or fitting < size / 2:
                size = fitting
            del result
        return None

    def _cut(self, indices: Any, size: int) -> Any:
        if self._config.iterable:
            return min(indices, size)
        is_long_list = self._config.batched and type(indices) is list and len(indices) > size
        return indices[:size] if is_long_list else indices
