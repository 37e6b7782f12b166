"""The extension as it is built, under AddressSanitizer, and not at all."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ENVIRONMENT, ROOT
from torchdata_ext.kernels import extension

STANDALONE = [sys.executable, str(Path(__file__).with_name("standalone.py"))]
needs_kernels = pytest.mark.skipif(extension.level is None, reason="no kernels")

USE = """
import numpy as np, h5py, soundfile
from torchdata_ext import ConcatHDF5Dataset, DataLoader, LogMel, SeqbinAudioDataset
from torchdata_ext.cli.main import main
with h5py.File("a.h5", "w") as file:
    file["x"] = np.arange(8)
soundfile.write("a.wav", np.zeros(800), 8000)
speech, loader = (
    SeqbinAudioDataset("a.wav", transform=LogMel()),
    DataLoader(ConcatHDF5Dataset("a.h5", "x"), 8),
)
assert next(iter(loader)).tolist() == list(range(8)) and speech[0]["features"].shape == (8, 80)
print(speech, loader.dataset, loader.stats)
main(["inspect", "a.h5"]), main(["inspect", "a.wav"])
"""


def build(folder, **environment):
    shutil.copytree(
        ROOT / "torchdata_ext",
        folder / "torchdata_ext",
        ignore=shutil.ignore_patterns("*.so", "*.pyc"),
    )
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    subprocess.run(command, cwd=folder, env={**os.environ, **environment}, check=True)
    return folder / "torchdata_ext/kernels/_compiled.abi3.so"


def printed(folder, **environment):
    environment = {**ENVIRONMENT, "TORCHDATA_EXT_KERNELS": "", **environment}
    return subprocess.check_output(
        [sys.executable, "-c", USE], cwd=folder, env=environment, text=True
    )


@needs_kernels
def test_every_instruction_set_agrees_with_numpy():
    output = subprocess.check_output([*STANDALONE, extension.compiled.__file__], text=True)
    assert output.count("passed") == extension.level + 1


@pytest.mark.soak
@needs_kernels
@pytest.mark.timeout(600)
def test_under_address_sanitizer(tmp_path):
    runtime = (
        shutil.which("gcc")
        and subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    )
    if not runtime or not os.path.isabs(runtime):
        pytest.skip("no gcc with AddressSanitizer")
    library = build(tmp_path, CC="gcc", CFLAGS="-fsanitize=address", LDFLAGS="-fsanitize=address")
    assert b"__asan_report" in library.read_bytes()
    environment = {
        **os.environ,
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0:handle_sigbus=0",
    }
    assert "level 0 passed" in subprocess.check_output(
        [*STANDALONE, library], env=environment, text=True
    )


@pytest.mark.slow
def test_everything_works_without_a_compiler_and_says_so(tmp_path):
    assert not build(tmp_path, CC="no-such-compiler").exists()
    # An editable install would otherwise supply the real extension to the copy.
    (tmp_path / "torchdata_ext/kernels/_compiled.py").write_text("raise ModuleNotFoundError")
    assert printed(tmp_path).count("installed without a C compiler") == 5


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize(
    ("switch", "text"), [("0", "because TORCHDATA_EXT_KERNELS=0"), ("1", "compiled, for")]
)
def test_datasets_inspect_and_stats_say_which_loops_run(tmp_path, switch, text):
    assert printed(tmp_path, TORCHDATA_EXT_KERNELS=switch).count(text) == 5
