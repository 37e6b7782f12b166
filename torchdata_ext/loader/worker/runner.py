"""Carrying out requests in one process, and retrying or skipping on exceptions."""

import contextlib
import time
from collections.abc import Iterable
from typing import Any

from torchdata_ext.compose.batches import NO_SAMPLE
from torchdata_ext.core.errors import UnsafeDataset
from torchdata_ext.diagnostics.breadcrumb import NUMBER, PHASE, POSITION, Breadcrumb, Phase
from torchdata_ext.diagnostics.exceptions import describe_error, format_error
from torchdata_ext.diagnostics.mismatch import describe_mismatch
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import Config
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
    Snapshot,
)
from torchdata_ext.loader.worker.fetcher import Exhausted, Fetcher, stopped_early
from torchdata_ext.loader.worker.open_files import PositionWatch
from torchdata_ext.loader.worker.progress import MapProgress, Progress
from torchdata_ext.loader.worker.sizes import batch_bytes
from torchdata_ext.loader.worker.stream_progress import StreamProgress
from torchdata_ext.storage import traffic


class Runner:
    """This turns requests into results, with one copy of the dataset."""

    def __init__(
        self,
        config: Config,
        worker: int,
        crumb: Breadcrumb,
        *,
        in_worker: bool,
        shared_files: PositionWatch | None = None,
        loads: LoadedStates | None = None,
    ) -> None:
        self._config, self._crumb, self._shared_files = config, crumb, shared_files
        self._fetcher = Fetcher(config, crumb, in_worker=in_worker)
        self._progress: Progress
        if config.iterable:
            self._progress = StreamProgress(config, worker, self._fetcher, loads or LoadedStates(), in_worker=in_worker)
        else:
            self._progress = MapProgress(config, worker, self._fetcher, in_worker=in_worker)
        self.mark, self.snapshot, self._restore = self._fetcher.mark, self._progress.snapshot, self._progress.go_back
        self._start = EpochStart(0, None, None)
        self.notices, self.gather = self._fetcher.notices, self._fetcher.buffers.gather

    def begin(self, start: EpochStart) -> Ready:
        self._start = start._replace(snapshot=None)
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
                result.samples, result.nbytes = self._fetcher.count, batch_bytes(result.value)
        except Exhausted:
            result.status = EXHAUSTED
        except Exception as error:
            self.record_error(result, error, request)
        self._progress.after_batch(
            request, clean=not (result.faults or request.skipped or request.careful or request.stand_in)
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
            if self._shared_files is not None:  # Also after an error, which another worker's bytes may have caused.
                self._shared_files.check()

    def _run_with_retries(self, request: BatchRequest, result: BatchResult) -> None:
        """Each attempt starts from the same state, so a retried batch equals one that never failed."""
        before = self.snapshot()
        try:
            if request.stand_in and self._start.key is None:
                random_state.seed_from(self._config.base_seed, self._start.epoch, "stand-in", request.number)
                self._attempt(request, result, before._replace(streams=random_state.capture()))
            else:
                self._attempt(request, result, before)
        finally:
            if request.stand_in:
                self._restore(before)

    def _attempt(self, request: BatchRequest, result: BatchResult, before: Snapshot) -> None:
        config = self._config
        may_skip = (
            config.on_error == "skip"
            and not config.iterable
            and (isinstance(request.indices, Iterable) or not config.batched)
        )
        left_out, careful = set(request.skipped), request.careful and may_skip
        first_fault = None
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
                if first_fault is None:
                    first_fault = fault
                elif not may_skip or before.problem or (careful and fault.position == NO_SAMPLE):
                    raise
                elif fault.position == NO_SAMPLE:
                    careful = True
                elif fault.position == first_fault.position:
                    left_out.add(fault.position)
                    result.faults += (fault._replace(action="skipped"),)
                    first_fault, careful = None, len(left_out) > 1
                elif careful:
                    raise  # Failures that move about are no sample's fault.
                else:
                    first_fault, careful = fault, True
                if before.problem:
                    raise
            self._restore(before)
        if first_fault is not None and not result.faults:
            result.faults += (first_fault,)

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
        if request is not None and cells[POSITION] == NO_SAMPLE and type(samples) is list and self._config.batched:
            # Samples may refuse to tell their shapes, or contain themselves. The user's error comes first.
            with contextlib.suppress(Exception):
                indices = None if self._config.iterable else list(request.indices)
                detail = describe_mismatch(samples, indices if len(indices or ()) == len(samples) else None)
        stack = format_error(error)
        source = self._crumb.source()
        name, text = type(error).__name__, describe_error(error)
        return Fault(cells[POSITION], cells[PHASE], source, name, text, stack, detail, action)

    def record_error(self, result: BatchResult, error: Exception, request: BatchRequest | None) -> None:
        result.status, result.value = ERROR, error
        result.faults += (self._fault(error, request, "raised"),)
        self._fetcher.uncollated = None
