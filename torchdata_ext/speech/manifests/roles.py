"""The roles that a manifest's columns can play, their usual names, and the user's own choices."""

import re
from collections.abc import Iterable, Mapping, Sequence

from torchdata_ext.core.display import listing
from torchdata_ext.speech.manifests import bounds
from torchdata_ext.speech.manifests.records import (
    AUDIO,
    normalised,
)
from torchdata_ext.speech.manifests.values import Fields

NAMES = {
    "audio": (
        "audio_filepath", "wav_filename", "file_name", "audio_path", "audio_file", "wav_path",
        "wav", "path", "feat", "audio", "filename", "filepath", "file_path", "file",
        "audio_filename", "video_filepath",
    ),
    "text": (
        "text", "transcript", "sentence", "transcription", "normalized_text", "wrd", "words",
        "tgt_text", "txt", "text_tn",
    ),
    "id": ("id", "utt_id", "utterance_id", "uttid", "utt", "key", "segment_id", "cut_id"),
    "duration": ("duration", "feat_shape"),
    "channel": ("channel_selector", "channel"),
    **dict.fromkeys(bounds.ROLES.values(), ()),
}  # fmt: skip
"""For each role, the names that it goes by, best first.

`bounds` knows the names of a segment's start and end.
"""

RATE_NAMES = ("sample_rate", "sampling_rate", "samplerate", "sr")
"""The names of a column that has the rate of audio without a header."""

SEGMENT_LISTS = ("supervisions", "segments")
"""The names of a column in which a line lists its own timed segments, best first."""

SET_ASIDE = "origin."
"""The prefix under which `pack` keeps a field that it replaces, or that would cut audio again."""

WORDS = re.compile(r"[^\W\d]{2}\W* +\W*[^\W\d]|[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{2}")
"""This finds two words, or two characters of a script that has no spaces."""


class Roles:
    """These are the user's choices of the columns for the audio, the text, the duration and so on.

    `columns` has the user's choices by role, where None switches a role off. `fields` names further
    columns to keep, and None keeps all of them. `audio_fields` names further columns of audio, and
    None takes all that look like it. `array_fields` does the same for arrays. With
    `is_windowed`, any `SEGMENT_LISTS` and `origin` are kept too.
    """

    def __init__(
        self,
        columns: Mapping[str, str | None] | None,
        fields: Sequence[str] | None,
        audio_fields: Sequence[str] | None = (),
        array_fields: Sequence[str] | None = (),
        *,
        is_windowed: bool = False,
    ) -> None:
        self.chosen = {role: name for role, name in (columns or {}).items() if name != ""}
        unknown = set(self.chosen) - set(NAMES)
        if unknown:
            raise ValueError(
                f"columns has the key {unknown.pop()!r}. Its keys are {listing(NAMES, len(NAMES))}."
            )
        self.keeps_all, self.audio_fields = fields is None, audio_fields
        self.array_fields = array_fields
        self.takes_arrays = array_fields is None or len(array_fields) > 0
        self.is_windowed = is_windowed
        self.optional_fields = (*SEGMENT_LISTS, "origin") if is_windowed else ()
        self.fields = Fields(list(dict.fromkeys([*(fields or ()), *self.optional_fields])))

    def anew(self) -> "Roles":
        """Return the same choices, which have seen no line yet."""
        fields = None if self.keeps_all else self.fields.names
        return Roles(
            self.chosen, fields, self.audio_fields, self.array_fields, is_windowed=self.is_windowed
        )

    def array_keys(self, keys: Sequence[str]) -> list[str]:
        """Return the columns that the user named as arrays."""
        return [key for name in self.array_fields or () for key in matching_arrays(name, keys)]

    def main_keys(self, keys: Sequence[str]) -> list[str]:
        """Return the columns that make a table a manifest: those of audio, and then of arrays."""
        return self.keys_for("audio", keys) + self.array_keys(keys)

    def keys_for(self, role: str, keys: Iterable[str]) -> list[str]:
        """Return those of a manifest's column names that can play a role, best first."""
        if role in self.chosen:
            name = self.chosen[role]
            return [] if name is None else matching(name, keys)
        names, arrays = NAMES[role], self.array_fields or ()
        return sorted(
            (key for key in keys if normalised(key) in names and key not in arrays),
            key=lambda key: names.index(normalised(key)),
        )


def matching(name: str, keys: Iterable[str], extensions: Sequence[str] = AUDIO) -> list[str]:
    """Return the columns that a name from the user stands for, best first.

    "clean" also finds a tar's "clean.wav".
    """
    wanted, keys = normalised(name), list(keys)
    if name in keys:
        return [name]
    same = [key for key in keys if normalised(key) == wanted]
    return same or [key for key in keys if normalised(key).removeprefix(wanted) in extensions]


def matching_arrays(name: str, keys: Iterable[str]) -> list[str]:
    """Return the columns that an array field stands for. "codes" also finds a tar's "codes.npy"."""
    return matching(name, keys, [".npy"])
