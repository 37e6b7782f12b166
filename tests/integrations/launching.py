"""Running a job's ranks over gloo on the loopback interface."""

import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed

from tests import warm
from tests.helpers import ENVIRONMENT

FRAMEWORKS = (
    "lightning",
    "transformers.trainer",
    "accelerate",
    "torch.distributed.checkpoint",
    "torch._dynamo",
)
OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
}


def _free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return str(free.getsockname()[1])


def torchrun(folder, ranks, *arguments):
    """Run Python with these arguments under the real launcher."""
    options = [
        "--nproc-per-node",
        str(ranks),
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        _free_port(),
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *arguments]
    return subprocess.run(
        command, cwd=folder, env=ENVIRONMENT | OFFLINE, capture_output=True, text=True, timeout=170
    )


def run_ranks(folder, ranks, *arguments, libraries=FRAMEWORKS):
    """Do as torchrun does, without the time that each rank takes to import its libraries."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port(), "TORCHELASTIC_RUN_ID": "test"}
    job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "GROUP_RANK": "0"}
    command, processes = [*warm.python(*libraries), *arguments], []
    with tempfile.TemporaryFile("a+") as stderr, ThreadPoolExecutor(ranks) as waiters:
        try:
            for rank in map(str, range(ranks)):
                own = job | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
                environment = ENVIRONMENT | OFFLINE | own
                processes.append(
                    subprocess.Popen(command, cwd=folder, env=environment, stderr=stderr)
                )
            codes = (
                ended.result()
                for ended in as_completed(waiters.submit(one.wait) for one in processes)
            )
            code = next(filter(None, codes), 0)
        finally:
            for process in processes:
                process.kill()
        stderr.seek(0)
        return subprocess.CompletedProcess(command, code, None, stderr.read())
