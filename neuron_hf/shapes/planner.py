"""Chooses a run's shapes from its data. A batch then runs as a few passes, each in the shape that it fills best."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from neuron_hf.hardware import TOPK_LIMIT
from neuron_hf.shapes import cost_model, dealing
from neuron_hf.shapes.plan import MOST_TOKENS_A_PASS, Plan
from neuron_hf.shapes.shape import MULTIPLE, Shape, length_ladder, round_up

SIMULATED_BATCHES = 384
SIMULATED_SEQUENCES = 4096  # over all batches
MOST_SHAPES = 10
# A shape that does not repay its compile within the run is still worth having in the cache. Training takes one such
# shape to fill SHORT_FILL of its slots, and as many as compile in COMPILING_SHARE of its time to fill LONG_FILL.
SHORT_FILL, LONG_FILL, COMPILING_SHARE = 0.8, 0.96, 0.3
SEQUENCES_A_ROW = (4, 8, 16, 32, 64)
LARGEST_PIECE = TOPK_LIMIT - MULTIPLE  # the gradient of a large embedding takes no more ids at once
TILES = (128, 256, 512, 1024, 2048)
TILE_OVERHEAD = 128  # reading the head's weights once more costs about as much as this many positions


class Example(NamedTuple):
    shared: int  # tokens with which all its sequences start
    lengths: list[int]


@dataclass(frozen=True)
class Examples:
    """What each example of a dataset asks of the device. One example may bring several sequences."""

    tokens: np.ndarray  # [examples] slots, with a shared prompt counted once
    labels: np.ndarray  # labelled positions of some or all examples
    lengths: np.ndarray  # [sequences]
    owners: np.ndarray  # [sequences] the example of each
    a_batch: int
    repeats: int = 1  # how often one example can occur in a batch
    most_tokens: int | None = None  # set if these are only a sample: the limit on any example's sequences

    @classmethod
    def of_columns(
        cls,
        lengths: Sequence[np.ndarray],
        labels: np.ndarray,
        a_batch: int,
        shared: np.ndarray | int = 0,
        repeats: int = 1,
    ) -> "Examples":
        """Every example has one sequence in each of `lengths`, and they all start with `shared` equal tokens."""
        tokens = np.sum(lengths, axis=0) - (len(lengths) - 1) * shared
        owners = np.tile(np.arange(len(tokens)), len(lengths))
        return cls(tokens, labels, np.concatenate(lengths), owners, a_batch, repeats)

    def limited_to(self, most_tokens: int) -> "Examples":
        return replace(self, most_tokens=most_tokens)

    @property
    def most_sequences(self) -> int:
        return self.a_batch * int(np.bincount(self.owners).max())

    def batches(self, drawn: np.ndarray) -> list[list[Example]]:
        """`drawn` is [batches, examples]."""
        lengths: dict[int, list[int]] = {}
        for sequence in np.flatnonzero(np.isin(self.owners, drawn)).tolist():
            lengths.setdefault(int(self.owners[sequence]), []).append(max(1, int(self.lengths[sequence])))
        shared = {i: max(0, sum(own) - int(self.tokens[i])) // max(1, len(own) - 1) for i, own in lengths.items()}
        return [[Example(shared[index], lengths[index]) for index in batch] for batch in drawn.tolist()]

    def worst_batch(self) -> list[Example]:
        if self.most_tokens:
            counts = np.bincount(self.owners)  # where they differ, rows are packed, and the limit is on the whole row
            return [Example(0, [self.most_tokens] * (counts[0] if counts.min() == counts.max() else 1))] * self.a_batch
        distinct = min(len(self.tokens), -(-self.a_batch // self.repeats))
        # A dataset smaller than a batch is repeated to fill it when ranks share it.
        return self.batches(np.resize(np.argpartition(-self.tokens, distinct - 1)[:distinct], (1, self.a_batch)))[0]


@dataclass(frozen=True)
class Run:
    work: cost_model.Work
    batches: int
    passes: float  # forward passes' worth of arithmetic on each batch
    variants: int = 1  # times that each shape is compiled: with gradients, without, with adapters off
    trains: bool = True

    def compile_seconds(self, shapes: int, layers_a_program: int = 1) -> float:
        times = cost_model.own_times()
        return shapes * self.variants * (times.shape_compile + (layers_a_program - 1) * times.layer_compile)


def make_plan(kinds: Sequence[Examples], run: Run, multiple: int = MULTIPLE) -> Plan:
    """`kinds` are the kinds of batch that the run meets."""
    longest = max(max(int(kind.lengths.max()), kind.most_tokens or 0) for kind in kinds)
    most = max(kind.most_sequences for kind in kinds)
    rng = np.random.default_rng(0)  # every rank, and a resumed run, must arrive at the same plan
    batches, labels = [], []
    for kind in kinds:
        count = max(1, min(SIMULATED_BATCHES, SIMULATED_SEQUENCES // kind.most_sequences) // len(kinds))
        batches += kind.batches(rng.integers(len(kind.tokens), size=(count, min(kind.a_batch, SIMULATED_SEQUENCES))))
        labels.append(rng.choice(kind.labels, (SIMULATED_BATCHES, kind.a_batch)).sum(1))
    grid = _grid(longest, most, multiple)
    examples = [example for batch in batches for example in batch]
    own = float(np.mean([length - example.shared for example in examples for length in example.lengths]))
    wanted = min(most, 2 * max(longest, 1024) / max(own, 1))
    sequences = next((count for count in SEQUENCES_A_ROW if count >= wanted), SEQUENCES_A_ROW[-1])

    def planned(sequences: int) -> tuple[float, Plan]:
        plan = Plan([], cheapest_tile(np.concatenate(labels)), multiple, sequences, work=run.work)
        if sequences > 1:
            plan.largest_tree = _largest_tree(examples, plan, grid[grid >= longest])
            plan.spread = _spread(examples, plan)
        return _Choice(plan, batches, grid, longest, run).made()

    plan = min(map(planned, {1, sequences if most > 1 else 1}), key=lambda found: found[0])[1]
    worst = (plan.deal(*_trees(kind.worst_batch(), plan), plan.shapes) for kind in kinds)
    plan.worst = max(([row.length for row in rows] for rows in worst), key=sum)
    top = plan.shapes[-1].length
    plan.piece = max(top, min(most * top, LARGEST_PIECE))
    # Of packed rows that were not all read, the number of sequences is only a guess.
    plan.is_open = most * top > plan.piece or any(x.most_tokens and np.ptp(np.bincount(x.owners)) for x in kinds)
    return plan


def make_open_plan(lengths: np.ndarray, rows: int, run: Run, multiple: int = MULTIPLE) -> Plan:
    """For calls that cannot be foreseen, with about `rows` of these `lengths`. Its one shape holds the longest row,
    and a batch takes as many passes as it needs. The row layout gets the shorter lengths that pay."""
    if not len(lengths):
        return Plan(multiple=multiple, work=run.work)
    ladder = length_ladder(int(lengths.max()), multiple)
    widths = np.random.default_rng(0).choice(lengths, (SIMULATED_BATCHES, rows)).max(1)
    usual = rows * float(np.median(widths))
    shape = Shape(ladder[-1], max(1, min(rows, math.ceil(usual / ladder[-1]), MOST_TOKENS_A_PASS // ladder[-1])))

    def seconds(chosen: list[int]) -> float:
        padded = np.array(chosen)[np.searchsorted(chosen, widths)]
        passes = np.ceil(rows / (shape.tokens // padded))
        each = {length: run.work.forward_seconds(shape.tokens, shape.tokens * length) for length in chosen}
        steps = run.batches * run.passes * np.mean(passes * np.array([each[length] for length in padded]))
        return steps + run.compile_seconds(len(chosen))

    chosen = [ladder[-1]]
    while (best := min((sorted({*chosen, length}) for length in ladder), key=seconds)) != chosen:
        chosen = best
    plan = Plan([shape], min(cheapest_tile(widths * rows), 512), multiple, work=run.work, is_open=True)
    plan.row_lengths, plan.piece = chosen, max(1, min(math.ceil(usual), LARGEST_PIECE) // shape.tokens) * shape.tokens
    plan.sequences = next((x for x in SEQUENCES_A_ROW[1:] if x >= shape.length / np.mean(lengths)), SEQUENCES_A_ROW[-1])
    plan.layers_a_program = _layers_a_program(plan, run, {shape: math.ceil(usual / shape.tokens)})
    return plan


def cheapest_tile(labels: Sequence[int] | np.ndarray) -> int:
    return min(TILES, key=lambda tile: np.ceil(np.maximum(labels, 1) / tile).mean() * (tile + TILE_OVERHEAD))


def _grid(longest: int, sequences: int, multiple: int) -> np.ndarray:
    """The lengths to choose from. Attention pads a row to a multiple of 128 by itself."""
    step = MULTIPLE // 2 if multiple == MULTIPLE else multiple
    top = max(longest, min(sequences * longest, max(4 * longest, 2 * MOST_TOKENS_A_PASS)))
    steps = {round_up(size, 2 ** (size.bit_length() - 5)) for size in (*range(MULTIPLE, top, 64), max(top, MULTIPLE))}
    fitted = round_up(longest, 512 if longest > 4096 else step)
    return np.array(sorted({round_up(size, step) for size in (*steps, max(fitted, MULTIPLE))}))


def _trees(examples: Iterable[Example], plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """Their tokens and their sequences."""
    trees: list[list[int]] = []
    for shared, lengths in examples:
        for index, length in enumerate(lengths):
            joins = index > 0 and shared >= length * dealing.WORTH_SHARING and trees[-1][1] < plan.sequences
            if joins and trees[-1][0] + length - shared <= (plan.largest_tree or 0):
                trees[-1] = [trees[-1][0] + length - shared, trees[-1][1] + 1]
            else:
                trees.append([length, 1])
    sizes, counts = np.array(trees).T
    return sizes, counts


def _largest_tree(examples: list[Example], plan: Plan, lengths: np.ndarray) -> int:
    """Attention takes a row as one sequence, so long branches on a short prefix cost more together than apart."""

    def flops(limit: int) -> float:
        sizes = _trees(examples, replace(plan, largest_tree=limit))[0].astype(float)
        return plan.work.as_planned().forward_flops(sizes.sum(), np.square(sizes).sum())

    costs = {limit: flops(limit) for limit in lengths[:: max(1, len(lengths) // 8)].tolist()}
    return next(limit for limit, cost in costs.items() if cost <= 1.03 * min(costs.values()))


def _spread(examples: list[Example], plan: Plan) -> float:
    """Enough for most trees. In the others, some sequences get their own prefix."""
    if plan.work.window is None:
        return 0.0
    shares = [
        (len(lengths) - 1) * min(shared, plan.work.window - 1) / (sum(lengths) - (len(lengths) - 1) * shared)
        for shared, lengths in examples
    ]
    return min(4.0, math.ceil(np.quantile(shares, 0.8) * 4) / 4)


def _layers_a_program(plan: Plan, run: Run, passes: dict[Shape, float]) -> int:
    """`passes` says how often a batch runs each shape."""

    def seconds(layers: int) -> float:
        a_batch = sum(count * run.work.pass_seconds(shape, plan.sequences, layers) for shape, count in passes.items())
        return run.batches * run.passes * a_batch + run.compile_seconds(len(passes), layers)

    return min(range(1, run.work.most_layers_a_program + 1), key=seconds)


class _Choice:
    """Adds the length that saves most, then lets each of the others move. Lengths are places in the grid."""

    def __init__(self, plan: Plan, batches: list[list[Example]], grid: np.ndarray, longest: int, run: Run) -> None:
        self._plan, self._grid, self._run = plan, grid, run
        self._seconds = np.array([run.work.pass_seconds(Shape(length), plan.sequences) for length in grid.tolist()])
        tables, self._tokens, tried = [], 0.0, grid[:: max(1, len(grid) // 16)].tolist()
        for batch in batches:
            sizes, counts = _trees(batch, plan)
            ways = dealing.ways(sizes, counts, tried, plan.sequences)
            needs = np.searchsorted([0, *grid], dealing.row_sizes(ways, sizes, counts, plan.sequences))
            places = needs + np.arange(len(ways))[:, None] * (len(grid) + 2)
            tables.append(np.bincount(places.ravel(), minlength=len(ways) * (len(grid) + 2)).reshape(len(ways), -1))
            longest, self._tokens = max(longest, sizes.max()), self._tokens + sizes.sum() / len(batches)
        # [batches, ways, lengths and one beyond]: how many rows need each.
        shape = max(map(len, tables)), len(grid) + 2
        self._needs = np.stack([np.resize(table, shape)[:, 1:] for table in tables]).astype(np.float32)
        self._top = int(np.searchsorted(grid, longest))

    def made(self) -> tuple[float, Plan]:
        """The time of the run's steps, and the plan."""
        run, plan, chosen = self._run, self._plan, self._with_one_more([])
        while len(chosen) < MOST_SHAPES:
            more = self._with_one_more(chosen)
            for _ in chosen:
                more = self._with_one_more(more[1:])
            if not self._is_worth(chosen, more):
                break
            chosen = more
        used = self._used(chosen)
        passes = {Shape(int(self._grid[place])): used[place] for place in sorted(set(chosen))}
        plan.shapes, plan.layers_a_program = list(passes), _layers_a_program(plan, run, passes)
        return self._run_seconds(chosen), plan

    def _is_worth(self, chosen: list[int], more: list[int]) -> bool:
        run, before, after = self._run, self._run_seconds(chosen), self._run_seconds(more)
        if before - after > run.compile_seconds(1):
            return True
        if not run.trains or after > 0.999 * before:
            return False
        if len(chosen) == 1 and after < 0.9 * before and self._fill(chosen) < SHORT_FILL:
            return True
        return run.compile_seconds(len(chosen)) <= COMPILING_SHARE * after and self._fill(chosen) < LONG_FILL

    def _with_one_more(self, chosen: list[int]) -> list[int]:
        options = [[*chosen, place] for place in range(len(self._grid)) if max([*chosen, place]) >= self._top]
        prices = np.stack([self._prices(option) for option in options], 1)
        costs = (self._needs.reshape(-1, len(prices)) @ prices).reshape(*self._needs.shape[:2], -1)
        return options[costs.min(1).mean(0).argmin()]

    def _served_by(self, chosen: list[int]) -> np.ndarray:
        """For each need, the shortest of the chosen that holds it, or one beyond the grid."""
        places = np.array([*sorted(chosen), len(self._grid)])
        return places[np.searchsorted(places, np.arange(len(self._grid) + 1))]

    def _prices(self, chosen: list[int]) -> np.ndarray:
        return np.append(self._seconds, 1e12)[self._served_by(chosen)].astype(np.float32)

    def _used(self, chosen: list[int]) -> np.ndarray:
        """The rows of each length in a mean batch."""
        best = self._needs[np.arange(len(self._needs)), (self._needs @ self._prices(chosen)).argmin(1)]
        return np.bincount(self._served_by(chosen), best.mean(0), len(self._grid) + 1)[:-1]

    def _run_seconds(self, chosen: list[int]) -> float:
        return self._run.batches * self._run.passes * float(self._used(chosen) @ self._seconds)

    def _fill(self, chosen: list[int]) -> float:
        return self._tokens / float(self._used(chosen) @ self._grid)
