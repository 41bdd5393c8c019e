"""Generation from a model that FSDP2 shards. A rank holds a few layers at a time, and gathers them for every step.

So the ranks take each step together. One that has finished, or has nothing to generate, goes on lending its shards.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from neuron_hf.backend import DEVICE
from neuron_hf.backend.regions import region
from neuron_hf.distributed import barriers, host_group
from neuron_hf.distributed.local_modules import local_module
from neuron_hf.model import shards
from neuron_hf.model.architecture import Architecture
from neuron_hf.shapes.cost_model import LAYERS_A_LAUNCH

WHOLE_SHARE = 0.25  # of a core. Under tensor parallelism, a rank keeps its part of the model if that takes no more
_GROUP_SHARE = 1 / 32


class _Place(NamedTuple):
    """Where a weight is gathered."""

    buffer: torch.Tensor
    dimension: int
    part: tuple[int, ...]  # the shape of one rank's part


class Gathered:
    """A copy of the model on plain tensors. All groups of layers share the same buffers, which `load` fills."""

    def __init__(
        self, model: PreTrainedModel, architecture: Architecture, dtype: torch.dtype | None, memory: int
    ) -> None:
        layers = architecture.layers
        cut = [[x for x in layer.parameters() if x.ndim > 1 and shards.is_fsdp_shard(x)] for layer in layers]
        sizes = [sum(math.prod(shards.Cut.of(x).shape) * (dtype or x.dtype).itemsize for x in own) for own in cut]
        self.groups: list[slice] | None = None
        self._parts: list[list[tuple[torch.Tensor, list[_Place]]]] = []  # of each group, for each dtype
        self._is_compiling = False
        buffers: dict[object, torch.Tensor] = {}
        given = {}
        if any(sizes) and (architecture.tp_size == 1 or sum(sizes) > WHOLE_SHARE * memory):
            most = min(LAYERS_A_LAUNCH, len(layers) // 3, int(_GROUP_SHARE * memory) // max(sizes))
            self.groups = architecture.structure.groups(max(1, most))
            self._ranks = shards.Cut.of(max(cut, key=len)[0]).group
        for group in self.groups or ():
            by_dtype: dict[torch.dtype, list[tuple[torch.Tensor, _Place]]] = {}
            for index, weight in enumerate(weight for own in cut[group] for weight in own):
                own = (where := shards.Cut.of(weight)).own_part(weight, dtype)
                if (key := (index, where.shape, own.dtype)) not in buffers:
                    buffers[key] = torch.empty(where.shape, dtype=own.dtype, device=DEVICE)
                given[id(weight)] = buffers[key]
                by_dtype.setdefault(own.dtype, []).append(
                    (own.flatten(), _Place(buffers[key], where.dimension, own.shape))
                )
            self._parts.append(
                [(torch.cat([x for x, _ in own]), [place for _, place in own]) for own in by_dtype.values()]
            )
        self.model: PreTrainedModel = local_module(model, dtype, given)

    @contextmanager
    def sweeps(self, count: int, is_new: bool) -> Iterator[None]:
        """For so many passes through the layers, each of which must `load` every group in order."""
        most = self._agree(count, is_new)
        yield
        self._lend(most - count)

    def load(self, group: int) -> None:
        for own, places in self._parts[group] if self.groups else ():
            _spread(self._gather(own), places)

    def close(self) -> None:
        while most := self._agree(0, False):
            self._lend(most)

    def _agree(self, count: int, is_new: bool) -> int:
        if self.groups is None:
            return count
        most, is_compiling = host_group.gather(torch.tensor([[count, is_new]])).amax(0).tolist()
        self._is_compiling = bool(is_compiling)
        return most

    def _lend(self, sweeps: int) -> None:
        for own, _ in (entry for _ in range(sweeps) for group in self._parts for entry in group):
            self._gather(own)

    def _gather(self, own: torch.Tensor) -> torch.Tensor:
        if self._is_compiling:
            barriers.compile_barrier()
        every = own.new_empty(self._ranks.size(), len(own))
        dist.all_gather_single(every.view(-1), own, group=self._ranks)
        return every


@region("the gathered weights of generation")
def _spread(every: torch.Tensor, places: Sequence[_Place]) -> None:
    parts = every.split([math.prod(place.part) for place in places], 1)
    for part, (buffer, dimension, shape) in zip(parts, places, strict=True):
        buffer.copy_(part.reshape(-1, *shape[1:])[: buffer.size(dimension)].transpose(0, dimension))
