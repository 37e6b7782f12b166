import contextlib
import os
import subprocess
import sys
import threading
import time
import types

import pytest

from tests import internals
from tests.remote.server import Server

MOTO = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "torchdata_ext.remote"]


def join_readers():
    for thread in readers():
        thread.join(10)


@pytest.fixture(autouse=True, scope="module")
def leave_no_thread():
    """A dataset that a traceback still holds keeps its threads for another second, and later tests
    count threads.
    """
    yield
    join_readers()


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """No credentials of the machine, no metadata service and no proxy.

    Retries pause only for a moment.
    """
    for name in [
        name for name in os.environ if name.upper().startswith(("AWS_", "FSSPEC_", "GOOGLE_"))
    ]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    for name, value in {**settings, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}.items():
        monkeypatch.setenv(name, value)
    for name in ("HF_HUB_DISABLE_TELEMETRY", "NO_GCE_CHECK"):
        monkeypatch.setenv(name, "true")
    internals.replace(monkeypatch, first_pause=0.001)


@pytest.fixture
def start():
    """`start(mock)` returns a mock server, and stops it after the test."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def pauses(monkeypatch):
    """The seconds of each pause between attempts, none of which is really made."""
    made = []
    clock = types.SimpleNamespace(sleep=made.append, monotonic=lambda: 0, time=time.time)
    internals.replace(monkeypatch, retry_clock=clock, pause_announced_until=0.0)
    return made


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    with Server(tmp_path / "served") as running:
        yield running


@pytest.fixture(scope="session")
def moto():
    """The options for an S3 server in a process of its own."""
    environment = {
        **os.environ,
        "AWS_EC2_METADATA_DISABLED": "true",
        "MOTO_EC2_LOAD_DEFAULT_AMIS": "false",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [sys.executable, "-c", MOTO], env=environment, text=True, **pipes
    ) as process:
        endpoint = f"http://127.0.0.1:{int(process.stdout.readline())}"
        yield {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}
        process.kill()
