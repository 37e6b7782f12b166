"""The checks over a walk, which find what goes wrong once a dataset is copied or shared.

Those are private generators, open files, and changes that the workers' copies have missed. The
names in a user's code only decide whether to warn, or to refuse sooner than we otherwise would.
"""

import contextlib
import io
import math
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torchdata_ext.compat.multiprocessing_private import is_process_lock
from torchdata_ext.diagnostics.walk import THREAD_LOCKS, Owners, Reached, code_names, walk
from torchdata_ext.system.generators import GENERATORS, state_of

_GLOBAL = (random.random.__self__, np.random.get_state.__self__, torch.default_generator)  # type: ignore[attr-defined]

# Code that mentions one of these has most likely dealt with the matter.
_RESEEDS = {
    "getpid",
    "get_worker_info",
    "initial_seed",
    "manual_seed",
    "seed",
    "default_rng",
    "RandomState",
    "Random",
}
_REOPENS = {"getpid", "get_worker_info", "register_at_fork"}

_VALUES = 64  # Of an array, that an outline looks at.


def private_generators(roots: dict[str, Any], *, every_dataset: bool = False) -> Iterator[Reached]:
    """Yield the random generators that `roots` hold, except the global and system ones."""
    for reached in walk(roots, every_dataset=every_dataset):
        kind = type(reached.value)
        is_copied = issubclass(kind, GENERATORS) and not issubclass(kind, random.SystemRandom)
        if is_copied and all(reached.value is not one for one in _GLOBAL):
            yield reached


def repeated_numbers_advice(roots: dict[str, Any], worker_init_fn: Any) -> str | None:
    """Return a warning if loading uses a private generator that no worker seems to reseed."""
    for path, _, owners in private_generators(roots):
        if _names_around(owners) & _RESEEDS or _is_renewed_by(worker_init_fn, owners):
            continue
        if _is_used(owners):
            return (
                f"{path} is a private random generator. Unless it is reseeded, each worker draws "
                "the same numbers from its copy in every epoch, as in torch. Use the global "
                'functions, or pass seeding="batch", which reseeds a map-style dataset\'s '
                "generators for each batch."
            )
    return None


def open_files(roots: dict[str, Any], samples: float = math.inf) -> Iterator[Reached]:
    """Yield the open, readable files that `roots` hold.

    A container with an item for each of so many `samples` holds no file that they share.
    """
    for_each_sample: tuple[str, ...] = ()
    for reached in walk(roots):
        if type(reached.value) in (list, tuple, dict) and len(reached.value) >= samples:
            for_each_sample += (f"{reached.path}[",)
        elif _is_open_file(reached.value) and not reached.path.startswith(for_each_sample):
            yield reached


def process_locks(roots: dict[str, Any]) -> list[Any]:
    """Return the locks and semaphores of `multiprocessing` that `roots` or their `Value`s hold."""
    locks = []
    for _, value, _ in walk(roots):
        is_shared_value = type(value).__module__ == "multiprocessing.sharedctypes"
        if is_shared_value and hasattr(value, "get_lock"):
            value = value.get_lock()
        if is_process_lock(value):
            locks.append(value)
    return locks


def holds_a_lock(roots: dict[str, Any]) -> bool:
    """Tell whether `roots` hold a lock of any kind. That doesn't say what it guards."""
    return any(type(value) in THREAD_LOCKS or is_process_lock(value) for _, value, _ in walk(roots))


def stays_inherited(file: Reached, worker_init_fn: Any) -> bool:
    """Tell whether loading seems to use this file, and no forked worker seems to open its own."""
    owners = file.owners
    if _names_around(owners) & _REOPENS or _is_renewed_by(worker_init_fn, owners):
        return False
    return _is_used(owners)


def _is_open_file(value: Any) -> bool:
    soundfile = sys.modules.get("soundfile")
    if soundfile and issubclass(type(value), soundfile.SoundFile):
        return not value.closed
    if not any(base.__module__ in ("io", "_io") for base in type(value).__mro__):
        return False
    try:
        return value.readable() and (isinstance(value, io.BytesIO) or value.fileno() > 2)
    except Exception:  # It is closed, has no descriptor, or is a subclass that won't say.
        return False


def _names_around(owners: Owners) -> frozenset[str]:
    return frozenset().union(*(code_names(owner) for owner, _ in owners))


def _is_used(owners: Owners) -> bool:
    """Tell whether the owners' code names each attribute on the way to an object."""
    return _names_around(owners).issuperset(
        attribute for _, attribute in owners if attribute is not None
    )


def _is_renewed_by(worker_init_fn: Any, owners: Owners) -> bool:
    """An init function that reaches for the dataset is there to give each worker its own."""
    names = code_names(worker_init_fn) | code_names(type(worker_init_fn))
    return not names.isdisjoint({"dataset", *(attribute for _, attribute in owners)})


def outline(datasets: list[Any]) -> dict[str, Any]:
    """Describe each part of these datasets by its path, as quickly for large ones as small."""
    found = {}
    roots = {f"datasets[{number}]": dataset for number, dataset in enumerate(datasets)}
    for path, value, _ in walk(roots, into_globals=False):
        with contextlib.suppress(Exception):  # A proxy may refuse any question.
            found[path] = _describe(value)
    return found


def _describe(value: Any) -> Any:
    if isinstance(value, int | float | str | np.generic | range):
        return str(value)[:200]
    # Workers see a shared one change.
    if isinstance(value, torch.Tensor) and value.is_cpu and not value.is_shared():
        value = value.detach().reshape(-1)[:: value.numel() // _VALUES + 1]
        return str(value.tolist())
    is_in_memory = isinstance(value, np.ndarray) and not isinstance(value, np.memmap)
    if is_in_memory and not value.dtype.hasobject:
        return value.shape, zlib.crc32(value.flat[:: value.size // _VALUES + 1].tobytes())
    if isinstance(value, GENERATORS):
        return str(state_of(value))
    if type(value) in (list, tuple, dict, set):
        return len(value)
    return type(value).__name__
