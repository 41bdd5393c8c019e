"""A collective on the device gives up after 30 s, and a compile takes longer. So ranks that may be compiling first
meet on the host, where they can wait."""

import functools
import itertools
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from neuron_hf.distributed import host_group
from neuron_hf.model.architecture import Architecture
from neuron_hf.model.inspection import Unsupported

_FSDP_COLLECTIVES = ("all_gather_single", "reduce_scatter_single", "all_reduce")
_until_released: ExitStack | None = None


def compile_barrier() -> None:
    """Returns once every rank's device has run, and so compiled, all that it was given."""
    if host_group.is_distributed():
        torch.accelerator.synchronize()
        host_group.barrier()


class Ranks(NamedTuple):
    """What the ranks of a sharded model have in common at one call."""

    longest: int  # of their sequences
    memory: int  # the least that any may keep for its backward pass
    in_lockstep: bool  # the runtime aborts if graphs that hold collectives differ among ranks
    gathers_each_pass: bool  # FSDP2 has a unit of its own before the layers

    def common_rows(self, lengths: list[int], shortest: int, is_new: bool) -> list[int]:
        """The rows that this rank must run at least.

        If a program is new to any, they wait at a `compile_barrier` before each of FSDP2's collectives until `release`.
        """
        each, news = zip(*host_group.gather_objects((lengths, is_new)), strict=True)
        if any(news):
            _hold()
        if self.in_lockstep:
            return [max(own) for own in itertools.zip_longest(*each, fillvalue=0)]
        return [shortest] * max(map(len, each)) * self.gathers_each_pass


def agree(architecture: Architecture, ids: np.ndarray, longest: int, memory: int) -> Ranks:
    """Before a call of a sharded model, on all ranks. Raises `Unsupported` if one of them calls `decline` instead."""
    mine = torch.tensor([[longest, memory, zlib.crc32(ids.tobytes())]])
    lengths, memories, checksums = host_group.gather(mine).unbind(1)
    if not lengths.all():
        raise Unsupported("another rank cannot pack its call")
    backbone, size = architecture.backbone, architecture.tp_size * architecture.cp_size
    _check_alike(checksums.reshape(-1, size))
    own_units = {part for part in backbone.children() if isinstance(part, FSDPModule)}
    gathers_each_pass = bool(own_units - {backbone.get_input_embeddings(), *architecture.tail})
    return Ranks(int(lengths.max()), int(memories.min()), size * architecture.ep_size > 1, gathers_each_pass)


def decline() -> None:
    host_group.gather(torch.zeros(1, 3, dtype=torch.long))


def agree_on_prompts(requests: list[tuple[Any, ...]], tp_size: int) -> None:
    """Among tensor-parallel ranks only: other ranks generate as often as they like."""
    if tp_size > 1:
        mine = torch.tensor([zlib.crc32(repr(requests).encode())])
        checksums = [torch.empty_like(mine) for _ in range(tp_size)]
        dist.all_gather(checksums, mine, group=host_group.neighbours(tp_size))
        _check_alike(torch.cat(checksums)[None])


def _check_alike(by_group: torch.Tensor) -> None:
    if (by_group != by_group[:, :1]).any():
        raise RuntimeError(
            "The ranks of a tensor- or context-parallel group were given different batches. The dataset, its "
            "transforms, tools and callbacks must give the same inputs on each of them: seed what is random, and do "
            "not split by rank."
        )


def release() -> None:
    global _until_released
    if _until_released is not None:
        _until_released.close()
        _until_released = None


def _hold() -> None:
    global _until_released
    if _until_released is None:
        _until_released = ExitStack()
        for name in _FSDP_COLLECTIVES:
            _until_released.callback(setattr, dist, name, getattr(dist, name))
            setattr(dist, name, functools.partial(_after_barrier, getattr(dist, name)))


def _after_barrier(collective: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    if not any(isinstance(value, torch.Tensor) and value.is_cpu for value in (*args, *kwargs.values())):
        compile_barrier()
    return collective(*args, **kwargs)
