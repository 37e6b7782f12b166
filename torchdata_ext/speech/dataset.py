"""Utterances from manifests, seqbin files and audio files."""

import functools
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from torchdata_ext.compose.batch_dataset import (
    BatchDataset,
    OnSample,
    Read,
    ignore_position,
)
from torchdata_ext.compose.columns import LazyColumn
from torchdata_ext.compose.derived import Divisible
from torchdata_ext.compose.indices import checked_indices
from torchdata_ext.compose.stacking import Transform, steps_of
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.summary import Displayed, Summary
from torchdata_ext.core.warning import warn
from torchdata_ext.kernels import extension
from torchdata_ext.speech.containers import Folder
from torchdata_ext.speech.corpus import Corpus
from torchdata_ext.speech.effect import Effect
from torchdata_ext.speech.features import check_fits
from torchdata_ext.speech.indexing import open_index
from torchdata_ext.speech.manifests.index import CorpusIndex
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.sources import CorpusSource, CorpusSources
from torchdata_ext.speech.manifests.splits import checked_splits
from torchdata_ext.speech.masks import MaskedFeatures, fused
from torchdata_ext.speech.request import AudioForm
from torchdata_ext.speech.samples import Utterances
from torchdata_ext.speech.selection import (
    Metadata,
    MissingText,
    UtteranceSelection,
    checked_choices,
    dropped_rows,
)
from torchdata_ext.storage import paths
from torchdata_ext.storage.filenames import PathLike
from torchdata_ext.storage.store import store_for

_FIXED_OPTIONS = {
    "sample_rate", "mono", "channels_first", "crop", "speed", "min_duration", "max_duration",
    "raw_sample_rate", "fields", "audio_fields", "columns", "missing_text",
}  # fmt: skip

RATE_LABEL = "sample rate"
"""The row of the printed dataset that `inspect` replaces with the rates that it has measured."""


class SeqbinAudioDataset(Divisible, BatchDataset, Displayed):
    """This dataset gives utterances from manifests, shards or audio files.

    A sample is a dict of `audio` (float32), `sample_rate`, and `text` if the corpus has any.
    `durations` has the seconds of each sample, for `BucketBatchSampler`. `a + b` joins datasets.

    Args:
        source: A manifest, a `.seqbin` file, a tar archive, a folder or glob of these or of audio
            files, or a list. Each may be a URL. It may also be an iterable of dicts, each like a
            manifest's line.
        split: The split of a corpus's folder to read, such as `"train"`, or a list of them. A
            folder that has several is refused without it.
        root: Where a manifest's relative paths start. By default its folder, or the working folder
            if none is there.
        sample_rate: Resample to this rate, in Hz. By default audio keeps the rate that it is stored
            at.
        mono: Average the channels, for `[time]`. Otherwise audio is `[channels, time]`.
        channels_first: If false, audio that isn't mono is `[time, channels]`.
        crop: Give a random piece of this many seconds, drawn from torch's stream, and decode no
            more than that. Shorter audio comes whole. Samples then have no `text`, unless `fields`
            names it.
        speed: Factors such as `(0.9, 1, 1.1)`. Each utterance is then a sample at each, with pitch
            and tempo changed.
        min_duration: Leave out samples of fewer seconds than this, at their speed and before any
            crop.
        max_duration: Leave out samples of more seconds than this, likewise.
        raw_sample_rate: The rate of seqbin entries that have no header, unless their lines give
            one.
        transform: A function that maps a sample to a sample, or a list of them, which are applied
            in order.
        fields: More of the manifest's fields to put in each sample. Every source has `"id"`.
        audio_fields: More of the manifest's fields that hold audio, which are cut and resampled as
            `audio` is.
        columns: The manifest's names for any of `audio`, `text`, `id`, `channel`, `duration`,
            `offset` and `end` (seconds), `first_sample` and `end_sample`, where they aren't the
            usual ones. None switches one off.
        missing_text: What becomes of an utterance that has no text where others have. `"drop"`
            leaves it out, and `"empty"` gives it `""`. By default the corpus is refused.
        mmap: False never maps a seqbin file or tar archive, which then adds nothing to a process's
            resident memory.
        index_cache: The folder in which a slow open stores its index for the next, or False for
            none. True means `$TORCHDATA_EXT_CACHE`, or else the user's cache folder.
        storage_options: Options for fsspec, such as an endpoint or credentials, for sources that
            are URLs.
        data_cache: A local folder that keeps what is fetched from URLs, for all workers, ranks and
            later runs.
        data_cache_bytes: The most disk space that folder may take.
    """

    def __init__(
        self,
        source: CorpusSource,
        *,
        split: str | Sequence[str] | None = None,
        root: PathLike | None = None,
        sample_rate: int | None = None,
        mono: bool = True,
        channels_first: bool = True,
        crop: float | None = None,
        speed: float | Sequence[float] | None = None,
        min_duration: float | None = None,
        max_duration: float | None = None,
        raw_sample_rate: int = 8000,
        transform: Transform = None,
        fields: Sequence[str] = (),
        audio_fields: Sequence[str] = (),
        columns: Mapping[str, str | None] | None = None,
        missing_text: MissingText = None,
        mmap: bool = True,
        index_cache: bool | PathLike = True,
        storage_options: Mapping[str, Any] | None = None,
        data_cache: PathLike | None = None,
        data_cache_bytes: int = paths.DATA_CACHE_BYTES,
    ) -> None:
        for rate in (raw_sample_rate, 1 if sample_rate is None else sample_rate):
            if not isinstance(rate, Integral) or rate < 1:
                raise ValueError(f"A sample rate must be a positive integer, not {rate!r}.")
        fields = _names("fields", fields)
        audio_fields = _names("audio_fields", audio_fields)
        taken = {*fields, "text", "id"} & set(audio_fields)
        if taken:
            raise ValueError(
                f"audio_fields has {taken.pop()!r}, which is a field that holds no audio."
            )
        if missing_text not in (None, "drop", "empty"):
            raise ValueError(f"missing_text must be 'drop' or 'empty', not {missing_text!r}.")
        sources = CorpusSources(source, root, checked_splits(split))
        choices = checked_choices(speed, crop, min_duration, max_duration)
        self.transform = transform
        roles = Roles(columns, fields, audio_fields)
        with paths.opening(storage_options, data_cache, data_cache_bytes):
            index, measured = open_index(sources, roles, raw_sample_rate, store_for(index_cache))
            if not len(index):
                raise DataError(
                    f"{_described(source)} has no utterance. Give a manifest or a shard with at "
                    "least one."
                )
            dropped = dropped_rows(index, missing_text)
            for note in index.notes.values():
                warn(note)
            metadata = Metadata(index, fields, roles.fields, is_cropped=crop is not None)
            corpus = Corpus(index, raw_sample_rate, mmap)
            durations, errors = corpus.durations(measured)
        if errors:
            warn(
                f"{len(errors):,} of {len(index):,} utterances will fail when read. The first: "
                f"{errors[0]}"
            )
        selection = UtteranceSelection(durations, choices, dropped)
        form = AudioForm(sample_rate, mono, channels_first)
        self._core = Utterances(corpus, selection, metadata, form)
        self.durations: Array = selection.durations
        """Seconds for each sample. They guide batching; the decoded length may differ a little."""
        self._check_longest()

    def _check_longest(self) -> None:
        """Raise if Whisper's front end comes first, and can't hold every utterance."""
        steps = fused(steps_of(self.transform))
        # Noise and reverberation keep the length.
        first = next((step for step in steps if not isinstance(step, Effect)), None)
        if isinstance(first, MaskedFeatures) and first.key == "input_features":
            longest = int(self.durations.argmax())
            where = self._core.corpus.where(self._core.row_of(longest))
            check_fits(self.durations.item(longest), where)

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may have its own use for such a name.
        if name in _FIXED_OPTIONS and type(self) is SeqbinAudioDataset:
            raise AttributeError(
                f"{name} is fixed when the dataset is made. Make another, with {name}= as you want "
                "it."
            )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self.durations)

    def __getitem__(self, index: int) -> Any:
        return next(self._samples([index], None, ignore_position))

    def column(self, name: str) -> LazyColumn:
        """Return one field of every sample as a lazy array.

        No audio is read, and `transform` isn't applied.

        Args:
            name: `"text"`, `"id"`, or one of `fields`.
        """
        return self._core.metadata.column(name, self._core.selection.rows())

    def _samples(self, indices: Any, collate_fn: object, on_sample: OnSample) -> Iterator[Any]:
        return self._samples_at_one_rate({}, indices, collate_fn, on_sample)

    def _samples_beside(self, notes: dict[Any, Any]) -> Read:
        return functools.partial(self._samples_at_one_rate, notes.setdefault("sample rates", {}))

    def _samples_at_one_rate(
        self, rates: dict[int, str], indices: Any, collate_fn: object, on_sample: OnSample
    ) -> Iterator[Any]:
        """Return the samples.

        `rates` has the rate of the batch's samples so far, with the place of one of them.
        """
        chosen = checked_indices(indices, len(self))
        return self._core.samples(chosen, steps_of(self.transform), rates, collate_fn, on_sample)

    def _summary(self) -> Summary:
        core, durations = self._core, self.durations
        index, choices = core.corpus.index, core.selection.choices
        rows = [("stored in", _storage(index))]
        if len(durations):
            extremes = f"{durations.min():.2f} to {durations.max():.2f}"
            rows.append(("seconds", f"{extremes}, median {np.median(durations):.2f}"))
            rows.append(("first", core.corpus.where(core.row_of(0))))
            if index.with_text:
                rows.append(("its text", index.texts[core.row_of(0)]))
        rows.append((RATE_LABEL, f"{core.form.rate:,} Hz" if core.form.rate else "as stored"))
        if choices.speeds != (1,):
            rows.append(("speeds", ", ".join(f"{speed:g}" for speed in choices.speeds)))
        if choices.crop:
            rows.append(("crop", f"{choices.crop:g} s"))
        for reason, count in core.selection.left_out.items():
            if count:
                rows.append(("left out", f"{count:,} {reason}"))
        rows.append(("kernels", extension.describe()))
        amounts = f"{counted(len(self), 'utterance')}, {durations.sum() / 3600:,.2f} hours"
        return Summary(f"{type(self).__name__}: {amounts}", (), rows)


def _storage(index: CorpusIndex) -> str:
    """Say how many files of each kind hold a corpus's audio."""
    containers = {place.path: place for place in index.places if not isinstance(place, Folder)}
    counts = Counter[str]()
    for path, container in containers.items():
        if container.is_seqbin:
            counts["seqbin file"] += 1
        else:
            counts["zip archive" if path.lower().endswith(".zip") else "tar archive"] += 1
    counts["loose file"] = int((np.asarray(index.entry)[index.recordings()] == 0).sum())
    return ", ".join(counted(count, kind) for kind, count in counts.items() if count)


def _described(source: CorpusSource) -> str:
    if isinstance(source, str | os.PathLike):
        return paths.name_of(source)
    return "The source"


def _names(option: str, given: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys([given] if isinstance(given, str) else given))
    taken = {"audio", "sample_rate"} & set(names)
    if taken:
        raise ValueError(f"{option} has {taken.pop()!r}, which every sample has already.")
    return names
