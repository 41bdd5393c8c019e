"""The lengths of the data, the shapes that were planned for it, and how full each training batch left its shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from neuron_hf import backend
from neuron_hf.model import wrappers
from neuron_hf.patching import wrap
from neuron_hf.shapes import lengths
from neuron_hf.shapes.plan import Plan
from neuron_hf.trainer_patches.trainer import trl_trainers
from neuron_hf.trainer_patches.trainer.fixed import eligibility
from neuron_hf.training import arithmetic
from neuron_hf.training.boundary import text_models
from neuron_hf.training.calls import Calls
from neuron_hf.training.layout import PADDING
from neuron_hf.training.mixing import Mixing
from neuron_hf.training.rows.arrangement import Arrangement
from neuron_hf.training.scorer import Batch, Hidden, Scorer

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer

BINS = 48


class LengthWatch:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.reason = eligibility.refusal(trainer)
        self.path = "fixed" if self.reason is None else "stock"
        self.step: int | None = None  # while one is under way
        self._batches: list[dict[str, int]] = []
        self._lengths: list[int] = []
        self._most_slots = 0  # of a call after the first step
        if self.path == "fixed":
            wrap(Scorer, "hidden", self._hidden, ExitStack())
            wrap(Calls, "_own_forward", self._own_forward, ExitStack())
        elif isinstance(backbone := getattr(wrappers.core(trainer.model), "base_model", None), torch.nn.Module):
            backbone.register_forward_pre_hook(self._see_inputs, with_kwargs=True)

    def result(self) -> dict[str, Any]:
        plan, trainer = self._plan(), self._trainer
        shapes = plan.shapes if plan else []
        rows = [shape.length for shape in shapes]
        generates = trl_trainers.kind_of(trainer) in trl_trainers.GENERATING
        surveyed = np.zeros(0, int) if generates else lengths.of_rows(trainer.train_dataset, None, None)
        found = surveyed.clip(max=getattr(trainer.args, "max_length", None) or 2**31)
        found = found if len(found) else np.array(self._lengths, int)
        width = -(-max([int(found.max(initial=1)), *rows]) // BINS)
        slots = sum(batch["slots"] for batch in self._batches)
        return {
            "shapes": [{"name": str(shape), "slots": shape.tokens} for shape in shapes],
            "row_lengths": rows,
            "batches": self._batches,
            "waste": 1 - sum(batch["tokens"] for batch in self._batches) / slots if slots else None,
            "histogram": {
                "of": "training examples" if len(surveyed) else "sequences in these steps",
                "width": width,
                "counts": np.bincount((found - 1).clip(0) // width).tolist(),
            },
        }

    def missed_the_largest(self) -> bool:
        """Whether no step ran a batch as large as the warm-up's once the optimizer had its state."""
        boundary = vars(self._trainer).get("_neuron_boundary")
        plan = boundary.training.batches if boundary else None
        return plan is not None and sum(plan.worst) > self._most_slots

    def _plan(self) -> Plan | None:
        boundary = vars(self._trainer).get("_neuron_boundary")
        return boundary.training.batches or boundary.plan if boundary else None

    def _is_training(self, model: torch.nn.Module) -> bool:
        return bool(self.step) and torch.is_grad_enabled() and model in text_models(self._trainer.model)

    def _record(self, tokens: int, slots: int, lengths: Sequence[int]) -> None:
        assert self.step is not None
        self._batches.append({"step": self.step, "tokens": int(tokens), "slots": int(slots)})
        self._lengths += lengths

    def _hidden(
        self, original: Callable[..., Hidden], scorer: Scorer, batch: Batch, *args: Any, **kwargs: Any
    ) -> Hidden:
        before = arithmetic.totals[arithmetic.SLOTS]
        hidden = original(scorer, batch, *args, **kwargs)
        if self._is_training(scorer.model):
            is_real = hidden.slot_of != PADDING
            is_real = is_real if batch.attention_mask is None else is_real & (batch.attention_mask != 0)
            slots = arithmetic.totals[arithmetic.SLOTS] - before
            self._most_slots = max(self._most_slots, slots if (self.step or 0) > 1 else 0)
            self._record(len(hidden.slot_of[is_real].unique()), slots, [n for n in is_real.sum(1).tolist() if n])
        return hidden

    def _own_forward(self, original: Callable[..., object], calls: Calls, mode: Mixing, *args: Any) -> object:
        *_, ready, given, named = args
        output = original(calls, mode, *args)
        if ready is None and self._is_training(calls.model) and (found := _row_lengths(given, named)):
            rows, real = found
            arrangement = Arrangement(rows[0], rows[1], *mode.plan.rows(rows[1]))
            self._record(sum(real), arrangement.pieces * arrangement.size, real)
        return output

    def _see_inputs(self, backbone: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_training = not torch.compiler.is_compiling() and self.step and torch.is_grad_enabled()
        if is_training and (found := _row_lengths(args, kwargs)):
            self._record(sum(found[1]), found[0].numel(), found[1])


def _row_lengths(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[torch.Size, list[int]] | None:
    """The shape of a call's batch, and the real tokens in each row."""
    ids, mask = args[0] if args else kwargs.get("input_ids"), kwargs.get("attention_mask")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
        return None
    if not (isinstance(mask, torch.Tensor) and mask.shape == ids.shape):
        return ids.shape, [ids.size(1)] * len(ids)
    return ids.shape, [n for n in (mask if mask.is_cpu else backend.peek(mask)).ne(0).sum(1).tolist() if n]
