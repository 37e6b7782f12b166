"""Carrying out orders in one process, and retrying or skipping on exceptions."""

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
from torchdata_ext.loader.transport.records import Fault, Job, Order, Outcome, Ready, Snapshot, Start, Status
from torchdata_ext.loader.worker.fetcher import Exhausted, Fetcher, stopped_early
from torchdata_ext.loader.worker.open_files import PositionWatch
from torchdata_ext.loader.worker.progress import MapProgress
from torchdata_ext.loader.worker.sizes import batch_bytes
from torchdata_ext.loader.worker.stream_progress import StreamProgress
from torchdata_ext.storage import traffic


class Runner:
    """This turns orders into outcomes, with one copy of the dataset."""

    def __init__(
        self, job: Job, worker: int, crumb: Breadcrumb, *, in_worker: bool, shared_files: PositionWatch | None = None
    ) -> None:
        self._job, self._crumb, self._shared_files = job, crumb, shared_files
        self._fetcher = Fetcher(job, crumb, in_worker=in_worker)
        self._progress = (StreamProgress if job.iterable else MapProgress)(
            job, worker, self._fetcher, in_worker=in_worker
        )
        self.mark, self.snapshot, self._restore = self._fetcher.mark, self._progress.snapshot, self._progress.go_back
        self._start = Start(0, None, None)
        self.notices, self.gather = self._fetcher.notices, self._fetcher.buffers.gather

    def begin(self, start: Start) -> Ready:
        self._start = start._replace(snapshot=None)
        self._progress.catch_up(start)
        self._progress.begin(start)
        return Ready(self.recoverable)

    @property
    def recoverable(self) -> bool:
        return self._progress.recoverable

    def run(self, order: Order) -> Outcome:
        began, before = time.perf_counter(), traffic.total
        self._crumb.cells[NUMBER] = order.number
        outcome = Outcome(Status.BATCH)
        try:
            if self._job.on_error == "raise" or not self.recoverable:
                outcome.value = self._fetch(order, None)
            else:
                self._run_with_retries(order, outcome)
            if outcome.status is Status.BATCH:
                outcome.samples, outcome.nbytes = self._fetcher.count, batch_bytes(outcome.value)
        except Exhausted:
            outcome.status = Status.EXHAUSTED
        except Exception as error:
            self.record_error(outcome, error, order)
        self._progress.after_batch(
            order, clean=not (outcome.faults or order.skipped or order.careful or order.stand_in)
        )
        if self.notices:
            outcome.notices = tuple(self.notices)
            self.notices.clear()
        outcome.began, outcome.seconds = began, time.perf_counter() - began
        if traffic.total is not before:
            outcome.traffic = tuple(traffic.total.plus(before, -1))
        return outcome

    def refuse(self, order: Order, error: Exception) -> Outcome:
        """Answer an order whose indices couldn't be unpickled."""
        outcome = Outcome(Status.ERROR)
        self.record_error(outcome, error, None)
        self._progress.after_batch(order, clean=False)
        return outcome

    def _fetch(self, order: Order, positions: list[int] | None) -> Any:
        try:
            return self._progress.fetch(order, positions)
        except StopIteration as error:
            raise stopped_early() from error
        finally:
            if self._shared_files is not None:  # Also after an error, which another worker's bytes may have caused.
                self._shared_files.check()

    def _run_with_retries(self, order: Order, outcome: Outcome) -> None:
        """Each attempt starts from the same state, so a retried batch equals one that never failed."""
        before = self.snapshot()
        try:
            if order.stand_in and self._start.key is None:
                random_state.seed_from(self._job.base_seed, self._start.epoch, "stand-in", order.number)
                self._attempt(order, outcome, before._replace(streams=random_state.capture()))
            else:
                self._attempt(order, outcome, before)
        finally:
            if order.stand_in:
                self._restore(before)

    def _attempt(self, order: Order, outcome: Outcome, before: Snapshot) -> None:
        job = self._job
        may_skip = (
            job.on_error == "skip" and not job.iterable and (isinstance(order.indices, Iterable) or not job.batched)
        )
        left_out, careful = set(order.skipped), order.careful and may_skip
        first_fault = None
        while True:
            if careful:
                self._probe(order, left_out, outcome)
                self._restore(before)
            positions = self._positions(order, left_out) if left_out else None
            if positions == []:
                outcome.status = Status.EMPTY
                break
            try:
                outcome.value = self._fetch(order, positions)
                break
            except (Exhausted, UnsafeDataset):
                raise
            except Exception as error:
                fault = self._fault(error, order, "retried")
                if first_fault is None:
                    first_fault = fault
                elif not may_skip or before.problem or (careful and fault.position == NO_SAMPLE):
                    raise
                elif fault.position == NO_SAMPLE:
                    careful = True
                elif fault.position == first_fault.position:
                    left_out.add(fault.position)
                    outcome.faults.append(fault._replace(action="skipped"))
                    first_fault, careful = None, len(left_out) > 1
                elif careful:
                    raise  # Failures that move about are no sample's fault.
                else:
                    first_fault, careful = fault, True
                if before.problem:
                    raise
            self._restore(before)
        if first_fault is not None and not outcome.faults:
            outcome.faults.append(first_fault)

    def _positions(self, order: Order, left_out: set[int]) -> list[int]:
        size = len(list(order.indices)) if self._job.batched else 1
        return [position for position in range(size) if position not in left_out]

    def _probe(self, order: Order, left_out: set[int], outcome: Outcome) -> None:
        """Leave out each sample that fails twice on its own."""
        for position in self._positions(order, left_out):
            for last_try in (False, True):
                try:
                    self._fetch(order, [position])
                    break
                except UnsafeDataset:
                    raise
                except Exception as error:
                    fault = self._fault(error, order, "skipped")
                    # A collate function may simply refuse a batch of one.
                    if last_try and (fault.phase == Phase.LOAD or fault.position == position):
                        left_out.add(position)
                        outcome.faults.append(fault._replace(position=position))

    def _fault(self, error: BaseException, order: Order | None, action: str) -> Fault:
        cells = self._crumb.cells
        samples = self._fetcher.uncollated
        detail = None
        if order is not None and cells[POSITION] == NO_SAMPLE and type(samples) is list and self._job.batched:
            # Samples may refuse to tell their shapes, or contain themselves. The user's error comes first.
            with contextlib.suppress(Exception):
                indices = None if self._job.iterable else list(order.indices)
                detail = describe_mismatch(samples, indices if len(indices or ()) == len(samples) else None)
        stack = format_error(error)
        source = self._crumb.source()
        name, text = type(error).__name__, describe_error(error)
        return Fault(cells[POSITION], cells[PHASE], source, name, text, stack, detail, action)

    def record_error(self, outcome: Outcome, error: Exception, order: Order | None) -> None:
        outcome.status, outcome.value = Status.ERROR, error
        outcome.faults.append(self._fault(error, order, "raised"))
        self._fetcher.uncollated = None
