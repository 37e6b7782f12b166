"""Every private torch name we use. A test checks each against the installed torch."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    StackDataset,
    Subset,
    default_collate,
    get_worker_info,
)

missing: str | None = None
"""What this torch lacks.

Our loader then hands over to torch's, and our datasets take no shortcuts.
"""


class _StandIn(IterableDataset[None]):
    """This is a dataset, a sample and a batch for `_check_behaviour`."""

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[None]:
        yield None


def _check_behaviour() -> None:
    """Raise if torch no longer heeds a name that we override or assign.

    That would otherwise fail in silence.
    """
    for name in ("_get_iterator", "_index_sampler"):
        getattr(DataLoader, name)
    trial = _StandIn()

    loader = DataLoader(trial)
    len(loader)
    if getattr(loader, "_IterableDataset_len_called", None) != 1:
        raise AttributeError("len(loader) doesn't set _IterableDataset_len_called")

    earlier = _worker._worker_info
    _worker._worker_info = _worker.WorkerInfo(id=0, num_workers=1, seed=0, dataset=trial)
    try:
        if getattr(get_worker_info(), "dataset", None) is not trial:
            raise AttributeError("get_worker_info doesn't use _worker_info")
    finally:
        _worker._worker_info = earlier

    collate_fn_map[_StandIn] = lambda batch, **_: batch[0]
    try:
        default_collate([trial])  # A TypeError, unless it looks in that map.
    finally:
        del collate_fn_map[_StandIn]


try:
    from torch.utils.data._utils import collate as _collate
    from torch.utils.data._utils import fetch as _fetch
    from torch.utils.data._utils import pin_memory as _pin
    from torch.utils.data._utils import worker as _worker

    collate_fn_map: dict[Any, Callable[..., Any]] = _collate.default_collate_fn_map
    collate_tensors = _collate.collate_tensor_fn
    collate_arrays = _collate.collate_numpy_array_fn
    pin_memory = _pin.pin_memory
    profiler_enabled = torch._C._autograd._profiler_enabled
    _FETCH = _fetch._MapDatasetFetcher.fetch.__code__
    _SUBSET, _STACK = Subset.__getitems__.__code__, StackDataset.__getitems__.__code__
    _CUMSUM = ConcatDataset.cumsum.__code__
    _check_behaviour()
except (ImportError, AttributeError, TypeError) as error:
    missing, collate_fn_map = str(error), {}

_OWN_PACKAGES = ("torch.", "torchdata_ext.")
_last_stock: tuple[Any, ...] = ()  # Datasets ask for every batch.


def is_stock_collate(collate_fn: object) -> bool:
    """Whether this is `default_collate` with no user's rule for tensors, numbers or containers."""
    if collate_fn is not default_collate or missing:
        return False
    return _are_stock(tuple(collate_fn_map), tuple(collate_fn_map.values()))


def _are_stock(all_kinds: tuple[Any, ...], rules: tuple[Any, ...]) -> bool:
    global _last_stock
    if (all_kinds, rules) == _last_stock:
        return True
    for kinds, rule in zip(all_kinds, rules, strict=True):
        if not getattr(rule, "__module__", "").startswith(_OWN_PACKAGES):
            for kind in kinds if isinstance(kinds, tuple) else (kinds,):
                if kind.__module__ in ("builtins", "numpy", "torch", "collections.abc"):
                    return False
    _last_stock = all_kinds, rules
    return True


def calling_collate_fn() -> Callable[..., Any] | None:
    """From `__getitems__`: the function to which torch's loader is about to pass the result.

    None unless torch's fetcher made the call, directly or through `Subset`. Any other caller may
    look at the samples.
    """
    if missing:
        return None
    frame = sys._getframe(1).f_back
    while frame is not None and frame.f_code is _SUBSET:
        frame = frame.f_back
    if frame is None or frame.f_code is not _FETCH:
        return None
    return getattr(frame.f_locals["self"], "collate_fn", None)


def asked_dataset() -> Any:
    """Return the object on which torch looked up `__getitems__`, if torch did.

    Only a function that `__getitems__` calls may ask.
    """
    frame = None if missing else sys._getframe(2).f_back
    if frame is None:
        return None
    if frame.f_code is _FETCH or frame.f_code is _SUBSET:
        return getattr(frame.f_locals["self"], "dataset", None)
    return frame.f_locals.get("dataset") if frame.f_code is _STACK else None


def concatenated_parts() -> Any:
    """Return the parts of the `ConcatDataset` being made, if that is what asks for a length.

    Only a function that `__len__` calls may ask.
    """
    frame = None if missing else sys._getframe(2).f_back
    if frame is None or frame.f_code is not _CUMSUM:
        return None
    return frame.f_locals[_CUMSUM.co_varnames[0]]


def publish_worker_info(worker: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Feed `torch.utils.data.get_worker_info`."""
    _worker._worker_info = _worker.WorkerInfo(
        id=worker, num_workers=num_workers, seed=seed, dataset=dataset
    )


def reported_length(loader: DataLoader[Any]) -> int | None:
    """The length that an iterable dataset gave, if `len(loader)` was ever asked."""
    return getattr(loader, "_IterableDataset_len_called", None)


def index_sampler(loader: DataLoader[Any]) -> Any:
    """Return what torch's iterator would take its indices from.

    A subclass may have overridden it.
    """
    if missing:
        if loader.batch_sampler is None:
            return loader.sampler
        return loader.batch_sampler
    return loader._index_sampler


def default_store() -> Any:
    """Return the default process group's key-value store, or None if torch hides it."""
    getter = getattr(torch.distributed.distributed_c10d, "_get_default_store", None)
    return getter() if getter else None


def why_bypassed(loader: DataLoader[Any], ours: type) -> str:
    """Explain an `iter(loader)` that never reached the `_get_iterator` of the class `ours`."""
    if type(loader)._get_iterator is not ours._get_iterator:  # type: ignore[attr-defined]
        return f"{type(loader).__name__} overrides _get_iterator, so it runs on its own iterator."
    return (
        f"In torch {torch.__version__}, iter() didn't call _get_iterator, so loaders run on "
        "torch's own iterator."
    )
