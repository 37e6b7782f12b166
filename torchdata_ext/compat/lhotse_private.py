"""How lhotse's lazy sets are built of one another."""

from typing import Any


def is_lhotse_object(value: object) -> bool:
    return any(base.__module__.startswith("lhotse.") for base in type(value).__mro__)


def is_endless(lazy: Any) -> bool:
    """Return whether iterating over a set would never stop."""
    name = type(lazy).__name__
    if name == "LazyInfiniteApproximateMultiplexer":
        return True
    if name == "LazyRepeater" and lazy.times is None:
        return True
    if getattr(lazy, "stop_early", False):  # It ends with the first of its sources.
        return all(map(is_endless, _sources(lazy)))
    return any(map(is_endless, _sources(lazy)))


def _sources(lazy: Any) -> list[Any]:
    found = [getattr(lazy, name, None) for name in ("data", "source", "iterator")]
    found.extend(getattr(lazy, "iterators", ()))
    return list(filter(is_lhotse_object, found))
