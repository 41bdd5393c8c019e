"""The test process itself has the emulated device. `tests.support.processes` runs code in any other setting."""

import os

os.environ.setdefault("NEURON_HF_EMULATE", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
