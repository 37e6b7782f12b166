"""Which of its files a folder of Hugging Face's `datasets` stands for, and which of its splits."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests import splits
from torchdata_ext.storage import paths

DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
"""The JSON files that describe a dataset, and list no utterances."""

_CACHE = re.compile(r"cache-[0-9a-z_]+\.arrow")


def without_caches(files: Sequence[str]) -> list[str]:
    """Leave out the Arrow files that only lie beside a dataset's own, unless that is all.

    `map` and `filter` write such files, and saving again in fewer shards leaves the earlier ones.
    """
    own_files = functools.cache(_listed_files)

    def is_left_over(path: str) -> bool:
        if not path.endswith(".arrow"):
            return False
        folder, name = os.path.split(path)
        listed = own_files(folder)
        return bool(_CACHE.fullmatch(name)) if listed is None else name not in listed

    return list(itertools.filterfalse(is_left_over, files)) or list(files)


def _listed_files(folder: str) -> set[str] | None:
    """Return the names of a folder's Arrow files, or None unless `save_to_disk` wrote it."""
    with _as_saved(folder):
        state = _state(folder)
        return None if state is None else {file["filename"] for file in state["_data_files"]}


def refuse_description(path: str) -> None:
    """Raise if a file that was given as a manifest only describes a dataset."""
    folder, name = os.path.split(path)
    if name == "dataset_dict.json" or (name in DESCRIPTIONS and paths.matching(folder, "*.arrow")):
        raise DataError(f"{path} only describes a Hugging Face dataset. Give its folder.")


def chosen_splits(source: str, wanted: Sequence[str], names: Collection[str]) -> list[str]:
    """Return the wanted ones of a dataset's splits, in its order. Raise if that is unclear."""
    lowered = [name.lower() for name in names]
    if not wanted:
        if len(names) > 1:
            raise splits.undecided(source, lowered, has_loose_files=False)
        return list(names)
    chosen = splits.chosen(source, wanted, lowered)
    return [name for name in names if name.lower() in chosen]


def _description(path: str, key: str) -> dict[str, Any] | None:
    """Return what a JSON file holds, if it is there and has this key."""
    if not paths.is_file(path):
        return None
    with paths.open_binary(path) as file:
        data = file.read(16 << 20)
    if f'"{key}"'.encode() not in data:
        return None
    try:
        described = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not JSON ({error}). Copy it again.") from None
    return described if isinstance(described, dict) and key in described else None


def _state(folder: str) -> dict[str, Any] | None:
    return _description(paths.join(folder, "state.json"), "_data_files")


def _split_names(folder: str) -> list[str] | None:
    """Return the splits of a saved `DatasetDict`, or None if the folder holds none."""
    whole = _description(paths.join(folder, "dataset_dict.json"), "splits")
    return None if whole is None else whole["splits"]


@contextlib.contextmanager
def _as_saved(folder: str) -> Iterator[None]:
    """Name the folder if its JSON files turn out to have another form."""
    try:
        yield
    except (TypeError, KeyError, AttributeError) as error:
        problem = f"The JSON files in {folder} aren't as save_to_disk() writes them ({error!r})"
        raise DataError(f"{problem}. Save it again.") from None


def saved_files(folder: str, wanted: Sequence[str]) -> list[str] | None:
    """Return the Arrow files of the wanted splits, or None unless `save_to_disk` wrote a folder."""
    listed = {os.path.basename(path) for path in paths.matching(folder, "*.json")}
    with _as_saved(folder):
        names = _split_names(folder) if "dataset_dict.json" in listed else None
        if names is not None:
            names = chosen_splits(folder, wanted, names)
            return [path for name in names for path in _split_files(paths.join(folder, name))]
        state = _state(folder) if "state.json" in listed else None
        if state is None:
            return None
        if wanted:
            chosen_splits(folder, wanted, [_own_split(folder, state)])
        return _split_files(folder)


def _own_split(folder: str, state: dict[str, Any]) -> str:
    """Return a folder's split. After `train_test_split`, both parts' states say "train"."""
    above, name = os.path.split(folder)
    if name in (_split_names(above) or ()):
        return name
    return state.get("_split") or ""


def _split_files(folder: str) -> list[str]:
    state = _state(folder)
    if state is None:
        raise DataError(f"{folder} lacks its state.json. Copy it again.")
    if state.get("_indices_data_files"):
        raise DataError(
            f"{folder} keeps its selection of rows in a file of its own, as early releases of "
            "`datasets` did. Load it and save it again."
        )
    files = [paths.join(folder, file["filename"]) for file in state["_data_files"]]
    paths.look_up(files)
    for path in files:
        if not paths.is_file(path):
            raise DataError(f"{path} is missing, though state.json lists it. Copy it again.")
    return files
