"""Keeps the sequences of a row apart without a mask, which would rule out the flash kernel.

Queries and keys get one more dimension for each sequence. A query has a large value in its own, and a key a large
negative one in that of each sequence that may not see it. So a score either stays exactly as it was or vanishes.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from neuron_hf.backend import flash
from neuron_hf.distributed import context_parallel
from neuron_hf.distributed.exchange import Peers
from neuron_hf.model.precision import compute_dtype
from neuron_hf.training.attention import in_blocks, in_parts

_LARGE = 2.0**15  # exact in every float type


class Unfolding(NamedTuple):
    """A window counts places in a row, so each sequence gets its own copy of the end of a prefix that it shares."""

    to_cells: Tensor  # [rows x cells] the slot of each
    from_cells: Tensor  # [slots]
    owners: Tensor  # [rows, cells]


class Rows(NamedTuple):
    first: Tensor  # [rows, length] the sequence of each token, counted in its row; for a shared one, the first of them
    last: Tensor  # the last sequence that sees it, or -1 for none
    sequences: int  # at most, in a row
    is_causal: bool = True
    hides_tokens: bool = False  # the batch's own padding is computed too, and some of it may see nothing
    caps_scores: bool = False  # stock's SDPA drops a soft-cap
    unfolding: Unfolding | None = None
    peers: Peers | None = None  # under context parallelism, which hold the other stretches of these rows

    def attend(self, window: int | None, seed: Tensor | None, *operands: Any, **options: Any) -> Tensor:
        """The module, then query, key and value as [1, heads, slots, size]. The result is [1, slots, heads, size]."""
        if self.peers is None:
            return self._attend(window, seed, *operands, **options)
        narrow = (values.to(compute_dtype(operands[1].dtype)) for values in operands[1:])
        return context_parallel.attend(self.peers, partial(self._attend, window, seed), operands[0], *narrow, **options)

    def _attend(
        self,
        window: int | None,
        seed: Tensor | None,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        **options: Any,
    ) -> Tensor:
        dtype, first, last = compute_dtype(query.dtype), self.first, self.last
        operands = [x[0].transpose(0, 1).to(dtype) for x in (query, key, value)]
        window = window if window and window < first.size(1) else None
        if unfolding := self.unfolding if window else None:
            operands = [x.index_select(0, unfolding.to_cells) for x in operands]
            first, last = unfolding.owners, unfolding.owners.clone()  # Dynamo passes no tensor twice to a function
        q, k, v = (x.view(*first.shape, *x.shape[1:]).transpose(1, 2) for x in operands)
        scale = options.get("scaling") or query.size(3) ** -0.5
        softcap, dropout = options.get("softcap") if self.caps_scores else None, options.get("dropout") or 0.0
        codes = self.sequences if self.sequences > 1 or self.hides_tokens or not self.is_causal else 0
        size = flash.head_size_for(max(k.size(3) + codes, v.size(3)))
        with torch.autocast(query.device.type, enabled=False):
            if softcap or dropout or size > flash.WIDEST_HEAD:
                rule = in_blocks.Rule(self.is_causal, window, scale, softcap, dropout)
                output = in_blocks.attend(q, k, v, options.get("s_aux"), first, last, seed, rule)
            else:
                q, k = _coded(q, k, first, last, codes) if codes else (q, k)
                q, k, v = (x if x.size(3) == size else pad(x, (0, size - x.size(3))) for x in (q, k, v))
                output = self._flash(q, k, v, options.get("s_aux"), window, scale)[..., : value.size(3)]
        output = output.transpose(1, 2).flatten(0, 1)
        return (output.index_select(0, unfolding.from_cells) if unfolding else output.contiguous())[None]

    def _flash(
        self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, window: int | None, scale: float
    ) -> Tensor:
        rows, heads, length, _ = query.shape
        # The backward kernel takes both physical cores only if rows times key heads is even.
        if query.requires_grad and rows * key.size(1) % 2 == 1 and heads % 2 == 0:
            key, value = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (key, value))
        is_one_call = window is None and flash.length_for(length) == length and rows * heads <= flash.ROWS_TIMES_HEADS
        if is_one_call and sinks is None and not self.hides_tokens:
            shares = key.size(1) != heads
            return scaled_dot_product_attention(
                query, key, value, None, 0.0, self.is_causal, scale=scale, enable_gqa=shares
            )
        floor = -scale * _LARGE**2 / 2 if self.hides_tokens else None
        return in_parts.attend(
            query, key, value, sinks, in_parts.parts_of(length, window, self.is_causal), scale, floor
        )


def _coded(query: Tensor, key: Tensor, first: Tensor, last: Tensor, count: int) -> tuple[Tensor, Tensor]:
    numbers = torch.arange(count, dtype=torch.int32, device=query.device)
    first, last = first[:, None, :, None], last[:, None, :, None]
    asks = torch.where(first == numbers, _LARGE, 0.0).to(query.dtype)
    hides = torch.where((first <= numbers) & (numbers <= last), 0.0, -_LARGE).to(key.dtype)
    query = torch.cat([query, asks.expand(-1, query.size(1), -1, -1)], 3)
    return query, torch.cat([key, hides.expand(-1, key.size(1), -1, -1)], 3)
