"""Moves whole batches and results between host and device."""

from collections.abc import Mapping
from typing import Any

from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor

from neuron_hf.backend import DEVICE
from neuron_hf.backend.transfer import download


def to_host(data: Any) -> Any:
    """It waits for the device once, and only if something is there."""
    remote: list[Tensor] = []
    recursively_apply(remote.append, data, test_type=_is_remote)
    if not remote:
        return data
    copies = iter(download([tensor.contiguous() for tensor in remote]))
    return recursively_apply(lambda _: next(copies), data, test_type=_is_remote)


def to_device(data: Any, device: Any) -> Any:
    if isinstance(data, Mapping):  # a `BatchEncoding` would move itself in place
        rebuild: Any = type(data)
        return rebuild({key: to_device(value, device) for key, value in data.items()})
    return send_to_device(data, device, non_blocking=True)


def _is_remote(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == DEVICE
