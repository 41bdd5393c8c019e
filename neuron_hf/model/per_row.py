"""PEFT's `adapter_names`, which gives each row of a call its own LoRA. PEFT hands the names to its layers by hooks."""

from typing import Any

from torch import nn

from neuron_hf.model import origins

_HOOK = "_adapter_names_pre_forward_hook"
_NO_ADAPTER = "__base__"


def is_hook(hook: object, layer: nn.Module) -> bool:
    """On a plain LoRA layer, where a row gets what it would if its adapter were the active one."""
    is_ours = getattr(getattr(hook, "func", None), "__name__", None) == _HOOK and not origins.foreign(hook)
    state = vars(layer)
    return is_ours and "lora_A" in layer._modules and not (state["merged_adapters"] or state["lora_variant"])


def adapter_names(model: nn.Module) -> list[str]:
    """Empty for a call without them."""
    hooks: Any = (hook for part in model.modules() for hook in part._forward_pre_hooks.values() if is_hook(hook, part))
    return next((list(hook.keywords["adapter_names"]) for hook in hooks), [])


def select(copy: nn.Module, name: str) -> None:
    for part in copy.modules():
        if "lora_A" in part._modules:
            vars(part)["_active_adapter"] = [] if name == _NO_ADAPTER else [name]
