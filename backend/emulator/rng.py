"""The device's two layers of randomness: a seed and an offset on the host, and the core's own generator.

Draws advance only the second, which cannot be read. So saving and restoring the state does not replay them.
"""

import hashlib
import secrets
import struct

import torch

from neuron_hf.backend.emulator.device import Spec
from neuron_hf.backend.emulator.native import core

_LAYOUT = struct.Struct("<QQ")
_state = (0, 0)


def manual_seed(seed: int) -> None:
    _reseed((int(seed) % 2**64, 0))


def seed() -> None:
    manual_seed(secrets.randbits(64))


manual_seed_all = manual_seed
seed_all = seed


def initial_seed() -> int:
    return _state[0]


def get_rng_state(device: Spec = None) -> torch.Tensor:
    return torch.frombuffer(bytearray(_LAYOUT.pack(*_state)), dtype=torch.uint8).clone()


def set_rng_state(state: torch.Tensor, device: Spec = None) -> None:
    if state.dtype != torch.uint8 or state.numel() != _LAYOUT.size:
        raise ValueError(f"A neuron RNG state is {_LAYOUT.size} bytes, as torch.neuron.get_rng_state() returns it.")
    wanted = _LAYOUT.unpack(bytes(state.tolist()))
    if wanted != _state:
        _reseed(wanted)
        torch.default_generator.manual_seed(wanted[0])  # as torch-neuronx does


def _reseed(state: tuple[int, int]) -> None:
    global _state
    _state = state
    # Hashed, so that the same seed gives other numbers than on the CPU.
    core.generator().manual_seed(int.from_bytes(hashlib.sha256(_LAYOUT.pack(*state)).digest()[:8], "little"))
