"""`torchdata-ext run` is `python`, with our engine and a verdict."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.helpers import ENVIRONMENT, START_METHODS
from torchdata_ext.cli.main import main

pytestmark = pytest.mark.slow

RUN = ["-m", "torchdata_ext", "run"]


def python(folder, code, *arguments, **variables):
    (folder / "job.py").write_text(textwrap.dedent(code))
    environment = {**ENVIRONMENT, **variables}
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_the_script_sees_and_does_the_same(tmp_path, target):
    code = """
        import os, random, sys
        print(
            __name__,
            __file__,
            __spec__ and __spec__.name,
            sys.argv,
            sys.path[0],
            "torch" in sys.modules,
        )
        import numpy, torch
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        print(list(torch.utils.data.DataLoader(range(9), 4, True, num_workers=2)))
        print(random.random(), numpy.random.rand(), torch.rand(1))
        sys.exit(7)
    """
    arguments = [*target, "--seed", "3", "-m", "-h", "--", "a b"]
    plain, ours = (
        python(tmp_path, code, *arguments),
        python(tmp_path, code, *RUN, "--on-error", "retry", *arguments),
    )
    assert (ours.returncode, ours.stdout) == (7, plain.stdout)
    assert "torchdata-ext: loader 1, a DataLoader of range:\n  3 batches" in ours.stderr
    assert "the bottleneck" in ours.stderr


def test_options_apply_and_verdicts_follow_an_error(tmp_path):
    code = """
        from torch.utils.data import DataLoader
        from tests.loader.waiting import Slow, flat
        print(flat(DataLoader(Slow(4, {2}, lambda: 1 / 0), 4)))
        for _ in range(20):
            list(DataLoader(range(1)))
        raise KeyError("the script's own")
    """
    done = python(
        tmp_path,
        code,
        *RUN,
        "--on-error=skip",
        "--num-workers",
        "auto",
        "--concurrency",
        "2",
        "job.py",
    )
    assert (done.returncode, done.stdout) == (1, "[0, 1, 3]\n")
    assert 'Traceback (most recent call last):\n  File "' + str(tmp_path / "job.py") in done.stderr
    assert "It survived 1 failure. The last: " in done.stderr
    assert done.stderr.count("torchdata-ext: loader ") == 16
    assert "5 more loaders ran." in done.stderr


@pytest.mark.parametrize("method", START_METHODS)
def test_child_processes_are_reached(tmp_path, method):
    code = """
        import sys, torch

        def rank(number):
            batches = iter(torch.utils.data.DataLoader(range(4), 2, num_workers=1))
            print(type(batches).__module__, len(list(batches)), flush=True)

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(rank, start_method=sys.argv[1])
    """
    done = python(tmp_path, code, *RUN, "job.py", method)
    assert (done.returncode, done.stdout) == (0, "torchdata_ext.loader.iterator 2\n"), done.stderr
    assert done.stderr.count("torchdata-ext: loader 1") == 1


def test_the_users_sitecustomize_still_runs_and_a_signal_shows(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("mark = 'theirs'")
    code = (
        "import os, sitecustomize; print(sitecustomize.mark, flush=True); os.kill(os.getpid(), 15)"
    )
    paths = os.pathsep.join([ENVIRONMENT["PYTHONPATH"], str(tmp_path / "site")])
    done = python(tmp_path, code, *RUN, "job.py", PYTHONPATH=paths)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGTERM, "theirs\n", "")


def test_a_call_from_python_returns_the_exit_code(tmp_path, capfd):
    (tmp_path / "job.py").write_text("raise SystemExit(5)")
    assert main(["run", str(tmp_path / "job.py")]) == 5
    assert main(["run", str(tmp_path / "missing.py")]) == 2
    assert "missing.py" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give a script"),
        (["-m"], "give a script"),
        (["--concurrency", "0", "a.py"], "at least 1"),
    ],
)
def test_wrong_arguments(arguments, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert words in capsys.readouterr().err


def test_profile_names_each_loaders_slow_lines_once_and_changes_nothing(tmp_path):
    code = """
        import time, torch, torchdata_ext

        class Slow:
            def __len__(self):
                return 6

            def __getitem__(self, index):
                time.sleep(0.002)
                return torch.rand(())

        torch.manual_seed(0)
        for kind in (torch.utils.data.DataLoader, torchdata_ext.DataLoader):
            print(list(kind(Slow(), 3, shuffle=True)))
    """
    plain = python(tmp_path, code, "job.py")
    ours = python(tmp_path, code, *RUN, "--profile", "job.py")
    assert (ours.returncode, ours.stdout) == (0, plain.stdout)
    assert ours.stderr.count("the profile of a loader of Slow") == 1
    assert "job.py:9" in ours.stderr and "time.sleep(0.002)" in ours.stderr
