"""The stretches of rows that windows stay within, and the rows that stand in beyond their ends.

A stretch is a source, unless the sources are one series or are divided into episodes.
"""

from collections.abc import Sequence

import numpy as np

from torchdata_ext.core.arrays import Array


class Series:
    """A series numbers the rows of all sources end to end, so that windows can cross them."""

    def __init__(self, lengths: Array) -> None:
        self._ends = np.cumsum(lengths)
        self.starts, self.length = self._ends - lengths, int(lengths.sum())

    def locate(self, places: Array) -> tuple[Array, Array]:
        """Return the source and row of each place, or of the nearest end if it lies outside."""
        places = np.clip(places, 0, self.length - 1)
        sources = self._ends.searchsorted(places, "right")
        return sources, places - self.starts[sources]

    def sources_between(self, sources: Array, rows: Array, low: int, high: int) -> Array:
        """Return every source that has a row from `low` to `high` places on from one of these."""
        places = self.starts[sources] + rows
        first, last = self.locate(places + low)[0], self.locate(places + high)[0]
        steps = np.arange((last - first).max(initial=0) + 1)
        return np.minimum(first[:, None] + steps, last[:, None]).reshape(-1)


class Episodes:
    """Episodes divide the rows of all sources, which are numbered end to end.

    Args:
        edges: The first row of each episode, in rising order, and then the number of rows.
        lengths: The rows of each source.
    """

    def __init__(self, edges: Array, lengths: Array) -> None:
        self.edges, self.series = edges, Series(lengths)

    @classmethod
    def ending_at(cls, last_rows: Sequence[Array], lengths: Array, continuous: bool) -> "Episodes":
        """Return the episodes with these last rows in each source.

        A source's end also ends an episode, unless the sources are `continuous`.
        """
        ends = np.cumsum(lengths)
        edges = [np.zeros(1, np.int64), ends[-1:] if continuous else ends]
        edges += [start + rows + 1 for start, rows in zip(ends - lengths, last_rows, strict=True)]
        return cls(np.unique(np.concatenate(edges)), lengths)

    @classmethod
    def joined(cls, parts: Sequence["Episodes"], lengths: Array) -> "Episodes":
        """Put the episodes of several datasets end to end."""
        sizes = np.concatenate([part.sizes for part in parts])
        return cls(np.append(0, np.cumsum(sizes)), lengths)

    @property
    def sizes(self) -> Array:
        return np.diff(self.edges)

    def around(self, sources: Array | int, rows: Array) -> tuple[Array, Array]:
        """Return where the episode of each row starts and stops, in the rows of its source."""
        before = self.series.starts[sources]
        following = self.edges.searchsorted(before + rows, "right")
        return self.edges[following - 1] - before, self.edges[following] - before


def stand_ins(places: Array, start: Array | int, stop: Array | int, pad: object) -> Array:
    """Return the place to read for each of these, when only those from `start` to `stop` exist."""
    if pad != "reflect":
        return np.clip(places, start, stop - 1)
    period = np.maximum(2 * (stop - start - 1), 1)
    phase = (places - start) % period
    return start + np.minimum(phase, period - phase)
