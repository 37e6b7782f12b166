"""Audio and arrays in Hugging Face's `datasets`, compared with the rows that the library gives."""

import copy
import gc
import multiprocessing
import os
import random
import signal
import tempfile

import datasets
import numpy as np
import pytest
import torch

from tests.speech.corpus import decode, encode, noise
from torchdata_ext import DataError, DataLoader, PadCollate, SeqbinAudioDataset
from torchdata_ext.cli.main import main


def rows(count=30, first=0):
    numbers = range(first, first + count)
    formats = ("WAV", "FLAC")
    files = [encode(noise(800 + 10 * k, seed=k), 8000, formats[k % 2]) for k in numbers]
    columns = {
        "audio": [{"bytes": data, "path": None} for data in files],
        "sentence": [f"text {k}" for k in numbers],
        "number": list(numbers),
        "codes": [[[k, step] for step in range(1 + k % 5)] for k in numbers],
    }
    return datasets.Dataset.from_dict(columns).cast_column("audio", datasets.Audio(decode=False))


@pytest.fixture
def saved(tmp_path):
    rows().save_to_disk(tmp_path / "saved", num_shards=3)
    return tmp_path / "saved"


def check(source, expected, **options):
    ours = SeqbinAudioDataset(source, fields=["number"], array_fields=["codes"], **options)
    assert len(ours) == len(expected)
    for sample, row in zip(ours, expected, strict=True):
        assert torch.equal(sample["audio"], decode(row["audio"]["bytes"])[0])
        assert (sample["text"], sample["number"]) == (row["sentence"], row["number"])
        assert sample["codes"].tolist() == row["codes"]
    return ours


CHANGES = [
    lambda data, rng: data.shuffle(seed=rng.randrange(99)),
    lambda data, rng: data.select(rng.choices(range(len(data)), k=20)),
    lambda data, rng: data.select(range(len(data) // 3, len(data))),
    lambda data, rng: data.filter(lambda row, k: k % 4 != 1, with_indices=True),
    lambda data, rng: data.sort("sentence"),
    lambda data, rng: data.map(lambda row: {"sentence": row["sentence"] + "!"}),
    lambda data, rng: data.rename_column("number", "n").rename_column("n", "number"),
    lambda data, rng: data.cast_column("audio", datasets.Audio(8000, decode=False)),
    lambda data, rng: datasets.concatenate_datasets([data, data]),
    lambda data, rng: data.train_test_split(1, seed=0)["train"],
    lambda data, rng: data.add_column(f"extra{rng.random()}", [0] * len(data)),
]


@pytest.mark.parametrize("seed", range(12))
def test_a_dataset_is_read_in_place_whatever_was_done_to_it(saved, seed):
    data, rng = datasets.load_from_disk(saved), random.Random(seed)
    for change in (CHANGES[seed % len(CHANGES)], *rng.sample(CHANGES, 2)):
        data = change(data, rng)
        assert "temporary" not in repr(check(data, data))


def test_a_saved_folder_and_its_files_ignore_what_map_left_there(saved):
    datasets.load_from_disk(saved).map(lambda row: {"number": 0})
    assert list(saved.glob("cache-*.arrow"))
    for source in (saved, saved / "*.arrow", saved.parent):
        assert "3 Arrow files" in repr(check(source, rows()))


def test_splits(tmp_path):
    whole = datasets.DatasetDict(train=rows(5), validation=rows(3, 5), Other=rows(2, 8))
    whole.save_to_disk(tmp_path)
    for source in (whole, tmp_path, datasets.load_from_disk(tmp_path)):
        check(source, rows(3, 5), split="dev")
        check(source, [*rows(5), *rows(2, 8)], split=["train", "other"])
        with pytest.raises(DataError, match=r"has the splits .*Pass split='train'"):
            SeqbinAudioDataset(source)
        with pytest.raises(DataError, match="no split 'test'"):
            SeqbinAudioDataset(source, split="test")


def test_the_cache_of_load_dataset(tmp_path):
    files = {"train": str(tmp_path / "a.parquet"), "test": str(tmp_path / "b.parquet")}
    rows(5).to_parquet(files["train"]), rows(3, 5).to_parquet(files["test"])
    whole = datasets.load_dataset("parquet", data_files=files, cache_dir=tmp_path / "cache")
    assert "1 Arrow file" in repr(check(whole["test"], rows(3, 5)))
    check(os.path.dirname(whole["test"].cache_files[0]["filename"]), rows(3, 5), split="test")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_dataset_in_memory_has_a_copy_for_as_long_as_it_lives(tmp_path, monkeypatch, start):
    data = rows().shuffle(seed=0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    ours = copy.deepcopy(check(data, data))
    gc.collect()
    options = {"collate_fn": PadCollate(), "num_workers": 1, "multiprocessing_context": start}
    for _ in range(2):
        (batch,) = DataLoader(ours, 30, **options)
        assert batch["number"].tolist() == list(data["number"])
    assert list(tmp_path.glob("torchdata_ext-*/*"))
    del ours
    gc.collect()
    assert not list(tmp_path.glob("torchdata_ext-*/*"))


def test_paths_and_the_features_rate(tmp_path):
    (tmp_path / "a.wav").write_bytes(encode(noise(800, 2), 8000))
    data = datasets.Dataset.from_dict({"speech": [str(tmp_path / "a.wav")]})
    data = data.cast_column("speech", datasets.Audio(16_000, num_channels=1))
    data.save_to_disk(tmp_path / "saved")
    for source in (data, tmp_path / "saved"):
        sample = SeqbinAudioDataset(source, mono=False, fields=["id"])[0]
        assert (sample["audio"].shape, sample["sample_rate"], sample["id"]) == (
            (1, 1600),
            16e3,
            "a",
        )


def test_arrays_without_audio(tmp_path):
    values = [np.random.default_rng(k).normal(size=(k + 1, 3)).astype("f4") for k in range(5)]
    features = datasets.Features(mel=datasets.Array2D((None, 3), "float32"))
    datasets.Dataset.from_dict({"mel": values}, features).save_to_disk(tmp_path)
    for source in (tmp_path, datasets.load_from_disk(tmp_path)):
        ours = SeqbinAudioDataset(source, array_fields=["mel"])
        assert all(np.array_equal(ours[k]["mel"], values[k]) for k in range(5))
        assert "1 Arrow file" in repr(ours)


def test_refusals(saved, tmp_path):
    data = datasets.load_from_disk(saved)
    with pytest.raises(DataError, match=r"has a transform.*with_format\(None\)"):
        SeqbinAudioDataset(data.with_transform(lambda batch: batch))
    with pytest.raises(TypeError, match="without streaming=True"):
        SeqbinAudioDataset(data.to_iterable_dataset())
    rows(30, 1).save_to_disk(tmp_path / "other", num_shards=3)
    name = "data-00001-of-00003.arrow"
    os.replace(tmp_path / "other" / name, saved / name)
    with pytest.raises(DataError, match=f"{name} was changed or deleted"):
        SeqbinAudioDataset(data)


def test_arrays_of_samples_go_through_pack(tmp_path):
    samples = noise(500)[:, 0].astype("f4")
    data = datasets.Dataset.from_dict({"audio": [{"array": samples, "sampling_rate": 8000}]})
    with pytest.raises(DataError, match=r"arrays of samples.*pack"):
        SeqbinAudioDataset(data)
    data.save_to_disk(tmp_path / "saved")
    assert main(["pack", f"{tmp_path}/saved", f"{tmp_path}/out", "--workers", "1"]) == 0
    assert np.array_equal(SeqbinAudioDataset(tmp_path / "out")[0]["audio"], samples)


def test_a_class_label_is_a_number_unless_it_is_the_text(tmp_path):
    data = rows(3).add_column("label", [1, 0, -1])
    data = data.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    data.save_to_disk(tmp_path)
    for source in (data, tmp_path):
        assert list(SeqbinAudioDataset(source, fields=["label"]).column("label")) == [1, 0, -1]
        ours = SeqbinAudioDataset(source, columns={"text": "label"}, missing_text="drop")
        assert list(ours.column("text")) == ["yes", "no"]


def test_a_folder_above_ignores_what_is_left_beside_a_dataset(saved):
    datasets.load_from_disk(saved).map(lambda row: row, cache_file_name=str(saved / "mine.arrow"))
    rows(4, 50).save_to_disk(saved, num_shards=2)
    for source in (saved, saved.parent, saved / "*.arrow"):
        check(source, rows(4, 50))
    check(saved / "mine.arrow", rows())


def test_the_parts_of_train_test_split(tmp_path):
    whole = datasets.Dataset(rows().data, split=datasets.Split.TRAIN).train_test_split(5, seed=0)
    whole.save_to_disk(tmp_path)
    check(tmp_path / "test", whole["test"], split="test")
    with pytest.raises(DataError, match="no split 'train'"):
        SeqbinAudioDataset(tmp_path / "test", split="train")
    with pytest.raises(ValueError, match="A Dataset is one split"):
        SeqbinAudioDataset(whole["test"], split="train")


def test_a_further_column_with_a_stream_index_is_refused():
    data = rows(2).add_column("clean", rows(2).data["audio"].to_pylist())
    data = data.cast_column("clean", datasets.Audio(stream_index=1))
    assert len(SeqbinAudioDataset(data)) == 2
    with pytest.raises(DataError, match="'clean' has a stream_index"):
        SeqbinAudioDataset(data, audio_fields=["clean"])


def open_and_die():
    kept = SeqbinAudioDataset(rows(2))
    os.kill(os.getpid(), signal.SIGKILL)
    return kept


def test_the_copy_of_a_killed_process_is_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    living = SeqbinAudioDataset(rows(2))
    before = set(tmp_path.glob("torchdata_ext-*"))
    killed = multiprocessing.get_context("fork").Process(target=open_and_die)
    killed.start()
    killed.join()
    (left,) = set(tmp_path.glob("torchdata_ext-*")) - before
    SeqbinAudioDataset(rows(2))
    assert not left.exists() and living[1]["text"] == "text 1"


def test_the_features_rate_replaces_no_column():
    data = rows(1).add_column("decoded_rate", [5]).cast_column("audio", datasets.Audio(16_000))
    (sample,) = SeqbinAudioDataset(data, fields=["decoded_rate"])
    assert (sample["decoded_rate"], sample["sample_rate"]) == (5, 16_000)
