"""A device whose copies complete late and whose streams run out of step.

Work is only queued. It runs when something waits for it, or when `advance` lets a stream get ahead.
As on a GPU, it holds addresses and not tensors, and freed memory is handed out again at once.
"""

import ctypes
import threading
import weakref
from collections import deque

import numpy as np
import torch

from tests import internals


def bare(tensor):
    """The same memory, without keeping it allocated."""
    span = 1 + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    memory = (ctypes.c_char * (span * tensor.itemsize)).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


class Stream:
    lock = threading.RLock()

    def __init__(self):
        self.queue, self.given, self.done = deque(), 0, 0

    def put(self, work):
        with self.lock:
            self.queue.append(work)
            self.given += 1

    def advance(self, count=None):
        """Until that much of all its work is done."""
        with self.lock:
            while self.done < (self.given if count is None else count):
                self.queue.popleft()()
                self.done += 1


class Block:
    def __init__(self, nbytes):
        self.memory, self.users, self.busy_until = np.full(nbytes, 0xEE, np.uint8), set(), []
        self.lease = lambda: None

    def lend(self):
        array = self.memory[:]
        self.lease, self.users = weakref.ref(array), set()
        weakref.finalize(
            array, lambda: self.busy_until.extend((user, user.given) for user in self.users)
        )
        return torch.from_numpy(array)

    def holds(self, tensor):
        return 0 <= tensor.data_ptr() - self.memory.ctypes.data < len(self.memory)


class Simulated:
    """Has the methods of `backend.Accelerator`."""

    def __init__(self, pinned):
        self.side, self.consumer, self.blocks, self.pinned_blocks = Stream(), Stream(), [], pinned
        self.uploads, self._thread = [], threading.local()

    def bind_thread(self):
        pass

    def pinned(self, nbytes):
        self.pinned_blocks.append(Block(nbytes))
        return self.pinned_blocks[-1].lend()

    def is_pinned(self, tensor):
        return any(block.holds(tensor) for block in self.pinned_blocks)

    def current_stream(self):
        return getattr(self._thread, "stream", self.consumer)

    def use_stream(self, stream):
        self._thread.stream = stream

    def _allocate(self, nbytes):
        assert self.current_stream() is self.side
        with Stream.lock:
            for block in self.blocks:
                if (
                    block.lease() is None
                    and len(block.memory) == nbytes
                    and all(s.done >= n for s, n in block.busy_until)
                ):
                    return block.lend()
            self.blocks.append(Block(nbytes))
            return self.blocks[-1].lend()

    def upload(self, host):
        assert self.is_pinned(host), "a copy from pageable memory doesn't overlap"
        self.uploads.append(host.data_ptr())
        strides = torch.empty_like(host, device="meta").stride()
        target = self._allocate(host.nbytes).view(host.dtype).as_strided(host.shape, strides)
        self.side.put(lambda target=bare(target), source=bare(host): target.copy_(source))  # noqa: B008
        return internals.get("with_class_of")(host, target)

    def split(self, packed, sizes):
        pieces = [self._allocate(size) for size in sizes]
        for piece, source in zip(pieces, packed.split(sizes), strict=True):
            self.side.put(lambda target=bare(piece), source=bare(source): target.copy_(source))  # noqa: B008
        return pieces

    def copy(self, target, source):
        self.consumer.put(lambda source=bare(source): target.copy_(source))  # noqa: B008

    def record(self, stream):
        return stream, stream.given

    def wait(self, stream, event):
        stream.put(lambda: event[0].advance(event[1]))

    def lend(self, tensor, stream):
        next(block for block in self.blocks if block.holds(tensor)).users.add(stream)

    def synchronize(self, event):
        event[0].advance(event[1])

    def read(self, tensor, into):
        """A kernel of the training step."""
        self.consumer.put(lambda source=bare(tensor): into.append(source.clone()))  # noqa: B008
