"""Random numbers as a pure function of a seed that the host supplies.

The device's generator may not replay under checkpointing, and no checkpoint holds its state. The host's generator does
both, so seeds are drawn from it.

The usual hashes will not do: the device may multiply integers in fp32, where products saturate and never wrap around.
This one uses only fp32 sums, products and `floor`, on numbers of at most 24 bits, which every engine gets exactly.
A digit is 11 bits, held as a fraction in [0, 1).
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from neuron_hf.backend.regions import region
from neuron_hf.backend.transfer import download, upload

_BASE = 2**11
SEED_RANGE = _BASE**2  # of each of a seed's two numbers
_ROUNDS = 4
_SAMPLE = (64, 128)


def draw_seeds(count: int, generator: torch.Generator | None = None) -> torch.Tensor:
    """[count, 2] int32 on the host; each row is one seed."""
    return torch.randint(SEED_RANGE, (count, 2), dtype=torch.int32, generator=generator)


def own_generators(count: int) -> list[torch.Generator]:
    """For a call whose number of seeds depends on the plan. The host's generator moves by one draw."""
    first = int(torch.randint(2**62, ()))
    return [torch.Generator().manual_seed(first + index) for index in range(count)]


def uniform(seed: torch.Tensor, shape: Sequence[int], stream: int | torch.Tensor = 0) -> torch.Tensor:
    """fp32 in (0, 1). Streams of one seed are independent, and a row does not depend on how many follow it.

    Only rows and columns are hashed. An element is an inner product of their digits, plus an offset from each, modulo
    1. That makes any three elements independent, at a few operations each.
    """
    height, width = math.prod(shape[:-1]), math.prod(shape[-1:])
    if height + width > SEED_RANGE:
        raise ValueError(f"Seeded noise covers {SEED_RANGE:,} rows and columns in all, and {list(shape)} has more.")
    first, second, high, low = _hash(seed, height + width, stream).unbind(-1)
    offset = high + low * (1 / _BASE)
    terms = [(digit[width:, None] * _BASE) * digit[:width] for digit in (first, second, low)]
    steps = _fraction(_fraction(terms[0] + terms[1] + terms[2]) + offset[width:, None] + offset[:width])
    return (steps + 0.5 / SEED_RANGE).view(tuple(shape))


def _hash(seed: torch.Tensor, count: int, stream: int | torch.Tensor) -> torch.Tensor:
    """[count, 4] digits. A round keeps the middle bits of a product, then adds every digit to every other."""
    index = torch.arange(count, dtype=torch.float32, device=seed.device)
    key, counter = _digits(seed.float()), _digits(torch.stack([index, torch.zeros_like(index) + stream], -1))
    state = torch.arange(4, dtype=torch.float32, device=seed.device) * (397 / _BASE) + 683 / _BASE
    for _ in range(_ROUNDS):
        middle = ((state + key) * (state + counter) * 2**17).floor()
        state = _fraction((middle + middle.sum(-1, keepdim=True)) * (1 / _BASE))
    return state


def _digits(numbers: torch.Tensor) -> torch.Tensor:
    scaled = numbers * (1 / _BASE)
    return _fraction(torch.cat([scaled, scaled.floor() * (1 / _BASE)], -1))


def _fraction(numbers: torch.Tensor) -> torch.Tensor:
    return numbers - numbers.floor()


@functools.cache
def self_test() -> None:
    """Raises unless the device's noise is the host's. It costs a process one small program, and draws no seed."""
    seed = torch.tensor([2_718_281, 3_141_592], dtype=torch.int32)
    with torch.no_grad():
        drawn, echo = download(_sample(upload(seed)))
    has_values = torch.equal(echo, seed + 1)  # not while the device only compiles, or holds only shapes
    if has_values and (wrong := int((drawn != uniform(seed, _SAMPLE)).sum())):
        raise RuntimeError(
            f"The device computed {wrong:,} of {drawn.numel():,} seeded random numbers wrongly, so sampling and "
            "dropout cannot be trusted. They need exact fp32 arithmetic: remove any `--auto-cast` from "
            "NEURON_CC_FLAGS. If there is none, please report this with the output of `neuron-hf verify`."
        )


@region("the test of seeded noise")
def _sample(seed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return uniform(seed, _SAMPLE), seed + 1


def has_dropout(module: nn.Module) -> bool:
    """Whether anything in `module` drops values in training mode."""
    return any(map(can_drop, module.modules()))


def can_drop(part: nn.Module) -> bool:
    """By itself, without its children. Many modules hold a rate, and call the function."""
    if isinstance(part, nn.Dropout):
        return part.p > 0
    return any(type(value) is float and value > 0 and "dropout" in name for name, value in vars(part).items())


class SeededDropout(TorchFunctionMode):
    """Makes each `dropout` call inside it a function of the seed and of the number of calls before it."""

    def __init__(self, seed: torch.Tensor) -> None:
        super().__init__()
        self.seed = seed
        self.calls = 0

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if func is nn.functional.dropout:
            return self._dropout(*args, **(kwargs or {}))
        if func is nn.functional.scaled_dot_product_attention:
            return self._attention(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        """SDPA would draw its dropout from the device's generator."""
        if not dropout_p:
            return nn.functional.scaled_dot_product_attention(
                query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
            )
        groups = query.size(-3) // key.size(-3)
        key, value = (x.unsqueeze(-3).expand(*x.shape[:-2], groups, -1, -1).flatten(-4, -3) for x in (key, value))
        scores = (query @ key.transpose(-1, -2)).float() * (query.size(-1) ** -0.5 if scale is None else scale)
        if is_causal:
            places = torch.arange(max(scores.shape[-2:]), dtype=torch.int32, device=query.device)
            attn_mask = places[: scores.size(-2), None] >= places[: scores.size(-1)]
        lowest = torch.finfo(scores.dtype).min
        if attn_mask is not None:
            scores = torch.where(attn_mask, scores, lowest) if attn_mask.dtype == torch.bool else scores + attn_mask
        return self._dropout(scores.softmax(-1), dropout_p).to(value.dtype) @ value

    def _dropout(
        self, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> torch.Tensor:
        if not training or p == 0:
            return input
        self.calls += 1
        kept = uniform(self.seed, input.shape, self.calls) >= p
        return torch.where(kept, input * (1 / (1 - p) if p < 1 else 0.0), 0.0)
