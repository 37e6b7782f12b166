"""What many tests share."""

import contextlib
import dataclasses
import multiprocessing
import os
import random
import subprocess
import sys
import textwrap
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import warm

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")
START_METHODS = [
    pytest.param(method, marks=() if method == "fork" else pytest.mark.soak)
    for method in multiprocessing.get_all_start_methods()
]
"""For a script in a new interpreter, where any worker that isn't forked takes seconds to import
torch.
"""


class Library:
    """A heavy library, imported on first use, or else the test is skipped.

    Forks cost more with each that is loaded.
    """

    def __init__(self, name, *also):
        self._names = *also, name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):  # pytest looks at every global while it collects.
            raise AttributeError(attribute)
        *_, module = map(pytest.importorskip, self._names)
        return getattr(module, attribute)


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draw():
    """A number from each global stream. Normal draws leave a cached second value behind."""
    return [random.gauss(0, 1), float(np.random.randn()), torch.rand(()).item()]


@contextlib.contextmanager
def as_rank(rank, ranks=2):
    """Be one rank of a job whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def assert_same(got, expected, path="batch"):
    """Equal in type, structure, dtype and every value."""
    assert type(got) is type(expected), path
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(
            got, expected, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{path}: {m}"
        )
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(got, expected, err_msg=path, strict=True)
    elif isinstance(expected, Mapping):
        assert list(got) == list(expected), path
        for key in expected:
            assert_same(got[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple | deque):
        assert len(got) == len(expected), path
        for position, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{path}[{position}]")
    else:
        assert got == expected, path


def tensors_in(batch):
    """Yield the leaves of nested dicts and sequences, and the fields of dataclasses."""
    if dataclasses.is_dataclass(batch):
        batch = vars(batch)
    if isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(part)
    else:
        yield batch


def bytes_read(call):
    """Return the call's result, and how many bytes this thread read from files for it."""

    def so_far():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    before = so_far()
    return call(), so_far() - before


def python_command(code, folder=None, python=(sys.executable,)):
    """Runs `code` as a script in `folder`, or with no file behind `__main__`, as a
    notebook does.
    """
    code = textwrap.dedent(code)
    if folder is None:
        return [*python, "-c", code]
    (folder / "script.py").write_text(code)
    return [*python, str(folder / "script.py")]


ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}


def run_python(code, folder=None, prefix=(), check=True, fresh=False):
    """torch is already imported, unless the interpreter is `fresh` or a `prefix` starts it."""
    python = [*prefix, sys.executable] if fresh or prefix else warm.python()
    command = python_command(code, folder, python)
    done = subprocess.run(
        command, capture_output=True, text=True, env=ENVIRONMENT, cwd=folder, timeout=170
    )
    assert done.returncode == 0 or not check, done.stderr
    return done
