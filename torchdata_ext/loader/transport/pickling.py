"""How values are pickled between a worker and the training process.

Large arrays are left out of the pickle, so that they can travel in slabs. The rules are those that
libraries gave to multiprocessing, as under torch's loader. We replace torch's own for tensors and
storages, which need the sender alive, and those for NumPy arrays.
"""

import copyreg
import functools
import io
import operator
import pickle
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing import reductions

from torchdata_ext.compose.fetch import SMALL, is_ordinary, with_class
from torchdata_ext.core.arrays import Array
from torchdata_ext.loader.transport import buffers
from torchdata_ext.loader.transport.buffers import CODES, tensor_from

PickleRule = Callable[[Any], Any]


_OWN_RULE: PickleRule = operator.methodcaller("__reduce_ex__", 5)
_PICKLING = frozenset(
    {
        "__reduce__",
        "__reduce_ex__",
        "__getstate__",
        "__setstate__",
        "__slots__",
        "__torch_function__",
        "__torch_dispatch__",
    }
)
_MAX_TYPES = 1024  # Some programs make a class for every batch.
_NUMBERS = frozenset({int, float})


def _reinterpret(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.view(dtype)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if tensor.is_cuda:
        return reductions.reduce_tensor(tensor)
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return tensor.__reduce_ex__(5)
    if tensor.requires_grad or tensor.is_quantized or not tensor.numel():
        return _alone(tensor).__reduce_ex__(5)
    if tensor.__dict__:
        return _reduce_with_class(tensor)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    code = CODES.get(tensor.dtype)
    if code is None:
        integers = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
        return _reinterpret, (integers, tensor.dtype)
    array: Any = tensor.numpy()
    if array.flags.c_contiguous:
        return tensor_from, (pickle.PickleBuffer(array), code, array.shape, None)
    # A permuted layout, such as channels_last, keeps its strides.
    dense = array.transpose(np.argsort(array.strides, kind="stable")[::-1])
    if dense.flags.c_contiguous:
        return tensor_from, (pickle.PickleBuffer(dense), code, array.shape, array.strides)
    # An expanded tensor or a sliding window has more values than the memory that it spans.
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in axes)
    if span < tensor.numel():
        memory: Any = tensor.as_strided((span,), (1,)).numpy()
        return tensor_from, (pickle.PickleBuffer(memory), code, array.shape, array.strides)
    return tensor_from, (pickle.PickleBuffer(array.copy()), code, array.shape, None)


def _reduce_with_class(tensor: torch.Tensor) -> Any:
    """Reduce a tensor that adds only a class or attributes to its bytes.

    torch's way takes several times as long.
    """
    if tensor.layout == torch.strided:
        plain = torch.Tensor.as_subclass(tensor, torch.Tensor)
        if is_ordinary(plain):
            return with_class, (plain, type(tensor), vars(tensor))
    return _reduce_subclass(_OWN_RULE, tensor)


def _has_say_in_pickling(kind: type) -> bool:
    subclasses = kind.__mro__[: kind.__mro__.index(torch.Tensor)]
    return any(not _PICKLING.isdisjoint(vars(base)) for base in subclasses)


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor with a storage of its own, since a view is pickled with all of its."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return tensor  # It wraps other tensors, which come here in their turn.
    plain = torch.Tensor.as_subclass(tensor, torch.Tensor)
    if not plain.is_cpu or plain.layout != torch.strided or plain.is_nested:
        return tensor
    if plain.untyped_storage().nbytes() <= plain.numel() * plain.element_size():
        return tensor
    copy = plain.detach().clone().as_subclass(type(tensor))
    if plain.requires_grad:
        copy.requires_grad_()
    state: Any = object.__getstate__(tensor)
    for attributes in state if isinstance(state, tuple) else (state,):
        for name, value in (attributes or {}).items():
            object.__setattr__(copy, name, value)
    return copy


def _reduce_subclass(rule: PickleRule, tensor: torch.Tensor) -> Any:
    # torch registers it for Parameter too.
    if rule is reductions.reduce_tensor and not tensor.is_cuda:
        rule = _OWN_RULE
    return rule(tensor if tensor.layout != torch.strided else _alone(tensor))


def _storage(data: torch.Tensor) -> torch.UntypedStorage:
    return data.untyped_storage()


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if not storage.nbytes() or storage.device.type != "cpu":
        # That needs no sender for an empty one, and refuses other devices.
        return reductions.reduce_storage(storage)
    return _storage, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage),)


def _reduce_array(array: Array) -> Any:
    # Protocol 5 would keep an array read-only. Under torch's loader it arrives writable.
    if not (array.flags.writeable and array.flags.forc):
        array = array.copy("A")
    return array.__reduce_ex__(5)


class Reducers(dict[type, PickleRule]):
    """A pickler's dispatch table.

    A type is looked up when it is first met, so late imports register in time.
    """

    def has_our_rule_for_tensors(self) -> bool:
        return self[torch.Tensor] is _reduce_tensor

    def __missing__(self, kind: type) -> PickleRule:
        registered = ForkingPickler(io.BytesIO()).dispatch_table
        rule: Any = registered.get(kind) or copyreg.dispatch_table.get(kind)
        if rule is None and issubclass(kind, type):
            raise KeyError(kind)  # The object is a class, which pickle saves by name.
        if kind is torch.Tensor and rule in (None, reductions.reduce_tensor):
            rule = _reduce_tensor
        elif issubclass(kind, torch.Tensor) and rule is None and not _has_say_in_pickling(kind):
            rule = _reduce_with_class
        elif issubclass(kind, torch.Tensor):
            rule = functools.partial(_reduce_subclass, rule or _OWN_RULE)
        elif kind is torch.UntypedStorage:
            rule = _reduce_storage
        elif rule is None:
            rule = _reduce_array if kind is np.ndarray else _OWN_RULE
        if len(self) < _MAX_TYPES:
            self[kind] = rule
        return rule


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

    `known` lists the classes and functions that were sent to the worker by value. They have no
    importable name, so both sides refer to them by position.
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
        """Pickle a batch's indices.

        A worker that wasn't forked may be unable to import their classes.
        """
        if type(value) is list and _NUMBERS.issuperset(map(type, value)):
            return pickle.dumps(value, 5)
        short = buffers.pack_indices(value)
        if short:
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
