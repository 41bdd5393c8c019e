"""Single ops between host activations and device weights, in planned shapes."""

import torch
from torch import Tensor
from torch.nn import functional

from neuron_hf.backend.regions import region
from neuron_hf.backend.transfer import fetch, send, upload
from neuron_hf.hardware import TOPK_LIMIT
from neuron_hf.model import interfaces, noise
from neuron_hf.model.precision import compute_dtype
from neuron_hf.shapes.plan import Plan
from neuron_hf.shapes.shape import MULTIPLE
from neuron_hf.training.deferred import deferred, filled, states_of
from neuron_hf.training.deferred.head import Head
from neuron_hf.training.deferred.scores import Logits, Scores
from neuron_hf.training.head.blocks import Projection, Transform
from neuron_hf.training.head.split import Split
from neuron_hf.training.rows.arrangement import Arrangement
from neuron_hf.training.states import States, prepare_sums, unhooked

_SMALL_SHARE = 64  # attention over less than this part of the planned area is cheaper on the host
_attended: set[tuple[object, ...]] = set()


def states(plan: Plan, values: Tensor) -> States:
    """[..., width] in any arrangement, for an op that treats each position alone."""
    if known := states_of(values):
        return known
    is_decoding = values.ndim == 3 and values.size(1) == 1 and not torch.is_grad_enabled()
    size = MULTIPLE if is_decoding else plan.rows(1)[0]
    return States.uploaded(values.reshape(-1, values.size(-1)).as_subclass(Tensor), size)


def embedding(plan: Plan, ids: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    if len(wrong := ids[(ids < 0) | (ids >= len(weight))]):  # the device would report it late, and not say which
        raise IndexError(
            f"The id {wrong[0]} is outside an embedding of {len(weight)} rows. Use the model's own tokenizer, call "
            "`resize_token_embeddings` after adding tokens, and keep `max_length` within the model's positions."
        )
    are_rows = ids.ndim == 2 and len(ids) <= 8 * ids.size(1)  # a tower looks up a few ids for each of its many patches
    rows = ids if are_rows else ids.reshape(-1, 1)
    size, padded_length = plan.rows(rows.size(1))
    arrangement = Arrangement(len(rows), rows.size(1), size, padded_length if are_rows else 1)
    slots = arrangement.slots()
    placed = upload(rows.new_zeros(arrangement.pieces * size).index_copy(0, slots, rows.flatten()))
    prepare_sums(weight)

    def look_up(piece: Tensor) -> Tensor:
        parts = [functional.embedding(part, weight, padding_idx) for part in piece.split(TOPK_LIMIT - 1)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)  # a large table's gradient sorts the ids

    return deferred(States(tuple(map(look_up, placed.split(size))), slots), ids.shape, weight.dtype)


def linear(plan: Plan, values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    given = states(plan, filled(values))
    prepare_sums(weight, bias, also_apart=True)
    projected = torch.cat(fetch([_project(piece, weight, bias) for piece in given.pieces]))
    return projected[: len(given.slots)].view(*values.shape[:-1], -1).clone()


@region("a projection of the row layout")
def _project(piece: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(piece, weight, bias)


def logits(plan: Plan, values: Tensor, weight: Tensor, bias: Tensor | None, split: Split | None = None) -> Tensor:
    """Nothing is computed until they are used."""
    dtype, given = compute_dtype(weight.dtype), states(plan, values)
    head = Head(Projection(weight, bias, Transform(dtype)), split or Split(len(weight)), plan.tile)
    return deferred(Scores(Logits(head, given)), values.shape[:-1], dtype)


def grouped(plan: Plan, values: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """Rows that are sorted by expert, each by its expert's matrix."""
    parts = values.tensor_split(offs.tolist())
    projected = [
        linear(plan, part, weight.t()) for part, weight in zip(parts, weights.unbind(), strict=False) if len(part)
    ]
    return functional.pad(torch.cat(projected), (0, 0, 0, len(parts[-1])))


def attention(
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """SDPA, a row at a time. None where the host should do it."""
    if not all(x.ndim == 4 and len(x) == len(query) and x.numel() for x in (query, key, value)):
        return None
    if (attn_mask is not None and attn_mask.requires_grad) or (key.size(1) != query.size(1) and not enable_gqa):
        return None
    queries, keys = query.size(2), key.size(2)
    plan.rows(max(queries, keys))
    length, dtype = plan.row_lengths[-1], compute_dtype(query.dtype)
    visible = torch.ones(queries, keys, dtype=torch.bool)
    mask = attn_mask if attn_mask is not None else visible.tril() if is_causal else visible
    mask = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
    mask = mask[(None,) * (4 - mask.ndim)].expand(len(query), -1, queries, keys)
    needs = [x.requires_grad and torch.is_grad_enabled() for x in (query, key, value)]
    kind = (length, query.size(1), query.size(3), value.size(3), mask.size(1), dtype, dropout_p, scale, *needs)
    if queries * keys * _SMALL_SHARE < length**2:
        if kind not in _attended:  # the first large one must find its program
            _attended.add(kind)
            _warm_up((query, key, value), mask.size(1), length, dtype, dropout_p, scale)
        return None

    is_blind = (mask == -torch.inf).all(-1, keepdim=True)  # such a query gives zeros, and must give the device no NaN
    bias = functional.pad(mask.masked_fill(is_blind, 0.0), (0, length - keys), value=-torch.inf)
    bias = functional.pad(bias, (0, 0, 0, length - queries)).to(dtype)
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    padded = [functional.pad(x.to(dtype), (0, 0, 0, length - x.size(2))) for x in (query, key, value)]
    seeds = upload(noise.draw_seeds(len(query))) if dropout_p else [None] * len(query)
    rows = zip(*(send(x.split(1)) for x in padded), upload(bias).split(1), seeds, strict=True)
    outputs = fetch([_attend(q, k, v, row_bias, seed, dropout_p, scale) for q, k, v, row_bias, seed in rows])
    return torch.cat(outputs)[:, :, :queries].masked_fill(is_blind, 0.0)


def _warm_up(
    operands: tuple[Tensor, ...], masks: int, length: int, dtype: torch.dtype, dropout: float, scale: float | None
) -> None:
    def zeros(heads: int, width: int, like: Tensor | None = None) -> Tensor:
        needs_gradient = like is not None and like.requires_grad and torch.is_grad_enabled()
        return upload(torch.zeros(1, heads, length, width, dtype=dtype)).requires_grad_(needs_gradient)

    seed = upload(torch.zeros(2, dtype=torch.int32)) if dropout else None
    with unhooked():
        query, key, value = (zeros(operands[0].size(1), x.size(3), x) for x in operands)
        _attend(query, key, value, zeros(masks, length), seed, dropout, scale)


@region("attention in the row layout")
def _attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, seed: Tensor | None, dropout: float, scale: float | None
) -> Tensor:
    with interfaces.dropout_from(seed):
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scale).contiguous()
