name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  every-check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The Python tests need PyTorch, whose default build brings gigabytes of CUDA libraries.
      - name: Make room on the disk
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: cargo xtask test --install-deps

  native:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      # The tests compare stored files byte for byte.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - run: cargo test --locked --no-fail-fast -p conv-pack -p conv-gemm -p conv-net -p conv-dist
