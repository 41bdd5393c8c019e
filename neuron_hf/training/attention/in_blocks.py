"""Attention that the flash kernel cannot do, with a soft-cap or dropout, for one block of queries at a time.

The backward pass works out each block's scores again, so only one block of them is ever held.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from neuron_hf.model import noise
from neuron_hf.training.attention.in_parts import HUGE, sink_gradient

QUERIES = 512
_FIRST_STREAM = 2**16  # beyond those of the layer's other dropouts


class Rule(NamedTuple):
    is_causal: bool
    window: int | None
    scale: float
    softcap: float | None
    dropout: float

    def blocks(self, length: int) -> Iterator[tuple[slice, slice]]:
        """Queries, and all the keys that any of them may see."""
        for start in range(0, length, QUERIES):
            stop = min(start + QUERIES, length)
            earliest = max(0, start + 1 - self.window) if self.window else 0
            yield slice(start, stop), slice(earliest, stop if self.is_causal else length)

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """[rows, heads, queries, keys] in fp32."""
        scores = _times(query, key.mT).float() * self.scale
        return (scores / self.softcap).tanh() * self.softcap if self.softcap else scores

    def visible(self, first: Tensor, last: Tensor, queries: slice, keys: slice) -> Tensor:
        asking = first[:, None, queries, None]
        visible = (first[:, None, None, keys] <= asking) & (asking <= last[:, None, None, keys])
        if not self.is_causal:
            return visible
        places = torch.arange(queries.stop, dtype=torch.int32, device=first.device)
        distance = places[queries, None] - places[keys]
        return visible & (distance >= 0) & (distance < (self.window or queries.stop))

    def dropped(self, weights: Tensor, seed: Tensor | None, queries: slice) -> Tensor:
        if not self.dropout:
            return weights
        assert seed is not None
        kept = noise.uniform(seed, weights.shape, _FIRST_STREAM + queries.start // QUERIES) >= self.dropout
        return torch.where(kept, weights * (1 / (1 - self.dropout) if self.dropout < 1 else 0.0), 0.0)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    first: Tensor,
    last: Tensor,
    seed: Tensor | None,
    rule: Rule,
) -> Tensor:
    return _InBlocks.apply(query, key, value, sinks, first, last, seed, rule)


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *rest: Any) -> Tensor:
        first, last, seed, rule = rest
        outputs, log_sums = [], []
        for queries, keys in rule.blocks(query.size(2)):
            scores = rule.scores(query[:, :, queries], key[:, :, keys])
            scores = torch.where(rule.visible(first, last, queries, keys), scores, -HUGE)
            log_sum = scores.logsumexp(3, keepdim=True)
            if sinks is not None:
                log_sum = torch.cat([log_sum, sinks.float()[:, None, None].expand_as(log_sum)], 3).logsumexp(3, True)
            log_sums.append(torch.where(log_sum < -HUGE / 2, HUGE, log_sum))
            weights = rule.dropped((scores - log_sums[-1]).exp(), seed, queries)
            outputs.append(_times(weights.to(value.dtype), value[:, :, keys]))
        output = torch.cat(outputs, 2)
        ctx.rule = rule
        ctx.save_for_backward(query, key, value, sinks, first, last, seed, output, torch.cat(log_sums, 2))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, first, last, seed, output, log_sum = ctx.saved_tensors
        rule, length, shared = ctx.rule, query.size(2), key.size(1)
        # Made to follow from the gradient, or a compiler may reuse the forward pass's scores, and so keep them all.
        nothing = gradient[:1, :1, :1, :1] * 0
        query, first = query + nothing, first + nothing.int()[0, 0]
        seed = None if seed is None else seed + nothing.int().flatten()
        pull = (gradient.float() * output.float()).sum(3, keepdim=True)
        of_key = of_value = key.new_zeros((), dtype=torch.float32)
        of_queries = []
        for queries, keys in rule.blocks(length):
            asked, pulled, place = query[:, :, queries], gradient[:, :, queries], (0, 0, keys.start, length - keys.stop)
            scores = rule.scores(asked, key[:, :, keys])
            weights = torch.where(
                rule.visible(first, last, queries, keys), scores - log_sum[:, :, queries], -HUGE
            ).exp()
            used = rule.dropped(weights, seed, queries)
            of_scores = used * _times(pulled, value[:, :, keys].mT) - weights * pull[:, :, queries]
            of_scores = of_scores * (1 - (scores / rule.softcap).square()) if rule.softcap else of_scores
            of_scores = (of_scores * rule.scale).to(query.dtype)
            of_queries.append(_times(of_scores, key[:, :, keys]))
            of_key = of_key + pad(_by_key_head(of_scores, shared).mT @ _by_key_head(asked, shared), place).float()
            of_values = _by_key_head(used.to(value.dtype), shared).mT @ _by_key_head(pulled, shared)
            of_value = of_value + pad(of_values, place).float()
        of_sinks = None if sinks is None else sink_gradient(sinks, gradient, output, log_sum)
        return torch.cat(of_queries, 2), of_key.to(key.dtype), of_value.to(value.dtype), of_sinks, *[None] * 4


def _by_key_head(values: Tensor, shared: int) -> Tensor:
    """The heads that share a key head, as more tokens of one head."""
    return values.reshape(len(values), shared, -1, values.size(3))


def _times(by_head: Tensor, by_key_head: Tensor) -> Tensor:
    return (_by_key_head(by_head, by_key_head.size(1)) @ by_key_head).view(*by_head.shape[:3], -1)
