"""Finds out how a block attends, and reads a call's sequences back from the mask that the model has built for it."""

from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuron_hf.model import copies, interfaces, miniature, self_check, watching
from neuron_hf.model.inspection import Unsupported
from neuron_hf.training.layout import Span
from neuron_hf.training.passes import Sequences
from neuron_hf.training.rows import padding
from neuron_hf.training.rows.calls import Arguments

BOUNDARIES = "cu_seqlens"  # in the place of a mask, where a tower lays the patches of all images end to end

# How our `attend` reaches a block's attention. Some blocks drop their keywords, and pass on only their mask.
Route = Literal["keywords", "mask", "boundaries"]


class Pattern(NamedTuple):
    is_causal: bool
    window: int | None
    is_eager: bool
    route: Route = "keywords"


def check(block: nn.Module, width: int, arguments: Arguments) -> Pattern | None:
    """None unless a host copy gives for shuffled tokens, with our attention, what it gives for the caller's layout."""
    routes: list[Route] = ["boundaries"] if BOUNDARIES in arguments else ["keywords", "mask"]
    return next(filter(None, (_check(block, width, arguments, route) for route in routes)), None)


def _check(block: nn.Module, width: int, arguments: Arguments, route: Route) -> Pattern | None:
    generator, found = torch.Generator().manual_seed(0), set[Pattern]()
    mask, order = self_check.rows_and_order(generator)
    watch, is_eager = watching.TokenWiseOps(len(order), []), padding.is_eager(block)

    def attend(module: Any, *operands: Tensor, **options: Any) -> Tensor:
        is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
        found.add(Pattern(bool(is_causal), options.get("sliding_window") or None, is_eager, route))
        options = {name: value for name, value in options.items() if not name.startswith("cu_seq_lens")}
        watch.in_layer = False
        output = self_check.attend(order, None, is_eager, *operands, **options | {"is_causal": is_causal})
        watch.in_layer = True
        return output

    batch = (1, mask.numel()) if route == "boundaries" else tuple(mask.shape)
    with miniature.on_host(), torch.random.fork_rng(devices=[]):
        try:
            stock, hidden = padding.on_host(block, generator), torch.randn(*batch, width, generator=generator)
            given = padding.example(unmasked(arguments), dict(zip("bq", batch, strict=True)), generator)
            packed = padding.each_tensor(given, lambda name, tensor: padding.gathered(name, tensor, batch, order))
            forward, copy, watch.in_layer = interfaces.bare_forward(stock), copy_of(stock, route), True
            with watch:
                ours = call(forward, copy, attend, None, hidden.flatten(0, 1)[order], packed, route)
            (pattern,) = found
            if route == "boundaries":  # the first row's padding is one more image
                cuts = torch.tensor([0, int(order.min()), mask.size(1), mask.numel()], dtype=torch.int32)
                expected = forward(stock, hidden[0], **given | {BOUNDARIES: cuts})[order]
            else:
                visible = _visible(mask != 0, torch.zeros_like(mask), pattern._replace(window=None))[:, None]
                bias = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
                expected = interfaces.hidden_of(forward(stock, hidden, **given | {padding.MASK: bias}))
                expected = expected.flatten(0, 1)[order]
            agrees = self_check.agree(ours, expected, outliers=1)
        except (Unsupported, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            return None
    return pattern if agrees and (pattern.is_causal or not pattern.window) else None


def unmasked(arguments: Arguments) -> Arguments:
    """Without what says where the sequences lie."""
    return arguments | {BOUNDARIES if BOUNDARIES in arguments else padding.MASK: None}


def copy_of(block: nn.Module, route: Route) -> nn.Module:
    attention = interfaces.UNSPLIT_ATTENTION if route == "boundaries" else interfaces.ATTENTION
    return copies.with_interfaces(block, settings=attention | interfaces.experts_settings(block))


def call(
    forward: interfaces.LayerForward,
    module: nn.Module,
    attend: interfaces.Attend,
    seed: Tensor | None,
    hidden: Tensor,
    arguments: Arguments,
    route: Route,
) -> Tensor:
    """On [slots, width]."""
    given = arguments | {padding.MASK if route == "mask" else "neuron_attend": attend}
    with interfaces.dropout_from(seed):
        if route == "boundaries":  # it only hands these on, for a kernel that we do not use
            return forward(module, hidden, **given | {BOUNDARIES: hidden.new_zeros(2).int(), "max_seqlen": 1})
        return interfaces.hidden_of(forward(module, hidden[None], **given)).squeeze(0)


def sequences_of(
    mask: Tensor | None, batch: tuple[int, ...], pattern: Pattern, real: Tensor | None
) -> Sequences | None:
    """None unless the mask is one of sequences that attend in this pattern. Only `real` tokens are read, if given."""
    unmasked, owners = torch.ones(batch, dtype=torch.bool), torch.zeros(batch, dtype=torch.long)
    if mask is None:
        if pattern.window and pattern.window < batch[1]:
            return None
    elif pattern.route == "boundaries":
        if mask[0] != 0 or mask[-1] != batch[1] or pattern.window:
            return None
        owners[0] = torch.bucketize(torch.arange(batch[1]), mask.long(), right=True)
    elif mask.shape[1:] != (1, batch[1], batch[1]) or mask.requires_grad:
        return None
    else:
        visible = padding.visible(mask)[:, 0].expand(batch[0], -1, -1)
        unmasked = visible.diagonal(dim1=1, dim2=2)
        owners = ((unmasked & ~visible.tril(-1).any(2)).cumsum(1) - 1).clamp(min=0)
        is_biased = mask.is_floating_point() and ((mask != 0) & (mask > -1e4)).any()
        if is_biased or not visible.equal(_visible(unmasked, owners, pattern)):
            return None
    skips = pattern.is_causal and real is not None and real.shape == batch and unmasked.equal(real != 0)
    if pattern.is_eager and mask is not None and mask.ndim == 4 and not skips and not visible.any(2).all():
        return None  # padding that sees no token attends to every position there
    spans = []
    for row, own in enumerate(owners.numpy()):
        kept = np.flatnonzero(unmasked[row]) if skips else np.arange(batch[1])
        cuts = [kept[0], *np.flatnonzero(np.diff(own)) + 1, kept[-1] + 1] if len(kept) else []
        spans += [Span(row, int(start), int(stop)) for start, stop in pairwise(cuts)]
    return Sequences(spans, tuple(batch), None, (), unmasked.numpy(), pattern.is_causal)


def _visible(unmasked: Tensor, owners: Tensor, pattern: Pattern) -> Tensor:
    visible = (owners[:, :, None] == owners[:, None]) & unmasked[:, None]
    return visible.tril().triu(1 - (pattern.window or owners.size(1))) if pattern.is_causal else visible
