"""The type of a path, and the order in which people count files."""

import os
import re

PathLike = str | os.PathLike[str]


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key under which `part2` comes before `part10`."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)], name
