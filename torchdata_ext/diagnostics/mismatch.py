"""Which samples of a batch don't fit together."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torchdata_ext.compose.tree import named_leaves
from torchdata_ext.core.display import shorten


def _form(leaf: Any) -> str:
    if hasattr(leaf, "shape"):
        return f"shape {tuple(leaf.shape)}"
    return "a number" if isinstance(leaf, int | float) else "None" if leaf is None else type(leaf).__name__


def describe_mismatch(samples: Sequence[Any], indices: Sequence[Any] | None) -> str | None:
    """Name the first sample that differs in form from most, by index or else by its place in the batch."""

    def name(position: int) -> str:
        return f"item {position} of the batch" if indices is None else f"sample {shorten(str(indices[position]))}"

    forms = [{path: _form(leaf) for path, leaf in named_leaves(sample)} for sample in samples]
    for path in dict.fromkeys(path for form in forms for path in form):
        column = [form.get(path, "nothing") for form in forms]
        usual = Counter(column).most_common(1)[0][0]
        odd = [position for position, form in enumerate(column) if form != usual]
        if odd:
            where = f" at {path}" if path else ""
            others = f" {len(odd) - 1} more differ." if len(odd) > 1 else ""
            return (
                f"Samples differ{where}: {name(odd[0])} has {column[odd[0]]}, "
                f"but {name(column.index(usual))} has {usual}.{others}"
            )
    return None
