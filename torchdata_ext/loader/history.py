"""All that a loader keeps beside torch's attributes. It lives under one name, clear of any subclass's own."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.utils import data

from torchdata_ext.diagnostics.report import FailureReport
from torchdata_ext.loader.options import read_options
from torchdata_ext.loader.order.epoch import EpochCounter
from torchdata_ext.loader.read_ahead import USUAL
from torchdata_ext.loader.resume.checkpoint import Checkpointer
from torchdata_ext.loader.settings import Settings
from torchdata_ext.loader.stats import Meter
from torchdata_ext.loader.torch_iterator import EpochCount
from torchdata_ext.loader.tuning.tuner import Tuner

ATTRIBUTE = "_torchdata_ext"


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
    """Whether a `set_epoch` between `iter()` and the first `next()` plans the epoch again, as torch's doesn't."""

    def __post_init__(self) -> None:
        self.checkpointer = Checkpointer(self.epochs)

    def __reduce__(self) -> tuple[Any, ...]:
        return History, (self.given, self.subclass, Meter(0), self.default_depth)  # A copy starts with a blank history.


def history_of(loader: data.DataLoader[Any]) -> History:
    return vars(loader)[ATTRIBUTE]


def fixed_depth(loader: data.DataLoader[Any]) -> int | None:
    """Return the `prefetch_factor` that the user chose, or None if we may choose."""
    return None if history_of(loader).default_depth and loader.prefetch_factor == USUAL else loader.prefetch_factor


def settings_of(loader: data.DataLoader[Any]) -> Settings:
    history = history_of(loader)
    options = read_options(vars(loader), history.given, subclass=history.subclass)
    options.check()
    return Settings(loader, options)
