"""Walking nested batches."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

Stop = Callable[[Any], bool] | None
"""Picks containers to treat as leaves."""

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})


def _is_dataclass(node: object) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def map_leaves(function: Callable[[Any], Any], node: Any, stop: Stop = None) -> Any:
    """Apply `function` to what mappings, lists, tuples and dataclasses hold, keeping types."""
    if stop is not None and stop(node):
        return function(node)
    if isinstance(node, Mapping):
        items = {key: map_leaves(function, value, stop) for key, value in node.items()}
        if not isinstance(node, MutableMapping):
            return items
        mapping = copy.copy(node)
        for key, value in items.items():
            mapping[key] = value
        return mapping
    if isinstance(node, list):
        sequence = copy.copy(node)
        sequence[:] = [map_leaves(function, value, stop) for value in node]
        return sequence
    if isinstance(node, tuple):
        values = [map_leaves(function, value, stop) for value in node]
        # `_make` skips a named tuple's own __new__, which may check or convert.
        return getattr(type(node), "_make", type(node))(values)
    if _is_dataclass(node):
        instance = copy.copy(node)
        for field in dataclasses.fields(node):
            value = map_leaves(function, getattr(node, field.name), stop)
            object.__setattr__(instance, field.name, value)
        return instance
    return function(node)


def _steps(node: Any) -> Iterator[tuple[str, Any]] | None:
    if isinstance(node, Mapping):
        return ((f"[{key!r}]", value) for key, value in node.items())
    if isinstance(node, list | tuple):
        return ((f"[{position}]", value) for position, value in enumerate(node))
    if _is_dataclass(node):
        return ((f".{field.name}", getattr(node, field.name)) for field in dataclasses.fields(node))
    return None


def only_scalars(node: Any) -> bool:
    """Tell whether this is a list of plain numbers or strings, and so holds no tensor."""
    return type(node) is list and _SCALARS.issuperset(map(type, node))


def children(node: Any) -> list[Any]:
    """Return what a container holds directly, which for a leaf is nothing."""
    return [value for _, value in _steps(node) or ()]


def named_leaves(node: Any, path: str = "", stop: Stop = None) -> Iterator[tuple[str, Any]]:
    """Yield each leaf of a nested batch after its path, such as `['audio'][0]`."""
    steps = None if stop is not None and stop(node) else _steps(node)
    if steps is None:
        yield path, node
    for step, value in steps or ():
        yield from named_leaves(value, path + step, stop)


def as_collated(batch: Any) -> Any:
    """Turn a batch's plain tuples into lists, as `default_collate` does."""
    if type(batch) is dict:
        return {key: as_collated(value) for key, value in batch.items()}
    if type(batch) is tuple:
        return [as_collated(value) for value in batch]
    return batch
