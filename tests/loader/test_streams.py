"""Capturing takes shortcuts, so we compare it with the public getters."""

import random

import numpy as np
import pytest
import torch

from torchdata_ext.loader import streams

MOVES = [random.random, random.gauss, np.random.rand, np.random.randn, lambda: torch.randn(1).item(), lambda: 0]


def public_state():
    numpy = np.random.get_state()
    return random.getstate(), numpy[1].tolist(), numpy[2:4], numpy[3] and numpy[4], torch.get_rng_state().tolist()


@pytest.mark.parametrize("seed", range(5))
def test_restore_gives_what_was_captured(seed):
    rng, saved = random.Random(seed), []
    for _ in range(300):
        for move in rng.choices(MOVES, k=rng.randrange(3)):
            move()
        saved.append((streams.capture(), public_state()))
        if rng.random() < 0.3:
            captured, expected = rng.choice(saved[-4:])
            streams.restore(captured)
            assert public_state() == expected


def test_another_numpy_bit_generator():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        captured, expected = streams.capture(), np.random.rand()
        streams.restore(captured)
        assert np.random.rand() == expected
    finally:
        np.random.set_bit_generator(usual)
