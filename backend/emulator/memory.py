"""Memory statistics, as `torch.neuron.memory` offers them. There are no pools, so reserved equals allocated."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from neuron_hf.backend.emulator.device import Spec, index_of
from neuron_hf.backend.emulator.native import core

_watcher: Callable[[], None] | None = None
_lapped_peak = 0  # of the current core, from before `lap` last reset the allocator's


def watch(watcher: Callable[[], None] | None) -> None:
    global _watcher
    _watcher = watcher


def tell_watcher() -> None:
    if _watcher is not None:
        _watcher()


def lap() -> tuple[int, int]:
    """The bytes in use, and their peak since the last lap. `max_memory_allocated` goes on as if there were no laps."""
    global _lapped_peak
    if not core.started():
        return 0, 0
    totals = memory_stats_as_nested_dict()["allocated_bytes"]["all"]
    _lapped_peak = max(_lapped_peak, totals["peak"])
    torch.accelerator.reset_peak_memory_stats(index_of(None))
    return totals["current"], totals["peak"]


def memory_stats(device: Spec = None) -> dict[str, int]:
    return torch.accelerator.memory_stats(index_of(device))


def memory_stats_as_nested_dict(device: Spec = None) -> dict[str, Any]:
    return torch._C._accelerator_getDeviceStats(index_of(device)) if core.started() else {}


def peak_memory_stats(device: Spec = None) -> dict[str, int]:
    return {name: value for name, value in memory_stats(device).items() if name.endswith(".peak")}


def memory_allocated(device: Spec = None) -> int:
    return _allocated(device, "current")


def max_memory_allocated(device: Spec = None) -> int:
    return max(_allocated(device, "peak"), _lapped_peak)


memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated


def memory_summary(device: Spec = None, abbreviated: bool = False) -> str:
    now, peak = memory_allocated(device) / 2**20, max_memory_allocated(device) / 2**20
    return f"neuron:{index_of(device)} (emulated): {now:.1f} MiB allocated, {peak:.1f} MiB at the peak"


def reset_peak_memory_stats(device: Spec = None) -> None:
    global _lapped_peak
    _lapped_peak = 0
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: Spec = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(index_of(device))


def empty_cache() -> None:
    if core.started():
        core.wait("empty_cache")


def _not_modelled(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError("The Neuron emulator has no memory pools and keeps no history. Use memory_stats().")


segment_pool_analysis = segment_pool_analysis_summary = _not_modelled
_record_memory_history = _snapshot = _dump_snapshot = _not_modelled


def _allocated(device: Spec, figure: str) -> int:
    stats = memory_stats_as_nested_dict(device)
    return stats["allocated_bytes"]["all"][figure] if stats else 0
