name: CI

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
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The default build brings gigabytes of CUDA libraries. `make setup` keeps a torch that it finds.
      - name: Install the CPU build of torch
        run: |
          python -m venv .venv
          .venv/bin/pip install --quiet uv
          .venv/bin/uv pip install --python .venv/bin/python --torch-backend cpu -c constraints.txt torch
      # As root, for the tests under Slurm.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
