"""Gives the emulated device's tensors shapes and no bytes, and each op is PyTorch's meta kernel.

They are fake tensors below the dispatcher, where `FakeTensor` sits above it. So Dynamo, autocast, DTensor and FSDP
meet plain `neuron` tensors and behave as in a real run. There is no way back: use a process of its own.
"""

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch._dynamo  # before `compiler`, which its import hook loads
import torch.fx.experimental._config

from neuron_hf.backend import DEVICE
from neuron_hf.backend.emulator import calls, compiler, costs, rules
from neuron_hf.backend.emulator.native import untraced
from neuron_hf.backend.emulator.shapes_only.allocator import Memory

_CORE = torch.device(DEVICE, 0)
_KEY = "PrivateUse1"
_MOST_READ = 2**24  # a larger download is offloading, and costs the host nothing while it stays untouched
_MAKERS = ("empty.memory_format", "empty_strided")


class _Result(NamedTuple):
    """How to make a tensor that an op or a graph returned, without running it again."""

    storage: int  # its place among the inputs' storages, and then the new ones
    nbytes: int
    dtype: torch.dtype
    layout: tuple[Any, ...]  # offset, shape, strides


def install(memory: Memory) -> None:
    device = _Device(memory)
    torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True  # a mask selects the most that it can
    kernels: dict[str, Callable[..., Any]] = {name: device.kernel(name) for name in (*rules.computed_ops(), *_MAKERS)}
    kernels |= {"_to_copy": partial(_convert, device.kernel("_to_copy")), "_copy_from": device.copy}
    kernels |= {"_local_scalar_dense": device.item, "equal": lambda *_: True, "resize_": device.resize}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing the emulator's kernels
        for name, kernel in kernels.items():
            device.library.impl(name, _untraced(kernel), _KEY)
    launch = _untraced(partial(device.launch, compiler._Launcher.__call__))
    compiler._Launcher.__call__ = launch  # type: ignore[method-assign]


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    return untraced(lambda *args, **kwargs: function(*args, **kwargs))


class _Device:
    def __init__(self, memory: Memory) -> None:
        self.library = torch.library.Library("aten", "IMPL")
        self._memory = memory
        self._empty = torch.library.get_kernel("aten::empty.memory_format", _KEY)
        self._keys = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)
        self._graphs: dict[Any, tuple[int, Any]] = {}

    def kernel(self, name: str) -> Callable[..., Any]:
        return partial(self._run, name, {})

    def _run(self, name: str, known: dict[Any, Any], *args: Any, **kwargs: Any) -> Any:
        schema, inputs = rules.schema(f"aten::{name}"), []  # type: ignore[var-annotated]
        if not schema.returns:  # it only writes, as an optimizer's kernels do
            return None
        if schema.arguments and schema.arguments[0].is_write and len(schema.returns) == 1:
            self._memory.keep_values(args[0], None)
            return args[0]
        key = _signature((args, tuple(kwargs.items())), inputs)
        if key not in known:
            known[key] = _on_meta(name, schema, args, kwargs)
        if schema.is_mutable and (outs := [kwargs[each.name] for each in schema.arguments if each.is_out]):
            for out, result in zip(outs, known[key] if len(outs) > 1 else [known[key]], strict=True):
                if out.shape != result.layout[1]:
                    self.resize(out, result.layout[1])
            return tuple(outs) if len(outs) > 1 else outs[0]
        results = self._make(known[key], {place: tensor.untyped_storage() for place, tensor in enumerate(inputs)})
        if name in (costs.ATTENTION, costs.ATTENTION_BACKWARD):
            self._memory.borrow(_attention_scratch(name, schema, args, kwargs))
        return results

    def launch(self, run: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
        """A graph runs op by op once. From then on it is one op that needs scratch memory."""
        if graph not in self._graphs:
            # Holding the inputs would keep the graph from freeing them.
            weak = [weakref.ref(each.untyped_storage()) for each in _tensors(inputs)]
            with self._memory.scratch() as scratch:
                outputs = run(graph, inputs)
            self._graphs[graph] = scratch.nbytes, _describe(outputs, [each() for each in weak])
            return outputs
        scratch_bytes, results = self._graphs[graph]
        self._memory.borrow(scratch_bytes)
        shared = {result.storage for result in results if isinstance(result, _Result)}
        storages = {place: each.untyped_storage() for place, each in enumerate(_tensors(inputs)) if place in shared}
        inputs.clear()
        return self._make(results, storages)

    def _make(self, results: Any, storages: dict[int, torch.UntypedStorage]) -> Any:
        if not isinstance(results, _Result):
            is_many = isinstance(results, list | tuple)
            return type(results)([self._make(each, storages) for each in results]) if is_many else results
        if results.storage not in storages:
            storages[results.storage] = self._memory.allocate(results.nbytes)
        tensor = self._empty.call_boxed(self._keys, [0], dtype=results.dtype, device=_CORE)
        # An input that lay inside a larger storage at the first launch may have its own now.
        offset = results.layout[0] if storages[results.storage].nbytes() >= results.nbytes else 0
        return tensor.set_(storages[results.storage], offset, *results.layout[1:])

    def resize(self, tensor: torch.Tensor, shape: Any, **options: Any) -> torch.Tensor:
        meta = torch.empty(shape, dtype=tensor.dtype, device="meta", **options)
        storage, offset = tensor.untyped_storage(), tensor.storage_offset()
        if storage.nbytes() < offset * tensor.itemsize + meta.nbytes:
            storage, offset = self._memory.allocate(meta.nbytes), 0
        return tensor.set_(storage, offset, meta.shape, meta.stride())  # type: ignore[call-overload]

    def copy(self, source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        """Uploaded integers keep their values, since the host may fetch them back to lay out images."""
        if target.is_cpu:
            kept = self._memory.values(source)
            if kept is None and target.numel() > _MOST_READ:
                return target
            # Ones keep the host's logarithms finite, and zeros are valid as ids.
            return target.fill_(int(target.is_floating_point())) if kept is None else target.copy_(kept)
        self._memory.keep_values(target, source if source.is_cpu and not target.is_floating_point() else None)
        return target

    def item(self, tensor: torch.Tensor) -> Any:
        kept = self._memory.values(tensor)
        return (torch.ones((), dtype=tensor.dtype) if kept is None else kept).item()


def _convert(on_device: Callable[..., Any], tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    if tensor.device.type == (options.get("device") or tensor.device).type:
        return on_device(tensor, **options)
    return torch.ops.aten._to_copy.default._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, tensor, **options)


def _attention_scratch(name: str, schema: torch.FunctionSchema, args: Any, kwargs: Any) -> int:
    """What the emulator charges where the flash kernel would decline."""
    given = {each.name: each.default_value for each in schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    operands = _map(lambda value: calls.operand_of(value) if isinstance(value, torch.Tensor) else value, given)
    return costs.scratch_bytes(calls.Call(f"aten::{name}", name, operands, []))


def _signature(value: Any, tensors: list[torch.Tensor]) -> Any:
    """All that a meta kernel can see. The device's tensors are added to `tensors`."""
    if isinstance(value, torch.Tensor):
        if not value.is_cpu:
            tensors.append(value)
        return value.dtype, value.shape, value.stride(), value.is_cpu
    if isinstance(value, list | tuple):
        return tuple([_signature(each, tensors) for each in value])
    return type(value), value


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _map(change, each) for name, each in value.items()}
    return type(value)(_map(change, each) for each in value) if isinstance(value, list | tuple) else change(value)


def _on_meta(name: str, schema: torch.FunctionSchema, args: Any, kwargs: Any) -> Any:
    packet, _, overload = name.partition(".")
    op = getattr(torch.ops.aten, packet)
    # A scalar that was passed as a tensor reaches Python as a number, which only a sister overload may take.
    pairs = zip(schema.arguments, args, strict=False)
    if not any(str(each.type) == "Tensor" and isinstance(value, int | float) for each, value in pairs):
        op = getattr(op, overload or "default")
    metas: list[torch.Tensor] = []
    args, kwargs = _map(partial(_meta_copy, metas), (args, kwargs))
    return _describe(op(*args, **kwargs), [meta.untyped_storage() for meta in metas])


def _meta_copy(metas: list[torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        metas.append(torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta"))
        return metas[-1]
    return torch.device("meta") if isinstance(value, torch.device) and value.type == DEVICE else value


def _tensors(values: list[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _describe(results: Any, inputs: list[Any]) -> Any:
    places = {id(storage): place for place, storage in enumerate(inputs)}

    def describe(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.is_cpu:
            return value
        storage = value.untyped_storage()
        place = places.setdefault(id(storage), len(inputs) + len(places))
        return _Result(place, storage.nbytes(), value.dtype, (value.storage_offset(), value.shape, value.stride()))

    return _map(describe, results)
