"""Kaldi's data folders, and its shell commands in place of paths.

Commands that only decode a file are understood, and none is ever run.
"""

import functools
import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchdata_ext.speech.manifests.records import MIX, ManifestRecord, Records, runs
from torchdata_ext.speech.manifests.text import bad_line, pairs
from torchdata_ext.storage import dependencies, paths

_QUOTED = re.compile(r"""'[^']*'|"[^"$`\\]*\"""")
_QUIET = re.compile(r"\s(2>\s*/dev/null|<\s*/dev/null)(?=[\s|])")
_SHELL = re.compile(r"""[$`;&<>*?(){}\[\]\\"']|\s#|\|\|""")
_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout")

# Each option that leaves the sound as it is, with a pattern for its value, or None if it takes
# none.
_CommandOptions = dict[str, str | None]
_FLAC: _CommandOptions = dict.fromkeys(
    ("--decode", "--stdout", "--silent", "--totally-silent", "--force")
)
_SPH2PIPE: _CommandOptions = {"-f": "wav|rif", "-p": None, "-c": "[12]"}
_SOX: _CommandOptions = dict.fromkeys(
    ("-q", "-R", "-D", "--no-dither", "-s", "-2", "-V", "-V0", "-V1", "-V2", "-V3")
)
_SOX |= dict.fromkeys(("-t", "--type"), "wav|wavpcm|flac|sph|nist|mp3|ogg|vorbis|opus|aiff?|au|sox")
_SOX |= dict.fromkeys(("-b", "--bits"), "16|24|32") | dict.fromkeys(
    ("-e", "--encoding"), r"(signed|float)[a-z-]*"
)
_SOX |= dict.fromkeys(("-r", "--rate"), r"[0-9]{4,6}|[0-9]{1,3}(\.[0-9]+)?k") | {
    "-c": "1",
    "--channels": "1",
}
_FFMPEG: _CommandOptions = dict.fromkeys(
    ("-y", "-nostdin", "-hide_banner", "-nostats", "-vn", "-bitexact")
)
_FFMPEG |= dict.fromkeys(("-v", "-loglevel", "-threads", "-ab", "-b:a", "-i"), ".+")
_FFMPEG |= dict.fromkeys(("-acodec", "-c:a", "-codec:a"), "pcm_(s16|s24|s32|f32)le")
_FFMPEG |= {
    "-f": "wav",
    "-ar": _SOX["-r"],
    "-ac": "1",
    "-map_channel": r"0\.0\.[0-9]{1,3}",
    "-sample_fmt": "s16",
}

_BY_UTTERANCE = {"text": "text", "utt2dur": "duration", "utt2spk": "speaker"}


class Decoding(NamedTuple):
    """This is what a command does: it decodes a file, and may take one channel and resample it."""

    path: str
    channel: int | None = None
    rate: int | None = None


class _Unknown(Exception):
    """This error gives the word at which a command does something that we don't reproduce."""


def _options(words: list[str], known: _CommandOptions) -> Iterator[tuple[str, str]]:
    """Yield each option with its value, and each other word as the value of the option ""."""
    rest = iter(words)
    for word in rest:
        if word == "-" or not word.startswith("-"):
            yield "", word
            continue
        if word not in known and known.get(word[:2]):
            option, value = word[:2], word[2:]
        else:
            option, value = word, ""
        if option not in known:
            raise _Unknown(word)
        pattern = known[option]
        if pattern and not re.fullmatch(pattern, value := value or next(rest, "")):
            raise _Unknown(f"{option} {value}")
        yield option, value


def _hertz(text: str | None) -> int | None:
    if text is None:
        return None
    if text.endswith("k"):
        return round(float(text[:-1]) * 1000)
    return int(text)


def _only(files: list[str]) -> str:
    if len(files) != 1:
        raise _Unknown(" ".join(files))
    return files[0]


def _cat(words: list[str]) -> Decoding:
    return Decoding(_only([value for _, value in _options(words, {})]))


def _flac(words: list[str]) -> Decoding:
    rest = [word for word in words if not re.fullmatch("-[cdsf]+", word)]
    return Decoding(_only([value for option, value in _options(rest, _FLAC) if not option]))


def _sph2pipe(words: list[str]) -> Decoding:
    given = list(_options(words, _SPH2PIPE))
    channel = dict(given).get("-c")
    path = _only([value for option, value in given if not option])
    return Decoding(path, int(channel) - 1 if channel else None)


def _ffmpeg(words: list[str]) -> Decoding:
    given = list(_options(words, _FFMPEG))
    output = _only([value for option, value in given if not option])
    if output not in _STREAMS:
        raise _Unknown(output)
    path = _only([value for option, value in given if option == "-i"])
    before, after = (
        dict(part)
        for part in (given[: given.index(("-i", path))], given[given.index(("-i", path)) :])
    )
    overrides = {"-ar", "-ac"} & set(before)
    if overrides:  # They would overrule the file's own header.
        raise _Unknown(overrides.pop())
    channel = MIX if "-ac" in after else None
    if "-map_channel" in after:
        channel = int(after["-map_channel"][4:])
    return Decoding(path, channel, _hertz(after.get("-ar")))


def _sox(words: list[str]) -> Decoding:
    """sox takes each file after its options, first the input and then the output.

    Effects follow.
    """
    files: list[str] = []
    channel, rate = None, None
    given = _options(words, _SOX)
    for option, value in given:
        if option in ("-r", "--rate", "-c", "--channels"):
            if len(files) != 1:  # They would overrule the file's own header.
                raise _Unknown(f"{option} {value}")
            if option in ("-c", "--channels"):
                channel, rate = MIX, rate
            else:
                channel, rate = channel, _hertz(value)
        elif not option and len(files := [*files, value]) == 2:
            break
    if len(files) < 2 or files[1] not in _STREAMS:
        raise _Unknown(files[-1] if files else "sox")
    effects = " ".join(f"{option} {value}".strip() for option, value in given)
    pattern = rf"(?:(?:remix ([1-9][0-9]?|-)|channels (1))\s*)?(?:rate(?: ({_SOX['-r']}))?)?"
    match = re.fullmatch(pattern, effects)
    if not match:
        raise _Unknown(effects)
    if match[1] or match[2]:
        channel = int(match[1]) - 1 if match[1] and match[1] != "-" else MIX
    return Decoding(files[0], channel, rate or _hertz(match[3]))


_PROGRAMS: dict[str, Callable[[list[str]], Decoding]] = {
    "cat": _cat,
    "flac": _flac,
    "sph2pipe": _sph2pipe,
}
_PROGRAMS |= {"sox": _sox, "ffmpeg": _ffmpeg}


@functools.lru_cache(1024)  # The segments of one recording share its command.
def _understood(command: str) -> Decoding:
    command = _QUIET.sub("", command).rstrip().removesuffix("|")
    special = _SHELL.search(_QUOTED.sub("x", command))
    if special:
        raise _Unknown(special[0].strip())
    whole = None
    for stage in command.split("|"):
        try:
            program, *words = shlex.split(stage) if "'" in stage or '"' in stage else stage.split()
        except ValueError:
            raise _Unknown("|") from None
        reader = _PROGRAMS.get(posixpath.basename(program))
        if reader is None:
            raise _Unknown(program)
        step = reader(words)
        if (step.path in _STREAMS) == (whole is None):  # Only the first stage reads a file.
            raise _Unknown(step.path)
        if whole is None:
            whole = step
            continue
        resamples_again = whole.rate and step.rate not in (None, whole.rate)
        picks_again = whole.channel is not None and (step.channel or 0) > 0
        if resamples_again or picks_again:  # That isn't plain decoding.
            raise _Unknown(stage.strip())
        channel = step.channel if whole.channel is None else whole.channel
        whole = Decoding(whole.path, channel, whole.rate or step.rate)
    assert whole is not None
    return whole


def is_command(path: str) -> bool:
    return path.rstrip().endswith("|")


def decoding(manifest: str, number: int | str, command: str) -> Decoding:
    """Return what a line's command would decode, or raise if it does anything more."""
    try:
        return _understood(command)
    except _Unknown as unknown:
        problem = (
            f"this is a command, and with {str(unknown)[:80]!r} it does more than decode a file"
        )
        remedy = "Commands are never run: write the audio to files, and give their paths."
        raise bad_line(manifest, number, problem, remedy) from None


def _table(path: str) -> dict[str, str]:
    table: dict[str, str] = {}
    for number, key, value in pairs(path):
        if table.setdefault(key, value) != value:
            raise bad_line(path, number, f"{key!r} is there twice")
    return table


def kaldi_records(scp: str) -> tuple[str, Iterator[Records]]:
    """Return the file that lists the utterances, `segments` or else `scp`, and their records."""
    folder = os.path.dirname(scp)
    recordings = _table(scp)
    files = {column: paths.join(folder, name) for name, column in _BY_UTTERANCE.items()}
    tables = {column: _table(path) for column, path in files.items() if dependencies.isfile(path)}
    segments = paths.join(folder, "segments")
    listing = segments if dependencies.isfile(segments) else scp
    if listing is segments:  # A refusal should name the line that has the command.
        for number, _, path in pairs(scp):
            if path.endswith("|"):
                decoding(scp, number, path)

    def record(number: int, key: str, value: str) -> ManifestRecord:
        found = {"id": key, "path": value}
        for column, table in tables.items():
            if key in table:
                found[column] = table[key]
        if listing is segments:
            recording, *times = value.split() or [""]
            if recording not in recordings:
                raise bad_line(segments, number, f"{scp} has no recording {recording!r}")
            if len(times) not in (0, 2, 3):
                raise bad_line(
                    segments,
                    number,
                    "after its recording it needs a start, an end and perhaps a channel",
                )
            found["path"] = recordings[recording]
            found.update(zip(("offset", "end_time", "channel_selector"), times, strict=False))
        return found

    lines = runs(pairs(listing))
    return listing, (
        Records([line[0] for line in some], [record(*line) for line in some]) for some in lines
    )
