"""Forking workers in mid-run without forking the training process.

By then that process may have started CUDA or threads, whose locks a child would inherit, and it may have changed the
dataset. So we fork it once, when torch would fork its workers. That copy is the template. It has one thread, runs none
of the user's code, and forks a worker whenever it is asked to.
"""

import contextlib
import gc
import io
import multiprocessing
import os
import pickle
import signal
import socket
import time
from collections import deque
from dataclasses import replace
from multiprocessing import connection, context, forkserver, popen_forkserver, reduction, util
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from torchdata_ext.compat.multiprocessing_private import make_terminate_final
from torchdata_ext.diagnostics.stderr import fill_standard_descriptors
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.transport.channel import Channel, socket_pair
from torchdata_ext.loader.worker import main, signals

_TEMPLATE_DIED = (
    "The process that starts this loader's workers has died, and with it their copy of the dataset. Iterate the loader "
    "again."
)

_open_ends: set[socket.socket] = set()
_received: list[int] = []  # In a new worker, the descriptors that came with its request.


def _close_our_ends() -> None:
    """A child that kept them would keep templates alive after we die."""
    while _open_ends:
        _open_ends.pop().close()


os.register_at_fork(after_in_child=_close_our_ends)


class Template:
    """This stands in for multiprocessing's fork context, and starts each worker from the template."""

    def __init__(self, config: Config) -> None:
        fill_standard_descriptors()
        ours, theirs = socket_pair()
        _open_ends.add(ours)
        process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, config), name="torchdata_ext.template", daemon=True
        )
        with theirs, signals.deferred_in_child("fork"):  # It never unblocks them, so a job's signals pass it by.
            try:
                process.start()
            except BaseException:
                _open_ends.discard(ours)
                ours.close()
                raise
        make_terminate_final(process)
        self._process, self._channel = process, Channel(ours)

    def get_start_method(self) -> str:
        return "fork"

    def Process(self, *, target: Any, args: tuple[main.Boot], daemon: bool) -> BaseProcess:
        if not self._process.is_alive():
            raise ChildProcessError(_TEMPLATE_DIED)
        process = _Offspring(daemon=daemon)
        process.request = self._channel, replace(args[0], config=None, inherited=[])
        return process

    def close(self) -> None:
        """End the template. Workers that it has started go on, but their exit codes are lost."""
        _open_ends.discard(self._channel.socket)
        self._channel.close()
        self._process.kill()
        deadline = time.monotonic() + 5
        while self._process.is_alive() and time.monotonic() < deadline:  # join() would also wait for its workers.
            self._process.join(0.002)


class _Received(NamedTuple):
    """A descriptor in a pickle, as its position among those that were sent beside it."""

    position: int

    def detach(self) -> int:
        return _received[self.position]


class _Popen(popen_forkserver.Popen):
    """multiprocessing's handle on its fork server's children suits ours: a pipe brings the pid and the exit code."""

    DupFd = _Received  # type: ignore[assignment]
    _fds: list[int]

    def _launch(self, process: "_Offspring") -> None:
        (channel, boot), pickled = vars(process).pop("request"), io.BytesIO()
        context.set_spawning_popen(self)
        try:
            reduction.dump(boot, pickled)
        finally:
            context.set_spawning_popen(None)
        self.sentinel, status = os.pipe()
        self.finalizer = util.Finalize(self, os.close, (self.sentinel,))
        try:
            channel.send(pickled.getvalue(), [*self._fds, status])
        finally:
            os.close(status)
        try:
            self.pid = forkserver.read_signed(self.sentinel)
        except EOFError:
            raise ChildProcessError(_TEMPLATE_DIED) from None
        if self.pid < 0:
            raise OSError(-self.pid, os.strerror(-self.pid))


class _Offspring(BaseProcess):
    """A child of the template, which the training process can join and kill as if it were its own."""

    request: tuple[Channel, main.Boot]
    _Popen = staticmethod(_Popen)


def _serve(end: socket.socket, config: Config) -> None:
    gc.freeze()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The training process's handler might reap our children.
    multiprocessing.current_process().daemon = False  # A daemon may have no children.
    fds: deque[int] = deque()
    channel = Channel(end, fds)
    children: dict[BaseProcess, int] = {}  # With the pipe on which each one's exit code is awaited.
    try:
        while True:
            # A child's own children can keep its sentinel open, so we also look now and then.
            ready = connection.wait([end, *(child.sentinel for child in children)], 0.25 if children else None)
            for child in list(children):
                child.join(0.05 if child.sentinel in ready else 0)
                if child.exitcode is not None:
                    _tell(children[child], child.exitcode)
                    os.close(children.pop(child))
                    child.close()
            for request in channel.receive() if end in ready else ():
                _fork(request, [fds.popleft() for _ in range(len(fds))], config, end, children)
    finally:
        os._exit(0)  # multiprocessing would wait for the workers, which watch the training process for themselves.


def _fork(
    request: bytearray, fds: list[int], config: Config, end: socket.socket, children: dict[BaseProcess, int]
) -> None:
    status = fds.pop()
    arguments = request, fds, config, end, [status, *children.values()]
    child = multiprocessing.get_context("fork").Process(target=_become_worker, args=arguments, daemon=True)
    try:
        child.start()
    except OSError as error:
        _tell(status, -(error.errno or 1))
        fds.append(status)
    else:
        children[child] = status
        _tell(status, child.pid or 0)
    util.close_fds(*fds)  # type: ignore[attr-defined]


def _tell(pipe: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        forkserver.write_signed(pipe, number)


def _become_worker(request: bytearray, fds: list[int], config: Config, end: socket.socket, pipes: list[int]) -> None:
    util.close_fds(*pipes)  # type: ignore[attr-defined]
    _received[:] = fds
    boot = pickle.loads(request)
    boot.socket.setblocking(True)  # socket.setdefaulttimeout would otherwise apply.
    main.main(replace(boot, config=config, inherited=[end]))
