"""Pads the arguments of a block's call, and finds out whether the block ignores that padding."""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from neuron_hf.backend.transfer import download
from neuron_hf.model import copies, interfaces, miniature, shards, watching
from neuron_hf.model.inspection import Unsupported

MASK, ENCODED, ENCODER_MASK = "attention_mask", "encoder_hidden_states", "encoder_attention_mask"
# What the leading dimensions count, by the argument's name and number of dimensions: the rows of the batch, the
# block's own tokens as queries or as keys, the encoder's tokens, nothing (its size is 1), or something else.
_AXES = {
    MASK: {2: "bk", 4: "b.qk"},
    ENCODER_MASK: {4: "b.qe"},
    ENCODED: {3: "be"},
    "position_bias": {4: "1.qk"},
    "encoder_decoder_position_bias": {4: "1.qe"},
    "position_embeddings": {2: "q", 3: "bq", 4: ".bq"},
    "position_ids": {2: "bq", 3: ".bq"},
    "per_layer_input": {3: "bq"},
    "relative_pos": {3: ".qk"},
    "rel_embeddings": {2: ""},
}
_TOKENS, _ADDED = 6, 5  # of the check
_TOLERANCE = 1e-4

Sizes = Mapping[str, int]  # by the letters above
# What takes the place of a missing mask, which says only that nothing is padded.
Implied = Literal["nothing", "causal", "full", "tokens"]


class Verdict(NamedTuple):
    implied: Implied | None  # None for a call that has a mask
    extras: tuple[str | None, ...] | None  # if it returns a tuple: the arguments that it hands back in that
    takes_blind_pads: bool  # a pad that sees no key may attend to all of them, and ours must not be among those


def is_eager(block: nn.Module) -> bool:
    """Then it adds its mask to the scores."""
    configs = (vars(part)["config"] for part in block.modules() if "config" in vars(part))
    return getattr(next(configs, None), "_attn_implementation", None) == "eager"


def axes_of(name: str, tensor: Tensor) -> str:
    if (axes := _AXES.get(name, {}).get(tensor.ndim)) is None:
        raise Unsupported(f"we do not know how to pad its argument `{name}`")
    return axes


def implied_mask(kind: Implied, length: int, additive: torch.dtype | None) -> Tensor | None:
    if kind in ("nothing", "tokens"):
        return None if kind == "nothing" else torch.ones(1, length, dtype=torch.long)
    visible = torch.ones(1, 1, length, length, dtype=torch.bool)
    visible = visible.tril() if kind == "causal" else visible
    return visible if additive is None else torch.where(visible, 0.0, -math.inf).to(additive)


def with_encoder_mask(block: nn.Module, arguments: dict[str, object]) -> dict[str, object]:
    """A model leaves it out where the encoder has no padding, and we add some."""
    if not isinstance(encoded := arguments.get(ENCODED), Tensor) or arguments.get(ENCODER_MASK, 0) is not None:
        return arguments
    return arguments | {ENCODER_MASK: _all_visible(encoded.dtype if is_eager(block) else None)}


@functools.cache  # so that it is uploaded once for all blocks
@torch.inference_mode(False)
def _all_visible(additive: torch.dtype | None) -> Tensor | None:
    return implied_mask("full", 1, additive)


def _shape(name: str, tensor: Tensor, sizes: Sizes) -> list[int]:
    axes = axes_of(name, tensor).ljust(tensor.ndim, ".")
    return [sizes.get(axis, size) for axis, size in zip(axes, tensor.shape, strict=True)]


def padded(name: str, tensor: Tensor, real: Sizes, sizes: Sizes) -> Tensor:
    """Added keys are hidden. Added queries see the first key, so that no softmax is empty."""
    axes = axes_of(name, tensor)
    if any(axis != "." and size not in (1, real.get(axis)) for axis, size in zip(axes, tensor.shape, strict=False)):
        raise Unsupported(f"its argument `{name}` has the shape {list(tensor.shape)}")
    inner, outer = _shape(name, tensor, real), _shape(name, tensor, sizes)
    is_mask, is_additive = name.endswith(MASK), tensor.is_floating_point() and tensor.ndim == 4
    result = tensor.new_full(outer, -math.inf if is_mask and is_additive else 0)
    if is_mask and tensor.ndim == 4:
        result[..., 0] = 0 if is_additive else 1
    result[tuple(map(slice, inner))] = tensor
    return result


def by_token(name: str, tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    """[tokens of the batch, ...]"""
    if (axes := axes_of(name, tensor)) == "q":
        tensor, axes = tensor[None], "bq"
    if (axis := axes.find("bq")) < 0 or tensor.size(axis) not in (1, batch[0]) or tensor.size(axis + 1) != batch[1]:
        raise Unsupported(f"its argument `{name}` is not one for each token")
    tensor = tensor.movedim((axis, axis + 1), (0, 1))
    return tensor.expand(*batch, *tensor.shape[2:]).flatten(0, 1)


def gathered(name: str, tensor: Tensor, batch: tuple[int, ...], tokens: Tensor) -> Tensor:
    """The argument for one row of these tokens."""
    own, axis = by_token(name, tensor, batch)[tokens], axes_of(name, tensor).find("bq")
    return own if axis < 0 else own[None].movedim((0, 1), (axis, axis + 1)).contiguous()


def _cut(name: str, tensor: Tensor, sizes: Sizes) -> Tensor:
    return tensor[tuple(slice(sizes.get(axis)) for axis in axes_of(name, tensor))]


def smallest(arguments: Mapping[str, object]) -> dict[str, object]:
    """The same call for one token."""
    return each_tensor(arguments, lambda name, tensor: _cut(name, tensor, dict.fromkeys("bqke", 1)).detach())


def each_tensor(arguments: Mapping[str, object], change: Callable[[str, Tensor], object]) -> dict[str, object]:
    return {
        name: pytree.tree_map_only(Tensor, lambda tensor, name=name: change(name, tensor), value)  # type: ignore[misc]
        for name, value in arguments.items()
    }


def example(arguments: Mapping[str, object], sizes: Sizes, generator: torch.Generator) -> dict[str, object]:
    """A call of the same kind with random values, in which nothing is masked."""

    def like(name: str, tensor: Tensor) -> Tensor:
        shape = _shape(name, tensor, sizes)
        if name.endswith(MASK):
            is_additive = tensor.is_floating_point() and tensor.ndim == 4
            return torch.zeros(shape) if is_additive else tensor.new_ones(shape)
        return torch.randn(shape, generator=generator) if tensor.is_floating_point() else tensor.new_zeros(shape)

    return each_tensor(arguments, like)


def check(block: nn.Module, width: int, arguments: Mapping[str, object], may_omit_mask: bool) -> Verdict:
    """Runs a host copy with random weights on a few tokens, with and without padding. Raises `Unsupported` if that
    changes anything."""
    generator = torch.Generator().manual_seed(0)
    real = {"b": 1} | dict.fromkeys("qke", _TOKENS)
    sizes = {"b": 2} | dict.fromkeys("qke", _TOKENS + _ADDED)

    def result(hidden: Tensor, given: Mapping[str, object]) -> tuple[Tensor, tuple[str | None, ...] | None]:
        output, extras = interfaces.bare_forward(copy)(copy, hidden, **given), None
        if isinstance(output, tuple):
            names = {id(value): name for name, value in given.items()} | {id(None): None}
            if any(id(part) not in names for part in output[1:]):
                raise Unsupported("it returns more than hidden states")
            extras = tuple(names[id(part)] for part in output[1:])
        return interfaces.hidden_of(output)[:1, :_TOKENS], extras

    def agrees(expected: Tensor, small: Mapping[str, object]) -> bool:
        with watching.StaticOps():
            found = result(hidden, each_tensor(small, lambda name, tensor: padded(name, tensor, real, sizes)))[0]
        return bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())

    small, hidden = example(arguments, real, generator), torch.randn(sizes["b"], sizes["q"], width, generator=generator)
    is_missing = MASK in arguments and arguments[MASK] is None
    kinds: list[Implied | None] = ["causal", "full", "tokens"] if is_missing else [None]
    with miniature.on_host(), torch.random.fork_rng(devices=[]):
        copy, additive = on_host(block, generator), torch.float32 if is_eager(block) else None
        for kind in ["nothing", *kinds] if is_missing and may_omit_mask else kinds:
            masked = small if kind is None else small | {MASK: implied_mask(kind, _TOKENS, additive)}  # type: ignore[arg-type]
            with suppress(RuntimeError, ValueError, TypeError, IndexError):
                expected, extras = result(hidden[:1, :_TOKENS], small)
                if not agrees(expected, masked):
                    continue
                if not (isinstance(mask := small.get(MASK), Tensor) and mask.ndim == 4):
                    return Verdict(kind, extras, True)  # type: ignore[arg-type]
                mask[:, :, -1] = torch.finfo(mask.dtype).min if mask.is_floating_point() else 0
                return Verdict(None, extras, agrees(result(hidden[:1, :_TOKENS], small)[0], small))
    raise Unsupported("padding changes its result")


def visible(mask: Tensor) -> Tensor:
    return mask == 0 if mask.is_floating_point() else mask != 0


def on_host(block: nn.Module, generator: torch.Generator) -> nn.Module:
    copy = miniature.randomised(copies.with_interfaces(block, settings={}), generator)
    for part in copy.modules():
        state = vars(part)
        buffers = {name: shards.local(buffer) for name, buffer in part._buffers.items() if buffer is not None}
        copied = dict(
            zip(buffers, download([x.contiguous() for x in buffers.values()]) if buffers else (), strict=True)
        )
        state["_buffers"] = part._buffers | {
            name: x.float() if x.is_floating_point() else x for name, x in copied.items()
        }
    return copy
