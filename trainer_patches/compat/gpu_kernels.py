"""Meet a model's GPU-only kernels as it loads: SDPA stands in for FlashAttention.

Why: upstream tells the user to install CUDA packages, or fetches them.
Remove when: FlashAttention runs on the device.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from neuron_hf import log
from neuron_hf.backend import DEVICE
from neuron_hf.patching import wrap
from neuron_hf.trainer_patches import registry
from neuron_hf.trainer_patches.compat import flattened_samples
from neuron_hf.trainer_patches.run_device import cpu_requested

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FLASH = re.compile(r"flash_attention_\d|flash-attn")  # the package, or a kernel from the Hub


def needed(module: ModuleType) -> bool:
    return not torch.cuda.is_available()


def apply(module: ModuleType, undo: ExitStack) -> None:
    wrap(module.PreTrainedModel, "_check_and_adjust_attn_implementation", _choose_attention, undo)


def _choose_attention(
    original: Callable[..., str],
    model: "PreTrainedModel",
    attn_implementation: str | None,
    *args: object,
    **kwargs: object,
) -> str:
    if not _FLASH.search(attn_implementation or "") or cpu_requested():
        return original(model, attn_implementation, *args, **kwargs)
    if not registry.usable("flattened_samples"):
        raise ValueError(
            f"attn_implementation={attn_implementation!r} does not run on {DEVICE}, and without the adapter "
            '`flattened_samples` nothing replaces it exactly. Use attn_implementation="sdpa" and padded batches.'
        )
    flattened_samples.mark(model.config)
    # FlashAttention applies a soft-cap, and SDPA would drop it. None picks SDPA wherever the model has it.
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    chosen = original(model, "eager" if capped else None, *args, **kwargs)
    log.announce_once(f"attn_implementation={attn_implementation!r}: using {chosen!r} (the maths is the same)")
    return chosen
