"""The report of one failure, as an object, as text and as JSON."""

import dataclasses
import json
import textwrap
from dataclasses import dataclass, field
from typing import Any

from torchdata_ext.core import display
from torchdata_ext.core.summary import Summary

_FORMAT = "torchdata_ext.failure"
_VERSION = 1
_STACK_LINES = 12
_STDERR_LINES = 5


@dataclass(frozen=True, kw_only=True, repr=False)
class FailureReport:
    """A report says what failed in a loader, on which sample, and probably why.

    Print it to read it.

    Attributes:
        kind: The class of failure: "exception", "native_crash", "exit", "killed", "out_of_memory",
            "truncated_mapping", "descriptor_limit", "memory_limit", "cuda_after_fork",
            "openmp_after_fork", "threads_at_fork" or "hang".
        event: What happened to the worker, such as "was killed by SIGSEGV".
        cause: What was seen, and what it suggests. An inference says "probably".
        advice: What to try, or an empty string.
        action: What the loader did about it: "raised", "retried" or "skipped".
        index: The sample's index as the sampler gave it, or None if it is unknown.
        indices: The indices of the whole batch, or None if there are none.
        source: For our datasets, the file and the row or utterance that was being read.
        phase: What the worker was doing, such as "starting", "loading", "collating" or "sending".
        stack: The worker's Python stack, which is empty after SIGKILL or `os._exit`.
        stderr: The last lines that the worker wrote to its standard error.
        batch: The batch's number in the epoch, from 0, or None if the worker wasn't on a batch.
        epoch: The number of the epoch, from 0.
        worker: The worker's id, or None for a loader with no workers.
        pid: The worker's process id.
        exit_code: The worker's exit status if it ended, which for a signal is minus its number.
        memory: The worker's resident memory in bytes, when it was last seen.
        start_method: How the worker was started: "fork", "forkserver" or "spawn".
        versions: The versions of Python, torch, NumPy and this package, by name.
        replay: The random state before the batch, with which `diagnose` loads it again.
    """

    kind: str
    event: str
    cause: str
    advice: str = ""
    action: str = "raised"
    index: Any = None
    indices: list[Any] | None = None
    source: str | None = None
    phase: str = ""
    stack: str = ""
    stderr: str = ""
    batch: int | None = None
    epoch: int | None = None
    worker: int | None = None
    pid: int | None = None
    exit_code: int | None = None
    memory: int | None = None
    start_method: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    replay: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        """Return the report as JSON text. An index that JSON can't hold is stored as its repr."""
        values = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        values["index"] = _encode_index(self.index)
        values["indices"] = _encode_index(self.indices)
        return json.dumps({"format": _FORMAT, "version": _VERSION, **values})

    @classmethod
    def from_json(cls, text: str | bytes) -> "FailureReport":
        """Rebuild a report from the `text` that `to_json` gave, in this or an older release."""
        values = json.loads(text)
        if not isinstance(values, dict) or values.pop("format", None) != _FORMAT:
            raise ValueError(
                "This JSON is not a failure report. Pass what FailureReport.to_json() gave."
            )
        version = values.pop("version", None)
        if version != _VERSION:
            raise ValueError(
                f"This report has format version {version!r}. Upgrade torchdata_ext to read it."
            )
        try:
            for name in ("index", "indices"):
                values[name] = _decode_index(values[name])
            return cls(**values)
        except (KeyError, TypeError) as error:
            raise ValueError(f"This failure report is damaged: {error}") from None

    @property
    def _subject(self) -> str:
        """The words for what was being loaded, such as "sample 17 (a.h5, row 3)"."""
        source = f" ({self.source})" if self.source else ""
        if self.index is None:
            if self.batch is None:
                return "no batch"
            return f"batch {self.batch}{source}"
        return f"sample {display.short_repr(self.index)}{source}"

    @property
    def _headline(self) -> str:
        who = "DataLoader"
        if self.worker is not None:
            who += f" worker (pid {self.pid}, id {self.worker})"
        what = f" {self._subject}" if self.batch is not None else ""
        return f"{who} {self.event} while {self.phase}{what}."

    def _rows(self) -> list[tuple[str, str]]:
        batch = None
        if self.batch is not None:
            batch = f"{self.batch} of epoch {self.epoch}"
            if self.indices:
                batch += f", samples {display.listing(self.indices, len(self.indices))}"
        setup = [f"{name} {version}" for name, version in self.versions.items()]
        rows = [
            ("Cause", self.cause),
            ("Try", self.advice),
            ("Batch", batch),
            ("Memory", self.memory and f"{display.size(self.memory)} when last seen"),
            ("Setup", ", ".join([self.start_method or "no workers", *setup])),
        ]
        return [(label, text) for label, text in rows if text]

    def _excerpts(self) -> list[tuple[str, str, int]]:
        """Return the title and text of the stack and of stderr, and the lines to print of each."""
        excerpts = [
            ("Stack, most recent last:", self.stack, _STACK_LINES),
            ("Stderr, most recent last:", self.stderr, _STDERR_LINES),
        ]
        return [(title, text, count) for title, text, count in excerpts if text]

    def __str__(self) -> str:
        lines = [self._headline]
        for label, text in self._rows():
            wrapped = textwrap.wrap(
                text, 96, break_long_words=False, break_on_hyphens=False, max_lines=5
            )
            lines += [f"  {'' if n else label + ':':<8}{line}" for n, line in enumerate(wrapped)]
        for title, text, count in self._excerpts():
            lines.append(f"  {title}")
            lines += [f"    {display.shorten(line, 200)}" for line in text.splitlines()[-count:]]
        return display.printable("\n".join(lines))

    def _repr_html_(self) -> str:
        blocks = [(title, text) for title, text, _ in self._excerpts()]
        return Summary(self._headline, (), self._rows(), blocks=blocks).html()

    def __repr__(self) -> str:
        return display.printable(f"<FailureReport: {self._subject}, {self.kind}, {self.action}>")


def _encode_index(index: Any) -> Any:
    """Convert an index for JSON, which has no tuples.

    An index of any other type is kept as its repr.
    """
    if hasattr(index, "tolist"):
        index = index.tolist()
    if isinstance(index, list):
        return [_encode_index(item) for item in index]
    if isinstance(index, tuple):
        return {"tuple": [_encode_index(item) for item in index]}
    if isinstance(index, int | float | str | None) and not isinstance(index, Opaque):
        return index
    return {"repr": repr(index)}


class Opaque(str):
    """This string stands for a sample's index of which a stored report kept only the repr."""

    def __repr__(self) -> str:
        return str(self)


def _decode_index(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_index(item) for item in value]
    if isinstance(value, dict):
        if "tuple" in value:
            return tuple(_decode_index(value["tuple"]))
        return Opaque(value["repr"])
    return value


class WorkerCrashError(RuntimeError):
    """This error means that a worker died or timed out, or that failures ran over their budget.

    Args:
        report: The `FailureReport` with the details, which the error keeps as its attribute
            `report`.
        preface: A line for the message to start with, before the report.
    """

    def __init__(self, report: FailureReport, preface: str | None = None) -> None:
        super().__init__(f"{preface}\n{report}" if preface else str(report))
        self.report = report
        self._preface = preface

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report, self._preface), self.__dict__
