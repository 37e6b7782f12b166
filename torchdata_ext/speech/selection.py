"""What the index says of each sample: its utterance, speed, duration, text and fields."""

import functools
import json
import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from torchdata_ext.compose.columns import LazyColumn, MissingField, Values
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import listing
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests.index import CorpusIndex
from torchdata_ext.speech.manifests.values import Fields

_SLOWEST, _FASTEST = 0.1, 10

MissingText = Literal["drop", "empty"] | None


class Choices(NamedTuple):
    """These are a dataset's options that decide its samples."""

    speeds: tuple[float, ...]
    crop: float | None
    min_duration: float | None
    max_duration: float | None


def checked_choices(
    speed: object, crop: object, least: float | None, most: float | None
) -> Choices:
    given = tuple(speed) if isinstance(speed, Iterable) else (speed,)
    if speed is None:
        given = (1,)
    if not given or not all(
        isinstance(one, Real) and _SLOWEST <= float(one) <= _FASTEST for one in given
    ):
        raise ValueError(
            f"speed must be factors from {_SLOWEST} to {_FASTEST}, such as (0.9, 1, 1.1), not "
            f"{speed!r}."
        )
    if crop is not None and (
        isinstance(crop, bool) or not isinstance(crop, Real) or not 0 < float(crop) < math.inf
    ):
        raise ValueError(f"crop must be a positive number of seconds, not {crop!r}.")
    return Choices(tuple(map(float, given)), None if crop is None else float(crop), least, most)


def dropped_rows(index: CorpusIndex, missing_text: MissingText) -> Array | None:
    """Return which rows to leave out for lack of a text, or raise if the user gave no rule."""
    if missing_text == "empty" or index.with_text in (0, len(index)):
        return None
    if missing_text == "drop":
        return np.asarray(index.has_text) == 0
    raise DataError(
        f"{len(index) - index.with_text:,} of {len(index):,} utterances have no text. The first is "
        f"{index.first_without_text}. Pass missing_text='drop' to leave them out, or 'empty' if "
        "they are silence."
    )


class UtteranceSelection:
    """A selection has every utterance at the first speed, then every one at the next.

    It leaves out those of a wrong length, and the rows that are true in `dropped`.
    """

    def __init__(self, durations: Array, choices: Choices, dropped: Array | None) -> None:
        self.choices, self._utterances = choices, len(durations)
        if choices.speeds != (1,):
            durations = (durations / np.array(choices.speeds)[:, None]).ravel()
        has_limits = choices.min_duration is not None or choices.max_duration is not None
        if has_limits and np.isnan(durations).any():
            raise ValueError(
                "min_duration and max_duration need audio, or a duration in every line. Choose by "
                "length instead, as in dataset.subset(dataset.lengths() <= 2000)."
            )
        most = np.inf if choices.max_duration is None else choices.max_duration
        is_out = (durations < (choices.min_duration or 0)) | (durations > most)
        self.left_out = {"by duration": int(is_out.sum())}
        """The number of samples that are left out, for each reason."""
        if dropped is not None:
            is_out |= np.tile(dropped, len(choices.speeds))
            self.left_out["without a text"] = int(is_out.sum()) - self.left_out["by duration"]
        self._kept = np.flatnonzero(~is_out) if is_out.any() else None
        if self._kept is not None and not len(self._kept):
            raise ValueError(
                "min_duration and max_duration leave no utterance. They last from "
                f"{durations.min():.2f} to {durations.max():.2f} s."
            )
        durations = durations if self._kept is None else durations[self._kept]
        if choices.crop is not None:
            durations = np.minimum(durations, choices.crop)
        self.durations: Array = durations

    def locate(self, indices: Array) -> tuple[list[int], list[float]]:
        """Return these samples' rows in the corpus, and their speeds."""
        places = indices if self._kept is None else self._kept[indices]
        speeds = self.choices.speeds
        if len(speeds) == 1:
            return places.tolist(), [speeds[0]] * len(places)
        numbers, rows = np.divmod(places, self._utterances)
        return rows.tolist(), [speeds[number] for number in numbers.tolist()]

    def rows(self) -> Array | None:
        """Return every sample's row, or None if those are all the rows in their order."""
        if len(self.choices.speeds) == 1:
            return self._kept
        places = np.arange(len(self.durations)) if self._kept is None else self._kept
        return places % max(self._utterances, 1)


class Metadata:
    """This gives the rows' texts, ids and fields: by row for a sample, or by name for a column.

    `names` are the fields that a sample has, and `stored` describes those of them that are in
    `index.fields`. A sample that `is_cropped` has no text unless `names` has it, since that is the
    text of the whole.
    """

    def __init__(
        self, index: CorpusIndex, names: Sequence[str], stored: Fields, *, is_cropped: bool
    ) -> None:
        if "text" in names and not index.with_text:
            raise DataError(
                "fields has 'text', but this corpus has no texts. Name their column in columns=."
            )
        self._index = index
        self._names = [name for name in names if name != "text"]
        self._gives_text = "text" in names or (index.with_text > 0 and not is_cropped)
        self._dtypes = {name: stored.dtype(name, len(index)) for name in stored.names}

    def _stored(self, row: int) -> dict[str, Any]:
        text = self._index.fields[row]  # It is empty for a source that has no manifest.
        if text:
            return dict(zip(self._dtypes, json.loads(text), strict=True))
        return dict.fromkeys(self._dtypes)

    def fill(self, sample: dict[str, Any], row: int) -> None:
        """Put a row's text and fields into its sample."""
        if self._gives_text:
            sample["text"] = self._index.texts[row]
        if self._names:
            stored = self._stored(row)
            for name in self._names:
                sample[name] = self._index.id(row) if name == "id" else stored[name]

    def column(self, name: str, rows: Array | None) -> LazyColumn:
        """Return a field of these rows, or with None of all rows."""
        usual = ["text", "id"] if self._index.with_text else ["id"]
        known = dict.fromkeys([*usual, *self._dtypes])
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
        dtype = self._dtypes.get(name, np.dtype(object))
        values = Values(name, (), dtype, 100, dtype.name, "from the index")
        length = len(self._index if rows is None else rows)
        return LazyColumn(functools.partial(self._read, name, dtype, rows), length, values)

    def _read(self, name: str, dtype: np.dtype[Any], rows: Array | None, wanted: Array) -> Array:
        own = (wanted if rows is None else rows[wanted]).tolist()
        if name in self._dtypes:
            return np.fromiter((self._stored(row)[name] for row in own), dtype, len(own))
        value_of = self._index.id if name == "id" else self._index.texts.__getitem__
        return np.fromiter(map(value_of, own), dtype, len(own))
