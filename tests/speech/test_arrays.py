"""`array_fields`: tokens and features in manifests, loose files, tars and packed corpora."""

import io
import json
import pickle

import numpy as np
import pytest
import torch

from tests.helpers import ROOT, assert_same
from tests.speech.corpus import write_manifest
from tests.speech.shard_writers import AUDIO, TEXTS, WAVS, write_tar
from torchdata_ext import (
    BucketBatchSampler,
    Cached,
    DataError,
    DataLoader,
    PadCollate,
    SeqbinAudioDataset,
)
from torchdata_ext.cli.main import main

CODES = [np.arange(2 * length).reshape(length, 2) * 300 for length in (3, 1, 4)]
FORMS = ["inline.jsonl", "loose.jsonl", "loose.csv", "inline.tsv", "a.tar"]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def npy(values, **options):
    file = io.BytesIO()
    np.save(file, values, **options)
    return file.getvalue()


def write(folder, form, with_audio):
    path, lines, members = folder / form, [], {}
    for k, codes in enumerate(CODES):
        files = {f"u{k}.codes.npy": npy(codes.astype("u2"))}
        line = {"codes": codes.tolist() if "inline" in form else f"u{k}.codes.npy"}
        if with_audio:
            files[f"u{k}.wav"], line["audio"] = WAVS[k], f"u{k}.wav"
        lines.append(line | {"text": TEXTS[k]})
        members |= files | {f"u{k}.txt": TEXTS[k].encode()}
    if form == "a.tar":
        return write_tar(path, members)
    for name, data in members.items():
        (folder / name).write_bytes(data)
    if form.endswith(".jsonl"):
        return write_manifest(path, lines)
    delimiter = "," if form.endswith(".csv") else "\t"
    rows = [lines[0], *(line.values() for line in lines)]
    path.write_text("\n".join(delimiter.join(map(str, row)) for row in rows), "utf-8")
    return path


def expected(with_audio):
    samples = [{"codes": torch.tensor(CODES[k]), "text": TEXTS[k]} for k in range(3)]
    if with_audio:
        return [one | {"audio": AUDIO[k], "sample_rate": 8000} for k, one in enumerate(samples)]
    return samples


def check(source, with_audio, **options):
    dataset = SeqbinAudioDataset(source, array_fields=["codes"], **options)
    for sample, wanted in zip(dataset, expected(with_audio), strict=True):
        assert_same(dict(sorted(sample.items())), dict(sorted(wanted.items())))
    assert dataset.lengths("codes").tolist() == [3, 1, 4]
    return dataset


@pytest.mark.parametrize("with_audio", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_every_form(tmp_path, form, with_audio):
    source = write(tmp_path, form, with_audio)
    dataset = pickle.loads(pickle.dumps(check(source, with_audio)))
    assert "length of codes" in repr(dataset) and hasattr(dataset, "durations") == with_audio
    (batch,) = DataLoader(dataset, 3, collate_fn=PadCollate())
    assert batch["codes"].shape == (3, 4, 2) and batch["codes_lengths"].tolist() == [3, 1, 4]
    check(source, False, columns={"audio": None})


@pytest.mark.parametrize(
    ("form", "with_audio"), [("inline.jsonl", False), ("loose.jsonl", True), ("a.tar", False)]
)
def test_the_commands_find_arrays(tmp_path, form, with_audio, capsys):
    source = write(tmp_path, form, with_audio)
    for output in (tmp_path / "once", tmp_path / "twice"):
        assert main(["verify", str(source), "--workers", "1"]) == 0
        assert main(["inspect", str(source)]) == 0
        assert with_audio or "array_fields=['codes']" in capsys.readouterr().out
        assert main(["pack", str(source), str(output), "--workers", "1"]) == 0
        assert "array_fields=['codes']" in capsys.readouterr().out
        check(source := output, with_audio)


def test_version_3_of_a_packed_corpus():
    check(ROOT / "tests/fixtures/packed-3", True)


def test_subsets_sums_samplers_and_caches(tmp_path):
    dataset = check(write(tmp_path, "loose.jsonl", False), False)
    both = Cached(dataset.subset([2, 0]) + dataset.subset([1], transform=lambda one: one))
    assert both.lengths().tolist() == [4, 3, 1]
    assert list(both.column("id")) == ["u2.codes", "u0.codes", "u1.codes"]
    batches = BucketBatchSampler(both.lengths("codes"), max_batch_length=4)
    loader = DataLoader(both, batch_sampler=batches, collate_fn=PadCollate(), num_workers=1)
    assert sorted(text for batch in loader for text in batch["text"]) == sorted(TEXTS)


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "<u8", "<f2", ">f4", "<f8", "<c8"])
@pytest.mark.parametrize("order", "CF")
def test_files_equal_numpys(tmp_path, dtype, order):
    values = np.array(np.arange(24).reshape(4, 3, 2), dtype, order=order)
    np.save(tmp_path / "a.npy", values)
    got = SeqbinAudioDataset([{"x": tmp_path / "a.npy"}], array_fields=["x"])[0]["x"].numpy()
    assert np.array_equal(got, values) and got.flags.c_contiguous
    assert got.dtype == (np.int64 if values.dtype.kind in "iu" else values.dtype.newbyteorder("="))


def test_lists_have_one_type_in_all_rows():
    def read(*cells):
        dataset = SeqbinAudioDataset([{"x": cell} for cell in cells], array_fields=["x"])
        return [sample["x"] for sample in dataset]

    assert_same(read([1], [], [0.5]), [torch.tensor(one) for one in ([1.0], [], [0.5])])
    wide = [-(2**40), 7]
    assert_same(read(wide, "4 5", np.uint8([6])), list(map(torch.tensor, (wide, [4, 5], [6]))))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_bad_file_is_named_and_never_unpickled(tmp_path, capsys):
    files = {
        "pickled objects": npy(np.array([Touches(tmp_path / "ran")]), allow_pickle=True),
        "no .npy file": pickle.dumps(Touches(tmp_path / "ran")),
        "header gives 176 bytes": npy(CODES[0])[:-1],
        "header is damaged": npy(CODES[0]).replace(b"(3, 2)", b"(3, 2 "),
        "no array of numbers": npy(np.array(["a"])),
    }
    for k, data in enumerate(files.values()):
        (tmp_path / f"{k}.npy").write_bytes(data)
    manifest = write_manifest(tmp_path / "a.jsonl", [{"x": f"{k}.npy"} for k in range(5)])
    with pytest.warns(UserWarning, match="5 of 5 utterances will fail"):
        dataset = SeqbinAudioDataset(manifest, array_fields=["x"])
    for k, problem in enumerate(files):
        with pytest.raises(DataError, match=rf"{k}\.npy, utterance {k + 1}, in 'x': .*{problem}"):
            dataset[k]
    assert main(["verify", str(manifest), "--workers", "1", "--json"]) == 1
    assert len(json.loads(capsys.readouterr().out)["problems"]) == 5
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ({"x": [[1], [2, 3]]}, {}, "item 1: 'x' is .* neither"),
        ({"x": ["a"]}, {}, "item 1: 'x' is .* neither"),
        ({"x": None}, {}, "item 1: it has no audio, and no 'x'"),
        ({"x": 3}, {}, "item 1: 'x' is 3"),
        ({"x": "gone.npy"}, {}, "item 1: no such file"),
        ({"x": [1], "audio": "a.wav"}, {}, "item 0: it has no audio, where other"),
        ({"x": [1]}, {"array_fields": ["y"]}, "no 'y' among 'x'"),
        ({"x": [1]}, {"array_fields": []}, r"pass array_fields=\['x'\]"),
        ({"x": [1]}, {"crop": 1}, "would no longer match"),
        ({"x": [1]}, {"max_duration": 1}, "need audio"),
        ({"x": [1]}, {"fields": ["x"]}, "another kind of field"),
    ],
)
def test_refusals(line, options, message):
    with pytest.raises((DataError, ValueError, FileNotFoundError), match=message):
        SeqbinAudioDataset([{"x": [1]}, line], **{"array_fields": ["x"]} | options)


def test_sources_with_and_without_audio_are_not_mixed(tmp_path):
    sources = [write(tmp_path, "a.tar", True), write(tmp_path, "inline.jsonl", False)]
    with pytest.raises(DataError, match="3 of 6 utterances have no audio"):
        SeqbinAudioDataset(sources, array_fields=["codes"])


def test_arrays_beside_recordings_of_their_name_and_inline_in_a_tar(tmp_path):
    files = {"k.wav": WAVS[0], "k.a.npy": npy(CODES[0]), "k.a.wav": WAVS[1], "k.json": '{"b": [1]}'}
    path = write_tar(tmp_path / "a.tar", files)
    assert_same(SeqbinAudioDataset(path, audio_fields=["a"])[0]["a"], AUDIO[1])
    assert_same(SeqbinAudioDataset(path, array_fields=["a"])[0]["a"], torch.tensor(CODES[0]))
    path = write_tar(tmp_path / "b.tar", {"k.json": files["k.json"]})
    assert_same(list(SeqbinAudioDataset(path, array_fields=["b"])), [{"b": torch.tensor([1])}])


@pytest.mark.parametrize("row", [[[1, 2]], [[0.5, 1.5]], [[True, False]]])
def test_an_empty_list_goes_in_a_batch_with_the_others(row):
    dataset = SeqbinAudioDataset([{"x": []}, {"x": row}], array_fields=["x"])
    (batch,) = DataLoader(dataset, 2, collate_fn=PadCollate())
    assert_same(batch["x"][1], torch.tensor(row))
    assert batch["x_lengths"].tolist() == [0, 1]


def test_pack_takes_files_among_lists(tmp_path):
    (tmp_path / "a.wav").write_bytes(WAVS[0])
    np.save(tmp_path / "a.npy", CODES[0])
    lines = [{"audio": "a.wav", "x": cell} for cell in (CODES[0].tolist(), "a.npy")]
    manifest = write_manifest(tmp_path / "a.jsonl", lines)
    assert main(["pack", str(manifest), str(tmp_path / "out"), "--workers", "1"]) == 0
    packed = SeqbinAudioDataset(tmp_path / "out", array_fields=["x"])
    assert [sample["x"].tolist() for sample in packed] == [CODES[0].tolist()] * 2


def test_pack_refuses_arrays_that_its_own_keys_would_replace(tmp_path, capsys):
    manifest = write_manifest(tmp_path / "a.jsonl", [{"duration": [3, 1]}])
    assert main(["pack", str(manifest), str(tmp_path / "out"), "--workers", "1"]) != 0
    assert "'duration' can't be packed" in capsys.readouterr().err


def test_the_durations_of_phonemes_are_not_that_of_the_audio(tmp_path):
    (tmp_path / "a.wav").write_bytes(WAVS[0])
    lines = [{"audio": tmp_path / "a.wav", "duration": [3, 1]}]
    dataset = SeqbinAudioDataset(lines, array_fields=["duration"])
    assert dataset.durations.tolist() == [0.05] and dataset[0]["duration"].tolist() == [3, 1]
