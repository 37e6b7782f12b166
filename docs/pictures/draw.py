"""Draws the manual's pictures of batches and windows, from what the library really gives."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from torchdata_ext import BucketBatchSampler, Column, ConcatHDF5Dataset

BLUE, ORANGE, GREY = "#3b78b5", "#e08a3c", "#dddddd"
rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})


def save(figure, name):
    path = Path(__file__).with_name(name)
    figure.savefig(path, facecolor="white", metadata={"Date": None, "Creator": None})


def box(axes, x, y, width, height, colour, **style):
    axes.add_patch(Rectangle((x, y), width, height, facecolor=colour, **style))


def padded(axes, title, lengths, batches):
    top = area = 0
    for batch in batches:
        longest = lengths[batch].max()
        box(axes, 0, top, longest, len(batch), GREY)
        for row, index in enumerate(batch):
            box(axes, 0, top + row, lengths[index], 1, BLUE, edgecolor="white")
        top, area = top + len(batch) + 1, area + longest * len(batch)
    axes.set(xlim=(0, 21), ylim=(top, -1), title=f"{title}: {1 - lengths.sum() / area:.0%} padding")


def batching():
    lengths = np.random.default_rng(1).integers(2, 21, 24)
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    plain, buckets, packed = figure.subplots(1, 3, width_ratios=(2, 2, 3))
    padded(plain, "Shuffled", lengths, np.arange(24).reshape(-1, 4))
    padded(buckets, "Buckets", lengths, BucketBatchSampler(lengths, batch_size=4, num_buckets=6))
    rows = BucketBatchSampler(lengths, max_batch_length=48, pack=True)
    for top, row in enumerate(rows):
        box(packed, 0, 2 * top, 48, 1, GREY)
        for end, length in zip(lengths[row].cumsum(), lengths[row], strict=True):
            box(packed, end - length, 2 * top, length, 1, BLUE, edgecolor="white")
    packed.set(xlim=(0, 49), ylim=(15, -0.5), title=f"Packed: {rows.padding:.0%} padding")
    for axes in figure.axes:
        axes.axis("off")
    save(figure, "batching.svg")


def windows(path):
    with h5py.File(path, "w") as file:
        file["t"], file["field"] = np.arange(12), np.zeros((10, 15))
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    rows, field = figure.subplots(1, 2)

    keys = Column("t", window=range(-2, 1)), Column("t", window=range(1, 2))
    for top, (past, following) in enumerate(ConcatHDF5Dataset(path, keys, stride=2)):
        colours = dict.fromkeys(past.tolist(), BLUE) | {following.item(): ORANGE}
        for row in range(12):
            box(rows, row - 0.5, top - 0.4, 1, 0.8, colours.get(row, GREY), edgecolor="white")
    rows.set(xlim=(-0.5, 11.5), ylim=(4.5, -0.5), xlabel="row", ylabel="sample")
    rows.set_title("Blue: window=range(-2, 1). Orange: window=range(1, 2).\nBoth with stride=2")

    box(field, 0, 0, 15, 10, GREY)
    patches = ConcatHDF5Dataset(
        path, ("field", Column.ROW), window=(4, 6), stride=(4, 6), cover=True
    )
    for _, (y, x) in patches:
        if y % 4 or x % 6:
            inset = 0.1  # So that neighbours' outlines stay apart.
            size = 6 - 2 * inset, 4 - 2 * inset
            box(field, x + inset, y + inset, *size, "none", edgecolor=ORANGE, linewidth=2, zorder=2)
        else:
            box(field, x, y, 6, 4, BLUE, edgecolor="white", linewidth=2)
    field.set(xlim=(0, 15), ylim=(10, 0), xticks=range(0, 16, 3), aspect=1)
    field.set_title("Blue: window=(4, 6), stride=(4, 6).\nOrange: what cover=True adds")
    for axes in figure.axes:
        axes.spines[:].set_visible(False)
    save(figure, "windows.svg")


if __name__ == "__main__":
    batching()
    with tempfile.TemporaryDirectory() as scratch:
        windows(f"{scratch}/field.h5")
