"""Our attention and experts, registered with Transformers' own interfaces. Only `copies` of a model select them."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from transformers import AttentionInterface
from transformers.integrations.moe import ExpertsInterface

from neuron_hf.model import noise, origins
from neuron_hf.model.experts import are_stacked, are_static, blocked_experts

IMPLEMENTATION = "neuron_hf"  # Transformers builds no attention mask for a name that it does not know
ATTENTION = {"_attn_implementation_internal": IMPLEMENTATION}
_UNSPLIT = f"{IMPLEMENTATION}_flash"  # under any other name, a tower calls attention once for each image
UNSPLIT_ATTENTION = {"_attn_implementation_internal": _UNSPLIT}
SETTINGS = ATTENTION | {"_experts_implementation_internal": IMPLEMENTATION}

# (attention module, query, key, value, **stock options) -> [batch, length, heads, head size]
Attend = Callable[..., torch.Tensor]
LayerForward = Callable[..., torch.Tensor]


def experts_settings(block: nn.Module) -> dict[str, str]:
    """For a copy that keeps its own attention."""
    stacked = list(filter(are_stacked, block.modules()))
    is_ours = stacked and all(map(are_static, stacked))
    return {"_experts_implementation_internal": IMPLEMENTATION} if is_ours else {}


def bare_forward(module: nn.Module) -> LayerForward:
    """The class's forward without Transformers' decorators, which would break a compiled graph."""
    return inspect.unwrap(type(module).forward, stop=lambda outer: not origins.home(outer).startswith("transformers."))


def hidden_of(output: torch.Tensor | tuple[torch.Tensor, ...]) -> torch.Tensor:
    return output[0] if isinstance(output, tuple) else output


def dropout_from(seed: torch.Tensor | None) -> AbstractContextManager[object]:
    """None is for a module that drops nothing. Dynamo can trace this."""
    return nullcontext() if seed is None else noise.SeededDropout(seed)


def run_layer(
    forward: LayerForward,
    layer: nn.Module,
    attend: Attend,
    seed: torch.Tensor | None,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> torch.Tensor:
    """Run a copy of a decoder layer. Dynamo can trace this."""
    with dropout_from(seed):
        return forward(layer, *args, **kwargs, neuron_attend=attend)


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Attend,
    *,
    neuron_attend: Attend | None = None,
    **options: object,
) -> tuple[torch.Tensor, None]:
    """A layer that drops its keywords on the way here can be given its `attend` in the place of the mask."""
    return (attention_mask if neuron_attend is None else neuron_attend)(module, query, key, value, **options), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionInterface.register(_UNSPLIT, _attention)
ExpertsInterface.register(IMPLEMENTATION, blocked_experts)
