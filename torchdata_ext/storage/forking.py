"""Scanning many files in several processes, since h5py and Python's parsers hold the GIL."""

import contextlib
import io
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from torchdata_ext.system.threads import threads_to_spare

T = TypeVar("T")
R = TypeVar("R")

TRIAL_SECONDS, WORTH_SECONDS = 0.1, 0.5
_RUN_SECONDS = 0.03  # Of work between two messages.
_WAITING = 16


def _processes(waits: bool) -> int:
    """Return how many processes may be forked.

    Spawning would import torch and run the user's script in each.
    """
    is_main = (
        threading.current_thread() is threading.main_thread()
        and not multiprocessing.current_process().daemon
    )
    if sys.platform != "linux" or not is_main:
        return 1
    return _WAITING if waits else threads_to_spare()


def map_in_processes(
    function: Callable[[T], R], items: Sequence[T], *, waits: bool = False
) -> Iterator[R]:
    """Yield the function's result for each item, in order.

    It begins here, and forks if the rest would take long.

    What fails in another process is done again in this one, so errors are those of a plain loop.

    Args:
        waits: The function mostly waits for a server, so more processes than cores are worth
            having.
    """
    began, processes = time.perf_counter(), _processes(waits)
    for done, item in enumerate(items, 1):
        yield function(item)
        elapsed, left = time.perf_counter() - began, len(items) - done
        is_long = elapsed >= TRIAL_SECONDS and elapsed / done * left >= WORTH_SECONDS
        if is_long and min(processes, left) > 1:
            step = max(1, min(int(_RUN_SECONDS * done / elapsed), left // processes))
            runs = [items[first : first + step] for first in range(done, len(items), step)]
            yield from _forked(function, runs, min(processes, len(runs)))
            return


def _forked(function: Callable[[T], R], runs: list[Sequence[T]], count: int) -> Iterator[R]:
    context, children = multiprocessing.get_context("fork"), []
    readers: dict[int, Connection] = {}
    results: dict[int, list[R]] = {}
    try:
        with contextlib.suppress(OSError):  # The runs of a child that can't start are done here.
            for child in range(count):
                reader, writer = context.Pipe(duplex=False)
                readers[child] = reader
                with writer:
                    own = dict(list(enumerate(runs))[child::count])
                    process = context.Process(
                        target=_serve, args=(function, own, writer, readers), daemon=True
                    )
                    process.start()
                children.append(process)
        for number, run in enumerate(runs):
            while number not in results and number % count in readers:
                _receive(readers, results)
            yield from results.pop(number) if number in results else map(function, run)
    finally:
        for reader in readers.values():
            reader.close()
        for process in children:
            process.kill()
            process.join()


def _receive(readers: dict[int, Connection], results: dict[int, Any]) -> None:
    ready = wait(list(readers.values()))
    for child, reader in list(readers.items()):
        if reader in ready:
            try:
                results.update(reader.recv())
            except (EOFError, OSError):
                readers.pop(child).close()


def _serve(
    function: Callable[[T], R], runs: dict[int, Sequence[T]], writer: Connection, readers: Any
) -> None:
    # Otherwise sending would block for ever once the parent has been killed.
    for reader in readers.values():
        reader.close()
    sys.stderr = io.StringIO()  # The parent shows the progress.
    with contextlib.suppress(BaseException):
        for number, run in runs.items():
            writer.send({number: list(map(function, run))})
