"""The device shapes of generation, chosen before the first token."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neuron_hf.backend import flash
from neuron_hf.shapes.shape import MULTIPLE, round_up

BURST = 16  # decode steps between two waits for the device
MOST_SLOTS = 256  # about where a decode step stops being bound by reading the weights
MOST_READERS = 16
# Each further shape costs compiles, and is planned once a run has this many decode steps to repay them.
_STEPS_FOR_ANOTHER_LEVEL = (256, 2048, 16384)
_STEPS_FOR_ANOTHER_WIDTH = (2048, 16384)

Window = int | None


class Need(NamedTuple):
    rows: int
    prompts: Sequence[int]  # the lengths that they are likely to have
    longest_prompt: int
    new_tokens: int
    readers: int = 1  # rows that have the same prompt


@dataclass(frozen=True)
class Plan:
    """The cache has two pools of pages for each layer: one of prompts, and one of what each row has written."""

    widths: tuple[int, ...]  # rows of a decode step, ascending; the narrower ones serve the last rows of a round
    levels: tuple[int, ...]  # pages of the second pool that a step reads, ascending
    prefills: tuple[int, ...]  # tokens of a prefill pass, ascending
    readers: int  # of a prompt's page
    longest_prompt: int
    new_tokens: int
    prompt_pages: int

    @property
    def slots(self) -> int:
        return self.widths[-1]

    @property
    def prompt_page(self) -> int:
        return _page_for(self.longest_prompt)

    @property
    def own_page(self) -> int:
        return _page_for(self.new_tokens)

    def pages_a_row(self, window: Window) -> tuple[int, int]:
        """Of each pool, at most. A layer with a window keeps only that."""
        prompt, own = -(-self.longest_prompt // self.prompt_page), -(-self.new_tokens // self.own_page)
        if window is None:
            return prompt, own
        return min(prompt, -(-window // self.prompt_page)), min(own, -(-(window + BURST) // self.own_page) + 1)

    def pools(self, window: Window) -> tuple[int, int]:
        prompt, own = self.pages_a_row(window)
        return min(self.prompt_pages, -(-self.slots // self.readers) * prompt), self.slots * own

    def cached_tokens(self, window: Window) -> int:
        prompt, own = self.pools(window)
        return (prompt + 1) * self.prompt_page + (own + 1) * self.own_page

    def width_for(self, rows: int) -> int:
        return next(width for width in self.widths if width >= rows)

    def levels_of(self, width: int) -> tuple[int, ...]:
        """Those that so many rows may need."""
        most = next(level for level in self.levels if level >= width * self.pages_a_row(None)[1])
        return tuple(level for level in self.levels if level <= most)

    def __str__(self) -> str:
        return f"{self.slots} slots, prompts of {self.longest_prompt} tokens and {self.new_tokens} new ones"


def make_plan(need: Need, rounds: int, fits: Callable[[Plan], bool]) -> Plan:
    """With as many slots as `fits` allows, and at least one."""
    slots = min(need.rows, MOST_SLOTS)
    while not fits(plan := _plan_for(slots, need, rounds)) and slots > 1:
        slots -= 1 if slots <= plan.readers else (slots - 1) % plan.readers + 1
    return plan


def with_headroom(size: int) -> int:
    """The next power of two, so that sizes that creep up cause few plans."""
    return 1 << (size - 1).bit_length()


def _plan_for(slots: int, need: Need, rounds: int) -> Plan:
    readers = max(count for count in range(1, min(MOST_READERS, slots) + 1) if need.readers % count == 0)
    longest = round_up(need.longest_prompt, _page_for(need.longest_prompt))
    new_tokens = round_up(need.new_tokens, BURST)
    steps, groups = rounds * need.new_tokens, -(-slots // readers)
    pages, most = np.ceil(np.array(need.prompts) / _page_for(longest)), -(-longest // _page_for(longest))
    # A round whose prompts are far longer than usual keeps some of them waiting.
    likely = math.ceil(groups * pages.mean() + 3 * math.sqrt(groups) * pages.std())
    full = slots * -(-new_tokens // _page_for(new_tokens))
    halvings = [i for i in range(_count(steps, _STEPS_FOR_ANOTHER_LEVEL)) if not i or new_tokens >> i >= MULTIPLE]
    has_tail = new_tokens >= 64 and slots >= 8
    widths = {-(-slots >> count) for count in range(_count(steps, _STEPS_FOR_ANOTHER_WIDTH) if has_tail else 1)}
    # A pass that the round's prompts fill, since a second costs less than attention over twice the length.
    filled = 1 << min(1024, groups * math.ceil(np.mean(need.prompts))).bit_length() - 1
    top = flash.length_for(max(longest, filled))
    prefills = {top, flash.length_for(top // 4)} if longest > 1024 else {top}
    levels = {-(-full >> count) for count in halvings}
    shapes = (tuple(sorted(sizes)) for sizes in (widths, levels, prefills))
    return Plan(*shapes, readers, longest, new_tokens, min(max(likely, most), groups * most))  # type: ignore[call-arg, arg-type]


def _page_for(tokens: int) -> int:
    return min(max(with_headroom(tokens) // 4, BURST), MULTIPLE)


def _count(steps: int, thresholds: tuple[int, ...]) -> int:
    return 1 + sum(steps >= threshold for threshold in thresholds)
