"""Drawing the arrays and encoded images of samples, with their colour bars."""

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
from torchdata_ext.plots.samples import Numbered
from torchdata_ext.plots.views import PanelValues, finite_range, views_of

_COLUMNS = 4
_MAX_CLASSES = 20  # Integers with more values are drawn on a scale.
_ARROWS = 12  # Along a field's longer side.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "JPEG2000")


class _Drawn(NamedTuple):
    """This is one array of a sample, which gets a column of panels."""

    name: str
    views: list[PanelValues]


class _Shown(NamedTuple):
    """This is what is drawn of one sample."""

    caption: str
    arrays: list[_Drawn]


def draw_samples(subject: Any, samples: list[Numbered]) -> Picture:
    """Draw each sample's arrays side by side.

    The fields of one key share a scale, which its colour bar gives.
    """
    # If matplotlib is missing, that should be the error, since it also brings the image decoder.
    new_figure(1)
    shown = [_shown(subject, index, sample) for index, sample in samples]
    width = max(len(one.arrays) for one in shown)
    depth = max(len(array.views) for one in shown for array in one.arrays)
    across = min(len(shown), _COLUMNS // width)
    rows = -(-len(shown) // across) * depth
    figure, grid = new_figure(2.3 * rows, rows, across * width)
    for axes in grid.flat:
        axes.set_axis_off()
    images: dict[str, list[Any]] = {}
    for number, one in enumerate(shown):
        panels = grid[number // across * depth :, number % across * width :]
        for column, (name, views) in enumerate(one.arrays):
            for row, view in enumerate(views):
                # The end of a long path says more than its start.
                what = shorten(f"{name}{view.place}"[::-1], 28)[::-1]
                lines = [one.caption, what] if row == column == 0 else [what]
                set_title(panels[row, column], "\n".join(filter(None, lines)))
                image = _draw(panels[row, column], view)
                if image is None:
                    continue
                label = name
                if view.kind == "vectors":
                    label = f"length of {name or 'the vectors'}"
                images.setdefault(label, []).append(image)
    figure.set_figwidth(max(2 * across * width + max(len(images), 1), 4))
    # Each new bar goes between the panels and the bars before it.
    for label, own in reversed(images.items()):
        _colour_bar(figure, grid, own, label)
    return Picture(figure)


def _shown(subject: Any, index: int | None, sample: Any) -> _Shown:
    """Choose a sample's arrays, and make a caption of its single values."""
    which = "the sample" if index is None else f"sample {index}"
    leaves = _named(subject, sample)
    arrays = []
    for name, leaf in leaves:
        array = _as_array(leaf, f"{name or 'The image'} of {which}")
        if array is not None:
            arrays.append((name, array))
    if not arrays:
        raise ValueError(f"{which.capitalize()} has no array or encoded image to show.")
    values = [array.item() for _, array in arrays if array.size == 1]
    values += [leaf for _, leaf in leaves if isinstance(leaf, str | int | float)]
    labels = ", ".join(
        f"{value:.3g}" if isinstance(value, float) else str(value) for value in values
    )
    caption = labels
    if index is not None:
        caption = f"{index}: {labels}" if labels else str(index)
    return _Shown(shorten(caption, 28), _side_by_side(arrays))


def _side_by_side(arrays: list[tuple[str, Array]]) -> list[_Drawn]:
    """Return the largest array, and those that are colour images or cover the same plane."""
    largest_name, largest = max(arrays, key=lambda pair: pair[1].size)
    # Beside labels [z, y, x], even a z of 3 is no axis of colours.
    is_volume = largest.ndim == 4 and any(
        array.shape == largest.shape[1:] and array.dtype.kind in "biu" for _, array in arrays
    )

    def drawn(name: str, array: Array) -> _Drawn:
        if array.dtype.kind == "c":
            name = f"abs({name})" if name else "abs"
            array = np.abs(array)
        has_channels = not is_volume or array.shape[-3:] != largest.shape[1:]
        return _Drawn(name, views_of(name, array, has_channels=has_channels))

    main = drawn(largest_name, largest)
    plane = main.views[0].values.shape[:2]
    chosen = [main]
    for name, array in arrays:
        if len(chosen) == _COLUMNS:
            break
        if name == largest_name or array.size < 2:
            continue
        other = drawn(name, array)
        if other.views[0].kind == "colours" or other.views[0].values.shape[:2] == plane:
            chosen.append(other)
    return chosen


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
    field = values if values.dtype.kind in "biu" else values.astype(float)
    if view.kind == "vectors":
        field = np.linalg.norm(values.astype(float), axis=2)
    # Smoothing would invent labels between those of a segmentation.
    interpolation = "antialiased" if values.dtype.kind == "f" else "nearest"
    image = axes.imshow(field, aspect=aspect, interpolation=interpolation)
    if view.kind == "vectors":
        _arrows(axes, view)
    return image


def _colours(values: Array) -> Array:
    """Return an image's colours in the range that matplotlib takes, guessing their own."""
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


def _colour_bar(figure: Any, grid: Any, images: list[Any], label: str) -> None:
    """Give one key's panels one scale, on which a few integers each get a colour of their own."""
    from matplotlib import colormaps, colors

    values = np.concatenate([image.get_array().compressed() for image in images])
    classes = np.unique(values).astype(float) if values.dtype.kind in "biu" else np.empty(0)
    has_classes = 0 < len(classes) <= _MAX_CLASSES and abs(classes).max() < 2**31
    first = images[0]
    if has_classes:
        palette = colormaps["tab20"](np.arange(_MAX_CLASSES))
        # Its strong colours come first, and the background is black.
        distinct = [*palette[::2], *palette[1::2]]
        if classes[0] == 0:
            distinct.insert(0, (0, 0, 0, 1))
        edges = np.append(classes - 0.5, classes[-1] + 0.5)
        first.set_cmap(colors.ListedColormap(distinct[: len(classes)]))
        first.set_norm(colors.BoundaryNorm(edges, len(classes)))
    else:
        first.set_clim(*finite_range(values))
    for image in images[1:]:
        image.set_cmap(first.cmap)
        image.set_norm(first.norm)
    bar = figure.colorbar(first, ax=grid, aspect=15 * len(grid), pad=0.02)
    if has_classes:
        bar.set_ticks((edges[:-1] + edges[1:]) / 2, labels=[f"{one:.0f}" for one in classes])
        bar.minorticks_off()
    bar.set_label(printable(shorten(label, 36)), fontsize=9, parse_math=False)
    bar.ax.tick_params(labelsize=8)
