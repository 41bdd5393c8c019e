"""One round on the device: its buffers, and the order in which the programs run."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree
from transformers import PreTrainedModel

from neuron_hf.backend import DEVICE
from neuron_hf.backend.transfer import download, upload
from neuron_hf.distributed import data_ranks
from neuron_hf.generation import prefill, programs
from neuron_hf.generation.attention import Pool
from neuron_hf.generation.gathering import Gathered
from neuron_hf.generation.pages import OWN, PROMPTS, STATES, Pages, Route
from neuron_hf.generation.plan import BURST, Plan
from neuron_hf.generation.replica import Replica, matrices
from neuron_hf.generation.sampler import Sampling
from neuron_hf.generation.scheduler import Request
from neuron_hf.model import noise, quantized, recurrence
from neuron_hf.model.architecture import Architecture
from neuron_hf.model.interfaces import bare_forward
from neuron_hf.shapes.cost_model import LAYERS_A_LAUNCH
from neuron_hf.shapes.shape import MULTIPLE
from neuron_hf.training.layers import Call

COPIES_A_LAUNCH = 16
_LAYERS_A_PREFILL = 4  # its launches are few, so it takes smaller programs

Slots = Sequence[Request | None]


class Settings(NamedTuple):
    """What selects a round's programs, beside its plan."""

    sampling: Sampling | None  # None if the caller chooses the tokens, from logits
    autocast: torch.dtype | None  # None runs each weight in its own dtype
    logprobs: bool = False
    takes_embeddings: bool = False
    takes_cached: bool = False  # the prompts come with their keys and values
    adapter: str | None = None


def cache_dtype(architecture: Architecture, autocast: torch.dtype | None) -> torch.dtype:
    is_quantized = any(map(quantized.is_quantized, (layer := architecture.layers[0]).modules()))
    return autocast or (architecture.backbone if is_quantized else getattr(*matrices(layer)[0])).dtype


def cache_bytes(architecture: Architecture, autocast: torch.dtype | None, plan: Plan) -> int:
    layers, states = filter(None, architecture.structure.attention), filter(None, architecture.structure.states)
    numbers = sum(plan.cached_tokens(x.window) * x.key_heads * (x.key_size + x.value_size) for x in layers)
    carried = sum(math.prod(shape) for state in states for _, shape in state.shapes)
    size = cache_dtype(architecture, autocast).itemsize
    return numbers // architecture.tp_size * size + 4 * (plan.slots + 1) * carried


@contextmanager
def own_modes(autocast: torch.dtype | None) -> Iterator[None]:
    """Dynamo guards on each of these, so the caller's must not show through."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        yield


class Runner:
    """Make and use it under `own_modes`. The cache and the cast weights go with it, so training has their memory."""

    def __init__(
        self,
        model: PreTrainedModel,
        architecture: Architecture,
        plan: Plan,
        settings: Settings,
        gathered: Gathered | None,
    ) -> None:
        replica, structure = Replica(model, architecture, settings.autocast, settings.adapter), architecture.structure
        self.plan, self.drops_out, self.modes = plan, replica.drops_out, functools.partial(own_modes, settings.autocast)
        self.pages = Pages(plan, [each.window for each in structure.attention if each], any(structure.states))
        self.is_compiling = False
        self._architecture, self._settings, self._gathered = architecture, settings, gathered
        self._stem = bare_forward(replica.stem), replica.stem
        self._head = programs.Head(replica.norm, replica.head, replica.head_sets_its_dtype, *structure.logits)
        self._controls = (settings.sampling or Sampling()).controls()
        self._vocabulary = getattr(head := model.get_output_embeddings(), "size", None) or head.out_features
        streamed = gathered.groups if gathered else None
        self._groups = streamed or structure.groups(LAYERS_A_LAUNCH)
        self._prefill_groups = streamed or structure.groups(_LAYERS_A_PREFILL)

        dtype, self._layers = cache_dtype(architecture, settings.autocast), []
        self.buffers: dict[object, list[torch.Tensor]] = {}  # by what a copy names
        for module, attention, state in zip(replica.layers, structure.attention, structure.states, strict=True):
            window, pools, states = attention and attention.window, None, {}
            if attention:
                heads, sizes = attention.key_heads // architecture.tp_size, (attention.key_size, attention.value_size)
                shapes = [(pages + 1, heads, x) for pages, x in zip(plan.pools(window), self._page_sizes, strict=True)]
                pools = tuple(
                    Pool(*(torch.empty(*x, size, dtype=dtype, device=DEVICE) for size in sizes)) for x in shapes
                )
                for pool in (PROMPTS, OWN):
                    self.buffers.setdefault((window, pool), []).extend(pools[pool])
            if state:
                states = state.zeros(plan.slots + 1, DEVICE)
                self.buffers.setdefault(STATES, []).extend(states.values())
            layer = programs.Layer(bare_forward(module), module, window, pools, state and state.argument, states)  # type: ignore[arg-type]
            self._layers.append(layer)
        torch._foreach_zero_([buffer for alike in self.buffers.values() for buffer in alike])
        self._seen, self._seen_by = None, dict[int, Request]()
        if settings.sampling and settings.sampling.repetition_penalty is not None:
            self._seen = torch.zeros(plan.slots, architecture.config.vocab_size, dtype=torch.bool, device=DEVICE)

    @property
    def _page_sizes(self) -> tuple[int, int]:
        return self.plan.prompt_page, self.plan.own_page

    def load(self, slots: Slots, shortest_pass: int = 0) -> None:
        """Do what the pages wait for: cache the new prompts, and copy what is shared or moved."""
        pending = self.pages.take_pending()
        prompts = [(prompt, slot, slots[slot]) for prompt, slot in pending.prefills]
        width = (
            self._architecture.backbone.get_input_embeddings().weight.size(1) if self._settings.takes_embeddings else 0
        )
        if self._settings.takes_cached:
            for layer, writes, keys, values in prefill.cached(prompts, self.plan, self._architecture):
                programs.write_prompts(self._layers[layer].pools, writes, keys, values)
        elif passes := prefill.passes(prompts, self.plan, self._architecture, width, shortest_pass):
            with self._sweeps(len(passes)):
                for own in passes:
                    self._prefill(own)
        for routes in pending.copies:
            self.copy(routes)

    def copy(self, routes: dict[object, list[Route]]) -> None:
        for start in range(0, max([1, *map(len, routes.values())]), COPIES_A_LAUNCH):
            table = np.array([[[len(alike[0]) - 1] * COPIES_A_LAUNCH] * 2 for alike in self.buffers.values()])
            for own, kind in zip(table, self.buffers, strict=True):
                if some := routes.get(kind, [])[start : start + COPIES_A_LAUNCH]:
                    own[:, : len(some)] = np.array(some).T
            programs.copy_pages(list(self.buffers.values()), upload(torch.from_numpy(table)))

    def decode(self, slots: Slots, steps: int, level: int) -> tuple[list[list[int]], list[list[float]] | None]:
        """So many steps, then one wait. Returns tokens and log-probs, [slot][step]."""
        table, step = self._begin_burst(slots, level)
        logprobs = upload(torch.zeros(len(slots), BURST, dtype=torch.float32)) if self._settings.logprobs else None
        with self._sweeps(steps):
            draws = self._controls.temperature is not None
            for waits in (programs.noise_of_burst(table, self._vocabulary) if draws else [None] * BURST)[:steps]:
                hidden, seed = step(table)
                table, logprobs = programs.end_step(
                    self._head, seed, hidden, table, self._controls, waits, self._seen, logprobs
                )
        results = download([table] if logprobs is None else [table, logprobs])
        if results[0][[request is not None for request in slots], programs.BROKEN].any():
            raise RuntimeError(
                "The model's logits hold `nan` or `inf`, so there is nothing to sample from. If it is being trained, "
                "it has diverged: resume from an earlier checkpoint with a lower learning rate."
            )
        tokens, *scores = (result[:, -steps:].tolist() for result in results)
        return tokens, scores[0] if scores else None

    def logits(self, slots: Slots, level: int) -> torch.Tensor:
        """One step, for a caller that chooses the tokens. [slots, vocabulary] on the host."""
        table, step = self._begin_burst(slots, level)
        hidden, seed = step(table)
        return download([programs.logits(self._head, seed, hidden)])[0]

    def _begin_burst(self, slots: Slots, level: int) -> tuple[torch.Tensor, functools.partial]:
        self.load(slots)
        self.mark_seen(slots)
        positions = [request.position if request else None for request in slots]
        page_maps = {window: self.pages.page_map(window, positions, level) for window in self.pages.windows}
        page_maps = pytree.tree_map(lambda values: upload(torch.from_numpy(values)), page_maps)
        embedded = None
        if self._settings.takes_embeddings:
            embedded = torch.zeros(len(slots), 1, self._architecture.backbone.get_input_embeddings().weight.size(1))
            for slot, request in enumerate(slots):
                if request and request.embedded:
                    embedded[slot] = request.embedded.values[-1]
        rows = [programs.table_row(request) for request in slots]
        embedded = None if embedded is None else upload(embedded)
        return upload(torch.tensor(rows)), functools.partial(self._step, page_maps, embedded)

    def _step(
        self, page_maps: dict, embedded: torch.Tensor | None, table: torch.Tensor
    ) -> tuple[torch.Tensor, programs.Seed]:
        """The last layer's output, and a seed for the head."""
        seeds = self._seeds()
        (hidden, calls), views = programs.begin_step(
            *self._stem, seeds(-1), table, embedded, page_maps, self._page_sizes
        )
        calls, caps_scores = self._bare(calls), self._architecture.prefers_eager
        for index, group in enumerate(self._groups):
            self._gather(index)
            hidden = programs.decode(self._layers[group], seeds(group), hidden, calls[group], views, caps_scores)
        return hidden, seeds(-2)

    def _prefill(self, own: prefill.Pass) -> None:
        seeds = self._seeds()
        hidden, calls = programs.begin_prefill(*self._stem, seeds(-1), own.tokens, own.embedded)
        calls = self._bare(calls)
        for index, group in enumerate(self._prefill_groups):
            self._gather(index)
            members = range(len(self._layers))[group]
            for part in [slice(member, member + 1) for member in members] if STATES in self.buffers else [group]:
                if (layer := self._layers[part.start]).cache_name is None:
                    hidden = programs.prefill(
                        self._layers[part], seeds(part), hidden, calls[part], own.rows, own.writes
                    )
                    continue
                for segment, (mask, route) in zip(hidden[0].split(MULTIPLE), own.segments, strict=False):
                    seed = self._seeds()(part.start)
                    programs.prefill_segment(layer, seed, segment[None].detach(), calls[part.start][1], mask, route)

    def _bare(self, calls: list[Call]) -> list[Call]:
        pairs = zip(self._layers, calls, strict=True)
        return [call if x.cache_name is None else ((), recurrence.bare_arguments(x.module, *call)) for x, call in pairs]

    def mark_seen(self, slots: Slots) -> None:
        for slot, request in enumerate(slots):
            if self._seen is not None and request and self._seen_by.get(slot) is not request:
                seen = torch.zeros(self._seen.size(1), dtype=torch.bool)
                has_ids = not request.embedded or request.embedded.has_ids
                seen[list(request.text if has_ids else request.tokens)] = True
                self._seen[slot].copy_(upload(seen))
                self._seen_by[slot] = request

    def _seeds(self) -> functools.partial:
        """Gives those of a layer or a group. The last two are for the embedding and the head."""
        if not self.drops_out:
            return functools.partial(lambda _: None)
        seeds = data_ranks.from_first_tp_rank(noise.draw_seeds(len(self._layers) + 2), self._architecture.tp_size)
        return functools.partial(lambda which: upload(seeds[:-2][which] if isinstance(which, slice) else seeds[which]))

    def _sweeps(self, count: int) -> AbstractContextManager[None]:
        return self._gathered.sweeps(count, self.is_compiling) if self._gathered else nullcontext()

    def _gather(self, group: int) -> None:
        if self._gathered:
            self._gathered.load(group)
