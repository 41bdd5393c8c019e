# The acceptance run and the parity tests, on a self-hosted Trn2 machine. CONTRIBUTING.md says how to set one up.
name: Trainium

# No pull request starts this: it would run a stranger's code on that machine.
on:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      full:
        description: Run every cell of the matrix
        type: boolean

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

  parity:
    needs: verify # they cannot share the cores
    if: ${{ !cancelled() && vars.NEURON_PYTHON != '' }}
    runs-on: [self-hosted, linux, trn2]
    timeout-minutes: 720
    env:
      NEURON_PYTHON: ${{ vars.NEURON_PYTHON }}
      TESTS_ON_DEVICE: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install beside AWS's packages
        run: |
          "$NEURON_PYTHON" -m pip install '.[dev]'
      - name: Compare with stock TRL on the CPU
        env:
          MARKS: ${{ inputs.full && 'full or not full' || 'not full' }}
        run: |
          "$NEURON_PYTHON" -m pytest --verbose -m "$MARKS"
