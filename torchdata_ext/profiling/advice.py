"""What to change, and about what that would gain, from the costs of a dataset's lines."""

import math
import os
import statistics
from typing import Any

import torch

from torchdata_ext.caching.cached import Cached
from torchdata_ext.compose.batches import reader_for
from torchdata_ext.compose.nesting import leaves, reads_whole_batches
from torchdata_ext.compose.tree import named_leaves
from torchdata_ext.core.display import counted, size
from torchdata_ext.diagnostics.copying import copied_lists
from torchdata_ext.loader.config import Config
from torchdata_ext.profiling.findings import Findings
from torchdata_ext.system import machine

_WORTH_IT, _MOST_PROMISED = 1.25, 20
# About what it takes to read a sample from `Cached`.
_READ_SECONDS, _READ_BYTES_PER_SECOND = 25e-6, 2e9
_SLOW_BATCH = 2e-3  # Workers gain nothing on a batch that takes fewer seconds.
_CONVERTERS = ("ToTensor", "ToDtype", "ConvertImageDtype", "Normalize")


def advice_for(findings: Findings, config: Config, *, is_loader: bool) -> list[str]:
    """Return a sentence for each change that would help, the greatest gain in speed first."""
    if not (findings.samples and findings.seconds):
        return []
    found = [_caching(findings, config), _concurrency(findings, config)]
    if is_loader:
        found.append(_workers(findings, config))
    gains = sorted((one for one in found if one and one[0] >= _WORTH_IT), reverse=True)
    return [text for _, text in gains] + _bytes_for_floats(findings) + _shared_lists(config)


def _times(gain: float) -> str:
    if gain > _MOST_PROMISED:  # The loader's own work then counts.
        return f"over {_MOST_PROMISED}× as fast"
    return f"about {gain:.0f}× as fast" if gain >= 5 else f"about {gain:.1f}× as fast"


def place_of(file: str, line: int) -> str:
    """Name a line briefly."""
    return f"{os.path.basename(file)}:{line}"


def _caching(findings: Findings, config: Config) -> tuple[float, str] | None:
    parts = leaves(config.dataset, stacks=True)
    if config.iterable or any(isinstance(part, Cached) for part in parts):
        return None
    saved, cut = 0.0, None
    for line in findings.lines.values():
        if line.where.is_collating:
            continue
        if line.draws:
            cut = line
            break
        saved += line.seconds
    sample_bytes = findings.nbytes / findings.samples
    if cut is not None and any(cut.live_bytes):
        sample_bytes = statistics.fmean(cut.live_bytes)
    share = saved / findings.seconds
    reading = _READ_SECONDS + sample_bytes / _READ_BYTES_PER_SECOND
    gain = 1 / (1 - share + reading * findings.samples / findings.seconds)
    if cut is None:
        what = (
            "No line of the dataset draws random numbers, so Cached(dataset) would make later "
            f"epochs {_times(gain)}"
        )
    else:
        first = place_of(cut.where.file, cut.where.line)
        if cut.where.step:
            first = f"{cut.where.step} at {first}"
        what = (
            f"The lines before {first} take {share:.0%} of the time and draw no random numbers. "
            "End the dataset there, and do the rest in Cached(dataset, transform=...), to make "
            f"later epochs {_times(gain)}"
        )
    return gain, f"{what}. {_cache_size(config.dataset, sample_bytes)}"


def _cache_size(dataset: Any, sample_bytes: float) -> str:
    if not hasattr(type(dataset), "__len__"):
        return f"The cache would take about {size(sample_bytes)} a sample."
    total, room = sample_bytes * len(dataset), machine.memory_room()
    text = f"The cache would take about {size(total)}"
    if room is not None and total > room.free / 2:
        return f"{text}, and memory has room for {size(room.free / 2)}, so give it a path=."
    return f"{text}."


def _concurrency(findings: Findings, config: Config) -> tuple[float, str] | None:
    is_read_whole = reader_for(config.dataset) is not None or reads_whole_batches(config.dataset)
    if config.iterable or config.concurrency or is_read_whole or not config.batched:
        return None
    waiting = sum(one.waiting for one in findings.lines.values() if not one.where.is_collating)
    share = waiting / findings.seconds
    computing = max(1 - share, 1e-3)
    count = min(2 ** math.ceil(math.log2(2 / computing)), config.batch_size or 32, 32)
    gain = 1 / (computing + share / count)
    return gain, (
        f"Samples wait for {share:.0%} of their time, as on a disk or a network. With "
        f"concurrency={count}, those waits overlap, and each worker is {_times(gain)}."
    )


def _workers(findings: Findings, config: Config) -> tuple[float, str] | None:
    cores, workers = int(machine.core_share()), config.num_workers
    batch_seconds = findings.seconds / findings.samples * (config.batch_size or 1)
    if config.auto or workers >= cores or batch_seconds < _SLOW_BATCH:
        return None
    gain = cores / max(workers, 1)
    return gain, (
        f"The loader has {counted(workers, 'worker')} for {counted(cores, 'core')}. With "
        f"num_workers={cores}, it would load {_times(gain)}."
    )


def _came_from_bytes(value: Any) -> bool:
    """Return whether these are images of floats, in which no channel has more than 256 values."""
    if not (type(value) is torch.Tensor and value.dtype == torch.float32 and value.ndim >= 3):
        return False
    image = value.detach()
    while image.ndim > 3:
        image = image[0]
    plane = image[..., 0] if image.shape[-1] <= 4 else image[0]
    return plane.numel() >= 1024 and 16 < len(plane.unique()) <= 256


def _bytes_for_floats(findings: Findings) -> list[str]:
    for path, value in named_leaves(findings.batch, "batch"):
        if _came_from_bytes(value):
            lines = findings.lines.values()
            share = sum(one.seconds for one in lines if one.where.step in _CONVERTERS)
            share /= findings.seconds
            saving = f", and saves {share:.0%} of the time" if share >= 0.05 else ""
            return [
                f"{path} is float32 that was made from 8-bit pixels. Return uint8, and convert and "
                f"normalise on the GPU. That sends a quarter of the bytes across the bus{saving}."
            ]
    return []


def _shared_lists(config: Config) -> list[str]:
    return [
        f"Each worker will copy {path}, which has about {size(nbytes)} of Python objects. As a "
        "SharedList, it is kept once for all."
        for path, nbytes in copied_lists(config.dataset)
    ]
