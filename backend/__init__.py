"""The `neuron` device, over AWS's torch-neuronx or the bundled emulator. No other package knows which it is.

Importing this module loads neither torch nor the device. `regions` and `transfer` hold the tensor-level calls.
"""

from types import ModuleType
from typing import NamedTuple

from neuron_hf import settings

DEVICE = "neuron"

_emulator: ModuleType | None = None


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
    disk_hits: int | None = None  # those of `programs` that an earlier process had compiled
    decode_attentions: int | None = None  # with a query of one token: neither flash nor plain


class Program(NamedTuple):
    kind: str  # "op", "graph", "kernel" or "collective"
    name: str
    signature: str
    launches: int
    flops: dict[str, int]  # of one launch, by dtype
    moved_bytes: int  # of one launch
    from_disk: bool
    source: str | None  # "file:line", if sources were being recorded
    nodes: int = 0  # the ops of a graph


class Source(NamedTuple):
    event: str  # "compile", "sync" or "fallback"
    what: str
    line: str
    times: int


def start() -> bool:
    """Called inside `import torch`: load the emulator if it was asked for, and say whether a device may be present."""
    global _emulator
    from neuron_hf.backend import aws

    if _emulator is None and settings.flag("NEURON_HF_EMULATE"):
        if aws.installed():
            raise RuntimeError(
                "NEURON_HF_EMULATE=1, but AWS's torch-neuronx is installed, and PyTorch has room for one `neuron` "
                "device. Unset NEURON_HF_EMULATE, or emulate in an environment without torch-neuronx."
            )
        from neuron_hf.backend.emulator import provider

        provider.install()
        _emulator = provider
    return _emulator is not None or aws.start()


def available() -> bool:
    """Whether there is a device. It claims no core."""
    return _provider().available()


def describe() -> Description:
    """The chip and the packages behind it. It claims no core."""
    return _provider().describe()


def counters() -> Counters:
    """It does not wait for the device."""
    return _provider().counters()


def programs() -> list[Program]:
    """The programs of this process, oldest first. Empty if the device does not list them."""
    return _provider().programs()


def record_sources(enabled: bool = True) -> None:
    """From now on, note the Python line behind each compile, sync and fallback, if the device can."""
    _provider().record_sources(enabled)


def sources() -> list[Source]:
    """What was noted, the most frequent first."""
    return _provider().sources()


def _provider() -> ModuleType:
    import torch  # noqa: F401  (importing it calls `start`)

    from neuron_hf.backend import aws

    return _emulator or aws
