"""Drawing the largest array or encoded image of each of a dataset's samples."""

import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext.compose.columns import LazyColumn, name_of
from torchdata_ext.compose.tree import named_leaves
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import printable, shorten
from torchdata_ext.plots.picture import BLUE, Picture, new_figure, set_title
from torchdata_ext.plots.views import PanelValues, finite_range, views_of

_COLUMNS = 4
_ARROWS = 12  # Along a field's longer side.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "JPEG2000")


class _Shown(NamedTuple):
    """This is what is drawn of one sample."""

    caption: str
    name: str
    views: list[PanelValues]


def draw_samples(subject: Any, samples: list[tuple[int, Any]]) -> Picture:
    """Draw each sample in a column of panels.

    Fields share one scale, which the colour bar gives.
    """
    # If matplotlib is missing, that should be the error, since it also brings the image decoder.
    new_figure(1)
    shown = [_shown(subject, index, sample) for index, sample in samples]
    columns, depth = min(len(shown), _COLUMNS), max(len(one.views) for one in shown)
    rows = -(-len(shown) // columns) * depth
    figure, grid = new_figure(2.3 * rows, rows, columns)
    figure.set_figwidth(1 + 2 * columns + (columns == 1))
    for axes in grid.flat:
        axes.set_axis_off()
    images = []
    for number, one in enumerate(shown):
        for row, view in enumerate(one.views):
            axes = grid[number // columns * depth + row, number % columns]
            # The end of a long path says more than its start.
            what = shorten(f"{one.name}{view.place}"[::-1], 28)[::-1]
            set_title(axes, "\n".join(filter(None, [one.caption * (row == 0), what])))
            if (image := _draw(axes, view)) is not None:
                images.append(
                    (
                        image,
                        f"length of {one.name or 'the vectors'}"
                        if view.kind == "vectors"
                        else one.name,
                    )
                )
    if images:
        _colour_bar(figure, grid, images)
    return Picture(figure)


def _shown(subject: Any, index: int, sample: Any) -> _Shown:
    leaves = _named(subject, sample)
    found = [
        (name, _as_array(leaf, f"{name or 'The image'} of sample {index}")) for name, leaf in leaves
    ]
    arrays = [(name, array) for name, array in found if array is not None]
    if not arrays:
        raise ValueError(f"Sample {index} has no array or encoded image to show.")
    values = [array.item() for _, array in arrays if array.size == 1]
    values += [leaf for _, leaf in leaves if isinstance(leaf, str | int | float)]
    labels = ", ".join(
        f"{value:.3g}" if isinstance(value, float) else str(value) for value in values
    )
    name, array = max(arrays, key=lambda pair: pair[1].size)
    if array.dtype.kind == "c":
        name, array = f"abs({name})" if name else "abs", np.abs(array)
    return _Shown(
        shorten(f"{index}: {labels}" if labels else str(index), 28), name, views_of(name, array)
    )


def _named(subject: Any, sample: Any) -> list[tuple[str, Any]]:
    """Return a sample's leaves, each with its key's name, or else with its position."""
    if isinstance(subject, LazyColumn):
        tops = [(name_of(subject), sample)]
    elif isinstance(sample, Mapping):
        tops = [(str(key), value) for key, value in sample.items()]
    elif isinstance(sample, tuple | list):
        names = getattr(sample, "_fields", None) or [
            _key(subject, k) or f"sample[{k}]" for k in range(len(sample))
        ]
        tops = list(zip(names, sample, strict=True))
    else:
        tops = [(_key(subject, 0), sample)]
    return [leaf for name, value in tops for leaf in named_leaves(value, name)]


def _key(dataset: Any, position: int) -> str:
    """Return the name of one of our datasets' keys, unless a transform may have put something else
    in its place.
    """
    parts = getattr(dataset, "datasets", [dataset])
    if any(
        getattr(part, "transform", None) or getattr(part, "batch_transform", None) for part in parts
    ):
        return ""
    try:
        column = dataset.column(position)
    except (AttributeError, LookupError, TypeError, ValueError):
        return ""
    return name_of(column) if isinstance(column, LazyColumn) else ""


def _as_array(leaf: Any, what: str) -> Array | None:
    """Return a leaf as an array of numbers, which for an encoded image are its pixels, or None if
    it is neither.
    """
    from PIL import Image

    if isinstance(leaf, torch.Tensor):
        leaf = leaf.detach().cpu()
        # NumPy lacks most of those types.
        is_narrow = leaf.is_floating_point() and leaf.element_size() < 4
        leaf = (leaf.float() if is_narrow else leaf).numpy(force=True)
    is_array = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc"
    if isinstance(leaf, bytes) or (is_array and leaf.dtype == np.uint8 and leaf.ndim == 1):
        try:
            return _pixels(Image.open(io.BytesIO(bytes(leaf)), formats=_FORMATS))
        except Image.UnidentifiedImageError:
            pass
        except (OSError, Image.DecompressionBombError) as error:
            # Numbers may begin like an image by chance.
            if not is_array:
                raise ValueError(printable(f"{what} can't be decoded: {error}")) from error
    if isinstance(leaf, Image.Image):
        return _pixels(leaf)
    return np.asarray(leaf) if is_array else None


def _pixels(image: Any) -> Array:
    # Such as depth in 16 bits, which colours would clip.
    is_measured = image.mode.startswith(("I", "F"))
    if is_measured:
        return np.asarray(image)
    return np.asarray(image.convert("RGBA" if image.mode in ("RGBA", "LA") else "RGB"))


def _draw(axes: Any, view: PanelValues) -> Any:
    """Draw a view, and return its image if that needs the colour bar."""
    values = view.values
    if view.kind == "line":
        axes.set_axis_on()
        axes.plot(values, color=BLUE, linewidth=0.8, marker="." if len(values) < 30 else "")
        return None
    aspect = "equal" if max(values.shape[:2]) < 4 * min(values.shape[:2]) else "auto"
    if view.kind == "colours":
        axes.imshow(_colours(values), aspect=aspect)
        return None
    field = (
        values.astype(float)
        if view.kind == "field"
        else np.linalg.norm(values.astype(float), axis=2)
    )
    # Smoothing would invent labels between those of a segmentation.
    image = axes.imshow(
        field, aspect=aspect, interpolation="antialiased" if values.dtype.kind == "f" else "nearest"
    )
    if view.kind == "vectors":
        _arrows(axes, view)
    return image


def _colours(values: Array) -> Array:
    low, high = finite_range(values)
    if values.dtype == np.uint8:
        return values
    if low >= 0 and high <= 255:
        low = 0
        if high <= 1:
            high = 1
        elif high > 16:
            high = 255
    return np.nan_to_num((values.astype(float) - low) / (high - low or 1)).clip(0, 1)


def _arrows(axes: Any, view: PanelValues) -> None:
    steps = [
        min(math.ceil(max(view.values.shape[:2]) / _ARROWS), length)
        for length in view.values.shape[:2]
    ]
    y, x = (
        np.arange(step // 2, length, step)
        for step, length in zip(steps, view.values.shape, strict=False)
    )
    down, right = (
        np.ma.masked_invalid(view.values[np.ix_(y, x)][..., k].astype(float)) for k in view.arrows
    )
    if longest := np.ma.filled(np.hypot(down, right), 0).max():
        scale = longest / (0.9 * max(steps))
        axes.quiver(
            x,
            y,
            right,
            down,
            color="white",
            angles="xy",
            scale_units="xy",
            scale=scale,
            pivot="middle",
        )


def _colour_bar(figure: Any, grid: Any, images: list[tuple[Any, str]]) -> None:
    fields = [image.get_array().compressed() for image, _ in images]
    low, high = finite_range(np.concatenate(fields))
    for image, _ in images:
        image.set_norm(images[0][0].norm)
    images[0][0].set_clim(low, high)
    bar = figure.colorbar(images[0][0], ax=grid, aspect=15 * len(grid), pad=0.02)
    bar.set_label(printable(shorten(images[0][1], 36)), fontsize=9, parse_math=False)
    bar.ax.tick_params(labelsize=8)
