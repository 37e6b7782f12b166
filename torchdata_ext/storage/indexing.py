"""Getting an index: mapped whole if it is stored and current, or else joined from old and new."""

import contextlib
import itertools
import json
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchdata_ext.core.display import progress
from torchdata_ext.storage import dependencies
from torchdata_ext.storage.dependencies import Fact
from torchdata_ext.storage.entries import VERSION, Draft, StoredIndex, Unusable
from torchdata_ext.storage.forking import map_in_processes
from torchdata_ext.storage.remote.urls import is_url
from torchdata_ext.storage.serialization import Serializer, Unstorable
from torchdata_ext.storage.store import Store, code_digest, digest
from torchdata_ext.storage.table import IndexTable

WORTH_SECONDS = 1.0
_MAX_TRIED = 4


class UnitIndex(NamedTuple):
    """This is the index of one unit, which is usually a file."""

    table: IndexTable
    summary: Any = None
    """What the scan found besides the rows."""
    is_view: bool = False
    """Whether the table is a slice of a larger one."""


class JoinedIndex(NamedTuple):
    """This is the index of several units, end to end."""

    table: IndexTable
    bounds: list[int]
    """The first row of each unit, and the end of the last."""
    summaries: list[Any]

    @classmethod
    def of(cls, units: Sequence[UnitIndex]) -> "JoinedIndex":
        tables = [unit.table for unit in units]
        bounds = list(itertools.accumulate((table.length for table in tables), initial=0))
        needs_no_copy = len(units) == 1 and not units[0].is_view
        table = tables[0] if needs_no_copy else IndexTable.concat(tables)
        return cls(table, bounds, [unit.summary for unit in units])

    def unit(self, number: int) -> UnitIndex:
        table = self.table.slice(self.bounds[number], self.bounds[number + 1])
        return UnitIndex(table, self.summaries[number], is_view=len(self.summaries) > 1)


_Scanned = tuple[UnitIndex, list[Fact]]


class Indexer:
    """An indexer makes the index of a list of units. A subclass says how to scan one.

    A unit's index must follow from `options`, the unit's name and variant, and the facts that
    `scan` notes in `dependencies`.

    Args:
        options: Plain values that hold for all units.
        names: The path of each unit.
        variants: Whatever else sets each unit's index apart, such as what a user's function gave.
    """

    packages: tuple[str, ...]
    """The subpackages whose code scans."""
    serializer = Serializer()
    """It knows the types in the summaries and in interned columns."""
    activity = "Opening"

    def __init__(
        self, store: Store | None, options: Any, names: list[str], variants: list[str]
    ) -> None:
        self.store, self.options, self.names, self.variants = store, options, names, variants

    def scan(self, number: int) -> UnitIndex:
        """Index one unit.

        This may run in a forked process, so it should warn of nothing and change nothing.
        """
        raise NotImplementedError

    def is_current(self, stored: JoinedIndex, number: int) -> bool:
        """Check whatever one unit of a stored index depends on besides its facts."""
        return True

    def still_has_files(self, stored: JoinedIndex, number: int, folders: list[str]) -> bool:
        """Return whether these folders, whose names have changed, have all that a unit needs."""
        return False

    def learn_from(self, outdated: JoinedIndex) -> None:
        """Take from an outdated index whatever may save work within `scan`."""

    def stored(self) -> JoinedIndex | None:
        """Return the index if it is stored and current, and scan nothing."""
        return _Search(self).run(exact=True)

    def run(self, began: float) -> JoinedIndex:
        """Return the index, and store it if getting it was slow.

        Args:
            began: The `time.perf_counter()` at which the open began.
        """
        search = _Search(self)
        stored = search.run()
        if stored is not None:
            return stored
        found, prefix = search.reusable(), search.prefix
        # Half of an index that was worth storing is worth it too, however quickly it was made.
        is_worthy = bool(found) and 2 * len(found) >= search.closest_units
        index, facts = self._completed(found)
        del search
        if self.store is None or not (is_worthy or time.perf_counter() - began >= WORTH_SECONDS):
            return index
        with contextlib.suppress(Unstorable, Unusable):
            entry = self.store.add(prefix, self._draft(index, facts))
            if entry is not None:
                return self.loaded(entry)  # Mapped, it is shared from the start.
        return index

    def _completed(self, found: dict[int, _Scanned]) -> tuple[JoinedIndex, Sequence[list[Fact]]]:
        """Scan the units that weren't found, and return the whole index and each unit's facts."""
        numbers = range(len(self.names))
        missing = [number for number in numbers if number not in found]
        results = map_in_processes(self._watched, missing, waits=any(map(is_url, self.names)))
        scanned = progress(results, self.activity, "file", len(missing))
        found.update(zip(missing, scanned, strict=True))
        units, facts = zip(*map(found.pop, numbers), strict=True)
        return JoinedIndex.of(units), facts

    def _watched(self, number: int) -> _Scanned:
        log = None if self.store is None else dependencies.DependencyLog()
        with dependencies.watching(log):
            unit = self.scan(number)
        return unit, [] if log is None else log.facts()

    def _draft(self, index: JoinedIndex, facts: Sequence[list[Fact]]) -> Draft:
        table, arrays = self.serializer.save(index.table)
        meta = {
            "names": self.names,
            "variants": self.variants,
            "facts": facts,
            "table": table,
            "bounds": index.bounds,
            "summaries": self.serializer.encode(index.summaries),
        }
        return Draft(meta, arrays)

    def loaded(self, entry: StoredIndex) -> JoinedIndex:
        """Return the index in an entry of the store."""
        table = self.serializer.load(entry.meta["table"], entry.arrays())
        summaries = self.serializer.decode(entry.meta["summaries"])
        return JoinedIndex(table, entry.meta["bounds"], summaries)


class _Match(NamedTuple):
    """This is a stored index, and those of its units that an indexer can use."""

    joined: JoinedIndex
    facts: list[list[Fact]]
    current: dict[int, int]
    """By the indexer's number for a unit, the stored index's."""
    is_whole: bool


class _Search:
    """A search looks for an indexer's entry, or failing that, the one with most of its units."""

    def __init__(self, indexer: Indexer) -> None:
        self._indexer = indexer
        self._units = list(zip(indexer.names, indexer.variants, strict=True))
        self._checker = dependencies.Checker()
        self._closest: _Match | None = None
        self._family = self.prefix = ""
        if indexer.store is None:
            return
        source = code_digest("core", "storage", *indexer.packages)
        code = VERSION, sys.byteorder, source, type(indexer).__name__
        # A file that is added to a corpus seldom changes the folder that all of them are in.
        folder = os.path.dirname(os.path.commonprefix(indexer.names))  # noqa: RUF071
        self._family = digest(repr((code, indexer.options, folder)))
        self.prefix = f"{self._family}-{digest(json.dumps([indexer.names, indexer.variants]))}"

    @property
    def closest_units(self) -> int:
        """The number of units in the closest entry, whether we can use them or not."""
        return 0 if self._closest is None else len(self._closest.facts)

    def run(self, exact: bool = False) -> JoinedIndex | None:
        """Return the stored index if it is current. With `exact`, look at no other list's."""
        store = self._indexer.store
        if store is None:
            return None
        names = store.names(self.prefix if exact else self._family)
        names.sort(key=lambda name: not name.startswith(self.prefix))
        for entry in filter(None, map(store.open, names[:_MAX_TRIED])):
            match = self._match(entry)
            if match is None:
                continue
            if match.is_whole:
                store.used(entry)
                return match.joined
            if self._closest is None or len(match.current) > len(self._closest.current):
                self._closest = match
        return None

    def _match(self, entry: StoredIndex) -> _Match | None:
        indexer, meta = self._indexer, entry.meta
        if set(indexer.names).isdisjoint(meta["names"]):
            return None
        try:
            index = indexer.loaded(entry)
        except Unusable:
            return None
        units = list(zip(meta["names"], meta["variants"], strict=True))
        is_same_list = units == self._units
        if is_same_list:
            shared = {number: number for number in range(len(units))}
        else:
            known = {unit: number for number, unit in enumerate(units)}
            shared = {ours: known[unit] for ours, unit in enumerate(self._units) if unit in known}
        facts, current, is_renewed = list(meta["facts"]), {}, False
        for ours, theirs in shared.items():
            if not (self._checker.holds(facts[theirs]) and indexer.is_current(index, theirs)):
                continue
            folders, renewed = dependencies.changed_folders(facts[theirs])
            if folders and not indexer.still_has_files(index, theirs, folders):
                continue
            current[ours], facts[theirs] = theirs, renewed
            is_renewed |= bool(folders)
        # With renewed facts it is stored again, so that the next open need not look.
        is_whole = is_same_list and len(current) == len(units) and not is_renewed
        return _Match(index, facts, current, is_whole)

    def reusable(self) -> dict[int, _Scanned]:
        """Return the units that need no scan, with their facts, by their number."""
        if self._closest is None:
            return {}
        index, facts, current, _ = self._closest
        if len(current) < len(self._units):
            self._indexer.learn_from(index)
        return {ours: (index.unit(theirs), facts[theirs]) for ours, theirs in current.items()}
