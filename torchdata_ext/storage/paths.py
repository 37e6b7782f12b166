"""What `os.path` and `open` do, for paths and URLs alike.

A dataset opens its sources within `opening`, which says how to reach them. What is learnt there
about a remote object holds until the end of that block, so every part of an index describes the
same version.
"""

import contextlib
import contextvars
import errno
import glob
import io
import operator
import os
import posixpath
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torchdata_ext.storage import listing
from torchdata_ext.storage.filenames import PathLike, natural_key
from torchdata_ext.storage.local import LocalFile, Stamp
from torchdata_ext.storage.remote import retrying
from torchdata_ext.storage.remote.access import Access
from torchdata_ext.storage.remote.batches import RemoteFiles
from torchdata_ext.storage.remote.catalog import Catalog, RemoteTree
from torchdata_ext.storage.remote.mirror import DataCache
from torchdata_ext.storage.remote.objects import RemoteFile, RemoteStamp, RemoteStream
from torchdata_ext.storage.remote.urls import is_folded_url, is_http, is_url, scrubbed
from torchdata_ext.storage.source import ByteSource

DATA_CACHE_BYTES = 50 << 30
_STREAMED_GAP = 1 << 20  # In the time of one request, a connection brings about as many bytes.

_current: contextvars.ContextVar[Catalog | None] = contextvars.ContextVar("opening", default=None)


def _now() -> Catalog:
    return _current.get() or Catalog(Access())


def current_access() -> Access:
    return _now().access


@contextlib.contextmanager
def opening(
    options: Mapping[str, Any] | None = None,
    cache: PathLike | None = None,
    cache_bytes: int = DATA_CACHE_BYTES,
) -> Iterator[None]:
    """Reach URLs with these options in this block.

    Without any, an enclosing block's stay in force.
    """
    if operator.index(cache_bytes) < 0:
        raise ValueError(f"data_cache_bytes must be at least 0, not {cache_bytes!r}.")
    if not isinstance(options, Mapping | None):
        raise TypeError(
            f"storage_options must be a dict of fsspec's options, not a {type(options).__name__}."
        )
    own = None if options or cache is not None else _current.get()
    data_cache = None if cache is None else DataCache(cache, cache_bytes)
    token = _current.set(own or Catalog(Access(options, data_cache)))
    try:
        yield
    finally:
        _current.reset(token)


def name_of(given: PathLike) -> str:
    """Return what a user gave as a path, or as a URL without its secrets.

    Only that may be shown or stored.
    """
    path = os.fspath(given)
    if not is_url(path):
        if is_folded_url(path):
            raise ValueError(
                f"{scrubbed(path)} is a URL that lost a slash, as in a pathlib.Path. Give it as a "
                "string."
            )
        return os.path.expanduser(path)
    if path[:7].lower() == "file://":
        if "%" in path:
            return urllib.request.url2pathname(path[7:].removeprefix("localhost"))
        return path[7:]
    return _now().name_of(path)


def is_absolute(path: str) -> bool:
    return os.path.isabs(path) or is_url(path)


def join(folder: str, *names: str) -> str:
    for name in names:
        if is_url(name):
            folder = name
        elif is_url(folder):
            folder = posixpath.join(folder, name)
        else:
            folder = os.path.join(folder, name)
    return folder


def absolute(path: str) -> str:
    # abspath would fold `link/..` wrongly.
    return path if is_url(path) else os.path.join(os.getcwd(), path)


def look_up(paths: Iterable[str]) -> None:
    """Ask about many URLs at once, so that asking about each afterwards costs no time."""
    urls = list(filter(is_url, paths))
    if urls:
        _now().look_up(urls)


def is_file(path: str) -> bool:
    if not is_url(path):
        return os.path.isfile(path)
    return _now().is_file(path)


def is_folder(path: str) -> bool:
    """Return whether this is a folder. Over HTTP, only a URL that ends with a slash is one."""
    if not is_url(path):
        return os.path.isdir(path)
    if is_http(path):
        return path.endswith("/")
    info = _now().info(path.rstrip("/"))
    return info is not None and info.is_folder


def exists(path: str) -> bool:
    if is_url(path):
        return is_folder(path) or is_file(path)
    return os.path.exists(path)


def matching(folder: str, pattern: str) -> list[str]:
    """Return the paths in a folder whose names match, or none if it is missing or forbidden.

    The caller must allow for such a refusal. A listing that fails in any other way is an error.
    """
    try:
        names = _now().names_in(folder) if is_url(folder) else os.listdir(folder or ".")
    except (FileNotFoundError, NotADirectoryError, PermissionError, retrying.Refused):
        return []
    return [join(folder, name) for name in names if listing.fits(name, pattern)]


def stamp_of(path: str) -> Stamp:
    if not is_url(path):
        return Stamp.of(path)
    info = _now().info(path)
    if info is None or info.is_folder:
        raise retrying.missing(path)
    return RemoteStamp.pinned(_now().access, path, info.size, info.version)


def reachable(stamp: Stamp) -> Stamp:
    """Give a stamp that was stored, or made in another process, this block's way to its object."""
    if is_url(stamp.path):
        return RemoteStamp.pinned(_now().access, stamp.path, stamp.size, stamp.version)
    return stamp


def size_of(path: str) -> int:
    return stamp_of(path).size if is_url(path) else os.path.getsize(path)


def open_binary(path: str) -> io.BufferedReader:
    """Open a file for a reader that mostly goes forwards."""
    if not is_url(path):
        return open(path, "rb")
    stamp = stamp_of(path)
    assert isinstance(stamp, RemoteStamp)
    return io.BufferedReader(RemoteStream(RemoteFile(stamp), _STREAMED_GAP))


def open_for_skipping(path: str) -> LocalFile | RemoteStream:
    """Open a file for a reader that takes a few bytes here and there, going forwards."""
    return RemoteStream(stamp_of(path).open(), _STREAMED_GAP) if is_url(path) else LocalFile(path)  # type: ignore[arg-type]


def open_for_ranges(stamp: Stamp, ranges: Iterable[tuple[int, int]]) -> ByteSource:
    """Open a file whose ranges, each an offset and a size, are about to be read one by one."""
    if not isinstance(stamp, RemoteStamp):
        return stamp.open()
    file = RemoteFiles().source(stamp)
    (file).expect_all(ranges)
    return file


def find_files(
    source: PathLike | Iterable[PathLike],
    wanted: Callable[[str], bool],
    what: str,
    *,
    deep: bool = False,
) -> list[str]:
    """Return the absolute paths of the files in a path, a folder, a glob, or a list of these.

    Lists keep their order; the rest are in natural order. `wanted` picks a folder's files by name,
    `what` names them in errors, and `deep` searches subfolders too.
    """
    entries = [source] if isinstance(source, str | os.PathLike) else source
    given = [os.fspath(path) for path in entries]
    if not given:
        raise ValueError(f"The list of {what} is empty.")
    # A URL without a query goes first, since it has no other name to take.
    names = {path: name_of(path) for path in sorted(given, key=lambda path: "?" in path)}
    paths = [names[path] for path in given]
    look_up(path for path in paths if not (glob.has_magic(path) or path.endswith("/")))
    files: list[str] = []
    for path in paths:
        # Asking for an object of that name might be answered with 403.
        if is_url(path) and "*" in path:
            found, problem = _globbed(path), "No file matches this pattern"
        elif is_folder(path):
            inside = _tree(path).find(path, ["**" if deep else "*"])
            found = [name for name in inside if wanted(name.lower())]
            problem = f"No {what} in this folder"
        elif exists(path):
            found, problem = [path], ""
        elif not glob.has_magic(path):
            found, problem = [], "No such file"
        else:
            found, problem = _globbed(path), "No file matches this pattern"
        if not found:
            raise FileNotFoundError(errno.ENOENT, problem, scrubbed(path))
        files += map(absolute, sorted(found, key=natural_key))
    look_up(files)
    return files


def _tree(path: str) -> listing.Tree:
    return RemoteTree(_now(), path) if is_url(path) else listing.Tree()


def _globbed(pattern: str) -> list[str]:
    tree = _tree(pattern)
    return tree.find(*tree.split(pattern))
