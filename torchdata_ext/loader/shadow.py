"""The loader of ours that runs in place of one of torch's, under `enable`.

A shadow loader belongs to torch's loader and to its own iterators, so it keeps no dataset alive for
longer than they do. When it goes, it leaves its figures in its `LoaderRecord`.
"""

import functools
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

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
from torchdata_ext.loader.worker.overlap import why_no_concurrency

_ATTRIBUTE = "_torchdata_ext_shadow"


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
        if (shadow := self.living()) is not None:
            return shadow
        remains = DataLoader[Any](data.Subset(data.Dataset(), ()))
        remains.stats, remains.failures = self.stats, self.failures
        return remains


@dataclass
class _ShadowLink:
    """This holds a shadow loader among the attributes of torch's loader, and becomes None in a
    pickle or a deep copy.
    """

    shadow: "ShadowLoader"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@functools.cache
def _torchs_attributes() -> tuple[str, ...]:
    return tuple(vars(data.DataLoader(data.Subset(data.Dataset(), ()))))


def _why_not_ours(loader: data.DataLoader[Any]) -> str | None:
    """Return the reason that this loader must stay on the iterator that it has, or None if ours can replace that."""
    if reason := why_left_to_torch(loader):  # type: ignore[arg-type]
        return reason
    kind, context = type(loader), loader.multiprocessing_context
    for name in ("_get_iterator", "_auto_collation"):
        if name in vars(loader) or getattr(kind, name, None) is not getattr(data.DataLoader, name, None):
            return f"{kind.__name__} overrides {name}, so it runs on its own iterator."
    if context is not None and not type(context).__module__.startswith("multiprocessing."):
        return (
            f"Its workers come from {type(context).__name__}, so it runs on torch's own iterator."  # MONAI's threads.
        )
    if not isinstance(getattr(loader, "_iterator", None), LoaderIterator | None):
        return "Its persistent workers were already running, so it stays on torch's own iterator."
    return None


def _fitting(options: dict[str, Any], dataset: Any) -> dict[str, Any]:
    """Return the options that suit this dataset. One script has many loaders, so we warn of the rest and go on."""
    reasons = {}
    if (options.get("concurrency") or 1) > 1:
        reasons["concurrency"] = why_no_concurrency(dataset)
    if options.get("num_workers") == "auto":
        if reason := why_not_auto(dataset):
            reasons["num_workers"] = f"Its batches depend on the number of workers, since {reason}."
    elif "num_workers" in options and isinstance(dataset, data.IterableDataset):
        reasons["num_workers"] = "What an iterable dataset gives depends on the number of workers."
    for name, reason in reasons.items():
        if reason:
            warn(f"{name}={options[name]!r} is not applied to the loader of {type(dataset).__name__}. {reason}")
    return {name: value for name, value in options.items() if not reasons.get(name)}


class ShadowLoader(DataLoader[Any]):
    """A shadow loader takes the attributes of torch's loader afresh for each epoch, with the
    options of `enable` over them.
    """

    _record: LoaderRecord | None = None

    def __init__(self, original: data.DataLoader[Any], options: dict[str, Any], records: list[LoaderRecord]) -> None:
        self._wanted = options
        options = _fitting(options, original.dataset)
        ours = {name: value for name, value in options.items() if name in OPTION_DEFAULTS}
        name = f"{type(original).__name__} of {type(original.dataset).__name__}"
        samplers = tuple(type(link).__name__ for link in sampler_chain(torch_private.index_sampler(original)))
        # A program may build a loader for each epoch. Only like loaders count, so that ranks still agree on the seed
        # when one of them alone validates.
        number = sum((record.name, record.samplers) == (name, samplers) for record in records)
        if number and ours.get("seed") is not None:
            ours["seed"] = derive_seed(ours["seed"], "loader", number)
        super().__init__(data.Subset(data.Dataset(), ()), **ours)
        history_of(self).default_depth = "prefetch_factor" not in options
        self._original = weakref.ref(original)
        self._overrides = {name: value for name, value in options.items() if name not in ours}
        self._record = LoaderRecord(name, samplers, weakref.ref(self))
        records.append(self._record)

    @classmethod
    def of(cls, loader: data.DataLoader[Any], options: dict[str, Any], records: list[LoaderRecord]) -> "ShadowLoader":
        """Return this loader's shadow loader for these options. A new one is added to `records`."""
        link = vars(loader).get(_ATTRIBUTE)
        if link is not None and link.shadow._original() is loader:  # A shallow copy has another loader's link.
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
        """Return an iterator in place of `iter(loader)`, or None if that loader must make its own."""
        self._follow(loader)
        if reason := _why_not_ours(loader):
            if self._wanted and "stats" not in vars(self):
                warn(f"{reason} It goes without {', '.join(self._wanted)}.")
            self.stats = LoaderStats(num_workers=loader.num_workers, engine="torch", engine_reason=reason)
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
        """Leave torch's loader as it was. An epoch that is under way goes on, and its workers end with it."""
        loader = self._original()
        link = None if loader is None else vars(loader).get(_ATTRIBUTE)
        if link is not None and link.shadow is self:
            del vars(loader)[_ATTRIBUTE]
            if isinstance(vars(loader).get("_iterator"), LoaderIterator):
                vars(loader)["_iterator"] = None

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if self._record is not None and not is_finalizing():
            self._record.stats, self._record.failures = self.stats, self.failures
