"""`close()` and `with`, on datasets, subsets and sums."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import psutil
import pytest
import torch

from tests.hdf5.files import write
from torchdata_ext import Column, ConcatHDF5Dataset, DataError, DataLoader


def opened(folder, name, keys=("x", "name")):
    path = folder / name
    write(path, x=np.arange(12.0).reshape(6, 2), name=list("abcdef"))
    return ConcatHDF5Dataset(path, keys)


def held(folder):
    """Return the files of this folder that the process has open or mapped."""
    process = psutil.Process()
    uses = [*process.open_files(), *(process.memory_maps() if sys.platform == "linux" else [])]
    return {use.path for use in uses if use.path.startswith(str(folder))}


def epochs(dataset):
    # The first batches are read as if from a cold disk, and later ones from a mapping.
    return [batch for _ in range(4) for batch in DataLoader(dataset, batch_sampler=[[0, -1]] * 3)]


def used_and_unpickled(dataset):
    epochs(dataset)
    with dataset:
        return pickle.loads(pickle.dumps(dataset))


@pytest.mark.parametrize(
    "derive",
    [
        lambda a, b: a,
        lambda a, b: a.subset([4, 1]),
        lambda a, b: a + b,
        lambda a, b: (a.subset([2]) + b).subset([0, 3]),
        lambda a, b: a + torch.utils.data.Subset(b, [1]),
        lambda a, b: used_and_unpickled(a + b),
    ],
)
def test_a_closed_dataset_holds_no_file_and_reads_again(tmp_path, derive):
    dataset = derive(opened(tmp_path, "a.h5"), opened(tmp_path, "b.h5"))
    for _ in range(2):
        with dataset as entered:
            batch = epochs(entered)[-1]
            assert entered is dataset and held(tmp_path)
        assert not held(tmp_path)
        assert list(batch[1]) == [dataset[0][1], dataset[-1][1]]
    dataset.close()
    dataset.close()
    h5py.File(tmp_path / "a.h5", "a").close()


def test_closing_a_part_frees_its_file_from_sums(tmp_path):
    a, b = opened(tmp_path, "a.h5"), opened(tmp_path, "b.h5")
    sums = a + b, torch.utils.data.ConcatDataset([b, a])
    for one in sums:
        epochs(one)
    a.close()
    assert str(tmp_path / "a.h5") not in held(tmp_path)


def test_a_file_that_was_written_after_closing_is_never_read_by_the_old_index(tmp_path):
    with opened(tmp_path, "a.h5") as dataset:
        epochs(dataset)
    with h5py.File(tmp_path / "a.h5", "a") as file:
        del file["x"]
        file["x"] = np.ones((600, 2))
    with pytest.raises(DataError, match="after it was opened"):
        dataset[[0, 1]]


def test_predictions_go_to_companion_files_and_come_back(tmp_path):
    for name in ("a.h5", "b.h5"):
        opened(tmp_path, name)

    def companion(path):
        return path.with_suffix(".predictions")

    inputs = {"x": "x", "name": "name", "source": Column.SOURCE, "row": Column.ROW}
    outputs = {**inputs, "y": Column("y", file=companion), "said": Column("said", file=companion)}
    for factor in (2, 3):  # The second model overwrites what was read back for the first.
        with ConcatHDF5Dataset(tmp_path / "*.h5", inputs) as dataset:
            predictions = np.zeros((2, 6))
            for batch in DataLoader(dataset, batch_size=5, shuffle=True):
                predictions[batch["source"], batch["row"]] = factor * batch["x"].sum(1)
        for source, own in zip(dataset.sources, predictions, strict=True):
            write(companion(tmp_path / source.file), y=own, said=[str(one) for one in own])
        with ConcatHDF5Dataset(tmp_path / "*.h5", outputs) as scored:
            batch = scored[:]
        assert torch.equal(batch["y"], factor * batch["x"].sum(1))
        assert batch["said"] == list(map(str, batch["y"].tolist()))


def test_closing_while_another_thread_reads_new_sums(tmp_path):
    a, b = opened(tmp_path, "a.h5", "x"), opened(tmp_path, "b.h5", "x")

    def read_sums():
        sums = []  # Each that lives is one more for `close()` to visit.
        for _ in range(60):
            sums.append(a + b)
            (batch,) = DataLoader(sums[-1], batch_sampler=[[1, 11]])
            assert batch.tolist() == [[2, 3], [10, 11]]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(read_sums)
            while not reading.done():
                a.close()
            reading.result()
    finally:
        sys.setswitchinterval(interval)
