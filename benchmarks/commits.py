"""Running our side of a workload with the package as another commit has it.

The workloads are always the working tree's, and use only public names, so both sides do the same
job.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def exported(commit: str, folder: Path) -> Path:
    """Write a commit's package to a folder, build its kernels there, and return the folder."""
    folder.mkdir()
    wanted = ["torchdata_ext", "setup.py", "pyproject.toml", "README.md"]
    archive = subprocess.run(
        ["git", "archive", commit, "--", *wanted], cwd=ROOT, stdout=subprocess.PIPE
    )
    if archive.returncode:
        raise SystemExit(f"git can't export {commit!r}.")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    subprocess.run(
        [sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=folder, check=True
    )
    if bool(list(folder.rglob("_compiled*.so"))) != bool(
        list((ROOT / "torchdata_ext").rglob("_compiled*.so"))
    ):
        raise SystemExit("Only one side has its kernels built, so they can't be compared.")
    return folder


class OtherProcess(contextlib.AbstractContextManager):
    """This holds one workload in a process that imports the package from `tree`, and times it on
    request.

    It runs at the given `setting`, or else at the one that does best in short trials.
    """

    def __init__(self, tree: Path, name: str, folder: Path, stretch: float, setting=None) -> None:
        command = [
            sys.executable,
            "-P",
            "-m",
            __name__,
            name,
            str(folder),
            str(stretch),
            json.dumps(setting),
        ]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tree), str(ROOT)])}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=environment, text=True, **pipes)
        package, self.setting = self._answer()
        if not Path(package).is_relative_to(tree):
            raise SystemExit(f"The package was imported from {package}, and not from {tree}.")

    def _answer(self):
        if not (line := self._process.stdout.readline()):
            raise SystemExit("The other process has failed.")
        return json.loads(line)

    def rate(self) -> float:
        print(file=self._process.stdin, flush=True)
        return self._answer()

    def __exit__(self, *_) -> None:
        self._process.stdin.close()
        self._process.wait()


def _serve(name: str, folder: Path, stretch: float, setting) -> None:
    import torchdata_ext
    from benchmarks.workloads import WORKLOADS

    multiprocessing.set_start_method("fork")
    with contextlib.closing(WORKLOADS[name](folder)) as workload:
        ours = workload.ours()
        gc.freeze()
        if setting is None:
            setting = workload.best([ours], stretch)[1]
        print(json.dumps([torchdata_ext.__file__, setting]), flush=True)
        for _ in sys.stdin:
            print(json.dumps(workload.rate(ours, setting, stretch)), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), json.loads(sys.argv[4]))
