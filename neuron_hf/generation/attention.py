"""A decode step's attention over the paged cache.

Keys and values stay where they are. Each page gets the queries of its readers, and each row sums its pages' results.
So a step reads a shared prompt once, and of the written pages only those that are in use.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from neuron_hf.generation.pages import PageMap
from neuron_hf.generation.plan import Window

_HIDDEN = -1e30


class Pool(NamedTuple):
    keys: Tensor  # [pages + 1, KV heads, tokens a page, head size]
    values: Tensor

    def write(self, pages: Tensor, places: Tensor, key: Tensor, value: Tensor) -> None:
        """[tokens] twice, then [tokens, KV heads, head size] twice."""
        heads = torch.arange(key.size(1), dtype=torch.int32, device=key.device)
        where = pages[:, None], heads, places[:, None]
        self.keys.index_put_(where, key.to(self.keys.dtype))
        self.values.index_put_(where, value.to(self.values.dtype))


class Reading(NamedTuple):
    """Of one pool."""

    readers: Tensor  # [pages x readers]
    visible: Tensor  # [pages, readers, tokens a page]


class View(NamedTuple):
    """What the layers of one window see in one step."""

    readings: tuple[Reading, Reading]
    partials: Tensor
    page: Tensor  # [rows] where the step's key and value go
    place: Tensor


def view_of(page_map: PageMap[Tensor], positions: Tensor, window: Window, sizes: tuple[int, int]) -> View:
    """`sizes` are the tokens in a page of each pool."""

    def reading(readers: Tensor, first: Tensor, size: int) -> tuple[Reading, Tensor]:
        held = (first + torch.arange(size, dtype=torch.int32, device=first.device))[:, None]
        distance = positions.index_select(0, readers.flatten()).view(*readers.shape, 1) - held
        visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
        return Reading(_whole(readers.flatten()), visible), held

    prompts, held = reading(page_map.prompt_readers, page_map.prompt_spans[:, :1], sizes[0])
    prompts = Reading(prompts.readers, prompts.visible & (held < page_map.prompt_spans[:, 1:, None]))
    own, _ = reading(page_map.own[:, :1], page_map.own[:, 1:], sizes[1])
    start, current, following = page_map.writes.unbind(1)
    is_beyond = positions - start >= sizes[1]
    place = torch.where(is_beyond, positions - start - sizes[1], positions - start)
    return View((prompts, own), _whole(page_map.partials), torch.where(is_beyond, following, current), place)


def attend(
    pools: tuple[Pool, Pool],
    view: View,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float = 0.0,
) -> Tensor:
    """query, key and value are [rows, heads, 1, head size]; the result is [rows, 1, heads, head size]."""
    (rows, heads, _, size), shared, dtype = query.shape, key.size(1), pools[0].keys.dtype
    pools[1].write(view.page, view.place, key[:, :, 0], value[:, :, 0])
    # The heads that share a KV head are laid out as more queries of one head, so keys and values are never repeated.
    query = query.to(dtype).reshape(rows, shared, -1, size)

    def by_page(pool: Pool, reading: Reading) -> Tensor:
        """[pages x readers, KV heads, heads of each, head size + 2]: the weighted values, the weights' sum and peak."""
        pages, readers, tokens = reading.visible.shape
        asking = query.index_select(0, reading.readers).view(pages, readers, shared, -1, size).transpose(1, 2)
        scores = (asking.reshape(pages, shared, -1, size) @ pool.keys[:pages].mT).float() * (scaling or size**-0.5)
        scores = scores if softcap is None else (scores / softcap).tanh() * softcap
        scores = torch.where(
            reading.visible[:, None, :, None], scores.view(pages, shared, readers, -1, tokens), _HIDDEN
        )
        peak = scores.amax(-1, keepdim=True)
        weights = (scores - peak).exp()
        used = torch.nn.functional.dropout(weights, dropout) if dropout else weights
        mixed = (used.to(dtype).view(pages, shared, -1, tokens) @ pool.values[:pages]).view(*weights.shape[:-1], -1)
        return torch.cat([mixed.float(), weights.sum(-1, keepdim=True), peak], -1).transpose(1, 2).flatten(0, 1)

    results = torch.cat([by_page(*each) for each in zip(pools, view.readings, strict=True)])
    own = results.index_select(0, view.partials.flatten().clamp(min=0)).view(*view.partials.shape, heads, -1)
    peaks = torch.where(view.partials[:, :, None, None] >= 0, own[..., -1:], _HIDDEN)
    peak = peaks.amax(1, keepdim=True) if sinks is None else peaks.amax(1, keepdim=True).maximum(sinks.float()[:, None])
    sums = (own[..., :-1] * (peaks - peak).exp()).sum(1, keepdim=True)
    total = sums[..., -1:] if sinks is None else sums[..., -1:] + (sinks.float()[:, None] - peak).exp()
    return (sums[..., :-1] / total).to(dtype)


def _whole(view: Tensor) -> Tensor:
    """A layer's program must be given whole tensors."""
    return view.clone(memory_format=torch.contiguous_format)
