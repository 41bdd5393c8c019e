"""Keep the frozen weights of MXFP4 and block-FP8 checkpoints at their stored size, until something needs them whole.

Why: without GPU kernels Transformers expands them as it loads, and TRL always asks it to.
Remove when: Transformers trains adapters on such weights on the device.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from neuron_hf.backend import DEVICE
from neuron_hf.patching import own_class, wrap
from neuron_hf.trainer_patches import registry
from neuron_hf.trainer_patches.run_device import cpu_requested

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, Trainer

_is_frozen_by_trl = ContextVar("is_frozen_by_trl", default=False)  # then its `dequantize=True` is only its default


def needed(module: ModuleType) -> bool:
    from transformers.quantizers import HfQuantizer

    # Older releases find the scales in other ways, and go on expanding such checkpoints.
    return hasattr(HfQuantizer, "serialized_names") and not torch.cuda.is_available()


def apply(module: ModuleType, undo: ExitStack) -> None:
    if module.__name__ == "transformers.modeling_utils":
        wrap(module, "get_hf_quantizer", _get_quantizer, undo)
        wrap(module, "convert_and_load_state_dict_in_model", _load, undo)
    elif module.__name__ == "transformers.trainer":
        wrap(module, "validate_quantization_for_training", _validate, undo)
    elif module.__name__ == "peft.tuners.tuners_utils":
        wrap(module.BaseTuner, "inject_adapter", _inject_adapter, undo)
        wrap(module.BaseTuner, "_inject_parameters", _inject_parameters, undo)
        wrap(module.BaseTuner, "_check_merge_allowed", _before_merging, undo)
    else:
        wrap(own_class(module, "Trainer"), "__init__", _construct, undo)


def _construct(original: Callable[..., None], trainer: "Trainer", *args: object, **kwargs: object) -> None:
    given = inspect.signature(original).bind_partial(trainer, *args, **kwargs).arguments
    config, model = given.get("args"), given.get("model")
    chosen = given.get("quantization_config") or (getattr(config, "model_init_kwargs", None) or {}).get(
        "quantization_config"
    )
    sends_weights = getattr(config, "use_vllm", False) and config.device.type == DEVICE  # type: ignore[union-attr]
    if sends_weights and (getattr(chosen, "load_in_4bit", False) or getattr(model, "is_loaded_in_4bit", False)):
        raise ValueError("A vLLM server would not sample from the 4-bit weights that are trained. Set use_vllm=False.")
    if sends_weights and isinstance(model, torch.nn.Module):
        _expand(model, "a vLLM server takes whole weights")
    token = _is_frozen_by_trl.set(given.get("peft_config") is not None and chosen is None and not sends_weights)
    try:
        original(trainer, *args, **kwargs)
    finally:
        _is_frozen_by_trl.reset(token)


def _get_quantizer(
    original: Callable[..., object],
    config: "PreTrainedConfig",
    requested: Any,
    device_map: object,
    *args: object,
    **kw: object,
) -> object:
    if not getattr(config, "quantization_config", None):
        return original(config, requested, device_map, *args, **kw)
    from neuron_hf.trainer_patches.compat import stored_loading

    is_asked_whole = getattr(requested, "dequantize", False) and not _is_frozen_by_trl.get()
    may_keep = registry.usable("stored_size") and not (is_asked_whole or cpu_requested())
    if may_keep and (quantizer := stored_loading.quantizer_for(config)):
        config.quantization_config = quantizer.quantization_config
        return quantizer, config, device_map
    return original(config, requested, device_map, *args, **kw)


def _load(original: Callable[..., Any], model: torch.nn.Module, state_dict: Any, load_config: Any, **kw: Any) -> object:
    if not getattr(load_config.hf_quantizer, "keeps_bytes", False):
        return original(model, state_dict, load_config, **kw)
    from neuron_hf.trainer_patches.compat import stored_loading

    report, index = original(model, stored_loading.as_bytes(state_dict), load_config, **kw)
    stored_loading.check_loaded(model, report)
    return report, index


def _validate(original: Callable[..., None], model: torch.nn.Module) -> None:
    if not hasattr(model, "peft_config"):
        _expand(model, "all weights are trained", trainable=True)
    original(model)


def _inject_adapter(
    original: Callable[..., None], tuner: Any, model: torch.nn.Module, adapter_name: str, *args: object, **kw: object
) -> None:
    config = tuner.peft_config[adapter_name]
    is_plain = type(config).__name__ == "LoraConfig" and config.init_lora_weights in (True, False, "gaussian")
    if not is_plain or config.use_dora or getattr(config, "kasa_config", None):
        _expand(model, "this adapter may read them", lambda name: name.endswith(".weight"))
    saved = getattr(config, "modules_to_save", None) or ()
    _expand(model, "they are in `modules_to_save`", lambda name: any(f".{part}." in f".{name}" for part in saved))
    original(tuner, model, adapter_name, *args, **kw)


def _inject_parameters(
    original: Callable[..., object],
    tuner: object,
    peft_config: Any,
    model: torch.nn.Module,
    *args: object,
    **kw: object,
) -> object:
    targets = tuple(f".{target}" for target in peft_config.target_parameters)
    _expand(model, "LoRA is added to them", lambda name: f".{name}".endswith(targets))
    return original(tuner, peft_config, model, *args, **kw)


def _before_merging(original: Callable[..., None], tuner: Any) -> None:
    original(tuner)
    _expand(tuner.model, "an adapter is merged")


def _expand(
    model: torch.nn.Module, reason: str, wanted: Callable[[str], bool] | None = None, trainable: bool = False
) -> None:
    if getattr(getattr(model, "hf_quantizer", None), "keeps_bytes", False):
        from neuron_hf.trainer_patches.compat import stored_loading

        stored_loading.expand(model, reason, wanted, trainable)
