import pickle
import struct

import pytest

from tests.speech.corpus import write_seqbin
from torchdata_ext import DataError, SeqbinReader, SeqbinWriter

ENTRIES = [b"first", b"", b"\x00\xffthird"]
LAYOUT = struct.pack("<7i", 1, 3, 4, 28, 33, 33, 40) + b"".join(ENTRIES)


def test_writes_the_original_layout(tmp_path):
    with SeqbinWriter(tmp_path / "a.seqbin") as writer:
        assert [writer.add(entry) for entry in ENTRIES] == [1, 2, 3]
    assert (tmp_path / "a.seqbin").read_bytes() == LAYOUT
    assert [path.name for path in tmp_path.iterdir()] == ["a.seqbin"]


def test_reads_the_original_layout_whatever_its_version(tmp_path):
    (tmp_path / "a.seqbin").write_bytes(b"\x07\x00\x00\x00" + LAYOUT[4:])
    reader = SeqbinReader(tmp_path / "a.seqbin")
    assert (list(reader), reader[-1], reader[1:]) == (ENTRIES, ENTRIES[2], ENTRIES[1:])
    assert list(pickle.loads(pickle.dumps(reader))) == ENTRIES
    with pytest.raises(IndexError, match="has 3 entries"):
        reader[3]


def test_wide_offsets(tmp_path):
    with SeqbinWriter(tmp_path / "a.seqbin", offset_bytes=8) as writer:
        writer.add(b"abc")
    assert (tmp_path / "a.seqbin").read_bytes() == struct.pack("<3i2q", 1, 1, 8, 28, 31) + b"abc"
    assert list(SeqbinReader(tmp_path / "a.seqbin")) == [b"abc"]


def test_an_error_leaves_no_file_and_nothing_is_overwritten_unasked(tmp_path):
    with pytest.raises(TypeError):
        write_seqbin(tmp_path / "a.seqbin", [b"ok", "not bytes"])
    assert not list(tmp_path.iterdir())
    path = write_seqbin(tmp_path / "a.seqbin", [b"old"])
    with pytest.raises(FileExistsError, match="overwrite=True"):
        SeqbinWriter(path)
    with SeqbinWriter(path, overwrite=True) as writer:
        writer.add(b"new")
        assert list(SeqbinReader(path)) == [b"old"]
    assert list(SeqbinReader(path)) == [b"new"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has 0 bytes"),
        (b"RIFF\x00\x00\x00\x00WAVEfmt ", "4 or 8"),
        (struct.pack("<3i", 1, 2**31 - 1, 4), "can't hold"),
        (LAYOUT[:-1], "inside utterance 3 of 3"),
        (struct.pack("<6i", 1, 2, 4, 24, 26, 25) + b"ab", "offset 2"),
    ],
)
def test_not_seqbin(tmp_path, content, message):
    (tmp_path / "a.seqbin").write_bytes(content)
    with pytest.raises(DataError, match=rf"a\.seqbin is not a complete seqbin file.*{message}"):
        SeqbinReader(tmp_path / "a.seqbin")


def test_a_replaced_file_is_noticed(tmp_path):
    reader = SeqbinReader(write_seqbin(tmp_path / "a.seqbin", [b"old"]))
    write_seqbin(tmp_path / "b.seqbin", [b"newer"]).replace(tmp_path / "a.seqbin")
    with pytest.raises(DataError, match="replaced"):
        reader[0]
