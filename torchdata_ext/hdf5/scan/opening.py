"""Opening HDF5 files and the objects in them, with errors that name the file and the remedy.

A name may lead through links to other files, on which a stored index then depends as well.
"""

import contextlib
import errno
import os
import posixpath
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import listing
from torchdata_ext.core.errors import DataError
from torchdata_ext.hdf5.scan.filters import load_plugin
from torchdata_ext.storage import dependencies
from torchdata_ext.storage.local import Stamp
from torchdata_ext.storage.paths import open_binary, stamp_of
from torchdata_ext.storage.remote.objects import RemoteStamp, RemoteStream
from torchdata_ext.storage.remote.urls import is_url

_MAX_LINKS = 16  # HDF5 follows no more in a row.

H5PY_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError)
"""h5py maps the library's errors onto all of these."""

_LOCK_ERRORS = (errno.EAGAIN, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, 524)
"""A file is locked, or its file system has no locks.

The last is Linux's ENOTSUPP, which some clusters give.
"""
_LOCKED = "is locked, probably by a program that is writing it. Close that, or pass locking=False"
_LISTED = 1000  # Names to count before an error message stops looking.
# Chunks lie between the nodes of their index, and listing them must not fetch them.
_STREAMED_GAP = 0


class FileByUrl(h5py.File):  # type: ignore[misc]
    """This is an HDF5 file that is read by URL."""


def candidates(name: str, holder: str, variable: str) -> Iterator[str]:
    """Yield where HDF5 looks for a file that `holder` names, in its order.

    An environment variable may add folders.
    """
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
    path = next(filter(dependencies.isfile, candidates(name, holder, variable)), None)
    if path is not None:
        dependencies.will_read(path)
    return path


def note_links(file: h5py.File, name: str) -> None:
    """Note every file that HDF5 opens or looks for on its way to an object, which need not exist.

    In a remote file, HDF5 would take the file itself for the target of an external link, so that is
    refused.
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
        place = b"/".join(parts[:depth])
        kind = links.get_info(place).type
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
                f"{os.fsdecode(place)!r} is a link to {os.fsdecode(target[0])}, which can't be "
                "followed from a URL"
            )
            raise DataError(
                f"{os.fsdecode(file.name)}: {problem}. Give that file itself, or download both."
            )
        path = first_file(os.fsdecode(target[0]), os.fsdecode(file.name), "HDF5_EXT_PREFIX")
        if path is not None:
            other = h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, file.get_access_plist())
            _follow(other, b"/".join([target[1], *rest]), links_left - 1)
        return


def open_file(given: str | Stamp, locking: bool | None) -> h5py.File:
    """Open a file by its path or its stamp.

    After a dataset has been opened, only a stamp can reach a remote one.
    """
    path = given if isinstance(given, str) else given.path
    stamp = stamp_of(given) if isinstance(given, str) and is_url(given) else given
    try:
        if isinstance(stamp, RemoteStamp):
            return FileByUrl(RemoteStream(stamp.open(), _STREAMED_GAP), "r")
        file = h5py.File(path, "r", locking=locking)
    except ConnectionError:
        raise
    except OSError as error:
        if isinstance(stamp, RemoteStamp) and isinstance(error, PermissionError):
            raise
        if error.errno in (errno.ENOENT, errno.EACCES, errno.EMFILE):
            raise OSError(error.errno, os.strerror(error.errno), path) from None
        raise DataError(f"{path} {_problem(error, path, stamp)}.") from error
    if file.id.get_intent() & h5py.h5f.ACC_RDWR:
        # HDF5 shares that handle with us, and its data may not be on disk yet.
        raise DataError(f"{path} is open for writing in this process. Close it first.")
    return file


def _problem(error: OSError, path: str, stamp: str | Stamp) -> str:
    """Say why HDF5 couldn't open a file, and what to do about it."""
    if error.errno in _LOCK_ERRORS:
        return _LOCKED
    if error.errno:
        return f"can't be opened: {error}"
    # HDF5's own errors have no code, and on Windows that of a lock has none either.
    text = str(error)
    if "unable to lock" in text.lower():
        return _LOCKED
    if "already open for write" in text:
        return (
            "is marked as open for writing. Close the writer, or if it crashed, run `h5clear -s` "
            "on a copy"
        )
    if "truncated file" in text:
        return f"is truncated. Copy it again ({text})"
    is_empty = isinstance(stamp, Stamp) and not stamp.size
    if isinstance(stamp, RemoteStamp):  # h5py can look for the signature only by a path.
        is_hdf5 = not is_empty and "signature not found" not in text
    else:
        is_hdf5 = h5py.is_hdf5(path)
    if is_hdf5:
        return f"can't be opened: {text}"
    if not is_empty and _is_netcdf3(path):
        return "is netCDF-3, which is not HDF5. Convert it with `nccopy -k nc4`"
    return "is not an HDF5 file: it lacks the signature. Check the path, or leave the file out"


def _is_netcdf3(path: str) -> bool:
    with open_binary(path) as file:
        return file.read(4) in (b"CDF\x01", b"CDF\x02", b"CDF\x05")


def dataset_names(group: h5py.Group, limit: int | None = None) -> list[str]:
    """Relative paths of the datasets below `group`, through links too."""
    names: list[str] = []
    is_remote = group.file.driver == "fileobj"

    def walk(node: h5py.Group, prefix: str, above: list[Any]) -> None:
        for name in node:
            if limit is not None and len(names) >= limit:
                return
            if dependencies.current() is not None and not isinstance(
                node.get(name, getlink=True), h5py.HardLink
            ):
                dependencies.never_holds()
            if is_remote and isinstance(node.get(name, getlink=True), h5py.ExternalLink):
                child = None
            else:
                child = node.get(name)
            if isinstance(child, h5py.Group):
                if child.id not in above:
                    walk(child, f"{prefix}{name}/", [*above, child.id])
            # A broken link is listed, so that reading it reports it.
            elif child is None or isinstance(child, h5py.Dataset):
                names.append(prefix + name)

    walk(group, "", [group.id])
    return names


def open_object(file: h5py.File, name: str, path: str) -> Any:
    """Return h5py's low-level handle of a dataset or a group."""
    note_links(file, name)
    try:
        return h5py.h5o.open(file.id, name.encode())
    except (DataError, ConnectionError, PermissionError):
        raise
    except H5PY_ERRORS as error:
        raise _missing(file, name, path, error) from None


def open_dataset(file: h5py.File, name: str, path: str) -> h5py.h5d.DatasetID:
    found = open_object(file, name, path)
    if not isinstance(found, h5py.h5d.DatasetID):
        inside = dataset_names(file[name], _LISTED) if isinstance(found, h5py.h5g.GroupID) else []
        raise DataError(
            f"{path}: {name!r} is not a dataset. It holds {listing(inside, len(inside)) or 'none'}."
        )
    return found


def read_whole(dataset: h5py.Dataset) -> Array:
    """Return all of a dataset through h5py, after importing any package that has its filters."""
    plist = dataset.id.get_create_plist()
    for number in range(plist.get_nfilters()):
        load_plugin(plist.get_filter(number)[0])
    return dataset[...]


def text_of(value: Any) -> str:
    """Return an attribute as text, however its writer stored that."""
    if isinstance(value, h5py.Empty):
        return ""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return str(value)


def read_attribute(file: h5py.File, name: str, attribute: str, path: str) -> Any:
    note_links(file, name)
    try:
        attributes = file[name].attrs
    except H5PY_ERRORS as error:
        raise _missing(file, name, path, error) from None
    if attribute not in attributes:
        there = listing(attributes, len(attributes)) or "none"
        raise DataError(f"{path}: {name!r} has no attribute {attribute!r}. It has {there}.")
    return attributes[attribute]


def _missing(file: h5py.File, name: str, path: str, error: Exception) -> DataError:
    place = "/"
    with contextlib.suppress(*H5PY_ERRORS):
        for part in filter(None, name.split("/")):
            place = posixpath.join(place, part)
            link = file.get(place, getlink=True)
            if isinstance(link, h5py.SoftLink | h5py.ExternalLink) and file.get(place) is None:
                if isinstance(link, h5py.ExternalLink):
                    target = f"{link.filename}:{link.path}"
                else:
                    target = link.path
                return DataError(
                    f"{path}: {name!r} is behind a link to {target}, which is missing. Restore it."
                )
            if link is None:
                names = dataset_names(file, _LISTED)
                return DataError(
                    f"{path} has no dataset {name!r}. It has "
                    f"{listing(names, len(names), 30) or 'none'}."
                )
    return DataError(f"{path}: {name!r} can't be opened: {error}")


@contextlib.contextmanager
def reading(path: str, name: str) -> Iterator[None]:
    """Turn h5py's errors inside this block into a `DataError` that names the dataset."""
    try:
        yield
    except (DataError, FileNotFoundError, PermissionError, ConnectionError):
        raise
    except H5PY_ERRORS as error:
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            raise
        raise DataError(
            f"{path}: {name!r} can't be read, and is probably damaged. Copy it again ({error})."
        ) from error
