"""`torch.compile(backend="neuron")`: static shapes only, one program for each graph, one launch for each call."""

import functools
import hashlib
import logging
import time
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch.utils import _pytree as pytree

from neuron_hf.backend import DEVICE, real_compiler
from neuron_hf.backend.emulator import ahead_of_time, faults, flash, fused_attention, ledger, metrics, origins, spmd
from neuron_hf.backend.emulator.calls import operand_of
from neuron_hf.backend.emulator.layouts import make_results_contiguous
from neuron_hf.backend.emulator.mutations import is_view, restore_mutations
from neuron_hf.backend.emulator.native import core
from neuron_hf.backend.emulator.xla.checker import Checker

DYNAMIC_SHAPES = "Dynamic shapes detected in the model, but torch-neuronx requires static shapes"
_logger = logging.getLogger("torch_neuronx")


def register() -> None:
    torch._dynamo.register_backend(compile_graph, name=DEVICE)


def compile_graph(
    graph: fx.GraphModule,
    inputs: list[torch.Tensor],
    mode: str | None = None,
    options: dict[str, str] | None = None,
    **_: object,
) -> Callable[..., tuple[torch.Tensor, ...]]:
    from torch._dynamo.backends.common import aot_autograd

    if mode not in (None, "default"):
        _logger.warning("The neuron backend ignores torch.compile(mode=%r).", mode)
    _refuse_symbols(graph, "example_value")
    lower = functools.partial(_lower, (options or {}).get("model_name", "model"))
    return aot_autograd(
        fw_compiler=functools.partial(lower, "forward"),
        bw_compiler=lambda *args: lower("backward", *args),  # Dynamo wraps this one, and wants a plain function
        inference_compiler=functools.partial(lower, "inference"),
        keep_inference_input_mutations=True,
        decompositions=fused_attention.DECOMPOSITIONS,
    )(graph, inputs)


def _lower(model: str, direction: str, graph: fx.GraphModule, inputs: list[object]) -> Callable[[list[object]], object]:
    _refuse_symbols(graph, "val")
    operations = [node for node in graph.graph.nodes if node.op == "call_function"]
    known = len(ledger.entries)
    entry = ledger.program("graph", direction, f"{len(operations)} ops, content {_content(graph)}")
    entry.nodes = len(operations)
    torch._dynamo.utils.counters[DEVICE]["compiled_graphs"] += 1
    if len(ledger.entries) > known:
        collectives = any("c10d" in str(node.target) for node in operations)
        record = metrics.GraphRecord(entry.digest, direction, model, collectives, len(operations), time.time())
        metrics.graph_records.append(record)

    flash.trace(operations)
    results: Any = graph.graph.output_node().args[0]
    outputs = [getattr(node, "meta", {}).get("val") for node in results]
    if error := _compiler_error(operations, direction):
        core.fail(error)
    checker = Checker(graph, entry) if real_compiler.is_on() and not error else None
    restore_mutations(graph.graph)
    make_results_contiguous(graph.graph, direction == "backward")
    # Generated code drops each value after its last use. Boxed, it also empties the list that holds the inputs.
    graph.graph.set_codegen(fx.graph._BoxedCodeGen())
    graph.recompile()
    launcher = _Launcher(graph, entry, outputs, error)
    return checker.around(launcher) if checker else launcher


def _compiler_error(operations: list[fx.Node], direction: str) -> str:
    function = origins.of_this_graph().partition("(")[0]
    values = pytree.tree_leaves([node.meta.get("val") for node in operations if not is_view(node)])
    results = (operand_of(value) for value in values if isinstance(value, torch.Tensor))
    errors = [faults.oversize_error(function, results), faults.planted_error(function, direction == "backward")]
    for node in operations:
        if node.target is getattr(torch.ops.aten, faults.EMBEDDING_BACKWARD).default:
            ids: Any = node.args[1]
            errors.append(faults.embedding_error(function, operand_of(ids.meta["val"]), operand_of(node.meta["val"])))
    return next(filter(None, errors), "")


class _Launcher:
    def __init__(self, graph: fx.GraphModule, entry: ledger.Entry, outputs: list[object], error: str) -> None:
        self._graph = graph
        self._entry = entry
        self._outputs = outputs
        self._error = error
        self._group_names = list(dict.fromkeys(filter(None, map(spmd.group_name, graph.graph.nodes))))
        self._boxed_call = True  # on the instance, where the wrappers that AOTAutograd adds copy it from

    def __call__(self, inputs: list[object]) -> object:
        if ahead_of_time.is_on:
            inputs.clear()
            return [ahead_of_time.placeholder(output) for output in self._outputs]
        if self._error:
            core.fail(self._error)
            inputs.clear()
            return [ahead_of_time.unwritten(output) for output in self._outputs]
        spmd.check(self._entry, self._group_names)
        before = None if self._entry.work else ledger.work_so_far()
        ledger.launch(self._entry)
        core.nest_graph(1)
        try:
            outputs = self._graph.forward(inputs)
        finally:
            core.nest_graph(-1)
        if before is not None:
            self._entry.work = {name: total - before.get(name, 0) for name, total in ledger.work_so_far().items()}
        return outputs


def _refuse_symbols(graph: fx.GraphModule, example: str) -> None:
    from torch.fx.experimental.symbolic_shapes import has_free_symbols

    for node in graph.graph.nodes:
        for value in pytree.tree_leaves(node.meta.get(example)):
            if isinstance(value, torch.Tensor | torch.SymInt) and has_free_symbols(value):
                shape = tuple(value.shape) if isinstance(value, torch.Tensor) else value
                raise RuntimeError(f"{DYNAMIC_SHAPES}: {node.name} is {shape}. Compile with dynamic=False.")


def _content(graph: fx.GraphModule) -> str:
    """A digest of what the compiler would see. Names, the core and which of its sibling groups a rank is in are no
    part of it."""
    places = {node: place for place, node in enumerate(graph.graph.nodes)}

    def plain(value: fx.node.Argument) -> fx.node.Argument:
        if isinstance(value, fx.Node):
            return f"%{places[value]}"
        return value.type if isinstance(value, torch.device) else value

    digest = hashlib.sha256()
    for node in places:
        if node.op == "placeholder":
            example = node.meta.get("val")
            part: object = operand_of(example)[:2] if isinstance(example, torch.Tensor) else type(example)
        elif node.op == "get_attr":
            part = _constant(functools.reduce(getattr, node.target.split("."), graph))
        else:
            target = node.target if isinstance(node.target, str | torch._ops.OpOverload) else node.target.__name__
            args = (*node.args[:-1], spmd.pattern(name)) if (name := spmd.group_name(node)) else node.args
            part = str(target), fx.node.map_aggregate((args, node.kwargs), plain)
        digest.update(repr(part).encode())
    return digest.hexdigest()[:16]


def _constant(value: object) -> object:
    from torch.utils._python_dispatch import _disable_current_modes

    if isinstance(value, fx.GraphModule):
        return _content(value)
    if not isinstance(value, torch.Tensor):
        return type(value)
    if isinstance(value, torch._subclasses.FakeTensor):
        return operand_of(value)
    with _disable_current_modes():
        return operand_of(value), core.host_alias(value).tolist()
