"""Arrow files, written by pyarrow. clients/ has the tests that need Hugging Face's `datasets`."""

import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest

from tests.helpers import assert_same
from tests.speech.corpus import encode
from tests.speech.shard_writers import AUDIO, TEXTS, WAVS
from torchdata_ext import DataError, DataLoader, PadCollate, SeqbinAudioDataset
from torchdata_ext.cli.main import main

arrow = pytest.importorskip("pyarrow")
EXPECTED = [{"audio": AUDIO[k], "sample_rate": 8000, "text": TEXTS[k]} for k in range(3)]
FILES = [{"bytes": data, "path": f"u{k}.wav"} for k, data in enumerate(WAVS)]


def write_arrow(path, columns, rows=2, new=arrow.ipc.new_stream, **options):
    table = arrow.table(columns)
    with new(str(path), table.schema, options=arrow.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path


def pack(source, output, *flags):
    assert main(["pack", str(source), str(output), "--workers", "1", *flags]) == 0
    return output


@pytest.mark.parametrize("new", [arrow.ipc.new_stream, arrow.ipc.new_file])
@pytest.mark.parametrize("audio", [FILES, WAVS, arrow.array(WAVS, arrow.large_binary())])
def test_audio_is_read_in_place(tmp_path, new, audio):
    path = write_arrow(tmp_path / "a.arrow", {"audio": audio, "sentence": TEXTS}, new=new)
    dataset = pickle.loads(pickle.dumps(SeqbinAudioDataset(tmp_path)))
    assert_same(list(dataset), EXPECTED)
    assert "1 Arrow file" in repr(dataset) and dataset.durations.tolist() == [0.05, 0.06, 0.07]
    assert dataset.column("id")[2] == ("u2" if audio is FILES else "a-3")
    (batch,) = DataLoader(dataset, batch_sampler=[[2, 0]], collate_fn=PadCollate())
    assert_same(batch["audio"][0], AUDIO[2])
    os.truncate(path, 100)
    with pytest.raises(DataError, match="truncated"):
        dataset[0]


def test_paths_further_audio_and_missing_audio(tmp_path):
    (tmp_path / "u1.wav").write_bytes(WAVS[1])
    audio = [FILES[0], {"bytes": None, "path": "u1.wav"}, FILES[2]]
    path = write_arrow(tmp_path / "a.arrow", {"audio": audio, "clean": [None, *FILES[:2]]})
    with pytest.warns(UserWarning, match="1 of 3 utterances have no 'clean'"):
        dataset = SeqbinAudioDataset(path, audio_fields=["clean"])
    assert_same([sample["audio"] for sample in dataset], AUDIO)
    assert_same([sample["clean"] for sample in dataset], [None, *AUDIO[:2]])
    with pytest.raises(DataError, match=r"row 1: its 'clean' is empty\. Filter"):
        SeqbinAudioDataset(path, columns={"audio": "clean"})


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    path = write_arrow(tmp_path / "a.arrow", {"audio": FILES, "text": TEXTS, "n": [[1], [2], [3]]})
    whole = path.read_bytes()
    for size in range(8, len(whole), 88):
        path.write_bytes(whole[:size])
        with pytest.raises(DataError, match=r"a\.arrow is not a complete Arrow file"):
            SeqbinAudioDataset(path)
    path.write_bytes(whole[:-8])  # Exactly after a batch.
    with pytest.raises(DataError, match="no mark at its end"):
        SeqbinAudioDataset(path)


def test_a_compressed_file_goes_through_pack(tmp_path):
    path = write_arrow(tmp_path / "a.arrow", {"audio": FILES, "text": TEXTS}, compression="zstd")
    with pytest.raises(DataError, match=r"a compressed Arrow file.*pack"):
        SeqbinAudioDataset(path)
    assert_same(list(SeqbinAudioDataset(pack(path, tmp_path / "out"))), EXPECTED)


@pytest.mark.parametrize("is_struct", [True, False])
def test_arrays_of_samples_go_through_pack(tmp_path, is_struct):
    columns = {"audio": [audio.tolist() for audio in AUDIO], "sampling_rate": [8000] * 3}
    if is_struct:
        columns = {"audio": [{"array": one, "sampling_rate": 8000} for one in columns["audio"]]}
    path = write_arrow(tmp_path / "a.arrow", columns | {"text": TEXTS})
    with pytest.raises(DataError, match=r"'audio' has arrays of samples.*pack"):
        SeqbinAudioDataset(path)
    assert_same(list(SeqbinAudioDataset(pack(path, tmp_path / "out"))), EXPECTED)


@pytest.mark.parametrize("seed", range(4))
def test_lists_in_place_equal_pyarrows(tmp_path, seed):
    random = np.random.default_rng(seed)
    for dtype in ("int16", "uint8", "float64"):
        kind, inner = arrow.from_numpy_dtype(dtype), random.integers(1, 4, random.integers(3))
        for size in inner[::-1]:
            kind = arrow.list_(kind, random.choice([-1, size]))
        shapes = [(random.integers(4), *inner) for _ in range(11)]
        lists = [random.integers(99, size=shape).astype(dtype).tolist() for shape in shapes]
        outer = arrow.large_list(kind) if seed % 2 else arrow.list_(kind)
        path = write_arrow(tmp_path / f"{dtype}.arrow", {"x": arrow.array(lists, outer)[1:]}, 4)
        dataset = SeqbinAudioDataset(path, array_fields=["x"])
        assert [sample["x"].tolist() for sample in dataset] == lists[1:]
        assert dataset.lengths().tolist() == list(map(len, lists[1:]))
        assert len({sample["x"].dtype for sample in dataset}) == 1


@pytest.mark.parametrize("bad", [[[1, 2], [3]], [[1], [2, 3], []], [[1, None]], [None, [1]]])
def test_a_list_that_is_no_array_is_refused(tmp_path, bad):
    path = write_arrow(tmp_path / "a.arrow", {"x": [[[1, 2]], [[3], [4]], bad]}, 3)
    with pytest.raises(DataError, match=r"row 3: 'x' is .*neither"):
        SeqbinAudioDataset(path, array_fields=["x"])


def test_verify_and_inspect(tmp_path, capsys):
    damaged = encode(AUDIO[1], 8000, "FLAC")[:-200]
    path = write_arrow(tmp_path / "a.arrow", {"audio": [FILES[0], {"bytes": damaged, "path": "b"}]})
    assert main(["verify", str(path), "--workers", "1", "--json"]) == 1
    (problem,) = json.loads(capsys.readouterr().out)["problems"]
    assert (problem["file"], problem["place"]) == (f"{path}#b", "utterance 2")
    assert main(["inspect", str(path)]) == 1
    assert "1 Arrow file" in capsys.readouterr().out


def test_what_to_give_instead(tmp_path):
    write_arrow(tmp_path / "a.arrow", {"codes": [[1, 2]], "text": ["a"]})
    with pytest.raises(DataError, match=r"pass array_fields=\['codes'\]"):
        SeqbinAudioDataset(tmp_path)
    (tmp_path / "dataset_info.json").write_text('{"citation": ""}')
    with pytest.raises(DataError, match="Give its folder"):
        SeqbinAudioDataset(tmp_path / "dataset_info.json")


def test_an_empty_file_is_not_replaced_by_one_of_its_name(tmp_path, capsys):
    (tmp_path / "u1.wav").write_bytes(WAVS[2])
    audio = [FILES[0], {"bytes": b"", "path": "u1.wav"}, None, FILES[2]]
    path = write_arrow(tmp_path / "a.arrow", {"audio": audio})
    with pytest.raises(DataError, match="row 2: its 'audio' is empty"):
        SeqbinAudioDataset(path)
    assert main(["verify", str(path), "--workers", "1", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["samples"], len(found["problems"])) == (2, 2)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"audio_filepath": ["own.wav"], "prompt": FILES[:1]}, {}),
        ({"audio_filepath": ["own.wav"], "prompt": FILES[:1]}, {"audio_fields": ["prompt"]}),
        ({"path": ["own.wav"], "prompt": FILES[:1]}, {"audio_fields": ["prompt"]}),
        ({"path": ["own.wav"], "about": [{"bytes": 5}]}, {}),
        ({"path": ["gone.wav"], "speech": FILES[2:]}, {}),
        ({"speech": FILES[2:], "prompt": FILES[:1]}, {"audio_fields": ["prompt"]}),
        ({"audio.bytes": WAVS[2:], "audio.path": ["gone.wav"]}, {}),
    ],
)
def test_which_column_is_the_audio(tmp_path, columns, options):
    (tmp_path / "own.wav").write_bytes(WAVS[2])
    (sample,) = SeqbinAudioDataset(write_arrow(tmp_path / "a.arrow", columns), **options)
    assert_same(sample["audio"], AUDIO[2])
    assert_same(sample.get("prompt"), AUDIO[0] if options else None)


def test_paths_without_any_bytes_and_paths_beside_stored_audio(tmp_path):
    (tmp_path / "u1.wav").write_bytes(WAVS[1])
    path = write_arrow(tmp_path / "a.arrow", {"audio": [{"bytes": None, "path": "u1.wav"}]})
    assert_same(SeqbinAudioDataset(path)[0]["audio"], AUDIO[1])
    path = write_arrow(tmp_path / "b.arrow", {"wav_path": ["gone.wav"], "speech": FILES[:1]})
    with pytest.raises(FileNotFoundError, match=r"pass columns=\{'audio': 'speech'\}"):
        SeqbinAudioDataset(path)


def test_long_lists_of_samples_stay_audio(tmp_path):
    audio = AUDIO[0].repeat(10)
    path = write_arrow(tmp_path / "a.arrow", {"audio": [audio.tolist()], "sampling_rate": [8000]})
    assert_same(SeqbinAudioDataset(pack(path, tmp_path / "out"))[0]["audio"], audio)


def test_audio_is_no_plain_field(tmp_path):
    path = write_arrow(tmp_path / "a.arrow", {"audio": FILES, "clean": FILES})
    with pytest.raises(DataError, match=r"'clean' holds audio.*audio_fields="):
        SeqbinAudioDataset(path, fields=["clean"])


def test_views_as_polars_writes_them(tmp_path):
    texts = arrow.array(TEXTS, arrow.string_view())
    path = write_arrow(tmp_path / "a.arrow", {"audio": FILES, "text": texts})
    assert_same(list(SeqbinAudioDataset(path)), EXPECTED)
    audio = arrow.array(WAVS, arrow.binary_view())
    path = write_arrow(tmp_path / "b.arrow", {"audio": audio, "text": texts})
    with pytest.raises(DataError, match=r"binary views.*pack"):
        SeqbinAudioDataset(path)
    assert_same(list(SeqbinAudioDataset(pack(path, tmp_path / "out"))), EXPECTED)


def test_arrows_own_tensors_keep_their_shape(tmp_path):
    values = np.arange(18).reshape(3, 3, 2)
    tensors = arrow.FixedShapeTensorArray.from_numpy_ndarray
    path = write_arrow(tmp_path / "a.arrow", {"x": tensors(values)})
    dataset = SeqbinAudioDataset(path, array_fields=["x"])
    assert [sample["x"].tolist() for sample in dataset] == values.tolist()
    assert dataset.lengths().tolist() == [3, 3, 3]
    path = write_arrow(tmp_path / "b.arrow", {"x": tensors(values.transpose(0, 2, 1))})
    with pytest.raises(DataError, match="permuted axes"):
        SeqbinAudioDataset(path, array_fields=["x"])


def test_pack_tells_arrays_from_other_lists(tmp_path):
    columns = {"a": [[1]] * 30, "x": [[1, 2]] * 28 + [[], [5]], "ragged": [[[1, 2], [3]]] * 30}
    packed = pack(write_arrow(tmp_path / "a.arrow", columns), tmp_path / "out")
    dataset = SeqbinAudioDataset(packed, array_fields=["x"], fields=["ragged"])
    assert [sample["x"].tolist() for sample in dataset] == columns["x"]
    assert dataset[0]["ragged"] == columns["ragged"][0]


def test_pack_keeps_features_beside_audio_out_of_its_memory_and_its_lines(tmp_path):
    features = np.random.default_rng(0).random((30, 20_000), np.float32)
    columns = {"audio": FILES * 10, "features": list(features), "times": [[0.1, 0.2]] * 30}
    path = write_arrow(tmp_path / "a.arrow", columns)
    tracemalloc.start()
    try:
        packed = pack(path, tmp_path / "out")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 * features.nbytes and (packed / "manifest.jsonl").stat().st_size < 20_000
    sample = SeqbinAudioDataset(packed, array_fields=["features"], fields=["times"])[7]
    assert np.array_equal(sample["features"], features[7]) and sample["times"] == [0.1, 0.2]
