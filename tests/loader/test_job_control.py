"""Signals to a whole job, closed descriptors, a worker's stderr, and the system's limits."""

import errno
import multiprocessing
import os
import signal
import subprocess

import psutil
import pytest

from tests.helpers import ENVIRONMENT, python_command, run_python
from tests.loader.datasets import Numbers
from torchdata_ext import DataLoader

pytestmark = pytest.mark.slow

PIPES = {
    "stdin": subprocess.PIPE,
    "stdout": subprocess.PIPE,
    "stderr": subprocess.PIPE,
    "text": True,
}


def start_job(code, folder=None):
    return subprocess.Popen(
        python_command(code, folder), env=ENVIRONMENT, start_new_session=True, **PIPES
    )


SAVING = """
    import signal, sys
    from torchdata_ext import DataLoader

    def handle():
        signal.signal(signal.SIGTERM, lambda *_: print("asked to stop", flush=True))

    if __name__ == "__main__":
        "WHEN" == "before" and handle()
        loader = DataLoader(
            range(40), num_workers=2, multiprocessing_context="METHOD", persistent_workers=True
        )
        batches = iter(loader)
        "WHEN" == "after" and (next(batches), next(batches), handle())
        print(*[worker.pid for worker in batches._workers], flush=True)
        sys.stdin.readline()
        print("saved after", [batch.item() for batch in batches][-1], loader.failures)
"""


@pytest.mark.parametrize(
    ("method", "when"),
    [("fork", "before"), ("fork", "after"), ("spawn", "before"), ("forkserver", "after")],
)
def test_workers_outlive_a_sigterm_that_the_script_handles(method, when, tmp_path):
    with start_job(SAVING.replace("METHOD", method).replace("WHEN", when), tmp_path) as job:
        job.stdout.readline()
        os.killpg(job.pid, signal.SIGTERM)
        assert job.stdout.readline() == "asked to stop\n"
        assert (job.communicate("\n"), job.returncode) == (("saved after 39 []\n", ""), 0)


def test_an_unhandled_sigterm_ends_them_all():
    with start_job(SAVING.replace("METHOD", "fork")) as job:
        workers = [psutil.Process(int(pid)) for pid in job.stdout.readline().split()]
        os.killpg(job.pid, signal.SIGTERM)
        job.communicate()  # The workers hold its pipes too.
    assert job.returncode == -signal.SIGTERM and len(workers) == 2


def test_a_rank_that_handles_sigterm_can_still_end_with_its_workers_running():
    run_python("""
        import multiprocessing, signal
        from torchdata_ext import DataLoader

        def rank():
            global batches
            signal.signal(signal.SIGTERM, lambda *_: None)
            batches = iter(DataLoader(range(99), num_workers=1))
            next(batches)

        process = multiprocessing.get_context("fork").Process(target=rank)
        process.start()
        process.join()
        assert process.exitcode == 0
    """)


def test_stderr_flows_during_a_step_and_is_not_lost_with_the_job():
    script = """
        import os, sys, threading
        from tests.loader.datasets import Numbers
        from torchdata_ext import DataLoader

        def load(index):
            for _ in range(64):
                os.write(2, b"x" * 999_999 + b"\\n")
            os.write(2, b"last words\\n")
            threading.Event().wait()

        batches = iter(DataLoader(Numbers(1, load), num_workers=1))
        sys.stdin.readline()
    """
    with start_job(script) as job:
        try:
            lines = [len(job.stderr.readline()) for _ in range(64)]
            assert lines == [1_000_000] * 64 and job.stderr.readline() == "last words\n"
        finally:
            os.killpg(job.pid, signal.SIGTERM)


CLOSED = """
    import os, sys
    from tests.loader.datasets import Numbers
    from torchdata_ext import DataLoader

    if __name__ == "__main__":
        for fd in CLOSE:
            os.close(fd)
        files = [os.open(__file__, os.O_RDONLY) for _ in range(FILES)]

        def load(index):
            if not files:
                os.write(1, b"out"), os.write(2, b"err")
            return [os.pread(fd, 7, 1) for fd in files], index

        loader = DataLoader(
            Numbers(6, load), None, num_workers=2, timeout=60, multiprocessing_context="METHOD"
        )
        assert list(loader) == [[[b"import "] * FILES, n] for n in range(6)]
"""


@pytest.mark.parametrize(("method", "files"), [("fork", 0), ("spawn", 0), ("fork", 3)])
@pytest.mark.parametrize("at_start", [False, True])
def test_closed_standard_descriptors(tmp_path, method, files, at_start):
    script = CLOSED.replace("METHOD", method).replace("FILES", str(files))
    prefix = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"] if at_start else []
    run_python(script.replace("CLOSE", "()" if at_start else "(0, 1, 2)"), tmp_path, prefix)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(
    ("limit", "value", "advice"),
    [
        ("NOFILE", 20, "ulimit -n"),
        ("FSIZE", 100, "ulimit -f"),
        ("FSIZE", 200_000, "ulimit -f"),
        ("FSIZE", 700_000, "4"),
    ],
)
def test_limits_get_advice(limit, value, advice, method):
    done = run_python(f"""
        import multiprocessing, resource, traceback, torch
        from torchdata_ext import DataLoader
        rows = [torch.ones(100_000)] * 4
        loader = DataLoader(
            rows, num_workers={8 if limit == "NOFILE" else 1}, multiprocessing_context="{method}"
        )
        resource.setrlimit(resource.RLIMIT_{limit}, ({value}, {value}))
        try:
            print(len(list(loader)))
        except (OSError, RuntimeError) as error:
            print(*traceback.format_exception_only(error))
            loader.close()
        assert not multiprocessing.active_children()
    """)
    assert advice in done.stdout and ("Error" in done.stdout) == (advice != "4")


def test_a_limit_on_processes_gets_advice(monkeypatch, forked):
    """Root is exempt from the real limit, so the second fork fails as it would there."""
    forks = [os.fork]

    def fork():
        if not forks:
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        return forks.pop()()

    monkeypatch.setattr(os, "fork", fork)
    with pytest.raises(BlockingIOError, match="ulimit -u"):
        iter(DataLoader(Numbers(4), num_workers=2))
    assert not multiprocessing.active_children()


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="only Linux has this policy")
@pytest.mark.parametrize(("given", "expected"), [("OTHER", "BATCH"), ("IDLE", "IDLE")])
def test_workers_dont_preempt_the_loop_unless_the_job_has_a_policy_of_its_own(given, expected):
    code = f"""
        import os
        from torchdata_ext import DataLoader
        os.sched_setscheduler(0, os.SCHED_{given}, os.sched_param(0))
        policy = lambda _: (os.sched_getscheduler(0), os.nice(0))
        found = list(
            DataLoader([0], num_workers=1, collate_fn=policy, multiprocessing_context="fork")
        )
        assert found == [(os.SCHED_{expected}, os.nice(0))], found
        assert os.sched_getscheduler(0) == os.SCHED_{given}
    """
    run_python(code)
