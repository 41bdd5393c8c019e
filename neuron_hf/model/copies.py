"""Copies of modules over the same weights. We run those, and never change the user's model: another thread may use it.

The model has passed its inspection, so the hooks that a copy leaves out are only bookkeeping.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType

from torch import nn
from transformers import PreTrainedConfig

from neuron_hf.model import inspection, interception, interfaces, origins, quantized, shards, traceable_adapters

# With these, Dynamo would not guard on a module's contents.
_FSDP_MARKS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params")
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
_HOOK_OPTIONS = ("_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs")
_NONE: Mapping[nn.Module, nn.Module] = MappingProxyType({})


def shallow(module: nn.Module) -> nn.Module:
    """The stock class again, without what sharding has added. Its tables of children and weights are its own."""
    result: nn.Module = object.__new__(shards.own_class(module))
    state = vars(result)
    state.update(vars(module), _compiled_call_impl=None)
    state.update(_modules=dict(module._modules), _parameters=dict(module._parameters))
    for name in _FSDP_MARKS:
        state.pop(name, None)
    if "hook_handles" in state:  # a layer of OSF removes these from its weights when it is collected
        state["hook_handles"] = []
    if "forward" in state:
        state["forward"] = own = interception.own_forward(state["forward"])
        if origins.serves_sharding(own) or getattr(own, "__func__", None) is type(result).forward:
            del state["forward"]
    casts = [hook for hook in module._forward_hooks.values() if inspection.is_hook(hook, inspection.CASTING_HOOK)]
    state.update({table: OrderedDict() for table in (*_HOOK_TABLES, *_HOOK_OPTIONS)})
    state["_forward_hooks"].update(enumerate(casts))
    return result


def with_interfaces(
    module: nn.Module,
    replacements: Mapping[nn.Module, nn.Module] = _NONE,
    settings: Mapping[str, str] = interfaces.SETTINGS,
) -> nn.Module:
    """A copy that calls the `attend` given to `interfaces.run_layer`, and runs its experts on static shapes."""
    if module in replacements:
        return replacements[module]
    state = vars(result := shallow(module))
    quantized.make_expanding(result)
    traceable_adapters.make_traceable(result)
    for name, child in module._modules.items():
        if child is not None:
            state["_modules"][name] = with_interfaces(child, replacements, settings)
    if isinstance(config := state.get("config"), PreTrainedConfig):
        state["config"] = copy.copy(config)
        vars(state["config"]).update(settings)
    state["gradient_checkpointing"] = False  # it would break a compiled graph, so callers do it outside
    return result


class Redirected(nn.Module):
    """Takes a module's place in a copy, and runs another forward between that module's own hooks, such as FSDP2's."""

    def __init__(
        self, module: nn.Module, forward: Callable[..., object], runs: Callable[..., bool] = lambda hook: True
    ) -> None:
        super().__init__()
        state = vars(self)
        state.update(_original=module, forward=forward)
        state.update({table: vars(module)[table] for table in _HOOK_OPTIONS})
        for table in _HOOK_TABLES:
            for key, hook in vars(module)[table].items():
                # These would take our shapes for the batch's.
                is_shaped = any(
                    inspection.is_hook(hook, x) for x in (inspection.NEFTUNE_HOOK, inspection.CAPTURING_HOOK)
                )
                if runs(hook) and not is_shaped:
                    state[table][key] = partial(_for_original, hook, module)

    def __getattr__(self, name: str) -> object:  # type: ignore[override]
        return getattr(vars(self)["_original"], name)


def _for_original(hook: Callable[..., object], original: nn.Module, _: nn.Module, *args: object) -> object:
    return hook(original, *args)
