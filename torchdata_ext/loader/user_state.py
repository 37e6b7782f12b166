"""Users' state, and converting to and from data that `torch.load(weights_only=True)` accepts."""

import base64
import contextlib
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchdata_ext.compose.nesting import chained_in, parts_of
from torchdata_ext.loader.random_state import RandomState

_NUMPY = "torchdata_ext.numpy"
_CHEAP_SECONDS = 200e-6
_WAIT_PER_COST = 50

SAVE_EACH = "Save each rank's state and load it on that rank."


def attribute(holder: Any, name: str, default: Any = None) -> Any:
    """Return an attribute that torch never asks for, so an object may refuse it in any way."""
    try:
        return getattr(holder, name, default)
    except Exception:
        return default


def is_stateful(value: object) -> bool:
    """Whether this follows torchdata's protocol.

    Asking the class keeps a forwarding `__getattr__` out of it.
    """
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def inexact_resume(cause: str) -> ValueError:
    """Return the refusal of a state from which samples might be lost or repeated."""
    return ValueError(
        f"The loader can't resume exactly, so samples could be lost or repeated. {cause} To go on "
        "all the same, call load_state_dict(state, exact=False). Where a framework makes that "
        "call, override it in a subclass."
    )


class StateThrottle:
    """This spaces out a costly `state_dict()`, so that it takes about 2% of the time.

    A cheap one is always due.
    """

    _due = 0.0

    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        # Not the clock, or a busy machine would make every state look costly.
        began = time.thread_time()
        try:
            yield
        finally:
            cost = time.thread_time() - began
            self._due = 0.0
            if cost > _CHEAP_SECONDS:
                self._due = time.perf_counter() + _WAIT_PER_COST * cost


def epoch_takers(dataset: Any) -> list[Any]:
    """Return the outermost datasets that have `set_epoch`, through torch's wrappers, each once."""
    takers, waiting = {}, [dataset]
    while waiting:
        dataset = waiting.pop()
        if callable(attribute(dataset, "set_epoch")):  # A wrapper's `__getattr__` may forward it.
            takers[id(dataset)] = dataset
        else:
            waiting += reversed(parts_of(dataset) or chained_in(dataset))
    return list(takers.values())


def tell_epoch(dataset: Any, epoch: int) -> None:
    for taker in epoch_takers(dataset):
        taker.set_epoch(epoch)


def encode_bytes(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def decode_bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def encode_streams(streams: RandomState | None) -> list[str] | None:
    if streams is None:
        return None
    return [encode_bytes(stream) for stream in streams]


def decode_streams(texts: list[str] | None) -> RandomState | None:
    if not texts:
        return None
    python, numpy, tensor = map(decode_bytes, texts)
    return python, numpy, tensor


def encode_state(pickled: bytes | None) -> dict[str, Any] | None:
    """Return the stored form of a user's pickled state. The dict tells None from no state."""
    if pickled is None:
        return None
    return {"state": to_plain(pickle.loads(pickled))}


def decode_state(stored: dict[str, Any] | None) -> bytes | None:
    if stored is None:
        return None
    return pickle.dumps(from_plain(stored["state"]))


def _each(convert: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: convert(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(convert, value))
    return value


def to_plain(value: Any) -> Any:
    """Return a user's state with its NumPy values spelled out. Other objects stay as they are."""
    is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
    if is_numpy and value.dtype.kind in "biufcU":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {_NUMPY: value.dtype.str, "shape": shape, "data": encode_bytes(value.tobytes())}
    return _each(to_plain, value)


def from_plain(value: Any) -> Any:
    if type(value) is dict and _NUMPY in value:
        array = np.frombuffer(decode_bytes(value["data"]), value[_NUMPY])
        if value["shape"] is None:
            return array[0]
        return array.reshape(value["shape"]).copy()
    return _each(from_plain, value)


def is_plain(value: Any) -> bool:
    """Whether this is numbers or strings, perhaps in lists and tuples."""
    if type(value) in (list, tuple):
        return {int}.issuperset(map(type, value)) or all(map(is_plain, value))
    return type(value) in (int, float, str) or isinstance(value, np.number)


def is_storable(indices: Any) -> bool:
    """Whether a state can hold these indices."""
    if type(indices) is np.ndarray:
        return indices.dtype.kind in "biuf"
    return type(indices) is torch.Tensor or is_plain(indices)
