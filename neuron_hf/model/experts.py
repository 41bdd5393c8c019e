"""Mixture-of-experts layers on static shapes, with no sort, no sync and no dropped token.

Each expert's tokens are laid in whole blocks, and every block is multiplied by its expert's weights. An expert wastes
less than one block, so the block size bounds the waste at a quarter of the routed work. The weights are read a few
blocks at a time, in the backward pass again, so no copy of them is kept.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from neuron_hf.model import quantized
from neuron_hf.model.counting import running_count
from neuron_hf.model.formats import Format
from neuron_hf.model.precision import compute_dtype

WEIGHTS_AT_A_TIME = 2**26
_MOST_STRETCHES = 8  # each is more ops to compile


class Experts(Protocol):
    """Transformers' stacked experts. Their matrices and biases are read by name."""

    num_experts: int  # of this rank
    is_transposed: bool
    has_bias: bool
    has_gate: bool

    def _apply_gate(self, projected: Tensor) -> Tensor: ...

    def act_fn(self, projected: Tensor) -> Tensor: ...


def are_stacked(module: nn.Module) -> bool:
    return "is_transposed" in vars(module)


def are_static(module: nn.Module) -> bool:
    """Whether `blocked_experts` does all that these stacked experts do."""
    return are_stacked(module) and not vars(module).get("has_post_expert_norm")


def matrix_names(module: Experts) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def block_size(assignments: int, experts: int) -> int:
    size = max(1, assignments // (4 * experts))
    step = next(step for step in (128, 16, 1) if size >= step)
    return size // step * step


def blocked_experts(module: Experts, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """hidden is [tokens, width]; chosen and weights are [tokens, experts a token].

    Under expert parallelism a rank sees the tokens of all its peers, and adds what its own experts make of them.
    """
    if (peers := getattr(module, "expert_peers", None)) is None:
        return _own_experts(module, hidden, chosen, weights)
    every = peers.gathered(hidden), peers.gathered(chosen.int()) - peers.rank * module.num_experts
    return peers.scattered(_own_experts(module, *every, peers.gathered(weights)))


def _own_experts(module: Experts, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    (tokens, top_k), experts = chosen.shape, module.num_experts
    size = block_size(most := tokens * min(top_k, experts), experts)
    blocks = (most + experts * (size - 1)) // size

    def count(stop: int) -> Tensor:
        return torch.arange(stop, dtype=torch.int32, device=hidden.device)

    takes = count(experts)[:, None] == chosen.flatten()  # [experts, assignments]
    queue = running_count(takes).int()
    blocks_of = (queue[:, -1] + size - 1) // size
    ends = running_count(blocks_of).int()
    # Counted from 1, so that 0 is left for the assignments of other ranks.
    place = torch.where(takes, ((ends - blocks_of) * size)[:, None] + queue, 0).sum(0, dtype=torch.int32)
    owner = (count(blocks)[:, None] >= ends).sum(1, dtype=torch.int32).clamp(max=experts - 1)
    source = place.new_zeros(1 + blocks * size).scatter(0, place.long(), count(tokens * top_k) // top_k)[1:]

    def project(rows: Tensor, name: str) -> Tensor:
        tensors, form = quantized.stored(module, name) or ((getattr(module, name),), None)
        matrices = _Matrices(form, module.is_transposed, math.prod((form or tensors[0]).shape[1:]))
        rows = rows.to(compute_dtype(hidden.dtype))
        goes_back = torch.is_grad_enabled() and (rows.requires_grad or tensors[0].requires_grad)
        rows = _ByBlock.apply(rows, owner, matrices, *tensors) if goes_back else matrices.applied(rows, owner, tensors)
        return rows + getattr(module, f"{name}_bias").index_select(0, owner)[:, None] if module.has_bias else rows

    rows = hidden.index_select(0, source).view(blocks, size, -1)
    up, down = matrix_names(module)
    rows = project((module._apply_gate if module.has_gate else module.act_fn)(project(rows, up)), down)
    routed = rows.flatten(0, 1).index_select(0, (place - 1).clamp(min=0)).view(tokens, top_k, -1)
    return (routed * torch.where(place.view(tokens, top_k) > 0, weights, 0.0)[..., None]).sum(1).to(hidden.dtype)


class _Matrices(NamedTuple):
    form: Format | None
    is_transposed: bool
    size: int  # of one expert's

    def stretches(self, blocks: int) -> Iterator[slice]:
        step = max(WEIGHTS_AT_A_TIME // self.size, math.ceil(blocks / _MOST_STRETCHES))
        for start in range(0, blocks, step):
            yield slice(start, start + step)

    def of(self, owner: Tensor, tensors: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
        """[blocks, inputs, outputs]"""
        own = tuple(tensor.index_select(0, owner) for tensor in tensors)
        matrices = own[0].to(dtype) if self.form is None else self.form.expand(own, dtype)
        return matrices if self.is_transposed else matrices.mT

    def applied(self, rows: Tensor, owner: Tensor, tensors: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([rows[some] @ self.of(owner[some], tensors, rows.dtype) for some in self.stretches(len(rows))])


class _ByBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, owner: Tensor, matrices: _Matrices, *tensors: Tensor) -> Tensor:
        ctx.matrices, ctx.is_trained = matrices, tensors[0].requires_grad
        ctx.save_for_backward(rows if ctx.is_trained else None, owner, *tensors)
        return matrices.applied(rows, owner, tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, owner, *tensors), matrices = ctx.saved_tensors, ctx.matrices
        # Made to follow from the gradient, or a compiler may reuse what the forward pass read, and so keep it all.
        owner = owner + (gradient[0, 0, :1] * 0 > 0).int()
        of_rows, of_weight = [], torch.zeros_like(tensors[0], dtype=torch.float32) if ctx.is_trained else None
        for some in matrices.stretches(len(gradient)):
            of_rows.append(gradient[some] @ matrices.of(owner[some], tuple(tensors), gradient.dtype).mT)
            if of_weight is not None:
                each = rows[some].mT @ gradient[some] if matrices.is_transposed else gradient[some].mT @ rows[some]
                of_weight = of_weight.index_add(0, owner[some], each.float())
        of_weight = None if of_weight is None else of_weight.to(tensors[0].dtype)
        return torch.cat(of_rows), None, None, of_weight, *[None] * (len(tensors) - 1)
