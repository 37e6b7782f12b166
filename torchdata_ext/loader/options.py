"""Checks on the options that the loader and `parallel_map` share."""

from numbers import Integral, Real
from typing import Any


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
