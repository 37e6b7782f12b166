"""The folder of stored indexes.

Any process may add to it at any time, and nothing that goes wrong in it is an error.

An entry is named FAMILY-LIST-CONTENT.index. Entries of one family were made by the same code with
the same options, and those of one list from the same files, though perhaps from other versions of
them.
"""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

from torchdata_ext.storage.entries import Draft, StoredIndex, Unusable, remove_if_unused
from torchdata_ext.storage.filenames import PathLike
from torchdata_ext.storage.remote.urls import is_folded_url, scrubbed

MAX_BYTES, MAX_ENTRIES = 10 * 10**9, 1000
_MAX_VERSIONS = 3  # Of one list.
_ABANDONED_SECONDS = 3600
_IMPORTED = time.time()
_OURS = re.compile(r"([0-9a-f]{24}-[0-9a-f]{24})-[0-9a-f]{24}\.index(\.\w+\.partial)?")


def digest(data: str | bytes) -> str:
    """Return a short name for some data."""
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")
    return hashlib.sha256(data).hexdigest()[:24]


@functools.cache
def code_digest(*packages: str) -> str:
    """Return a name for these packages' source, since other code may make another index."""
    root = Path(__file__).parent.parent
    paths = sorted(path for package in packages for path in (root / package).rglob("*.py"))
    source = b"".join(path.read_bytes() for path in paths)
    # After an upgrade under a running process, the source is no longer that of the code which runs.
    is_running = bool(paths) and not any(
        _IMPORTED < path.stat().st_ctime <= time.time() for path in paths
    )
    return digest(source if is_running else os.urandom(16))


def _default_folder() -> str | None:
    try:
        import platformdirs
    except ImportError:  # A checkout runs with only torch, NumPy and h5py.
        return None
    return platformdirs.user_cache_dir("torchdata_ext", False)


def store_for(index_cache: bool | PathLike) -> "Store | None":
    """Return the store that a dataset's option stands for."""
    if index_cache is False:
        return None
    if index_cache is True:
        folder = os.environ.get("TORCHDATA_EXT_CACHE") or _default_folder()
        if folder is None:
            return None
        index_cache = folder
    folder = os.fspath(index_cache) if isinstance(index_cache, str | os.PathLike) else ""
    if not folder or "://" in folder or is_folded_url(folder):
        shown = scrubbed(repr(index_cache))
        raise TypeError(
            f"index_cache must be True, False or the path of a local folder, not {shown}."
        )
    return Store(os.path.join(Path(os.path.expanduser(index_cache)).absolute(), "indexes"))


class Store:
    """A store finds, adds and evicts entries.

    An entry's time of modification is that of its last use.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def _files(self, prefix: str = "") -> list[tuple[str, os.stat_result]]:
        """Return our files whose names begin so, the latest first."""
        found = []
        with contextlib.suppress(OSError):
            for name in os.listdir(self.folder):
                if name.startswith(prefix) and _OURS.fullmatch(name):
                    with contextlib.suppress(OSError):
                        found.append((name, os.stat(os.path.join(self.folder, name))))
        return sorted(found, key=lambda pair: -pair[1].st_mtime_ns)

    def names(self, family: str) -> list[str]:
        """Return the names of a family's entries, the last used first."""
        return [name for name, _ in self._files(family) if name.endswith(".index")]

    def open(self, name: str) -> StoredIndex | None:
        try:
            return StoredIndex(os.path.join(self.folder, name))
        except (OSError, ValueError, Unusable):
            return None

    def used(self, entry: StoredIndex) -> None:
        with contextlib.suppress(OSError):
            os.utime(entry.path)

    def add(self, prefix: str, draft: Draft) -> StoredIndex | None:
        """Store an entry, unless another process has stored the same, and return it.

        Return None if that fails.
        """
        name = f"{prefix}-{digest(draft.description)}.index"
        with contextlib.suppress(OSError):
            if not self._is_whole(name):
                os.makedirs(self.folder, mode=0o700, exist_ok=True)
                if self._make_room(prefix, draft.size):
                    self._write(name, draft)
        entry = self.open(name)
        if entry is not None:
            self.used(entry)
        return entry

    def _is_whole(self, name: str) -> bool:
        with contextlib.suppress(Unusable):
            entry = self.open(name)
            if entry is not None:
                entry.arrays()
                return True
        return False

    def _write(self, name: str, draft: Draft) -> None:
        path = os.path.join(self.folder, name)
        fd, partial = tempfile.mkstemp(".partial", f"{name}.", self.folder)
        try:
            with open(fd, "wb") as file:
                file.writelines(draft.pieces())
            try:
                # Unlike a rename, this never replaces a file that another process has mapped.
                os.link(partial, path)
            except OSError:
                if not self._is_whole(name):
                    os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _make_room(self, prefix: str, size: int) -> bool:
        """Evict old versions, what killed writers left, and the least recently used.

        Return whether `size` fits.
        """
        if size > MAX_BYTES:
            return False
        files = self._files()
        versions = [
            name for name, _ in files if name.startswith(prefix) and name.endswith(".index")
        ]
        outdated = versions[_MAX_VERSIONS - 1 :]
        total = size + sum(status.st_size for _, status in files)
        count = 1 + len(files)
        for name, status in reversed(files):
            is_abandoned = (
                name.endswith(".partial") and time.time() - status.st_mtime > _ABANDONED_SECONDS
            )
            is_unwanted = (
                is_abandoned or name in outdated or total > MAX_BYTES or count > MAX_ENTRIES
            )
            if is_unwanted and remove_if_unused(os.path.join(self.folder, name)):
                total, count = total - status.st_size, count - 1
        # The disk's last free space is more use to the user's checkpoints.
        return (
            total <= MAX_BYTES
            and count <= MAX_ENTRIES
            and 2 * size <= shutil.disk_usage(self.folder).free
        )
