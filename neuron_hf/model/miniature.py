"""Models and blocks on the host with random weights that take no room, on which a layout is tried before it is used."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from neuron_hf.backend import modes
from neuron_hf.model import experts, quantized

_RANK = 16
_GAIN = 2  # attention's scores must be large enough for a cap on them to show


@contextmanager
def on_host() -> Iterator[None]:
    """None of the caller's modes reaches a check."""
    with modes.suspended(), torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def of_config(cls: type[PreTrainedModel], config: PreTrainedConfig, generator: torch.Generator) -> PreTrainedModel:
    """It has the real depth and widths, and costs about as much at 70B as at 1B."""
    with torch.device("meta"):
        model = cls(copy.deepcopy(config))
    for part in model.modules():
        part._buffers.update({name: _buffer(x, generator) for name, x in part._buffers.items() if x is not None})
    return randomised(model, generator)


def randomised(module: nn.Module, generator: torch.Generator) -> nn.Module:
    """For a module that is ours to change. Real weights would not do: a branch that starts at zero may not stay there.

    Projections and experts treat each token alone by their nature, so cheaper maps of that kind take their place.
    """
    for part in module.modules():
        hollow(part)
        state = vars(part)
        state["training"] = False
        state["_parameters"].update(
            {name: weight(tuple(x.shape), generator) for name, x in part._parameters.items() if x is not None}
        )
        if type(part) in (nn.Linear, Conv1D):
            inputs, outputs = state["_parameters"]["weight"].shape[:: -1 if type(part) is nn.Linear else 1]
            state["forward"] = partial(
                _projection, weight((inputs, _RANK), generator), weight((_RANK, outputs), generator)
            )
        elif experts.are_static(part):
            state["forward"] = _experts
        elif type(part) is nn.ParameterDict:  # an adapter's, which are small, and which PEFT may `view`
            state["_parameters"].update({name: x.contiguous() for name, x in state["_parameters"].items()})
    return module


def hollow(module: nn.Module) -> None:
    """A quantized module becomes the plain one, with no values."""
    if quantized.is_quantized(module):
        quantized.make_plain(module, lambda matrix: torch.empty(matrix.format.shape, device="meta"))


def weight(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Its rows overlap."""
    values = torch.randn(sum(shape) + 1, generator=generator, dtype=torch.float32)
    values = values / math.sqrt(max(shape[-2:])) if len(shape) > 1 else 1 + values / 8
    return values.as_strided(shape, [1] * len(shape))


def _buffer(like: Tensor, generator: torch.Generator) -> Tensor:
    if not like.is_floating_point():
        return torch.ones((), dtype=like.dtype).expand(like.shape)
    values = 0.5 + torch.rand(sum(like.shape) + 1, generator=generator, dtype=torch.float32)
    return values.as_strided(like.shape, [1] * like.ndim)


def _projection(down: Tensor, up: Tensor, values: Tensor) -> Tensor:
    return values.float() @ down @ up * (_GAIN * math.sqrt(up.size(1) / _RANK))


def _experts(hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return hidden.roll(1, -1) * (weights * (2 + chosen.cos())).sum(-1, keepdim=True)
