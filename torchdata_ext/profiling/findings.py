"""Adding up what a probe sends, and taking out the cost of tracing."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from torchdata_ext.diagnostics.report import FailureReport
from torchdata_ext.diagnostics.tracer import TracedLine
from torchdata_ext.loader.transport.messages import BatchResult
from torchdata_ext.profiling.probe import LineSums, sums_in

# Tracing also keeps Python from optimising, so an event's cost depends on the code around it.
_LEAST_FACTOR, _MOST_FACTOR = 0.2, 6
_LEAST_LEFT = 0.05  # Of a line's computing.


@dataclass
class Findings:
    """These are the sums over all profiled batches."""

    lines: dict[TracedLine, LineSums] = field(default_factory=dict)
    """In the order in which they first ran."""
    samples: int = 0
    nbytes: int = 0
    untraced_samples: int = 0
    untraced_seconds: float = 0.0
    batch: Any = None
    """The first batch."""
    failures: list[FailureReport] = field(default_factory=list)

    def add(self, result: BatchResult, *, counts: bool) -> None:
        """Add a batch. Of one that doesn't count, only the order of its lines is kept."""
        sent = sums_in(result)
        if isinstance(sent, float):
            self.untraced_samples += result.samples
            self.untraced_seconds += sent
            return
        for line in sent:
            known = self.lines.get(line.where) or LineSums(line.where)
            if not counts:
                line = LineSums(line.where, draws=line.draws)
            self.lines[line.where] = LineSums(
                where=line.where,
                seconds=known.seconds + line.seconds,
                waiting=known.waiting + line.waiting,
                tracing=known.tracing + line.tracing,
                draws=known.draws or line.draws,
                live_bytes=[*known.live_bytes, *line.live_bytes],
            )
        if counts:
            self.samples += result.samples
            self.nbytes += result.nbytes
        elif self.batch is None:
            with contextlib.suppress(Exception):  # It only serves one piece of advice.
                self.batch = result.value.decode()

    def remove_tracing(self) -> None:
        """Bring the lines' sum to that of untraced batches, from the lines traced most."""
        lines, factor = list(self.lines.values()), 1.0
        tracing = sum(line.tracing for line in lines)
        if tracing and self.untraced_samples:
            computing = sum(line.seconds - line.waiting for line in lines)
            untraced = self.untraced_seconds / self.untraced_samples * self.samples
            factor = min(max((computing - untraced) / tracing, _LEAST_FACTOR), _MOST_FACTOR)
        for line in lines:
            computing = line.seconds - line.waiting
            left = max(computing - factor * line.tracing, _LEAST_LEFT * computing)
            self.lines[line.where] = line._replace(seconds=line.waiting + left, tracing=0.0)

    @property
    def seconds(self) -> float:
        return sum(line.seconds for line in self.lines.values())
