"""Capturing takes shortcuts, so we compare it with the public getters."""

import ctypes
import random

import numpy as np
import pytest
import torch

from torchdata_ext.compat import raw_random_state
from torchdata_ext.loader import random_state

MOVES = [
    random.random,
    random.gauss,
    np.random.rand,
    np.random.randn,
    lambda: torch.randn(1).item(),
    lambda: 0,
]


def public_state():
    numpy = np.random.get_state()
    return (
        random.getstate(),
        numpy[1].tolist(),
        numpy[2:4],
        numpy[3] and numpy[4],
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("seed", range(5))
def test_restore_gives_what_was_captured(seed):
    rng, saved = random.Random(seed), []
    for _ in range(300):
        for move in rng.choices(MOVES, k=rng.randrange(3)):
            move()
        saved.append((random_state.capture(), public_state()))
        if rng.random() < 0.3:
            captured, expected = rng.choice(saved[-4:])
            random_state.restore(captured)
            assert public_state() == expected


def test_another_numpy_bit_generator():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        captured, expected = random_state.capture(), np.random.rand()
        random_state.restore(captured)
        assert np.random.rand() == expected
    finally:
        np.random.set_bit_generator(usual)


def test_the_raw_memory_is_used_here():
    assert (
        raw_random_state.python() is not None
        and raw_random_state.numpy(np.random.get_bit_generator()) is not None
    )


def test_a_python_that_keeps_its_state_elsewhere_falls_back_to_the_getters(monkeypatch):
    monkeypatch.setattr(raw_random_state, "_fields", lambda *_: ctypes.create_string_buffer(2600))
    raw_random_state._global_fields.cache_clear()
    try:
        assert (
            raw_random_state.python()
            is raw_random_state.numpy(np.random.get_bit_generator())
            is None
        )
        test_restore_gives_what_was_captured(0)
    finally:
        raw_random_state._global_fields.cache_clear()
