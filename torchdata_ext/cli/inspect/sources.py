"""Finding the many like groups or datasets of a file that `groups=` should make its sources."""

import fnmatch
import glob
import itertools
import posixpath
import re
from collections import Counter
from typing import Any, NamedTuple

import h5py

from torchdata_ext.cli.inspect.arrays import MAX_OBJECTS, candidates_in, child_of, names_in, walk

_DEPTH = 3  # Levels of groups in which a family is looked for.
MANY = 5  # Like members, if their names don't show that they are numbered.
_TOO_MANY_COLUMNS = 500
_COMPARED = 5  # Members of a family.
_PARENTS = 50  # On each level.


class Family(NamedTuple):
    """A family is a set of groups, or of datasets, that lie side by side and are alike."""

    pattern: str
    paths: list[str]
    nodes: list[Any]
    """A few of the members, from the first to the last."""

    def inside(self) -> list[tuple[str, Any]]:
        """Return what the first member has, by the names that keys would use."""
        first = self.nodes[0]
        if isinstance(first, h5py.Dataset):
            return [(".", first)]
        return list(itertools.islice(walk(first), MAX_OBJECTS))

    def nbytes(self) -> int:
        return len(self.paths) * sum(one.nbytes for one in candidates_in(self.inside()))


def largest_family(file: h5py.File) -> Family | None:
    """Return the family with the most bytes among the shallowest, or None if there is none."""
    parents = [("", file)]
    for _ in range(_DEPTH):
        listed = [(prefix, group, names_in(group)) for prefix, group in parents]
        found = [family_in(prefix, group, names) for prefix, group, names in listed]
        families = [family for family in found if family is not None]
        if families:
            return max(families, key=Family.nbytes)
        below = (
            (posixpath.join(at, name), child_of(group, name))
            for at, group, names in listed
            for name in names
        )
        groups = (
            pair for pair in itertools.islice(below, MAX_OBJECTS) if isinstance(pair[1], h5py.Group)
        )
        parents = list(itertools.islice(groups, _PARENTS))
    return None


def family_in(prefix: str, group: h5py.Group, names: list[str]) -> Family | None:
    """Return a family of all the group's members, or else of those with its commonest stem."""
    stems = [re.sub(r"[0-9]+", "0", name) for name in names]
    stem, count = max(Counter(stems).items(), key=lambda pair: pair[1], default=("", 0))
    numbered = [name for name, own in zip(names, stems, strict=True) if own == stem]
    for members, least in ((names, MANY), (numbered, 2)):
        if len(members) < least:
            continue
        places = sorted({k * (len(members) - 1) // (_COMPARED - 1) for k in range(_COMPARED)})
        nodes = [child_of(group, members[place]) for place in places]
        # One odd name among numbered ones, such as "meta", is no member even if the few compared
        # don't include it.
        has_strays = members is names and len(names) > count > 0.8 * len(names)
        if has_strays or not _are_alike(nodes, len(members), is_numbered=count == len(members)):
            continue
        escaped = glob.escape(stem)
        for pattern in ("*", escaped.replace("0", "[0-9]*"), escaped.replace("0", "*[0-9]")):
            if [name for name in names if fnmatch.fnmatchcase(name, pattern)] == members:
                paths = [posixpath.join(prefix, name) for name in members]
                return Family(posixpath.join(glob.escape(prefix), pattern), paths, nodes)
    return None


def _are_alike(nodes: list[Any], count: int, *, is_numbered: bool) -> bool:
    if all(isinstance(node, h5py.Group) for node in nodes):
        first, *others = (names_in(node) for node in nodes)
        return bool(first) and all(other == first for other in others)
    if count < MANY or not all(isinstance(node, h5py.Dataset) and node.shape for node in nodes):
        return False
    if len({(node.dtype, node.ndim) for node in nodes}) > 1:
        return False
    if len({len(node) for node in nodes}) > 1:
        return is_numbered or count >= 4 * MANY
    # Datasets of one length are more often the columns of one table.
    return count > _TOO_MANY_COLUMNS or (is_numbered and nodes[0].ndim > 1)
