"""Modules whose frozen matrices stay quantized, and are expanded only while they are multiplied.

In the user's model such a module shows its bytes, as on a GPU. In a copy of it, the matrix's name gives the expanded
matrix, and `stored` gives what it is expanded from.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from neuron_hf.backend import DEVICE
from neuron_hf.backend.regions import region
from neuron_hf.errors import UsageError
from neuron_hf.model.formats import Format, FourBit
from neuron_hf.model.precision import compute_dtype

_FOUR_BIT = frozenset(f"bitsandbytes.nn.modules.{name}" for name in ("Linear4bit", "LinearNF4", "LinearFP4"))
_PLAIN: dict[type, type] = {}  # by the class that we derived from it


class Stored(NamedTuple):
    """For experts, each tensor's first dimension counts them, and `format.expand` takes any selection along it."""

    tensors: tuple[Tensor, ...]
    format: Format

    def expand(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.format.expand(self.tensors, dtype or compute_dtype(self.format.dtype))


def is_quantized(module: nn.Module) -> bool:
    return "stored_as" in vars(module) or is_four_bit(module)


def is_four_bit(module: nn.Module) -> bool:
    """Whether it is bitsandbytes' own layer, which scripts and PEFT look for."""
    return f"{type(module).__module__}.{type(module).__name__}" in _FOUR_BIT and _state_of(module) is not None


def stored(module: Any, name: str) -> Stored | None:
    """Of a copy's matrix, or None if that is a plain one. Dynamo can trace this."""
    if name not in getattr(module, "stored_as", ()):
        return None
    form, tables = module.stored_as[name], {**module._parameters, **module._buffers}
    return Stored(tuple(tables[name + suffix] for suffix in form.suffixes if name + suffix in tables), form)


def plain_class(cls: Any) -> type:
    """The class that it has in a model which is not quantized."""
    return nn.Linear if f"{cls.__module__}.{cls.__name__}" in _FOUR_BIT else _PLAIN.get(cls, cls)


def weight_shapes(module: nn.Module) -> Iterator[tuple[tuple[int, ...], bool]]:
    """Of its own weights as if none were quantized, each with whether it is trained."""
    formats = _formats(module)
    yield from ((form.shape, False) for form in formats.values())
    names = _stored_names(formats)
    yield from ((x.shape, x.requires_grad) for name, x in module.named_parameters(recurse=False) if name not in names)


def count_weights(model: nn.Module) -> int:
    """As if none were quantized, and tied ones once."""
    total = sum(x.numel() for x in model.parameters())
    for part in filter(is_quantized, model.modules()):
        total += sum(math.prod(shape) for shape, _ in weight_shapes(part))
        total -= sum(x.numel() for x in part.parameters(recurse=False))
    return total


def scales_outside(model: nn.Module) -> Iterator[Tensor]:
    """bitsandbytes keeps these as neither parameters nor buffers."""
    for part in filter(is_four_bit, model.modules()):
        yield from _scales_of(_state_of(part))


def make_room(module: Any, formats: Mapping[str, Any]) -> None:
    """Before loading: its matrices give way to empty stored tensors, which have the checkpoint's names."""
    for name, form in formats.items():
        del module._parameters[name]
        for suffix, shape in zip(form.suffixes, form.stored_shapes(), strict=True):
            empty = torch.empty(shape, dtype=torch.float32 if suffix == "_scale_inv" else torch.uint8, device="meta")
            module._parameters[name + suffix] = nn.Parameter(empty, requires_grad=False)
    module.stored_as = dict(formats)
    if isinstance(module, nn.Linear):
        module.compute_dtype = formats["weight"].dtype  # PEFT starts its adapters in this, and not in the bytes' dtype
    module.__class__ = _showing_bytes(module.__class__)


def make_expanding(copy: Any) -> None:
    """For a copy that a program will run."""
    if is_quantized(copy):
        _as_stored(copy)
        copy.__class__ = _expanding(plain_class(type(copy)), tuple(copy.stored_as))
    elif vars(copy).get("quantization_backend") is not None and is_quantized(copy.get_base_layer()):
        vars(copy)["quantization_backend"] = None  # PEFT then reads the `weight` of the layer that it wraps


def make_plain(module: Any, matrix: Callable[[Stored], Tensor]) -> None:
    """In place, but no table that it shares with another module is written."""
    _as_stored(module)
    matrices = {name: matrix(stored(module, name)) for name in module.stored_as}  # type: ignore[arg-type]
    state = vars(module)
    names = _stored_names(state.pop("stored_as"))
    for table in ("_parameters", "_buffers"):
        state[table] = {name: x for name, x in state[table].items() if name not in names}
    state["_parameters"] = matrices | state["_parameters"]
    state.pop("compute_dtype", None)
    module.__class__ = plain_class(type(module))


def expand_for_good(module: nn.Module, trainable: bool = False) -> None:
    if any(isinstance(weight, DTensor) for weight in module.parameters()):
        raise UsageError(
            "This needs the whole weights of a checkpoint that was sharded at its stored size. Load it with "
            "`dequantize=True` in its `quantization_config`."
        )
    make_plain(module, lambda matrix: nn.Parameter(_whole(matrix, matrix.format.dtype).contiguous(), trainable))


def forward(module: Any, values: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Of the user's own module, outside any program of ours. Its values may be on the host."""

    def run(values: Tensor) -> Tensor:
        dtype = _dtype_for(module, values)
        make_plain(plain := copy.copy(module), partial(_whole, dtype=dtype))
        if isinstance(plain, nn.Linear) and plain.bias is not None:
            plain._parameters["bias"] = plain.bias.to(dtype)  # type: ignore[assignment]
        result = type(plain).forward(
            plain, values.to(dtype) if isinstance(plain, nn.Linear) else values, *args, **kwargs
        )
        return result.to(values.dtype) if is_four_bit(module) else result

    if not (torch.is_grad_enabled() and values.requires_grad):
        return run(values)
    return checkpoint(run, values, use_reentrant=False, preserve_rng_state=False)  # or the matrix would be kept


def _whole(matrix: Stored, dtype: torch.dtype) -> Tensor:
    is_program = matrix.tensors[0].device.type == DEVICE and not torch.compiler.is_compiling()
    return (
        _expand(tuple(x.detach() for x in matrix.tensors), matrix.format, dtype) if is_program else matrix.expand(dtype)
    )


@region("the expansion of a quantized weight")
def _expand(tensors: tuple[Tensor, ...], form: Format, dtype: torch.dtype) -> Tensor:
    return form.expand(tensors, dtype).contiguous()


def _dtype_for(module: Any, values: Tensor) -> torch.dtype:
    """bitsandbytes' layers may have one of their own."""
    own = module.compute_dtype if hasattr(module, "quant_storage") else None
    return compute_dtype(own or values.dtype)


def _project(module: Any, values: Tensor) -> Tensor:
    matrix: Any = stored(module, "weight")
    dtype = _dtype_for(module, values)
    bias = None if module.bias is None else module.bias.to(dtype)
    if torch.is_grad_enabled() and values.requires_grad:
        result = _Product.apply(values.to(dtype), bias, matrix.format, *matrix.tensors)
    else:
        result = nn.functional.linear(values.to(dtype), matrix.expand(dtype), bias)
    return result.to(values.dtype) if isinstance(matrix.format, FourBit) else result


class _Product(torch.autograd.Function):
    """Keeps only the stored tensors for the backward pass."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, bias: Tensor | None, form: Format, *tensors: Tensor) -> Tensor:
        ctx.form, ctx.has_bias = form, bias is not None
        ctx.save_for_backward(*tensors)
        return nn.functional.linear(values, form.expand(tensors, values.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        matrix = ctx.form.expand(after(gradient, tensors), ctx.form.dtype).to(gradient.dtype)
        of_bias = gradient.reshape(-1, gradient.size(-1)).sum(0) if ctx.has_bias else None
        return gradient @ matrix, of_bias, None, *[None] * len(tensors)


def after(gradient: Tensor, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The same stored tensors, for a backward pass. A compiler that merges equal expressions would otherwise keep the
    forward pass's expansion for it."""
    zero = (gradient.reshape(-1)[0] * 0 > 0).to(torch.uint8)
    return tensors[0] | zero, *tensors[1:]


@functools.cache
def _showing_bytes(cls: type) -> type:
    members: dict[str, object] = {"forward": forward}
    _PLAIN[result := type(cls.__name__, (cls,), members)] = cls
    return result


@functools.cache
def _expanding(cls: type, names: tuple[str, ...]) -> type:
    members: dict[str, object] = {name: property(partial(_matrix, name=name)) for name in names}
    if issubclass(cls, nn.Linear):
        members["forward"] = _project
    _PLAIN[result := type(cls.__name__, (cls,), members)] = cls
    return result


def _matrix(module: nn.Module, name: str) -> Tensor:
    return stored(module, name).expand()  # type: ignore[union-attr]


def _stored_names(formats: Mapping[str, Format]) -> set[str]:
    return {name + suffix for name, form in formats.items() for suffix in form.suffixes}


def _formats(module: Any) -> Mapping[str, Format]:
    if not is_four_bit(module):
        return vars(module).get("stored_as", {})
    state = _state_of(module)
    scale_block = state.state2.blocksize if state.nested else 0
    return {"weight": FourBit(tuple(state.shape), state.dtype, _values(state.quant_type), state.blocksize, scale_block)}


def _as_stored(copy: Any) -> None:
    """Gives a copy of bitsandbytes' layer the tables that ours have."""
    if not is_four_bit(copy):
        return
    state, codes = _state_of(copy), copy.weight.data
    if state.absmax.device != codes.device:  # FSDP2 moves only the weight
        state.to(codes.device)
    vars(copy).update(
        stored_as=_formats(copy),
        _parameters=copy._parameters | {"weight": codes.view(torch.uint8)},
        _buffers={f"weight{suffix}": x for suffix, x in zip(FourBit.suffixes[1:], _scales_of(state), strict=False)},
    )


def _scales_of(state: Any) -> tuple[Tensor, ...]:
    return (state.absmax, state.state2.code, state.state2.absmax, state.offset) if state.nested else (state.absmax,)


def _state_of(module: Any) -> Any:
    """A weight that FSDP2 has sharded no longer has it."""
    return getattr(module._parameters["weight"], "quant_state", None) or module.quant_state


@functools.cache
def _values(kind: str) -> tuple[float, ...]:
    from bitsandbytes.functional import get_4bit_type

    return tuple(get_4bit_type(kind, device="cpu").tolist())
