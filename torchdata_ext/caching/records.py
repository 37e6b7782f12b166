"""A sample as a record of bytes, and back, without pickling.

A record has a description in JSON, and then the bytes of the sample's arrays. In the description a
number, a string, a bool or None stands for itself, and any other value is a list that begins with
its kind. docs/formats.md lists the kinds.

A record names a user's classes, but nothing is ever imported or called for a name. It is looked up
among the classes that this process has itself seen in the dataset's samples.
"""

import dataclasses
import enum
import json
import math
import numbers
import struct
import sys
from collections import OrderedDict, UserDict, UserList
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from torchdata_ext.caching.sample_file import STAMP_BYTES
from torchdata_ext.compose.fetch import NUMPY_DTYPES, is_ordinary, with_class
from torchdata_ext.core.arrays import Array
from torchdata_ext.system.memory import ALIGNMENT, aligned_bytes, round_up

_LENGTH = struct.Struct("<Q")
_DESCRIPTION = STAMP_BYTES + _LENGTH.size
_SCALARS = frozenset((type(None), bool, int, float, str))
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_WITH_ATTRIBUTES = (SimpleNamespace, UserDict, UserList)

# Sums may be taken in another order on another number of threads.
_ROUNDING = {4: 1e-5, 8: 1e-10}

_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Uncacheable(TypeError):
    """This error names a value that a record can't hold, and its `path` in the sample."""

    path = ""


class UnknownClass(Exception):
    """This error says that a record names a class which this process hasn't seen yet."""


class Classes:
    """These are the user's classes that have been seen in samples, by name."""

    def __init__(self) -> None:
        self._known: dict[str, type] = {}

    def name_of(self, kind: type) -> str:
        # A spawned worker has the script under another name.
        name = f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__qualname__}"
        known = self._known.setdefault(name, kind)
        # A dataset may make its named tuple anew for each sample.
        if known is not kind and _outline(known) != _outline(kind):
            raise Uncacheable(f"one of two different classes that are both named {name}")
        return name

    def named(self, name: str) -> Any:
        if name not in self._known:
            raise UnknownClass(name)
        return self._known[name]


def _outline(kind: type) -> object:
    return kind.__bases__, list(vars(kind))


class _Encoder:
    """An encoder describes one sample, and collects its `arrays`."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self.arrays: list[Array] = []

    def node(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if kind is np.ndarray or kind is np.memmap:
            return self._array(value)
        if isinstance(value, np.generic):
            return ["scalar", self._array(np.asarray(value))]
        if kind is list or kind is tuple:
            return [kind.__name__, self._items(value)]
        if kind is dict or kind is OrderedDict:
            return [kind.__name__, *self._pairs(value)]
        if kind is bytes or kind is bytearray:
            return [kind.__name__, self._buffer(np.frombuffer(value, np.uint8))]
        image = sys.modules.get("PIL.Image")
        if image is not None and isinstance(value, image.Image):
            return self._image(value)
        return self._rare(value)

    def _rare(self, value: Any) -> Any:
        kind = type(value)
        if kind is set or kind is frozenset:  # Each process has its own order.
            return [kind.__name__, self._items(sorted(value, key=repr))]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind is Fraction:
            return ["fraction", value.numerator, value.denominator]
        if kind is torch.Size:
            return ["size", list(value)]
        if isinstance(value, Path) and kind.__module__.startswith("pathlib"):
            return ["path", str(value)]
        if isinstance(value, enum.Enum) and value.name in kind.__members__:
            return ["enum", self._classes.name_of(kind), value.name]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ["named tuple", self._classes.name_of(kind), self._items(value)]
        if isinstance(value, _WITH_ATTRIBUTES) or _is_plain_dataclass(value):
            return ["object", self._classes.name_of(kind), *self._pairs(_attributes(value))]
        raise Uncacheable(f"a {kind.__name__}")

    def _items(self, values: Any) -> list[Any]:
        if _SCALARS.issuperset(map(type, values)):
            return list(values)
        return [self._part(position, value) for position, value in enumerate(values)]

    def _pairs(self, mapping: Any) -> tuple[list[Any], list[Any]]:
        values = [self._part(key, value) for key, value in mapping.items()]
        return self._items(list(mapping)), values

    def _part(self, key: object, value: Any) -> Any:
        try:
            return self.node(value)
        except Uncacheable as error:
            error.path = f"[{key!r}]{error.path}"
            raise

    def _buffer(self, array: Array) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def _array(self, array: Array) -> Any:
        if array.dtype == object:
            return ["objects", list(array.shape), self._items(array.ravel().tolist())]
        if array.dtype.hasobject or array.dtype.kind == "T":
            raise Uncacheable(f"an array of {array.dtype}")
        if array.flags.c_contiguous:
            return ["array", self._buffer(array)]
        # A layout such as channels_last is kept, since what follows may round by it.
        order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
        return ["array", self._buffer(array.transpose(order)), np.argsort(order).tolist()]

    def _tensor(self, tensor: torch.Tensor) -> Any:
        kind, plain = type(tensor), tensor
        wraps_others = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if kind is not torch.Tensor and not wraps_others and tensor.layout == torch.strided:
            plain = torch.Tensor.as_subclass(tensor, torch.Tensor)
        if not is_ordinary(plain):
            raise Uncacheable("a tensor that is sparse, quantised, on a device or needs gradients")
        plain = plain.resolve_conj().resolve_neg()
        dtype = None
        if plain.dtype not in NUMPY_DTYPES:
            dtype = str(plain.dtype).removeprefix("torch.")
            plain = plain.view(getattr(torch, f"int{8 * plain.itemsize}"))
        node = ["tensor", self._array(plain.numpy()), dtype]
        if kind is torch.Tensor and not vars(tensor):
            return node
        return ["subclass", self._classes.name_of(kind), node, *self._pairs(vars(tensor))]

    def _image(self, image: Any) -> Any:
        # Cameras add previews to their JPEG files, which Pillow then calls MPO.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            frames = image.n_frames
            raise Uncacheable(f"an open image file of {frames} frames (convert() takes out one)")
        pixels = self._buffer(np.frombuffer(image.tobytes(), np.uint8))  # This loads the file.
        palette = None
        if image.palette is not None and image.mode in ("P", "PA"):
            palette = [image.palette.mode, image.getpalette(None)]
        info = self._part("info", _plain_info(image.info))
        return ["image", pixels, image.mode, list(image.size), palette, info, image.format]


def _is_plain_dataclass(value: Any) -> bool:
    """Return whether this is a dataclass whose attributes are all that it has."""
    if isinstance(value, type) or not dataclasses.is_dataclass(value):
        return False
    return type(value).__new__ is object.__new__


def _attributes(value: Any) -> dict[str, Any]:
    kind = type(value)
    if kind.__name__ == "BatchEncoding" and kind.__module__.startswith("transformers."):
        value = kind(value.data)  # This leaves out the tokeniser's own objects.
    state: Any = object.__getstate__(value)
    if isinstance(state, tuple):  # It has slots.
        return (state[0] or {}) | state[1]
    return state or {}


def _plain_info(value: Any) -> Any:
    """Replace Pillow's own kinds of numbers and strings by equal ones of Python's."""
    if type(value) is dict:
        return {key: _plain_info(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain_info, value))
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Rational) and not isinstance(value, int):
        ratio: Any = value
        return Fraction(ratio.numerator) / ratio.denominator if ratio.denominator else math.nan
    return value


def encode(sample: Any, classes: Classes) -> Array:
    """Return a sample's record, with room at its start for the file's stamp."""
    encoder = _Encoder(classes)
    node = encoder.node(sample)
    arrays: list[list[Any]] = []
    end = 0
    for array in encoder.arrays:
        dtype = encoder.node(dtype_to_descr(array.dtype)) if array.dtype.names else array.dtype.str
        arrays.append([dtype, array.shape, end])
        end += round_up(array.nbytes, ALIGNMENT)
    text = _dumps([node, arrays]).encode(errors="surrogatepass")
    start = round_up(_DESCRIPTION + len(text), ALIGNMENT)
    record = aligned_bytes(start + end)
    head = bytes(STAMP_BYTES) + _LENGTH.pack(len(text)) + text
    record.data[:start] = head.ljust(start, b"\0")
    for array, (_, _, offset) in zip(encoder.arrays, arrays, strict=True):
        first, stop = start + offset, start + offset + array.nbytes
        np.ndarray(array.shape, array.dtype, record, first)[...] = array
        record[stop : round_up(stop, ALIGNMENT)] = 0  # Or old memory would reach the disk.
    return record


class _Decoder:
    """A decoder makes the values of one record. Its `arrays` are views of that."""

    def __init__(self, record: Array, classes: Classes) -> None:
        self._classes = classes
        (length,) = _LENGTH.unpack_from(record.data, STAMP_BYTES)
        text = str(record.data[_DESCRIPTION : _DESCRIPTION + length], "utf-8", "surrogatepass")
        self.root, described = json.loads(text)
        start = round_up(_DESCRIPTION + length, ALIGNMENT)
        self.arrays: list[Array] = []
        for name, shape, offset in described:
            dtype = np.dtype(name) if type(name) is str else descr_to_dtype(self.value(name))
            if dtype.hasobject:
                raise ValueError("A record can't hold addresses.")
            self.arrays.append(np.ndarray(shape, dtype, record, start + offset))

    def value(self, node: Any) -> Any:
        if type(node) is not list:
            return node
        match node:
            case "tensor", array, dtype:
                tensor = torch.from_numpy(self.value(array))
                return tensor if dtype is None else tensor.view(getattr(torch, dtype))
            case "array", number:
                return self.arrays[number]
            case "array", number, axes:
                return self.arrays[number].transpose(axes)
            case (("list" | "tuple" | "set" | "frozenset") as kind, items):
                return _COLLECTIONS[kind](self._items(items))
            case "dict", keys, values:
                return self._pairs(keys, values)
            case "scalar", array:
                return self.value(array)[()]
            case "bytes", number:
                return self.arrays[number].tobytes()
            case "image", number, mode, size, palette, info, file_format:
                from PIL import Image

                image = Image.frombytes(mode, tuple(size), self.arrays[number].data)
                if palette is not None:
                    image.putpalette(palette[1], palette[0])
                image.info, image.format = self.value(info), file_format
                return image
        return self._rare(node)

    def _rare(self, node: list[Any]) -> Any:
        match node:
            case "OrderedDict", keys, values:
                return OrderedDict(self._pairs(keys, values))
            case "bytearray", number:
                return bytearray(self.arrays[number].data)
            case "objects", shape, items:
                return np.fromiter(self._items(items), object, len(items)).reshape(shape)
            case "complex", real, imaginary:
                return complex(real, imaginary)
            case "fraction", numerator, denominator:
                return Fraction(numerator, denominator)
            case "size", sizes:
                return torch.Size(sizes)
            case "path", text:
                return Path(text)
            case "enum", name, member:
                return self._classes.named(name)[member]
            case "named tuple", name, items:
                return tuple.__new__(self._classes.named(name), self._items(items))
            case "subclass", name, tensor, keys, values:
                kind = self._classes.named(name)
                return with_class(self.value(tensor), kind, self._pairs(keys, values))
            case "object", name, keys, values:
                kind = self._classes.named(name)
                instance = kind.__new__(kind)
                for key, value in self._pairs(keys, values).items():
                    object.__setattr__(instance, key, value)
                return instance
        raise ValueError(f"A record has the unknown kind {node[0]!r}.")

    def _items(self, nodes: list[Any]) -> list[Any]:
        if list not in map(type, nodes):
            return nodes
        return [self.value(node) for node in nodes]

    def _pairs(self, keys: list[Any], values: list[Any]) -> dict[Any, Any]:
        return dict(zip(self._items(keys), self._items(values), strict=True))


def decode(record: Array, classes: Classes) -> Any:
    """Return the sample in a record, whose memory its arrays take over."""
    decoder = _Decoder(record, classes)
    return decoder.value(decoder.root)


def are_alike(first: Array, second: Array) -> bool:
    """Return whether two records hold the same sample, but for the rounding of floats."""
    if np.array_equal(first[STAMP_BYTES:], second[STAMP_BYTES:]):
        return True
    ours, theirs = _Decoder(first, Classes()), _Decoder(second, Classes())
    if not _nodes_agree(ours.root, theirs.root):
        return False
    return all(map(_arrays_agree, ours.arrays, theirs.arrays))


def _nodes_agree(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if type(ours) is list:
        return len(ours) == len(theirs) and all(map(_nodes_agree, ours, theirs))
    if type(ours) is float:  # It may be the `item()` of a float32.
        return repr(ours) == repr(theirs) or math.isclose(ours, theirs, rel_tol=_ROUNDING[4] / 10)
    return ours == theirs


def _arrays_agree(ours: Array, theirs: Array) -> bool:
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    if ours.dtype.names:  # The bytes between fields are nobody's.
        return all(_arrays_agree(ours[name], theirs[name]) for name in ours.dtype.names)
    if ours.dtype.kind not in "fc":
        return ours.tobytes() == theirs.tobytes()
    # A fill value such as -9999 or 1e20 is no result of rounding, and would excuse any difference.
    is_exact = (ours == theirs) & (ours == np.rint(ours))
    magnitudes = np.where(is_exact, np.minimum(np.abs(ours), 1), np.abs(ours))
    largest = magnitudes[np.isfinite(ours)].max(initial=0)
    tolerance = _ROUNDING.get(ours.real.itemsize, 0) * largest
    return np.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)
