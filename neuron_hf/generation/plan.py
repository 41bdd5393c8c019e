"""The device shapes of generation, chosen before the first token."""

import math
from dataclasses import dataclass

TILE = 128
MOST_SLOTS = 256  # about where a decode step stops being bound by reading the weights
# Each further shape costs compiles, and is planned once a run has this many decode steps to repay them.
_STEPS_FOR_ANOTHER_CONTEXT = (256, 2048, 16384)
_STEPS_FOR_ANOTHER_WIDTH = (2048, 16384)
_CHUNKS = ((64, 64), (128, 1024), (512, math.inf))  # (tokens of a prefill step, for prompts of up to)


@dataclass(frozen=True)
class Plan:
    widths: tuple[int, ...]  # rows of a decode step, ascending; the narrower ones serve the last rows of a round
    contexts: tuple[int, ...]  # cached positions that attention reads, ascending
    chunk: int  # prompt tokens of a prefill step

    @property
    def slots(self) -> int:
        return self.widths[-1]

    @property
    def capacity(self) -> int:
        return self.contexts[-1]

    def width_for(self, rows: int) -> int:
        return next(width for width in self.widths if width >= rows)

    def context_for(self, length: int) -> int:
        return next(context for context in self.contexts if context >= length)

    def __str__(self) -> str:
        return f"{self.slots} slots, contexts of {', '.join(map(str, self.contexts))} tokens"


def make_plan(*, rows: int, length: int, new_tokens: int, rounds: int, cache_tokens: int) -> Plan:
    """`length` counts a prompt and its completion. The cache, staging row included, gets `cache_tokens` at most."""
    capacity = _whole_tiles(length)
    slots = max(1, min(rows, MOST_SLOTS, cache_tokens // capacity - 1))
    steps = rounds * new_tokens
    contexts = {_whole_tiles(capacity >> halvings) for halvings in range(_count(steps, _STEPS_FOR_ANOTHER_CONTEXT))}
    has_tail = new_tokens >= 64 and slots >= 8
    widths = {-(-slots >> halvings) for halvings in range(_count(steps, _STEPS_FOR_ANOTHER_WIDTH) if has_tail else 1)}
    prefilled = length - new_tokens - 1
    chunk = next(size for size, longest in _CHUNKS if prefilled <= longest)
    return Plan(tuple(sorted(widths)), tuple(sorted(contexts)), chunk)


def with_headroom(size: int) -> int:
    """The next power of two, so that sizes that creep up cause few plans."""
    return 1 << (size - 1).bit_length()


def _count(steps: int, thresholds: tuple[int, ...]) -> int:
    return 1 + sum(steps >= threshold for threshold in thresholds)


def _whole_tiles(length: int) -> int:
    return max(1, -(-length // TILE)) * TILE
