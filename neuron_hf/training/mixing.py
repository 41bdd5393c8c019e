"""Lets host and device tensors meet in a script's code, and keeps what it makes during a step on the host."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from neuron_hf.backend import DEVICE, modes
from neuron_hf.backend.transfer import fetch, send
from neuron_hf.distributed import host_group
from neuron_hf.model import origins
from neuron_hf.patching import overridden
from neuron_hf.shapes.plan import Plan
from neuron_hf.training.deferred import Deferred, filled
from neuron_hf.training.deferred.head import keep_heads
from neuron_hf.training.rows import operations
from neuron_hf.training.rows.calls import Shared

HOST = torch.device("cpu")
_LARGE = 2**22  # elements; a device operand up to this size goes to the host, where any shape is free
# A call that passes through these is their caller's.
_OF_TORCH = ("torch.overrides", "torch._tensor", "torch.functional", "torch.nn.functional")
_RELAYS = (*_OF_TORCH, __name__, "neuron_hf.patching", "neuron_hf.trainer_patches.compat.cuda_calls")
# These mean the device when they name it: they place weights and their state, or are the device.
_LOADING = (f"transformers.{x}" for x in ("modeling_utils", "core_model_loading", "distributed", "integrations"))
_PLACING = ("torch.", "torch_neuronx", "neuron_hf.", "accelerate.", "safetensors", "peft.utils.save", *_LOADING)
_MOVING_BATCHES = ("accelerate.utils.operations",)
_UNMIXED = ("neuron_hf.", "torch_neuronx", "torch.optim", "torch.distributed", "torch.nn.modules.module")
_MOVES = frozenset({"to", "cuda", DEVICE, "type_as"})
_READ_ONE = frozenset({"copy_", "_foreach_copy_", "view_as", "reshape_as", "expand_as"}) | _MOVES
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_IN_PLACE = frozenset({"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS)})
_MAY_RENORMALISE = frozenset({"embedding", "embedding_bag"})
_KEEP_STATISTICS = frozenset({"batch_norm", "instance_norm"})
# A model cuts its tables, such as that of positions, to the batch's size. It never writes through such a view.
_CUTS = frozenset({"__getitem__", "expand", "repeat"})
_PRODUCTS = frozenset({"matmul", "__matmul__", "mm"})

_placed = WeakIdKeyDictionary()


class Mixing(modes.OuterMode):
    def __init__(self, plan: Plan, vocabularies: set[int], keeps_on_host: bool = False) -> None:
        """A projection to one of the `vocabularies` is an LM head."""
        super().__init__()
        self.plan, self.vocabularies, self.keeps_on_host = plan, vocabularies, keeps_on_host
        self.head_plan: Plan | None = None  # for a head that the trainer calls itself, if the run's plan foresaw that
        self.shared: Shared | None = None  # during a model's call

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            if func.__self__.__name__ == "data":  # a write through it would leave no trace
                keep_heads(args[0])
            return func(*args, **kwargs)
        if kwargs.get("non_blocking") and not _caller().startswith("neuron_hf."):
            # On a GPU both ends may be on the device, where a later op sees the copy without a wait.
            is_download = args[0].is_cpu if name == "copy_" else not args[0].is_cpu
            kwargs = kwargs | {"non_blocking": not is_download}
        names_a_device = name in _MOVES or kwargs.get("device") is not None
        if self.keeps_on_host and names_a_device and (kept := _kept_on_host(name, func, args, kwargs)) is not None:
            return kept
        if args and isinstance(args[0], nn.Parameter) and _is_in_place(name):
            keep_heads(args[0])
        if name in ("backward", "grad"):
            # In one thread: gradients are then summed in one order, and FSDP2's hooks wait for those of the device.
            with modes.in_backward(self), torch.autograd.set_multithreading_enabled(False):
                return func(*args, **kwargs)
        tensors = list(_tensors((*args, *kwargs.values())))
        host = [tensor for tensor in tensors if isinstance(tensor, Deferred) or tensor.is_cpu]
        if name in _CUTS and self.shared and _is_small_table(args[0]) and _is_of_a_model(_caller()):
            return _mixed(name, func, args, kwargs, host, [args[0]], to_host=True)
        if not host or name in _READ_ONE:
            return func(*args, **kwargs)
        if len(host) == len(tensors):
            return self._on_host(name, func, args, kwargs)
        remote = [tensor for tensor in tensors if not any(tensor is other for other in host)]
        if any(x.device.type != DEVICE or isinstance(x, DTensor) for x in remote) or _caller().startswith(_UNMIXED):
            return func(*args, **kwargs)
        if (result := self._with_weights(name, func, args, kwargs)) is not None:
            return result
        return _mixed(name, func, args, kwargs, host, remote)

    def _on_host(self, name: str, func: Any, args: Any, kwargs: Any) -> object:
        if name == "scaled_dot_product_attention" and self.keeps_on_host and not _caller().startswith("neuron_hf."):
            if (result := operations.attention(self.plan, *args, **kwargs)) is not None:
                return result
        elif getattr(func, "__module__", None) == "torch.distributed.distributed_c10d" and not kwargs.get("group"):
            kwargs = kwargs | {"group": host_group.group()}
        return func(*args, **kwargs)

    def _looked_up(self, ids: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
        rows = operations.embedding(self.plan, ids, table, padding_idx)
        return rows if self.shared and self.shared.is_stock else filled(rows)

    def _with_weights(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """An op that applies a device weight to host activations runs on the device."""
        if name == "embedding" and func is nn.functional.embedding:
            is_plain = not any(kwargs.get(option) for option in ("max_norm", "scale_grad_by_freq", "sparse"))
            is_lookup = is_plain and args[0].is_cpu and args[0].numel()
            return self._looked_up(args[0], args[1], kwargs.get("padding_idx")) if is_lookup else None
        if name == "__getitem__" and not _is_small_table(args[0]) and args[0].ndim == 2 and _are_ids(args[1]):
            return self._looked_up(torch.where(args[1] < 0, args[1] + len(args[0]), args[1]), args[0], None)
        if name in ("_grouped_mm", "grouped_mm") and len(args) == 2 and (args[0].ndim, args[1].ndim) == (2, 3):
            is_plain = [key for key, value in kwargs.items() if value is not None] == ["offs"]
            return (
                operations.grouped(self.plan, args[0], args[1], kwargs["offs"]) if is_plain and args[0].is_cpu else None
            )
        if name == "linear" and len(args) >= 2:
            values, weight, bias = (*args, kwargs.get("bias"))[:3]
        elif name in _PRODUCTS and len(args) == 2 and not kwargs and args[1].ndim == 2:
            values, weight, bias = args[0], args[1].t(), None
        elif name == "addmm" and len(args) == 3 and not kwargs and args[0].ndim == 1:
            values, weight, bias = args[1], args[2].t(), args[0]
        else:
            return None
        is_projection = values.is_cpu and values.numel() and weight.ndim == 2 and values.shape[-1:] == weight.shape[1:]
        if not (is_projection and values.is_floating_point()) or any(x.is_cpu for x in (weight, bias) if x is not None):
            return None
        is_head = len(weight) in self.vocabularies and weight.is_contiguous()
        return (operations.logits if is_head else operations.linear)(self.plan, values, weight, bias)


def current() -> Mixing | None:
    mode = modes.current()
    return mode if isinstance(mode, Mixing) else None


@contextmanager
def inside_a_model(mode: Mixing, shared: Shared) -> Iterator[None]:
    """The model's own code runs on the host, in the precision that it would have on the device."""
    with overridden(mode, keeps_on_host=True, shared=shared), _as_it_is_on(DEVICE):
        yield


def carried(function: Callable[..., object]) -> Callable[..., object]:
    """For a checkpoint, which calls `function` again in the backward pass, perhaps in another thread."""
    if (mode := current()) is None:
        return function
    plan, before = mode.plan, mode.plan.copy()  # it may grow before the second call, which needs the same shapes
    again = Mixing(plan, mode.vocabularies, mode.keeps_on_host)
    again.shared = mode.shared and mode.shared.afresh()
    precision = torch.get_autocast_dtype(DEVICE), torch.is_autocast_enabled(DEVICE)

    def call(*args: object, **kwargs: object) -> object:
        with ExitStack() as stack:
            again.plan = before.copy()
            stack.callback(plan.grow_to, again.plan)
            stack.enter_context(modes.suspended())
            stack.enter_context(again)
            stack.enter_context(torch.autocast(DEVICE, *precision))
            return function(*args, **kwargs)

    return call


def custom_backward(backward: Callable[..., object], node: Any, *gradients: object) -> object:
    """A script's own autograd function may have met both kinds of tensor in its forward."""
    mode = modes.backward_passes[-1]
    if node._forward_cls.__module__.startswith(("torch.", "torch_neuronx", "neuron_hf.")) or not isinstance(
        mode, Mixing
    ):
        return backward(node, *gradients)
    with Mixing(mode.plan, mode.vocabularies, keeps_on_host=True):
        results = backward(node, *gradients)
    results = results if isinstance(results, tuple) else (results,)
    # There is one edge for each tensor among the inputs, and others have no gradient.
    places = [edge._input_metadata[index].device for edge, index in node.next_functions if edge is not None]
    wanted = [index for index, is_needed in enumerate(node.needs_input_grad) if is_needed]
    devices = dict(zip(wanted, places, strict=False))
    return tuple(x.to(devices[i]) if isinstance(x, Tensor) and i in devices else x for i, x in enumerate(results))


def _as_it_is_on(device: str) -> torch.autocast:
    return torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))


def _caller() -> str:
    return origins.caller(sys._getframe(), skipping=_RELAYS).f_globals.get("__name__", "")


def _is_of_a_model(module_name: str) -> bool:
    return module_name.startswith("peft.") or origins.is_model_code(module_name)


def _tensors(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _names_the_core(value: object) -> bool:
    return type(value) is int or (
        isinstance(value, str | torch.device) and torch.device(value).type in (DEVICE, "cuda")
    )


def stands_for_the_device(tensor: Tensor) -> Tensor:
    """On a GPU it would be there already, so moving it there makes no copy."""
    _placed[tensor] = True
    return tensor


def _kept_on_host(name: str, func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The result with the host in the place of the device, unless this moves a weight or a library needs it there."""
    is_move = name in _MOVES
    source = args[0] if is_move else torch.empty(0)
    if isinstance(source, nn.Parameter) or not source.is_cpu:
        return None
    generator, caller = kwargs.get("generator"), _caller()
    if (generator and generator.device != HOST) or (caller.startswith(_PLACING) and caller not in _MOVING_BATCHES):
        return None
    target = args[1] if is_move and len(args) > 1 else None
    if name in ("cuda", DEVICE):
        result = source
    elif _names_the_core(kwargs.get("device")):
        result = func(*args, **kwargs | {"device": HOST})
    elif isinstance(target, Tensor) and target.device.type == DEVICE:
        result = source.to(target.dtype)
    elif _names_the_core(target):
        result = func(source, HOST, *args[2:], **kwargs)
    else:
        return None
    is_there = result is not source or isinstance(source, Deferred) or source.requires_grad
    if not (
        is_there
        or origins.is_library(caller)
        or source in _placed
        or (source._base is not None and source._base in _placed)
    ):
        result = source.clone()
    return stands_for_the_device(result)


def _are_ids(index: object) -> bool:
    return type(index) is Tensor and index.dtype in (torch.long, torch.int32) and index.ndim > 0 < index.numel()


def _is_in_place(name: str) -> bool:
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def _is_small_table(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.device.type == DEVICE and tensor.numel() <= _LARGE


def _goes_to_host(name: str, written: list[Tensor], host: list[Tensor], remote: list[Tensor]) -> bool:
    """What is written stays where it is. Otherwise the device's operands come to the host, unless they are large."""
    if written:
        return written[0].is_cpu
    if name in _MAY_RENORMALISE or (all(x.ndim == 0 for x in host) and any(x.ndim for x in remote)):
        return False
    return max(x.numel() for x in remote) <= max(_LARGE, *(x.numel() for x in host))


def _mixed(
    name: str, func: Any, args: Any, kwargs: Any, host: list[Tensor], remote: list[Tensor], to_host: bool = False
) -> object:
    written = list(_tensors([kwargs.get("out"), args[0] if _is_in_place(name) else None]))
    to_host = to_host or _goes_to_host(name, written, host, remote)
    moving = [x for x in (remote if to_host else host) if not any(x is own for own in written)]
    if to_host:
        copies = list(map(_fetched, moving))
    else:  # `send` would narrow an index or a count
        copies = [send([x])[0] if x.dtype in (torch.float32, torch.bfloat16) else x.to(DEVICE) for x in moving]
    moved = dict(zip(map(id, moving), copies, strict=True))
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: moved.get(id(x), x), (args, kwargs))
    result = func(*args, **kwargs)
    for statistic in moving if name in _KEEP_STATISTICS else ():
        if not statistic.requires_grad and statistic.ndim == 1:
            statistic.copy_(moved[id(statistic)])
    return result


def _fetched(tensor: Tensor) -> Tensor:
    """A view comes with its base, since copying it out on the device would be a program for each size."""
    base = tensor._base
    is_cut = base is not None and _is_small_table(base) and base.is_contiguous() and base.dtype == tensor.dtype
    if is_cut and base is not None and base.requires_grad == (tensor.grad_fn is not None):
        return fetch([base])[0].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
        )
    return fetch([tensor.contiguous()])[0]
