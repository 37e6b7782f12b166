"""Comparing two HDF5 files through h5py: objects, links, types, attributes, order and values."""

import h5py
import numpy as np


def assert_same_files(source, copy):
    with h5py.File(source) as old, h5py.File(copy) as new:
        assert old.userblock_size == new.userblock_size
        _compare(old["/"], new["/"], {})
        length = old.userblock_size
    with open(source, "rb") as old, open(copy, "rb") as new:
        assert old.read(length) == new.read(length)


def _plain(value, file):
    """Return values as lists and bytes, with what a reference points at in its place."""
    if isinstance(value, h5py.RegionReference) and value:
        return file[value].name, file[value][value].tolist()
    if isinstance(value, h5py.Reference):
        return file[value].name if value else None
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype.names:
        return [_plain(value[name], file) for name in value.dtype.names]
    if value.dtype.hasobject:
        return value.shape, [_plain(one, file) for one in value.flat]
    return value.shape, value.dtype, value.tobytes()


def _attempt(read, file):
    try:
        return _plain(read(), file)
    except (TypeError, OSError) as error:  # h5py lacks the type or the filter.
        return type(error)


def _compare(old, new, seen):
    assert type(old) is type(new), old.name
    address, new_address = (h5py.h5o.get_info(one.id).addr for one in (old, new))
    if address in seen:
        assert seen[address] == new_address, old.name
        return
    seen[address] = new_address
    assert list(old.attrs) == list(new.attrs), old.name
    for name in old.attrs:
        first, second = (one.attrs.get_id(name) for one in (old, new))
        assert first.get_type() == second.get_type() and first.shape == second.shape
        first, second = (_attempt(lambda o=o, k=name: o.attrs[k], o.file) for o in (old, new))
        assert first == second, (old.name, name)
    if isinstance(old, h5py.Datatype):
        assert old.id == new.id
    elif isinstance(old, h5py.Dataset):
        _compare_datasets(old, new, seen)
    else:
        assert list(old) == list(new), old.name
        for name in old.id:
            kind = old.id.links.get_info(name).type
            assert kind == new.id.links.get_info(name).type
            if kind == h5py.h5l.TYPE_HARD:
                _compare(old[name], new[name], seen)
            elif kind == h5py.h5l.TYPE_SOFT:
                assert old.id.links.get_val(name) == new.id.links.get_val(name)
            elif old.get(name) is not None:
                _compare(old[name], new[name], {})


def _compare_datasets(old, new, seen):
    assert (old.shape, old.maxshape, old.is_virtual) == (new.shape, new.maxshape, new.is_virtual)
    first, second = old.id.get_type(), new.id.get_type()
    assert first == second and first.committed() == second.committed(), old.name
    if first.committed():
        _compare(h5py.Datatype(first), h5py.Datatype(second), seen)
    if first.get_class() in (h5py.h5t.INTEGER, h5py.h5t.FLOAT):
        np.testing.assert_equal(old.fillvalue, new.fillvalue)
    first, second = (_attempt(lambda one=one: one[()], one.file) for one in (old, new))
    is_same = first == second  # pytest would take minutes to show how they differ.
    assert is_same, old.name
