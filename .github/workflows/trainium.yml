# The acceptance run and the test suite, on a self-hosted Trn2 machine. docs/verify.md says how to set one up.
name: Trainium

# No pull request starts this: it would run a stranger's code on that machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: trainium # one run holds all the cores

jobs:
  verify:
    if: vars.NEURON_PYTHON != ''
    runs-on: [self-hosted, linux, trn2]
    timeout-minutes: 90
    env:
      NEURON_PYTHON: ${{ vars.NEURON_PYTHON }}
      NEURON_HF_EMULATE: "0"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install beside AWS's packages
        run: |
          "$NEURON_PYTHON" -c 'import torch_neuronx'
          "$NEURON_PYTHON" -m pip install .
      - name: Verify
        working-directory: ${{ runner.temp }}
        run: |
          "$NEURON_PYTHON" -m neuron_hf verify --report report.md
      - name: Show the report
        if: ${{ !cancelled() }}
        working-directory: ${{ runner.temp }}
        run: |
          if [ -f report.md ]; then cat report.md >>"$GITHUB_STEP_SUMMARY"; fi
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: verify-report
          path: ${{ runner.temp }}/report.md

  # The suite runs on the emulator, which cannot share an environment with torch-neuronx.
  tests:
    if: vars.NEURON_PYTHON != ''
    runs-on: [self-hosted, linux, trn2]
    timeout-minutes: 90
    env:
      NEURON_PYTHON: ${{ vars.NEURON_PYTHON }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Test on the Python and torch that AWS's packages use
        run: |
          export VENV="$RUNNER_TEMP/emulator"
          "$NEURON_PYTHON" -m venv "$VENV"
          TORCH=$("$NEURON_PYTHON" -c 'from importlib.metadata import version; print(version("torch").split("+")[0])')
          PYTHON="$VENV/bin/python" TORCH="$TORCH" scripts/test --quiet
