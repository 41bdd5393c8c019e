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

    def write(self, where: tuple[Tensor, ...], key: Tensor, value: Tensor) -> None:
        """Key and value are [tokens, KV heads, ...]."""
        self.keys.index_put_(where, key.to(self.keys.dtype))
        self.values.index_put_(where, value.to(self.values.dtype))


def cells(pages: Tensor, places: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Where tokens go in a pool."""
    return pages[:, None], torch.arange(heads, dtype=torch.int32, device=pages.device), places[:, None]


class Reading(NamedTuple):
    """Of one pool."""

    readers: Tensor  # [pages x readers]
    bias: Tensor  # [pages, 1, readers, 1, tokens a page], which hides what a reader does not see


class View(NamedTuple):
    """What the layers of one window see in one step."""

    readings: tuple[Reading, Reading]
    partials: Tensor  # [rows x pages a row]
    absent: Tensor  # [rows, pages a row, 1, 1], a bias for the pages that a row lacks
    page: Tensor  # [rows] where the step's key and value go
    place: Tensor


def view_of(page_map: PageMap[Tensor], positions: Tensor, window: Window, sizes: tuple[int, int]) -> View:
    """`sizes` are the tokens in a page of each pool."""

    def reading(readers: Tensor, first: Tensor, size: int, stop: Tensor | None = None) -> Reading:
        held = (first + torch.arange(size, dtype=torch.int32, device=first.device))[:, None]
        distance = positions.index_select(0, readers.flatten()).view(*readers.shape, 1) - held
        visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
        visible = visible if stop is None else visible & (held < stop)
        return Reading(_whole(readers.flatten()), torch.where(visible[:, None, :, None], 0.0, _HIDDEN))

    spans, partials = page_map.prompt_spans, page_map.partials
    prompts = reading(page_map.prompt_readers, spans[:, :1], sizes[0], spans[:, 1:, None])
    own = reading(page_map.own[:, :1], page_map.own[:, 1:], sizes[1])
    start, current, following = page_map.writes.unbind(1)
    is_beyond = positions - start >= sizes[1]
    place = torch.where(is_beyond, positions - start - sizes[1], positions - start)
    absent = torch.where(partials[:, :, None, None] >= 0, 0.0, _HIDDEN)
    return View(
        (prompts, own), partials.flatten().clamp(min=0), absent, torch.where(is_beyond, following, current), place
    )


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
    pools[1].write(cells(view.page, view.place, shared), key[:, :, 0], value[:, :, 0])
    # The heads that share a KV head are laid out as more queries of one head, so keys and values are never repeated.
    query, scale = query.to(dtype).reshape(rows, shared, -1), scaling or size**-0.5

    def by_page(pool: Pool, reading: Reading) -> Tensor:
        """[pages x readers, heads, head size + 2]: the weighted values, the weights' sum and their peak."""
        pages, _, readers, _, tokens = reading.bias.shape
        asking = query.index_select(0, reading.readers)
        asking = asking if readers == 1 else asking.view(pages, readers, shared, -1).transpose(1, 2)
        keys, values = (each[:pages].flatten(0, 1) for each in pool)
        scores = asking.reshape(len(keys), -1, size).bmm(keys.mT).float().view(pages, shared, readers, -1, tokens)
        if softcap is None:
            scores = torch.add(reading.bias, scores, alpha=scale)
        else:
            scores = reading.bias + (scores * (scale / softcap)).tanh() * softcap
        scores = scores.view(len(keys), -1, tokens)
        peak = scores.amax(-1, keepdim=True)
        weights = (scores - peak).exp()
        used = torch.nn.functional.dropout(weights, dropout) if dropout else weights
        result = torch.cat([used.to(dtype).bmm(values).float(), weights.sum(-1, keepdim=True), peak], -1)
        result = result if readers == 1 else result.view(pages, shared, readers, -1).transpose(1, 2)
        return result.reshape(pages * readers, heads, -1)

    results = torch.cat([by_page(*each) for each in zip(pools, view.readings, strict=True)])
    own = results.index_select(0, view.partials).view(rows, view.absent.size(1), heads, -1)
    peaks = own[..., -1:] + view.absent
    peak = peaks.amax(1, keepdim=True) if sinks is None else peaks.amax(1, keepdim=True).maximum(sinks.float()[:, None])
    sums = (own * (peaks - peak).exp()).sum(1, keepdim=True)
    total = sums[..., -2:-1] if sinks is None else sums[..., -2:-1] + (sinks.float()[:, None] - peak).exp()
    return (sums[..., :-2] / total).to(dtype)


def _whole(view: Tensor) -> Tensor:
    """A layer's program must be given whole tensors."""
    return view.clone(memory_format=torch.contiguous_format)
