"""Reproducing a failure, narrowing it down, and saying what kind it is."""

import multiprocessing
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from torchdata_ext.core.display import listing, printable
from torchdata_ext.diagnostics.report import FailureReport, Opaque, WorkerCrashError
from torchdata_ext.loader.config import check_count
from torchdata_ext.loader.dataloader import DataLoader, why_left_to_torch
from torchdata_ext.loader.failures.trials import Conditions, TrialRunner
from torchdata_ext.loader.transport.shipping import Unpicklable

_FEW = 3  # Trials under other conditions, and of hangs, each of which costs the whole timeout.
_MAX_NARROWING = 100  # Trials.


@dataclass(kw_only=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Printing it gives the verdict, the evidence and a reproducer.

    Attributes:
        verdict: "bad sample", "fork-unsafe library", "broken environment", "intermittent fault" or
            "not reproduced".
        summary: The verdict's grounds, in a sentence.
        report: The failure that was replayed, or None if none was found.
        failed: How many of the replays of the batch failed.
        trials: How many replays there were.
        indices: For a bad sample, the fewest samples that still fail together.
        evidence: What each trial showed, a line for each.
        reproducer: Python code that fails in the same way.
    """

    verdict: str = "not reproduced"
    summary: str = ""
    report: FailureReport | None = None
    failed: int = 0
    trials: int = 0
    indices: list[Any] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    reproducer: str = ""

    def __repr__(self) -> str:
        lines = [
            f"Verdict: {self.verdict}. {self.summary}",
            *(f"  - {line}" for line in self.evidence),
        ]
        if self.reproducer:
            lines += ["To reproduce:", *(f"    {line}" for line in self.reproducer.splitlines())]
        return printable("\n".join(lines))


def diagnose(
    loader: DataLoader[Any],
    report: FailureReport | WorkerCrashError | None = None,
    *,
    trials: int = 10,
    timeout: float | None = None,
    seconds: float = 30.0,
    quiet: bool = False,
) -> Diagnosis:
    """Replay a failure in child processes, narrow it down, and print the verdict with a reproducer.

    It counts how often the batch fails under its recorded random state, finds the fewest samples
    that do, and tries fork and spawn with one thread and with many.

    Args:
        loader: The loader that failed. Only its sampler runs in this process.
        report: What to replay. Without one, an epoch is run to find a failure.
        trials: How often to replay the batch.
        timeout: Seconds after which a batch counts as hung. By default the loader's, or else 60.
        seconds: How long to keep loading, if the batch alone doesn't fail.
        quiet: Print nothing.
    """
    if not isinstance(loader, DataLoader) or why_left_to_torch(loader):
        raise TypeError(
            "diagnose needs a torchdata_ext DataLoader, over a dataset that is no DataPipe."
        )
    check_count("trials", trials, least=1)
    timeout = timeout or loader.timeout or 60.0
    runner = TrialRunner(loader, timeout)
    if isinstance(report, WorkerCrashError):
        report = report.report
    if report is None:
        report, batches = runner.run_epoch(0, None)
    if report is None:
        diagnosis = Diagnosis(summary=f"An epoch of {batches:,} batches loaded without a failure.")
    else:
        diagnosis = _Diagnoser(loader, runner, report, timeout).run(trials, seconds)
    if not quiet:
        print(diagnosis)
    return diagnosis


def _signature(report: FailureReport | None) -> str | None:
    """Return a text that is equal for failures of one sort."""
    if report is None:
        return None
    return "hung" if report.event.startswith("gave no") else report.event


def narrow(indices: list[Any], fails: Callable[[list[Any]], bool]) -> list[Any]:
    """Drop ever smaller runs of samples for as long as the rest still fail."""
    budget, size = _MAX_NARROWING, len(indices)
    while size > 1 and len(indices) > 1:
        size, start = (min(size, len(indices)) + 1) // 2, 0
        while start < len(indices) and budget:
            rest = indices[:start] + indices[start + size :]
            budget -= 1
            if rest and fails(rest):
                indices = rest
            else:
                start += size
    return indices


class _Diagnoser:
    """The trials on one failure, which fill in a `Diagnosis`."""

    def __init__(
        self, loader: DataLoader[Any], runner: TrialRunner, report: FailureReport, timeout: float
    ) -> None:
        self._loader, self._runner, self._report, self._timeout = loader, runner, report, timeout
        self._result = Diagnosis(report=report)
        if any(isinstance(index, Opaque) for index in report.indices or ()):
            raise ValueError(
                "JSON kept only the text of these indices. Pass the original report, or none."
            )
        self._others = runner.some_batches(4) if not self._is_iterable else []
        skipped = report.replay.get("skipped", ())
        self._batch = [
            index for position, index in enumerate(report.indices or ()) if position not in skipped
        ]
        if not self._batch and self._others:
            self._batch = self._others[0]  # The worker wasn't on a batch, so any will do.

    @property
    def _is_iterable(self) -> bool:
        return isinstance(self._loader.dataset, IterableDataset)

    def _repeat(
        self, what: str, indices: list[Any], conditions: Conditions, count: int
    ) -> tuple[list[FailureReport], int]:
        failures: list[FailureReport] = []
        done = 0
        while done < count and sum(_signature(one) == "hung" for one in failures) < _FEW:
            done += 1
            failures += filter(None, [self._runner.replay(self._report, indices, conditions)])
        sorts = ", ".join(filter(None, Counter(map(_signature, failures))))
        text = f"{what} ({conditions}) failed {len(failures)} of {done} times"
        self._result.evidence.append(f"{text}: {sorts}." if sorts else f"{text}.")
        return failures, done

    def run(self, trials: int, seconds: float) -> Diagnosis:
        result = self._result
        failures, result.trials = self._repeat("The batch", self._batch, self._runner.usual, trials)
        result.failed = len(failures)
        if result.failed < result.trials:
            self._explain_unsteady(failures, seconds)
        else:
            self._explain_steady(failures)
        return result

    def _conclude(self, verdict: str, summary: str, indices: list[Any] | None) -> None:
        self._result.verdict, self._result.summary = verdict, summary
        self._result.reproducer = self._reproducer(indices)

    def _vary(self) -> dict[Conditions, bool]:
        """Return whether the batch loads under each of some other conditions."""
        method, works = self._runner.usual.start_method, {}
        other = "spawn" if method == "fork" else "fork"
        for conditions in (
            Conditions(method, "one"),
            Conditions(other),
            Conditions("spawn", "many"),
        ):
            if conditions.start_method not in multiprocessing.get_all_start_methods():
                continue
            count = _FEW
            if conditions.start_method != "fork":  # Each of these trials imports torch.
                count = 1 if conditions.threads == "many" else 2
            try:
                failures, _ = self._repeat("The batch", self._batch, conditions, count)
            except Unpicklable as error:
                reason = str(error).partition(", and")[0]
                self._result.evidence.append(f"{conditions} was not tried: {reason}.")
            else:
                works[conditions] = not failures
        return works

    def _explain_steady(self, failures: list[FailureReport]) -> None:
        usual, works, last = self._runner.usual, self._vary(), failures[-1]
        one_thread = ""
        if works.get(Conditions(usual.start_method, "one")):
            one_thread = " One thread avoids it too: try OMP_NUM_THREADS=1."
        if usual.start_method == "fork" and works.get(Conditions("spawn")):
            advice = f'Pass multiprocessing_context="spawn".{one_thread}'
            summary = (
                f"The same batch fails in a forked worker and loads in a spawned one. {advice}"
            )
            return self._conclude("fork-unsafe library", summary, self._batch)
        if last.batch is None:
            return self._conclude(
                "broken environment", f"Workers fail while starting. {last.cause}", self._batch
            )
        if self._is_iterable:
            summary = (
                f"Worker {last.worker} fails every time, in its batch {last.batch} counted from 0."
            )
            return self._conclude("bad sample", summary, None)
        if self._others_fail(last):
            summary = (
                "Other samples fail in the same way, so these are not to blame. "
                f"{last.cause}{one_thread}"
            )
            return self._conclude("broken environment", summary, self._batch)
        self._blame_samples(last)

    def _others_fail(self, failure: FailureReport) -> bool:
        """Tell whether other samples fail alike. One batch that loads shows that they don't."""
        ours = set(map(repr, self._batch))
        batches = [[index for index in batch if repr(index) not in ours] for batch in self._others]
        tried = 0
        for batch in filter(None, batches):
            tried += 1
            found = self._runner.replay(self._report, batch, self._runner.usual, same_streams=False)
            if _signature(found) != _signature(failure):
                self._result.evidence.append("A batch of other samples did not fail like this.")
                return False
        if tried:
            self._result.evidence.append(
                f"Batches of other samples failed {tried} of {tried} times."
            )
        # Differences between samples are their own fault, however many batches have them.
        return tried > 0 and "Samples differ" not in failure.cause

    def _blame_samples(self, failure: FailureReport) -> None:
        def fails(indices: list[Any], same_streams: bool = True) -> bool:
            found = self._runner.replay(
                self._report, indices, self._runner.usual, same_streams=same_streams
            )
            return _signature(found) == _signature(failure)

        alone = failure.index is not None and fails([failure.index])
        indices = self._result.indices = [failure.index] if alone else narrow(self._batch, fails)
        names = listing(indices, len(indices))
        source = f" ({failure.source})" if failure.source else ""
        if len(indices) == 1:
            summary = f"Sample {names}{source} fails on its own."
        else:
            summary = f"Samples {names} fail together."
        self._conclude("bad sample", f"{summary} {failure.cause}", indices)
        if not fails(indices, same_streams=False):
            self._result.evidence.append(
                "With other random numbers it did not fail, so look at the augmentations."
            )
            self._result.reproducer = (
                "diagnose(loader, report)  # The report holds the random state that it needs."
            )

    def _explain_unsteady(self, failures: list[FailureReport], seconds: float) -> None:
        """Keep loading to see where else it fails, since the batch alone isn't enough."""
        deadline, total, epoch = time.monotonic() + seconds, 0, 0
        found: list[FailureReport] = []
        while time.monotonic() < deadline and len(found) < _FEW:
            epoch += 1
            failure, batches = self._runner.run_epoch(epoch, deadline)
            total += batches
            if failure is not None:
                found.append(failure)
        subjects = ", ".join(one._subject for one in found)
        where = f", at {subjects}" if found else ""
        self._result.evidence.append(
            f"Loading {total:,} more batches failed {len(found)} times{where}."
        )
        wanted = _signature(self._report)
        alike = [one for one in failures + found if _signature(one) == wanted] or failures
        if not alike:
            self._result.summary = "Nothing failed in the way that the report describes."
            if self._report.kind in ("killed", "out_of_memory"):
                self._result.summary += " A kill from outside would not repeat here."
            return
        if len({repr(one.index) for one in [self._report, *alike]}) > 1:
            summary = (
                "It strikes at different samples, which load at other times, so skipping would "
                "only hide it."
            )
        else:
            summary = f"It has struck only at {self._report._subject}, but not every time."
        advice = (
            'Suspect a race, a leak or the hardware. on_error="retry" survives it without losing '
            "data."
        )
        self._conclude("intermittent fault", f"{summary} {advice}", None)

    def _reproducer(self, indices: list[Any] | None) -> str:
        if indices is None or self._is_iterable:
            return "while True:\n    for batch in loader:\n        pass"
        choice = f"batch_sampler=[{indices!r}]"
        if self._loader.batch_sampler is None:
            choice = f"batch_size=None, sampler={indices!r}"
        return (
            f"list(DataLoader(loader.dataset, {choice}, collate_fn=loader.collate_fn,\n"
            "                worker_init_fn=loader.worker_init_fn, num_workers=1, "
            f"timeout={self._timeout:g},\n"
            f"                multiprocessing_context={self._runner.usual.start_method!r}))"
        )
