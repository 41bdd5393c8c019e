"""Lays the passes of a call in pieces of one size, so that no program before or after the layers depends on a shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Pieces:
    """A pass lies whole in one piece. Cutting it out is free, and putting it in is one copy.

    Under context parallelism each of the `ranks` has its stretch of every pass, in pieces of its own. A whole piece is
    theirs, one after another.
    """

    def __init__(self, sizes: Sequence[int], least: int, ranks: int = 1) -> None:
        self.sizes, self.size, self.ranks = [size // ranks for size in sizes], max(least, *sizes) // ranks, ranks
        self.starts, start = [], 0  # counted through all pieces
        for size in self.sizes:
            start += -start % self.size if start % self.size + size > self.size else 0
            self.starts.append(start)
            start += size
        self.count = -(-start // self.size)

    def slots(self, index: int) -> np.ndarray:
        """Where the slots of a pass lie, counted through all whole pieces."""
        piece, start = divmod(self.starts[index], self.size)
        first = (piece * self.ranks + np.arange(self.ranks)) * self.size + start
        return (first[:, None] + np.arange(self.sizes[index])).ravel()

    def on_host(self, by_pass: Sequence[np.ndarray]) -> Tensor:
        """[pieces, ranks, slots]"""
        whole = np.zeros(self.count * self.ranks * self.size, int)
        for index, values in enumerate(by_pass):
            whole[self.slots(index)] = values
        return torch.from_numpy(whole).view(self.count, self.ranks, self.size)

    def join(self, by_pass: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Each is [1, slots, ...], as is each piece."""
        return _Moved.apply(self._join, self._split, *by_pass)

    def split(self, pieces: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return _Moved.apply(self._split, self._join, *pieces)

    def _split(self, pieces: Sequence[Tensor]) -> tuple[Tensor, ...]:
        places = zip(self.starts, self.sizes, strict=True)
        return tuple(pieces[start // self.size][0].narrow(0, start % self.size, size)[None] for start, size in places)

    def _join(self, by_pass: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if all(size == self.size for size in self.sizes):
            return tuple(values.view_as(values) for values in by_pass)
        pieces = tuple(by_pass[0].new_zeros(self.size, *by_pass[0].shape[2:])[None] for _ in range(self.count))
        for place, values in zip(self._split(pieces), by_pass, strict=True):
            place.copy_(values)
        return pieces


class _Moved(torch.autograd.Function):
    """A gradient for one of its results starts the backward of all passes, whose collectives other ranks wait for."""

    @staticmethod
    def forward(ctx: Any, there: Any, back: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.back = back
        return tuple(each.detach() for each in there(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.back(gradients)
