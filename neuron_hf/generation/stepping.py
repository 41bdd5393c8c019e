"""Stock `generate` chooses each token on the host, and the engine's programs give it one row of logits for each."""

import functools
from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from neuron_hf.backend import modes
from neuron_hf.generation.engine import Engine
from neuron_hf.generation.options import Stepped, unpadded
from neuron_hf.generation.runner import Runner
from neuron_hf.generation.scheduler import Request
from neuron_hf.model import copies

Text = tuple[int, ...]


def stepped(model: PreTrainedModel, engine: Engine, call: Stepped, dtype: torch.dtype | None) -> PreTrainedModel:
    """A copy of the model for stock `generate`, which must keep no cache, so that it hands over whole texts."""
    stepper = _Stepper(functools.partial(engine.for_logits, call, dtype))

    @functools.wraps(model.forward, updated=())  # stock checks its arguments against the signature
    def forward(input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: object) -> object:
        with modes.suspended():
            mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
            texts = unpadded(input_ids, mask, len(model.get_input_embeddings().weight))
            return CausalLMOutputWithPast(logits=stepper.logits(texts)[:, None])

    vars(stand_in := copies.shallow(model))["forward"] = forward
    return stand_in


class _Stepper:
    def __init__(self, open_runner: Callable[[Sequence[Text]], Runner]) -> None:
        self._open = open_runner
        self._runner: Runner | None = None
        self._held: dict[int, Text] = {}  # by slot
        self._steps = 0

    def logits(self, texts: Sequence[Text]) -> torch.Tensor:
        if self._runner is None or self._steps == self._runner.plan.new_tokens or not self._go_on(self._runner, texts):
            self._runner, self._held, self._steps = None, {}, 0  # its cache, before the next is allocated
            self._runner = self._open(texts)
            for slot, text in enumerate(texts):
                is_attached = self._runner.pages.attach(slot, slot if self._runner.drops_out else text, len(text) - 1)
                assert is_attached, "the plan holds these texts"
            self._held = dict(enumerate(texts))
        runner, self._steps = self._runner, self._steps + 1
        slots = [Request(self._held[slot], 1) if slot in self._held else None for slot in range(runner.plan.slots)]
        for slot, text in self._held.items():
            runner.pages.extend(slot, len(text) - 1, 1)
        with runner.modes():
            return runner.logits(slots, runner.pages.compact(runner.plan.levels))[list(self._held)]

    def _go_on(self, runner: Runner, texts: Sequence[Text]) -> bool:
        """False if some text does not follow from a held one."""
        places = placed(texts, self._held, runner.plan.slots)
        for slot in self._held.keys() - {parent for _, parent in places}:
            runner.pages.release(slot)
        self._held = {slot: text for text, (slot, _) in zip(texts, places, strict=True)}
        return all(
            parent is not None and (parent == slot or runner.pages.fork(parent, slot)) for slot, parent in places
        )


def placed(texts: Sequence[Text], held: dict[int, Text], size: int) -> list[tuple[int, int | None]]:
    """For each text its slot, and a slot that holds all but its last token. No slot that is read is overwritten."""
    unclaimed: dict[Text, list[int]] = {}
    for slot, text in held.items():
        unclaimed.setdefault(text, []).append(slot)
    kept = [slots.pop() if (slots := unclaimed.get(text[:-1])) else None for text in texts]
    parents = {text[:-1]: slot for text, slot in zip(texts, kept, strict=True) if slot is not None}
    free = iter(sorted(set(range(size)).difference(kept)))
    return [
        (next(free), parents.get(text[:-1])) if slot is None else (slot, slot)
        for text, slot in zip(texts, kept, strict=True)
    ]
