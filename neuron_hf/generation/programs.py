"""The compiled programs of generation. Their shapes come from the plan; positions and settings are data.

A decode step is `begin_step`, `decode` once for each group of layers, and `end_step`. A burst of steps shares one int32
table, with a row for each slot, which goes up before the burst and comes down after it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from neuron_hf.backend import DEVICE
from neuron_hf.backend.regions import region
from neuron_hf.generation import attention, sampler
from neuron_hf.generation.attention import Pool, View
from neuron_hf.generation.pages import PageMap
from neuron_hf.generation.plan import BURST, Window
from neuron_hf.generation.scheduler import Request
from neuron_hf.model import recurrence
from neuron_hf.model.interfaces import dropout_from, run_layer
from neuron_hf.training.attention import Rows
from neuron_hf.training.layers import Call

Forward = Callable[..., Any]
Seed = torch.Tensor | None  # of dropout; None if the model drops nothing
Entry = tuple[torch.Tensor, list[Call]]  # hidden states, and each layer's other arguments

# The table's columns. The last BURST hold the most recent tokens, the newest on the right.
_POSITION, _PRODUCED, BROKEN, _LAST_POSITION, _ROTARY_SHIFT = (slice(i, i + 1) for i in range(5))
_SEED, _RECENT, _LATEST = slice(5, 7), slice(7, None), slice(-1, None)
_UNCHANGING = slice(_LAST_POSITION.start, _SEED.stop)


class Head(NamedTuple):
    norm: nn.Module
    projection: nn.Module
    sets_its_dtype: bool
    scale: float
    softcap: float | None


class Layer(NamedTuple):
    forward: Forward
    module: nn.Module
    window: Window
    pools: tuple[Pool, Pool] | None  # if it attends
    cache_name: str | None  # if it recurs
    states: dict[str, torch.Tensor]  # [slots + 1, ...]


def table_row(request: Request | None) -> list[int]:
    if request is None:
        return [0] * (_RECENT.start + BURST)
    unchanging = [request.position + request.remaining - 1, request.embedded.shift if request.embedded else 0]
    return [request.position, len(request.tokens), 0, *unchanging, *request.seed, *[request.latest] * BURST]


@region("the embedding of a prompt")
def begin_prefill(
    forward: Forward, stem: nn.Module, seed: Seed, tokens: torch.Tensor, embedded: torch.Tensor | None
) -> Entry:
    """`tokens` has a row of ids, one that marks those that are `embedded` already, and one for each position axis."""
    positions = tokens[2:] if len(tokens) == 3 else tokens[2:, None]
    return _enter(forward, stem, seed, tokens[:1], positions, embedded, tokens[1:2] != 0)


@region("the embedding of a decode step")
def begin_step(
    forward: Forward,
    stem: nn.Module,
    seed: Seed,
    table: torch.Tensor,
    embedded: torch.Tensor | None,
    page_maps: dict[Window, PageMap[torch.Tensor]],
    page_sizes: tuple[int, int],
) -> tuple[Entry, dict[Window, View]]:
    """`embedded` holds the last token of each prompt, which is read where a row has produced none."""
    positions = table[:, _POSITION]
    views = {window: attention.view_of(own, positions[:, 0], window, page_sizes) for window, own in page_maps.items()}
    ids, is_first = table[:, _LATEST], table[:, _PRODUCED] == 0
    return _enter(forward, stem, seed, ids, positions + table[:, _ROTARY_SHIFT], embedded, is_first), views


def _enter(
    forward: Forward,
    stem: Any,
    seed: Seed,
    ids: torch.Tensor,
    positions: torch.Tensor,
    embedded: torch.Tensor | None,
    is_embedded: torch.Tensor,
) -> Entry:
    calls: list[Call] = []
    # A layer's program must be given whole tensors, not views of the table.
    ids, positions = (x.clone(memory_format=torch.contiguous_format) for x in (ids, positions))
    with dropout_from(seed):
        inputs = {"input_ids": ids}
        if embedded is not None:
            looked_up = stem.neuron_embedding(ids)
            inputs = {"inputs_embeds": torch.where(is_embedded[..., None], embedded.to(looked_up.dtype), looked_up)}
        output = forward(stem, **inputs, position_ids=positions, use_cache=False, neuron_calls=calls)
    return output.last_hidden_state, calls


@region("the prefill of decoder layers")
def prefill(
    layers: Sequence[Layer],
    seeds: Seed,
    hidden: torch.Tensor,
    calls: Sequence[Call],
    rows: Rows,
    writes: dict[Window, torch.Tensor],
) -> torch.Tensor:
    """`writes` has each token's page, and its place in that."""

    def attend(layer: Any, seed: Seed, module: nn.Module, *operands: torch.Tensor, **options: Any) -> torch.Tensor:
        where = attention.cells(writes[layer.window][0], writes[layer.window][1], operands[1].size(1))
        layer.pools[0].write(where, *(x[0].transpose(0, 1) for x in operands[1:]))
        return rows.attend(layer.window, seed, module, *operands, **options)

    for index, (layer, (args, kwargs)) in enumerate(zip(layers, calls, strict=True)):
        seed = None if seeds is None else seeds[index]
        hidden = run_layer(layer.forward, layer.module, partial(attend, layer, seed), seed, (hidden, *args), kwargs)
    return hidden


@region("the writing of cached prompts")
def write_prompts(pools: Any, writes: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
    pools[0].write(attention.cells(writes[0], writes[1], keys.size(1)), keys, values)


@region("the prefill of a recurrent layer")
def prefill_segment(
    layer: Layer,
    seed: Seed,
    hidden: torch.Tensor,
    arguments: dict[str, object],
    mask: torch.Tensor,
    route: torch.Tensor,
) -> None:
    """In place, on one segment of a prompt. `route` has its slot, and whether it goes on from an earlier segment."""
    slot, given = route[:1], arguments | {"attention_mask": mask}
    states = {key: torch.where(route[1] != 0, x.index_select(0, slot), 0.0) for key, x in layer.states.items()}
    output, states = recurrence.advance(
        layer.forward, layer.module, seed, hidden, given, layer.cache_name or "", states
    )
    for key, state in states.items():
        layer.states[key].index_put_((slot,), state)
    hidden.copy_(output)


@region("the decoder layers of generation")
def decode(
    layers: Sequence[Layer],
    seeds: Seed,
    hidden: torch.Tensor,
    calls: Sequence[Call],
    views: dict[Window, View],
    caps_scores: bool,
) -> torch.Tensor:
    def attend(layer: Any, _: nn.Module, *operands: torch.Tensor, **options: Any) -> torch.Tensor:
        stock = {
            "scaling": options.get("scaling"),
            "sinks": options.get("s_aux"),
            "dropout": options.get("dropout", 0.0),
        }
        softcap = options.get("softcap") if caps_scores else None
        return attention.attend(layer.pools, views[layer.window], *operands, softcap=softcap, **stock)

    for index, (layer, (args, kwargs)) in enumerate(zip(layers, calls, strict=True)):
        seed, rows = None if seeds is None else seeds[index], len(hidden)
        if layer.cache_name is None:
            hidden = run_layer(layer.forward, layer.module, partial(attend, layer), seed, (hidden, *args), kwargs)
            continue
        states = {key: state[:rows].clone() for key, state in layer.states.items()}
        hidden, states = recurrence.advance(layer.forward, layer.module, seed, hidden, kwargs, layer.cache_name, states)
        for key, state in states.items():
            layer.states[key][:rows].copy_(state)
    return hidden


@region("the noise of generation")
def noise_of_burst(table: torch.Tensor, vocabulary: int) -> list[torch.Tensor]:
    """For each step. It is many small ops, which every step would otherwise repeat."""
    steps = torch.arange(BURST, dtype=torch.int32, device=table.device)[:, None, None]
    waits = sampler.waits(table[:, _SEED].repeat(BURST, 1), (table[:, _PRODUCED] + steps).flatten(0, 1), vocabulary)
    return [each.clone() for each in waits.chunk(BURST)]


@region("the head and sampler of generation")
def end_step(
    head: Head,
    seed: Seed,
    hidden: torch.Tensor,
    table: torch.Tensor,
    controls: sampler.Controls,
    waits: torch.Tensor | None,
    seen: torch.Tensor | None,
    logprobs: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns the next table and log-probs, and marks the new tokens in `seen`."""
    rows = table.shape[0]
    with dropout_from(seed):
        logits = _logits(head, hidden[:, 0])
    produced = table[:, _PRODUCED]
    tokens = sampler.choose(logits, controls, waits, produced, None if seen is None else seen[:rows])
    if seen is not None:
        slots = torch.arange(rows, dtype=torch.int32, device=table.device)[:, None]
        seen.index_put_((slots, tokens), torch.ones_like(tokens, dtype=torch.bool))
    if logprobs is not None:
        logprobs = torch.cat([logprobs[:, 1:], sampler.logprob(logits, controls, tokens)], dim=1)
    # A row at its limit marks time there, so that it stays inside the context and the model's positions.
    position = torch.minimum(table[:, _POSITION] + 1, table[:, _LAST_POSITION])
    broken = table[:, BROKEN]
    if controls.temperature is not None:  # stock's draw refuses these; its greedy choice does not
        broken = torch.where(logits.amax(-1, keepdim=True).isfinite(), broken, 1)
    columns = [position, produced + 1, broken, table[:, _UNCHANGING], table[:, _RECENT][:, 1:], tokens]
    return torch.cat(columns, dim=1), logprobs


@region("the head of generation")
def logits(head: Head, seed: Seed, hidden: torch.Tensor) -> torch.Tensor:
    with dropout_from(seed):
        return _logits(head, hidden[:, 0])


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


@region("the copy of cache pages")
def copy_pages(buffers: Sequence[Sequence[torch.Tensor]], routes: torch.Tensor) -> None:
    """`routes` is [kinds of buffer, 2, copies]: from, to."""
    for alike, (source, target) in zip(buffers, (route.unbind() for route in routes.unbind()), strict=True):
        for buffer in alike:
            buffer.index_put_((target,), buffer.index_select(0, source))
