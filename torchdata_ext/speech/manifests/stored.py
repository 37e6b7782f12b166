"""An index of utterances as plain arrays and values for JSON, and back."""

from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.speech.containers import AudioContainer, Folder
from torchdata_ext.speech.manifests.index import CorpusIndex
from torchdata_ext.storage.local import Stamp


def encoded(index: CorpusIndex) -> tuple[Any, dict[str, Array]]:
    """Return the plain form of a frozen index, without its notes."""
    arrays = {f"times/{role}": values for role, values in index.times.items()}
    fields = {name: _places(one, f"{k}/", arrays) for k, (name, one) in enumerate(index.audio_fields.items())}
    return [_places(index, "", arrays), fields, list(index.times), index.with_text], arrays


def decoded(meta: Any, arrays: dict[str, Array]) -> CorpusIndex:
    """Return a frozen index over these arrays, which are not copied."""
    places, fields, roles, with_text = meta
    index = _rows(places, "", arrays)
    index.times, index.with_text = {role: arrays[f"times/{role}"] for role in roles}, with_text
    index.audio_fields = {name: _rows(one, f"{k}/", arrays) for k, (name, one) in enumerate(fields.items())}
    for other in index.audio_fields.values():
        other.times = index.times
    return index


def _places(index: CorpusIndex, prefix: str, arrays: dict[str, Array]) -> list[Any]:
    """Add an index's rows to `arrays`, and return its places."""
    arrays[f"{prefix}place"], arrays[f"{prefix}entry"] = np.asarray(index.place), np.asarray(index.entry)
    arrays[f"{prefix}has_text"] = np.asarray(index.has_text)
    for k, strings in enumerate(index.strings()):
        arrays[f"{prefix}bytes{k}"], arrays[f"{prefix}ends{k}"] = strings.arrays()
    containers = [place for place in index.places if isinstance(place, AudioContainer)]
    for name in ("starts", "stops"):
        arrays[prefix + name] = np.concatenate([np.empty(0, np.int64), *(getattr(one, name) for one in containers)])
    return [one if isinstance(one, Folder) else (one.stamp, len(one.starts), one.is_seqbin) for one in index.places]


def _rows(places: list[Any], prefix: str, arrays: dict[str, Array]) -> CorpusIndex:
    index, first = CorpusIndex(), 0
    index.place, index.entry = arrays[f"{prefix}place"].data, arrays[f"{prefix}entry"].data  # type: ignore[assignment]
    index.has_text = arrays[f"{prefix}has_text"].data  # type: ignore[assignment]
    for k, strings in enumerate(index.strings()):
        strings.adopt(arrays[f"{prefix}bytes{k}"], arrays[f"{prefix}ends{k}"])
    for place in places:
        if isinstance(place[0], str):
            index.places.append(Folder(*place))
        else:
            stamp, count, is_seqbin = place
            starts, stops = (arrays[prefix + name][first : first + count] for name in ("starts", "stops"))
            index.places.append(AudioContainer(Stamp(*stamp), starts, stops, is_seqbin))
            first += count
    return index
