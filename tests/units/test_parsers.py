"""The parsers of archives, audio files and manifests."""

import io
import random
import tarfile

import pytest

from tests.helpers import SHARED, assert_same, needs_shared
from tests.speech.corpus import decode, encode, noise
from tests.speech.encoders import FIXTURES
from tests.speech.test_formats import opened
from torchdata_ext.audio import mp3, ogg
from torchdata_ext.speech.containers import plain_listing, tarfile_listing


@pytest.mark.parametrize("seed", range(60))
def test_the_quick_listing_of_a_tar_equals_tarfiles(tmp_path, seed):
    rng, path = random.Random(seed), str(tmp_path / "a.tar")
    format, is_simple = (
        rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT]),
        seed % 3 == 0,
    )
    with tarfile.open(path, "w", format=format) as archive:
        for k in range(5):
            info = tarfile.TarInfo(
                rng.choice(["", "./", "é/", "x" * 99 + "/"][: 4 - is_simple]) + f"{k}.wav"
            )
            info.type = rng.choice(
                [tarfile.REGTYPE] * 5 + [tarfile.DIRTYPE, tarfile.LNKTYPE][: 2 - is_simple]
            )
            info.size, info.mtime = (
                rng.choice([0, 1, 512, 700]) * info.isreg(),
                rng.choice([1, 1.5]),
            )
            info.linkname = "0.wav" * info.islnk()
            archive.addfile(info, io.BytesIO(rng.randbytes(info.size)))
    if seed % 3 == 1:
        with open(path, "r+b") as file:
            file.seek(rng.randrange(2000))
            file.truncate() if seed % 2 else file.write(b"7")
    if (listing := plain_listing(path)) is not None or is_simple:
        assert listing == tarfile_listing(path)


@pytest.mark.parametrize(
    "name", ["lame_vbr.mp3", "lame_cbr.mp3", "lame_checksums.mp3", "ffmpeg.mp2"]
)
def test_a_run_of_mp3_frames_ends_where_their_headers_say(name):
    data, starts = 2 * (FIXTURES / name).read_bytes(), [0]
    while length := mp3.frame_length(data[starts[-1] :]):
        starts.append(starts[-1] + length)
    form = mp3.parse(data[:4])[0]
    for k in range(len(starts) - 2):
        is_audio = not any(mp3.xing_in(data[starts[j] : starts[j + 1]], form) for j in (k, k + 1))
        run = mp3.run_of(2, data[starts[k] :][:2], form).match(data, starts[k])
        assert (run and run.end()) == (starts[k + 2] if is_audio else None)


@needs_shared
@pytest.mark.parametrize(
    ("name", "count", "text"),
    [
        ("audiofolder/metadata.csv", 3, None),
        ("common_voice.tsv", 2, "Folgende Lektüre"),
        ("deepspeech2_aishell/manifest.dev", 8, ""),
        ("deepspeech2_librispeech.jsonl", 2, "a cold lucid"),
        ("fairseq_valid.tsv", 4, None),
        ("kaldi_plain/wav.scp", 5, "who is she"),
        ("ljspeech/metadata.csv", 3, "has never been"),
        ("made/paddlespeech_raw.jsonl", 3, "i reached my"),
        ("mozilla_deepspeech.csv", 1, "she had your"),
        ("nemo_offset.json", 2, None),
        ("paddlespeech_formatted.jsonl", 1, "楼市"),
        ("speechbrain_dict.json", 2, ""),
        ("speechbrain_librispeech.csv", 6, ""),
    ],
)
def test_public_manifests(name, count, text):
    """Their audio isn't there, so this stops short of looking for it."""
    from torchdata_ext.speech.manifests.formats import Formats
    from torchdata_ext.speech.manifests.roles import Roles
    from torchdata_ext.speech.manifests.schema import SchemaCache

    roles = Roles(None, ())
    listing, (records,) = Formats(roles).records(str(SHARED / "public/manifests" / name), ["."])
    block = SchemaCache(roles).block(listing, records)
    assert len(block.paths) == count
    assert (
        block.texts is None
        if text is None
        else all(block.texts) and block.texts[-1].startswith(text)
    )


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_ogg_without_an_end_flag_is_whole(tmp_path, subtype):
    entry = encode(noise(40_000), format="OGG", subtype=subtype)
    *pages, last = (
        page for page, _ in ogg.pages(lambda at, n: entry[at : at + n], 0, len(entry), check=True)
    )
    unflagged = b"".join(
        page.packed() for page in [*pages, last._replace(flags=last.flags & ~ogg.LAST)]
    )
    assert_same(opened(tmp_path, unflagged)[0]["audio"], decode(entry))
