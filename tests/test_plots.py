"""What `plot` draws of a dataset's samples."""

import importlib.util
import io

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from tests.hdf5.files import write
from tests.helpers import Library
from torchdata_ext import Column, ConcatHDF5Dataset, DataLoader, PadCollate, plot

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("matplotlib"), reason="no matplotlib")
Image = Library("PIL.Image")

RANDOM = np.random.default_rng(0)
PHOTO = RANDOM.integers(0, 256, (12, 16, 3), np.uint8)


def drawn(subject, **options):
    """Return the panels that have an image or a line, and the colour bar or None."""
    figure = plot(subject, **options).figure
    figure.savefig(io.BytesIO())
    bars = [axes for axes in figure.axes if axes.get_label() == "<colorbar>"]
    return [axes for axes in figure.axes if axes not in bars and (axes.images or axes.lines)], next(
        iter(bars), None
    )


def title(axes):
    return axes.get_title("left")


def pixels(axes):
    return axes.images[0].get_array()


def encoded(array, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(array).save(file, kind)
    return file.getvalue()


def test_the_key_is_named_and_samples_share_a_colour_bar(tmp_path):
    t2m = 280 + np.arange(2 * 6 * 9.0).reshape(2, 6, 9)
    t2m[0, 0, :2] = np.nan, np.inf
    dataset = ConcatHDF5Dataset(write(tmp_path / "a.h5", t2m=t2m, y=[7, 8]), ("y", "t2m"))
    for subject in (dataset, dataset.subset([0, 1]), dataset.subset([0]) + dataset.subset([1])):
        panels, bar = drawn(subject)
        assert list(map(title, panels)) == ["0: 7\nt2m", "1: 8\nt2m"] and bar.get_ylabel() == "t2m"
        assert bar.get_ylim() == (282, 387) and {axes.images[0].get_clim() for axes in panels} == {
            (282, 387)
        }
    assert title(drawn(dataset.column("t2m"))[0][0]) == "0\nt2m"
    assert (
        title(drawn(dataset.subset([0], transform=lambda pair: pair[::-1]))[0][0])
        == "0: 7\nsample[0]"
    )


def test_a_volume_is_cut_through_its_middle_on_each_axis():
    volume = RANDOM.random((1, 10, 12, 14))
    panels, _ = drawn([{"raw": volume}])
    assert list(map(title, panels)) == ["0\nraw[0, 5, :, :]", "raw[0, :, 6, :]", "raw[0, :, :, 7]"]
    for axes, expected in zip(
        panels, (volume[0, 5], volume[0, :, 6], volume[0, :, :, 7]), strict=True
    ):
        np.testing.assert_array_equal(pixels(axes), expected)


@pytest.mark.parametrize(
    ("name", "vector", "axis", "right_and_down"),
    [
        ("u", [3, -4], -1, (-4, 3)),
        ("u", [3, -4], 0, (-4, 3)),
        ("u", [3, -4, 0], -1, (-4, 3)),
        ("velocity", [3, 4, 0], 0, (4, 3)),
        ("flow", [3, 4], 0, (3, 4)),
    ],
)
def test_a_vector_field_has_lengths_and_arrows(name, vector, axis, right_and_down):
    field = np.moveaxis(np.ones((20, 30, 1)) * vector, -1, axis)
    (axes,), bar = drawn([{name: np.stack([field] * 5)}])
    (arrows,) = axes.collections
    assert (
        pixels(axes).shape == (20, 30)
        and (pixels(axes) == 5).all()
        and bar.get_ylabel() == f"length of {name}"
    )
    assert set(zip(arrows.U, arrows.V, strict=True)) == {right_and_down}


@pytest.mark.parametrize("scale", [None, 1, 1 / 255])
@pytest.mark.parametrize("axis", [0, -1])
def test_a_dim_photograph_keeps_its_colours(scale, axis):
    photo = PHOTO // 2
    (axes,), bar = drawn(
        [np.moveaxis(photo if scale is None else photo.astype(float) * scale, -1, axis)]
    )
    np.testing.assert_allclose(pixels(axes), photo if scale is None else photo / 255)
    assert bar is None


@pytest.mark.parametrize(("shape", "index"), [((3, 9, 11), np.s_[0]), ((9, 11, 6), np.s_[:, :, 0])])
def test_levels_and_quantities_are_no_colours(shape, index):
    values = 280 + RANDOM.random(shape)
    (axes,), _ = drawn([values])
    np.testing.assert_array_equal(pixels(axes), values[index])


def test_encoded_images_are_decoded(tmp_path):
    png = encoded(PHOTO)
    path = write(tmp_path / "a.h5", image=np.array([png]), y=np.ones((1, 99)))
    stored = ConcatHDF5Dataset(path, (Column("image", dtype=bytes), "y"))
    for subject in (
        stored,
        [torch.tensor(list(png), dtype=torch.uint8)],
        [(Image.fromarray(PHOTO), 3)],
    ):
        np.testing.assert_array_equal(pixels(drawn(subject)[0][0]), PHOTO)
    assert pixels(drawn([encoded(PHOTO, "JPEG")])[0][0]).shape == PHOTO.shape
    depth = PHOTO[..., 0].astype("u2") * 200
    np.testing.assert_array_equal(pixels(drawn([encoded(depth)])[0][0]), depth)
    with pytest.raises(ValueError, match="image of sample 0 can't be decoded"):
        plot([{"image": png[:100]}])
    with pytest.raises(ValueError, match="no array or encoded image"):
        plot([b"text"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "value",
    [
        np.zeros(0),
        np.full((4, 5), np.nan),
        np.zeros((9, 9, 2)),
        np.full((9, 9, 2), np.nan),
        np.ones((4, 5), bool),
        np.ones((3, 9, 9), "c8"),
        np.frombuffer(b"BM" + bytes(99), "u1"),
        torch.ones(4, 5, dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_odd_arrays_are_drawn(value):
    panels, _ = drawn([{"$\\x{$ velocity": value, "names": np.array(["a"])}] * 5, indices=range(5))
    assert len(panels) == 5 and "velocity" in title(panels[0])


def scene(k):
    return {"obs": {"camera": PHOTO + k, "joints": np.ones(7)}, "mask": PHOTO[..., 0] % 3, "y": k}


def test_a_sample_shows_its_image_beside_its_label():
    (image, label), bar = drawn(scene(5))
    assert (title(image), title(label)) == ("5\nobs['camera']", "mask")
    np.testing.assert_array_equal(pixels(image), PHOTO + 5)
    np.testing.assert_array_equal(pixels(label), PHOTO[..., 0] % 3)
    assert [tick.get_text() for tick in bar.get_yticklabels()] == ["0", "1", "2"]
    assert image.get_position().x1 < label.get_position().x0


@pytest.mark.parametrize("count", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 12))])
@pytest.mark.parametrize(
    "make",
    [
        scene,
        lambda k: (PHOTO + k, k, "name"),
        lambda k: (PHOTO[..., 0] / 2 + k, k),
        lambda k: (np.full((2, 9, 9, 9), k / 2), np.full((9, 9, 9), k)),
        lambda k: (np.full((1, 9, 9), k / 2), np.full((1, 9, 9), k / 3)),
        lambda k: {"image": encoded(PHOTO + k), "y": k},
        lambda k: PHOTO + k,
        lambda k: (*[np.ones(2)] * 9, PHOTO + k),
    ],
)
def test_a_batch_and_a_sample_are_drawn_as_in_their_dataset(make, count):
    def panels(subject):
        return [pixels(axes).tolist() for axes in plot(subject).figure.axes if axes.images]

    samples = [make(k) for k in range(count)]
    assert panels(default_collate(samples)) == panels(samples)
    assert panels(samples[-1]) == panels(samples[-1:])


@pytest.mark.parametrize("depth", [3, 12])
def test_a_patch_and_its_label_are_cut_alike(depth):
    label = RANDOM.integers(0, 4, (depth, 10, 14))
    panels, _ = drawn({"label": label, "raw": np.stack([label / 2, label])})
    assert "raw[0, " in title(panels[0]) and len(panels) == (2 if depth == 3 else 6)
    for raw, beside in zip(panels[::2], panels[1::2], strict=True):
        np.testing.assert_array_equal(pixels(raw) * 2, pixels(beside))


@pytest.mark.parametrize(
    "samples",
    [
        [PHOTO, PHOTO[..., 0]],
        [torch.ones(4, 5, dtype=torch.float64), *torch.ones(9, 4, 5)],
        np.array([PHOTO[:5], PHOTO], object),
        ({"x": PHOTO}, {"x": PHOTO}),
        ((PHOTO, 1), (PHOTO, 2)),
        {0: PHOTO, 1: PHOTO[:5]},
    ],
)
def test_other_containers_of_samples_are_datasets(samples):
    figure = plot(samples).figure
    captions = [title(axes) for axes in figure.axes if axes.images]
    assert captions[0].startswith("0") and captions[-1].startswith(str(len(samples) - 1))
    assert title(plot(samples, indices=[1]).figure.axes[0]).startswith("1")


def test_a_path_and_torchs_loader_are_refused_with_a_remedy():
    with pytest.raises(TypeError, match="Open it as a dataset"):
        plot("scan.h5")
    with pytest.raises(TypeError, match="one of its batches"):
        plot(torch.utils.data.DataLoader([PHOTO]))


def test_indices_make_it_a_batch():
    fields = RANDOM.random((3, 9, 11))
    (axes,), _ = drawn({"x": fields}, indices=[2])
    np.testing.assert_array_equal(pixels(axes), fields[2])
    with pytest.raises(ValueError, match="one length"):
        plot(scene(0), indices=[0])


def test_a_batch_of_speech_is_drawn_without_its_padding():
    samples = [{"audio": torch.ones(n), "sample_rate": 8000, "text": "a"} for n in (900, 1200)]
    for subject, lengths in ((PadCollate()(samples), [900, 1200]), (samples[0], [900])):
        lines = [axes.lines[0] for axes in plot(subject).figure.axes if axes.lines]
        assert [len(line.get_ydata()) for line in lines] == lengths


@pytest.mark.parametrize(("workers", "lanes"), [(0, ["loading"]), (2, ["worker 0", "worker 1"])])
def test_a_loaders_timeline_has_a_lane_for_each_worker(workers, lanes):
    loader = DataLoader(range(12), 2, num_workers=workers)
    with pytest.raises(ValueError, match="no batch yet"):
        plot(loader)
    list(loader)
    (axes,) = plot(loader).figure.axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [*lanes, "loop waits"]
    assert title(axes).startswith("The last 6 batches")
