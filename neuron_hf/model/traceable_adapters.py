"""The layers of PEFT that Dynamo cannot trace as PEFT runs them. Only `copies` of a module get these forms."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_WAVEFT_TABLES = ("spectrum", "indices", "wavelet_family", "use_idwt", "scaling")


def make_traceable(copy: nn.Module) -> None:
    cls: Any = type(copy)
    if cls.__module__.startswith("peft."):
        copy.__class__ = _traceable(cls)
        # VB-LoRA's mode turns on only a test for infinite weights, which would wait for the device.
        if _draws_in_vain(copy) or cls.__module__ == "peft.tuners.vblora.layer":
            copy.training = False


def draw_as_stock(module: nn.Module) -> None:
    """Once for each call of `module` that copies serve, so that the host's generator ends where stock's does."""
    parts: list[Any] = [part for part in module.modules() if part.training and _draws_in_vain(part)]
    for part in parts:
        for name in () if part.disable_adapters or part.merged else part.active_adapters:
            if name in part.module_dropout:
                torch.rand(1, device="cpu")


def _draws_in_vain(layer: nn.Module) -> bool:
    """LoHa and LoKr draw whether to skip an adapter even at a rate of zero. Their mode selects nothing else."""
    state = vars(layer)
    rates = state.get("module_dropout"), state.get("rank_dropout")
    return all(isinstance(rate, dict) and not any(rate.values()) for rate in rates)


@functools.cache
def _traceable(cls: Any) -> type:
    def dora(layer: nn.Module, *args: object, base_layer: nn.Module, **kwargs: object) -> object:
        return cls.forward(layer, *args, base_layer=_Unquantized(base_layer), **kwargs)

    forms: dict[str, dict[str, Callable[..., object]]] = {
        "lora.layer.ParamWrapper": {"forward": _on_parameters},
        "lora.dora.DoraLinearLayer": {"forward": dora},
        "paca.layer.Linear": {"forward": _on_columns},
        "waveft.layer.WaveFTLinear": {"get_delta_weight": _waveft_delta},
        # The device has no sparse tensors.
        "shira.layer.Linear": {"get_delta_weight": _shira_delta},
        "frod.layer.Linear": {"_get_frod_tensors": _frod_factors, "_sparse_activation_mm": _frod_product},
    }
    methods = forms.get(f"{cls.__module__}.{cls.__name__}".removeprefix("peft.tuners."))
    return type(cls.__name__, (cls,), methods) if methods else cls


class _Unquantized:
    """PEFT asks a layer with this attribute for its weight, and any other for the name of its weight's class."""

    W_q = None

    def __init__(self, layer: nn.Module) -> None:
        self.weight, self.bias = layer.weight, layer.bias

    def dequantize(self) -> object:
        return self.weight


class _WithoutMasks(TorchFunctionMode):
    """WaveFT selects the indices that lie within its padded spectrum, and all do."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if func is Tensor.__getitem__:
            last = args[1][-1] if isinstance(args[1], tuple) else args[1]
            if isinstance(last, Tensor) and last.dtype == torch.bool:
                return args[0]
        return func(*args, **kwargs or {})


def _applied(layer: Any, adapters: Any) -> list[str]:
    if layer.disable_adapters and layer.merged:
        raise RuntimeError("The adapter is merged, so it cannot be disabled here. Call `unmerge_adapter` first.")
    return [] if layer.disable_adapters or layer.merged else [x for x in layer.active_adapters if x in adapters]


def _on_parameters(wrapper: Any, *args: object, **kwargs: object) -> object:
    """PEFT would register a parametrization for the call. Wrappers nest, one for each parameter of a module."""
    weights: dict[str, Tensor] = {}
    while hasattr(wrapper, "base_layer"):
        weight = weights.get(wrapper.parameter_name, wrapper.get_param())
        for name in _applied(wrapper, wrapper.lora_A):
            weight = weight + _stacked_delta(wrapper, name, weight)
        weights[wrapper.parameter_name], wrapper = weight, wrapper.base_layer
    return torch.func.functional_call(wrapper, weights, args, kwargs)


def _stacked_delta(wrapper: Any, name: str, weight: Tensor) -> Tensor:
    """PEFT takes a stack of one expert, which expert parallelism may leave, for a plain matrix."""
    if weight.ndim == 2 or len(weight) > 1:
        return wrapper.get_delta_weight(name)
    left, right, scale = wrapper.get_delta_factors(name)
    return left @ right * scale


def _on_columns(layer: Any, values: Tensor) -> Tensor:
    """PaCA would write its columns into the base weight for the call, in a custom op."""
    result = layer.base_layer(values)
    for name in _applied(layer, layer.paca_delta):
        delta = layer.paca_delta[name] * layer.scaling[name]
        chosen = values.index_select(-1, layer.paca_indices[name]).to(delta.dtype)
        result = (result + nn.functional.linear(chosen, delta)).to(result.dtype)
    return result


def _waveft_delta(layer: Any, name: str) -> Tensor:
    tables = {x: getattr(layer, f"waveft_{x}")[name] for x in _WAVEFT_TABLES}
    return _inverse_wavelets(layer.out_features, layer.in_features, **tables)


@torch.compiler.allow_in_graph  # Dynamo cannot read its annotations, so the next stage traces it
def _inverse_wavelets(rows: int, columns: int, **values: object) -> Tensor:
    from peft.tuners.waveft import WaveFTLayer

    tables = {f"waveft_{name}": {"": value} for name, value in values.items()}
    layer: Any = SimpleNamespace(out_features=rows, in_features=columns, **tables)
    with _WithoutMasks():
        return WaveFTLayer.get_delta_weight(layer, "")


def _dense(indices: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    return values.new_zeros(shape).index_put(indices.to(values.device).unbind(), values, accumulate=True)


def _shira_delta(layer: Any, name: str) -> Tensor:
    values = layer.shira_weight[name] * layer.scaling[name]
    return _dense(layer.shira_indices[name], values, (layer.out_features, layer.in_features))


def _frod_factors(layer: Any, name: str, *, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    tables = layer.frod_U, layer.frod_V, layer.frod_lambda_s_values, layer.frod_lambda_l
    left, right, values, diagonal = (table[name].to(device, dtype) for table in tables)
    return left, right, _dense(layer.frod_s_indices[name], values, right.shape), diagonal


def _frod_product(layer: nn.Module, values: Tensor, matrix: Tensor) -> Tensor:
    return values @ matrix.T
