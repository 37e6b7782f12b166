PYTHON ?= python3
# The release we develop on. The package itself accepts a range.
TORCH ?= torch==2.13.0
BIN := .venv/bin
KERNELS := torchdata_ext/kernels/_compiled.abi3.so
# A folder of text files with one LibriSpeech duration a line. Without it the bucketing benchmark leaves those out.
DURATIONS ?=
# More processes than cores, since many tests only wait.
PYTEST := $(BIN)/python -m pytest -q -n 4 --maxschedchunk 8 --durations=20
# The tests that reach a kernel's twin through a dataset.
WITH_TWINS := $(addprefix tests/,hdf5/test_reading.py hdf5/test_regions.py hdf5/test_runs.py hdf5/test_codecs.py speech/test_dataset.py speech/test_formats.py)
# Without cached bytecode, each of the tests' many processes would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all soak lint docs bench bench-all clients gpu

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)" -e .
	touch $@

.venv/ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)" -e ".[dev]"
	touch .venv/installed $@

.venv/peers: $(KERNELS)
	$(BIN)/python -m pip install --quiet "$(TORCH)" -e ".[bench]"
	touch $@

# A failed build is no error to setup.py, since the package works without kernels. Here it is one.
$(KERNELS): .venv/ready setup.py $(wildcard torchdata_ext/kernels/c/*)
	rm -f $@
	$(BIN)/python setup.py -q build_ext --inplace --force
	test -f $@

demo: .venv/installed
	$(BIN)/python -m torchdata_ext demo

test: $(KERNELS)
	$(PYTEST) -m "not slow and not soak"

test-all: $(KERNELS)
	$(PYTEST) -m "not soak"
	TORCHDATA_EXT_KERNELS=0 $(PYTEST) -m "not slow and not soak" $(WITH_TWINS)

soak: $(KERNELS)
	$(PYTEST) -m soak
	TORCHDATA_EXT_KERNELS=0 $(PYTEST) -m "not slow" tests/hdf5 tests/speech tests/storage
	$(BIN)/python -m tests.loader.soak

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# mkdocstrings formats signatures with the ruff on its path.
docs: .venv/ready
	mkdir -p build/manual
	ln -sf $(addprefix ../../,README.md CHANGELOG.md docs examples notebooks) build/manual
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build --strict

bench: .venv/peers
	$(BIN)/python -m benchmarks

bench-all: bench
	$(BIN)/python -m benchmarks --further
	$(BIN)/python -m benchmarks.tuning
	$(BIN)/python -m benchmarks.hdf5_matrix
	$(BIN)/python -m benchmarks.hdf5_channels
	$(BIN)/python -m benchmarks.hdf5_jobs
	$(BIN)/python -m benchmarks.repack
	$(BIN)/python -m benchmarks.augmentation
	$(BIN)/python -m benchmarks.opening
	$(BIN)/python -m benchmarks.shared_list
	$(BIN)/python -m benchmarks.many_files
	$(BIN)/python -m benchmarks.scaling
	LIBRISPEECH_DURATIONS=$(DURATIONS) $(BIN)/python -m benchmarks.bucketing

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
