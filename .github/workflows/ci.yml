name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

# A new push to a pull request replaces its run. A run on main is left to finish.
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # PyPI's Linux torch brings gigabytes of CUDA libraries.
  UV_TORCH_BACKEND: cpu

jobs:
  checks:
    name: ${{ matrix.env }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        env: [lint, types, quick, start-methods, oldest, types-everywhere]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: python -m pip install tox
      - run: tox run --skip-missing-interpreters false -e ${{ matrix.env }}

  # With the last three above, this is `tox -m full`: each environment on a machine of its own.
  tests:
    name: ${{ matrix.python.env }}-${{ matrix.os.env }}
    runs-on: ${{ matrix.os.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python:
          - {env: py311, version: "3.11"}
          - {env: py312, version: "3.12"}
          - {env: py313, version: "3.13"}
          - {env: py314, version: "3.14"}
        os:
          - {env: linux, runner: ubuntu-latest}
          - {env: windows, runner: windows-latest}
          - {env: macos, runner: macos-latest}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python.version }}
      - run: python -m pip install tox
      - run: tox run --skip-missing-interpreters false -e ${{ matrix.python.env }}-${{ matrix.os.env }}

  image:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      # A runner promises 14 GB of disk, and the base image holds CUDA.
      - name: Make room
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
          df -h /
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      # First on its own, so that the pull does not count against a test's time limit.
      - run: docker build --tag crosstrain .
      - run: python -m pip install tox
      - run: tox run --skip-missing-interpreters false -e container

  actionlint:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: docker://rhysd/actionlint:1.7.12
