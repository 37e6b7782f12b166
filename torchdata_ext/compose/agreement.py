"""Whether the parts of a sum mean the same by the same number, and by the same place in
a sample.
"""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol

from torchdata_ext.core.errors import Mismatch


class Meaning(Protocol):
    """A meaning is what a dataset knows of one key, such as its units, axes and categories."""

    @property
    def name(self) -> str:
        """The key's name, for messages."""

    @property
    def categories(self) -> list[Any] | None:
        """What each code stands for, if the values are codes."""

    def joined(self, other: Any) -> "Meaning":
        """Return the meaning of both end to end, or raise `DataError` if they disagree."""


Meanings = Mapping[Hashable, Meaning]
"""By each key's place in a sample. Keys of which nothing is known are left out."""


def joined_meanings(first: Meanings, second: Meanings) -> Meanings:
    """Return the meanings of two datasets end to end, whose categories may get other codes."""
    both = dict(first)
    for key, meaning in second.items():
        known = both.get(key, meaning)
        both[key] = meaning if known is meaning else known.joined(meaning)
    return both


def renumbered_keys(own: Meanings, whole: Meanings) -> list[Hashable]:
    """Return the keys whose categories have other codes in the whole than in this part of it."""
    return [
        key
        for key, meaning in own.items()
        if meaning.categories not in (None, whole[key].categories)
    ]


def other_codes(name: str, reason: str) -> Mismatch:
    """Return the error for parts whose categories differ, with why they can't be renumbered."""
    return Mismatch(
        f"The parts of this sum have different categories for {name!r}, so their codes disagree, "
        f"and {reason}. Give each part the same list in Column(categories=[...]), or open all the "
        "files as one dataset."
    )
