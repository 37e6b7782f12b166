"""What one key's values stand for, over all the sources of a dataset or all the parts of a sum."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from torchdata_ext.core.errors import Mismatch
from torchdata_ext.hdf5.column import Column
from torchdata_ext.hdf5.index.codings import Categories
from torchdata_ext.hdf5.index.parts import Parts
from torchdata_ext.hdf5.samples.categories import united
from torchdata_ext.hdf5.samples.claims import Claim, claims_of

Claims = dict[Hashable, Claim]
"""The first claim on each subject, with which all others agree."""


class KeyMeaning(NamedTuple):
    """This is the `compose.agreement.Meaning` of a key of HDF5 files."""

    name: str
    claims: Claims
    listings: dict[Categories, str]
    """Each list of categories in the files, with a dataset that has it."""
    categories: list[Any] | None
    is_given: bool
    """Whether the user chose `categories`."""

    def joined(self, other: "KeyMeaning") -> "KeyMeaning":
        claims, listings = _agreed(self.claims, other.claims.items()), self.listings | other.listings
        if (self.categories is None) != (other.categories is None):
            raise Mismatch(
                f"{self.name!r} gives the codes of categories in one part of this sum, and other values in another. "
                "Give each part the same list in Column(categories=[...])."
            )
        if self.categories is None:
            categories = None
        elif self.is_given or other.is_given:
            categories = _given(self, other) if self.is_given else _given(other, self)
        else:
            categories = self.categories if len(listings) == len(self.listings) else united(listings)
        return KeyMeaning(self.name, claims, listings, categories, self.is_given or other.is_given)


def _given(chosen: KeyMeaning, other: KeyMeaning) -> list[Any] | None:
    if other.is_given and other.categories != chosen.categories:
        raise Mismatch(
            f"The parts of this sum were given different categories for {chosen.name!r}, so their codes disagree. "
            "Give each the same list in Column(categories=[...])."
        )
    return chosen.categories


def agreed_claims(parts: Parts, column: Column, patch: tuple[range, ...]) -> Claims:
    """Return what the sources of a column claim, or raise `DataError` if two contradict each other."""
    firsts: dict[Hashable, int] = {}
    for source, description in parts.descriptions.items():
        if parts.rows[source]:
            firsts.setdefault((description.units, description.flags, description.dimensions), source)
    claims: Claims = {}
    for source in firsts.values():
        claims = _agreed(claims, claims_of(parts, source, parts.descriptions[source], column, patch))
    return claims


def _agreed(known: Claims, more: Iterable[tuple[Hashable, Claim]]) -> Claims:
    claims = dict(known)
    for subject, claim in more:
        if subject in known:
            known[subject].check(claim)
        claims.setdefault(subject, claim)
    return claims
