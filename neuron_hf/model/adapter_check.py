"""Tries a host copy of one of PEFT's layers on a few tokens, to find out whether it treats each of them alone."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from neuron_hf.model import copies, miniature, self_check, watching
from neuron_hf.model.inspection import Unsupported

_TOKENS, _FIRST = 23, 9  # no size of a layer is likely to be that prime
_TABLES = frozenset(vars(nn.Module())) - {"_modules", "_parameters", "_buffers"}
_AS_TRIED = {"training": True, "_disable_adapters": False, "merged_adapters": [], "quantization_backend": None}

_verdicts: dict[object, str | None] = {}


def obstacle(layer: nn.Module) -> str | None:
    """Why its tokens cannot be laid out anew. The answer is for training, so that a run does not change its route."""
    if (kind := _kind(layer)) not in _verdicts:
        try:
            with miniature.on_host(), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                _check(layer)
            _verdicts[kind] = None
        except Unsupported as reason:
            _verdicts[kind] = str(reason)
        except (RuntimeError, ValueError, TypeError, IndexError, KeyError, AttributeError) as error:
            _verdicts[kind] = f"it cannot run by itself ({type(error).__name__}: {error})"
    return _verdicts[kind]


def _check(layer: Any) -> None:
    generator, base = torch.Generator().manual_seed(0), layer.get_base_layer()
    if isinstance(base, nn.Embedding):
        tokens = torch.randint(base.num_embeddings, (1, _TOKENS), generator=generator)
    elif isinstance(base, nn.Linear | Conv1D):
        tokens = torch.randn(1, _TOKENS, base.nx if isinstance(base, Conv1D) else base.in_features, generator=generator)
    else:
        raise Unsupported(f"it wraps a {type(base).__name__}")
    module = copies.with_interfaces(_on_host(layer, generator, base))
    before, order = _state(module), torch.randperm(_TOKENS, generator=generator)
    watch = watching.TokenWiseOps(_TOKENS, [])
    watch.in_layer = True
    with torch.enable_grad(), watching.WithoutDropout(lambda: None):
        with watch:
            together = module(tokens.clone())
        if _state(module) != before:
            raise Unsupported("it changes its own state at a call")
        apart = torch.cat([module(tokens[:, part]) for part in (order[:_FIRST], order[_FIRST:])], 1)
    if not self_check.agree(apart, together[:, order]):
        raise Unsupported("a token's result depends on the others")


def _on_host(value: Any, generator: torch.Generator, base: nn.Module) -> Any:
    """With random weights, since an adapter starts as the identity. Some keep tensors in plain tables."""
    if isinstance(value, Tensor):
        if not value.is_floating_point():
            return torch.zeros(value.shape, dtype=value.dtype)  # a valid index into anything
        return miniature.weight(tuple(value.shape), generator).contiguous()
    if value is base:  # its matrix is large, and takes no room like this
        miniature.hollow(result := copies.shallow(base))
        sizes = {name: tuple(x.shape) for name, x in result._parameters.items() if x is not None}
        vars(result)["_parameters"].update({name: miniature.weight(size, generator) for name, size in sizes.items()})
        return result
    if isinstance(value, nn.Module):
        state = vars(result := copies.shallow(value))
        state.update({name: _on_host(x, generator, base) for name, x in state.items() if name not in _TABLES})
        state.update({name: copy.copy(x) for name, x in _AS_TRIED.items() if name in state})
        return result
    if isinstance(value, dict):
        return {name: _on_host(x, generator, base) for name, x in value.items()}
    return copy.copy(value) if isinstance(value, list | set) else value


def _kind(value: object) -> object:
    """The classes and options in a layer. Of a number, only whether it is zero chooses what runs."""
    if isinstance(value, nn.Module):
        own = (x for name, x in vars(value).items() if name not in _TABLES and name not in _AS_TRIED)
        return type(value), *map(_kind, own)
    if isinstance(value, dict | list | set):
        return tuple(map(_kind, value.values() if isinstance(value, dict) else value))
    if isinstance(value, Tensor):
        return Tensor
    return value if isinstance(value, str) else bool(value) if isinstance(value, int | float) else type(value)


def _state(module: nn.Module) -> object:
    return _kind(module), [(id(x), x._version) for x in (*module.parameters(), *module.buffers())]
