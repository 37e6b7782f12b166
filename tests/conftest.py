"""Tests marked `slow` belong to `make test-all`, as do all but the first few seeds of each seeded run."""

import atexit
import multiprocessing
import os
import shutil
import tempfile

import pytest

# On import, so that the environment which `helpers` copies for subprocesses has it too.
os.environ["TORCHDATA_EXT_CACHE"] = tempfile.mkdtemp(prefix="index-cache-")
atexit.register(shutil.rmtree, os.environ["TORCHDATA_EXT_CACHE"], ignore_errors=True)

# A script's forkserver imports what the script does. pytest's would leave each worker to import torch for itself.
if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_forkserver_preload(["pytest", "torchdata_ext"])

QUICK_SEEDS = 12
SLOW_FILES = ("integrations/", "test_notebooks.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = {}
    for item in items:
        seed = item.callspec.params.get("seed") if hasattr(item, "callspec") else None
        seeds = seen.setdefault((item.path, item.originalname), {})
        if seeds.setdefault(seed, len(seeds)) >= QUICK_SEEDS or any(name in item.nodeid for name in SLOW_FILES):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def forked():
    """Fork workers by default, for a test of forking, or one whose workers must inherit a patch or start at once."""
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
