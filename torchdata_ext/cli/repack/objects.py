"""Rebuilding an HDF5 file: its groups, links, types, datasets and attributes, in their order.

All objects are made first. Attributes and values follow, since they may refer to any object.
"""

import contextlib
import os
import posixpath
import stat
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np
from h5py import h5, h5a, h5d, h5f, h5g, h5l, h5o, h5p, h5t

from torchdata_ext.cli.repack.chunking import NewStorage, lossless, pipeline_of
from torchdata_ext.cli.repack.elements import (
    CannotCopy,
    References,
    address_of,
    holds_objects,
    holds_references,
    memory_form,
)
from torchdata_ext.cli.repack.plan import FilePlan
from torchdata_ext.cli.repack.slabs import copy_values
from torchdata_ext.hdf5.scan.filters import load_plugin
from torchdata_ext.hdf5.scan.opening import first_file, open_file


class FileCopy:
    """This writes the copy of one file.

    After an error it closes nothing, since HDF5 may crash while closing a file that it can't write.
    Its process should end instead.

    Args:
        path: Where to write now.
        output: Where this copy will be in the end.
        outputs: The same for all copies, by the real path of each source.

    Attributes:
        place: The object that is being copied.
        broken_references: How many references led to no object.
        originals: The files that the copy reads, and that have no copy themselves.
    """

    def __init__(self, plan: FilePlan, path: str, output: str, outputs: Mapping[str, str]) -> None:
        self._plan, self._path, self._outputs = plan, path, outputs
        self._folder = os.path.dirname(output)
        self.originals: set[str] = set()
        self._types: dict[int, h5t.TypeID] = {}
        self._unfilled: set[int] = set()
        self.place = b"/"
        self.broken_references = 0

    def run(self) -> Iterator[int]:
        """Write the copy, and yield the bytes of each step."""
        self._source = open_file(self._plan.source, None)
        user_block = self._source.userblock_size
        self._copy = self._new_file(user_block)
        self._references = References(self._source.id, self._copy)
        # A type may be needed before its own link's turn. This group has no name, and so is deleted
        # when it is closed.
        self._type_holder = h5g.create(self._copy, None)
        yield from self._make_objects()
        for address, name in self._references.names.items():
            self.place = name
            old, new = h5o.open(self._source.id, name), h5o.open(self._copy, name)
            self._copy_attributes(old, new)
            if address in self._unfilled:
                yield from copy_values(old, new, self._references, f"{self._path}.scratch")
                # Closing it would write what HDF5 still holds too, but would hide any error.
                new.flush()
            yield 0
        self.broken_references = self._references.broken
        self._type_holder.close()
        h5f.flush(self._copy)
        h5py.File(self._copy).close()
        self._source.close()
        with open(self._plan.source, "rb") as source, open(self._path, "r+b") as copy:
            for start in range(0, user_block, 1 << 20):  # MATLAB's header is there.
                copy.write(source.read(min(1 << 20, user_block - start)))
            copy.flush()
            os.fsync(copy.fileno())

    def _new_file(self, user_block: int) -> h5f.FileID:
        creation = h5p.create(h5p.FILE_CREATE)
        creation.set_userblock(user_block)
        _track_alike(h5g.open(self._source.id, b"/"), creation)
        access = h5p.create(h5p.FILE_ACCESS)
        # The oldest format that has attributes of any size.
        access.set_libver_bounds(h5f.LIBVER_V18, h5f.LIBVER_LATEST)
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        file = h5f.create(os.fsencode(self._path), h5f.ACC_EXCL, creation, access)
        # Those who can't read the source can't read its copy.
        allowed = os.stat(self._plan.source).st_mode | stat.S_IRWXU
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            os.chmod(self._path, os.stat(self._path).st_mode & allowed)
        return file

    def _make_objects(self) -> Iterator[int]:
        names = self._references.names
        names[address_of(h5g.open(self._source.id, b"/"))] = b"/"
        waiting = deque([b"/"])
        while waiting:
            parent = waiting.popleft()
            old, new = h5g.open(self._source.id, parent), h5g.open(self._copy, parent)
            for name in _link_names(old):
                self.place = posixpath.join(parent, name)
                link = old.links.get_info(name)
                naming = h5p.create(h5p.LINK_CREATE)
                naming.set_char_encoding(link.cset)
                if link.type == h5l.TYPE_SOFT:
                    new.links.create_soft(name, old.links.get_val(name), naming)
                    continue
                if link.type == h5l.TYPE_EXTERNAL:
                    file, inside = old.links.get_val(name)
                    file = os.fsencode(self._new_name(os.fsdecode(file), "HDF5_EXT_PREFIX"))
                    new.links.create_external(name, file, inside, naming)
                    continue
                if link.type != h5l.TYPE_HARD:
                    raise CannotCopy("it is a link of a kind that its writer defined")
                node = h5o.open(old, name)
                first_name = names.setdefault(address_of(node), self.place)
                if first_name != self.place:
                    new.links.create_hard(name, self._copy, first_name, naming)
                elif isinstance(node, h5g.GroupID):
                    creation = h5p.create(h5p.GROUP_CREATE)
                    _track_alike(node, creation)
                    h5g.create(new, name, naming, creation)
                    waiting.append(self.place)
                elif isinstance(node, h5t.TypeID):
                    h5o.link(self._type_for(node), new, name, naming)
                else:
                    yield self._make_dataset(node, new, name, naming)

    def _type_for(self, stored: h5t.TypeID) -> h5t.TypeID:
        """Return the copy's type for one of the source. A shared one stays shared."""
        if not stored.committed():
            return stored
        address = address_of(stored)
        if address not in self._types:
            name = str(address).encode()
            stored.copy().commit(self._type_holder, name)
            self._types[address] = h5t.open(self._type_holder, name)
        return self._types[address]

    def _make_dataset(
        self, old: h5d.DatasetID, group: h5g.GroupID, name: bytes, naming: h5p.PropLCID
    ) -> int:
        """Make a dataset, and return its stored bytes if its values have come with it."""
        stored, address = old.get_type(), address_of(old)
        plist = old.get_create_plist()
        pipeline = pipeline_of(old)
        for step in pipeline:
            load_plugin(step.code)
        is_virtual = plist.get_layout() == h5d.VIRTUAL
        if address in self._plan.changes:
            _set_storage(plist, self._plan.changes[address])
        elif is_virtual:
            plist = self._virtual_plist(old)
        elif plist.get_external_count():
            # Otherwise the copy would share its bytes with the source.
            plist = _plain_plist(old)
        elif _survives_object_copy(stored, plist):
            options = h5p.create(h5p.OBJECT_COPY)
            options.set_copy_object(h5o.COPY_WITHOUT_ATTR_FLAG)
            h5o.copy(old, b".", group, name, options, naming)
            return old.get_storage_size()
        elif pipeline:
            _set_storage(plist, NewStorage(plist.get_chunk(), lossless(pipeline)))
        h5d.create(group, name, self._type_for(stored), old.get_space(), plist, naming)
        if not is_virtual:
            self._unfilled.add(address)
        return 0

    def _virtual_plist(self, dataset: h5d.DatasetID) -> h5p.PropDCID:
        """Return a virtual dataset's mappings, with names that hold from the copy's folder."""
        old, new = dataset.get_create_plist(), dataset.get_create_plist()
        new.set_layout(h5d.VIRTUAL)  # This clears them.
        for k in range(old.get_virtual_count()):
            file = old.get_virtual_filename(k)
            if "%b" in file.replace("%%", ""):  # A numbered series.
                folder = os.path.dirname(self._plan.source).replace("%", "%%")
                file = os.path.join(folder, file)
                self.originals.add(file)
            elif file != ".":
                file = self._new_name(file.replace("%%", "%"), "HDF5_VDS_PREFIX").replace("%", "%%")
            here = old.get_virtual_vspace(k)
            if here.get_select_type() == h5py.h5s.SEL_NONE:
                continue
            there = old.get_virtual_srcspace(k)
            if there.get_select_type() == h5py.h5s.SEL_ALL:
                # The file doesn't store that source's shape, and HDF5 only compares the counts.
                there = _space_like(here)
            new.set_virtual(here, os.fsencode(file), old.get_virtual_dsetname(k).encode(), there)
        return new

    def _new_name(self, name: str, variable: str) -> str:
        """Return what the copy should call another file, which may get a copy too."""
        found = first_file(name, self._plan.source, variable)
        if found is None:
            return name
        found = os.path.realpath(found)
        if found in self._outputs:
            return os.path.relpath(self._outputs[found], self._folder)
        self.originals.add(found)
        from_copy = os.path.join(self._folder, name)
        if os.path.exists(from_copy) and os.path.samefile(from_copy, found):
            return name
        return found

    def _copy_attributes(self, old: Any, new: Any) -> None:
        comment = self._source.id.get_comment(self.place)
        if comment:
            self._copy.set_comment(self.place, comment)
        names: list[bytes] = []
        is_tracked = old.get_create_plist().get_attr_creation_order() & h5p.CRT_ORDER_TRACKED
        h5a.iterate(old, names.append)
        attributes = [h5a.open(old, name) for name in names]
        if is_tracked:
            attributes.sort(key=lambda attribute: h5a.get_info(attribute).corder)
        for attribute in attributes:
            stored = attribute.get_type()
            copy = h5a.create(new, attribute.name, self._type_for(stored), attribute.get_space())
            if attribute.shape is None or 0 in attribute.shape:
                continue
            dtype, memory_type = memory_form(stored)
            values = np.zeros(attribute.shape, dtype)
            attribute.read(values, memory_type)
            if holds_references(stored):
                self._references.translate(values)
            copy.write(values, memory_type)


def _survives_object_copy(stored: h5t.TypeID, plist: h5p.PropDCID) -> bool:
    """Return whether HDF5 can copy a dataset itself, which it does without decoding it.

    It repeats a shared type, clears references, and leaves a fill value of variable length pointing
    into the source. netCDF gives each variable of strings such a value.
    """
    if stored.committed() or holds_references(stored):
        return False
    return not holds_objects(stored) or plist.fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED


def _link_names(group: h5g.GroupID) -> list[bytes]:
    """Return a group's names in the order of their creation, if it keeps that."""
    names: list[bytes] = []
    group.links.iterate(names.append, idx_type=h5.INDEX_NAME)
    if group.get_create_plist().get_link_creation_order() & h5p.CRT_ORDER_TRACKED:
        names.sort(key=lambda name: group.links.get_info(name).corder)
    return names


def _track_alike(group: h5g.GroupID, creation: Any) -> None:
    """Keep the order of links and attributes where a group does. netCDF needs that for writing."""
    old = group.get_create_plist()
    creation.set_link_creation_order(old.get_link_creation_order())
    creation.set_attr_creation_order(old.get_attr_creation_order())
    creation.set_obj_track_times(False)


def _set_storage(plist: h5p.PropDCID, storage: NewStorage) -> None:
    plist.remove_filter(h5py.h5z.FILTER_ALL)
    if storage.chunks is None:
        plist.set_layout(h5d.CONTIGUOUS)
    else:
        plist.set_chunk(storage.chunks)
    plist.set_alloc_time(h5d.ALLOC_TIME_DEFAULT)
    for step in storage.pipeline:
        plist.set_filter(*step)


def _plain_plist(dataset: h5d.DatasetID) -> h5p.PropDCID:
    """Return settings that keep an external dataset's values in the file itself."""
    old, new = dataset.get_create_plist(), h5p.create(h5p.DATASET_CREATE)
    new.set_attr_creation_order(old.get_attr_creation_order())
    if dataset.get_space().get_simple_extent_dims(True) != dataset.shape:
        new.set_chunk((1, *(max(length, 1) for length in dataset.shape[1:])))
    if old.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED and dataset.dtype.kind in "biufc":
        fill = np.zeros(1, dataset.dtype)
        old.get_fill_value(fill)
        new.set_fill_value(fill)
    return new


def _space_like(selection: h5py.h5s.SpaceID) -> h5py.h5s.SpaceID:
    """Return a space with as many values as a selection, or as one block of an endless one."""
    if selection.get_select_type() == h5py.h5s.SEL_HYPERSLABS and selection.is_regular_hyperslab():
        _, _, counts, block = selection.get_regular_hyperslab()
        if h5py.h5s.UNLIMITED in counts:
            finite = [1 if count == h5py.h5s.UNLIMITED else count for count in counts]
            return h5py.h5s.create_simple(tuple(np.multiply(finite, block).tolist()))
    return h5py.h5s.create_simple((selection.get_select_npoints(),))
