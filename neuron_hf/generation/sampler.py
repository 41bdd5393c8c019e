"""Choose each row's next token on the device, from the distribution that Transformers' processors define.

The device has no `sort` and no `multinomial`. Cut-offs are found by `topk` or by bisection, and the draw is a race
between exponential waiting times.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from neuron_hf.backend.transfer import upload
from neuron_hf.hardware import TOPK_LIMIT
from neuron_hf.model import noise
from neuron_hf.model.counting import running_count

_NEGLIGIBLE = -32.0  # log of a weight that no vocabulary can add up to anything in fp32
_BISECTIONS = 29  # leaves an interval of one fp32 rounding step
_BLOCK = 256


class Controls(NamedTuple):
    """What the program sees of a `Sampling`. Tensors are data; None leaves a step out of the program."""

    temperature: torch.Tensor | None  # None is greedy
    top_k: int | None
    top_p: torch.Tensor | None
    min_p: torch.Tensor | None
    repetition_penalty: torch.Tensor | None
    suppressed: torch.Tensor | None
    delayed: torch.Tensor | None
    delay: torch.Tensor | None


@dataclass(frozen=True)
class Sampling:
    temperature: float | None = None  # None is greedy
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    suppressed: tuple[int, ...] = ()
    delayed: tuple[int, ...] = ()  # suppressed for the first `delay` tokens
    delay: int = 0

    @property
    def program(self) -> tuple[int | None, ...]:
        """Equal for settings that share one compiled program."""
        optional = (self.temperature, self.top_p, self.min_p, self.repetition_penalty)
        return self.top_k, len(self.suppressed), len(self.delayed), *(value is None for value in optional)

    def controls(self) -> Controls:
        def number(value: float | None) -> torch.Tensor | None:
            return None if value is None else upload(torch.tensor([value], dtype=torch.float32))

        def integers(values: tuple[int, ...]) -> torch.Tensor | None:
            return upload(torch.tensor(values)) if values else None

        return Controls(
            number(self.temperature),
            self.top_k,
            number(self.top_p),
            number(self.min_p),
            number(self.repetition_penalty),
            integers(self.suppressed),
            integers(self.delayed),
            integers((self.delay,) if self.delayed else ()),
        )


def choose(
    logits: torch.Tensor,
    controls: Controls,
    waits: torch.Tensor | None,
    produced: torch.Tensor,
    seen: torch.Tensor | None,
) -> torch.Tensor:
    """logits (fp32) and seen are [rows, vocabulary], and produced [rows, 1]. Returns [rows, 1] int32."""
    scores = _restricted(logits, controls, produced, seen)
    if controls.temperature is None or waits is None:
        return scores.argmax(-1, keepdim=True).int()
    return _draw(weigh(scores / controls.temperature, controls), waits)


def waits(seeds: torch.Tensor, produced: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """The noise of each row's draw. It depends on the row's own seed and progress, not on its slot or neighbours."""
    count = -(-vocabulary // _BLOCK) + _BLOCK
    return -torch.vmap(lambda seed, step: noise.uniform(seed, (count,), step))(seeds, produced[:, 0]).log()


def logprob(logits: torch.Tensor, controls: Controls, tokens: torch.Tensor) -> torch.Tensor:
    """As a trainer scores a token: at the temperature, before any penalty or cut-off."""
    scores = logits if controls.temperature is None else logits / controls.temperature
    return scores.gather(1, tokens.long()) - scores.logsumexp(-1, keepdim=True)


def weigh(scores: torch.Tensor, controls: Controls) -> torch.Tensor:
    """Unnormalised probabilities after top-k, top-p and min-p, in that order. The likeliest token weighs 1."""
    scores = scores - scores.amax(-1, keepdim=True)
    leaders, floor = scores, torch.full_like(scores[:, :1], _NEGLIGIBLE)
    if controls.top_k is not None and controls.top_k < scores.shape[1]:
        if controls.top_k < TOPK_LIMIT:
            leaders = scores.topk(controls.top_k).values
            floor = leaders[:, -1:]
            scores = scores.masked_fill(scores < floor, -math.inf)
        else:
            below, _ = _bracket(scores, torch.ones_like(scores), controls.top_k)
            leaders = scores = scores.masked_fill(scores <= below, -math.inf)
    weights = scores.exp()
    if controls.top_p is not None:
        wanted = controls.top_p * weights.sum(-1, keepdim=True)
        below, above = _bracket(leaders, leaders.exp(), wanted)
        # Tokens that tie for the k-th place may be missing from the leaders.
        weights = _nucleus(scores, weights, below, torch.maximum(above, floor), wanted)
    if controls.min_p is not None:
        weights = weights.masked_fill(weights < controls.min_p, 0.0)
    return weights


def _restricted(
    logits: torch.Tensor, controls: Controls, produced: torch.Tensor, seen: torch.Tensor | None
) -> torch.Tensor:
    def among(tokens: torch.Tensor) -> torch.Tensor:
        return (torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)[:, None] == tokens).any(1)

    if seen is not None and (penalty := controls.repetition_penalty) is not None:
        logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
    if controls.suppressed is not None:
        logits = logits.masked_fill(among(controls.suppressed), -math.inf)
    if controls.delayed is not None and controls.delay is not None:
        logits = logits.masked_fill(among(controls.delayed) & (produced < controls.delay), -math.inf)
    return logits


def _bracket(
    scores: torch.Tensor, weights: torch.Tensor, wanted: torch.Tensor | int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Two adjacent cut-offs: the scores over the lower one weigh `wanted` or more, those over the upper one less."""
    below = torch.full_like(scores[:, :1], _NEGLIGIBLE)
    above = torch.zeros_like(below)
    for _ in range(_BISECTIONS):
        middle = (below + above) * 0.5
        enough = torch.where(scores > middle, weights, 0.0).sum(-1, keepdim=True) >= wanted
        below, above = torch.where(enough, middle, below), torch.where(enough, above, middle)
    return below, above


def _nucleus(
    scores: torch.Tensor, weights: torch.Tensor, below: torch.Tensor, above: torch.Tensor, wanted: torch.Tensor
) -> torch.Tensor:
    """Ties at the edge are common among bf16 logits. As after a stable sort, those with the highest ids stay."""
    inside = torch.where(scores > above, weights, 0.0)
    edge = torch.where((scores > below) & (scores <= above), weights, 0.0)
    ties = running_count(edge > 0)
    ahead = inside.sum(-1, keepdim=True) + (ties[:, -1:] - ties) * edge
    return inside + torch.where((ahead < wanted) | (ahead <= 0), edge, 0.0)


def _draw(weights: torch.Tensor, waits: torch.Tensor) -> torch.Tensor:
    """First a block of the vocabulary, then a token in it, which needs few random numbers for many tokens."""
    rows, vocabulary = weights.shape
    blocks = torch.nn.functional.pad(weights, (0, -vocabulary % _BLOCK)).view(rows, -1, _BLOCK)
    count = blocks.shape[1]
    block = (blocks.sum(-1) / waits[:, :count]).argmax(-1, keepdim=True)
    within = blocks.gather(1, block[..., None].expand(rows, 1, _BLOCK))[:, 0]
    return block.int() * _BLOCK + (within / waits[:, count:]).argmax(-1, keepdim=True).int()
