import gzip
import shutil
import tarfile
import tracemalloc

import pytest

from tests import internals
from tests.helpers import assert_same
from tests.speech.corpus import decode, encode, noise, write_manifest, write_seqbin
from torchdata_ext import DataError, SeqbinAudioDataset

WAVS = {
    name: encode(noise(frames, seed=frames), 1000) for name, frames in (("a", 500), ("b", 1250))
}
AUDIO = {name: decode(data)[0] for name, data in WAVS.items()}


@pytest.fixture
def folder(tmp_path):
    for name, data in WAVS.items():
        (tmp_path / f"{name}.wav").write_bytes(data)
    return tmp_path


def load(folder, content, name="manifest", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return SeqbinAudioDataset(folder / name, **options)


def check(dataset, texts=("día", "two")):
    assert dataset.durations.tolist() == [0.5, 1.25]
    expected = [
        {"audio": AUDIO[n], "sample_rate": 1000, "text": t}
        for n, t in zip("ab", texts, strict=True)
    ]
    assert_same([dataset[0], dataset[1]], expected)


DIALECTS = [
    '{"audio_filepath": "a.wav", "duration": 0.5, "text": "día"}\n{"audio_filepath": "./b.wav", '
    '"text": "two"}',
    '{"Feat": "a.wav", "feat_shape": [0.5], "TEXT": "día"}\n{"path": "b.wav", "duration": "1.25", '
    '"text": "two"}',
    '{"input": [{"feat": "a.wav", "shape": [0.5, 80]}], "output": [{"text": "día"}]}\n{"wav": '
    '"b.wav", "text": "two"}',
    '{\n"x": {"wav": "{data_root}/a.wav", "wrd": "día"},\n"y": {"wav": "$data_root/b.wav", "wrd": '
    '"two"}\n}',
    '[{"audio": {"path": "a.wav"}, "sentence": "día"}, {"audio": {"path": "b.wav"}, "sentence": '
    '"two"}]',
    "wav_filename,wav_filesize,transcript\na.wav,1,día\nb.wav,2,two",
    "client_id\tpath\tsentence\tage\nx\ta.wav\tdía\t\nx\tb\ttwo\t",
    "sep=;\nAudio Filepath;Duration;Text;\na.wav;0,5;día;\n;;;\nb.wav;1,25;two;",
    '"ID", "duration", "wav", "wrd"\n1, "0.5", "a.wav", "día"\n2, 1.25, b.wav, two',
    "a|dia|día\nb|two|",
]
SAVINGS = [
    lambda text: text.encode(),
    lambda text: ("\n" + text.replace("\n", "\r\n \r\n") + "\r\n\r\n").encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r").encode("utf-16"),
    lambda text: text.encode("utf-16-be"),
    lambda text: gzip.compress(text.encode("utf-32")),
]


@pytest.mark.parametrize("save", SAVINGS)
@pytest.mark.parametrize("content", DIALECTS)
def test_dialects_however_they_are_saved(folder, content, save):
    check(load(folder, save(content)))


@pytest.mark.parametrize(
    ("delimiter", "cells", "texts"),
    [
        ("\t", ['"unmatched', 'also"'], None),
        ("\t", ['"Quoted speech"', '"One" and "two"'], None),
        ("\t", ['"He said ""hi"""', '"tab\there"'], ['He said "hi"', "tab\there"]),
        (",", ['"unmatched', 'also"'], None),
        (",", ['"One" and "two"', 'a 5" nail'], None),
        (",", ['"a, ""b"""', '"two\nlines"'], ['a, "b"', "two\nlines"]),
    ],
)
def test_quotes_never_swallow_a_row(folder, delimiter, cells, texts):
    rows = [("path", "text"), *zip(("a.wav", "b.wav"), cells, strict=True)]
    check(load(folder, "\n".join(map(delimiter.join, rows))), texts or cells)


def test_own_columns_and_fields(folder):
    content = "clip,words said,Speaker\na.wav,día,x\nb.wav,two,y"
    with pytest.raises(DataError, match=r"line 1: .*columns=\{'audio'"):
        load(folder, content)
    columns = {"audio": "clip", "text": "words said"}
    check(load(folder, content, columns=columns))
    assert load(folder, content, columns=columns, fields="speaker")[1]["speaker"] == "y"
    with pytest.raises(DataError, match="no 'said'"):
        load(folder, content, columns={"audio": "clip", "text": "said"})


def test_fairseq(folder):
    (folder / "valid.wrd").write_text("día\ntwo\n")
    for root in (folder, "/moved/since"):
        check(load(folder, f"{root}\na.wav\t500\nb.wav\t1250\n", "valid.tsv"))
    with pytest.raises(DataError, match=r"valid\.wrd has 2 lines"):
        load(folder, f"{folder}\na.wav\t500\n", "valid.tsv")


def test_kaldi(folder):
    (folder / "wav.scp").write_text("u1 a.wav\nu2  b.wav\n")
    (folder / "text").write_text("u2 two\nu1 día\ns1 one\ns2\n")
    check(SeqbinAudioDataset(folder))
    (folder / "segments").write_text("s1 u2 0.25 1\ns2 u2 1 -1\nu1 u1\n")
    dataset = SeqbinAudioDataset(folder, fields=["id"])
    assert dataset.durations.tolist() == [0.75, 0.25, 0.5]
    assert_same(
        dataset[0], {"audio": AUDIO["b"][250:1000], "sample_rate": 1000, "text": "one", "id": "s1"}
    )


@pytest.mark.parametrize(
    ("name", "content"), [("wav.scp", "u1 touch ran |"), ("a.jsonl", '{"wav": "touch ran |"}')]
)
def test_a_command_is_refused(folder, name, content):
    with pytest.raises(DataError, match="line 1: this is a command"):
        load(folder, content, name)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "AIFF"])
def test_segments(tmp_path, format):
    (tmp_path / "a").write_bytes(data := encode(noise(9000), 1000, format))
    whole = decode(data)[0]
    for content, columns, first, stop in [
        ("path,offset,duration\na,5.5,2", None, 5500, 7500),
        ("path,offset,duration\na,,2", None, 0, 9000),
        ("path,offset,duration\na,8,1.1", None, 8000, 9000),
        ("wav,duration,start,stop\na,9,100,350", None, 100, 350),
        ("path,start,end\na,1,2", {"offset": "start", "end": "end"}, 1000, 2000),
        ("path,start,end\na,1,2", {"offset": None}, 0, 9000),
    ]:
        assert_same(load(tmp_path, content, columns=columns)[0]["audio"], whole[first:stop])
    with pytest.raises(DataError, match="'start' may be in seconds or in samples"):
        load(tmp_path, "path,start,end\na,1,2")
    with pytest.raises(DataError, match="from 8 to 12 s, in audio of 9 s"):
        load(tmp_path, "path,offset,duration\na,8,4")[0]


def test_loose_packed_and_archived_paths_mix(folder):
    write_seqbin(folder / "x.seqbin", [WAVS["b"], WAVS["a"]])
    with tarfile.open(folder / "x.tar", "w") as archive:
        archive.add(folder / "b.wav", "./in/b.wav")
    for first in ("a.wav", f"{folder}/a.wav", "x.seqbin_2"):
        check(load(folder, f"path,text\n{first},día\ntar:x.tar#in/b.wav,two"))
    with pytest.raises(DataError, match=r"line 2: .*x\.tar has no file 'c\.wav'"):
        load(folder, "path\ntar:x.tar#c.wav")
    (folder / "x.tar").write_bytes(gzip.compress((folder / "x.tar").read_bytes()))
    with pytest.raises(DataError, match="decompress it"):
        load(folder, "path\ntar:x.tar#in/b.wav")


def test_paths_are_found_beside_the_manifest_or_in_the_working_folder(folder, monkeypatch):
    (folder / "lists/clips").mkdir(parents=True)
    monkeypatch.chdir(folder)
    from_working_folder = load(folder, "path,text\na.wav,día\nb.wav,two", "lists/train.csv")
    monkeypatch.chdir("/")
    check(from_working_folder)
    for name in ("a.wav", "b.wav"):
        (folder / name).rename(folder / "lists/clips" / name)
    check(SeqbinAudioDataset(folder / "lists/train.csv"))


def test_a_missing_file_among_many_is_named_by_line(folder, monkeypatch):
    internals.replace(monkeypatch, manifest_block=100)
    names = [shutil.copy(folder / "a.wav", folder / f"n{k}.wav").name for k in range(40)]
    assert len(load(folder, "\n".join(names))) == 40
    (folder / "n33.wav").unlink()
    with pytest.raises(FileNotFoundError, match=r"manifest, line 35: no such file.*n33\.wav"):
        load(folder, "\n" + "\n".join(names))


def test_folders(folder):
    assert list(SeqbinAudioDataset(folder)[0]) == ["audio", "sample_rate"]
    (folder / "1-2.trans.txt").write_text("a día\nb two\n")
    check(SeqbinAudioDataset(folder))
    check(SeqbinAudioDataset(f"{folder}/*.wav"))
    (folder / "metadata.csv").write_text("file_name,transcription\na.wav,x\nb.wav,y\n")
    check(SeqbinAudioDataset(folder), "xy")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"path,text\n\na.wav,d\xeda", "line 3: this is not UTF-8"),
        (b"\x89HDF\r\n\x1a\n\0\0", "this is not text"),
        (b"path,text\na.wav,one, two", "line 2: it has 3 columns, and the header 2"),
        (b'path,duration\na.wav,"1,250"', "line 2: duration is '1,250'"),
        (b"path,duration\na.wav,long", "line 2: duration is 'long'"),
        (b'{\n"a": {"wav": "a.wav"},\n\n"b" {}}', "line 4: not JSON"),
        (b'{\n"a": {"wav": "a.wav"},\n"b": {}}', "entry 'b': no audio path"),
        (gzip.compress(b"path\na.wav\n" * 9, mtime=0)[:-9], "damaged"),
    ],
)
def test_bad_manifests(folder, content, message):
    with pytest.raises(DataError, match=rf"manifest\b.*{message}"):
        load(folder, content)


@pytest.mark.filterwarnings("error::UserWarning")
def test_printing_shows_what_is_left_out(folder):
    dataset = load(folder, DIALECTS[0], max_duration=1)
    assert (len(dataset), dataset[-1]["text"]) == (1, "día")
    assert "1 by duration" in repr(dataset)
    with pytest.raises(ValueError, match=r"leave no utterance\. They last from"):
        load(folder, DIALECTS[0], min_duration=1000)


def test_the_index_takes_under_100_bytes_a_line_beyond_the_text(tmp_path):
    write_seqbin(tmp_path / "a.seqbin", [b"\0\0"] * 1000)
    rows = [
        {"audio_filepath": f"a.seqbin_{k % 1000 + 1}", "duration": 1.5, "text": "x" * 20}
        for k in range(50_000)
    ]
    manifest = write_manifest(tmp_path / "a.jsonl", rows)
    tracemalloc.start()
    dataset = SeqbinAudioDataset(manifest)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held / len(dataset) < 20 + 100
