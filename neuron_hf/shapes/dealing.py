"""Ways to deal a batch into rows. What is dealt is trees: sequences that share a prefix, or one alone."""

import bisect
import functools
import heapq
from collections.abc import Sequence

import numpy as np

WORTH_SHARING = 1 / 8  # of a sequence; a shorter prefix saves less than a larger tree costs in padding and attention
_TRIED_IN_FULL = 5  # trees; they can be dealt in 52 ways


def ways(sizes: np.ndarray, counts: np.ndarray, lengths: Sequence[int], most: int) -> np.ndarray:
    """[ways, trees]: the row of each tree, which has so many tokens and sequences. A row takes `most` sequences."""
    alone = np.arange(len(sizes))[None]
    if most == 1:
        return alone
    groups = _merged(sizes)
    found = [alone, _partitions(int(groups.max()) + 1)[:, groups]]
    if len(sizes) > _TRIED_IN_FULL:
        found += [_best_fit(sizes.tolist(), counts.tolist(), length, most)[None] for length in lengths]
    return np.concatenate(found)


def row_sizes(rows: np.ndarray, sizes: np.ndarray, counts: np.ndarray, most: int) -> np.ndarray:
    """[ways, trees]: the tokens in each row of each way. One with too many sequences is endless."""
    places = (rows + np.arange(len(rows))[:, None] * len(sizes)).ravel()
    tokens, held = (np.bincount(places, np.tile(x, len(rows)), rows.size).reshape(rows.shape) for x in (sizes, counts))
    return np.where(held > most, np.inf, tokens)


@functools.cache
def _partitions(count: int) -> np.ndarray:
    found = [[0]]
    for _ in range(count - 1):
        found = [[*rows, row] for rows in found for row in range(max(rows) + 2)]
    return np.array(found)


def _merged(sizes: np.ndarray) -> np.ndarray:
    """The group of each tree, when each goes, largest first, into the lightest of a few groups."""
    groups, loads = np.zeros(len(sizes), int), [(0, group) for group in range(_TRIED_IN_FULL)]
    for tree in np.argsort(-sizes, kind="stable").tolist():
        load, groups[tree] = loads[0]
        heapq.heapreplace(loads, (load + int(sizes[tree]), loads[0][1]))
    return groups


def _best_fit(sizes: list[int], counts: list[int], length: int, most: int) -> np.ndarray:
    """Each tree goes, largest first, into the row that it fills best. One that is too large gets its own."""
    rows, opened = [0] * len(sizes), 0
    free: list[tuple[int, int, int]] = []  # room, row and sequences
    for tree in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        places = range(bisect.bisect_left(free, (sizes[tree],)), len(free))
        place = next((place for place in places if free[place][2] + counts[tree] <= most), None)
        room, rows[tree], held = (length, opened, 0) if place is None else free.pop(place)
        opened += place is None
        if room > sizes[tree] and held + counts[tree] < most:
            bisect.insort(free, (room - sizes[tree], rows[tree], held + counts[tree]))
    return np.array(rows)
