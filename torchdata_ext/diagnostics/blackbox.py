"""A worker's flight recorder, which holds its breadcrumb and its stack dumps, and what they show.

If a worker was loading several samples at once, naming the wrong one could get a good sample
skipped, so in doubt we name none. `diagnose` and `on_error="skip"` then load them one at a time.
"""

import contextlib
import faulthandler
import mmap
import os
import re
import signal
import time
import traceback
from typing import NamedTuple

from torchdata_ext.compose.batch_dataset import NO_SAMPLE
from torchdata_ext.diagnostics import breadcrumb, system
from torchdata_ext.diagnostics.breadcrumb import (
    BEAT,
    HEARTBEAT,
    IDLE_THREAD,
    POSITION,
    Breadcrumb,
    SampleThread,
)
from torchdata_ext.diagnostics.causes import Cause, Evidence, explain_hang
from torchdata_ext.diagnostics.scratch import ScratchFile

# Schedulers use SIGUSR1 and SIGUSR2, so we prefer a real-time signal. Windows has neither.
_DUMP_SIGNAL: int | None = getattr(signal, "SIGUSR2", None)
if hasattr(signal, "SIGRTMIN"):
    _DUMP_SIGNAL = signal.SIGRTMIN + 7


class Suspect(NamedTuple):
    """A suspect is a sample's position, with its own thread or its awaiting stack, if any."""

    position: int
    thread: SampleThread | None = None
    stack: str = ""


def _thread_of(block: str) -> int | None:
    """Return the thread that one block of faulthandler's dump describes."""
    match = re.match(r"(?:Current t|T)hread (0x\w+)", block)
    return int(match[1], 16) if match else None


def _busy(crumb: Breadcrumb) -> list[SampleThread]:
    """Return the sample threads that are on a sample.

    Samples start in order, so the first has been at it longest.
    """
    return sorted(thread for thread in crumb.sample_threads() if thread.position != IDLE_THREAD)


def _only(sample_threads: list[SampleThread]) -> Suspect:
    if len(sample_threads) == 1:
        return Suspect(sample_threads[0].position, sample_threads[0])
    return Suspect(NO_SAMPLE)


def _suspect_of_death(crumb: Breadcrumb, dump: str) -> Suspect:
    """Return the sample whose thread crashed, or else the only one that was being loaded."""
    busy = _busy(crumb)
    if not busy:
        return Suspect(crumb.cells[POSITION])
    crashed = {_thread_of(line) for line in dump.splitlines() if line.startswith("Current thread")}
    return _only([thread for thread in busy if thread.ident in crashed] or busy)


def _suspect_of_hang(crumb: Breadcrumb, pid: int) -> Suspect:
    """Return the sample that has waited longest, or the one that keeps all others from running."""
    position, busy = crumb.cells[POSITION], _busy(crumb)
    beating = time.monotonic_ns() - crumb.cells[HEARTBEAT] < 3e9 * BEAT
    if not busy:
        awaited = crumb.awaited()
        # An async sample that is running in a frozen worker is what blocks the event loop.
        if awaited and (beating or position == NO_SAMPLE):
            return Suspect(position=awaited[0], stack=awaited[1])
        return Suspect(position)
    if beating or len(busy) == 1:
        return _only(busy[:1])
    # One thread holds the GIL. Those that wait for it wake every 5 ms to ask again, and the holder
    # never does.
    before = [system.wakeups(pid, thread.native_id) for thread in busy]
    time.sleep(2 * BEAT)
    still = [
        thread
        for thread, count in zip(busy, before, strict=True)
        if system.wakeups(pid, thread.native_id) == count
    ]
    return _only(still)


class Scene(NamedTuple):
    """A scene is a dead or hung worker's breadcrumb, and the stack of the sample in it."""

    crumb: Breadcrumb
    stack: str


class Blackbox:
    """A worker notes in this file what it is doing, for the training process to read later."""

    def __init__(self, *, portable: bool, engine_folder: str) -> None:
        """Stacks leave out the frames of files in `engine_folder`, and all that called them."""
        self._engine_folder = os.path.join(engine_folder, "")
        # The breadcrumb fills the start of the log, and stack dumps follow it.
        self._log = ScratchFile.create(portable=portable)
        self._log_read = breadcrumb.SIZE
        try:
            self._log.write(bytes(breadcrumb.SIZE))
        except OSError:
            self.close()
            raise

    def start_recording(self) -> Breadcrumb:
        """Begin to record. The worker calls this."""
        crumb = Breadcrumb(mmap.mmap(self._log.fd, breadcrumb.SIZE))
        faulthandler.disable()  # If the parent enabled it, enabling it again changes nothing.
        faulthandler.enable(self._log.fd)
        if _DUMP_SIGNAL is not None:
            faulthandler.register(_DUMP_SIGNAL, self._log.fd)
            crumb.cells[breadcrumb.DUMPS_STACKS] = 1
        return crumb

    def record_exit(self, error: BaseException) -> None:
        """Write a worker's stack as faulthandler would, which doesn't see `sys.exit`."""
        frames = reversed(traceback.extract_tb(error.__traceback__))
        lines = [
            f'  File "{frame.filename}", line {frame.lineno} in {frame.name}\n' for frame in frames
        ]
        text = "Current thread (most recent call first):\n" + "".join(lines)
        self._log.write(text.encode(errors="replace"))

    def breadcrumb(self) -> Breadcrumb:
        return Breadcrumb(bytearray(self._log.read(0, breadcrumb.SIZE)))

    def after_death(self) -> Scene:
        """Return where the worker died."""
        crumb, dump = self.breadcrumb(), self._read_dump()
        return self._scene(crumb, dump, _suspect_of_death(crumb, dump))

    def during_hang(self, pid: int, evidence: Evidence) -> tuple[Cause, Scene]:
        """Return why a living worker is silent, and where it is."""
        crumb = self.breadcrumb()
        suspect = _suspect_of_hang(crumb, pid)
        thread = suspect.thread.native_id if suspect.thread else pid
        native = "" if suspect.stack else system.native_stack(pid, thread)
        # Before the signal, which wakes the worker from the call that it is blocked in.
        cause = explain_hang(pid, evidence, native, thread, len(crumb.sample_threads()))
        _, stack = self._scene(crumb, self._request_dump(pid), suspect)
        return cause, Scene(crumb, "\n".join(filter(None, [stack, native])))

    def _scene(self, crumb: Breadcrumb, dump: str, suspect: Suspect) -> Scene:
        crumb.cells[POSITION] = suspect.position
        ident = suspect.thread and suspect.thread.ident
        return Scene(crumb, suspect.stack or tidy_stack(dump, self._engine_folder, ident))

    def _read_dump(self) -> str:
        """Return what was dumped since the last call."""
        dump = self._log.read(self._log_read)
        self._log_read += len(dump)
        return dump.decode(errors="replace")

    def _request_dump(self, pid: int) -> str:
        """Return a live worker's stacks. The signal handler is C, so it needs no GIL."""
        if _DUMP_SIGNAL is None or not self.breadcrumb().cells[breadcrumb.DUMPS_STACKS]:
            return ""
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, _DUMP_SIGNAL)
        size, deadline = self._log_read, time.monotonic() + 0.3
        while time.monotonic() < deadline:
            time.sleep(0.01)
            before, size = size, self._log.size()
            if self._log_read < before == size:
                break
        return self._read_dump()

    def close(self, *, delete: bool = True) -> None:
        self._log.close(delete=delete)


def tidy_stack(dump: str, engine_folder: str, ident: int | None = None) -> str:
    """Return the loading thread's frames, then the crashing thread's if it is another.

    `ident` picks among sample threads.
    """
    loading: list[str] = []
    crashing: list[str] = []
    for block in re.split(r"^(?=Thread 0x|Current thread|Stack \()", dump, flags=re.MULTILINE):
        frames = [line.strip() for line in block.splitlines() if line.startswith('  File "')]
        ours = [position for position, frame in enumerate(frames) if engine_folder in frame]
        if ours and ident in (None, _thread_of(block)):
            # The oldest thread comes last, after the engine's helpers. Below the engine's frames
            # lie those that the parent had when it forked.
            loading = frames[: ours[0] or 1][::-1]
        elif frames and not ours and block.startswith("Current thread"):
            crashing = ["In another thread:", *frames[::-1]]
    return "\n".join(loading + crashing)
