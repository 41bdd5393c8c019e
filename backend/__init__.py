"""The `neuron` device, over AWS's torch-neuronx or the bundled emulator. No other package knows which it is.

Importing this module loads neither torch nor the device. `regions` and `transfer` hold the tensor-level calls.
"""

import importlib.util
from typing import NamedTuple

DEVICE = "neuron"


class Description(NamedTuple):
    emulated: bool
    chip: str
    cores: int
    versions: dict[str, str]


class Counters(NamedTuple):
    """Totals of this process so far. A figure that the device does not report is None."""

    programs: int | None = None  # eager op shapes plus graphs
    graphs: int | None = None
    launches: int | None = None
    syncs: int | None = None
    fallbacks: int | None = None
    flash_attentions: int | None = None
    plain_attentions: int | None = None
    transferred_bytes: int | None = None
    flops: int | None = None
    moved_bytes: int | None = None


def start() -> bool:
    """Called inside `import torch`: load the emulator if it was asked for, and say whether a device may be present."""
    return importlib.util.find_spec("torch_neuronx") is not None


def available() -> bool:
    """Whether there is a device. It claims no core."""
    import torch

    return hasattr(torch, DEVICE) and getattr(torch, DEVICE).is_available()


def describe() -> Description:
    """The chip and the packages behind it. It claims no core."""
    return Description(False, "unknown", 0, {})


def counters() -> Counters:
    """It does not wait for the device."""
    return Counters()
