"""A worker process, from start to exit."""

import contextlib
import functools
import gc
import os
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchdata_ext.compat import torch_private
from torchdata_ext.compose import fetch
from torchdata_ext.compose.batch_dataset import NO_SAMPLE
from torchdata_ext.core.arrays import Array
from torchdata_ext.diagnostics.blackbox import Blackbox
from torchdata_ext.diagnostics.breadcrumb import NUMBER, PHASE, POSITION, Breadcrumb, Phase
from torchdata_ext.diagnostics.copying import CopyWatch
from torchdata_ext.diagnostics.exceptions import PackedError
from torchdata_ext.diagnostics.stderr import WriteEnd
from torchdata_ext.loader import random_state
from torchdata_ext.loader.config import Config
from torchdata_ext.loader.cursors import Cursor, MapCursor, cursor_class
from torchdata_ext.loader.transport.channel import Channel
from torchdata_ext.loader.transport.messages import (
    ERROR,
    BatchReply,
    BatchRequest,
    BatchResult,
    EpochStart,
    Notice,
    Ready,
    pack,
    unpack,
)
from torchdata_ext.loader.transport.pickling import MessageCodec
from torchdata_ext.loader.transport.shipping import Delivery, name_unpicklable
from torchdata_ext.loader.transport.slabs import Handover, Segments, SlabWriter
from torchdata_ext.loader.worker import lifetime
from torchdata_ext.loader.worker.collate import install_slab_rules
from torchdata_ext.loader.worker.open_files import InheritedFiles
from torchdata_ext.loader.worker.runner import Runner
from torchdata_ext.loader.worker.thread_limits import limit_threads
from torchdata_ext.system.memory import libc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_IDLE, _SEND = Phase.IDLE.value, Phase.SEND.value


@dataclass
class Boot:
    """All that a new worker process is given."""

    worker: int
    socket: socket.socket
    blackbox: Blackbox
    stderr: WriteEnd
    segments: Segments
    parent: int
    parent_handles_sigterm: bool
    lifeline: Any  # The read end of a pipe, or None on the portable engine.
    config: Any  # A Config after a fork, and otherwise a Delivery.
    inherited: list[Any]  # The parent's ends, which a fork copied.
    files: InheritedFiles | None  # None unless the worker is forked.


def main(boot: Boot) -> None:
    for end in boot.inherited:
        end.close()
    boot.stderr.become_stderr()
    crumb = boot.blackbox.start_recording()
    _prepare_process(boot)
    try:
        _Worker(boot, crumb).serve()
    except BaseException as error:
        boot.blackbox.record_exit(error)
        raise


def _prepare_process(boot: Boot) -> None:
    lifetime.install_handlers(boot.parent, boot.parent_handles_sigterm)
    if boot.lifeline is None:
        threading.Thread(target=lifetime.watch_parent, args=(boot.blackbox,), daemon=True).start()
    else:
        lifetime.die_with_parent(boot.lifeline)
        # Otherwise glibc returns each large sample to the kernel, and faults in the next afresh.
        if hasattr(libc(), "mallopt"):
            libc().mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            libc().mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    _wait_for_a_turn()
    torch.set_num_threads(1)
    limit_threads()
    gc.freeze()  # Collecting the parent's objects would copy their pages.


def _wait_for_a_turn() -> None:
    """Keep our share of the processor, but don't take the loop's core as it wakes us."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A sandbox may refuse.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class _Worker:
    """The loop of a worker process, which answers each record from the training process in turn."""

    def __init__(self, boot: Boot, crumb: Breadcrumb) -> None:
        self._crumb, self._channel = crumb, Channel(boot.socket)
        self._slabs = SlabWriter(boot.segments)
        self._new_fds = boot.segments.fds
        self._codec = MessageCodec()
        self._sent: Cursor = MapCursor()
        self._broken: BatchResult | None = None  # If start-up failed, the reply to every request.
        self._runner = Runner(
            Config(dataset=None, collate_fn=list), boot.worker, crumb, in_worker=True
        )
        self._observer: Callable[[Callable[[], BatchResult]], BatchResult] | None = None
        self._memory: lifetime.MemoryWatch | None = None
        self._copying, self._samples = CopyWatch(None, 0), 0
        crumb.cells[PHASE], crumb.cells[NUMBER], crumb.cells[POSITION] = Phase.INIT, -1, NO_SAMPLE
        self._guarded(self._initialise, boot)

    def _guarded(self, step: Any, argument: Any) -> Any:
        try:
            return step(argument)
        except Exception as error:
            self._broken = BatchResult(ERROR)
            self._runner.record_error(self._broken, error, None)
            return None

    def _initialise(self, boot: Boot) -> None:
        config, known = boot.config, list[Any]()
        if isinstance(config, Delivery):
            config, known = config.open()
        self._codec = MessageCodec(known)
        self._sent = cursor_class(iterable=config.iterable)()
        file_checks = boot.files.take_over(config) if boot.files else []
        random_state.seed_worker(config.base_seed, boot.worker)
        torch_private.publish_worker_info(
            boot.worker, config.num_workers, config.base_seed + boot.worker, config.dataset
        )
        install_slab_rules()
        if config.worker_init_fn is not None:
            config.worker_init_fn(boot.worker)
        self._runner = Runner(
            config, boot.worker, self._crumb, in_worker=True, file_checks=file_checks
        )
        self._copying = CopyWatch(config.dataset, config.num_workers)
        if config.observer is not None:
            self._observer = functools.partial(config.observer, config)
        if config.worker_memory_limit is not None:
            self._memory = lifetime.MemoryWatch(config.worker_memory_limit)
        fetch.current.context = fetch.Context(
            self._slabs.allocate, self._crumb.mark, self._runner.gather
        )

    def serve(self) -> None:
        cells = self._crumb.cells
        inbox: deque[Any] = deque()
        while True:
            cells[PHASE] = _IDLE
            try:
                while not inbox:
                    for message in self._channel.receive():
                        record, returned = unpack(message)
                        if returned:
                            self._slabs.take_back(returned)
                        inbox.append(record)
            except EOFError:
                return
            record = inbox.popleft()
            answer = self._reply if type(record) is BatchRequest else self._begin
            if not answer(record):
                return

    def _begin(self, start: EpochStart) -> bool:
        """Return whether the parent is still listening."""
        self._crumb.cells[PHASE], self._crumb.cells[POSITION] = Phase.INIT, NO_SAMPLE
        ready = None if self._broken else self._guarded(self._runner.begin, start)
        return self._send(pack(ready or Ready(True)))

    def _reply(self, request: BatchRequest) -> bool:
        """Return whether to go on."""
        result = self._carry_out(request)
        self._crumb.cells[PHASE], self._crumb.cells[POSITION] = _SEND, NO_SAMPLE
        payload, handover = self._encode(result)
        changes = self._cursor_changes()
        retiring = self._memory is not None and self._runner.recoverable and self._memory.exceeded()
        reply = BatchReply(
            number=request.number,
            status=int(result.status),
            payload=payload,
            samples=result.samples,
            nbytes=result.nbytes,
            seconds=result.seconds,
            began=result.began,
            traffic=result.traffic,
            faults=result.faults,
            places=handover.places,
            created=handover.created,
            dropped=handover.dropped,
            changes=changes,
            retiring=retiring,
            notices=result.notices,
        )
        sent = self._send(pack(reply))
        self._samples += result.samples
        # After sending, so that the first batch doesn't wait for it.
        if self._samples >= self._copying.due:
            warning = self._copying.look(self._samples)
            if warning is not None:
                self._runner.notices.append(Notice("copied container", warning))
        if sent and retiring:
            self._wait_for_close()
        return sent and not retiring

    def _cursor_changes(self) -> dict[int, Any] | None:
        """Return the fields in which our cursor differs from the last that we sent, by position."""
        cursor = self._runner.cursor() if self._broken is None else type(self._sent)()
        if cursor.behind and isinstance(cursor, MapCursor):
            cursor = cursor._replace(requests=())  # The parent has its own list of them.
        if cursor == self._sent:
            return None
        pairs, self._sent = zip(cursor, self._sent, strict=True), cursor
        return {position: new for position, (new, old) in enumerate(pairs) if new != old}

    def _carry_out(self, request: BatchRequest) -> BatchResult:
        if self._broken is not None:
            return BatchResult(ERROR, self._broken.value, faults=self._broken.faults)
        try:
            request.indices = self._codec.loads(request.indices)
        except Exception as error:
            return self._runner.refuse(request, error)
        if self._observer is not None:
            return self._observer(functools.partial(self._runner.run, request))
        return self._runner.run(request)

    def _encode(self, result: BatchResult) -> tuple[bytes | None, Handover]:
        """Return a result's value as it travels, and note its size. Failing to is its error."""
        places = []
        try:
            large: list[Array] = []
            payload: bytes | None
            if result.status is ERROR:
                payload = self._encode_error(result.value)
            else:
                payload, result.nbytes = self._encode_batch(result.value, large)
            if len(payload) >= fetch.SMALL:
                # A full socket would stop us until the loop next asks for a batch.
                large.append(np.frombuffer(payload, np.uint8))
                payload = None
            places = [self._slabs.place(data) for data in large]
        except Exception as error:
            self._runner.record_error(result, error, None)
            payload = self._encode_error(error)
        result.value, large = None, []
        return payload, self._slabs.finish(places)

    def _encode_error(self, error: BaseException) -> bytes:
        return self._codec.dumps(PackedError.pack(error, self._codec.dumps))

    def _encode_batch(self, batch: Any, large: list[Array]) -> tuple[bytes, int]:
        try:
            return self._codec.dumps_batch(batch, large)
        except Exception as error:
            path = name_unpicklable({"batch": batch}, self._codec.dumps)
            raise TypeError(
                f"{path} can't be pickled, so it can't leave the worker: {error}",
            ) from error

    def _send(self, message: bytes) -> bool:
        fds = [self._new_fds.popleft() for _ in range(len(self._new_fds))] if self._new_fds else []
        try:
            self._channel.send(message, fds)
        except ConnectionError:
            return False
        finally:
            for fd in fds:
                os.close(fd)
        return True

    def _wait_for_close(self) -> None:
        """Leaving with requests unread would reset the socket, and could lose our last reply."""
        self._crumb.cells[PHASE] = _IDLE
        sys.stdout.flush()
        with contextlib.suppress(EOFError):
            while True:
                self._channel.receive()
