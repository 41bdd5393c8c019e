"""Sums over the vocabulary for each labelled position: computed on the device, differentiable on the host.

The target's column is kept apart from the others and never rounded. So a confident prediction keeps its small loss, and
the largest term of the gradient is exact.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from neuron_hf.backend import DEVICE
from neuron_hf.backend.regions import region
from neuron_hf.backend.transfer import download
from neuron_hf.model.indices import valid_rows
from neuron_hf.training import arithmetic, keeping
from neuron_hf.training.head.blocks import BLOCK_ELEMENTS, Blocks, Projection, Sums, Transform, upload_tiles

ABSENT = -1e30  # a logit of no weight whose product with zero is still zero
NO_TARGET = -1


class Wanted(NamedTuple):
    """The figures that cost extra."""

    mean: bool = False
    total: bool = False
    squares: bool = False
    best: bool = False


class Statistics(NamedTuple):
    """[positions] float64 on the host. All but `raw_target` and `total` leave out the target's column."""

    raw_target: torch.Tensor  # differentiable
    log_sum: torch.Tensor  # differentiable: log sum exp(z)
    mean: torch.Tensor  # differentiable: of z, weighted by exp(z)
    total: torch.Tensor  # sum of z
    log_squares: torch.Tensor  # log sum exp(2 z)
    best: torch.Tensor  # max z
    best_id: torch.Tensor


def statistics(
    hidden: torch.Tensor, slots: torch.Tensor, targets: torch.Tensor, projection: Projection, tile: int, wanted: Wanted
) -> Statistics:
    """hidden is [slots, width] on the device; slots and targets are [positions] on the host. One sync."""
    weight, bias, transform = projection
    # Kept logits save the backward pass a matmul. They may take twice the room of the weight in fp32.
    goes_back = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    lease = keeping.Lease(4 * max(2 * weight.numel(), BLOCK_ELEMENTS) if goes_back else 0)
    return Statistics(*_Statistics.apply(hidden, weight, bias, transform, slots, targets, tile, wanted, lease))


def forward_blocks(
    blocks: Blocks, targets: torch.Tensor, wanted: Wanted, keep: Callable[..., None] = lambda *_: None
) -> list[torch.Tensor]:
    """`keep` is offered each block's tile, chunk and product."""
    figures = []
    with torch.autocast(DEVICE, enabled=False):
        for chunk, locals_ in enumerate(_local_targets(blocks, targets)):
            for tile, local in enumerate(locals_):
                own, product = _forward_block(blocks.tiles[tile], blocks.chunks[chunk], local, wanted)
                keep(tile, chunk, product)
                figures.append(own)
                del product
    return figures


def merge_chunks(blocks: Blocks, downloaded: list[torch.Tensor]) -> Statistics:
    raw_target, peak, mass, moment, total, squares, peak_at = blocks.by_position(downloaded).unbind(-1)
    log_mass = peak + mass.log()
    share = log_mass.softmax(1)
    mean = torch.where(share > 0, share * (peak + moment / mass), 0).sum(1)
    best, best_chunk = peak.max(1)
    starts = torch.tensor([columns.start for columns in blocks.columns])
    best_id = (peak_at + starts).gather(1, best_chunk[:, None])[:, 0]
    log_squares = (2 * peak + squares.log()).logsumexp(1)
    return Statistics(raw_target.sum(1), log_mass.logsumexp(1), mean, total.sum(1), log_squares, best, best_id)


def _local_targets(blocks: Blocks, targets: torch.Tensor) -> list[list[torch.Tensor]]:
    """For each chunk and tile, the targets counted from the chunk's first column."""
    return [upload_tiles(targets - columns.start, blocks.tile, NO_TARGET) for columns in blocks.columns]


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        transform: Transform,
        slots: torch.Tensor,
        targets: torch.Tensor,
        tile: int,
        wanted: Wanted,
        lease: keeping.Lease,
    ) -> tuple[torch.Tensor, ...]:
        blocks, kept = Blocks(hidden, slots, Projection(weight, bias, transform), tile), {}

        def keep(tile: int, chunk: int, product: torch.Tensor) -> None:
            if lease.takes(product.nbytes):
                kept[tile, chunk] = product

        merged = merge_chunks(blocks, download(forward_blocks(blocks, targets, wanted, keep)))
        arithmetic.note_head(weight.numel(), len(slots), len(blocks.tiles) * tile, 1, 1)
        ctx.state, ctx.kept = (blocks, targets, wanted, merged.log_sum.clone(), merged.mean.clone()), (kept, lease)
        ctx.mark_non_differentiable(*merged[3:])
        return tuple(merged)

    @staticmethod
    def backward(
        ctx: Any, of_target: torch.Tensor, of_log_sum: torch.Tensor, of_mean: torch.Tensor, *_: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        blocks, targets, wanted, log_sum, mean = ctx.state
        # With d = z - log_sum, the gradient of z is exp(d) * (level + slope * d).
        level = of_log_sum + of_mean * (1 + log_sum - mean)
        factors = upload_tiles(torch.stack([of_target, level, of_mean, log_sum], 1), blocks.tile)
        local = _local_targets(blocks, targets)

        kept, lease = ctx.kept
        needed, again = 1 + ctx.needs_input_grad[1], 1 - len(kept) / len(blocks.tiles) / len(blocks.chunks)
        slots = len(blocks.tiles) * blocks.tile
        arithmetic.note_head(blocks.projection.weight.numel(), blocks.positions, slots, needed, needed + again)

        def add_block(tile: int, chunk: int, sums: Sums) -> None:
            operands = blocks.tiles[tile], blocks.chunks[chunk], local[chunk][tile], wanted
            product = kept.pop((tile, chunk)) if (tile, chunk) in kept else _forward_block(*operands)[1]
            _backward_block(*operands, product, factors[tile], sums)

        with torch.autocast(DEVICE, enabled=False):
            gradients = blocks.gradients(add_block, *ctx.needs_input_grad[1:3])
        lease.release()
        return *gradients, *[None] * 6


def _locate(chunk: Projection, local: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The targets as a [tile, chunk] mask, as valid rows of the weight, and whether each lies in this chunk."""
    size = len(chunk.weight)
    rows, here = valid_rows(local, size)
    return local[:, None] == torch.arange(size, dtype=local.dtype, device=local.device), rows, here


@region("the LM head")
def _forward_block(
    hidden: torch.Tensor, chunk: Projection, local: torch.Tensor, wanted: Wanted
) -> tuple[torch.Tensor, torch.Tensor]:
    is_target, rows, here = _locate(chunk, local)
    raw_target = torch.where(here, chunk.raw_pairs(hidden, rows), 0.0)
    nothing = torch.zeros_like(raw_target)
    product = chunk.product(hidden)
    logits = chunk.logits_from(product)
    total = logits.sum(1) if wanted.total else nothing
    others = logits.masked_fill(is_target, ABSENT)
    peak = others.amax(1)
    peak_at = others.argmax(1).float() if wanted.best else nothing
    below = others - peak[:, None]
    mass = below.exp()
    moment = (mass * below).sum(1) if wanted.mean else nothing
    squares = mass.square().sum(1) if wanted.squares else nothing
    return torch.stack([raw_target, peak, mass.sum(1), moment, total, squares, peak_at], 1), product


@region("the LM head's gradient")
def _backward_block(
    hidden: torch.Tensor,
    chunk: Projection,
    local: torch.Tensor,
    wanted: Wanted,
    product: torch.Tensor,
    factors: torch.Tensor,
    sums: Sums,
) -> None:
    is_target, rows, here = _locate(chunk, local)
    of_target, level, slope, log_sum = factors[:, :, None].unbind(1)
    logits = chunk.logits_from(product)
    below = (logits - log_sum).clamp(max=0)  # only the target and a tile's padding lie above
    gradient = below.exp() * (level + slope * below if wanted.mean else level)
    sums.add(chunk.transform.pull_back(gradient.masked_fill(is_target, 0.0), logits), hidden, chunk)

    of_target = of_target * here[:, None]
    sums.hidden.add_(of_target * chunk.rounded(chunk.weight.index_select(0, rows)))
    if sums.weight is not None:
        sums.weight.index_add_(0, rows, of_target * chunk.rounded(hidden))
    if sums.bias is not None:
        sums.bias.index_add_(0, rows, of_target[:, 0])
