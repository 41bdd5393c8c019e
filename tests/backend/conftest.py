import gc

import pytest


@pytest.fixture(autouse=True)
def exact_memory():
    """An earlier test's garbage must not be freed in the middle of a measurement."""
    gc.disable()
    yield
    gc.enable()
