"""What ends a worker: a signal, its parent's death, or its own growth.

Ctrl-C and SIGTERM may reach a whole job, and the training process decides what follows.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from torchdata_ext.diagnostics import system
from torchdata_ext.diagnostics.blackbox import Blackbox

PARENT_GONE = 255
"""The exit code that is reported, as by multiprocessing, once a worker's own parent has died."""

_JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def signals_deferred(start_method: str) -> Iterator[None]:
    """Block both signals.

    A child inherits the mask, so neither can reach it before it has its own handlers.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    if start_method != "fork":
        # These helpers must not inherit the mask, and starting them resets it.
        from multiprocessing import forkserver, resource_tracker

        (forkserver if start_method == "forkserver" else resource_tracker).ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def handles_sigterm() -> bool:
    return signal.getsignal(signal.SIGTERM) != signal.SIG_DFL


def install_handlers(parent: int, parent_handles_sigterm: bool) -> None:
    """Ignore Ctrl-C, and SIGTERM too if the training process handles it.

    That process may want batches until it has saved.

    These are handlers because SIG_IGN would be passed on to the worker's own subprocesses.
    """

    def on_sigterm(*_: Any) -> None:
        # A script may have installed its handler after we started.
        if not (parent_handles_sigterm or system.handles_signal(parent, signal.SIGTERM)):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(
        signal.SIGTERM,
        on_sigterm if parent_handles_sigterm or sys.platform == "linux" else signal.SIG_DFL,
    )
    signal.set_wakeup_fd(-1)
    if hasattr(signal, "pthread_sigmask"):
        ignored = _JOB_SIGNALS if parent_handles_sigterm else [signal.SIGINT]
        for number in ignored:
            # A decoder's read() must not fail because of a signal that we ignore.
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _JOB_SIGNALS)


def die_with_parent(lifeline: Any) -> None:
    """The kernel sends SIGKILL when the pipe's last writer goes, whatever we are doing then."""
    import fcntl

    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():
        os._exit(1)


def watch_parent(blackbox: Blackbox) -> None:
    """End this process after its parent. It runs on a thread, where the kernel can't do that."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    blackbox.close()
    os._exit(1)


class MemoryWatch:
    """This watches a worker's growth, from leaks and from pages copied from the parent."""

    def __init__(self, limit: int) -> None:
        self._limit, self._pid = limit, os.getpid()
        self._private = self._private_now()
        self._proportional = system.proportional_memory(self._pid)
        self._next_slow_look = 0.0

    def _private_now(self) -> int:
        memory = system.memory(self._pid)
        return memory.private if memory else 0

    def exceeded(self) -> bool:
        if self._private_now() - self._private > self._limit:
            return True
        began = time.monotonic()
        if began < self._next_slow_look:
            return False
        grown = system.proportional_memory(self._pid) - self._proportional
        self._next_slow_look = began + 50 * (time.monotonic() - began)
        return grown > self._limit
