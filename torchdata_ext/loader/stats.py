"""How fast an epoch loaded, and whether the loop had to wait."""

import statistics
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchdata_ext.core.display import counted, size
from torchdata_ext.core.summary import Displayed, Summary
from torchdata_ext.kernels import extension
from torchdata_ext.loader.transport.messages import BatchResult
from torchdata_ext.storage.traffic import Traffic
from torchdata_ext.system.threads import usable_cores


@dataclass(frozen=True, kw_only=True, repr=False)
class LoaderStats(Displayed):
    """How the current or last epoch loaded. Times are in seconds, and shares run from 0 to 1.

    Attributes:
        batches: The number of batches delivered.
        samples: The number of samples in them.
        seconds: The time from `iter()` to the latest batch.
        samples_per_second: The rate over that time.
        bytes_per_second: The same in bytes. The size of a long list is estimated from a few of its
            items.
        batch_bytes: The mean size of a batch.
        latency: The median time that a worker took for a batch, over the last 512.
        latency_p95: The time within which 95% of those were made.
        first_batch: How long the loop waited for the first batch.
        wait_share: The share of the time that the loop spent waiting for data.
        worker_use: The share of the time that the workers spent loading.
        requests: The number of requests to remote storage that our datasets made for those batches.
        remote_bytes: The bytes of data that they brought.
        retries: How many of the requests were repeats after a fault.
        num_workers: The number of workers, which under `num_workers="auto"` is the latest.
        prefetch_factor: The number of batches that each is given ahead.
        tuning: Under `num_workers="auto"`, why it chose those two.
        engine: Which engine ran: "full", "portable" or "torch". torch's gives no other figures.
        engine_reason: Why it wasn't the full one.
    """

    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    samples_per_second: float = 0.0
    bytes_per_second: float = 0.0
    batch_bytes: float = 0.0
    latency: float = 0.0
    latency_p95: float = 0.0
    first_batch: float = 0.0
    wait_share: float = 0.0
    worker_use: float = 0.0
    requests: int = 0
    remote_bytes: int = 0
    retries: int = 0
    num_workers: int = 0
    prefetch_factor: int = 0
    tuning: str | None = None
    engine: str = "full"
    engine_reason: str | None = None

    def _verdict(self) -> str:
        waited = f"the loop waited for data {self.wait_share:.0%} of the time"
        if self.wait_share < 0.1:
            return f"Loading is not the bottleneck: {waited}, so there is nothing to change."
        return (
            f"Loading is the bottleneck: {waited}; {self._remedy()}. "
            "torchdata_ext.profile(loader) names the slow lines."
        )

    def _remedy(self) -> str:
        """Return what to change in a loader that keeps its loop waiting."""
        cores = usable_cores()
        starts_slowly = self.first_batch > self.wait_share * self.seconds / 2
        if self.tuning and not starts_slowly:
            return "the workers are tuned as it runs, so make samples cheaper or give it more cores"
        if not self.num_workers:
            return "set num_workers to load while the step runs"
        if starts_slowly:
            return "most of that was for the first batch, which persistent_workers=True shortens"
        if self.worker_use > 0.8 and self.num_workers < cores:
            return f"the workers are busy, so raise num_workers towards {cores}"
        if self.worker_use > 0.8:
            return (
                "every core has a busy worker, so make samples cheaper (or add workers if they "
                "wait on I/O)"
            )
        if self.latency_p95 > 3 * self.latency:
            return 'slow batches hold up the rest, so raise prefetch_factor or use seeding="batch"'
        return "the workers have time to spare, so use larger batches or a higher prefetch_factor"

    def _summary(self) -> Summary:
        if self.engine == "torch":
            return Summary(f"{self.engine_reason} It keeps no statistics.")
        if not self.batches:
            return Summary("No batch has been loaded yet.")
        rows = [
            ("rate", f"{self.samples_per_second:,.0f} samples/s, {size(self.bytes_per_second)}/s"),
            (
                "to load a batch",
                f"{self.latency * 1e3:.3g} ms (95%: {self.latency_p95 * 1e3:.3g} ms)",
            ),
            (
                "workers",
                f"{self.num_workers}, {self.worker_use:.0%} busy" if self.num_workers else "none",
            ),
            ("kernels", extension.describe()),
        ]
        if self.tuning:
            choice = self.tuning
            if self.num_workers:
                choice = f"{counted(self.prefetch_factor, 'batch')} ahead for each; {choice}"
            rows.insert(3, ("auto", choice))
        if self.requests:
            fetched = (
                f"{counted(self.requests, 'request')} for {size(self.remote_bytes)}, "
                f"{self.retries:,} of them retries"
            )
            rows.append(("remote", fetched))
        if self.engine_reason:
            rows.append(("engine", self.engine_reason))
        title = (
            f"{counted(self.batches, 'batch')} of {size(self.batch_bytes)} in {self.seconds:.2f} s"
        )
        return Summary(title, (), rows, self._verdict())


class Totals(NamedTuple):
    """Sums over a stretch of batches. Times are in seconds."""

    batches: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    busy: float = 0.0
    nbytes: int = 0

    def plus(self, other: "Totals", sign: int = 1) -> "Totals":
        return Totals._make(ours + sign * theirs for ours, theirs in zip(self, other, strict=True))


class Meter:
    """This adds up one epoch's batches and waits, and makes `LoaderStats` of them."""

    def __init__(
        self, num_workers: int, engine: str = "full", engine_reason: str | None = None
    ) -> None:
        self._workers, self._engine, self._reason = num_workers, engine, engine_reason
        self._began = self.latest = time.perf_counter()
        self._batches = self._samples = self._bytes = 0
        self._waited = self._busy = self.first = 0.0
        self._traffic = Traffic()
        self.depth = 0
        self.tuning: str | None = None
        # When the pool was last resized, and the workers' time up to then.
        self._resized, self._worker_seconds = self._began, 0.0
        self.timeline: deque[tuple[int, float, float, float, float]] = deque(maxlen=512)
        """For each batch: its worker, and when loading and the loop's wait began and ended."""

    def resize(self, workers: int) -> None:
        if workers != self._workers:
            self._worker_seconds, self._resized = self._capacity(), self.latest
            self._workers = workers

    def _capacity(self) -> float:
        """Return the seconds that the workers have had between them."""
        return self._worker_seconds + max(self._workers, 1) * (self.latest - self._resized)

    def totals(self, now: float | None = None) -> Totals:
        """Return the epoch's sums up to `now`, or else to the end of the loop's latest wait."""
        return Totals(
            self._batches, (now or self.latest) - self._began, self._waited, self._busy, self._bytes
        )

    def add_wait(self, since: float) -> None:
        self.latest = time.perf_counter()
        self._waited += self.latest - since

    def add_batch(self, result: BatchResult, worker: int, asked: float) -> None:
        """Count a batch that has just arrived, and the loop's wait since it `asked` for it."""
        self.latest = time.perf_counter()
        self._waited += self.latest - asked
        if not self._batches:
            self.first = self._waited
        self._batches += 1
        self._samples += result.samples
        self._bytes += result.nbytes
        self._busy += result.seconds
        if result.traffic:
            self._traffic = self._traffic.plus(Traffic(*result.traffic))
        self.timeline.append(
            (worker, result.began, result.began + result.seconds, asked, self.latest)
        )

    def read(self) -> LoaderStats:
        setup = LoaderStats(
            num_workers=self._workers,
            prefetch_factor=self.depth if self._workers else 0,
            tuning=self.tuning,
            engine=self._engine,
            engine_reason=self._reason,
        )
        if not self._batches:
            return setup
        seconds = self.latest - self._began
        latencies = sorted(ended - began for _, began, ended, _, _ in self.timeline.copy())
        return replace(
            setup,
            batches=self._batches,
            samples=self._samples,
            seconds=seconds,
            samples_per_second=self._samples / seconds,
            bytes_per_second=self._bytes / seconds,
            batch_bytes=self._bytes / self._batches,
            latency=statistics.median(latencies),
            latency_p95=latencies[int(0.95 * len(latencies))],
            first_batch=self.first,
            wait_share=min(1.0, self._waited / seconds),
            worker_use=min(1.0, self._busy / self._capacity()) if self._workers else 0.0,
            requests=self._traffic.requests,
            remote_bytes=self._traffic.nbytes,
            retries=self._traffic.retries,
        )
