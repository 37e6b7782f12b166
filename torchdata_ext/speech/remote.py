"""Where the remote recordings of a corpus lie, and fetching those of a batch together."""

import contextlib
from collections.abc import Callable, Iterable

import numpy as np

from torchdata_ext.audio.recording import ByteRange
from torchdata_ext.speech.containers import Folder
from torchdata_ext.speech.manifests.index import NOWHERE, CorpusIndex
from torchdata_ext.storage import paths
from torchdata_ext.storage.remote import retrying
from torchdata_ext.storage.remote.batches import RemoteFiles
from torchdata_ext.storage.remote.objects import RemoteStamp
from torchdata_ext.storage.remote.urls import is_url

# A smaller recording comes sooner whole than by a request for its header and another.
_FETCHED_WHOLE = 512 << 10


def has_loose_objects(index: CorpusIndex) -> bool:
    prefixes = [place.prefix for place in index.places if isinstance(place, Folder)]
    return bool(prefixes) and (any(map(is_url, prefixes)) or index.names.contains(b"://"))


class LooseObjects:
    """This keeps each row's size and version in arrays. Stamps would take ten times as much."""

    def __init__(self, index: CorpusIndex) -> None:
        self._access = paths.current_access()
        loose = (
            row
            for row, entry in enumerate(index.entry)
            if not entry and index.place[row] != NOWHERE
        )
        urls = {row: index.path(row) for row in loose}
        urls = {row: path for row, path in urls.items() if is_url(path)}
        paths.look_up(urls.values())
        self._sizes, versions = np.full(len(index), -1), [b""] * len(index)
        for row, path in urls.items():
            if paths.is_file(path) and isinstance(stamp := paths.stamp_of(path), RemoteStamp):
                self._sizes[row], versions[row] = stamp.size, stamp.version.encode()
        self._versions = np.array(versions)
        self.nbytes = int(self._sizes.clip(0).sum())

    def stamp(self, row: int, path: str) -> RemoteStamp:
        size = self._sizes.item(row)
        if size < 0:
            raise retrying.missing(path)
        return RemoteStamp.pinned(self._access, path, size, self._versions.item(row).decode())


class RemoteAudio:
    """This reaches those rows of an index whose recordings are remote objects, or lie in one."""

    def __init__(self, index: CorpusIndex, files: RemoteFiles, loose: LooseObjects | None) -> None:
        self._index, self._files, self._loose = index, files, loose

    def _locate(self, row: int) -> tuple[RemoteStamp, int, int, bool] | None:
        """Return a recording's object, its offset and size there, and whether it may be raw."""
        index = self._index
        place = index.places[index.place[row]]
        if not isinstance(place, Folder):
            stamp = place.stamp
            if isinstance(stamp, RemoteStamp):
                return stamp, *index.extent(row), place.is_seqbin
            return None
        if self._loose is None or not is_url(path := index.path(row)):
            return None
        stamp = self._loose.stamp(row, path)
        return stamp, 0, stamp.size, False

    def source(self, row: int) -> ByteRange | None:
        """Return a row's recording, or None if it is local."""
        found = self._locate(row)
        if found is None:
            return None
        stamp, start, size, may_be_raw = found
        source = self._files.source(stamp)
        return ByteRange(lambda: source, start, size, may_be_raw, source.lend, is_remote=True)

    def fetch_ahead(
        self, rows: Iterable[int], is_cut: Callable[[int], bool], rehearse: Callable[[int], None]
    ) -> None:
        """Start on these rows' audio.

        Of a long recording that is cut, only what `rehearse` reads is fetched.
        """
        whole, segments = dict[RemoteStamp, list[tuple[int, int]]](), []
        for row in rows:
            # Reading the row raises it again, and names the sample.
            with contextlib.suppress(FileNotFoundError):
                found = self._locate(row)
                if found is None:
                    continue
                stamp, start, size, _ = found
                if size > _FETCHED_WHOLE and is_cut(row):
                    segments.append(row)
                else:
                    whole.setdefault(stamp, []).append((start, size))
        for stamp, ranges in whole.items():
            self._files.source(stamp).expect_all(ranges)
        self._files.rehearse(rehearse, segments)
