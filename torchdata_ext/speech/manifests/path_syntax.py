"""What a manifest's path may say besides a file's name.

That is a toolkit's mark for its root, a Kaldi command, a URL's secrets, or fairseq's two numbers.
"""

import os
import re
from collections.abc import Callable

import numpy as np

from torchdata_ext.speech.containers import (
    AudioContainer,
    ContainerFile,
)
from torchdata_ext.speech.manifests.kaldi import decoding, is_command
from torchdata_ext.speech.manifests.records import AudioMember, Block, member
from torchdata_ext.speech.manifests.text import bad_line
from torchdata_ext.storage import dependencies, paths
from torchdata_ext.storage.remote.urls import is_url

# SpeechBrain replaces any such name with what the recipe gives for it.
_NAME = r"\w*(?:root|folder|dir|path|data)\w*"
_ROOT_MARK = re.compile(rf"^(\$?\{{{_NAME}\}}|\$data_root|\${_NAME}(?=/))/?", re.IGNORECASE)
_SLICE = re.compile(r"(.+\.[A-Za-z0-9]+):([0-9]{1,15}):([0-9]{1,15})", re.DOTALL)
_SLICE_END = re.compile(r":[0-9]+:[0-9]+$", re.MULTILINE)


def resolved(manifest: str, block: Block, find: Callable[[str, int | str], str]) -> Block:
    """Return a block whose paths only name files or their entries.

    What else they said has moved to its `times`.

    `find` gives the full path of a file that a line names.
    """
    joined = "\n" + "\n".join(block.paths)
    if "|" in joined:
        block = _without_commands(manifest, block)
        joined = "\n" + "\n".join(block.paths)
    # One character is the quicker search.
    if any(mark in joined and f"\n{mark}" in joined for mark in "${~"):
        block = block._replace(paths=list(map(_expanded, block.paths)))
    if ":" in joined and "://" in joined:
        block = block._replace(paths=list(map(_without_secrets, block.paths)))
    if ":" in joined and _SLICE_END.search(joined):
        return _without_slices(manifest, block, find)
    return block


def _without_secrets(path: str) -> str:
    if isinstance(path, AudioMember):
        return path
    if path.startswith("tar:") and is_url(path[4:]):
        archive, mark, name = path[4:].partition("#")
        return f"tar:{paths.name_of(archive)}{mark}{name}"
    return paths.name_of(path) if is_url(path) else path


def _expanded(path: str) -> str:
    if isinstance(path, AudioMember):
        return path
    return os.path.expanduser(_ROOT_MARK.sub("", path))


def _with_numbers(block: Block, paths: list[str], numbers: dict[str, dict[int, float]]) -> Block:
    """Return the block with new paths, and with some rows' numbers replaced.

    Those come by role and position.
    """
    times = dict(block.times)
    for role, values in numbers.items():
        if values:
            times[role] = times[role].copy() if role in times else np.full(len(paths), np.nan)
            times[role][list(values)] = list(values.values())
    return block._replace(paths=paths, times=times)


def _without_commands(manifest: str, block: Block) -> Block:
    paths = list(block.paths)
    channels = dict[int, float]()
    rates = dict[int, float]()
    for position, path in enumerate(block.paths):
        if is_command(path) and not isinstance(path, AudioMember):
            paths[position], channel, rate = decoding(manifest, block.numbers[position], path)
            if channel is not None:
                if "channel" in block.times and block.times["channel"][position] > 0:
                    problem = "its command gives one channel, and it asks for a later one"
                    raise bad_line(manifest, block.numbers[position], problem)
                channels[position] = channel
            # A line's own rate is that of the audio after all that is done to it.
            has_rate = "rate" in block.times and block.times["rate"][position] > 0
            if rate is not None and not has_rate:
                rates[position] = rate
    return _with_numbers(block, paths, {"channel": channels, "rate": rates})


def _without_slices(manifest: str, block: Block, find: Callable[[str, int | str], str]) -> Block:
    """Resolve `path:offset:length`, which counts bytes in a zip archive, and samples in audio."""
    paths = list(block.paths)
    firsts = dict[int, float]()
    ends = dict[int, float]()
    zipped: dict[str, list[tuple[int, int, int]]] = {}
    bounds = [block.times[role] for role in ("offset", "first_sample") if role in block.times]
    for position, path in enumerate(block.paths):
        if not isinstance(path, AudioMember) and (match := _SLICE.fullmatch(path)):
            name = match[1]
            first = int(match[2])
            end = int(match[2]) + int(match[3])
            if name.lower().endswith(".zip"):
                zipped.setdefault(name, []).append((position, first, end))
            elif any(not np.isnan(starts[position]) for starts in bounds):
                problem = "both its path and a column start a segment"
                remedy = "Pass columns={'offset': None}."
                raise bad_line(manifest, block.numbers[position], problem, remedy)
            else:
                paths[position], firsts[position], ends[position] = name, first, end
    for name, slices in zipped.items():
        container = _zip_container(manifest, block, find(name, block.numbers[slices[0][0]]), slices)
        for entry, (position, first, _) in enumerate(slices, 1):
            paths[position] = member(str(first), container, entry)
    return _with_numbers(block, paths, {"first_sample": firsts, "end_sample": ends})


def _zip_container(
    manifest: str, block: Block, path: str, slices: list[tuple[int, int, int]]
) -> AudioContainer:
    stamp = dependencies.stamp(path)
    (positions, starts, stops) = np.array(slices).T
    beyond = np.flatnonzero(stops > stamp.size)
    if beyond.size:
        problem = f"its audio ends at byte {stops[beyond[0]]:,} of {path}, which has {stamp.size:,}"
        raise bad_line(
            manifest, block.numbers[positions[beyond[0]]], problem, "Copy the archive again."
        )
    if stamp.open().read_some(starts.item(0), 6) == b"\x93NUMPY":
        problem = f"{path} holds features, not audio"
        raise bad_line(
            manifest,
            block.numbers[positions[0]],
            problem,
            "Prepare the corpus with --use-audio-input.",
        )
    return AudioContainer(ContainerFile(stamp), starts, stops)
