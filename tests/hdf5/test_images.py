"""`Column(decode="image")` against Pillow."""

import io
import pickle
import struct

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from tests.hdf5.files import write
from tests.hdf5.images import encoded, zero_padded
from torchdata_ext import BlockShuffleSampler, Column, ConcatHDF5Dataset, DataError, DataLoader


def pixels_of(data, mode=None):
    image = Image.open(io.BytesIO(data))
    return np.atleast_3d(np.array(image.convert(mode or image.mode)))


def store(path, files, form="padded"):
    """Write the files as "x", and return the options that this form needs."""
    with h5py.File(path, "w") as file:
        if form == "varying":
            rows = file.create_dataset("x", (len(files),), h5py.vlen_dtype(np.uint8))
            for row, data in enumerate(files):
                rows[row] = np.frombuffer(data, np.uint8)
        elif form == "offsets":
            file["x"] = np.frombuffer(b"".join(files), np.uint8)
            file["starts"] = np.cumsum([0, *map(len, files)])
            return {"offsets": "starts"}
        elif form == "strings":
            file["x"] = np.array(files)
        elif form == "opaque":
            rows = zero_padded(files)
            file["x"] = rows.view(f"V{rows.shape[1]}")[:, 0]
        elif form == "cameras":
            file["x"] = np.stack([zero_padded(files[::-1]), zero_padded(files)])
            return {"axis": 1, "select": 1}
        else:
            file.create_dataset("x", data=zero_padded(files), compression=form == "gzip" or None)
    return {}


def images(path, files, **options):
    store(path, files)
    return ConcatHDF5Dataset(path, Column("x", decode="image", **options))


@pytest.mark.parametrize(
    "form", ["padded", "gzip", "varying", "offsets", "strings", "opaque", "cameras"]
)
def test_every_stored_form_gives_pillows_pixels(tmp_path, form):
    files = [encoded(k, "PNG" if k % 3 else "JPEG") for k in range(9)]
    expected = np.stack(list(map(pixels_of, files)))
    store(tmp_path / "0.h5", files[:4], form)
    options = store(tmp_path / "1.h5", files[4:], form)
    column = pickle.loads(pickle.dumps(Column("x", decode="image", **options)))
    dataset = ConcatHDF5Dataset(tmp_path, column)
    assert "uint8[72, 80, 3]" in str(dataset)
    assert np.array_equal(dataset[[8, 0, 8, 5]], expected[[8, 0, 8, 5]])
    assert np.array_equal(dataset[3], expected[3]) and np.array_equal(dataset[2:6], expected[2:6])
    assert np.array_equal(dataset.column(0)[1:, 5, ::2], expected[1:, 5, ::2])
    assert np.allclose(dataset.column(0).statistics(-1).std, expected.std((0, 1, 2)))
    parts = [ConcatHDF5Dataset(tmp_path / f"{k}.h5", column) for k in range(2)]
    whole = pickle.loads(pickle.dumps(parts[0] + parts[1]))
    batches = list(BlockShuffleSampler(whole, batch_size=4))
    for rows, batch in zip(batches, DataLoader(whole, batch_sampler=batches), strict=True):
        assert np.array_equal(batch, expected[rows])


@pytest.mark.parametrize(
    ("kind", "mode", "options", "gives"),
    [
        ("JPEG", "L", {}, "L"),
        ("JPEG", "CMYK", {}, "RGB"),
        ("JPEG", "RGB", {"progressive": True}, "RGB"),
        ("JPEG", "RGB", {"keep_rgb": True}, "RGB"),
        ("JPEG", "RGB", {"comment": encoded(1, size=(8, 8))}, "RGB"),
        ("PNG", "1", {}, "L"),
        ("PNG", "L", {"transparency": 9}, "LA"),
        ("PNG", "LA", {}, "LA"),
        ("PNG", "P", {}, "RGB"),
        ("PNG", "P", {"transparency": 0}, "RGBA"),
        ("PNG", "RGB", {"transparency": (0, 0, 0)}, "RGBA"),
        ("PNG", "RGBA", {}, "RGBA"),
    ],
    ids=lambda value: "".join(value) if isinstance(value, dict) else value,
)
def test_the_channels_are_the_files(tmp_path, kind, mode, options, gives):
    data = encoded(0, kind, mode, **options)
    assert np.array_equal(images(tmp_path / "a.h5", [data])[0], pixels_of(data, gives))


@pytest.mark.parametrize("stack", [0, -1, -5])
@pytest.mark.parametrize("pad", [None, 7, "edge"])
def test_cameras_stack_in_padded_windows(tmp_path, stack, pad):
    files = [[encoded(10 * camera + row) for row in range(4)] for camera in range(2)]
    path = write(tmp_path / "a.h5", top=zero_padded(files[0]), wrist=zero_padded(files[1]))
    raw = write(
        tmp_path / "raw.h5", top=[*map(pixels_of, files[0])], wrist=[*map(pixels_of, files[1])]
    )
    for window in [range(-1, 2)] if pad or stack == -5 else [None, 2]:
        options = {"path": ["top", "wrist"], "stack": stack, "window": window, "pad": pad}
        ours = ConcatHDF5Dataset(path, {"x": Column(**options, decode="image")})
        plain = ConcatHDF5Dataset(raw, {"x": Column(**options)})
        torch.testing.assert_close(ours[:], plain[:])


def test_images_of_other_shapes_need_ragged(tmp_path):
    files = [encoded(0), encoded(1, size=(80, 72)), encoded(2, mode="L")]
    with pytest.raises(DataError, match=r"Row 1 of 'x' in .*a.h5 .*\(80, 72, 3\).*ragged=True"):
        images(tmp_path / "a.h5", files)[:2]
    with h5py.File(tmp_path / "each.h5", "w") as file:
        file.update({"0": np.void(files[0]), "1": np.void(files[1]), "2": np.void(files[2])})
    whole = Column(".", whole=True, decode="image", ragged=True)
    for dataset in (
        images(tmp_path / "b.h5", files, ragged=True),
        ConcatHDF5Dataset(tmp_path / "each.h5", whole, groups="*"),
    ):
        assert dataset.lengths().tolist() == [72, 80, 72]
        for found, data in zip(dataset[:], files, strict=True):
            assert np.array_equal(found, pixels_of(data))


def claiming(data, before, layout, height, width):
    start = data.index(before) + len(before)
    size = struct.pack(layout, height, width)
    return data[:start] + size + data[start + len(size) :]


BAD = {
    "half a JPEG": (encoded(1)[:2000], "cut short"),
    "with a thumbnail": (encoded(1, comment=encoded(1, size=(8, 8)))[:3000], "cut short"),
    "half a header": (encoded(1)[:100], "cut short"),
    "half a PNG": (encoded(1, "PNG")[:2000], "damaged image"),
    "huge JPEG": (
        claiming(encoded(1), b"\xff\xc0\0\x11\x08", ">HH", 60_000, 60_000),
        "claims 60,0",
    ),
    "huge PNG": (claiming(encoded(1, "PNG"), b"IHDR", ">II", 1 << 30, 1 << 30), "claims 1,073"),
    "depth": (encoded(1, "PNG", "I;16"), "16 bits.*dtype=bytes"),
    "GIF": (encoded(1, "GIF"), "neither JPEG nor PNG"),
    "dropped frame": (b"", "is empty"),
}


@pytest.mark.parametrize("name", BAD)
@pytest.mark.parametrize("form", ["padded", "varying"])
def test_a_bad_image_is_named_and_can_be_left_out(tmp_path, name, form):
    (data, message), path = BAD[name], tmp_path / "a.h5"
    store(path, [data, encoded(0)], form)
    column = Column("x", decode="image")
    with pytest.raises(DataError, match=f"Row 0 of 'x' in .*a.h5 .*{message}"):
        ConcatHDF5Dataset(path, column)[[1, 0]]
    good = ConcatHDF5Dataset(path, column, where=lambda rows: np.array([False, True]))
    assert np.array_equal(good[0], pixels_of(encoded(0)))


def test_many_episodes_may_begin_with_blank_frames(tmp_path):
    rows = zero_padded([b"", b"", encoded(0, size=(8, 8))])
    path = write(tmp_path / "a.h5", **{f"{side}{k}/x": rows for side in "ab" for k in range(65)})

    def opened(groups):
        column, is_shot = Column("x", decode="image"), np.array([False, False, True])
        return ConcatHDF5Dataset(path, column, groups=groups, where=lambda rows: is_shot)

    for dataset in (opened("*"), opened("a*") + opened("b*")):
        (batch,) = DataLoader(dataset, batch_size=130)
        assert batch.shape == (130, 8, 8, 3)


def test_padded_files_of_other_widths_suggest_decoding(tmp_path):
    for k in range(2):
        write(tmp_path / f"{k}.h5", x=zero_padded([encoded(0, size=(8, 8 + 40 * k))]))
    with pytest.raises(DataError, match='decode="image"'):
        ConcatHDF5Dataset(tmp_path, "x")


def test_what_is_no_column_of_images_is_refused_at_opening(tmp_path):
    one = zero_padded([encoded(0)] * 2)
    path = write(tmp_path / "a.h5", x=one, several=np.stack([one, one]), noise=one[:, 9:], f=[1.0])
    for name, message in {"several": "select=", "noise": "neither JPEG", "f": "float64"}.items():
        with pytest.raises(DataError, match=f"'{name}' in .*a.h5.*{message}"):
            ConcatHDF5Dataset(path, Column(name, decode="image"))
    with pytest.raises(DataError, match="leave out whole=True"):
        ConcatHDF5Dataset(path, Column("x", decode="image", whole=True))
    with pytest.raises(ValueError, match="crop in a transform"):
        ConcatHDF5Dataset(path, Column("x", decode="image"), window=(1, 8, 8))
    with pytest.raises(ValueError, match="batch_transform"):
        Column("x", decode="image", dtype="float32")
