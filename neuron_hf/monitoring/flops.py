"""The arithmetic that training asks of a model, from its weights alone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def of_a_token(model: PreTrainedModel) -> float:
    """Six FLOPs for each trained weight that a token meets, and four for a frozen one.

    Attention's scores, recomputation, generation and other models are left out, so an MFU from this is on the low side.
    """
    from neuron_hf.shapes.work import weights_met  # it needs Transformers' modelling code

    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    met, trained = weights_met(model, getattr(config, "num_experts_per_tok", None))
    return 4 * met + 2 * trained
