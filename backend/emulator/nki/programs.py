"""A kernel at one signature: checked once without values, as a compiler would, and then run any number of times."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from neuron_hf.backend.emulator.nki import cores
from neuron_hf.backend.emulator.nki.cores import require
from neuron_hf.backend.emulator.nki.tensors import UNWRITTEN, Buffer, DType, Tensor, argument, held_as, view_of


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


class Program:
    """`arguments` has a `Spec` for each tensor. The results are the inputs that it changes, then its new tensors."""

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any], core_count: int) -> None:
        self._function, self._arguments, self._core_count = function, arguments, core_count
        self.inputs = [value for value in arguments.values() if isinstance(value, Spec)]
        self.flops: collections.Counter[str] = collections.Counter()
        self.moved_bytes = 0
        changed: set[int] = set()
        returns = []
        for index in range(core_count):
            core = cores.Core(index, core_count, computes=False)
            given, returned = self._pass(core, [np.empty(spec.shape, held_as(spec.dtype)) for spec in self.inputs])
            core.check_budgets()
            self.flops += core.flops
            self.moved_bytes += core.moved_bytes
            changed |= {place for place, tensor in enumerate(given) if view_of(tensor).allocation.written}
            returns.append([_describe(tensor, given) for tensor in _listed(returned)])
        require(returns[0] == returns[-1], "Both cores must return the same tensors.")
        self.changed = sorted(changed)
        self._returns, self._single = returns[0], isinstance(returned, Tensor)
        self.results = [self.inputs[place] for place in self.changed] + [x for x in returns[0] if isinstance(x, Spec)]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Neither core sees what the other writes: nothing orders them, so a kernel cannot rely on it."""
        by_core = []
        for index in range(self._core_count):
            own = [values.copy() if place in self.changed else values for place, values in enumerate(inputs)]
            given, returned = self._pass(cores.Core(index, self._core_count, computes=True), own)
            new = [x for x, kind in zip(_listed(returned), self._returns, strict=True) if isinstance(kind, Spec)]
            by_core.append([given[place] for place in self.changed] + new)
        return [_merged(*copies) for copies in zip(*by_core, strict=True)]

    def returned(self, inputs: Sequence[Any], results: Sequence[Any]) -> Any:
        """What the caller gets, in the form that the kernel returned."""
        new = iter(results[len(self.changed) :])
        values = tuple(next(new) if isinstance(kind, Spec) else inputs[kind] for kind in self._returns)
        return values[0] if self._single else values or None

    def _pass(self, core: cores.Core, inputs: list[np.ndarray]) -> tuple[list[Tensor], Any]:
        given = [argument(values, spec.dtype) for values, spec in zip(inputs, self.inputs, strict=True)]
        tensors = iter(given)
        arguments = {name: next(tensors) if isinstance(x, Spec) else x for name, x in self._arguments.items()}
        with cores.running(core):
            return given, self._function(**arguments)


def _listed(returned: Any) -> list[Any]:
    return [] if returned is None else list(returned) if isinstance(returned, tuple | list) else [returned]


def _describe(tensor: Any, given: list[Tensor]) -> Spec | int:
    """A new tensor's `Spec`, or an input's place."""
    require(
        isinstance(tensor, Tensor) and tensor.buffer is Buffer.shared_hbm and view_of(tensor).whole,
        f"A kernel returns whole tensors in nl.shared_hbm, not {tensor!r}.",
    )
    for place, candidate in enumerate(given):
        if view_of(candidate).allocation is view_of(tensor).allocation:
            require(candidate.shape == tensor.shape, "A kernel cannot return a view of an input.")
            return place
    return Spec(tensor.shape, tensor.dtype)


def _merged(first: Tensor, second: Tensor | None = None) -> np.ndarray:
    mine = view_of(first)
    if second is None:
        return mine.values
    theirs = view_of(second)
    written = theirs.marks != UNWRITTEN
    both = written & (mine.marks != UNWRITTEN)
    require(
        np.array_equal(mine.values[both], theirs.values[both], equal_nan=True),
        f"The two cores wrote different values to the same elements of {first}.",
    )
    return np.where(written, theirs.values, mine.values)
