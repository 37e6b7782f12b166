"""The versions of the remote objects that hold one recording each, as they were when the corpus was opened."""

import numpy as np

from torchdata_ext.speech.containers import Folder
from torchdata_ext.speech.manifests.index import NOWHERE, Index
from torchdata_ext.storage import paths
from torchdata_ext.storage.remote import retrying
from torchdata_ext.storage.remote.objects import RemoteStamp
from torchdata_ext.storage.remote.urls import is_url


def has_loose_objects(index: Index) -> bool:
    prefixes = [place.prefix for place in index.places if isinstance(place, Folder)]
    return bool(prefixes) and (any(map(is_url, prefixes)) or index.names.contains(b"://"))


class LooseObjects:
    """This keeps a size and a version for each row, in arrays, since a stamp for each would take ten times as much."""

    def __init__(self, index: Index) -> None:
        self._access = paths.current_access()
        loose = (row for row, entry in enumerate(index.entry) if not entry and index.place[row] != NOWHERE)
        urls = {row: path for row in loose if is_url(path := index.path(row))}
        paths.look_up(urls.values())
        self._sizes, versions = np.full(len(index), -1), [b""] * len(index)
        for row, path in urls.items():
            if paths.is_file(path) and isinstance(stamp := paths.stamp_of(path), RemoteStamp):
                self._sizes[row], versions[row] = stamp.size, stamp.version.encode()
        self._versions = np.array(versions)
        self.nbytes = int(self._sizes.clip(0).sum())

    def stamp(self, row: int, path: str) -> RemoteStamp:
        if (size := self._sizes.item(row)) < 0:
            raise retrying.missing(path)
        return RemoteStamp.pinned(self._access, path, size, self._versions.item(row).decode())
