"""Transformers' quantizers for MXFP4 and block-FP8, made to load into modules that keep the checkpoint's bytes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers import AutoQuantizationConfig, HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from neuron_hf import log
from neuron_hf.errors import UsageError
from neuron_hf.model import experts, quantized, wrappers
from neuron_hf.model.formats import BlockFp8, Format, Mxfp4

_WAY_OUT = "Load it with `dequantize=True` in its `quantization_config`."


def quantizer_for(config: PreTrainedConfig) -> "_Keeping | None":
    """None leaves the checkpoint to Transformers, which expands it."""
    saved: Any = getattr(config, "quantization_config", None)
    settings: Any = saved.to_dict() if hasattr(saved, "to_dict") else saved or {}
    layout = getattr(config, "distributed_config", None)
    if settings.get("dequantize") or any(getattr(layout, size, 1) > 1 for size in ("tp_size", "ep_size", "pp_size")):
        return None
    if settings.get("quant_method") == "mxfp4":
        return _KeepingMxfp4(AutoQuantizationConfig.from_dict(dict(settings)))
    if settings.get("quant_method") != "fp8" or "expert_dtype" in vars(config):
        return None
    fp8 = AutoQuantizationConfig.from_dict(dict(settings))
    is_usual = fp8.weight_block_size and (fp8.activation_scheme, fp8.scale_fmt) == ("dynamic", "float")
    return _KeepingFp8(fp8) if is_usual and fp8.expert_dtype == "fp8" and not fp8.modules_to_convert else None


class _Keeping(HfQuantizer):
    keeps_bytes = is_trainable = True
    is_partly_expanded = False

    def formats_of(self, module: Any) -> Mapping[str, Format]:
        raise NotImplementedError

    def is_serializable(self) -> bool:
        return not self.is_partly_expanded

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_: object) -> None:
        named = self.quantization_config.modules_to_not_convert
        skipped = self.get_modules_to_not_convert(model, named, model._keep_in_fp32_modules)
        for name, module in model.named_modules():
            if should_convert_module(name, skipped) and (formats := self.formats_of(module)):
                quantized.make_room(module, formats)
                module._is_hf_initialized = True
        log.announce_once(
            "the checkpoint's quantized weights stay frozen at their stored size. "
            "`dequantize=True` in a `quantization_config` expands them"
        )

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        for module in filter(quantized.is_quantized, model.modules()):
            quantized.expand_for_good(module, trainable=True)
            module.to(dtype)
        return model


class _KeepingMxfp4(_Keeping):
    def formats_of(self, module: Any) -> Mapping[str, Format]:
        names = experts.matrix_names(module) if experts.are_stacked(module) and module.is_transposed else ()
        return {name: Mxfp4(tuple((x := getattr(module, name)).shape), x.dtype) for name in names}


class _KeepingFp8(_Keeping, FineGrainedFP8HfQuantizer):
    def formats_of(self, module: Any) -> Mapping[str, Format]:
        names = (
            experts.matrix_names(module) if experts.are_stacked(module) else ("weight",) * (type(module) is nn.Linear)
        )
        block = tuple(self.quantization_config.weight_block_size)
        if names[1:] and module.has_gate and module.down_proj.size(-1) % block[0]:  # two grids of scales are joined
            raise UsageError(f"The size of this checkpoint's experts is no multiple of its blocks. {_WAY_OUT}")
        return {name: BlockFp8(tuple((x := getattr(module, name)).shape), x.dtype, block) for name in names}  # type: ignore[arg-type]

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_: object) -> None:
        self._normalize_modules_to_not_convert(model)
        super()._process_model_before_weight_loading(model)

    def update_weight_conversions(self, weight_conversions: list[object], model: PreTrainedModel) -> list[object]:
        """Transformers stacks the experts' scales if they are parameters. FSDP2, which comes next, would round them."""
        conversions = super().update_weight_conversions(weight_conversions, model)
        for module in filter(quantized.is_quantized, model.modules()):
            for name in module.stored_as:
                module.register_buffer(f"{name}_scale_inv", module._parameters.pop(f"{name}_scale_inv").data)
        return conversions

    def get_load_operations(self) -> dict[str, type]:
        return {"dequantize": _FromBytes}

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        state = model.state_dict()
        codes = [name for name in state if f"{name}_scale_inv" in state]
        return state | {name: state[name].cpu().view(torch.float8_e4m3fn) for name in codes}, {}


class _FromBytes(Fp8Dequantize):
    """For weights that Transformers rearranges into a module which cannot keep them."""

    def _dequantize_one(self, codes: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        floats = codes.view(torch.float8_e4m3fn) if codes.dtype == torch.uint8 else codes
        return super()._dequantize_one(floats, *args, **kwargs)


class _Bytes:
    """A checkpoint's float8 tensor, relabelled before it can reach the device."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getitem__(self, index: object) -> torch.Tensor:
        return self._source[index].view(torch.uint8)

    def get_dtype(self) -> str:
        return "U8"

    def get_shape(self) -> list[int]:
        return self._source.get_shape()


def as_bytes(state: Mapping[str, Any]) -> dict[str, object]:
    def relabelled(value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return value.view(torch.uint8) if value.dtype == torch.float8_e4m3fn else value
        return _Bytes(value) if value.get_dtype() == "F8_E4M3" else value

    return {name: relabelled(value) for name, value in state.items()}


def check_loaded(model: nn.Module, report: Any) -> None:
    """Bytes without their scales, or the reverse, would otherwise pass for weights with a warning."""
    absent = {*report.missing_keys, *(name for name, *_ in report.mismatched_keys)}
    for path, module in model.named_modules():
        for name, form in vars(module).get("stored_as", {}).items():
            if len({f"{path}.{name}{suffix}" in absent for suffix in form.suffixes}) > 1:
                raise UsageError(f"`{path}.{name}` is not stored as the checkpoint's config says. {_WAY_OUT}")
    for name in report.unexpected_keys:
        if name.endswith(("_scale_inv", "_scales")) and name.rpartition(".")[0] in dict(model.named_modules()):
            raise UsageError(f"The checkpoint has `{name}`, of a layer that cannot stay quantized. {_WAY_OUT}")


def expand(model: Any, reason: str, wanted: Callable[[str], bool] | None, trainable: bool) -> None:
    """The modules with a matrix whose path is `wanted`, or all."""
    core, quantizer = wrappers.core(model), model.hf_quantizer
    for path, module in core.named_modules():
        paths = [f"{path}.{name}".replace(".base_layer", "") for name in vars(module).get("stored_as", ())]
        if any(map(wanted or bool, paths)):
            log.announce_once(f"expanding quantized weights, since {reason}")
            quantized.expand_for_good(module, trainable)
            quantizer.is_partly_expanded = True
    if not any(map(quantized.is_quantized, core.modules())):
        quantizer.remove_quantization_config(core)
