"""Forking workers in mid-run without forking the training process.

By then that process may have started CUDA or threads, whose locks a child would inherit, and it may
have changed the dataset. So we fork it once, when torch would fork its workers. That copy is the
template. It has one thread, runs none of the user's code, and forks a worker whenever it is asked
to.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import time
from collections import deque
from dataclasses import replace
from multiprocessing import connection, reduction
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from torchdata_ext.compat.multiprocessing_private import (
    as_process,
    make_terminate_final,
    pickling_for,
)
from torchdata_ext.diagnostics.stderr import fill_standard_descriptors
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.transport.channel import Channel, socket_pair
from torchdata_ext.loader.worker import lifetime, main

_TEMPLATE_DIED = (
    "The process that starts this loader's workers has died, and with it their copy of the "
    "dataset. Iterate the loader again."
)

_open_ends: set[socket.socket] = set()
_received: list[int] = []  # In a new worker, the descriptors that came with its request.


def _close_our_ends() -> None:
    """A child that kept them would keep templates alive after we die."""
    while _open_ends:
        _open_ends.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_our_ends)


class Template:
    """The training process's handle on the template, from which it starts workers."""

    def __init__(self, config: Config) -> None:
        fill_standard_descriptors()
        ours, theirs = socket_pair()
        _open_ends.add(ours)
        process = multiprocessing.get_context("fork").Process(
            target=_serve,
            args=(theirs, config),
            name="torchdata_ext.template",
            daemon=True,
        )
        # It never unblocks them, so a job's signals pass it by.
        with theirs, lifetime.signals_deferred("fork"):
            try:
                process.start()
            except BaseException:
                _open_ends.discard(ours)
                ours.close()
                raise
        make_terminate_final(process)
        self._process, self._channel = process, Channel(ours)

    def start_worker(self, boot: main.Boot) -> BaseProcess:
        """Have the template fork a worker. It has the configuration already."""
        if not self._process.is_alive():
            raise ChildProcessError(_TEMPLATE_DIED)
        descriptors = _DescriptorList()
        with pickling_for(descriptors):
            request = reduction.ForkingPickler.dumps(replace(boot, config=None, inherited=[]))
        status, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            self._channel.send(bytes(request), [*descriptors.fds, theirs.fileno()])
        return as_process(_ForkedWorker(status))

    def close(self) -> None:
        """End the template. Workers that it has started go on, but their exit codes are lost."""
        _open_ends.discard(self._channel.socket)
        self._channel.close()
        self._process.kill()
        deadline = time.monotonic() + 5
        # join() would also wait for its workers.
        while self._process.is_alive() and time.monotonic() < deadline:
            self._process.join(0.002)


class _Received(NamedTuple):
    """A descriptor in a pickle, as its position among those that were sent beside it."""

    position: int

    def detach(self) -> int:
        return _received[self.position]


class _DescriptorList:
    """This gathers the descriptors of a request as it is pickled, to be sent beside it."""

    def __init__(self) -> None:
        self.fds: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return len(self.fds) - 1

    def DupFd(self, position: int) -> _Received:
        return _Received(position)


class _ForkedWorker:
    """Our handle on a child of the template, which sends us its pid and later its exit code."""

    def __init__(self, status: connection.Connection) -> None:
        self._status, self.sentinel = status, status.fileno()
        self._exit_code: int | None = None
        try:
            self.pid: int = status.recv()
        except EOFError:
            raise ChildProcessError(_TEMPLATE_DIED) from None
        if self.pid < 0:
            raise OSError(-self.pid, os.strerror(-self.pid))

    def wait(self, timeout: float | None = None) -> int | None:
        if self._exit_code is None and self._status.poll(timeout):
            try:
                self._exit_code = self._status.recv()
            except (EOFError, OSError):
                self._exit_code = lifetime.PARENT_GONE
        return self._exit_code

    def poll(self) -> int | None:
        return self.wait(0)

    def kill(self) -> None:
        if self._exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def terminate(self) -> None:
        self.kill()  # A worker may ignore SIGTERM.

    def close(self) -> None:
        self._status.close()


def _serve(end: socket.socket, config: Config) -> None:
    gc.freeze()
    signal.set_wakeup_fd(-1)
    # The training process's handler might reap our children.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    multiprocessing.current_process().daemon = False  # A daemon may have no children.
    fds: deque[int] = deque()
    channel = Channel(end, fds)
    # With the pipe on which each one's exit code is awaited.
    children: dict[BaseProcess, connection.Connection] = {}
    try:
        while True:
            # A child's own children can keep its sentinel open, so we also look now and then.
            ready = connection.wait(
                [end, *(child.sentinel for child in children)],
                0.25 if children else None,
            )
            for child in list(children):
                child.join(0.05 if child.sentinel in ready else 0)
                if child.exitcode is not None:
                    _tell(children[child], child.exitcode)
                    children.pop(child).close()
                    child.close()
            if end in ready:
                for request in channel.receive():
                    _fork(request, [fds.popleft() for _ in range(len(fds))], config, end, children)
    finally:
        # multiprocessing would wait for the workers, which watch the training process for
        # themselves.
        os._exit(0)


def _fork(
    request: bytearray,
    fds: list[int],
    config: Config,
    end: socket.socket,
    children: dict[BaseProcess, connection.Connection],
) -> None:
    status = connection.Connection(fds.pop(), readable=False)
    arguments = request, fds, config, [end, status, *children.values()]
    child = multiprocessing.get_context("fork").Process(
        target=_become_worker,
        args=arguments,
        daemon=True,
    )
    try:
        child.start()
    except OSError as error:
        with status:
            _tell(status, -(error.errno or 1))
    else:
        children[child] = status
        _tell(status, child.pid or 0)
    for fd in fds:
        os.close(fd)


def _tell(status: connection.Connection, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        status.send(number)


def _become_worker(
    request: bytearray,
    fds: list[int],
    config: Config,
    inherited: list[Any],
) -> None:
    _received[:] = fds
    boot = pickle.loads(request)
    boot.socket.setblocking(True)  # socket.setdefaulttimeout would otherwise apply.
    main.main(replace(boot, config=config, inherited=inherited))
