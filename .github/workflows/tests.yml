name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  UV_TORCH_BACKEND: cpu
  HF_HUB_DISABLE_TELEMETRY: "1"

defaults:
  run:
    shell: bash

jobs:
  suite:
    name: Lint and tests
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  versions:
    name: Linux, Python ${{ matrix.python }}, ${{ matrix.torch }}, ${{ matrix.resolution }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          # This takes the lowest release of each dependency that pyproject.toml allows.
          - { python: "3.11", torch: "torch==2.7.0", resolution: lowest-direct }
          - { python: "3.12", torch: "torch==2.9.1", resolution: highest }
          - { python: "3.13", torch: "torch==2.12.1", resolution: highest }
          # Workers start by forkserver here, and by fork in the rows above.
          - { python: "3.14", torch: "torch", resolution: highest }
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: ${{ matrix.python }}
          activate-environment: true
      - name: Install
        env:
          TORCH: ${{ matrix.torch }}
          RESOLUTION: ${{ matrix.resolution }}
        run: |
          uv pip install --resolution "$RESOLUTION" "$TORCH" -e ".[av,parquet,plot]"
          uv pip install pytest pytest-timeout pytest-xdist psutil hdf5plugin
      - name: Test
        run: >-
          python -m pytest -q -n 2 -m "not slow and not soak"
          tests/units tests/compose tests/batching tests/device tests/loader tests/hdf5
          tests/speech/test_formats.py tests/speech/test_segments.py
          tests/test_compatibility.py tests/test_pickles.py
      - name: Test the loader's recovery and start methods
        run: python -m pytest -q -n 2 -m "slow and not soak" tests/loader

  systems:
    name: ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    steps:
      - name: Keep the fixtures' line endings
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: "3.13"
          activate-environment: true
      - name: Install
        run: uv pip install -e . pytest pytest-timeout psutil hdf5plugin
      - name: Run the demo
        run: python -m torchdata_ext demo
      - name: Test what needs neither fork, /proc nor POSIX signals
        run: >-
          python -m pytest -q -m "not slow and not soak"
          tests/batching tests/units/test_torch_private.py
          tests/loader/test_same_as_torch.py tests/loader/test_ranks.py
          tests/hdf5/test_forms.py tests/speech/test_formats.py
          tests/test_compatibility.py tests/test_pickles.py
