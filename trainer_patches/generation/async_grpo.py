"""Let `AsyncGRPOTrainer` train on the device, while a vLLM server on other cores generates.

Why: it sends weights by NCCL, asks CUDA for the device's name, and attends over its trees with FlashAttention.
Remove when: TRL can sync through a folder, and has a portable form of its tree attention.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from neuron_hf.backend import DEVICE
from neuron_hf.patching import mentions, wrap

if TYPE_CHECKING:
    from trl import AsyncGRPOTrainer

Method = Callable[..., Any]

_ATTRIBUTE = "_neuron_rollouts"
# What we read of a tree. Were one renamed, the model would attend across samples.
_TREE = ("tree_kv_index", "tree_cu_seqlens_k", "tree_segment_parents")

_is_under_construction: ContextVar[bool] = ContextVar("is_under_construction", default=False)


def needed(module: ModuleType) -> bool:
    return not mentions(module.AsyncGRPOTrainer.__init__, DEVICE)


def apply(module: ModuleType, undo: ExitStack) -> None:
    if gone := [name for name in _TREE if not mentions(module.unpad_tree, name)]:
        raise TypeError(f"TRL's trees no longer have {gone}")
    trainer = module.AsyncGRPOTrainer
    wrap(trainer, "__init__", _construct, undo)
    wrap(trainer, "_sync_weight_merged", _sync, undo)
    wrap(module, "_scrub_child_env", _leave_the_cores_alone, undo)
    # The constructor's steps for GPUs, with what stands for each. Our own sync chooses its route afterwards.
    for owner, name, answer in (
        (module, "get_peak_flops_per_device", None),
        (module, "patch_tree_ops", True),
        (module, "WeightTransferClient", None),
        (trainer, "_init_lora_sync", False),
    ):
        wrap(owner, name, partial(_skip, answer), undo)


def _construct(original: Method, trainer: "AsyncGRPOTrainer", *args: object, **kwargs: object) -> None:
    config = inspect.signature(original).bind_partial(trainer, *args, **kwargs).arguments.get("args")
    if config is not None and config.device.type != DEVICE:
        return original(trainer, *args, **kwargs)
    from neuron_hf.trainer_patches.generation import async_rollouts
    from neuron_hf.trainer_patches.trainer import tree_rows

    if config is not None:
        async_rollouts.prepare(config)
    token = _is_under_construction.set(True)
    try:
        original(trainer, *args, **kwargs)
    finally:
        _is_under_construction.reset(token)
    tree_rows.install(trainer.model)
    vars(trainer)[_ATTRIBUTE] = async_rollouts.Rollouts(trainer)


def _skip(answer: object, original: Method, *args: object, **kwargs: object) -> object:
    return answer if _is_under_construction.get() else original(*args, **kwargs)


def _sync(original: Method, trainer: "AsyncGRPOTrainer", start: float) -> tuple[float, float, float]:
    rollouts = vars(trainer).get(_ATTRIBUTE)
    return original(trainer, start) if rollouts is None else rollouts.sync(start)


def _leave_the_cores_alone(original: Callable[[], None]) -> None:
    """In the rollout process, whose next step would set Accelerate up on the trainer's core."""
    from accelerate import PartialState

    original()
    PartialState(cpu=True)
