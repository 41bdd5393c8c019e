"""One round on the device: its buffers, and the order in which the programs run."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from neuron_hf.backend import DEVICE
from neuron_hf.backend.transfer import download, upload
from neuron_hf.distributed import data_ranks
from neuron_hf.generation import programs, vision
from neuron_hf.generation.attention import LayerCache
from neuron_hf.generation.plan import Plan
from neuron_hf.generation.replica import Replica, matrices
from neuron_hf.generation.sampler import Sampling
from neuron_hf.generation.scheduler import BURST, Request
from neuron_hf.model import noise, quantized
from neuron_hf.model.architecture import Architecture
from neuron_hf.model.interfaces import bare_forward
from neuron_hf.model.structure import Attention


class CacheLayout(NamedTuple):
    layers: tuple[Attention, ...]  # with this rank's heads
    dtype: torch.dtype

    @property
    def bytes_a_token(self) -> int:
        return sum(layer.key_heads * (layer.key_size + layer.value_size) for layer in self.layers) * self.dtype.itemsize


def cache_layout(architecture: Architecture, autocast: torch.dtype | None) -> CacheLayout:
    is_quantized = any(map(quantized.is_quantized, architecture.layers[0].modules()))
    dtype = autocast or (architecture.backbone if is_quantized else getattr(*matrices(architecture.layers[0])[0])).dtype
    layers = (x._replace(key_heads=x.key_heads // architecture.tp_size) for x in architecture.structure.attention)
    return CacheLayout(tuple(layers), dtype)


@contextmanager
def _own_modes(autocast: torch.dtype | None) -> Iterator[None]:
    """Dynamo guards on each of these, so the caller's must not show through."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        yield


@contextmanager
def open_runner(
    model: PreTrainedModel,
    architecture: Architecture,
    plan: Plan,
    sampling: Sampling,
    autocast: torch.dtype | None,
    logprobs: bool,
) -> Iterator["Runner"]:
    """The cache and the cast weights live as long as the runner, so a training step has their memory."""
    with _own_modes(autocast):
        yield Runner(model, architecture, plan, sampling, autocast, logprobs)


class Runner:
    def __init__(
        self,
        model: PreTrainedModel,
        architecture: Architecture,
        plan: Plan,
        sampling: Sampling,
        autocast: torch.dtype | None,
        logprobs: bool,
    ) -> None:
        replica, layout = Replica(model, architecture, autocast), cache_layout(architecture, autocast)
        self.modes = functools.partial(_own_modes, autocast)  # for use after `open_runner` has ended
        self._model = model
        self.plan = plan
        self._drops_out, self._tp_size = replica.drops_out, architecture.tp_size
        self._staging_row = plan.slots
        self._staged: tuple[object, ...] | None = None
        self._reports_logprobs = logprobs
        self._controls = sampling.controls()
        self._stem = bare_forward(replica.stem), replica.stem
        self._layers = [(bare_forward(layer), layer) for layer in replica.layers]
        scaling = architecture.structure.logits
        self._head = programs.Head(replica.norm, replica.head, replica.head_sets_its_dtype, *scaling)
        # Where a release lets a soft-capped model use SDPA, it drops the cap, in the trainer too.
        self._caps_scores = architecture.prefers_eager

        def zeros(heads: int, size: int) -> torch.Tensor:
            return torch.zeros(plan.slots + 1, heads, plan.capacity, size, dtype=layout.dtype, device=DEVICE)

        windows = {size: upload(torch.tensor([size or plan.capacity])) for size in {x.window for x in layout.layers}}
        self._caches = [
            LayerCache(zeros(x.key_heads, x.key_size), zeros(x.key_heads, x.value_size), windows[x.window])
            for x in layout.layers
        ]
        self._rows = [buffer for cache in self._caches for buffer in (cache.keys, cache.values)]
        self._seen = None
        if sampling.repetition_penalty is not None:
            self._seen = torch.zeros(plan.slots + 1, architecture.config.vocab_size, dtype=torch.bool, device=DEVICE)
            self._rows.append(self._seen)
        self._features = None
        if vision.sees_images(model):
            self._features = replica.stem.embed_tokens.weight.new_zeros(plan.capacity, architecture.config.hidden_size)

    def load(self, slot: int, request: Request) -> None:
        """Cache all of the request's text but its last token, which the first decode step reads."""
        if (content := (request.text, request.images)) != self._staged or self._drops_out:  # each row has its own noise
            self._stage(*content)
            self._staged = content
        self.move(self._staging_row, slot)

    def move(self, source: int, target: int) -> None:
        programs.copy_row(self._rows, upload(torch.tensor([source, target])))

    def prefill(self, ids: Sequence[int], start: int, context: int, images: vision.PromptImages | None = None) -> None:
        # Padding is written where the next token will be, and no real token looks that far.
        padding = self.plan.chunk - len(ids)
        positions = [*range(start, start + len(ids)), *[start + len(ids)] * padding]
        chunk = torch.tensor([[*ids, *[0] * padding], positions])
        if self._features is not None:
            chunk = torch.cat([chunk, vision.chunk_rows(images, chunk[1])])
        seeds = self._seeds(1)
        entry = programs.begin_chunk(*self._stem, next(seeds), upload(chunk), self._features)
        self._run_layers(entry, seeds, self._staging_row, context)

    def decode(
        self, slots: Sequence[Request | None], contexts: Sequence[int]
    ) -> tuple[list[list[int]], list[list[float]] | None]:
        """One step for each of `contexts`, then one wait. Returns tokens and log-probs, [slot][step]."""
        table = upload(torch.tensor([programs.table_row(request) for request in slots]))
        logprobs = upload(torch.zeros(len(slots), BURST, dtype=torch.float32)) if self._reports_logprobs else None
        seeds = self._seeds(len(contexts))
        for context in contexts:
            hidden = self._run_layers(programs.begin_step(*self._stem, next(seeds), table), seeds, 0, context)
            table, logprobs = programs.end_step(
                self._head, next(seeds), hidden, table, self._controls, self._seen, logprobs
            )
        results = download([table] if logprobs is None else [table, logprobs])
        if results[0][:, programs.BROKEN].any():
            raise RuntimeError(
                "The model's logits hold `nan` or `inf`, so there is nothing to sample from. If it is being trained, "
                "it has diverged: resume from an earlier checkpoint with a lower learning rate."
            )
        tokens, *scores = (result[:, -len(contexts) :].tolist() for result in results)
        return tokens, scores[0] if scores else None

    def logits(self, slots: Sequence[Request | None], context: int) -> torch.Tensor:
        """One step, for a caller that chooses the tokens. [slots, vocabulary] on the host."""
        table, seeds = upload(torch.tensor([programs.table_row(request) for request in slots])), self._seeds(1)
        hidden = self._run_layers(programs.begin_step(*self._stem, next(seeds), table), seeds, 0, context)
        return download([programs.logits(self._head, next(seeds), hidden)])[0]

    def _stage(self, prompt: tuple[int, ...], images: vision.PromptImages | None) -> None:
        if images is not None and self._features is not None:
            vision.encode(self._model, images, self._features)
        for start in range(0, len(prompt) - 1, self.plan.chunk):
            stop = min(start + self.plan.chunk, len(prompt) - 1)
            self.prefill(prompt[start:stop], start, self.plan.context_for(stop), images)
        if self._seen is not None:
            seen = torch.zeros(self._seen.shape[1], dtype=torch.bool)
            seen[list(prompt)] = True
            self._seen[self._staging_row].copy_(upload(seen))

    def _seeds(self, steps: int) -> Iterator[programs.Seed]:
        """One for each program of so many steps."""
        if not self._drops_out:
            return itertools.repeat(None)
        seeds = noise.draw_seeds(steps * (len(self._layers) + 2))
        return iter(upload(data_ranks.from_first_tp_rank(seeds, self._tp_size)))

    def _run_layers(
        self, entry: programs.Entry, seeds: Iterator[programs.Seed], first_row: int, context: int
    ) -> torch.Tensor:
        hidden, positions, calls = entry
        for (forward, layer), call, cache in zip(self._layers, calls, self._caches, strict=True):
            hidden = programs.layer(
                forward, layer, next(seeds), hidden, call, cache, positions, first_row, context, self._caps_scores
            )
        return hidden
