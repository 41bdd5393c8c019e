"""A device shape: rows of token slots. The packed layout lays several sequences end to end in each."""

from typing import NamedTuple

MULTIPLE = 128


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def length_ladder(longest: int, multiple: int = MULTIPLE) -> tuple[int, ...]:
    """Rising row lengths up to one that holds `longest`: 128, 256, then multiples of 512, as flash attention needs."""
    top = round_up(longest, 512) if longest > 256 else round_up(max(longest, 1), 128)
    steps = [128, 256, 512, *(size * 2**power for power in range(top.bit_length()) for size in (1024, 1536))]
    lengths = sorted({round_up(step, multiple) for step in [*steps, top] if step <= top})
    return tuple(lengths[: 1 + sum(length < longest for length in lengths)])


class Shape(NamedTuple):
    length: int
    rows: int = 1

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    def __str__(self) -> str:
        return f"{self.tokens} tokens" + f" ({self.rows}x{self.length})" * (self.rows > 1)
