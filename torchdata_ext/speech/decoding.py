"""From a row of a corpus to its audio in the form that was asked for: as a tensor, or straight into a padded batch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from torchdata_ext.audio import wav
from torchdata_ext.audio.formats import Encoded, one_channel
from torchdata_ext.audio.recording import Cut, Damaged
from torchdata_ext.audio.wav import Pcm
from torchdata_ext.compose import fetch, unpadded
from torchdata_ext.compose.batch_dataset import NO_SAMPLE, OnSample, Pending
from torchdata_ext.core.arrays import Array
from torchdata_ext.kernels import extension
from torchdata_ext.kernels.features import Extractor
from torchdata_ext.kernels.pcm import MEAN
from torchdata_ext.speech.corpus import Corpus, Sized, UtterancePlace
from torchdata_ext.speech.masks import DrawnMasks, MaskedFeatures
from torchdata_ext.speech.request import Take

_FLOAT32 = np.dtype(np.float32)


class AudioForm(NamedTuple):
    """The form of a dataset's audio is its rate, or None to keep the stored one, and what becomes of its channels."""

    rate: int | None
    mono: bool
    channels_first: bool


def as_tensor(corpus: Corpus, form: AudioForm, row: int, take: Take) -> tuple[torch.Tensor, int, int]:
    """Return a row's audio, its rate and its frames."""
    audio, rate = _decoded(corpus, form, row, take, corpus.clip(row, _piece(take)))
    return torch.from_numpy(audio), rate, audio.shape[-form.channels_first]


def _piece(take: Take) -> Cut | None:
    return None if take.crop is None else take.piece


def _decoded(corpus: Corpus, form: AudioForm, row: int, take: Take, clip: Sized | Encoded) -> tuple[Array, int]:
    corpus.expect(clip)
    if form.mono and not isinstance(clip, Encoded):
        audio, rate = np.empty(clip.frames, _FLOAT32), clip.rate
        clip.read_into(audio, MEAN)
    else:
        audio, rate = corpus.decode(row, clip, _piece(take))
        audio = one_channel(audio, MEAN) if form.mono else audio
    audio = take.finish(audio, rate)
    return np.ascontiguousarray(audio.T if form.channels_first else audio), take.rate or rate


class _Resampled(NamedTuple):
    """This is the mean of a clip's channels, at another rate or speed. It is decoded only when it is needed."""

    clip: Sized
    take: Take

    def floats(self) -> Array:
        return self.take.finish(_briefly(self.clip), self.clip.rate)


class DirectBatch:
    """A direct batch gives audio or features that are written only once the padded batch is there to take them.

    Args:
        features: What to make of the audio. With None, the batch gets audio.
        count: The number of samples in the batch.
    """

    def __init__(
        self, corpus: Corpus, form: AudioForm, features: MaskedFeatures | None, count: int, on_sample: OnSample
    ) -> None:
        self._corpus, self._form, self._features, self._on_sample = corpus, form, features, on_sample
        self._streamed_from = extension.STREAM_FROM // max(count, 1)
        self.key = "audio" if features is None else features.key

    def pending(self, row: int, take: Take, position: int, place: UtterancePlace) -> tuple[Pending, int, int]:
        """Return a row's value, its rate and its frames. Audio whose length isn't known beforehand is decoded now."""
        form, features, clip = self._form, self._features, self._corpus.clip(row, _piece(take))
        self._corpus.expect(clip)
        audio: Sized | _Resampled | Array
        shape: tuple[int, ...]
        if not isinstance(clip, Encoded) and not take.resamples(clip.rate):
            audio, frames, rate = clip, clip.frames, clip.rate
            shape = (frames,) if form.mono else (clip.channels, frames)[:: 1 if form.channels_first else -1]
            write = functools.partial(self._write_audio, clip)
        elif not isinstance(clip, Encoded) and form.mono:
            audio, frames, rate = _Resampled(clip, take), take.frames(clip.frames, clip.rate), take.rate or clip.rate
            shape, write = (frames,), functools.partial(_copy, audio)
        else:
            audio, rate = _decoded(self._corpus, form, row, take, clip)
            shape, frames, write = audio.shape, audio.shape[-form.channels_first], functools.partial(_copy, audio)
        length = None
        if features is not None:
            extractor, masks = features.extractor(rate), features.draw()
            length = extractor.unpadded_length(frames)
            shape, write = extractor.shape(frames), functools.partial(self._write_features, extractor, audio, masks)
        pending = Pending(shape, _FLOAT32, functools.partial(self._fill, write, row, position, place))
        return unpadded.marked(pending, length), rate, frames

    def _write_audio(self, clip: Sized, out: Array) -> None:
        clip.read_into(out.T if self._form.channels_first else out, MEAN, out.nbytes >= self._streamed_from)

    def _fill(self, write: Callable[[Array], None], row: int, position: int, place: UtterancePlace, out: Array) -> None:
        self._on_sample(position)
        fetch.mark(*place)
        try:
            write(out)
        except Damaged as problem:
            raise self._corpus.error(row, problem) from None
        self._on_sample(NO_SAMPLE)

    def _write_features(
        self, extractor: Extractor, audio: Sized | _Resampled | Array, masks: list[DrawnMasks], out: Array
    ) -> None:
        """Fill `out` with the masked features of floats, or of a clip's mean channel."""
        dense = out if out.flags.c_contiguous else np.empty(out.shape, _FLOAT32)  # It may be padded on another axis.
        if isinstance(audio, np.ndarray):
            extractor.from_floats(audio, dense)
        elif isinstance(audio, _Resampled):
            extractor.from_floats(audio.floats(), dense)
        elif isinstance(audio, Pcm) and audio.channels == 1 and extractor.is_compiled(dtype := audio.dtype):
            audio.run(lambda samples: extractor.from_stored(samples, dtype, dense))
        else:
            extractor.from_floats(_briefly(audio), dense)
        assert self._features is not None
        self._features.mask(dense, masks)
        if dense is not out:
            out[...] = dense


def _copy(audio: _Resampled | Array, out: Array) -> None:
    out[...] = audio if isinstance(audio, np.ndarray) else audio.floats()


def _briefly(clip: Sized) -> Array:
    """Return the mean of a clip's channels, in memory that this thread's next call takes back."""
    floats = wav.decoded.take(4 * clip.frames).view(_FLOAT32)
    clip.read_into(floats, MEAN)
    return floats
