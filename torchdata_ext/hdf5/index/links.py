"""The other files that a name in an HDF5 file leads to, on which a stored index depends as well."""

import os
from collections.abc import Iterator

import h5py

from torchdata_ext.core.errors import DataError
from torchdata_ext.storage import dependencies

_MAX_LINKS = 16  # HDF5 follows no more in a row.


class FileByUrl(h5py.File):  # type: ignore[misc]
    """This is an HDF5 file that is read by URL."""


def candidates(name: str, holder: str, variable: str) -> Iterator[str]:
    """Yield where HDF5 looks for a file that `holder` names, in its order. An environment variable may add folders."""
    folder = os.path.dirname(holder)
    if os.path.isabs(name):
        yield name
        name = os.path.basename(name)
    for prefix in filter(None, os.environ.get(variable, "").split(os.pathsep)):
        yield os.path.join(prefix.replace("${ORIGIN}", folder), name)
    yield os.path.join(folder, name)
    dependencies.depends_on("working folder")
    yield os.path.join(os.getcwd(), name)
    yield os.path.join(os.path.dirname(os.path.realpath(holder)), name)


def first_file(name: str, holder: str, variable: str) -> str | None:
    """Return the first of the `candidates` that exists, and note that it is about to be read."""
    if (path := next(filter(dependencies.isfile, candidates(name, holder, variable)), None)) is not None:
        dependencies.will_read(path)
    return path


def note_links(file: h5py.File, name: str) -> None:
    """Note every file that HDF5 opens or looks for on its way to an object, which need not exist.

    In a remote file, HDF5 would take the file itself for the target of an external link, so that is refused.
    """
    is_remote = isinstance(file, FileByUrl)
    if is_remote or dependencies.current() is not None:
        try:
            _follow(file.id, name.encode(errors="surrogateescape"), _MAX_LINKS, is_remote)
        except (DataError, ConnectionError, PermissionError):
            if is_remote:
                raise
            dependencies.never_holds()
        except (OSError, KeyError, RuntimeError, ValueError, TypeError):
            dependencies.never_holds()


def _follow(file: h5py.h5f.FileID, name: bytes, links_left: int, is_remote: bool = False) -> None:
    parts = [part for part in name.split(b"/") if part not in (b"", b".")]
    links = file.links
    for depth in range(1, len(parts) + 1):
        kind = links.get_info(place := b"/".join(parts[:depth])).type
        if kind == h5py.h5l.TYPE_HARD:
            continue
        if not links_left:
            raise ValueError(name)
        target, rest = links.get_val(place), parts[depth:]
        if kind == h5py.h5l.TYPE_SOFT:
            start = [] if target.startswith(b"/") else parts[: depth - 1]
            return _follow(file, b"/".join([*start, target, *rest]), links_left - 1, is_remote)
        if is_remote:
            problem = (
                f"{os.fsdecode(place)!r} is a link to {os.fsdecode(target[0])}, which can't be followed from a URL"
            )
            raise DataError(f"{os.fsdecode(file.name)}: {problem}. Give that file itself, or download both.")
        path = first_file(os.fsdecode(target[0]), os.fsdecode(file.name), "HDF5_EXT_PREFIX")
        if path is not None:
            other = h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, file.get_access_plist())
            _follow(other, b"/".join([target[1], *rest]), links_left - 1)
        return
