"""Generation's cache is written where it lies, and dropout draws the same mask when a layer is recomputed."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn.functional import dropout
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from neuron_hf.backend import DEVICE, aws
from neuron_hf.backend.regions import compiled
from neuron_hf.backend.transfer import download, upload
from neuron_hf.cli.verify.findings import Finding, expect, within
from neuron_hf.cli.verify.probes import compiles_nothing, error_of, worst
from neuron_hf.generation import attention
from neuron_hf.generation.attention import Pool
from neuron_hf.generation.pages import PageMap, Pages
from neuron_hf.generation.plan import Plan
from neuron_hf.model import noise

ROWS, HEADS, PAGE, PAGES, HEAD_SIZE = 2, 2, 128, 192, 128
DROPPED = 0.25


def cache_updates() -> Iterator[Finding]:
    shape = (PAGES, HEADS, PAGE, HEAD_SIZE)  # large, since the compiler treats a small buffer in another way
    host = pytree.tree_map(torch.Tensor.bfloat16, tuple(Pool(*torch.randn(2, *shape)) for _ in range(2)))
    device, decode, errors = pytree.tree_map(upload, host), compiled(_decode), []
    pages = Pages(Plan((ROWS,), (ROWS,), (), 1, 4 * PAGE, 4 * PAGE, ROWS), [None], False)
    for row in range(ROWS):
        pages.attach(row, row, 3 + row)
        pages.extend(row, 3 + row, PAGE)

    def step(position: int) -> None:
        positions = [position + row for row in range(ROWS)]
        page_map = PageMap(*map(torch.from_numpy, pages.page_map(None, positions, ROWS)))
        inputs = [page_map, torch.tensor(positions), *torch.randn(3, ROWS, HEADS, 1, HEAD_SIZE).bfloat16()]
        with torch.no_grad():
            (found,) = download([decode(device, *pytree.tree_map(upload, inputs))])
            errors.append(error_of(found, _decode(host, *inputs)))  # type: ignore[arg-type]

    step(3)
    yield compiles_nothing("a new position is no new program", partial(step, 4))
    rise, size = _memory_taken(partial(step, 90)), host[1].keys.nbytes
    detail = "" if rise is None else f"{rise:,} bytes more at the peak, beside a buffer of {size:,}"
    yield expect("a step makes no copy of the cache", None if rise is None else rise < size / 2, detail)
    is_same = pytree.tree_all(bool, pytree.tree_map(lambda ours, exact: torch.equal(ours.cpu(), exact), device, host))
    yield expect("a graph's writes reach the cache, and change nothing else", is_same)
    yield within("attention over the cache matches the CPU", worst(*errors), 2e-2)


def dropout_replay() -> Iterator[Finding]:
    (seed, other), layer = noise.draw_seeds(2), compiled(_seeded_layer)
    kept, has_gradient = _masks(partial(layer, upload(seed)), preserve_rng_state=False)
    yield expect("seeded dropout replays under checkpointing", torch.equal(kept, has_gradient))
    yield expect(
        "its mask is the CPU's, bit for bit", torch.equal(kept, _seeded_layer(seed, torch.ones(kept.shape)) != 0)
    )
    again, _ = _masks(partial(layer, upload(other)), preserve_rng_state=False)
    yield expect("another seed gives another mask", not torch.equal(kept, again))
    replays = torch.equal(*_masks(lambda x: dropout(x, DROPPED).square(), preserve_rng_state=True))
    yield Finding("note", "the device's own dropout replays", f"{'yes' if replays else 'no'}; assumed: no")


def _decode(
    pools: tuple[Pool, Pool], page_map: PageMap[torch.Tensor], positions: torch.Tensor, *states: torch.Tensor
) -> torch.Tensor:
    view = attention.view_of(page_map, positions, None, (PAGE, PAGE))
    return attention.attend(pools, view, *states, scaling=None, softcap=None, sinks=None)


def _memory_taken(work: Callable[[], None]) -> int | None:
    device = torch.get_device_module(DEVICE)
    if not aws.peak_memory() or not hasattr(device, "reset_peak_memory_stats"):
        return None
    torch.accelerator.synchronize()
    device.reset_peak_memory_stats()
    held = device.memory_allocated()
    work()
    return device.max_memory_allocated() - held


def _seeded_layer(seed: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    with noise.SeededDropout(seed):
        return dropout(x, DROPPED).square()


def _masks(layer: Callable[..., torch.Tensor], preserve_rng_state: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """What the forward pass kept, and what the recomputed one did."""
    x = upload(torch.ones(128, 128)).requires_grad_()
    result = checkpoint(layer, x, use_reentrant=False, preserve_rng_state=preserve_rng_state)
    result.backward(upload(torch.ones(128, 128)))
    assert x.grad is not None
    return result.detach().cpu() != 0, x.grad.cpu() != 0
