"""A sample's audio and text belong together, or the sample is refused with the remedy."""

import datetime
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

from tests.cli.running import result
from tests.helpers import assert_same
from tests.speech.corpus import decode, encode, noise, write_manifest, write_seqbin
from torchdata_ext import DataError, DataLoader, LogMel, PadCollate, SeqbinAudioDataset, SpecAugment
from torchdata_ext.cli.main import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RATE = 16_000


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, seconds=1, rate=RATE, seed=0, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(encode(noise(round(seconds * rate), seed=seed), rate, **options))
    return name


def manifest(content, name="list.csv"):
    Path(name).write_text(content)
    return name


def seconds(dataset):
    return [len(sample["audio"]) / sample["sample_rate"] for sample in dataset]


@pytest.mark.parametrize(
    "names", [("start", "end"), ("start_sec", "end_sec"), ("from", "to"), ("begin_ms", "end_ms")]
)
@pytest.mark.parametrize(
    "cells",
    [
        ("0.5s", "1.5s"),
        ("8 000", "24 000"),
        [datetime.timedelta(seconds=k) for k in (1, 2)],
        ("0m01", "0m02"),
    ],
    ids=str,
)
def test_bounds_that_do_not_parse_are_refused(names, cells):
    rows = [{"path": write("a.wav", 4), **dict(zip(names, cells, strict=True))}]
    with pytest.raises(DataError, match=rf"{names[0]}.*'offset': None"):
        SeqbinAudioDataset(rows)
    assert seconds(SeqbinAudioDataset(rows, columns={"offset": None})) == [4]


@pytest.mark.parametrize("cells", ["2024-05-01 10:00:00,2024-05-01 10:00:04", "Paris,Rome", ","])
def test_dates_and_words_are_no_bounds(cells):
    assert seconds(
        SeqbinAudioDataset(manifest(f"path,start,end\n{write('a.wav', 4)},{cells}"))
    ) == [4]


@pytest.mark.parametrize("stored", ["loose", "seqbin"])
@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3"])
@pytest.mark.parametrize("options", [{}, {"crop": 0.5}, {"sample_rate": 8000}])
def test_audio_shorter_than_its_line_says(stored, format, options):
    path = write("a.audio", 2, format=format)
    if stored == "seqbin":
        path = f"{write_seqbin('a.seqbin', [Path(path).read_bytes()])}_1"
    rows = [{"path": path, "duration": stated} for stated in (2.2, 4)]
    dataset = SeqbinAudioDataset(rows, **options)
    assert len(dataset[0]["audio"])
    for read in (lambda: dataset[1], lambda: list(DataLoader(dataset, 2, collate_fn=PadCollate()))):
        with pytest.raises(
            DataError, match=r"lasts 2\.00 s, but its manifest gives 4\.00 s.*'duration': None"
        ):
            read()
    assert SeqbinAudioDataset(rows, columns={"duration": None}).durations.tolist() == [2, 2]


def test_pack_and_inspect_keep_the_evidence_of_a_short_recording(capsys):
    source = manifest(f"path,duration\n{write('a.wav', 2)},4\na.wav,2")
    assert (
        main(["pack", source, "packed", "--workers=1"]) == 1
        and "gives 4.00 s" in capsys.readouterr().err
    )
    assert "gives 4.00 s" in result(capsys, "inspect", source, code=1)[0]["problems"][0]["reason"]
    assert (
        len(result(capsys, "pack", source, "packed", "--skip-bad", "--workers=1")["skipped"]) == 1
    )


@pytest.mark.parametrize("lacking", [{}, {"text": None}, {"text": float("nan")}])
def test_a_missing_text_needs_a_rule(lacking):
    rows = [
        {"path": write("a.wav"), **own} for own in ({"text": ""}, lacking, {"text": "x"}, lacking)
    ]
    with pytest.raises(
        DataError,
        match=r"2 of 4 utterances have no text\. The first is .*item 1\. Pass missing_text=",
    ):
        SeqbinAudioDataset(rows)
    assert [sample["text"] for sample in SeqbinAudioDataset(rows, missing_text="empty")] == [
        "",
        "",
        "x",
        "",
    ]
    kept = SeqbinAudioDataset(rows, missing_text="drop", speed=(1, 2))
    assert [sample["text"] for sample in kept] == list(kept.column("text")) == ["", "x"] * 2
    assert kept.durations.tolist() == [1, 1, 0.5, 0.5] and "4 without a text" in repr(kept)


def test_the_commands_need_that_rule_too(capsys):
    (
        write("kaldi/a.wav"),
        manifest("u a.wav\nv a.wav\n", "kaldi/wav.scp"),
        manifest("v hello\n", "kaldi/text"),
    )
    assert main(["pack", "kaldi", "packed"]) == 1 and "--missing-text" in capsys.readouterr().err
    assert (
        "wav.scp, line 1"
        in result(capsys, "verify", "kaldi", "--workers=1", code=1)["problems"][0]["reason"]
    )
    assert len(eval(result(capsys, "inspect", "kaldi", "--missing-text=drop")[0]["python"])) == 1
    result(capsys, "pack", "kaldi", "packed", "--missing-text=drop", "--workers=1")
    assert list(SeqbinAudioDataset("packed").column("text")) == ["hello"]


def test_a_crop_has_the_whole_text_only_on_request():
    source = manifest(f"path,sentence\n{write('a.wav', 4)},all of it")
    cropped = SeqbinAudioDataset(source, crop=1)
    assert "text" not in cropped[0] and cropped.column("text")[0] == "all of it"
    assert SeqbinAudioDataset(source, crop=1, fields=["text"])[0]["text"] == "all of it"
    with pytest.raises(DataError, match="has no texts"):
        SeqbinAudioDataset("a.wav", fields=["text"])


def test_a_crop_refuses_an_audio_field_that_it_would_miss():
    rows = [{"path": write("a.wav", 8), "other": write("b.wav", 2)}]
    for _ in range(5):
        with pytest.raises(DataError, match=r"b\.wav.*lasts 2\.00 s, and crop="):
            SeqbinAudioDataset(rows, audio_fields=["other"], crop=1)[0]
    assert len(SeqbinAudioDataset(rows, audio_fields=["other"], crop=9)[0]["other"]) == 2 * RATE


def test_whisper_refuses_what_it_cannot_hold():
    whisper, files = LogMel.whisper(layout="model"), [write("a.wav"), write("long.wav", 31)]
    with pytest.raises(ValueError, match=r"long\.wav.* lasts 31\.00 s.*max_duration=30"):
        SeqbinAudioDataset(files, transform=[whisper, SpecAugment()])
    with pytest.raises(ValueError, match="max_duration=30"):
        list(
            DataLoader(
                SeqbinAudioDataset(files).subset([1], transform=whisper), collate_fn=PadCollate()
            )
        )
    for options, count in (({"max_duration": 30}, 1), ({"crop": 30}, 2)):
        assert len(list(SeqbinAudioDataset(files, transform=whisper, **options))) == count


@pytest.mark.parametrize("source", ["loose", "seqbin"])
@pytest.mark.parametrize(
    "after", [[], [lambda sample: {"input_features": sample["input_features"]}, SpecAugment()]]
)
def test_whispers_mask_is_that_of_transformers(source, after):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor()
    files = [write(f"{k}.wav", length) for k, length in enumerate((1, 2.003, 30))]
    audio = [decode(Path(name).read_bytes())[0].numpy() for name in files]
    expected = extractor(audio, sampling_rate=RATE, return_attention_mask=True).attention_mask
    if source == "seqbin":
        files = write_seqbin("a.seqbin", [Path(name).read_bytes() for name in files])
    dataset = SeqbinAudioDataset(files, transform=[LogMel.whisper(layout="model"), *after])
    (batch,) = DataLoader(dataset, 3, collate_fn=PadCollate(mask={"input_features": "mask"}))
    assert np.array_equal(batch["mask"], expected) and batch["input_features_lengths"].tolist() == [
        100,
        201,
        3000,
    ]


def test_a_mask_is_not_made_up_for_features_that_were_padded_elsewhere():
    samples = [{"input_features": torch.zeros(80, 3000)}]
    assert PadCollate()(samples)["input_features_lengths"].tolist() == [3000]
    with pytest.raises(ValueError, match="padded already"):
        PadCollate(mask={"input_features": "mask"})(samples)


@pytest.mark.parametrize("loader", [DataLoader, data.DataLoader])
@pytest.mark.parametrize("collate", [None, list, PadCollate()])
@pytest.mark.parametrize("transform", [None, LogMel(), lambda sample: sample["audio"][:9]])
def test_the_parts_of_a_sum_never_mix_rates(loader, collate, transform):
    low, high = (
        SeqbinAudioDataset(write(f"{rate}.wav", 1, rate), transform=transform)
        for rate in (8000, RATE)
    )
    with pytest.raises(ValueError, match=r"8000 Hz in .* and 16000 Hz in .*sample_rate="):
        list(loader((low + high).subset([0, 1]), 2, collate_fn=collate))
    assert len(list(loader(low + high, 1, collate_fn=collate))) == 2


def test_the_members_of_a_stack_may_differ_in_rate():
    low, high = (SeqbinAudioDataset([write(f"{rate}.wav", 1, rate)] * 2) for rate in (8000, RATE))
    ((narrow, wide),) = DataLoader(data.StackDataset(low, high), 2)
    assert (narrow["audio"].shape, wide["audio"].shape) == ((2, 8000), (2, RATE))


@pytest.mark.parametrize("missing", [0, 1, 4999])
@pytest.mark.parametrize("column", ["path", "clean", "text_filepath"])
def test_no_file_is_borrowed_from_the_working_folder(missing, column):
    for name in ("own/a.wav", "a.wav", "b.wav"):
        write(name), manifest("words", name.replace(".wav", ".txt"))
    rows = [
        {"path": "a.wav", "clean": "a.wav", "text_filepath": "a.txt", "duration": 1}
        for _ in range(5000)
    ]
    rows[missing][column] = rows[missing][column].replace("a.", "b.")
    with pytest.raises(
        (FileNotFoundError, DataError), match=rf"line {missing + 1}: .* in \S+/own\b(?! or)"
    ):
        SeqbinAudioDataset(write_manifest(Path("own/a.jsonl"), rows), audio_fields=["clean"])


@pytest.mark.parametrize(
    "first", [{"path": "a.wav"}, {"path": "b.wav", "offset": None}, {"path": "b.wav", "offset": ""}]
)
def test_a_segment_without_a_start_begins_at_zero(first):
    write("a.wav", 4), write("b.wav", 4)
    rows = [{**first, "duration": 1}, *[{"path": "a.wav", "offset": 2, "duration": 1}] * 5000]
    rows += [
        {"path": "b.wav", "offset": None, "duration": 3.9},
        {"path": write("c.wav", 4), "duration": 3},
    ]
    dataset = SeqbinAudioDataset(
        [{**row, "clean": "a.wav"} for row in rows], audio_fields=["clean"]
    )
    ends = dataset.subset([0, 1, -2, -1])
    assert seconds(ends) == [len(sample["clean"]) / RATE for sample in ends] == [1, 1, 4, 4]
    assert_same(dataset[0]["audio"], SeqbinAudioDataset("a.wav")[0]["audio"][:RATE])


def test_audio_without_a_header_has_its_lines_rate():
    write_seqbin("a.seqbin", [np.full(32_000, 100, "<i2").tobytes()])

    def rate(line, **options):
        return SeqbinAudioDataset([{"path": "a.seqbin_1", **line}], **options)[0]["sample_rate"]

    assert rate({"sample_rate": RATE}) == rate({"sampling_rate": RATE, "duration": 2}) == RATE
    assert rate({"sample_rate": 44_100, "duration": 4}) == rate({}) == 8000
    assert rate({"duration": 2}, raw_sample_rate=RATE) == RATE
    with pytest.raises(DataError, match=r"no header, and lasts 4\.00 s.*raw_sample_rate="):
        rate({"duration": 2})


@pytest.mark.parametrize(
    "flags", [["--flac"], ["--flac", "--sample-rate=8000"], ["--sample-rate=8000"]]
)
def test_pack_flattens_no_peak(capsys, flags):
    Path("a.wav").write_bytes(encode(2 * np.sin(np.arange(4000) / 20), subtype="FLOAT"))
    result(capsys, "pack", "a.wav", "packed", "--workers=1", *flags)
    packed = SeqbinAudioDataset("packed")[0]
    assert_same(packed, SeqbinAudioDataset("a.wav", sample_rate=packed["sample_rate"])[0])


def test_pack_writes_no_secret(capsys):
    url = "https://me:SECRET@files.invalid/a.pdf?token=SECRET"
    line = {"path": write("a.wav"), "id": url, "page": url, "more": {"links": [f"see {url} too"]}}
    result(capsys, "pack", write_manifest(Path("a.jsonl"), [line]), "packed", "--workers=1")
    written = Path("packed/manifest.jsonl").read_text()
    assert "SECRET" not in written and json.loads(written)["more"] == {
        "links": ["see https://files.invalid/a.pdf too"]
    }


@pytest.mark.parametrize(
    "above", ["# made on Monday, by hand", "#path|text", "My corpus", "My corpus,,", "// a\n\n# b"]
)
@pytest.mark.parametrize(
    "rows", ["a.wav|one two", "a|one two", "a.wav,one two", "path,text\na.wav,one two"]
)
def test_a_title_or_comment_above_a_list(above, rows):
    write("a.wav")
    assert list(SeqbinAudioDataset(manifest(f"{above}\n{rows}")).column("text")) == ["one two"]


def test_a_comment_above_json_lines():
    content = f'# {{a}}, b\n\n// c\n{{"path": "{write("a.wav")}", "text": "x"}}\n'
    assert SeqbinAudioDataset(manifest(content))[0]["text"] == "x"
    with pytest.raises(DataError, match="line 5: not JSON"):
        SeqbinAudioDataset(manifest(content + "{oops"))


def test_a_corpus_of_nothing_is_refused():
    with pytest.raises(DataError, match=r"list\.csv has no utterance"):
        SeqbinAudioDataset(manifest("path,text"))


def test_a_first_line_that_may_be_a_row_is_never_passed_over():
    write("#1 hit.wav"), write("a.wav")
    assert len(SeqbinAudioDataset(manifest("#1 hit.wav|one two\na.wav|three four"))) == 2
    with pytest.raises(DataError, match=r"line 1: .*If it is a title or a comment"):
        SeqbinAudioDataset(manifest("my take.xyz\na.wav"))


@pytest.mark.parametrize("option", ["crop", "sample_rate", "speed"])
def test_an_option_is_not_assigned_in_vain(option):
    with pytest.raises(AttributeError, match=f"Make another, with {option}="):
        setattr(SeqbinAudioDataset(write("a.wav")), option, 1)


@pytest.mark.parametrize("version", [3, 4])
def test_an_id3_tag_of_size_zero_before_its_cover(version):
    mp3, picture = encode(noise(RATE), format="MP3"), np.random.default_rng(0).bytes(200_000)
    size = bytes(
        len(picture) >> (7 if version == 4 else 8) * k & (127 if version == 4 else 255)
        for k in (3, 2, 1, 0)
    )
    tag = (
        b"ID3"
        + bytes([version])
        + bytes(6)
        + b"TSSE\0\0\0\2\0\0\0x"
        + b"APIC"
        + size
        + bytes(2)
        + picture
        + bytes(10)
    )
    Path("a.mp3").write_bytes(tag + mp3), Path("b.mp3").write_bytes(mp3)
    tagged, plain = SeqbinAudioDataset(["a.mp3", "b.mp3"])
    assert_same(tagged, plain)


@pytest.mark.parametrize(("container", "default"), [("matroska", 0), ("matroska", 1), ("mp4", 1)])
def test_the_default_audio_track_is_read(container, default):
    av = pytest.importorskip("av")
    with av.open("a.video", "w", container) as file:
        streams = [file.add_stream("flac", rate=RATE, layout="mono") for _ in range(2)]
        streams[default].disposition = av.stream.Disposition.default
        for number, stream in enumerate(streams):
            frame = av.AudioFrame.from_ndarray(
                np.full((1, RATE), 8192 * (number + 1), np.int16), "s16", "mono"
            )
            frame.sample_rate, frame.pts = RATE, 0
            file.mux(stream.encode(frame) + stream.encode(None))
    assert SeqbinAudioDataset([{"path": "a.video"}])[0]["audio"].unique().tolist() == [
        0.25 * (default + 1)
    ]


def test_a_list_that_an_option_names_is_padded():
    samples = [{"labels": [1, 2, 3], "ids": [7]}, {"labels": [4, 5, 6], "ids": []}]
    batch = PadCollate(pad_value={"labels": -100}, mask={"ids": "mask"})(samples)
    assert (batch["labels"].tolist(), batch["mask"].tolist()) == (
        [[1, 2, 3], [4, 5, 6]],
        [[1], [0]],
    )
