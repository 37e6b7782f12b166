"""Draws docs/pictures/ratios.svg from the table of ratios in the README."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent

if __name__ == "__main__":
    rows = re.findall(
        r"^\| (.+) \| ([\d.,]+)× \| ([\d.,]+)× \|", (ROOT / "README.md").read_text(), re.MULTILINE
    )
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure((8, 0.4 * len(rows) + 0.6), layout="constrained")
    axes = figure.subplots()
    names, *columns = zip(*rows, strict=True)
    for label, texts, shift in zip(
        ("the usual code", "an expert"), columns, (-0.2, 0.2), strict=True
    ):
        widths = [float(text.replace(",", "")) - 1 for text in texts]
        bars = axes.barh(
            [row + shift for row in range(len(rows))], widths, 0.4, left=1, label=f"against {label}"
        )
        axes.bar_label(bars, [f"{text}×" for text in texts], padding=3)
    axes.set_yticks(range(len(rows)), names)
    axes.set(xscale="log", xlim=(0.3, 3000), ylim=(len(rows) - 0.5, -0.5), xlabel="times as fast")
    axes.legend(frameon=False)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(
        ROOT / "docs/pictures/ratios.svg",
        facecolor="white",
        metadata={"Date": None, "Creator": None},
    )
