"""What a line's start and channel mean in view of the other lines of its manifest."""

import numpy as np

from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests.bounds import is_start
from torchdata_ext.speech.manifests.index import CorpusIndex
from torchdata_ext.speech.manifests.records import FIRST_LABEL, Block, Records


class AcrossLines:
    """This is shown each block that a manifest adds to an index, and at its end settles what they left open."""

    def __init__(self, index: CorpusIndex, manifest: str, start_column: str | None) -> None:
        self._index, self._manifest, self._first = index, manifest, len(index)
        self._start_column, self._has_offsets, self._null_starts = start_column, False, list[int]()

    def note(self, first: int, some: Records, block: Block) -> None:
        """Note the block that was made of some records, and begins at row `first`."""
        if "offset" not in some.roles:  # Otherwise the format itself tells which lines are whole files.
            self._has_offsets |= "offset" in block.times
            if keys := {key for key in some.columns() if key == self._start_column or is_start(key)}:
                unknown = np.flatnonzero(np.isnan(block.times.get("offset", np.full(len(block.paths), np.nan))))
                self._null_starts += [first + k for k in unknown.tolist() if not keys.isdisjoint(some.records[k])]

    def finish(self) -> None:
        if self._has_offsets:
            self._imply_starts()
        if "side" in self._index.times:
            self._settle_sides()

    def _imply_starts(self) -> None:
        """Start a line with only a duration at 0, if its start is null or other lines are segments of its recording."""
        index = self._index
        rows = np.arange(self._first, len(index))
        has_start = ~np.isnan(index.numbers("offset", self._first))
        if "first_sample" in index.times:
            has_start |= ~np.isnan(index.numbers("first_sample", self._first))
        open_rows = rows[~has_start & ~np.isnan(index.numbers("duration", self._first))]
        if len(open_rows):
            is_shared = np.isin(index.recording_keys(open_rows), index.recording_keys(rows[has_start]))
            index.set_numbers("implied_start", open_rows[is_shared | np.isin(open_rows, self._null_starts)], 0)

    def _settle_sides(self) -> None:
        """Mark the lines whose file is named with several channels, and raise if those are words that we don't know."""
        index = self._index
        sides = index.numbers("side", self._first)
        rows, sides = self._first + np.flatnonzero(~np.isnan(sides)), sides[~np.isnan(sides)]
        # With one value throughout, no file can have two.
        files = index.recording_keys(rows) if len(np.unique(sides)) > 1 else np.zeros(len(rows))
        _, first, inverse = np.unique(files, return_index=True, return_inverse=True)
        is_shared = np.isin(inverse, inverse[sides != sides[first][inverse]])
        is_label = sides <= FIRST_LABEL
        index.set_numbers("side", rows[is_label], np.nan)  # A broadcaster's name, say, picks nothing.
        index.set_numbers("one_of_sides", rows[is_shared & ~is_label], 1)
        if (unknown := rows[is_shared & is_label]).size:
            raise DataError(
                f"{self._manifest} names {index.path(unknown.item(0))} with several values of 'channel', which aren't "
                "A, B or numbers from 0, so each would get the mix of all channels. Write them so, or pass "
                "columns={'channel': None} if they are no channels."
            )
