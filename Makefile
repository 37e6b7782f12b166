PYTHON ?= python3
# The release we develop on. The package itself accepts a range.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Real data for two benchmarks, which are left out without it. See docs/benchmarks.md.
DURATIONS ?=
FSDD ?=

.PHONY: demo test test-all lint bench clients gpu

.venv/ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)" -e ".[dev]"
	touch $@

KERNELS := torchdata_ext/kernels/_compiled.abi3.so

# A failed build is no error to setup.py, since the package works without kernels. Here it is one.
$(KERNELS): .venv/ready setup.py $(wildcard torchdata_ext/kernels/c/*)
	rm -f $@
	$(BIN)/python setup.py -q build_ext --inplace --force
	test -f $@

demo: .venv/ready
	$(BIN)/python -m torchdata_ext demo

test: $(KERNELS)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-all: test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow
	TORCHDATA_EXT_KERNELS=0 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow" tests/hdf5 tests/speech tests/storage

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(KERNELS)
	$(BIN)/python -m pip install --quiet "$(TORCH)" -e ".[bench]"
	$(BIN)/python -m benchmarks.loader --rounds 5
	$(BIN)/python -m benchmarks.images
	$(BIN)/python -m benchmarks.tuning
	$(BIN)/python -m benchmarks.concurrency
	$(BIN)/python -m benchmarks.hdf5
	$(BIN)/python -m benchmarks.hdf5_regions
	$(BIN)/python -m benchmarks.hdf5_matrix
	$(BIN)/python -m benchmarks.speech
	$(BIN)/python -m benchmarks.recipes
	$(BIN)/python -m benchmarks.shards
	$(BIN)/python -m benchmarks.audio
	$(BIN)/python -m benchmarks.opening
	$(BIN)/python -m benchmarks.remote
	LIBRISPEECH_DURATIONS=$(DURATIONS) $(BIN)/python -m benchmarks.bucketing
	$(BIN)/python -m benchmarks.soak
	$(if $(FSDD),$(BIN)/python -m benchmarks.fsdd $(FSDD))

# In an environment of its own, since these libraries bring others that would change what the suite tests.
.venv-clients/ready: pyproject.toml
	test -x .venv-clients/bin/python || $(PYTHON) -m venv .venv-clients
	.venv-clients/bin/python -m pip install --quiet "$(TORCH)" -e ".[clients]"
	touch $@

clients: .venv-clients/ready
	.venv-clients/bin/python -m pytest -q clients

# In the Python that you have, which needs only torch, numpy, h5py and pytest.
gpu:
	-$(PYTHON) setup.py -q build_ext --inplace
	$(PYTHON) -m pytest -q tests/device
	$(PYTHON) -m benchmarks.device
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q tests/device/test_gpu.py
	OMP_NUM_THREADS=1 $(PYTHON) -m benchmarks.device bandwidth
