"""Which sample to name for a death or a hang, when a worker was loading several at once.

A wrong name could get a good sample skipped, so in doubt we name none. `diagnose` and `on_error="skip"` then find the
sample by loading them one at a time.
"""

import re
import time
from typing import NamedTuple

from torchdata_ext.compose.batches import NO_SAMPLE
from torchdata_ext.diagnostics import system
from torchdata_ext.diagnostics.breadcrumb import BEAT, HEARTBEAT, IDLE_THREAD, POSITION, Breadcrumb, SampleThread


class Suspect(NamedTuple):
    """A suspect is a sample's position, with its thread if it has one of its own, or its stack if it is awaiting."""

    position: int
    thread: SampleThread | None = None
    stack: str = ""


def thread_of(block: str) -> int | None:
    """Return the thread that one block of faulthandler's dump describes."""
    match = re.match(r"(?:Current t|T)hread (0x\w+)", block)
    return int(match[1], 16) if match else None


def _busy(crumb: Breadcrumb) -> list[SampleThread]:
    """Return the sample threads that are on a sample. Samples start in order, so the first has been at it longest."""
    return sorted(thread for thread in crumb.sample_threads() if thread.position != IDLE_THREAD)


def _only(sample_threads: list[SampleThread]) -> Suspect:
    return Suspect(sample_threads[0].position, sample_threads[0]) if len(sample_threads) == 1 else Suspect(NO_SAMPLE)


def of_death(crumb: Breadcrumb, dump: str) -> Suspect:
    """Return the sample whose thread crashed, or else the only one that was being loaded."""
    if not (busy := _busy(crumb)):
        return Suspect(crumb.cells[POSITION])
    crashed = {thread_of(line) for line in dump.splitlines() if line.startswith("Current thread")}
    return _only([thread for thread in busy if thread.ident in crashed] or busy)


def of_hang(crumb: Breadcrumb, pid: int) -> Suspect:
    """Return the sample that has waited longest, or the one that keeps all others from running."""
    position, busy = crumb.cells[POSITION], _busy(crumb)
    beating = time.monotonic_ns() - crumb.cells[HEARTBEAT] < 3e9 * BEAT
    if not busy:
        awaited = crumb.awaited()
        # An async sample that is running in a frozen worker is what blocks the event loop.
        is_awaiting = awaited and (beating or position == NO_SAMPLE)
        return Suspect(awaited[0], None, awaited[1]) if awaited and is_awaiting else Suspect(position)
    if beating or len(busy) == 1:
        return _only(busy[:1])
    # One thread holds the GIL. Those that wait for it wake every 5 ms to ask again, and the holder never does.
    before = [system.wakeups(pid, thread.native_id) for thread in busy]
    time.sleep(2 * BEAT)
    still = [
        thread for thread, count in zip(busy, before, strict=True) if system.wakeups(pid, thread.native_id) == count
    ]
    return _only(still)
