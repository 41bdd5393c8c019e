"""The arithmetic that training asks of a model, from its weights alone."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from torch import nn

from neuron_hf.model import quantized

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def of_a_token(model: PreTrainedModel) -> float:
    """Six FLOPs for each trained weight that a token meets, and four for a frozen one.

    Attention's scores, recomputation, generation and other models are left out, so an MFU from this is on the low side.
    """
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    chosen_experts = getattr(config, "num_experts_per_tok", None) or 0
    flops = 0.0
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding):  # a look-up. A tied head counts, as the module that it is
            continue
        for shape, is_trained in quantized.weight_shapes(module):
            is_stack_of_experts = chosen_experts and len(shape) == 3 and "experts" in name
            met = math.prod(shape) * (chosen_experts / shape[0] if is_stack_of_experts else 1)
            flops += met * (6 if is_trained else 4)
    return flops
