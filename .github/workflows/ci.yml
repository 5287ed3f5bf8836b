name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, .ci/lowest -n 2, benchmarks/install.sh]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The scripts get the interpreter in .python-version through uv.
      - uses: astral-sh/setup-uv@v7
      - run: ${{ matrix.command }}
