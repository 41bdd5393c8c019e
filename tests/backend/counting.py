import contextlib
import types

import torch

from neuron_hf import backend


@contextlib.contextmanager
def counted():
    """After the block, the value holds what each counter gained, and the peak of memory above the start."""
    gained = types.SimpleNamespace()
    before, held = backend.counters(), torch.neuron.memory_allocated()
    torch.neuron.reset_peak_memory_stats()
    yield gained
    for name, now, then in zip(before._fields, backend.counters(), before, strict=True):
        setattr(gained, name, now - then)
    gained.peak_bytes = torch.neuron.max_memory_allocated() - held


def ones(*shape, **options):
    return torch.ones(*shape, device="neuron", **options)
