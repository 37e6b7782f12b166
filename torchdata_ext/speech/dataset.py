"""Utterances from manifests, seqbin files and audio files."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from torchdata_ext.core import fetch
from torchdata_ext.core.batches import (
    NO_SAMPLE,
    BatchDataset,
    OnSample,
    Pending,
    checked_indices,
    ignore_position,
    takes_pending,
)
from torchdata_ext.core.display import progress
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.files import OpenFile, OpenFiles
from torchdata_ext.core.memory import Array
from torchdata_ext.core.paths import PathLike, find_files
from torchdata_ext.speech.clips import Compressed, Pcm, Span, open_clip
from torchdata_ext.speech.index import LOOSE, Index
from torchdata_ext.speech.manifest import read_manifest
from torchdata_ext.speech.wav import Damaged

Sample = dict[str, Any]

_FLOAT32 = np.dtype(np.float32)


class SeqbinAudioDataset(BatchDataset):
    """Speech from a manifest or from seqbin files.

    A sample is a dict of `audio` (float32), `sample_rate`, and `text` if the corpus has any.

    Args:
        source: A manifest, a `.seqbin` file, a folder or glob of these, or a list.
        root: Where a manifest's relative paths start. By default its folder, then the working folder.
        sample_rate: Resample to this rate.
        mono: Average the channels, for `[time]`. Otherwise audio is `[channels, time]`.
        channels_first: If false, audio that isn't mono is `[time, channels]`.
        min_duration, max_duration: Leave out utterances beyond these seconds.
        raw_sample_rate: The rate of seqbin entries that have no header.
        transform: Maps a sample to a sample.
        fields: More of the manifest's fields to put in each sample.
    """

    __module__ = "torchdata_ext"

    def __init__(
        self,
        source: PathLike | Iterable[PathLike],
        *,
        root: PathLike | None = None,
        sample_rate: int | None = None,
        mono: bool = True,
        channels_first: bool = True,
        min_duration: float | None = None,
        max_duration: float | None = None,
        raw_sample_rate: int = 8000,
        transform: Callable[[Sample], Any] | None = None,
        fields: Sequence[str] = (),
    ) -> None:
        self._rate, self._raw_rate = sample_rate, raw_sample_rate
        self._mono, self._channels_first = mono, channels_first
        self.transform = transform
        self._files = OpenFiles()
        self._index = index = Index([fields] if isinstance(fields, str) else fields)
        for path in find_files(source, lambda name: name.endswith(".seqbin"), "seqbin files"):
            if path.lower().endswith(".seqbin"):
                index.add_seqbin(path)
            else:
                folders = [os.path.dirname(path), os.getcwd()] if root is None else [os.path.abspath(root)]
                index.add_rows(read_manifest(path, index.field_names), path, folders)
        durations = np.array(index.durations)
        for row in progress(np.flatnonzero(np.isnan(durations)).tolist(), "Reading durations", "utterance"):
            durations[row] = self._measure(row)
        self._rows = np.flatnonzero((durations >= (min_duration or 0)) & (durations <= (max_duration or np.inf)))
        self.durations: Array = durations[self._rows]
        """Seconds for each sample. They guide batching; the decoded length may differ a little."""

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._samples([index], None, ignore_position)[0]

    def _samples(self, indices: Sequence[int], collate_fn: object, on_sample: OnSample) -> list[Any]:
        rows = self._rows[checked_indices(indices, len(self))].tolist()
        for number in {self._index.container[row] for row in rows} - {LOOSE}:
            self._index.containers[number].stamp.check()
        defer = self.transform is None and takes_pending(collate_fn)
        samples = []
        for position, row in enumerate(rows):
            on_sample(position)
            with self._reading(row):
                clip = self._clip(row)
                if defer and isinstance(clip, Pcm) and self._is_ready(clip):
                    fill = functools.partial(self._fill, clip, row, on_sample, position)
                    audio, rate = Pending((clip.frames,), _FLOAT32, fill), clip.rate
                else:
                    audio, rate = self._decode(clip, row)
            sample = self._sample(row, audio, rate)
            samples.append(sample if self.transform is None else self.transform(sample))
        return samples

    def _is_ready(self, clip: Pcm) -> bool:
        """Whether the samples need nothing but converting."""
        return self._mono and clip.channels == 1 and self._rate in (None, clip.rate)

    def _fill(self, clip: Pcm, row: int, on_sample: OnSample, position: int, out: Array) -> None:
        on_sample(position)
        with self._reading(row):
            clip.read_into(out)
        on_sample(NO_SAMPLE)

    def _sample(self, row: int, audio: Any, rate: int) -> Sample:
        index = self._index
        sample = {"audio": audio, "sample_rate": rate}
        if index.has_text:
            sample["text"] = index.texts[row]
        if index.field_names:
            sample.update(zip(index.field_names, json.loads(index.fields[row]), strict=True))
        return sample

    @contextlib.contextmanager
    def _reading(self, row: int) -> Iterator[None]:
        index = self._index
        if index.container[row] == LOOSE:
            place = index.paths[row], "utterance", row + 1
        else:
            place = index.containers[index.container[row]].stamp.path, "utterance", index.entry[row]
        fetch.mark(*place)
        try:
            yield
        except Damaged as error:
            raise DataError("{}, {} {}: {}. Replace it, or leave it out.".format(*place, error)) from None

    def _clip(self, row: int) -> Pcm | Compressed:
        index = self._index
        if index.container[row] == LOOSE:
            path = index.paths[row]
            span = Span(functools.partial(OpenFile, path), 0, os.path.getsize(path), False)
        else:
            stamp, offsets = index.containers[index.container[row]]
            start, stop = offsets[index.entry[row] - 1 : index.entry[row] + 1].tolist()
            span = Span(functools.partial(self._files.get, stamp), start, stop - start, True)
        clip = open_clip(span, self._raw_rate)
        return clip.part(*self._segment(row, clip.frames, clip.rate)) if isinstance(clip, Pcm) else clip

    def _segment(self, row: int, frames: int, rate: int) -> tuple[int, int]:
        """The first frame and the count. Only a line with an offset is cut."""
        offset, duration = self._index.offsets[row], self._index.durations[row]
        if math.isnan(offset):
            return 0, frames
        first = round(offset * rate)
        if first > frames:
            raise Damaged(f"the segment starts at {offset} s, but the audio ends at {frames / rate:.3f} s")
        return first, frames - first if math.isnan(duration) else min(frames - first, round(duration * rate))

    def _measure(self, row: int) -> float:
        with self._reading(row):
            clip = self._clip(row)
            if isinstance(clip, Pcm):
                return clip.frames / clip.rate
            return max(0, clip.seconds() - np.nan_to_num(self._index.offsets[row]))

    def _decode(self, clip: Pcm | Compressed, row: int) -> tuple[Any, int]:
        if isinstance(clip, Pcm):
            audio, rate = clip.read(), clip.rate
        else:
            audio, rate = clip.decode()
            first, count = self._segment(row, len(audio), rate)
            audio = audio[first : first + count]
        if self._mono:
            audio = audio[:, 0] if audio.shape[1] == 1 else audio.mean(axis=1)
        if self._rate not in (None, rate):
            import soxr

            audio, rate = soxr.resample(audio, rate, self._rate), self._rate
        return torch.from_numpy(np.ascontiguousarray(audio.T if self._channels_first else audio)), rate
