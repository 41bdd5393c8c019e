import os

import pytest

from neuron_hf import log
from neuron_hf.vllm import connection

os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"]))


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_PAUSE", 0.005)


@pytest.fixture
def messages(monkeypatch):
    said = []
    log.warn_once.cache_clear()
    for level in ("info", "warning"):
        monkeypatch.setattr(log.logger, level, lambda message, *args: said.append(message % args if args else message))
    return said
