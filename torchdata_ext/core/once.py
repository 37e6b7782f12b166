"""Doing something once for a dataset, however many workers have a copy of it."""

import mmap
from multiprocessing import context, heap
from typing import Any


class Once:
    """This is a flag in memory that the training process and its workers share."""

    def __init__(self, done: bool = False, block: heap.BufferWrapper | None = None) -> None:
        self._block = block
        self._flag = mmap.mmap(-1, 1) if block is None else block.create_memoryview()
        if done:
            self._flag[0] = True

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None:
            return Once, (bool(self._flag[0]),)
        if self._block is None:
            # Only a fork shares an anonymous mapping. This kind costs descriptors, so it waits
            # until it is needed.
            done, self._block = self._flag[0], heap.BufferWrapper(1)
            self._flag = self._block.create_memoryview()
            self._flag[0] = done
        return Once, (False, self._block)

    def take(self) -> bool:
        """Return True to the first caller alone, or to each of two that call at one instant."""
        if self._flag[0]:
            return False
        self._flag[0] = True
        return True
