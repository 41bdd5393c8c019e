"""The trainer's side of the probe: one row of one shape, so it compiles once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from neuron_hf.backend import DEVICE, modes
from neuron_hf.backend.transfer import download
from neuron_hf.model.inspection import Unsupported
from neuron_hf.shapes.plan import Plan
from neuron_hf.shapes.shape import MULTIPLE, Shape
from neuron_hf.training.scorer import IGNORED, Batch, HeadOptions, Scorer
from neuron_hf.vllm import probe

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Policy:
    def __init__(
        self, model: PreTrainedModel, row: list[int], autocast: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._model = model
        self._core = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._ids = torch.tensor([row])
        self._autocast = autocast
        self._plan = Plan([Shape(MULTIPLE)], tile=MULTIPLE, sequences=1)

    def log_probs(self, tokens: list[int], on_fixed_shapes: bool) -> list[float]:
        """Of one token after each of `probe.POSITIONS`, at temperature 1 and without dropout."""
        with modes.suspended(), torch.no_grad(), _evaluating(self._model), self._autocast():
            if on_fixed_shapes:
                try:
                    return self._by_scorer(tokens)
                except Unsupported:
                    pass
            return self._by_stock_forward(tokens)

    def _by_scorer(self, tokens: list[int]) -> list[float]:
        targets = torch.full_like(self._ids, IGNORED)
        targets[0, probe.POSITIONS] = torch.tensor(tokens)
        batch = Batch(self._ids, torch.ones_like(self._ids))
        scores = Scorer(self._core, self._plan, self._model).token_scores(batch, targets, HeadOptions())
        return scores["log_probs"][0, probe.POSITIONS].tolist()

    def _by_stock_forward(self, tokens: list[int]) -> list[float]:
        ids = nn.functional.pad(self._ids, (0, MULTIPLE - probe.LENGTH), value=int(self._ids[0, -1]))
        (logits,) = download([self._model(input_ids=ids.to(DEVICE), use_cache=False).logits.contiguous()])
        return logits[0, probe.POSITIONS].float().log_softmax(1)[range(len(tokens)), tokens].tolist()


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
