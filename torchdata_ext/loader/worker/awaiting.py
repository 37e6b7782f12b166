"""Awaiting the samples of an `async def __getitem__`, several at once.

Event loops outlive batches, epochs and loaders, since a dataset's connections belong to the loop
that made them.
"""

import asyncio
import atexit
import contextlib
import contextvars
import threading
import time
import types
from collections.abc import Coroutine, Generator, Iterator, Sequence
from typing import Any

from torchdata_ext.compose.batch_dataset import NO_SAMPLE
from torchdata_ext.diagnostics.breadcrumb import BEAT, HEARTBEAT, POSITION, Breadcrumb
from torchdata_ext.system.per_process import PerProcess

SampleCoroutine = Coroutine[Any, Any, Any]

# Closing a parent's loop, as collecting it does, would empty the parent's selector too.
_idle_loops = PerProcess(list[asyncio.AbstractEventLoop], keep_inherited=True)


@atexit.register
def _close_loops() -> None:
    loops = _idle_loops.get()
    while loops:
        loops.pop().close()


def _run(work: SampleCoroutine) -> None:
    """Run a coroutine to its end, even from a thread that runs a loop, as a notebook's does."""
    try:
        loop = _idle_loops.get().pop()
    except IndexError:
        loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    try:
        _until_done(loop, task)
    finally:
        if not loop.is_running():  # After Ctrl-C, a sample that blocks may still have it.
            _idle_loops.get().append(loop)
    task.result()


def _until_done(loop: asyncio.AbstractEventLoop, task: asyncio.Task[Any]) -> None:
    def drive() -> None:
        try:
            loop.run_until_complete(asyncio.wait([task]))
        finally:
            if task.cancel():  # Ctrl-C came, and the samples must not go on in a later batch.
                loop.run_until_complete(asyncio.wait([task], timeout=1))

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        helper = None
    else:
        helper = threading.Thread(target=contextvars.copy_context().run, args=(drive,), daemon=True)
    if helper is None:
        return drive()
    helper.start()
    try:
        helper.join()
    except BaseException:
        loop.call_soon_threadsafe(task.cancel)
        raise


def _stack_of(sample: Any) -> str:
    """Return the frames of a coroutine and all that it awaits, in faulthandler's words."""
    lines = []
    while frame := getattr(sample, "cr_frame", None) or getattr(sample, "gi_frame", None):
        lines.append(
            f'File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}'
        )
        sample = getattr(sample, "cr_await", None) or getattr(sample, "gi_yieldfrom", None)
    return "\n".join(lines)


class _AwaitedBatch:
    """The awaiting of one batch's samples, each in a task of its own."""

    def __init__(
        self, samples: Sequence[SampleCoroutine], positions: Sequence[int], crumb: Breadcrumb
    ) -> None:
        self._samples, self._positions, self._crumb = samples, positions, crumb
        self._begun: set[int] = set()
        self._between = positions[0] if len(positions) == 1 else NO_SAMPLE
        self.results: list[Any] = [None] * len(samples)
        self.errors: dict[int, BaseException] = {}

    async def load(self, limit: int) -> None:
        waiting = iter(range(len(self._samples)))
        turns = [self._await_in_turn(waiting) for _ in range(min(limit, len(self._samples)))]
        everything = asyncio.gather(*turns)
        self._crumb.cells[HEARTBEAT] = time.monotonic_ns()
        self._timer = asyncio.get_running_loop().call_later(BEAT, self._beat)
        try:
            await everything
        finally:
            self._timer.cancel()
            self._crumb.note_awaited(NO_SAMPLE, "")

    def _beat(self) -> None:
        """Show that the loop is turning, and note the sample that a timeout would name."""
        if self._begun:
            oldest = min(self._begun)
            self._crumb.note_awaited(self._positions[oldest], _stack_of(self._samples[oldest]))
        self._crumb.cells[HEARTBEAT] = time.monotonic_ns()
        self._timer = asyncio.get_running_loop().call_later(BEAT, self._beat)

    async def _await_in_turn(self, waiting: Iterator[int]) -> None:
        while not self.errors and (number := next(waiting, None)) is not None:
            self._begun.add(number)
            await asyncio.create_task(self._one(number))
            self._begun.remove(number)

    async def _one(self, number: int) -> None:
        try:
            sample, position = self._samples[number], self._positions[number]
            self.results[number] = await self._noting(sample, position)
        except (Exception, SystemExit) as error:
            self.errors[number] = error
        except asyncio.CancelledError as error:  # It is no Exception, and so would end the worker.
            self.errors[number] = RuntimeError(
                "An async __getitem__, or something that it awaited, was cancelled."
            )
            self.errors[number].__cause__ = error

    @types.coroutine
    def _noting(self, sample: SampleCoroutine, position: int) -> Generator[Any, Any, Any]:
        """Await a sample, with its position in the breadcrumb whenever its code runs."""
        cells = self._crumb.cells
        step: Any = sample.send
        value = None
        while True:
            cells[POSITION] = position
            try:
                request = step(value)
            except StopIteration as done:
                return done.value
            finally:
                cells[POSITION] = self._between
            try:
                step, value = sample.send, (yield request)
            except BaseException as error:
                step, value = sample.throw, error


def await_all(
    samples: Sequence[SampleCoroutine], positions: Sequence[int], limit: int, crumb: Breadcrumb
) -> tuple[list[Any], dict[int, BaseException]]:
    """Await up to `limit` samples at once.

    Return their results, and the errors by their place in `samples`.

    No sample is begun after one has failed.
    """
    batch = _AwaitedBatch(samples, positions, crumb)
    try:
        _run(batch.load(limit))
    finally:
        for sample in samples:
            with contextlib.suppress(RuntimeError, ValueError):  # It may be running, after Ctrl-C.
                sample.close()  # Python warns of one that was never awaited.
    return batch.results, batch.errors
