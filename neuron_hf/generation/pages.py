"""Which page of the cache holds which tokens. Plain Python: it handles no tensors.

Layers with the same window have pools of the same sizes, and use the same pages of them. The last page of each pool
takes the writes that nothing will read.
"""

import heapq
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from neuron_hf.generation.plan import Plan, Window

T = TypeVar("T")
PROMPTS, OWN = 0, 1  # the pools
STATES = "states"  # of the recurrent layers, which have a row for each slot
Route = tuple[int, int]  # from, to


@dataclass(eq=False)
class Prompt:
    key: Hashable
    length: int  # of what is cached: all but its last token, which the first decode step reads
    pages: dict[Window, list[int]]
    readers: list[int | None]  # their slots

    def start(self, window: Window) -> int:
        return 0 if window is None else max(0, self.length + 1 - window)


@dataclass
class _Row:
    prompt: Prompt
    pages: dict[Window, list[tuple[int, int]]]  # each with the position of its first token


class PageMap(NamedTuple, Generic[T]):
    """The pools of one window, for one burst."""

    prompt_readers: T  # [pages, readers]
    prompt_spans: T  # [pages, 2] the positions of the first token and beyond the last
    own: T  # [pages, 2] the reader, and the position of the first token
    partials: T  # [rows, pages a row] what to sum, among the pages' results for each reader; -1 for nothing
    writes: T  # [rows, 3] the position at which the page being written starts, that page, and the next


@dataclass
class Pending:
    """What the device must do, in this order, before its next step."""

    prefills: list[tuple[Prompt, int]] = field(default_factory=list)  # each with its first slot
    copies: list[dict[object, list[Route]]] = field(default_factory=list)  # by (window, pool), or STATES


class Pages:
    def __init__(self, plan: Plan, windows: Sequence[Window], has_states: bool) -> None:
        self.plan, self.windows = plan, list(dict.fromkeys(windows))
        self._has_states = has_states
        self._free = {(w, pool): list(range(size)) for w in self.windows for pool, size in enumerate(plan.pools(w))}
        self._rows: dict[int, _Row] = {}
        self._prompts: dict[Hashable, list[Prompt]] = {}
        self._pending = Pending()

    def attach(self, slot: int, key: Hashable, length: int) -> bool:
        """Start a row on a prompt, which is prefilled unless an equal one is cached. False if there is no room."""
        fresh = next((first for prompt, first in self._pending.prefills if prompt.key == key), None)
        # The state at the end of a prompt lasts only until its row's first step.
        known = list(self._prompts.get(key, ()) if fresh is not None or not self._has_states else ())
        if (prompt := self._with_room(known) or self._new_prompt(key, length, known)) is None:
            return False
        if not known:
            self._pending.prefills.append((prompt, slot))
        elif self._has_states and fresh is not None:
            self._copy(STATES, [(fresh, slot)])
        self._join(slot, prompt, {window: [] for window in self.windows})
        return True

    def fork(self, source: int, slot: int) -> bool:
        """Start a row as a copy of another."""
        row = self._rows[source]
        known = self._prompts[row.prompt.key]
        if (prompt := self._with_room(known) or self._new_prompt(row.prompt.key, row.prompt.length, known)) is None:
            return False
        pages = {w: [(first, self._take(w, OWN)) for first, _ in own] for w, own in row.pages.items()}
        for window, own in pages.items():
            self._copy((window, OWN), [(old, new) for (_, old), (_, new) in zip(row.pages[window], own, strict=True)])
        self._copy(STATES, [(source, slot)] * self._has_states)
        self._join(slot, prompt, pages)
        return True

    def release(self, slot: int) -> None:
        row = self._rows.pop(slot)
        row.prompt.readers[row.prompt.readers.index(slot)] = None
        is_unread = all(reader is None for reader in row.prompt.readers)
        for window, own in row.pages.items():
            self._give_back(window, OWN, [page for _, page in own])
            self._give_back(window, PROMPTS, row.prompt.pages[window] if is_unread else [])
        if is_unread:
            self._prompts[row.prompt.key].remove(row.prompt)

    def move(self, source: int, slot: int) -> None:
        row = self._rows[slot] = self._rows.pop(source)
        row.prompt.readers[row.prompt.readers.index(source)] = slot
        self._copy(STATES, [(source, slot)] * self._has_states)

    def extend(self, slot: int, position: int, steps: int) -> None:
        """Room for the row's next writes. What has left a window is given up."""
        row, size = self._rows[slot], self.plan.own_page
        for window, own in row.pages.items():
            end = own[-1][0] + size if own else position
            while own and window is not None and own[0][0] + size <= position + 1 - window:
                self._give_back(window, OWN, [own.pop(0)[1]])
            own += [(first, self._take(window, OWN)) for first in range(end, position + steps, size)]

    def compact(self, levels: Sequence[int]) -> int:
        """The lowest level that holds all written pages. Any that lie beyond it are moved."""
        used = max((sum(len(row.pages[w]) for row in self._rows.values()) for w in self.windows), default=0)
        level = next(level for level in levels if level >= used)
        for window, own in (entry for row in self._rows.values() for entry in row.pages.items()):
            for index, (first, page) in enumerate(own):
                if page >= level:
                    own[index] = first, self._take(window, OWN)
                    self._copy((window, OWN), [(page, own[index][1])])
                    self._give_back(window, OWN, [page])
        return level

    def take_pending(self) -> Pending:
        pending, self._pending = self._pending, Pending()
        return pending

    def page_map(self, window: Window, positions: Sequence[int | None], level: int) -> PageMap[np.ndarray]:
        """`positions` are those of the tokens that the rows read next."""
        plan, (prompt_pages, spare) = self.plan, self.plan.pools(window)
        readers, spans = np.zeros((prompt_pages, plan.readers), int), np.zeros((prompt_pages, 2), int)
        own, writes = np.zeros((min(level, spare), 2), int), np.tile([0, spare, spare], (len(positions), 1))
        partials = np.full((len(positions), sum(plan.pages_a_row(window))), -1)
        for slot, row in self._rows.items():
            prompt, place, position = row.prompt, row.prompt.readers.index(slot), positions[slot] or 0
            shared, (firsts, pages) = np.array(prompt.pages[window], int), np.array(row.pages[window]).T
            readers[shared, place], own[pages, 0], own[pages, 1] = slot, slot, firsts
            spans[shared, 0] = prompt.start(window) + plan.prompt_page * np.arange(len(shared))
            spans[shared, 1] = prompt.length
            results = np.concatenate([shared * plan.readers + place, prompt_pages * plan.readers + pages])
            partials[slot, : len(results)] = results
            current = (position - firsts[0]) // plan.own_page
            writes[slot] = firsts[current], *[*pages[current:], spare][:2]
        return PageMap(readers, spans, own, partials, writes)

    def _with_room(self, prompts: list[Prompt]) -> Prompt | None:
        return next((prompt for prompt in prompts if None in prompt.readers), None)

    def _new_prompt(self, key: Hashable, length: int, equals: list[Prompt]) -> Prompt | None:
        prompt = Prompt(key, length, {}, [None] * self.plan.readers)
        counts = {window: -(-(length - prompt.start(window)) // self.plan.prompt_page) for window in self.windows}
        if any(count > len(self._free[window, PROMPTS]) for window, count in counts.items()):
            return None
        for window, count in counts.items():
            prompt.pages[window] = [self._take(window, PROMPTS) for _ in range(count)]
            if equals:
                self._copy((window, PROMPTS), list(zip(equals[0].pages[window], prompt.pages[window], strict=True)))
        self._prompts.setdefault(key, []).append(prompt)
        return prompt

    def _join(self, slot: int, prompt: Prompt, pages: dict[Window, list[tuple[int, int]]]) -> None:
        prompt.readers[prompt.readers.index(None)] = slot
        self._rows[slot] = _Row(prompt, pages)

    def _copy(self, kind: object, routes: list[Route]) -> None:
        """The copies of one launch read before any of them writes, so one that needs another's result comes later."""
        rounds = self._pending.copies
        for route in routes:
            if not rounds or any(target in route for _, target in rounds[-1].get(kind, ())):
                rounds.append({})
            rounds[-1].setdefault(kind, []).append(route)

    def _take(self, window: Window, pool: int) -> int:
        return heapq.heappop(self._free[window, pool])

    def _give_back(self, window: Window, pool: int, pages: list[int]) -> None:
        for page in pages:
            heapq.heappush(self._free[window, pool], page)
