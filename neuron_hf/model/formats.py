"""Matrices that are stored as bytes and scales, and the arithmetic that expands them exactly.

It is bit tests, shifts and selects: a look-up for each weight would be a gather, and the device may reject float8.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Format:
    shape: tuple[int, ...]  # this and the dtype are the matrix's, were it not quantized
    dtype: torch.dtype
    suffixes: ClassVar[tuple[str, ...]]  # of the names of the stored tensors, after the matrix's own

    def expand(self, stored: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class FourBit(Format):
    """bitsandbytes' NF4 and FP4: two codes a byte, the high half first, and a scale for each block."""

    values: tuple[float, ...]  # of the 16 codes
    block: int
    scale_block: int  # where the scales are themselves quantized
    suffixes = ("", "_scales", "_scale_values", "_scale_scales", "_scale_offset")

    def expand(self, stored: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        codes, scales, *nested = stored
        if nested:
            values, factors, offset = nested
            blocks = _in_rows(values.index_select(0, scales.int()), self.scale_block)
            scales = (blocks * factors[:, None]).flatten()[: len(scales)] + offset
        codes, scales = _in_rows(codes.flatten(), self.block // 2), scales.float()[:, None]
        halves = [(_decoded(codes, first, self.values, torch.float32) * scales).to(dtype) for first in (4, 0)]
        return torch.stack(halves, -1).flatten()[: math.prod(self.shape)].view(self.shape)


@dataclass(frozen=True)
class Mxfp4(Format):
    """[experts, inputs, outputs], stored transposed: two codes a byte, the low half first, and a power of two."""

    suffixes = ("_blocks", "_scales")
    BLOCK: ClassVar[int] = 32

    def stored_shapes(self) -> tuple[tuple[int, ...], ...]:
        experts, inputs, outputs = self.shape
        scales = experts, outputs, inputs // self.BLOCK
        return (*scales, self.BLOCK // 2), scales

    def expand(self, stored: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        codes, exponents = stored
        scales = _power_of_two(exponents).bfloat16()[..., None]  # which holds every product exactly
        halves = [(_decoded(codes, first, _E2M1, torch.bfloat16) * scales).to(self.dtype) for first in (0, 4)]
        return torch.stack(halves, -1).flatten(-3).to(dtype).transpose(-1, -2)


@dataclass(frozen=True)
class BlockFp8(Format):
    """The bytes of e4m3, and a scale for each block of rows and columns."""

    block: tuple[int, int]
    suffixes = ("", "_scale_inv")

    def stored_shapes(self) -> tuple[tuple[int, ...], ...]:
        grid = (-(-size // step) for size, step in zip(self.shape[-2:], self.block, strict=True))
        return self.shape, (*self.shape[:-2], *grid)

    def expand(self, stored: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        codes, scales = stored
        (rows, columns), (height, width) = codes.shape[-2:], self.block
        if rows % height or columns % width:
            codes = nn.functional.pad(codes, (0, -columns % width, 0, -rows % height))
        exponent, fraction = (codes.int() >> 3) & 15, codes.int() & 7
        size = (torch.where(exponent == 0, fraction * 2, fraction + 8) << exponent).float() * 2**-10
        blocks = torch.where(_bit(codes, 7), -size, size).view(*scales.shape[:-1], height, -1, width)
        whole = (blocks * scales.float()[..., None, :, None]).to(self.dtype).view(codes.shape)
        return whole[..., :rows, :columns].to(dtype)


def _bit(codes: Tensor, place: int) -> Tensor:
    return (codes & (1 << place)) != 0


def _decoded(codes: Tensor, first: int, values: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    """The values of the four bits from `first` on. With only eight values, the highest bit is the sign."""
    bits = [_bit(codes, first + place) for place in range(4)]

    def select(among: tuple[float, ...]) -> Tensor:
        if not (half := len(among) // 2):
            return codes.new_full((), among[0], dtype=dtype)
        return torch.where(bits[half.bit_length() - 1], select(among[half:]), select(among[:half]))

    chosen = select(values)
    return chosen if len(values) == 16 else torch.where(bits[3], -chosen, chosen)


def _power_of_two(biased: Tensor) -> Tensor:
    """2 ** (biased - 127). The device's `exp2` need not be exact, and no factor here is subnormal."""
    is_large = _bit(biased, 7)
    result = torch.where(is_large, 2.0, 1.0)
    for place in range(7):
        factor = torch.where(is_large, 2.0 ** (1 << place), 2.0 ** -(1 << place))
        result = torch.where(_bit(biased, place) == is_large, result * factor, result)
    return result


def _in_rows(flat: Tensor, width: int) -> Tensor:
    return (nn.functional.pad(flat, (0, -len(flat) % width)) if len(flat) % width else flat).view(-1, width)
