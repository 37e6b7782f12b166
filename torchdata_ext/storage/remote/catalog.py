"""What has been learnt of remote objects and folders while one dataset opens."""

import contextlib
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from torchdata_ext.storage.listing import Tree
from torchdata_ext.storage.remote import urls
from torchdata_ext.storage.remote.access import Access
from torchdata_ext.storage.remote.services import ObjectInfo
from torchdata_ext.storage.remote.systems import service_of
from torchdata_ext.storage.remote.threads import map_in_threads

T = TypeVar("T")

# Objects wanted from a folder, for a listing to cost less than asking about each.
_LISTED_FROM = 200


def _joined(folder: str, name: str) -> str:
    own, archive = urls.split_archive(folder)
    return posixpath.join(own, name) + archive


def _lists_all(folder: str) -> bool:
    """Return whether a folder's listing proves that any other name is missing."""
    return not urls.is_http(folder) and len(urls.links(folder)) == 1


class Catalog:
    """A catalog asks about each object once, so that all of an index describes one version."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self._known: dict[str, ObjectInfo | None] = {}
        self._folders: dict[str, dict[str, None]] = {}
        self._named: set[str] = set()

    def name_of(self, url: str) -> str:
        name = self.access.name_of(url, self._named)
        self._named.add(name)
        return name

    def info(self, url: str) -> ObjectInfo | None:
        """Describe a file or a folder, or return None if it is missing."""
        url = urls.folded(url)
        if url not in self._known:
            folder, name = posixpath.split(url)
            if folder in self._folders and name not in self._folders[folder]:
                return None
            try:
                self._known[url] = self.access.info(url)
            except FileNotFoundError:
                self._known[url] = None
        return self._known[url]

    def is_file(self, url: str) -> bool:
        info = None if url.endswith("/") else self.info(url)
        return info is not None and not info.is_folder

    def look_up(self, paths: Iterable[str]) -> None:
        """Ask about many objects at once."""

        def list_if_allowed(folder: str) -> None:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                self.names_in(folder)

        unknown = set(map(urls.folded, paths)).difference(self._known)
        counts = Counter(map(posixpath.dirname, unknown))
        large = [folder for folder, count in counts.items() if count >= _LISTED_FROM]
        list(map_in_threads(list_if_allowed, list(filter(_lists_all, large))))
        list(map_in_threads(self.info, [url for url in unknown if url not in self._known]))

    def _learn(self, folder: str, found: dict[str, ObjectInfo]) -> None:
        for name, info in found.items():
            if info.version:
                self._known.setdefault(_joined(folder, name), info)

    def children(self, folder: str, prefix: str = "") -> dict[str, ObjectInfo]:
        folder = urls.folded(folder)
        found = self.access.children(folder, prefix)
        self._learn(folder, found)
        return found

    def files_below(self, folder: str) -> dict[str, ObjectInfo] | None:
        folder = urls.folded(folder)
        found = self.access.files_below(folder)
        if found is not None:
            self._learn(folder, found)
        return found

    def names_in(self, folder: str) -> list[str]:
        """Return the names in a folder.

        Over HTTP, these are the links of its page, which need not be all.
        """
        folder = urls.folded(folder).rstrip("/")
        if folder in self._folders:
            return list(self._folders[folder])
        names = list(self.children(folder))
        if _lists_all(folder):
            self._folders[folder] = dict.fromkeys(names)
        return names


class RemoteTree(Tree):
    """This is the tree of the service that a URL names.

    It lists the folders of one level side by side.
    """

    def __init__(self, catalog: Catalog, url: str) -> None:
        self._catalog, self.lists_cheaply = catalog, service_of(url).lists_cheaply

    def split(self, pattern: str) -> tuple[str, list[str]]:
        own, archive = urls.split_archive(urls.folded(pattern))
        root = own[: own.index("://") + 3]
        if urls.is_http(own):  # The brackets of an IPv6 address are no wildcard.
            root = urls.origin(own) + "/"
        rest = own[len(root) :]
        if rest.startswith("/"):
            root, rest = root + "/", rest[1:]
        return root + archive, rest.split("/")

    def join(self, folder: str, name: str) -> str:
        return _joined(folder, name)

    def map(self, function: Callable[[str], T], paths: Sequence[str]) -> Iterable[T]:
        return map_in_threads(function, paths)

    def children(self, folder: str, wanted: Callable[[str], bool], prefix: str) -> dict[str, bool]:
        return {
            name: info.is_folder
            for name, info in self._catalog.children(folder, prefix).items()
            if wanted(name)
        }

    def is_loop(self, folder: str, depth: int) -> bool:
        return False

    def files_below(self, folder: str) -> Iterable[str] | None:
        return self._catalog.files_below(folder)

    def is_file(self, path: str) -> bool:
        return self._catalog.is_file(path)
