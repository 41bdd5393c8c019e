"""Weights that were added to a model after it was sharded, such as LoRA's. FSDP2 does not know them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from neuron_hf.distributed import fsdp, host_group
from neuron_hf.model import shards

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Replicas:
    """Makes them start alike on all ranks, and keeps them so with one all-reduce for each step."""

    def __init__(self, model: PreTrainedModel) -> None:
        fsdp.reshard(model)
        self._weights = [each for each in model.parameters() if each.requires_grad and not shards.is_fsdp_shard(each)]
        tp_size = shards.tp_size(model) // shards.cp_size(model)
        meshes = [model._mesh_manager.get_mesh(axis) for axis in ("dp_replicate", "fsdp")]
        self._groups = [mesh.get_group() for mesh in meshes if mesh.size() > 1]
        for weight in self._weights:
            is_split = shards.split_dimension(weight) is not None
            if self._groups or not is_split:
                _start_alike(shards.local(weight.detach()), tp_size if is_split else 1)

    @torch.no_grad()
    def average_gradients(self) -> None:
        gradients = [shards.local(weight.grad) for weight in self._weights if weight.grad is not None]
        if not (gradients and self._groups):
            return
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        for group in self._groups:
            dist.all_reduce(flat, dist.ReduceOp.AVG, group)
        parts = flat.split([gradient.numel() for gradient in gradients])
        torch._foreach_copy_(gradients, [part.view_as(own) for part, own in zip(parts, gradients, strict=True)])


def _start_alike(weight: torch.Tensor, parts: int) -> None:
    """The first ranks hold one part each. The parts go by the host, where their shapes compile nothing."""
    for source in range(parts):
        box = [weight.cpu() if source == dist.get_rank() else None]
        dist.broadcast_object_list(box, source, host_group.group())
        if source == dist.get_rank() % parts:
            weight.copy_(box[0])  # type: ignore[arg-type]
