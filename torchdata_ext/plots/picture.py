"""The result of `plot`, and what all its drawings share."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from torchdata_ext.core.display import printable

BLUE, ORANGE = "#3b76af", "#e8833a"


class Picture:
    """A picture is the result of `plot`. It shows itself in a notebook, with any audio players.

    Attributes:
        figure: The matplotlib figure. Outside a notebook, use `picture.figure.savefig(...)`.
    """

    def __init__(self, figure: Any, players: Sequence[str] = ()) -> None:
        self.figure, self._players = figure, players

    def _repr_html_(self) -> str:
        file = io.BytesIO()
        # A white ground keeps it readable in a dark theme.
        self.figure.savefig(file, format="png", dpi=100, facecolor="white")
        source = f"data:image/png;base64,{as_base64(file)}"
        image = f'<img alt="plot" style="max-width:100%" src="{source}">'
        return f'<div class="tex2jax_ignore mathjax_ignore">{image}{"".join(self._players)}</div>'


def as_base64(file: io.BytesIO) -> str:
    return base64.b64encode(file.getvalue()).decode()


def new_figure(height: float, rows: int = 1, columns: int = 1) -> tuple[Any, Any]:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("plot needs matplotlib. Run `pip install matplotlib`.") from None
    figure = Figure((9, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def set_title(axes: Any, text: str) -> None:
    axes.set_title(printable(text), fontsize=9, loc="left", parse_math=False)
