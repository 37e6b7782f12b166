"""Utterances from manifests, seqbin files and audio files."""

import copy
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
    overrides,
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
from torchdata_ext.speech.containers import ContainerFile, Folder
from torchdata_ext.speech.corpus import Corpus
from torchdata_ext.speech.effect import Effect
from torchdata_ext.speech.features import check_fits
from torchdata_ext.speech.indexing import open_index
from torchdata_ext.speech.manifests.index import CorpusIndex
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.sources import CorpusSource, CorpusSources
from torchdata_ext.speech.manifests.splits import checked_splits
from torchdata_ext.speech.masks import MaskedFeatures, fused
from torchdata_ext.speech.metadata import Metadata, check_labels_can_follow, manifest_fields
from torchdata_ext.speech.request import AudioForm, Short
from torchdata_ext.speech.samples import Utterances
from torchdata_ext.speech.selection import (
    Choices,
    MissingText,
    UtteranceSelection,
    checked_seconds,
    dropped_rows,
)
from torchdata_ext.speech.timelines import Timelines
from torchdata_ext.speech.windows import AudioWindows
from torchdata_ext.storage import paths
from torchdata_ext.storage.filenames import PathLike
from torchdata_ext.storage.store import store_for

_FIXED_OPTIONS = {
    "sample_rate", "mono", "channels_first", "crop", "speed", "min_duration", "max_duration",
    "raw_sample_rate", "fields", "audio_fields", "array_fields", "columns", "missing_text",
    "short", "window", "stride",
}  # fmt: skip

_CONTAINER_KINDS = {".zip": "zip archive", ".arrow": "Arrow file", ".feather": "Arrow file"}

RATE_LABEL = "sample rate"
"""The row of the printed dataset that `inspect` replaces with the rates that it has measured."""


class SeqbinAudioDataset(Divisible, BatchDataset, Displayed):
    """This dataset gives utterances from manifests, shards or audio files.

    A sample is a dict of `audio` (float32), `sample_rate`, and `text` if the corpus has any.
    `durations` has the seconds of each sample, for `BucketBatchSampler`. `a + b` joins datasets.

    Args:
        source: A manifest, a `.seqbin` file, a tar archive, an `.arrow` file, a folder or glob of
            these or of audio files, or a list. Each may be a URL. It may also be an iterable of
            dicts, each like a manifest's line.

            It may be a Hugging Face `Dataset` or `DatasetDict`, or the folder of `save_to_disk`.
            Their audio is read where it lies, in the rows and the order that `select`, `filter` and
            `shuffle` left, and at the `sampling_rate` of its `Audio` feature. What a `Dataset` has
            only in memory is copied to a temporary file. A remote Arrow file is fetched whole once,
            to index it. A `ClassLabel` gives its number, or its name if it is the text.

            It may be a lhotse `CutSet`, whose cuts may be speed-perturbed or resampled. A manifest
            of supervisions gives a sample for each, and needs its recordings beside it, under the
            same name with "recordings" for "supervisions".
        split: The split of a corpus's folder or a `DatasetDict` to read, such as `"train"`, or a
            list of them. A source that has several is refused without it.
        root: Where a manifest's relative paths start. By default its folder, or the working folder
            if none is there.
        sample_rate: Resample to this rate, in Hz. By default audio keeps the rate that it is stored
            at, and a batch of mixed rates is an error.
        mono: Average the channels, for `[time]`. Otherwise audio is `[channels, time]`.
        channels_first: If false, audio that isn't mono is `[time, channels]`.
        crop: Give a random piece of this many seconds, drawn from torch's stream, and decode no
            more than that. Shorter audio comes whole. Samples then have no `text`, unless `fields`
            names it.
        short: With `crop`, bring shorter audio to the full length. `"repeat"` plays it again from
            its start, and `"pad"` adds silence, which then counts as audio. Labels of frames
            and `"segments"` don't repeat, so take `"pad"` with those.
        window: Give each recording as consecutive windows of this many seconds, of which the last
            may be shorter. A sample's `text` joins the segments that lie wholly within it, in the
            order of their starts. Its audio may have more words than that, but never fewer.

            Lines that are segments of one recording are gathered, for each channel that they name,
            and the windows cover all of it, even what no line describes. A line that lists its own
            segments is cut by itself: a lhotse cut that isn't trimmed to a supervision, or a line
            whose `segments` are dicts with `start`, `end` and `text`. So is a whole file, which is
            refused if it has an untimed text and outlasts a window. `pack` makes each line a
            recording, so nothing is gathered in a packed corpus, but its lines keep their lists.

            A field on which a recording's segments differ is None, and `column()` refuses it, since
            a split by it would leak. `missing_text="drop"` leaves out the windows that touch a line
            without a text. Windows are cut after `speed`, and before `crop`, which their segments
            and text then follow.
        stride: The seconds from one window's start to the next. By default it is `window`.
        speed: Factors such as `(0.9, 1, 1.1)`. Each utterance is then a sample at each, with pitch
            and tempo changed: first all at the first speed, then all at the next. `durations`
            follows, and the id stays. To split a corpus, give this to `subset()` instead.
        min_duration: Leave out samples of fewer seconds than this, at their speed and before any
            crop.
        max_duration: Leave out samples of more seconds than this, likewise.
        raw_sample_rate: The rate of seqbin entries that have no header, unless their lines give
            one.
        transform: A function that maps a sample to a sample, or a list of them, which are applied
            in order.
        fields: More of the manifest's fields to put in each sample. Every source has `"id"`.
            lhotse's cuts have `"supervisions"`: a list of dicts with `start` and `end`, in seconds
            from the start of the cut, and any `text` and `speaker`. Those times don't follow `crop`
            or `speed`, so they need the same further fields as `array_fields` do.

            `"audio.file"` is the path of the audio's file, or `ARCHIVE#MEMBER`, or `NAME.seqbin_K`.
            `"audio.start"` is the second of that file at which the sample starts, after any crop,
            and `"audio.speed"` is its speed. So second t of a sample is `start + t * speed` of its
            file. In a packed corpus that file is the entry, and `"origin"` names the one before.

            With `window`, `"segments"` is a list of dicts with `start`, `end`, `text`, `whole` and
            the segment's own values of the manifest's `fields`. They are timed from the sample's
            start, at its speed. One that crosses an edge isn't `whole`, and its times lie outside.
        audio_fields: More of the manifest's fields that hold audio, which are cut and resampled as
            `audio` is.
        array_fields: The manifest's fields that hold arrays, such as tokens or features, which
            samples get as tensors. A value is the path of a `.npy` file, a list of numbers or of
            such lists, or one of lhotse's stored arrays, of which a cut gets its own frames. In a
            tar archive, `"codes"` stands for `KEY.codes.npy`. Integers come as int64. Floats keep
            their type in files, and are float32 in lists. A line that lacks one gives None. With
            these fields the source needs no audio, and `columns={"audio": None}` leaves out any
            that it has. They always come whole, so with `crop` or `window` `fields` must have
            `"audio.start"`, and with `speed` `"audio.speed"`, by which a transform can take their
            frames. That start is in the audio's file, even if an array is of a segment. lhotse's
            compressed arrays need the package `lilcom`.
        columns: The manifest's names for any of `audio`, `text`, `id`, `channel`, `duration`,
            `offset` and `end` (seconds), `first_sample` and `end_sample`, where they aren't the
            usual ones. None switches one off.
        missing_text: What becomes of an utterance that has no text where others have. `"drop"`
            leaves it out, and `"empty"` gives it `""`. By default the corpus is refused.
        mmap: False never maps a seqbin, tar or Arrow file, which then adds nothing to a process's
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
        short: Short = None,
        window: float | None = None,
        stride: float | None = None,
        speed: float | Sequence[float] | None = None,
        min_duration: float | None = None,
        max_duration: float | None = None,
        raw_sample_rate: int = 8000,
        transform: Transform = None,
        fields: Sequence[str] = (),
        audio_fields: Sequence[str] = (),
        array_fields: Sequence[str] = (),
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
        array_fields = _names("array_fields", array_fields)
        taken = {*fields, *audio_fields, "text", "id"} & set(array_fields)
        if taken:
            raise ValueError(f"array_fields has {taken.pop()!r}, which is another kind of field.")
        if missing_text not in (None, "drop", "empty"):
            raise ValueError(f"missing_text must be 'drop' or 'empty', not {missing_text!r}.")
        sources = CorpusSources(source, root, checked_splits(split))
        choices = Choices(min_duration=min_duration, max_duration=max_duration)
        choices = choices.changed({"speed": speed, "crop": crop, "short": short})
        window, stride = checked_seconds("window", window), checked_seconds("stride", stride)
        is_windowed = window is not None
        if stride is not None and not is_windowed:
            raise ValueError("stride= is the step between windows. Pass window= too.")
        has_arrays = bool(array_fields)
        check_labels_can_follow(choices, fields, has_arrays=has_arrays, is_windowed=is_windowed)
        self.transform = transform
        stored = manifest_fields(fields, is_windowed=is_windowed)
        roles = Roles(columns, stored, audio_fields, array_fields, is_windowed=is_windowed)
        with paths.opening(storage_options, data_cache, data_cache_bytes):
            index = open_index(sources, roles, raw_sample_rate, store_for(index_cache))
            if not len(index):
                raise DataError(
                    f"{_described(source)} has no utterance. Give a manifest or a shard with at "
                    "least one."
                )
            dropped = dropped_rows(index, missing_text)
            for note in index.notes.values():
                warn(note)
            corpus, windows = Corpus(index, raw_sample_rate, mmap), None
            _check_has_audio(corpus, choices, is_windowed=is_windowed)
            if window is None:
                durations, errors = corpus.durations()
            else:
                corpus.spot_check()
                timelines = Timelines(corpus, roles, stored)
                windows = AudioWindows(corpus, timelines, window, stride or window, choices.speeds)
                durations, errors = windows.durations, timelines.errors
                dropped = None if dropped is None else windows.touching(dropped)
            metadata = Metadata(corpus, fields, roles.fields, windows)
            lengths = {}
            for name, field in corpus.array_fields.items():
                lengths[name], more = field.lengths()
                errors += more
        if errors:
            warn(
                f"{len(errors):,} of {len(index):,} utterances will fail when read. The first: "
                f"{errors[0]}"
            )
        selection = UtteranceSelection(durations, choices, dropped, windows)
        form = AudioForm(sample_rate, mono, channels_first)
        self._core = Utterances(corpus, selection, metadata, form)
        self._durations = None if np.isnan(durations).any() else selection.durations
        self._lengths = {name: lengths[name] for name in array_fields}
        self._check_front_end()

    @property
    def durations(self) -> Array:
        """Seconds for each sample. They guide batching; the decoded length may differ a little.

        A dataset without audio has them only if every line gives one.
        """
        if self._durations is None:
            raise AttributeError(
                "This dataset has no audio and no durations. Batch it by "
                f"lengths({next(iter(self._lengths))!r})."
            )
        return self._durations

    @durations.setter
    def durations(self, seconds: Array) -> None:
        self._durations = seconds

    def lengths(self, name: str | int = 0) -> Array:
        """Return the length of each sample's first axis in one array field, for a sampler.

        No array is read. A sample that lacks the field has length 0.

        Args:
            name: The field's name, or its position in `array_fields`.
        """
        names = list(self._lengths)
        if isinstance(name, Integral) and 0 <= name < len(names):
            name = names[int(name)]
        if name not in self._lengths:
            raise KeyError(
                f"{name!r} is not among this dataset's array_fields, {names}. The lengths of audio "
                "are in durations."
            )
        return self._lengths[str(name)][self._core.rows()]

    def _varied(self, indices: Array, given: dict[str, Any]) -> tuple[Any, Array]:
        if overrides(self, "__getitem__", "__getitems__", "__len__"):
            raise TypeError(
                f"{type(self).__name__} finds its samples in its own way, by indices that "
                "subset(speed=, crop=) would change. Do its work in a transform."
            )
        core, other = self._core, copy.copy(self)
        selection, places = core.selection.varied(indices, given)
        is_windowed = selection.windows is not None
        _check_has_audio(core.corpus, selection.choices, is_windowed=is_windowed)
        check_labels_can_follow(
            selection.choices,
            core.metadata.names,
            has_arrays=bool(self._lengths),
            is_windowed=is_windowed,
        )
        other._core = Utterances(core.corpus, selection, core.metadata, core.form)
        other._durations = None if self._durations is None else selection.durations
        if len(other):
            other._check_front_end()
        return other, places

    def _check_front_end(self) -> None:
        """Raise if a front end comes first and has no audio, or is Whisper's and can't hold it."""
        steps = fused(steps_of(self.transform))
        # Noise and reverberation keep the length.
        first = next((step for step in steps if not isinstance(step, Effect)), None)
        if isinstance(first, MaskedFeatures) and not self._core.corpus.has_audio:
            raise ValueError("The transform computes features from audio, and there is none.")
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
        return len(self._core.selection.durations)

    def __getitem__(self, index: int) -> Any:
        return next(self._samples([index], None, ignore_position))

    def column(self, name: str) -> LazyColumn:
        """Return one field of every sample as a lazy array.

        No audio is read, and `transform` isn't applied.

        Args:
            name: `"text"`, `"id"`, `"audio.file"`, `"audio.start"`, `"audio.speed"`, with `window`
                `"segments"`, or one of `fields`. With `crop`, `"audio.start"` and `"segments"`
                depend on a draw and are refused, and `"text"` is that of the audio before it.
        """
        return self._core.metadata.column(name, self._core.selection)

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
        core, durations = self._core, self._core.selection.durations
        index, choices = core.corpus.index, core.selection.choices
        rows = [("stored in", _storage(index))]
        has_durations = self._durations is not None
        if len(durations):
            if has_durations:
                extremes = f"{durations.min():.2f} to {durations.max():.2f}"
                rows.append(("seconds", f"{extremes}, median {np.median(durations):.2f}"))
            for name in self._lengths:
                lengths = self.lengths(name)
                extremes = f"{lengths.min():,} to {lengths.max():,}"
                rows.append((f"length of {name}", f"{extremes}, {lengths.sum():,} in all"))
            rows.append(("first", core.corpus.where(core.row_of(0))))
            if core.metadata.has_text:
                rows.append(("its text", core.metadata.column("text", core.selection)[0]))
        if core.corpus.has_audio:
            rows.append((RATE_LABEL, _rate_in_words(core.form.rate, index)))
        if choices.speeds != (1,):
            rows.append(("speeds", ", ".join(f"{speed:g}" for speed in choices.speeds)))
        windows = core.selection.windows
        if windows is not None:
            rows.append(("windows", f"{windows.seconds:g} s, every {windows.stride:g} s"))
            rows.append(("segments", f"{windows.segment_count:,}"))
        if choices.crop:
            rows.append(("crop", f"{choices.crop:g} s"))
        if choices.short:
            rows.append(("if shorter", choices.short))
        for reason, count in core.selection.left_out.items():
            if count:
                rows.append(("left out", f"{count:,} {reason}"))
        rows.append(("kernels", extension.describe()))
        amounts = counted(len(self), "utterance" if windows is None else "window")
        if has_durations:
            amounts += f", {durations.sum() / 3600:,.2f} hours"
        return Summary(f"{type(self).__name__}: {amounts}", (), rows)


def _check_has_audio(corpus: Corpus, choices: Choices, *, is_windowed: bool) -> None:
    if not corpus.has_audio and (is_windowed or choices.crop or choices.speeds != (1,)):
        raise ValueError(
            "crop=, window= and speed= change audio, and this corpus has none. Cut its arrays in a "
            "transform."
        )


def _rate_in_words(rate: int | None, index: CorpusIndex) -> str:
    if rate:
        return f"{rate:,} Hz"
    return "as the source asks" if "rate" in index.times else "as stored"


def _storage(index: CorpusIndex) -> str:
    """Say how many files of each kind hold a corpus's audio and arrays."""
    containers, loose = dict[str, ContainerFile](), 0
    for one in (index, *index.array_fields.values()):
        containers |= {place.path: place for place in one.places if not isinstance(place, Folder)}
        loose += int((np.asarray(one.entry)[one.recordings()] == 0).sum())
    counts = Counter(map(_container_kind, containers.values()))
    counts["loose file"] = loose
    kinds = [counted(count, kind) for kind, count in counts.items() if count]
    return ", ".join(kinds) or "the index"


def _container_kind(container: ContainerFile) -> str:
    if container.is_seqbin:
        return "seqbin file"
    if container.original:
        return "temporary file"
    extension = os.path.splitext(container.path)[1].lower()
    return _CONTAINER_KINDS.get(extension, "tar archive")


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
