"""A region is a function that the device runs as one static program for each shape of its arguments."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, ParamSpec, TypeVar

import torch
import torch._dynamo
import torch._functorch.config
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointPolicy

from neuron_hf import log
from neuron_hf.backend import DEVICE, aws, errors, modes

_DYNAMO = {
    # The plan bounds the number of graphs, so Dynamo's own limit of 8 would only stop a healthy run.
    "recompile_limit": 4096,
    "accumulated_recompile_limit": 4096,
    # All layers share one program, so a hook on one of them must not go unnoticed.
    "skip_nnmodule_hook_guards": False,
}
# A backward graph that the compiler rejects must fail now, while the call can still be run eagerly.
_AUTOGRAD = {"force_non_lazy_backward_lowering": True}
# Or `retain_graph=True` fails. Autograd's threads read it, and see only the default.
torch._functorch.config._config["donated_buffer"].default = False  # type: ignore[attr-defined]

# Made once: `config.patch` builds a class at each use, which is a large part of the host's time for a launch.
_SETTERS = (
    torch._dynamo.config._make_closure_patcher(**_DYNAMO),  # type: ignore[attr-defined]
    torch._functorch.config._make_closure_patcher(**_AUTOGRAD),  # type: ignore[attr-defined]
)

# The backward pass computes these again, so that little more is kept than what goes into and out of a matmul.
_CHEAP = frozenset(
    {"add", "sub", "mul", "truediv", "pow", "neg", "rsqrt", "mean", "clamp", "silu", "gelu", "sigmoid", "tanh"}
    | {"to", "float", "type_as", "cat", "pad", "chunk", "getitem", "view", "transpose", "unsqueeze", "contiguous"}
)

# Dynamo keeps the state of a compile in globals, so only one thread at a time may be in a region.
lock = threading.RLock()


_P = ParamSpec("_P")
_T = TypeVar("_T")


class Region(Generic[_P, _T]):
    """Calls `function` compiled. For shapes that the compiler rejects it runs eagerly, with one warning."""

    def __init__(self, function: Callable[_P, _T], name: str) -> None:
        self._function = function
        self._name = name
        self._compiled: Callable[_P, _T] | None = None
        self._rejected: set[Hashable] = set()

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        with lock, modes.suspended():
            return self._run(*args, **kwargs)

    def _run(self, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        if self._rejected and _signature(args, kwargs) in self._rejected:
            return self._function(*args, **kwargs)
        if self._compiled is None:
            self._compiled = compiled(self._function)
        restorers = [change() for change in _SETTERS]
        try:
            return self._compiled(*args, **kwargs)
        except RuntimeError as error:
            inner = getattr(error, "inner_exception", error)
            if isinstance(inner, _EarlierError):
                raise inner.args[0] from None
            if errors.is_out_of_memory(inner):
                raise inner from None
            if not _is_rejection(error):
                raise
            cause = " ".join(str(inner).strip().splitlines()[:2])
        finally:
            for restore in restorers:
                restore()
        # A fault of the function itself is raised here in plain form, and is not blamed on the compiler.
        result = self._function(*args, **kwargs)
        if not self._rejected:
            log.warn_once(f"the compiler rejected {self._name}, which now runs op by op: same results, slower. {cause}")
        self._rejected.add(_signature(args, kwargs))
        return result


def region(name: str) -> Callable[[Callable[_P, _T]], Region[_P, _T]]:
    return lambda function: Region(function, name)


def compiled(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Unlike a region, it raises if the compiler rejects it."""
    return torch.compile(function, backend=_compile, dynamic=False, fullgraph=True)


class _EarlierError(Exception):
    """Carries an error of the work that was queued before a compile."""


def _compile(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., object]:
    """The device's backend, and a wait for its verdict.

    A rejection thus comes before the graph has written to an input, saved a tensor for a checkpoint or joined a
    collective. The call can still run op by op, and no pass has to be repeated.
    """
    try:
        errors.raise_queued()
    except RuntimeError as error:
        raise _EarlierError(error) from error
    for node in graph.graph.nodes if torch.is_grad_enabled() else ():
        if node.op.startswith("call") and getattr(node.target, "__name__", node.target) in _CHEAP:
            node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
    device_backend: Callable[..., Callable[..., object]] = torch._dynamo.lookup_backend(DEVICE)
    with aws.watching_attention() as attentions:
        # Left to itself, torch-neuronx runs what it cannot lower op by op, with a copy of each input that is written.
        program = device_backend(graph, inputs, options={"fallback_execution": False})
    errors.raise_queued()
    if cause := next((attention.error for attention in attentions if attention.error), ""):
        log.warn_once(
            "the device's flash attention kernel failed, so plain attention runs: same results, slower, and with "
            f"memory that grows as the square of the length. `neuron-hf verify --only flash` tests it. {cause}"
        )
    return program


_compile.__name__ = DEVICE  # by this name torch-neuronx knows the frames in which it must refuse an op


def _is_rejection(error: RuntimeError) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException) or errors.is_compiler_error(error)


def _signature(args: object, kwargs: object) -> Hashable:
    """Tells a region's graphs apart, since a checkpoint must recompute a call in the way that it first ran."""
    return torch.is_grad_enabled(), *map(_kind, pytree.tree_leaves((args, kwargs)))


def _kind(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, torch.nn.Module):
        return type(value), value.training, *map(_kind, value.parameters())
    return value if isinstance(value, int | float | str) else type(value)
