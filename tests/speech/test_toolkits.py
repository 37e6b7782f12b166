"""A manifest means what the toolkit that wrote it means."""

import csv
import io
import json
import random
import re
import shutil
import subprocess
import zipfile

import pytest
import soxr
import torch

from tests import internals
from tests.helpers import assert_same
from tests.speech.corpus import decode, encode, noise
from torchdata_ext import DataError, SeqbinAudioDataset

DATA = encode(noise(9000, 2), 1000)
BOTH = decode(DATA)
WHOLE = BOTH.mean(0)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in ("a.wav", "b.wav"):
        (tmp_path / name).write_bytes(DATA)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def load(content, name="manifest", **options):
    with open(name, "w", newline="") as file:
        file.write(content if isinstance(content, str) else json.dumps(content))
    return SeqbinAudioDataset(name, **options)


def texts(dataset):
    return [sample.get("text") for sample in dataset]


@pytest.mark.parametrize(
    ("content", "first", "stop"),
    [
        ("path,begin_time,end_time\na.wav,2.5,3.5", 2500, 3500),
        ("path,startTime,stopTime\na.wav,2.5,3.5", 2500, 3500),
        ("path,Start (s),End (s)\na.wav,2.5,3.5", 2500, 3500),
        ("path,start_ms,end_ms\na.wav,2500,3500", 2500, 3500),
        ("path,start_ms,duration_ms\na.wav,2500,1000", 2500, 3500),
        ("path,start_sample,end_sample\na.wav,25,35", 25, 35),
        ("path,start_time,end_time\na.wav,0:02.5,00:00:03.500", 2500, 3500),
        ("path,start_time,duration\na.wav,2.5,1", 2500, 3500),
        ("path,onset,offset\na.wav,2.5,3.5", 2500, 3500),
        ("path,offset,end\na.wav,2.5,3.5", 2500, 3500),
        ("path,start_date,end_date,answer_start,duration_ms\na.wav,2020,2021,7,9000", 0, 9000),
        ("path,is_first,is_last\na.wav,1,0", 0, 9000),
        ("path,start_sec,end_sec\na.wav,100,109", 0, 9000),
        ("path,begin_time,end_time\na.wav,0.25,9.25", 0, 9000),
        ("path,begin_time,end_time\na.wav,0.05,9", 50, 9000),
        ("path,start_sample,end_sample\na.wav,50000,59000", 0, 9000),
        ("path,offset,duration,end_ms\na.wav,2,1,103000", 2000, 3000),
        ("wav,start,stop\na.wav,1099.9999999999998,2200.0000000000005", 1100, 2200),
        ("path,start_time,end_time\na.wav,NaN,NaN", 0, 9000),
        ("path,offset,duration\na.wav,NaN,NaN", 0, 9000),
        ("ID,duration,wav,start,stop\nu,9,a.wav,0,0", 0, 9000),
        ("ID,duration,wav,start,stop\nu,9,a.wav,500,500", 500, 9000),
        ({"u": {"wav": {"file": "a.wav", "start": 500}}}, 500, 9000),
        ({"audio_filepath": "a.wav", "offset": 2, "duration": 0}, 2000, 9000),
        (
            {"audio_filepath": "a.wav", "offset": 0.5, "duration": 1, "source_audio_offset": 70},
            500,
            1500,
        ),
        ({"key": "u", "wav": "a.wav", "txt": "x", "start": 1, "end": 2.5}, 1000, 2500),
        (
            {
                "version": "v1",
                "audios": [{"path": "a.wav", "segments": [{"begin_time": 1, "end_time": 2}]}],
            },
            1000,
            2000,
        ),
        ("id\taudio\tn_frames\ttgt_text\nu\ta.wav:100:250\t250\tx", 100, 350),
        *((f"path,duration\na.wav,{unknown}", 0, 9000) for unknown in ("NaN", "n/a", "#N/A", "")),
    ],
)
def test_segments(content, first, stop):
    dataset = load(content)
    assert_same(dataset[0]["audio"], WHOLE[first:stop])
    assert dataset.durations[0] == pytest.approx((stop - first) / 1000)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("path,stop_time\na.wav,3", "'stop_time'"),
        ("path,end_time\na.wav,3\na.wav,5", "'end_time'"),
        (
            '{"path": "a.wav", "start_time": 1, "end_time": 2}\n{"path": "b.wav", "end_time": 4}',
            "line 2.*'end_time'",
        ),
        ("path,debut,end_time\na.wav,2,3", "'end_time'"),
        ("path,duration,end_time\na.wav,1,3", "'end_time'"),
        ("path,t_from,end_time\na.wav,2,3", "'t_from'"),
        ("path,start_time,end_frame\na.wav,2,300", "'end_frame'"),
        ("path,start_frame,end_frame\na.wav,200,300", "'start_frame'"),
        ("path,begin,end\na.wav,2,3", "'begin'"),
        ("path,from,to\na.wav,2,3", "'from'"),
        ("path,start_time,length\na.wav,2,3", "'length'"),
        ("path,start_time,end_time\na.wav,,3", "no 'start_time'"),
        ("wav,start,stop\na.wav,2.5,3.5", "'start' should count samples"),
        ("wav;start;stop\na.wav;1.000;2.000", "may be thousands of samples"),
        ("path,offset,duration\na.wav,n/a,3", "'offset' is 'n/a'"),
        ("path,start_time,end_time\na.wav,2,NaN", "'end_time' is 'NaN'"),
        ("a.wav|2.5|3.5|some words", "'column_2'"),
    ],
)
def test_half_a_segment_is_refused_by_name(content, named):
    with pytest.raises(DataError, match=named):
        load(content)
    assert_same(load(content, columns={"offset": None, "end": None})[0]["audio"], WHOLE)


def test_lines_of_several_toolkits_in_one_manifest():
    rows = [
        {"wav": "a.wav", "begin_time": 1, "end_time": 2},
        {"wav": "a.wav", "offset": 3, "duration": 2},
    ]
    rows.append({"wav": {"file": "a.wav", "start": 5, "stop": 9}})
    assert_same(
        [one["audio"] for one in SeqbinAudioDataset(rows)],
        [WHOLE[1000:2000], WHOLE[3000:5000], WHOLE[5:9]],
    )


@pytest.mark.parametrize(
    "mark", ["$data_root", "${data_folder}", "{data_folder}", "$data_folder", "{root}"]
)
def test_speechbrain_roots(mark):
    assert len(load(f"ID,wav\nu,{mark}/a.wav")) == len(load(f"{mark}/a.wav|some words")) == 1


def test_fairseq_zip():
    with zipfile.ZipFile("audio.zip", "w") as archive:
        archive.writestr("features.npy", b"\x93NUMPY" + bytes(99))
        archive.writestr("u.wav", DATA)
    features, audio = (
        f"{one.header_offset + 30 + len(one.filename)}:{one.file_size}"
        for one in archive.infolist()
    )
    assert_same(load(f"id\taudio\nu\taudio.zip:{audio}")[0]["audio"], WHOLE)
    with pytest.raises(DataError, match="holds features, not audio"):
        load(f"id\taudio\nu\taudio.zip:{features}")


def test_nemo_texts_in_files_and_lines_to_skip(folder):
    (folder / "a.txt").write_text("hello\n")
    rows = [
        {"audio_filepath": "gone.wav", "_skipme": 1},
        {"audio_filename": "a.wav", "text_filepath": "a.txt"},
    ]
    assert texts(SeqbinAudioDataset(rows)) == ["hello"]


@pytest.mark.parametrize("source", ["", "train", "train/transcripts.txt"])
def test_mls(folder, source):
    (book := folder / "mls/train/audio/12/345").mkdir(parents=True)
    (book / "12_345_000001.flac").write_bytes(encode(noise(10), 1000, "FLAC"))
    (folder / "mls/train/transcripts.txt").write_text("12_345_000001\tguten tag\n")
    sample = SeqbinAudioDataset(folder / "mls" / source, fields="id")[0]
    assert (sample["id"], sample["text"]) == ("12_345_000001", "guten tag")


def test_fleurs(folder):
    (folder / "audio/dev").mkdir(parents=True)
    (folder / "a.wav").rename(folder / "audio/dev/1001.wav")
    dataset = load(
        '903\t1001.wav\t"Hi, you.\thi you\th i | y o u |\t32000\tFEMALE\n',
        "dev.tsv",
        fields="gender",
    )
    assert (dataset[0]["text"], dataset[0]["gender"], dataset.durations[0]) == (
        "hi you",
        "FEMALE",
        2,
    )


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a.wav|one two|0\nb.wav|three four|17", ["one two", "three four"]),
        ("a.wav|0|one two\nb.wav|17|three", ["one two", "three"]),
        ("a.wav|yes|0\nb.wav|file|1", ["yes", "file"]),
        ("a.wav|one two|p225\nb.wav|three four|p226", ["one two", "three four"]),
        ("a.wav|anna|ZH|你好\nb.wav|anna|EN|hi there", ["你好", "hi there"]),
        (
            "a|In 1450, he|In fourteen fifty, he\nb|Mr. X|Mister X",
            ["In fourteen fifty, he", "Mister X"],
        ),
        ("a|1|one\nb|2|two", ["one", "two"]),
        ("a|good bye\nb|play song.mp3", ["good bye", "play song.mp3"]),
        (
            'sep=|\na.wav|"one\ntwo"|0\nb.wav|three four|1\na.wav|five six|1',
            ["one\ntwo", "three four", "five six"],
        ),
        ("a.wav\tone, two\nb.wav\tthree", ["one, two", "three"]),
        ('a.wav,"one, two"\nb.wav,three', ["one, two", "three"]),
        ('"a.wav|one, ""two""|0"\nb.wav|three four|1', ['one, "two"', "three four"]),
    ],
)
def test_the_text_of_a_list_without_a_header(content, expected):
    assert texts(load(content)) == expected


@pytest.mark.parametrize(
    "content", ["a.wav|yes|anna", "a.wav|good morning|Anna Smith", "a.wav|ab cd|xy zw|0"]
)
def test_an_unclear_list_asks(content):
    with pytest.raises(
        DataError, match=r"may be column_2 .* or column_3 .*columns=\{'text': 'column_2'\}"
    ):
        load(content)
    assert texts(load(content, columns={"text": "column_2"})) == [content.split("|")[1]]


def test_the_names_of_a_lists_columns():
    assert load("a.wav|one two|7", fields="speaker")[0]["speaker"] == "7"
    assert load("a|Mr. X|Mister X", fields="raw_text")[0]["raw_text"] == "Mr. X"
    assert texts(load("a|Mr. X|Mister X", columns={"text": "raw_text"})) == ["Mr. X"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\na.wav,good morning", "'label' looks like one"),
        ("path,asr_transcript\na.wav,hello", "'asr_transcript' looks like one"),
        ("path,text,label\na.wav,,hello", "Every text is empty"),
        ("a.wav||3", "Every text is empty"),
    ],
)
def test_a_text_that_seems_lost_is_said(content, message):
    with pytest.warns(UserWarning, match=message):
        load(content)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("seed", range(30))
def test_whatever_the_csv_module_writes(delimiter, seed, monkeypatch):
    # So that some cells span two blocks.
    internals.replace(monkeypatch, manifest_block=40 if seed % 2 else 1000)
    rng, file = random.Random(seed), io.StringIO()
    cells = [
        "x" + "".join(rng.choices(["a", " b", ",", ";", '"', "\n", "\n\n", "\tc"], k=4)) + "y"
        for _ in range(20)
    ]
    order = slice(None, None, rng.choice([1, -1]))
    csv.writer(file, delimiter=delimiter).writerows(
        row[order] for row in [["path", "text"], *(["a.wav", c] for c in cells)]
    )
    assert texts(load(file.getvalue())) == cells


@pytest.mark.parametrize(
    "content",
    [
        'path,text\n"a.wav,""one, two"""\nb.wav,three',
        '"path,text";\n"a.wav,""one, two""";\n"b.wav,three";',
        'path\ttext\na.wav\t"one, two"\nb.wav\tthree',
        'path\ttext\n"a.wav\tone, two"\nb.wav\tthree',
    ],
)
def test_rows_that_excel_quoted(content):
    assert texts(load(content)) == ["one, two", "three"]


def test_kaldi_channels_and_open_ends(folder):
    (folder / "wav.scp").write_text("r a.wav\n")
    (folder / "utt2dur").write_text("u 99\n")
    (folder / "segments").write_text("u r 1.00 -1.00 1\nv r 0 2 0\n")
    dataset = SeqbinAudioDataset(folder)
    assert_same([sample["audio"] for sample in dataset], [BOTH[1, 1000:], BOTH[0, :2000]])
    assert dataset.durations.tolist() == [8, 2]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("flac -c -d -s a.wav |", WHOLE),
        ("cat 'a.wav' |", WHOLE),
        ("/opt/sph2pipe_v2.5/sph2pipe -f wav -p -c 2 a.wav |", BOTH[1]),
        ("sox a.wav -t wav - remix 1 |", BOTH[0]),
        ("flac -cds a.wav | sox -t wav - -c 1 -b 16 -t wav - |", WHOLE),
        (
            "ffmpeg -nostdin -i a.wav -ac 1 -ar 2000 -f wav - 2>/dev/null |",
            soxr.resample(WHOLE.numpy(), 1000, 2000),
        ),
    ],
)
def test_a_command_that_only_decodes(command, expected):
    dataset = load(f"u {command}", "wav.scp")
    assert_same(dataset[0]["audio"], torch.as_tensor(expected))
    assert dataset.durations[0] == 9


@pytest.mark.parametrize(
    "command",
    [
        "sox a.wav -t wav - remix 2",
        "sox a.wav -D -c 1 -t wav -",
        "ffmpeg -v 0 -i a.wav -ac 1 -f wav -",
        "ffmpeg -v 0 -i a.wav -acodec pcm_s16le -f wav pipe:1",
    ],
)
def test_commands_against_the_programs(command):
    if not shutil.which(command.split()[0]):
        pytest.skip("The program isn't installed.")
    with open("piped.wav", "wb") as file:
        subprocess.run(command.split(), stdout=file, stderr=subprocess.DEVNULL, check=True)
    ours, theirs = (
        load(f"u {command} |", "wav.scp", mono=False),
        SeqbinAudioDataset("piped.wav", mono=False),
    )
    torch.testing.assert_close(ours[0]["audio"], theirs[0]["audio"], atol=2**-15, rtol=0)


@pytest.mark.parametrize(
    "command",
    [
        "sox a.wav -t wav - speed 0.9 |",
        "sox a.wav -t wav - trim 1 2 |",
        "sox -v 0.5 a.wav -t wav - |",
        "sox -r 8000 a.wav -t wav - |",
        "sox a.wav b.wav -t wav - |",
        "ffmpeg -ss 1 -i a.wav -f wav - |",
        "flac -c -d --skip=5 a.wav |",
        "sph2pipe -f wav -t 1:2 a.wav |",
        "cat a.wav | wav-reverberate - - |",
        "cat a.wav; touch ran |",
        "cat $(touch ran) |",
    ],
)
def test_any_other_command_is_refused(folder, command):
    with pytest.raises(DataError, match="line 1: this is a command, and with"):
        load(f"u {command}", "wav.scp")
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path\nfeats.ark:17", "a Kaldi archive"),
        ("path\nclips\\a.wav", "write its folders with '/'"),
        ("shards/0.tar\nshards/1.tar", "a list of archives"),
        ("PK\3\4", "a zip archive or a spreadsheet"),
        ("ARROW1", "Arrow f"),
        ({"audio_filepath": ["a.wav", "b.wav"]}, "a list of 2 files"),
    ],
)
def test_a_refusal_names_the_real_cause(content, cause):
    with pytest.raises((DataError, FileNotFoundError), match=cause) as error:
        load(content)
    assert "root=" not in str(error.value) and "damaged" not in str(error.value)


@pytest.mark.parametrize(
    "content", ["path\ngone.wav", "path,duration\na.wav,long", "path,duration\n{name},1"]
)
def test_control_characters_stay_text(folder, content):
    (folder / (name := "\x1b[2J\a.wav")).write_bytes(b"RIFF")
    with pytest.raises((DataError, FileNotFoundError), match=r"\\x1b\[2J") as error:
        load(content.format(name=name), "\x1b[2J\r.csv")[0]
    assert str(error.value).isprintable()


@pytest.mark.parametrize("channels", [(1, 2, 7), ("A", "C"), (0, -1), (12, 4512), ([0, 1],)])
def test_a_mono_file_is_read_under_its_one_channel(folder, channels):
    data = encode(noise(100), 1000)
    for k in range(len(channels)):
        (folder / f"{k}.wav").write_bytes(data)
    samples = list(
        SeqbinAudioDataset(
            [{"path": f"{k}.wav", "channel": one} for k, one in enumerate(channels)] * 2
        )
    )
    assert_same(
        [sample["audio"] for sample in samples], [decode(data).reshape(-1)] * 2 * len(channels)
    )


@pytest.mark.parametrize(
    ("stored", "sides"), [(1, "AB"), (1, (0, 1)), (2, ("agent", "customer")), (2, ("A", "other"))]
)
def test_two_sides_of_one_file_never_get_the_same_mix(folder, stored, sides):
    (folder / "call.wav").write_bytes(encode(noise(100, stored), 1000))
    rows = [{"path": "call.wav", "channel": side, "duration": 0.1} for side in sides]
    far_apart = [rows[0], *[{"path": "a.wav", "duration": 9}] * 5000, rows[1]]
    for source in (rows, far_apart):
        with pytest.raises(DataError, match=r"call\.wav.* several .*columns=\{'channel': None\}"):
            SeqbinAudioDataset(source)
    assert len(SeqbinAudioDataset(rows, columns={"channel": None})) == 2


def test_a_list_of_some_channels_is_refused():
    with pytest.raises(DataError, match=r"channel is \[1, 2\]"):
        SeqbinAudioDataset([{"path": "a.wav", "channel": one} for one in ([0, 1], [1, 2])])


def test_an_end_time_that_has_no_start_trims_only_when_named():
    content = "path,end_time,speaker\na.wav,3,17\nb.wav,5,2"
    with pytest.raises(DataError, match=r"no column has its start.*columns=\{'end': 'end_time'\}"):
        load(content)
    assert_same(load(content, columns={"end": None})[0]["audio"], WHOLE)
    assert_same(load(content, columns={"end": "end_time"})[0]["audio"], WHOLE[:3000])


@pytest.mark.parametrize(
    "content",
    [
        "a|Anna Smith|hello there you\nb|Ben Jones|good bye now",
        "a|你好世界|ni3 hao3 shi4 jie4\nb|再见|zai4 jian4",
        "a|今日は天気|きょうはてんき\nb|明日|あした",
        "a|Hello there|h@loU DEr\nb|Good bye|gUd baI",
        "a|1|1\nb|2|2",
        "a|el gato duerme en la casa|o gato dorme na casa\nb|buenos días a todos|bom dia a todos",
        "a.wav|3",
        "a.wav|p225\nb.wav|p226",
        "a.wav\tp225\nb.wav\tp226",
        "a.wav|anna\nb.wav|ben\n" * 4,
    ],
)
def test_a_doubtful_text_in_a_list_is_asked_for(content):
    with pytest.raises(DataError, match=r"has no header.*columns=\{'text': 'column_"):
        load(content)
    assert texts(load(content, columns={"text": "column_2"}))[0] == re.split("[|\t\n]", content)[1]


@pytest.mark.parametrize(
    ("line", "columns", "text", "frames"),
    [
        ({"path": "a.wav", "transcript": "hi", "text_filepath": "gone.txt"}, {}, "hi", 9000),
        (
            {"path": "a.wav", "label": "hi", "text_filepath": "gone.txt"},
            {"text": "label"},
            "hi",
            9000,
        ),
        ({"path": "a.wav", "text_filepath": None}, {}, None, 9000),
        ({"path": "a.wav", "txt": [4, 2]}, {}, None, 9000),
        ({"audio": {"path": "a.wav", "bytes": "UklG"}, "text": "hi"}, {}, "hi", 9000),
        ({"wav": {"file": "a.wav", "start": 5}, "stop": 100}, {}, None, 95),
    ],
)
def test_a_toolkits_name_that_is_used_in_another_way(line, columns, text, frames):
    sample = load(line, columns=columns)[0]
    assert (sample.get("text"), len(sample["audio"])) == (text, frames)


def test_gigaspeech_from_hugging_face(folder):
    content = (
        "sid,speaker,text_tn,begin_time,end_time,path,aid\nb,N/A,HI "
        "<PERIOD>,0.25,9.0,audio/POD1.wav,POD1"
    )
    with pytest.raises(FileNotFoundError, match=r"whole recording.*'audio': 'sid'"):
        load(content)
    segment = load(content, columns={"audio": "sid"}, fields="id")[0]
    (folder / "audio").mkdir()
    (folder / "a.wav").rename(folder / "audio/POD1.wav")
    cut = load(content, fields="id")[0]
    assert_same([segment["audio"], cut["audio"]], [WHOLE, WHOLE[250:]])
    assert (segment["id"], segment["text"]) == (cut["id"], cut["text"]) == ("b", "HI <PERIOD>")
