name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: cargo xtask wheels --install-deps
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: target/wheels
          if-no-files-found: error

  try:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10"
      - uses: actions/download-artifact@v4
        with:
          name: wheels
          path: wheels
      - run: python -m pip install numpy
      - run: python -m pip install --no-index --only-binary conv-gemm --find-links wheels conv-gemm
      - name: Run the manual's examples
        run: python -m doctest docs/python.md
