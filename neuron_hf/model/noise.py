"""Random numbers as a pure function of a seed that the host supplies.

The device's generator may not replay under checkpointing, and no checkpoint holds its state. The host's generator does
both, so seeds are drawn from it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_BITS = 23  # with the half step added below, every value is exact in fp32


def draw_seeds(count: int) -> torch.Tensor:
    """[count, 2] int32 on the host; each row is one seed."""
    return torch.randint(-(2**31), 2**31, (count, 2), dtype=torch.int32)


def uniform(seed: torch.Tensor, shape: Sequence[int], stream: int = 0) -> torch.Tensor:
    """fp32 in (0, 1). Streams of one seed are independent."""
    index = torch.arange(math.prod(shape), dtype=torch.int32, device=seed.device)
    bits = _mix(_mix(index + seed[0]) ^ _mix(seed[1] + stream))
    return ((_shift_right(bits, 32 - _BITS).float() + 0.5) * 2.0**-_BITS).view(*shape)


def _mix(bits: torch.Tensor) -> torch.Tensor:
    """A 32-bit integer hash with the constants of Chris Wellons's `lowbias32`. Products wrap around."""
    bits = (bits ^ _shift_right(bits, 16)) * 0x7FEB352D
    bits = (bits ^ _shift_right(bits, 15)) * (0x846CA68B - 2**32)
    return bits ^ _shift_right(bits, 16)


def _shift_right(bits: torch.Tensor, by: int) -> torch.Tensor:
    return (bits >> by) & (2 ** (32 - by) - 1)


def has_dropout(module: nn.Module) -> bool:
    """Whether anything in `module` drops values in training mode."""
    return any(
        part.p > 0 if isinstance(part, nn.Dropout) else bool(getattr(part, "attention_dropout", 0))
        for part in module.modules()
    )


class SeededDropout(TorchFunctionMode):
    """Makes each `dropout` call inside it a function of the seed and of the number of calls before it."""

    def __init__(self, seed: torch.Tensor) -> None:
        super().__init__()
        self.seed = seed
        self.calls = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.dropout:
            return self._dropout(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _dropout(
        self, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> torch.Tensor:
        if not training or p == 0:
            return input
        self.calls += 1
        kept = uniform(self.seed, input.shape, self.calls) >= p
        return torch.where(kept, input * (1 / (1 - p) if p < 1 else 0.0), 0.0)
