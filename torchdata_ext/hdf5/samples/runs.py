"""Reading a slice or one sample without index arrays, which would cost more than the reading does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array
from torchdata_ext.hdf5.index.scan import Index
from torchdata_ext.hdf5.samples import values
from torchdata_ext.hdf5.samples.fields import Field, ReadRun
from torchdata_ext.hdf5.samples.selection import Selection
from torchdata_ext.storage.open_files import OpenFileCheck

_SMALL_READ = 128 * 1024  # Up to this many bytes, preparing a read takes longer than the read does.
_KEPT = 8  # Runs, each of which holds its files open.


class _Run(NamedTuple):
    """This holds what it takes to read the samples from `start` up to `stop`, which are rows of one source."""

    start: int
    stop: int
    base: int
    """The row that index 0 would have."""
    name: str
    files: list[int]
    reads: list[ReadRun]
    watch: OpenFileCheck | None


_NO_RUN = _Run(0, 0, 0, "", [], [], None)


class Runs:
    """This shortcut reads samples that are consecutive rows of one source, and declines all others.

    Args:
        files: Arrays that give each source a file, and together all that it is read from.
    """

    def __init__(self, index: Index, selection: Selection, fields: Sequence[Field], files: list[Array]) -> None:
        self._files, self._sources, self._selection = index.files, index.sources, selection
        self._fields, self._numbers, self._stride = fields, files, selection.stride
        self._few = _SMALL_READ // max(1, sum(field.sample_bytes for field in fields))
        self._has_plain = any(field.bytes_in_files() for field in fields)
        self._last, self._known = _NO_RUN, dict[int, _Run]()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": _NO_RUN, "_known": {}}

    def _find(self, index: int) -> _Run:
        start, stop, base, source = self._selection.run_at(index)
        if (run := self._known.get(start)) is None:
            files, reads = [one.item(source) for one in self._numbers], [one.run_reader(source) for one in self._fields]
            run = _Run(start, stop, base, str(self._sources[source]), files, reads, self._files.watch(files))
            self._known = {**self._known, start: run} if len(self._known) < _KEPT else {start: run}
        self._last = run
        return run

    def read(self, start: int, stop: int) -> list[values.Rows] | None:
        """Return each field's values for these samples, of which there is at least one, or None to decline."""
        low, high, base, name, numbers, reads, watch = self._last
        if not low <= start < high:
            if not 0 <= start < self._selection.length:
                return None
            low, high, base, name, numbers, reads, watch = self._find(start)
        count, row, files = stop - start, base + start * self._stride, self._files
        if stop > high or (count > self._few and self._has_plain):  # A mapping is quicker for many bytes.
            return None
        if count == 1:
            fetch.mark(name, "row", row)
        elif self._stride > 1:
            return None
        if count > self._few or files.is_cold():
            files.note_batch()
        if watch is None and files.must_check_first:
            files.check(numbers)
        try:
            return [reads[0](row, count)] if len(reads) == 1 else [read(row, count) for read in reads]
        finally:
            if watch is None or not watch.holds():
                self._check(low, numbers, watch)

    def _check(self, start: int, files: list[int], watch: OpenFileCheck | None) -> None:
        """Check the files in full, and forget a run whose watch has lapsed, or that could now have one."""
        if watch is not None or self._files.watch(files) is not None:
            self._last = _NO_RUN
            self._known.pop(start, None)
        self._files.check(files)
