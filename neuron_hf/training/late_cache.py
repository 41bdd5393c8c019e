"""The KV cache that a model returns because its config says so, and that hardly any training script reads."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree
from transformers import DynamicCache
from transformers.utils import ModelOutput

from neuron_hf.model import wrappers
from neuron_hf.model.recurrence import CACHE_NAMES


class LateCache(DynamicCache):
    """Becomes the real cache when it is first used, by running the model again."""

    def __init__(self, compute: Callable[[], object]) -> None:
        self.__dict__["_compute"] = compute

    def __getattr__(self, name: str) -> object:
        if name not in vars(DynamicCache()) or "_compute" not in vars(self):  # libraries probe outputs for a `dtype`
            raise AttributeError(name)
        real = vars(self)["_compute"]()
        self.__dict__, self.__class__ = vars(real), type(real)  # type: ignore[assignment]
        return getattr(self, name)


def added(
    output: ModelOutput, model: nn.Module, forward: Callable[..., ModelOutput], args: Any, kwargs: Any
) -> ModelOutput:
    fields = [field.name for field in dataclasses.fields(output)]  # type: ignore[arg-type]
    if (name := next((name for name in CACHE_NAMES if name in fields), None)) is None:
        return output
    before, has_gradients = _state(model), torch.is_grad_enabled()
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))

    def compute() -> object:
        if _state(model) != before:
            raise RuntimeError(
                "This KV cache is first read after the model has changed, and was not stored. Pass `use_cache=True` "
                "to the call that makes it."
            )
        with torch.set_grad_enabled(has_gradients):
            return forward(*args, **kwargs)[name]

    return type(output)(**{**output, name: LateCache(compute)})


def _state(model: nn.Module) -> list[object]:
    versions = [weight._version for weight in model.parameters() if not weight.is_inference()]
    return [model.training, wrappers.adapters_in_use(model), versions]
