"""End each training run with its path, programs, late compiles, syncs and speed.

Why: nothing else tells a user that a run recompiles.
Remove when: Trainer reports the device's counters itself.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from transformers.trainer_callback import TrainerCallback

from neuron_hf import backend, log
from neuron_hf.report.summary import Summary
from neuron_hf.trainer_patches import registry
from neuron_hf.trainer_patches.patching import wrap


def needed(module: ModuleType) -> bool:
    return True


def apply(module: ModuleType, undo: ExitStack) -> None:
    wrap(module.Trainer, "train", _train, undo)


class _Meter(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._path = _path(trainer)
        self.summary = Summary(self._path)

    def on_train_begin(self, *args: Any, **_: Any) -> None:
        self.summary = Summary(self._path)  # `auto_find_batch_size` starts again

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.summary.end_step(state.num_input_tokens_seen or getattr(self._trainer, "_total_train_tokens", 0))

    def on_evaluate(self, *args: Any, **_: Any) -> None:
        self.summary.resume()

    on_save = on_evaluate


def _train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer.args.device.type != backend.DEVICE:
        return original(trainer, *args, **kwargs)
    meter = _Meter(trainer)
    trainer.callback_handler.callbacks.append(meter)
    try:
        output = original(trainer, *args, **kwargs)
    finally:
        trainer.remove_callback(meter)
    log.announce(str(meter.summary))
    return output


def _path(trainer: Any) -> str:
    from neuron_hf.trainer_patches.fixed.eligibility import refusal

    if (reason := refusal(trainer)) is None:
        return "fixed"
    return f"{'bucketed' if registry.usable('bucketed_path') else 'stock'}: {reason}"
