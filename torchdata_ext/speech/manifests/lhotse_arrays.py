"""lhotse's stored features and arrays, and the part of each that belongs to a cut."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from torchdata_ext.speech.manifests.array_cells import ArrayCell, ArrayLayout
from torchdata_ext.speech.manifests.records import ManifestRecord

_ENCODINGS = {
    "numpy_files": "npy",
    "lilcom_files": "lilcom",
    "lilcom_url": "lilcom",
    "lilcom_chunky": "lilcom",
}
_CHUNK_FRAMES = 500  # In each piece of "lilcom_chunky".


class RefusedCut(Exception):
    """This error says why we can't reproduce a cut, and what to do about it."""


def rounded(count: float) -> int:
    """Round a count of samples or frames as lhotse does, which takes a half up."""
    return math.floor(round(count, 8) + 0.5)


def is_stored_array(value: Any) -> bool:
    """Return whether a cut's field is a `Features`, an `Array` or a `TemporalArray`."""
    if not isinstance(value, dict):
        return False
    stored = value.get("array", value)
    return isinstance(stored, dict) and "storage_type" in stored and "width" not in stored


def _feature_frames(seconds: float, features: ManifestRecord) -> int:
    rate = features["sampling_rate"]
    hop = round(features["frame_shift"] * rate)
    return (round(seconds * rate) + hop // 2) // hop


def _part(cut: ManifestRecord, name: str, value: ManifestRecord) -> ArrayLayout:
    """Return the frames of an array that lie within a cut, which are all if it has no time."""
    if "frame_shift" not in value:
        return ArrayLayout()
    skipped = cut["start"] - value["start"]
    if skipped < -1e-3:
        raise RefusedCut(f"starts before its {name!r} do", "Compute them again for this cut.")
    skipped = max(skipped, 0)
    if "array" in value:
        return ArrayLayout(
            axis=value["temporal_dim"] % len(value["array"]["shape"]),
            first=rounded(skipped / value["frame_shift"]),
            frames=rounded(cut["duration"] / value["frame_shift"]),
        )
    if cut["type"] == "MultiCut":
        raise RefusedCut(
            "has features for several channels", "Use to_mono() before computing them."
        )
    return ArrayLayout(
        first=_feature_frames(skipped, value),
        frames=_feature_frames(cut["duration"], value),
        repeats_last=True,
    )


def array_cell(
    cut: ManifestRecord, name: str, value: ManifestRecord, in_shar: Callable[[], str]
) -> ArrayCell:
    """Return where a cut's array lies. `in_shar` gives its member of a Shar folder's archive."""
    stored, layout = value.get("array", value), _part(cut, name, value)
    kind = stored["storage_type"]
    if kind == "shar":  # Its stated shape is that of the array from which it was cut.
        found = in_shar()
        return ArrayCell(found, layout._replace(encoding=_shar_encoding(found)))
    if kind not in _ENCODINGS:
        raise RefusedCut(
            f"has its {name!r} in a storage of type {kind!r}",
            "Write them with NumpyFilesWriter, LilcomChunkyWriter or to_shar(). For cuts that "
            "from_shar() gave, give their folder.",
        )
    total = stored["shape"][0] if "shape" in stored else stored["num_frames"]
    layout = layout._replace(encoding=_ENCODINGS[kind])
    length = layout.length_from(total)
    if layout.frames is not None and not layout.axis and length < layout.frames - 2:
        raise RefusedCut(
            f"needs {layout.frames:,} frames of its {name!r}, and only {length:,} are there",
            "Compute them again for this cut.",
        )
    if kind != "lilcom_chunky":
        path = f"{stored['storage_path'].rstrip('/')}/{stored['storage_key'].lstrip('/')}"
        return ArrayCell(path, layout, length)
    chunks = list(itertools.accumulate(map(int, stored["storage_key"].split(","))))
    if layout.frames is not None and not layout.axis:
        skipped, first = divmod(layout.first, _CHUNK_FRAMES)
        needed = max(math.ceil((first + layout.frames) / _CHUNK_FRAMES), 1)
        chunks, layout = chunks[skipped : skipped + needed + 1], layout._replace(first=first)
    return ArrayCell(stored["storage_path"], layout._replace(chunks=chunks), length)


def _shar_encoding(name: str) -> str:
    return "lilcom" if name.endswith(".llc") else "npy"
