"""Collectives among ranks that hold different tokens, for use inside a layer's program.

The objective is the mean of all ranks' losses, so the gradient of a gather is the sum over the ranks that used it.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from neuron_hf.backend.transfer import upload
from neuron_hf.distributed import host_group

_collectives = torch.ops._c10d_functional


class Peers(NamedTuple):
    group_name: str
    size: int
    rank: Tensor  # [1]; it is data, so that all ranks run one graph
    has_all_to_all: bool

    @classmethod
    def of(cls, mesh: Any) -> "Peers":
        """One name for the same ranks lets several models share programs."""
        known, ranks = host_group.remembered("peers"), tuple(dist.get_process_group_ranks(mesh.get_group()))
        if ranks not in known:
            size, first = len(ranks), ranks[0]
            is_aligned = first % size == 0 and ranks == tuple(range(first, first + size))
            with torch.inference_mode(False):
                rank = upload(torch.tensor([mesh.get_local_rank()]))
            is_allowed = is_aligned and (size in (2, 4, 8, 16) or size % 32 == 0)
            known[ranks] = cls(mesh.get_group().group_name, size, rank, is_allowed)
        return known[ranks]

    def gathered(self, own: Tensor) -> Tensor:
        """Every rank's, joined along the first dimension."""
        return _Collective.apply(own, self.group_name, self.size, "gather")

    def scattered(self, every: Tensor) -> Tensor:
        """This rank's part of the ranks' sum."""
        return _Collective.apply(every, self.group_name, self.size, "scatter")

    def exchanged(self, parts: Tensor) -> Tensor:
        """[ranks, ...]: each part goes to its rank, and comes back in the place of its sender."""
        if self.has_all_to_all:
            return _Collective.apply(parts, self.group_name, self.size, "exchange")
        return self.gathered(parts[None]).index_select(1, self.rank)[:, 0]

    def own_part(self, whole: Tensor) -> Tensor:
        return whole.reshape(self.size, -1, *whole.shape[1:]).index_select(0, self.rank)[0]


def _run(values: Tensor, name: str, size: int, kind: str) -> Tensor:
    values = values.contiguous()
    if kind == "gather":
        return _collectives.wait_tensor(_collectives.all_gather_into_tensor(values, size, name))
    if kind == "scatter":
        return _collectives.wait_tensor(_collectives.reduce_scatter_tensor(values, "sum", size, name))
    return _collectives.wait_tensor(_collectives.all_to_all_single(values, [1] * size, [1] * size, name))


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, name: str, size: int, kind: str) -> Tensor:
        ctx.back = name, size, {"gather": "scatter", "scatter": "gather"}.get(kind, kind)
        return _run(values, name, size, kind)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _run(gradient, *ctx.back), None, None, None
