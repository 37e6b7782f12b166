"""`enable`: our engine under loaders that other people's code builds.

We replace only `DataLoader.__iter__`. Replacing the class would miss subclasses, and frameworks test for it.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

from torch.utils import data

from torchdata_ext.loader.config import OPTION_DEFAULTS
from torchdata_ext.loader.dataloader import DataLoader
from torchdata_ext.loader.shadow import LoaderRecord, ShadowLoader

_TORCH_OPTIONS = ("num_workers", "prefetch_factor", "persistent_workers", "timeout", "multiprocessing_context")
_OPTIONS = (*OPTION_DEFAULTS, *_TORCH_OPTIONS, "pin_memory")

Iterate = Callable[[data.DataLoader[Any]], Any]


class LoaderPatch:
    """A patch hands torch's loaders to their shadow loaders, with one set of options, and lists the
    loaders that it has met.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(f"enable() has no option {min(unknown)!r}. It takes {', '.join(_OPTIONS)}.")
        DataLoader(data.Subset(data.Dataset(), ()), **{"num_workers": 1, **options})  # For its checks.
        # A loader that can't take "auto" would otherwise be left with a seed that it refuses.
        self._options = {**options, "seeding": "batch"} if options.get("seed") is not None else dict(options)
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
    """What `enable` returns. Leaving its `with` block, or calling `close()`, gives torch its own engine back."""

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
        """One of our loaders for each of torch's that was iterated, in order, with its `stats` and `failures`.

        Where the program has dropped its loader, ours has those two and no dataset.
        """
        return [record.loader() for record in self._patch.records]

    def close(self) -> None:
        """Undo `enable`. An epoch that is under way goes on to its end, and the next one runs on torch's engine."""
        self._patch.is_on = False
        self._kept = [shadow for record in self._patch.records if (shadow := record.living()) is not None]
        for shadow in self._kept:
            shadow.detach()
        # One that somebody has wrapped since must stay, and only passes calls on.
        while (top := data.DataLoader.__iter__) in _replacements and not _replacements[top][0].is_on:
            data.DataLoader.__iter__ = _replacements.pop(top)[1]  # type: ignore[method-assign]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def enable(**options: Any) -> Enabled:
    """Run every torch `DataLoader` in this process on our engine, from its next epoch on, whoever built it.

    Without options, the batches and the random state are the same as on torch's engine. The result is a context
    manager. Its exit, or its `close()`, undoes this, and its `loaders` have the `stats` and `failures`.

    Args:
        options: Any option that our `DataLoader` adds to torch's, such as `on_error` or `concurrency`. Also torch's
            `num_workers` (which may be "auto"), `prefetch_factor`, `persistent_workers`, `timeout`,
            `multiprocessing_context` and `pin_memory`, which then replace what each loader was given.
    """
    return Enabled(LoaderPatch(options))
