"""A dataset that computes each of another's samples once."""

import functools
import inspect
import operator
import os
import sys
from collections.abc import Callable
from numbers import Integral
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from torchdata_ext.caching import records
from torchdata_ext.caching.checks import CheckedDataset
from torchdata_ext.caching.sample_file import SampleFile, file_for
from torchdata_ext.compose.columns import LazyColumn
from torchdata_ext.compose.derived import Divisible
from torchdata_ext.compose.nesting import Enclosing, ours_in
from torchdata_ext.compose.stacking import Transform, steps_of
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.display import counted, size
from torchdata_ext.core.errors import UnsafeDataset
from torchdata_ext.core.summary import Displayed, Summary
from torchdata_ext.storage.filenames import PathLike
from torchdata_ext.storage.remote.urls import is_folded_url, is_url
from torchdata_ext.system.per_process import PerProcess


class Cached(Divisible, Enclosing, Dataset[Any], Displayed):
    """This dataset computes `dataset[i]` once, for all workers and epochs.

    Each time that a sample is asked for, `transform` runs on a new copy of it. A dataset that draws
    random numbers is refused, since they would be frozen: put those steps in `transform`. Printing
    it gives the share that is cached. It has `subset()` and `+`, and `durations`, `column()` and
    `lengths()` if the dataset has them. Its `subset()` takes no `speed`, `crop` or `short`.

    Each process computes its first six samples twice, and checks its first two hits from each run
    that wrote any. It checks again when one of the dataset's attributes is assigned, and otherwise
    for 2% of its time. That catches a hidden generator, and a `key` that was used for other data.
    It can't catch a change to a few files at once. It doesn't run on Windows.

    Args:
        dataset: A map-style dataset. Its samples may have tensors, arrays, PIL images, bytes, text
            and numbers, in lists, tuples, dicts and dataclasses. A tokeniser's result keeps its
            fields, but not methods such as `word_ids()`. An open image file with several frames is
            refused, so return the frames that you need.
        transform: A function that maps a sample to a sample, or a list of them, which are applied
            in order.
        max_bytes: The size at which the cache stops growing. Other samples are then computed each
            time, and nothing is evicted. By default it is half of the available memory, or with
            `path` of the free disk.
        path: A local folder in which the cache outlives this run, and is shared by a machine's
            ranks. By default the cache is in memory, and leaves nothing behind, even after SIGKILL.
            The file is private to its owner, and stays until you delete it. A killed writer, a
            power cut or a full disk only leaves samples uncached.
        key: With `path`, a name for this dataset and this version of its data and code, such as
            `"train-256px-v1"`. Change it when any of those changes.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        transform: Transform = None,
        max_bytes: int | None = None,
        path: PathLike | None = None,
        key: str | None = None,
    ) -> None:
        if sys.platform == "win32":
            raise OSError("Cached needs file locks and reads by position, which Windows lacks.")
        _check_dataset(dataset)
        is_count = isinstance(max_bytes, Integral) and not isinstance(max_bytes, bool)
        if max_bytes is not None and not (is_count and max_bytes >= 0):
            raise ValueError(f"max_bytes must be a whole number of bytes, not {max_bytes!r}.")
        if not all(map(callable, steps_of(transform))):
            raise TypeError(f"transform must be a function or a list of them, not {transform!r}.")
        self._dataset, self.transform = dataset, transform
        self._file = SampleFile(len(dataset), max_bytes, _file_path(path, key))
        self._checked = PerProcess(functools.partial(CheckedDataset, dataset, self._file))

    @property
    def dataset(self) -> Any:
        """The dataset whose samples are cached."""
        return self._dataset

    def __len__(self) -> int:
        length = len(self._dataset)
        if length != self._file.length:
            raise UnsafeDataset(
                f"The dataset had {self._file.length:,} samples when it was cached, and now has "
                f"{length:,}. Make a new Cached for it."
            )
        return length

    def __getitem__(self, index: int) -> Any:
        length = self._file.length
        try:
            number = operator.index(index)
        except TypeError:
            kind = type(index).__name__
            raise TypeError(f"Cached takes one integer as an index, not a {kind}.") from None
        if not -length <= number < length:
            raise IndexError(f"Index {number} is out of range for {counted(length, 'sample')}.")
        sample = self._sample(number % length)
        for step in steps_of(self.transform):
            sample = step(sample)
        return sample

    def _sample(self, index: int) -> Any:
        checked, hit = self._checked.get(), self._file.get(index)
        if hit is None:
            record = checked.compute(index)
            self._file.add(index, record)
            # A copy even now, since the dataset may hold what it returned.
            return records.decode(record, checked.classes)
        if checked.is_due(hit):
            checked.check(index, hit)
        try:
            return records.decode(hit.record, checked.classes)
        except records.UnknownClass:
            checked.check(index, hit)  # Computing the sample shows us the class.
            return records.decode(hit.record, checked.classes)

    @property
    def durations(self) -> Array:
        """The seconds of each sample, if the dataset has them."""
        return self._dataset.durations

    @property
    def column(self) -> Callable[[str | int], LazyColumn]:
        """`column(name)` gives one key as a lazy array, if the dataset has that method."""
        return self._dataset.column

    @property
    def lengths(self) -> Callable[..., Array]:
        """`lengths(name=0)` gives each sample's length in one key, if the dataset has it."""
        return self._dataset.lengths

    def _varied(self, indices: Array, given: dict[str, Any]) -> tuple[Any, Array]:
        raise TypeError(
            f"subset({next(iter(given))}=) changes how audio is decoded, and Cached keeps what is "
            "decoded already. Cache dataset.subset(..., speed=) instead, and take random pieces in "
            "Cached(..., transform=)."
        )

    def _summary(self) -> Summary:
        file = self._file
        count, used, most = file.count(), file.nbytes, file.limits.nbytes
        percent = 100 * count // max(file.length, 1)  # Rounded down, so that 100% means all.
        rows = [
            ("dataset", type(self._dataset).__name__),
            ("size", f"{size(used)}, of at most {size(most)}"),
            ("kept in", file.path or "memory"),
        ]
        note = ""
        if count and used / count * file.length > most:
            remedy = "Raise max_bytes" if file.path else "Raise max_bytes, or pass path="
            note = f"All of it would take about {size(used / count * file.length)}. {remedy}."
        title = f"Cached: {percent}% of {counted(file.length, 'sample')}"
        return Summary(title, (), rows, note)


def _check_dataset(dataset: Any) -> None:
    kind = type(dataset)
    is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    if isinstance(dataset, IterableDataset) or not is_indexed:
        raise TypeError(
            f"Cached needs a dataset with __getitem__ and __len__, and {kind.__name__} is none. A "
            "stream's samples have no index to keep them under."
        )
    if inspect.iscoroutinefunction(kind.__getitem__):
        raise TypeError(
            f"{kind.__name__}.__getitem__ is async, which Cached can't await. Give it an ordinary "
            "one, which concurrency= runs on threads."
        )
    if any(ours._batch_step() is not None for ours in ours_in(dataset)):
        raise ValueError(
            "The dataset has a batch_transform, which would see one sample at a time under Cached. "
            "Do that step in the loader's collate_fn."
        )


def _file_path(path: PathLike | None, key: str | None) -> str | None:
    if path is None:
        if key is not None:
            raise ValueError("key names a cache on disk. Pass path= too, or leave key out.")
        return None
    if not isinstance(key, str) or not key:
        raise ValueError(
            "With path, pass a key such as 'train-v1', which names this version of the data and "
            "the code. Otherwise a later run would get this run's samples."
        )
    folder = os.fspath(path)
    if is_url(folder) or is_folded_url(folder):
        raise ValueError("path must be a local folder, and not a URL.")
    return file_for(os.path.join(os.getcwd(), os.path.expanduser(folder)), key)
