"""From a row of an index to its bytes: in a file of its own or a container, here or remote."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torchdata_ext.audio.recording import ByteRange, Damaged, Kernel
from torchdata_ext.compose import fetch
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import progress
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.containers import Folder
from torchdata_ext.speech.manifests.index import NOWHERE, CorpusIndex
from torchdata_ext.speech.remote import LooseObjects, RemoteAudio, has_loose_objects
from torchdata_ext.storage.fileset import FileSet
from torchdata_ext.storage.local import LocalFile
from torchdata_ext.storage.source import ByteSource
from torchdata_ext.system.machine import descriptor_limit

_MOST_KEPT = 512

UtterancePlace = tuple[str, str, int]
"""An utterance's file, the word "utterance" and its number, as a crash report gives them."""


class _ContainerAccess(NamedTuple):
    """This holds what is the same for every `ByteRange` in one container."""

    file: int
    """Its number in the file set."""
    path: str
    is_seqbin: bool
    open: Callable[[], ByteSource]
    lend: Callable[[int, int, Kernel], bool]


class RowLocations:
    """This reaches the bytes of each row of an index, and names their place in errors."""

    def __init__(self, index: CorpusIndex, *, use_mmap: bool) -> None:
        self.index = index
        self._files = files = FileSet(use_mmap=use_mmap)
        stored = {k: place for k, place in enumerate(index.places) if not isinstance(place, Folder)}
        numbers = {k: files.add(place.stamp) for k, place in stored.items()}
        total = sum(stamp.size for stamp in files.stamps)
        self._containers = {
            k: _ContainerAccess(
                file=numbers[k],
                path=place.path,
                is_seqbin=place.is_seqbin,
                open=functools.partial(files.source, numbers[k]),
                lend=functools.partial(files.lend, total, numbers[k]),
            )
            for k, place in stored.items()
        }
        """By their numbers among the index's places."""
        loose = LooseObjects(index) if has_loose_objects(index) else None
        if loose is not None:
            files.add_remote_bytes(loose.nbytes)
        self.is_remote = files.is_remote
        self._remote = RemoteAudio(index, files.remote, loose) if files.is_remote else None
        self._kept_descriptors = min(descriptor_limit() // 4, _MOST_KEPT)

    def fetch_ahead(
        self,
        rows: Sequence[int],
        is_cut: Callable[[int], bool] = lambda row: False,
        rehearse: Callable[[int], None] = lambda row: None,
    ) -> None:
        """Start fetching remote rows, and raise `DataError` if a row's container has changed.

        Of a large row that `is_cut`, only what `rehearse` reads is fetched.
        """
        if self._containers or self._remote:
            self._files.note_batch()
            self.check_containers(rows)
        if self._remote:
            self._remote.fetch_ahead(filter(self.is_in_a_file, rows), is_cut, rehearse)

    def check_containers(self, rows: Sequence[int]) -> None:
        """Raise `DataError` if the container of one of these rows has changed."""
        containers = self._containers
        if containers:
            places = set(map(self.index.place.__getitem__, rows))
            self._files.check([containers[place].file for place in places if place in containers])

    def is_in_a_file(self, row: int) -> bool:
        return self.index.place[row] != NOWHERE

    def place(self, row: int) -> UtterancePlace:
        index = self.index
        number, entry = index.place[row], index.entry[row]
        if number == NOWHERE:
            return "the manifest", "utterance", row + 1
        if not entry:
            return index.path(row), "utterance", row + 1
        path, member = self._containers[number].path, index.names[row]
        if member:
            return f"{path}#{member}", "utterance", row + 1
        return path, "utterance", entry

    def file(self, row: int) -> str:
        """Return the path of a row's file, followed in a container by its name or its number."""
        index = self.index
        path, entry = index.path(row), index.entry[row]
        if not entry:
            return path
        member = index.names[row]
        return f"{path}#{member}" if member else f"{path}_{entry}"

    def where(self, row: int) -> str:
        return "{}, {} {}".format(*self.place(row)).replace("\n", "\\n")

    def mark(self, row: int) -> None:
        fetch.mark(*self.place(row))

    def error(self, row: int, problem: Damaged) -> DataError:
        return DataError(f"{self.where(row)}: {problem}. {problem.remedy}")

    def source(self, row: int) -> ByteRange:
        """Return the bytes of the recording or the array that a row is in."""
        index = self.index
        remote = self._remote.source(row) if self._remote else None
        if remote is not None:
            return remote
        container = self._containers.get(index.place[row])
        if container is None:
            return self._loose_source(index.path(row))
        start, size = index.extent(row)
        return ByteRange(container.open, start, size, container.is_seqbin, container.lend)

    def _loose_source(self, path: str) -> ByteRange:
        file = LocalFile(path)
        # It stays open until it is read, unless its number shows that a batch holds many already.
        if file.fd < self._kept_descriptors:
            return ByteRange(lambda: file, 0, file.size, may_be_raw=False)
        return ByteRange(functools.partial(LocalFile, path), 0, file.size, may_be_raw=False)

    def _completed(
        self, sizes: Array, measure: Callable[[int], float], activity: str
    ) -> tuple[Array, list[DataError]]:
        """Fill in the sizes that are NaN. Also return the errors of the rows that count as 0."""
        if self.index.measured is not None:
            np.copyto(sizes, self.index.measured, where=np.isnan(sizes))
        unknown, errors = np.flatnonzero(np.isnan(sizes)), []
        for row in progress(map(int, unknown), activity, "utterance", len(unknown)):
            try:
                sizes[row] = measure(row)
            except Damaged as problem:
                sizes[row] = 0
                errors.append(self.error(row, problem))
        return sizes, errors
