"""Lays new prompts end to end, as training lays its sequences, so that their prefill gets the flash kernel."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from neuron_hf.backend.transfer import upload
from neuron_hf.generation.pages import Prompt
from neuron_hf.generation.plan import Plan, Window
from neuron_hf.model.architecture import Architecture
from neuron_hf.shapes import plan as shapes
from neuron_hf.shapes.shape import MULTIPLE, Shape, round_up
from neuron_hf.training.attention import Rows
from neuron_hf.training.layout import PADDING, Span
from neuron_hf.training.passes import Dealer, Sequences

PROMPTS_A_PASS = 16


class Pass(NamedTuple):
    """On the device, as `programs` takes it."""

    tokens: torch.Tensor
    embedded: torch.Tensor | None
    rows: Rows
    writes: dict[Window, torch.Tensor]
    segments: list[tuple[torch.Tensor, torch.Tensor]]  # for recurrent layers, a mask and a route each


def passes(
    prompts: Sequence[tuple[Prompt, int, Any]], plan: Plan, architecture: Architecture, width: int, shortest: int = 0
) -> list[Pass]:
    """Each prompt comes with its slot and its request. `width` is that of their embeddings, if they may have any."""
    structure, axes = architecture.structure, architecture.position_axes if width else 1
    recurs = any(structure.states)
    # A recurrent layer takes whole segments. Padding on the left leaves its state at zero.
    sizes = [round_up(max(prompt.length, 1), MULTIPLE) if recurs else prompt.length for prompt, _, _ in prompts]
    if not any(sizes):
        return []
    batch = len(prompts), max(sizes)
    tokens, is_real = np.zeros((2 + axes, *batch), int), np.zeros(batch, int)
    spare = {x.window: _spare_cell(plan, x.window) for x in structure.attention if x}
    cells = {window: np.full(batch, cell) for window, cell in spare.items()}
    for row, ((prompt, _, request), size) in enumerate(zip(prompts, sizes, strict=True)):
        real = slice(size - prompt.length, size)
        is_real[row, real], tokens[0, row, real], tokens[2:, row, real] = 1, request.text[:-1], range(prompt.length)
        if embedded := request.embedded:
            count = min(prompt.length, len(embedded.values))
            given = slice(real.start, real.start + count)
            tokens[2:, row, real] += embedded.shift
            tokens[1, row, given], tokens[2:, row, given] = 1, embedded.positions[:, :count].numpy()
        for window, own in cells.items():
            own[row, real.start + prompt.start(window) : size] = _cells(prompt, plan, window)

    spans = [Span(row, 0, size) for row, size in enumerate(sizes) if size]
    sequences = Sequences(spans, batch, None, structure.windows, is_real if recurs else None)
    lengths = shapes.Plan(
        list(map(Shape, plan.prefills)), sequences=PROMPTS_A_PASS, piece=plan.prefills[-1], least=[shortest]
    )
    found = []
    for _, placed, rows in Dealer().passes(sequences, lengths, None, architecture.prefers_eager):
        own, (owners, places) = np.stack([placed.take(values) for values in tokens]), np.divmod(placed.tokens, batch[1])
        taken = {window: placed.take(table, spare[window]) for window, table in cells.items()}
        writes = {window: _uploaded(np.stack(np.divmod(x, plan.prompt_page))) for window, x in taken.items()}
        embeddings = torch.zeros(1, len(placed.tokens), width)
        for row in np.unique(owners[own[1] != 0]).tolist():
            chosen = np.flatnonzero((owners == row) & (own[1] != 0))
            embeddings[0, chosen] = prompts[row][2].embedded.values[: len(chosen)].float()
        starts = range(0, int((placed.tokens != PADDING).sum()), MULTIPLE) if recurs else ()
        masks = placed.take(is_real).reshape(-1, 1, MULTIPLE)
        routes = [np.array([prompts[owners[start]][1], places[start]]) for start in starts]
        segments = [(_uploaded(mask), _uploaded(route)) for mask, route in zip(masks, routes, strict=False)]
        found.append(Pass(_uploaded(own), upload(embeddings) if width else None, rows, writes, segments))
    return found


def cached(
    prompts: Sequence[tuple[Prompt, int, Any]], plan: Plan, architecture: Architecture
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """For prompts that come with their keys and values: a layer, and pieces of one size to write into its pool."""
    size = plan.prefills[-1]
    for index, layer in enumerate(architecture.structure.attention if prompts else ()):
        assert layer is not None
        own = [(prompt, request.embedded.cached[index]) for prompt, _, request in prompts if request.embedded]
        cells = np.concatenate([np.zeros(0, int), *(_cells(prompt, plan, layer.window) for prompt, _ in own)])
        total = round_up(max(len(cells), 1), size)
        parts = [torch.zeros(total, layer.key_heads, width) for width in (layer.key_size, layer.value_size)]
        for kind, part in enumerate(parts if own else ()):
            part[: len(cells)] = torch.cat([pair[kind][x.start(layer.window) : x.length] for x, pair in own])
        cells = np.pad(cells, (0, total - len(cells)), constant_values=_spare_cell(plan, layer.window))
        for piece, keys, values in zip(cells.reshape(-1, size), *(x.split(size) for x in parts), strict=True):
            yield index, _uploaded(np.stack(np.divmod(piece, plan.prompt_page))), upload(keys), upload(values)


def _cells(prompt: Prompt, plan: Plan, window: Window) -> np.ndarray:
    """Of the tokens that the window keeps, counted through a pool's pages."""
    cells = np.array(prompt.pages[window], int)[:, None] * plan.prompt_page + np.arange(plan.prompt_page)
    return cells.ravel()[: prompt.length - prompt.start(window)]


def _spare_cell(plan: Plan, window: Window) -> int:
    return plan.pools(window)[0] * plan.prompt_page


def _uploaded(values: np.ndarray) -> torch.Tensor:
    return upload(torch.from_numpy(values))
