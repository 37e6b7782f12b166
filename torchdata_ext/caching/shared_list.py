"""A list that workers read without copying it.

Reading a Python object writes its reference count, and so copies its page into the worker. Here the
items are pickled end to end in one mapped file, and each read makes a new object.
"""

import io
import mmap
import operator
import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing import context
from types import FunctionType
from typing import Any, TypeVar, overload

import numpy as np

from torchdata_ext.caching.sample_file import nameless_file
from torchdata_ext.core.display import counted, size
from torchdata_ext.loader.transport.pickling import MessageCodec, Reducers, known_reference
from torchdata_ext.storage.sharing import MappedFile, shared

T = TypeVar("T")


class _ItemPickler(pickle.Pickler):
    """This lists the classes and functions that a worker may be unable to import, as `known`.

    They then travel once, with the dataset.
    """

    def __init__(self, file: io.BufferedIOBase) -> None:
        super().__init__(file, 5)
        # Under torch's own rule, each row of a tensor would be stored with all the others.
        self.dispatch_table = Reducers()
        self.known: dict[Any, int] = {}

    def reducer_override(self, value: Any) -> Any:
        is_named = isinstance(value, type | FunctionType)
        if is_named and (value.__module__ == "__main__" or "<" in value.__qualname__):
            return known_reference(self.known.setdefault(value, len(self.known)))
        return NotImplemented


class SharedList(Sequence[T]):
    """This is a read-only list that all workers share, under any start method and torch's loader.

    Each read gives a new copy of the item, so changing that changes nothing here. Numeric NumPy
    arrays, tensors and pyarrow tables are shared already, and need none.

    Args:
        items: Any values that can be pickled. From a generator, they are never all in memory.
    """

    def __init__(self, items: Iterable[T]) -> None:
        ends = array("q", [0])
        with nameless_file("torchdata_ext.list") as file:
            pickler = _ItemPickler(file)  # type: ignore[arg-type]
            for item in items:
                try:
                    pickler.dump(item)
                except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
                    raise TypeError(
                        f"Item {len(ends) - 1:,} can't be pickled, so a SharedList can't hold it: "
                        f"{error}"
                    ) from error
                pickler.clear_memo()
                ends.append(file.tell())
            start = ends[-1] + file.write(bytes(-ends[-1] % ends.itemsize))
            file.write(ends)
            file.flush()
            whole = np.frombuffer(MappedFile.of(file.fileno()), np.uint8)
        # A page that only one worker has touched would be counted as that worker's own.
        whole[:: mmap.PAGESIZE].max()
        self._adopt(whole[:start].data, whole[start:].view(np.int64).data, list(pickler.known))

    def _adopt(self, data: memoryview, ends: memoryview, known: list[Any]) -> None:
        self._data, self._ends, self._known = data, ends, known
        self._loads = MessageCodec(known).loads

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None:  # This pickle may outlive our way of packing.
            return SharedList, (list(self),)
        return _inherited, (shared(self._data), shared(self._ends), self._known)

    def __deepcopy__(self, memo: object) -> "SharedList[T]":
        return self  # Nothing can change it.

    def __len__(self) -> int:
        return len(self._ends) - 1

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        length = len(self._ends) - 1
        if isinstance(index, slice):
            return [self[number] for number in range(length)[index]]
        number = operator.index(index)
        if not -length <= number < length:
            raise IndexError(f"Index {number} is out of range for {counted(length, 'item')}.")
        number %= length
        return self._loads(self._data[self._ends[number] : self._ends[number + 1]])

    def __iter__(self) -> Iterator[T]:
        return (self[number] for number in range(len(self)))

    def __repr__(self) -> str:
        nbytes = self._data.nbytes + self._ends.nbytes
        return f"<SharedList: {counted(len(self), 'item')} in {size(nbytes)}>"


def _inherited(data: memoryview, ends: memoryview, known: list[Any]) -> SharedList[Any]:
    items = SharedList.__new__(SharedList)
    items._adopt(data, ends, known)
    return items
