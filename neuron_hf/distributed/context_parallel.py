"""Context parallelism: the ranks of a group share a batch, and each takes one stretch of every pass through the layers.

For attention they trade tokens for heads. So a rank attends over whole rows, and windows, sinks and packing need
nothing new. To a trainer these ranks look like tensor-parallel ones, and to FSDP2 like any other shards.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from transformers import PreTrainedModel

from neuron_hf.backend import DEVICE
from neuron_hf.distributed import host_group
from neuron_hf.distributed.exchange import Peers
from neuron_hf.model import shards


class CPGroup(NamedTuple):
    peers: Peers
    rank: int
    tp_size: int

    def summed(self, share: Tensor) -> Tensor:
        """On the host. Every rank goes on to the same loss, and is the only one to pass a gradient to its share."""
        size, total = self.peers.size, share.detach() * (dist.get_rank() % self.tp_size == 0)
        dist.all_reduce(total := total.double(), group=host_group.neighbours(size * self.tp_size))
        total = total.to(share.dtype)
        return _WithGradientFor.apply(total, share, size) if share.requires_grad else total


def group_of(model: PreTrainedModel) -> CPGroup | None:
    """The first call makes the groups, so all ranks must make it."""
    if (size := shards.cp_size(model)) == 1:
        return None
    known = host_group.remembered("context groups")
    if (key := (size, tp_size := shards.tp_size(model) // size)) not in known:
        sizes = dist.get_world_size() // size // tp_size, size, tp_size
        mesh = init_device_mesh(DEVICE, sizes, mesh_dim_names=("data", "context", "tensor"))["context"]
        known[key] = CPGroup(Peers.of(mesh), mesh.get_local_rank(), tp_size)
    return known[key]


def attend(
    peers: Peers,
    whole: Callable[..., Tensor],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    **options: Any,
) -> Tensor:
    """[1, heads, own tokens, size] in, [1, own tokens, heads, size] out. `whole` attends over all tokens."""

    def own_heads(values: Tensor) -> Tensor:
        values = values[0].transpose(0, 1)
        copies = peers.size // math.gcd(peers.size, values.size(1))  # of each key head, so that every rank gets some
        values = values[:, :, None].expand(-1, -1, copies, -1).reshape(len(values), peers.size, -1, values.size(2))
        return peers.exchanged(values.transpose(0, 1)).flatten(0, 1).transpose(0, 1)[None]

    if options.get("s_aux") is not None:
        options["s_aux"] = peers.own_part(options["s_aux"])
    output = whole(module, own_heads(query), own_heads(key), own_heads(value), **options)[0]
    return peers.exchanged(output.view(peers.size, -1, *output.shape[1:])).transpose(0, 1).flatten(1, 2)[None]


class _WithGradientFor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, share: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return total.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, gradient * ctx.ranks, None  # FSDP2 takes the mean over these ranks
