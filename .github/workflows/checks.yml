# All that needs no GPU. Each job is one make target, which runs the same way in a clone.
name: Checks

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: checks-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target:
          - lint
          - lint-workflows
          - test
          - test-slow
          - test-install
          - test-engines
          - test-vllm-previous
          - test-sglang
          - test-gate
          - smoke
          - compile-3.6
          - compile-3.8
          - compile-3.9
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: matrix.target == 'lint-workflows'
        uses: mamba-org/setup-micromamba@v2
      - if: startsWith(matrix.target, 'compile-')
        uses: actions/cache@v4
        with:
          path: ~/.triton/cache
          key: ${{ matrix.target }}-${{ hashFiles('mla_core/**/*.py') }}
          restore-keys: ${{ matrix.target }}-
      - run: make --keep-going "$TARGET"
        env:
          TARGET: ${{ matrix.target }}
      - if: ${{ !cancelled() && matrix.target == 'smoke' }}
        uses: actions/upload-artifact@v4
        with:
          name: smoke
          path: build/accuracy
