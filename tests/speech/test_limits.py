"""Small files that expand are refused by name, in a process with little memory to spare."""

import gzip
import resource
import struct
import sys
from pathlib import Path

import psutil
import pytest

from tests.helpers import run_python
from torchdata_ext import DataError, SeqbinAudioDataset

LINE = b'{"audio_filepath": "a.wav", "duration": 1, "text": "'
EXPANDING = {
    "line.jsonl.gz": (LINE, b"x", 60, "over 8 MiB long"),
    "cells.csv.gz": (b"path,text\n", b",", 60, "over 8 MiB long"),
    "entry.json.gz": (b"[[", b"{},", 60, "over 8 MiB long|expands"),
    "list.json.gz": (b"[", LINE + b'"},', 200, "expands over 100 times"),
    "numbers.json.gz": (b"[", b"0,", 60, "not a JSON object"),
    "rows.csv.gz": (b"path\n", b"a.wav\n", 60, "expands over 100 times"),
    "blank.jsonl.gz": (LINE + b'"}', b"\n", 60, "blank|expands"),
    "spaces.json.gz": (b"[", b" ", 60, "blank"),
    "nothing.csv.gz": (b"", b" ", 60, "over 8 MiB long"),
    "kaldi.scp": (b"u ", b"x", 60, "over 8 MiB long"),
}


def refuse_all():
    Path("a.wav").touch()
    for name, (head, piece, mebibytes, _) in EXPANDING.items():
        Path(name).write_bytes(
            gzip.compress(head) + gzip.compress(piece * ((1 << 20) // len(piece))) * mebibytes
        )
    for name, size in (("tiny.seqbin", 4 << 28), ("zeros.seqbin", 1 << 36)):
        with open(name, "wb") as file:
            file.write(struct.pack("<iii", 1, (1 << 28) - 9, 4))
            file.truncate(size)  # It is sparse, and takes no room.
    messages = {name: one[-1] for name, one in EXPANDING.items()}
    messages |= {"tiny.seqbin": "must average 64 bytes", "zeros.seqbin": "points backwards"}
    limit = psutil.Process().memory_info().vms + (400 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for name, message in messages.items():
        with pytest.raises(DataError, match=f"{name}.*({message})"):
            SeqbinAudioDataset(name)
        Path(name).unlink()


@pytest.mark.skipif(
    sys.platform != "linux", reason="It needs a limit on address space, and sparse files."
)
def test_input_past_a_limit_is_refused(tmp_path):
    run_python("from tests.speech.test_limits import refuse_all; refuse_all()", tmp_path)


def test_a_manifest_that_merely_compresses_well_is_read(tmp_path):
    (tmp_path / "a.wav").touch()
    (tmp_path / "m.gz").write_bytes(gzip.compress((LINE + b'x"}\n') * 20_000))
    assert len(SeqbinAudioDataset(tmp_path / "m.gz")) == 20_000


@pytest.mark.parametrize("form", [b"%s\n%s\n", b"[%s, %s]"])
def test_a_long_line_is_read_from_a_file_that_does_not_expand(tmp_path, form):
    (tmp_path / "a.wav").touch()
    (tmp_path / "m").write_bytes(form % (LINE + b"x" * (9 << 20) + b'"}', LINE + b'y"}'))
    assert list(map(len, SeqbinAudioDataset(tmp_path / "m").column("text")[:])) == [9 << 20, 1]
