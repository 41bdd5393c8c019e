"""The short list of shapes that a run compiles before its first step."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from neuron_hf import log
from neuron_hf.shapes import cost_model, dealing
from neuron_hf.shapes.shape import MULTIPLE, Shape, length_ladder

GROWTH = 2  # room to spare in a shape added late, so that a rising length seldom compiles again
SHORTEST_GUESS = 512
MOST_TOKENS_A_PASS = 2048  # of a shape with several rows; more would save no launch worth the padding


class Row(NamedTuple):
    length: int
    trees: Sequence[int] = ()


@dataclass
class Plan:
    shapes: list[Shape] = field(default_factory=list)  # shortest first
    tile: int = 512  # labelled positions that the head takes at a time
    multiple: int = MULTIPLE
    sequences: int = 8  # at most, in a row
    largest_tree: int | None = None  # tokens; sequences that would make a larger one do not share their prefix
    spread: float = 0.0  # of a row's length: what layers with a window may repeat of the prefixes that are shared in it
    piece: int = 0  # slots of the tensors in which the passes leave their output
    layers_a_program: int = 1
    work: cost_model.Work = cost_model.QWEN3_0_6B
    worst: list[int] = field(default_factory=list)  # the rows of the largest batch that the data can form
    least: list[int] = field(default_factory=list)  # rows that every call takes, as the warm-up's do
    is_open: bool = False  # whether a batch may leave several pieces
    row_lengths: list[int] = field(default_factory=list)  # to which the row layout pads, shortest first
    text: "Plan | None" = None  # for the blocks of a decoder, where a tower needs longer rows than they do
    kept_in_rows: set[type] = field(default_factory=set)  # kinds of block whose mask has not been one of sequences

    def copy(self) -> "Plan":
        return replace(self, shapes=list(self.shapes), row_lengths=list(self.row_lengths))

    def grow_to(self, other: "Plan") -> None:
        """Take over what a copy has added."""
        for shape in other.shapes:
            self.include(shape)
        self.row_lengths[:] = sorted({*self.row_lengths, *other.row_lengths})
        self.is_open |= other.is_open

    def include(self, shape: Shape) -> None:
        if not self.shapes or shape.length > self.shapes[-1].length:
            self.shapes.append(shape)

    def usable(self, longest: int, tokens: int) -> list[Shape]:
        """For one call. Only a sequence that is longer than every row makes the plan grow.

        A shape that is larger than a piece serves a call alone, or the others would compile again for its size.
        """
        longest = max([longest, *self.least])
        self._cover(longest, tokens)
        usual = [shape for shape in self.shapes if shape.tokens <= self.piece]
        return usual if usual and usual[-1].length >= longest else [next(x for x in self.shapes if x.length >= longest)]

    def deal(self, sizes: np.ndarray, counts: np.ndarray, shapes: Sequence[Shape]) -> list[Row]:
        """The cheapest rows for trees of so many tokens and sequences, longest first."""
        if not len(sizes):
            return at_least([Row(shapes[0].length)], self.least)
        lengths = [shape.length for shape in shapes]
        seconds = [self.work.pass_seconds(shape, self.sequences) / shape.rows for shape in shapes]
        ways = dealing.ways(sizes, counts, lengths, self.sequences)
        needs = np.searchsorted([0, *lengths], dealing.row_sizes(ways, sizes, counts, self.sequences))
        best = np.array([0, *seconds, np.inf])[needs].sum(1).argmin()
        rows = [
            Row(lengths[need - 1], np.flatnonzero(ways[best] == i).tolist())
            for i, need in enumerate(needs[best])
            if need
        ]
        return at_least(sorted(rows, reverse=True), self.least)

    def rows(self, length: int) -> tuple[int, int]:
        """For the row layout: the slots of a piece, and the length to which these rows are padded."""
        self._cover(length, length)
        shape = self.shapes[-1]
        if shape.length not in self.row_lengths:
            self.row_lengths.append(shape.length)
        return shape.tokens, next(planned for planned in self.row_lengths if planned >= length)

    def _cover(self, length: int, tokens: int) -> None:
        if self.shapes and self.shapes[-1].length >= length:
            return
        longest = length_ladder(max(length * GROWTH, SHORTEST_GUESS), self.multiple)[-1]
        shape = Shape(longest, max(1, round(min(tokens, MOST_TOKENS_A_PASS) / longest)) if not self.shapes else 1)
        if self.shapes:
            log.warn_once(f"a sequence of {length} tokens is beyond the plan. Compiling one more shape: {shape}")
        self.shapes.append(shape)
        self.is_open = True


def at_least(rows: Sequence[Row], lengths: Sequence[int]) -> list[Row]:
    """Longer rows and empty ones, to match other ranks or to compile them. Both lists have the longest first."""
    pairs = itertools.zip_longest(rows, map(Row, lengths), fillvalue=Row(0))
    return [Row(max(own.length, other.length), own.trees) for own, other in pairs]


def in_passes(rows: Sequence[Row], shapes: Sequence[Shape]) -> list[tuple[Shape, list[Row]]]:
    passes = []
    for shape in reversed(shapes):
        own = [row for row in rows if row.length == shape.length]
        passes += [(shape, own[start : start + shape.rows]) for start in range(0, len(own), shape.rows)]
    return passes
