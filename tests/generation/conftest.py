import pytest

from neuron_hf import log


@pytest.fixture
def announcements(monkeypatch):
    """Every line that the user is shown."""
    lines = []
    log.warn_once.cache_clear()
    monkeypatch.setattr(log.logger, "handle", lambda record: lines.append(record.getMessage()))
    return lines
