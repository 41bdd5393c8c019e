"""The accelerator that a trainer sees on the fixed path."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
import wrapt
from torch.utils.data import DataLoader

from neuron_hf.distributed import data_ranks

if TYPE_CHECKING:
    from accelerate import Accelerator

_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}
_TRAINER_PACKAGES = ("trl", "transformers")

_is_on_host: ContextVar[bool] = ContextVar("is_on_host", default=False)


@contextmanager
def on_host() -> Iterator[None]:
    token = _is_on_host.set(True)
    try:
        yield
    finally:
        _is_on_host.reset(token)


class _HostState(wrapt.ObjectProxy):
    """For a dispatcher, which insists on placing its batches, and broadcasts them on its state's device."""

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")


class AmongDataRanks(wrapt.ObjectProxy):
    """Counts the ranks of a tensor-parallel group as one, as the gathers of `data_ranks` do."""

    __wrapped__: "Accelerator"

    @property
    def num_processes(self) -> int:
        return self.__wrapped__.num_processes // self._tp_size()

    @property
    def process_index(self) -> int:
        return self.__wrapped__.process_index // self._tp_size()

    def _tp_size(self) -> int:
        return data_ranks.tp_size()


class HostAccelerator(AmongDataRanks):
    """Inside `on_host`, it tells the trainer that the device is the CPU, so that it makes its tensors there.

    A script's own code, such as a reward function with a model of its own, is told the real device. So is Accelerate,
    which would otherwise move the model to the CPU.
    """

    @property
    def device(self) -> torch.device:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_trainer = caller.partition(".")[0] in _TRAINER_PACKAGES
        return torch.device("cpu") if is_trainer and _is_on_host.get() else self.__wrapped__.device

    def prepare(self, *objects: object, **options: object) -> object:
        if _is_on_host.get() and len(objects) == 1 and isinstance(objects[0], DataLoader):
            dispatches = bool(self.__wrapped__.dispatch_batches)
            loader = self.__wrapped__.prepare_data_loader(objects[0], device_placement=dispatches)
            if dispatches:
                loader.state = _HostState(loader.state)
            return loader
        return self.__wrapped__.prepare(*objects, **options)

    def reduce(self, tensor: object, reduction: str = "sum", scale: float = 1.0) -> object:
        if torch.distributed.is_initialized() and isinstance(tensor, torch.Tensor) and tensor.is_cpu:
            gathered = data_ranks.gather(tensor[None])
            reduce = _REDUCTIONS.get(reduction, torch.sum)
            return reduce(gathered.float() if reduction == "mean" else gathered, 0)  # type: ignore[operator]
        return self.__wrapped__.reduce(tensor, reduction, scale)

    def _tp_size(self) -> int:
        return data_ranks.tp_size() if _is_on_host.get() else 1
