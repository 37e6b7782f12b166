"""Measuring the durations that a manifest doesn't give, in a form that a later open can check and reuse."""

import contextlib
import hashlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from torchdata_ext.audio.span import Damaged
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import progress
from torchdata_ext.speech.corpus import Corpus
from torchdata_ext.speech.loose_objects import has_loose_objects
from torchdata_ext.speech.manifests.index import Index
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.forking import map_in_processes
from torchdata_ext.storage.remote.batches import map_in_threads

DECODERS = ("soundfile", "miniaudio", "av")
"""The packages on whose versions a measured duration depends."""

_NEVER = 0  # The key of a file that had not settled.


class Measured(NamedTuple):
    """These are the rows of an index whose durations were measured, in rising order."""

    rows: Array
    seconds: Array
    """NaN where that failed. Every open tries again, and so has its own error to report."""
    keys: Array
    """For a loose file, a digest of all that its duration follows from. A container is checked as a whole instead."""

    def between(self, first: int, stop: int) -> "Measured":
        """Return those of these rows, counted from `first`."""
        own = slice(*self.rows.searchsorted([first, stop]))
        return Measured(self.rows[own] - first, self.seconds[own], self.keys[own])

    def by_key(self) -> dict[int, float]:
        known = (self.keys != _NEVER) & ~np.isnan(self.seconds)
        return dict(zip(self.keys[known].tolist(), self.seconds[known].tolist(), strict=True))


def _key(index: Index, row: int, since: int | None = None) -> int:
    path = index.path(row)
    if (signature := dependencies.signature(path, since)) == dependencies.UNSETTLED:
        return _NEVER
    times = sorted((role, value) for role, values in index.times.items() if not math.isnan(value := values.item(row)))
    return int.from_bytes(hashlib.blake2b(ascii((path, signature, times)).encode(), digest_size=8).digest())


def is_current(index: Index, measured: Measured, first: int) -> bool:
    """Return whether the loose files among these rows, which count from `first`, are still as they were measured."""
    loose = np.asarray(index.entry)[measured.rows + first] == 0
    if has_loose_objects(index):
        paths.look_up(map(index.path, map(int, measured.rows[loose] + first)))
    pairs = zip(map(int, measured.rows[loose] + first), map(int, measured.keys[loose]), strict=True)
    return all(key != _NEVER and key == _key(index, row) for row, key in pairs)


def measure(index: Index, raw_rate: int, known: Mapping[int, float]) -> Measured:
    """Measure the rows that have no duration, except for loose files whose keys are `known`."""
    corpus, watch = Corpus(index, raw_rate), dependencies.current()
    rows = np.flatnonzero(np.isnan(corpus.stated_durations()))

    def one(position: int) -> tuple[float, int]:
        row = rows.item(position)
        key = _NEVER if watch is None or index.entry[row] else _key(index, row, watch.began)
        with contextlib.suppress(Damaged):
            return known[key] if key in known else corpus.seconds(row), key
        return math.nan, key

    each = (map_in_threads if corpus.is_remote else map_in_processes)(one, range(len(rows)))
    found = progress(each, "Reading durations", "utterance", len(rows))
    table = np.fromiter(found, [("seconds", np.float64), ("keys", np.uint64)])
    return Measured(rows, table["seconds"], table["keys"])
