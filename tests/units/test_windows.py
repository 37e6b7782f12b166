"""What differs on Windows, simulated."""

import ctypes
import multiprocessing
import socket
import subprocess
import sys

import h5py
import pytest

from tests.hdf5.files import write
from tests.helpers import ENVIRONMENT
from torchdata_ext import DataLoader, WorkerCrashError
from torchdata_ext.cli import demo
from torchdata_ext.diagnostics import causes
from torchdata_ext.diagnostics.causes import Evidence
from torchdata_ext.loader.transport.channel import socket_pair


@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        (0xC0000005, "native_crash", "an access violation"),
        (0xC00000FD, "native_crash", "a stack overflow"),
        (0xC0000409, "native_crash", "a fail-fast exception"),
        (0xC0000006, "truncated_mapping", "an in-page error"),
        (0xC0000135, "native_crash", "0xC0000135"),
    ],
)
@pytest.mark.parametrize("starting", [False, True])
def test_an_exceptions_code_is_no_exit(code, kind, words, starting):
    cause = causes.explain_death(code, Evidence("spawn"), "", starting=starting)
    assert cause.kind == kind
    assert "sys.exit" not in cause.text
    assert words in causes.describe_exit(code)


def test_status_3_may_be_an_abort(monkeypatch):
    assert "abort()" not in causes.explain_death(3, Evidence("spawn"), "", starting=False).text
    monkeypatch.setattr(sys, "platform", "win32")
    assert "abort()" in causes.explain_death(3, Evidence("spawn"), "", starting=False).text


@pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(),
    reason="the worker must inherit the patch",
)
def test_the_demo_crashes_where_ctypes_catches_faults_in_calls(monkeypatch, tmp_path):
    def guarded(*_):
        raise OSError("exception: access violation reading 0x0000000000000001")

    monkeypatch.setattr(ctypes, "string_at", guarded)
    write(tmp_path / "a.h5", labels=range(5000))
    options = {"worker_init_fn": demo._no_core_file, "multiprocessing_context": "fork"}
    with pytest.raises(WorkerCrashError) as caught:
        list(
            DataLoader(
                demo._Fragile([tmp_path / "a.h5"], "labels"),
                sampler=[4321],
                num_workers=1,
                **options,
            )
        )
    assert (caught.value.report.kind, caught.value.report.index) == ("native_crash", 4321)


def test_commands_print_on_a_cp1252_console(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["波形"] = [[1.0, 2.0]] * 9
    command = [sys.executable, "-m", "torchdata_ext", "inspect", str(tmp_path / "a.h5")]
    done = subprocess.run(
        command, capture_output=True, env={**ENVIRONMENT, "PYTHONIOENCODING": "cp1252"}
    )
    assert done.returncode == 0, done.stderr
    # Which Python reads as the same name, in the code that is printed.
    assert rb"\u6ce2\u5f62" in done.stdout


def test_a_tcp_pair_sends_small_messages_at_once(monkeypatch):
    def over_tcp():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return socket.create_connection(server.getsockname()), server.accept()[0]

    monkeypatch.setattr(socket, "socketpair", over_tcp)
    for end in socket_pair():
        with end:
            assert end.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
