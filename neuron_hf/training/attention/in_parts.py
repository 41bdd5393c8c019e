"""Windows, sinks and lengths that the flash kernel lacks, as several of its calls, merged by their log-sums."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from neuron_hf.backend import flash
from neuron_hf.shapes.shape import MULTIPLE, round_up

HUGE = 1e30  # as a log-sum, it leaves a query no weight on any key


class Runs(NamedTuple):
    """`number` runs of `size` tokens in every row, `step` apart. Each becomes a row of the kernel."""

    start: int
    size: int
    number: int = 1
    step: int = 0
    is_reversed: bool = False

    def take(self, values: Tensor, fill: float = 0.0) -> Tensor:
        step = self.step or self.size
        values = _fitted(values[:, :, self.start : self.start + self.number * step], 2, self.number * step, fill)
        values = values.view(*values.shape[:2], self.number, step, -1)[:, :, :, : self.size]
        values = _fitted(values.flip(3) if self.is_reversed else values, 3, flash.length_for(self.size), fill)
        return values.transpose(1, 2).flatten(0, 1)

    def put(self, values: Tensor, length: int, fill: float = 0.0) -> Tensor:
        """Back into rows of `length`, with `fill` where no run lies."""
        values = values.view(-1, self.number, *values.shape[1:]).transpose(1, 2)[:, :, :, : self.size]
        values = _fitted(values.flip(3) if self.is_reversed else values, 3, self.step or self.size, fill).flatten(2, 3)
        return _fitted(pad(values, (0, 0, self.start, 0), value=fill) if self.start else values, 2, length, fill)


class Part(NamedTuple):
    queries: Runs
    keys: Runs
    is_causal: bool


def parts_of(length: int, window: int | None, is_causal: bool) -> tuple[Part, ...]:
    """Only a causal call may have padding among its keys, unless the row is of a length that needs none."""
    if window is not None:
        count = -(-length // window)
        own = Runs(0, window, count, window)
        # Of the block before, a token sees what lies beyond its own place. Reversed, that is a causal pattern.
        queries, keys = (Runs(start, window - 1, count - 1, window, True) for start in (window, 1))
        return (Part(own, own, True), Part(queries, keys, True))[: 1 + (window > 1)]
    if not is_causal:
        assert flash.length_for(length) == length
        return (Part(Runs(0, length), Runs(0, length), False),)
    tiles = round_up(length, MULTIPLE)
    starts = sorted({0, (tiles + MULTIPLE) // 512 * 512} - {tiles, tiles + MULTIPLE})  # a rest of 384 is padded
    runs = [Runs(start, stop - start) for start, stop in zip(starts, [*starts[1:], length], strict=True)]
    return tuple(Part(queries, keys, keys is queries) for i, queries in enumerate(runs) for keys in runs[: i + 1])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    parts: tuple[Part, ...],
    scale: float,
    floor: float | None,
) -> Tensor:
    """A query whose log-sum lies below `floor` has seen nothing, and gives zeros."""
    return _InParts.apply(query, key, value, sinks, parts, scale, floor)


def sink_gradient(sinks: Tensor, gradient: Tensor, output: Tensor, log_sum: Tensor) -> Tensor:
    pull = (gradient.float() * output.float()).sum(3, keepdim=True)
    return -((sinks.float()[:, None, None] - log_sum).exp() * pull).sum((0, 2, 3)).to(sinks.dtype)


class _InParts(torch.autograd.Function):
    """Each part's backward pass gets the merged output and log-sum, and so the weights of the whole softmax."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *settings: Any) -> Tensor:
        parts, scale, floor = ctx.settings = settings
        length, results = query.size(2), []
        for queries, keys, is_causal in parts:
            operands = queries.take(query), keys.take(key), keys.take(value)
            output, log_sum = _in_calls(flash.forward, operands, is_causal, scale)
            results.append((output, log_sum[..., None]))
        log_sums = [part.queries.put(own, length, -HUGE) for part, (_, own) in zip(parts, results, strict=True)]
        if sinks is not None:
            log_sums.append(sinks.float()[:, None, None].expand_as(log_sums[0]))
        stacked = torch.cat(log_sums, 3)
        peak = stacked.amax(3, keepdim=True)
        total = peak + (stacked - peak).exp().sum(3, keepdim=True).log()
        total = total if floor is None else torch.where(total < floor, HUGE, total)
        shares = [
            part.queries.put(output * (own - part.queries.take(total, HUGE)).exp(), length)
            for part, (output, own) in zip(parts, results, strict=True)
        ]
        merged = sum(shares[1:], shares[0]).to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, merged, total)
        return merged

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, total = ctx.saved_tensors
        parts, scale, _ = ctx.settings
        sums: list[Tensor] = []
        for queries, keys, is_causal in parts:
            operands = queries.take(gradient), queries.take(query), keys.take(key), keys.take(value)
            merged = queries.take(output), queries.take(total, HUGE)[..., 0]
            found = _in_calls(flash.backward, (*operands, *merged), is_causal, scale)
            shares = [runs.put(x.float(), query.size(2)) for runs, x in zip((queries, keys, keys), found, strict=True)]
            sums = [so_far + share for so_far, share in zip(sums, shares, strict=True)] if sums else shares
        of_sinks = None if sinks is None else sink_gradient(sinks, gradient, output, total)
        return *(each.to(query.dtype) for each in sums), of_sinks, None, None, None


def _in_calls(kernel: Callable[..., Any], operands: tuple[Tensor, ...], *settings: object) -> list[Tensor]:
    """Each of as many rows as the kernel takes, and an even number where that can be."""
    most = max(1, flash.ROWS_TIMES_HEADS // operands[0].size(1) // 2 * 2)
    calls = [kernel(*some, *settings) for some in zip(*(x.split(most) for x in operands), strict=True)]
    return [each[0] if len(each) == 1 else torch.cat(each) for each in zip(*calls, strict=True)]


def _fitted(values: Tensor, axis: int, size: int, fill: float) -> Tensor:
    if values.size(axis) >= size:
        return values if values.size(axis) == size else values.narrow(axis, 0, size)
    return pad(values, (0, 0) * (values.ndim - 1 - axis) + (0, size - values.size(axis)), value=fill)
