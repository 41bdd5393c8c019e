"""Run bitsandbytes' 4-bit layers on the device. It still quantizes, on the host, and LLM.int8 is refused.

Why: bitsandbytes has no kernels for the device, and Transformers would leave the model on the CPU.
Remove when: bitsandbytes runs on the device, in static programs.
"""

import copy
import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from neuron_hf.backend import DEVICE
from neuron_hf.patching import wrap
from neuron_hf.trainer_patches.run_device import cpu_requested, load_weights_in_one_thread, own_core

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def needed(module: ModuleType) -> bool:
    return not torch.cuda.is_available()


def apply(module: ModuleType, undo: ExitStack) -> None:
    later = undo.enter_context(ExitStack())

    @functools.cache
    def adapt() -> None:
        """At its first use, since it is optional."""
        import bitsandbytes

        wrap(bitsandbytes.nn.Linear4bit, "forward", _forward, later)
        wrap(bitsandbytes.functional, "quantize_4bit", _quantize, later)
        wrap(bitsandbytes.functional, "dequantize_4bit", _dequantize, later)
        wrap(bitsandbytes.functional.QuantState, "as_dict", _as_dict, later)

    wrap(module, "get_hf_quantizer", functools.partial(_get_quantizer, adapt), undo)


def _get_quantizer(
    adapt: Callable[[], None],
    original: Callable[..., object],
    config: "PreTrainedConfig",
    requested: object,
    device_map: object,
    *args: object,
    **kwargs: object,
) -> object:
    saved = (getattr(x, "quantization_config", None) for x in (config, config.get_text_config(decoder=True)))
    settings: Any = next(filter(None, saved), requested) or {}
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    if settings.get("load_in_8bit") and not cpu_requested():
        raise ValueError(
            f"LLM.int8 (`load_in_8bit`, or a checkpoint saved with it) does not run on {DEVICE}: it also quantizes "
            "activations, and splits off their outliers by value, which is other maths than expanding the weights. "
            'Load the original checkpoint with `load_in_4bit`, or with dtype="bfloat16".'
        )
    if settings.get("load_in_4bit") and not cpu_requested():
        if getattr(config, "distributed_config", None) is not None:
            raise ValueError(
                "bitsandbytes packs a whole matrix, so `distributed_config` and tensor parallelism cannot split it as "
                'it loads. Use data parallelism, or `fsdp=True` with bnb_4bit_quant_storage="bfloat16".'
            )
        if device_map is None and not _is_sharded_later(settings):
            device_map = {"": own_core()}  # as on a GPU. A trainer does not move such a model
            load_weights_in_one_thread()
    result = original(config, requested, device_map, *args, **kwargs)  # which says so if bitsandbytes is missing
    if settings.get("load_in_4bit"):
        adapt()
    return result


def _is_sharded_later(settings: dict[str, Any]) -> bool:
    """Then it may not fit one core. Accelerate shards 4-bit weights only if they are stored as floats."""
    from accelerate.utils import parse_flag_from_env

    return parse_flag_from_env("ACCELERATE_USE_FSDP") and "float" in str(settings.get("bnb_4bit_quant_storage"))


def _forward(original: Callable[..., torch.Tensor], layer: Any, x: torch.Tensor) -> torch.Tensor:
    from neuron_hf.model import quantized

    return quantized.forward(layer, x) if layer.weight.device.type == DEVICE else original(layer, x)


def _quantize(original: Callable[..., Any], A: torch.Tensor, *args: object, **kwargs: object) -> object:
    if A.device.type != DEVICE:
        return original(A, *args, **kwargs)
    codes, state = original(A.cpu(), *args, **kwargs)
    state.to(A.device)
    return codes.to(A.device), state


def _dequantize(
    original: Callable[..., torch.Tensor], A: torch.Tensor, quant_state: Any = None, *args: object, **kwargs: object
) -> torch.Tensor:
    """For merging, and for adapters that start from the base weights."""
    if A.device.type != DEVICE or quant_state is None:
        return original(A, quant_state, *args, **kwargs)
    (state := _copied(quant_state)).to("cpu")
    return original(A.cpu(), state, *args, **kwargs).to(A.device)


def _as_dict(original: Callable[..., object], state: Any, *args: object, **kwargs: object) -> object:
    """It clones one small table, which would compile at the first save."""
    if state.nested:
        state = _copied(state)
        state.state2.code = state.state2.code.cpu()
    return original(state, *args, **kwargs)


def _copied(state: Any) -> Any:
    result = copy.copy(state)
    result.state2 = copy.copy(state.state2)
    return result
