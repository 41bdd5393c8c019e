"""The size of a model, as the cost model needs it."""

from collections.abc import Iterable

from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from neuron_hf.model import shards
from neuron_hf.model.structure import of_first_layer
from neuron_hf.shapes.cost_model import LAYERS_A_LAUNCH, QWEN3_0_6B, Work


def work_of(model: PreTrainedModel) -> Work:
    config, tp_size = of_first_layer(model.config), shards.split_size(model)
    blocks: list[nn.Module] = [part for part in model.modules() if isinstance(part, GradientCheckpointingLayer)]
    if not blocks:
        return QWEN3_0_6B
    weights = weights_met(
        (x for block in blocks for x in block.parameters()), getattr(config, "num_experts_per_tok", None)
    )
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


def weights_met(weights: Iterable[nn.Parameter], experts_a_token: int | None) -> float:
    """Those that a token is multiplied by. Experts are stacked, and it meets only a few."""
    matrices = (weight for weight in weights if weight.ndim > 1)
    return sum(x.numel() * (experts_a_token / len(x) if experts_a_token and x.ndim == 3 else 1) for x in matrices)
