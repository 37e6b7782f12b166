"""A segment of a long recording equals that slice of the whole, and costs the same wherever it
lies.
"""

import functools
import io
import random

import numpy as np
import pytest

from tests import internals
from tests.helpers import bytes_read
from tests.speech.corpus import decode, encode, noise, write_manifest
from tests.speech.test_encoders import needs_av
from torchdata_ext import DataError, SeqbinAudioDataset

RATE = 16_000


def uneven(seconds, channels=1, seed=0):
    """Stretches of silence and of noise at many levels, so that a sample's place in the file is
    hard to guess.
    """
    rng = np.random.default_rng(seed)
    levels = rng.choice([0, 0, 0.001, 0.1, 1], 12).repeat(-(-seconds * RATE // 12))[
        : seconds * RATE
    ]
    return noise(seconds * RATE, channels, seed) * levels[:, None]


def segments(folder, data, bounds):
    (folder / "long").write_bytes(data)
    lines = [
        {"path": "long", "offset": first / RATE, "end_time": stop / RATE} for first, stop in bounds
    ]
    return SeqbinAudioDataset(write_manifest(folder / "a.jsonl", lines), mono=False)


def some_bounds(frames, block, seed, count=40):
    rng = random.Random(seed)
    firsts = [
        rng.choice([k, k // block * block, max(k // block * block - 1, 0)])
        for k in rng.sample(range(frames), count)
    ]
    return [
        (k, min(k + rng.choice([1, block, block + 1, RATE]), frames))
        for k in [0, frames - 1, *firsts]
    ]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fast", [True, False])
def test_flac_segments_are_exact(tmp_path, monkeypatch, seed, fast):
    if not fast:
        internals.replace(monkeypatch, fast_flac_decoder=lambda: None)
    entry = encode(
        uneven(60, 1 + seed % 3, seed), format="FLAC", subtype=("PCM_16", "PCM_24")[seed % 2]
    )
    whole, bounds = decode(entry), some_bounds(60 * RATE, 4096, seed)
    dataset = segments(tmp_path, entry, bounds)
    for row, (first, stop) in enumerate(bounds):
        np.testing.assert_array_equal(dataset[row]["audio"], whole[:, first:stop])


def test_a_damaged_flac_frame_never_shifts_a_segment(tmp_path):
    entry, bounds = (
        encode(noise(20 * RATE), format="FLAC"),
        [(k * 2000, k * 2000 + 9000) for k in range(150)],
    )
    whole, header = decode(entry), entry.index(b"\xff\xf8\xc5\x08\x20")
    for place in (header, header + 4, header + 100):
        dataset, refused = (
            segments(
                tmp_path, entry[:place] + b"\x55" + entry[place + 1 :] + bytes(place % 7), bounds
            ),
            0,
        )
        for row, (first, stop) in enumerate(bounds):
            try:
                np.testing.assert_array_equal(dataset[row]["audio"], whole[:, first:stop])
            except DataError:
                refused += 1
        assert 0 < refused < 15


@pytest.mark.parametrize("copies", [0, 2])
def test_a_missing_or_repeated_flac_frame_never_changes_a_segment(tmp_path, copies):
    """Every checksum holds here.

    After libsndfile's own seek, such a segment comes with silence or shifted.
    """
    entry = encode(noise(20 * RATE), format="FLAC")
    start, stop = (entry.index(b"\xff\xf8\xc5\x08" + bytes([number])) for number in (32, 33))
    whole, bounds = decode(entry), [(k, k + 9000) for k in range(100_000, 160_000, 1000)]
    dataset = segments(tmp_path, entry[:start] + copies * entry[start:stop] + entry[stop:], bounds)
    refused = 0
    for row, (first, last) in enumerate(bounds):
        try:
            np.testing.assert_array_equal(dataset[row]["audio"], whole[:, first:last])
        except DataError:
            refused += 1
    assert 0 < refused < 30


def test_a_segment_of_joined_flac_files_is_refused(tmp_path):
    with pytest.raises(DataError, match="joined end to end"):
        segments(tmp_path, 2 * encode(noise(10 * RATE), format="FLAC"), [(RATE, 2 * RATE)])[0]


@pytest.mark.parametrize(("format", "subtype"), [("MP3", None), ("OGG", "VORBIS")])
@pytest.mark.parametrize("channels", [1, 2])
def test_lossy_segments_equal_soundfiles_whole(tmp_path, capfd, format, subtype, channels):
    entry = encode(uneven(20, channels), format=format, subtype=subtype)
    whole, bounds = decode(entry), some_bounds(20 * RATE, 576, channels)
    dataset = segments(tmp_path, entry, bounds)
    for row, (first, stop) in enumerate(bounds):
        np.testing.assert_allclose(dataset[row]["audio"], whole[:, first:stop], atol=1e-5, rtol=0)
    assert not capfd.readouterr().err


@needs_av
@pytest.mark.parametrize(("format", "codec"), [("mp4", "alac"), ("matroska", "flac")])
@pytest.mark.parametrize("gap", [0, 300, 3 * RATE])
def test_a_gap_in_the_timestamps_shifts_no_segment(tmp_path, monkeypatch, format, codec, gap):
    import av

    audio, file = (noise(12 * RATE).T * 2**15).astype(np.int16), io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(audio, "s16", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        for packet in [*stream.encode(frame), *stream.encode()]:
            if packet.pts is not None and packet.pts > RATE:
                packet.pts = packet.dts = packet.pts + gap
            container.mux(packet)
    seeks = internals.spy(monkeypatch, "seek_track")
    bounds = some_bounds(12 * RATE, 4096, gap, count=6)
    dataset = segments(tmp_path, file.getvalue(), bounds)
    for row, (first, stop) in enumerate(bounds):
        np.testing.assert_array_equal(dataset[row]["audio"] * 2**15, audio[:, first:stop])
    assert bool(seeks) == (gap == 0)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_segment_reads_little_wherever_it_lies(tmp_path, format):
    entry = encode(noise(120 * RATE), format=format)
    dataset = segments(tmp_path, entry, [(k * RATE, (k + 2) * RATE) for k in (0, 1, 60, 117)])
    dataset[0]  # The first segment of MP3 or Ogg finds the frames of the whole file.
    for row in (3, 2, 1):
        sample, size = bytes_read(functools.partial(dataset.__getitem__, row))
        assert sample["audio"].shape == (1, 2 * RATE)
        assert 1000 < size < len(entry) / 10
