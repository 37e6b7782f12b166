"""Which of its files a folder of Hugging Face's `datasets` stands for, and which of its splits."""

import json
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests import splits
from torchdata_ext.storage import paths

DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
"""The JSON files that describe a dataset, and list no utterances."""

_CACHE = re.compile(r"cache-[0-9a-z_]+\.arrow")


def without_caches(files: Sequence[str]) -> list[str]:
    """Leave out what `map` and `filter` wrote beside a dataset's files, unless that is all."""
    return [path for path in files if not _CACHE.fullmatch(os.path.basename(path))] or list(files)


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


def saved_files(folder: str, wanted: Sequence[str]) -> list[str] | None:
    """Return the Arrow files of the wanted splits, or None unless `save_to_disk` wrote a folder."""
    listed = {os.path.basename(path) for path in paths.matching(folder, "*.json")}
    try:
        if "dataset_dict.json" in listed:
            whole = _description(paths.join(folder, "dataset_dict.json"), "splits")
            if whole is not None:
                names = chosen_splits(folder, wanted, whole["splits"])
                return [path for name in names for path in _split_files(paths.join(folder, name))]
        if "state.json" in listed:
            state = _description(paths.join(folder, "state.json"), "_data_files")
            if state is not None:
                chosen_splits(folder, wanted, [state.get("_split") or ""])
                return _split_files(folder)
    except (TypeError, KeyError, AttributeError) as error:
        problem = f"The JSON files in {folder} aren't as save_to_disk() writes them ({error!r})"
        raise DataError(f"{problem}. Save it again.") from None
    return None


def _split_files(folder: str) -> list[str]:
    state = _description(paths.join(folder, "state.json"), "_data_files")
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
