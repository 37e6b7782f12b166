"""The one way we measure: equal outputs, each side at its best setting, interleaved
runs, medians.
"""

import argparse
import gc
import importlib.util
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

CORES = len(os.sched_getaffinity(0))
WORKER_COUNTS = tuple(sorted({0, 1, 2, CORES}))


@dataclass
class Contender:
    """`make(setting)` gives a fresh, endless iterable of batches.

    The setting is usually a worker count.
    """

    name: str
    make: Callable[[Any], Iterable[Any]]
    settings: Sequence[Any] = WORKER_COUNTS
    checked: bool = True  # False if its batches can't be compared with the others'.
    normalise: Callable[[Any], Any] = lambda batch: batch  # Applied for the check alone.


@dataclass
class Result:
    setting: Any
    rates: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def over(self, other: "Result") -> float:
        """Round by round, so that a slow spell of the machine cancels out."""
        return statistics.median(
            ours / theirs for ours, theirs in zip(self.rates, other.rates, strict=True)
        )


def parser_for(
    description: str, workloads: Iterable[str], default: str = "all"
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    about = f"any of {', '.join(workloads)}; by default {default}"
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=about)
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each contender")
    parser.add_argument(
        "--stretch", type=float, default=1.0, help="make each run this many times as long"
    )
    return parser


def parse_arguments(description: str, workloads: Iterable[str]) -> argparse.Namespace:
    names = list(workloads)
    parser = parser_for(description, names)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(names):
        parser.error(f"no workload {unknown.pop()!r}")
    arguments.workloads = arguments.workloads or names
    print(machine())
    return arguments


def machine() -> str:
    return (
        f"{platform.machine()}, {CORES} cores, Python {platform.python_version()}, torch "
        f"{torch.__version__}"
    )


def installed(module: str) -> bool:
    """Return whether a peer can be run, and say so if it can't."""
    found = importlib.util.find_spec(module) is not None
    if not found:
        print(f"({module} is not installed, and is left out; the `bench` extra has it)")
    return found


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
    found = [list(_leaves(contender.normalise(next(batches)))) for _ in range(count)]
    _stop(batches)
    return found


def _are_equal(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> bool:
    if tolerance and ours.dtype.kind == "f":
        return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=tolerance)
    return np.array_equal(ours, theirs)


def check_equal(
    title: str, contenders: Sequence[Contender], settings: Mapping[str, Any], tolerance: float = 0
) -> None:
    """Exit unless the contenders' first batches agree. Floats may differ by the `tolerance`."""
    expected = None
    for contender in (one for one in contenders if one.checked):
        found = [
            leaf
            for batch in first_batches(contender, settings[contender.name], 2)
            for leaf in batch
        ]
        expected = expected or found
        pairs = zip(found, expected, strict=False)
        if len(found) != len(expected) or not all(_are_equal(*pair, tolerance) for pair in pairs):
            raise SystemExit(
                f"{title}: {contender.name} and {contenders[0].name} give different batches"
            )


def measure(
    contender: Contender, setting: Any, seconds: float, size: Callable[[Any], float]
) -> float:
    """Return the units per second, once the pipeline is running.

    The warm-up outlasts any prefetch queue, so batches loaded ahead of the clock don't count.
    Workers finish at about the same time, so each must give as many, or a slow contender would get
    credit for one worker only.
    """
    gc.collect()
    torch.manual_seed(0)
    workers = max(setting, 1) if isinstance(setting, int) else CORES
    batches = iter(contender.make(setting))
    for _ in range(workers):
        next(batches)
    count, until = 0, time.perf_counter() + seconds / 4
    while time.perf_counter() < until or count % workers:
        next(batches)
        count += 1
    done, began = 0.0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds or count % workers:
        done += size(next(batches))
        count += 1
    _stop(batches)
    return done / elapsed


def best_of(trials: Mapping[Any, Callable[[], float]], *, again: bool = True) -> Any:
    """Return the key of the fastest trial.

    A slow spell can cut a rate by a third, so close ones are tried again.
    """
    if len(trials) == 1:
        return next(iter(trials))
    rates = {key: trial() for key, trial in trials.items()}
    close = [key for key, rate in rates.items() if rate > 0.6 * max(rates.values())]
    if again and len(close) > 1:
        rates |= {key: max(rates[key], trials[key]()) for key in close}
    return max(rates, key=rates.__getitem__)


def best_choice(
    contenders: Sequence[Contender], seconds: float, size: Callable[[Any], float]
) -> tuple[Contender, Any]:
    """Return the contender and the setting that do best in short trials."""
    trials = {
        (position, setting): lambda one=one, setting=setting: measure(one, setting, seconds, size)
        for position, one in enumerate(contenders)
        for setting in one.settings
    }
    position, setting = best_of(trials)
    return contenders[position], setting


def interleave(
    runs: Mapping[str, Callable[[], float]], results: Mapping[str, Result], rounds: int
) -> None:
    """Add each run's rate to its result, taking the runs in turn."""
    for _ in range(rounds):
        for name, run in runs.items():
            results[name].rates.append(run())


def report(title: str, unit: str, results: Mapping[str, Result]) -> None:
    """Print each result beside the first, which is ours."""
    ours = next(iter(results.values()))
    print(f"\n{title}\n  {'':<46}{'setting':>8}{unit:>13}{'range':>22}{'ours/this':>11}")
    for name, result in results.items():
        spread = f"{number(min(result.rates))}–{number(max(result.rates))}"
        line = (
            "  "
            f"{name:<46}{result.setting:>8}{number(result.rate):>13}{spread:>22}{ours.over(result):>10.2f}×"
        )
        print(line, flush=True)


def compare(
    title: str,
    contenders: Sequence[Contender],
    arguments: argparse.Namespace,
    *,
    unit: str,
    size: Callable[[Any], float],
    seconds: float = 1.0,
) -> dict[str, Result]:
    """Measure and print each contender at its best setting. The first is ours."""
    seconds *= arguments.stretch
    settings = {one.name: best_choice([one], seconds / 3, size)[1] for one in contenders}
    check_equal(title, contenders, settings)
    results = {name: Result(setting) for name, setting in settings.items()}
    runs = {
        one.name: lambda one=one: measure(one, settings[one.name], seconds, size)
        for one in contenders
    }
    interleave(runs, results, arguments.rounds)
    report(title, unit, results)
    return results


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class Endless:
    """A batch sampler that starts again when it ends, so that a run can last as long as
    it needs.
    """

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield from self.batches
