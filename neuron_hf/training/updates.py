"""The parts of an optimizer's step that stock does in many small programs."""

import math

import torch
from torch import Tensor

from neuron_hf.backend import modes
from neuron_hf.backend.regions import region
from neuron_hf.backend.transfer import upload
from neuron_hf.training.adamw import MOMENTS


@torch.no_grad()
def clip(gradients: list[Tensor], max_norm: float) -> Tensor:
    """Returns their norm before clipping. The lists stay eager: the device has kernels for them, which compile fast."""
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for gradient in gradients:
        by_dtype.setdefault(gradient.dtype, []).append(gradient)
    with modes.suspended():
        norms = [norm for alike in by_dtype.values() for norm in torch._foreach_norm(alike)]
        total, factor = _total_and_factor(norms, upload(torch.tensor(float(max_norm))))
        for alike in by_dtype.values() if math.isfinite(max_norm) else ():
            torch._foreach_mul_(alike, factor)
    return total


def adam_state(weights: list[Tensor]) -> dict[Tensor, dict[str, Tensor]]:
    """As fused Adam makes it at its first step."""
    state = {
        weight: {"step": weight.new_empty((), dtype=torch.float32)}
        | {name: torch.empty_like(weight) for name in MOMENTS}
        for weight in weights
    }
    torch._foreach_zero_([tensor for own in state.values() for tensor in own.values()])
    return state


@region("the clipping of gradients")
def _total_and_factor(norms: list[Tensor], max_norm: Tensor) -> tuple[Tensor, Tensor]:
    total = torch.linalg.vector_norm(torch.stack(norms))
    return total, (max_norm / (total + 1e-6)).clamp(max=1.0).to(total.dtype)
