"""The global random streams of Python, NumPy and torch: seeding, capturing and restoring them."""

import contextlib
import hashlib
import json
import random
import struct
import time
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torchdata_ext.compat import raw_random_state

RandomState = tuple[bytes, bytes, bytes]

_TWISTER_BYTES = 625 * 4  # 624 words and a position
_GAUSS = struct.Struct("<?d")  # Normal draws come in pairs, and the second is cached.

# Workers capture after every batch, and the public getters take 25 and 70 µs. So we compare the
# generator's raw memory, and call a getter only when that has changed.
_seen: dict[str, tuple[bytes | None, bytes]] = {"python": (None, b""), "numpy": (None, b"")}
_claimed: dict[int, float] = {}


def _python() -> bytes:
    raw = raw_random_state.python()
    known, packed = _seen["python"]
    if raw is None or raw != known:
        _, words, gauss = random.getstate()
        packed = array("I", words).tobytes() + _GAUSS.pack(gauss is not None, gauss or 0.0)
        _seen["python"] = raw, packed
    return packed


def _numpy() -> bytes:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        text = json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist)
        return b"J" + text.encode()
    raw = raw_random_state.numpy(generator)
    known, packed = _seen["numpy"]
    if raw is None or raw != known:
        state: Any = np.random.get_state(legacy=False)
        words = state["state"]["key"].tobytes() + struct.pack("<I", state["state"]["pos"])
        packed = b"M" + words + _GAUSS.pack(state["has_gauss"], state["gauss"])
        _seen["numpy"] = raw, packed
    return packed


def generator_state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def set_generator_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def capture() -> RandomState:
    return _python(), _numpy(), generator_state(torch.default_generator)


def restore(streams: RandomState | None) -> None:
    """Set the global random state, unless there is none to set."""
    if streams is None:
        return
    python, numpy, tensor = streams
    has_gauss, gauss = _GAUSS.unpack(python[_TWISTER_BYTES:])
    random.setstate((3, tuple(array("I", python[:_TWISTER_BYTES])), gauss if has_gauss else None))
    if numpy.startswith(b"J"):
        np.random.set_state(json.loads(numpy[1:]))
    else:
        *key, position = array("I", numpy[1 : 1 + _TWISTER_BYTES])
        has_gauss, gauss = _GAUSS.unpack(numpy[1 + _TWISTER_BYTES :])
        np.random.set_state(("MT19937", key, position, int(has_gauss), gauss))  # type: ignore[arg-type]
    set_generator_state(torch.default_generator, tensor)


def claim(streams: RandomState, since: float) -> bool:
    """Note a return to this saved state, and tell whether it is the first since that time.

    A process has one random state, however many loaders have saved it.
    """
    name = hash(streams)
    if _claimed.get(name, -1.0) > since:
        return False
    _claimed[name] = time.perf_counter()
    return True


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    saved = capture()
    try:
        yield
    finally:
        restore(saved)


def draw_seed(generator: torch.Generator | None) -> int:
    """The draw that torch's loader makes for its workers."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def seed_worker(base_seed: int, worker: int) -> None:
    """Seed as torch's worker does."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


def _digest(key: tuple[int | str, ...]) -> bytes:
    return hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=40).digest()


def derive_seed(*key: int | str) -> int:
    return int.from_bytes(_digest(key)[:8], "little") >> 2


def seed_from(*key: int | str) -> None:
    """Seed each stream from its own part of a hash of `key`."""
    digest = _digest(key)
    random.seed(int.from_bytes(digest[:16], "little"))
    np.random.seed(np.frombuffer(digest[16:32], "<u4"))
    torch.default_generator.manual_seed(int.from_bytes(digest[32:], "little"))
