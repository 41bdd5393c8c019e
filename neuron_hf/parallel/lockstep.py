"""A collective on the device gives up after 30 s, and a compile takes longer. So ranks that may be compiling first
meet on the host, where they can wait."""

import functools
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from neuron_hf.parallel import host_group

_FSDP_COLLECTIVES = ("all_gather_single", "reduce_scatter_single")
_until_released: ExitStack | None = None


def meet() -> None:
    """Returns once every rank's device has run, and so compiled, all that it was given."""
    if host_group.is_distributed():
        torch.accelerator.synchronize()
        host_group.barrier()


def agree(is_new: bool, content: tuple[np.ndarray, ...], peers: int) -> None:
    """Before a pass of a sharded model, on all ranks. If it is new to any, they `meet` before each of FSDP2's
    collectives until `release`. Tensor-parallel peers must bring the same `content`."""
    checksum = functools.reduce(lambda so_far, part: zlib.crc32(part.tobytes(), so_far), content, 0)
    news, checksums = host_group.gather(torch.tensor([[is_new, checksum]])).unbind(1)
    checksums = checksums.reshape(-1, peers)
    if (checksums != checksums[:, :1]).any():
        raise RuntimeError(
            "The ranks of a tensor-parallel group were given different batches. The dataset, its transforms and any "
            "tools must give the same result on each of them: seed what is random."
        )
    if news.any():
        _hold()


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
            setattr(dist, name, functools.partial(_after_meeting, getattr(dist, name)))


def _after_meeting(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    meet()
    return collective(*args, **kwargs)
