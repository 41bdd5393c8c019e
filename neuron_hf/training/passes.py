"""Turns the sequences of a call into passes of planned shapes, alike on the ranks that must run the same programs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from neuron_hf.backend.transfer import upload
from neuron_hf.distributed import barriers
from neuron_hf.shapes.plan import Plan, at_least, in_passes
from neuron_hf.shapes.shape import Shape
from neuron_hf.training import layout
from neuron_hf.training.attention import Rows, Unfolding
from neuron_hf.training.layout import PADDING, Placed, Span


class Sequences(NamedTuple):
    spans: list[Span]
    batch: tuple[int, ...]  # its rows and their length
    keys: np.ndarray | None  # as `layout.grow_trees` takes them
    windows: Sequence[int | None]  # of the layers
    unmasked: np.ndarray | None = None  # [batch, length] which tokens may be seen, if the batch's padding is computed
    is_causal: bool = True

    @property
    def longest(self) -> int:
        return max((span.length for span in self.spans), default=1)


class Pass(NamedTuple):
    shape: Shape
    placed: Placed
    rows: Rows


@dataclass
class Dealer:
    """Remembers which programs its calls have run."""

    _seen: set[Hashable] = field(default_factory=set)

    def passes(
        self,
        sequences: Sequences,
        plan: Plan,
        variant: Hashable,
        caps_scores: bool,
        ranks: barriers.Ranks | None = None,
    ) -> list[Pass]:
        """`variant` is all else that selects the layers' programs. With `ranks`, all of them must call."""
        longest = ranks.longest if ranks and ranks.in_lockstep else sequences.longest
        shapes = plan.usable(longest, sum(span.length for span in sequences.spans))
        top = shapes[-1].length
        window = max((window for window in sequences.windows if window and window < top), default=None)
        limits = layout.Limits(
            min(plan.largest_tree or top, top), plan.sequences, window, plan.spread, sequences.is_causal
        )
        trees = layout.grow_trees(sequences.spans, sequences.keys, limits)
        sizes, counts = np.array([(tree.size, tree.sequences) for tree in trees], int).reshape(-1, 2).T
        rows = plan.deal(sizes, counts, shapes)

        variant = variant, sequences.unmasked is None, max(plan.piece, shapes[-1].tokens)
        if variant not in self._seen and torch.is_grad_enabled() and (plan.is_open or len(plan.worst) > 1):
            # The sums over passes compile now, and not at the first large batch. Autograd's second is in place.
            count, length = 2 * shapes[0].rows + 1, shapes[0].length
            rows = at_least(rows, [length] * (count if plan.is_open else min(count, sum(plan.worst) // length)))
        programs = {variant, *((variant, row.length) for row in rows)}
        if ranks is not None:
            lengths = ranks.common_rows([row.length for row in rows], shapes[0].length, not programs <= self._seen)
            rows = at_least(rows, lengths)
        self._seen |= programs

        passes = []
        for shape, own in in_passes(rows, shapes):
            placed = layout.place(
                [[trees[index] for index in row.trees] for row in own], shape, sequences.batch, limits
            )
            passes.append(Pass(shape, placed, _rows(placed, sequences, plan.sequences, caps_scores)))
        return passes


def _rows(placed: Placed, sequences: Sequences, most: int, caps_scores: bool) -> Rows:
    def uploaded(values: np.ndarray) -> torch.Tensor:
        return upload(torch.from_numpy(values))

    last, unfolding, hides = placed.last, placed.unfolding, sequences.unmasked is not None
    if sequences.unmasked is not None:  # nothing is shared then, so nothing needs unfolding
        is_hidden = (placed.tokens != PADDING) & (placed.take(sequences.unmasked) == 0)
        last, unfolding = np.where(is_hidden.reshape(last.shape), PADDING, last), None
    unfolded = None if unfolding is None else Unfolding(*map(uploaded, unfolding))
    return Rows(uploaded(placed.first), uploaded(last), most, sequences.is_causal, hides, caps_scores, unfolded)
