"""The peak memory of each phase of a run, and what held it.

The peaks are the allocator's own. Their parts come from a census at the next graph, collective, sync or gradient.
"""

import gc
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, TypeGuard, TypeVar

import torch
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from neuron_hf import backend, imports
from neuron_hf.patching import wrap
from neuron_hf.rehearsal.schema import Parts, Phase, RankMemory

if TYPE_CHECKING:
    from transformers import Cache

    from neuron_hf.generation.runner import Runner

SET_UP, FIRST_PASS, PASSES = "before training", "first pass", "forward and backward"
OPTIMIZER, GENERATION, EVALUATION = "optimizer step", "generation", "evaluation"
LARGEST = "largest shape"
_REFUSAL = re.compile(r"allocate (\d+) MiB .* where (\d+) of")

_Holder = TypeVar("_Holder")


class MemoryWatch:
    def __init__(self) -> None:
        self.phase = SET_UP
        self._peaks: dict[str, Parts] = {}
        self._weights = WeakIdKeyDictionary()
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._caches: weakref.WeakSet[Cache] = weakref.WeakSet()  # of Transformers' `generate`
        self._runners: weakref.WeakSet[Runner] = weakref.WeakSet()  # of the static engine
        self._generating = self._in_backward = self._warms_up = self._had_backward = False
        self._last_live = 0
        backend.watch_memory(self._on_event)
        imports.when_imported("transformers.generation.utils", self._watch_generate)
        imports.when_imported("neuron_hf.generation.runner", lambda module: _enrol(module.Runner, self._runners))

    def find_holders(self) -> None:
        """Whoever owns them: a reference, a teacher and a reward function's model take room like the trained one."""
        for thing in gc.get_objects():
            if issubclass(type(thing), torch.optim.Optimizer):
                self._optimizers.add(thing)
            elif issubclass(type(thing), torch.nn.Module):
                tables = (vars(thing).get(name, {}) for name in ("_parameters", "_buffers"))
                for weight in (one for table in tables for one in table.values() if _is_on_device(one)):
                    if weight not in self._weights and weight.requires_grad and weight.is_leaf:
                        weight.register_hook(self._on_event)
                    self._weights[weight] = None

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizers.add(optimizer)

    def enter(self, phase: str) -> None:
        self.sample()
        self.phase = phase

    def begin_warm_up(self) -> None:
        """All of its passes count as the first, since the largest batch is the last of them."""
        self.enter(FIRST_PASS)
        self._warms_up = True

    def end_warm_up(self) -> None:
        self._warms_up = False
        self.sample()

    def sample(self) -> None:
        live, peak = backend.memory_lap()
        phase = GENERATION if self._generating or self._runners else self.phase
        # A peak that was already there at the last sample has been booked, along with what has since been freed.
        if peak > self._last_live and peak > sum(self._peaks.get(phase, {}).values()):
            self._peaks[phase] = self._census(peak)
        self._last_live = live
        was_in_backward, self._in_backward = self._in_backward, torch._C._current_graph_task_id() != -1
        self._had_backward |= was_in_backward
        if self.phase == FIRST_PASS and self._had_backward and not (self._in_backward or self._warms_up):
            self.phase = PASSES

    def result(self, error: BaseException | None, accumulates: bool, projects: bool) -> RankMemory:
        self.find_holders()
        self.sample()
        refusals = torch.accelerator.memory_stats().get("num_ooms", 0)
        peaks, phase = dict(self._peaks), GENERATION if self._runners else self.phase
        if needed := _needed_bytes(error):
            peaks[phase] = self._census(max(needed, sum(peaks.get(phase, {}).values())))
        first = peaks.pop(FIRST_PASS, {})
        if first:
            peaks[PASSES] = max(first, peaks.get(PASSES, {}), key=lambda parts: sum(parts.values()))
        order = (SET_UP, GENERATION, PASSES, OPTIMIZER, EVALUATION)
        phases = [_phase(name, peaks[name], projected=False) for name in order if name in peaks]
        if projects and first and not refusals:
            # Warm-up runs the largest batch before the optimizer has any state. A few steps may never meet it.
            later = ("optimizer", "gradients") if accumulates else ("optimizer",)
            largest = first | {part: max(parts[part] for parts in peaks.values()) for part in later}
            if sum(largest.values()) > sum(peaks[PASSES].values()):
                phases.append(_phase(LARGEST, largest, projected=True))
        ran_out = (PASSES if phase == FIRST_PASS else phase) if needed else None
        return {"phases": phases, "ran_out_in": ran_out, "refused_allocations": refusals}

    def _on_event(self, *_: object) -> None:
        if self.phase != SET_UP:  # when the holders are not known yet
            self.sample()

    def _watch_generate(self, module: ModuleType) -> None:
        def generate(original: Callable[..., object], *args: object, **kwargs: object) -> object:
            self._on_event()
            self._generating = True
            try:
                return original(*args, **kwargs)
            finally:
                self._on_event()
                self._generating = False

        wrap(module.GenerationMixin, "generate", generate, ExitStack())
        _enrol(module.Cache, self._caches)

    def _census(self, total: int) -> Parts:
        weights = list(self._weights)
        stock = [list(vars(layer).values()) for cache in self._caches for layer in getattr(cache, "layers", ())]
        holders = {
            "weights": weights,
            "gradients": [weight.grad for weight in weights if weight.is_leaf],
            "optimizer": [list(optimizer.state.values()) for optimizer in self._optimizers],
            "kv_cache": [stock, *(getattr(runner, "buffers", ()) for runner in self._runners)],
        }
        parts: Parts = {}
        seen: dict[int, int] = {}
        for part, held in holders.items():
            before = sum(seen.values())
            seen.update(_storages(pytree.tree_leaves(held)))
            parts[part] = sum(seen.values()) - before
        return {**parts, "activations": total - sum(seen.values())}


def _phase(name: str, parts: Parts, projected: bool) -> Phase:
    return {"name": name, "parts": parts, "projected": projected, "bytes": sum(parts.values())}


def _enrol(owner: type[_Holder], instances: "weakref.WeakSet[_Holder]") -> None:
    def construct(original: Callable[..., None], instance: _Holder, *args: object, **kwargs: object) -> None:
        if not torch.compiler.is_compiling():
            instances.add(instance)
        original(instance, *args, **kwargs)

    wrap(owner, "__init__", construct, ExitStack())


def _is_on_device(value: object) -> TypeGuard[torch.Tensor]:
    is_fake = isinstance(value, torch._subclasses.FakeTensor)
    return isinstance(value, torch.Tensor) and not is_fake and value.device.type == backend.DEVICE


def _storages(values: Iterable[object]) -> Iterator[tuple[int, int]]:
    for tensor in filter(_is_on_device, values):
        storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
        yield storage._cdata, storage.nbytes()


def _needed_bytes(error: BaseException | None) -> int:
    """A lower bound on what was in use and asked for when the core ran out, or 0 if it did not."""
    while error is not None:
        if figures := _REFUSAL.search(str(error)):
            rounded_down = sum(int(mib) - 1 for mib in figures.groups()) * 2**20
            return max(rounded_down, torch.get_device_module(backend.DEVICE).get_device_properties().total_memory + 1)
        error = error.__cause__ or error.__context__
    return 0
