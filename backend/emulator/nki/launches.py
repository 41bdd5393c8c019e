"""Kernels as the device's programs: one PyTorch op that runs them, eagerly or as a node of a graph, and bills them."""

import collections
import inspect
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from neuron_hf.backend import DEVICE
from neuron_hf.backend.emulator import ledger
from neuron_hf.backend.emulator.calls import dtype_name
from neuron_hf.backend.emulator.native import core
from neuron_hf.backend.emulator.nki.cores import require
from neuron_hf.backend.emulator.nki.programs import Program, Spec
from neuron_hf.backend.emulator.nki.tensors import DType

_DEGREE = "NEURON_LOGICAL_NC_CONFIG"

# A graph can hold only plain values, so it knows a kernel by its name and a program by its signature.
_functions: dict[str, Callable[..., Any]] = {}
_definitions: collections.Counter[str] = collections.Counter()
_programs: dict[tuple[str, str], Program] = {}


def register(function: Callable[..., Any]) -> str:
    """A kernel that is defined again is another kernel, and compiles again."""
    name = f"{function.__module__}.{function.__qualname__}"
    _definitions[name] += 1
    name += f" #{_definitions[name]}" if _definitions[name] > 1 else ""
    _functions[name] = function
    return name


@torch.compiler.allow_in_graph
def launch(kernel: str, core_count: int | None, takes_meta: bool, args: tuple, kwargs: dict[str, Any]) -> Any:
    arguments = _bound(kernel, args, kwargs)
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    devices = {tensor.device for tensor in tensors}
    require(
        len(devices) == 1 and tensors[0].device.type in ((DEVICE, "meta") if takes_meta else (DEVICE,)),
        f"{kernel} needs tensors on one core, not {sorted(map(str, devices))}. For the host, use nki.simulate.",
    )
    degree = _degree()
    require(
        core_count in (None, degree), f"[NCC_EVRF066] {core_count} cores were asked for, but {_DEGREE} is {degree}."
    )
    signature = _compile(kernel, arguments, degree)
    program = _programs[kernel, signature]
    inputs = [(x.int() if x.dtype == torch.int64 else x).detach().contiguous() for x in tensors]
    results = _run(inputs, kernel, signature)
    core.nest_graph(1)  # writing to an input is part of the same launch
    try:
        for place, result in zip(program.changed, results, strict=False):
            tensors[place].detach().copy_(result)
    finally:
        core.nest_graph(-1)
    return program.returned(tensors, results)


def simulate(kernel: str, core_count: int, args: tuple, kwargs: dict[str, Any]) -> Any:
    """On NumPy arrays or host tensors, outside the device and its ledger."""
    given = _bound(kernel, args, kwargs)
    arguments = {name: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in given.items()}
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    require(
        all(x.is_cpu and x.dtype != torch.int64 for x in tensors), "nki.simulate takes host tensors of 32 bits or less."
    )
    program = _programs[kernel, _compile(kernel, arguments, core_count)]
    results: list[Any] = _on_host(program, tensors)
    for place, result in zip(program.changed, results, strict=False):
        tensors[place].detach().copy_(result)
    if any(isinstance(value, np.ndarray) for value in given.values()):
        results = [(x.float() if x.dtype == torch.bfloat16 else x).numpy() for x in results]
    return program.returned([x for x in given.values() if isinstance(x, np.ndarray | torch.Tensor)], results)


@torch.library.custom_op("neuron_emulator_nki::run", mutates_args=())
def _run(inputs: list[torch.Tensor], kernel: str, signature: str) -> list[torch.Tensor]:
    program = _programs[kernel, signature]
    results = _empty_results(inputs, kernel, signature)
    for result, values in zip(results, _on_host(program, [core.host_alias(x) for x in inputs]), strict=True):
        core.host_alias(result).copy_(values)
    work = {ledger.flops_counter(dtype): count for dtype, count in program.flops.items()}
    work["moved_bytes"] = program.moved_bytes
    for counter, amount in (work | {"flops": program.flops.total()}).items():
        core.add(counter, amount)
    if not core.nest_graph(0):
        entry = ledger.program("kernel", kernel, signature)
        entry.work = work
        ledger.launch(entry)
    return results


@_run.register_fake
def _empty_results(inputs: list[torch.Tensor], kernel: str, signature: str) -> list[torch.Tensor]:
    specs = _programs[kernel, signature].results
    return [inputs[0].new_empty(spec.shape, dtype=getattr(torch, spec.dtype.name)) for spec in specs]


def _on_host(program: Program, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    inputs = [(x.float() if x.dtype == torch.bfloat16 else x).detach().contiguous().numpy() for x in tensors]
    pairs = zip(program.run(inputs), program.results, strict=True)
    return [torch.from_numpy(values).to(getattr(torch, spec.dtype.name)) for values, spec in pairs]


def _bound(kernel: str, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(_functions[kernel]).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _compile(kernel: str, arguments: dict[str, Any], core_count: int) -> str:
    described = {name: _described(name, value) for name, value in arguments.items()}
    signature = f"({', '.join(f'{name}={value!r}' for name, value in described.items())}) on {core_count} cores"
    if (kernel, signature) not in _programs:
        _programs[kernel, signature] = Program(_functions[kernel], described, core_count)
    return signature


def _described(name: str, value: Any) -> Any:
    """A tensor's shape and dtype. Any other argument is compiled in."""
    if isinstance(value, torch.Tensor):
        dtype = "int32" if value.dtype == torch.int64 else dtype_name(value.dtype)
        require(dtype in DType.__members__, f"The argument {name} is {dtype}, not one of {[*DType.__members__]}.")
        require(value.ndim and value.numel(), f"The argument {name} needs a dimension and an element.")
        return Spec(tuple(map(int, value.shape)), DType[dtype])
    require(not isinstance(value, list), f"The argument {name} is a list. NKI 0.6 takes tuples.")
    for item in value if isinstance(value, tuple) else (value,):
        require(not isinstance(item, torch.Tensor), f"The model takes tensors one by one, and {name} holds some.")
        require(not isinstance(item, int) or -(2**31) <= item < 2**32, f"The argument {name} has over 32 bits.")
    return value


def _degree() -> int:
    text = os.environ.get(_DEGREE, "").strip() or "2"
    if text not in ("1", "2"):
        raise ValueError(f"{_DEGREE}={text!r} is not understood. Set it to 1 or 2.")
    return int(text)
