"""What `pack` stores for one utterance: its recordings' and arrays' bytes, and its line in the
manifest.
"""

import io
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext.audio import formats
from torchdata_ext.audio.recording import ByteRange, Damaged
from torchdata_ext.core.arrays import Array
from torchdata_ext.speech.corpus import Corpus
from torchdata_ext.speech.manifests.array_cells import PACKED_ARRAYS, narrowed
from torchdata_ext.speech.manifests.bounds import ALWAYS
from torchdata_ext.speech.manifests.records import MIX, normalised
from torchdata_ext.speech.manifests.roles import NAMES, SET_ASIDE
from torchdata_ext.speech.request import AudioForm

_CUTTING = {*ALWAYS, *NAMES["channel"]}  # A field of such a name would cut the packed audio again.
_URL = re.compile(r"://\S+")
_LOGIN = re.compile(r"(?<=^://)[^/]*@")
_MAY_HOLD_FLOATS = (b"RIFF", b"RIFX", b"RF64", b"FORM", b"caff", b".snd", b"dns.", b"riff")


class Storing(NamedTuple):
    """This says whether audio is stored as FLAC or as it comes, and at which rate if another."""

    flac: bool
    rate: int | None


class PackedUtterance(NamedTuple):
    """This is one utterance as it will be stored in a shard, or the `error` that keeps it out."""

    row: int
    files: Mapping[str, bytes] = {}
    """The recordings and the .npy files, by their field in the manifest."""
    seconds: float = 0.0
    """It is NaN if there is neither audio nor a stated duration."""
    part: str = ""
    """Which part of its recording this is, in words, unless it is all of it."""
    error: str | None = None


class _PackedRecording(NamedTuple):
    """This is one recording as it will be stored, with its length and its part of its source."""

    data: bytes
    seconds: float
    part: str


def _fits(audio: Array, bits: int) -> bool:
    """Tell whether integers of so many bits hold the audio exactly."""
    scaled = audio * 2 ** (bits - 1)
    return np.array_equal(_rounded(audio, bits), scaled)


def _rounded(audio: Array, bits: int) -> Array:
    return np.rint(audio * 2 ** (bits - 1)).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _encode(audio: Array, rate: int, *, flac: bool, exact: bool) -> bytes:
    """Encode audio as a wav or FLAC file: in 16 bits, or in the fewest that keep it `exact`.

    FLAC has at most 24.

    Audio that passes full scale stays a wav of floats, since integers would flatten its peaks.
    """
    import soundfile

    is_in_range = bool((np.abs(audio) <= 1).all())
    flac = flac and is_in_range and len(audio) > 0 and audio.shape[1] <= 8
    if not is_in_range:
        subtype = "FLOAT"
    elif not exact or _fits(audio, 16):
        audio, subtype = _rounded(audio, 16).astype(np.int16), "PCM_16"
    elif flac or _fits(audio, 24):
        audio, subtype = _rounded(audio, 24).astype(np.int32) << 8, "PCM_24"
    else:
        subtype = "FLOAT"
    file = io.BytesIO()
    soundfile.write(file, audio, rate, subtype, format="FLAC" if flac else "WAV")
    return file.getvalue()


def _is_lossless(audio: Array, head: bytes, source: ByteRange, frames: int) -> bool:
    """Tell whether audio was stored at its full precision, unlike a lossy decoder's floats."""
    if head.startswith(_MAY_HOLD_FLOATS) and source.size >= 3 * frames:
        return True
    return head.startswith(b"fLaC") or _fits(audio, 24)


def _stored(corpus: Corpus, storing: Storing, row: int) -> _PackedRecording:
    """Prepare one recording.

    It is decoded even if it is only copied, so that damage shows and durations are exact.
    """
    request = corpus.request(row, AudioForm(storing.rate))
    audio = request.read()
    source = request.source
    recording = request.recording
    parts = []
    if request.count != recording.frames:
        start, end = request.first, request.first + request.count
        parts.append(f"{round(start / recording.rate, 6)} to {round(end / recording.rate, 6)} s")
    channel = corpus.named_channel(row)
    if channel is not None:
        parts.append("all channels mixed" if channel == MIX else f"channel {channel}")
    speed = corpus.speed(row)
    if speed != 1:
        parts.append(f"speed {speed:g}")
    read = source.reader()
    head = read(0, formats.HEAD)
    # What we don't recognise would be taken for raw PCM once it is packed.
    is_known = formats.identify(head, read, source.size) != "unknown"
    keeps_rate = request.rate == recording.rate and speed == 1
    keeps_format = head.startswith(b"fLaC") or not storing.flac
    if is_known and keeps_rate and keeps_format and not parts:
        data = source.read_all()
    else:
        exact = keeps_rate and _is_lossless(audio, head, source, recording.frames)
        data = _encode(audio, request.rate, flac=storing.flac, exact=exact)
    return _PackedRecording(data, len(audio) / request.rate, ", ".join(parts))


def entry_of(corpus: Corpus, storing: Storing, row: int) -> PackedUtterance:
    """Prepare an utterance's audio, that of its audio fields, and its arrays."""
    corpus.begin_batch([row])
    stored: dict[str, _PackedRecording] = {}
    for name, one in {"audio_filepath": corpus, **corpus.audio_fields}.items():
        if one.has(row):
            one.mark(row)
            try:
                stored[name] = _stored(one, storing, row)
            except Damaged as problem:
                error = str(one.error(row, problem))
                if one is not corpus:
                    error += f" It is the field {name!r}; --audio-field says which fields to pack."
                return PackedUtterance(row, error=error)
    files = {name: one.data for name, one in stored.items()}
    for name, field in corpus.array_fields.items():
        if field.has(row):
            field.mark(row)
            try:
                files[name] = _as_npy(field.read(row))
            except Damaged as problem:
                error = f"{field.error(row, problem)} --array-field says which fields to pack."
                return PackedUtterance(row, error=error)
    if not corpus.has_audio:
        return PackedUtterance(row, files, corpus.index.times["duration"].item(row))
    own = stored["audio_filepath"]
    return PackedUtterance(row, files, own.seconds, own.part)


def _as_npy(values: Array) -> bytes:
    file = io.BytesIO()
    np.save(file, narrowed(values), allow_pickle=False)  # Reading widens integers again.
    return file.getvalue()


def _without_secrets(value: Any) -> Any:
    """Return a field without any URL's password and query, since a corpus gets passed on."""
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    if isinstance(value, str) and "://" in value:
        return _URL.sub(lambda url: _LOGIN.sub("", url[0].partition("?")[0], count=1), value)
    return value


def line_of(corpus: Corpus, entry: PackedUtterance, places: dict[str, str]) -> str:
    """Return an utterance's line, given the place in a shard of each of its recordings."""
    index, row = corpus.index, entry.row
    fields: dict[str, Any] = _without_secrets(json.loads(index.fields[row] or "{}"))
    line: dict[str, Any] = dict(places)
    if not math.isnan(entry.seconds):
        line["duration"] = entry.seconds
    arrays = [name for name in corpus.array_fields if name in places]
    if arrays:
        line[PACKED_ARRAYS] = arrays
    if index.with_text:
        line["text"] = index.texts[row]
    line["id"] = _without_secrets(index.id(row))
    path, _, _ = corpus.place(row)
    origin = path if corpus.has_audio and not index.entry[row] else corpus.where(row)
    # What is packed again keeps the place that it first came from.
    if path.endswith(".seqbin"):
        origin = fields.pop("origin", origin)
    line["origin"] = f"{origin}, {entry.part}" if entry.part else origin
    for key, value in fields.items():
        if normalised(key) in _CUTTING or line.get(key, value) != value:
            line.setdefault(SET_ASIDE + key, value)
        else:
            line[key] = value
    return json.dumps(line) + "\n"
