"""Runs a recurrent layer on a few tokens from a given state, which it takes for Transformers' cache."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from neuron_hf.model import interfaces

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class State(NamedTuple):
    argument: str  # the name of the layer's cache
    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # of each tensor, in one row

    def zeros(self, rows: int, device: torch.device | str) -> dict[str, Tensor]:
        return {key: torch.zeros(rows, *shape, dtype=torch.float32, device=device) for key, shape in self.shapes}


def is_recurrent(layer: nn.Module) -> bool:
    return any(isinstance(part, nn.Conv1d) for part in layer.modules())


def state_of(layer: nn.Module, hidden: Tensor, arguments: Mapping[str, object]) -> State:
    """From one call of a layer on the host. It raises if the layer takes no such cache."""
    forward = interfaces.bare_forward(layer)
    name = next((name for name in CACHE_NAMES if name in inspect.signature(forward).parameters), "cache")
    states = advance(forward, layer, None, hidden, arguments, name, {})[1]
    return State(name, tuple((key, tuple(state.shape[1:])) for key, state in states.items()))


def advance(
    forward: interfaces.LayerForward,
    module: nn.Module,
    seed: Tensor | None,
    hidden: Tensor,
    arguments: Mapping[str, object],
    cache_name: str,
    states: dict[str, Tensor],
) -> tuple[Tensor, dict[str, Tensor]]:
    """The output, and the states after these tokens."""
    cache = Carried(states)
    with interfaces.dropout_from(seed), _AsProducts():
        output = forward(module, hidden, **{**arguments, cache_name: cache})
    return interfaces.hidden_of(output), {key: state.float().contiguous() for key, state in cache.states.items()}


def bare_arguments(layer: nn.Module, args: tuple[object, ...], kwargs: Mapping[str, object]) -> dict[str, object]:
    """By name, and without tensors: a recurrent layer has no use for the positions that all layers are handed."""
    names = list(inspect.signature(interfaces.bare_forward(layer)).parameters)[2:]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    return {name: x if isinstance(x, bool | int | float | str) else None for name, x in given.items() if name in names}


class Carried:
    """Nothing is written in place, so gradients flow from one segment to the one before."""

    def __init__(self, states: Mapping[str, Tensor]) -> None:
        self.states = dict(states)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(f"conv {state_idx}")

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(f"recurrent {state_idx}")

    def update_conv_state(self, inputs: Tensor, layer_idx: int, *, conv_kernel_size: int, state_idx: int = 0) -> Tensor:
        before = self.get_conv_state(layer_idx, state_idx)
        whole = inputs if before is None else torch.cat([before.to(inputs.dtype), inputs], -1)
        self.states[f"conv {state_idx}"] = whole[..., -conv_kernel_size:]
        return whole

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.states[f"recurrent {state_idx}"] = state
        return state

    def increase_count(self, layer_idx: int, state_idx: int = 0) -> None:
        """Before a single token, whose convolution writes its state in place."""

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def is_recording_past(self, layer_idx: int) -> bool:
        return False


class _AsProducts(TorchFunctionMode):
    """The device has no triangular solve in a graph, and a grouped convolution's backward does not lower."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if func is torch.linalg.solve_triangular and kwargs == {"upper": False, "unitriangular": True}:
            with torch.autocast(args[0].device.type, enabled=False):
                return unit_lower_inverse(args[0].float()) @ args[1].float()
        if func is torch.conv1d and len(args) == 1 and kwargs.get("groups") == args[0].size(1) == len(kwargs["weight"]):
            return _depthwise(args[0], **kwargs)
        return func(*args, **kwargs or {})


def _depthwise(
    values: Tensor, weight: Tensor, groups: int, bias: Tensor | None = None, padding: int = 0, dilation: int = 1
) -> Tensor:
    padded, taps = nn.functional.pad(values.float(), (padding, padding)), weight.size(-1)
    length = padded.size(-1) - (taps - 1) * dilation
    terms = [padded.narrow(-1, tap * dilation, length) * weight[..., tap] for tap in range(taps)]
    total = sum(terms[1:], terms[0])
    return (total if bias is None else total + bias[:, None]).to(values.dtype)


def unit_lower_inverse(matrix: Tensor) -> Tensor:
    """By blocks that double in size. Unlike a series of powers, this is as stable as substitution."""
    index = torch.arange(matrix.size(-1), dtype=torch.int32, device=matrix.device)
    inverse = (index[:, None] == index).to(matrix.dtype)
    for level in range((matrix.size(-1) - 1).bit_length()):
        block = index // 2**level
        corner = torch.where((block[:, None] == block + 1) & (block % 2 == 0), matrix, 0.0)
        inverse = inverse - (inverse @ corner @ inverse if level else corner)
    return inverse
