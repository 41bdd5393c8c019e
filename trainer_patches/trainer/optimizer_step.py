"""Clip gradients, and make the state of fused Adam, in a few programs whatever the model.

Why: stock's clipping is ten eager programs, and Adam's first step is one more for each shape of weight.
Remove when: torch or Accelerate does the same on this device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from neuron_hf.backend import DEVICE
from neuron_hf.patching import wrap

if TYPE_CHECKING:
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer


def needed(module: ModuleType) -> bool:
    return True


def apply(module: ModuleType, undo: ExitStack) -> None:
    wrap(module.Accelerator, "clip_grad_norm_", _clip, undo)
    wrap(module.AcceleratedOptimizer, "step", _step, undo)


def _clip(
    original: Callable[..., object],
    accelerator: Accelerator,
    parameters: Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2,
) -> object:
    weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    if norm_type != 2 or accelerator.scaler or accelerator.distributed_type == "FSDP" or not _are_plain(gradients):
        return original(accelerator, weights, max_norm, norm_type)
    from neuron_hf.training import updates

    return updates.clip(gradients, max_norm)


def _step(original: Callable[..., object], wrapper: AcceleratedOptimizer, *args: object, **kwargs: object) -> object:
    optimizer = wrapper.optimizer
    is_first = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not optimizer.state
    if is_first and wrapper.gradient_state.sync_gradients:
        groups = (group for group in optimizer.param_groups if group["fused"] and not group["amsgrad"])
        if _are_plain(weights := [x for group in groups for x in group["params"] if x.grad is not None]):
            from neuron_hf.training import updates

            optimizer.state.update(updates.adam_state(weights))
    return original(wrapper, *args, **kwargs)


def _are_plain(tensors: list[torch.Tensor]) -> bool:
    kinds = {
        (type(tensor) in (torch.Tensor, torch.nn.Parameter), tensor.device.type, tensor.layout) for tensor in tensors
    }
    return kinds == {(True, DEVICE, torch.strided)}
