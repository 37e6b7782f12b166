"""Showing what `inspect` found: as text, or in a notebook as HTML."""

import ast
import sys
import textwrap

from torchdata_ext.core.display import printable
from torchdata_ext.core.summary import Summary

_WIDTH = 96  # Of code, which is indented further.


def show(summary: Summary, paragraphs: list[str]) -> None:
    """Show a table and its paragraphs, of which each has a caption and perhaps indented lines."""
    text = "\n".join([summary.text(), *map(printable, paragraphs)])
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        print(text)
        return
    from IPython.display import display

    blocks = list(summary.blocks)
    for paragraph in paragraphs:
        caption, _, lines = paragraph.partition("\n")
        blocks.append((caption, textwrap.dedent(lines)))
    display({"text/plain": text, "text/html": summary._replace(blocks=blocks).html()}, raw=True)


def wrapped(call: str) -> str:
    """Return a call that is too long for one line with a line for each argument."""
    if len(call) <= _WIDTH:
        return call
    tree = ast.parse(call, mode="eval").body
    assert isinstance(tree, ast.Call)
    lines = []
    for argument in (*tree.args, *tree.keywords):
        text = ast.unparse(argument)
        if isinstance(argument, ast.Dict) and len(text) > _WIDTH - 5:
            entries = [
                f"    {ast.unparse(key)}: {ast.unparse(value)},"
                for key, value in zip(argument.keys, argument.values, strict=True)
                if key is not None
            ]
            lines += ["{", *entries, "},"]
        else:
            lines.append(f"{text},")
    return "\n    ".join([f"{ast.unparse(tree.func)}(", *lines]) + "\n)"
