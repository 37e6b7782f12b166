"""What a sample has besides its audio: its text, its id, its fields and where it came from."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchdata_ext.audio.recording import Damaged
from torchdata_ext.compose.columns import LazyColumn, MissingField, Values
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import listing
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.corpus import Corpus
from torchdata_ext.speech.manifests.roles import SEGMENT_LISTS
from torchdata_ext.speech.manifests.values import Fields, decoded_fields
from torchdata_ext.speech.request import AudioRequest
from torchdata_ext.speech.selection import Choices, Excerpt, UtteranceSelection
from torchdata_ext.speech.windows import AudioWindows

_OBJECT, _FLOAT = np.dtype(object), np.dtype(np.float64)
_OF_AUDIO = {"audio.file": _OBJECT, "audio.start": _FLOAT, "audio.speed": _FLOAT}
_DRAWN = ("audio.start", "segments")


def manifest_fields(names: Sequence[str], *, is_windowed: bool) -> list[str]:
    """Return those of the user's fields that are looked up in the manifest."""
    ours = {"id", "text", *_OF_AUDIO}
    if is_windowed:
        ours.add("segments")
        if "supervisions" in names:
            raise ValueError(
                "The 'supervisions' are those of a whole cut. With window=, ask for 'segments'."
            )
    return [name for name in names if name not in ours]


def check_labels_can_follow(
    choices: Choices, fields: Sequence[str], *, has_arrays: bool, is_windowed: bool
) -> None:
    """Raise if the audio is changed, and samples don't say how, for timed labels to follow it."""
    if is_windowed and choices.short == "repeat" and "segments" in fields:
        raise ValueError(
            "short='repeat' plays words again at times that 'segments' doesn't have. Take "
            "short='pad'."
        )
    needed = []
    if choices.crop is not None or is_windowed:
        needed.append("audio.start")
    if choices.speeds != (1,):
        needed.append("audio.speed")
    if set(needed) <= set(fields):
        return
    if has_arrays:
        raise ValueError(
            "crop=, window= and speed= change only the audio, so array_fields would no longer "
            f"match it. Open the dataset with fields={needed!r}, and let a transform take the "
            "arrays' frames by those."
        )
    listed = [name for name in SEGMENT_LISTS if name in fields]
    if listed and not is_windowed:
        raise ValueError(
            f"crop= and speed= change only the audio, so the times in {listed[0]!r} would no "
            "longer match it. Open the dataset with window= and fields=['segments'], whose times "
            f"follow, or add {needed!r} to fields= and move them in a transform."
        )


class Metadata:
    """This gives a sample its text and fields, or one of those for all samples as a column.

    `names` are the fields that the user asked for, and `stored` describes those in `index.fields`.
    """

    def __init__(
        self, corpus: Corpus, names: Sequence[str], stored: Fields, windows: AudioWindows | None
    ) -> None:
        index = self._index = corpus.index
        self.names, self._corpus, self._windows = names, corpus, windows
        self.has_text = index.with_text > 0 if windows is None else windows.has_text
        if "text" in names and not self.has_text:
            raise DataError(
                "fields has 'text', but this corpus has no texts. Name their column in columns=."
            )
        if not corpus.has_audio and not _OF_AUDIO.keys().isdisjoint(names):
            raise DataError("fields asks where the audio came from, and this corpus has none.")
        self._stored_names = stored.names
        self._dtypes: dict[str, np.dtype[Any]] = {}
        """The types of the manifest's fields that samples have."""
        for name in manifest_fields(names, is_windowed=windows is not None):
            has_none = windows is not None and name in windows.with_none
            self._dtypes[name] = _OBJECT if has_none else stored.dtype(name, len(index))
        self._others = [name for name in names if name != "text"]

    def fill(
        self, sample: dict[str, Any], excerpt: Excerpt, cropped: AudioRequest | None = None
    ) -> None:
        """Put the text and the fields into a sample.

        One that is `cropped` has no text unless the user named it, since that is of the whole.
        """
        start = None
        if cropped is not None:
            start = cropped.first / cropped.recording.rate
            if excerpt.window is not None:
                end = start + cropped.count / cropped.recording.rate
                excerpt = excerpt._replace(window=excerpt.window._replace(start=start, end=end))
        if self.has_text and (cropped is None or "text" in self.names):
            sample["text"] = self._text(excerpt)
        if not self._others:
            return
        known = self._stored(excerpt) if self._dtypes else {}
        if start is not None:
            known["audio.start"] = start
        for name in self._others:
            sample[name] = known[name] if name in known else self._value(name, excerpt)

    def _stored(self, excerpt: Excerpt) -> dict[str, Any]:
        if self._windows is not None and excerpt.window is not None:
            return self._windows.fields(excerpt.window)
        return decoded_fields(self._stored_names, self._index.fields[excerpt.row])

    def _speed(self, excerpt: Excerpt) -> float:
        return self._corpus.speed(excerpt.row) * excerpt.speed

    def _segments(self, excerpt: Excerpt) -> list[dict[str, Any]]:
        assert self._windows is not None and excerpt.window is not None
        return self._windows.segments(excerpt.window, self._speed(excerpt))

    def _text(self, excerpt: Excerpt) -> str:
        if excerpt.window is None:
            return self._index.texts[excerpt.row]
        texts = [one["text"].strip() for one in self._segments(excerpt) if one["whole"]]
        return " ".join(filter(None, texts))

    def _id(self, excerpt: Excerpt) -> Any:
        if self._windows is not None and excerpt.window is not None:
            return self._windows.id(excerpt.window)
        return self._index.id(excerpt.row)

    def _start(self, excerpt: Excerpt) -> float:
        if excerpt.window is not None:
            return excerpt.window.start
        try:
            return self._corpus.start(excerpt.row)
        except Damaged as problem:
            raise self._corpus.error(excerpt.row, problem) from None

    def _value(self, name: str, excerpt: Excerpt) -> Any:
        if name in self._dtypes:
            return self._stored(excerpt)[name]
        if name == "audio.file":
            return self._corpus.file(excerpt.row)
        return _COMPUTED[name](self, excerpt)

    def column(self, name: str, selection: UtteranceSelection) -> LazyColumn:
        """Return a field of all the samples of a selection."""
        known = dict.fromkeys(["text", "id"] if self.has_text else ["id"], _OBJECT) | self._dtypes
        if self._windows is not None:
            known["segments"] = _OBJECT
        if self._corpus.has_audio:
            known |= _OF_AUDIO
        if name not in known:
            if name == "text":
                remedy = "This corpus has no texts."
            elif name in self._index.array_fields:
                remedy = f"Samples have its arrays, and lengths({name!r}) has their lengths."
            else:
                remedy = "Name any other field in fields= first."
            raise MissingField(
                f"There is no column {name!r}, only {listing(known, len(known))}. {remedy}"
            )
        if name in _DRAWN and name not in self._dtypes and selection.choices.crop is not None:
            raise ValueError(
                f"With crop=, {name!r} is drawn anew for each sample, so it is no column. Name it "
                "in fields=, or take the column of subset(slice(None), crop=None)."
            )
        if self._windows is not None and name in self._windows.mixed:
            raise ValueError(
                f"{self._corpus.where(self._windows.mixed[name])}: the segments of this recording "
                f"differ in {name!r}, so its windows have no one value, and a split by it would "
                "leak. Split by column('audio.file'), or by each segment's value in "
                "column('segments')."
            )
        dtype = known[name]
        values = Values(name, (), dtype, 100, dtype.name, "from the index")
        read = functools.partial(self._read, name, dtype, selection)
        return LazyColumn(read, len(selection.durations), values)

    def _read(
        self, name: str, dtype: np.dtype[Any], selection: UtteranceSelection, wanted: Array
    ) -> Array:
        values = (self._value(name, excerpt) for excerpt in selection.locate(wanted))
        return np.fromiter(values, dtype, len(wanted))


_COMPUTED = {
    "text": Metadata._text,
    "id": Metadata._id,
    "segments": Metadata._segments,
    "audio.start": Metadata._start,
    "audio.speed": Metadata._speed,
}
