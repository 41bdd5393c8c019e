"""The short list of shapes that a run compiles before its first step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from neuron_hf import log
from neuron_hf.shapes.shape import MULTIPLE, Shape, count_reaching, length_ladder

GROWTH = 1.25  # room to spare in a shape added late, so that a slowly rising length does not compile every time


@dataclass
class Plan:
    shapes: list[Shape] = field(default_factory=list)  # smallest first
    tile: int = 512  # labelled positions that the head takes at a time
    multiple: int = MULTIPLE
    likely: Shape | None = None  # holds every simulated batch, if not the worst possible one

    def settle_for_likely(self) -> bool:
        """For when the largest shape does not fit in memory. False if there is nothing to give up."""
        if self.likely in (None, self.shapes[-1]):
            return False
        log.warn_once(
            f"the largest batch that the data allows, {self.shapes[-1]}, does not fit in memory. It is rare, so the "
            "run goes on and fails only if one comes. Lower the batch size or `max_length` to be safe"
        )
        assert self.likely is not None
        self.shapes[:] = dict.fromkeys([*self.shapes[:-1], self.likely])
        return True

    def include(self, shape: Shape) -> None:
        if not any(own.holds(shape.tokens, shape.row_lengths) for own in self.shapes):
            self.shapes.append(shape)

    def choose(self, tokens: int, lengths: Sequence[int]) -> Shape:
        """The smallest shape that holds sequences of these lengths in `tokens` slots. The plan grows if none does."""
        for shape in self.shapes:
            if shape.holds(tokens, lengths):
                return shape
        shape = self._grown(tokens, lengths)
        if self.shapes:
            log.warn_once(
                f"a batch of {tokens} tokens in {len(lengths)} sequences, the longest of {max(lengths)}, is beyond the "
                f"plan. Compiling one more shape: {shape}"
            )
        self.shapes.append(shape)
        return shape

    def _grown(self, tokens: int, lengths: Sequence[int]) -> Shape:
        rows = max([list(lengths), *(shape.row_lengths for shape in self.shapes)], key=len)
        longest = max([*lengths, *(shape.tiers[0].length for shape in self.shapes)])
        ladder = length_ladder(longest, self.multiple)
        reaching = np.minimum(np.ceil(count_reaching(np.array(lengths), ladder).sum(0) * 2), len(rows))
        for shape in self.shapes:
            reaching = np.maximum(reaching, count_reaching(np.array(shape.row_lengths), ladder).sum(0))
        if not self.shapes or len(lengths) > len(self.shapes[-1].row_lengths):
            reaching[0] = np.ceil(len(lengths) * GROWTH)
        room = max([int(tokens * GROWTH), *(shape.tokens for shape in self.shapes)])
        return Shape.holding(room, reaching.astype(int).tolist(), ladder, self.multiple)
