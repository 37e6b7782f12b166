"""`enable`: our engine under loaders that other people's code builds.

We replace only `DataLoader.__iter__`. Replacing the class would miss subclasses, and frameworks
test for it. Each of torch's loaders then gets a shadow loader of ours, which runs its epochs.

A shadow belongs to torch's loader and to its own iterators, so it keeps no dataset alive for longer
than they do. When it goes, it leaves its figures in its `LoaderRecord`.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from torch.utils import data

from torchdata_ext.compat import torch_private
from torchdata_ext.core.warning import warn
from torchdata_ext.diagnostics.report import FailureReport
from torchdata_ext.loader.config import OPTION_DEFAULTS, why_not_auto
from torchdata_ext.loader.dataloader import DataLoader, why_left_to_torch
from torchdata_ext.loader.history import config_of, history_of
from torchdata_ext.loader.iterator import LoaderIterator
from torchdata_ext.loader.order.samplers import sampler_chain
from torchdata_ext.loader.random_state import derive_seed
from torchdata_ext.loader.stats import LoaderStats
from torchdata_ext.loader.worker.concurrency import why_no_concurrency

_ATTRIBUTE = "_torchdata_ext_shadow"
_TORCH_OPTIONS = (
    "num_workers",
    "prefetch_factor",
    "persistent_workers",
    "timeout",
    "multiprocessing_context",
)
_OPTIONS = (*OPTION_DEFAULTS, *_TORCH_OPTIONS, "pin_memory")

Iterate = Callable[[data.DataLoader[Any]], Any]


def _no_samples() -> data.Dataset[Any]:
    return data.Subset(data.Dataset(), ())


@dataclass
class LoaderRecord:
    """A record stands for one of torch's loaders that has been iterated, and outlives it."""

    name: str
    samplers: tuple[str, ...]
    shadow: "weakref.ref[ShadowLoader] | None" = None
    stats: LoaderStats = field(default_factory=LoaderStats)
    failures: list[FailureReport] = field(default_factory=list)

    def living(self) -> "ShadowLoader | None":
        return self.shadow() if self.shadow else None

    def loader(self) -> DataLoader[Any]:
        """Return the shadow loader, or if that has gone, an empty loader with its figures."""
        shadow = self.living()
        if shadow is not None:
            return shadow
        remains = DataLoader[Any](_no_samples())
        remains.stats, remains.failures = self.stats, self.failures
        return remains


@dataclass
class _ShadowLink:
    """This holds a shadow loader among the attributes of torch's loader.

    It becomes None in a pickle or a deep copy.
    """

    shadow: "ShadowLoader"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@functools.cache
def _torchs_attributes() -> tuple[str, ...]:
    return tuple(vars(data.DataLoader(_no_samples())))


def _why_not_ours(loader: data.DataLoader[Any]) -> str | None:
    """Return why this loader must stay on its own iterator, or None if ours can replace it."""
    reason = why_left_to_torch(loader)  # type: ignore[arg-type]
    if reason:
        return reason
    kind, context = type(loader), loader.multiprocessing_context
    for name in ("_get_iterator", "_auto_collation"):
        is_overridden = getattr(kind, name, None) is not getattr(data.DataLoader, name, None)
        if is_overridden or name in vars(loader):
            return f"{kind.__name__} overrides {name}, so it runs on its own iterator."
    # MONAI has a context whose workers are threads.
    if context is not None and not type(context).__module__.startswith("multiprocessing."):
        return (
            f"Its workers come from {type(context).__name__}, so it runs on torch's own iterator."
        )
    if not isinstance(getattr(loader, "_iterator", None), LoaderIterator | None):
        return "Its persistent workers were already running, so it stays on torch's own iterator."
    return None


def _fitting(options: dict[str, Any], dataset: Any) -> dict[str, Any]:
    """Return the options that suit this dataset.

    One script has many loaders, so we warn of the rest and go on.
    """
    reasons = {}
    if (options.get("concurrency") or 1) > 1:
        reasons["concurrency"] = why_no_concurrency(dataset)
    if options.get("num_workers") == "auto":
        reason = why_not_auto(dataset)
        if reason:
            reasons["num_workers"] = f"Its batches depend on the number of workers, since {reason}."
    elif "num_workers" in options and isinstance(dataset, data.IterableDataset):
        reasons["num_workers"] = "What an iterable dataset gives depends on the number of workers."
    for name, reason in reasons.items():
        if reason:
            warn(
                f"{name}={options[name]!r} is not applied to the loader of "
                f"{type(dataset).__name__}. {reason}"
            )
    return {name: value for name, value in options.items() if not reasons.get(name)}


class ShadowLoader(DataLoader[Any]):
    """A shadow loader runs the epochs of one of torch's loaders.

    It takes that loader's attributes afresh for each epoch, with the options of `enable` over them.
    """

    _record: LoaderRecord | None = None

    def __init__(
        self, original: data.DataLoader[Any], options: dict[str, Any], records: list[LoaderRecord]
    ) -> None:
        self._wanted = options
        options = _fitting(options, original.dataset)
        ours = {name: value for name, value in options.items() if name in OPTION_DEFAULTS}
        name = f"{type(original).__name__} of {type(original.dataset).__name__}"
        chain = sampler_chain(torch_private.index_sampler(original))
        samplers = tuple(type(link).__name__ for link in chain)
        # A program may build a loader for each epoch. Only like loaders count, so that ranks still
        # agree on the seed when one of them alone validates.
        number = sum((record.name, record.samplers) == (name, samplers) for record in records)
        if number and ours.get("seed") is not None:
            ours["seed"] = derive_seed(ours["seed"], "loader", number)
        super().__init__(_no_samples(), **ours)
        history_of(self).default_depth = "prefetch_factor" not in options
        self._original = weakref.ref(original)
        self._overrides = {name: value for name, value in options.items() if name not in ours}
        self._record = LoaderRecord(name, samplers, weakref.ref(self))
        records.append(self._record)

    @classmethod
    def of(
        cls, loader: data.DataLoader[Any], options: dict[str, Any], records: list[LoaderRecord]
    ) -> "ShadowLoader":
        """Return this loader's shadow loader for these options. A new one is added to `records`."""
        link = vars(loader).get(_ATTRIBUTE)
        # A shallow copy has another loader's link.
        if link is not None and link.shadow._original() is loader:
            if link.shadow._wanted is options:
                return link.shadow
            link.shadow.detach()
        shadow = cls(loader, options, records)
        vars(loader)[_ATTRIBUTE] = _ShadowLink(shadow)
        return shadow

    @property
    def _index_sampler(self) -> Any:
        return vars(self).get("_indices", self.batch_sampler)

    def begin_epoch(self, loader: data.DataLoader[Any]) -> Any:
        """Return an iterator in place of `iter(loader)`, or None if it must make its own."""
        self._follow(loader)
        reason = _why_not_ours(loader)
        if reason:
            if self._wanted and "stats" not in vars(self):
                warn(f"{reason} It goes without {', '.join(self._wanted)}.")
            self.stats = LoaderStats(
                num_workers=loader.num_workers, engine="torch", engine_reason=reason
            )
            self._iterator = None
            return None
        vars(self).pop("stats", None)
        self._apply_overrides()
        # Planning an epoch again draws another seed, and the run would no longer be torch's.
        history_of(self).follows_set_epoch = config_of(self).seeding == "batch"
        try:
            batches = iter(self)
        finally:
            # Persistent workers belong to torch's loader, where frameworks drop them.
            vars(loader)["_iterator"], self._iterator = self._iterator, None
        vars(batches)[_ATTRIBUTE] = self
        return batches

    def _follow(self, loader: data.DataLoader[Any]) -> None:
        mine = vars(self)
        mine.update({name: getattr(loader, name, mine[name]) for name in _torchs_attributes()})
        mine["_indices"] = torch_private.index_sampler(loader)

    def _apply_overrides(self) -> None:
        overrides, mine = dict(self._overrides), vars(self)
        if "num_workers" in overrides:
            self.num_workers = overrides.pop("num_workers")
        if "pin_memory" in overrides:
            self.pin_memory = overrides.pop("pin_memory")
        if not self.num_workers:  # The rest of them are about workers.
            if "num_workers" in self._overrides:
                mine.update(timeout=0, prefetch_factor=None, persistent_workers=False)
            return
        if "multiprocessing_context" in overrides:
            self.multiprocessing_context = overrides.pop("multiprocessing_context")
        mine.update(overrides)
        if self.prefetch_factor is None and self._overrides.get("num_workers") != "auto":
            self.prefetch_factor = 2

    def detach(self) -> None:
        """Leave torch's loader as it was.

        An epoch that is under way goes on, and its workers end with it.
        """
        loader = self._original()
        link = None if loader is None else vars(loader).get(_ATTRIBUTE)
        if link is not None and link.shadow is self:
            del vars(loader)[_ATTRIBUTE]
            if isinstance(vars(loader).get("_iterator"), LoaderIterator):
                vars(loader)["_iterator"] = None

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if self._record is not None and not is_finalizing():
            self._record.stats, self._record.failures = self.stats, self.failures


class LoaderPatch:
    """A patch hands torch's loaders to their shadows, with one set of options, and lists them."""

    def __init__(self, options: dict[str, Any]) -> None:
        unknown = options.keys() - _OPTIONS
        if unknown:
            raise TypeError(
                f"enable() has no option {min(unknown)!r}. It takes {', '.join(_OPTIONS)}."
            )
        # Building a loader checks the options' values.
        DataLoader(_no_samples(), **{"num_workers": 1, **options})
        # A loader that can't take "auto" would otherwise be left with a seed that it refuses.
        self._options = dict(options)
        if options.get("seed") is not None:
            self._options["seeding"] = "batch"
        self.records: list[LoaderRecord] = []
        self.is_on = True

    def iterate(self, loader: data.DataLoader[Any], otherwise: Iterate) -> Any:
        """Return `iter(loader)` from our engine, or else from `otherwise`."""
        # A loader inside a worker belongs to the dataset, and can't have workers of its own.
        if self.is_on and not isinstance(loader, DataLoader) and data.get_worker_info() is None:
            batches = ShadowLoader.of(loader, self._options, self.records).begin_epoch(loader)
            if batches is not None:
                return batches
        return otherwise(loader)


_replacements: dict[Any, tuple[LoaderPatch, Iterate]] = {}
"""For each `__iter__` that we have put in, its patch and the one that it replaced."""


class Enabled:
    """What `enable` returns.

    Leaving its `with` block, or calling `close()`, gives torch its own engine back.
    """

    def __init__(self, patch: LoaderPatch) -> None:
        self._patch, self._kept = patch, list[ShadowLoader]()
        replaced = data.DataLoader.__iter__

        @functools.wraps(replaced)
        def __iter__(loader: data.DataLoader[Any]) -> Any:
            return patch.iterate(loader, replaced)

        _replacements[__iter__] = patch, replaced
        data.DataLoader.__iter__ = __iter__  # type: ignore[method-assign]

    @property
    def loaders(self) -> list[DataLoader[Any]]:
        """One of our loaders for each of torch's that was iterated, in order.

        Each has its `stats` and `failures`.

        Where the program has dropped its loader, ours has those two and no dataset.
        """
        return [record.loader() for record in self._patch.records]

    def close(self) -> None:
        """Undo `enable`.

        An epoch that is under way goes on to its end, and the next one runs on torch's engine.
        """
        self._patch.is_on = False
        shadows = (record.living() for record in self._patch.records)
        self._kept = [shadow for shadow in shadows if shadow is not None]
        for shadow in self._kept:
            shadow.detach()
        # One that somebody has wrapped since must stay, and only passes calls on.
        while data.DataLoader.__iter__ in _replacements:
            patch, replaced = _replacements[data.DataLoader.__iter__]
            if patch.is_on:
                break
            del _replacements[data.DataLoader.__iter__]
            data.DataLoader.__iter__ = replaced  # type: ignore[method-assign]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def enable(**options: Any) -> Enabled:
    """Run every torch `DataLoader` in this process on our engine, from its next epoch on.

    It doesn't matter who built the loader. Without options, the batches and the random state are
    the same as on torch's engine. The result is a context manager. Its exit, or its `close()`,
    undoes this, and its `loaders` have the `stats` and `failures`.

    It holds for this process and those forked from it. A spawned process imports your script again,
    so call it outside of `if __name__ == "__main__":`. Of several calls, the latest that is still
    open applies. An epoch that is under way when it is closed goes on to its end.

    torch's loaders gain no `state_dict()`, since frameworks would start to save it, and a
    `set_epoch` after `iter()` comes too late for them, as it does in torch. These stay on torch's
    engine, and their `stats.engine_reason` says why:

    - DataPipes.
    - A subclass that overrides `_get_iterator`, such as litdata's loader or PyTorch Geometric's
      `NeighborLoader`.
    - A loader whose workers are threads, or were running before this call.

    A loader inside a worker is left alone, and so is one whose `__iter__` never calls torch's, such
    as torchdata's `StatefulDataLoader`.

    Args:
        options: Any option that our `DataLoader` adds to torch's, such as `on_error` or
            `concurrency`. Also torch's `num_workers` (which may be "auto"), `prefetch_factor`,
            `persistent_workers`, `timeout`, `multiprocessing_context` and `pin_memory`, which then
            replace what each loader was given. A loader goes without an option that doesn't suit
            its dataset, with a warning. The first loader of each kind takes `seed`, and each later
            one a seed derived from it.
    """
    return Enabled(LoaderPatch(options))
