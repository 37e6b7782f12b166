"""The ways in which real encoders write healthy audio, as shell commands over a synthetic signal.

`python -m tests.speech.encoders` adds a tiny file of each new kind to tests/fixtures/audio. It
needs the `PROGRAMS`.
"""

import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

PROGRAMS = ("ffmpeg", "sox", "lame", "opusenc", "flac", "oggenc")
FIXTURES = Path(__file__).parent.parent / "fixtures" / "audio"
TINY = (8000, 1, 0.2)  # A fixture's rate, channels and seconds, unless its recipe says otherwise.

# Each command reads in.wav and writes the file "out". A pipe into `cat` keeps a writer from mending
# its header.
_SHELL = """set -eo pipefail
ff() { ffmpeg -nostdin -v error -y "$@"; }
enc() { ff -i in.wav "$@"; }
raw() { sox -V1 in.wav -t raw - | sox -V1 -t raw -r $RATE -c $CHANNELS -e signed -b 16 - "$@"; }
piped() { "$@" | cat > out; }
cover() { ff -f lavfi -i color=s=16x16 -frames:v 1 cover.png; }
film() { ff -f lavfi -i color=s=16x16:r=10:d=$LENGTH -i in.wav "$@"; }
thrice() { printf "file $1\\n%.0s" 1 2 3 > list; ff -f concat -i list -c copy "${@:2}"; }
pieces() { ff -i $1 -c copy -f segment -segment_time $HALF "${@:2}" "piece%d.${1#*.}"; }
"""


class Recipe(NamedTuple):
    command: str
    tiny: tuple[int, int, float] = TINY
    copies: int = 1  # How often the signal is in the file. With 0, only a part of it is.
    channels: tuple[int, ...] = (1, 2)  # What the encoder takes.
    rates: tuple[int, ...] = (8000, 16_000, 44_100)
    lossless: bool = False
    # Samples of the codec's delay that the file doesn't record, so that no decoder can drop them.
    late: int = 0
    padded: int = 0  # The most samples by which the file fills its last block without saying so.


def _exact(command, tiny=(8000, 1, 0.0501), **options):
    return Recipe(command, tiny, **{"channels": (1, 2, 3, 6), "lossless": True, **options})


def _rough(command, **options):
    return Recipe(command, **{"tiny": (8000, 1, 0.1001), **options})


def _mp3(command, **options):
    return Recipe(
        command, **{"tiny": (16_000, 1, 0.4), "rates": (8000, 16_000, 22_050, 44_100), **options}
    )


def _bare(command, **options):
    """An MP3 stream with no Xing header."""
    return _mp3(command, late=1105, padded=2 * 1152, **options)


def _opus(command, **options):
    return Recipe(
        command, **{"tiny": (48_000, 1, 0.3), "rates": (16_000, 44_100, 48_000), **options}
    )


def _aac(command, **options):
    return Recipe(command, **{"tiny": (16_000, 1, 0.4), "padded": 1024, **options})


_OPUS, _MP3 = "-c:a libopus -b:a $((CHANNELS * 24))k", "-c:a libmp3lame"
_LAME, _OPUSENC = "lame --quiet --resample $KHZ", "opusenc --quiet --bitrate $((CHANNELS * 24))"
_FLAC = "flac -s --no-padding --channel-map=none"
_ID3 = r"printf 'ID3\3\0\0\0\0\0\x14TIT2\0\0\0\2\0\0\0a\0\0\0\0\0\0\0\0'"
_ID3V1 = r"printf 'TAG%125s' title"
_APE = "-write_apetag 1 -metadata title=a"

UNCOMPRESSED = {
    "ffmpeg.wav": _exact("enc -metadata title=odd -f wav out"),
    "ffmpeg_piped.wav": _exact("piped enc -f wav -"),
    "ffmpeg_24.wav": _exact("enc -c:a pcm_s24le -f wav out", (8000, 3, 0.0251)),
    "ffmpeg_24_piped.wav": _exact("piped enc -c:a pcm_s24le -f wav -"),
    "ffmpeg_32_piped.wav": _exact("piped enc -c:a pcm_s32le -f wav -"),
    "ffmpeg_float.wav": _exact("enc -c:a pcm_f32le -f wav out"),
    "ffmpeg_double_piped.wav": _exact("piped enc -c:a pcm_f64le -f wav -"),
    "ffmpeg_rf64.wav": _exact("enc -rf64 always -f wav out"),
    "ffmpeg_rf64_piped.wav": _exact("piped enc -rf64 always -f wav -"),
    "ffmpeg_rf64_24_piped.wav": _exact("piped enc -rf64 always -c:a pcm_s24le -f wav -"),
    "ffmpeg_broadcast.wav": _exact("enc -write_bext 1 -write_peak on -f wav out"),
    "ffmpeg_u8_piped.wav": _rough("piped enc -c:a pcm_u8 -f wav -"),
    "ffmpeg_ulaw_piped.wav": _rough("piped enc -c:a pcm_mulaw -f wav -"),
    "ffmpeg_ima.wav": _rough("enc -c:a adpcm_ima_wav -f wav out", padded=2048),
    "ffmpeg_ima_piped.wav": _rough("piped enc -c:a adpcm_ima_wav -f wav -", padded=2048),
    "ffmpeg_ms_piped.wav": _rough("piped enc -c:a adpcm_ms -f wav -", padded=2048),
    "ffmpeg_gsm.wav": Recipe(
        "enc -c:a libgsm_ms -f wav out", channels=(1,), rates=(8000,), padded=640
    ),
    "ffmpeg_g722.wav": Recipe(
        "enc -c:a g722 -f wav out",
        (16_000, 1, 0.2),
        channels=(1,),
        rates=(16_000,),
        late=22,
        padded=1,
    ),
    "sox_piped.wav": _exact("piped raw -t wav -"),
    "sox_24.wav": _exact("sox in.wav -b 24 -t wav out"),
    "sox_24_piped.wav": _exact("piped raw -b 24 -t wav -"),
    "sox_five_piped.wav": _exact("piped raw -t wav -", (8000, 5, 0.0251), channels=(5, 7)),
    "sox_float_piped.wav": _exact("piped raw -e float -b 32 -t wav -"),
    "sox_big_endian.wav": _exact("sox in.wav -B -t wavpcm out"),
    "sox_alaw_piped.wav": _rough("piped raw -e a-law -t wav -", padded=1),
    "sox_ima_piped.wav": _rough("piped raw -e ima-adpcm -t wav -", padded=2048),
    "sox_gsm_piped.wav": Recipe(
        "piped raw -e gsm -t wav -", channels=(1,), rates=(8000,), padded=640
    ),
    "flac_decoded_piped.wav": _exact("enc -f flac - | cat > a.flac; piped flac -s -d -c a.flac"),
    "lame_decoded_piped.wav": _mp3(
        f"{_LAME} in.wav a.mp3; piped lame --quiet --decode a.mp3 -",
        tiny=(16_000, 1, 0.1),
        channels=(1,),
        rates=(16_000,),
        late=576,
        padded=2 * 1152,
    ),
    "tag_before.wav": _exact(f"{{ {_ID3}; cat in.wav; }} > out"),
    "tag_after.wav": _exact(f"{{ cat in.wav; {_ID3V1}; }} > out"),
    "joined.wav": _exact("cat in.wav in.wav > out", copies=2),
    "ffmpeg.aiff": _exact(
        "cover; enc -i cover.png -map 0 -map 1 -c:v copy -write_id3v2 1 -f aiff out"
    ),
    "ffmpeg_piped.aiff": _exact("piped enc -f aiff -"),
    "ffmpeg_24_piped.aiff": _exact("piped enc -c:a pcm_s24be -f aiff -"),
    "sox_piped.aiff": _exact("piped raw -t aiff -"),
    "sox_piped.aifc": _exact("piped raw -b 24 -t aifc -"),
    "ffmpeg_piped.au": _exact("piped enc -f au -"),
    "sox_piped.au": _exact("piped raw -t au -"),
    "ffmpeg.caf": _exact("enc -f caf out"),
    "ffmpeg_piped.caf": _exact("piped enc -f caf -"),
    "ffmpeg_alac.caf": _exact("enc -c:a alac -f caf out", channels=(1, 2)),
    "sox_piped.caf": _exact("piped raw -t caf -"),
    "ffmpeg.w64": _exact("enc -f w64 out", padded=3),
    "ffmpeg_piped.w64": _exact("piped enc -f w64 -"),
    "sox_piped.w64": _exact("piped raw -t w64 -"),
    "sox.sph": _exact("sox in.wav -t sph out"),
    "sox_piped.sph": _exact("piped raw -t sph -"),
    "sox_ulaw.sph": _rough("sox in.wav -e u-law -t sph out"),
}
FLAC = {
    "flac.flac": _exact(f"{_FLAC} -8 in.wav -o out"),
    "flac_cover.flac": _exact(f"cover; {_FLAC} --picture cover.png -T title=a in.wav -o out"),
    "flac_small_blocks.flac": _exact(f"{_FLAC} -b 192 in.wav -o out", (8000, 2, 0.1)),
    "flac_piped.flac": _exact(
        f"sox in.wav -t raw - | piped {_FLAC} --endian little --sign signed --bps 16 "
        "--channels $CHANNELS --sample-rate $RATE -c -"
    ),
    "ffmpeg_24.flac": _exact(
        "enc -sample_fmt s32 -metadata_header_padding 0 -f flac out", (8000, 3, 0.05)
    ),
    "ffmpeg_piped.flac": _exact("piped enc -frame_size 128 -metadata_header_padding 0 -f flac -"),
    "flac_32.flac": _exact(f"sox in.wav -b 32 a.wav; {_FLAC} a.wav -o out", channels=(1, 2)),
    "sox_piped.flac": _exact("piped raw -t flac -"),
    "tag_before.flac": _exact(f"{{ {_ID3}; {_FLAC} -c in.wav; }} > out"),
    "tag_after.flac": _exact(f"{{ {_FLAC} -c in.wav; {_ID3V1}; }} > out"),
    "first_segment.flac": _exact(
        f"{_FLAC} -b 192 in.wav -o a.flac; pieces a.flac -segment_format_options "
        "metadata_header_padding=0; mv piece0.flac out",
        (8000, 1, 0.2),
        copies=0,
    ),
    "segment.flac": _exact(
        f"{_FLAC} -b 192 in.wav -o a.flac; pieces a.flac -segment_format_options "
        "metadata_header_padding=0; mv piece1.flac out",
        (8000, 1, 0.2),
        copies=0,
    ),
    "encoded_segment.flac": _exact(
        "enc -frame_size 192 -f segment -segment_time $HALF -segment_format_options "
        "metadata_header_padding=0 p%d.flac; mv p1.flac out",
        (8000, 1, 0.2),
        copies=0,
    ),
    "flac.oga": _exact(f"{_FLAC} --ogg in.wav -o out"),
    "ffmpeg_piped.oga": _exact("piped enc -c:a flac -f ogg -"),
}
MPEG = {
    "lame_cbr.mp3": _mp3(f"{_LAME} -b 64 in.wav out"),
    # No room for the header.
    "lame_low_cbr.mp3": _bare(f"{_LAME} -b 32 in.wav out", rates=(16_000, 44_100)),
    "lame_vbr.mp3": _mp3(f"{_LAME} -V 5 in.wav out"),
    "lame_checksums.mp3": _mp3(f"{_LAME} -p -V 5 in.wav out"),
    "lame_free_format.mp3": _mp3(f"{_LAME} --freeformat -b 60 in.wav out"),
    "lame_vbr_piped.mp3": _bare(f"piped {_LAME} -V 5 in.wav -"),
    "lame_abr_bare.mp3": _bare(f"{_LAME} -t --abr 48 in.wav out"),
    "lame_cover.mp3": _mp3(f"cover; {_LAME} -V 5 --ti cover.png --tt a --add-id3v2 in.wav out"),
    "ffmpeg_cbr.mp3": _mp3("enc -f mp3 out"),
    "ffmpeg_cbr_piped.mp3": _bare("piped enc -f mp3 -"),
    "ffmpeg_vbr_piped.mp3": _bare("piped enc -q:a 4 -f mp3 -"),
    "ffmpeg_cover.mp3": _mp3(
        "cover; enc -i cover.png -map 0 -map 1 -c:v copy -q:a 4 -write_id3v1 1 -f mp3 out"
    ),
    "sox_vbr_piped.mp3": _bare("piped raw -C -4.2 -t mp3 -"),
    "remuxed.mp3": _mp3(f"{_LAME} -V 5 in.wav a.mp3; ff -i a.mp3 -c copy -f mp3 out"),
    "segment.mp3": _mp3(f"{_LAME} -V 5 in.wav a.mp3; pieces a.mp3; mv piece1.mp3 out", copies=0),
    "two_tags.mp3": _bare(f"{{ {_ID3}; enc -q:a 4 -f mp3 -; }} > out"),
    "padding_before.mp3": _mp3(
        f"{_LAME} -V 5 in.wav a.mp3; {{ {_ID3}; head -c 300 /dev/zero; cat a.mp3; }} > out"
    ),
    "padding_after.mp3": _mp3(
        f"{_LAME} -V 5 in.wav a.mp3; {{ cat a.mp3; head -c 1500 /dev/zero; }} > out"
    ),
    "joined.mp3": _mp3(f"{_LAME} -V 5 in.wav a.mp3; cat a.mp3 a.mp3 a.mp3 > out", copies=3),
    "joined_tags.mp3": _mp3(
        "enc -q:a 4 -metadata title=a -write_id3v1 1 a.mp3; cat a.mp3 a.mp3 > out", copies=2
    ),
    "joined_bare.mp3": _bare(
        f"{_LAME} -t -b 64 in.wav a.mp3; {_LAME} -t -b 32 in.wav b.mp3; cat ?.mp3 > out", copies=2
    ),
    "mp3_cbr.wav": _bare(f"enc {_MP3} -f wav out"),
    "mp3_vbr.wav": _bare(f"enc {_MP3} -q:a 4 -f wav out"),
    "mp3_vbr_piped.wav": _bare(f"piped enc {_MP3} -q:a 4 -f wav -"),
    "ffmpeg.mp2": _mp3(
        "enc -b:a 64k -f mp2 out",
        rates=(16_000, 44_100),
        tiny=(16_000, 1, 0.2),
        late=481,
        padded=1152,
    ),
    "mp2.wav": _mp3(
        "enc -c:a mp2 -b:a 64k -f wav out",
        rates=(16_000, 44_100),
        tiny=(16_000, 1, 0.2),
        late=481,
        padded=1152,
    ),
}
OGG = {
    "oggenc.ogg": Recipe("oggenc -Q -t a in.wav -o out", channels=(1, 2, 3, 6)),
    "oggenc_piped.ogg": Recipe("cat in.wav | piped oggenc -Q --ignorelength -"),
    "oggenc_skeleton.ogg": Recipe("oggenc -Q --skeleton in.wav -o out"),
    "ffmpeg_piped.ogg": Recipe("piped enc -c:a libvorbis -f ogg -"),
    "sox_piped.ogg": Recipe("piped raw -t ogg -"),
    "remuxed.ogg": Recipe(
        "enc -c:a libvorbis a.webm; ff -i a.webm -c copy -f ogg out", padded=1024
    ),
    "segment.ogg": Recipe(
        "oggenc -Q in.wav -o a.ogg; pieces a.ogg; mv piece1.ogg out", (8000, 1, 0.4), copies=0
    ),
    "joined.ogg": Recipe(
        "oggenc -Q -s 1 in.wav -o a.ogg; oggenc -Q -s 2 in.wav -o b.ogg; cat ?.ogg > out", copies=2
    ),
    "tag_after.ogg": Recipe(f"{{ oggenc -Q in.wav -o -; {_ID3V1}; }} > out"),
    "opusenc.opus": _opus(f"{_OPUSENC} in.wav out", channels=(1, 2, 3, 6)),
    "opusenc_16k.opus": _opus(f"{_OPUSENC} --framesize 60 in.wav out", tiny=(16_000, 1, 0.3)),
    "opusenc_cover.opus": _opus(f"cover; {_OPUSENC} --picture cover.png in.wav out"),
    "opusenc_piped.opus": _opus(f"cat in.wav | piped {_OPUSENC} --ignorelength - -"),
    "ffmpeg_piped.opus": _opus(f"piped enc {_OPUS} -page_duration 100000 -f opus -"),
    "remuxed.opus": _opus(
        f"enc {_OPUS} a.webm; ff -i a.webm -c copy -page_duration 100000 -f opus out", padded=960
    ),
    "remuxed_one_page.opus": _opus(
        f"enc {_OPUS} a.webm; ff -i a.webm -c copy -page_duration 9000000 -f opus out", padded=960
    ),
    "first_segment.opus": _opus(
        f"{_OPUSENC} in.wav a.opus; pieces a.opus; mv piece0.opus out", copies=0
    ),
    "segment.opus": _opus(f"{_OPUSENC} in.wav a.opus; pieces a.opus; mv piece1.opus out", copies=0),
    "segment_from_zero.opus": _opus(
        f"{_OPUSENC} in.wav a.opus; pieces a.opus -reset_timestamps 1; mv piece1.opus out", copies=0
    ),
    "concatenated.opus": _opus(
        f"enc {_OPUS} a.opus; printf 'file a.opus\\n%.0s' 1 2 > list; ff -f concat -i list -c "
        "copy -f opus out",
        copies=2,
        padded=960,
    ),
    "joined.opus": _opus(f"{_OPUSENC} in.wav a.opus; cat a.opus a.opus > out", copies=2),
    "ffmpeg.spx": Recipe(
        "enc -c:a libspeex -f ogg out", (16_000, 1, 0.3), channels=(1,), rates=(16_000,), late=222
    ),
    "theora.ogv": Recipe("film -c:v libtheora -c:a libvorbis -f ogg out"),
}
CONTAINERS = {
    "aac.m4a": _aac("enc -f ipod out", channels=(1, 2, 6)),
    "aac_cover.m4a": _aac(
        "cover; enc -i cover.png -map 0 -map 1 -c:v copy -disposition:v attached_pic -movflags "
        "faststart -f ipod out"
    ),
    "aac_fragments.m4a": _aac(
        "piped enc -movflags empty_moov -frag_duration 200000 -f mp4 -", late=1024
    ),
    "aac_trimmed.m4a": _aac("enc a.m4a; ff -ss $HALF -i a.m4a -c copy -f ipod out", copies=0),
    "concatenated.m4a": _aac(
        "enc a.m4a; thrice a.m4a -f ipod out", copies=3, tiny=(16_000, 1, 0.2), late=1024
    ),
    "alac.m4a": _exact("enc -c:a alac -f ipod out", channels=(1, 2)),
    "adts.aac": _aac("enc -f adts out", late=1024),
    "adts_tags.aac": _aac(f"enc -write_id3v2 1 {_APE} -f adts out", late=1024),
    "joined.aac": _aac("enc a.aac; cat a.aac a.aac > out", copies=2, late=1024),
    "video.mp4": _aac("film -c:v mpeg4 -f mp4 out"),
    "video.mov": _exact(
        "film -c:v mpeg4 -c:a pcm_s16le -f mov out", (8000, 2, 0.1), channels=(1, 2)
    ),
    "video.mkv": _aac("film -c:v mpeg4 -c:a aac -f matroska out", late=1024),
    "video.avi": _bare(f"film -c:v mpeg4 {_MP3} -f avi out"),
    "video.ts": _aac("film -c:v mpeg2video -r 25 -c:a aac -f mpegts out", late=1024),
    "video.m2ts": _aac(
        "film -c:v mpeg2video -r 25 -c:a ac3 -b:a 32k -mpegts_m2ts_mode 1 -f mpegts out",
        rates=(44_100,),
        tiny=(44_100, 1, 0.2),
        late=256,
        padded=1536,
    ),
    "video.flv": _aac("film -c:a aac -f flv out", late=1024),
    "video.webm": _opus(f"film -c:v libvpx {_OPUS} -f webm out"),
    "opus.webm": _opus(f"enc {_OPUS} -f webm out"),
    "opus_live.webm": _opus(f"piped enc {_OPUS} -live 1 -f webm -"),
    "concatenated.webm": _opus(
        f"enc {_OPUS} a.webm; thrice a.webm -f webm out", copies=3, padded=960
    ),
    "paused.webm": _opus(f"enc -af 'asetpts=PTS+gte(T\\,'$HALF')*4/TB' {_OPUS} -f webm out"),
    "vorbis.webm": Recipe("enc -c:a libvorbis -f webm out", padded=1024),
    "flac.mka": _exact("enc -c:a flac -f matroska out"),
    # ffmpeg loses its first block.
    "ffmpeg.wma": _aac("enc -c:a wmav2 -b:a 48k -f asf out", copies=0),
    "ffmpeg.ac3": _aac(
        "enc -b:a 64k -f ac3 out", rates=(44_100,), tiny=(44_100, 1, 0.2), late=256, padded=1536
    ),
    "ffmpeg.wv": _exact("enc -f wv out", channels=(1, 2)),
    "sox.amr": Recipe(
        "sox in.wav -C 7 -t amr-nb out",
        (8000, 1, 0.4),
        channels=(1,),
        rates=(8000,),
        late=40,
        padded=160,
    ),
}
RECIPES = {**UNCOMPRESSED, **FLAC, **MPEG, **OGG, **CONTAINERS}
THROUGH_PYAV = {*CONTAINERS, "ffmpeg_g722.wav", "ffmpeg_alac.caf", "flac_32.flac", "ffmpeg.spx"}


def signal(rate, channels, seconds, length=None):
    """A rising tone, which no shift maps onto itself, with another level in each channel.

    It is exact in 16 bits.
    """
    time = np.arange(round(rate * seconds) if length is None else length)[:, None] / rate
    tone = np.sin(2 * np.pi * (200 * time + 500 * time**2 / seconds))
    return (np.rint(tone * 12_000 * 0.85 ** np.arange(channels)) / 2**15).astype(np.float32)


def make(name, rate, channels, seconds):
    """Run a recipe, and return the bytes of its file."""
    with tempfile.TemporaryDirectory() as folder:
        soundfile.write(
            f"{folder}/in.wav", (signal(rate, channels, seconds) * 2**15).astype(np.int16), rate
        )
        settings = (
            f"RATE={rate} KHZ={rate / 1000} CHANNELS={channels} LENGTH={seconds} "
            f"HALF={seconds / 2}\n"
        )
        done = subprocess.run(
            ["bash", "-c", settings + _SHELL + RECIPES[name].command],
            cwd=folder,
            capture_output=True,
        )
        assert done.returncode == 0, done.stderr
        return Path(folder, "out").read_bytes()


def by_ffmpeg(path, rate):
    """Return ffmpeg's own decoding at this rate, as `[frames, channels]`."""
    options = f"-vn -ar {rate} -c:a pcm_f32be -f au -".split()
    output = subprocess.check_output(["ffmpeg", "-nostdin", "-v", "quiet", "-i", path, *options])
    start, channels = struct.unpack_from(">4xI12xI", output)
    return np.frombuffer(output, ">f4", offset=start).reshape(-1, channels).astype(np.float32)


if __name__ == "__main__":
    FIXTURES.mkdir(exist_ok=True)
    for name, recipe in RECIPES.items():
        if not (FIXTURES / name).exists():
            (FIXTURES / name).write_bytes(make(name, *recipe.tiny))
