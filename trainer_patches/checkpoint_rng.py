"""Save the device's random state in checkpoints, and restore it on resume.

Why: `Trainer` knows the generators of other accelerators, but not this one.
Remove when: `needed` is false on the oldest supported Transformers.
"""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from neuron_hf import log
from neuron_hf.backend import DEVICE
from neuron_hf.trainer_patches.patching import mentions, wrap

VERSION = 1  # of our entry in `rng_state.pth`


def needed(module: ModuleType) -> bool:
    return not mentions(module.Trainer._save_rng_state, DEVICE)


def apply(module: ModuleType, undo: ExitStack) -> None:
    wrap(module.Trainer, "_save_rng_state", _save, undo)
    wrap(module.Trainer, "_load_rng_state", _load, undo)


def _save(original: Callable[..., None], trainer: Any, output_dir: str) -> None:
    original(trainer, output_dir)
    if trainer.args.device.type == DEVICE:
        path = _state_file(trainer, output_dir)
        entry = {"version": VERSION, "state": torch.get_device_module(DEVICE).get_rng_state()}
        torch.save(_read(path) | {DEVICE: entry}, path)


def _load(original: Callable[..., None], trainer: Any, checkpoint: str | None) -> None:
    if trainer.args.device.type == DEVICE and checkpoint and (path := _state_file(trainer, checkpoint)).is_file():
        entry = _read(path).get(DEVICE)
        if isinstance(entry, dict) and entry.get("version") == VERSION:
            torch.get_device_module(DEVICE).set_rng_state(entry["state"])
        else:
            log.warn_once(f"{path} has no `{DEVICE}` state that this release reads, so random draws there start afresh")
    original(trainer, checkpoint)  # last, because setting the device's state also reseeds the CPU


def _state_file(trainer: Any, folder: str) -> Path:
    rank = f"_{trainer.args.process_index}" if trainer.args.world_size > 1 else ""
    return Path(folder, f"rng_state{rank}.pth")


def _read(path: Path) -> dict[str, Any]:
    from transformers.trainer import safe_globals

    with safe_globals():
        return torch.load(path, weights_only=True)
