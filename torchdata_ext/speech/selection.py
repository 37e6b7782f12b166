"""Which samples a dataset has: the row, the window, the speed and the duration of each."""

import copy
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.manifests.index import CorpusIndex
from torchdata_ext.speech.request import Short
from torchdata_ext.speech.windows import AudioWindow, AudioWindows

_SLOWEST, _FASTEST = 0.1, 10

MissingText = Literal["drop", "empty"] | None


class Choices(NamedTuple):
    """These are a dataset's options that decide its samples."""

    speeds: tuple[float, ...] = (1,)
    crop: float | None = None
    short: Short = None
    min_duration: float | None = None
    max_duration: float | None = None

    def changed(self, given: dict[str, Any]) -> "Choices":
        """Return these choices with any of the user's `speed`, `crop` and `short`."""
        speeds = _checked_speeds(given["speed"]) if "speed" in given else self.speeds
        crop = checked_seconds("crop", given.get("crop", self.crop))
        short = given.get("short", None if crop is None else self.short)
        if short not in (None, "repeat", "pad"):
            raise ValueError(f"short must be 'repeat' or 'pad', not {short!r}.")
        if short is not None and crop is None:
            raise ValueError(
                "short= brings audio to the length of crop=. Give them together, to the dataset or "
                "to subset()."
            )
        return self._replace(speeds=speeds, crop=crop, short=short)


def _checked_speeds(speed: object) -> tuple[float, ...]:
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
    return tuple(map(float, given))


def checked_seconds(option: str, given: object) -> float | None:
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, Real) or not 0 < float(given) < math.inf:
        raise ValueError(f"{option} must be a positive number of seconds, not {given!r}.")
    return float(given)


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


class Excerpt(NamedTuple):
    """This is the audio of one sample before any crop: a row's, or a window of its recording."""

    row: int
    speed: float
    """The factor besides any that the row's line has."""
    window: AudioWindow | None = None


class UtteranceSelection:
    """A selection has every utterance at the first speed, then every one at the next.

    It leaves out those of a wrong length, and those that are true in `dropped`. With `windows`,
    they are the utterances, and have the speeds of the `choices` already.
    """

    def __init__(
        self,
        durations: Array,
        choices: Choices,
        dropped: Array | None,
        windows: AudioWindows | None = None,
    ) -> None:
        self.choices, self.windows, self._whole = choices, windows, durations
        self._speeds = choices.speeds if windows is None else (1.0,)
        if self._speeds != (1,):
            durations = (durations / np.array(self._speeds)[:, None]).ravel()
        is_out = self._is_of_wrong_length(durations)
        self.left_out = {"by duration": int(is_out.sum())}
        """The number of samples that are left out, for each reason."""
        if dropped is not None:
            is_out |= np.tile(dropped, len(self._speeds))
            self.left_out["without a text"] = int(is_out.sum()) - self.left_out["by duration"]
        self._kept = np.flatnonzero(~is_out) if is_out.any() else None
        """Each sample's place among all utterances at all speeds, unless it is its index."""
        if is_out.all() and not self.left_out["by duration"]:
            raise ValueError("Every window has audio without a text. Pass missing_text='empty'.")
        if is_out.all():
            raise ValueError(
                "min_duration and max_duration leave no utterance. They last from "
                f"{durations.min():.2f} to {durations.max():.2f} s."
            )
        self.durations = self._cropped(durations if self._kept is None else durations[self._kept])

    def _is_of_wrong_length(self, durations: Array) -> Array:
        least, most = self.choices.min_duration, self.choices.max_duration
        if (least is not None or most is not None) and np.isnan(durations).any():
            raise ValueError(
                "min_duration and max_duration need audio, or a duration in every line. Choose by "
                "length instead, as in dataset.subset(dataset.lengths() <= 2000)."
            )
        return (durations < (least or 0)) | (durations > (np.inf if most is None else most))

    def _cropped(self, durations: Array) -> Array:
        if self.choices.crop is None:
            return durations
        if self.choices.short is None:
            return np.minimum(durations, self.choices.crop)
        return np.full(len(durations), self.choices.crop)

    def varied(self, indices: Array, given: dict[str, Any]) -> tuple["UtteranceSelection", Array]:
        """Return some samples under other choices, and their new indices, as `_varied` does."""
        other = copy.copy(self)
        other.choices = self.choices.changed(given)
        places = (indices if self._kept is None else self._kept[indices])[None]
        if "speed" in given:
            if self.choices.speeds != (1,):
                raise ValueError(
                    "These samples have their speeds already, so a part of them shares utterances "
                    "with the rest. Open the dataset without speed=, split it, and then give "
                    "speed= to the subset for training."
                )
            other._speeds = other.choices.speeds
            places = places + len(self._whole) * np.arange(len(other._speeds))[:, None]
        numbers, utterances = np.divmod(places, len(self._whole))
        durations = self._whole[utterances] / np.array(other._speeds)[numbers]
        is_kept = ~other._is_of_wrong_length(durations)
        other._kept, other.durations = places[is_kept], other._cropped(durations[is_kept])
        other.left_out = {"by duration": int((~is_kept).sum())}
        return other, np.where(is_kept, is_kept.cumsum().reshape(is_kept.shape) - 1, -1)

    def locate(self, indices: Array) -> list[Excerpt]:
        """Return the audio that these samples have."""
        places = indices if self._kept is None else self._kept[indices]
        speeds, windows = self._speeds, self.windows
        if len(speeds) == 1 and windows is None:
            return [Excerpt(row, speeds[0]) for row in places.tolist()]
        found = []
        for place in places.tolist():
            number, utterance = divmod(place, len(self._whole))
            if windows is None:
                found.append(Excerpt(utterance, speeds[number]))
            else:
                speed = speeds[number] * windows.speeds.item(utterance)
                found.append(Excerpt(windows.rows.item(utterance), speed, windows[utterance]))
        return found

    def rows(self) -> Array:
        """Return every sample's row in the corpus."""
        places = np.arange(len(self.durations)) if self._kept is None else self._kept
        utterances = places % len(self._whole)
        return utterances if self.windows is None else self.windows.rows[utterances]
