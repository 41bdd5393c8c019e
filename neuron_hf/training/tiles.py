"""Runs the MLP of a very long row in tiles, each recomputed in the backward pass, so that its width is never held."""

import math

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from neuron_hf.model import experts, inspection, quantized

WHOLE, TILE = 2**28, 2**26  # tokens times width: up to which it runs whole, and of a tile


def set_on(layer: nn.Module, tokens: int) -> None:
    """For the copy of a layer, which the self-check has found to treat all tokens alike outside attention."""
    for name, part in layer.named_children():
        if hasattr(part, "tp_group"):  # its collectives stay outside
            set_on(part, tokens)
        elif _is_mlp(part) and tokens * _width(part) > WHOLE:
            layer._modules[name] = _Tiled(part)


def _is_mlp(part: nn.Module) -> bool:
    has_more = any(experts.are_stacked(x) or hasattr(x, "is_causal") for x in part.modules())
    return type(part).__name__.endswith("MLP") and not has_more and not inspection.drops_out(part)


def _width(mlp: nn.Module) -> int:
    return max((max(shape) for part in mlp.modules() for shape, _ in quantized.weight_shapes(part)), default=1)


class _Tiled(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner, self.width = inner, _width(inner)

    def forward(self, hidden: Tensor) -> Tensor:
        tiles = hidden.chunk(math.ceil(hidden.size(-2) * self.width / TILE), -2)
        return torch.cat([checkpoint(self.inner, tile, use_reentrant=False) for tile in tiles], -2)
