"""Packs the tokens of a single block's call, where the model around it has no packed layout."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from neuron_hf.backend import flash
from neuron_hf.backend.regions import region
from neuron_hf.backend.transfer import send
from neuron_hf.model import inspection, interfaces
from neuron_hf.shapes.plan import Plan
from neuron_hf.shapes.shape import MULTIPLE, Shape
from neuron_hf.training import layers
from neuron_hf.training.attention import Rows
from neuron_hf.training.deferred import filled, states_of
from neuron_hf.training.layout import PADDING, Span
from neuron_hf.training.passes import Dealer, Pass, Sequences
from neuron_hf.training.rows import padding, patterns
from neuron_hf.training.rows.calls import Arguments, LaidOut, Run, Shared
from neuron_hf.training.rows.patterns import Pattern
from neuron_hf.training.states import States

ROWS = "neuron_rows"  # among the arguments of a piece
_WINDOWS_A_ROW = 8


class Packing(NamedTuple):
    """Each pass is one piece."""

    passes: list[Pass]
    slots: Tensor  # of the caller's positions

    def holds(self, states: States | None) -> bool:
        size = self.passes[0].shape.tokens, len(self.passes)
        return states is not None and (states.size, len(states.pieces)) == size and states.slots.equal(self.slots)

    def states(self, values: Tensor) -> States:
        """What an earlier block left on the device in this layout stays there."""
        if self.holds(known := states_of(values)):
            return cast(States, known)
        tokens = torch.from_numpy(np.concatenate([each.placed.tokens for each in self.passes]))
        (used,), flat = (tokens != PADDING).nonzero(as_tuple=True), values.flatten(0, -2).as_subclass(Tensor)
        uploaded = States.uploaded(flat[tokens[used]], self.passes[0].shape.tokens, used, len(self.passes))
        return replace(uploaded, slots=self.slots)

    def arguments(self, given: Arguments, batch: tuple[int, ...], shared: Shared) -> list[Arguments]:
        def upload(name: str, tensor: Tensor) -> tuple[Tensor, ...]:
            tokens = (torch.from_numpy(each.placed.tokens.clip(0)) for each in self.passes)
            return send([padding.gathered(name, tensor, batch, own) for own in tokens])

        def piece(index: int, name: str, tensor: Tensor) -> Tensor:
            return shared.pieces(tensor, (name, self.slots.numpy().tobytes()), partial(upload, name, tensor))[index]

        return [padding.each_tensor(given, partial(piece, i)) | {ROWS: x.rows} for i, x in enumerate(self.passes)]


def lay_out(
    plan: Plan,
    shared: Shared,
    block: nn.Module,
    hidden: Tensor,
    arguments: Arguments,
    pattern: Pattern,
    routers: dict[int, int],
) -> LaidOut | None:
    """A kind of block that has once had another mask keeps to rows, so that it does not compile both ways in turn."""
    if type(block) in plan.kept_in_rows:
        return None
    batch, given = (1, *hidden.shape[:-1])[-2:], patterns.unmasked(arguments)
    mask, key = arguments.get(patterns.BOUNDARIES, arguments.get(padding.MASK)), (batch, pattern)
    if not any(mask is other and key == known for other, known, _ in shared.sequences):
        shared.sequences.append((mask, key, patterns.sequences_of(mask, *key, shared.real)))
    if (sequences := next(x for other, known, x in shared.sequences if mask is other and key == known)) is None:
        plan.kept_in_rows.add(type(block))
        return None
    plan.rows(sequences.longest)
    if not pattern.is_causal and flash.length_for(plan.shapes[-1].length) != plan.shapes[-1].length:
        return None
    is_text = pattern.is_causal and plan.text and plan.text.shapes[-1].length >= sequences.longest
    plans = _plans(plan.text if plan.text and is_text else plan, pattern)
    own = next(each for each in plans if each.shapes[0].length >= sequences.longest)

    shares = shared.may_repeat_images and shared.is_stock and not pattern.is_causal and not inspection.drops_out(block)
    layout = batch, *sequences.spans, cast(Any, sequences.unmasked).tobytes(), pattern.is_causal, shares
    packed = shared.packings.get(layout)
    if packed is None or (shares and not packed.holds(states_of(hidden))):
        sequences = _with_equal_ones_shared(sequences, hidden, given) if shares else sequences
        packed = shared.packings[layout] = _pack(own, sequences, pattern)
    run = partial(_run, block, routers, pattern)

    def others() -> list[tuple[Run, Arguments]]:
        one = sequences._replace(spans=[Span(0, 0, 1)], keys=None)
        return [(run, _pack(x, one, pattern).arguments(given, batch, Shared())[0]) for x in plans if x is not own]

    by_piece = packed.arguments(given, batch, shared)
    return LaidOut(packed.states(hidden), by_piece, run, others)


def _plans(plan: Plan, pattern: Pattern) -> list[Plan]:
    """Of one shape each, shortest first. Some layers of a tower attend within small windows of each image."""
    shape = plan.shapes[-1]
    whole = replace(plan, shapes=[shape], piece=shape.tokens, is_open=False, worst=[], least=[])
    if pattern.route != "boundaries" or shape.length == MULTIPLE:
        return [whole]
    return [replace(whole, shapes=[Shape(MULTIPLE, shape.tokens // MULTIPLE)], sequences=_WINDOWS_A_ROW), whole]


def _with_equal_ones_shared(sequences: Sequences, hidden: Tensor, arguments: Arguments) -> Sequences:
    """So an image that a batch shows several times goes through a tower once."""
    keys, unmasked = np.zeros(sequences.batch, np.uint64), torch.from_numpy(np.array(sequences.unmasked))
    others = padding.each_tensor(arguments, lambda name, x: padding.by_token(name, x, sequences.batch))
    parts = [filled(hidden).as_subclass(Tensor), unmasked, *filter(torch.is_tensor, pytree.tree_leaves(others))]
    rows = torch.cat([part.detach().reshape(*sequences.batch, -1).float() for part in parts], 2).numpy()
    for span in sequences.spans:
        span.of(keys)[:] = xxhash.xxh3_64_intdigest(span.of(rows).data)
    return sequences._replace(keys=keys)


def _pack(plan: Plan, sequences: Sequences, pattern: Pattern) -> Packing:
    passes = Dealer().passes(sequences, plan, None, pattern.is_eager)
    slots = np.full(math.prod(sequences.batch), PADDING)
    for index, each in enumerate(passes):
        slots = np.where(each.placed.slot_of == PADDING, slots, each.placed.slot_of + index * plan.piece)
    return Packing(passes, torch.from_numpy(slots))


def _run(
    block: nn.Module,
    routers: dict[int, int],
    pattern: Pattern,
    arguments: Arguments,
    seed: Tensor | None,
    hidden: Tensor,
) -> tuple[Tensor, ...]:
    module, rows = patterns.copy_of(block, pattern.route), (arguments := dict(arguments)).pop(ROWS)
    recorded = layers.watch_routers(module, routers)
    output = _run_block(interfaces.bare_forward(module), module, seed, hidden, rows, pattern, arguments)
    return output, *layers.recorded_logits(recorded)


@region("a packed block")
def _run_block(
    forward: interfaces.LayerForward,
    module: nn.Module,
    seed: Tensor | None,
    hidden: Tensor,
    rows: Rows,
    pattern: Pattern,
    arguments: Arguments,
) -> Tensor:
    def attend(*operands: Any, **options: Any) -> Tensor:
        return rows.attend(pattern.window, seed, *operands, **options)

    return patterns.call(forward, module, attend, seed, hidden, arguments, pattern.route)
