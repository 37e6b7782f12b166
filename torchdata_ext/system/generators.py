"""The random generators of Python, NumPy and torch behind one interface."""

import random
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def state_of(generator: Any) -> Any:
    """Return a generator's state, as numbers and arrays in tuples and dicts."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state().numpy()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.set_state(torch.tensor(state))


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator in place, with a number below 2**63."""
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(divmod(seed, 1 << 32))
        except TypeError:  # NumPy reseeds only its default kind.
            generator.set_state(
                getattr(np.random, state_of(generator)["bit_generator"])(seed).state
            )
    else:
        generator.manual_seed(seed)
