"""Runs the stock backbone on the passes of one call: all through the embedding, then all through each layer in turn."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from neuron_hf.backend import regions
from neuron_hf.backend.regions import region
from neuron_hf.backend.transfer import upload
from neuron_hf.distributed.context_parallel import CPGroup
from neuron_hf.distributed.exchange import Peers
from neuron_hf.hardware import TOPK_LIMIT
from neuron_hf.model import copies, inspection, interfaces, noise, origins, shards
from neuron_hf.model.architecture import Architecture
from neuron_hf.model.structure import REQUESTS, Router
from neuron_hf.shapes.plan import Plan
from neuron_hf.training import keeping, layers
from neuron_hf.training.layers import Call, Group
from neuron_hf.training.passes import Pass
from neuron_hf.training.pieces import Pieces
from neuron_hf.training.states import prepare_sums

_LARGE_TABLE = 2**28  # elements


def is_noisy(architecture: Architecture) -> bool:
    backbone = architecture.backbone
    return bool(inspection.neftune_alpha(backbone.get_input_embeddings())) or inspection.drops_out(backbone)


class Left(NamedTuple):
    """What the passes leave, in pieces of one size."""

    hidden: tuple[Tensor, ...]  # [slots, width] of this rank
    router_logits: tuple[Tensor, ...]  # [routers, slots, experts] of all, if they were asked for


class Backbone:
    """One call. The stock forward still prepares each layer's arguments, on a copy."""

    def __init__(
        self, architecture: Architecture, passes: Sequence[Pass], plan: Plan, is_sharded: bool, context: CPGroup | None
    ) -> None:
        self._architecture, self._passes, self._is_sharded = architecture, passes, is_sharded
        self.pieces = Pieces([each.shape.tokens for each in passes], plan.piece, architecture.cp_size)
        self._peers, self._rank = context.peers if context else None, context.rank if context else 0
        self._longest = plan.shapes[-1].tokens // architecture.cp_size
        self._may_split = plan.is_open
        self.lease = keeping.Lease()
        self.recomputed = np.zeros((len(passes), len(architecture.layers)), bool)
        self._generators: list[torch.Generator] = []
        if is_noisy(architecture):
            noise.self_test()
            self._generators = noise.own_generators(len(passes))

    def run(self, ids: np.ndarray, positions: np.ndarray, layers_a_program: int, with_routers: bool) -> Left:
        architecture, table = self._architecture, self._architecture.backbone.get_input_embeddings()
        # Spare slots repeat a real token. The pad's embedding may be zero, which would tie every router's scores.
        first = self._passes[0].placed.take(ids)[0]
        own_ids = [each.placed.take(ids, spare=first) for each in self._passes]
        embedded = layers.within(
            [table], partial(self._look_up, table, upload(self.pieces.on_host(own_ids)[:, self._rank]))
        )()
        entries = zip(range(len(own_ids)), own_ids, self.pieces.split(embedded), strict=True)
        hiddens, calls = zip(*(self._enter(*entry, positions) for entry in entries), strict=True)
        del embedded, entries
        groups = architecture.structure.groups(layers_a_program)
        rows = [each.rows._replace(peers=self._peers) for each in self._passes]
        self.lease.hold((len(groups) + 2) * sum(hidden.nbytes for hidden in hiddens))
        watch = partial(_watch_routers, architecture.structure.router if with_routers else None)
        routers: list[list[Tensor]] = [[] for _ in rows]
        for own in groups:
            members, windows = architecture.layers[own], architecture.structure.windows[own]
            drops = any(map(inspection.drops_out, members))
            seeds = [self._seeds(index, len(members)) if drops else None for index in range(len(rows))]
            group = Group(members, windows, watch, self._is_sharded, self.lease, self._longest)
            outputs, recomputed = group.run(hiddens, [each[own] for each in calls], rows, seeds)
            hiddens, self.recomputed[:, own] = tuple(output[0] for output in outputs), np.array(recomputed)[:, None]
            routers = [[*earlier, *output[1:]] for earlier, output in zip(routers, outputs, strict=True)]
        hidden = layers.within(architecture.tail, self._leave)(list(self.pieces.join(hiddens)))
        logits = self.pieces.join([_by_token(each) for each in routers]) if routers[0] else ()
        return Left(_Together.apply(self.lease, *hidden), tuple(_by_router(each, self._peers) for each in logits))

    def _look_up(self, table: nn.Module, ids: Tensor) -> list[Tensor]:
        if self._may_split:
            prepare_sums(*map(shards.stored, table.parameters()), also_apart=True)
        return [self._part(table, piece) for piece in ids.split(1)]

    def _seeds(self, index: int, count: int = 1) -> Tensor:
        """Each pass has its own stream, so the empty ones of a run's first call change nothing."""
        return upload((noise.draw_seeds(count, self._generators[index]) + self._rank) % noise.SEED_RANGE)

    def _enter(self, index: int, ids: np.ndarray, embedded: Tensor, positions: np.ndarray) -> tuple[Tensor, list[Call]]:
        """What enters the first layer, and each layer's other arguments."""
        architecture, backbone = self._architecture, self._architecture.backbone
        own, table, calls = self._passes[index], backbone.get_input_embeddings(), []
        if alpha := inspection.neftune_alpha(table):
            size = upload(torch.tensor([alpha / math.sqrt(positions.shape[1] * embedded.size(-1))]))
            embedded = _add_noise(embedded, self._seeds(index)[0], size)

        def note(hidden: Tensor, *args: object, **kwargs: object) -> Tensor:
            calls.append((args, {name: value for name, value in kwargs.items() if not name.startswith("output_")}))
            return hidden

        parts: dict[nn.Module, nn.Module] = {x: copies.Redirected(x, note, _never) for x in architecture.layers}
        for part in backbone.children():
            if part is table:
                parts[part] = copies.Redirected(
                    part, lambda _: embedded, lambda hook: not origins.serves_sharding(hook)
                )
            elif part in architecture.tail:
                parts[part] = copies.Redirected(part, lambda hidden: hidden, _never)
            elif isinstance(part, nn.Dropout) and inspection.drops_out(part):
                parts[part] = copies.Redirected(part, partial(_drop, self._seeds(index)[0], part.p))
            elif not isinstance(part, nn.ModuleList | nn.ModuleDict | nn.Dropout):  # rotary, norms, projections
                parts[part] = copies.Redirected(part, partial(self._part, part))
        routing = {"output_router_logits": False} if hasattr(backbone.config, "output_router_logits") else {}
        # No mask is built from this one. Some models sync to look for padding when they get none.
        inputs = {"input_ids": ids, "position_ids": own.placed.take(positions), "attention_mask": own.placed.uses}
        with regions.lock:  # the stock forward asks whether Dynamo is tracing, and another thread may be
            stretches = {name: values.reshape(self.pieces.ranks, 1, -1)[self._rank] for name, values in inputs.items()}
            uploaded = {name: upload(torch.from_numpy(values)) for name, values in stretches.items()}
            output = copies.with_interfaces(backbone, parts)(**uploaded, **REQUESTS, **routing)
        return output.last_hidden_state, calls

    def _part(self, part: nn.Module, *args: Any, **kwargs: object) -> Tensor:
        """For a large table's gradient torch-neuronx sorts the ids with `topk`, which takes only so many."""
        module = layers.as_computed(part, self._is_sharded)
        run = partial(_run_part, interfaces.bare_forward(module), module, None)
        is_large = any(weight.requires_grad and weight.numel() > _LARGE_TABLE for weight in module.parameters())
        if is_large and len(args) == 1 and not kwargs and not args[0].is_floating_point():
            parts = [run(ids) for ids in args[0].chunk(math.ceil(args[0].size(-1) / (TOPK_LIMIT - 1)), -1)]
            return parts[0] if len(parts) == 1 else torch.cat(parts, -2)
        return run(*args, **kwargs)

    def _leave(self, pieces: list[Tensor]) -> list[Tensor]:
        for part in self._architecture.tail:
            module = layers.as_computed(part, self._is_sharded)
            seeds = [self._seeds(index)[0] if inspection.drops_out(module) else None for index in range(len(pieces))]
            if self._may_split:
                prepare_sums(*module.parameters(), also_apart=True)
            pieces = [
                _run_part(interfaces.bare_forward(module), module, *each) for each in zip(seeds, pieces, strict=True)
            ]
        return [piece.flatten(0, 1) for piece in pieces]


def _never(hook: Callable[..., object]) -> bool:
    return False


def _watch_routers(router: Router | None, layer: nn.Module) -> list[layers.Recorded]:
    return [layers.watch_router(x, router.output) for x in layer.modules() if router and isinstance(x, router.cls)]


class _Together(torch.autograd.Function):
    """Ends the lease when the backward pass starts."""

    @staticmethod
    def forward(ctx: Any, lease: keeping.Lease, *pieces: Tensor) -> tuple[Tensor, ...]:
        ctx.lease = lease
        return tuple(piece.view_as(piece) for piece in pieces)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.lease.release()
        return None, *gradients


@region("an embedding or the final norm")
def _run_part(
    forward: interfaces.LayerForward, module: nn.Module, seed: Tensor | None, *args: object, **kwargs: object
) -> Tensor:
    with interfaces.dropout_from(seed):
        return forward(module, *args, **kwargs)


@region("the routers' logits")
def _by_token(router_logits: list[Tensor]) -> Tensor:
    return torch.stack(router_logits, 1)[None]


@region("the gathering of the routers' logits")
def _by_router(router_logits: Tensor, peers: Peers | None) -> Tensor:
    return (
        (peers.gathered(router_logits[0]) if peers else router_logits[0])
        .transpose(0, 1)
        .clone(memory_format=torch.contiguous_format)
    )


@region("the embedding's dropout")
def _drop(seed: Tensor, probability: float, values: Tensor) -> Tensor:
    with noise.SeededDropout(seed):
        return nn.functional.dropout(values, probability)


@region("NEFTune's noise")
def _add_noise(embedded: Tensor, seed: Tensor, size: Tensor) -> Tensor:
    return embedded + ((2 * noise.uniform(seed, embedded.shape) - 1) * size).to(embedded.dtype)


def balancing_loss(router_logits: Tensor, top_k: int, uses: Tensor) -> Tensor:
    """Over the real tokens, a shared one counting as often as it is used."""
    return load_balancing_loss_func(router_logits.unbind(), router_logits.size(-1), top_k, uses[None]).float().view(1)


@region("the experts' balancing loss")
def compiled_balancing_loss(router_logits: Tensor, top_k: int, uses: Tensor) -> Tensor:
    return balancing_loss(router_logits, top_k, uses)
