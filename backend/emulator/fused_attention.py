"""The device's own attention op, as the CPU's flash op, which the ledger prices by the kernel's gates."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[object, ...]:
    output, log_sum = _aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout_p, is_causal, attn_mask=attn_bias, scale=scale
    )
    seed, offset = (query.new_empty((), dtype=torch.long) for _ in range(2))
    return output, log_sum, None, None, query.size(2), key.size(2), seed, offset, None


def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    _, output, log_sum, _, _, _, _, dropout_p, is_causal, _, _ = rest
    gradients = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, query, key, value, output, log_sum, dropout_p, is_causal, attn_mask=bias, scale=scale
    )
    return *gradients, None


DECOMPOSITIONS: dict[torch._ops.OpOverload, Callable[..., object]] = {
    _aten._scaled_dot_product_fused_attention_overrideable.default: _forward,
    _aten._scaled_dot_product_fused_attention_overrideable_backward.default: _backward,
}


@functools.cache  # which keeps the registrations alive
def install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for op, kernel in DECOMPOSITIONS.items():
        library.impl(op, kernel, "PrivateUse1")
    return library
