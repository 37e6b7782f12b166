"""What runs in the profiled worker: it traces each batch, and sends the sums with the reply."""

import dis
import functools
import inspect
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torchdata_ext.compat import torch_private
from torchdata_ext.compose.batch_dataset import takes_pending
from torchdata_ext.compose.nesting import holds_ours
from torchdata_ext.compose.tree import named_leaves
from torchdata_ext.diagnostics.tracer import TracedLine, Tracer
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.transport.messages import BatchResult, Notice
from torchdata_ext.loader.worker.collate import collate
from torchdata_ext.loader.worker.generators import state_reader

_KIND = "profile"
_TURNS = 2000
_FRAMES = 6  # In which to look for the sample's data.
_DATA_FROM = 1024  # Fewer bytes are more likely a transform's parameters.


class LineSums(NamedTuple):
    """These are one line's figures."""

    where: TracedLine
    seconds: float = 0.0
    waiting: float = 0.0
    tracing: float = 0.0
    """What tracing would have added to `seconds` in typical code."""
    draws: bool = False
    live_bytes: Sequence[int] = ()
    """For a line that draws, the size of the data that it and the later lines still needed."""


def sums_in(result: BatchResult) -> list[LineSums] | float:
    """Return what a probe has sent with a batch.

    That is its lines in the order in which they first ran, or if it wasn't traced, the seconds for
    which it computed.
    """
    sent = json.loads(next(notice.text for notice in result.notices if notice.kind == _KIND))
    if isinstance(sent, float):
        return sent
    return [LineSums(TracedLine(*where), *rest) for where, *rest in sent]


def _loop() -> None:
    total = 0
    for number in range(_TURNS):
        total += number * number


def _calls() -> None:
    """Run some ordinary functions of the standard library."""
    for number in range(_TURNS // 10):
        PurePosixPath("data", f"{number}.jpg").with_suffix(".txt")


def _cost_of_tracing(work: Callable[[], None], *, by_line: bool) -> float:
    """Return the seconds that tracing adds to each line, or else to each call in a library."""
    plain, traced = [], []
    tracer = Tracer(lambda: None)
    if by_line:
        tracer.trace_lines_of(work.__code__)
    for _ in range(7):
        began = time.perf_counter()
        work()
        plain.append(time.perf_counter() - began)
        before = sum(cost.seconds for cost in tracer.costs.values())
        with tracer.tracing():
            work()
        traced.append(sum(cost.seconds for cost in tracer.costs.values()) - before)
    events = sum(cost.runs + cost.calls for cost in tracer.costs.values()) / len(traced)
    return max(statistics.median(traced) - statistics.median(plain), 0) / events


def _collators(config: Config) -> dict[CodeType, str]:
    function = config.collate_fn
    if torch_private.is_stock_collate(function):
        return {collate.__code__: "default_collate"}
    if takes_pending(function) and holds_ours(config.dataset):
        return {}  # It reads the samples too.
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    if not inspect.isroutine(function):
        function = getattr(function, "forward", type(function).__call__)
    code = getattr(function, "__code__", None)
    return {} if code is None else {code: name}


def _bytes_in(value: Any) -> int:
    total, image = 0, sys.modules.get("PIL.Image")
    for _, leaf in named_leaves(value, stop=lambda one: isinstance(one, list) and len(one) > 64):
        if image is not None and isinstance(leaf, image.Image):
            total += leaf.width * leaf.height * len(leaf.getbands())
        elif isinstance(leaf, str | bytes):
            total += len(leaf)
        elif isinstance(leaf, list):
            total += len(leaf) * max(_bytes_in(leaf[0]), 6)
        elif type(getattr(leaf, "nbytes", None)) is int:
            total += leaf.nbytes
    return total


@functools.cache
def _needed_from(code: CodeType, line: int) -> set[str]:
    """Return the variables that a function reads from this line on."""
    names: set[object] = set()
    for instruction in dis.get_instructions(code):
        own_line = instruction.positions and instruction.positions.lineno
        if "LOAD" in instruction.opname and (own_line or 0) >= line:
            value = instruction.argval
            names.update(value if isinstance(value, tuple) else [value])
    return {name for name in (*code.co_varnames, *code.co_cellvars) if name in names} - {"self"}


def _live_bytes(frame: FrameType | None) -> int:
    """Estimate what a cache would hold if it ended here. A helper may have no data of its own."""
    most = 0
    for _ in range(_FRAMES):
        if frame is None or str(frame.f_globals.get("__name__")).startswith("torchdata_ext.loader"):
            break
        names, variables = _needed_from(frame.f_code, frame.f_lineno), frame.f_locals
        values = {id(variables[name]): variables[name] for name in names if name in variables}
        most = max(most, sum(map(_bytes_in, values.values())))
        if most >= _DATA_FROM:
            break
        frame = frame.f_back
    return most


class Probe:
    """A probe is a worker's `observer`. It sets itself up at the first batch.

    After the first two batches, every other one is not traced. Those show what tracing adds.
    """

    def __init__(self) -> None:
        self._tracer: Tracer | None = None
        self._per_line = self._per_call = 0.0
        self._batches = 0
        self._live_bytes: dict[TracedLine, list[int]] = defaultdict(list)
        self._runs: dict[TracedLine, int] = {}

    def _note_size(self, where: TracedLine, frame: FrameType) -> None:
        try:
            self._live_bytes[where].append(_live_bytes(frame))
        except Exception:  # A user's object may refuse any question.
            return

    def __call__(self, config: Config, load: Callable[[], BatchResult]) -> BatchResult:
        if self._tracer is None:
            self._per_line = _cost_of_tracing(_loop, by_line=True)
            self._per_call = _cost_of_tracing(_calls, by_line=False)
            roots = {"dataset": config.dataset, "collate_fn": config.collate_fn}
            self._tracer = Tracer(state_reader(roots), _collators(config), self._note_size)
        self._batches += 1
        sums: list[LineSums] | float
        if self._batches > 2 and self._batches % 2:
            began = time.process_time()
            result = load()
            sums = time.process_time() - began
        else:
            with self._tracer.tracing():
                result = load()
            sums = self._take_sums(self._tracer)
        result.notices += (Notice(_KIND, json.dumps(sums)),)
        return result

    def _take_sums(self, tracer: Tracer) -> list[LineSums]:
        sums = []
        for where, cost in tracer.costs.items():
            runs, self._runs[where] = cost.runs - self._runs.get(where, 0), cost.runs
            tracing = runs * self._per_line + cost.calls * self._per_call
            sizes = self._live_bytes.pop(where, [])
            sums.append(LineSums(where, cost.seconds, cost.waiting, tracing, cost.draws, sizes))
            cost.seconds = cost.waiting = cost.calls = 0
        return sums
