"""What a forward pass may keep for its backward pass. Checkpointing changes no result, so only the rest runs again."""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import PreTrainedModel

from neuron_hf import hardware, settings
from neuron_hf.backend import DEVICE
from neuron_hf.model import shards

SETTING = "NEURON_HF_RECOMPUTE"
CORE_SHARE = 0.8  # the rest is for compiled programs, and for what a script allocates later
_HEAD_BLOCKS = 2**29  # bytes
_MOMENTS = 8  # bytes for each trained weight, as Adam has at most
_GATHERED = 14  # bytes for each weight of FSDP2's unit in use: it, the next, their buffers, and its gradient in fp32

_leases: "weakref.WeakSet[Lease]" = weakref.WeakSet()
_limit = 0


class Lease:
    """Memory that one call holds until its backward pass starts, or its graph is dropped."""

    def __init__(self, most: float = float("inf")) -> None:
        self.held, self._left = 0, min(most, left())
        _leases.add(self)

    def limit_to(self, most: int) -> None:
        self._left = min(self._left, most)

    def hold(self, size: int) -> None:
        self.held, self._left = self.held + size, self._left - size

    def takes(self, size: int, beside: int = 0) -> bool:
        """If there is room for it, and for so much beside it."""
        if fits := size + beside <= self._left:
            self.hold(size)
        return fits

    def release(self) -> None:
        self.held = 0


def allow(limit: int) -> None:
    """Nothing is kept where the script offloads what is saved, or asks for recomputation."""
    global _limit
    is_offloaded = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    _limit = 0 if is_offloaded or settings.flag(SETTING) else limit


def left() -> int:
    return _limit - sum(lease.held for lease in _leases)


def room(model: PreTrainedModel, layer: nn.Module) -> int:
    """What the core will have free once `model` has gradients and an optimizer's state. It waits for the device."""
    device = torch.get_device_module(DEVICE)
    total = device.get_device_properties().total_memory or min(hardware.GIB_A_CORE.values()) * 2**30
    device.synchronize()
    trained = [shards.stored(weight) for weight in model.parameters() if weight.requires_grad]
    state = sum(weight.numel() * (weight.element_size() + _MOMENTS) for weight in trained)
    units = [layer, model.get_input_embeddings(), model.get_output_embeddings() or nn.Identity()]
    sizes = [sum(weight.numel() for weight in unit.parameters()) // shards.split_size(layer) for unit in units]
    is_gathered = any(map(shards.is_fsdp_shard, layer.parameters()))
    scratch = _HEAD_BLOCKS + 8 * max(sizes) + (_GATHERED * sum(sizes) if is_gathered else 0)
    return int(CORE_SHARE * total) - device.memory_allocated() - state - scratch


def saved_by(run: Callable[[], object], given: Iterable[Tensor]) -> int:
    """The bytes that autograd would hold for `run`, beside the tensors that it is given."""
    known, found = {StorageWeakRef(tensor.untyped_storage()) for tensor in given}, {}

    def note(tensor: Tensor) -> None:
        found[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        run()
    return sum(size for storage, size in found.items() if storage not in known)
