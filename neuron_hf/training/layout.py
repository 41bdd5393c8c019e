"""Lays the sequences of a padded batch end to end in the rows of a plan, on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from neuron_hf import log
from neuron_hf.model.inspection import Unsupported
from neuron_hf.shapes.dealing import WORTH_SHARING
from neuron_hf.shapes.shape import MULTIPLE, Shape, round_up

PADDING = -1


class Span(NamedTuple):
    """One sequence of the batch."""

    row: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def of(self, values: np.ndarray) -> np.ndarray:
        return values[self.row, self.start : self.stop]


@dataclass
class Tree:
    """Sequences that start alike, each with the number of tokens that it shares with the one before."""

    branches: list[tuple[Span, int]] = field(default_factory=list)
    size: int = 0
    sequences: int = 0  # those that have tokens of their own
    repeated: int = 0  # tokens that a layer with a window takes once more


class Limits(NamedTuple):
    """On a tree."""

    size: int
    sequences: int
    window: int | None = None  # the widest that is shorter than a row
    spread: float = 0.0
    is_causal: bool = True  # otherwise only whole sequences can be shared


class Placed(NamedTuple):
    """One pass. Tokens are numbered through the batch's rows."""

    tokens: np.ndarray  # [slots] the token in each, or PADDING
    first: np.ndarray  # [rows, length], as attention takes them
    last: np.ndarray
    unfolding: tuple[np.ndarray, np.ndarray, np.ndarray] | None
    slot_of: np.ndarray  # [tokens of the batch] PADDING for those of other passes

    @property
    def uses(self) -> np.ndarray:
        """[slots] how many of the batch's tokens each stands for."""
        return np.bincount(self.slot_of[self.slot_of != PADDING], minlength=len(self.tokens))

    def take(self, values: np.ndarray, spare: int = 0) -> np.ndarray:
        """[slots], from [batch, length]."""
        return np.where(self.tokens == PADDING, spare, values.ravel()[self.tokens])


def find_sequences(mask: np.ndarray | None, positions: np.ndarray | None, shape: tuple[int, ...]) -> list[Span]:
    """A row's real tokens are one sequence, or several where its positions start again."""
    spans = []
    for row in range(shape[0]):
        real = np.arange(shape[1]) if mask is None else np.flatnonzero(mask[row])
        if len(real) == 0:
            continue
        start, stop = int(real[0]), int(real[-1]) + 1
        if stop - start != len(real):
            raise Unsupported("the attention mask has a gap inside a row")
        steps = np.ones(0) if positions is None else np.diff(positions[row, start:stop])
        if mask is not None and (steps > 1).any():
            raise Unsupported("its positions skip ahead inside a sequence")
        cuts = (np.flatnonzero(steps != 1) + 1).tolist()
        if cuts and mask is not None:
            log.warn_once(
                "position_ids start again inside a row, so its samples are kept apart. Stock Transformers lets them "
                "attend to each other when an attention mask is passed too"
            )
        spans += [Span(row, start + a, start + b) for a, b in pairwise([0, *cuts, stop - start])]
    return spans


def has_blind_padding(mask: np.ndarray, window: int) -> bool:
    """Whether any position has no real token among the `window` that end with it."""
    columns = np.arange(mask.shape[1])
    latest = np.maximum.accumulate(np.where(mask != 0, columns, -window), axis=1)
    return bool((columns - latest >= window).any())


def depths(spans: Sequence[Span], shape: tuple[int, ...]) -> np.ndarray:
    """[batch, length]: how many tokens of its own sequence come before each."""
    found = np.zeros(shape, int)
    for span in spans:
        span.of(found)[:] = np.arange(span.length)
    return found


def grow_trees(spans: Sequence[Span], keys: np.ndarray | None, limits: Limits) -> list[Tree]:
    """`keys` is [batch, length], and equal for tokens that enter the layers alike. With None, nothing is shared."""
    trees: list[Tree] = []
    if keys is None:
        return [Tree([(span, 0)], span.length, 1) for span in spans]
    latest = keys[0, :0]
    # In sorted order, the longest prefix that a sequence shares with any earlier one is shared with the last.
    for span in sorted(spans, key=lambda span: span.of(keys).tobytes()):
        shared = _common_prefix(span.of(keys), latest)
        if shared == span.length == len(latest):  # the same again, as are the one-token sequences that pad a row
            trees[-1].branches.append((span, shared))
            continue
        tree, repeated = trees[-1] if trees else Tree(), min(shared, (limits.window or 1) - 1)
        size = tree.size + span.length - shared
        fits = (
            size <= limits.size
            and tree.sequences < limits.sequences
            and tree.repeated + repeated <= limits.spread * size
        )
        if not (fits and limits.is_causal and shared >= span.length * WORTH_SHARING):
            trees.append(tree := Tree())
            shared = repeated = 0
        tree.branches.append((span, shared))
        tree.size, tree.sequences = tree.size + span.length - shared, tree.sequences + 1
        tree.repeated, latest = tree.repeated + repeated, span.of(keys)
    return trees


def _common_prefix(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if len(differing) else length


def place(rows: Sequence[Sequence[Tree]], shape: Shape, batch: tuple[int, ...], limits: Limits) -> Placed:
    """A row's spare slots go on with its last sequence. Where attention looks both ways, nothing may see them."""
    tokens, slot_of = np.full(shape.tokens, PADDING), np.full(batch, PADDING)
    first, last = np.zeros((2, shape.tokens), int)
    cells = round_up(int(shape.length * (1 + limits.spread)), MULTIPLE // 2)
    (to_cells, owners), from_cells = np.zeros((2, shape.rows * cells), int), np.zeros(shape.tokens, int)
    for row, trees in enumerate(rows):
        used, cell, number, slots = row * shape.length, row * cells, -1, np.zeros(0, int)
        for span, shared in (branch for tree in trees for branch in tree.branches):
            own = np.arange(used, used + span.length - shared)
            span.of(slot_of)[:] = slots = np.concatenate([slots[:shared], own])
            if not len(own):
                continue
            used, number = used + len(own), number + 1
            tokens[own] = span.row * batch[1] + np.arange(span.start + shared, span.stop)
            first[own], last[slots] = number, number
            seen = slots[max(0, shared + 1 - (limits.window or 1)) :]
            to_cells[cell : cell + len(seen)], owners[cell : (row + 1) * cells] = seen, number
            cell += len(seen)
            from_cells[own] = np.arange(cell - len(own), cell)
        spare = slice(used, (row + 1) * shape.length)
        first[spare] = max(number, 0)
        last[spare] = first[spare] if limits.is_causal or number < 0 else PADDING
    unfolds = limits.spread and limits.window and limits.window < shape.length
    unfolding = (to_cells, from_cells, owners.reshape(shape.rows, -1)) if unfolds else None
    return Placed(tokens, first.reshape(shape.rows, -1), last.reshape(shape.rows, -1), unfolding, slot_of.ravel())
