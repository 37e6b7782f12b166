"""Pickling batches, with large arrays left out of the pickle so that they can travel in slabs."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchdata_ext.compose.fetch import SMALL
from torchdata_ext.core.arrays import Array
from torchdata_ext.loader.transport import buffers
from torchdata_ext.loader.transport.reducers import Reducers

_NUMBERS = frozenset({int, float})


def _known(position: int) -> None:
    raise AssertionError("The unpickler replaces this function.")


def known_reference(position: int) -> tuple[Any, ...]:
    return _known, (position,)


class _KnowingPickler(pickle.Pickler):
    """This pickles the classes and functions that both sides know as their positions in a list."""

    positions: dict[int, int]

    def reducer_override(self, value: Any) -> Any:
        position = self.positions.get(id(value))
        return NotImplemented if position is None else known_reference(position)


class _KnowingUnpickler(pickle.Unpickler):
    """This turns those positions back into classes and functions."""

    known: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "_known"):
            return self.known.__getitem__
        return super().find_class(module, name)


class MessageCodec:
    """This pickles and unpickles what one worker and the training process exchange.

    `known` lists the classes and functions that were sent to the worker by value. They have no importable name, so both
    sides refer to them by position.
    """

    def __init__(self, known: Sequence[Any] = ()) -> None:
        self._known = known
        self._positions = {id(value): position for position, value in enumerate(known)}
        self._reducers = Reducers()

    def dumps_batch(self, batch: Any, large: list[Array]) -> tuple[bytes, int]:
        """Return a batch's form on the wire and its size. `large` gets what travels in slabs."""
        if self._reducers.has_our_rule_for_tensors():
            packed = buffers.pack_batch(batch, large)
            if packed is not None:
                return packed
        return self.dumps(batch, large), buffers.estimated_bytes(batch)

    def dumps(self, value: Any, large: list[Array] | None = None) -> bytes:
        """The bytes of large arrays are appended to `large`, if it is given."""

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if large is None or raw.nbytes < SMALL:
                return True
            large.append(np.frombuffer(raw, np.uint8))
            return False

        file = io.BytesIO()
        if self._known:
            pickler: Any = _KnowingPickler(file, 5, buffer_callback=in_band)
            pickler.positions = self._positions
        else:
            pickler = pickle.Pickler(file, 5, buffer_callback=in_band)
        pickler.dispatch_table = self._reducers
        pickler.dump(value)
        return file.getvalue()

    def dumps_indices(self, value: Any, *, forked: bool) -> bytes:
        """Pickle a batch's indices. A worker that wasn't forked may be unable to import their classes."""
        if type(value) is list and _NUMBERS.issuperset(map(type, value)):
            return pickle.dumps(value, 5)
        if short := buffers.pack_indices(value):
            return short
        if forked:
            return self.dumps(value)
        from torchdata_ext.loader.transport.by_value import ByValuePickler

        file = io.BytesIO()
        ByValuePickler(file, known=self._positions, reducers=self._reducers).dump(value)
        return file.getvalue()

    def loads(self, data: Any, large: Sequence[Array] = ()) -> Any:
        form = int(data[-1])
        if form == buffers.BATCH:
            return buffers.unpack_batch(data, large)
        if form == buffers.INDICES:
            return buffers.unpack_indices(data)
        if not self._known:
            return pickle.loads(data, buffers=large)
        unpickler = _KnowingUnpickler(io.BytesIO(data), buffers=large)
        unpickler.known = self._known
        return unpickler.load()


class EncodedBatch:
    """A batch as it arrived. Decoding waits until delivery, where its errors belong."""

    __slots__ = ("_codec", "_data", "_large")

    def __init__(self, codec: MessageCodec, data: Any, large: Sequence[Array]) -> None:
        self._codec, self._data, self._large = codec, data, large

    def decode(self) -> Any:
        return self._codec.loads(self._data, self._large)
