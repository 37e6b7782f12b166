"""A corpus of noises or of rooms, from which an effect takes a sound at the rate that it needs.

Where no code of the user's makes the samples, only the piece that is needed is decoded. Otherwise
the dataset gives its whole sample, which is then cut and resampled in the same way.
"""

import copy
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Dataset

from torchdata_ext.audio.recording import ByteRange, DecodedRecording
from torchdata_ext.compose import fetch
from torchdata_ext.compose.nesting import DatasetKind, kind_of, parts_of
from torchdata_ext.compose.stacking import steps_of
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.speech.dataset import SeqbinAudioDataset
from torchdata_ext.speech.effect import by_channel
from torchdata_ext.speech.features import Features
from torchdata_ext.speech.manifests.sources import CorpusSource
from torchdata_ext.speech.request import AudioForm, AudioRequest, Crop

SoundSource = Dataset[Any] | CorpusSource

_NO_BYTES = cast(ByteRange, None)  # A recording that is decoded already reads none.


class Sounds:
    """These are the samples of a speech dataset, or of any source of one.

    Args:
        name: The argument that gave them, for messages.
    """

    def __init__(self, source: SoundSource, name: str) -> None:
        if source is None or isinstance(source, torch.Tensor) or _is_array_of_numbers(source):
            raise TypeError(
                f"{name} must be a speech dataset, or a file, folder or manifest of audio, not a "
                f"{type(source).__name__}. Write samples to a file with soundfile.write."
            )
        if not isinstance(source, Dataset):
            source = SeqbinAudioDataset(source, missing_text="empty")
        self._name = name
        self._parts: list[Any] = []
        self._part_of, self._index_of = self._added(source)
        if not len(self):
            raise ValueError(f"{name} has no samples. Give a dataset with at least one.")

    def _added(self, dataset: Any) -> Array:
        """Take in the datasets below any subsets and sums. Return each sample's part and index."""
        kind = kind_of(dataset)
        if kind is DatasetKind.SUBSET:
            return self._added(dataset.dataset)[:, np.asarray(dataset.indices, np.int64)]
        if kind is DatasetKind.SUM:
            return np.concatenate([self._added(part) for part in parts_of(dataset)], axis=1)
        if not hasattr(dataset, "__len__"):
            raise TypeError(
                f"{self._name} is a {type(dataset).__name__}, which has no length to draw from. "
                "Give a speech dataset, or a folder or manifest of audio."
            )
        if isinstance(dataset, SeqbinAudioDataset):
            if not dataset._core.corpus.has_audio:
                raise ValueError(
                    f"{self._name} has arrays and no audio. Give a dataset of recordings."
                )
            if any(isinstance(step, Features) for step in steps_of(dataset.transform)):
                raise self._lacks_audio()
            # Speech may be its own noise, and then gets this very effect as its transform.
            dataset = copy.copy(dataset)
        self._parts.append(dataset)
        count = len(dataset)
        return np.stack([np.full(count, len(self._parts) - 1), np.arange(count)])

    def __len__(self) -> int:
        return len(self._index_of)

    def _locate(self, number: int) -> tuple[Any, int]:
        return self._parts[self._part_of.item(number)], self._index_of.item(number)

    @property
    def has_pieces(self) -> bool:
        """Whether any of the datasets gives crops or windows of its recordings."""
        return any(_is_cropped(part) or _is_windowed(part) for part in self._parts)

    def durations(self) -> Array:
        """Return each sound's seconds, or 0 where its dataset doesn't tell."""
        each = [getattr(part, "durations", np.zeros(len(part))) for part in self._parts]
        starts = np.cumsum([0, *map(len, each)])
        return np.concatenate(each)[starts[self._part_of] + self._index_of]

    def where(self, number: int) -> str:
        """Return words that lead the user to a sound."""
        dataset, index = self._locate(number)
        if isinstance(dataset, SeqbinAudioDataset) and kind_of(dataset) is DatasetKind.OURS:
            return dataset._core.corpus.where(dataset._core.row_of(index))
        return f"Sample {number} of {self._name}"

    def read(self, number: int, rate: int, channels: int, crop: Crop | None = None) -> Array:
        """Return a sound, or a piece of it, as `[channels, time]` at this rate. Don't change it.

        It has its first channels, which repeat if they are too few. Their mean would have the
        direct sound of each microphone at another moment.
        """
        dataset, index = self._locate(number)
        form = AudioForm(rate, mono=False, channels_first=True)
        if _is_as_stored(dataset):
            audio = dataset._core.piece(index, form, crop)
        else:
            audio = self._piece_of(dataset[index], form, crop)
        fetch.unmark()  # Or a later step's failure would be blamed on this file.
        if len(audio) >= channels:
            return audio[:channels]
        return audio[np.arange(channels) % len(audio)]

    def _piece_of(self, sample: Any, form: AudioForm, crop: Crop | None) -> Array:
        if not isinstance(sample, Mapping) or not {"audio", "sample_rate"} <= sample.keys():
            raise self._lacks_audio()
        audio = torch.as_tensor(sample["audio"], dtype=torch.float32).numpy(force=True)
        recording = DecodedRecording(by_channel(audio).T, int(sample["sample_rate"]))
        return AudioRequest(_NO_BYTES, recording, form, crop=crop).read()

    def _lacks_audio(self) -> ValueError:
        return ValueError(
            f"The samples of {self._name} must be dicts with audio and sample_rate. Give a speech "
            "dataset that makes no features, such as subset(..., transform=None)."
        )

    def error(self, number: int, problem: str) -> DataError:
        return DataError(f"{self.where(number)}: {problem}. Leave it out of {self._name}.")


def _is_array_of_numbers(source: object) -> bool:
    return isinstance(source, np.ndarray) and np.issubdtype(source.dtype, np.number)


def _is_cropped(dataset: Any) -> bool:
    if not isinstance(dataset, SeqbinAudioDataset):
        return False
    return dataset._core.selection.choices.crop is not None


def _is_windowed(dataset: Any) -> bool:
    return isinstance(dataset, SeqbinAudioDataset) and dataset._core.selection.windows is not None


def _is_as_stored(dataset: Any) -> bool:
    """Tell whether each sample's audio is all of its line or window, and passes no user's code."""
    if not isinstance(dataset, SeqbinAudioDataset) or kind_of(dataset) is not DatasetKind.OURS:
        return False
    return not steps_of(dataset.transform) and not _is_cropped(dataset)
