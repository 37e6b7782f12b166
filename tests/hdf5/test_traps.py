"""Files on which reading bytes directly goes wrong, unless the reader knows better."""

import ctypes
import os
import subprocess
import sys
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
import torch

from tests import internals
from tests.hdf5.files import shards, write
from tests.helpers import assert_same, python_command, run_python
from torchdata_ext import Column, ConcatHDF5Dataset, DataError, DataLoader

VALUES = np.random.default_rng(0).integers(100, size=(50, 40)).astype("f4")


def same_as_h5py(path, reader, name="x"):
    with h5py.File(path) as file:
        expected = file[name][:]
    expected = torch.from_numpy(expected.astype(expected.dtype.newbyteorder("=")))
    dataset = ConcatHDF5Dataset(path, name)
    order = torch.randperm(len(expected))
    assert_same(dataset[order], expected[order])
    assert_same(ConcatHDF5Dataset(path, Column(name, whole=True))[0], expected)
    assert internals.read_paths(dataset) == {reader}


def low_level(path, stored, plist=None):
    with h5py.File(path, "w") as file:
        dataset = h5py.h5d.create(
            file.id, b"x", stored, h5py.h5s.create_simple(VALUES.shape), plist
        )
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, VALUES)
    return path


def test_only_a_later_axis_can_grow(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=VALUES, maxshape=(50, None), chunks=(7, 9))
    same_as_h5py(tmp_path / "a.h5", "H5py")


def test_a_user_block_and_data_never_written(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["x"] = VALUES
        file.create_dataset("never", (3, 2), "f4", fillvalue=7)
        file.create_dataset("gaps", (30, 2), "f4", chunks=(4, 1), fillvalue=7)[9] = 1
    # Older ones misplace the chunks.
    chunked = "PlainChunk" if h5py.version.hdf5_version_tuple >= (2, 0) else "H5py"
    for name, reader in (("x", "Contiguous"), ("never", "H5py"), ("gaps", chunked)):
        same_as_h5py(tmp_path / "a.h5", reader, name)


def test_a_filter_skipped_for_one_chunk(tmp_path):
    values = np.random.default_rng(0).integers(256, size=(4, 500), dtype="u1") * np.uint8(
        [[1], [0], [1], [0]]
    )
    path = write(tmp_path / "a.h5", {"compression": "lzf", "chunks": (1, 500)}, x=values)
    with h5py.File(path) as file:
        assert [file["x"].id.get_chunk_info(k).filter_mask for k in range(4)] == [1, 0, 1, 0]
    same_as_h5py(path, "Compressed")


def test_partial_chunks_left_unfiltered(tmp_path):
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_chunk((7, 9)), plist.set_shuffle(), plist.set_deflate(4)
    assert ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(plist.id), 2) >= 0
    same_as_h5py(low_level(tmp_path / "a.h5", h5py.h5t.IEEE_F32LE, plist), "Compressed")


PLUGINS = ["Bitshuffle", "Blosc", "Blosc2", "BZip2", "LZ4", "SZ", "SZ3", "Sperr", "Zfp"]


@pytest.mark.parametrize("name", [*PLUGINS, "Zstd", "szip", "scaleoffset"])
def test_every_filter(tmp_path, name):
    options = {"szip": {"compression": "szip"}, "scaleoffset": {"scaleoffset": 2}}.get(name)
    options = options or dict(getattr(hdf5plugin, name)())
    same_as_h5py(
        write(tmp_path / "a.h5", {"chunks": (25, 40), **options}, x=VALUES),
        "Compressed" if name in ("Zstd", "Bitshuffle", "Blosc", "Blosc2", "LZ4") else "H5pyChunk",
    )


def test_plugins_are_imported_when_needed_and_named_when_missing(tmp_path):
    write(tmp_path / "a.h5", dict(hdf5plugin.BZip2()), x=VALUES)
    script = """
        import sys, pytest
        from torchdata_ext import ConcatHDF5Dataset, DataError
        sys.modules["hdf5plugin"] = None
        with pytest.raises(
            DataError, match="a.h5: 'x' is compressed with bzip2.*pip install hdf5plugin"
        ):
            ConcatHDF5Dataset("a.h5")
        del sys.modules["hdf5plugin"]
        print(int(ConcatHDF5Dataset("a.h5", "x")[:].sum()))
    """
    assert int(run_python(script, tmp_path).stdout) == VALUES.sum()


@pytest.mark.parametrize("options", [{"fletcher32": True}, {"compression": "gzip"}])
def test_a_damaged_chunk_names_file_dataset_and_sample(tmp_path, options):
    path = write(tmp_path / "a.h5", {"chunks": (1, 40), **options}, x=VALUES)
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(13).byte_offset
    with open(path, "r+b") as file:
        file.seek(offset + 20), file.write(b"\x55" * 8)
    dataset = ConcatHDF5Dataset(path, "x")
    with pytest.raises(DataError, match=r"(?s)sample 13 .*a\.h5: 'x' .*damaged"):
        list(DataLoader(dataset, 8, num_workers=1))
    with pytest.warns(RuntimeWarning):
        assert sum(map(len, DataLoader(dataset, 8, on_error="skip"))) == 49


def test_a_chunk_that_decodes_too_short(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (1, 100), "u1", chunks=(1, 100), compression="gzip")
        dataset.id.write_direct_chunk((0, 0), zlib.compress(bytes(60)))
    with pytest.raises(DataError, match="60 bytes instead of 100"):
        ConcatHDF5Dataset(tmp_path, "x")[0]


def test_compact_and_external_storage(tmp_path):
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_layout(h5py.h5d.COMPACT)
    same_as_h5py(low_level(tmp_path / "a.h5", h5py.h5t.IEEE_F32LE, plist), "H5py")
    path = write(tmp_path / "b.h5", {"external": [(tmp_path / "raw", 3, VALUES.nbytes)]}, x=VALUES)
    same_as_h5py(path, "Extents")
    os.truncate(tmp_path / "raw", 100)
    with pytest.raises(DataError, match="raw, which is missing or too short"):
        ConcatHDF5Dataset(path)


def test_links(tmp_path):
    write(tmp_path / "other.h5", padding=np.zeros(999), **{"deep/y": VALUES})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["soft"] = h5py.ExternalLink("other.h5", "/deep/y"), h5py.SoftLink("/x")
        file["group"] = h5py.ExternalLink("other.h5", "/deep")
    for name in ("x", "soft", "group/y"):
        same_as_h5py(tmp_path / "a.h5", "Contiguous", name)
    (tmp_path / "other.h5").unlink()
    with pytest.raises(
        DataError, match=r"'x' is behind a link to other\.h5:/deep/y, which is missing"
    ):
        ConcatHDF5Dataset(tmp_path / "a.h5", "x")
    with pytest.raises(DataError, match=r"behind a link to other\.h5:/deep"):
        ConcatHDF5Dataset(tmp_path / "a.h5", "y", groups="gr*")


def test_a_virtual_source_that_goes_missing(tmp_path):
    layout = h5py.VirtualLayout((100, 40), "f4")
    for k in range(2):
        layout[50 * k : 50 * k + 50] = h5py.VirtualSource(
            write(tmp_path / f"{k}.h5", x=VALUES).name, "x", (50, 40)
        )
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    same_as_h5py(tmp_path / "all.h5", "Extents")
    opened = ConcatHDF5Dataset(tmp_path / "all.h5", "x")
    (tmp_path / "1.h5").unlink()
    with pytest.raises(DataError, match=r"1\.h5 was deleted"):
        opened[70]
    with pytest.raises(
        DataError, match=r"all\.h5: 'x' is virtual, and its source 1\.h5 is missing"
    ):
        ConcatHDF5Dataset(tmp_path / "all.h5")


@pytest.mark.parametrize("use_mmap", [True, False])
@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("change", ["truncated", "replaced"])
def test_a_file_that_changes_between_batches(tmp_path, change, number, use_mmap):
    paths, x, _ = shards(tmp_path, mixed=True)
    dataset = ConcatHDF5Dataset(paths, "x", mmap=use_mmap)
    assert_same(dataset[:], x)
    if change == "truncated":
        os.truncate(paths[number], 0)
    else:
        os.replace(write(tmp_path / "new", x=np.ones((9000, 4), "f4")), paths[number])
    with pytest.raises(DataError, match=rf"{number}\.h5 was .*{change}"):
        dataset[:]


def test_without_mmap_nothing_is_mapped(tmp_path):
    paths, _, _ = shards(tmp_path, row_shape=(9000,))
    for use_mmap in (False, True):
        dataset = ConcatHDF5Dataset(paths, mmap=use_mmap)
        dataset[:]
        with open("/proc/self/maps") as maps:
            assert (str(tmp_path) in maps.read()) == use_mmap


def test_types_whose_bytes_differ_from_numpys(tmp_path):
    narrow, custom = h5py.h5t.STD_I16LE.copy(), h5py.h5t.IEEE_F32LE.copy()
    narrow.set_precision(9), narrow.set_offset(3)
    custom.set_ebias(120)
    same_as_h5py(low_level(tmp_path / "a.h5", narrow), "H5py")
    same_as_h5py(low_level(tmp_path / "b.h5", custom), "H5py")
    same_as_h5py(low_level(tmp_path / "c.h5", h5py.h5t.IEEE_F64BE), "Contiguous")
    spaced = h5py.h5t.C_S1.copy()
    spaced.set_size(4), spaced.set_strpad(h5py.h5t.STR_SPACEPAD)
    with h5py.File(tmp_path / "d.h5", "w") as file:
        text = h5py.h5d.create(file.id, b"x", spaced, h5py.h5s.create_simple((1,)))
        text.write(h5py.h5s.ALL, h5py.h5s.ALL, np.array([b"ab  "]), spaced)
    assert ConcatHDF5Dataset(tmp_path / "d.h5", "x")[0] == "ab"


def test_unaligned_offsets_enums_and_bools(tmp_path):
    colour = np.array([2, 0], h5py.enum_dtype({"red": 0, "blue": 2}, "i2"))
    path = write(
        tmp_path / "a.h5",
        odd=np.ones(3, "u1"),
        x=VALUES.astype("f8"),
        colour=colour,
        flag=[True, False],
    )
    with h5py.File(path) as file:
        assert file["x"].id.get_offset() % 2
    for name in ("x", "colour", "flag"):
        same_as_h5py(path, "Contiguous", name)


def test_types_with_no_tensor_form(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["long"], file["opaque"] = np.ones(2, np.longdouble), np.void([b"ab"])
        file.create_dataset("refs", (1,), h5py.ref_dtype)
    for name, message in (
        ("long", r"Column\(dtype"),
        ("opaque", "no tensor form"),
        ("refs", "references"),
    ):
        with pytest.raises(DataError, match=rf"'{name}' in .*a\.h5 holds .*{message}"):
            ConcatHDF5Dataset(tmp_path, name)
    assert ConcatHDF5Dataset(tmp_path, Column("long", dtype="f8"))[:].tolist() == [1, 1]


def test_a_locked_file_names_the_option_that_reads_it(tmp_path):
    script = f"""
        import h5py
        file = h5py.File("{tmp_path}/a.h5", "w")
        file["x"] = [5]
        file.flush()
        print(flush=True)
        input()
    """
    with subprocess.Popen(
        python_command(script), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        try:
            writer.stdout.readline()
            with pytest.raises(DataError, match=r"a\.h5 is locked.*locking=False"):
                ConcatHDF5Dataset(tmp_path)
            assert ConcatHDF5Dataset(tmp_path, "x", locking=False)[0] == 5
        finally:
            writer.kill()


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_10000_files_under_256_descriptors(tmp_path):
    script = """
        import resource, shutil, torch
        from tests.hdf5.files import shards
        from pathlib import Path
        from torchdata_ext import ConcatHDF5Dataset, DataLoader
        paths, x, _ = shards(Path(), mixed=True)
        kinds = [k % 3 if k % 10 == 0 else 0 for k in range(10_000)]
        copies = [shutil.copy(paths[kind], f"copy{k}.h5") for k, kind in enumerate(kinds)]
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        dataset = ConcatHDF5Dataset(copies, "x")
        order = torch.randperm(10_000) * 10 + 3
        for workers in (0, 2):
            got = torch.cat(
                list(DataLoader(dataset, 1000, sampler=order.tolist(), num_workers=workers))
            )
            assert torch.equal(got, x[torch.tensor(kinds)[order // 10] * 10 + 3])
        print(len(open("/proc/self/maps").readlines()))
    """
    assert int(run_python(script, tmp_path).stdout) < 20_000


@pytest.mark.parametrize("mappings", [0, 40, 10**6])
def test_more_files_than_may_be_open_or_mapped_are_read_and_checked(
    tmp_path, monkeypatch, mappings
):
    internals.replace(monkeypatch, descriptor_limit=lambda: 4, mapping_limit=lambda: mappings)
    paths = [write(tmp_path / f"{k}.h5", x=np.arange(3) + 3 * k) for k in range(40)]
    dataset, order = ConcatHDF5Dataset(paths, "x"), np.random.default_rng(0).permutation(120)
    for _ in range(8):
        assert dataset[order].tolist() == order.tolist()
    for path in paths[::13]:
        os.utime(path, (0, 0))
        first = 3 * paths.index(path)
        with pytest.raises(DataError, match=f"{path.name} was changed"):
            dataset[[first + 1, *range(3, 36)]]
