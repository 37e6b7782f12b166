"""Following an epoch that runs on torch's own iterator, just enough to know whether a state is from its middle."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class EpochCount:
    """The batches that an epoch has delivered. It outlives its iterator, so that it survives a `break`."""

    delivered: int = 0
    has_ended: bool = False

    def is_midway(self, loader: Any) -> bool:
        if self.has_ended or not self.delivered:
            return False
        with contextlib.suppress(TypeError, NotImplementedError):  # A loop may stop at the length, if there is one.
            return self.delivered < len(loader)
        return True


class CountedIterator(Iterator[Any]):
    """This passes on another iterator's batches and attributes, and counts the batches."""

    def __init__(self, batches: Any, count: EpochCount) -> None:
        self._batches, self._count = batches, count

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._count.has_ended = True
            raise
        self._count.delivered += 1
        return batch

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)
