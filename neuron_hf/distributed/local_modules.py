"""A sharded module as one rank computes it: the stock classes again, over plain tensors.

Compiled regions get these, so they never meet a DTensor, a sharding hook or a class that FSDP2 has derived.
"""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import nn

from neuron_hf.distributed.exchange import Peers
from neuron_hf.distributed.tensor_parallel import Block, SplitEmbedding, SplitHead, TPGroup, group_of
from neuron_hf.model import copies, shards


def local_module(
    module: nn.Module, dtype: torch.dtype | None = None, given: Mapping[int, torch.Tensor] | None = None
) -> nn.Module:
    """Gradients reach the module's own weights. Matrices that must first be gathered come in `dtype`.

    `given` has tensors to take the place of some weights, by their ids.
    """
    return _Copier(dtype, given or {}).copy(module, None)


class _Copier:
    def __init__(self, dtype: torch.dtype | None, given: Mapping[int, torch.Tensor]) -> None:
        self._dtype = dtype
        self._plain = dict(given)  # so that a tied weight is gathered once

    def copy(self, module: nn.Module, inside: TPGroup | None) -> nn.Module:
        block = None if inside else _group_of_block(module)
        local = copies.shallow(module)
        for name, part in module._modules.items():
            local._modules[name] = None if part is None else self.copy(part, inside or block)
        for name, weight in module._parameters.items():
            if weight is not None:
                vars(local)["_parameters"][name] = self._weight(module, weight, inside or block)
        if meshes := [mesh for mesh in map(shards.expert_mesh, module._parameters.values()) if mesh is not None]:
            vars(local)["expert_peers"] = Peers.of(meshes[0])
        elif hasattr(local, "parameter_name") and hasattr(inner := local.get_base_layer(), "expert_peers"):  # type: ignore[operator]
            _keep_own_experts(local, inner.expert_peers)
        if block:
            return Block(local, block)
        if not inside and (tp_group := group_of(module._parameters.get("weight"))):
            if isinstance(local, nn.Embedding):
                return SplitEmbedding(local, tp_group)
            return SplitHead(cast(nn.Linear, local), tp_group)
        return local

    def _weight(self, owner: nn.Module, weight: torch.Tensor, inside: TPGroup | None) -> torch.Tensor:
        if id(weight) not in self._plain:
            self._plain[id(weight)] = shards.local(weight, self._dtype if weight.ndim > 1 else None)
        plain = self._plain[id(weight)]
        if inside is None or shards.split_dimension(weight) is not None:
            return plain
        plain = inside.shared(plain)
        # Every rank adds the bias of a row-wise layer to its share of the sum.
        return plain / inside.size if shards.split_dimension(getattr(owner, "weight", None)) == 1 else plain


def _keep_own_experts(lora: Any, peers: Peers) -> None:
    """Every rank holds LoRA's factors for all experts, and finds the gradients of its own."""
    for down, up in zip(lora.lora_A.values(), lora.lora_B.values(), strict=True):
        down._parameters["weight"] = peers.own_part(down.weight)
        by_expert = up.weight.view(len(up.weight), -1, lora.num_experts).movedim(2, 0)
        up._parameters["weight"] = peers.own_part(by_expert).movedim(0, 2).flatten(1)
    lora.num_experts //= peers.size


def _group_of_block(module: nn.Module) -> TPGroup | None:
    """A block is the parent of a row-wise layer, which may be under an adapter."""
    if hasattr(module, "base_layer"):
        return None
    for part in module.children():
        layer = getattr(part, "base_layer", part)
        if isinstance(layer, nn.Linear) and shards.split_dimension(layer.weight) == 1:
            return group_of(layer.weight)
    return None
