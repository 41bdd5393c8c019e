"""Runs one of a model's repeated blocks on the device, packed or padded to a planned shape, as one compiled program."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils import _pytree as pytree
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import output_capturing

from neuron_hf import log
from neuron_hf.backend import DEVICE
from neuron_hf.backend.transfer import upload
from neuron_hf.model import copies, inspection, interfaces, noise, shards, traceable_adapters, wrappers
from neuron_hf.model.inspection import Unsupported
from neuron_hf.model.recurrence import State, is_recurrent
from neuron_hf.shapes.plan import Plan
from neuron_hf.training import layers
from neuron_hf.training.deferred import deferred, filled
from neuron_hf.training.rows import in_rows, packing, padding, patterns, segments
from neuron_hf.training.rows.calls import Arguments, LaidOut, Run, Shared
from neuron_hf.training.states import States, prepare_sums, unhooked

# A model hands every block the caller's keywords. These concern the loss or the outputs.
_NOT_FOR_BLOCKS = frozenset({"num_items_in_batch", "shift_labels", "labels", "return_dict", "output_hidden_states"})
# These restate the mask, for kernels that we do not use. A convolution does read them.
_BOUNDARIES = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "max_seqlen"})

_verdicts: dict[tuple[object, ...], "_Verdict | Unsupported"] = {}
_compiled: set[tuple[object, ...]] = set()
_met_blind_pads: set[type] = set()  # these stay op by op, so that they do not compile both ways in turn


class _Verdict(NamedTuple):
    rows: padding.Verdict | None  # None for a block that takes no rows
    state: State | None  # of a recurrent block
    pattern: patterns.Pattern | None  # of one whose tokens can be packed


def call(
    plan: Plan, shared: Shared, block: GradientCheckpointingLayer, args: tuple[object, ...], kwargs: Arguments
) -> object:
    """Raises `Unsupported`, before anything has run, for a block that must see the caller's own shapes."""
    _inspect(block)
    hidden, given = _read(block, args, kwargs)
    arguments = padding.with_encoder_mask(block, padding.each_tensor(given, lambda _, x: x if x.is_cpu else x.cpu()))
    routers = _captured_routers(block)
    rows, state, pattern = _checked(block, hidden.size(-1), arguments, shared.is_never_masked)
    if "hidden_states" in _collected() and hidden.requires_grad:
        filled(hidden)
    if laid_out := pattern and packing.lay_out(plan, shared, block, hidden, arguments, pattern, routers):
        log.announce_once(f"{shards.own_class(block).__name__} runs on packed tokens")
    elif rows:
        if not rows.takes_blind_pads and (type(block) in _met_blind_pads or _has_blind_pads(arguments)):
            _met_blind_pads.add(type(block))
            raise Unsupported("padding changes its result")
        laid_out = in_rows.lay_out(plan, shared, block, hidden, arguments, rows.implied, state, routers)
    else:
        raise Unsupported("its sequences cannot be packed")
    states, forward = laid_out.states, partial(_forward, block, laid_out, bool(routers))
    traceable_adapters.draw_as_stock(block)
    outputs, *router_logits = copies.Redirected(block, forward)(states.pieces, laid_out.by_piece)

    result = deferred(States(outputs, states.slots), hidden.shape[:-1], outputs[0].dtype)
    for pieces in router_logits:  # their pieces have no spare slots at the end
        slots = states.slots - states.slots.clamp(min=0) // states.size * (states.size - len(pieces[0]))
        _collected()["router_logits"].append(deferred(States(pieces, slots), slots.shape, pieces[0].dtype))
    for hook in block._forward_hooks.values():
        if inspection.is_hook(hook, inspection.CAPTURING_HOOK):
            hook(block, (hidden,), result)
    return result if not rows or rows.extras is None else (result, *(name and given[name] for name in rows.extras))


def _inspect(block: nn.Module) -> None:
    if change := inspection.change_in(block, family=shards.own_class(block).__module__):
        raise Unsupported(change)
    if any(isinstance(part, FSDPModule) for part in block.modules() if part is not block):
        raise Unsupported("FSDP shards its parts one by one")
    if shards.split_size(block) > 1 or any(weight.device.type != DEVICE for weight in block.parameters()):
        raise Unsupported("its weights are not whole on this core")


def _read(block: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> tuple[Tensor, Arguments]:
    signature = inspect.signature(interfaces.bare_forward(block))
    _, first, *names = signature.parameters
    arguments = dict(zip([first, *names], args, strict=False)) | kwargs
    hidden = arguments.pop(first, None)
    dimensions = 2 if patterns.BOUNDARIES in arguments else 3
    if not (isinstance(hidden, Tensor) and hidden.is_cpu and hidden.ndim == dimensions and hidden.numel()):
        raise Unsupported("it does not take rows of hidden states")
    arguments = {name: None for name in names if name in (padding.MASK, padding.ENCODER_MASK)} | arguments
    for name in _NOT_FOR_BLOCKS if is_recurrent(block) else _NOT_FOR_BLOCKS | _BOUNDARIES:
        if name not in names:
            arguments.pop(name, None)
    for name, value in patterns.unmasked(arguments).items() if dimensions == 2 else arguments.items():
        for leaf in pytree.tree_leaves(value):
            if isinstance(leaf, Tensor):
                padding.axes_of(name, leaf)
            elif leaf is not None and not isinstance(leaf, bool | int | float | str):
                raise Unsupported(f"it is given a {type(leaf).__name__}")
    return hidden, arguments


def _has_blind_pads(arguments: Arguments) -> bool:
    return not padding.visible(arguments[padding.MASK]).any(3).all()


def _collected() -> dict[str, list[Tensor]]:
    """The outputs that Transformers is gathering by its hooks."""
    return output_capturing._active_collector.get() or {}


def _captured_routers(block: nn.Module) -> dict[int, int]:
    """By a router's place among the block's modules, the place of its logits among its outputs."""
    wanted, found = _collected(), {}
    for place, part in enumerate(block.modules()) if wanted else ():
        for hook in part._forward_hooks.values():
            settings = (
                inspect.getclosurevars(hook).nonlocals if inspection.is_hook(hook, inspection.CAPTURING_HOOK) else {}
            )
            if (key := settings.get("key")) == "router_logits" and key in wanted:
                found[place] = settings["index"]
            elif key in wanted and (part is not block or key != "hidden_states"):
                raise Unsupported(f"its {key} are asked for")
    return found


def _kind(arguments: Mapping[str, object]) -> tuple[object, ...]:
    described = padding.each_tensor(arguments, lambda _, tensor: (tensor.ndim, tensor.is_floating_point()))
    return tuple(map(repr, sorted(described.items())))


def _checked(block: nn.Module, width: int, arguments: Arguments, may_omit_mask: bool) -> _Verdict:
    parts = tuple(
        (shards.own_class(part), *map(vars(part).get, ("is_causal", "sliding_window"))) for part in block.modules()
    )
    configs = [vars(part)["config"] for part in block.modules() if "config" in vars(part)]
    key = parts, _kind(arguments), may_omit_mask, *map(id, configs), *(x._attn_implementation for x in configs)
    if key not in _verdicts:
        try:
            _verdicts[key] = _check(block, width, arguments, may_omit_mask)
        except Unsupported as reason:
            _verdicts[key] = Unsupported(*reason.args)
    if isinstance(verdict := _verdicts[key], Unsupported):
        raise Unsupported(*verdict.args)
    return verdict


def _check(block: nn.Module, width: int, arguments: Arguments, may_omit_mask: bool) -> _Verdict:
    rows = None if patterns.BOUNDARIES in arguments else padding.check(block, width, arguments, may_omit_mask)
    if is_recurrent(block):
        return _Verdict(rows, segments.check(block, width, arguments), None)
    may_pack = rows is None or padding.MASK in arguments
    return _Verdict(rows, None, patterns.check(block, width, arguments) if may_pack else None)


def _forward(
    block: GradientCheckpointingLayer,
    laid_out: LaidOut,
    has_routers: bool,
    pieces: tuple[Tensor, ...],
    by_piece: list[Arguments],
) -> list[tuple[Tensor, ...]]:
    """Between the block's hooks, where FSDP2 has gathered its weights. The pieces of each of its outputs."""
    drops = inspection.drops_out(block)
    if drops:
        noise.self_test()
    trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in block.parameters())
    # Whether its input needs a gradient would otherwise make the first block a program of its own.
    pieces = tuple(x.detach().requires_grad_() if trains and not x.requires_grad else x for x in pieces)
    prepare_sums(*block.parameters(), also_apart=packing.ROWS in by_piece[0])

    key = _variant(block, pieces[0], by_piece[0], has_routers)
    if key not in _compiled:
        _compiled.add(key)
        for other, arguments in laid_out.others():
            seed = upload(torch.zeros(2, dtype=torch.int32)) if drops else None
            _warm_up(other, _like(arguments, by_piece[0]), seed, pieces[0])

    seeds = upload(noise.draw_seeds(len(pieces))) if drops else [None] * len(pieces)
    outputs = []
    for hidden, arguments, seed in zip(pieces, by_piece, seeds, strict=True):
        outputs.append(layers.checkpointed(block, partial(laid_out.run, arguments, seed), hidden, replays=True))
    return list(zip(*outputs, strict=True))


def _variant(block: nn.Module, hidden: Tensor, arguments: Arguments, has_routers: bool) -> tuple[object, ...]:
    """What makes a call another program, beside the length of its rows."""
    weights = tuple((weight.shape, weight.dtype, weight.requires_grad) for weight in block.parameters())
    adapters = wrappers.adapters_in_use(block)
    modes = block.training, torch.is_grad_enabled(), torch.is_autocast_enabled(DEVICE), hidden.requires_grad
    return (
        type(block),
        weights,
        adapters,
        *modes,
        hidden.shape,
        hidden.dtype,
        _kind(arguments | {packing.ROWS: packing.ROWS in arguments}),
        has_routers,
    )


def _like(arguments: Arguments, model: Arguments) -> Arguments:
    """FSDP2 has cast the real call's."""

    def like(leaf: object, real: object) -> object:
        return leaf.to(real.dtype).requires_grad_(real.requires_grad) if isinstance(leaf, Tensor) else leaf  # type: ignore[attr-defined]

    return pytree.tree_map(like, arguments, model)


def _warm_up(run: Run, arguments: Arguments, seed: Tensor | None, like: Tensor) -> None:
    """No gradient reaches a weight, so none of its hooks fires."""
    hidden = like.detach().requires_grad_(like.requires_grad)
    with unhooked():
        output = run(arguments, seed, hidden)[0]
    if hidden.requires_grad and output.requires_grad:
        torch.autograd.grad(output, hidden, output.detach())
