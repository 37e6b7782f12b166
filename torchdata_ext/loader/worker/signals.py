"""Who handles Ctrl-C and SIGTERM. Both may reach a whole job, and the training process decides what
follows.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

from torchdata_ext.diagnostics import system

PARENT_GONE = 255
"""The exit code that is reported, as by multiprocessing, once a worker's own parent has died."""

_JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def deferred_in_child(start_method: str) -> Iterator[None]:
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


def install_in_worker(parent: int, parent_handles_sigterm: bool) -> None:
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
