import os

import pytest

from neuron_hf.cli import commands
from neuron_hf.rehearsal.sizing import process
from tests.launch.jobs import TOKEN


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """No test reads the user's cluster or token, or can find the user's Kubernetes."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(process, "call", lambda *_: [])  # it takes seconds; test_preflight.py has its tests
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    (tmp_path / "work" / "train.py").write_text("print('trained')\n")


@pytest.fixture
def cli(capfd):
    """Calls `neuron-hf` in this process, and gives what it printed. Not for a local run, which replaces the process."""

    def call(*words, status=0):
        found = commands.main([str(word) for word in words])
        out, err = capfd.readouterr()
        assert found == status, err
        assert TOKEN not in out + err
        return err if status else out

    return call
