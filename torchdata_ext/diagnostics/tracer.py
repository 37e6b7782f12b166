"""Tracing a call line by line: how long each line computes and waits, and whether it draws.

Sampling would blame the wrong line. A timer's handler runs only at the next call or loop, and a
thread sees only the lines that release the GIL.

Time goes to the innermost line of the user's code, or of a library's dataset. Within that line it
goes to a step, which is the innermost transform of a library, such as one in a `Compose`.
"""

import contextlib
import enum
import operator
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch.utils.data import Dataset

_LONG = 100e-6  # A line that takes fewer seconds hasn't waited, which spares two system calls.
_LOOKS = 200  # For so many of its runs, a line is watched for draws.
_DATASET_METHODS = ("__getitem__", "__getitems__", "__iter__")
_TRANSFORM_METHODS = ("__call__", "forward")
# They count for the line that has them, which spares an event for each item.
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_PLUMBING = ("torch._", "torch.utils.", "numpy", "h5py")
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")


class TracedLine(NamedTuple):
    """This is a line of source and a step within it. Without a `file`, it is outside any line."""

    file: str = ""
    line: int = 0
    function: str = ""
    first_line: int = 0
    step: str = ""
    is_collating: bool = False


@dataclass(slots=True)
class LineCost:
    """These are the sums for one line. `seconds` include `waiting`, and the cost of tracing."""

    where: TracedLine
    seconds: float = 0.0
    waiting: float = 0.0
    runs: int = 0
    calls: int = 0
    """The calls of Python functions in libraries, each of which tracing slows."""
    draws: bool = False


class _FrameKind(enum.Enum):
    """This says what the tracer does with a function's frames."""

    LINES = enum.auto()
    STEP = enum.auto()
    HIDDEN = enum.auto()


def _kind_of(frame: FrameType) -> _FrameKind:
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    is_ours = module.partition(".")[0] == "torchdata_ext"
    if "-packages" not in code.co_filename and not is_ours:
        # Dataclasses and named tuples have generated methods, with no source to show.
        is_generated = code.co_filename == "<string>" and code.co_name in ("__init__", "<lambda>")
        is_standard = code.co_filename.startswith((_STANDARD_LIBRARY, "<frozen"))
        is_hidden = is_generated or is_standard or code.co_name in _COMPREHENSIONS
        return _FrameKind.HIDDEN if is_hidden else _FrameKind.LINES
    if module.startswith(_PLUMBING) or "self" not in code.co_varnames[:1]:
        return _FrameKind.HIDDEN
    if code.co_name in _TRANSFORM_METHODS:
        return _FrameKind.STEP
    if code.co_name in _DATASET_METHODS and not is_ours:
        is_dataset = issubclass(type(frame.f_locals.get("self")), Dataset)
        return _FrameKind.LINES if is_dataset else _FrameKind.HIDDEN
    return _FrameKind.HIDDEN


def _queued_seconds() -> float:
    """Return how long this thread has waited for a core, which is neither computing nor waiting."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read().split()[1]) / 1e9
    except OSError:
        return 0.0


def _other_threads() -> object:
    """Return a value that stays equal only while no other thread of Python's runs."""
    others = [one.native_id for one in threading.enumerate() if one != threading.current_thread()]
    if not others:
        return None
    if sys.platform == "linux":
        # These are the kernel's numbers for threads' clocks. `pthread_getcpuclockid` gives the
        # same, but crashes on a thread that has just ended.
        with contextlib.suppress(OSError):
            return [time.clock_gettime_ns(~number << 3 | 6) for number in others if number]
    return object()


class Tracer:
    """A tracer adds up the `costs` of the lines that run in its `tracing` blocks, on one thread.

    Args:
        random_state: It returns a value that changes whenever a random number is drawn.
        collators: The code of the functions that collate, with a name for those that aren't the
            user's.
        on_draw: It is called with the frame as a line that is known to draw begins.
    """

    def __init__(
        self,
        random_state: Callable[[], object],
        collators: Mapping[CodeType, str] | None = None,
        on_draw: Callable[[TracedLine, FrameType], None] = lambda where, frame: None,
    ) -> None:
        self._random_state, self._collators, self._on_draw = random_state, collators or {}, on_draw
        self.costs: dict[TracedLine, LineCost] = {}
        """In the order in which the lines first ran."""
        self._kinds: dict[CodeType, _FrameKind] = {}
        self._cost = self._cost_of(TracedLine())
        self._lines: dict[int, LineCost] = {}
        """The costs of the current function's lines, by number."""
        self._by_function: dict[tuple[CodeType, bool], dict[int, LineCost]] = {}
        self._outer: list[tuple[LineCost, dict[int, LineCost]]] = []
        self._before: tuple[object, object] | None = None
        """While a line is watched for draws, the random state and the other threads before it."""
        self._began = 0.0
        self._clocks = 0.0, 0.0, 0.0

    def trace_lines_of(self, code: CodeType) -> None:
        """Treat a function as the user's."""
        self._kinds[code] = _FrameKind.LINES

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Trace the calls in this block. A debugger's or coverage's tracer is back afterwards."""
        theirs = sys.gettrace()
        self._read_clocks()
        self._begin(self._cost, sys._getframe(), perf_counter())
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(theirs)
            self._end(perf_counter())

    def _cost_of(self, where: TracedLine) -> LineCost:
        if where not in self.costs:
            self.costs[where] = LineCost(where)
        return self.costs[where]

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        kind = self._kinds.get(code)
        if kind is _FrameKind.HIDDEN:
            self._cost.calls += 1
            return None
        now = perf_counter()
        self._end(now)
        if kind is None:
            kind = _kind_of(frame)
            if kind is _FrameKind.HIDDEN and code in self._collators:
                kind = _FrameKind.STEP
            self._kinds[code] = kind
        if kind is _FrameKind.HIDDEN:
            self._begin(self._cost, frame, now)
            return None
        self._outer.append((self._cost, self._lines))
        is_collating = self._cost.where.is_collating or code in self._collators
        if kind is _FrameKind.LINES:
            self._lines = self._by_function.setdefault((code, is_collating), {})
            cost = self._lines.get(frame.f_lineno) or self._new_line(frame, is_collating)
        else:
            frame.f_trace_lines = False
            cost = self._step(frame, is_collating)
        self._begin(cost, frame, now)
        return self._on_event

    def _new_line(self, frame: FrameType, is_collating: bool) -> LineCost:
        code = frame.f_code
        where = TracedLine(
            file=code.co_filename,
            line=frame.f_lineno or code.co_firstlineno,
            function=code.co_qualname,
            first_line=code.co_firstlineno,
            is_collating=is_collating,
        )
        self._lines[frame.f_lineno] = self._cost_of(where)
        return self._lines[frame.f_lineno]

    def _step(self, frame: FrameType, is_collating: bool) -> LineCost:
        code, where = frame.f_code, self._cost.where
        name = self._collators.get(code) or type(frame.f_locals.get("self")).__name__
        if not where.file:
            where = TracedLine(code.co_filename, code.co_firstlineno, "", code.co_firstlineno)
        return self._cost_of(where._replace(step=name, is_collating=is_collating))

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        now = perf_counter()
        self._end(now)
        cost = self._cost
        if event == "line":
            cost = self._lines.get(frame.f_lineno) or self._new_line(frame, cost.where.is_collating)
        elif event == "return":
            cost, self._lines = self._outer.pop()
        self._begin(cost, frame, now, is_entering=event == "line")
        return self._on_event

    def _begin(
        self, cost: LineCost, frame: FrameType, paused: float, is_entering: bool = True
    ) -> None:
        """Start the clock for a line. We have been at work ourselves since `paused`."""
        self._cost = cost
        cost.runs += 1
        if cost.runs <= _LOOKS:
            if not cost.draws:
                threads = _other_threads()
                self._before = self._random_state(), threads
            elif is_entering:
                self._on_draw(cost.where, frame)
        if perf_counter() - paused > _LONG:  # If we lost the core, no line is to blame.
            self._read_clocks()
        self._began = perf_counter()

    def _end(self, now: float) -> None:
        cost, seconds = self._cost, now - self._began
        if seconds > _LONG:
            waited, queued = self._read_clocks()
            # A busy system often takes the core away in that reading, after the line has ended.
            reading = perf_counter() - now
            seconds = max(seconds - max(queued - reading, 0), 0)
            cost.waiting += min(max(waited, 0), seconds)
        cost.seconds += seconds
        if self._before is not None:
            (state, threads), self._before = self._before, None
            # If another thread has run, the draw may be its own.
            if self._random_state() != state and _other_threads() == threads:
                cost.draws = True

    def _read_clocks(self) -> tuple[float, float]:
        """Return the seconds since the last reading that were spent waiting, and in the queue."""
        # The whole process's time, since a line that waits for its own threads is computing.
        clocks = perf_counter(), time.process_time(), _queued_seconds()
        passed, computed, queued = map(operator.sub, clocks, self._clocks)
        self._clocks = clocks
        return passed - computed - queued, queued
