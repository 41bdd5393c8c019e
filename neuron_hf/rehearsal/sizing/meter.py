"""Says what each block of a shapes-only core's memory is for."""

import functools
import sys
from types import CodeType, FrameType

import torch
from transformers import Trainer, TrainerCallback

from neuron_hf.backend.emulator.shapes_only.allocator import Memory
from neuron_hf.model import quantized
from neuron_hf.rehearsal.sizing import results

# A block is first named after the innermost of these that made it. The backward pass has none of them on its stack.
_MAKERS = {
    "neuron_hf/training/mixing.py": None,  # every op of a run passes through it
    "neuron_hf/generation/": results.GENERATION,
    "neuron_hf/training/head/": results.HEAD,
    "neuron_hf/training/updates.py": results.OPTIMIZER,
    "neuron_hf/training/": results.ACTIVATIONS,
    "torch/autograd/graph.py": results.ACTIVATIONS,
    "torch/distributed/fsdp/": results.COLLECTIVES,
    "torch/nn/parallel/distributed.py:_run_ddp_forward": results.ACTIVATIONS,
    "torch/nn/parallel/": results.COLLECTIVES,
    "torch/optim/": results.OPTIMIZER,
    "transformers/optimization.py": results.OPTIMIZER,
}


def part_of_caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if part := _part_of(frame.f_code):
            return part
        frame = frame.f_back
    return results.ACTIVATIONS


@functools.cache
def _part_of(code: CodeType) -> str | None:
    place = f"{code.co_filename}:{code.co_name}"
    return next((part for maker, part in _MAKERS.items() if maker in place), None)


class Meter(TrainerCallback):
    def __init__(self, memory: Memory, trainer: Trainer) -> None:
        self._memory = memory
        self._trainer = trainer

    def on_train_begin(self, *_: object, **__: object) -> None:
        """Until now a model may have been whole, which a real run would have kept on the host."""
        self._memory.reset_peak()

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._memory.phase = "training"

    def on_optimizer_step(self, *_: object, **__: object) -> None:
        trainer, name = self._trainer, self._memory.name
        for model in (getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())):
            if isinstance(model, torch.nn.Module):
                name([*model.parameters(), *model.buffers()], results.OTHER_MODELS)
        name([*trainer.model.parameters(), *trainer.model.buffers()], results.WEIGHTS)
        name(list(quantized.scales_outside(trainer.model)), results.WEIGHTS)
        name([weight.grad for weight in trainer.model.parameters() if weight.grad is not None], results.GRADIENTS)

    def on_step_end(self, *_: object, **__: object) -> None:
        self._memory.phase = "evaluation"
