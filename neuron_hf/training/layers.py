"""Runs a few neighbouring layers on every pass of a call, as one compiled program for each shape."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers.modeling_layers import GradientCheckpointingLayer

from neuron_hf.backend.regions import region
from neuron_hf.distributed.local_modules import local_module
from neuron_hf.model import copies, experts, interfaces, origins
from neuron_hf.training import keeping, tiles
from neuron_hf.training.attention import Rows

Outputs = tuple[Tensor, ...]  # the hidden states, then the logits of each router
Call = tuple[tuple[object, ...], dict[str, object]]  # a layer's arguments after the hidden states
Recorded = dict[str, Tensor]

_saved_bytes: dict[Hashable, int] = {}


class Group(NamedTuple):
    layers: Sequence[GradientCheckpointingLayer]
    windows: Sequence[int | None]
    watch: Callable[[nn.Module], list[Recorded]]  # sets `watch_router` on the routers in a layer's copy
    is_sharded: bool
    lease: keeping.Lease
    longest: int  # the tokens that this rank has of the plan's largest shape

    def run(
        self, hiddens: Sequence[Tensor], calls: Sequence[Sequence[Call]], rows: Sequence[Rows], seeds: Sequence[Any]
    ) -> tuple[list[Outputs], list[bool]]:
        """Each argument has an entry for each pass. It also says which passes the backward pass will run again."""
        recomputed: list[bool] = []
        units = [
            part for layer in self.layers for part in layer.modules() if part is layer or experts.are_stacked(part)
        ]
        work = within(units, partial(self._passes, rows, seeds, recomputed))
        return work(list(hiddens), [list(each) for each in calls]), recomputed

    def _passes(
        self,
        rows: Sequence[Rows],
        seeds: Sequence[Any],
        recomputed: list[bool],
        hiddens: list[Tensor],
        calls: list[Any],
    ) -> list[Outputs]:
        modules = [as_computed(layer, self.is_sharded) for layer in self.layers]
        for module in modules:
            tiles.set_on(module, self.longest)
        routers = [table for module in modules for table in self.watch(module)]
        steps = tuple((interfaces.bare_forward(x), x, window) for x, window in zip(modules, self.windows, strict=True))
        tables = [part._parameters for module in modules for part in module.modules()]
        weights = [(table, name, x) for table in tables for name, x in table.items() if x is not None]
        trained = [entry for entry in weights if entry[2].requires_grad and torch.is_grad_enabled()]
        rest: Sequence[Tensor] = [weight for _, _, weight in trained]
        outputs = []

        def run(own: Sequence[Tensor], index: int, hidden: Tensor) -> Outputs:
            for (table, name, _), weight in zip(trained, own, strict=True):
                table[name] = weight  # type: ignore[assignment]
            hidden = _run_layers(steps, rows[index], seeds[index], hidden, calls[index])
            return hidden, *recorded_logits(routers)

        for index, hidden in enumerate(hiddens):
            forked = _Fork.apply(*rest) if rest else ()
            this, rest = partial(run, forked[: len(rest)], index), forked[len(rest) :]
            # Whether its input needs a gradient would otherwise make the first layer a program of its own.
            if not torch.is_grad_enabled() or (trained and not hidden.requires_grad):
                hidden = hidden.detach().requires_grad_(bool(trained))
            is_recomputed = is_checkpointed(self.layers[0], hidden)
            if is_recomputed and self.lease.takes(0, beside=1):
                modes = torch.is_autocast_enabled(hidden.device.type), seeds[index] is None, *self.windows
                kind = modes, hidden.shape, hidden.dtype, *((x.shape, x.dtype, x.requires_grad) for _, _, x in weights)
                if kind not in _saved_bytes:
                    given = pytree.tree_leaves([hidden, calls[index], [x for _, _, x in weights]])
                    _saved_bytes[kind] = keeping.saved_by(partial(this, hidden), filter(torch.is_tensor, given))
                # A layer that is recomputed needs as much again, and its backward pass about the same.
                is_recomputed = not self.lease.takes(_saved_bytes[kind], beside=2 * _saved_bytes[kind])
            recomputed.append(is_recomputed)
            outputs.append(checkpointed(self.layers[0], this, hidden, is_kept=not is_recomputed))
        return outputs


def within(modules: Sequence[nn.Module], work: Callable[..., Any]) -> Callable[..., Any]:
    """`work` between FSDP2's hooks on these modules. Their weights are gathered once, however many passes it runs."""
    for module in reversed(modules):
        work = copies.Redirected(module, work, origins.serves_sharding)
    return work


def as_computed(module: nn.Module, is_sharded: bool) -> nn.Module:
    """Only inside the module's call has FSDP2 gathered its weights."""
    return copies.with_interfaces(local_module(module) if is_sharded else module)


def watch_router(router: nn.Module, index: int) -> Recorded:
    """The table in which this router, in the copy of a layer, will leave its logits."""
    state = vars(router)
    state.update(recorded={}, recorded_index=index)
    state["_forward_hooks"][0] = _record
    return state["recorded"]


def watch_routers(layer: nn.Module, outputs: dict[int, int]) -> list[Recorded]:
    """`outputs` has the place of each router's logits, by the router's place among the layer's modules."""
    parts = list(layer.modules())
    return [watch_router(parts[place], index) for place, index in outputs.items()]


def recorded_logits(routers: Sequence[Recorded]) -> list[Tensor]:
    return [table["logits"].flatten(end_dim=-2) for table in routers if table]  # PEFT may hold a spare


def _record(router: nn.Module, args: object, output: Outputs) -> None:
    router.recorded["logits"] = output[router.recorded_index]  # type: ignore[index, operator]


def is_checkpointed(layer: GradientCheckpointingLayer, hidden: Tensor) -> bool:
    return layer.training and layer.gradient_checkpointing and hidden.requires_grad


def checkpointed(
    layer: GradientCheckpointingLayer,
    run: Callable[[Tensor], Outputs],
    hidden: Tensor,
    replays: bool = False,
    is_kept: bool = False,
) -> Outputs:
    """`run` under the user's kind of checkpoint, minus what cannot apply: our noise needs no saved generator, and a
    selective policy cannot see inside a compiled layer."""
    if not is_checkpointed(layer, hidden):
        return run(hidden)
    configured = checkpoint = layer._gradient_checkpointing_func
    if isinstance(configured, partial):
        options = {name: value for name, value in configured.keywords.items() if name != "context_fn"}
        checkpoint = partial(configured.func, **options | {"preserve_rng_state": replays, "use_reentrant": False})
    hidden, *router_logits = run(hidden) if is_kept else checkpoint(run, hidden)
    if getattr(configured, "keywords", {}).get("use_reentrant", True):
        router_logits = [logits.detach() for logits in router_logits]  # stock records them with no gradient
    return hidden, *router_logits


class _Fork(torch.autograd.Function):
    """The weights for one pass, and for the passes after it. Their gradients are summed in one launch."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(weight.view_as(weight) for weight in weights * 2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = list(zip(gradients[: len(gradients) // 2], gradients[len(gradients) // 2 :], strict=True))
        if both := [(own, later) for own, later in pairs if own is not None and later is not None]:
            torch._foreach_add_(*map(list, zip(*both, strict=True)))
        return tuple(later if own is None else own for own, later in pairs)


@region("a decoder layer")
def _run_layers(
    steps: Sequence[tuple[interfaces.LayerForward, nn.Module, int | None]],
    rows: Rows,
    seeds: Tensor | None,
    hidden: Tensor,
    calls: Sequence[Call],
) -> Tensor:
    for index, ((forward, layer, window), (args, kwargs)) in enumerate(zip(steps, calls, strict=True)):
        seed = None if seeds is None else seeds[index]
        hidden = interfaces.run_layer(forward, layer, partial(rows.attend, window, seed), seed, (hidden, *args), kwargs)
    return hidden
