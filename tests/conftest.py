"""The three tiers: `make test`, the `slow` tests that `make test-all` adds, and `make soak`.

A seeded test leaves all but its first few seeds to the last. So does any test its case for the
`spawn` method, under which each worker takes seconds to import torch, unless starting is what it
tests. `forkserver` pickles as much.
"""

import atexit
import gc
import multiprocessing
import os
import shutil
import tempfile

import pytest

# Idle threads of torch and BLAS would otherwise spin, on cores that other tests need.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")

# On import, so that the environment which `helpers` copies for subprocesses has it too.
os.environ["TORCHDATA_EXT_CACHE"] = tempfile.mkdtemp(prefix="index-cache-")
atexit.register(shutil.rmtree, os.environ["TORCHDATA_EXT_CACHE"], ignore_errors=True)

# The servers of warm.py are shared by all of a session's workers, and end with its main process.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ.update(WARM_FOLDER=tempfile.mkdtemp(prefix="warm-"), WARM_SESSION=str(os.getpid()))
    atexit.register(shutil.rmtree, os.environ["WARM_FOLDER"], ignore_errors=True)

# A script's forkserver imports what the script does. pytest's would leave each worker to import
# torch for itself.
if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_forkserver_preload(["pytest", "torchdata_ext"])

QUICK_SEEDS = 4
TESTS_OF_STARTING = ("test_start_methods.py", "test_same_as_torch.py")
# These fork the most, which is cheapest before other tests have imported their libraries. The
# longest come first.
FIRST = (
    "test_frameworks.py",
    "test_enable.py",
    "loader",
    "diagnostics",
    "compose",
    "test_docs.py",
    "cli",
    "storage",
)


def _rank(item):
    ranks = [FIRST.index(name) for name in (item.path.name, item.path.parent.name) if name in FIRST]
    return min(ranks, default=len(FIRST))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = {}
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        seeds = seen.setdefault((item.path, item.originalname), {})
        is_late_seed = seeds.setdefault(parameters.get("seed"), len(seeds)) >= QUICK_SEEDS
        spawns = "spawn" in [value for value in parameters.values() if isinstance(value, str)]
        if is_late_seed or (spawns and item.path.name not in TESTS_OF_STARTING):
            item.add_marker(pytest.mark.soak)
    items.sort(key=_rank)


def pytest_collection_finish():
    # Or each collection would go through all that is imported, and copy its pages in a forked
    # worker.
    gc.freeze()


@pytest.fixture
def forked():
    """Fork workers by default, for a test of forking, or one whose workers must inherit a patch or
    start at once.
    """
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork")
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture(scope="session")
def whisper_tiny():
    """The model's name, once it has been downloaded."""
    from transformers import WhisperForConditionalGeneration

    try:
        WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    except OSError as error:
        pytest.skip(f"the model can't be downloaded: {error}")
    return "openai/whisper-tiny"
