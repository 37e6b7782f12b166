"""`plot`, and its drawings of speech, of lengths and of a loader's timeline."""

import io
import wave
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchdata_ext.batching.buckets import BucketBatchSampler
from torchdata_ext.core.display import shorten
from torchdata_ext.core.summary import escaped
from torchdata_ext.loader.dataloader import DataLoader
from torchdata_ext.loader.history import history_of
from torchdata_ext.plots.arrays import draw_samples
from torchdata_ext.plots.picture import BLUE, ORANGE, Picture, as_base64, new_figure, set_title
from torchdata_ext.plots.samples import Numbered, samples_of
from torchdata_ext.speech.features import LogSpectrogram

_MAX_SECONDS = 60  # Of each player, since notebooks store the audio.


def plot(subject: Any, *, indices: Sequence[int] | None = None) -> Picture:
    """Draw a sample, a batch, a dataset, a sampler or a loader.

    The picture shows itself in a notebook, and has a matplotlib `figure`.

    Of each sample it draws the largest array or encoded image. Up to three more go beside that:
    those of the same height and width, such as its labels, and other colour images.

    Shapes tell a batch from a sample. Where they mislead, `plot([sample])` takes it as one sample,
    and `indices` takes it as a batch.

    Args:
        subject: A sample, a batch or a dataset, or `dataset.column(name)` for one key; a
            `BucketBatchSampler`, for its lengths and buckets; or our `DataLoader`, for the timeline
            of its latest batches.
        indices: Which samples of a dataset or a batch to show, at most 16. By default four from all
            over it.
    """
    if isinstance(subject, BucketBatchSampler):
        return _lengths(subject)
    if isinstance(subject, DataLoader):
        return _timeline(subject)
    samples = samples_of(subject, indices)
    _, first = samples[0]
    is_speech = isinstance(first, Mapping) and {"audio", "sample_rate"} <= set(first)
    return _speech(samples) if is_speech else draw_samples(subject, samples)


def _speech(samples: list[Numbered]) -> Picture:
    """Draw each utterance's waveform beside its spectrogram."""
    figure, grid = new_figure(1.5 * len(samples) + 0.3, len(samples), 2)
    players = []
    for (left, right), (index, sample) in zip(grid, samples, strict=True):
        rate = int(sample["sample_rate"])
        audio = torch.as_tensor(sample["audio"]).detach().float().cpu()
        if audio.ndim == 2:  # The shorter axis is that of the channels.
            audio = audio.mean(int(np.argmin(audio.shape)))
        if "audio_lengths" in sample:  # The rest is a batch's padding.
            audio = audio[: int(sample["audio_lengths"])]
        audio = audio[: _MAX_SECONDS * rate]
        caption = str(sample.get("text", ""))
        if index is not None:
            caption = f"{index}: {caption}"
        left.plot(np.arange(len(audio)) / rate, audio.numpy(), color=BLUE, linewidth=0.4)
        set_title(left, shorten(caption, 60))
        spectrum = LogSpectrogram()({"audio": audio, "sample_rate": rate})["features"].numpy().T
        extent = (0, max(len(audio), 1) / rate, 0, rate / 2000)
        right.imshow(
            spectrum,
            origin="lower",
            aspect="auto",
            extent=extent,
            vmin=spectrum.max() - 16,
            cmap="magma",
        )
        right.set_ylabel("kHz")
        players.append(_player(audio, rate, caption))
    for axes in grid[-1]:
        axes.set_xlabel("seconds")
    return Picture(figure, players)


def _player(audio: torch.Tensor, rate: int, caption: str) -> str:
    """Return the HTML of a player that holds the audio."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((audio.clamp(-1, 1) * 32767).short().numpy().tobytes())
    source = f"data:audio/wav;base64,{as_base64(file)}"
    player = f'<audio controls style="vertical-align:middle" src="{source}"></audio>'
    return f"<p>{player} {escaped(caption)}</p>"


def _lengths(sampler: BucketBatchSampler) -> Picture:
    figure, ((axes,),) = new_figure(3)
    lengths, edges = sampler._core.lengths, np.array(sampler.boundaries)
    if lengths.ndim == 2:  # Of two lengths, the first is shown.
        lengths, edges = lengths[:, 0], np.unique(edges[:, 0])
    axes.hist(lengths, bins=120, color=BLUE, label="samples")
    axes.vlines(
        edges,
        0,
        1,
        ORANGE,
        linewidth=0.8,
        label="bucket edges",
        transform=axes.get_xaxis_transform(),
    )
    axes.set(xlabel="length", ylabel="samples")
    axes.legend()
    set_title(axes, sampler._summary().title)
    return Picture(figure)


def _timeline(loader: DataLoader[Any]) -> Picture:
    """Draw when each worker loaded its latest batches, and when the training loop waited."""
    meter = history_of(loader).meter
    moments = np.array(meter.timeline)
    if not len(moments):
        raise ValueError("This loader has delivered no batch yet. Iterate it first.")
    # A row has the worker, and then the start and stop of loading and of waiting.
    workers = moments[:, 0]
    times = (moments[:, 1:] - moments[:, 1:].min()) * 1e3
    count = 0
    if loader.num_workers:
        count = max(meter.read().num_workers, int(workers.max()) + 1)  # A pool may shrink.
    names = [f"worker {k}" for k in range(count)] or ["loading"]
    figure, ((axes,),) = new_figure(1.4 + 0.3 * len(names))
    for lane in range(len(names)):
        spans = [(start, stop - start) for start, stop in times[workers == lane, :2]]
        axes.broken_barh(spans, (lane - 0.4, 0.8), color=BLUE, edgecolor="white", linewidth=0.3)
    waits = [(start, stop - start) for start, stop in times[:, 2:]]
    axes.broken_barh(waits, (len(names) - 0.4, 0.8), color=ORANGE)
    axes.set_yticks(range(len(names) + 1), [*names, "loop waits"])
    axes.set(xlabel="ms", ylim=(len(names) + 0.6, -0.6))
    waited = f"{meter.read().wait_share:.0%}"
    set_title(axes, f"The last {len(moments)} batches. The loop waited {waited} of the epoch.")
    return Picture(figure)
