"""Reading Kaldi's data folders: wav.scp, and the tables beside it."""

import os
from collections.abc import Iterator

from torchdata_ext.speech.manifests.commands import decoding
from torchdata_ext.speech.manifests.lines import bad_line, pairs
from torchdata_ext.speech.manifests.records import ManifestRecord, Records, runs
from torchdata_ext.storage import dependencies, paths

_BY_UTTERANCE = {"text": "text", "utt2dur": "duration", "utt2spk": "speaker"}


def _table(path: str) -> dict[str, str]:
    table: dict[str, str] = {}
    for number, key, value in pairs(path):
        if table.setdefault(key, value) != value:
            raise bad_line(path, number, f"{key!r} is there twice")
    return table


def kaldi_records(scp: str) -> tuple[str, Iterator[Records]]:
    """Return the path of the file that lists the utterances, which is `segments` or else `scp`, and their records."""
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
                raise bad_line(segments, number, "after its recording it needs a start, an end and perhaps a channel")
            found["path"] = recordings[recording]
            found.update(zip(("offset", "end_time", "channel_selector"), times, strict=False))
        return found

    lines = runs(pairs(listing))
    return listing, (Records([line[0] for line in some], [record(*line) for line in some]) for some in lines)
