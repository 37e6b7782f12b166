"""Drawing the largest array or encoded image of each of a dataset's samples.

An array's shape, type, values and name decide what it is, and which flat views of it are drawn.
"""

import io
import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from torchdata_ext.compose.columns import LazyColumn, name_of
from torchdata_ext.compose.tree import named_leaves
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import printable, shorten
from torchdata_ext.plots.picture import BLUE, Picture, new_figure, set_title

_VECTOR_NAMES = re.compile(
    r"veloc|momentum|magnetic|flow|wind(?!ow)|displace|force|vector|t1_fields", re.IGNORECASE
)
_FEW = 8  # Channels, or steps of a window. A longer axis is one of space or time.
_NORMALISED = 5  # A standardised photograph has no larger value.

_COLUMNS = 4
_ARROWS = 12  # Along a field's longer side.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "JPEG2000")


class PanelValues(NamedTuple):
    """These are one panel's values: a line, a field, RGB(A) colours, or vectors on a last axis."""

    kind: Literal["line", "field", "colours", "vectors"]
    values: Array
    place: str = ""
    """The index that takes it from the array, such as "[16, :, :]"."""
    arrows: tuple[int, int] = (0, 1)
    """The components of the vectors that point down and to the right."""


def _views_of(name: str, array: Array) -> list[PanelValues]:
    """Return one view of an array, or of a volume the middle slice across each of three axes."""
    axes = [axis for axis, length in enumerate(array.shape) if length != 1]
    if len(axes) < 2 or not array.size:
        return [PanelValues("line", array.ravel())]
    kind, channel = _channels(name, array, axes)
    space = [axis for axis in axes if axis != channel]
    ends_short = len(space) > 2 and array.shape[space[-1]] <= _FEW < array.shape[space[-3]]
    if kind == "field" and ends_short:
        space.pop()  # Of several quantities on a last axis, the first is shown.
    is_deep = len(space) > 2 and min(array.shape[axis] for axis in space[-3:]) > _FEW
    planes = [space[-2:]]
    if is_deep and kind == "field":
        planes += [[space[-3], space[-1]], space[-3:-1]]
    views = []
    for plane in planes:
        index: list[int | slice] = [length // 2 if length > _FEW else 0 for length in array.shape]
        for axis in (*plane, channel):
            if axis is not None:
                index[axis] = slice(None)
        values = array[tuple(index)]
        if channel is not None and channel < plane[0]:
            values = np.moveaxis(values, 0, 2)
        words = [":" if isinstance(step, slice) else str(step) for step in index]
        place = f"[{', '.join(words)}]" if len(axes) > values.ndim else ""
        # Component k points along axis k, but optical flow has the horizontal one first.
        if is_deep and values.shape[-1] == 3:
            arrows = (1, 2)
        elif "flow" in name.lower():
            arrows = (1, 0)
        else:
            arrows = (0, 1)
        views.append(PanelValues(kind, values, place, arrows))
    return views


def _channels(
    name: str, array: Array, axes: list[int]
) -> tuple[Literal["field", "colours", "vectors"], int | None]:
    """Return whether an array has colours or vectors, and on which axis.

    That is the last, or else the one before the image.
    """
    if len(axes) < 3:
        return "field", None
    last = array.shape[axes[-1]] <= 4
    axis = axes[-1] if last else axes[-3]
    count = array.shape[axis]
    if count > 4:
        return "field", None
    low, high = _finite_range(array)
    is_float = array.dtype.kind == "f"
    if count < 4 and array.dtype != np.uint8 and _VECTOR_NAMES.search(name):
        return "vectors", axis
    if is_float and low < 0 and (count == 2 or (count == 3 and last)):
        return "vectors", axis
    if count == 4 and last and array.dtype == np.uint8:
        return "colours", axis
    is_photo = not is_float or max(-low, high) <= _NORMALISED or (low >= 0 and high <= 255)
    if count == 3 and is_photo and array.dtype != bool:
        return "colours", axis
    return "field", None


def _finite_range(array: Array) -> tuple[float, float]:
    """Return the least and the greatest finite value, or zeros if there is none."""
    finite = array[np.isfinite(array)] if array.dtype.kind == "f" else array
    if finite.size:
        return float(finite.min()), float(finite.max())
    return 0.0, 0.0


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
    columns = min(len(shown), _COLUMNS)
    depth = max(len(one.views) for one in shown)
    rows = -(-len(shown) // columns) * depth
    figure, grid = new_figure(2.3 * rows, rows, columns)
    figure.set_figwidth(max(1 + 2 * columns, 4))
    for axes in grid.flat:
        axes.set_axis_off()
    images = []
    for number, one in enumerate(shown):
        for row, view in enumerate(one.views):
            axes = grid[number // columns * depth + row, number % columns]
            # The end of a long path says more than its start.
            what = shorten(f"{one.name}{view.place}"[::-1], 28)[::-1]
            lines = [one.caption, what] if row == 0 else [what]
            set_title(axes, "\n".join(filter(None, lines)))
            image = _draw(axes, view)
            if image is not None:
                label = one.name
                if view.kind == "vectors":
                    label = f"length of {one.name or 'the vectors'}"
                images.append((image, label))
    if images:
        _colour_bar(figure, grid, images)
    return Picture(figure)


def _shown(subject: Any, index: int, sample: Any) -> _Shown:
    """Choose a sample's largest array, and make a caption of its single values."""
    leaves = _named(subject, sample)
    arrays = []
    for name, leaf in leaves:
        array = _as_array(leaf, f"{name or 'The image'} of sample {index}")
        if array is not None:
            arrays.append((name, array))
    if not arrays:
        raise ValueError(f"Sample {index} has no array or encoded image to show.")
    values = [array.item() for _, array in arrays if array.size == 1]
    values += [leaf for _, leaf in leaves if isinstance(leaf, str | int | float)]
    labels = ", ".join(
        f"{value:.3g}" if isinstance(value, float) else str(value) for value in values
    )
    name, array = max(arrays, key=lambda pair: pair[1].size)
    if array.dtype.kind == "c":
        name = f"abs({name})" if name else "abs"
        array = np.abs(array)
    caption = f"{index}: {labels}" if labels else str(index)
    return _Shown(shorten(caption, 28), name, _views_of(name, array))


def _named(subject: Any, sample: Any) -> list[tuple[str, Any]]:
    """Return a sample's leaves, each with its key's name, or else with its position."""
    if isinstance(subject, LazyColumn):
        tops = [(name_of(subject), sample)]
    elif isinstance(sample, Mapping):
        tops = [(str(key), value) for key, value in sample.items()]
    elif isinstance(sample, tuple | list):
        names = getattr(sample, "_fields", None)
        if not names:
            names = [_key(subject, k) or f"sample[{k}]" for k in range(len(sample))]
        tops = list(zip(names, sample, strict=True))
    else:
        tops = [(_key(subject, 0), sample)]
    return [leaf for name, value in tops for leaf in named_leaves(value, name)]


def _key(dataset: Any, position: int) -> str:
    """Return the name of our dataset's key at a position, unless a transform may have moved it."""
    for part in getattr(dataset, "datasets", [dataset]):
        if getattr(part, "transform", None) or getattr(part, "batch_transform", None):
            return ""
    try:
        column = dataset.column(position)
    except (AttributeError, LookupError, TypeError, ValueError):
        return ""
    return name_of(column) if isinstance(column, LazyColumn) else ""


def _as_array(leaf: Any, what: str) -> Array | None:
    """Return a leaf's numbers, or an encoded image's pixels, or None if it is neither."""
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
    field = values.astype(float)
    if view.kind == "vectors":
        field = np.linalg.norm(field, axis=2)
    # Smoothing would invent labels between those of a segmentation.
    interpolation = "antialiased" if values.dtype.kind == "f" else "nearest"
    image = axes.imshow(field, aspect=aspect, interpolation=interpolation)
    if view.kind == "vectors":
        _arrows(axes, view)
    return image


def _colours(values: Array) -> Array:
    """Return an image's colours in the range that matplotlib takes, guessing their own."""
    low, high = _finite_range(values)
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
    """Draw a sparse grid of the vectors, with the longest nearly reaching its neighbour."""
    height, width = view.values.shape[:2]
    step = math.ceil(max(height, width) / _ARROWS)
    steps = min(step, height), min(step, width)
    y = np.arange(steps[0] // 2, height, steps[0])
    x = np.arange(steps[1] // 2, width, steps[1])
    vectors = np.ma.masked_invalid(view.values[np.ix_(y, x)].astype(float))
    down, right = (vectors[..., component] for component in view.arrows)
    longest = np.ma.filled(np.hypot(down, right), 0).max()
    if longest:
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
    low, high = _finite_range(np.concatenate(fields))
    first, label = images[0]
    for image, _ in images:
        image.set_norm(first.norm)
    first.set_clim(low, high)
    bar = figure.colorbar(first, ax=grid, aspect=15 * len(grid), pad=0.02)
    bar.set_label(printable(shorten(label, 36)), fontsize=9, parse_math=False)
    bar.ax.tick_params(labelsize=8)
