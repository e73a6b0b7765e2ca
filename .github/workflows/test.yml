name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  ORT_DISABLE_TELEMETRY: "1"

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: python -m pip install ".[test]"
      - run: qrun verify --exact samples tests/cases
      # tests/conftest.py omits the tests that need system calls that the platform lacks.
      - run: python -m pytest -q -n auto
        env:
          PYTHONUTF8: "1" # The tests read UTF-8 files with the default encoding.
      - if: runner.os == 'Windows'
        run: python -m pytest -q tests/system/test_windows.py

  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: python -m pip install ".[lint]"
      - run: ruff check .
      - run: ruff format --check .
      - run: mypy
      - run: lint-imports
