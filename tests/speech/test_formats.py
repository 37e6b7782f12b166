"""What is refused, and in which words: damage in real encoders' files, missing extras, and files
that are no audio.
"""

import gzip
import random
import struct
import sys

import numpy as np
import pytest

from tests import internals
from tests.helpers import assert_same
from tests.speech.corpus import decode, encode, noise, write_manifest, write_seqbin
from tests.speech.encoders import FIXTURES, FLAC, OGG, RECIPES, THROUGH_PYAV
from tests.speech.test_encoders import kinds, needs_av
from torchdata_ext import DataError, DataLoader, PadCollate, SeqbinAudioDataset

pytestmark = pytest.mark.filterwarnings("ignore:.*will fail when read")

# These record no length and have no checksum, so nothing tells a file that was cut from a shorter
# recording.
UNSIZED = {name for name in RECIPES if "piped" in name and name not in {*FLAC, *OGG}}
UNSIZED |= {
    name for name, recipe in RECIPES.items() if name.endswith((".mp3", ".mp2")) and recipe.late
}
UNSIZED |= {"opus_live.webm", "ffmpeg.ac3", "video.ts", "video.m2ts"}


def opened(folder, data, *, packed=False):
    path = folder / str(random.getrandbits(64))
    if packed:
        return SeqbinAudioDataset(write_seqbin(path.with_suffix(".seqbin"), [data]), mono=False)
    path.write_bytes(data)
    return SeqbinAudioDataset(
        write_manifest(path.with_suffix(".jsonl"), [{"path": path.name}]), mono=False
    )


def refusal(folder, data, **options):
    with pytest.raises(DataError) as caught:
        opened(folder, data, **options)[0]
    return str(caught.value).partition("utterance 1: ")[2]


@kinds(set(RECIPES) - UNSIZED)
def test_a_file_cut_short_is_refused(tmp_path, name):
    data = (FIXTURES / name).read_bytes()
    size = {
        "padding_before.mp3": 1500,
        "padding_after.mp3": 1200,
        "joined.mp3": 1200,
        "joined_tags.mp3": 1200,
    }
    reason = refusal(tmp_path, data[: size.get(name, len(data) * 3 // 10)], packed=True)
    assert reason and "no audio format" not in reason


@kinds({*FLAC, *OGG, "flac.mka"})
def test_a_changed_or_missing_byte_is_refused_where_there_are_checksums(tmp_path, name):
    data = (FIXTURES / name).read_bytes()
    for place in (len(data) * 6 // 10, len(data) * 8 // 10):
        assert refusal(tmp_path, data[:place] + bytes([data[place] ^ 16]) + data[place + 1 :])
        assert refusal(tmp_path, data[:place] + data[place + 1 :])


@kinds(
    [
        "lame_cbr.mp3",
        "ffmpeg_cbr_piped.mp3",
        "joined.mp3",
        "adts.aac",
        "aac.m4a",
        "opus.webm",
        "opus_live.webm",
    ]
)
def test_a_hole_is_refused_where_frames_lead_from_one_to_the_next(tmp_path, name):
    data = (FIXTURES / name).read_bytes()
    middle = len(data) * 55 // 100
    assert refusal(tmp_path, data[:middle] + data[middle + 37 :])


@pytest.mark.parametrize("name", sorted(THROUGH_PYAV))
def test_without_pyav_the_error_names_the_format_and_the_extra(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "av", None)
    data = (FIXTURES / name).read_bytes()
    reason = refusal(
        tmp_path, data + bytes(len(data) % 2 * (not name.endswith(".aac"))), packed=True
    )
    words = {
        "m4a": "m4a",
        "mp4": "MP4",
        "aac": "AAC",
        "webm": "WebM",
        "mkv": "Matroska",
        "wma": "WMA",
    }
    assert words.get(name.partition(".")[2], "it is ") in reason
    assert "torchdata_ext[av]" in reason and "damaged" not in reason and "Replace" not in reason


@pytest.mark.parametrize("name", sorted(set(RECIPES) - THROUGH_PYAV))
def test_other_formats_need_no_pyav(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "av", None)
    assert opened(tmp_path, (FIXTURES / name).read_bytes())[0]["audio"].numel()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:", "a Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found", "a web page"),
        (gzip.compress(bytes(100), mtime=0), "a compressed file"),
        (b"\x93NUMPY\1\0", "a NumPy file"),
        (b"\x89PNG\r\n\x1a\n", "an image"),
    ],
)
def test_what_is_no_audio_is_named_and_never_raw_pcm(tmp_path, data, words, packed):
    assert refusal(tmp_path, data.ljust(400, b" "), packed=packed).startswith(f"it is {words}")


def test_an_unknown_format_is_not_called_damaged(tmp_path):
    for start in (b"ABCD", b"\xff\xfb\x90\x00"):
        data = start + random.Random(0).randbytes(5001)
        assert "in no audio format that we know" in refusal(tmp_path, data)
        assert "in no audio format that we know" in refusal(tmp_path, data, packed=True)
    assert refusal(tmp_path, b"").startswith("it is empty")


@needs_av
def test_an_unknown_codec_is_not_called_damaged(tmp_path):
    entry = encode(noise(2000))
    assert "codec" in refusal(tmp_path, entry[:20] + struct.pack("<H", 0x7777) + entry[22:])
    sphere = encode(noise(2000), format="NIST")
    header = sphere[:1024].replace(b"-s3 pcm", b"-s27 ulaw,embedded-shorten-v2.00")[:1024]
    assert "SPHERE with a codec" in refusal(tmp_path, header + b"ajkg\2" + bytes(500))


@needs_av
def test_a_video_with_no_sound_says_so(tmp_path):
    import av

    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("mpeg4", width=16, height=16)
        container.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode()])
    assert "no audio stream" in refusal(tmp_path, (tmp_path / "a.mp4").read_bytes())


@needs_av
def test_tags_need_not_be_utf8(tmp_path):
    import av

    frame = av.AudioFrame.from_ndarray(np.arange(4000, dtype="i2")[None], "s16p", "mono")
    frame.sample_rate = 16_000
    with av.open(tmp_path / "a.m4a", "w") as container:
        container.metadata["title"] = "cafe au lait"
        stream = container.add_stream("alac", 16_000, layout="mono", format="s16p")
        container.mux([*stream.encode(frame), *stream.encode()])
    data = (tmp_path / "a.m4a").read_bytes()
    assert b"cafe" in data
    audio = opened(tmp_path, data.replace(b"cafe", "café".encode("latin-1")))[0]["audio"]
    np.testing.assert_array_equal(audio[0] * 32768, np.arange(4000))


@kinds(["flac.flac", "aac.m4a", "ffmpeg.caf", "ffmpeg.w64", "sox.sph"])
def test_files_that_cannot_be_joined_are_refused_and_not_halved(tmp_path, name):
    assert "joined end to end" in refusal(tmp_path, 2 * (FIXTURES / name).read_bytes())


def test_joined_files_of_two_rates_are_refused(tmp_path):
    data = encode(noise(9000), 16_000, "MP3") + encode(noise(9000), 8000, "MP3")
    assert refusal(tmp_path, data).startswith("it joins audio at 16,000 Hz and at 8,000 Hz")


@pytest.mark.parametrize("counted", [36, 44])
def test_a_wav_whose_size_counts_its_header_is_whole(tmp_path, counted):
    entry = encode(noise(1000))
    assert_same(
        opened(tmp_path, entry[:40] + struct.pack("<I", 2000 + counted) + entry[44:])[0]["audio"],
        decode(entry),
    )


@pytest.mark.parametrize("format", ["WAV", "WAVEX", "RF64"])
@pytest.mark.parametrize("channels", [1, 2, 3])
def test_24_bit_wav_goes_straight_into_the_batch(tmp_path, monkeypatch, format, channels):
    entry = encode(noise(50_001, channels) * 2, format=format, subtype="PCM_24")
    path = write_seqbin(tmp_path / "a.seqbin", [entry])
    internals.replace(monkeypatch, decode_apart_from_batch=None)
    expected = decode(entry).numpy()
    for mono, audio in ((False, expected), (True, np.ascontiguousarray(expected.T).mean(axis=1))):
        (batch,) = DataLoader(SeqbinAudioDataset(path, mono=mono), 1, collate_fn=PadCollate())
        assert_same(batch["audio"][0].numpy(), audio)


@pytest.mark.parametrize("channels", [2, 3, 8])
@pytest.mark.parametrize("format", ["FLAC", "AIFF"])
def test_the_mean_of_decoded_channels_is_numpys(tmp_path, format, channels):
    entry = encode(noise(5001, channels), format=format)
    audio = SeqbinAudioDataset(write_seqbin(tmp_path / "a.seqbin", [entry]))[0]["audio"]
    assert_same(audio.numpy(), np.ascontiguousarray(decode(entry).T).mean(axis=1))
