"""Carrying out requests in one process, and retrying or skipping on exceptions."""

import contextlib
import enum
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torchdata_ext.compose.batch_dataset import NO_SAMPLE
from torchdata_ext.core.errors import UnsafeDataset
from torchdata_ext.diagnostics.breadcrumb import NUMBER, PHASE, POSITION, Breadcrumb, Phase
from torchdata_ext.diagnostics.exceptions import describe_error, describe_mismatch, format_error
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.cursors import Cursor
from torchdata_ext.loader.transport.messages import (
    BATCH,
    EMPTY,
    ERROR,
    EXHAUSTED,
    BatchRequest,
    BatchResult,
    EpochStart,
    Fault,
    LoadedStates,
    Ready,
)
from torchdata_ext.loader.worker.fetcher import (
    Exhausted,
    Fetcher,
    MapFetcher,
    StreamFetcher,
    stopped_early,
)
from torchdata_ext.loader.worker.open_files import FileCheck
from torchdata_ext.loader.worker.progress import MapProgress, Progress
from torchdata_ext.loader.worker.stream_progress import StreamProgress
from torchdata_ext.storage import traffic


class _RetryStep(enum.Enum):
    """What follows an exception in a batch."""

    RETRY = "Load the batch again."
    SKIP = "Load it again without the sample that failed."
    PROBE = "Load its samples one by one, to find the bad ones."
    RAISE = "Give up."


def _next_step(fault: Fault, suspect: Fault | None, *, may_skip: bool, careful: bool) -> _RetryStep:
    """Decide by the first rule that applies. `careful` means that the samples have been probed."""
    if suspect is None:
        return _RetryStep.RETRY
    if not may_skip:
        return _RetryStep.RAISE
    if fault.position == suspect.position != NO_SAMPLE:
        return _RetryStep.SKIP
    if careful:  # A failure that moves about, or names no sample, is no sample's fault.
        return _RetryStep.RAISE
    return _RetryStep.PROBE


class Runner:
    """This turns requests into results, with one copy of the dataset."""

    def __init__(
        self,
        config: Config,
        worker: int,
        crumb: Breadcrumb,
        *,
        in_worker: bool,
        file_checks: Sequence[FileCheck] = (),
        loads: LoadedStates | None = None,
    ) -> None:
        self._config, self._crumb, self._file_checks = config, crumb, file_checks
        self._fetcher: Fetcher
        self._progress: Progress[Any]
        if config.iterable:
            self._fetcher = stream = StreamFetcher(config, crumb, in_worker=in_worker)
            loads = loads or LoadedStates()
            self._progress = StreamProgress(config, worker, stream, loads, in_worker=in_worker)
        else:
            self._fetcher = MapFetcher(config, crumb, in_worker=in_worker)
            self._progress = MapProgress(config, self._fetcher, in_worker=in_worker)
        self.mark = self._fetcher.mark
        self.cursor: Callable[[], Cursor] = self._progress.cursor
        self._restore: Callable[[Any], None] = self._progress.go_back
        self._start = EpochStart(epoch=0)
        self.notices, self.gather = self._fetcher.notices, self._fetcher.buffers.gather

    def begin(self, start: EpochStart) -> Ready:
        self._start = start._replace(cursor=None)
        self._progress.catch_up(start)
        self._progress.begin(start)
        return Ready(self.recoverable)

    @property
    def recoverable(self) -> bool:
        return self._progress.recoverable

    def run(self, request: BatchRequest) -> BatchResult:
        began, before = time.perf_counter(), traffic.total
        self._crumb.cells[NUMBER] = request.number
        result = BatchResult(BATCH)
        try:
            if self._config.on_error == "raise" or not self.recoverable:
                result.value = self._fetch(request, None)
            else:
                self._run_with_retries(request, result)
            if result.status is BATCH:
                result.samples = self._fetcher.count
        except Exhausted:
            result.status = EXHAUSTED
        except Exception as error:
            self.record_error(result, error, request)
        self._progress.after_batch(
            request,
            clean=not (result.faults or request.skipped or request.careful or request.stand_in),
        )
        if self.notices:
            result.notices = tuple(self.notices)
            self.notices.clear()
        result.began, result.seconds = began, time.perf_counter() - began
        if traffic.total is not before:
            result.traffic = tuple(traffic.total.plus(before, -1))
        return result

    def refuse(self, request: BatchRequest, error: Exception) -> BatchResult:
        """Answer a request whose indices couldn't be unpickled."""
        result = BatchResult(ERROR)
        self.record_error(result, error, None)
        self._progress.after_batch(request, clean=False)
        return result

    def _fetch(self, request: BatchRequest, positions: list[int] | None) -> Any:
        try:
            return self._progress.fetch(request, positions)
        except StopIteration as error:
            raise stopped_early() from error
        finally:
            # Also after an error, which another worker's bytes may have caused.
            for check in self._file_checks:
                check()

    def _run_with_retries(self, request: BatchRequest, result: BatchResult) -> None:
        """Start each attempt from one state, so that a retried batch is as if it never failed."""
        before = self.cursor()
        try:
            if request.stand_in and self._start.key is None:
                random_state.seed_from(
                    self._config.base_seed,
                    self._start.epoch,
                    "stand-in",
                    request.number,
                )
                self._attempt(request, result, before._replace(streams=random_state.capture()))
            else:
                self._attempt(request, result, before)
        finally:
            if request.stand_in:
                self._restore(before)

    def _attempt(self, request: BatchRequest, result: BatchResult, before: Cursor) -> None:
        """Load a batch until it works, leaving out each sample that is proved bad, or raise."""
        config = self._config
        has_samples = isinstance(request.indices, Iterable) or not config.batched
        may_skip = config.on_error == "skip" and not config.iterable and has_samples
        left_out, careful = set(request.skipped), request.careful and may_skip
        suspect: Fault | None = None  # A failure that has been seen once.
        while True:
            if careful:
                self._probe(request, left_out, result)
                self._restore(before)
            positions = self._positions(request, left_out) if left_out else None
            if positions == []:
                result.status = EMPTY
                break
            try:
                result.value = self._fetch(request, positions)
                break
            except (Exhausted, UnsafeDataset):
                raise
            except Exception as error:
                fault = self._fault(error, request, "retried")
                if before.problem:  # Without its state, the dataset can't go back.
                    raise
                match _next_step(fault, suspect, may_skip=may_skip, careful=careful):
                    case _RetryStep.RAISE:
                        raise
                    case _RetryStep.RETRY:
                        suspect = fault
                    case _RetryStep.PROBE:
                        careful = True
                        if fault.position != NO_SAMPLE:
                            suspect = fault
                    case _RetryStep.SKIP:
                        left_out.add(fault.position)
                        result.faults += (fault._replace(action="skipped"),)
                        suspect = None
                        careful = len(left_out) > 1  # With many bad samples, probing is quicker.
            self._restore(before)
        if suspect is not None and not result.faults:
            result.faults += (suspect,)

    def _positions(self, request: BatchRequest, left_out: set[int]) -> list[int]:
        size = len(list(request.indices)) if self._config.batched else 1
        return [position for position in range(size) if position not in left_out]

    def _probe(self, request: BatchRequest, left_out: set[int], result: BatchResult) -> None:
        """Leave out each sample that fails twice on its own."""
        for position in self._positions(request, left_out):
            for last_try in (False, True):
                try:
                    self._fetch(request, [position])
                    break
                except UnsafeDataset:
                    raise
                except Exception as error:
                    fault = self._fault(error, request, "skipped")
                    # A collate function may simply refuse a batch of one.
                    if last_try and (fault.phase == Phase.LOAD or fault.position == position):
                        left_out.add(position)
                        result.faults += (fault._replace(position=position),)

    def _fault(self, error: BaseException, request: BatchRequest | None, action: str) -> Fault:
        cells = self._crumb.cells
        samples = self._fetcher.uncollated
        detail = None
        in_collation = cells[POSITION] == NO_SAMPLE and type(samples) is list
        if request is not None and in_collation and self._config.batched:
            # Samples may refuse to tell their shapes, or contain themselves. The user's error comes
            # first.
            with contextlib.suppress(Exception):
                indices = None if self._config.iterable else list(request.indices)
                detail = describe_mismatch(
                    samples,
                    indices if len(indices or ()) == len(samples) else None,
                )
        return Fault(
            position=cells[POSITION],
            phase=cells[PHASE],
            source=self._crumb.source(),
            type_name=type(error).__name__,
            error=describe_error(error),
            stack=format_error(error),
            detail=detail,
            action=action,
        )

    def record_error(
        self,
        result: BatchResult,
        error: Exception,
        request: BatchRequest | None,
    ) -> None:
        result.status, result.value = ERROR, error
        result.faults += (self._fault(error, request, "raised"),)
        self._fetcher.uncollated = None
