"""The one way we measure: equal outputs, each side at its best setting, interleaved runs, medians."""

import argparse
import contextlib
import ctypes
import gc
import importlib.util
import os
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

WORKER_COUNTS = tuple(sorted({0, 1, 2, len(os.sched_getaffinity(0))}))


@dataclass
class Contender:
    """`make(setting)` gives a fresh iterable of batches. The setting is usually a worker count."""

    name: str
    make: Callable[[Any], Iterable[Any]]
    settings: Sequence[Any] = WORKER_COUNTS
    checked: bool = True  # False for a limit, which delivers no batches.
    normalise: Callable[[Any], Any] = lambda batch: batch  # Applied for the check alone.


@dataclass
class Result:
    setting: Any
    rates: list[float] = field(default_factory=list)
    cpu_per_batch: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def over(self, other: "Result") -> float:
        """Round by round, so that a slow spell of the machine cancels out."""
        return statistics.median(ours / theirs for ours, theirs in zip(self.rates, other.rates, strict=True))


def parse_arguments(description: str, workloads: Iterable[str]) -> argparse.Namespace:
    names = list(workloads)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each contender")
    parser.add_argument("--stretch", type=float, default=1.0, help="make each run this many times as long")
    parser.add_argument("--no-peers", action="store_true", help="only torchdata_ext and its baselines")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(names):
        parser.error(f"no workload {unknown.pop()!r}")
    arguments.workloads = arguments.workloads or names
    cores = len(os.sched_getaffinity(0))
    print(f"{platform.machine()}, {cores} cores, Python {platform.python_version()}, torch {torch.__version__}")
    return arguments


def _leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping):
        for key in sorted(batch):
            yield from _leaves(batch[key])
    elif isinstance(batch, list | tuple):
        for item in batch:
            yield from _leaves(item)
    else:
        yield np.array(batch)


def _stop(batches: Any) -> None:
    if hasattr(batches, "close"):
        batches.close()


def first_batches(contender: Contender, setting: Any, count: int) -> list[Any]:
    torch.manual_seed(0)
    batches = iter(contender.make(setting))
    found = list(_leaves([contender.normalise(next(batches)) for _ in range(count)]))
    _stop(batches)
    return found


def check_equal(title: str, contenders: Sequence[Contender], count: int, settings: Mapping[str, Any] = {}) -> None:
    expected = None
    for contender in contenders:
        found = first_batches(contender, settings.get(contender.name, contender.settings[0]), count)
        expected = expected or found
        if len(found) != len(expected) or not all(map(np.array_equal, found, expected)):
            raise SystemExit(f"{title}: {contender.name} and {contenders[0].name} give different batches")


def measure(contender: Contender, setting: Any, seconds: float, size: Callable[[Any], float]) -> tuple[float, float]:
    """Units per second, and the consumer's CPU time per batch, once the pipeline is running.

    The warm-up outlasts any prefetch queue, so batches loaded ahead of the clock don't count. Workers
    finish at about the same time, so each must give as many, or a slow contender would get credit for one worker only.
    """
    gc.collect()
    torch.manual_seed(0)
    batches = iter(contender.make(setting))
    next(batches)
    until = time.perf_counter() + seconds / 4
    while time.perf_counter() < until:
        next(batches)
    done = count = 0
    workers = max(setting, 1) if isinstance(setting, int) else 2
    began, cpu = time.perf_counter(), time.process_time()
    while (elapsed := time.perf_counter() - began) < seconds or count % workers:
        done += size(next(batches))
        count += 1
    cpu = time.process_time() - cpu
    if type(batches).__module__.startswith("torch."):
        # It would wait for each worker's batch, and a slow peer's takes seconds.
        for worker in getattr(batches, "_workers", ()):
            worker.terminate()
        # A worker may have died holding this event's lock, which torch takes when it shuts down.
        batches._workers_done_event = threading.Event()
    _stop(batches)
    return done / elapsed, cpu / count


def best_setting(contender: Contender, seconds: float, size: Callable[[Any], float]) -> Any:
    """A slow spell can halve a rate, so any setting that one could have put behind is tried again."""
    rates, close = dict.fromkeys(contender.settings, 0.0), contender.settings
    for _ in range(2):
        if len(close) > 1:
            for setting in close:
                rates[setting] = max(rates[setting], measure(contender, setting, seconds, size)[0])
            close = [setting for setting, rate in rates.items() if rate > 0.4 * max(rates.values())]
    return max(rates, key=rates.get)


def _memory_used() -> int:
    """That of the process and its children, with shared pages counted once."""
    import psutil

    total, me = 0, psutil.Process()
    for process in [me, *me.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def _settled_memory() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _memory_used()


def _held_files() -> int:
    """The bytes in nameless files that this process has open. They count towards no process's own memory."""
    total = 0
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}").startswith("/memfd:"):
                total += os.fstat(int(fd)).st_blocks * 512
    return total


def memory_growth(action: Callable[[], Any]) -> int:
    """How much more memory is in use while what `action` returns is alive."""
    before = _settled_memory() + _held_files()
    _kept = action()
    return _memory_used() + _held_files() - before


def peak_memory(contender: Contender, setting: Any, seconds: float) -> int:
    """The most that the process and its children grow."""
    before = peak = _settled_memory()
    batches = iter(contender.make(setting))
    next(batches)
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        for _ in range(3):
            next(batches)
        peak = max(peak, _memory_used())
    _stop(batches)
    return peak - before


def installed(arguments: argparse.Namespace, module: str) -> bool:
    """Whether to run a peer."""
    found = importlib.util.find_spec(module) is not None
    if not found and not arguments.no_peers:
        print(f"({module} is not installed; the `bench` extra has it)")
    return found and not arguments.no_peers


def compare(
    title: str,
    contenders: Sequence[Contender],
    arguments: argparse.Namespace,
    *,
    unit: str,
    size: Callable[[Any], float],
    check: int = 2,
    seconds: float = 1.0,
) -> dict[str, Result]:
    """The first contender is ours. All must give the same first `check` batches at their best setting."""
    seconds *= arguments.stretch
    gc.collect()
    gc.freeze()  # Or the collection before each run takes about as long as the run.
    results = {one.name: Result(best_setting(one, seconds / 3, size)) for one in contenders}
    settings = {name: result.setting for name, result in results.items()}
    check_equal(title, [one for one in contenders if one.checked and check], check, settings)
    for _ in range(arguments.rounds):
        for contender in contenders:
            result = results[contender.name]
            rate, cpu = measure(contender, result.setting, seconds, size)
            result.rates.append(rate)
            result.cpu_per_batch.append(cpu)
    gc.unfreeze()
    ours = results[contenders[0].name]
    print(f"\n{title}\n  {'':<34}{'setting':>10}{unit:>14}{'range':>22}{'ours/this':>11}{'CPU/batch':>12}")
    for name, result in results.items():
        spread = f"{number(min(result.rates))}–{number(max(result.rates))}"
        cpu = f"{statistics.median(result.cpu_per_batch) * 1e6:,.0f} µs"
        ratio = f"{ours.over(result):.2f}×"
        print(f"  {name:<34}{result.setting:>10}{number(result.rate):>14}{spread:>22}{ratio:>11}{cpu:>12}")
    return results


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def target(what: str, ratio: float, least: float) -> None:
    print(f"  {what}: {ratio:.2f}×, target {least:g}×: {'met' if ratio >= least else 'MISSED'}", flush=True)


def against(results: Mapping[str, Result], least: float, *names: str) -> None:
    """Ours, which is first, against the best of those `names` that ran."""
    ran = [name for name in names if name in results]
    if ran:
        best = max(ran, key=lambda name: results[name].rate)
        target(f"against {best}", next(iter(results.values())).over(results[best]), least)


class Endless:
    """A batch sampler that starts again when it ends, so that a run can last as long as it needs."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield from self.batches
