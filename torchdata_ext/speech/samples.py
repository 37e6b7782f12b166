"""Making a batch's samples, whose audio is a tensor or is written straight to the padded batch."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchdata_ext.audio.recording import Damaged
from torchdata_ext.compose import fetch, unpadded
from torchdata_ext.compose.batch_dataset import NO_SAMPLE, OnSample, Pending, takes_pending
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.once import Once
from torchdata_ext.core.warning import warn
from torchdata_ext.kernels import extension
from torchdata_ext.speech.arrays import ArrayField
from torchdata_ext.speech.corpus import Corpus
from torchdata_ext.speech.locations import UtterancePlace
from torchdata_ext.speech.masks import DrawnMasks, MaskedFeatures, SampleTransform, fused
from torchdata_ext.speech.metadata import Metadata
from torchdata_ext.speech.request import SLACK, AudioForm, AudioRequest, Crop, margin
from torchdata_ext.speech.selection import Excerpt, UtteranceSelection

_FLOAT32 = np.dtype(np.float32)


class DirectBatch:
    """A direct batch gives audio or features that are written once the padded batch is there.

    Args:
        features: What to make of the audio. With None, the batch gets audio.
        rows: Those of the batch's samples.
    """

    def __init__(
        self,
        corpus: Corpus,
        features: MaskedFeatures | None,
        rows: list[int],
        on_sample: OnSample,
    ) -> None:
        self._corpus, self._features, self._on_sample = corpus, features, on_sample
        self._rows, self._unfilled = rows, set(range(len(rows)))
        self._streamed_from = extension.STREAM_FROM // max(len(rows), 1)
        self.key = "audio" if features is None else features.key

    def pending(self, request: AudioRequest, position: int, place: UtterancePlace) -> Pending:
        """Return the value of the sample at this position in the batch."""
        request.prepare()
        masks = [] if self._features is None else self._features.draw()
        fill = functools.partial(self._fill, request, masks, position, place)
        if self._features is None:
            return Pending(request.shape, _FLOAT32, fill)
        extractor = self._features.extractor(request.rate)
        pending = Pending(extractor.shape(request.frames), _FLOAT32, fill)
        return unpadded.marked(pending, extractor.unpadded_length(request.frames))

    def _fill(
        self,
        request: AudioRequest,
        masks: list[DrawnMasks],
        position: int,
        place: UtterancePlace,
        out: Array,
    ) -> None:
        self._on_sample(position)
        fetch.mark(*place)
        try:
            if self._features is None:
                request.read_into(out, out.nbytes >= self._streamed_from)
            else:
                _write_features(self._features, request, masks, out)
        except Damaged as problem:
            raise self._corpus.error(self._rows[position], problem) from None
        self._on_sample(NO_SAMPLE)
        self._unfilled.discard(position)
        if not self._unfilled:
            _end_batch(self._corpus, self._rows, self._on_sample)


def _end_batch(corpus: Corpus, rows: list[int], on_sample: OnSample) -> None:
    """Check the files that a batch was read from. No single sample is to blame for a change."""
    try:
        corpus.end_batch(rows)
    except DataError:
        on_sample(NO_SAMPLE)
        fetch.unmark()
        raise


def _write_features(
    features: MaskedFeatures,
    request: AudioRequest,
    masks: list[DrawnMasks],
    out: Array,
) -> None:
    # The batch may be padded on another axis than time.
    dense = out if out.flags.c_contiguous else np.empty(out.shape, _FLOAT32)
    request.features_into(dense, features.extractor(request.rate))
    features.mask(dense, masks)
    if dense is not out:
        out[...] = dense


class Utterances:
    """These are a speech dataset's samples: a `selection` of a `corpus`'s rows, in some `form`."""

    def __init__(
        self,
        corpus: Corpus,
        selection: UtteranceSelection,
        metadata: Metadata,
        form: AudioForm,
    ) -> None:
        self.corpus, self.selection, self.metadata, self.form = corpus, selection, metadata, form
        self._once_too_long = Once()

    def row_of(self, index: int) -> int:
        """Return a sample's row in the corpus."""
        return self.selection.locate(np.array([index]))[0].row

    def rows(self) -> Array:
        """Return every sample's row in the corpus."""
        return self.selection.rows()

    def piece(self, index: int, form: AudioForm, crop: Crop | None) -> Array:
        """Decode a piece of a sample's audio, in another form and crop than the dataset's own."""
        (excerpt,) = self.selection.locate(np.array([index]))
        self.corpus.begin_batch([excerpt.row], crop is not None or excerpt.window is not None)
        audio = _audio(self.corpus, excerpt, form, crop)
        self.corpus.end_batch([excerpt.row])
        return audio

    def samples(
        self,
        indices: Array,
        transforms: Sequence[SampleTransform],
        rates: dict[int, str],
        collate_fn: object,
        on_sample: OnSample,
    ) -> Iterator[Any]:
        """Begin a batch, and return its samples, each of which is made when it is asked for.

        Args:
            rates: The rate of the batch's samples so far, with the place of one of them.
        """
        corpus, steps = self.corpus, fused(transforms)
        excerpts = self.selection.locate(indices)
        rows = [excerpt.row for excerpt in excerpts]
        is_cut = self.selection.choices.crop is not None or self.selection.windows is not None
        corpus.begin_batch(rows, is_cut)
        if not corpus.has_audio:
            return self._without_audio(excerpts, steps, on_sample)
        direct = self._direct_batch(steps, collate_fn, rows, on_sample)

        def each_sample() -> Iterator[Any]:
            longest, longest_at, last = 0.0, 0, len(rows) - 1
            for position, row in enumerate(rows):
                on_sample(position)
                sample, seconds = self._sample(excerpts[position], direct, position)
                if seconds > longest:
                    longest, longest_at = seconds, position
                rate = sample["sample_rate"]
                if direct is None:
                    if position == last:
                        _end_batch(corpus, rows, on_sample)
                    sample, rate = _transformed(sample, rate, steps, corpus.place(row))
                if rate not in rates:
                    rates[rate] = corpus.where(row)
                    _check_one_rate(rates, on_sample)
                # Before the last sample, since a sum asks for nothing after it.
                if position == last and collate_fn is not None:
                    self._check_budget(indices, longest_at, longest)
                yield sample

        return each_sample()

    def _without_audio(
        self, excerpts: list[Excerpt], steps: list[SampleTransform], on_sample: OnSample
    ) -> Iterator[Any]:
        for position, excerpt in enumerate(excerpts):
            on_sample(position)
            sample: Any = {}
            for name, field in self.corpus.array_fields.items():
                sample[name] = _field_array(field, excerpt.row)
            if position == len(excerpts) - 1:
                _end_batch(self.corpus, [one.row for one in excerpts], on_sample)
            self.metadata.fill(sample, excerpt)
            for step in steps:
                sample = step(sample)
            yield sample

    def _direct_batch(
        self,
        steps: list[SampleTransform],
        collate_fn: object,
        rows: list[int],
        on_sample: OnSample,
    ) -> DirectBatch | None:
        """Return what writes to the padded batch, or None if a user's code must see the samples."""
        if not takes_pending(collate_fn):
            return None
        if not steps:
            return DirectBatch(self.corpus, None, rows, on_sample)
        if len(steps) == 1 and isinstance(steps[0], MaskedFeatures) and self.form.mono:
            return DirectBatch(self.corpus, steps[0], rows, on_sample)
        return None

    def _sample(
        self,
        excerpt: Excerpt,
        direct: DirectBatch | None,
        position: int,
    ) -> tuple[Any, float]:
        """Return a sample as it is before any of the user's transforms, and its seconds."""
        corpus, choices, row, crop = self.corpus, self.selection.choices, excerpt.row, None
        if choices.crop is not None:
            draw = torch.rand((), dtype=torch.float64, device="cpu").item()
            crop = Crop(choices.crop, draw, choices.short)
        place = corpus.place(row)
        fetch.mark(*place)
        sample: dict[str, Any]
        try:
            request = _request(corpus, excerpt, self.form, crop)
            if direct is None:
                sample = {"audio": torch.from_numpy(request.read())}
            else:
                sample = {direct.key: direct.pending(request, position, place)}
        except Damaged as problem:
            raise corpus.error(row, problem) from None
        sample["sample_rate"] = request.rate
        self.metadata.fill(sample, excerpt, None if crop is None else request)
        for name, field in corpus.audio_fields.items():
            form = self.form._replace(rate=request.rate)  # A sample has only one rate.
            sample[name] = None
            if field.has(row):
                sample[name] = torch.from_numpy(_audio(field, excerpt, form, crop))
        for name, arrays in corpus.array_fields.items():
            sample[name] = _field_array(arrays, row)
        return sample, request.frames / request.rate

    def _check_budget(self, indices: Array, position: int, seconds: float) -> None:
        """Warn if a batch's longest audio makes it far larger than a sampler could have known."""
        durations, index = self.selection.durations, indices.item(position)
        if seconds <= durations.item(index) + SLACK:
            return
        planned = durations[indices].max()
        if seconds > planned + margin(planned) and self._once_too_long.take():
            warn(
                f"{self.corpus.where(self.row_of(index))} lasts {seconds:.2f} s, but its duration "
                f"is given as {durations[index]:.2f} s. Its batch takes "
                f"{seconds * len(indices):,.1f} s in place of {planned * len(indices):,.1f} s, and "
                "may pass its sampler's budget. `torchdata-ext verify` lists such lines, and "
                "`pack` writes exact durations."
            )


def _request(corpus: Corpus, excerpt: Excerpt, form: AudioForm, crop: Crop | None) -> AudioRequest:
    window = None if excerpt.window is None else excerpt.window.bounds
    return corpus.request(excerpt.row, form, excerpt.speed, crop, window)


def _audio(corpus: Corpus, excerpt: Excerpt, form: AudioForm, crop: Crop | None) -> Array:
    corpus.mark(excerpt.row)
    try:
        return _request(corpus, excerpt, form, crop).read()
    except Damaged as problem:
        raise corpus.error(excerpt.row, problem) from None


def _field_array(field: ArrayField, row: int) -> torch.Tensor | None:
    """Return a row of an array field, or None if its line has none."""
    if not field.has(row):
        return None
    field.mark(row)
    try:
        return torch.from_numpy(field.read(row))
    except Damaged as problem:
        raise field.error(row, problem) from None


def _transformed(
    sample: Any, rate: int, steps: list[SampleTransform], place: UtterancePlace
) -> tuple[Any, int]:
    """Return a sample after these steps, and its rate, which they may change."""
    for step in steps:
        fetch.mark(*place)  # The step before may have read a noise or a room.
        sample = step(sample)
        if isinstance(sample, Mapping):
            rate = int(sample.get("sample_rate", rate))
    return sample, rate


def _check_one_rate(rates: dict[int, str], on_sample: OnSample) -> None:
    if len(rates) > 1:
        on_sample(NO_SAMPLE)  # No single sample is to blame, so none may be skipped for it.
        fetch.unmark()
        examples = " and ".join(f"{rate} Hz in {place}" for rate, place in rates.items())
        remedy = "Set sample_rate= to resample."
        raise ValueError(f"This batch mixes sample rates: {examples}. {remedy}")
