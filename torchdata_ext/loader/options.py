"""The options that we add to torch's, and the checks that the loader and `parallel_map` share."""

import contextlib
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from torchdata_ext.device.backend import check_device_name
from torchdata_ext.loader.user_state import is_stateful
from torchdata_ext.system.machine import core_share


class AutoWorkers(int):
    """What `num_workers` reads after it was given as "auto".

    Frameworks compare it with numbers, and pass it to the loaders that they build. Ours then stay automatic, and
    torch's get a fair fixed count for this machine.
    """

    def __new__(cls) -> "AutoWorkers":
        return super().__new__(cls, max(1, min(int(core_share()), 8)))

    def __reduce__(self) -> tuple[Any, ...]:
        return AutoWorkers, ()


def worker_count(value: Any) -> Any:
    """Return the value to keep for a `num_workers` that the user gave."""
    if isinstance(value, str) and value != "auto":
        raise ValueError(f'num_workers must be an integer or "auto", not {value!r}.')
    return AutoWorkers() if isinstance(value, str) else value


def why_not_auto(dataset: Any) -> str | None:
    """Return the reason that this dataset's batches depend on the number of workers, or None if they don't."""
    if isinstance(dataset, IterableDataset):
        return "each worker iterates its own copy of an iterable dataset"
    return "each worker's copy of a dataset with state_dict() has its own state" if is_stateful(dataset) else None


class LoaderOptions(NamedTuple):
    """The loader's own options, with their defaults."""

    on_error: str = "raise"
    seeding: str = "worker"
    seed: int | None = None
    device: Any = None
    stall_warning: float | None = 60.0
    max_restarts: int = 100
    max_skipped: int | None = None
    worker_memory_limit: int | None = None
    concurrency: int | None = None

    def check(self) -> None:
        check_recovery(self.on_error, self.stall_warning, self.max_restarts, self.max_skipped)
        check_choice("seeding", self.seeding, ("worker", "batch"))
        check_count("worker_memory_limit", self.worker_memory_limit, optional=True, least=1)
        check_count("concurrency", self.concurrency, optional=True, least=1)
        check_device_name(self.device)
        if self.seed is not None and self.seeding != "batch":
            raise ValueError('seed needs seeding="batch". For torch\'s streams, use torch.manual_seed or generator.')
        if self.seed is not None and not isinstance(self.seed, Integral):
            raise ValueError(f"seed must be an integer, not {self.seed!r}.")

    def changed(self) -> dict[str, Any]:
        """Return those that differ from their defaults."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}


def read_options(attributes: dict[str, Any], given: dict[str, Any], *, subclass: bool) -> LoaderOptions:
    """Return the options in force, from those `given` to the constructor and the loader's present `attributes`.

    Assigning to an option changes it. But code written for torch's class may use the same names for its own purposes,
    so a name that wasn't given counts only where it can't be that.
    """
    options = LoaderOptions(**given)
    for name in LoaderOptions._fields:
        if name not in attributes:
            continue
        assigned = options._replace(**{name: attributes[name]})
        if name in given or (not subclass and name not in ("seed", "concurrency")):
            options = assigned
        elif name not in ("device", "concurrency"):
            with contextlib.suppress(ValueError):
                assigned.check()
                options = assigned
    return options


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_count(name: str, value: Any, *, optional: bool = False, least: int = 0) -> None:
    if not (value is None and optional) and (not isinstance(value, Integral) or int(value) < least):
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")


def check_recovery(on_error: Any, stall_warning: Any, max_restarts: Any, max_skipped: Any) -> None:
    check_choice("on_error", on_error, ("raise", "retry", "skip"))
    check_count("max_restarts", max_restarts)
    check_count("max_skipped", max_skipped, optional=True)
    if stall_warning is not None and not (isinstance(stall_warning, Real) and float(stall_warning) > 0):
        raise ValueError(f"stall_warning must be a positive number of seconds or None, not {stall_warning!r}.")
