"""A user's `keys` as a flat list, and the way back from flat values to the form that they had."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torchdata_ext.hdf5.column import Column, members_of, path_of
from torchdata_ext.hdf5.readers.stacked import Stacking

ColumnKey = str | Column
NamedKeys = Mapping[str, "ColumnKey | NamedKeys"]
Keys = ColumnKey | Sequence[ColumnKey | NamedKeys] | NamedKeys


class SampleKey(NamedTuple):
    """A key is one value of a sample, which is read from one or more of a dataset's columns."""

    name: str
    """Within nested dicts, their names and its own, with slashes between."""
    numbers: range
    """Those of its columns."""
    stacking: Stacking | None
    place: Hashable
    """Where it is in a sample, by which the parts of a sum match their keys."""


class _Branch(NamedTuple):
    """A branch is a dict or a tuple of a sample. None stands for a key's value or its mask."""

    names: tuple[Hashable, ...] | None
    """Those of a dict."""
    children: "tuple[_Branch | None, ...]"

    def filled(self, values: Iterator[Any]) -> Any:
        items = [next(values) if child is None else child.filled(values) for child in self.children]
        return tuple(items) if self.names is None else dict(zip(self.names, items, strict=True))


_WITH_MASK = _Branch(None, (None, None))


class SampleForm:
    """A form holds the keys of a sample in order, and knows how they are nested.

    Args:
        root: The outermost dict or tuple, or None if a sample is one bare value.
    """

    def __init__(self, keys: list[SampleKey], root: _Branch | None) -> None:
        self.keys, self.root = keys, root
        self._is_flat = root is not None and not any(root.children)

    def filled(self, values: Sequence[Any]) -> Any:
        """Return a sample or a batch of these values, in which a mask follows each padded key."""
        root = self.root
        if root is None:
            return values[0]
        if not self._is_flat:
            return root.filled(iter(values))
        return tuple(values) if root.names is None else dict(zip(root.names, values, strict=True))


def flattened(keys: Keys) -> tuple[SampleForm, list[Column]]:
    """Return the form of these keys, and a column for each dataset or attribute in them."""
    found = _KeyCollector()
    if isinstance(keys, Mapping):
        root: _Branch | None = found.add_dict(keys, "", ())
    elif isinstance(keys, ColumnKey):
        root = found.add_unnamed(keys, 0)
    else:
        root = _Branch(None, tuple(map(found.add_unnamed, keys, itertools.count())))
    if not found.keys:
        raise ValueError("keys is empty. Name a dataset, or pass None for all of them.")
    return SampleForm(found.keys, root), found.columns


class _KeyCollector:
    """This lists the keys and their columns, and returns the branch that each part makes."""

    def __init__(self) -> None:
        self.keys: list[SampleKey] = []
        self.columns: list[Column] = []
        self._names: set[Hashable] = set()

    def _add_key(self, name: str | None, given: Any, place: Hashable) -> Column:
        if isinstance(given, list | tuple):
            raise TypeError(
                f"A key must be an HDF5 path, a Column or a dict of them, not {given!r}. For "
                f"several datasets in one tensor, write Column({given!r}, stack=0), or concat=-1."
            )
        column = given if isinstance(given, Column) else Column(given)
        members, first = members_of(column), len(self.columns)
        if name is None:
            name = "+".join(member.attribute or path_of(member) for member in members)
        stacking = None
        if column.stack is not None:
            stacking = Stacking(int(column.stack), is_new_axis=True)
        elif column.concat is not None:
            stacking = Stacking(int(column.concat), is_new_axis=False)
        self.columns += members
        self.keys.append(SampleKey(name, range(first, len(self.columns)), stacking, place))
        return column

    def add_unnamed(self, given: Any, position: int) -> _Branch | None:
        if isinstance(given, Mapping):
            return self.add_dict(given, "", (position,))
        return None if self._add_key(None, given, position).pad is None else _WITH_MASK

    def add_dict(self, keys: NamedKeys, prefix: str, above: tuple[Hashable, ...]) -> _Branch:
        if above and not keys:
            raise ValueError(f"The dict at {above[-1]!r} of keys is empty. Leave it out.")
        children: dict[Hashable, _Branch | None] = {}
        for own, given in keys.items():
            name = f"{prefix}{own}" if prefix else own
            if isinstance(given, Mapping):
                children[own] = self.add_dict(given, f"{name}/", (*above, own))
                continue
            if name in self._names:
                raise ValueError(
                    f"Two keys go by the name {name!r} in column() and where=. Rename one."
                )
            self._names.add(name)
            children[own] = None
            if self._add_key(name, given, (*above, own) if above else own).pad is not None:
                if f"{own}_mask" in keys:
                    raise ValueError(
                        f"Padding {name!r} adds '{name}_mask', which is already a key."
                    )
                children[f"{own}_mask"] = None
        return _Branch(tuple(children), tuple(children.values()))
