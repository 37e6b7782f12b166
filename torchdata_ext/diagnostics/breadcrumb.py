"""A few words of shared memory in which a worker notes what it is doing. They survive any death."""

import enum
import threading
from typing import Any, NamedTuple

MAX_THREADS = 512
"""The most threads on which one worker loads samples."""

PHASE, NUMBER, POSITION, DUMPS_STACKS, _MARK_NUMBER, _MARK_POSITION, _ROW, _TEXT_LENGTH = range(8)
HEARTBEAT, _AWAITED, _AWAITED_LENGTH, _FIRST_THREAD = range(8, 12)

# The cells come first, then the stack of an awaited sample, and then the text of a mark.
_AWAITED_STACK = 8 * (_FIRST_THREAD + 3 * MAX_THREADS)
_TEXT = _AWAITED_STACK + 4096
SIZE = 6 * 4096

IDLE_THREAD = -1
BEAT = 0.05
"""Seconds between the signs of life of a worker whose samples overlap."""


class Phase(enum.IntEnum):
    """A phase is what a worker is doing at one moment, from starting up to sending a batch."""

    START = 0
    INIT = 1
    IDLE = 2
    LOAD = 3
    COLLATE = 4
    SEND = 5

    @property
    def text(self) -> str:
        return ("starting", "initialising", "idle", "loading", "collating", "sending")[self]


class SampleThread(NamedTuple):
    """This is one of the threads on which a worker loads samples at once."""

    position: int  # Of its sample in the batch, or IDLE_THREAD.
    ident: int  # The thread's name in Python's stack dumps.
    native_id: int  # Its name in /proc.


class Breadcrumb:
    """In this shared memory a worker notes its phase, batch, sample and file as it goes.

    The worker writes it, and the training process reads it after the worker has died or hung.
    """

    def __init__(self, buffer: Any = None) -> None:
        self._bytes = memoryview(bytearray(SIZE) if buffer is None else buffer)
        self.cells = self._bytes[:_AWAITED_STACK].cast("q")
        """Written directly, since a method call would cost more than the store."""
        self._place: tuple[str, str] | None = None

    def mark(self, path: str, unit: str, number: int) -> None:
        """Note the place that the current sample is read from, such as `(path, "row", 17)`."""
        cells = self.cells
        if (path, unit) != self._place:
            text = b""
            if path:
                text = f"{path}, {unit}".encode(errors="surrogateescape")[_TEXT - SIZE :]
            cells[_TEXT_LENGTH] = 0
            self._bytes[_TEXT : _TEXT + len(text)] = text
            cells[_TEXT_LENGTH] = len(text)
            self._place = path, unit
        cells[_ROW] = number
        cells[_MARK_NUMBER] = cells[NUMBER]
        cells[_MARK_POSITION] = cells[POSITION]

    def source(self) -> str | None:
        """Return the last marked place as text, or None unless it is the current sample's."""
        cells = self.cells
        if not cells[_TEXT_LENGTH] or cells[PHASE] not in (Phase.LOAD, Phase.COLLATE):
            return None
        if (cells[_MARK_NUMBER], cells[_MARK_POSITION]) != (cells[NUMBER], cells[POSITION]):
            return None
        text = bytes(self._bytes[_TEXT : _TEXT + cells[_TEXT_LENGTH]]).decode(errors="replace")
        return f"{text} {cells[_ROW]}"

    def register_thread(self, number: int) -> int:
        """Register the calling thread, and return the cell for its sample's position."""
        cells, cell = self.cells, _FIRST_THREAD + 3 * number
        cells[cell] = IDLE_THREAD
        cells[cell + 1] = threading.get_ident()
        cells[cell + 2] = threading.get_native_id()
        return cell

    def sample_threads(self) -> list[SampleThread]:
        cells = self.cells[_FIRST_THREAD:].tolist()
        return [
            SampleThread(*cells[start : start + 3])
            for start in range(0, len(cells), 3)
            if cells[start + 1]
        ]

    def note_awaited(self, position: int, stack: str) -> None:
        """Note the async sample that has waited longest, which no dump of threads shows.

        No stack means no sample.
        """
        text = stack.encode(errors="replace")[_AWAITED_STACK - _TEXT :]
        self.cells[_AWAITED_LENGTH] = 0
        self._bytes[_AWAITED_STACK : _AWAITED_STACK + len(text)] = text
        self.cells[_AWAITED] = position
        self.cells[_AWAITED_LENGTH] = len(text)

    def awaited(self) -> tuple[int, str] | None:
        """Return what `note_awaited` was last told, if that was a sample."""
        text = bytes(self._bytes[_AWAITED_STACK : _AWAITED_STACK + self.cells[_AWAITED_LENGTH]])
        if text:
            return self.cells[_AWAITED], text.decode(errors="replace")
        return None
