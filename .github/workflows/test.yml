name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        lightning: [pinned, lowest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      # PyPI's torch brings gigabytes of CUDA libraries, and the runner has no GPU.
      - name: Install torch for the CPU
        run: |
          python -m venv .venv
          .venv/bin/pip install --no-deps --index-url https://download.pytorch.org/whl/cpu \
            "$(grep '^torch==' requirements.txt)"
      - if: matrix.lightning == 'pinned'
        run: make test
      - if: matrix.lightning == 'lowest'
        run: make test-lowest
