"""Runs one of a model's repeated blocks on the device, packed or padded to a planned shape, as one compiled program."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import output_capturing

from neuron_hf import log
from neuron_hf.backend import DEVICE
from neuron_hf.backend.regions import region
from neuron_hf.backend.transfer import send, upload
from neuron_hf.model import copies, inspection, interfaces, noise, shards, traceable_adapters, wrappers
from neuron_hf.model.inspection import Unsupported
from neuron_hf.model.recurrence import State, is_recurrent
from neuron_hf.shapes.plan import Plan
from neuron_hf.training import layers
from neuron_hf.training.deferred import deferred, filled, states_of
from neuron_hf.training.passes import Sequences
from neuron_hf.training.rows import packing, padding, segments
from neuron_hf.training.rows.arrangement import Arrangement
from neuron_hf.training.states import States, prepare_sums, unhooked

# A model hands every block the caller's keywords. These concern the loss or the outputs.
_NOT_FOR_BLOCKS = frozenset({"num_items_in_batch", "shift_labels", "labels", "return_dict", "output_hidden_states"})
# These restate the mask, for kernels that we do not use. A convolution does read them.
_BOUNDARIES = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"})
_ENCODER = "encoder_hidden_states"

_verdicts: dict[tuple[object, ...], "_Verdict | Unsupported"] = {}
_tuple_lengths: dict[type, int] = {}  # of what a class of block returns; 0 for a bare tensor
_compiled: set[tuple[object, ...]] = set()

Arguments = dict[str, object]
Run = Callable[[Arguments, Tensor | None, Tensor], tuple[Tensor, ...]]  # on a piece: arguments, seed and hidden states


class _Verdict(NamedTuple):
    implied: padding.Implied | None
    state: State | None  # of a recurrent block that can run in segments
    pattern: packing.Pattern | None  # of one whose tokens can be packed


@dataclass
class Shared:
    """What the blocks of one call of a model have in common."""

    is_stock: bool = False  # then no code of the script's sees what passes between them
    is_never_masked: bool = False  # then a missing mask may stay missing, which the flash kernel needs
    real: Tensor | None = None  # the call's mask, if nothing is read at the positions that it hides
    repeats_images: bool = False
    uploads: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    masks: dict[tuple[object, ...], Tensor | None] = field(default_factory=dict)
    sequences: list[tuple[Tensor | None, object, Sequences | None]] = field(default_factory=list)  # by their mask
    packings: dict[object, packing.Packing | None] = field(default_factory=dict)

    def afresh(self) -> "Shared":
        return Shared(self.is_stock, self.is_never_masked, self.real, self.repeats_images)


def call(
    plan: Plan, shared: Shared, block: GradientCheckpointingLayer, args: tuple[object, ...], kwargs: Arguments
) -> object:
    """Raises `Unsupported`, before anything has run, for a block that must see the caller's own shapes."""
    _inspect(block)
    hidden, arguments = _read(block, args, kwargs)
    routers = _captured_routers(block)
    verdict = _checked(block, hidden.size(-1), arguments, shared.is_never_masked)
    if "hidden_states" in _collected() and hidden.requires_grad:
        filled(hidden)
    forward: Callable[..., object]
    if verdict.pattern and (packed := _packing(plan, shared, block, hidden, arguments, verdict.pattern)):
        log.announce_once(f"{shards.own_class(block).__name__} runs on packed tokens")
        states, by_piece = packed.states(hidden), _packed_arguments(arguments, packed, hidden.shape[:2], shared.uploads)
        forward = partial(_forward, block, partial(_run_packed, block, routers, verdict.pattern), list, routers)
    else:
        states, by_piece, forward = _in_rows(plan, shared, block, hidden, arguments, verdict, routers)
    traceable_adapters.draw_as_stock(block)
    outputs, *router_logits = copies.Redirected(block, forward)(states.pieces, by_piece)

    result = deferred(States(outputs, states.slots), hidden.shape[:2], outputs[0].dtype)
    for pieces in router_logits:  # their pieces have no spare slots at the end
        slots = states.slots - states.slots.clamp(min=0) // states.size * (states.size - len(pieces[0]))
        _collected()["router_logits"].append(deferred(States(pieces, slots), slots.shape, pieces[0].dtype))
    for hook in block._forward_hooks.values():
        if inspection.is_hook(hook, inspection.CAPTURING_HOOK):
            hook(block, (hidden,), result)
    return (result, *[None] * (extra - 1)) if (extra := _tuple_lengths.get(shards.own_class(block))) else result


def _packing(
    plan: Plan, shared: Shared, block: nn.Module, hidden: Tensor, arguments: Arguments, pattern: packing.Pattern
) -> packing.Packing | None:
    """A kind of block that has once had another mask keeps to rows, so that it does not compile both ways in turn."""
    mask, key = cast(Tensor | None, arguments[padding.MASK]), (hidden.shape[:2], pattern)
    if type(block) in plan.kept_in_rows:
        return None
    if not any(mask is other and key == known for other, known, _ in shared.sequences):
        shared.sequences.append((mask, key, packing.sequences_of(mask, *key, shared.real)))
    if (sequences := next(x for other, known, x in shared.sequences if mask is other and key == known)) is None:
        plan.kept_in_rows.add(type(block))
        return None
    layout = sequences.batch, *sequences.spans, cast(Any, sequences.unmasked).tobytes(), pattern.is_causal
    latest, known = shared.packings.get(layout), states_of(hidden)
    if not (shared.repeats_images and shared.is_stock) or pattern.is_causal:
        shared.packings[layout] = latest or packing.pack(plan, sequences, pattern.is_eager)
    elif inspection.drops_out(block):
        return packing.pack(plan, sequences, pattern.is_eager)
    elif not (latest and known and known.slots.equal(latest.slots)):
        sequences = packing.with_equal_rows_shared(sequences, hidden, arguments | {padding.MASK: None})
        shared.packings[layout] = packing.pack(plan, sequences, pattern.is_eager)
    return shared.packings[layout]


def _packed_arguments(
    arguments: Arguments, packed: packing.Packing, batch: torch.Size, known: WeakIdKeyDictionary
) -> list[Arguments]:
    def piece(index: int, name: str, tensor: Tensor) -> Tensor:
        key = name, packed.slots.numpy().tobytes(), *_version(tensor)
        if key not in (of_tensor := known.setdefault(tensor, {})):
            of_tensor[key] = packed.pieces(name, tensor, batch)
        return of_tensor[key][index]

    return [
        padding.each_tensor(arguments | {padding.MASK: None}, partial(piece, index)) | {packing.ROWS: each.rows}
        for index, each in enumerate(packed.passes)
    ]


def _version(tensor: Tensor) -> tuple[object, ...]:
    return torch.is_grad_enabled(), None if tensor.is_inference() else tensor._version


def _in_rows(
    plan: Plan,
    shared: Shared,
    block: GradientCheckpointingLayer,
    hidden: Tensor,
    arguments: Arguments,
    verdict: _Verdict,
    routers: dict[int, int],
) -> tuple[States, list[Arguments], Callable[..., object]]:
    implied, state, _ = verdict
    if state is None and is_recurrent(block):
        log.announce_once(f"{shards.own_class(block).__name__} is not compiled: it cannot go on from a carried state")
    if implied is not None:
        key = implied, hidden.size(1)
        if key not in shared.masks:
            shared.masks[key] = padding.implied_mask(*key)
        arguments[padding.MASK] = shared.masks[key]

    encoded = cast(Tensor | None, arguments.get(_ENCODER))
    real = {"b": len(hidden), "q": hidden.size(1), "k": hidden.size(1), "e": 0 if encoded is None else encoded.size(1)}
    size, length = plan.rows(max(real["q"], real["e"]))
    lengths = plan.row_lengths if encoded is None else plan.row_lengths[-1:]  # or each pair of them is a program
    arrangement = Arrangement(real["b"], real["q"], size, length if length in lengths else lengths[-1])
    by_piece, run = _uploaded(arguments, real, arrangement, shared.uploads), partial(_run_rows, block, routers, state)

    def other_calls() -> list[tuple[Run, Arguments]]:
        one, least = padding.smallest(arguments), dict.fromkeys("bqke", 1)
        others = [Arrangement(1, 1, size, other) for other in lengths if other != arrangement.padded_length]
        return [(partial(run, each), _uploaded(one, least, each, WeakIdKeyDictionary())[0]) for each in others]

    return (
        arrangement.states(hidden),
        by_piece,
        partial(_forward, block, partial(run, arrangement), other_calls, routers),
    )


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
    if not (isinstance(hidden, Tensor) and hidden.is_cpu and hidden.ndim == 3 and hidden.numel()):
        raise Unsupported("it does not take rows of hidden states")
    if padding.MASK in names:
        arguments.setdefault(padding.MASK, None)
    for name in _NOT_FOR_BLOCKS if is_recurrent(block) else _NOT_FOR_BLOCKS | _BOUNDARIES:
        if name not in names:
            arguments.pop(name, None)
    for name, value in arguments.items():
        for leaf in pytree.tree_leaves(value):
            if isinstance(leaf, Tensor):
                padding.axes_of(name, leaf)
            elif leaf is not None and not isinstance(leaf, bool | int | float | str):
                raise Unsupported(f"it is given a {type(leaf).__name__}")
    return hidden, padding.each_tensor(arguments, lambda _, tensor: tensor if tensor.is_cpu else tensor.cpu())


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
            implied = padding.check(block, width, arguments, may_omit_mask)
            state = segments.check(block, width, arguments) if is_recurrent(block) else None
            may_pack = padding.MASK in arguments and not is_recurrent(block)
            _verdicts[key] = _Verdict(implied, state, packing.check(block, width, arguments) if may_pack else None)
        except Unsupported as reason:
            _verdicts[key] = Unsupported(*reason.args)
    if isinstance(verdict := _verdicts[key], Unsupported):
        raise Unsupported(*verdict.args)
    return verdict


def _uploaded(
    arguments: Arguments, real: padding.Sizes, arrangement: Arrangement, known: WeakIdKeyDictionary
) -> list[Arguments]:
    """For each piece. All blocks get the same masks and positions, which cross only once."""
    sizes = {"b": arrangement.pieces * arrangement.rows_a_piece} | dict.fromkeys("qke", arrangement.padded_length)

    def pieces(name: str, tensor: Tensor) -> tuple[Tensor, ...]:
        key = name, arrangement, *_version(tensor)
        if key not in (of_tensor := known.setdefault(tensor, {})):
            whole, axis = padding.padded(name, tensor, real, sizes), padding.axes_of(name, tensor).find("b")
            of_tensor[key] = (
                send([whole]) * arrangement.pieces if axis < 0 else send(whole.split(arrangement.rows_a_piece, axis))
            )
        return of_tensor[key]

    return [
        padding.each_tensor(arguments, lambda name, tensor, index=index: pieces(name, tensor)[index])  # type: ignore[misc]
        for index in range(arrangement.pieces)
    ]


def _forward(
    block: GradientCheckpointingLayer,
    run: Run,
    other_calls: Callable[[], list[tuple[Run, Arguments]]],
    routers: dict[int, int],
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

    key = _variant(block, pieces[0], by_piece[0], routers)
    if key not in _compiled:
        _compiled.add(key)
        for other, arguments in other_calls():
            seed = upload(torch.zeros(2, dtype=torch.int32)) if drops else None
            _warm_up(partial(other, _like(arguments, by_piece[0]), seed), pieces[0])

    seeds = upload(noise.draw_seeds(len(pieces))) if drops else [None] * len(pieces)
    outputs = []
    for hidden, arguments, seed in zip(pieces, by_piece, seeds, strict=True):
        outputs.append(layers.checkpointed(block, partial(run, arguments, seed), hidden, replays=True))
    return list(zip(*outputs, strict=True))


def _watched(module: nn.Module, routers: dict[int, int]) -> list[layers.Recorded]:
    parts = list(module.modules())
    return [layers.watch_router(parts[place], index) for place, index in routers.items()]


def _run_rows(
    block: nn.Module,
    routers: dict[int, int],
    state: State | None,
    shape: Arrangement,
    arguments: Arguments,
    seed: Tensor | None,
    hidden: Tensor,
) -> tuple[Tensor, ...]:
    recorded = _watched(module := copies.with_interfaces(block, settings=interfaces.experts_settings(block)), routers)
    forward, rows = interfaces.bare_forward(module), (shape.rows_a_piece, shape.padded_length)
    if state is not None:
        output, length, logits = segments.run(forward, module, seed, hidden, rows, arguments, state, recorded)
    else:
        runner = _rows_of if is_recurrent(block) else _run_block  # a scan would be unrolled into the graph
        output, length = runner(forward, module, seed, hidden, rows, arguments)
        logits = [table["logits"].flatten(end_dim=-2) for table in recorded]
    _tuple_lengths[type(module)] = length
    return output, *logits


def _run_packed(
    block: nn.Module,
    routers: dict[int, int],
    pattern: packing.Pattern,
    arguments: Arguments,
    seed: Tensor | None,
    hidden: Tensor,
) -> tuple[Tensor, ...]:
    module = copies.with_interfaces(block, settings=interfaces.ATTENTION | interfaces.experts_settings(block))
    recorded, rows = _watched(module, routers), (arguments := dict(arguments)).pop(packing.ROWS)
    output = packing.run(interfaces.bare_forward(module), module, seed, hidden, cast(Any, rows), pattern, arguments)
    return output, *(table["logits"].flatten(end_dim=-2) for table in recorded)


def _variant(block: nn.Module, hidden: Tensor, arguments: Arguments, routers: dict[int, int]) -> tuple[object, ...]:
    """What makes a call another program, beside the length of its rows."""
    weights = tuple((weight.shape, weight.dtype, weight.requires_grad) for weight in block.parameters())
    adapters = wrappers.adapters_in_use(block)
    modes = block.training, torch.is_grad_enabled(), torch.is_autocast_enabled(DEVICE), hidden.requires_grad
    return type(block), weights, adapters, *modes, hidden.shape, hidden.dtype, _kind(arguments), bool(routers)


def _like(arguments: Arguments, model: Arguments) -> Arguments:
    """FSDP2 has cast the real call's."""

    def like(leaf: object, real: object) -> object:
        return leaf.to(real.dtype).requires_grad_(real.requires_grad) if isinstance(leaf, Tensor) else leaf  # type: ignore[attr-defined]

    return pytree.tree_map(like, arguments, model)


def _warm_up(run: Callable[[Tensor], tuple[Tensor, ...]], like: Tensor) -> None:
    """No gradient reaches a weight, so none of its hooks fires."""
    hidden = like.detach().requires_grad_(like.requires_grad)
    with unhooked():
        output = run(hidden)[0]
    if hidden.requires_grad and output.requires_grad:
        torch.autograd.grad(output, hidden, output.detach())


def _rows_of(
    forward: interfaces.LayerForward,
    module: nn.Module,
    seed: Tensor | None,
    hidden: Tensor,
    rows: tuple[int, int],
    arguments: Arguments,
) -> tuple[Tensor, int]:
    """The output in the slots of the input, and the length of the tuple that it came in, if any."""
    used = rows[0] * rows[1]
    with interfaces.dropout_from(seed):
        output = forward(module, hidden[:used].view(*rows, -1), **arguments)
    flat = (output[0] if isinstance(output, tuple) else output).flatten(0, 1)
    flat = flat if used == len(hidden) else nn.functional.pad(flat, (0, 0, 0, len(hidden) - used))
    return flat, len(output) if isinstance(output, tuple) else 0


_run_block = region("a block of the row layout")(_rows_of)
