"""Tensor parallelism on plain tensors, so that a layer stays one static program with its collectives inside.

Transformers' plan decides how the weights are cut. Between blocks every rank holds the whole hidden state. A block,
attention or an MLP, costs one all-reduce on the way out and one for the gradient on the way back.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.function import FunctionCtx

from neuron_hf.backend.transfer import upload
from neuron_hf.distributed import host_group
from neuron_hf.model import shards
from neuron_hf.model.indices import valid_rows

_collectives = torch.ops._c10d_functional


class TPGroup(NamedTuple):
    """The ranks that work on one batch together. They are neighbours."""

    group_name: str
    size: int
    rank: int

    def summed(self, partial: torch.Tensor) -> torch.Tensor:
        """The sum of every rank's share. The gradient passes as it is."""
        return _Sum.apply(partial, self.group_name)

    def shared(self, whole: torch.Tensor) -> torch.Tensor:
        """A tensor that all ranks hold, and of whose gradient each finds a share."""
        return _Share.apply(whole, self.group_name) if whole.requires_grad and torch.is_grad_enabled() else whole

    def shared_on_host(self, whole: torch.Tensor) -> torch.Tensor:
        if whole.requires_grad:
            (whole := whole.clone()).register_hook(lambda share: self.stacked(share).sum(0))
        return whole

    def stacked(self, mine: torch.Tensor) -> torch.Tensor:
        """[ranks, ...] from a host tensor. All go on to compute the same loss, so each keeps its own gradient."""
        parts = [torch.empty_like(mine, memory_format=torch.contiguous_format) for _ in range(self.size)]
        dist.all_gather(parts, mine.detach().contiguous(), group=host_group.neighbours(self.size))
        parts[self.rank] = mine
        return torch.stack(parts)

    def own_range(self, size: int) -> range:
        return shards.own_range(size, self.rank, self.size)


def group_of(weight: object) -> TPGroup | None:
    mesh = shards.tensor_mesh(weight)
    if mesh is None or mesh.size() == 1:
        return None
    # Each loaded model has groups of its own. One name for the same ranks lets them share programs.
    known = host_group.remembered("tensor-parallel groups")
    return known.setdefault(mesh.size(), TPGroup(mesh.get_group().group_name, mesh.size(), mesh.get_local_rank()))


def has_sibling_groups(tp_size: int) -> bool:
    """Then all groups must take the same shapes: the runtime aborts if graphs with collectives differ among ranks."""
    return tp_size > 1 and dist.get_world_size() > tp_size


class Block(nn.Module):
    """Attention or an MLP over this rank's heads or columns."""

    def __init__(self, inner: nn.Module, tp_group: TPGroup) -> None:
        super().__init__()
        self.inner, self.tp_group = inner, tp_group

    def forward(
        self, hidden_states: torch.Tensor, *args: object, **kwargs: object
    ) -> torch.Tensor | tuple[object, ...]:
        output = self.inner(self.tp_group.shared(hidden_states), *args, **kwargs)
        if isinstance(output, tuple):
            return self.tp_group.summed(output[0]), *output[1:]
        return self.tp_group.summed(output)


class SplitEmbedding(nn.Module):
    """`inner` has this rank's part of the vocabulary. Where that starts is data, so that all ranks run one graph."""

    def __init__(self, inner: nn.Embedding, tp_group: TPGroup) -> None:
        super().__init__()
        self.inner, self.tp_group = _evened(inner, inner.num_embeddings, tp_group), tp_group
        self.start = upload(torch.tensor([tp_group.own_range(inner.num_embeddings).start]))
        self.size = len(inner.weight)
        self.padding_id, inner.padding_idx = inner.padding_idx, None

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows, is_here = valid_rows(ids - self.start, self.size)
        embedded = torch.where(is_here[..., None], self.inner(rows), 0.0)
        if self.padding_id is not None and embedded.requires_grad:
            embedded = torch.where((ids == self.padding_id)[..., None], embedded.detach(), embedded)
        return self.tp_group.summed(embedded)


class SplitHead(nn.Module):
    """The whole logits, for generation. Training never joins them."""

    def __init__(self, inner: nn.Linear, tp_group: TPGroup) -> None:
        super().__init__()
        self.inner, self.tp_group, self.size = (
            _evened(inner, inner.out_features, tp_group),
            tp_group,
            inner.out_features,
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        mine, (name, size, _) = self.inner(hidden), self.tp_group
        joined = _collectives.wait_tensor(_collectives.all_gather_into_tensor(mine[None].contiguous(), size, name))
        return joined.movedim(0, -2).flatten(-2)[..., : self.size]


def _evened(local: nn.Module, vocabulary: int, tp_group: TPGroup) -> nn.Module:
    """The last rank's part is filled up to the size of the others: ranks must share a graph that has a collective."""
    rows = -(-vocabulary // tp_group.size)
    for name, weight in local._parameters.items():
        if weight is not None and len(weight) < rows:
            padding = (0, 0) * (weight.ndim - 1) + (0, rows - len(weight))
            local._parameters[name] = nn.functional.pad(weight, padding)  # type: ignore[assignment]
    return local


def _all_reduce(tensor: torch.Tensor, group_name: str) -> torch.Tensor:
    return _collectives.wait_tensor(_collectives.all_reduce(tensor.contiguous(), "sum", group_name))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, partial: torch.Tensor, group_name: str) -> torch.Tensor:
        return _all_reduce(partial, group_name)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, group_name: str) -> torch.Tensor:
        ctx.group_name = group_name
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _all_reduce(gradient, ctx.group_name), None
