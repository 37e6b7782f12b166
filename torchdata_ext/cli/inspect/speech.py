"""What `inspect` says about a speech corpus."""

import argparse
import contextlib
import shlex
from collections import Counter
from typing import Any

import numpy as np

from torchdata_ext.audio.recording import Damaged, Unsupported
from torchdata_ext.audio.wav import PcmRecording
from torchdata_ext.cli.targets import field_names, speech_sources
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted
from torchdata_ext.core.errors import DataError
from torchdata_ext.core.summary import Summary
from torchdata_ext.speech.corpus import Corpus
from torchdata_ext.speech.dataset import RATE_LABEL, SeqbinAudioDataset
from torchdata_ext.speech.locations import UtterancePlace
from torchdata_ext.speech.manifests.roles import Roles
from torchdata_ext.speech.manifests.sources import build_index

_LOOKED_AT = 200  # Recordings of a corpus.
_DECODED = 10  # Seconds at the end of each, where one that was cut short shows it.
_USUAL_RAW_RATE = 8000
_SHOWN = 5  # Problems.
_WORTH_PACKING = 1000  # Loose files.


class _Survey:
    """A survey counts the rates and read paths of some recordings, and lists their problems."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self.rates: Counter[int] = Counter()
        self.paths: Counter[str] = Counter()
        self.problems: list[dict[str, str]] = []

    def add(self, row: int) -> None:
        try:
            self.paths[self._read(row)] += 1
        except (Damaged, DataError, OSError) as error:
            self.paths["unreadable" if isinstance(error, Unsupported | OSError) else "damaged"] += 1
            self._note(self._corpus.place(row), error)

    def add_array(self, name: str, row: int) -> None:
        field = self._corpus.array_fields[name]
        try:
            if field.has(row):
                field.read(row)
                self.paths["array"] += 1
        except (Damaged, DataError, OSError) as error:
            self.paths["damaged"] += 1
            self._note(field.place(row), error)

    def _note(self, place: UtterancePlace, error: Exception) -> None:
        path, unit, number = place
        self.problems.append({"file": path, "place": f"{unit} {number}", "reason": str(error)})

    def _read(self, row: int) -> str:
        """Try a row's recording, count its rate, and return the name of its read path."""
        corpus = self._corpus
        source = corpus.source(row)
        recording = corpus.open(row, source, whole=False)
        if not isinstance(recording, PcmRecording):  # Its size has shown that it is all there.
            count = min(recording.frames, _DECODED * recording.rate)
            recording.read(source, recording.frames - count, count)
        corpus.try_row(row)
        self.rates[corpus.rate(row) or recording.rate] += 1
        return recording.decoder


def _spread(rows: Array) -> list[int]:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), _LOOKED_AT)).astype(int)].tolist()


def _command(name: str, arguments: argparse.Namespace, *paths: str) -> str:
    """Return another command of ours, with this one's options for reading the data."""
    flags = ["--root", arguments.root] if arguments.root else []
    flags += [f"--split={name}" for name in arguments.split or ()]
    flags += [f"--array-field={name}" for name in arguments.array_field or ()]
    if arguments.missing_text:
        flags.append(f"--missing-text={arguments.missing_text}")
    flags += [f"--column={role}={column or ''}" for role, column in arguments.column]
    if arguments.raw_sample_rate != _USUAL_RAW_RATE:
        flags.append(f"--raw-sample-rate={arguments.raw_sample_rate}")
    return shlex.join(["torchdata-ext", name, *flags, "--", *paths])


def _dataset_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return those of the dataset's options that the command line has changed."""
    splits = arguments.split or []
    rate = arguments.raw_sample_rate
    options = {
        "split": splits[0] if len(splits) == 1 else splits,
        "root": arguments.root,
        "array_fields": field_names(arguments.array_field),
        "columns": dict(arguments.column),
        "raw_sample_rate": None if rate == _USUAL_RAW_RATE else rate,
        "missing_text": arguments.missing_text,
    }
    return {name: value for name, value in options.items() if value}


def _open(
    sources: list[str], arguments: argparse.Namespace, options: dict[str, Any]
) -> SeqbinAudioDataset:
    """Open a corpus. If it has only arrays, add their names to `options`."""
    try:
        return SeqbinAudioDataset(sources, **options)
    except (DataError, FileNotFoundError) as error:
        if arguments.array_field is not None or "array_fields=" not in str(error):
            raise
        with contextlib.suppress(DataError, FileNotFoundError):
            roles = Roles(dict(arguments.column), (), (), None)
            index = build_index(speech_sources(sources, arguments), roles)
            options["array_fields"] = list(index.array_fields)
    return SeqbinAudioDataset(sources, **options)


def describe(sources: list[str], arguments: argparse.Namespace) -> tuple[dict[str, Any], Summary]:
    """Return what `--json` prints about a corpus, and the summary that is printed otherwise."""
    options = _dataset_options(arguments)
    dataset = _open(sources, arguments, options)
    corpus, durations = dataset._core.corpus, dataset._core.selection.durations
    recordings, survey = corpus.index.recordings(), _Survey(corpus)
    # The dataset gives a duration of 0 to each recording whose header it had to read and couldn't.
    unmeasured = np.intersect1d(recordings, dataset._core.rows()[durations == 0])
    for row in sorted({*_spread(recordings), *_spread(unmeasured)}):
        survey.add(row)
    for name in corpus.array_fields:
        kept = dataset._core.rows()
        for row in sorted({*_spread(kept), *_spread(kept[dataset.lengths(name) == 0])}):
            survey.add_array(name, row)
    rates = sorted(survey.rates.items(), key=lambda pair: (-pair[1], pair[0]))
    kind = "file" if corpus.array_fields else "recording"
    advice, seen = [], f"of {counted(survey.paths.total(), kind)} looked at"
    if len(rates) > 1:
        options["sample_rate"] = rates[0][0]
        advice.append(
            f"Sample rates differ, so it needs sample_rate=. The commonest is {rates[0][0]} Hz."
        )
    if (np.asarray(corpus.index.entry)[recordings] == 0).sum() >= _WORTH_PACKING:
        advice.append(
            "Loose files are slow to open. Pack them:\n    "
            f"{_command('pack', arguments, *sources, 'packed')}"
        )
    problems = survey.problems
    if problems:
        lines = [
            "{file}, {place}: {reason}".format(**one).replace("\n", " ")
            for one in problems[:_SHOWN]
        ]
        advice.append("\n    ".join([f"{len(problems)} {seen} can't be read:", *lines]))
        advice.append(f"To check every utterance:\n    {_command('verify', arguments, *sources)}")
    written = "".join(f", {name}={value!r}" for name, value in options.items())
    python = f"SeqbinAudioDataset({sources[0] if len(sources) == 1 else sources!r}{written})"
    found = {
        "kind": "speech",
        "utterances": len(dataset),
        "recordings": len(recordings),
        "hours": float(np.nansum(durations)) / 3600,
        "sample_rates": sorted(survey.rates),
        "read_paths": dict(survey.paths),
        "python": python,
        "advice": advice,
        "problems": problems,
    }
    summary = dataset._summary()
    rows = [row for row in summary.rows if row[0] != RATE_LABEL]
    if rates:
        counts = [f"{count} at {rate} Hz" for rate, count in rates]
        rows.append((RATE_LABEL, ", ".join([*counts, seen])))
    paths = [f"{count} {name}" for name, count in survey.paths.items()]
    rows.append(("read path", ", ".join([*paths, seen])))
    return found, summary._replace(rows=rows)
