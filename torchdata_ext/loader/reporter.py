"""Building failure reports from what the engine, a worker's blackbox and the system know."""

import contextlib
import functools
import importlib.metadata
import platform
import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext.compose.batch_dataset import NO_SAMPLE
from torchdata_ext.core.display import listing, printable
from torchdata_ext.diagnostics import causes
from torchdata_ext.diagnostics.blackbox import Scene
from torchdata_ext.diagnostics.breadcrumb import NUMBER, PHASE, POSITION, Phase
from torchdata_ext.diagnostics.report import FailureReport
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.cursors import Cursor, batches_asked
from torchdata_ext.loader.process import WorkerProcess
from torchdata_ext.loader.scheduler import CrashSite, Task
from torchdata_ext.loader.transport.messages import EpochStart, Fault
from torchdata_ext.loader.user_state import encode_streams


@functools.cache
def versions() -> dict[str, str]:
    try:
        ours = importlib.metadata.version("torchdata_ext")
    except importlib.metadata.PackageNotFoundError:
        ours = "not installed"
    found = {
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "NumPy": np.__version__,
    }
    return {name: str(version) for name, version in {**found, "torchdata_ext": ours}.items()}


class Finding(NamedTuple):
    """The report on a dead or hung worker, with what the scheduler needs to know of it."""

    report: FailureReport
    site: CrashSite | None  # None if the worker wasn't on a batch.
    starting: bool


class Reporter:
    """This writes the failure reports of one epoch."""

    def __init__(self, config: Config, start: EpochStart) -> None:
        self._config, self._start = config, start

    def _base(
        self, cause: causes.Cause, event: str, phase: int, handle: WorkerProcess | None
    ) -> FailureReport:
        report = FailureReport(
            kind=cause.kind,
            event=event,
            cause=cause.text,
            advice=cause.advice,
            phase=Phase(phase).text,
            epoch=self._start.epoch,
            versions=dict(versions()),
        )
        if handle is None:
            return report
        memory = handle.evidence.memory.resident if handle.evidence.memory else None
        return replace(
            report,
            worker=handle.number,
            pid=handle.pid,
            start_method=handle.start_method,
            memory=memory,
        )

    def _with_task(
        self, report: FailureReport, task: Task, position: int, before: Cursor | None
    ) -> FailureReport:
        config, key = self._config, self._start.key
        indices = None
        if not config.iterable:
            indices = [task.indices]
            # __getitems__ may take any object, such as a slice.
            with contextlib.suppress(Exception):
                given = task.indices if config.batched else [task.indices]
                indices = [_plain(index) for index in given]
        replay = {
            "base_seed": config.base_seed,
            "key": key and list(key),
            "streams": before and encode_streams(before.streams),
            "asked": batches_asked(before),
            "skipped": list(task.skipped),
        }
        index = indices[position] if indices and 0 <= position < len(indices) else None
        return replace(report, batch=task.number, indices=indices, index=index, replay=replay)

    def fault(
        self, fault: Fault, task: Task, handle: WorkerProcess | None, before: Cursor | None
    ) -> FailureReport:
        start_method = handle.start_method if handle else None
        cause = causes.explain_exception(fault.error, fault.detail, start_method)
        report = self._base(cause, f"raised {fault.type_name}", fault.phase, handle)
        report = replace(
            report, action=fault.action, source=fault.source, stack=fault.stack.rstrip()
        )
        if fault.phase < Phase.LOAD:
            return report
        return self._with_task(report, task, fault.position, before)

    def death(self, handle: WorkerProcess, task: Task | None, before: Cursor | None) -> Finding:
        handle.wait_for_exit(time.monotonic() + 0.5)
        code = handle.exit_code
        if code is None:
            event = "closed its connection"
            cause = causes.Cause(
                "exit", "Code in the worker probably closed descriptors that weren't its own.", ""
            )
        else:
            handle.stderr.finish()
            starting = handle.blackbox.breadcrumb().cells[PHASE] == Phase.START
            event = causes.describe_exit(code)
            cause = causes.explain_death(
                code, handle.evidence, handle.stderr.tail(), starting=starting
            )
        return self._finding(handle, task, before, cause, event, handle.blackbox.after_death())

    def hang(
        self, handle: WorkerProcess, task: Task | None, before: Cursor | None, seconds: float
    ) -> Finding:
        cause, scene = handle.blackbox.during_hang(handle.pid, handle.evidence)
        return self._finding(handle, task, before, cause, f"gave no batch for {seconds:g} s", scene)

    def _finding(
        self,
        handle: WorkerProcess,
        task: Task | None,
        before: Cursor | None,
        cause: causes.Cause,
        event: str,
        scene: Scene,
    ) -> Finding:
        crumb, stack = scene
        phase, position = crumb.cells[PHASE], crumb.cells[POSITION]
        report = self._base(cause, event, phase, handle)
        report = replace(
            report, stack=stack, stderr=handle.stderr.tail(), exit_code=handle.exit_code
        )
        if task is None or phase < Phase.LOAD or crumb.cells[NUMBER] != task.number:
            return Finding(report, site=None, starting=phase < Phase.IDLE)
        report = self._with_task(replace(report, source=crumb.source()), task, position, before)
        if cause.kind in causes.ENVIRONMENT:
            position = NO_SAMPLE
        return Finding(report, site=CrashSite(task.number, position), starting=False)


def _plain(index: Any) -> Any:
    """Return an index as a Python number if it is a scalar, which prints awkwardly."""
    if isinstance(index, np.generic | torch.Tensor) and index.ndim == 0:
        return index.item()
    return index


def exception_context(report: FailureReport, fault: Fault) -> str:
    """Return what an exception gains: the sample, its source, and what more we can tell."""
    if report.batch is None:
        text = "This happened while the worker was starting."
    else:
        text = f"This happened while {report.phase} {report._subject}"
        if report.index is not None:
            text += f", in batch {report.batch}"
        elif report.indices:
            text += f", samples {listing(report.indices, len(report.indices))}"
        text += "."
    return printable(" ".join(filter(None, [text, fault.detail, report.advice])))
