"""The size of a model, as the cost model needs it."""

import math

from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from neuron_hf.model import quantized, shards
from neuron_hf.model.structure import of_first_layer
from neuron_hf.shapes.cost_model import LAYERS_A_LAUNCH, QWEN3_0_6B, Work


def work_of(model: PreTrainedModel) -> Work:
    config, tp_size = of_first_layer(model.config), shards.split_size(model) * shards.cp_size(model)
    blocks: list[nn.Module] = [part for part in model.modules() if isinstance(part, GradientCheckpointingLayer)]
    if not blocks:
        return QWEN3_0_6B
    weights = sum(weights_met(block, getattr(config, "num_experts_per_tok", None))[0] for block in blocks)
    heads, head_size = getattr(config, "num_attention_heads", None), getattr(config, "head_dim", None)
    width = heads * head_size if heads and head_size else getattr(config, "hidden_size", 0)
    return Work(
        weights / tp_size,
        len(blocks) * width // tp_size,
        len(blocks),
        max(1, width // (heads or 1)),
        getattr(model.config.get_text_config(), "sliding_window", None) or None,
        1 if isinstance(blocks[-1], FSDPModule) else LAYERS_A_LAUNCH,  # FSDP2 gathers a layer at a time
    )


def weights_met(block: nn.Module, experts_a_token: int | None) -> tuple[float, float]:
    """Those that a token is multiplied by, and the trained ones among them. Of stacked experts it meets only a few."""
    met = [0.0, 0.0]
    for part in block.modules():
        # An embedding is a look-up. A tied head counts, as the module that it is.
        for shape, is_trained in () if isinstance(part, nn.Embedding) else quantized.weight_shapes(part):
            is_stack = len(shape) == 3 and not isinstance(part, nn.Conv1d)
            share = experts_a_token / shape[0] if experts_a_token and is_stack else len(shape) > 1
            met[is_trained] += math.prod(shape) * share
    return sum(met), met[True]
