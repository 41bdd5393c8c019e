"""Gives a model's missing weights their place on a shapes-only device, and no values."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from neuron_hf.backend import DEVICE
from neuron_hf.patching import replace, wrap


def skip(model_class: type) -> None:
    def on_the_device(
        original: Callable[..., None], model: torch.nn.Module, keys: set[str], _: object, *args: object
    ) -> None:
        keys = {*keys, *model.state_dict()}  # a weight that sharding has tied already does not count as missing
        device = torch.device(DEVICE, 0)
        layers = {f"{name}.weight": part for name, part in model.named_modules() if hasattr(part, "quant_storage")}
        original(model, keys - layers.keys(), {"": device}, *args)
        for layer in layers.values():
            _quantize_shapes(layer, model.dtype, device)

    wrap(model_class, "_move_missing_keys_from_meta_to_device", on_the_device, ExitStack())
    replace(model_class, "_initialize_missing_keys", lambda *_: None, ExitStack())


def _quantize_shapes(layer: Any, dtype: Any, device: torch.device) -> None:
    """bitsandbytes lays out a meta tensor as it would a real one."""
    from bitsandbytes import functional

    weight = layer.weight
    options = {
        name: getattr(weight, name) for name in ("blocksize", "compress_statistics", "quant_type", "quant_storage")
    }
    matrix = torch.empty(layer.out_features, layer.in_features, dtype=dtype, device="meta")
    codes, state = functional.quantize_4bit(matrix, **options)
    for owner in filter(None, (state, state.state2)):
        tensors = {name: x for name, x in vars(owner).items() if isinstance(x, torch.Tensor)}
        vars(owner).update({name: torch.empty_like(x, device=device) for name, x in tensors.items()})
    layer.weight = type(weight)(
        torch.empty_like(codes, device=device), quant_state=state, bnb_quantized=True, **options
    )
    layer.quant_state = state
