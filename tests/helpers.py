"""What many tests share."""

import contextlib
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

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")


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
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{path}: {m}")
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


def python_command(code, folder=None):
    """Runs `code` as a script in `folder`, or with no file behind `__main__`, as a notebook does."""
    code = textwrap.dedent(code)
    if folder is None:
        return [sys.executable, "-c", code]
    (folder / "script.py").write_text(code)
    return [sys.executable, str(folder / "script.py")]


ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}


def run_python(code, folder=None, prefix=(), check=True):
    command = [*prefix, *python_command(code, folder)]
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, cwd=folder, timeout=170)
    assert done.returncode == 0 or not check, done.stderr
    return done
