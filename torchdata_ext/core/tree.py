"""Walking nested batches."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any


def _is_dataclass(node: object) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """Apply `function` to what mappings, lists, tuples and dataclasses hold, keeping their types."""
    if isinstance(node, Mapping):
        items = {key: map_leaves(function, value) for key, value in node.items()}
        if not isinstance(node, MutableMapping):
            return items
        mapping = copy.copy(node)
        for key, value in items.items():
            mapping[key] = value
        return mapping
    if isinstance(node, list):
        sequence = copy.copy(node)
        sequence[:] = [map_leaves(function, value) for value in node]
        return sequence
    if isinstance(node, tuple):
        values = [map_leaves(function, value) for value in node]
        # `_make` skips a named tuple's own __new__, which may check or convert.
        return getattr(type(node), "_make", type(node))(values)
    if _is_dataclass(node):
        instance = copy.copy(node)
        for field in dataclasses.fields(node):
            object.__setattr__(instance, field.name, map_leaves(function, getattr(node, field.name)))
        return instance
    return function(node)


def named_leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with the Python that reaches it, such as `['audio'][0]`."""
    if isinstance(node, Mapping):
        for key, value in node.items():
            yield from named_leaves(value, f"{path}[{key!r}]")
    elif isinstance(node, list | tuple):
        for position, value in enumerate(node):
            yield from named_leaves(value, f"{path}[{position}]")
    elif _is_dataclass(node):
        for field in dataclasses.fields(node):
            yield from named_leaves(getattr(node, field.name), f"{path}.{field.name}")
    else:
        yield path, node
