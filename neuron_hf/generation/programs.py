"""The compiled programs of generation. Their shapes come from the plan; positions and settings are data.

A decode step is `begin_step`, `layer` once for each layer, and `end_step`. A burst of steps shares one int32 table,
with a row for each slot, which goes up before the burst and comes down after it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from neuron_hf.backend import DEVICE
from neuron_hf.backend.regions import region
from neuron_hf.generation import sampler
from neuron_hf.generation.attention import LayerCache, attend_cached
from neuron_hf.generation.scheduler import BURST, Request
from neuron_hf.model.steering import run_layer

Forward = Callable[..., Any]
LayerCall = tuple[tuple[Any, ...], dict[str, Any]]
Entry = tuple[torch.Tensor, torch.Tensor, list[LayerCall]]  # hidden states, positions, each layer's arguments

# The table's columns. The last BURST hold the most recent tokens, the newest on the right.
_POSITION, _LAST_POSITION, _PRODUCED = slice(0, 1), slice(1, 2), slice(2, 3)
_SEED, _RECENT, _LATEST = slice(3, 5), slice(5, None), slice(-1, None)


class Head(NamedTuple):
    norm: nn.Module
    projection: nn.Module
    sets_its_dtype: bool
    scale: float
    softcap: float | None


def table_row(request: Request | None) -> list[int]:
    if request is None:
        return [0] * (_RECENT.start + BURST)
    last_position = request.position + request.remaining - 1
    return [request.position, last_position, len(request.tokens), *request.seed, *[request.latest] * BURST]


@region("the embedding of a prompt")
def begin_chunk(forward: Forward, stem: nn.Module, chunk: torch.Tensor) -> Entry:
    """`chunk` is [2, tokens]: ids, then positions."""
    return _enter(forward, stem, chunk[:1], chunk[1:])


@region("the embedding of a decode step")
def begin_step(forward: Forward, stem: nn.Module, table: torch.Tensor) -> Entry:
    return _enter(forward, stem, table[:, _LATEST], table[:, _POSITION])


def _enter(forward: Forward, stem: nn.Module, ids: torch.Tensor, positions: torch.Tensor) -> Entry:
    calls: list[LayerCall] = []
    positions = positions.clone(memory_format=torch.contiguous_format)
    output = forward(stem, input_ids=ids.contiguous(), position_ids=positions, use_cache=False, neuron_calls=calls)
    return output.last_hidden_state, positions, calls


@region("a decoder layer of generation")
def layer(
    forward: Forward,
    module: nn.Module,
    hidden: torch.Tensor,
    call: LayerCall,
    cache: LayerCache,
    positions: torch.Tensor,
    first_row: int,
    context: int,
    caps_scores: bool,
) -> torch.Tensor:
    def attend(_: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> Any:
        softcap = options.get("softcap") if caps_scores else None
        stock = {"scaling": options.get("scaling"), "softcap": softcap, "sinks": options.get("s_aux")}
        return attend_cached(cache, first_row, context, positions, query, key, value, **stock)

    return run_layer(forward, module, attend, (hidden, *call[0]), call[1])[0]


@region("the head and sampler of generation")
def end_step(
    head: Head,
    hidden: torch.Tensor,
    table: torch.Tensor,
    controls: sampler.Controls,
    seen: torch.Tensor | None,
    logprobs: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns the next table and log-probs, and marks the new tokens in `seen`."""
    rows = table.shape[0]
    logits = _logits(head, hidden[:, 0])
    produced = table[:, _PRODUCED]
    tokens = sampler.choose(logits, controls, table[:, _SEED], produced, None if seen is None else seen[:rows])
    if seen is not None:
        slots = torch.arange(rows, dtype=torch.int32, device=table.device)[:, None]
        seen.index_put_((slots, tokens), torch.ones_like(tokens, dtype=torch.bool))
    if logprobs is not None:
        logprobs = torch.cat([logprobs[:, 1:], sampler.logprob(logits, controls, tokens)], dim=1)
    # A row at its limit marks time there, so that it stays inside the context and the model's positions.
    position = torch.minimum(table[:, _POSITION] + 1, table[:, _LAST_POSITION])
    columns = [position, table[:, _LAST_POSITION], produced + 1, table[:, _SEED], table[:, _RECENT][:, 1:], tokens]
    return torch.cat(columns, dim=1), logprobs


def _logits(head: Head, hidden: torch.Tensor) -> torch.Tensor:
    hidden = head.norm(hidden)
    if head.sets_its_dtype:
        with torch.autocast(DEVICE, enabled=False):
            logits = head.projection(hidden)
    else:
        logits = head.projection(hidden).float()
    if head.scale != 1:
        logits = logits * head.scale
    return logits if head.softcap is None else (logits / head.softcap).tanh() * head.softcap


@region("the copy of a cache row")
def copy_row(buffers: Sequence[torch.Tensor], route: torch.Tensor) -> None:
    """`route` is [2]: from, to."""
    for buffer in buffers:
        buffer.index_put_((route[1:],), buffer.index_select(0, route[:1]))
