"""Telling a corpus's splits from the names of its files and folders, and choosing among them."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from torchdata_ext.core.display import listing
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests.records import Records
from torchdata_ext.speech.manifests.roles import Roles, matching
from torchdata_ext.speech.manifests.values import cells

_PURPOSES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "devel", "development", "val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_WORDS = "|".join(_PURPOSES)
_SPLIT_WORD = re.compile(rf"(?<![a-z])({_WORDS})(?:set)?(?![a-z])")
_EXTENSION = re.compile(
    r"\.(jsonl?|csv|tsv|txt|lst|list|scp|parquet|arrow|seqbin|tar|tgz)(\.(gz|bz2|xz))?$"
)
# A number such as that of train-clean-100 is part of the name.
_SHARD_NUMBER = re.compile(
    rf"[-_.][0-9]+-of-[0-9]+.*|[-_.]?[0-9]{{4,}}$|(?:^|(?<=[-_.]))({_WORDS})[-_.]?[0-9]+$"
)


def checked_splits(split: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return the splits that the user asks for, which are none for the whole corpus."""
    if split is None:
        return ()
    names = (split,) if isinstance(split, str) or not isinstance(split, Iterable) else tuple(split)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError(
            f"split must be a name such as 'train', or a list of names, not {split!r}."
        )
    return tuple(name.lower() for name in names)


def purpose(name: str) -> str | None:
    """Return "train", "validation" or "test" if a name has a word for one of them."""
    match = _SPLIT_WORD.search(name.lower())
    return _PURPOSES[match[1]] if match else None


def of_folder(folder: str) -> str:
    """Return the first part of a relative path that names a split, or "" if none does."""
    return next(filter(purpose, re.split(r"[/\\]", folder.lower())), "")


def of_file(name: str) -> str:
    """Return the split that a file's name gives, such as "train" for cuts_train.0003.jsonl.gz."""
    name = _SHARD_NUMBER.sub(r"\1", _EXTENSION.sub("", name.lower()))
    match = _SPLIT_WORD.search(name)
    return name[match.start() :] if match else name


def mixes_purposes(names: Collection[str]) -> bool:
    """Return whether held-out data is among other data.

    A folder `train` beside `car` and `bus` is a class.
    """
    purposes = set(map(purpose, names))
    return len(purposes) > 1 and not purposes <= {"train", None}


def matches(wanted: str, names: Collection[str]) -> list[str]:
    """Return the split of that name, or else those with its purpose, such as "dev" for "val"."""
    if wanted in names:
        return [wanted]
    return [name for name in names if wanted in _PURPOSES and purpose(name) == _PURPOSES[wanted]]


def chosen(source: str, wanted: Sequence[str], names: Collection[str]) -> set[str]:
    """Return the names that the wanted splits stand for, or raise unless each stands for one."""
    found = set()
    for one in wanted:
        fitting = matches(one, names)
        if len(fitting) > 1:
            raise DataError(
                f"In {source}, split={one!r} may be {_listed(fitting)}. Name one, or give a list "
                "of them."
            )
        if not fitting:
            if any(names):
                there = f"Its splits are {_listed(names)}."
            else:
                there = "It has none, so leave out split=."
            raise DataError(f"{source} has no split {one!r}. {there}")
        found.add(fitting[0])
    return found


def undecided(source: str, names: Collection[str], *, has_loose_files: bool = True) -> DataError:
    """Make the error for a corpus with several splits, of which the user has named none."""
    example = min(filter(None, names), key=lambda name: (purpose(name) != "train", len(name), name))
    remedy = f"Pass split={example!r}, or a list of them."
    if has_loose_files:
        remedy += " For all its recordings whatever their split, give a glob such as '**/*.wav'."
    return DataError(f"{source} has the splits {_listed(names)}. {remedy}")


def _listed(names: Collection[str]) -> str:
    shown = sorted(filter(None, names))
    return listing(shown, len(shown), limit=20)


class SplitByLine:
    """This picks splits within one manifest, by its column `split` or else its paths' folders.

    Without any `wanted`, it gives all the lines, and raises if they are of several purposes.
    """

    def __init__(self, path: str, wanted: Sequence[str], roles: Roles) -> None:
        self._path, self._wanted, self._roles = path, wanted, roles
        self._is_kept: dict[str, bool] = {}
        """Whether the lines of each recording so far are kept, if it is cut into windows."""

    def filtered(self, runs: Iterable[Records]) -> Iterator[Records]:
        seen, taken = set[str](), set[str]()
        for some in runs:
            names = self._names(some)
            seen.update(names)
            if self._wanted:
                kept = {name for one in self._wanted for name in matches(one, seen)}
                if self._roles.is_windowed:
                    self._check_apart(some, [name in kept for name in names])
                some = some.part(position for position, name in enumerate(names) if name in kept)
                taken |= kept
            yield some
        if self._wanted:
            # An exact name came after a synonym.
            if chosen(self._path, self._wanted, seen) != taken:
                raise undecided(self._path, seen)
        elif mixes_purposes(seen - {""}):
            raise undecided(self._path, seen)

    def _check_apart(self, some: Records, are_kept: list[bool]) -> None:
        """Raise if a recording has lines that are kept, and lines of another split."""
        paths = cells(some.records, self._roles.keys_for("audio", some.columns()))
        for path, is_kept in zip(paths, are_kept, strict=True):
            if isinstance(path, str) and self._is_kept.setdefault(path, is_kept) != is_kept:
                raise DataError(
                    f"In {self._path}, {path!r} has lines of several splits, and window= covers "
                    "all of a recording, so it would give another split's audio. Put each "
                    "recording in one split, or leave out window=."
                )

    def _names(self, some: Records) -> list[str]:
        keys = some.columns()
        column = matching("split", keys)
        if column:
            keeps_column = self._roles.keeps_all or "split" in self._roles.fields.names
            if keeps_column and not self._wanted:  # The user can tell the splits apart.
                return []
            return [str(cell or "").lower() for cell in cells(some.records, column)]
        paths = cells(some.records, self._roles.keys_for("audio", keys))
        folders = [path.rpartition("/")[0] if isinstance(path, str) else "" for path in paths]
        # The folders above the corpus's own say nothing about it.
        names = {
            folder: of_folder(folder.removeprefix(self._path.rpartition("/")[0]))
            for folder in set(folders)
        }
        return list(map(names.__getitem__, folders))
