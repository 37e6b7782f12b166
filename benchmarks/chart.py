"""Draws docs/ratios.svg from the table of ratios in the README."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent

if __name__ == "__main__":
    rows = re.findall(r"^\| (.+) \| (.+) \| ([\d.,]+)× \|$", (ROOT / "README.md").read_text(), re.MULTILINE)[::-1]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure((7, 0.28 * len(rows) + 0.6), layout="constrained")
    axes = figure.subplots()
    ratios = [float(ratio.replace(",", "")) for _, _, ratio in rows]
    bars = axes.barh([name for name, _, _ in rows], [ratio - 1 for ratio in ratios], left=1, color="#3b76af")
    axes.bar_label(bars, [f"{ratio}×" for _, _, ratio in rows], padding=3)
    axes.set(xscale="log", xlim=(1, 2 * max(ratios)), xlabel="times as fast as the baseline")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/ratios.svg", facecolor="white", metadata={"Date": None, "Creator": None})
