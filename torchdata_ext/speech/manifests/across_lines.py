"""What a line means only beside the other lines of its manifest that name the same recording."""

import numpy as np

from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests.bounds import is_start
from torchdata_ext.speech.manifests.index import IndexWriter
from torchdata_ext.speech.manifests.records import FIRST_LABEL, Block, Records


class AcrossLines:
    """This is shown each block of a manifest, and at the end settles what they left open.

    Args:
        start_column: The user's name for the column of segments' starts.
    """

    def __init__(self, writer: IndexWriter, manifest: str, start_column: str | None) -> None:
        self._writer, self._manifest, self._start_column = writer, manifest, start_column
        self._has_offsets = False
        self._null_starts: list[int] = []
        """The rows whose line has a column for the start, but no number in it."""

    def note(self, first: int, some: Records, block: Block) -> None:
        """Note the block that was made of some records, and begins at row `first`."""
        if "offset" in some.roles:  # The format itself tells which lines are whole files.
            return
        self._has_offsets |= "offset" in block.times
        keys = {key for key in some.columns() if key == self._start_column or is_start(key)}
        if not keys:
            return
        offsets = block.times.get("offset", np.full(len(block.paths), np.nan))
        for position in np.flatnonzero(np.isnan(offsets)).tolist():
            if not keys.isdisjoint(some.records[position]):
                self._null_starts.append(first + position)

    def finish(self) -> None:
        if self._has_offsets:
            self._imply_starts()
        if "side" in self._writer.times:
            self._settle_sides()

    def _imply_starts(self) -> None:
        """Start at 0 a line that has only a duration, if it seems to be a segment.

        It does if its start is null, or if other lines are segments of its recording.
        """
        writer = self._writer
        has_start = ~np.isnan(writer.numbers("offset"))
        if "first_sample" in writer.times:
            has_start |= ~np.isnan(writer.numbers("first_sample"))
        rows = np.flatnonzero(~has_start & ~np.isnan(writer.numbers("duration")))
        if len(rows):
            cut_recordings = writer.recording_keys(np.flatnonzero(has_start))
            is_shared = np.isin(writer.recording_keys(rows), cut_recordings)
            is_segment = is_shared | np.isin(rows, self._null_starts)
            writer.set_numbers("implied_start", rows[is_segment], 0)

    def _settle_sides(self) -> None:
        """Mark the lines whose file is named with several channels.

        Raise if those channels are words that we don't know.
        """
        writer = self._writer
        sides = writer.numbers("side")
        rows = np.flatnonzero(~np.isnan(sides))
        sides = sides[rows]
        is_label = sides <= FIRST_LABEL  # A broadcaster's name, say, picks nothing.
        writer.set_numbers("side", rows[is_label], np.nan)
        if len(np.unique(sides)) <= 1:  # Then no file can have two.
            return
        keys = writer.recording_keys(rows)
        _, firsts, files = np.unique(keys, return_index=True, return_inverse=True)
        is_shared = np.isin(files, files[sides != sides[firsts][files]])
        writer.set_numbers("one_of_sides", rows[is_shared & ~is_label], 1)
        unknown = rows[is_shared & is_label]
        if len(unknown):
            raise DataError(
                f"{self._manifest} names {writer.path(unknown.item(0))} with several values of "
                "'channel', which aren't A, B or numbers from 0, so each would get the mix of all "
                "channels. Write them so, or pass columns={'channel': None} if they are no "
                "channels."
            )
