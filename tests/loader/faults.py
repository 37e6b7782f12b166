"""Ways for a worker to fail."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import subprocess

import pytest

from tests.loader.datasets import Numbers
from torchdata_ext import DataLoader, WorkerCrashError


def segfault(*_):
    ctypes.string_at(1)


def sigkill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def hang_holding_the_gil(*_):
    while True:
        ctypes.PyDLL(None).pause()


def raising(error):
    def fault():
        raise error.with_traceback(None)

    return fault


def failing_at(bad, fault, length=12):
    def load(index):
        if index in bad:
            fault()
        return index

    return Numbers(length, load)


def crash_report(dataset, batch_size=3, **options):
    with pytest.raises(WorkerCrashError) as caught:
        list(DataLoader(dataset, batch_size, **{"num_workers": 2, **options}))
    return caught.value.report


class Sometimes:
    """Runs `fault` on chosen calls, counted over all workers and their replacements."""

    def __init__(self, calls, fault):
        self.calls, self.fault, self.counter = calls, fault, multiprocessing.Value("q")

    def __call__(self):
        with self.counter.get_lock():
            self.counter.value += 1
            call = self.counter.value
        if call in self.calls:
            self.fault()


def compile_c(folder, source, *flags):
    (folder / "library.c").write_text(source)
    command = ["cc", "-shared", "-fPIC", *flags, "library.c", "-o", "library.so"]
    if (
        not shutil.which("cc")
        or subprocess.run(command, cwd=folder, capture_output=True).returncode
    ):
        pytest.skip("no C compiler for this")
    return folder / "library.so"
