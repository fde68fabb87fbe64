name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-22.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test-install test

  check:
    runs-on: ubuntu-22.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test-asan, test-kaldi, demo, test-package]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.target == 'test-kaldi'
      - run: make ${{ matrix.target }}
      - run: make bench-beam ARGS="--rows batch-32 --sentences 32"
        if: matrix.target == 'demo'
      - uses: actions/upload-artifact@v4
        if: matrix.target == 'test-package'
        with:
          name: dist
          path: dist/
