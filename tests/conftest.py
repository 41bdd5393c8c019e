"""The test process itself has the emulated device. `tests.support.processes` runs code in any other setting."""

import os

os.environ.setdefault("NEURON_HF_EMULATE", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import pytest


@pytest.fixture(autouse=True)
def no_region_falls_back(request, monkeypatch):
    """A rejected region gives right results, so without this a test would never notice one."""
    from neuron_hf.backend import regions

    if "allow_rejection" not in request.fixturenames:
        monkeypatch.setattr(regions, "_is_rejection", lambda error: False)


@pytest.fixture
def allow_rejection():
    pass
