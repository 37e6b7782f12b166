"""Doing something once for a dataset, however many workers have a copy of it."""

import mmap
from typing import Any

from torch.utils.data import get_worker_info


class Once:
    """Forked workers share the flag. Spawned ones can't, so only the first of them acts."""

    def __init__(self, done: bool = False) -> None:
        self._flag = mmap.mmap(-1, 1)
        self._flag[0] = done

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, (bool(self._flag[0]),)

    def take(self) -> bool:
        if self._flag[0] or ((info := get_worker_info()) and info.id):
            return False
        self._flag[0] = True
        return True
