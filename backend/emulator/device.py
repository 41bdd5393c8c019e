"""Devices, streams and events, as `torch.neuron` and `torch_neuronx` offer them."""

import contextlib
import dataclasses
from typing import Any

import torch

from neuron_hf.backend import DEVICE
from neuron_hf.backend.emulator import runtime
from neuron_hf.backend.emulator.native import core

Spec = torch.device | str | int | None


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int


class Stream(torch.Stream):
    def __new__(cls, device: Spec = None, priority: int = 0, **identity: int) -> "Stream":
        where: Any = identity or {"device": torch.device(DEVICE, index_of(device)), "priority": priority}
        return super().__new__(cls, **where)


class Event:
    """Gives a plain `torch.Event`, since PyTorch's own methods refuse a subclass as their argument."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False) -> Any:
        return torch.Event(DEVICE, enable_timing=enable_timing, blocking=blocking)


class device:
    """Selects a core for the length of a `with` block."""

    def __init__(self, spec: Spec) -> None:
        self._index = index_of(spec)

    def __enter__(self) -> None:
        self._previous = current_device()
        set_device(self._index)

    def __exit__(self, *exception: object) -> None:
        core.select_core(self._previous)


def index_of(spec: Spec) -> int:
    if isinstance(spec, str):
        spec = torch.device(spec)
    if isinstance(spec, torch.device):
        if spec.type != DEVICE:
            raise ValueError(f"Expected a neuron device, but got {spec}.")
        spec = spec.index
    index = current_device() if spec is None else spec
    if not 0 <= index < device_count():
        raise ValueError(f"Device index {index} is out of range: {device_count()} cores are visible.")
    return index


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return core.started() and not core.forked()


def init() -> None:
    core.start()


def device_count() -> int:
    return runtime.device_count()


def current_device() -> int:
    return core.current_core()


def set_device(device: Spec) -> None:
    index = index_of(device)
    if runtime.own_core not in (None, index):
        raise ValueError(f"neuron:{index} is not this rank's core. Use neuron:{runtime.own_core}.")
    core.select_core(index)


def get_device_name(device: Spec = 0) -> str:
    return f"{DEVICE}:{index_of(device)}"


def get_device_properties(device: Spec = None) -> DeviceProperties:
    index_of(device)
    init()
    return DeviceProperties(runtime.CHIP, runtime.capacity)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float32, torch.float16, torch.bfloat16]


def synchronize(device: Spec = None) -> None:
    index_of(device)
    core.wait("synchronize")


def current_stream(device: Spec = None) -> Stream:
    found = torch.accelerator.current_stream(index_of(device))
    return Stream(stream_id=found.stream_id, device_index=found.device_index, device_type=found.device_type)


def default_stream(device: Spec = None) -> Stream:
    found = current_stream(device)
    return Stream(stream_id=0, device_index=found.device_index, device_type=found.device_type)


def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


class stream(contextlib.AbstractContextManager):
    """Makes a stream current for the length of a `with` block. None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._previous = current_stream()
        set_stream(self._previous if self._stream is None else self._stream)

    def __exit__(self, *exception: object) -> None:
        set_stream(self._previous)


def wait_stream(stream: torch.Stream) -> None:
    current_stream().wait_stream(stream)


def wait_event(event: torch.Event) -> None:
    current_stream().wait_event(event)


def record_event(event: torch.Event | None = None) -> torch.Event:
    return current_stream().record_event(torch.Event(DEVICE) if event is None else event)


def query() -> bool:
    return current_stream().query()
