"""Looks at a model as it is now, for anything that could see or depend on how its tokens are laid out.

Training, generation and sharding all ask here, before each call. Only what is known to be harmless passes: a model
with anything else in it runs its own forward, on the caller's own rows.
"""

import inspect
import sys
import types
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from neuron_hf.model import interception, noise, origins, per_row, quantized, remote_code, shards

NEFTUNE_HOOK = "neftune_post_forward_hook"
CASTING_HOOK = "cast_outputs_to_original_dtype"  # with `_CASTING_FORWARD`, TRL's fp32 head
_CASTING_FORWARD = "cast_forward_to_fp32"
CAPTURING_HOOK = "output_capturing_hook"
_HOOKS = {
    "_forward_pre_hooks": "forward pre-hook",
    "_forward_hooks": "forward hook",
    "_backward_pre_hooks": "backward pre-hook",
    "_backward_hooks": "backward hook",
}
_GLOBAL_HOOKS = {
    "_global_forward_pre_hooks": "forward pre-hook",
    "_global_forward_hooks": "forward hook",
    "_global_backward_pre_hooks": "backward pre-hook",
    "_global_backward_hooks": "backward hook",
}
# Each treats every token alone, wherever it is put.
_TOKEN_WISE = frozenset(
    {nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.SiLU, nn.GELU, nn.ReLU, nn.Tanh}
    | {nn.Sigmoid, nn.LeakyReLU, nn.ReLU6, nn.Hardswish}
    | {nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict}
)
# PEFT's other methods are tried on the host. These also wrap experts, norms and convolutions, which that cannot do.
_TOKEN_WISE_HOMES = (
    *("transformers.activations", "transformers.pytorch_utils", "peft.peft_model", "peft.utils.other"),
    *(f"peft.tuners.{method}." for method in ("lora", "ia3", "vera", "ln_tuning", "trainable_tokens")),
    "peft.tuners._buffer_dict",
)
_WRAPPER_HOMES = ("torch.distributed.", "torch.nn.parallel.", "torch._dynamo.")
# Of the large base classes, only these methods lie on the way of a batch.
_ON_THE_WAY = frozenset(
    {"forward", "__call__", "_call_impl", "get_input_embeddings", "get_output_embeddings"}
    | {"loss_function", "_loss_function"}
)
# Every family calls functions of these.
_SHARED_NAMESPACES = (
    *("torch.nn.functional", "transformers.masking_utils", "transformers.modeling_rope_utils"),
    *("transformers.integrations.sdpa_attention", "transformers.integrations.moe", "transformers.loss.loss_utils"),
)


class Unsupported(Exception):
    """This model or call cannot be put on fixed shapes with the same result. The message says why."""


def change_in(model: nn.Module, family: str = "", generates: bool = False) -> str | None:
    """The first thing found that keeps the model from being one that Transformers and PEFT built and we have read.

    For a part of a model, `family` is the module that defines the model. One that `generates` may have an adapter
    for each row.
    """
    return next(_Inspection(generates).findings(model, family), None)


def drops_out(module: nn.Module) -> bool:
    """Whether anything in `module` drops values, in the mode that it is in now."""
    return any(part.training and noise.can_drop(part) for part in module.modules())


def neftune_alpha(embedding: nn.Module) -> float | None:
    """None unless the embedding adds NEFTune's noise now."""
    is_on = embedding.training and any(is_hook(hook, NEFTUNE_HOOK) for hook in embedding._forward_hooks.values())
    return vars(embedding).get("neftune_noise_alpha") if is_on else None


def has_hooks(module: nn.Module) -> bool:
    return any(vars(module)[table] for table in _HOOKS)


def is_hook(hook: Callable[..., object], name: str) -> bool:
    return getattr(hook, "__name__", None) == name and not origins.foreign(hook)


class _Inspection:
    def __init__(self, generates: bool) -> None:
        self._generates = generates
        self._seen: set[object] = set()  # classes, namespaces and implementations
        self._adapters: dict[str, nn.Module] = {}  # by path, those that have to be tried

    def findings(self, model: nn.Module, family: str) -> Iterator[str]:
        for table, kind in _GLOBAL_HOOKS.items():
            if any(not _is_ours(hook) for hook in getattr(nn.modules.module, table).values()):
                yield f"there is a global {kind}"
        yield from self._of_module(model, type(model).__name__, None, family)
        for name in _SHARED_NAMESPACES:
            yield from self._of_namespace(name)
        for path, layer in self._adapters.items():  # last, when it is known that none of the script's code would run
            from neuron_hf.model import adapter_check  # it runs copies, which ask this module

            if reason := adapter_check.obstacle(layer):
                yield f"`{path}` is an adapter of {_method_of(layer)}, and {reason}"

    def _of_module(self, module: nn.Module, path: str, parent: nn.Module | None, family: str) -> Iterator[str]:
        cls, state = shards.own_class(module), vars(module)
        if isinstance(module, PreTrainedModel) and not family.startswith(remote_code.PACKAGE):
            family = cls.__module__
        if _is_untried_adapter(module):
            self._adapters[path] = module
        is_tried = cls.__module__.startswith("peft.") and self._is_in_adapter(path)
        if not (is_tried or _belongs(quantized.plain_class(cls), parent, family)):
            where = "" if parent is None else f" at `{path}`"
            yield f"{cls.__name__}{where} is {_describe(cls)}"
        yield from self._of_class(cls)
        for table, kind in _HOOKS.items():
            for hook in state[table].values():
                if not (_is_harmless(hook) or (self._generates and per_row.is_hook(hook, module))):
                    yield f"`{path}` has the {kind} `{origins.foreign(hook) or _name_of(hook)}`"
        if not cls.__module__.startswith(_WRAPPER_HOMES) and any(map(callable, state.values())):
            yield from (f"the `{name}` of `{path}` has been replaced" for name in _replaced_on(module))
        if setting := _unusual_setting(module):
            yield f"`{path}` {setting}"
        if isinstance(config := state.get("config"), PreTrainedConfig):
            yield from self._of_implementations(config)
        if isinstance(module, PreTrainedModel) and origins.foreign(_loss_of(module)):
            yield f"the loss function of `{path}` has been replaced"
        for name, child in state["_modules"].items():
            if child is not None:
                yield from self._of_module(child, name if parent is None else f"{path}.{name}", module, family)

    def _is_in_adapter(self, path: str) -> bool:
        return path in self._adapters or ("." in path and self._is_in_adapter(path.rpartition(".")[0]))

    def _of_class(self, cls: type) -> Iterator[str]:
        if not self._is_new(cls):
            return
        for base in cls.__mro__:
            is_general = base is nn.Module or base.__module__ in ("transformers.modeling_utils", "peft.peft_model")
            is_general |= not issubclass(base, nn.Module)
            members = (item for item in vars(base).items() if item[0] in _ON_THE_WAY or not is_general)
            if name := origins.first_foreign(members):
                yield f"`{base.__name__}.{name}` has been replaced"
            if origins.is_model_code(base.__module__):
                yield from self._of_namespace(base.__module__)

    def _of_namespace(self, name: str) -> Iterator[str]:
        is_unread = name in sys.modules and self._is_new(name)
        if is_unread and (function := origins.first_foreign(vars(sys.modules[name]).items())):
            yield f"`{name}.{function}` has been replaced"

    def _of_implementations(self, config: PreTrainedConfig) -> Iterator[str]:
        attention, experts = config._attn_implementation, config._experts_implementation
        if not self._is_new((attention, experts)):
            return
        for kind, registry, name in (
            ("attention", ALL_ATTENTION_FUNCTIONS, attention),
            ("mask", ALL_MASK_ATTENTION_FUNCTIONS, attention),
            ("experts", ALL_EXPERTS_FUNCTIONS, experts),
        ):
            if name in registry and (function := origins.foreign(registry[name])):
                yield f"the {kind} function `{name}` is the script's `{function}`"

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _is_untried_adapter(module: nn.Module) -> bool:
    if not (home := type(module).__module__).startswith("peft.tuners.") or "base_layer" not in module._modules:
        return False
    return not home.startswith(_TOKEN_WISE_HOMES) or any(not name.startswith("Dora") for name in _variants(module))


def _variants(layer: nn.Module) -> list[str]:
    return [type(variant).__name__ for variant in vars(layer).get("lora_variant", {}).values()]


def _method_of(layer: nn.Module) -> str:
    return ", ".join(_variants(layer)) or f"`{type(layer).__module__.rpartition('.')[0]}`"


def _belongs(cls: type, parent: nn.Module | None, family: str) -> bool:
    if cls.__module__.startswith("peft.") and origins.home(getattr(cls, "forward", None)) == "peft.tuners.tuners_utils":
        return True  # a tuner that only hands the call to its model
    if cls in _TOKEN_WISE or cls.__module__.startswith((*_TOKEN_WISE_HOMES, *_WRAPPER_HOMES)):
        return True
    if origins.is_model_code(cls.__module__):  # remote code may build on any family
        return cls.__module__ == family or family.startswith(remote_code.PACKAGE)
    # A convolution, say, is the family's own where its parent's constructor makes one.
    constructor = None if parent is None else inspect.getattr_static(shards.own_class(parent), "__init__")
    return cls.__module__.startswith("torch.nn.modules.") and origins.uses(constructor, cls.__name__)


def _describe(cls: type) -> str:
    if cls.__module__.startswith("peft."):
        return "an adapter that may depend on where a token stands, or add a loss or noise of its own"
    if cls.__module__.startswith(remote_code.PACKAGE) and (line := remote_code.obstacle(cls.__module__)):
        return f"remote code that may do more than our check can see: {line}"
    return "no part of this architecture" if origins.is_library(cls.__module__) else "custom model code"


def _is_ours(code: object) -> bool:
    return origins.home(code).startswith("neuron_hf.")


def _is_harmless(hook: Callable[..., object]) -> bool:
    # Scripts for LoRA often bring this one, as Transformers and PEFT do: all it can do is ask for a gradient.
    if isinstance(hook, types.FunctionType) and hook.__code__.co_names == ("requires_grad_",) and not hook.__closure__:
        return False not in hook.__code__.co_consts
    if origins.foreign(hook):
        return False
    is_bookkeeping = origins.serves_sharding(hook) or origins.home(hook) == "trl.models.activation_offloading"
    return is_bookkeeping or _is_ours(hook) or _name_of(hook) in (NEFTUNE_HOOK, CASTING_HOOK, CAPTURING_HOOK)


def _replaced_on(module: nn.Module) -> Iterator[str]:
    """The functions that were set on this instance."""
    is_model = isinstance(module, PreTrainedModel) or type(module).__module__.startswith("peft.peft_model")
    for name, value in vars(module).items():
        if not callable(value) or name == "_gradient_checkpointing_func" or (is_model and name not in _ON_THE_WAY):
            continue
        value = interception.own_forward(value)
        if origins.foreign(value):
            yield name
        elif callable(own := getattr(type(module), name, None)) and name != "_compiled_call_impl":
            is_own = isinstance(value, types.MethodType) and value.__func__ is own and value.__self__ is module
            # TRL adds its fused head to a model's forward, and Accelerate its autocast.
            is_known = is_model and origins.home(value).startswith(("trl.", "accelerate.", "neuron_hf."))
            if not (is_own or is_known or origins.serves_sharding(value) or _name_of(value) == _CASTING_FORWARD):
                yield name


def _unusual_setting(module: nn.Module) -> str | None:
    state = vars(module)
    kinds = set(map(type, state["_parameters"].values()))
    if not kinds <= {nn.Parameter, torch.Tensor, DTensor, type(None)} and not quantized.is_four_bit(module):
        return "has weights that are quantized in an unknown way"
    if isinstance(module, nn.Embedding) and (module.max_norm or module.scale_grad_by_freq or module.sparse):
        return "treats a token by how often it occurs"
    if isinstance(module, nn.LayerNorm | nn.RMSNorm) and len(module.normalized_shape) > 1:
        return "normalises over several tokens"
    return None


def _loss_of(model: PreTrainedModel) -> object:
    from transformers.loss.loss_utils import LOSS_MAPPING

    return LOSS_MAPPING.get(getattr(model, "loss_type", None) or "ForCausalLM")


def _name_of(code: object) -> str:
    return getattr(getattr(code, "func", code), "__name__", type(code).__name__)
