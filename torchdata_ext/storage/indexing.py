"""Getting an index: mapped whole if it is stored and current, and otherwise joined from old and new
pieces.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import progress
from torchdata_ext.storage import dependencies
from torchdata_ext.storage.dependencies import Fact
from torchdata_ext.storage.entries import VERSION, Draft, StoredIndex, Unusable
from torchdata_ext.storage.forking import map_in_processes
from torchdata_ext.storage.remote.urls import is_url
from torchdata_ext.storage.store import Store, code_digest, digest

Piece = TypeVar("Piece")

WORTH_SECONDS = 1.0
_MAX_TRIED = 4


class Unstorable(Exception):
    """This error says that an index holds a value which has no plain form."""


class Indexer(Generic[Piece]):
    """An indexer makes the index of a list of units, which are usually files. A subclass says how.

    A `Piece` is the index of one unit or of several. It must follow from `options`, the unit's name
    and variant, and the facts that `scan` notes.

    Args:
        options: Plain values that hold for all units.
        names: The path of each unit.
        variants: Whatever else sets each unit's piece apart, such as the result of a user's
            function.
    """

    packages: tuple[str, ...]
    """The subpackages whose code makes the pieces."""
    activity, unit = "Opening", "file"

    def __init__(
        self, store: Store | None, options: Any, names: list[str], variants: list[str]
    ) -> None:
        self.store, self._options, self.names, self._variants = store, options, names, variants

    def scan(self, number: int) -> Piece:
        """Index one unit.

        This may run in a forked process, so it should warn of nothing and change nothing.
        """
        raise NotImplementedError

    def join(self, pieces: Sequence[Piece]) -> Piece:
        """Put the pieces of single units end to end."""
        raise NotImplementedError

    def split(self, whole: Piece, number: int) -> Piece:
        """Return the piece of one unit of a stored index."""
        raise NotImplementedError

    def encode(self, whole: Piece) -> tuple[Any, dict[str, Array]]:
        """Return an index as values for JSON and arrays of numbers, or raise `Unstorable`."""
        raise NotImplementedError

    def decode(self, meta: Any, arrays: dict[str, Array]) -> Piece:
        raise NotImplementedError

    def is_current(self, whole: Piece, number: int) -> bool:
        """Check whatever one unit of a stored index depends on besides its facts."""
        return True

    def learn_from(self, whole: Piece) -> None:
        """Take from an outdated index whatever may save work within `scan`."""

    def run(self, began: float) -> Piece:
        """Return the index, and store it if the open, which `began` at that `time.perf_counter()`,
        was slow.
        """
        search = _Search(self)
        if (whole := search.run()) is not None:
            return whole
        found = search.reusable()
        # Half of an index that was worth storing is worth it too, however quickly it has been put
        # together.
        is_worthy = bool(found) and 2 * len(found) >= search.donor_units
        missing = [number for number in range(len(self.names)) if number not in found]
        waits = any(map(is_url, self.names))
        scanned = progress(
            map_in_processes(self._watched, missing, waits=waits),
            self.activity,
            self.unit,
            len(missing),
        )
        found.update(zip(missing, scanned, strict=True))
        pieces, noted = zip(*map(found.pop, range(len(self.names))), strict=True)
        whole, prefix = self.join(pieces), search.prefix
        del pieces, search
        if self.store is not None and (is_worthy or time.perf_counter() - began >= WORTH_SECONDS):
            with contextlib.suppress(Unstorable, Unusable):
                meta, arrays = self.encode(whole)
                described = {
                    "names": self.names,
                    "variants": self._variants,
                    "facts": noted,
                    "index": meta,
                }
                if (entry := self.store.add(prefix, Draft(described, arrays))) is not None:
                    # Mapped, this is shared from the start.
                    return self.decode(entry.meta["index"], entry.arrays())
        return whole

    def stored(self) -> Piece | None:
        """Return the index if it is stored and current, and scan nothing."""
        return _Search(self).run(exact=True)

    def _watched(self, number: int) -> tuple[Piece, list[Fact]]:
        with dependencies.watching(
            watch := None if self.store is None else dependencies.DependencyLog()
        ):
            return self.scan(number), [] if watch is None else watch.facts()


class _Search(Generic[Piece]):
    """A search looks for an indexer's entry, and keeps the one that has most of its units in case
    there is none.
    """

    def __init__(self, indexer: Indexer[Piece]) -> None:
        self._indexer, self._units = (
            indexer,
            list(zip(indexer.names, indexer._variants, strict=True)),
        )
        self._checker, self.prefix, self.donor_units = dependencies.Checker(), "", 0
        self._donor: tuple[Piece, list[list[Fact]], dict[int, int]] | None = None
        if indexer.store is not None:
            code = (
                VERSION,
                sys.byteorder,
                code_digest("core", "storage", *indexer.packages),
                type(indexer).__name__,
            )
            # A file that is added to a corpus seldom changes the folder that all of them are in.
            folder = os.path.dirname(os.path.commonprefix(indexer.names))  # noqa: RUF071
            self._family = digest(repr((code, indexer._options, folder)))
            self.prefix = f"{self._family}-{digest(json.dumps([indexer.names, indexer._variants]))}"

    def run(self, exact: bool = False) -> Piece | None:
        if (store := self._indexer.store) is None:
            return None
        names = store.names(self.prefix if exact else self._family)
        names.sort(key=lambda name: not name.startswith(self.prefix))
        for name in names[:_MAX_TRIED]:
            with contextlib.suppress(Unusable):
                if (entry := store.open(name)) is not None and (
                    whole := self._try(entry)
                ) is not None:
                    store.used(entry)
                    return whole
        return None

    def _try(self, entry: StoredIndex) -> Piece | None:
        """Return an entry's index if it is ours and current."""
        indexer, meta = self._indexer, entry.meta
        if set(indexer.names).isdisjoint(meta["names"]):
            return None
        whole = indexer.decode(meta["index"], entry.arrays())
        units = list(zip(meta["names"], meta["variants"], strict=True))
        is_same = units == self._units
        known = {} if is_same else {unit: number for number, unit in enumerate(units)}
        pairs = enumerate(range(len(units)) if is_same else map(known.get, self._units))
        current = {
            ours: theirs
            for ours, theirs in pairs
            if theirs is not None
            and self._checker.holds(meta["facts"][theirs])
            and indexer.is_current(whole, theirs)
        }
        if is_same and len(current) == len(units):
            return whole
        if self._donor is None or len(current) > len(self._donor[2]):
            self._donor, self.donor_units = (whole, meta["facts"], current), len(units)
        return None

    def reusable(self) -> dict[int, tuple[Piece, list[Fact]]]:
        """Return the pieces that need no scan, with their facts, by the number of their unit."""
        if self._donor is None:
            return {}
        whole, noted, current = self._donor
        if len(current) < len(self._units):
            self._indexer.learn_from(whole)
        return {
            ours: (self._indexer.split(whole, theirs), noted[theirs])
            for ours, theirs in current.items()
        }
