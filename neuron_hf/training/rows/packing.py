"""Packs the tokens of a single block's call, where the model around it has no packed layout.

The model's own code has embedded the caller's rows and built their mask. The sequences are read back from that mask.
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from neuron_hf.backend import flash
from neuron_hf.backend.regions import region
from neuron_hf.backend.transfer import send
from neuron_hf.model import copies, interfaces, miniature, self_check, watching
from neuron_hf.model.inspection import Unsupported
from neuron_hf.shapes.plan import Plan
from neuron_hf.training.attention import Rows
from neuron_hf.training.deferred import filled, states_of
from neuron_hf.training.layout import PADDING, Span
from neuron_hf.training.passes import Dealer, Pass, Sequences
from neuron_hf.training.rows import padding
from neuron_hf.training.states import States

ROWS = "neuron_rows"  # among the arguments of a piece

Arguments = dict[str, Any]


class Pattern(NamedTuple):
    """How a block attends."""

    is_causal: bool
    window: int | None
    is_eager: bool
    drops_keywords: bool = False


class Packing(NamedTuple):
    """Each pass is one piece."""

    passes: list[Pass]
    slots: Tensor  # of the caller's positions

    def states(self, values: Tensor) -> States:
        """Of [rows, length, width]. What an earlier block left on the device in this layout stays there."""
        size, known = self.passes[0].shape.tokens, states_of(values)
        if known and (known.size, len(known.pieces)) == (size, len(self.passes)) and known.slots.equal(self.slots):
            return known
        tokens = torch.from_numpy(np.concatenate([each.placed.tokens for each in self.passes]))
        (used,), flat = (tokens != PADDING).nonzero(as_tuple=True), values.flatten(0, 1).as_subclass(Tensor)
        return replace(States.uploaded(flat[tokens[used]], size, used, len(self.passes)), slots=self.slots)

    def pieces(self, name: str, tensor: Tensor, batch: tuple[int, ...]) -> tuple[Tensor, ...]:
        return send([_laid_out(name, tensor, batch, torch.from_numpy(x.placed.tokens.clip(0))) for x in self.passes])


def check(block: nn.Module, width: int, arguments: Arguments) -> Pattern | None:
    """None unless a host copy gives for shuffled tokens, with our attention, what it gives for padded rows."""
    return _check(block, width, arguments, False) or _check(block, width, arguments, True)


def _check(block: nn.Module, width: int, arguments: Arguments, drops_keywords: bool) -> Pattern | None:
    generator, found = torch.Generator().manual_seed(0), set[Pattern]()
    mask, order = self_check.rows_and_order(generator)
    watch = watching.TokenWiseOps(len(order), [])

    def attend(module: Any, *operands: Tensor, **options: Any) -> Tensor:
        is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
        pattern = Pattern(bool(is_causal), options.get("sliding_window") or None, is_eager, drops_keywords)
        found.add(pattern)
        watch.in_layer = False
        output = self_check.attend(order, None, is_eager, *operands, **options | {"is_causal": is_causal})
        watch.in_layer = True
        return output

    with miniature.on_host(), torch.random.fork_rng(devices=[]):
        try:
            configs = [vars(part)["config"] for part in block.modules() if "config" in vars(part)]
            is_eager, stock = configs[0]._attn_implementation == "eager", padding.on_host(block, generator)
            given = padding.example(arguments | {padding.MASK: None}, {"b": 2, "q": mask.size(1)}, generator)
            hidden, forward = torch.randn(*mask.shape, width, generator=generator), interfaces.bare_forward(stock)
            packed = padding.each_tensor(given, lambda name, tensor: _laid_out(name, tensor, mask.shape, order))
            copy, watch.in_layer = copies.with_interfaces(stock, settings=interfaces.ATTENTION), True
            with watch:
                ours = _call(forward, copy, attend, None, hidden.flatten(0, 1)[order], packed, drops_keywords)[None]
            (pattern,) = found
            visible = _visible(mask != 0, torch.zeros_like(mask), pattern._replace(window=None))[:, None]
            bias = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
            expected = forward(stock, hidden, **given | {padding.MASK: bias}).flatten(0, 1)[order][None]
            agrees = self_check.agree(ours, expected, outliers=1)
        except (Unsupported, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            return None
    return pattern if agrees and (pattern.is_causal or not pattern.window) else None


def sequences_of(mask: Tensor | None, batch: torch.Size, pattern: Pattern, real: Tensor | None) -> Sequences | None:
    """None unless the mask is one of sequences that attend in this pattern. Only `real` tokens are read, if given."""
    unmasked, owners = torch.ones(batch, dtype=torch.bool), torch.zeros(batch, dtype=torch.long)
    if mask is None:
        if pattern.window and pattern.window < batch[1]:
            return None
    elif mask.shape[1:] != (1, batch[1], batch[1]) or mask.requires_grad:
        return None
    else:
        visible = (mask == 0 if mask.is_floating_point() else mask != 0)[:, 0].expand(batch[0], -1, -1)
        unmasked = visible.diagonal(dim1=1, dim2=2)
        owners = ((unmasked & ~visible.tril(-1).any(2)).cumsum(1) - 1).clamp(min=0)
        is_biased = mask.is_floating_point() and ((mask != 0) & (mask > -1e4)).any()
        if is_biased or not visible.equal(_visible(unmasked, owners, pattern)):
            return None
    skips = pattern.is_causal and real is not None and real.shape == batch and unmasked.equal(real != 0)
    if pattern.is_eager and mask is not None and not skips and not visible.any(2).all():
        return None  # padding that sees no token attends to every position there
    spans = []
    for row, own in enumerate(owners.numpy()):
        kept = np.flatnonzero(unmasked[row]) if skips else np.arange(batch[1])
        cuts = [kept[0], *np.flatnonzero(np.diff(own)) + 1, kept[-1] + 1] if len(kept) else []
        spans += [Span(row, int(start), int(stop)) for start, stop in pairwise(cuts)]
    return Sequences(spans, tuple(batch), None, (), unmasked.numpy(), pattern.is_causal)


def with_equal_rows_shared(sequences: Sequences, hidden: Tensor, arguments: Arguments) -> Sequences:
    """So an image that several rows of a batch show goes through a tower once."""
    keys, unmasked = np.empty(sequences.batch, np.uint64), torch.from_numpy(np.array(sequences.unmasked))
    others = padding.each_tensor(arguments, lambda name, x: _by_token(name, x, sequences.batch))
    parts = [filled(hidden).as_subclass(Tensor), unmasked, *filter(torch.is_tensor, pytree.tree_leaves(others))]
    for row in range(len(keys)):
        own = torch.cat([part.detach().reshape(len(keys), -1)[row].double() for part in parts])
        keys[row] = xxhash.xxh3_64_intdigest(own.numpy().data)
    return sequences._replace(keys=keys) if len(sequences.spans) == len(keys) else sequences


def pack(plan: Plan, sequences: Sequences, caps_scores: bool) -> Packing | None:
    size, _ = plan.rows(sequences.batch[1])
    if not sequences.is_causal and flash.length_for(plan.shapes[-1].length) != plan.shapes[-1].length:
        return None
    own = replace(plan, shapes=plan.shapes[-1:], piece=size, is_open=False, worst=[], least=[])
    passes, slots = Dealer().passes(sequences, own, None, caps_scores), np.full(math.prod(sequences.batch), PADDING)
    for index, each in enumerate(passes):
        slots = np.where(each.placed.slot_of == PADDING, slots, each.placed.slot_of + index * size)
    return Packing(passes, torch.from_numpy(slots))


@region("a packed block")
def run(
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

    return _call(forward, module, attend, seed, hidden, arguments, pattern.drops_keywords)


def _call(
    forward: interfaces.LayerForward,
    module: nn.Module,
    attend: interfaces.Attend,
    seed: Tensor | None,
    hidden: Tensor,
    arguments: Arguments,
    drops_keywords: bool,
) -> Tensor:
    with interfaces.dropout_from(seed):
        given = arguments | {padding.MASK if drops_keywords else "neuron_attend": attend}
        return forward(module, hidden[None], **given).squeeze(0)


def _visible(unmasked: Tensor, owners: Tensor, pattern: Pattern) -> Tensor:
    visible = (owners[:, :, None] == owners[:, None]) & unmasked[:, None]
    return visible.tril().triu(1 - (pattern.window or owners.size(1))) if pattern.is_causal else visible


def _by_token(name: str, tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if (axis := padding.axes_of(name, tensor).find("bq")) < 0:
        raise Unsupported(f"its argument `{name}` is not one for each token")
    tensor = tensor.movedim((axis, axis + 1), (0, 1))
    return tensor.expand(*batch, *tensor.shape[2:]).flatten(0, 1)


def _laid_out(name: str, tensor: Tensor, batch: tuple[int, ...], tokens: Tensor) -> Tensor:
    axis = padding.axes_of(name, tensor).find("bq")
    return _by_token(name, tensor, batch)[tokens][None].movedim((0, 1), (axis, axis + 1)).contiguous()
