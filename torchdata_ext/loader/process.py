"""The training process's handle on one worker process."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections import deque
from typing import Any

from torchdata_ext import loader
from torchdata_ext.compat.multiprocessing_private import make_terminate_final
from torchdata_ext.diagnostics import system
from torchdata_ext.diagnostics.blackbox import Blackbox
from torchdata_ext.diagnostics.causes import Evidence
from torchdata_ext.diagnostics.stderr import StderrRelay, fill_standard_descriptors
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.cursors import Cursor, MapCursor, cursor_class
from torchdata_ext.loader.template import Template
from torchdata_ext.loader.transport.channel import Channel, socket_pair
from torchdata_ext.loader.transport.messages import (
    BatchReply,
    BatchRequest,
    BatchResult,
    EpochStart,
    Ready,
    Status,
    pack,
    pack_request,
    unpack,
)
from torchdata_ext.loader.transport.pickling import EncodedBatch, MessageCodec
from torchdata_ext.loader.transport.shipping import Shipment
from torchdata_ext.loader.transport.slabs import MemfdSegments, NamedSegments, SlabReader
from torchdata_ext.loader.worker import lifetime, main
from torchdata_ext.loader.worker.open_files import InheritedFiles
from torchdata_ext.loader.worker.thread_limits import loaded_libraries
from torchdata_ext.system import memfd
from torchdata_ext.system.per_process import PerProcess

(_ENGINE_FOLDER,) = loader.__path__
_STATUSES = list(Status)
# Held, so that the collector doesn't close their sockets before we stop them.
_running: set["WorkerProcess"] = set()
# So that one thread's fork doesn't copy another's half-made worker.
_starting = PerProcess(threading.RLock)


def why_portable() -> str | None:
    """Return the reason that workers must do without what only Linux has, if they must."""
    if os.environ.get("TORCHDATA_EXT_PORTABLE") == "1":
        return "TORCHDATA_EXT_PORTABLE=1 is set"
    return memfd.why_unavailable()


def _after_fork() -> None:
    """A child that kept our ends open would keep workers alive after we die."""
    for handle in list(_running):
        handle.stderr.close()
        handle.release(delete=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _raise(message: str) -> None:
    raise TypeError(message)


class _Poison:
    """This stands for indices that won't pickle, and raises in the worker, in that batch's turn."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return _raise, (self._message,)


class Launcher:
    """This starts a pool's processes, all with the dataset as it was when the pool was made.

    That holds even for those that start after the user's code has run again.

    Attributes:
        config: What a worker is given: the configuration itself if it is forked, or else a pickle.
        files: The files that forked workers inherit.
        blank_cursor: The cursor to which a new worker's first changes apply.
    """

    def __init__(self, config: Config) -> None:
        self._context = config.multiprocessing_context or multiprocessing.get_context()
        self.start_method: str = self._context.get_start_method()
        self.config: Config | Shipment = config
        self.files: InheritedFiles | None = None
        self.blank_cursor: Cursor = cursor_class(iterable=config.iterable)()
        self._template: Template | None = None
        if self.start_method != "fork":
            self.config = Shipment(config.for_workers(), portable=why_portable() is not None)
            return
        self.files = InheritedFiles(config)
        loaded_libraries()
        may_replace = config.on_error != "raise" or config.worker_memory_limit is not None
        if config.auto or may_replace:
            with _starting.get():
                self._template = Template(config)

    def start(self, boot: main.Boot) -> Any:
        """Start a worker, and return its process."""
        with lifetime.signals_deferred(self.start_method):
            if self._template is not None:
                return self._template.start_worker(boot)
            process = self._context.Process(target=main.main, args=(boot,), daemon=True)
            process.start()
        make_terminate_final(process)
        return process

    def close(self) -> None:
        """Let go of the copy of the dataset, so that no more workers can start."""
        if self._template is not None:
            self._template.close()
        if isinstance(self.config, Shipment):
            self.config.close()


class WorkerProcess:
    """One worker process, with its socket, its slabs and the evidence that a report on it needs."""

    def __init__(self, number: int, launcher: Launcher) -> None:
        config = launcher.config
        self.number = number
        self.start_method = launcher.start_method
        self.recoverable: bool | None = None
        """None until the worker has begun the epoch."""
        self.started_at = time.monotonic()
        self.portable = why_portable() is not None
        self.codec = MessageCodec(config.known if isinstance(config, Shipment) else ())
        self._cursor = launcher.blank_cursor
        self._unanswered: deque[BatchRequest] = deque()
        self._since_anchor: list[tuple[int, Any]] = []
        self._lifeline = None
        with (
            _starting.get(),
            contextlib.ExitStack() as childs,
            contextlib.ExitStack() as on_failure,
        ):
            fill_standard_descriptors()
            segments = NamedSegments() if self.portable else MemfdSegments()
            self._slabs = SlabReader(segments)
            self.blackbox = Blackbox(portable=self.portable, engine_folder=_ENGINE_FOLDER)
            on_failure.callback(self.blackbox.close)
            self.stderr = StderrRelay()
            childs.callback(self.stderr.write_end.close)
            on_failure.callback(self.stderr.close)
            ours, theirs = socket_pair()
            childs.enter_context(theirs)
            on_failure.enter_context(ours).setblocking(False)
            self.channel = Channel(ours, None if self.portable else segments.fds)
            boot = main.Boot(
                worker=number,
                socket=theirs,
                blackbox=self.blackbox,
                stderr=self.stderr.write_end,
                segments=segments,
                parent=os.getpid(),
                parent_handles_sigterm=lifetime.handles_sigterm(),
                lifeline=None,
                config=config,
                inherited=[],
                files=launcher.files,
            )
            if not self.portable:
                boot.lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
                childs.enter_context(boot.lifeline)
                on_failure.enter_context(self._lifeline)
            self.evidence = Evidence.before_start(self.start_method)
            if self.start_method == "fork":
                ends = ours, self.stderr, self._lifeline
                boot.inherited = [end for end in ends if end is not None]
            self.process = launcher.start(boot)
            self.pid: int = self.process.pid
            on_failure.pop_all()
            _running.add(self)

    def begin(self, start: EpochStart) -> None:
        self.recoverable = None
        self.channel.post(pack(start, self._slabs.returned()))

    def assign(self, request: BatchRequest) -> None:
        try:
            data = self.codec.dumps_indices(request.indices, forked=self.start_method == "fork")
        except Exception as error:
            problem = f"The indices can't be pickled, so no worker can get them: {error}"
            data = pickle.dumps(_Poison(problem))
        self._unanswered.append(request)
        self.channel.post(pack_request(request, data, self._slabs.returned()))

    def receive(self) -> list[tuple[int, BatchResult]]:
        """Return each new reply's batch number and result.

        `EOFError` means that a dead worker has no more.
        """
        replies = []
        for message in self.channel.receive():
            record, _ = unpack(message)
            if type(record) is BatchReply:
                replies.append((record.number, self._result(record)))
            elif type(record) is Ready:
                self.recoverable = record.recoverable
        return replies

    def _result(self, reply: BatchReply) -> BatchResult:
        if reply.created or reply.dropped:
            self._slabs.update(reply.created, reply.dropped)
        large = self._slabs.borrow(reply.places) if reply.places else []
        value = EncodedBatch(
            self.codec,
            large.pop() if reply.payload is None else reply.payload,
            large,
        )
        return BatchResult(
            status=_STATUSES[reply.status],
            value=value,
            samples=reply.samples,
            nbytes=reply.nbytes,
            seconds=reply.seconds,
            began=reply.began,
            traffic=reply.traffic,
            faults=reply.faults,
            cursor=self._cursor_after(self._unanswered.popleft(), reply.changes),
            retiring=reply.retiring,
            notices=reply.notices,
        )

    def _cursor_after(self, request: BatchRequest, changes: dict[int, Any] | None) -> Cursor:
        cursor = self._cursor
        if changes:
            fields: list[Any] = [changes.get(position, old) for position, old in enumerate(cursor)]
            cursor = self._cursor = type(cursor)(*fields)
        if not cursor.behind or not isinstance(cursor, MapCursor):
            return cursor
        # The worker needn't send us the requests since its anchor, which we gave it.
        if cursor.behind == 1:
            self._since_anchor = []
        self._since_anchor.append((request.number, request.indices))
        return cursor._replace(requests=self._since_anchor)

    def ask_to_stop(self) -> None:
        """The worker leaves when it next reads or writes."""
        self.channel.close()

    @property
    def exit_code(self) -> int | None:
        """The worker's exit code, or None while it lives."""
        code: int | None = self.process.exitcode
        # A job's SIGTERM ends the fork server, whose living children multiprocessing then reports
        # as dead. So it does with those of a template that was killed.
        orphaned = code == lifetime.PARENT_GONE and system.memory(self.pid) is not None
        return None if orphaned else code

    def finish(self, deadline: float) -> None:
        """Wait until `deadline` for the worker to end, and then kill it."""
        self.wait_for_exit(deadline)
        if self.exit_code is None:
            if self.process.exitcode is None:
                self.process.kill()
            else:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGKILL)
            self.wait_for_exit(time.monotonic() + 5)
        self.process.join(0)  # Only this makes multiprocessing forget it, and close its pipes.
        self.stderr.finish()
        self.release(delete=True)

    def wait_for_exit(self, deadline: float) -> None:
        # In steps, because join() also waits for any children of the worker.
        while self.exit_code is None and (left := deadline - time.monotonic()) > 0:
            self.process.join(min(left, 0.05))

    def release(self, *, delete: bool) -> None:
        _running.discard(self)
        self.channel.close()
        self.blackbox.close(delete=delete)
        if self._lifeline is not None:
            self._lifeline.close()
        self._slabs.close(worker_ended=delete)
