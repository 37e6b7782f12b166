"""The public side of our samplers: iterating over a plan, and saving the place in it.

A state names its plan in two parts. It is refused by a sampler with another `PlanIdentity`, and it
brings along the `PlanSettings` that its epoch began with.
"""

import copy
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import DistributedSampler, Sampler

from torchdata_ext.batching.planner import EpochPart, Plan, PlanIdentity, Planner, PlanSettings
from torchdata_ext.compat import callers
from torchdata_ext.core.pickles import upgrade
from torchdata_ext.core.summary import Displayed, Summary

_FORMAT = "torchdata_ext.sampler"
_VERSION = 4

_NAMED_IF_USED: PlanIdentity = {
    "two lengths": False,
    "cost": False,
    "mix": False,
    "even": True,
    "pack": False,
    "together": None,
}
"""The options that an identity names only if they are in use, with what their absence means."""


class PlannedSampler(Sampler[list[int]], Displayed):
    """This is the base class of our batch samplers.

    They plan a whole epoch, share it among ranks, and resume anywhere in it.
    """

    _core: Planner
    _core_class: type[Planner]

    def __getstate__(self) -> dict[str, Any]:
        """Give the planner's attributes as the sampler's, so that no pickle names its class."""
        state = vars(self).copy()
        for name, value in vars(state.pop("_core")).items():
            state[f"_{name}"] = value
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state.copy()
        self._core = object.__new__(self._stored_core_class(state))
        state = upgrade(self._core.kind, state)
        for name in self._core.stored:
            if f"_{name}" in state:
                setattr(self._core, name, state.pop(f"_{name}"))
        vars(self).update(state)  # A user's subclass may have attributes of its own.

    def _stored_core_class(self, state: dict[str, Any]) -> type[Planner]:
        """Return the class of a pickle's planner, and take what names it out of the state."""
        return self._core_class

    @property
    def sampler(self) -> "_EpochSetter":
        """An object that passes `set_epoch` on, for frameworks that call it on this attribute."""
        if self._core.is_sharded:
            return _ShardedEpochSetter(self)
        return _EpochSetter(self)

    if not TYPE_CHECKING:  # A type checker would then let any misspelt attribute pass.

        def __getattr__(self, name: str) -> Any:
            """Give a `batch_size` to Lightning's DeepSpeed strategy, and to no other caller.

            That strategy won't start without one, and only keeps count with it. Accelerate would
            take it for the size of every batch, and lose samples.
            """
            if name == "batch_size" and callers.is_deepspeed_strategy():
                return self._core.usual_batch_size()
            return getattr(super(), "__getattr__", super().__getattribute__)(name)

    def _summary(self) -> Summary:
        return self._core.summary()

    def __len__(self) -> int:
        return self._core.steps()

    def __iter__(self) -> Iterator[list[int]]:
        return _PlanIterator(self._core)

    def set_epoch(self, epoch: int) -> None:
        """Fix the epoch, and so the order. Until this is called, each pass is a new epoch."""
        self._core.epoch = operator.index(epoch)
        self._core.pinned = True

    def state_dict(self) -> dict[str, Any]:
        """Return the seed and the next epoch as plain data.

        The place within an epoch is the iterator's state.
        """
        return {**_header(self._core), "seed": self._core.seed, "epoch": self._core.epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the seed from `state_dict`, and the next epoch too unless `set_epoch` has fixed it.

        A state that was saved with other data or options is a `ValueError`, which names what
        differs.
        """
        planner = self._core
        _check_state(state_dict, planner)
        planner.seed = state_dict["seed"]
        planner.has_seed = True
        if not planner.pinned:
            planner.epoch = state_dict["epoch"]


def sharded_copy(sampler: PlannedSampler, rank: int, ranks: int) -> PlannedSampler:
    """Return a copy of the sampler that gives that rank's share."""
    sharded = copy.copy(sampler)
    sharded._core = copy.copy(sampler._core)  # A subclass's own way of copying may share it.
    sharded._core.place = rank, ranks
    return sharded


class _PlanIterator(Iterator[Any]):
    """This iterates over one epoch of a `PlannedSampler`. Its state is the place in that epoch.

    It does nothing until its first batch, because torch calls `iter()` twice for each epoch.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.epoch: int | None = None
        self._settings: PlanSettings | None = None
        """Those that the epoch began with, perhaps in an earlier run, once they are known."""
        self._earlier: list[EpochPart] = []
        """The parts of the epoch that ran on other numbers of ranks."""
        self._plan: Plan | None = None
        self._position = 0
        self.gives_arrays = False

    def _begin(self) -> Plan:
        planner = self._planner
        planner.check_sharding()
        if self.epoch is None:
            self.epoch = planner.begin_epoch()
        self._settings = self._settings or planner.settings()
        rank, ranks = planner.rank_and_count()
        return planner.rank_plan(self.epoch, rank, ranks, self._earlier, self._settings)

    def __next__(self) -> Any:
        if self._plan is None:
            self._plan = self._begin()
        order, starts, stops = self._plan
        position = self._position
        if position >= len(starts):
            raise StopIteration
        self._position += 1
        batch = order[starts[position] : stops[position]]
        return batch.astype(np.int64, copy=False) if self.gives_arrays else batch.tolist()

    def state_dict(self) -> dict[str, Any]:
        _, ranks = self._planner.rank_and_count()
        parts = [*self._earlier, EpochPart(int(ranks), self._position)]
        return {
            **_header(self._planner),
            "epoch": self.epoch,
            "settings": copy.copy(self._settings),
            "legs": [list(part) for part in parts],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _check_state(state_dict, self._planner)
        _, ranks = self._planner.rank_and_count()
        parts = [EpochPart(*part) for part in state_dict["legs"]]
        # On as many ranks as before, the last part goes on. On any other number a new one begins.
        self._position = parts.pop().steps if parts[-1].ranks == ranks else 0
        self.epoch = state_dict["epoch"]
        self._earlier = [] if self.epoch is None else parts
        self._plan = None
        # Version 1 has none, so its epoch goes on with the sampler's own.
        self._settings = dict(state_dict.get("settings") or {}) or None


def give_arrays(iterator: object) -> None:
    """Have an iterator of one of our samplers give arrays, since our datasets need no lists."""
    if isinstance(iterator, _PlanIterator):
        iterator.gives_arrays = True


def epoch_of(iterator: object) -> int | None:
    """Return the epoch that an iterator of one of our samplers has begun, or None for any other."""
    return iterator.epoch if isinstance(iterator, _PlanIterator) else None


class _EpochSetter(Sampler[int]):
    """This stands in as a batch sampler's `sampler`, which is where frameworks call `set_epoch`."""

    def __init__(self, batches: PlannedSampler) -> None:
        self._batches = batches

    def set_epoch(self, epoch: int) -> None:
        self._batches.set_epoch(epoch)

    def __len__(self) -> int:
        return self._batches._core.samples_per_epoch()

    def __iter__(self) -> Iterator[int]:
        raise TypeError("This only passes set_epoch on. Iterate the batch sampler.")


class _ShardedEpochSetter(_EpochSetter, DistributedSampler[int]):
    """This is a `DistributedSampler` by type, which tells Lightning not to shard the batches."""


def advanced(state: dict[str, Any], batches: int) -> dict[str, Any]:
    """Return the state that an iterator with this one has so many batches later."""
    *earlier, (ranks, steps) = state["legs"]
    return {**state, "legs": [*earlier, [ranks, steps + batches]]}


def left_after_other_ranks(sampler: PlannedSampler, state: dict[str, Any]) -> int | None:
    """Count the batches that an iterator with this state has yet to give.

    It is None unless a part of its epoch ran on another number of ranks.
    """
    if state.get("format") != _FORMAT:  # A subclass may have an iterator of its own.
        return None
    iterator = _PlanIterator(sampler._core)
    iterator.load_state_dict(state)
    if not iterator._earlier:
        return None
    return len(iterator._begin().starts) - iterator._position


def _header(planner: Planner) -> dict[str, Any]:
    """Return the entries that every state begins with."""
    batches, samples = planner.counts()
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "sampler": planner.kind,
        "plan": planner.identity.copy(),
        "counts": [int(batches), int(samples)],
    }


def _check_state(state: dict[str, Any], planner: Planner) -> None:
    """Raise a `ValueError` that says why, unless the state is from a sampler with this plan."""
    version = state.get("version")
    if state.get("format") != _FORMAT or not isinstance(version, int) or version < 1:
        raise ValueError(
            f"This is not a sampler state: its format is {state.get('format')!r}, not {_FORMAT!r}."
        )
    if version > _VERSION:
        raise ValueError(
            f"This sampler state has format version {version}, and this release reads up to "
            f"{_VERSION}. Upgrade torchdata_ext."
        )
    kind = planner.kind
    if state.get("sampler", kind) != kind:
        raise ValueError(f"The state doesn't fit this {kind}: it is from a {state['sampler']}.")
    reasons = _differences(state.get("plan", {}), planner.identity)
    had, has = tuple(state["counts"]), planner.counts()
    if had != has:
        reasons.append(
            f"it had {had[0]} batches of {had[1]} samples, and now has {has[0]} of {has[1]}"
        )
    if reasons:
        raise ValueError(
            f"The state doesn't fit this sampler: {'; '.join(reasons)}. Build the sampler with the "
            "data and options that it had then, or leave the state out and call set_epoch to start "
            "an epoch afresh."
        )


def _differences(saved: PlanIdentity, ours: PlanIdentity) -> list[str]:
    """Describe each option that differs, and the first fingerprint, from which the rest follow."""
    saved = {**_NAMED_IF_USED, **saved}
    options, fingerprints = [], []
    for name, value in {**_NAMED_IF_USED, **ours}.items():
        # A state of version 1, or a sampler unpickled from release 0.1, knows less about itself.
        if name not in saved or saved[name] == value:
            continue
        if isinstance(value, str):
            fingerprints.append(f"the {name} differ")
        else:
            options.append(f"{name} was {saved[name]!r} and is now {value!r}")
    return options + fingerprints[:1]
