"""All that a loader keeps beside torch's attributes, under one name that no subclass uses.

That includes how far an epoch on torch's own iterator has come, which tells whether a state is from
its middle.
"""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils import data

from torchdata_ext.diagnostics.report import FailureReport
from torchdata_ext.loader.config import Config, check_options, options_in_force
from torchdata_ext.loader.epochs import EpochCounter
from torchdata_ext.loader.resume.checkpoint import Checkpointer
from torchdata_ext.loader.stats import Meter
from torchdata_ext.loader.tuning.tuner import Tuner

ATTRIBUTE = "_torchdata_ext"


@dataclass
class EpochCount:
    """The batches that an epoch has delivered.

    It outlives its iterator, so that it survives a `break`.
    """

    delivered: int = 0
    has_ended: bool = False

    def is_midway(self, loader: Any) -> bool:
        if self.has_ended or not self.delivered:
            return False
        # A loop may stop at the length, if there is one.
        with contextlib.suppress(TypeError, NotImplementedError):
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


@dataclass
class History:
    """What outlives an epoch."""

    given: dict[str, Any]
    """Those of our options that the constructor was given, and that differ from their defaults."""
    subclass: bool
    meter: Meter
    default_depth: bool = False
    """Whether the user left `prefetch_factor` to us."""
    tuner: Tuner | None = None
    failures: list[FailureReport] = field(default_factory=list)
    epochs: EpochCounter = field(default_factory=EpochCounter)
    checkpointer: Checkpointer = field(init=False)
    iterators: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    has_advised: bool = False
    torch_epoch: EpochCount | None = None
    """How far the latest epoch has come, if it runs on an iterator that isn't ours."""
    said: set[str] = field(default_factory=set)
    """The kinds of the workers' notices that the user has had."""
    follows_set_epoch: bool = True
    """Whether a `set_epoch` before the first `next()` plans the epoch again, unlike in torch."""

    def __post_init__(self) -> None:
        self.checkpointer = Checkpointer(self.epochs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts with a blank history.
        return History, (self.given, self.subclass, Meter(0), self.default_depth)


def history_of(loader: data.DataLoader[Any]) -> History:
    return vars(loader)[ATTRIBUTE]


def config_of(loader: data.DataLoader[Any]) -> Config:
    """Return the loader's configuration as it is now, or raise if one of our options is bad."""
    history = history_of(loader)
    options = options_in_force(vars(loader), history.given, subclass=history.subclass)
    check_options(options)
    return Config.of(loader, options, default_depth=history.default_depth)
