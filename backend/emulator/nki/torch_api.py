"""The ways to call a kernel: `nki.jit`, `nki.simulate`, and torch-neuronx's `wrap_nki` and `nki_op`."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils import _pytree as pytree

from neuron_hf.backend.emulator.nki import cores, launches
from neuron_hf.backend.emulator.nki.cores import require


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
        require(kinds <= {inspect.Parameter.POSITIONAL_OR_KEYWORD}, "NKI 0.6 takes no `*` in a kernel's signature.")
        self.__name__, self.__doc__ = function.__name__, function.__doc__
        self._function, self._name = function, launches.register(function)
        self._core_count: int | None = None
        self._takes_meta = False

    def __getitem__(self, grid: int | tuple[int]) -> "Kernel":
        require(grid in (1, 2, (1,), (2,)), f"A kernel runs on 1 or 2 cores, not on {grid}.")
        placed = copy.copy(self)
        placed._core_count = grid if isinstance(grid, int) else grid[0]
        return placed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and cores.inside_kernel():
            return self._function(*args, **kwargs)
        return launches.launch(self._name, self._core_count, self._takes_meta, args, kwargs)


def jit(fn: Callable[..., Any] | None = None) -> Any:
    return jit if fn is None else Kernel(fn)


def simulate(kernel: Kernel | Callable[..., Any]) -> Callable[..., Any]:
    chosen = kernel if isinstance(kernel, Kernel) else Kernel(kernel)
    return lambda *args, **kwargs: launches.simulate(chosen._name, chosen._core_count or 1, args, kwargs)


def wrap_nki(kernel: Kernel) -> Kernel:
    require(isinstance(kernel, Kernel), "wrap_nki takes a function under @nki.jit.")
    wrapped = copy.copy(kernel)
    wrapped._takes_meta = True
    return wrapped


def nki_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    mutates_args: str | Iterable[str] = (),
    fake_fn: Callable[..., Any] | None = None,
) -> Any:
    if fn is None:
        return lambda function: nki_op(name, function, mutates_args, fake_fn)
    body = _in_32_bits(name, fn)
    op = torch.library.custom_op(name, body, mutates_args=mutates_args)
    op.register_fake(fake_fn or body)

    def trace_body(mode: FunctionalTensorMode, _op: Any, _types: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        with mode:
            return body(*args, **kwargs)

    op.register_torch_dispatch(FunctionalTensorMode, trace_body)
    return op


def _in_32_bits(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.cache
    def warn_once() -> None:
        warnings.warn(f"{name}: NKI has no int64, so such inputs are narrowed to int32.", stacklevel=2)

    def recast(values: Any, source: torch.dtype, target: torch.dtype) -> Any:
        return pytree.tree_map_only(torch.Tensor, lambda x: x.to(target) if x.dtype == source else x, values)

    @functools.wraps(function)
    def body(*args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(x, torch.Tensor) and x.dtype == torch.int64 for x in pytree.tree_leaves((args, kwargs))):
            return function(*args, **kwargs)
        warn_once()
        args, kwargs = recast((args, kwargs), torch.int64, torch.int32)
        return recast(function(*args, **kwargs), torch.int32, torch.int64)

    return body
