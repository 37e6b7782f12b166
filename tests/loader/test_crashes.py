"""A dead or hung worker is explained."""

import contextlib
import ctypes
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
from torch.utils import data

from tests import internals
from tests.hdf5.files import shards
from tests.helpers import ENVIRONMENT, python_command
from tests.loader.datasets import Numbers
from tests.loader.faults import (
    compile_c,
    crash_report,
    failing_at,
    hang_holding_the_gil,
    segfault,
    sigkill,
)
from tests.speech.corpus import corpus
from torchdata_ext import (
    ConcatHDF5Dataset,
    DataLoader,
    PadCollate,
    SeqbinAudioDataset,
    WorkerCrashError,
)


@pytest.mark.parametrize(
    ("fault", "kind", "exit_code", "has_stack"),
    [
        (segfault, "native_crash", -signal.SIGSEGV, True),
        (os.abort, "native_crash", -signal.SIGABRT, True),
        (sigkill, "killed", -signal.SIGKILL, False),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "killed", -signal.SIGTERM, False),
        (lambda: os._exit(0), "exit", 0, False),
        (lambda: sys.exit(0), "exit", 0, True),
        (lambda: ctypes.CDLL(None).quick_exit(7), "exit", 7, False),
    ],
)
def test_every_death_names_the_sample(fault, kind, exit_code, has_stack):
    report = crash_report(failing_at({7}, fault), sampler=range(11, 0, -1))
    assert (report.kind, report.exit_code, report.phase) == (kind, exit_code, "loading")
    assert (report.index, report.indices, report.batch, report.worker) == (7, [8, 7, 6], 1, 1)
    assert ("in load" in report.stack) == has_stack
    assert "pytest" not in report.stack.replace("/tests/", "")
    assert report.start_method == multiprocessing.get_start_method()
    assert list(report.versions) == ["Python", "torch", "NumPy", "torchdata_ext"]
    assert len(str(report).splitlines()) <= 30


def test_deaths_in_other_phases():
    report = crash_report(range(9), worker_init_fn=segfault)
    assert (report.phase, report.index, report.indices) == ("initialising", None, None)
    report = crash_report(range(3), collate_fn=segfault)
    assert (report.phase, report.index, report.indices) == ("collating", None, [0, 1, 2])


def test_death_in_mid_write():
    def half(self, message, fds=None):
        self.socket.sendall((1000).to_bytes(8, "little") + b"part of a batch")
        sigkill()

    def load(index):
        internals.replace(None, send_message=half)
        return index

    report = crash_report(Numbers(3, load))
    assert (report.phase, report.indices) == ("sending", [0, 1, 2])


@pytest.mark.slow
def test_death_before_our_code_runs_with_a_large_dataset(tmp_path):
    script = """
        from torchdata_ext import DataLoader
        list(DataLoader([b"x" * 10_000_000], num_workers=1, multiprocessing_context="spawn"))
    """
    done = subprocess.run(
        python_command(script, tmp_path), capture_output=True, text=True, env=ENVIRONMENT
    )
    assert "exited with status 1 while starting" in done.stderr
    assert "A script must start its loop under" in done.stderr


def test_a_death_is_raised_only_by_next_and_then_every_time():
    batches = iter(DataLoader(range(100), num_workers=2))
    next(batches)
    batches._workers[1].kill()
    batches._workers[1].join()  # The training step, which nothing interrupts.
    for _ in range(2):
        with pytest.raises(WorkerCrashError, match=r"worker \(pid \d+, id 1\) .* SIGKILL"):
            list(batches)
    assert not multiprocessing.active_children()


def test_a_death_is_noticed_behind_a_hung_worker_and_despite_a_living_child(forked):
    def load(index):
        if index == 0:
            hang_holding_the_gil()
        if os.fork() == 0:
            os.close(write_end)
            os.read(read_end, 1)
            os._exit(0)
        segfault()

    read_end, write_end = os.pipe()
    try:
        assert crash_report(Numbers(2, load), 1).index == 1
    finally:
        os.close(write_end), os.close(read_end)


def test_stderr_is_passed_on_and_quoted_as_text(capfd):
    def fault():
        os.write(2, b"old\n" * 100_000 + b"decoder: \x1b[2Jbad frame\n")
        os.abort()

    report = crash_report(failing_at({0}, fault))
    assert report.stderr.endswith("decoder: \x1b[2Jbad frame")
    assert "\\x1b[2Jbad frame" in str(report) and "\x1b" not in str(report)
    assert capfd.readouterr().err.count("old\n") == 100_000


def test_file_and_row_through_subset_and_concat_dataset(tmp_path):
    class Fragile(ConcatHDF5Dataset):
        def __getitem__(self, index):
            label = super().__getitem__(index)
            return segfault() if label == 25 else label

    paths, _, _ = shards(tmp_path)
    both = data.ConcatDataset([ConcatHDF5Dataset(paths, "y"), Fragile(paths, "y")])
    report = crash_report(data.Subset(both, range(20, 60)))
    assert (report.index, report.source) == (35, f"{paths[2]}, row 5")


def test_utterance_while_pcm_is_written_into_the_batch(tmp_path, monkeypatch, forked):
    manifest, audio = corpus(tmp_path)
    internals.replace(
        monkeypatch, read_pcm=lambda clip, *_: clip.frames == len(audio[9]) and segfault()
    )
    report = crash_report(
        data.Subset(SeqbinAudioDataset(manifest), range(5, 20)), collate_fn=PadCollate()
    )
    assert (report.index, report.source) == (4, f"{tmp_path}/a.seqbin, utterance 10")


@pytest.mark.parametrize("name", ["rows.bin", "rows.sorted"])  # The second is no shared library.
def test_truncated_mapping(tmp_path, name, forked):
    mapped = np.memmap(tmp_path / name, "u1", "w+", shape=(100, 4096))
    os.truncate(tmp_path / name, 50 * 4096)
    report = crash_report(Numbers(100, lambda index: int(mapped[index, 0])), 100)
    assert (report.kind, report.index) == ("truncated_mapping", 50)
    assert "Probably a read past the end of" in report.cause and name in report.cause


def test_an_oom_kill_is_told_from_another_by_the_kernels_count(monkeypatch):
    kills = multiprocessing.RawValue("q")
    internals.replace(monkeypatch, oom_kills=lambda: kills.value)
    assert "counted no OOM kill" in crash_report(failing_at({0}, sigkill)).cause
    assert (
        crash_report(
            failing_at({0}, lambda: sigkill(setattr(kills, "value", 1))), 12, num_workers=1
        ).kind
        == "out_of_memory"
    )


@pytest.mark.parametrize("kind", ["descriptor_limit", "memory_limit"])
def test_a_c_library_that_aborts_at_a_limit(tmp_path, kind, forked):
    source = """
        #include <stdio.h>
        #include <stdlib.h>
        void descriptor_limit(void) { while (fopen("/dev/null", "r")); perror("open"); abort(); }
        void memory_limit(void) { if (!malloc(1L << 36)) { perror("malloc"); abort(); } }
    """

    def limit(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        resource.setrlimit(resource.RLIMIT_AS, (1 << 35, 1 << 35))

    library = ctypes.CDLL(compile_c(tmp_path, source, "-O0"))
    assert crash_report(failing_at({1}, getattr(library, kind)), worker_init_fn=limit).kind == kind


def test_cudas_own_message_after_a_fork(forked):
    def fault():
        os.write(2, b"terminate called after throwing: CUDA error: initialization error\n")
        os.abort()

    report = crash_report(failing_at({1}, fault))
    assert report.kind == "cuda_after_fork"
    assert "spawn" in report.advice


@pytest.mark.parametrize("fault", [hang_holding_the_gil, lambda: threading.Event().wait()])
def test_timeout_always_fires_and_shows_where(fault):
    report = crash_report(failing_at({4}, fault), timeout=1)
    assert (report.index, report.exit_code) == (4, None)
    assert "in load" in report.stack
    assert report.memory > 10e6


def test_a_stall_warns_with_each_workers_place_and_goes_on():
    release = multiprocessing.Event()
    shown = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: (shown.append(str(message)), release.set())
        batches = list(
            DataLoader(failing_at({1, 5}, release.wait), 3, num_workers=2, stall_warning=1)
        )
    assert len(batches) == 4
    (text,) = shown
    assert (
        "while loading sample 1" in text and "while loading sample 5" in text and "in load" in text
    )


def test_native_frames_with_py_spy(monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    if not shutil.which("py-spy") or os.geteuid():
        pytest.skip("needs py-spy, and the right to use it")
    assert "native: pause" in crash_report(failing_at({0}, hang_holding_the_gil), timeout=1).stack


def test_a_lock_held_at_the_fork(forked):
    lock, held, done = threading.Lock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            done.wait()

    thread = threading.Thread(target=hold, name="uploader")
    thread.start()
    held.wait()
    try:
        report = crash_report(failing_at({0}, lock.acquire), timeout=3)
    finally:
        done.set()
        thread.join()
    assert report.kind == "threads_at_fork"
    assert "Probably" in report.cause and "uploader" in report.cause


HUNG = """
    import os, signal
    from tests.loader.faults import DataLoader, Numbers, hang_holding_the_gil

    def load(index):
        os.write(1, b"%d\\n" % os.getpid())
        hang_holding_the_gil()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    first, second = (
        iter(DataLoader(Numbers(9, load), num_workers=1, multiprocessing_context=m))
        for m in METHODS
    )
    try:
        next(first)
    except KeyboardInterrupt:
        print(first._workers[0].is_alive(), flush=True)
        os._exit(0)
"""


@contextlib.contextmanager
def hung_job(methods):
    command = python_command(HUNG.replace("METHODS", repr(methods)))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, text=True, env=ENVIRONMENT, start_new_session=True, **pipes
    ) as parent:
        try:
            yield parent, [psutil.Process(int(parent.stdout.readline())) for _ in methods]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


@pytest.mark.parametrize("methods", [("fork", "fork"), ("spawn", "forkserver")])
def test_hung_workers_die_with_their_parent(methods):
    with hung_job(methods) as (parent, _):
        parent.kill()
        # The pipe ends only when every worker has.
        assert parent.communicate(timeout=30)[0] == ""


def test_ctrl_c_while_a_batch_is_unpacked_stops_the_workers_and_skips_nothing(monkeypatch):
    def interrupt(task):
        raise KeyboardInterrupt

    batches = iter(DataLoader(range(9), num_workers=2))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        internals.replace(patch, unpack_batch=interrupt)
        next(batches)
    assert not any(worker.is_alive() for worker in batches._workers)
    with pytest.raises(RuntimeError, match="stopped by KeyboardInterrupt"):
        next(batches)


def test_ctrl_c_gives_one_interrupt_and_stops_the_workers():
    with hung_job(("fork", "fork")) as (parent, _):
        while "poll" not in Path(f"/proc/{parent.pid}/wchan").read_text():
            os.sched_yield()
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.communicate(timeout=30) == ("False\n", "")
