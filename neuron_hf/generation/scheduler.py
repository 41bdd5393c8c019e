"""Which request sits in which slot, and what runs next. Plain Python: it handles no tensors."""

from collections import deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from neuron_hf.generation.pages import Pages
from neuron_hf.generation.plan import BURST

if TYPE_CHECKING:
    from neuron_hf.generation.embeddings import Embedded


@dataclass(eq=False)
class Request:
    prompt: tuple[int, ...]
    limit: int  # new tokens at most
    embedded: "Embedded | None" = None
    adapter: str | None = None
    seed: tuple[int, int] = (0, 0)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False

    @property
    def text(self) -> tuple[int, ...]:
        return (*self.prompt, *self.tokens)

    @property
    def content(self) -> Hashable:
        return self.text, self.embedded

    @property
    def latest(self) -> int:
        return self.tokens[-1] if self.tokens else self.prompt[-1]

    @property
    def position(self) -> int:
        """Of `latest`, the token that the next step reads."""
        return len(self.prompt) + len(self.tokens) - 1

    @property
    def remaining(self) -> int:
        return self.limit - len(self.tokens)


class Scheduler:
    def __init__(self, pages: Pages, requests: Sequence[Request], stop_tokens: Collection[int], shares: bool) -> None:
        """Without `shares`, equal prompts are prefilled apart, as they must be under dropout."""
        self.plan, self.pages, self.stop_tokens = pages.plan, pages, stop_tokens
        self.slots: list[Request | None] = [None] * self.plan.slots
        self._shares, self._ends = shares, {request: request.position + self.plan.new_tokens for request in requests}
        groups: dict[Hashable, list[Request]] = {}
        for request in requests:
            groups.setdefault(request.content, []).append(request)
        # Equal prompts are admitted one after another, so that one prefill serves them all.
        self._waiting = deque(request for group in groups.values() for request in group)

    @property
    def running(self) -> list[Request]:
        return [request for request in self.slots if request]

    def admit(self) -> None:
        """Free the slots of requests that have finished or outgrown the cache, and give them to waiting ones."""
        for slot, request in enumerate(self.slots):
            if request and (request.finished or request.position + min(BURST, request.remaining) > self._ends[request]):
                self.slots[slot] = None
                self.pages.release(slot)
        self._waiting = deque(request for request in self._waiting if not request.finished)
        for slot in [slot for slot, request in enumerate(self.slots) if request is None][: len(self._waiting)]:
            request = self._waiting[0]
            if not self.pages.attach(slot, request.content if self._shares else request, request.position):
                break
            self.slots[slot] = self._waiting.popleft()

    def narrow(self) -> None:
        """Once none wait, gather the running requests in the narrowest planned width."""
        width = len(self.slots) if self._waiting else self.plan.width_for(len(self.running))
        free = (slot for slot in range(width) if self.slots[slot] is None)
        for source in range(width, len(self.slots)):
            if self.slots[source]:
                self.slots[target := next(free)] = self.slots[source]
                self.pages.move(source, target)
        del self.slots[width:]

    def next_burst(self) -> tuple[int, int]:
        """Its steps, and the level of pages that they read."""
        steps = min(BURST, max(request.remaining for request in self.running))
        for slot, request in enumerate(self.slots):
            if request:
                self.pages.extend(slot, request.position, min(steps, request.remaining))
        return steps, self.pages.compact(self.plan.levels_of(len(self.slots)))

    def record(self, tokens: Sequence[Sequence[int]], logprobs: Sequence[Sequence[float]] | None = None) -> None:
        """Take a burst's tokens, [slot][step]. The device runs on past a row's end; those tokens are dropped here."""
        for slot, request in enumerate(self.slots):
            for step, token in enumerate(tokens[slot]):
                if request is None or request.finished:
                    break
                request.tokens.append(token)
                if logprobs is not None:
                    request.logprobs.append(logprobs[slot][step])
                request.finished = token in self.stop_tokens or not request.remaining
