"""Runs a miniature's tokens end to end and in a shuffled order, and compares each layer with the stock forward."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from neuron_hf.model import copies, inspection, interfaces, recurrence, watching
from neuron_hf.model.inspection import Unsupported
from neuron_hf.model.structure import REQUESTS, Attention

_WIDTH, _PADS = 14, 5  # 23 tokens in two rows: no other size of a model is likely to be that prime
_TOLERANCE = 1e-4
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position")


class Sample(NamedTuple):
    ids: Tensor
    mask: Tensor  # the first row is padded on the left
    order: Tensor  # for each slot, the place of its token in the flattened rows

    @classmethod
    def of(cls, model: PreTrainedModel, generator: torch.Generator) -> "Sample":
        configs = model.config, model.config.get_text_config()
        special = {x for config in configs for name, x in vars(config).items() if "token" in name and type(x) is int}
        words = [word for word in range(min(256, len(model.get_input_embeddings().weight))) if word not in special]
        ids = torch.tensor(words)[torch.randint(len(words), (2, _WIDTH), generator=generator)]
        return cls(ids, *rows_and_order(generator))

    def packed(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1)[self.order][None]


def rows_and_order(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    mask = (torch.arange(2 * _WIDTH) >= _PADS).view(2, _WIDTH).long()
    return mask, _PADS + torch.randperm(2 * _WIDTH - _PADS, generator=generator)


def agree(found: Tensor, expected: Tensor, base: Tensor | float = 0.0, outliers: int = 0) -> bool:
    """Relative to what has been added to `base`, which a deep model's last layers hardly change."""
    limit = _TOLERANCE * ((expected - base).abs().max() + expected.abs().max() / 100)
    return found.shape == expected.shape and int((~((found - expected).abs() <= limit).all(-1)).sum()) <= outliers


def packed(
    decoder: PreTrainedModel,
    layers: nn.ModuleList,
    sample: Sample,
    states: list[Tensor],
    attention: tuple[Attention | None, ...],
) -> tuple[recurrence.State | None, ...]:
    """Raises `Unsupported`. Each layer starts from stock's `states`, so that rounding does not add up with depth.

    It returns what the recurrent layers carry.
    """
    expected, found, recurrent = [sample.packed(x) for x in states], [], {}
    watch = watching.TokenWiseOps(len(sample.order), list(decoder.buffers()))
    is_eager, droppers = decoder.config._attn_implementation == "eager", [decoder]

    def dropped() -> None:
        if droppers[-1] is decoder or not inspection.drops_out(droppers[-1]):
            raise Unsupported("it drops values where no seed of ours reaches")

    def run_layer(index: int, hidden: Tensor, *args: object, **kwargs: object) -> Tensor:
        def watched(_: nn.Module, *operands: Tensor, **options: Any) -> Tensor:
            watch.in_layer = False
            if options.get("dropout"):
                dropped()
            window = getattr(attention[index], "window", None)
            options["is_causal"] = True
            output = attend(sample.order, window, is_eager, *operands, **options)
            watch.in_layer = True
            return output

        if not index:
            found.append(hidden)
        if recurrence.is_recurrent(layers[index]):
            recurrent[index] = recurrence.bare_arguments(layers[index], args, kwargs)
            found.append(expected[index + 1])
            return expected[index + 1]
        droppers.append(layer := copies.with_interfaces(layers[index]))
        watch.in_layer = True
        kwargs = {name: value for name, value in kwargs.items() if not name.startswith("output_")}
        given = (expected[index].clone(), *args)
        found.append(interfaces.run_layer(interfaces.bare_forward(layer), layer, watched, None, given, kwargs))
        watch.in_layer = False
        droppers.pop()
        return expected[index + 1]

    parts = {layer: copies.Redirected(layer, partial(run_layer, index)) for index, layer in enumerate(layers)}
    parts |= {x: copies.Redirected(x, lambda values: values) for x in decoder.children() if type(x) is nn.Dropout}
    ids, positions = sample.packed(sample.ids), (sample.order % _WIDTH)[None]
    stem = copies.with_interfaces(decoder.train(), parts)
    try:
        with watching.WithoutDropout(dropped), watch:
            # The layout's mask counts how often a token is used, and must change nothing.
            mask = None if any(map(recurrence.is_recurrent, layers)) else 1 + positions % 2
            output = stem(input_ids=ids, position_ids=positions, attention_mask=mask, **REQUESTS)
    finally:
        decoder.eval()
    found.append(output.last_hidden_state)
    names = ["its embedding", *(f"layer {index}" for index in range(len(layers))), "its output"]
    for name, ours, stock, base in zip(names, found, expected, [0.0, *expected[:-2], 0.0], strict=True):
        # Rounding may break a router's tie for one token. A fault of the layout shows in many.
        if not agree(ours, stock, base, outliers=1):  # type: ignore[arg-type]
            raise Unsupported(f"{name} depends on where a token lies")
    carried = {i: _carried(layers[i], given, states[i], states[i + 1], sample) for i, given in recurrent.items()}
    return tuple(map(carried.get, range(len(layers))))


def _carried(
    layer: nn.Module, arguments: dict[str, object], given: Tensor, expected: Tensor, sample: Sample
) -> recurrence.State:
    """The padded row must come out alike with less padding, in two segments and then one token."""
    forward, found = interfaces.bare_forward(layer), []
    states = (state := recurrence.state_of(layer, given, arguments)).zeros(1, "cpu")
    for part in (slice(2, 8), slice(8, _WIDTH - 1), slice(_WIDTH - 1, None)):
        masked = arguments | {"attention_mask": sample.mask[:1, part] if part.stop else None}
        output, states = recurrence.advance(forward, layer, None, given[:1, part], masked, state.argument, states)
        found.append(output)
    if not agree(torch.cat(found, 1)[:, _PADS - 2 :], expected[:1, _PADS:], given[:1, _PADS:]):
        raise Unsupported("a recurrent layer cannot go on from a carried state")
    return state


def attend(
    order: Tensor, window: int | None, caps: bool, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Tensor:
    """All that the packed layout and the engine take attention to be."""
    if unknown := [name for name, x in options.items() if isinstance(x, Tensor) and name not in _KNOWN_TENSORS]:
        raise Unsupported(f"its attention takes `{unknown[0]}`")
    distance, rows = order[:, None] - order, order // _WIDTH
    visible = (rows[:, None] == rows) & ((distance >= 0) | (not options["is_causal"])) & (distance < (window or _WIDTH))
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    scores = query @ key.mT * (options.get("scaling") or query.size(-1) ** -0.5)
    if caps and (softcap := options.get("softcap")):
        scores = (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~visible, -math.inf)
    if (sinks := options.get("s_aux")) is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(-1, -1, len(order), 1)], -1)
    return (scores.softmax(-1)[..., : len(order)] @ value).transpose(1, 2).contiguous()
