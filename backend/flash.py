"""The op behind SDPA, which also gives its log-sum-exp. Autograd must not see it: that sum has no gradient.

Tensors are [rows, heads, tokens, size]. There is no mask, so a call of the right lengths gets the flash kernel.
"""

import torch
from torch import Tensor

ROWS_TIMES_HEADS = 512  # beyond this the kernel declines
WIDEST_HEAD = 512
_TILE = 128

_aten = torch.ops.aten
# A device without this op attends through the CPU's.
_IS_OVERRIDDEN = torch._C._dispatch_has_kernel_for_dispatch_key(
    "aten::_scaled_dot_product_fused_attention_overrideable", "PrivateUse1"
)


def length_for(tokens: int) -> int:
    """The shortest that the kernel takes in both directions."""
    step = 512 if tokens > 2 * _TILE else _TILE
    return -(-tokens // step) * step


def head_size_for(size: int) -> int:
    """The backward kernel cuts a head into equal tiles."""
    return size if size % -(-size // _TILE) == 0 else head_size_for(size + 1)


def forward(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    is_own = _IS_OVERRIDDEN and not query.is_cpu
    op = (
        _aten._scaled_dot_product_fused_attention_overrideable
        if is_own
        else _aten._scaled_dot_product_flash_attention_for_cpu
    )
    results = op(query, key, value, is_causal=is_causal, scale=scale)
    return results[0], results[1]


def backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum: Tensor,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """It trusts `output` and `log_sum`, so they may be those of a softmax over more keys than these."""
    operands = gradient, query, key, value
    if query.is_cpu or not _IS_OVERRIDDEN:
        op = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        return op(*operands, output, log_sum, 0.0, is_causal, scale=scale)
    unused, wanted = query.new_empty(0, dtype=torch.int32), [True, True, True, False]
    sizes = unused, unused, query.size(2), key.size(2)
    return _aten._scaled_dot_product_fused_attention_overrideable_backward(
        *operands, None, wanted, output, log_sum, *sizes, 0.0, is_causal, unused, unused, scale=scale
    )[:3]
